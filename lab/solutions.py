"""The solutions to exercises.py. Try each one yourself first."""

from __future__ import annotations

import math
from collections.abc import Callable

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import Tensor, nn


def average_over_ranks(
    gradient: Tensor,
    shard_size: int,
    batch_size: int,
    ranks: int,
    send: Callable[[Tensor], None],
    receive: Callable[[], Tensor],
) -> Tensor:
    # Weigh each shard by its size. A plain mean over the ranks is right only for equal shards.
    passing = gradient * shard_size / batch_size
    total = passing.clone()
    for _ in range(ranks - 1):
        send(passing)
        passing = receive()  # pass on what came, not the total, or ranks would count twice
        total += passing
    return total


def shard_for_step(step: int, count: int, batch_size: int, rank: int, ranks: int) -> list[int]:
    epoch, position = divmod(step, math.ceil(count / batch_size))
    # The seed is the epoch alone, so every rank draws the same order, and so does a resumed run.
    order = torch.randperm(count, generator=torch.Generator().manual_seed(epoch))
    batch = order[position * batch_size : (position + 1) * batch_size]
    return batch[rank::ranks].tolist()


def learning_rate(step: int, peak: float, warmup_steps: int, total_steps: int) -> float:
    if step < warmup_steps:
        return peak * (step + 1) / warmup_steps
    progress = (step - warmup_steps) / (total_steps - warmup_steps)
    return peak * (1 + math.cos(math.pi * progress)) / 2


class Validator(pl.LightningModule):
    def __init__(self, model: nn.Module, num_classes: int) -> None:
        super().__init__()
        self.model, self.num_classes = model, num_classes

    def on_validation_epoch_start(self) -> None:
        self.hits = torch.zeros(self.num_classes, device=self.device)
        self.images = torch.zeros(self.num_classes, device=self.device)

    def validation_step(self, batch: tuple[Tensor, Tensor]) -> None:
        # Only count here. Lightning would average a value that is logged for each batch.
        images, labels = batch
        is_right = self.model(images).argmax(1) == labels
        self.hits += labels[is_right].bincount(minlength=self.num_classes)
        self.images += labels.bincount(minlength=self.num_classes)

    def on_validation_epoch_end(self) -> None:
        recalls = (self.hits / self.images)[self.images > 0]
        self.log("balanced_accuracy", recalls.mean())


def nearest_neighbours(queries: Tensor, features: Tensor, labels: Tensor, k: int) -> Tensor:
    # Without the normalising, a long vector would be everybody's neighbour.
    similarities = F.normalize(queries, dim=1) @ F.normalize(features, dim=1).T  # (Q, N)
    nearest = similarities.topk(k, dim=1).indices  # (Q, k)
    votes = F.one_hot(labels[nearest]).sum(1)  # (Q, classes)
    return votes.argmax(1)


def caffe2_step(
    weight: Tensor, gradient: Tensor, velocity: Tensor, lr: float, momentum: float
) -> tuple[Tensor, Tensor]:
    change = lr * gradient
    velocity = momentum * velocity + change
    return weight - (change + momentum * velocity), velocity
