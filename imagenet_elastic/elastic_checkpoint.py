"""Checkpoint files: written so that a kill loses nothing, and read so that damage is noticed."""

from __future__ import annotations

import os
import shutil
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from common.locking import atomic_write  # copy common/ with this folder

FORMAT_VERSION = 1
BEST_NAME = "model_best.pth.tar"


class DamagedFileError(ValueError):
    """The file cannot be read. Unlike a foreign one, it may be passed over for an older copy."""


def new_state(spec: dict[str, Any], classes: list[str] | None) -> dict[str, Any]:
    """All that a run must remember, as it stands before the first step. A checkpoint is this."""
    return {
        "example": "imagenet_elastic",
        "format_version": FORMAT_VERSION,
        "model": spec,  # the arguments of build_model
        "classes": classes,
        "settings": {},  # what a resume must not change
        "step": 0,  # optimizer steps taken
        "epochs_done": 0,  # trained and validated
        "train_sums": [0, 0, 0, 0],  # of the epoch under way
        "best_acc1": -1.0,
        "history": [],  # the rows of metrics.jsonl, for a node that has never seen the file
        "skipped": [],
        "seconds": 0.0,
        "images_per_second": None,
    }


def read_tensors(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(f"there is no checkpoint file at {path}")
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if archive.testzip():  # torch.load does not look at the checksums
                    raise zipfile.BadZipFile
        return dict(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:  # a damaged file can raise nearly anything
        raise DamagedFileError(f"{path} is cut short, damaged or not a checkpoint") from error


def read_checkpoint(path: Path) -> dict[str, Any]:
    state = read_tensors(path)
    if "example" not in state and {"arch", "epoch", "best_acc1", "state_dict"} <= state.keys():
        return _from_torchelastic(state)
    if state.get("example") != "imagenet_elastic":
        raise ValueError(f"{path} is not a checkpoint of imagenet_elastic")
    if state["format_version"] > FORMAT_VERSION:
        raise ValueError(f"{path} has format {state['format_version']}, from a newer release")
    return state


def _from_torchelastic(old: dict[str, Any]) -> dict[str, Any]:
    """The original example's checkpoint: always 1,000 outputs, and no class names or step."""
    spec = {"arch": old["arch"], "outputs": 1000, "image_size": 224, "transform_input": False}
    return {
        **new_state(spec, None),
        "epochs_done": old["epoch"] + 1,
        "best_acc1": float(old["best_acc1"]),
        "state_dict": {k.removeprefix("module."): v for k, v in old["state_dict"].items()},
        "optimizer": old.get("optimizer"),
    }


class CheckpointFile:
    """The latest checkpoint on this node, with the one before it kept as `<name>.previous`."""

    def __init__(self, path: Path) -> None:
        self.path, self.previous = path, path.with_name(f"{path.name}.previous")
        self.damage: list[str] = []

    def read(self) -> dict[str, Any] | None:
        for path in (self.path, self.previous):
            try:
                return read_checkpoint(path)
            except FileNotFoundError:
                continue
            except DamagedFileError as error:
                self.damage.append(str(error))
        return None

    def write(self, state: dict[str, Any], best: bool) -> None:
        if best:  # first: after a kill between the two, the resumed run writes it again
            with atomic_write(self.path.with_name(BEST_NAME)) as file:
                torch.save(state, file)
        with atomic_write(self.path) as file:
            torch.save(state, file)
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


def set_momentum(optimizer: torch.optim.Optimizer, saved: dict[str, Any] | None) -> None:
    """Take a saved optimizer's momentum alone, since the flags set the rest. Without one, zeros.

    Fused SGD needs both done by hand. It walks a weight and its momentum in memory order, so
    their layouts must agree, and a first step that fp16 skips would leave its own buffers unset.
    """
    for index, weight in enumerate(optimizer.param_groups[0]["params"]):
        momentum = optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        state = saved["state"].get(saved["param_groups"][0]["params"][index], {}) if saved else {}
        if state.get("momentum_buffer") is not None:
            momentum.copy_(state["momentum_buffer"])
