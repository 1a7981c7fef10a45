"""What a checkpoint holds, how older ones are read, and how to save safely."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common.locking import atomic_write, read_result

from flags import Config, as_flags
from image_files import Preprocessing
from plumbing import inherited, on_cpu, read_checkpoint

EXAMPLE = "imagenet_elastic"
FORMAT_VERSION = 3
NAME = "checkpoint.pth.tar"
BEST_NAME = "model_best.pth.tar"


@dataclass
class Checkpoint:
    """The run's whole state. The file holds these fields, `example` and `format_version`."""

    settings: dict[str, Any]  # the fields of Config that are saved
    typed: list[str]  # the flags of the recipe that the first command gave
    classes: list[str] | None  # the original example's checkpoints name none
    trained_on: dict[str, Any]  # enough about the training data to notice a change
    model: dict[str, Any]  # its "arch", and how many "outputs" it has
    preprocessing: dict[str, Any]  # the fields of Preprocessing, for other programs to read
    own_transform: bool  # whether create_datasets prepares validation images in another way
    state_dict: dict[str, Tensor]
    optimizer: dict[str, Any] | None
    step: int  # optimizer steps taken: the only position
    epochs_done: int = 0  # trained and validated
    scaler: dict[str, Any] = field(default_factory=dict)  # fp16's loss scale
    train_sums: list[float] | None = None  # the ScoreMeter of an epoch under way
    best_acc1: float = -1.0
    skipped: list[str] = field(default_factory=list)  # why each bad image was left out
    log: dict[str, Any] = field(default_factory=dict)  # the rows of metrics.jsonl, and the time

    def identity(self) -> str | None:
        """What all checkpoints of one run have in common."""
        recipe = Config(**inherited(Config, self.settings))
        return repr((recipe, self.classes, self.trained_on["count"])) if self.classes else None


def read(path: Path) -> Checkpoint:
    return read_checkpoint(Checkpoint, path, EXAMPLE, FORMAT_VERSION, upgrade)


def upgrade(old: dict[str, Any], path: Path) -> dict[str, Any]:
    """Give any older checkpoint today's fields. No other code knows that there are older ones."""
    if "example" not in old:
        return _from_torchelastic(old)
    model, settings = old["model"], dict(old["settings"])
    if old["format_version"] == 1:  # two flags stood only in a stopped run's result.json
        stopped = read_result(path.parent).get("flags", {})
        kept = {key: stopped[key] for key in ("batch_size", "skip_bad_pictures") if key in stopped}
        settings = {"optimizer": "sgd", **kept, **settings}
        preprocessing = Preprocessing.default(model["image_size"])
    else:
        preprocessing = Preprocessing(**old["preprocessing"])
    if old.get("own_input_shape"):
        preprocessing = preprocessing.with_size(old["own_input_shape"][-1])

    count = settings.pop("train_count", None)
    settings["skip_bad_images"] = settings.pop("skip_bad_pictures", False)
    settings |= {key: value for key, value in model.items() if key != "outputs"}
    settings |= as_flags(preprocessing)
    # There were no flags for these, and --weights did not change them.
    settings |= {"scale": (0.08, 1.0), "hflip": 0.5, "clip_grad": 0.0, "freeze_bn": False}
    speed = old.get("images_per_second")
    return {
        **old,
        "settings": settings,
        "typed": ["weights"] if settings.get("weights") else [],
        "trained_on": {
            "classes": old["classes"],
            "count": count,
            "digest": old.get("train_digest"),
        },
        "preprocessing": preprocessing._asdict(),
        "own_transform": False,
        "optimizer": {"class": old.get("optimizer_class", "SGD"), **old["optimizer"]},
        "log": {"rows": old["history"], "seconds": old["seconds"], "images_per_second": speed},
    }


def _from_torchelastic(old: dict[str, Any]) -> dict[str, Any]:
    """The original example's checkpoint: always 1,000 outputs, and no recipe, classes or step."""
    optimizer = old.get("optimizer")
    if optimizer and optimizer["state"]:  # only its momentum counts: the flags set the rest
        groups = [{"params": group["params"]} for group in optimizer["param_groups"]]
        optimizer = {"class": "SGD", "state": optimizer["state"], "param_groups": groups}
    return {
        "state_dict": {key.removeprefix("module."): w for key, w in old["state_dict"].items()},
        "settings": {"arch": old["arch"]},
        "typed": [],
        "classes": None,
        "trained_on": {"classes": None, "count": None, "digest": None},
        "model": {"arch": old["arch"], "outputs": 1000},
        "preprocessing": Preprocessing.default(224)._asdict(),
        "own_transform": False,
        "optimizer": optimizer if optimizer and optimizer["state"] else None,
        "step": 0,
        "epochs_done": old["epoch"] + 1,
        "best_acc1": float(old["best_acc1"]),
    }


def previous(path: Path) -> Path:
    return path.with_name(f"{path.name}.previous")


def write(state: Checkpoint, path: Path, best: bool) -> None:
    """Replace the checkpoint at `path`, and keep the one before it."""
    content = {"example": EXAMPLE, "format_version": FORMAT_VERSION, **on_cpu(vars(state))}
    with atomic_write(path) as file:
        torch.save(content, file)
        file.flush()
        os.fsync(file.fileno())  # a full disk must show before any file is replaced
        if best:  # first: after a kill between the two, the resume writes it again
            with atomic_write(path.with_name(BEST_NAME)) as best_file:
                torch.save(content, best_file)
        with suppress(FileNotFoundError):  # until this block ends, a resume takes that one
            path.replace(previous(path))
