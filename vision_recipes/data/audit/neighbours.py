"""Embed the features as unit vectors, and find each image's nearest neighbours."""

from __future__ import annotations

import numpy as np
from sklearn.decomposition import PCA
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize

DIMENSIONS = 256  # principal components; more take longer and find no more faults
# Typicality averages over several neighbours, so that two similar outliers cannot hide each other.
TYPICALITY_NEIGHBOURS = 3


def embed(features: np.ndarray) -> np.ndarray:
    """Centre, reduce by PCA and scale to length 1, so that one penalty suits every backbone."""
    reduction = PCA(min(DIMENSIONS, *features.shape), random_state=0)
    with np.errstate(invalid="ignore"):  # identical images have no variance to explain
        return normalize(reduction.fit_transform(features))


def nearest(points: np.ndarray, indices: np.ndarray, count: int) -> np.ndarray:
    """For each of `indices`, its `count` nearest images, nearest first, and never itself.

    `points` is (N, width), or (V, N, width) for V versions of each image. The first version
    is the query and all versions are searched, so an image may be found more than once.
    """
    images, width = points.shape[-2:]
    points, count = points.reshape(-1, width), min(count, images - 1)
    own = len(points) // images
    search = NearestNeighbors(n_neighbors=count + own, algorithm="brute").fit(points)
    found = search.kneighbors(points[indices], return_distance=False) % images
    # Among equal points, an image need not be the first of its own neighbours.
    itself_last = np.argsort(found == indices[:, None], axis=1, kind="stable")
    return np.take_along_axis(found, itself_last, axis=1)[:, :count]


def typicality(points: np.ndarray) -> np.ndarray:
    """Each image's mean cosine similarity to its nearest neighbours. Outliers have the lowest."""
    neighbours = nearest(points, np.arange(len(points)), TYPICALITY_NEIGHBOURS)
    return np.mean([(points * points[column]).sum(axis=1) for column in neighbours.T], axis=0)
