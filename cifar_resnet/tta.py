"""Test-time augmentation (TTA): classify six views of an image, and average their logits."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

SURE_LEAD = 2.0  # when the best logit leads the next by this much, more views change nothing


def six_views(images: Tensor) -> list[Tensor]:
    """The images as they are, then moved by a pixel each way along the diagonal; all mirrored."""
    padded = F.pad(images, [1] * 4, mode="reflect")
    crops = [images, padded[:, :, :-2, :-2], padded[:, :, 2:, 2:]]
    return [view for crop in crops for view in (crop, crop.flip(3))]


def logits_with_tta(model: nn.Module, images: Tensor, only_if_unsure: bool) -> Tensor:
    logits = model(images).float()
    chosen = torch.arange(len(images), device=images.device)
    if only_if_unsure:
        best, second = logits.topk(2).values.unbind(1)
        chosen = chosen[best - second < SURE_LEAD]
    if len(chosen):
        others = [model(view).float() for view in six_views(images[chosen])[1:]]
        logits[chosen] = torch.stack([logits[chosen], *others]).mean(0)
    return logits
