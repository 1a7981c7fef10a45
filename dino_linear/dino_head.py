"""Linear heads at several learning rates at once, and the choice between them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.meters import ScoreMeter, Scores

from dino_features import (
    CHUNK,
    FeatureSet,
    knn_top1,  # noqa: F401 (also importable from here)
    upload,
)
from plumbing import UsageError
from scorecard import Predictions, Scorecard

RATES = (0.00003, 0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1)  # for a batch of 256
OTHER_RATES = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0)  # pooled features are shorter vectors
MOMENTUM = 0.9
SMALL_DATA, FOLDS = 1000, 5  # with fewer training images, cross-validate in this many folds
DOUBT = 0.5  # this many of the held-out images are taken to have a random label: see `judge`


def rate_factor(step: int, total_steps: int, global_batch_size: int) -> float:
    """What --lr is multiplied by at step 0, 1, 2...: the batch over 256, and a cosine to zero."""
    return global_batch_size / 256 * (1 + math.cos(math.pi * step / total_steps)) / 2


def new_head(width: int, outputs: int, seed: int) -> dict[str, Tensor]:
    weight = 0.01 * torch.randn(outputs, width, generator=torch.Generator().manual_seed(seed))
    return {"weight": weight, "bias": torch.zeros(outputs)}


def balanced_weights(labels: Tensor) -> Tensor:
    """A weight for each image, 1 on average, such that every class has the same total."""
    counts = labels.bincount()
    return len(labels) / (counts.count_nonzero() * counts[labels])


def hold_out(labels: Tensor, seed: int) -> Tensor:
    """A mask of a tenth of each class. A class of one image keeps it."""
    held = torch.zeros(len(labels), dtype=torch.bool)
    for members in _shuffled_by_class(labels, seed).split(labels.bincount().tolist()):
        held[members[: (len(members) + 8) // 10]] = True
    return held


def deal_folds(labels: Tensor, seed: int, folds: int) -> Tensor:
    """A mask (N, folds) of the images that each fold holds out. A single fold is `hold_out`'s."""
    if folds == 1:
        return hold_out(labels, seed)[:, None]
    held = torch.zeros(len(labels), folds, dtype=torch.bool)
    held[_shuffled_by_class(labels, seed), torch.arange(len(labels)) % folds] = True
    held[labels.bincount()[labels] == 1] = False
    return held


def _shuffled_by_class(labels: Tensor, seed: int) -> Tensor:
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
    return order[labels[order].argsort(stable=True)]


def cross_entropies(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits, labels, reduction="none")


class Heads(nn.Module):
    """Linear heads that share one matrix product, each with its own learning rate.

    The first head of each rate learns from every image. With several rates, it has a twin for
    each fold, which never learns from that fold's images. So the twins can judge the rate, and no
    second round of training is needed. The heads are ordered by fold, then by rate.
    """

    def __init__(self, rates: Sequence[float], start: dict[str, Tensor], folds: int = 1) -> None:
        super().__init__()
        self.rates = list(rates)
        self.copies = 1 + folds if len(rates) > 1 else 1
        self.weight = nn.Parameter(start["weight"].repeat(self.copies * len(rates), 1, 1))
        self.bias = nn.Parameter(start["bias"].repeat(self.copies * len(rates), 1))
        self.scales: Tensor
        self.register_buffer("scales", torch.tensor(self.rates * self.copies), persistent=False)

    def forward(self, features: Tensor) -> Tensor:
        """(N, width) to logits (N, heads, outputs)."""
        return _logits(features, self.weight, self.bias)

    def losses(
        self,
        logits: Tensor,
        labels: Tensor,
        loss: Callable[[Tensor, Tensor], Tensor] = cross_entropies,
    ) -> Tensor:
        """(N, heads). `loss` sees all heads' logits as one long batch."""
        targets = labels[:, None].expand(logits.shape[:2]).flatten()
        losses = loss(logits.flatten(0, 1), targets)
        if losses.shape != targets.shape:
            raise UsageError("compute_losses must return a loss for each image, not their mean")
        return losses.view(logits.shape[:2])

    def loss_weights(self, held: Tensor) -> Tensor:
        """(N, heads): a head's learning rate, or 0 for an image that its fold holds out.

        For SGD without weight decay, scaling a head's loss is the same as scaling its rate.
        """
        weights = self.scales.repeat(len(held), 1).view(len(held), self.copies, len(self.rates))
        if self.copies > 1:
            weights[:, 1:] *= ~held.view(len(held), self.copies - 1, 1)
        return weights.flatten(1)

    def objective(self, losses: Tensor, held: Tensor) -> Tensor:
        """The sum that training minimises."""
        return (losses * self.loss_weights(held)).sum()

    def adopt(self, optimizer: torch.optim.Optimizer) -> None:
        """Adam and others ignore a loss's scale. For them, scale each head's update instead."""
        decays = any(group.get("weight_decay") for group in optimizer.param_groups)
        if type(optimizer) is torch.optim.SGD and not decays:
            return
        rates, self.scales = self.scales, torch.ones_like(self.scales)
        before: list[Tensor] = []

        def remember(*_: Any) -> None:
            before[:] = [self.weight.data.clone(), self.bias.data.clone()]

        def rescale(*_: Any) -> None:
            self.weight.data.copy_(before[0].lerp(self.weight.data, rates[:, None, None]))
            self.bias.data.copy_(before[1].lerp(self.bias.data, rates[:, None]))

        optimizer.register_step_pre_hook(remember)
        optimizer.register_step_post_hook(rescale)

    def head(self, index: int) -> dict[str, Tensor]:
        return {name: each[index].detach().cpu().clone() for name, each in self.named_parameters()}

    @torch.no_grad()
    def validate(self, val: FeatureSet) -> list[Scores]:
        """Each rate's score, by its first head."""
        count = len(self.rates)
        meter = HeadMeter(count, val.device)
        for features, labels in val.chunks():
            logits = _logits(features, self.weight[:count], self.bias[:count])
            meter.add(logits, labels, self.losses(logits, labels), top5=True)
        return meter.scores()

    @torch.no_grad()
    def judge(self, train: FeatureSet, held: Tensor, balanced: bool = False) -> list[Scores]:
        """Each rate's score on the held-out images, each by the twin that has not learnt it.

        If a few images are all right, their loss falls as far as the rate rises, while the head
        grows sure of its mistakes elsewhere. Label smoothing charges it for such a mistake, and
        fades as the images grow in number.
        """
        count, device = len(self.rates), train.device
        is_held, folds = held.view(len(held), -1).max(1)
        scored = (is_held & (train.labels >= 0)).nonzero().flatten()
        weights = balanced_weights(train.labels[scored]) if balanced else torch.ones(len(scored))
        parts = zip(
            upload(folds[scored], device).split(CHUNK), upload(weights, device).split(CHUNK)
        )
        effective_count = len(scored) ** 2 / max(1.0, weights.square().sum().item())
        smoothing = DOUBT / max(1.0, effective_count)
        loss = partial(F.cross_entropy, reduction="none", label_smoothing=smoothing)
        meter = HeadMeter(count, device)
        for (features, labels, _), (fold, weight) in zip(train.batches(scored.split(CHUNK)), parts):
            twins = _logits(features, self.weight[count:], self.bias[count:])
            twins = twins.unflatten(1, (self.copies - 1, count))  # (N, folds, rates, outputs)
            logits = twins[torch.arange(len(labels), device=device), fold]
            meter.add(
                logits, labels, self.losses(logits, labels, loss) * weight[:, None], top5=True
            )
        return meter.scores()


def _logits(features: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.linear(features, weight.flatten(0, 1), bias.flatten()).unflatten(1, bias.shape)


def best_rate(scores: Sequence[Scores]) -> int:
    """The index of the lowest held-out loss. Accuracy on few images is too coarse to rank by."""
    losses = [each.loss if math.isfinite(each.loss) else math.inf for each in scores]
    return losses.index(min(losses))


class HeadMeter:
    """ScoreMeter's sums for many heads at once, (heads, 4). Adding never waits for a GPU."""

    def __init__(
        self, heads: int, device: torch.device, sums: Sequence[Sequence[float]] = ()
    ) -> None:
        dtype = torch.float32 if device.type == "mps" else torch.float64  # MPS has no float64
        rows = [*sums, *[[0] * 4] * (heads - len(sums))]
        self.sums = torch.tensor(rows, dtype=dtype, device=device)
        self._loss, self._top1, self._top5, self._samples = self.sums.unbind(1)  # views

    @torch.no_grad()
    def add(self, logits: Tensor, labels: Tensor, losses: Tensor, top5: bool = False) -> None:
        """Count one batch: logits (N, heads, outputs), labels (N,) and losses (N, heads)."""
        self._loss += losses.sum(0)
        self._top1 += (logits.argmax(2) == labels[:, None]).sum(0)
        self._samples += len(labels)
        if top5:
            likeliest = logits.topk(min(5, logits.shape[2])).indices
            self._top5 += (likeliest == labels[:, None, None]).sum((0, 2))

    def lowest_loss(self) -> float:
        """Not finite only if every head has diverged. A high rate may do so alone."""
        losses = [each.loss for each in self.scores()]
        return min(filter(math.isfinite, losses), default=math.nan)

    def scores(self) -> list[Scores]:
        scores = []
        for loss, top1, top5, samples in self.sums.tolist():
            divisor = max(samples, 1)
            percent = 100 if math.isfinite(loss) else 0  # a head that has diverged has no hits
            accuracies = percent * top1 / divisor, percent * top5 / divisor
            scores.append(Scores(loss / divisor, *accuracies, round(samples)))
        return scores


class ClassMeter(ScoreMeter):
    """One head's ScoreMeter, which also keeps each image's prediction."""

    def __init__(self, device: torch.device, classes: Sequence[str]) -> None:
        super().__init__(device)
        self.classes = classes
        self._predictions = Predictions(classes, device)
        self._merged: Scorecard | None = None

    def add(
        self,
        logits: Tensor,
        labels: Tensor,
        loss_sum: Tensor | None = None,
        indices: Tensor | None = None,
    ) -> None:
        """Without `indices`, the images are numbered as they come."""
        if indices is None:
            indices = self.scores().samples + torch.arange(len(labels))
        super().add(logits, labels, loss_sum)
        self._predictions.add(indices, logits, labels)

    def merge(self, gather: Callable[[Any], Sequence[Any]]) -> None:
        """Take in all ranks' images. They must all call this together, after their last batch."""
        self.sums = torch.stack(list(gather(self.sums))).sum(0)
        self._merged = self._predictions.scorecard(gather)

    def scorecard(self) -> Scorecard:
        return self._merged or self._predictions.scorecard()

    def per_class(self) -> dict[str, float | None]:
        return self.scorecard().as_result()["per_class_top1"]


def score(head: dict[str, Tensor], val: FeatureSet, classes: Sequence[str]) -> ClassMeter:
    meter = ClassMeter(val.device, classes)
    weight, bias = (head[name].to(val.device) for name in ("weight", "bias"))
    for features, labels, indices in val.batches(torch.arange(len(val.labels)).split(CHUNK)):
        meter.add(F.linear(features, weight, bias), labels, indices=indices)
    return meter
