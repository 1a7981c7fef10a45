"""What a model's publisher says beside its weights: config.json and preprocessor_config.json."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from dino_flags import DINO_PREPROCESSING, preprocessing_flags, preprocessing_from
from dino_hub import OfflineError, read_beside
from image_folder import Preprocessing

DINO_NAME = re.compile(r"(?<![a-z])dino(v[12])?(?![a-z0-9])", re.IGNORECASE)


class Published(NamedTuple):
    """The defaults are DINO's and DINOv2's, whose configs differ from their own official code."""

    preprocessing: Preprocessing = DINO_PREPROCESSING
    num_heads: int | None = None
    norm_eps: float | None = None
    timm_model: dict[str, Any] | None = None  # see Config

    def flags(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The values that the backbone's flags take, where the `given` ones come first."""
        flags = preprocessing_flags(preprocessing_from(given, self.preprocessing))
        flags["num_heads"] = given.get("num_heads", self.num_heads)
        flags["norm_eps"] = given.get("norm_eps", self.norm_eps)
        flags["timm_model"] = self.timm_model
        return flags


def read_published(name: str, file: Path) -> Published:
    """`file` is what `locate(name)` found."""
    try:
        config = read_beside(name, file, "config.json")
        if "architecture" in config:  # transformers writes "architectures"
            return _from_timm(config)
        return _from_transformers(config, read_beside(name, file, "preprocessor_config.json"), name)
    except OfflineError:
        if DINO_NAME.search(name):  # the weights are in the cache, and nothing else is needed
            return Published()
        raise
    except (AttributeError, IndexError, KeyError, TypeError, ZeroDivisionError) as error:
        raise ValueError(f"a config file in {file.parent} is damaged: {error!r}") from error


def _from_timm(config: dict[str, Any]) -> Published:
    architecture, options = str(config["architecture"]), dict(config.get("model_args") or {})
    config = {**config.get("pretrained_cfg", {}), **config}  # older files have one level
    if architecture.startswith("vit_") and DINO_NAME.search(f"{architecture}.{config.get('tag')}"):
        return Published(num_heads=options.get("num_heads"))

    config["input_size"] = [_side(config.get("input_size", [224])[-2:])]  # only a square will do
    config.update({key: _per_channel(config[key]) for key in ("mean", "std") if key in config})
    preprocessing = Preprocessing.from_timm(config)
    if "num_classes" in config:
        options["num_classes"] = config["num_classes"]
    return Published(preprocessing, timm_model={"architecture": architecture, "options": options})


def _from_transformers(config: dict[str, Any], processor: dict[str, Any], name: str) -> Published:
    heads = int(config["num_attention_heads"]) if "num_attention_heads" in config else None
    if _is_dino(config, processor, name):
        return Published(num_heads=heads)
    if config.get("model_type") == "vit" and config.get("hidden_act", "gelu") != "gelu":
        raise ValueError(f"{name} has hidden_act {config['hidden_act']}, and only gelu is built")
    preprocessing = _from_processor(processor) if processor else DINO_PREPROCESSING
    epsilon = float(config["layer_norm_eps"]) if "layer_norm_eps" in config else None
    return Published(preprocessing, heads, epsilon)


def _is_dino(config: dict[str, Any], processor: dict[str, Any], name: str) -> bool:
    """transformers files the first DINO as a plain ViT, so only its name or its traits tell."""
    names = [config.get("model_type"), config.get("_name_or_path"), name]
    if any(DINO_NAME.search(Path(each).name) for each in names if each):
        return True
    headless = config.get("architectures") == ["ViTModel"]
    colours = [processor.get("image_mean"), processor.get("image_std")]
    as_dino = colours == [list(DINO_PREPROCESSING.mean), list(DINO_PREPROCESSING.std)]
    return headless and as_dino and _side(processor.get("size", 224)) == 224


def _from_processor(processor: dict[str, Any]) -> Preprocessing:
    """Whatever the file leaves out is as in transformers' ViTImageProcessor."""
    size = processor.get("size", 224)
    side = _side(size)
    resize: int | None
    if processor.get("do_center_crop"):
        crop, resize = _side(processor.get("crop_size", size)), side
        if isinstance(size, dict) and size.get("height"):  # a square, as for DeiT and BEiT
            if crop == side:
                resize = None
            else:
                print("note: images are not squashed before the crop, so scores may differ")
    elif isinstance(size, dict) and "shortest_edge" in size:
        crop, resize = side, side
    else:
        crop, resize = side, None

    mean, std = processor.get("image_mean", 0.5), processor.get("image_std", 0.5)
    if not processor.get("do_normalize", True):
        mean, std = 0, 1
    factor = processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
    white = round(255 * factor, 6)  # on the scale of the file's mean; ours is 1
    mean, std = ([value / white for value in _per_channel(each)] for each in (mean, std))
    interpolation = Image.Resampling(processor.get("resample", 2)).name.lower()
    return Preprocessing(crop, resize, interpolation, mean, std)


def _side(size: Any) -> int:
    """The side of a square, given as a number, a list or a dict."""
    sides = list(size.values()) if isinstance(size, dict) else size
    sides = set(sides) - {None} if isinstance(sides, list) else {sides}
    if len(sides) != 1:
        raise ValueError(f"the backbone's config asks for a size of {size}; only squares are made")
    return int(sides.pop())


def _per_channel(values: Any) -> list[float]:
    values = values if isinstance(values, list) else [values] * 3
    return [float(values[channel]) for channel in range(3)]
