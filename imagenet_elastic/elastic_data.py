"""Who takes which picture when. It follows from the step alone, so a resume has nothing to lose."""

from __future__ import annotations

import math
import signal
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset


@dataclass
class EpochPlan:
    """One shuffled order per epoch, cut into global batches, each dealt out to the ranks.

    Nothing is padded and nothing dropped: the last batch may be short, and a share empty.
    """

    count: int  # pictures
    seed: int
    epoch: int
    global_batch_size: int
    micro_batch_size: int
    rank: int
    world_size: int

    @cached_property
    def order(self) -> np.ndarray:
        return np.random.default_rng([self.seed, self.epoch]).permutation(self.count)

    def global_batch(self, step: int) -> np.ndarray:
        batch = step % math.ceil(self.count / self.global_batch_size)
        return self.order[batch * self.global_batch_size : (batch + 1) * self.global_batch_size]

    def micro_batches(self, step: int) -> list[np.ndarray]:
        """This rank's share of a step, in even parts: 33 pictures go as 17 + 16, not 32 + 1."""
        share = self.global_batch(step)[self.rank :: self.world_size]
        parts = math.ceil(len(share) / self.micro_batch_size)
        return np.array_split(share, parts) if parts else []

    def keys(self, steps: range) -> Iterator[list[tuple[int, int]]]:
        """What the loader fetches for these steps: a list of (epoch, index) per micro-batch."""
        for step in steps:
            for indices in self.micro_batches(step):
                yield [(self.epoch, index) for index in indices.tolist()]


def validation_keys(count: int, batch_size: int, rank: int, world_size: int) -> list[range]:
    """Whole batches are dealt out, so a picture has the same neighbours at any rank count."""
    starts = range(0, count, batch_size)[rank::world_size]
    return [range(start, min(start + batch_size, count)) for start in starts]


def load(
    dataset: Dataset, keys: Iterable[Any], workers: int, device: torch.device
) -> Generator[Any, None, None]:
    """The batches for `keys`. Closing this generator ends its workers."""
    yield from DataLoader(
        dataset,
        batch_sampler=keys,
        num_workers=workers,
        pin_memory=device.type == "cuda",
        worker_init_fn=outlast_sigterm,
        generator=torch.Generator(),  # or starting a loader would draw from the model's stream
    )


def outlast_sigterm(_worker: int) -> None:
    """Launchers signal the loader's workers too, but the step must end before the save."""
    signal.signal(signal.SIGTERM, lambda *_: signal.alarm(30))
