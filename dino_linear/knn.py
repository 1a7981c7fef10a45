"""Weighted k-nearest neighbours: a score of the features that needs no training at all."""

from __future__ import annotations

import torch
import torch.nn.functional as F

from common.accuracy import place_of_label

from features import FeatureSet


def knn_top1(
    train: FeatureSet, val: FeatureSet, columns: slice, k: int = 20, temperature: float = 0.07
) -> float:
    """Each of the k most similar training images votes with exp(cosine / temperature).

    The training features are read once, in chunks, so it need not fit in memory.
    """
    # For each validation chunk, `queries` has its features and labels, and `nearest` has the
    # cosines and labels of its best matches so far, which start empty.
    queries = [(F.normalize(features[:, columns]), labels) for features, labels, _ in val.chunks()]
    nearest = [(query[:, :0], labels[:, None][:, :0]) for query, labels in queries]
    for features, labels, _ in train.chunks():
        keys = F.normalize(features[:, columns])
        for index, ((query, _), (cosines, votes)) in enumerate(zip(queries, nearest)):
            cosines = torch.cat([cosines, query @ keys.T], dim=1)
            votes = torch.cat([votes, labels.expand(len(query), -1)], dim=1)
            cosines, places = cosines.topk(min(k, cosines.shape[1]))
            nearest[index] = cosines, votes.gather(1, places)

    hits, classes = 0, int(max(train.labels.max(), val.labels.max())) + 1
    for (_, labels), (cosines, votes) in zip(queries, nearest):
        tally = cosines.new_zeros(len(labels), classes)
        tally.scatter_add_(1, votes, (cosines / temperature).exp())
        hits += int((place_of_label(tally, labels) == 0).sum())
    return 100 * hits / len(val.readable())
