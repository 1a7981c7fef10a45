"""Read checkpoints safely, and refuse those that do not fit the run."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from cifar_model import build_model

FORMAT_VERSION = 1
NAME = "checkpoint-instance-{}.pt"
# A resume must keep these. It may change --epochs, and the replica count at the same global batch.
SETTINGS = (
    "recipe",
    "global_batch_size",
    "optimizer",
    "learning_rate",
    "momentum",
    "device_iterations",
    "seed",
)


def read_checkpoint(path: Path, classes: list[str]) -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(f"there is no checkpoint file at {path}")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file can raise nearly anything
        raise ValueError(f"{path} is cut short, damaged or not a checkpoint") from error
    if not isinstance(checkpoint, dict) or checkpoint.get("example") != "cifar_resnet":
        raise ValueError(f"{path} is not a checkpoint of cifar_resnet")
    if checkpoint["format_version"] > FORMAT_VERSION:
        raise ValueError(f"{path} has format {checkpoint['format_version']}, from a newer release")
    if checkpoint["classes"] != classes:
        raise ValueError(f"{path} was trained on other classes than those in --data-dir")
    return checkpoint


def restore_model(checkpoint: dict[str, Any]) -> nn.Module:
    model = build_model(checkpoint["widths"], len(checkpoint["classes"]))
    try:
        model.load_state_dict(checkpoint["state_dict"])
    except RuntimeError as error:
        raise ValueError("the checkpoint's weights do not fit the model that it names") from error
    return model


def check_resumable(checkpoint: dict[str, Any], args: Namespace, train_count: int) -> None:
    changes = [
        f"--{name.replace('_', '-')} {saved}, not {getattr(args, name)}"
        for name, saved in checkpoint["settings"].items()
        if saved != getattr(args, name)
    ]
    if changes:
        told = "; ".join(changes).replace("--global-batch-size", "--batch-size x replicas =")
        raise ValueError(f"cannot --resume: the run was started with {told}")
    if checkpoint["train_count"] != train_count:
        raise ValueError(
            f"cannot --resume: the run had {checkpoint['train_count']:,} training pictures, "
            f"and --data-dir has {train_count:,}"
        )
