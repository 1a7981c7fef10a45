"""What a checkpoint holds, and which copy to resume when several machines have one.

The nodes need no common disk: the first process of each saves its own copy, and at every start
the node that got furthest sends its checkpoint to all.
"""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import torch
from torch import GradScaler, Tensor
from torch.optim import Optimizer

from common.locking import DamagedFile, atomic_write, checked_load, on_cpu
from common.meters import gather, read_result, say

import cluster
from flags import MAY_CHANGE, UsageError

EXAMPLE = "imagenet_elastic"
FORMAT_VERSION = 4
NAME = "checkpoint.pth.tar"
BEST_NAME = "model_best.pth.tar"


@dataclass
class Checkpoint:
    """The run's whole state. The file holds these fields, `example` and `format_version`."""

    # The model
    settings: dict[str, Any]  # the saved flags
    classes: list[str] | None  # other people's weights may name none
    state_dict: dict[str, Tensor] = field(default_factory=dict)
    model: dict[str, Any] = field(default_factory=dict)  # its "arch", and how many "outputs"
    preprocessing: dict[str, Any] = field(default_factory=dict)  # for other programs to read
    fingerprint: dict[str, Any] | None = None  # see fingerprint.py
    own_transform: bool = False  # in older files: the validation transform was a custom one

    # What it has trained on, in this run or in one that its --weights came from
    seen_digests: str = ""  # of each file, joined by spaces: a long list would be slow to load
    unhashed: list[tuple[int, float]] = field(default_factory=list)  # see without_seen in images.py

    # This run's data
    train_count: int = 0
    count_may_differ_by: int = 0  # an earlier release counted unreadable images differently
    data_digest: str | None = None
    skipped: list[str] = field(default_factory=list)  # why each bad image was left out

    # How far it has come
    first_flags: list[str] = field(default_factory=list)  # the flags that its first command gave
    step: int = 0  # optimizer steps taken, from which the position in the data follows
    epochs_done: int = 0  # trained and validated
    optimizer: dict[str, Any] | None = None
    scaler: dict[str, Any] = field(default_factory=dict)  # fp16's loss scale
    train_sums: list[float] | None = None  # the ScoreMeter of an epoch under way
    scores: list[float] = field(default_factory=list)  # each finished epoch's `epoch_score`
    best_score: float = -math.inf  # the highest `epoch_score` so far
    best_epoch: int = 0
    log: dict[str, Any] = field(default_factory=dict)  # the rows of metrics.jsonl, and the time


def write(state: Checkpoint, path: Path) -> None:
    """Replace the file at `path`. The latest checkpoint keeps the one before it, as a backup."""
    with atomic_write(path) as file:
        content = {"example": EXAMPLE, "format_version": FORMAT_VERSION, **vars(state)}
        torch.save(on_cpu(content), file)
        if path.name != BEST_NAME:
            with suppress(FileNotFoundError):  # until this block ends, a resume takes the backup
                path.replace(previous(path))


def previous(path: Path) -> Path:
    return path.with_name(f"{path.name}.previous")


def find(path: Path) -> Path:
    """A run folder stands for its latest checkpoint."""
    return path / NAME if path.is_dir() else path


def read(path: Path) -> Checkpoint:
    content = checked_load(path)
    try:
        if content.get("example", EXAMPLE) != EXAMPLE:
            raise UsageError(
                f"{path} is not a checkpoint of {EXAMPLE}, but of {content['example']}"
            )
        version = content["format_version"] if "example" in content else 0
        if version > FORMAT_VERSION:
            raise UsageError(f"{path} has format {version}, from a newer release")
        if version < FORMAT_VERSION:
            content = upgrade(content, version, path)
        # A field that you add needs a default, which earlier checkpoints then take.
        names = {each.name for each in fields(Checkpoint)} & content.keys()
        names |= {"settings", "classes", "state_dict", "model", "step", "optimizer"}
        return Checkpoint(**{name: content[name] for name in names})
    except KeyError as error:
        raise UsageError(f"{path} is an incomplete checkpoint: it lacks {error}") from None


def upgrade(old: dict[str, Any], version: int, path: Path) -> dict[str, Any]:
    """Give an older checkpoint today's fields. No other code knows that there are older ones."""
    if version == 0:  # TorchElastic's example: always 1,000 outputs, and no recipe or step
        optimizer = old.get("optimizer") or {"state": None}
        groups = [{"params": group["params"]} for group in optimizer.get("param_groups", [])]
        momentum = {"class": "SGD", "state": optimizer["state"], "param_groups": groups}
        return {
            "state_dict": old["state_dict"],
            "settings": {"arch": old["arch"]},
            "classes": None,
            "model": {"arch": old["arch"], "outputs": 1000},
            "optimizer": momentum if momentum["state"] else None,
            "step": 0,
            "epochs_done": old["epoch"] + 1,
            "best_score": float(old["best_acc1"]),
        }
    new, settings, model = dict(old), dict(old["settings"]), old["model"]
    if version == 1:  # two flags stood only in a stopped run's result.json
        stopped = read_result(path.parent).get("flags", {})
        kept = {key: stopped[key] for key in ("batch_size", "skip_bad_pictures") if key in stopped}
        resize = round(model["image_size"] * 256 / 224)
        settings = {"optimizer": "sgd", "resize": resize, **kept, **settings}
    if version <= 2:
        settings["skip_bad_images"] = settings.pop("skip_bad_pictures", False)
        settings |= {key: value for key, value in model.items() if key != "outputs"}
        settings |= old.get("preprocessing", {})
        size = (old.get("own_input_shape") or [settings["image_size"]])[-1]
        resize = round((settings["resize"] or 0) * size / settings["image_size"])
        settings |= {"image_size": size, "resize": resize}
        speed = old.get("images_per_second")
        new["log"] = {"rows": old["history"], "seconds": old["seconds"], "images_per_second": speed}
        new["optimizer"] = {"class": old.get("optimizer_class", "SGD"), **old["optimizer"]}
        new["typed"] = ["weights"] if settings.get("weights") else []
        del settings["train_count"]
    # Up to format 3, a bad image that had been removed was still counted.
    bad_images = len(old["skipped"]) + len(list(path.parent.glob("unreadable/*.json")))
    _, unhashed = trained_on(old)
    new.update(train_count=unhashed[0][0], count_may_differ_by=bad_images, unhashed=unhashed)
    return {
        **new,
        "settings": settings,
        "first_flags": new["typed"],
        "best_score": old["best_acc1"],
    }


def trained_on(content: dict[str, Any]) -> tuple[str, list[tuple[int, float]]]:
    """`seen_digests` and `unhashed`, from any format of this example or of lightning_resnet."""
    if "settings" not in content or "seen_digests" in content:
        return content.get("seen_digests", ""), content.get("unhashed", [])
    settings, record = content["settings"], content.get("trained_on", {})
    count = record.get("count") or settings.get("train_count") or 0
    count += len(record.get("empty", []))  # empty files were not counted
    return "", [(count, settings.get("val_fraction", 0.2))]


def newest(path: Path) -> Checkpoint | None:
    """The checkpoint to resume, if any node has one. All ranks call this together."""
    own, damage = _read_intact_copy(path) if cluster.local_rank() == 0 else (None, [])
    position, recipe = (-1, -1), None
    if own:
        position = own.step, own.epochs_done
        recipe = {name: value for name, value in own.settings.items() if name not in MAY_CHANGE}
    positions, recipes, damages = zip(*gather((position, recipe, damage)))
    first, *others = [each for each in recipes if each] or [{}]
    if any(other.get(name, value) != value for other in others for name, value in first.items()):
        raise UsageError(f"the nodes hold different runs in {path}; choose another --output")
    for problem in sorted(set().union(*damages)):
        if max(positions) == (-1, -1):
            raise UsageError(f"{problem}, and no node has another; choose another --output")
        say(f"warning: {problem}; resuming from the newest intact checkpoint")
    if own and damage:
        previous(path).replace(path)  # or the next save would keep the damaged one as its backup
    return cluster.broadcast(own, source=positions.index(max(positions)))


def _read_intact_copy(path: Path) -> tuple[Checkpoint | None, list[str]]:
    """This node's latest checkpoint, or else its backup, and a message for each damaged file."""
    damage: list[str] = []
    for each in filter(Path.exists, (path, previous(path))):
        try:
            return read(each), damage
        except DamagedFile as error:
            damage.append(str(error))
    return None, damage


def restore_optimizer(state: Checkpoint, optimizer: Optimizer, scaler: GradScaler) -> None:
    if state.scaler:
        scaler.load_state_dict(state.scaler)
    if not state.optimizer:
        return
    own_groups, saved_groups = optimizer.param_groups, state.optimizer["param_groups"]
    own_sizes, saved_sizes = (
        [len(g["params"]) for g in each] for each in (own_groups, saved_groups)
    )
    if (type(optimizer).__name__, own_sizes) != (state.optimizer["class"], saved_sizes):
        raise UsageError(
            f"cannot resume: create_optimizer no longer gives the run's {state.optimizer['class']} "
            "with its groups of weights.\nUndo the edit, or choose another --output for a new run."
        )
    groups = [  # "fused" and "capturable" depend on the device, so they are not restored
        {**own, **saved, "fused": own.get("fused"), "capturable": False}
        for own, saved in zip(own_groups, saved_groups)
    ]
    optimizer.load_state_dict({"state": state.optimizer["state"], "param_groups": groups})
    # A fused optimizer needs its state in the weight's memory layout, which may have changed.
    for weight, values in optimizer.state.items():
        for name, value in values.items():
            if torch.is_tensor(value) and value.ndim == 4 and value.shape == weight.shape:
                values[name] = torch.empty_like(weight).copy_(value)
