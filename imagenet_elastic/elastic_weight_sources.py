"""Fetch what --weights names, with all that its source says about the model and its input."""

from __future__ import annotations

import hashlib
import json
import pickle
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor
from torchvision import models

from elastic_architectures import TORCHVISION, check_torchvision_has
from elastic_checkpoint import EXAMPLE, as_checkpoint, saved_preprocessing
from elastic_weight_files import find_state_dict, read_tensors
from image_folder import Preprocessing
from plumbing import UsageError

HUB_FILES = ("model.safetensors", "pytorch_model.bin")  # each has a config.json beside it
FILE_SUFFIXES = (".pt", ".pth", ".tar", ".bin", ".ckpt", ".safetensors")


class Pretrained(NamedTuple):
    """Somebody's weights. None stands for what their source does not say."""

    name: str  # as the user gave it
    weights: dict[str, Tensor]
    preprocessing: Preprocessing | None = None
    arch: str | None = None
    timm_options: dict[str, Any] | None = None  # if the architecture is timm's
    transform_input: bool = True  # for GoogLeNet and Inception, as torchvision publishes them
    outputs: int | None = None
    classes: list[str] | None = None


def fetch_weights(name: str, arch: str) -> Pretrained:
    """Look for a file or a folder, then for a name. `arch` tells whose DEFAULT is meant."""
    path = Path(name).expanduser()
    if path.is_dir():
        files = [path / file for file in HUB_FILES if (path / file).is_file()]
        if not files:
            raise FileNotFoundError(f"the folder {path} holds no {' or '.join(HUB_FILES)}")
        return _from_file(name, files[0], arch)
    if path.exists():
        return _from_file(name, path, arch)
    if path.suffix in FILE_SUFFIXES or name.count("/") > 1 or name.startswith(("/", ".", "~")):
        raise FileNotFoundError(f"there is no file at {path}")
    if "/" in name:
        return _from_file(name, _download(name), arch)
    return _from_torchvision(name, arch)


def _from_file(name: str, path: Path, arch: str) -> Pretrained:
    content = read_tensors(path)
    found = Pretrained(name, find_state_dict(content, path))
    if content.get("example") == EXAMPLE:
        checkpoint = as_checkpoint(content, path)
        return found._replace(
            preprocessing=saved_preprocessing(checkpoint),
            arch=checkpoint["model"]["arch"],
            timm_options=checkpoint["model"].get("timm_options"),
            transform_input=checkpoint["model"]["transform_input"],
            classes=checkpoint["classes"],
        )
    if content.get("example"):  # a checkpoint of another example
        return _with_description(found, content.get("preprocessing"), content.get("classes"))
    config = path.with_name("config.json")
    if path.name in HUB_FILES and config.is_file():
        found = _with_json(found, config, _with_timm_config)
    if not found.preprocessing and path.with_suffix(".json").is_file():
        found = _with_json(found, path.with_suffix(".json"), _with_export_json)
    return found._replace(preprocessing=found.preprocessing or _recognise(path, arch))


def _with_json(found: Pretrained, path: Path, apply: Callable[..., Pretrained]) -> Pretrained:
    try:
        return apply(found, json.loads(path.read_bytes()))
    except (AttributeError, KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        raise UsageError(f"cannot use {path}: {error!r}") from error


def _with_export_json(found: Pretrained, about: dict[str, Any]) -> Pretrained:
    """export.py writes OUT.json beside OUT.safetensors."""
    if not all(key in about for key in (*Preprocessing._fields, "classes")):
        return found
    return _with_description(found, about, about["classes"])


def _with_description(
    found: Pretrained, preprocessing: Mapping[str, Any] | None, classes: list[str] | None
) -> Pretrained:
    if preprocessing:
        fields = [preprocessing[name] for name in Preprocessing._fields]
        found = found._replace(preprocessing=Preprocessing(*fields))
    return found._replace(classes=classes)


# timm and Hugging Face


def _with_timm_config(found: Pretrained, config: dict[str, Any]) -> Pretrained:
    if "architecture" not in config:  # the repository is another library's
        return found
    config = {**config.get("pretrained_cfg", {}), **config}  # older files have one level
    names = config.get("label_names")
    options = dict(config.get("model_args") or {})
    options.pop("num_classes", None)
    if options.pop("in_chans", 3) != 3:
        raise ValueError("its model does not take RGB images")
    return found._replace(
        preprocessing=Preprocessing.from_timm(config),
        arch=str(config["architecture"]),
        timm_options=options,
        transform_input=False,
        outputs=config.get("num_classes"),
        classes=names if isinstance(names, list) else None,
    )


def _download(repository: str) -> Path:
    """The repository's weights in Hugging Face's cache, with its config.json beside them."""
    from huggingface_hub import errors, hf_hub_download  # a slow import that most runs do without

    paths, offline = {}, False
    for file in ("config.json", *HUB_FILES):
        try:
            paths[file] = Path(hf_hub_download(repository, file))
        except errors.EntryNotFoundError as error:
            offline = isinstance(error, errors.LocalEntryNotFoundError)
        except errors.GatedRepoError as error:
            advice = "accept its terms on Hugging Face, then run `hf auth login`"
            raise OSError(f"{repository} is gated: {advice}") from error
        except Exception as error:  # the client raises its own errors and its HTTP library's
            cause = f"Hugging Face gives no such repository ({type(error).__name__})"
            raise OSError(f"{repository} is no file, and {cause}") from error
        if file in HUB_FILES and file in paths:
            return paths[file]
    cause = "cannot be reached" if offline else f"has no {' or '.join(HUB_FILES)} for it"
    raise OSError(f"{repository} is no file, and Hugging Face {cause}")


# torchvision


def _from_torchvision(name: str, arch: str) -> Pretrained:
    family, _, short = name.rpartition(".")  # ResNet50_Weights.DEFAULT names its architecture
    families = {models.get_model_weights(each).__name__: each for each in TORCHVISION}
    arch = families.get(family, arch)
    check_torchvision_has(arch)
    choices = models.get_model_weights(arch).__members__
    if short not in choices or (family and family not in families):
        raise UsageError(
            f"the weights {name} are no file, and {arch} has only {', '.join(choices)}; "
            "timm's go by timm/NAME"
        )
    entry = choices[short]
    try:
        weights = entry.get_state_dict(progress=True, check_hash=True, weights_only=True)
    except (OSError, EOFError, RuntimeError, pickle.UnpicklingError) as error:
        cause = str(error).partition("\n")[0][:120]
        raise OSError(f"save {entry.url} and pass its path as --weights ({cause})") from error
    outputs = len(entry.meta["categories"] or [])
    return Pretrained(name, dict(weights), torchvision_preprocessing(entry), arch, outputs=outputs)


def torchvision_preprocessing(entry: models.WeightsEnum) -> Preprocessing:
    preset = entry.transforms()
    sizes = preset.crop_size[0], preset.resize_size[0]
    return Preprocessing(*sizes, preset.interpolation.value, tuple(preset.mean), tuple(preset.std))


def _recognise(path: Path, arch: str) -> Preprocessing | None:
    """The preprocessing of torchvision's weights for `arch`, if this file leaves no doubt which."""
    if arch not in TORCHVISION:
        return None
    entries = {Path(entry.url).name: entry for entry in models.get_model_weights(arch)}
    candidates = {name: torchvision_preprocessing(entry) for name, entry in entries.items()}
    if path.name in candidates:
        return candidates[path.name]
    if len(set(candidates.values())) == 1:
        return next(iter(candidates.values()))
    digest = hashlib.sha256(path.read_bytes()).hexdigest()  # a published name ends in its start
    return next((each for name, each in candidates.items() if f"-{digest[:8]}" in name), None)
