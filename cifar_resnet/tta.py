"""Test-time augmentation (TTA): classify six views of an image, and average their logits."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CONFIDENT_MARGIN = 2.0  # if the best logit leads the second by this much, the model counts as sure


def six_views(images: Tensor) -> list[Tensor]:
    """The images, two copies shifted diagonally by one pixel, and the mirrors of all three."""
    padded = F.pad(images, [1] * 4, mode="reflect")
    crops = [images, padded[:, :, :-2, :-2], padded[:, :, 2:, 2:]]
    return [view for crop in crops for view in (crop, crop.flip(3))]


def logits_with_tta(model: nn.Module, images: Tensor, only_if_unsure: bool) -> Tensor:
    """With `only_if_unsure`, the images that the model is sure about get only their first view.

    That saves most of the time. The idea is from hiverge/cifar10-speedrun.
    """
    logits = model(images).float()
    chosen = torch.arange(len(images), device=images.device)
    if only_if_unsure:
        best, second = logits.topk(2).values.unbind(1)
        chosen = chosen[best - second < CONFIDENT_MARGIN]
    if len(chosen):
        others = [model(view).float() for view in six_views(images[chosen])[1:]]
        logits[chosen] = torch.stack([logits[chosen], *others]).mean(0)
    return logits
