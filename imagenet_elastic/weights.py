"""Pretrained weights: find what --weights names, learn what they expect, and load them strictly."""

from __future__ import annotations

import hashlib
import json
import pickle
import re
import sys
from collections import OrderedDict
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torchvision import models

from common.meters import say

import checkpoint
from flags import Config, as_flags
from image_files import Preprocessing
from model import RESCALE_INPUT, TORCHVISION, head_names, torchvision_model
from plumbing import UsageError, first_line, load_weights
from weight_files import HUB_FILES, download, find_state_dict, read_file

FILE_SUFFIXES = (".pt", ".pth", ".tar", ".bin", ".ckpt", ".safetensors")
IMAGENET_CLASSES = models.ResNet18_Weights.DEFAULT.meta["categories"]
SAME_IN_BOTH = ("resnet", "resnext", "wide_resnet", "densenet", "inception")  # timm, torchvision
AUXILIARY = ("aux1.", "aux2.", "AuxLogits.")  # the side heads of GoogLeNet and Inception
WRAPPERS = ("module", "_orig_mod")  # DataParallel and torch.compile add these, at any depth
LARGEST_HEAD = 4_097_000  # parameters for 1,000 classes, in AlexNet and VGG
OLD_DENSENET_KEY = re.compile(r"(denselayer\d+\.(?:norm|conv))\.([12]\.)")  # norm.1 is norm1


@dataclass
class Pretrained:
    """Somebody's weights, with what their source says about them."""

    name: str  # as the user gave it
    state_dict: dict[str, Tensor]
    flags: dict[str, Any] = field(default_factory=dict)  # the architecture and the preprocessing
    classes: list[str] | None = None
    outputs: int | None = None


# Finding them


def fetch(name: str, typed: Mapping[str, Any]) -> Pretrained:
    """Look for a file or a folder, then for a name on Hugging Face or in torchvision."""
    path = Path(name).expanduser()
    if not path.exists():
        if path.suffix in FILE_SUFFIXES or name.count("/") > 1 or name.startswith(("/", ".", "~")):
            raise FileNotFoundError(f"there is no file at {path}")
        if "/" not in name:
            return _from_torchvision(name, typed.get("arch", Config.arch))
        path = download(name)
    if path.is_dir():
        files = [path / file for file in HUB_FILES if (path / file).is_file()]
        if not files:
            raise FileNotFoundError(f"{name} holds no {' or '.join(HUB_FILES)}")
        path = files[0]
    return _from_file(name, path, typed)


def _from_file(name: str, path: Path, typed: Mapping[str, Any]) -> Pretrained:
    content = read_file(path)
    if content.get("example") == checkpoint.EXAMPLE:
        saved = checkpoint.read(path)
        names = ("arch", "timm_options", "transform_input", *Preprocessing._fields)
        flags = {key: saved.settings[key] for key in names if key in saved.settings}
        return Pretrained(name, saved.state_dict, flags, saved.classes)

    found = Pretrained(name, find_state_dict(content, path))
    if content.get("example"):  # a checkpoint of another example
        about = {"classes": content.get("classes"), **(content.get("preprocessing") or {})}
    else:  # Hugging Face's config.json, or the JSON file that export.py writes
        is_hubs = path.name in HUB_FILES and path.with_name("config.json").is_file()
        about = _read_json(path.with_name("config.json") if is_hubs else path.with_suffix(".json"))
    if "architecture" in about:
        return _described_by_timm(found, about, typed)

    arch = typed.get("arch", Config.arch)
    preprocessing = None
    if about.keys() >= {"classes", *Preprocessing._fields}:
        preprocessing = Preprocessing(*(about[key] for key in Preprocessing._fields))
    preprocessing = preprocessing or _recognise(path, arch)
    if not preprocessing:
        say(f"note: {name} does not state its preprocessing; check the line that shows it")
    found.flags = as_flags(preprocessing) if preprocessing else {}
    found.flags["transform_input"] = arch in RESCALE_INPUT  # as torchvision publishes them
    found.classes = about.get("classes")
    return found


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        raise UsageError(f"cannot read {path}: {error}") from error
    return content if isinstance(content, dict) else {}


def _described_by_timm(
    found: Pretrained, config: dict[str, Any], typed: Mapping[str, Any]
) -> Pretrained:
    config = {**config.get("pretrained_cfg", {}), **config}  # older files have one level
    arch, options = str(config["architecture"]), dict(config.get("model_args") or {})
    options.pop("num_classes", None)
    if options.pop("in_chans", 3) != 3:
        raise UsageError(f"the model of {found.name} does not take RGB images")
    if typed.get("arch", arch).removeprefix("timm/").partition(".")[0] != arch:
        raise UsageError(
            f"--weights {found.name} does not fit --arch {typed['arch']}; "
            f"leave --arch out to train its own architecture, {arch}"
        )
    plain = options in ({}, {"global_pool": "avg"}) and typed.get("arch", arch) in TORCHVISION
    found.flags = {
        "arch": arch,
        "timm_options": None if plain and arch.startswith(SAME_IN_BOTH) else options,
        **timm_preprocessing(config, typed),
    }
    found.classes = config["label_names"] if isinstance(config.get("label_names"), list) else None
    found.outputs = config.get("num_classes")
    return found


def timm_preprocessing(config: Mapping[str, Any], typed: Mapping[str, Any]) -> dict[str, Any]:
    """What timm would do, as flags. A crop that has no flags is refused, unless one is typed."""
    chosen = "resize" in typed or typed.get("whole_image", False)
    return as_flags(Preprocessing.from_timm(config, exact=not chosen))


def _from_torchvision(name: str, arch: str) -> Pretrained:
    family, _, short = name.rpartition(".")  # ResNet50_Weights.DEFAULT names its architecture
    families = {models.get_model_weights(each).__name__: each for each in TORCHVISION}
    arch = families.get(family, arch)
    choices = models.get_model_weights(arch).__members__ if arch in TORCHVISION else {}
    if short not in choices or (family and family not in families):
        raise UsageError(
            f"the weights {name} are no file, and for {arch} torchvision has "
            f"{', '.join(choices) or 'none'}; timm's go by timm/NAME"
        )
    entry = choices[short]
    try:
        weights = entry.get_state_dict(progress=True, check_hash=True, weights_only=True)
    except (OSError, EOFError, RuntimeError, pickle.UnpicklingError) as error:
        advice = f"save {entry.url} and pass its path as --weights"
        raise OSError(f"{advice} ({first_line(error)})") from error
    flags = {"arch": arch, "transform_input": arch in RESCALE_INPUT}
    flags |= as_flags(_torchvision_preprocessing(entry))
    return Pretrained(name, dict(weights), flags, outputs=len(entry.meta["categories"] or []))


def _torchvision_preprocessing(entry: models.WeightsEnum) -> Preprocessing:
    preset = entry.transforms()
    sizes = preset.crop_size[0], preset.resize_size[0]
    return Preprocessing(*sizes, preset.interpolation.value, tuple(preset.mean), tuple(preset.std))


def _recognise(path: Path, arch: str) -> Preprocessing | None:
    """The preprocessing of torchvision's weights for `arch`, if it is plain which these are."""
    entries = models.get_model_weights(arch) if arch in TORCHVISION else []
    published = {Path(entry.url).name: _torchvision_preprocessing(entry) for entry in entries}
    if path.name in published:
        return published[path.name]
    if len(set(published.values())) == 1:
        return next(iter(published.values()))
    digest = hashlib.sha256(path.read_bytes()).hexdigest()  # a published name ends in its start
    return next((each for name, each in published.items() if f"-{digest[:8]}" in name), None)


# Loading them


def load_pretrained(model: nn.Module, found: Pretrained, classes: list[str], args: Config) -> int:
    """Load the weights. The head keeps a row only for a class that the row is known to be.

    Returns how many rows are new.
    """
    weights = adapt(model, found.state_dict, args.image_size)
    own_head = _head_of(model)
    their_head = {key: weights[key] for key in own_head if key in weights}
    rows = _rows_by_class(found, their_head, own_head, classes)
    kept = [label for label, name in enumerate(classes) if name in rows]
    # From zero, new rows send no random gradient into the pretrained layers. SGD keeps the random
    # start, and so does SqueezeNet, whose last ReLU would pass no gradient at zero.
    from_zero = args.optimizer == "adamw" and not isinstance(model, models.SqueezeNet)
    for key, own in own_head.items():
        weights[key] = torch.zeros_like(own) if from_zero else own.clone()
        for label in kept:
            weights[key][label] = their_head[key][rows[classes[label]]]
    try:
        load_strictly(model, weights, f"--weights {found.name}")
    except UsageError as error:
        raise UsageError(f"{error}{_advice(found.state_dict, args.arch)}") from error
    if not kept:
        say(f"note: the head is new, as {found.name} names none of these classes")
    elif len(kept) < len(classes):
        say(f"note: the head keeps {len(kept)} classes, and gains {len(classes) - len(kept)}")
    return len(classes) - len(kept)


def _rows_by_class(
    found: Pretrained, theirs: dict[str, Tensor], own: dict[str, Tensor], classes: list[str]
) -> dict[str, int]:
    """The row of their head that each name is known to stand for."""
    row_shapes = [{key: each.shape[1:] for key, each in head.items()} for head in (theirs, own)]
    if not theirs or row_shapes[0] != row_shapes[1]:
        return {}
    outputs = len(next(iter(theirs.values())))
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


def _head_of(model: nn.Module) -> dict[str, Tensor]:
    heads = tuple(f"{name}." for name in head_names(model))
    return {key: value for key, value in model.state_dict().items() if key.startswith(heads)}


def load_strictly(model: nn.Module, weights: dict[str, Tensor], source: str) -> None:
    if not hasattr(weights, "_metadata"):  # MNASNet loads nothing without its version
        weights = OrderedDict(weights)
        mnasnets = [name for name, m in model.named_modules() if isinstance(m, models.MNASNet)]
        vars(weights)["_metadata"] = {name: {"version": 2} for name in mnasnets}
    load_weights(model, weights, f"{source} does not fit --arch, --image-size or create_model")


def adapt(model: nn.Module, weights: Mapping[str, Tensor], image_size: int) -> dict[str, Tensor]:
    """The weights under the model's own keys, with position embeddings for its image size."""
    own = model.state_dict()
    adapted = _rename(weights, own.keys())
    for key in adapted.keys() - own.keys():
        if key.startswith(AUXILIARY):
            del adapted[key]
    if _shapes(adapted | _head_of(model)) == _shapes(own):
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


def _advice(weights: Mapping[str, Tensor], tried: str) -> str:
    """Name the --arch that would fit. Only those of about the right size are built and tried."""
    count = sum(each.numel() for key, each in weights.items() if not key.startswith(AUXILIARY))
    sizes = {
        arch: models.get_model_weights(arch).DEFAULT.meta["num_params"] for arch in TORCHVISION
    }
    for arch in sorted(sizes, key=lambda arch: abs(sizes[arch] - count)):
        if abs(sizes[arch] - count) > LARGEST_HEAD + count / 20:
            break
        model = torchvision_model(arch, outputs=2, image_size=224)
        with suppress(UsageError):
            load_strictly(model, adapt(model, weights, 224) | _head_of(model), arch)
            return "" if arch == tried else f"\nThese weights fit --arch {arch}."
    return "\nNo torchvision classifier fits them; for one of timm's, give --arch timm/NAME."
