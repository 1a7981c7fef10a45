"""Build a classifier of torchvision or timm by its name, with random weights and no download."""

from __future__ import annotations

import difflib
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn
from torchvision import models

from elastic_flags import Config
from plumbing import UsageError, shortage

TORCHVISION = models.list_models(module=models)
RESCALE_INPUT = ("googlenet", "inception_v3")  # these have the option `transform_input`


def build_arch(args: Config, num_classes: int) -> nn.Module:
    """The model that --arch names."""
    return build_model(
        args.arch, num_classes, args.image_size, args.transform_input, args.timm_options
    )


def build_model(
    arch: str,
    outputs: int,
    image_size: int,
    transform_input: bool,
    timm_options: dict[str, Any] | None = None,
) -> nn.Module:
    """timm's `arch` if there are `timm_options`, even none, and otherwise torchvision's."""
    try:
        if timm_options is None:
            model = torchvision_model(arch, outputs, image_size, transform_input)
        else:
            model = _timm_model(arch, outputs, image_size, timm_options)
        with torch.no_grad():
            model.eval()(torch.zeros(1, 3, image_size, image_size))
    except (AssertionError, RuntimeError, ValueError) as error:
        if isinstance(error, UsageError) or shortage(error):
            raise
        raise UsageError(f"--arch {arch} does not work at --image-size {image_size}") from error
    vars(model)["arch"] = arch  # a model from elsewhere goes by the name of its class
    return model.to(memory_format=torch.channels_last)


def torchvision_model(
    arch: str, outputs: int, image_size: int, transform_input: bool = False
) -> nn.Module:
    check_torchvision_has(arch)
    options: dict[str, Any] = {}
    if arch in RESCALE_INPUT:
        options = {"aux_logits": False, "init_weights": True, "transform_input": transform_input}
    elif arch.startswith("vit_"):
        options = {"image_size": image_size}
    elif arch.startswith("maxvit_"):
        options = {"input_size": (image_size, image_size)}
    return models.get_model(arch, num_classes=outputs, **options)


def check_torchvision_has(arch: str) -> None:
    if arch not in TORCHVISION:
        nearest = ", ".join(difflib.get_close_matches(arch, TORCHVISION, cutoff=0))
        hint = "" if find_spec("timm") else "; timm's architectures need `pip install timm`"
        raise UsageError(
            f"--arch {arch} is not a torchvision classifier; the nearest are {nearest}{hint}"
        )


def timm_config(arch: str) -> dict[str, Any] | None:
    """timm's `pretrained_cfg` for an --arch that means one of timm's, or else None."""
    if arch in TORCHVISION:
        return None
    if arch.startswith("timm/") or (find_spec("timm") and _import_timm(arch).is_model(arch)):
        return _registered_config(arch)
    return None


def _registered_config(arch: str) -> dict[str, Any]:
    timm, name = _import_timm(arch), arch.removeprefix("timm/")
    if not timm.is_model(name):
        nearest = ", ".join(difflib.get_close_matches(name, timm.list_models(), cutoff=0))
        raise UsageError(f"timm {timm.__version__} has no {name}; the nearest are {nearest}")
    try:
        return (timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()).to_dict()
    except RuntimeError as error:  # the tag, as in resnet18.a1_in1k, is unknown
        raise UsageError(f"--arch {arch}: {error}") from error


def _timm_model(arch: str, outputs: int, image_size: int, options: dict[str, Any]) -> nn.Module:
    options = {**options, "num_classes": outputs}
    if _registered_config(arch)["fixed_input_size"] or "img_size" in options:
        options["img_size"] = (image_size, image_size)
    # The options come from a file, which must not make timm open or download another.
    options.update(pretrained=False, checkpoint_path=None)
    try:
        return _import_timm(arch).create_model(arch.removeprefix("timm/"), **options)
    except TypeError as error:
        raise UsageError(f"timm cannot build {arch} with its saved options: {error}") from error


def _import_timm(arch: str) -> Any:
    try:
        import timm  # optional, and slow to import
    except ImportError as error:
        raise UsageError(f"the architecture {arch} needs `pip install timm`") from error
    return timm


def head_names(model: nn.Module) -> list[str]:
    """The layers that give the logits: the ones that timm names, or else the last."""
    layers = [name for name, m in model.named_modules() if isinstance(m, (nn.Linear, nn.Conv2d))]
    named = getattr(model, "pretrained_cfg", {}).get("classifier") or []
    named = [named] if isinstance(named, str) else named  # a distilled model has two
    return [name for name in named if name in layers] or layers[-1:]
