"""Find the weights that --weights names, and learn what they expect. No code in a file is run.

Wherever weights come from, they are read into a Checkpoint, whose `settings` hold the flags that
their source states. weights.py then loads them into a model.
"""

from __future__ import annotations

import difflib
import hashlib
import json
import math
import os
import re
from argparse import Namespace
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from torchvision import models

from common.locking import DamagedFile, checked_load
from common.meters import say

import checkpoint
from checkpoint import Checkpoint
from flags import INPUT_FLAGS, UsageError
from images import is_mostly_tall
from model import RESCALE_INPUT, TORCHVISION, timm_config
from weights import IMAGENET_CLASSES

HUB_FILES = ("model.safetensors", "pytorch_model.bin")  # each has a config.json beside it
FILE_SUFFIXES = (".pt", ".pth", ".tar", ".bin", ".ckpt", ".safetensors")
# Where training scripts put the state dict. If a file has several, the first counts.
STATE_DICT_KEYS = ("state_dict", "model", "model_state_dict", "model_state", "net", "weights")
# Other objects that such scripts save: their flags, paths, and NumPy's numbers and arrays.
IGNORED_TYPES = [
    "argparse.Namespace",
    *(f"pathlib{sub}.{kind}Path" for sub in ("", "._local") for kind in ("Posix", "Windows")),
    *(f"numpy.{sub}.multiarray._reconstruct" for sub in ("core", "_core")),
    *(f"numpy.{sub}.multiarray.scalar" for sub in ("core", "_core")),
    *("numpy.dtype", "numpy.ndarray"),
]


def fetch(name: str, args: Namespace, explicit: Mapping[str, Any]) -> Checkpoint:
    """Look for a file or a folder, and then for a name on Hugging Face or in torchvision."""
    path = Path(name).expanduser()
    if path.is_dir():
        files = [path / file for file in (checkpoint.NAME, "last.ckpt", *HUB_FILES)]
        return from_file(next(filter(Path.exists, files), files[0]), args, explicit)
    if path.exists():
        return from_file(path, args, explicit)
    if path.suffix in FILE_SUFFIXES or name.count("/") > 1 or name.startswith(("/", ".", "~")):
        raise FileNotFoundError(f"there is no file at {path}")
    return from_hub(name, explicit) if "/" in name else from_torchvision(name, args.arch)


def stated_flags(found: Checkpoint | None, args: Namespace, explicit: Mapping[str, Any]) -> dict:
    """The architecture and the preprocessing of a new run, as far as its weights or timm say."""
    names = {"arch", "timm_options", "transform_input", *INPUT_FLAGS} - {"whole_image"}
    stated = {name: found.settings[name] for name in names & found.settings.keys()} if found else {}
    arch = explicit.get("arch", stated.get("arch", args.arch))
    if stated.get("timm_options") is None and arch not in TORCHVISION:
        stated = timm_preprocessing(timm_config(arch), explicit) | stated | {"timm_options": {}}
    if found and "whole_image" not in explicit:
        has_no_crop = explicit.get("resize", stated.get("resize")) == 0
        if has_no_crop or ("resize" not in explicit and is_mostly_tall(args.data)):
            stated |= {"whole_image": True, "resize": 0}
    return stated


def published(name: str, args: Namespace, explicit: Mapping[str, Any]) -> Checkpoint:
    """Other people's weights with their own head, for prediction."""
    found = fetch(name, args, explicit)
    outputs = found.model.get("outputs")
    if not outputs:
        raise UsageError(f"{name} states no classes; fine-tune it with train.py --weights")
    if not found.classes and outputs == len(IMAGENET_CLASSES):
        say(f"note: taking the 1,000 classes of {name} for ImageNet's")
        found.classes = IMAGENET_CLASSES
    return found


def from_file(path: Path, args: Namespace, explicit: Mapping[str, Any]) -> Checkpoint:
    if path.name in HUB_FILES and path.with_name("config.json").is_file():
        found = described_by_timm(
            read_json(path.with_name("config.json")), path.parent.name, explicit
        )
        found.state_dict = find_state_dict(read_file(path), path)
        return found
    content = read_file(path)
    if content.get("example") == checkpoint.EXAMPLE:
        return checkpoint.read(path)

    if "example" in content:  # lightning_resnet's checkpoints describe themselves as ours do
        stated = {**content, **(content.get("preprocessing") or {})}
    else:  # and export.py writes a JSON file
        stated = read_json(path.with_suffix(".json")) if path.with_suffix(".json").is_file() else {}
        stated = stated if "format_version" in stated else {}
    settings = {name: stated[name] or 0 for name in INPUT_FLAGS if name in stated}
    settings = settings or recognise(path, args.arch)
    if not settings:
        say(f"note: {path} does not state its preprocessing; check the line that shows it")
    settings["transform_input"] = args.arch in RESCALE_INPUT  # as torchvision publishes them
    found = Checkpoint(settings, stated.get("classes"), find_state_dict(content, path))
    found.fingerprint, found.model = (
        stated.get("fingerprint"),
        {"outputs": len(found.classes or [])},
    )
    found.seen_digests, found.unhashed = checkpoint.trained_on(stated)
    return found


def from_hub(repository: str, explicit: Mapping[str, Any]) -> Checkpoint:
    """timm's own registry describes its weights, so they work offline once they are cached."""
    import timm

    name = repository.removeprefix("timm/")
    if name != repository and (name in timm.list_pretrained() or timm.is_model_pretrained(name)):
        config = {**timm_config(name), "architecture": name.partition(".")[0]}
        repository = config.get("hf_hub_id") or repository
    else:
        config = read_json(download(repository, "config.json"))
    found = described_by_timm(config, repository, explicit)
    path = download(repository, *HUB_FILES)
    found.state_dict = find_state_dict(read_file(path), path)
    return found


def download(repository: str, *files: str) -> Path:
    """The first of these files that the repository has, in Hugging Face's cache."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import errors, hf_hub_download

    causes = []
    for file in files:
        try:
            return Path(hf_hub_download(repository, file))
        except errors.GatedRepoError as error:
            advice = "accept its terms on Hugging Face, then run `hf auth login`"
            raise OSError(f"{repository} is gated: {advice}") from error
        except Exception as error:  # the client raises its own errors and its HTTP library's
            causes.append(str(error).strip().partition("\n")[0])
    raise OSError(
        f"{repository} is not a file, and fetching it from Hugging Face failed: {causes[0]}"
    )


def described_by_timm(config: dict[str, Any], name: str, explicit: Mapping[str, Any]) -> Checkpoint:
    """A Checkpoint without its weights, from a config of timm."""
    if "architecture" not in config:
        raise UsageError(
            f"{name} is not a model of timm; for a model of transformers, see EDITS.md, "
            f"or take timm's version, such as --weights timm/{nearest_in_timm(name)}"
        )
    config = {**config.get("pretrained_cfg", {}), **config}  # older files have one level
    arch, options = config["architecture"], dict(config.get("model_args") or {})
    if options.pop("in_chans", 3) != 3:
        raise UsageError(f"the model of {name} does not take RGB images")
    if explicit.get("arch", arch).removeprefix("timm/").partition(".")[0] != arch:
        raise UsageError(f"--weights {name} is a {arch}, not {explicit['arch']}; leave --arch out")
    classes = config.get("label_names")
    if isinstance(classes, dict):  # from each number to its name, or the other way round
        pairs = [(k, v) if isinstance(v, str) else (v, k) for k, v in classes.items()]
        classes = [each for _, each in sorted(pairs, key=lambda pair: int(pair[0]))]
    settings = {"arch": arch, "timm_options": options, **timm_preprocessing(config, explicit)}
    return Checkpoint(settings, classes, model={"outputs": config.get("num_classes")})


def nearest_in_timm(name: str) -> str:
    import timm

    wanted = name.rpartition("/")[2].replace("-", "_")
    (arch,) = difflib.get_close_matches(wanted, timm.list_models(), n=1, cutoff=0)
    return ".".join(filter(None, [arch, timm_config(arch)["tag"]]))


def timm_preprocessing(config: Mapping[str, Any], explicit: Mapping[str, Any]) -> dict[str, Any]:
    """What timm would do to a validation image, as flags."""
    height, size = config.get("input_size", (224, 224))[-2:]
    resize = math.floor(size / (config.get("crop_pct") or 0.875))
    mode = config.get("crop_mode") or "center"
    is_same_view = height == size and (mode == "center" or (mode == "squash" and resize == size))
    if not (is_same_view or "resize" in explicit or explicit.get("whole_image")):
        raise UsageError(
            f"these weights expect timm's {mode!r} crop of {height} x {size} pixels, which is not "
            "reproduced here; choose a square input yourself, with --image-size and --resize"
        )
    colours = {key: list(config[key]) for key in ("mean", "std") if key in config}
    view = {"image_size": size, "resize": resize if mode == "center" else 0}
    return {**view, "interpolation": config.get("interpolation", "bicubic"), **colours}


def from_torchvision(name: str, arch: str) -> Checkpoint:
    family, _, short = name.rpartition(".")  # ResNet50_Weights.DEFAULT names its architecture
    families = {models.get_model_weights(each).__name__: each for each in TORCHVISION}
    arch = families.get(family, family or arch)
    choices = models.get_model_weights(arch).__members__ if arch in TORCHVISION else {}
    if short not in choices:
        raise UsageError(
            f"the weights {name} are not a file, and for {arch} torchvision has "
            f"{', '.join(choices) or 'none'}; timm's go by timm/NAME"
        )
    entry = choices[short]
    try:
        weights = entry.get_state_dict(progress=True, check_hash=True, weights_only=True)
    except (OSError, EOFError, RuntimeError) as error:
        raise OSError(f"cannot fetch {entry.url} ({error}); save it, and pass its path") from error
    settings = {"arch": arch, "transform_input": arch in RESCALE_INPUT, **preset_flags(entry)}
    model = {"outputs": len(entry.meta["categories"] or [])}
    return Checkpoint(settings, None, dict(weights), model)


def preset_flags(entry: models.WeightsEnum) -> dict[str, Any]:
    preset = entry.transforms()
    view = {"image_size": preset.crop_size[0], "resize": preset.resize_size[0]}
    colours = {"mean": list(preset.mean), "std": list(preset.std)}
    return {**view, "interpolation": preset.interpolation.value, **colours}


def recognise(path: Path, arch: str) -> dict[str, Any]:
    """The preprocessing of torchvision's weights for `arch`, if they can be identified."""
    entries = list(models.get_model_weights(arch)) if arch in TORCHVISION else []
    digest = hashlib.sha256(path.read_bytes()).hexdigest()  # a published name ends in its start
    for entry in entries:
        is_this = Path(entry.url).name == path.name or f"-{digest[:8]}" in entry.url
        if is_this or all(preset_flags(other) == preset_flags(entry) for other in entries):
            return preset_flags(entry)
    return {}


# Reading a file


class Ignored:
    """Replaces each of the IGNORED_TYPES when a file is read, so that their code never runs."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def read_file(path: Path) -> dict[str, Any]:
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals([(Ignored, name) for name in IGNORED_TYPES]):
            return checked_load(path)
    except safetensors.SafetensorError as error:
        raise DamagedFile(f"{path} is cut short, damaged or not a checkpoint") from error
    except DamagedFile as error:
        if not re.search("GLOBAL|TorchScript", str(error.__cause__)):
            raise
        raise UsageError(
            f"{path} holds a pickled whole model or other object, and opening that could run code."
            "\nWhere you trust the file, load it, and save only model.state_dict()."
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError) as error:
        raise UsageError(f"cannot read {path}: {error}") from error


def find_state_dict(content: Mapping[str, Any], path: Path) -> dict[str, Tensor]:
    """The weights in a file's content: under a usual key, under the only one, or at the top."""
    for key in STATE_DICT_KEYS:
        if isinstance(content.get(key), Mapping):
            with suppress(UsageError):
                return find_state_dict(content[key], path)
    nested = [key for key, value in content.items() if is_state_dict(value)]
    if len(nested) > 1:
        raise UsageError(f"{path} holds several state dicts ({', '.join(nested)}); save one alone")
    content = content[nested[0]] if nested else content
    if not is_state_dict(content):
        raise UsageError(f"{path} holds no state dict, but {', '.join(map(str, content))[:200]}")
    return {key: value for key, value in content.items() if isinstance(value, Tensor)}


def is_state_dict(value: object) -> bool:
    tensors = value.values() if isinstance(value, Mapping) else []
    return any(isinstance(each, Tensor) and each.ndim > 1 for each in tensors)
