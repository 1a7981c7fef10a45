"""Who takes which image when. It follows from the step alone, so a resume has nothing to lose."""

from __future__ import annotations

import math
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from image_folder import (
    Loader,
    outlast_sigterm,  # noqa: F401 (also importable from here)
)


@dataclass
class EpochPlan:
    """One shuffled order per epoch, cut into global batches, each sharded over the ranks.

    Nothing is padded and nothing dropped: the last batch may be short, and a shard empty.
    """

    count: int  # images
    seed: int
    epoch: int
    global_batch_size: int
    micro_batch_size: int
    rank: int
    world_size: int
    labels: np.ndarray | None = None  # with these, every class comes equally often

    @cached_property
    def order(self) -> np.ndarray:
        """The index of the image at each place of the epoch."""
        random = np.random.default_rng([self.seed, self.epoch])
        if self.labels is None:
            return random.permutation(self.count)
        return balanced_order(self.labels, random)

    def global_batch(self, step: int) -> np.ndarray:
        return self.order[self._places(step)]

    def micro_batches(self, step: int) -> list[np.ndarray]:
        return [self.order[places] for places in self._own_places(step)]

    def keys(self, steps: range) -> Iterator[list[tuple[int, int]]]:
        """What the loader fetches for these steps: a list of (epoch, index) per micro-batch."""
        for step in steps:
            for places in self._own_places(step):
                yield [self._key(place) for place in places.tolist()]

    def _places(self, step: int) -> np.ndarray:
        start = step % math.ceil(self.count / self.global_batch_size) * self.global_batch_size
        return np.arange(start, min(start + self.global_batch_size, self.count))

    def _own_places(self, step: int) -> list[np.ndarray]:
        """This rank's shard of a step, in even parts: 33 images go as 17 + 16, not 32 + 1."""
        shard = self._places(step)[self.rank :: self.world_size]
        parts = math.ceil(len(shard) / self.micro_batch_size)
        return np.array_split(shard, parts) if parts else []

    def _key(self, place: int) -> tuple[int, int]:
        """The key seeds the augmentation. A balanced epoch repeats images, so it counts places."""
        draw = self.epoch if self.labels is None else self.epoch * self.count + place
        return draw, int(self.order[place])


def balanced_order(labels: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """As many indices as labels, split evenly between the classes.

    A class repeats an image only after using all of its others.
    """
    classes = random.permutation(np.unique(labels))  # the first ones take the remainder
    parts = []
    for label, places in zip(classes, np.array_split(np.arange(len(labels)), len(classes))):
        members = random.permutation(np.flatnonzero(labels == label))
        parts.append(np.resize(members, len(places)))
    return random.permutation(np.concatenate(parts))


def validation_keys(count: int, batch_size: int, rank: int, world_size: int) -> list[range]:
    """Whole batches are sharded, so an image has the same neighbours at any rank count."""
    starts = range(0, count, batch_size)[rank::world_size]
    return [range(start, min(start + batch_size, count)) for start in starts]


def load(
    dataset: Dataset, keys: Iterable[Any], workers: int, device: torch.device
) -> Generator[Any, None, None]:
    """The batches for `keys`, in a single pass. Closing this generator ends its workers."""
    with Loader(dataset, workers, device) as loader:
        yield from loader.batches(keys)
