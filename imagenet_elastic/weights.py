"""Load weights into a model: strictly, but under any wrapper's keys, and with a new head."""

from __future__ import annotations

import re
import sys
from argparse import Namespace
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import suppress

import torch
from torch import Tensor, nn
from torchvision import models

from common.meters import say

from checkpoint import Checkpoint
from flags import UsageError
from model import TORCHVISION, for_channels, head_layers, torchvision_model

WRAPPERS = ("module", "_orig_mod")  # DataParallel and torch.compile add these, at any depth
SIDE_HEADS = ("aux1.", "aux2.", "AuxLogits.")  # of GoogLeNet and Inception, and not built here
OLD_DENSENET_KEY = re.compile(r"(denselayer\d+\.(?:norm|conv))\.([12]\.)")  # norm.1 is norm1
IMAGENET_CLASSES = models.ResNet18_Weights.DEFAULT.meta["categories"]


@torch.no_grad()
def load_pretrained(
    model: nn.Module, found: Checkpoint, classes: list[str], args: Namespace
) -> int:
    """Load --weights strictly, except for the head. Return how many classes are new to it.

    Classes that the weights already know keep their output weights.
    """
    weights = adapt(model, found.state_dict, args.image_size)
    if own := own_head(model, weights):
        say(f"note: {own} differs from the head in the weights, so it starts anew")
        weights = {key: value for key, value in weights.items() if not key.startswith(f"{own}.")}
        weights |= model.get_submodule(own).state_dict(prefix=f"{own}.")
    rows = {} if own else rows_by_class(found, model, weights, classes)
    if lost := [name for name in found.classes or [] if name not in classes]:
        more = f" and {len(lost) - 10} more" if len(lost) > 10 else ""
        say(f"note: the data lacks {', '.join(lost[:10])}{more}, which the model will forget")

    for key, tensor in head_state(model).items():
        # From zero, a head sends no random gradient into the pretrained layers. SGD keeps the
        # random start, and so does SqueezeNet, whose last ReLU would pass no gradient at zero.
        if args.optimizer == "adamw" and not isinstance(model, models.SqueezeNet):
            tensor.zero_()
        for label, name in enumerate(classes):
            if name in rows:
                tensor[label] = weights[key][rows[name]]
        weights[key] = tensor
    try:
        load_strictly(model, weights, f"--weights {args.weights}")
    except UsageError as error:
        raise UsageError(f"{error}\n{name_the_arch(found.state_dict)}") from error
    kept = sum(name in rows for name in classes)
    say(f"note: the weights already know {kept} of the classes, and {len(classes) - kept} are new")
    return len(classes) - kept


def head_state(model: nn.Module) -> dict[str, Tensor]:
    heads = tuple(f"{name}." for name in head_layers(model))
    return {key: value for key, value in model.state_dict().items() if key.startswith(heads)}


def own_head(model: nn.Module, weights: Mapping[str, Tensor]) -> str | None:
    """The name of a custom head, such as `fc`, if its layers differ from those in the weights."""
    block, _, _ = next(iter(head_layers(model))).rpartition(".")
    own = model.get_submodule(block).state_dict(prefix=f"{block}.")
    if not block or any(tensor.ndim > 2 for tensor in own.values()):  # that is more than a head
        return None
    theirs = {key: value for key, value in weights.items() if key.startswith(f"{block}.")}
    # Ignore the number of outputs, which depends on the classes.
    shapes = [{key: value.shape[1:] for key, value in each.items()} for each in (own, theirs)]
    return block if shapes[0] != shapes[1] else None


def rows_by_class(
    found: Checkpoint, model: nn.Module, weights: Mapping[str, Tensor], classes: list[str]
) -> dict[str, int]:
    """For each class that the weights know, by name or by number, its row in their head."""
    own = head_state(model)
    if any(key not in weights or weights[key].shape[1:] != own[key].shape[1:] for key in own):
        return {}
    outputs = len(weights[next(iter(own))])
    if found.classes:
        return {name: row for row, name in enumerate(found.classes[:outputs])}
    if all(map(str.isdecimal, classes)) and sorted(map(int, classes)) == list(range(outputs)):
        return {name: int(name) for name in classes}
    if outputs != len(IMAGENET_CLASSES):
        return {}
    if any(re.fullmatch(r"n\d{8}", name) for name in classes):  # WordNet's ids
        from timm.data import ImageNetInfo

        return {name: row for row, name in enumerate(ImageNetInfo().label_names())}
    return {name: row for row, name in enumerate(IMAGENET_CLASSES)}


def load_strictly(model: nn.Module, weights: Mapping[str, Tensor], source: str) -> None:
    weights = OrderedDict(weights)
    if isinstance(model, models.MNASNet):  # which loads nothing without its version
        vars(weights)["_metadata"] = {"": {"version": 2}}
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        cause = str(error).strip().splitlines()[-1].strip()[:160]
        raise UsageError(f"{source} does not fit --arch or create_model: {cause}") from error


def adapt(model: nn.Module, weights: Mapping[str, Tensor], image_size: int) -> dict[str, Tensor]:
    """The weights under the model's own keys, converted to its channels and its image size."""
    own = model.state_dict()
    keys = [OLD_DENSENET_KEY.sub(r"\1\2", unwrapped(key)) for key in weights]
    own_keys = {unwrapped(key): key for key in own}
    # What all keys begin with, such as Lightning's "model.", is an attribute that held the model.
    while own_keys.keys().isdisjoint(keys) and all("." in key for key in keys):
        if len({key.partition(".")[0] for key in keys}) != 1:
            break
        keys = [key.partition(".")[2] for key in keys]
    adapted = {
        own_keys.get(key, key): value
        for key, value in zip(keys, weights.values())
        if key in own_keys or not key.startswith(SIDE_HEADS)
    }
    for key in adapted.keys() & own.keys():
        if adapted[key].ndim == own[key].ndim == 4 and adapted[key].shape[1] == 3:  # it takes RGB
            adapted[key] = for_channels(adapted[key], own[key].shape[1])
    with_our_head = adapted | head_state(model)
    if all(key in own and own[key].shape == value.shape for key, value in with_our_head.items()):
        return adapted
    # Weights of another architecture can trip these converters. The strict load then names them.
    with suppress(AssertionError, KeyError, RuntimeError, ValueError):
        if isinstance(model, models.VisionTransformer):
            resize = models.vision_transformer.interpolate_embeddings
            return resize(image_size, model.patch_size, OrderedDict(adapted))
        family = sys.modules.get(type(model).__module__)  # each of timm's has its own converter
        if family and hasattr(family, "checkpoint_filter_fn"):
            return family.checkpoint_filter_fn(dict(adapted), model)
    return adapted


def unwrapped(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in WRAPPERS)


def name_the_arch(weights: Mapping[str, Tensor]) -> str:
    """Advice on weights that do not fit. Only architectures of about their size are tried."""
    count = sum(each.numel() for key, each in weights.items() if not key.startswith(SIDE_HEADS))
    sizes = {a: models.get_model_weights(a).DEFAULT.meta["num_params"] for a in TORCHVISION}
    for arch in sorted(sizes, key=lambda arch: abs(sizes[arch] - count)):
        if abs(sizes[arch] - count) > 4_097_000 + count / 20:  # the largest head is VGG's
            break
        model = torchvision_model(arch, outputs=2, size=224)
        with suppress(UsageError):
            load_strictly(model, adapt(model, weights, 224) | head_state(model), arch)
            return f"These weights fit --arch {arch}, as torchvision builds it."
    return "No torchvision classifier fits them; for one of timm's, give --arch timm/NAME."
