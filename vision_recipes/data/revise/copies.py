"""Find copies of the added images, by their bytes and by the audit's comparison of pixels.

audit/duplicates.py describes the method. Here only the added images are looked up, and only by
their outlines (tiny thumbnails), so no backbone is needed. Cropped copies may be missed.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.cluster.hierarchy import DisjointSet
from sklearn.neighbors import NearestNeighbors

from vision_recipes.data.audit.duplicates import (
    DETAIL_THRESHOLD,
    initial_threshold,
    raise_threshold,
)
from vision_recipes.data.audit.pixels import Miniatures
from vision_recipes.data.prepare.dataset import sets_of

from .listing import Item

CANDIDATES = 5  # nearest images that each added image is compared with, in each pool


def sets_of_copies(old: Sequence[Item], added: Sequence[Item], root: Path) -> list[list[Item]]:
    """The sets of copies that include an added image. In each, the images of SRC come first."""
    items = [*old, *added]
    joined = DisjointSet(items)
    for first, *others in sets_of(items, lambda item: item.digest):
        for item in others:
            joined.merge(first, item)
    for one, other in _copies_by_pixels(items, len(old), root):
        joined.merge(items[one], items[other])
    order = {item: number for number, item in enumerate(items)}
    sets = (sorted(members, key=order.__getitem__) for members in joined.subsets())
    return [members for members in sets if len(members) > 1 and order[members[-1]] >= len(old)]


def _copies_by_pixels(items: Sequence[Item], first_added: int, root: Path) -> np.ndarray:
    """(P, 2) indices of copies, which may be resized, recompressed, mirrored or turned."""
    miniatures = Miniatures([root / item.name for item in items])
    outlines = miniatures.outlines()
    added = np.arange(first_added, len(items))
    trains = np.array([item.split == "train" for item in items[:first_added]])
    # Search held-out, training and added images separately. Otherwise many similar training images
    # could fill the candidates and hide a copy in validation.
    pools = np.flatnonzero(~trains), np.flatnonzero(trains), added
    pairs = np.vstack([_candidates(outlines, added, pool) for pool in pools if len(pool)])
    pairs = np.unique(np.sort(pairs[pairs[:, 0] != pairs[:, 1]]), axis=0)
    similarity, detail = miniatures.compare(pairs)
    threshold = raise_threshold(initial_threshold(pairs, miniatures), similarity)
    # Images of one flat colour have no edges to compare, so only identical bytes make them copies.
    is_plain = np.ptp(miniatures.grey, axis=(1, 2)) == 0
    return pairs[
        (similarity >= threshold) & (detail >= DETAIL_THRESHOLD) & ~is_plain[pairs].any(axis=1)
    ]


def _candidates(outlines: np.ndarray, queries: np.ndarray, pool: np.ndarray) -> np.ndarray:
    """(P, 2) indices that pair each query with its nearest images in `pool`, in any orientation."""
    every_turn = outlines[:, pool].reshape(-1, outlines.shape[-1])
    search = NearestNeighbors(n_neighbors=CANDIDATES, algorithm="brute").fit(every_turn)
    found = search.kneighbors(outlines[0, queries], return_distance=False) % len(pool)
    return np.column_stack([queries.repeat(CANDIDATES), pool[found.ravel()]])
