"""What a checkpoint holds, how it is written and read, and the model that it describes."""

from __future__ import annotations

import inspect
from argparse import Namespace
from pathlib import Path
from typing import Any, TypedDict, cast

import torch
from pytorch_lightning.plugins.io import TorchCheckpointIO
from torch import Tensor, nn

from common.locking import atomic_write

from image_folder import Preprocessing
from plumbing import UsageError, check_checkpoint, load_optimizer, load_weights, read_tensors
from resnet_module import FORMAT_VERSION, Classifier

NAME = "last.ckpt"
MISFIT = "the checkpoint's weights do not fit Classifier's model"
# The flags that are Classifier's arguments, and so the checkpoint's hyper_parameters.
MODULE_FLAGS = [
    name
    for name in inspect.signature(Classifier).parameters
    if name not in ("classes", "steps_per_epoch")
]
# The other flags that a resume must keep.
SETTINGS = (
    "data",
    "global_batch_size",
    "device_iterations",
    "mixup_alpha",
    "cutmix_alpha",
    "trivial_augment",
    "random_erasing",
    "ema_decay",
    "seed",
)
TO_EVALUATE = ("classes", "hyper_parameters", "state_dict")
TO_RESUME = (*TO_EVALUATE, "settings", "step", "optimizer_states", "lr_schedulers", "loops")


class Checkpoint(TypedDict, total=False):
    # Lightning's, among others.
    hyper_parameters: dict[str, Any]  # Classifier's arguments
    state_dict: dict[str, Tensor]  # the keys begin with "model."; under --ema-decay, the EMA
    current_model_state: dict[str, Tensor]  # under --ema-decay, the weights that train
    optimizer_states: list[dict[str, Any]]
    loops: dict[str, Any]
    # Classifier's.
    example: str
    format_version: int
    classes: list[str]
    step: int  # optimizer steps taken
    train_sums: list[float]  # the ScoreMeter of an epoch that was stopped midway
    preprocessing: dict[str, Any]  # not in version 1
    # Report's. Version 1 has only the first, and fewer keys in it.
    settings: dict[str, Any]  # the flags that a resume inherits, train_count, optimizer_outline
    preset: dict[str, Any]  # what --config said of them
    train_digest: str
    unreadable: list[int]  # the training images that were skipped
    row: dict[str, Any]  # this step's row of metrics.jsonl, without the validation
    seconds: float
    run_folder: str  # under --checkpoint-output-dir, which keeps the checkpoint elsewhere


def read_checkpoint(path: Path, resume: bool = False) -> Checkpoint:
    content = read_tensors(path)
    keys = [*TO_RESUME, "pytorch-lightning_version"] if resume else TO_EVALUATE
    check_checkpoint(content, path, "lightning_resnet", FORMAT_VERSION, keys)
    _require(path, content["hyper_parameters"], "classes", "steps_per_epoch", *MODULE_FLAGS)
    if "preprocessing" in content:
        _require(path, content["preprocessing"], *Preprocessing._fields)
    if resume:
        _require(path, content["settings"], "train_count", *SETTINGS)
        if content["settings"]["ema_decay"]:
            _require(path, content, "current_model_state", "averaging_state", "callbacks")
        if content["step"] % content["hyper_parameters"]["steps_per_epoch"]:
            _require(path, content, "train_sums")
        if not content["optimizer_states"]:
            raise UsageError(f"{path} is not a whole checkpoint: it lacks its optimizer")
    return cast(Checkpoint, content)


def _require(path: Path, part: dict[str, Any], *keys: str) -> None:
    missing = [key for key in keys if key not in part]
    if missing:
        raise UsageError(f"{path} is not a whole checkpoint: it lacks {', '.join(missing)}")


class SafeCheckpointIO(TorchCheckpointIO):
    """Writes atomically. Reads only what is whole, and runs no code from it."""

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        with atomic_write(Path(path)) as file:
            torch.save(checkpoint, file)

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        return dict(read_checkpoint(Path(path)))


def saved_preprocessing(checkpoint: Checkpoint) -> Preprocessing:
    if "preprocessing" in checkpoint:
        return Preprocessing(**checkpoint["preprocessing"])
    saved = checkpoint["hyper_parameters"]
    return Preprocessing(saved["image_size"], saved["val_resize_size"])


def load_classifier(args: Namespace) -> tuple[nn.Module, list[str], Preprocessing]:
    """The model, classes and preprocessing of `args.checkpoint`, for predict.py and export.py."""
    checkpoint = read_checkpoint(args.checkpoint)
    module = Classifier(**checkpoint["hyper_parameters"])
    load_weights(module, checkpoint["state_dict"], MISFIT)
    return module.model, checkpoint["classes"], saved_preprocessing(checkpoint)


def outline_optimizer(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> str:
    """Enough to notice another optimizer, or a state that has lost a tensor."""
    entries = sum(len(each) for each in state["state"].values())
    return f"{type(optimizer).__name__} with {entries} values of state"


def check_optimizer(optimizer: torch.optim.Optimizer, checkpoint: Checkpoint) -> None:
    """Lightning would load a state that does not fit, and fail later or not at all."""
    state = checkpoint["optimizer_states"][0]
    load_optimizer(optimizer, state)
    outline = outline_optimizer(optimizer, state)
    saved = checkpoint["settings"].get("optimizer_outline", outline)
    if outline != saved:
        raise UsageError(
            f"cannot resume: the run's optimizer was {saved}, but "
            f"build_optimizer and the checkpoint give {outline}"
        )
