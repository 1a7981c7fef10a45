"""Notice when a checkpoint is loaded by other code than the code that wrote it.

A checkpoint holds no code, and weights may fit a model that computes something else: one with
another stride, say. So it keeps a fingerprint: one synthetic test image as validation would prepare
it, and the model's logits for that image. Code that loads it must reproduce both, to within 1%.
"""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from common.accuracy import same_outputs
from common.locking import OUT_OF_MEMORY

from data import Data, to_input, to_tensor
from flags import UsageError
from images import drawn_image
from model import evaluating

Fingerprint = dict[str, Any]  # "image", whether it "is_drawn", and "logits"


def take(model: nn.Module, data: Data, usual_transform: Callable) -> Fingerprint:
    image = _as_validated(data, usual_transform)
    is_drawn = image is not None
    if image is None:  # any image of the right shape still shows a change of the model
        noise = torch.rand(data.sample[0].shape, generator=torch.Generator().manual_seed(0))
        image = noise.to(data.sample) if data.sample.is_floating_point() else (255 * noise).byte()
    return {"image": image, "is_drawn": is_drawn, "logits": _logits(model, image, data.args)}


def renew(earlier: Any, model: nn.Module, args: Namespace) -> Fingerprint:
    """The fingerprint of the weights as they are now, unless they have diverged."""
    logits = _logits(model, earlier["image"], args)
    if not all(tensor.isfinite().all() for tensor in [logits, *model.parameters()]):
        raise UsageError("the weights or their outputs are not finite; lower --lr")
    return {**earlier, "logits": logits}


def check_model(saved: Fingerprint, model: nn.Module, args: Namespace) -> None:
    logits = _logits(model, saved["image"], args)
    if not logits.isfinite().all():
        raise UsageError("the checkpoint's outputs are not finite: its weights have diverged")
    if not same_outputs(logits, saved["logits"]):
        raise UsageError(
            "the model that create_model builds does not give the checkpoint's outputs.\n"
            "Use the scripts and the model flags of the project that wrote it, without later edits."
            " The vision-recipes command takes that project as --code FOLDER."
        )


def check_input(saved: Fingerprint, usual_transform: Callable, data: Data | None = None) -> None:
    """Stop unless validation_transform, or the validation set's own, gives the saved image."""
    images = [to_tensor(usual_transform(drawn_image()))]
    if data:
        images += [_as_validated(data, usual_transform) if saved["is_drawn"] else data.sample[0]]
    before = saved["image"]
    for image in images:
        is_alike = image is not None and (image.shape, image.dtype) == (before.shape, before.dtype)
        if is_alike and (not saved["is_drawn"] or same_outputs(image.float(), before.float())):
            return
    raise UsageError(
        "validation_transform does not prepare an image as the run's validation did.\n"
        "Use the scripts of the project that wrote it, and make that function do what the run did."
        " The vision-recipes command takes that project as --code FOLDER."
    )


def _as_validated(data: Data, usual_transform: Callable) -> Any:
    """The test image, prepared as the validation images are, or None if we cannot tell how."""
    dataset = getattr(data.val_set, "dataset", data.val_set)  # look inside a Subset
    transform = getattr(dataset, "transform", None) or usual_transform
    with suppress(Exception):  # your own transform may not take a PIL image
        image = to_tensor(transform(drawn_image()))
        if (image.shape, image.dtype) == (data.sample[0].shape, data.sample.dtype):
            return image
    return None


@torch.no_grad()
def _logits(model: nn.Module, image: Tensor, args: Namespace) -> Tensor:
    try:
        with evaluating(model):
            return model(to_input(image[None], args)).cpu()
    except RuntimeError as error:
        if OUT_OF_MEMORY.search(str(error)):
            raise
        size, cause = image.shape[-1], str(error).splitlines()[0]
        raise UsageError(f"the model fails at an image size of {size}: {cause}") from error
