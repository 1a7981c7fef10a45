"""The solutions to exercises.py. Try each one yourself first."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor


def average_over_ranks(
    gradient: Tensor, ranks: int, send: Callable[[Tensor], None], receive: Callable[[], Tensor]
) -> Tensor:
    total, passing = gradient.clone(), gradient
    for _ in range(ranks - 1):
        send(passing)
        passing = receive()  # pass on what came, not the total, or ranks would count twice
        total += passing
    return total / ranks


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
