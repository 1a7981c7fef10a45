"""Find copies: nearness in features or in outline proposes pairs, and their pixels decide."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_matrix
from scipy.sparse.csgraph import connected_components

from .neighbours import nearest
from .pixels import Miniatures

NEIGHBOURS = (5, 25, 100)  # an image gets the next number if most of these were its copies
MARGIN = 4  # a copy differs this many times less than distinct images that look alike
LOWEST_BAR, USUAL_BAR, HIGHEST_BAR = 0.85, 0.95, 0.999
FEW_PAIRS = 30  # fewer say nothing of how alike distinct images are


class Duplicates(NamedTuple):
    pairs: np.ndarray  # (P, 2) indices, the lower first
    similarities: np.ndarray  # (P,)
    groups: np.ndarray  # (N,) a number that images share if a chain of pairs joins them


def find_duplicates(points: np.ndarray, miniatures: Miniatures) -> Duplicates:
    """Features are the better guide after a trim, and outlines for a tiny, compressed image."""
    count, spaces = len(points), (points, miniatures.outlines())
    # A pair (i, j) with i < j is kept as the one number i * count + j.
    compared, scores = np.empty(0, np.int64), np.empty(0)
    asking, bar = np.arange(count), 0.0
    for neighbours in NEIGHBOURS:
        others = np.hstack([nearest(space, asking, neighbours) for space in spaces])
        proposed = np.minimum(asking[:, None], others) * count + np.maximum(asking[:, None], others)
        new = np.setdiff1d(proposed, compared)
        compared = np.append(compared, new)
        scores = np.append(scores, miniatures.similarities(np.column_stack(divmod(new, count))))
        bar = bar or choose_bar(scores)  # by the first round, which is mostly distinct pairs
        asking = asking[np.isin(proposed, compared[scores >= bar]).mean(axis=1) >= 0.5]
        if len(asking) == 0:
            break
    first, second = divmod(compared[scores >= bar], count)
    links = coo_matrix((np.ones(len(first)), (first, second)), shape=(count, count))
    _, groups = connected_components(links, directed=False)
    return Duplicates(np.column_stack([first, second]), scores[scores >= bar], groups)


def choose_bar(scores: np.ndarray) -> float:
    """The similarity from which a pair is a copy, given those of all proposed pairs.

    No one number will do: two handwritten ones are more alike than a photograph and its
    thumbnail. So the bar is set by the most alike tenth of the pairs that are not copies. Which
    those are depends on the bar, so it starts low and rises until it settles.
    """
    if len(scores) < FEW_PAIRS:
        return USUAL_BAR
    # Under a fixed camera, nearly every pair is above the lowest bar. Some must still be distinct.
    bar, alike = 0.0, np.quantile(scores, 0.05)
    while (higher := np.clip(1 - (1 - alike) / MARGIN, LOWEST_BAR, HIGHEST_BAR)) > bar:
        bar = float(higher)
        distinct = scores[(scores < bar) & (scores != 0)]  # 0 is a pair that differs in colour
        alike = np.quantile(distinct, 0.9) if len(distinct) else 0
    return bar
