"""The two judges of frozen features: linear heads at several rates at once, and weighted k-NN."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.accuracy import topk_hits
from common.meters import ScoreMeter, Scores

RATES = (0.00003, 0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1)  # for a batch of 256
MOMENTUM = 0.9
CHUNK = 2048  # rows in memory at once


def rate_factor(step: int, total_steps: int, global_batch_size: int) -> float:
    """What --lr is multiplied by at step 0, 1, 2...: the batch over 256, and a cosine to zero."""
    return global_batch_size / 256 * (1 + math.cos(math.pi * step / total_steps)) / 2


def new_head(width: int, outputs: int, seed: int) -> dict[str, Tensor]:
    weight = 0.01 * torch.randn(outputs, width, generator=torch.Generator().manual_seed(seed))
    return {"weight": weight, "bias": torch.zeros(outputs)}


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """From pinned memory, a copy to CUDA does not make the host wait."""
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class FeatureSet(NamedTuple):
    rows: np.ndarray  # (N, width), mapped from the cache
    labels: Tensor  # (N,); negative for a skipped picture
    device: torch.device

    def take(self, indices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The features, labels and indices of those rows that are not skipped."""
        indices = indices[self.labels[indices] >= 0]
        features = torch.from_numpy(self.rows[indices.numpy()])
        return upload(features, self.device), upload(self.labels[indices], self.device), indices

    def chunks(self, indices: Tensor | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        for part in (torch.arange(len(self.labels)) if indices is None else indices).split(CHUNK):
            yield self.take(part)[:2]


def hold_out(labels: Tensor, seed: int) -> Tensor:
    """A mask of a tenth of each class. A class of one picture keeps it."""
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
    by_class = order[labels[order].argsort(stable=True)].split(labels.bincount().tolist())
    held = torch.zeros(len(labels), dtype=torch.bool)
    for members in by_class:
        held[members[: (len(members) + 8) // 10]] = True
    return held


class Heads(nn.Module):
    """Linear heads that share one matrix product, each with its own rate.

    With several rates, each has two heads. The first learns from every picture. Its twin never
    learns from the held-out ones, so it can judge the rate; no second round of training is needed.
    """

    def __init__(self, rates: Sequence[float], start: dict[str, Tensor]) -> None:
        super().__init__()
        self.rates = list(rates)
        copies = 2 if len(rates) > 1 else 1
        self.weight = nn.Parameter(start["weight"].repeat(copies * len(rates), 1, 1))
        self.bias = nn.Parameter(start["bias"].repeat(copies * len(rates), 1))
        self.scales: Tensor
        self.register_buffer("scales", torch.tensor(self.rates * copies), persistent=False)

    def forward(self, features: Tensor) -> Tensor:
        """(N, width) to logits (N, heads, outputs)."""
        logits = F.linear(features, self.weight.flatten(0, 1), self.bias.flatten())
        return logits.unflatten(1, self.bias.shape)

    def losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        """(N, heads)"""
        targets = labels[:, None].expand(-1, logits.shape[1])
        return F.cross_entropy(logits.transpose(1, 2), targets, reduction="none")

    def objective(self, losses: Tensor, held: Tensor) -> Tensor:
        """For SGD without decay, scaling a head's loss is the same as scaling its rate."""
        weights = self.scales.repeat(len(losses), 1)
        weights[:, len(self.rates) :] *= ~held[:, None]
        return (losses * weights).sum()

    def head(self, index: int) -> dict[str, Tensor]:
        return {name: each[index].detach().cpu().clone() for name, each in self.named_parameters()}

    @torch.no_grad()
    def judge(self, train: FeatureSet, held: Tensor) -> list[Scores]:
        """Each rate's score on the held-out pictures."""
        meters = [ScoreMeter(train.device) for _ in self.rates]
        for features, labels in train.chunks(held.nonzero().flatten()):
            for meter, logits in zip(meters, self(features).unbind(1)[len(self.rates) :]):
                meter.add(logits, labels)
        return [meter.scores() for meter in meters]


def best_rate(scores: Sequence[Scores]) -> int:
    """The index of the lowest held-out loss. Accuracy on a small tenth is too coarse to rank by."""
    return int(np.nan_to_num([each.loss for each in scores], nan=np.inf).argmin())


class ClassMeter(ScoreMeter):
    """A ScoreMeter that also counts hits for each class."""

    def __init__(self, device: torch.device, classes: Sequence[str]) -> None:
        super().__init__(device)
        self.classes = classes
        self.counts = torch.zeros(2, len(classes), dtype=torch.int64)  # hits, pictures

    def add(self, logits: Tensor, labels: Tensor, loss_sum: Tensor | None = None) -> None:
        super().add(logits, labels, loss_sum)
        for counts, counted in zip(self.counts, (labels[logits.argmax(1) == labels], labels)):
            counts += counted.cpu().bincount(minlength=len(self.classes))

    def per_class(self) -> dict[str, float | None]:
        pairs = zip(self.classes, *self.counts.tolist())
        return {name: 100 * hits / count if count else None for name, hits, count in pairs}


def score(head: dict[str, Tensor], val: FeatureSet, classes: Sequence[str]) -> ClassMeter:
    meter = ClassMeter(val.device, classes)
    weight, bias = (head[name].to(val.device) for name in ("weight", "bias"))
    for features, labels in val.chunks():
        meter.add(F.linear(features, weight, bias), labels)
    return meter


def knn_top1(
    train: FeatureSet, val: FeatureSet, columns: slice, k: int = 20, temperature: float = 0.07
) -> float:
    """Each of the k most similar training pictures votes with exp(cosine / temperature)."""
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
