"""Put weights into a model, strictly: a checkpoint's, or those that somebody else trained."""

from __future__ import annotations

import re
import sys
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor, nn
from torchvision import models

from elastic_architectures import (
    RESCALE_INPUT,
    TORCHVISION,
    build_model,
    head_names,
    torchvision_model,
)
from elastic_weight_sources import Pretrained, fetch_weights
from plumbing import UsageError, load_weights

AUXILIARY = ("aux1.", "aux2.", "AuxLogits.")  # the side heads of GoogLeNet and Inception
WRAPPERS = ("module", "_orig_mod")  # DataParallel and torch.compile add these, at any depth
OLD_DENSENET_KEY = re.compile(r"(denselayer\d+\.(?:norm|conv))\.([12]\.)")  # norm.1 is norm1
LARGEST_HEAD = 4_097_000  # parameters for 1,000 classes, in AlexNet and VGG


def restore_model(state: Mapping[str, Any]) -> nn.Module:
    """A checkpoint's model, as long as create_model has not been changed."""
    model = build_model(**state["model"])
    load_strictly(model, state["state_dict"], "the checkpoint")
    return model


def load_strictly(model: nn.Module, weights: dict[str, Tensor], source: str) -> None:
    if not hasattr(weights, "_metadata"):  # MNASNet loads nothing without its version
        weights = OrderedDict(weights)
        mnasnets = [name for name, m in model.named_modules() if isinstance(m, models.MNASNet)]
        vars(weights)["_metadata"] = {name: {"version": 2} for name in mnasnets}
    load_weights(model, weights, f"{source} does not fit --arch, --image-size or create_model")


def start_from(
    name: str, spec: dict[str, Any], classes: list[str], say: Callable[[str], None]
) -> nn.Module:
    """Build the model of `spec` with the named weights, and note their `transform_input` in it."""
    pretrained = fetch_weights(name, spec["arch"])
    spec["transform_input"] = pretrained.transform_input and spec["arch"] in RESCALE_INPUT
    model = build_model(**spec)
    load_pretrained(model, pretrained, spec["image_size"], classes, say)
    return model


def load_pretrained(
    model: nn.Module,
    pretrained: Pretrained,
    image_size: int,
    classes: list[str],
    say: Callable[[str], None],
) -> bool:
    """Load the weights, with their head if it is for these classes. Return whether it is not."""
    weights = adapt(model, pretrained.weights, image_size)
    heads = head_names(model)
    outputs = len(weights.get(f"{heads[0]}.weight", [])) if heads else len(classes)
    new_head = outputs != len(classes) or (pretrained.classes or classes) != classes
    if new_head:
        weights = _with_own_head(model, weights)
    try:
        load_strictly(model, weights, f"--weights {pretrained.name}")
    except UsageError as error:
        raise UsageError(f"{error}{_advice(pretrained, getattr(model, 'arch', None))}") from error
    if new_head:
        theirs = f"a head for {outputs:,} other classes" if outputs else "no head"
        say(f"note: {pretrained.name} has {theirs}, so a new one replaces it")
    return new_head


def _with_own_head(model: nn.Module, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    heads = tuple(f"{name}." for name in head_names(model))
    body = {key: value for key, value in weights.items() if not key.startswith(heads)}
    return body | {key: value for key, value in model.state_dict().items() if key.startswith(heads)}


def adapt(model: nn.Module, weights: Mapping[str, Tensor], image_size: int) -> dict[str, Tensor]:
    """The weights under the model's own keys, with position embeddings for its image size."""
    own = model.state_dict()
    adapted = _rename(weights, own.keys())
    for key in adapted.keys() - own.keys():
        if key.startswith(AUXILIARY):
            del adapted[key]
    if _shapes(_with_own_head(model, adapted)) == _shapes(own):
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


def _rename(weights: Mapping[str, Tensor], own_keys: Collection[str]) -> dict[str, Tensor]:
    own = {_unwrapped(key): key for key in own_keys}
    keys = [OLD_DENSENET_KEY.sub(r"\1\2", _unwrapped(key)) for key in weights]
    # What all keys begin with, such as Lightning's "model.", is an attribute that held the model.
    while own.keys().isdisjoint(keys) and all("." in key for key in keys):
        if len({key.partition(".")[0] for key in keys}) != 1:
            break
        keys = [key.partition(".")[2] for key in keys]
    return {own.get(key, key): value for key, value in zip(keys, weights.values())}


def _unwrapped(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in WRAPPERS)


def _shapes(weights: Mapping[str, Tensor]) -> dict[str, Any]:
    return {key: getattr(value, "shape", None) for key, value in weights.items()}


def fits_torchvision(arch: str, weights: Mapping[str, Tensor]) -> bool:
    """Whether these are weights of torchvision's `arch`, with any head and at any image size."""
    model = torchvision_model(arch, outputs=2, image_size=224)
    try:
        load_strictly(model, _with_own_head(model, adapt(model, weights, 224)), arch)
    except UsageError:
        return False
    return True


def _advice(pretrained: Pretrained, tried: str | None) -> str:
    """Name the --arch that would fit. Only those of about the right size are built and tried."""
    weights = pretrained.weights
    sizes = {key: each.numel() for key, each in weights.items() if isinstance(each, Tensor)}
    count = sum(sizes.values())
    auxiliary = sum(size for key, size in sizes.items() if key.startswith(AUXILIARY))
    distances = {}
    for arch in TORCHVISION:
        published = models.get_model_weights(arch)["DEFAULT"].meta["num_params"]
        # Inception's figure counts its side heads, and GoogLeNet's does not.
        distances[arch] = min(abs(published - count), abs(published + auxiliary - count))
    for arch in sorted(TORCHVISION, key=distances.__getitem__):
        if distances[arch] > LARGEST_HEAD + count / 20:
            break
        if fits_torchvision(arch, weights):
            return "" if arch == tried else f"\nThese weights fit --arch {arch}."
    return "\nNo torchvision classifier fits them; for one of timm's, give --arch timm/NAME."
