"""Checkpoint files: written so that a kill loses nothing, and read so that damage is noticed."""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypedDict, cast

import torch
from torch import Tensor

from common.locking import atomic_write, read_result  # copy common/ with this folder

from elastic_optim import set_momentum  # noqa: F401 (also importable from here)
from elastic_weight_files import read_tensors
from image_folder import Preprocessing
from plumbing import DamagedFileError, UsageError, check_checkpoint

EXAMPLE = "imagenet_elastic"
FORMAT_VERSION = 2
BEST_NAME = "model_best.pth.tar"
TO_EVALUATE = ("model", "classes", "settings", "state_dict")
POSITION = ("step", "epochs_done", "train_sums")
LOG = ("history", "best_acc1", "skipped", "seconds", "images_per_second")
TO_RESUME = (*TO_EVALUATE, *POSITION, *LOG, "optimizer", "scaler")
MODEL_KEYS = ("arch", "outputs", "image_size", "transform_input")
# Version 1 had no flags for these.
VERSION_1_RECIPE = {
    "optimizer": "sgd",
    "head_lr_factor": 1.0,
    "label_smoothing": 0.0,
    "balance_classes": False,
}


class Checkpoint(TypedDict, total=False):
    example: str
    format_version: int
    model: dict[str, Any]  # the arguments of build_model
    classes: list[str] | None  # None in a checkpoint of the original example
    settings: dict[str, Any]  # the flags that a resume inherits, and "train_count"
    state_dict: dict[str, Tensor]
    optimizer: dict[str, Any] | None
    scaler: dict[str, Any]  # fp16's loss scale
    # The fields of elastic_run.Position.
    step: int
    epochs_done: int
    train_sums: list[float]
    # The fields of elastic_run.Log.
    history: list[dict[str, Any]]
    best_acc1: float
    skipped: list[str]
    seconds: float
    images_per_second: float | None
    # Version 1 lacks these.
    preprocessing: dict[str, Any]  # the fields of Preprocessing
    own_input_shape: list[int] | None  # if create_datasets applies transforms of its own
    train_digest: str | None
    layers: dict[str, int]
    optimizer_class: str


def new_state(spec: dict[str, Any], classes: list[str] | None) -> Checkpoint:
    """A checkpoint as it stands before the first step, without its tensors."""
    return Checkpoint(
        example=EXAMPLE,
        format_version=FORMAT_VERSION,
        model=spec,
        classes=classes,
        settings={},
        step=0,
        epochs_done=0,
        train_sums=[0, 0, 0, 0],
        history=[],
        best_acc1=-1.0,
        skipped=[],
        seconds=0.0,
        images_per_second=None,
    )


def read_checkpoint(path: Path, resume: bool = False) -> Checkpoint:
    return as_checkpoint(read_tensors(path), path, resume)


def as_checkpoint(content: dict[str, Any], path: Path, resume: bool = False) -> Checkpoint:
    """Check what was read from `path`, and give older kinds of checkpoint today's fields."""
    if "example" not in content and {"arch", "epoch", "best_acc1", "state_dict"} <= content.keys():
        return _from_torchelastic(content)
    check_checkpoint(content, path, EXAMPLE, FORMAT_VERSION, TO_RESUME if resume else TO_EVALUATE)
    if missing := [key for key in MODEL_KEYS if key not in content["model"]]:
        raise UsageError(f"{path} is not a whole checkpoint: its model lacks {', '.join(missing)}")
    if content["format_version"] == 1:
        content["settings"] = {**_version_1_settings(path.parent), **content["settings"]}
    return cast(Checkpoint, content)


def _version_1_settings(folder: Path) -> dict[str, Any]:
    """Some flags of version 1 stand only in the result.json of a run that was stopped."""
    flags = read_result(folder).get("flags", {})
    names = ("batch_size", "skip_bad_pictures")
    return {**VERSION_1_RECIPE, **{name: flags[name] for name in names if name in flags}}


def _from_torchelastic(old: dict[str, Any]) -> Checkpoint:
    """The original example's checkpoint: always 1,000 outputs, and no class names or step."""
    spec = {"arch": old["arch"], "outputs": 1000, "image_size": 224, "transform_input": False}
    state = new_state(spec, None)
    state["epochs_done"] = old["epoch"] + 1
    state["best_acc1"] = float(old["best_acc1"])
    state["state_dict"] = {k.removeprefix("module."): v for k, v in old["state_dict"].items()}
    optimizer = old.get("optimizer")
    if optimizer and optimizer["state"]:  # only its momentum counts: the flags set the rest
        groups = [{"params": group["params"]} for group in optimizer["param_groups"]]
        state["optimizer"] = {"state": optimizer["state"], "param_groups": groups}
    return state


def saved_preprocessing(checkpoint: Mapping[str, Any]) -> Preprocessing:
    if "preprocessing" in checkpoint:
        return Preprocessing(**checkpoint["preprocessing"])
    return Preprocessing.default(checkpoint["model"]["image_size"])


class CheckpointFile:
    """The latest checkpoint on this node, with the one before it kept as `<name>.previous`."""

    def __init__(self, path: Path) -> None:
        self.path, self.previous = path, path.with_name(f"{path.name}.previous")
        self.damage: list[str] = []

    def read(self) -> Checkpoint | None:
        for path in (self.path, self.previous):
            try:
                return read_checkpoint(path, resume=True)
            except FileNotFoundError:
                continue
            except DamagedFileError as error:
                self.damage.append(str(error))
        return None

    def write(self, state: Mapping[str, Any], best: bool) -> None:
        with atomic_write(self.path) as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())  # a full disk must show before either file is replaced
            if best:  # replaced first: after a kill between the two, the resume writes it again
                with atomic_write(self.path.with_name(BEST_NAME)) as best_file:
                    torch.save(state, best_file)
            if self.path.exists() and not self.damage:
                self._keep_as_previous()
        self.damage = []

    def _keep_as_previous(self) -> None:
        """A hard link costs nothing, and unlike a rename it leaves no moment without a latest."""
        self.previous.unlink(missing_ok=True)
        try:
            with suppress(FileExistsError):  # another node that shares the folder was quicker
                os.link(self.path, self.previous)
        except OSError:  # some file systems have no links
            with self.path.open("rb") as source, atomic_write(self.previous) as file:
                shutil.copyfileobj(source, file)
