"""Cut a data set, held on the device as uint8, into augmented batches. No loader is needed."""

from __future__ import annotations

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cifar_files import Split
from cifar_flags import Config

SMALL_SIZE = 24  # px; 56% of the work of a full-sized image


def normalise(images: Tensor) -> Tensor:
    """uint8 to floats from -1 to 1, in the memory layout that convolutions are fastest in."""
    return (images / 127.5 - 1).contiguous(memory_format=torch.channels_last)


class EpochBatches:
    """One epoch's order and augmentation, drawn at once from (seed, epoch).

    An image gets the same treatment whichever rank takes it and wherever a run resumed.
    """

    def __init__(self, data: Split, args: Config, epoch: int) -> None:
        self.data, self.args = data, args
        count, device = len(data.labels), data.labels.device
        draws = np.random.default_rng([args.seed, epoch])
        self.order = torch.tensor(draws.permutation(count), device=device)
        self.corners = torch.tensor(draws.integers(2 * args.shift + 1, size=(count, 2))).to(device)
        # Flips alternate: two epochs show both sides of an image, where coin tosses might not.
        first_side = np.random.default_rng(args.seed).integers(2, size=count)
        self.flipped = torch.tensor((first_side + epoch) % 2 == 1, device=device)

    def share(self, batch: int, rank: int, world_size: int) -> Tensor:
        """One rank's shard of a global batch, as indices. Shards differ by one at most."""
        size = self.args.global_batch_size
        return self.order[batch * size : (batch + 1) * size][rank::world_size]

    def load(self, indices: Tensor, small: bool = False) -> tuple[Tensor, Tensor]:
        images = self.data.images[indices]
        if self.args.flip:
            images = torch.where(self.flipped[indices].view(-1, 1, 1, 1), images.flip(3), images)
        images = normalise(images)
        if self.args.shift:
            images = shift(images, self.corners[indices], self.args.shift)
        if small:
            images = F.interpolate(images, SMALL_SIZE, mode="bilinear")
        return images, self.data.labels[indices]


def shift(images: Tensor, corners: Tensor, margin: int) -> Tensor:
    """Pad by reflection, then crop each image at its own (top, left) corner."""
    padded = F.pad(images, [margin] * 4, mode="reflect")
    windows = padded.unfold(2, 32, 1).unfold(3, 32, 1)  # a view: (N, 3, top, left, 32, 32)
    each, (tops, lefts) = torch.arange(len(images), device=images.device), corners.T
    return windows[each, :, tops, lefts].contiguous(memory_format=torch.channels_last)
