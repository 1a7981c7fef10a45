"""Find copies: nearness in features or in outline proposes pairs, and their pixels decide.

A pair whose edges agree is listed. It is a copy if its detail agrees too, and else only alike.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_matrix
from scipy.sparse.csgraph import connected_components

from .neighbours import nearest
from .pixels import LOWEST_BAR, Miniatures

NEIGHBOURS = (5, 25, 100)  # an image gets the next number if most of these were its copies
MARGIN = 4  # a copy differs this many times less than distinct images that look alike
USUAL_BAR, HIGHEST_BAR = 0.95, 0.999
DETAIL_BAR = 0.8
FEW_PAIRS = 30  # fewer say nothing of how alike distinct images are
SAMPLE = 500  # pairs that are enough for a quantile


class Duplicates(NamedTuple):
    pairs: np.ndarray  # (P, 2) indices, the lower first
    similarities: np.ndarray  # (P,)
    is_copy: np.ndarray  # (P,) False for a pair that is only alike
    groups: np.ndarray  # (N,) a number that images share if a chain of copies joins them


def find_duplicates(points: np.ndarray, miniatures: Miniatures) -> Duplicates:
    """Features are the better guide after a trim, and outlines for a tiny or a turned image."""
    count, spaces = len(points), (points, miniatures.outlines())
    # A pair (i, j) with i < j is kept as the one number i * count + j.
    compared, scores = np.empty(0, np.int64), np.empty((2, 0))
    asking, bar = np.arange(count), 0.0
    for neighbours in NEIGHBOURS:
        others = np.hstack([nearest(space, asking, neighbours) for space in spaces])
        proposed = np.minimum(asking[:, None], others) * count + np.maximum(asking[:, None], others)
        new = np.setdiff1d(proposed, compared)
        new_pairs = np.column_stack(divmod(new, count))
        compared = np.append(compared, new)
        scores = np.hstack([scores, miniatures.compare(new_pairs)])
        similarity, detail = scores
        bar = raise_bar(bar or first_bar(new_pairs, miniatures), similarity)
        is_copy = (similarity >= bar) & (detail >= DETAIL_BAR)
        asking = asking[np.isin(proposed, compared[is_copy]).mean(axis=1) >= 0.5]
        if len(asking) == 0:
            break
    pairs, listed = np.column_stack(divmod(compared, count)), similarity >= bar
    links = coo_matrix((np.ones(is_copy.sum()), pairs[is_copy].T), shape=(count, count))
    _, groups = connected_components(links, directed=False)
    first, second = pairs[listed].T  # two copies of a third image are copies of each other
    return Duplicates(pairs[listed], similarity[listed], groups[first] == groups[second], groups)


def bar_above(distinct: float) -> float:
    """The least similarity of a listed pair, if distinct images reach `distinct`."""
    return float(np.clip(1 - (1 - distinct) / MARGIN, LOWEST_BAR, HIGHEST_BAR))


def first_bar(pairs: np.ndarray, miniatures: Miniatures) -> float:
    """Under a fixed camera, nearly every pair is above the lowest bar. Some must be distinct.

    No turn is undone here, or a folder that holds every turn of its images would look the same.
    """
    if len(pairs) < FEW_PAIRS:
        return USUAL_BAR
    similarity, _ = miniatures.compare(pairs[:: 1 + len(pairs) // SAMPLE], may_turn=False)
    return bar_above(np.quantile(similarity, 0.05))


def raise_bar(bar: float, similarity: np.ndarray) -> float:
    """Raise the bar until it is clear of the most alike tenth of the pairs below it.

    No one number will do: two handwritten ones are more alike than a photograph and its thumbnail.
    """
    while len(similarity) >= FEW_PAIRS:
        distinct = similarity[(similarity < bar) & (similarity != 0)]  # 0: they differ in colour
        higher = bar_above(np.quantile(distinct, 0.9) if len(distinct) else 0)
        if higher <= bar:
            break
        bar = higher
    return bar
