"""Find copies of images, even if they were resized, cropped, recompressed, mirrored or turned.

Features alone cannot decide: photographs of two different shirts may be closer than a photograph
and its thumbnail. So nearest neighbours only propose pairs, and the pixels decide.

1. Pair each image with its nearest neighbours in the backbone's features, and in a 6 x 6 thumbnail
   called its outline. Outlines are searched in all eight orientations.
2. Align each pair (alignment.py).
3. Correlate the two images' gradients, which gives the pair's similarity (pixels.py). The pair is
   listed if that reaches a threshold, which adapts to the data set.
4. Correlate their fine detail. A listed pair is a "copy" if that agrees too, and otherwise it is
   only "alike". A second shot of the same scene counts as a copy, since it leaks as one does.

Copies that are recoloured, heavily cropped or rotated by other angles are missed. Images that
differ only in detail too fine for 32 x 32 pixels may be reported as copies, and a second shot or a
heavily compressed copy of a mostly plain image may be reported as alike. For an image with over 100
copies, every copy is listed, but not every pair. Memory is linear in the number of images, and the
neighbour search takes quadratic time.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_matrix
from scipy.sparse.csgraph import connected_components

from .neighbours import nearest
from .pixels import MIN_THRESHOLD, Miniatures

# Neighbours per image in each round. An image enters the next round if half or more were copies.
NEIGHBOURS = (5, 25, 100)
# For a listed pair, 1 - similarity must be this many times smaller than for distinct look-alikes.
MARGIN = 4
DEFAULT_THRESHOLD, MAX_THRESHOLD = 0.95, 0.999
DETAIL_THRESHOLD = 0.8  # the correlation of fine detail from which a listed pair is a copy
FEW_PAIRS = 30  # with fewer pairs, the threshold cannot be estimated from the data
SAMPLE = 500  # pairs that are enough for a quantile


class Duplicates(NamedTuple):
    pairs: np.ndarray  # (P, 2) indices, the lower first
    similarities: np.ndarray  # (P,)
    is_copy: np.ndarray  # (P,) False for a pair that is only alike
    groups: np.ndarray  # (N,) a number that images share if a chain of copies joins them


def find_duplicates(points: np.ndarray, miniatures: Miniatures) -> Duplicates:
    """Find the pairs that are copies or alike. `points` are the (N, width) embedded features.

    Both searches are needed: features find cropped copies better, and outlines tiny or turned ones.
    """
    count, spaces = len(points), (points, miniatures.outlines())
    # A pair (i, j) with i < j is kept as the one number i * count + j.
    compared, scores = np.empty(0, np.int64), np.empty((2, 0))
    queries, threshold = np.arange(count), 0.0
    for neighbours in NEIGHBOURS:
        others = np.hstack([nearest(space, queries, neighbours) for space in spaces])
        proposed = np.minimum(queries[:, None], others) * count + np.maximum(
            queries[:, None], others
        )
        new = np.setdiff1d(proposed, compared)
        new_pairs = np.column_stack(divmod(new, count))
        compared = np.append(compared, new)
        scores = np.hstack([scores, miniatures.compare(new_pairs)])
        similarity, detail = scores
        threshold = raise_threshold(
            threshold or initial_threshold(new_pairs, miniatures), similarity
        )
        is_copy = (similarity >= threshold) & (detail >= DETAIL_THRESHOLD)
        queries = queries[np.isin(proposed, compared[is_copy]).mean(axis=1) >= 0.5]
        if len(queries) == 0:
            break
    pairs, listed = np.column_stack(divmod(compared, count)), similarity >= threshold
    links = coo_matrix((np.ones(is_copy.sum()), pairs[is_copy].T), shape=(count, count))
    _, groups = connected_components(links, directed=False)
    first, second = pairs[listed].T  # two copies of a third image are copies of each other
    return Duplicates(pairs[listed], similarity[listed], groups[first] == groups[second], groups)


def threshold_above(distinct: float) -> float:
    """The threshold for listing a pair, given the similarity that distinct images reach."""
    return float(np.clip(1 - (1 - distinct) / MARGIN, MIN_THRESHOLD, MAX_THRESHOLD))


def initial_threshold(pairs: np.ndarray, miniatures: Miniatures) -> float:
    """A starting threshold, from the least similar 5% of the pairs, which are assumed distinct.

    A constant would be too low for a fixed camera, where nearly all pairs are very similar.
    Orientation is not corrected here. If it were, a folder that contains every rotation of its
    images would have no distinct pairs among the neighbours.
    """
    if len(pairs) < FEW_PAIRS:
        return DEFAULT_THRESHOLD
    similarity, _ = miniatures.compare(pairs[:: 1 + len(pairs) // SAMPLE], may_turn=False)
    return threshold_above(np.quantile(similarity, 0.05))


def raise_threshold(threshold: float, similarity: np.ndarray) -> float:
    """Raise the threshold until it is a MARGIN above the 90th percentile of the pairs below it.

    No constant suits every data set: two handwritten 1s are more similar than a photograph and its
    thumbnail. The result is about 0.89 for rubbish on a plain background, 0.93 for clothes on a
    floor, and 0.98 for handwritten digits.
    """
    while len(similarity) >= FEW_PAIRS:
        # A similarity of 0 means that the pair differs in colour.
        distinct = similarity[(similarity < threshold) & (similarity != 0)]
        higher = threshold_above(np.quantile(distinct, 0.9) if len(distinct) else 0)
        if higher <= threshold:
            break
        threshold = higher
    return threshold
