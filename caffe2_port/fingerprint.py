"""Detect when a checkpoint is loaded by code that computes differently from the code that wrote it.

A checkpoint contains no code, so its weights may load into a different model, such as one with
another stride. So it stores a fingerprint: a synthetic test image, as validation prepares it, and
the model's logits for that image. Code that loads the checkpoint must reproduce both, to within 1%
of their largest value.
"""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from common.accuracy import same_outputs

from data import Transform, to_input, to_tensor, transformed
from flags import UsageError
from model import evaluating


def drawn_input(transforms: Sequence[Transform], args: Namespace) -> Tensor:
    """A synthetic test image of coloured patches. Any change of crop, size or colour alters it."""
    # The contrast is low, so that a transform that only raises the contrast alters the image too.
    patches = np.random.RandomState(0).randint(32, 192, size=(14, 15, 3), dtype=np.uint8)
    pixels = to_tensor(transformed(patches.repeat(20, 0).repeat(20, 1), transforms, None), args)
    channels = torch.arange(args.num_channels) % 3  # null input may have any number
    return to_input(pixels[None, :, :, channels], args).cpu()


@torch.no_grad()
def take(model: nn.Module, image: Tensor) -> dict[str, Tensor]:
    with evaluating(model):
        logits = model(image.to(next(model.parameters()).device)).cpu()
    if not all(tensor.isfinite().all() for tensor in [logits, *model.parameters()]):
        raise UsageError("the weights or their outputs are not finite: they diverged; lower --lr")
    return {"input": image, "logits": logits}


def check_model(saved: dict[str, Tensor], model: nn.Module) -> None:
    if not same_outputs(take(model, saved["input"])["logits"], saved["logits"]):
        raise UsageError(
            "the model from create_model does not reproduce the checkpoint's outputs.\n"
            "Use the scripts and model flags that wrote the checkpoint, without later edits."
            " With the vision-recipes command, pass their folder as --code FOLDER."
        )


def check_input(
    saved: dict[str, Tensor], pipelines: list[list[Transform]], args: Namespace
) -> None:
    if not any(same_outputs(drawn_input(pipeline, args), saved["input"]) for pipeline in pipelines):
        raise UsageError(
            "validation_transform does not prepare an image as the run's validation did.\n"
            "Use the scripts that wrote the checkpoint, with all validation transforms in that "
            "function. With the vision-recipes command, pass their folder as --code FOLDER."
        )
