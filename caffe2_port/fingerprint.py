"""Notice when a checkpoint is loaded by other code than the code that wrote it.

A checkpoint holds no code, and weights may fit a model that computes something else: one with
another stride, say. So it keeps a fingerprint, which is one drawn image as validation would
prepare it, and the model's logits for that image. Whoever loads it must get both again.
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
    """Patches of colour, which any change of a crop, a size or a colour will alter."""
    # They are dull, so that a transform which only raises the contrast alters them too.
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
            "the model that create_model builds does not give the checkpoint's outputs.\n"
            "Use the scripts and the model flags of the project that wrote it, without later edits."
            " The vision-recipes command takes that project as --code FOLDER."
        )


def check_input(saved: dict[str, Tensor], ways: list[list[Transform]], args: Namespace) -> None:
    if not any(same_outputs(drawn_input(way, args), saved["input"]) for way in ways):
        raise UsageError(
            "validation_transform does not prepare an image as the run's validation did.\n"
            "Use the scripts of the project that wrote it, and put its transforms in that function."
            " The vision-recipes command takes that project as --code FOLDER."
        )
