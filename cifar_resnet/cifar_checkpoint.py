"""What a checkpoint holds, and the checks that it fits the run."""

from __future__ import annotations

from pathlib import Path
from typing import Any, TypedDict, cast

from torch import Tensor, nn

from common.locking import read_result

from cifar_flags import Config, recipe_values
from cifar_model import build_model
from plumbing import (
    UsageError,
    check_checkpoint,
    given_flags,
    load_weights,
    read_tensors,
    resumed_settings,
)

FORMAT_VERSION = 2
NAME = "checkpoint-instance-{}.pt"
# A resume must keep these. It may change the replica count, at the same global batch.
SETTINGS = (
    "dataset",
    "recipe",
    "global_batch_size",
    "optimizer",
    "learning_rate",
    "momentum",
    "device_iterations",
    "seed",
)
MAY_CHANGE = ("epochs", "precision")  # a resume keeps these too, unless they are given
MISFIT = "the checkpoint's weights do not fit create_model's model"
TO_EVALUATE = ("classes", "widths", "tta", "settings", "state_dict")
TO_RESUME = (*TO_EVALUATE, "train_count", "optimizer", "step", "train_sums")


class Checkpoint(TypedDict, total=False):
    example: str
    format_version: int
    classes: list[str]
    widths: list[int]
    tta: bool
    settings: dict[str, Any]  # SETTINGS and MAY_CHANGE
    train_count: int
    state_dict: dict[str, Tensor]
    optimizer: dict[str, Any]
    scaler: dict[str, Any]  # fp16's loss scale
    step: int  # optimizer steps taken
    train_sums: list[float]  # the ScoreMeter of the epoch under way
    # Version 1 lacks these.
    train_digest: str
    layers: dict[str, int]
    optimizer_class: str
    seconds: float


def read_checkpoint(
    path: Path, classes: list[str] | None = None, resume: bool = False
) -> Checkpoint:
    content = read_tensors(path)
    keys = TO_RESUME if resume else TO_EVALUATE
    check_checkpoint(content, path, "cifar_resnet", FORMAT_VERSION, keys)
    checkpoint = cast(Checkpoint, content)
    if classes is not None:
        check_classes(checkpoint, classes)
    return checkpoint


def restore_model(checkpoint: Checkpoint) -> nn.Module:
    """The checkpoint's model, as long as create_model has not been changed."""
    model = build_model(checkpoint["widths"], len(checkpoint["classes"]))
    load_weights(model, checkpoint["state_dict"], MISFIT)
    return model


def saved_values(checkpoint: Checkpoint, args: Config, folder: Path) -> dict[str, Any]:
    """The values that `args` must take to evaluate or resume this checkpoint of `folder`."""
    saved = {"dataset": "cifar10", **checkpoint["settings"]}
    if args.evaluate:
        settings = {name: saved[name] for name in SETTINGS if name in saved}
        settings["dataset"] = given_flags(args).get("dataset", saved["dataset"])
        settings["device_iterations"] = args.device_iterations
    else:
        if "epochs" not in saved:  # version 1 has it only in a stopped run's result.json
            unknown = recipe_values(saved["recipe"], saved["dataset"])
            saved["epochs"] = read_result(folder).get("flags", unknown)["epochs"]
        settings = resumed_settings(saved, _given(args), MAY_CHANGE)
    recipe = recipe_values(settings["recipe"], settings["dataset"])
    return {**recipe, **settings, "widths": tuple(checkpoint["widths"]), "tta": checkpoint["tta"]}


def _given(args: Config) -> dict[str, Any]:
    given = given_flags(args)
    if args.batch_size:
        given["global_batch_size"] = args.batch_size * args.num_replicas
    return given


def check_classes(checkpoint: Checkpoint, classes: list[str]) -> None:
    if checkpoint["classes"] != classes:
        raise UsageError("the checkpoint was trained on other classes than those in --data-dir")


def check_resumable(
    checkpoint: Checkpoint, args: Config, train_count: int, train_digest: str | None = None
) -> None:
    """Refuse flags that contradict the run, and training data that has changed."""
    resumed_settings(checkpoint["settings"], _given(args), MAY_CHANGE)
    if checkpoint["train_count"] != train_count:
        raise UsageError(
            f"cannot resume: the run had {checkpoint['train_count']:,} training images, "
            f"and --data-dir has {train_count:,}"
        )
    if train_digest and checkpoint.get("train_digest", train_digest) != train_digest:
        raise UsageError(
            "cannot resume: the training data in --data-dir has changed since the run began; "
            "restore it, or choose another --output for a new run"
        )
