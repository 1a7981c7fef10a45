"""What the seams return by default: a classifier by its name, and its groups of weights."""

from __future__ import annotations

import difflib
from collections import defaultdict
from typing import Any

from torch import nn
from torchvision import models

from flags import Config
from plumbing import UsageError, first_line

TORCHVISION = models.list_models(module=models)
RESCALE_INPUT = ("googlenet", "inception_v3")  # these have the option `transform_input`


def build_arch(args: Config, num_classes: int) -> nn.Module:
    """The model that --arch names, with random weights and no download."""
    try:
        if args.timm_options is None:
            model = torchvision_model(args.arch, num_classes, args.image_size, args.transform_input)
        else:
            model = timm_model(args.arch, num_classes, args.image_size, args.timm_options)
    except UsageError:
        raise
    except (AssertionError, TypeError, ValueError) as error:
        raise UsageError(
            f"--arch {args.arch} fails at --image-size {args.image_size}: {first_line(error)}"
        ) from error
    vars(model)["arch"] = args.arch
    return model


def name_of(model: nn.Module) -> str:
    """A model that --arch did not build goes by the name of its class."""
    return getattr(model, "arch", type(model).__name__)


def torchvision_model(
    arch: str, outputs: int, image_size: int, transform_input: bool = False
) -> nn.Module:
    if arch not in TORCHVISION:
        raise no_such_arch(arch, TORCHVISION)
    options: dict[str, Any] = {}
    if arch in RESCALE_INPUT:
        options = {"aux_logits": False, "init_weights": True, "transform_input": transform_input}
    elif arch.startswith("vit_"):
        options = {"image_size": image_size}
    elif arch.startswith("maxvit_"):
        options = {"input_size": (image_size, image_size)}
    return models.get_model(arch, num_classes=outputs, **options)


def timm_model(arch: str, outputs: int, image_size: int, options: dict[str, Any]) -> nn.Module:
    import timm  # slow to import, and torchvision's models do without it

    options = {**options, "num_classes": outputs}
    if timm_config(arch)["fixed_input_size"] or "img_size" in options:
        options["img_size"] = (image_size, image_size)
    # The options come from a file, which must not make timm open or download another.
    options.update(pretrained=False, checkpoint_path=None)
    return timm.create_model(arch.removeprefix("timm/"), **options)


def timm_config(arch: str) -> dict[str, Any]:
    """timm's description of an architecture's input."""
    import timm

    name = arch.removeprefix("timm/")
    if not timm.is_model(name):
        raise no_such_arch(name, timm.list_models())
    try:
        return (timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()).to_dict()
    except RuntimeError as error:  # the tag, as in resnet18.a1_in1k, is unknown
        raise UsageError(f"--arch {arch}: {error}") from error


def is_timms(arch: str) -> bool:
    """A name that both libraries know is torchvision's, unless it begins with timm/."""
    if arch in TORCHVISION:
        return False
    import timm

    return arch.startswith("timm/") or timm.is_model(arch)


def no_such_arch(arch: str, known: list[str]) -> UsageError:
    nearest = ", ".join(difflib.get_close_matches(arch, known, cutoff=0))
    return UsageError(f"--arch {arch} is not a known classifier; the nearest are {nearest}")


def head_names(model: nn.Module) -> list[str]:
    """The layers that give the logits: the ones that timm names, or else the last."""
    layers = [name for name, m in model.named_modules() if isinstance(m, (nn.Linear, nn.Conv2d))]
    named = getattr(model, "pretrained_cfg", {}).get("classifier") or []
    named = [named] if isinstance(named, str) else named  # a distilled model has two
    return [name for name in named if name in layers] or layers[-1:]


def batch_norms(model: nn.Module) -> list[nn.Module]:
    kinds = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
    return [layer for layer in model.modules() if isinstance(layer, kinds)]


def parameter_groups(model: nn.Module, args: Config) -> list[dict[str, Any]]:
    """One group for each pair of a peak learning rate and a weight decay.

    The head takes --head-lr-factor. AdamW's strong decay spares biases, norms and embeddings.
    """
    heads = [model.get_submodule(name) for name in head_names(model)]
    in_head = {weight for head in heads for weight in head.parameters()}
    spared: set[str] = getattr(model, "no_weight_decay", set)()  # timm's name their embeddings
    groups = defaultdict(list)
    for name, weight in model.named_parameters():
        lr = args.lr * args.head_lr_factor if weight in in_head else args.lr
        is_matrix = weight.ndim > 1 and name not in spared
        decay = args.weight_decay if is_matrix or args.optimizer == "sgd" else 0.0
        groups[lr, decay].append(weight)
    return [
        {"params": weights, "lr": lr, "weight_decay": decay}
        for (lr, decay), weights in groups.items()
    ]
