"""What a checkpoint contains, and how older ones and other scripts' linear heads are read."""

from __future__ import annotations

from argparse import Namespace
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from common.locking import atomic_write, on_cpu
from common.meters import log_from_folder, read_result

import weights
from flags import WEIGHTS_FLAGS, UsageError

EXAMPLE = "dino_linear"
FORMAT_VERSION = 4
NAME = "checkpoint.pth"
# Where other scripts keep a head: Graphcore's, DINO's, and a bare nn.Linear such as DINOv2's.
HEAD_PREFIXES = ("linear_classifier.linear.", "module.linear.", "linear.", "module.", "")


@dataclass
class Checkpoint:
    """The run's whole state. The file contains these fields, `example` and `format_version`."""

    # The model
    settings: dict[str, Any]  # the saved flags
    classes: list[str] | None  # another script's head names none
    state_dict: dict[str, Tensor] = field(default_factory=dict)  # the head, for raw features
    backbone: dict[str, Any] = field(default_factory=dict)  # see Backbone.record
    features: dict[str, Any] = field(default_factory=dict)  # the flags that decide the head's input
    fingerprint: dict[str, Tensor] | None = None  # see fingerprint.py
    own_transform: bool = False  # older files: the run's transform was not the one its flags give

    # What it has trained on
    seen_digests: str = ""  # of each file, joined by spaces: a long list would be slow to load
    train_count: int = 0
    count_may_differ_by: int = 0  # allows for bad images, which older releases counted differently
    data_digest: str | None = None

    # How far it has come
    step: int = 0  # optimizer steps taken; the epoch and the place in it follow from this
    chosen_lr: float | None = None  # --lr, or the rate that was chosen without it
    standardised: dict[str, Tensor] | None = None  # the head as it trains, if it is Standardised
    optimizer: dict[str, Any] | None = None  # linear_<epoch>.pth has none
    train_sums: list[float] | None = None  # the ScoreMeter of the latest epoch
    log: dict[str, Any] = field(default_factory=dict)  # the rows of metrics.jsonl, and the time
    ipu: dict[str, int] | None = None  # train_ipu.py's "di" and "replica"

    def check_weights(self, digest: str, source: str) -> None:
        if self.backbone.get("digest", digest) != digest:
            raise UsageError(f"the head was trained on other weights than those now in {source}")


def write(state: Checkpoint, args: Namespace, steps_per_epoch: int) -> None:
    """Replace the run's checkpoint. Every --save_freq epochs, also keep a copy of the head."""
    files = {}
    if state.step % (args.save_freq * steps_per_epoch) == 0:
        kept = replace(state, optimizer=None, standardised=None)
        files[f"linear_{state.step // steps_per_epoch}.pth"] = kept
    for name, each in {**files, NAME: state}.items():
        content = {"example": EXAMPLE, "format_version": FORMAT_VERSION, **vars(each)}
        with atomic_write(args.output / name) as file:
            torch.save(on_cpu(content), file)


def refuse_kept_heads(folder: Path) -> None:
    if kept := next(folder.glob("linear_*.pth"), None):
        raise UsageError(f"{kept} belongs to another run; move it, or choose another --output")


def find(path: Path) -> Path:
    """The path itself, or the latest checkpoint in it if it is a run folder."""
    return path / NAME if path.is_dir() else path


def read(path: Path) -> Checkpoint:
    content = weights.read_file(path)
    if "example" not in content:
        return from_another_script(content, path)
    if content["example"] != EXAMPLE:
        raise UsageError(f"{path} is not a checkpoint of {EXAMPLE}, but of {content['example']}")
    try:
        version = content["format_version"]
        if version > FORMAT_VERSION:
            raise UsageError(f"{path} has format {version}, from a newer release")
        if version < FORMAT_VERSION:
            content = upgrade(content, version, path)
        # A field that you add needs a default, which earlier checkpoints then take.
        names = {each.name for each in fields(Checkpoint)} & content.keys()
        names |= {"settings", "classes", "state_dict", "backbone", "step", "optimizer"}
        return Checkpoint(**{name: content[name] for name in names})
    except KeyError as error:
        raise UsageError(f"{path} is an incomplete checkpoint: it lacks {error}") from None


def upgrade(old: dict[str, Any], version: int, path: Path) -> dict[str, Any]:
    """Convert an older checkpoint to the current format, so that no other code has to read it."""
    new = dict(old)
    settings = {name: old["backbone"][name] for name in WEIGHTS_FLAGS}
    if version == 1:  # these were saved only in a stopped run's result.json
        stopped = read_result(path.parent).get("flags", {})
        names = ("epochs", "skip_bad_pictures", "save_freq", "batch_size", "ga", "replica")
        settings.update({name: stopped[name] for name in names if name in stopped})
        settings["resize"] = round(old["features"]["image_size"] * 256 / 224)
    settings.update({"balance_classes": False, **old["features"], **old["settings"]})
    settings.update(resize=settings["resize"] or 0, whole_image=not settings["resize"])
    if version <= 2:
        settings["skip_bad_images"] = settings.pop("skip_bad_pictures", False)
        ipu = {name: settings.pop(name) for name in ("di", "replica") if name in settings}
        progress = old.get("progress", {})
        new.update(_best_of_many_heads(progress, old) if "heads" in progress else progress)
        new.setdefault("optimizer", None)
        new["ipu"] = {**ipu, "di": progress["di"]} if "di" in progress else None
        log = log_from_folder(path.parent, old["step"])
        new["log"] = {**log, "seconds": max(log["seconds"], old.get("seconds", 0))}
    else:  # empty files were not counted
        new["train_count"] = old["trained_on"]["count"] + len(old["trained_on"].get("empty", []))
    # Older releases kept counting a bad image after it was removed.
    bad_images = len(new.get("skipped", [])) + len(list(path.parent.glob("unreadable/*.json")))
    return {
        "chosen_lr": settings["lr"],
        **new,
        "settings": settings,
        "count_may_differ_by": bad_images,
    }


def _best_of_many_heads(progress: dict[str, Any], old: dict[str, Any]) -> dict[str, Any]:
    """Versions 1 and 2 trained a stack of heads, with a learning rate each. Keep the chosen one."""
    distances = (progress["heads"]["weight"] - old["state_dict"]["weight"]).flatten(1).norm(dim=1)
    index = int(distances.nan_to_num(torch.inf).argmin())
    rate, optimizer = progress["choice"]["chosen_lr"], progress["optimizer"]
    kind = progress.get("optimizer_class", "SGD")
    # With plain SGD, each head's loss was multiplied by its learning rate, and so was its momentum.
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


def from_another_script(content: dict[str, Any], path: Path) -> Checkpoint:
    places = [content.get("model"), content.get("state_dict"), content]
    for tensors in (place for place in places if isinstance(place, dict)):
        for prefix in HEAD_PREFIXES:
            weight, bias = tensors.get(f"{prefix}weight"), tensors.get(f"{prefix}bias")
            if isinstance(weight, Tensor) and isinstance(bias, Tensor) and weight.ndim == 2:
                settings: dict[str, Any] = {"num_labels": len(weight)}
                if "backbone.cls_token" in tensors:  # as Graphcore's script saves it
                    settings["pretrained_weights"] = str(path.absolute())
                return Checkpoint(settings, None, {"weight": weight.float(), "bias": bias.float()})
    raise UsageError(
        f"{path} contains no linear head; give a checkpoint, or an nn.Linear's weights"
    )


def restore_optimizer(saved: dict[str, Any], optimizer: Optimizer) -> None:
    own_groups, saved_groups = optimizer.param_groups, saved["param_groups"]
    own_sizes = [len(group["params"]) for group in own_groups]
    saved_sizes = [len(group["params"]) for group in saved_groups]
    if (type(optimizer).__name__, own_sizes) != (saved["class"], saved_sizes):
        raise UsageError(
            f"cannot resume: create_optimizer no longer gives the run's {saved['class']} "
            "with its groups of weights.\nUndo the edit, or choose another --output for a new run."
        )
    groups = [
        {**own, **theirs, "fused": own.get("fused")}  # `fused` depends on this machine
        for own, theirs in zip(own_groups, saved_groups)
    ]
    optimizer.load_state_dict({"state": saved["state"], "param_groups": groups})
