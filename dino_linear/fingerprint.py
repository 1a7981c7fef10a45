"""Detect edited code, by its outputs for two synthetic test images.

Neither the cache nor a checkpoint contains code, so both would load under code that computes
something else. They therefore keep these outputs, and the code that opens them must reproduce them.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn

from common.accuracy import same_outputs

from data import to_input, to_tensor
from flags import UsageError, changed
from model import Backbone

# Which code is to blame if a part of the fingerprint differs
SUSPECTS = {
    "pixels": "validation_transform",
    "features": "validation_transform or the backbone",
    "logits": "the head",
}


def noise(width: int, height: int) -> Image.Image:
    patches = np.random.RandomState(0).randint(0, 256, (30, 40, 3), np.uint8)
    return Image.fromarray(patches).resize((width, height))


def pixels(transform: Callable) -> Tensor:
    """Transform a large, tall, low-contrast image with a border, and keep some of its pixels.

    The image is unusual on purpose: an edit such as trimming borders changes no ordinary one.
    """
    dull = noise(20, 60).point(lambda level: 60 + level // 3)
    image = ImageOps.expand(dull, border=2).resize((420, 1120), Image.Resampling.NEAREST)
    return to_tensor(transform(image))[:, ::7, ::7].clone()


def sample(backbone: Backbone, transform: Callable) -> dict[str, Tensor]:
    """The test images' pixels and features. On the CPU in fp32, all machines get the same ones."""
    image = to_tensor(transform(noise(400, 300)))
    features = backbone(to_input(image[None], changed(backbone.args, device="cpu")))[0]
    if not features.isfinite().all():
        raise UsageError("the backbone's features are not finite: its weights have diverged")
    return {"pixels": pixels(transform), "features": features}


@torch.no_grad()
def take(head: nn.Module, sample: dict[str, Tensor]) -> dict[str, Tensor]:
    """A checkpoint's fingerprint: the sample, and the logits that a head in eval mode gives it."""
    logits = head(sample["features"][None].to(next(head.parameters()).device)).cpu()
    if not logits.isfinite().all():
        raise UsageError("the head's outputs are not finite: its weights diverged; lower --lr")
    return {**sample, "logits": logits}


def check(saved: dict[str, Tensor] | None, head: nn.Module, sample: dict[str, Tensor]) -> None:
    now = take(head, sample)
    for name, before in (saved or {}).items():
        if not same_outputs(now[name].float(), before.float()):
            raise UsageError(
                f"{SUSPECTS[name]} does not give the checkpoint's outputs.\n"
                "Use the scripts and the flags of the project that wrote it, without later edits."
                " The vision-recipes command takes that project as --code FOLDER."
            )
