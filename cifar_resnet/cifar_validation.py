"""Score every test picture exactly once, however many ranks share the work."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.meters import ScoreMeter

from cifar_batches import normalise
from cifar_files import Split
from cifar_machine import autocast

CHUNK = 100  # pictures; small enough for a CPU's cache


@torch.no_grad()
def score_share(
    model: nn.Module, test: Split, precision: str, rank: int, world_size: int, tta: bool = False
) -> ScoreMeter:
    """The sums of one rank's pictures, for the caller to add up over the ranks.

    Whole chunks are dealt out, with no padding. A picture then has the same neighbours at any
    rank count, so that not even rounding can change a score.
    """
    model.eval()
    device = test.labels.device
    meter = ScoreMeter(device)
    chunks = list(zip(test.images.split(CHUNK), test.labels.split(CHUNK)))
    for images, labels in chunks[rank::world_size]:
        views = six_views(normalise(images)) if tta else [normalise(images)]
        with autocast(device, precision):
            logits = torch.stack([model(view).float() for view in views]).mean(0)
        meter.add(logits, labels)
    return meter


def six_views(images: Tensor) -> list[Tensor]:
    """The pictures as they are and moved one pixel either way along the diagonal, each mirrored."""
    padded = F.pad(images, [1] * 4, mode="reflect")
    crops = [padded[:, :, corner : corner + 32, corner : corner + 32] for corner in range(3)]
    return [view for crop in crops for view in (crop, crop.flip(3))]
