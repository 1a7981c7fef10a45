"""Round a layer's weights to integers times a scale."""

from __future__ import annotations

import math

import numpy as np


def round_weights(weights: np.ndarray, axis: int, limit: int) -> tuple[np.ndarray, np.ndarray]:
    """Integers from -limit to limit, and a scale for each output channel, which is along `axis`."""
    others = tuple(np.delete(range(weights.ndim), axis))
    largest = np.abs(weights).max(others, keepdims=True)
    scale = np.maximum(largest / limit, np.finfo(np.float32).tiny)
    scaled = weights / scale
    if weights.ndim > 2:  # a convolution: (outputs, inputs, height, width)
        kernel = math.prod(weights.shape[2:])
        rows = scaled.reshape(-1, kernel if kernel > 1 else weights.shape[1])
        scaled = round_keeping_sums(rows).reshape(weights.shape)
    return scaled.round().clip(-limit, limit).astype(np.int8), scale


def round_keeping_sums(rows: np.ndarray) -> np.ndarray:
    """Round each value up or down, so that every row's sum stays within 0.5 of what it was.

    Neighbouring pixels are alike, so a kernel's output depends most on the sum of its weights.
    Keeping that sum changes fewer answers than rounding each weight to the nearest integer.
    """
    floors = np.floor(rows)
    remainders = rows - floors
    ranks = np.argsort(-remainders, axis=1).argsort(axis=1)  # 0 for a row's largest remainder
    return floors + (ranks < remainders.sum(axis=1, keepdims=True).round())
