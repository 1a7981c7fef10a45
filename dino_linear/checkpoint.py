"""What a checkpoint holds, and how older ones and other scripts' linear heads are read."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common.locking import atomic_write, read_result
from common.meters import log_from_folder

import weights
from flags import DINO_PREPROCESSING, Config, as_flags
from plumbing import UsageError, on_cpu, read_checkpoint

EXAMPLE = "dino_linear"
FORMAT_VERSION = 3
NAME = "checkpoint.pth"
# Where other scripts keep a head: Graphcore's, DINO's, and a bare nn.Linear such as DINOv2's.
HEAD_PREFIXES = ("linear_classifier.linear.", "module.linear.", "linear.", "module.", "")


@dataclass
class Checkpoint:
    """The run's whole state. The file holds these fields, `example` and `format_version`."""

    settings: dict[str, Any]  # the fields of Config that are saved; none in another script's head
    classes: list[str] | None  # another script's head names none
    trained_on: dict[str, Any]  # enough about the training data to notice a change
    backbone: dict[str, Any]  # the fields of About, "pretrained_weights" and "checkpoint_key"
    features: dict[str, Any]  # the flags that decide the head's input, for other programs to read
    own_transform: bool  # whether create_datasets prepares validation images in another way
    state_dict: dict[str, Tensor]  # the head's weight and bias
    optimizer: dict[str, Any] | None  # linear_<epoch>.pth has none
    chosen_lr: float | None  # --lr, or what the search chose in its place
    step: int  # optimizer steps taken: the only position
    train_sums: list[float] | None = None  # the ScoreMeter of the latest epoch
    skipped: list[str] = field(default_factory=list)  # why each bad image was left out
    log: dict[str, Any] = field(default_factory=dict)  # the rows of metrics.jsonl, and the time
    ipu: dict[str, int] | None = None  # train_ipu.py's "di" and "replica"


def read(path: Path) -> Checkpoint:
    if path.suffix == ".safetensors":
        return Checkpoint(**upgrade(weights.read_file(path), path))
    with weights.allowing_harmless_objects():
        saved = read_checkpoint(Checkpoint, path, EXAMPLE, FORMAT_VERSION, upgrade)
    if not _head_under("", saved.state_dict):
        raise UsageError(f"{path} is not a whole checkpoint: its head lacks a weight or a bias")
    return saved


def write(state: Checkpoint, args: Config, steps_per_epoch: int) -> None:
    """Replace the run's checkpoint. Every --save_freq epochs, also keep the head for good."""
    files = {}
    if state.step % (args.save_freq * steps_per_epoch) == 0:
        files[f"linear_{state.step // steps_per_epoch}.pth"] = replace(state, optimizer=None)
    for name, each in {**files, NAME: state}.items():
        content = {"example": EXAMPLE, "format_version": FORMAT_VERSION, **on_cpu(vars(each))}
        with atomic_write(args.output / name) as file:
            torch.save(content, file)


def upgrade(old: dict[str, Any], path: Path) -> dict[str, Any]:
    """Give any older checkpoint today's fields. No other code knows that there are older ones."""
    if "format_version" not in old:
        return _from_another_script(old, path)
    preprocessing = DINO_PREPROCESSING.with_size(old["features"]["image_size"])  # version 1's
    features = {**as_flags(preprocessing), **old["features"]}
    settings = {"balance_classes": False, **features, **old["settings"]}
    if old["format_version"] == 1:  # these stood only in a stopped run's result.json
        stopped = read_result(path.parent).get("flags", {})
        for name in ("epochs", "skip_bad_pictures", "save_freq", "batch_size", "ga", "replica"):
            if name in stopped:
                settings.setdefault(name, stopped[name])
    settings["skip_bad_images"] = settings.pop("skip_bad_pictures", False)
    ipu = {name: settings.pop(name) for name in ("di", "replica") if name in settings}

    progress = old.get("progress", {})
    if "heads" in progress:
        progress = _best_of_many_heads(progress, old["state_dict"])
    log = log_from_folder(path.parent, old["step"])
    count, digest = old["train_count"], old.get("train_digest")
    return {
        **old,
        "settings": settings,
        "trained_on": {"classes": old["classes"], "count": count, "digest": digest},
        "features": features,
        "own_transform": False,
        "optimizer": progress.get("optimizer"),
        "chosen_lr": progress.get("chosen_lr", settings["lr"]),
        "train_sums": progress.get("train_sums"),
        "skipped": progress.get("skipped", []),
        "log": {**log, "seconds": max(log["seconds"], old.get("seconds", 0))},
        "ipu": {**ipu, "di": progress["di"]} if "di" in progress else None,
    }


def _best_of_many_heads(progress: dict[str, Any], best: dict[str, Tensor]) -> dict[str, Any]:
    """Versions 1 and 2 trained a stack of heads, with a learning rate each. Keep the chosen one."""
    distances = (progress["heads"]["weight"] - best["weight"]).flatten(1).norm(dim=1)
    index = int(distances.nan_to_num(torch.inf).argmin())
    rate, optimizer = progress["choice"]["chosen_lr"], progress["optimizer"]
    kind = progress.get("optimizer_class", "SGD")
    # Under plain SGD, the learning rate was a factor of the loss, and so of the momentum.
    scaled = kind == "SGD" and not any(each["weight_decay"] for each in optimizer["param_groups"])
    factor = rate if scaled and rate else 1

    def own_part(value: Any) -> Any:
        return value[index] / factor if torch.is_tensor(value) and value.ndim else value

    state = {
        number: {key: own_part(value) for key, value in values.items()}
        for number, values in optimizer["state"].items()
    }
    return {
        "optimizer": {"class": kind, "state": state, "param_groups": optimizer["param_groups"]},
        "chosen_lr": rate,
        "train_sums": progress["train_sums"][index],
    }


def _from_another_script(content: dict[str, Any], path: Path) -> dict[str, Any]:
    places = (content.get("model"), content.get("state_dict"), content)
    heads = (_head_under(prefix, tensors) for tensors in places for prefix in HEAD_PREFIXES)
    head = next(filter(None, heads), None)
    if head is None:
        raise UsageError(f"{path} holds no linear head: neither a checkpoint's, nor a bare one")
    with_backbone = "backbone.cls_token" in content.get("model", {})  # Graphcore's
    return {
        "settings": {},
        "classes": None,
        "trained_on": {"classes": None, "count": None, "digest": None},
        "backbone": {"pretrained_weights": str(path)} if with_backbone else {},
        "features": {},
        "own_transform": False,
        "state_dict": head,
        "optimizer": None,
        "chosen_lr": None,
        "step": 0,
    }


def _head_under(prefix: str, tensors: Any) -> dict[str, Tensor] | None:
    if not isinstance(tensors, dict):
        return None
    weight, bias = tensors.get(f"{prefix}weight"), tensors.get(f"{prefix}bias")
    if not (isinstance(weight, Tensor) and isinstance(bias, Tensor)):
        return None
    if weight.ndim != 2 or bias.shape != weight.shape[:1]:
        return None
    return {"weight": weight.float(), "bias": bias.float()}
