"""What a checkpoint holds, other scripts' linear heads, and the checks that either fits the run."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict, cast

from torch import Tensor

from common.locking import read_result

from dino_flags import global_batch_size, preprocessing_flags, preprocessing_from
from plumbing import UsageError, check_checkpoint, given_flags, resumed_settings

FORMAT_VERSION = 2
NAME = "checkpoint.pth"
# With the weights and the preprocessing, these decide the head's input. Version 1 has the first.
FEATURES = ("image_size", "n_last_blocks", "patch_mean", "num_heads")
NEWER_FEATURES = ("norm_eps", "timm_model")
# A resume must keep these. Version 1 has the first.
RECIPE = ("augment", "lr", "global_batch_size", "num_labels", "seed")
NEWER_RECIPE = ("balance_classes", "val_fraction", "di")
# A resume keeps these too, unless they are given. Only train_ipu.py has `di` and `replica`.
MAY_CHANGE = (
    "epochs",
    "precision",
    "skip_bad_pictures",
    "save_freq",
    "batch_size",
    "ga",
    "replica",
)
TO_EVALUATE = ("classes", "backbone", "features", "state_dict")
TO_RESUME = (*TO_EVALUATE, "settings", "train_count", "step", "progress")
# Where other scripts keep a head: Graphcore's, DINO's, and a bare nn.Linear such as DINOv2's.
HEAD_PREFIXES = ("linear_classifier.linear.", "module.linear.", "linear.", "module.", "")


class Checkpoint(TypedDict, total=False):
    example: str
    format_version: int
    classes: list[str] | None  # another script's head has none
    backbone: dict[str, Any]  # its description, with `pretrained_weights` and `checkpoint_key`
    features: dict[str, Any]  # see `feature_flags`
    settings: dict[str, Any]  # the recipe, and MAY_CHANGE
    train_count: int
    step: int  # optimizer steps taken
    state_dict: dict[str, Tensor]  # the chosen head's weight and bias
    progress: dict[str, Any]  # what the back end needs to resume; not in linear_<epoch>.pth
    # Version 1 lacks these.
    train_digest: str
    seconds: float


def recognise(content: dict[str, Any], path: Path, resume: bool = False) -> Checkpoint:
    """This example's checkpoint as it is, or another script's head in the same form."""
    if resume or "example" in content or "format_version" in content:
        keys = TO_RESUME if resume else TO_EVALUATE
        check_checkpoint(content, path, "dino_linear", FORMAT_VERSION, keys)
        if not _head_under("", content["state_dict"]):
            raise UsageError(f"{path} is not a whole checkpoint: its head lacks a weight or a bias")
        require(content["features"], FEATURES)
        require(content["backbone"], ("digest", "pretrained_weights"))
        return cast(Checkpoint, content)
    head = find_head(content)
    if head is None:
        raise UsageError(f"{path} holds no linear head: neither a checkpoint's, nor a bare one")
    with_backbone = "backbone.cls_token" in content.get("model", {})  # Graphcore's
    backbone = {"pretrained_weights": str(path)} if with_backbone else {}
    return {"state_dict": head, "classes": None, "backbone": backbone, "features": {}}


def find_head(content: Mapping[str, Any]) -> dict[str, Tensor] | None:
    for tensors in (content.get("model"), content.get("state_dict"), content):
        for prefix in HEAD_PREFIXES:
            head = _head_under(prefix, tensors)
            if head:
                return head
    return None


def _head_under(prefix: str, tensors: Any) -> dict[str, Tensor] | None:
    if not isinstance(tensors, dict):
        return None
    weight, bias = tensors.get(f"{prefix}weight"), tensors.get(f"{prefix}bias")
    if not (isinstance(weight, Tensor) and isinstance(bias, Tensor)):
        return None
    if weight.ndim != 2 or bias.shape != weight.shape[:1]:
        return None
    return {"weight": weight.float(), "bias": bias.float()}


def require(part: Mapping[str, Any], keys: tuple[str, ...]) -> None:
    missing = [key for key in keys if key not in part]
    if missing:
        raise UsageError(f"the checkpoint is not whole: it lacks {', '.join(missing)}")


def feature_flags(flags: Mapping[str, Any]) -> dict[str, Any]:
    """All of `flags` that decides the features. What version 1 lacks takes DINO's values."""
    network = {name: flags.get(name) for name in (*FEATURES, *NEWER_FEATURES)}
    return {**network, **preprocessing_flags(preprocessing_from(flags))}


def evaluation_flags(checkpoint: Checkpoint, given: Mapping[str, Any]) -> dict[str, Any]:
    """The values that the flags take to use this head: those it was trained with, or as given."""
    flags = _backbone_flags(checkpoint, given)
    if checkpoint["features"]:
        saved = feature_flags(checkpoint["features"])
        flags.update({name: given.get(name, value) for name, value in saved.items()})
        flags.update(preprocessing_flags(preprocessing_from(given, preprocessing_from(saved))))
    fraction = checkpoint.get("settings", {}).get("val_fraction")
    if fraction is not None:  # or training images would be scored
        flags["val_fraction"] = given.get("val_fraction", fraction)
    return flags


def resumed_flags(
    checkpoint: Checkpoint, args: Namespace, folder: Path, world_size: int
) -> dict[str, Any]:
    """The values that the flags take to resume this checkpoint of `folder`."""
    on_ipu = "di" in vars(args)
    if on_ipu != ("di" in checkpoint["progress"]):
        raise UsageError("cannot resume: momentum does not move to or from an IPU")
    require(checkpoint["settings"], RECIPE)
    saved = {"balance_classes": False, **feature_flags(checkpoint["features"])}
    if on_ipu:
        saved["di"] = checkpoint["progress"]["di"]
    if checkpoint["format_version"] == 1:  # it has these only in a stopped run's result.json
        stopped = read_result(folder).get("flags", {})
        saved.update({name: stopped[name] for name in MAY_CHANGE if name in stopped})
        saved.pop("precision", None)  # that is what "auto" became on the old machine
    saved.update(checkpoint["settings"])

    given = given_flags(args)
    flags = resumed_settings(saved, given, MAY_CHANGE)
    if "global_batch_size" not in given and (on_ipu or given.keys() & {"batch_size", "ga"}):
        size = global_batch_size({**vars(args), **flags}, world_size)
        resumed_settings(saved, {"global_batch_size": size})
    return {**flags, **_backbone_flags(checkpoint, given)}


def _backbone_flags(checkpoint: Checkpoint, given: Mapping[str, Any]) -> dict[str, Any]:
    """The weights may have moved, so they may be named again. Their digest is compared later."""
    saved = checkpoint["backbone"]
    if not saved and "pretrained_weights" not in given:
        raise UsageError("this head does not name its backbone; give --pretrained_weights")
    names = [name for name in ("pretrained_weights", "checkpoint_key") if name in saved]
    return {name: given.get(name, saved[name]) for name in names}


def input_flags(args: Namespace, checkpoint: Checkpoint, about: dict[str, Any]) -> dict[str, Any]:
    """Refuse another backbone than the head's. Another script's head tells its input by width."""
    if checkpoint["backbone"].get("digest", about["digest"]) != about["digest"]:
        source = about.get("label", f"--pretrained_weights {args.pretrained_weights}")
        raise UsageError(f"the head was trained on other weights than {source} now holds")
    inputs = checkpoint["state_dict"]["weight"].shape[1]
    blocks, patch_mean = args.n_last_blocks, args.patch_mean
    if blocks is None:
        parts = inputs // about["width"]
        # The published heads: DINO's of ViT-B has two parts, and DINOv2's have two or five.
        patch_mean = patch_mean or parts == 2 or (parts == 5 and about["version"] == 2)
        blocks = max(1, parts - patch_mean)
    if inputs != about["width"] * (blocks + patch_mean):
        raise UsageError(
            f"the head takes {inputs} features; check --pretrained_weights, --n_last_blocks "
            "and --patch-mean"
        )
    return {"n_last_blocks": blocks, "patch_mean": patch_mean}


def check_resumable(
    checkpoint: Checkpoint, args: Namespace, train_count: int, train_digest: str | None = None
) -> None:
    """Refuse flags that contradict the run, and training data that has changed."""
    saved = {**checkpoint["features"], **checkpoint["settings"]}
    resumed_settings(saved, given_flags(args), MAY_CHANGE)
    if checkpoint["train_count"] != train_count:
        raise UsageError(
            f"cannot resume: the run had {checkpoint['train_count']:,} training images, "
            f"and --data_path has {train_count:,}"
        )
    if train_digest and checkpoint.get("train_digest", train_digest) != train_digest:
        raise UsageError(
            "cannot resume: the training images in --data_path have other names or labels than "
            "when the run began; restore them, or choose another --output for a new run"
        )


def adopt_features(args: Namespace, checkpoint: Checkpoint) -> None:
    """Set `args` to the features that the head was trained on."""
    weights = {"pretrained_weights": args.pretrained_weights} if args.pretrained_weights else {}
    vars(args).update(evaluation_flags(checkpoint, weights))


def check_backbone(args: Namespace, checkpoint: Checkpoint, about: dict[str, Any]) -> None:
    """Set `args` to what `input_flags` returns."""
    vars(args).update(input_flags(args, checkpoint, about))
