"""A split's features, ready for training, and their weighted k-NN score."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common.accuracy import topk_hits

CHUNK = 2048  # images that are scored at once
HOST_BYTES = 2**30  # the largest split that is read into the host's memory


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """From pinned memory, a copy to CUDA does not make the host wait."""
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class FeatureSet(NamedTuple):
    rows: np.ndarray | Tensor  # (rows, width): mapped from the cache, or a tensor on the device
    labels: Tensor  # (N,), on the host; negative for a skipped image
    device: torch.device
    places: Tensor | None = None  # (N,): each image's row, if that is not its index

    def on_device(self) -> FeatureSet:
        """The same features, held on the device if they fit. Otherwise they stay on the disk."""
        count, width = len(self.labels), self.rows.shape[1]
        cuda = self.device.type == "cuda"
        room = torch.cuda.mem_get_info(self.device)[0] // 2 if cuda else HOST_BYTES
        if 4 * count * width > room:
            return self
        rows = torch.empty(count, width, device=self.device)
        for part, indices in zip(rows.split(CHUNK), torch.arange(count).split(CHUNK)):
            part.copy_(self._read(indices))
        return FeatureSet(rows, self.labels, self.device)

    def batches(self, shards: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """For each list of indices: the features, labels and indices, without skipped images.

        All labels and indices go to the device at once, which leaves a step one look-up.
        """
        if (self.labels < 0).any():
            shards = [shard[self.labels[shard] >= 0] for shard in shards]
        sizes, order = [len(shard) for shard in shards], torch.cat(list(shards))
        all_labels = upload(self.labels[order], self.device).split(sizes)
        all_indices = upload(order, self.device).split(sizes)
        for shard, labels, indices in zip(shards, all_labels, all_indices):
            if isinstance(self.rows, Tensor):
                yield self.rows.index_select(0, indices), labels, indices
            else:
                yield self._read(shard), labels, indices

    def take(self, indices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """One batch, with its indices on the host."""
        features, labels, kept = next(self.batches([indices]))
        return features, labels, kept.cpu()

    def chunks(self, indices: Tensor | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        """The features and labels of these images, or of all."""
        indices = torch.arange(len(self.labels)) if indices is None else indices
        for features, labels, _ in self.batches(indices.split(CHUNK)):
            yield features, labels

    def _read(self, indices: Tensor) -> Tensor:
        places = indices if self.places is None else self.places[indices]
        return upload(torch.as_tensor(self.rows[places.numpy()]), self.device)


def knn_top1(
    train: FeatureSet, val: FeatureSet, columns: slice, k: int = 20, temperature: float = 0.07
) -> float:
    """Each of the k most similar training images votes with exp(cosine / temperature)."""
    # Per chunk of validation: its queries and labels, and its best matches so far with theirs.
    queries = [(F.normalize(features[:, columns]), labels) for features, labels in val.chunks()]
    nearest = [(query[:, :0], labels[:, None][:, :0]) for query, labels in queries]
    for features, labels in train.chunks():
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
        hits += int(topk_hits(tally, labels)[0])
    return 100 * hits / max(1, sum(len(labels) for _, labels in queries))
