"""What a checkpoint holds, how older ones are read, and how to save safely."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common.locking import atomic_write, read_result
from common.meters import log_from_folder

from flags import recipe_values
from plumbing import UsageError, on_cpu, read_checkpoint

EXAMPLE = "cifar_resnet"
FORMAT_VERSION = 3
NAME = "checkpoint-instance-{}.pt"  # each rank writes its own, and a resume reads rank 0's
IPU_OPTIMIZER = "PopTorch's SGD"


@dataclass
class Checkpoint:
    """The run's whole state. The file holds these fields, `example` and `format_version`."""

    settings: dict[str, Any]  # the fields of Config that are saved
    classes: list[str]
    widths: list[int]  # of the model's stages, for other programs to read
    train_count: int
    train_digest: str | None  # of the training images and labels, to notice a change
    state_dict: dict[str, Tensor]
    optimizer: dict[str, Any]
    step: int  # optimizer steps taken: the only position
    scaler: dict[str, Any] = field(default_factory=dict)  # fp16's loss scale
    train_sums: list[float] | None = None  # the ScoreMeter of the latest epoch
    log: dict[str, Any] = field(default_factory=dict)  # the rows of metrics.jsonl, and the time


def read(path: Path) -> Checkpoint:
    return read_checkpoint(Checkpoint, path, EXAMPLE, FORMAT_VERSION, upgrade)


def upgrade(old: dict[str, Any], path: Path) -> dict[str, Any]:
    """Give any older checkpoint today's fields. No other code knows that there are older ones."""
    if "example" not in old:
        raise UsageError(f"{path} is not a checkpoint of {EXAMPLE}")
    saved = {"dataset": "cifar10", **old["settings"]}
    stopped = read_result(path.parent)
    if "epochs" not in saved and "flags" in stopped:  # version 1 has them only there
        saved["epochs"] = stopped["flags"]["epochs"]
    recipe = recipe_values(saved["recipe"], saved["dataset"])  # most of it was not saved
    on_ipu = "ipu_state" in old["optimizer"]
    optimizer_class = IPU_OPTIMIZER if on_ipu else old.get("optimizer_class", "MuonSGD")
    log = log_from_folder(path.parent, old["step"])
    log["seconds"] = max(log["seconds"], old.get("seconds", 0))
    return {
        **old,
        "settings": {**recipe, **saved, "widths": tuple(old["widths"]), "tta": old["tta"]},
        "train_digest": old.get("train_digest"),
        "optimizer": {"class": optimizer_class, **old["optimizer"]},
        "log": log,
    }


def write(state: Checkpoint, path: Path) -> None:
    with atomic_write(path) as file:
        content = {"example": EXAMPLE, "format_version": FORMAT_VERSION, **on_cpu(vars(state))}
        torch.save(content, file)
