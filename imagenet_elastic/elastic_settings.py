"""The values of the flags that were left out, from the weights or from a checkpoint.

No function here changes `args`. Each returns the values that its caller applies.
"""

from __future__ import annotations

from argparse import Namespace
from typing import Any

from elastic_architectures import RESCALE_INPUT, TORCHVISION, timm_config
from elastic_checkpoint import Checkpoint, saved_preprocessing
from elastic_flags import DEFAULT_ARCH, Config, default_recipe
from elastic_model import fits_torchvision
from elastic_weight_sources import Pretrained
from image_folder import Preprocessing
from plumbing import UsageError, given_flags, resumed_settings

# A resume must keep these and the preprocessing, except that it may add epochs.
RECIPE = (
    "arch",
    "weights",
    "image_size",
    "global_batch_size",
    "optimizer",
    "lr",
    "head_lr_factor",
    "lr_schedule",
    "warmup_epochs",
    "momentum",
    "weight_decay",
    "label_smoothing",
    "balance_classes",
    "val_fraction",
    "seed",
    "epochs",
)
MAY_CHANGE = ("batch_size", "precision", "skip_bad_pictures")  # inherited unless they are given


def new_run_values(args: Config, pretrained: Pretrained | None) -> dict[str, Any]:
    arch, timm_options = _architecture(args, pretrained)
    source = pretrained.preprocessing if pretrained else None
    if timm_options is not None and not source:
        source = Preprocessing.from_timm(timm_config(arch) or {})
    values = preprocessing_values(args, source or Preprocessing.default(224))
    values.update(arch=arch, timm_options=timm_options)
    if pretrained and arch in RESCALE_INPUT:
        values["transform_input"] = pretrained.transform_input
    given = given_flags(args)
    if timm_options is not None and "optimizer" not in given:
        recipe = default_recipe("adamw", fine_tuning=pretrained is not None)
        values.update({name: value for name, value in recipe.items() if name not in given})
    return values


def _architecture(args: Config, pretrained: Pretrained | None) -> tuple[str, dict[str, Any] | None]:
    """The architecture's name, and its options if timm is to build it."""
    arch = args.arch
    if pretrained and pretrained.arch and arch == DEFAULT_ARCH and "arch" not in given_flags(args):
        arch = pretrained.arch
    if not pretrained or pretrained.timm_options is None:
        return arch, {} if timm_config(arch) else None
    # timm's plain ResNets, for instance, are torchvision's, and train without timm.
    plain = pretrained.timm_options in ({}, {"global_pool": "avg"})
    if plain and arch in TORCHVISION and fits_torchvision(arch, pretrained.weights):
        return arch, None
    if _bare(arch) != _bare(pretrained.arch or arch):
        raise UsageError(
            f"--weights {pretrained.name} does not fit --arch {arch}; "
            f"leave --arch out to train its own architecture, {pretrained.arch}"
        )
    return arch, pretrained.timm_options


def _bare(arch: str) -> str:
    """timm/resnet18.a1_in1k is a resnet18."""
    return arch.removeprefix("timm/").partition(".")[0]


def resumed_values(args: Config, checkpoint: Checkpoint) -> dict[str, Any]:
    """The run's saved settings. A given flag that contradicts one is refused by name."""
    saved = _saved_flags(checkpoint)
    if checkpoint["settings"]:  # the original example's checkpoint has none
        saved.update(_as_flags(saved_preprocessing(checkpoint)))
    given = given_flags(args)
    may_change = list(MAY_CHANGE)
    if given.get("epochs", 0) > saved.get("epochs", 0):
        may_change.append("epochs")
    settings = resumed_settings(saved, given, may_change)
    return {**settings, **_model_values(args, checkpoint)}


def evaluation_values(args: Namespace, checkpoint: Checkpoint) -> dict[str, Any]:
    """What the seams need to build the checkpoint's model and its validation set again."""
    saved = {name: value for name, value in _saved_flags(checkpoint).items() if name in RECIPE}
    if "val_fraction" in given_flags(args):
        saved.pop("val_fraction", None)
    return {**saved, **_model_values(args, checkpoint), "saved_classes": checkpoint["classes"]}


def _saved_flags(checkpoint: Checkpoint) -> dict[str, Any]:
    saved = {"arch": checkpoint["model"]["arch"], **checkpoint["settings"]}
    return {name: saved[name] for name in (*RECIPE, *MAY_CHANGE) if name in saved}


def _model_values(args: Namespace, checkpoint: Checkpoint) -> dict[str, Any]:
    values = preprocessing_values(args, saved_preprocessing(checkpoint))
    values["transform_input"] = checkpoint["model"]["transform_input"]
    values["timm_options"] = checkpoint["model"].get("timm_options")
    return values


def preprocessing_values(args: Namespace, source: Preprocessing) -> dict[str, Any]:
    """The source's preprocessing under the flags that override it, as one value and as flags."""
    flags = _as_flags(source.with_size(args.image_size or source.image_size))
    flags.update({name: getattr(args, name) for name in flags if getattr(args, name) is not None})
    if args.resize and args.resize < flags["image_size"]:
        raise UsageError(f"--resize {args.resize} is below the image size, {flags['image_size']}")
    preprocessing = Preprocessing(**{**flags, "resize": flags["resize"] or None})
    return {**flags, "preprocessing": preprocessing}


def _as_flags(preprocessing: Preprocessing) -> dict[str, Any]:
    flags = preprocessing._asdict()
    flags.update(resize=flags["resize"] or 0, mean=list(flags["mean"]), std=list(flags["std"]))
    return flags


def settings_to_save(args: Config, train_count: int) -> dict[str, Any]:
    flags = {name: getattr(args, name) for name in (*RECIPE, *MAY_CHANGE)}
    return {**flags, "train_count": train_count}
