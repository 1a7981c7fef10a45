"""Lay one square image over another, by undoing a flip or a quarter turn, and a trim of the edges.

A turn is a number from 0 to 7, and applies to the second image. Trims are four numbers: how much
to cut at the top, bottom, left and right, as a fraction of the side. A positive one trims the
first image, and a negative one the second. Every function takes a batch of P images or pairs.
"""

from __future__ import annotations

import numpy as np

TURNS = 8  # four quarter turns, each also mirrored
TURNING_SIDE = 8
ALIGNING_SIDES = (6, 8, 12, 12, 16, 16, 24, 24)  # coarse views find a trim; fine ones refine it
MAX_TRIM = 0.25


def every_turn(images: np.ndarray) -> np.ndarray:
    """(TURNS, *images.shape). The first is the images as they are."""
    quarters = [np.rot90(images, count, axes=(-2, -1)) for count in range(4)]
    return np.stack([*quarters, *(quarter[..., ::-1] for quarter in quarters)])


def turned(images: np.ndarray, turns: np.ndarray) -> np.ndarray:
    """Each image under its own turn."""
    return every_turn(images)[turns, np.arange(len(images))]


def choose_turns(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The (P,) turns that leave the least difference which a small trim does not explain."""
    whole = np.zeros((1, 4), np.float32)
    ours, theirs = (standardise(view(each, whole, TURNING_SIDE)) for each in (first, second))
    differences = (every_turn(theirs) - ours).reshape(TURNS, len(ours), -1).transpose(1, 2, 0)
    jacobian = trim_jacobian(ours)
    unexplained = differences - jacobian.swapaxes(1, 2) @ fit_trims(jacobian, differences)
    return np.square(unexplained).sum(axis=1).argmin(axis=1)


def align(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The (P, 4) trims under which each pair matches best, by Lucas and Kanade's method."""
    trims = np.zeros((len(first), 4), np.float32)
    for side in ALIGNING_SIDES:
        ours = standardise(view(first, trims, side))
        theirs = standardise(view(second, -trims, side))
        step = fit_trims(trim_jacobian((ours + theirs) / 2), flatten(theirs - ours)[:, :, None])
        trims = np.clip(trims + 0.8 * step[:, :, 0], -MAX_TRIM, MAX_TRIM)  # a full step overshoots
    return trims


def trim_jacobian(images: np.ndarray) -> np.ndarray:
    """(P, 4, pixels): how each trim changes a view, most at its own edge and not at the other."""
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
    """The pixels' centres, on a side from 0 to 1."""
    return (np.arange(side, dtype=np.float32) + 0.5) / side


def standardise(images: np.ndarray) -> np.ndarray:
    centred = images - images.mean(axis=(1, 2), keepdims=True)
    return centred / (centred.std(axis=(1, 2), keepdims=True) + 0.01)


def flatten(images: np.ndarray) -> np.ndarray:
    count, *sides = images.shape
    return images.reshape(count, np.prod(sides))  # -1 would fail for an empty batch
