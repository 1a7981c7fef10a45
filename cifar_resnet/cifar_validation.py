"""Score every test image exactly once, however many ranks share the work."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.meters import ScoreMeter

from cifar_batches import normalise
from cifar_files import Split
from plumbing import autocast

CHUNK = 100  # images; small enough for a CPU's cache
GPU_CHUNK = 1000
SURE_LEAD = 2.0  # when the best logit leads the next by this much, more views change nothing


@torch.no_grad()
def score_share(
    model: nn.Module,
    test: Split,
    precision: str,
    rank: int,
    world_size: int,
    tta: bool = False,
    only_if_unsure: bool = False,
) -> ScoreMeter:
    """The sums over one rank's shard, for the caller to add up over the ranks.

    The ranks take whole chunks, with no padding. An image then has the same neighbours at any
    rank count, so that not even rounding can change a score.
    """
    model.eval()
    device = test.labels.device
    meter = ScoreMeter(device)
    size = CHUNK if device.type == "cpu" else GPU_CHUNK
    chunks = list(zip(test.images.split(size), test.labels.split(size)))
    for pixels, labels in chunks[rank::world_size]:
        images = normalise(pixels)
        with autocast(device, precision):
            logits = model(images).float()
            if tta:
                chosen = unsure(logits) if only_if_unsure else slice(None)
                logits[chosen] = mean_over_views(model, images[chosen], logits[chosen])
        meter.add(logits, labels)
    return meter


def unsure(logits: Tensor) -> Tensor:
    best, second = logits.topk(2).values.unbind(1)
    return best - second < SURE_LEAD


def mean_over_views(model: nn.Module, images: Tensor, logits: Tensor) -> Tensor:
    """Test-time augmentation (TTA), given the `logits` of the images as they are."""
    if len(images) == 0:
        return logits
    views = six_views(images)
    del views[2]  # the images as they are
    return torch.stack([logits, *(model(view).float() for view in views)]).mean(0)


def six_views(images: Tensor) -> list[Tensor]:
    """The images moved by -1, 0 and 1 px along the diagonal, each also mirrored."""
    padded = F.pad(images, [1] * 4, mode="reflect")
    crops = [padded[:, :, corner : corner + 32, corner : corner + 32] for corner in range(3)]
    return [view for crop in crops for view in (crop, crop.flip(3))]
