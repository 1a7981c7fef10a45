"""Align two square images, by undoing a flip or a quarter turn, and a crop of the edges.

A "turn" is one of the eight orientations, numbered 0 to 7, and applies to the second image. "Trims"
are four numbers: how much to crop at the top, bottom, left and right, as a fraction of the side. A
positive trim crops the first image, and a negative one the second. Every function takes a batch of
P images or pairs.
"""

from __future__ import annotations

import numpy as np

TURNS = 8  # four quarter turns, each also mirrored
TURNING_SIDE = 8  # pixels; the resolution at which the orientation is chosen
ALIGNING_SIDES = (6, 8, 12, 12, 16, 16, 24, 24)  # coarse views find a trim; fine ones refine it
MAX_TRIM = 0.25


def every_turn(images: np.ndarray) -> np.ndarray:
    """All orientations, with shape (TURNS, *images.shape). The first is the original."""
    quarters = [np.rot90(images, count, axes=(-2, -1)) for count in range(4)]
    return np.stack([*quarters, *(quarter[..., ::-1] for quarter in quarters)])


def turned(images: np.ndarray, turns: np.ndarray) -> np.ndarray:
    """Apply `turns[i]` to `images[i]`."""
    return every_turn(images)[turns, np.arange(len(images))]


def choose_turns(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The (P,) best orientations: those that leave the least error after fitting a small trim."""
    whole = np.zeros((1, 4), np.float32)
    ours, theirs = (standardise(view(each, whole, TURNING_SIDE)) for each in (first, second))
    differences = (every_turn(theirs) - ours).reshape(TURNS, len(ours), -1).transpose(1, 2, 0)
    jacobian = trim_jacobian(ours)
    unexplained = differences - jacobian.swapaxes(1, 2) @ fit_trims(jacobian, differences)
    return np.square(unexplained).sum(axis=1).argmin(axis=1)


def align(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The (P, 4) trims under which each pair matches best, by the Lucas-Kanade method.

    Each step treats the image as linear in the trims, and solves for the trims that explain the
    remaining difference. The steps go from low resolution to high.
    """
    trims = np.zeros((len(first), 4), np.float32)
    for side in ALIGNING_SIDES:
        ours = standardise(view(first, trims, side))
        theirs = standardise(view(second, -trims, side))
        step = fit_trims(trim_jacobian((ours + theirs) / 2), flatten(theirs - ours)[:, :, None])
        trims = np.clip(trims + 0.8 * step[:, :, 0], -MAX_TRIM, MAX_TRIM)  # a full step overshoots
    return trims


def trim_jacobian(images: np.ndarray) -> np.ndarray:
    """The derivative of each pixel with respect to each trim, with shape (P, 4, pixels).

    A trim shifts the pixels at its own edge the most, and those at the opposite edge not at all.
    """
    side = images.shape[1]
    down, across = np.gradient(images, 1 / side, axis=(1, 2))
    x = centres(side)
    y = x[:, None]
    changes = [down * (1 - y), -down * y, across * (1 - x), -across * x]
    return np.stack([flatten(change) for change in changes], axis=1)


def fit_trims(jacobian: np.ndarray, differences: np.ndarray) -> np.ndarray:
    """The (P, 4, K) trims that best explain (P, pixels, K) differences, by damped least squares."""
    curvature = jacobian @ jacobian.swapaxes(1, 2) + np.eye(4, dtype=np.float32)
    return np.linalg.solve(curvature, jacobian @ differences)


def view(
    images: np.ndarray, trims: np.ndarray, side: int, blur: np.ndarray | None = None
) -> np.ndarray:
    """Crop square images by their positive trims, and resize them to `side`.

    `blur` is each image's filter radius, as a fraction of the side. The default avoids aliasing.
    """
    top, bottom, left, right = np.maximum(trims, 0).T

    def resampling(before: np.ndarray, after: np.ndarray) -> np.ndarray:
        """(P, new, old) matrices that trim one axis at both ends, and apply a tent filter."""
        kept = 1 - before - after
        places = before[:, None] + kept[:, None] * centres(side)
        radius = 1.25 / side if blur is None else (blur * kept)[:, None, None]
        weights = np.maximum(0, radius - np.abs(places[:, :, None] - centres(images.shape[1])))
        return weights / weights.sum(axis=2, keepdims=True)

    return resampling(top, bottom) @ images @ resampling(left, right).swapaxes(1, 2)


def centres(side: int) -> np.ndarray:
    """The coordinates of the pixels' centres, along a side that runs from 0 to 1."""
    return (np.arange(side, dtype=np.float32) + 0.5) / side


def standardise(images: np.ndarray) -> np.ndarray:
    """Give each image a mean of 0 and a deviation near 1, to ignore brightness and contrast."""
    centred = images - images.mean(axis=(1, 2), keepdims=True)
    return centred / (centred.std(axis=(1, 2), keepdims=True) + 0.01)


def flatten(images: np.ndarray) -> np.ndarray:
    count, *sides = images.shape
    return images.reshape(count, np.prod(sides))  # -1 would fail for an empty batch
