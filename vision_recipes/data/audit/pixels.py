"""Compare images by their pixels, after undoing any resizing and a trim of the edges.

Two images are aligned by four numbers: how much to trim at the top, bottom, left and right, as a
fraction of the side. A positive one trims the first image, and a negative one the second.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.preprocessing import normalize
from tqdm import tqdm

from vision_recipes.images import load_small

SIDE, COLOUR_SIDE = 48, 12  # pixels kept of each image, in grey and in colour: 2.7 kB in all
ALIGNING_SIDES = (6, 6, 8, 8, 12, 16, 24)  # coarse views find a large trim; fine ones refine it
COMPARING_SIDE = 32
MAX_TRIM = 0.25
TOLERANCES = (60, 20, 20)  # levels of Y, Cb and Cr by which a part of a copy may differ
BATCH = 256


class Miniatures:
    """Each image, squashed to a small square."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.grey = np.empty((len(paths), SIDE, SIDE), np.uint8)
        self.colour = np.empty((len(paths), 3, COLOUR_SIDE, COLOUR_SIDE), np.uint8)
        for index, path in enumerate(tqdm(paths, "reading pixels", leave=False, disable=None)):
            image = load_small(path, short_side=2 * SIDE)
            small = image.resize((SIDE, SIDE), Image.Resampling.BICUBIC)
            planes = small.convert("YCbCr").split()
            self.grey[index] = np.asarray(planes[0])
            self.colour[index] = np.array([plane.reduce(SIDE // COLOUR_SIDE) for plane in planes])

    def outlines(self) -> np.ndarray:
        """Points that are close for images with the same coarse layout of light and colour."""
        grey = self.grey.reshape(-1, 6, 8, 6, 8).mean(axis=(2, 4), dtype=np.float32)
        colour = self.colour[:, 1:].reshape(-1, 2, 4, 3, 4, 3).mean(axis=(3, 5), dtype=np.float32)
        grey -= grey.mean(axis=(1, 2), keepdims=True)
        return normalize(np.hstack([flatten(grey), flatten(colour - 128)]))

    def similarities(self, pairs: np.ndarray) -> np.ndarray:
        """For (P, 2) indices: 1 for equal pixels, and around 0 for unrelated images."""
        scores = np.empty(len(pairs))
        for start in tqdm(range(0, len(pairs), BATCH), "comparing", leave=False, disable=None):
            scores[start : start + BATCH] = self._compare(*pairs[start : start + BATCH].T)
        return scores

    def _compare(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        ours, theirs = self.grey[first].astype(np.float32), self.grey[second].astype(np.float32)
        trims = align(ours, theirs)
        # Edges tell images apart: the brightness of any two shirts on a white bed is much alike.
        scores = (edges(ours, trims) * edges(theirs, -trims)).sum(axis=1)
        scores[(ours == theirs).all(axis=(1, 2))] = 1  # also for blank images, which have no edge
        for plane, tolerance in zip(self.colour.swapaxes(0, 1), TOLERANCES):
            shift = view(plane[first], trims, 4) - view(plane[second], -trims, 4)
            scores[np.abs(shift).max(axis=(1, 2)) > tolerance] = 0
        return scores


def align(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The (P, 4) trims under which each pair matches best, by Lucas and Kanade's method."""
    trims = np.zeros((len(first), 4), np.float32)
    for side in ALIGNING_SIDES:
        ours = standardise(view(first, trims, side))
        theirs = standardise(view(second, -trims, side))
        down, across = np.gradient((ours + theirs) / 2, 1 / side, axis=(1, 2))
        # How each trim changes the view: most at its own edge, and not at all at the other.
        x = centres(side)
        y = x[:, None]
        changes = [down * (1 - y), -down * y, across * (1 - x), -across * x]
        jacobian = np.stack([flatten(change) for change in changes], axis=1)
        curvature = jacobian @ jacobian.swapaxes(1, 2) + np.eye(4, dtype=np.float32)
        step = np.linalg.solve(curvature, jacobian @ flatten(theirs - ours)[:, :, None])
        trims = np.clip(trims + 0.8 * step[:, :, 0], -MAX_TRIM, MAX_TRIM)  # a full step overshoots
    return trims


def edges(images: np.ndarray, trims: np.ndarray) -> np.ndarray:
    """The gradients of the trimmed images, each as a vector of length 1."""
    down, across = np.gradient(view(images, trims, COMPARING_SIDE), axis=(1, 2))
    gradients = np.hstack([flatten(down), flatten(across)])
    length = np.linalg.norm(gradients, axis=1, keepdims=True)
    return gradients / np.maximum(length, 1)  # less than one grey level is only rounding


def view(images: np.ndarray, trims: np.ndarray, side: int) -> np.ndarray:
    """Crop square images by their positive trims, and resize them to `side`."""
    top, bottom, left, right = np.maximum(trims, 0).T
    rows = resampling(top, bottom, images.shape[1], side)
    columns = resampling(left, right, images.shape[2], side)
    return rows @ images @ columns.swapaxes(1, 2)


def resampling(before: np.ndarray, after: np.ndarray, old: int, new: int) -> np.ndarray:
    """(P, new, old) matrices that trim one axis at both ends, and resize it with a tent filter."""
    places = before[:, None] + (1 - before - after)[:, None] * centres(new)
    weights = np.maximum(0, 1.25 / new - np.abs(places[:, :, None] - centres(old)))
    return weights / weights.sum(axis=2, keepdims=True)


def centres(side: int) -> np.ndarray:
    """The pixels' centres, on a side from 0 to 1."""
    return (np.arange(side, dtype=np.float32) + 0.5) / side


def standardise(images: np.ndarray) -> np.ndarray:
    centred = images - images.mean(axis=(1, 2), keepdims=True)
    return centred / (centred.std(axis=(1, 2), keepdims=True) + 0.01)


def flatten(images: np.ndarray) -> np.ndarray:
    return images.reshape(len(images), -1)
