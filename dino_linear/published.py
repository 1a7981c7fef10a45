"""Read default flags from the config.json and preprocessor_config.json that come with weights."""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import Any

import timm
from PIL import Image

from flags import UsageError
from weights import MODEL_FILES, locate, model_file, read_json

DINO_NAME = re.compile(r"(?<![a-z])dino(v[12])?(?![a-z0-9])", re.IGNORECASE)
DINO_COLOURS = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
UNSUPPORTED_CROP = "which is not supported; choose a square crop with --image-size and --resize"


def published_flags(name: str, exact: bool = True) -> dict[str, Any]:
    """The flags that the weights' config implies. If `exact`, refuse a crop that no flags describe.

    DINO's and DINOv2's configs differ from their official code in the crop and in LayerNorm's
    epsilon, so those two keep the defaults of flags.py.
    """
    file = locate(name)
    if file.name not in MODEL_FILES:  # a lone file: a config beside it may be another model's
        return {}
    try:
        config = read_json(model_file(name, "config.json", beside=file))
        if "architecture" in config:  # transformers writes "architectures"
            return _from_timm(config, exact)
        processor = read_json(model_file(name, "preprocessor_config.json", beside=file))
        return _from_transformers(config, processor, name, exact)
    except OSError:  # offline, with only the weights in the cache
        if name.startswith("timm/") and name[5:] in timm.list_pretrained():
            registered: Any = timm.get_pretrained_cfg(name[5:])
            architecture = name[5:].partition(".")[0]
            return _from_timm({**registered.to_dict(), "architecture": architecture}, exact)
        if name.startswith("facebook/") and DINO_NAME.search(name):
            return {}  # the official models need no config
        raise
    except UsageError:
        raise
    except (AttributeError, IndexError, KeyError, TypeError, ValueError, ArithmeticError) as error:
        raise UsageError(f"a config file in {file.parent} is damaged: {error!r}") from error


def _from_timm(config: dict[str, Any], exact: bool) -> dict[str, Any]:
    architecture, options = str(config["architecture"]), dict(config.get("model_args") or {})
    config = {**config.get("pretrained_cfg", {}), **config}  # older files have one level
    view = timm.data.resolve_data_config(pretrained_cfg=config)
    colours = {key: _per_channel(view[key]) for key in ("mean", "std")}
    if architecture.startswith("vit_") and DINO_NAME.search(f"{architecture}.{config.get('tag')}"):
        return {"num_heads": options.get("num_heads"), **colours}
    if "num_classes" in config:
        options["num_classes"] = config["num_classes"]
    (height, size), mode = view["input_size"][-2:], view["crop_mode"]
    resize = math.floor(size / view["crop_pct"])
    if exact and not (height == size and (mode == "center" or (mode, resize) == ("squash", size))):
        raise UsageError(
            f"these weights expect timm's {mode!r} crop of {height} x {size}, {UNSUPPORTED_CROP}"
        )
    return {
        "image_size": size,
        "resize": resize if mode == "center" else 0,
        "interpolation": view["interpolation"],
        **colours,
        "timm_model": {"architecture": architecture, "options": options},
        "n_last_blocks": 1,
    }


def _from_transformers(
    config: dict[str, Any], processor: dict[str, Any], name: str, exact: bool
) -> dict[str, Any]:
    flags: dict[str, Any] = {}
    if "num_attention_heads" in config:
        flags["num_heads"] = int(config["num_attention_heads"])
    if _is_dino(config, processor, name):
        return {**flags, **_colours({**DINO_COLOURS, **processor})}
    if config.get("model_type") == "vit" and config.get("hidden_act", "gelu") != "gelu":
        raise UsageError(
            f"{name} has hidden_act {config['hidden_act']}, but only gelu is supported"
        )
    if "layer_norm_eps" in config:
        flags["norm_eps"] = float(config["layer_norm_eps"])
    return {**flags, **_view(processor, exact), **_colours(processor)} if processor else flags


def _is_dino(config: dict[str, Any], processor: dict[str, Any], name: str) -> bool:
    """transformers labels DINO v1 as a plain ViT, so recognise it by its name or its settings."""
    names = [config.get("model_type"), config.get("_name_or_path"), name]
    if any(DINO_NAME.search(Path(each).name) for each in names if each):
        return True
    headless = config.get("architectures") == ["ViTModel"]
    same_colours = all(processor.get(key) == value for key, value in DINO_COLOURS.items())
    return headless and same_colours and _side(processor.get("size", 224)) == 224


def _view(processor: dict[str, Any], exact: bool) -> dict[str, Any]:
    """The resize and crop flags. Missing keys take the defaults of the ViTImageProcessor class."""
    size = processor.get("size", 224)
    side, keys = _side(size), size if isinstance(size, dict) else {}
    crop = _side(processor.get("crop_size", size)) if processor.get("do_center_crop") else side
    squashes = keys.get("height") or not (
        processor.get("do_center_crop") or "shortest_edge" in keys
    )
    if squashes and crop != side and exact:
        raise UsageError(
            f"these weights expect an image that is squashed and cropped, {UNSUPPORTED_CROP}"
        )
    interpolation = Image.Resampling(processor.get("resample", 2)).name.lower()
    return {"image_size": crop, "resize": 0 if squashes else side, "interpolation": interpolation}


def _colours(processor: dict[str, Any]) -> dict[str, Any]:
    colours = {"mean": processor.get("image_mean", 0.5), "std": processor.get("image_std", 0.5)}
    if not processor.get("do_normalize", True):
        colours = {"mean": 0, "std": 1}
    factor = processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
    white = round(255 * factor, 6)  # a white pixel on the scale of the file's mean; on ours it is 1
    return {key: _per_channel(values, white) for key, values in colours.items()}


def _side(size: Any) -> int:
    """The side of a square, given as a number, a list or a dict."""
    sides = list(size.values()) if isinstance(size, dict) else size
    sides = set(sides) - {None} if isinstance(sides, list) else {sides}
    if len(sides) != 1:
        raise UsageError(
            f"the backbone's config asks for a size of {size}; only squares are supported"
        )
    return int(sides.pop())


def _per_channel(values: Any, white: float = 1) -> list[float]:
    values = values if isinstance(values, (list, tuple)) else [values] * 3
    return [float(values[channel]) / white for channel in range(3)]
