"""Compare images by their pixels, once they are aligned: first their edges, then their detail."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.preprocessing import normalize
from tqdm import tqdm

from vision_recipes.images import load_small

from .alignment import align, choose_turns, every_turn, flatten, turned, view

SIDE, COLOUR_SIDE = 48, 12  # pixels kept of each image, in grey and in colour: 2.7 kB in all
COMPARING_SIDE = 32
TOLERANCES = (60, 20, 20)  # the most that a region of a copy may differ in Y, Cb and Cr
MIN_THRESHOLD = 0.85  # no pair with a lower similarity is listed
FINEST_DETAIL = 0.045  # the smallest blur radius, as a fraction of the side
FINEST_PIXELS = 2  # the same, in pixels of the smaller image; finer detail is mostly noise
FAINT = 1.2  # grey levels; detail counts about the same at any contrast above this
BATCH = 256


class Miniatures:
    """Small square versions of all images, in grey and in colour, kept in memory."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.grey = np.empty((len(paths), SIDE, SIDE), np.uint8)
        self.colour = np.empty((len(paths), 3, COLOUR_SIDE, COLOUR_SIDE), np.uint8)
        self.short_sides = np.empty(len(paths), np.float32)  # in pixels, as decoded
        for index, path in enumerate(tqdm(paths, "reading pixels", leave=False, disable=None)):
            image = load_small(path, short_side=2 * SIDE)
            small = image.resize((SIDE, SIDE), Image.Resampling.BICUBIC)
            planes = small.convert("YCbCr").split()
            self.grey[index] = np.asarray(planes[0])
            self.colour[index] = np.array([plane.reduce(SIDE // COLOUR_SIDE) for plane in planes])
            self.short_sides[index] = min(image.size)

    def outlines(self) -> np.ndarray:
        """A coarse thumbnail of each image in each orientation, as (TURNS, N, width) unit vectors.

        It has 6 x 6 cells of brightness and 4 x 4 of colour.
        """
        grey = self.grey.reshape(-1, 6, 8, 6, 8).mean(axis=(2, 4), dtype=np.float32)
        colour = self.colour[:, 1:].reshape(-1, 2, 4, 3, 4, 3).mean(axis=(3, 5), dtype=np.float32)
        grey -= grey.mean(axis=(1, 2), keepdims=True)
        colour = 3 * (colour - 128)  # colour varies less than brightness, so weight it up
        layouts = zip(every_turn(grey), every_turn(colour))
        return np.stack([normalize(np.hstack([*map(flatten, layout)])) for layout in layouts])

    def compare(self, pairs: np.ndarray, may_turn: bool = True) -> np.ndarray:
        """For (P, 2) indices, the (2, P) correlations of their edges and of their detail.

        Both are 1 for equal pixels, and around 0 for unrelated images.
        """
        scores = np.empty((2, len(pairs)))
        for start in tqdm(range(0, len(pairs), BATCH), "comparing", leave=False, disable=None):
            first, second = pairs[start : start + BATCH].T
            scores[:, start : start + BATCH] = self._compare(first, second, may_turn)
        return scores

    def _compare(self, first: np.ndarray, second: np.ndarray, may_turn: bool) -> np.ndarray:
        turns = np.zeros(len(first), int)
        if may_turn:
            turns = choose_turns(self.grey[first], self.grey[second])
        ours = self.grey[first].astype(np.float32)
        theirs = turned(self.grey[second], turns).astype(np.float32)
        trims = align(ours, theirs)
        # Compare gradients, not brightness: any two shirts on a white bed have similar brightness.
        similarity = correlation(edges(ours, trims), edges(theirs, -trims))

        # An object's strong outline dominates the similarity. Two different lids on one table
        # differ only in faint marks, so those are compared separately.
        detail, near = np.zeros(len(first)), similarity >= MIN_THRESHOLD
        short_side = np.minimum(self.short_sides[first], self.short_sides[second])[near]
        blur = np.maximum(FINEST_DETAIL, FINEST_PIXELS / short_side)
        detail[near] = correlation(
            details(ours[near], trims[near], blur), details(theirs[near], -trims[near], blur)
        )

        scores = np.stack([similarity, detail])
        scores[:, (ours == theirs).all(axis=(1, 2))] = 1  # also blank images, which have no edge
        # A pair scores 0 if any cell of a 4 x 4 grid differs too much in brightness or colour.
        our_colour, their_colour = self.colour[first], turned(self.colour[second], turns)
        for plane, tolerance in enumerate(TOLERANCES):
            shift = view(our_colour[:, plane], trims, 4) - view(their_colour[:, plane], -trims, 4)
            scores[:, np.abs(shift).max(axis=(1, 2)) > tolerance] = 0
        return scores


def edges(images: np.ndarray, trims: np.ndarray) -> np.ndarray:
    """The gradients of the trimmed images."""
    return np.hstack(np.gradient(view(images, trims, COMPARING_SIDE), axis=(1, 2)))


def details(images: np.ndarray, trims: np.ndarray, blur: np.ndarray) -> np.ndarray:
    """Band-pass filter the images, and rescale so that faint marks count as much as strong ones."""
    sharp, soft = (view(images, trims, COMPARING_SIDE, each) for each in (blur, 1.6 * blur))
    return (sharp - soft) / np.hypot(sharp - soft, FAINT)


def correlation(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    first, second = flatten(first), flatten(second)
    # A norm below 1 is only rounding noise, which must not be scaled up.
    lengths = np.maximum(1, [np.linalg.norm(first, axis=1), np.linalg.norm(second, axis=1)])
    return (first * second).sum(axis=1) / lengths.prod(axis=0)
