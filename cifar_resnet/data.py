"""The data set, which is kept entirely on the device as uint8, and each replica's part of a batch.

A batch is cut out and augmented in a few tensor operations, so no DataLoader is needed.
"""

from __future__ import annotations

import random
import zlib
from argparse import Namespace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from flags import UsageError
from readers import Split

SMALL_SIZE = 24  # px; 56% of the work of a full-sized image


class Data:
    """The splits from create_datasets, checked and moved to the device."""

    def __init__(self, train: Split | None, test: Split, args: Namespace) -> None:
        train = test if train is None else train  # --evaluate reads no training images
        for split in test, train:
            check_split(split, test)
        self.classes = [str(name) for name in test.classes]
        self.digest, self.val_digest = digest(train), digest(test)
        self.train, self.test = train.to(args.device), test.to(args.device)
        # Images that do not fill a last batch are left out. Each epoch leaves out different ones.
        self.steps_per_epoch = len(train.labels) // args.global_batch_size
        self.total_steps = args.epochs * self.steps_per_epoch
        self.last_step = min(self.total_steps, args.max_steps or self.total_steps)

    def validation_chunks(self, rank: int, world_size: int) -> tuple[Tensor, ...]:
        """This rank's batches of test images, as indices. No image is repeated or left out.

        The batches are formed first and then divided among the ranks. So an image is in the same
        batch for any number of ranks, and not even rounding can change a score.
        """
        size = 100 if self.test.images.is_cpu else 1000  # 100 images fit a CPU's cache
        return torch.arange(len(self.test.labels)).split(size)[rank::world_size]


def check_split(split: Split, test: Split) -> None:
    if not isinstance(split, Split):
        raise UsageError("create_datasets must return two Splits; as_split in readers.py makes one")
    images, labels, classes = split
    if images.dtype != torch.uint8 or images.shape != (len(labels), 3, 32, 32):
        raise UsageError("create_datasets must return one uint8 image of 3 x 32 x 32 per label")
    if classes != test.classes:
        raise UsageError("create_datasets returned two splits with different class names")
    in_range = len(labels) > 0 and 0 <= labels.min() <= labels.max() < len(classes)
    if labels.dtype != torch.int64 or not in_range:
        raise UsageError(
            f"create_datasets must return class indices as labels: int64, 0 to {len(classes) - 1}"
        )


def digest(split: Split) -> str:
    """A checksum of all pixels, labels and class names, so that a resume can detect a change."""
    checksum = zlib.crc32(repr(split.classes).encode())
    for tensor in split.labels, split.images:
        checksum = zlib.crc32(tensor.contiguous().numpy().data, checksum)
    return f"{checksum:08x}"


class Batch(NamedTuple):
    images: Tensor  # (N, 3, 32, 32) uint8
    labels: Tensor  # (N,)
    flipped: Tensor  # (N,) whether this epoch mirrors the image
    corners: Tensor  # (N, 2) the top and left of this epoch's crop


class EpochPlan:
    """One epoch's image order and augmentation, generated in advance from (seed, epoch).

    So an image is augmented in the same way whichever rank takes it, and also after a resume.
    """

    def __init__(self, data: Data, args: Namespace, epoch: int) -> None:
        self.data, self.size = data, args.global_batch_size
        count, device = len(data.train.labels), args.device
        draws = np.random.default_rng([args.seed, epoch])
        self.order = torch.tensor(draws.permutation(count), device=device)
        self.corners = torch.tensor(draws.integers(2 * args.shift + 1, size=(count, 2))).to(device)
        # Flips alternate, so any two epochs in a row show each image both mirrored and unmirrored.
        first_flip = np.random.default_rng(args.seed).integers(2, size=count)
        self.flipped = torch.tensor((first_flip + epoch) % 2 == 1, device=device)

    def shard(self, step: int, rank: int, world_size: int) -> Tensor:
        """One rank's part of a step's global batch, as indices. Sizes differ by one at most."""
        start = step % self.data.steps_per_epoch * self.size
        return self.order[start : start + self.size][rank::world_size]

    def batch(self, indices: Tensor) -> Batch:
        images, labels = self.data.train.images[indices], self.data.train.labels[indices]
        return Batch(images, labels, self.flipped[indices], self.corners[indices])


def seed_everything(*numbers: int) -> None:
    """Seed all random generators from numbers that a resume repeats, such as (seed, step, rank)."""
    seed = int(np.random.SeedSequence(numbers).generate_state(1)[0])
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def normalise(images: Tensor) -> Tensor:
    """uint8 to floats from -1 to 1."""
    return images / 127.5 - 1


def flip(images: Tensor, chosen: Tensor) -> Tensor:
    return torch.where(chosen.view(-1, 1, 1, 1), images.flip(3), images)


def shift(images: Tensor, corners: Tensor, margin: int) -> Tensor:
    """Pad by reflection, then crop each image at its own (top, left) corner."""
    padded = F.pad(images, [margin] * 4, mode="reflect")
    windows = padded.unfold(2, 32, 1).unfold(3, 32, 1)  # a view: (N, 3, top, left, 32, 32)
    each = torch.arange(len(images), device=images.device)
    tops, lefts = corners.T
    return windows[each, :, tops, lefts]


def shrink(images: Tensor) -> Tensor:
    return F.interpolate(images, SMALL_SIZE, mode="bilinear")
