"""What a checkpoint holds, how older ones and Caffe2's are read, and how the files are named."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common.locking import atomic_write, read_result
from common.meters import log_from_folder

from flags import SHORT_SIDE, Config
from mdl import read_mdl
from optimizer import state_from_momentum
from plumbing import on_cpu, read_checkpoint

EXAMPLE = "caffe2_port"
FORMAT_VERSION = 3
FILE_NAME = re.compile(r"(?P<stem>.*)_(?P<epochs>\d+)(_step(?P<step>\d+))?\.pt")


@dataclass
class Checkpoint:
    """The run's whole state. The file holds these fields, `example` and `format_version`."""

    network: dict[str, Any]  # the flags that shape the model; of a .mdl, as its tensors tell them
    settings: dict[str, Any]  # the other fields of Config that are saved; a .mdl has none
    classes: list[str] | None  # only make_db.py's databases name them
    trained_on: dict[str, Any]  # enough about the training database to notice a change
    num_shards: int
    state_dict: dict[str, Tensor]
    optimizer: dict[str, Any] | None
    step: int  # optimizer steps taken: the only position
    epochs_done: int  # trained and validated
    scaler: dict[str, Any] = field(default_factory=dict)  # fp16's loss scale
    train_sums: list[float] | None = None  # the ScoreMeter of an epoch under way
    log: dict[str, Any] = field(default_factory=dict)  # the rows of metrics.jsonl, and the time

    @property
    def flags(self) -> dict[str, Any]:
        return self.network | self.settings


def read(path: Path, run_folder: Path | None = None) -> Checkpoint:
    """Ours or Caffe2's. The content decides which, not the name: PyTorch writes zip archives."""
    if not path.is_file():
        raise FileNotFoundError(f"there is no checkpoint file at {path}")
    with path.open("rb") as file:
        if file.read(4) != b"PK\3\4":
            return _from_caffe2(path)
    from_older = partial(upgrade, run_folder=run_folder or path.parent)
    return read_checkpoint(Checkpoint, path, EXAMPLE, FORMAT_VERSION, from_older)


def _from_caffe2(path: Path) -> Checkpoint:
    mdl = read_mdl(path)
    return Checkpoint(
        network=mdl.network,
        settings={},
        classes=None,
        trained_on={},
        num_shards=1,
        state_dict=mdl.state_dict,
        optimizer=state_from_momentum(mdl.momentum) if mdl.momentum else None,
        step=mdl.step,
        epochs_done=0,
    )


def upgrade(old: dict[str, Any], _path: Path, run_folder: Path) -> dict[str, Any]:
    """Give any older checkpoint today's fields. No other code knows that there are older ones."""
    settings = {**old["settings"], "shuffle": False}  # every database was read in its own order
    if old["format_version"] == 1:  # three flags stood only in a stopped run's result.json
        stopped = read_result(run_folder).get("flags", {})
        names = stopped.keys() & {"num_epochs", "test_epoch_size", "eval_batch_stats"}
        settings |= {"resize": SHORT_SIDE, **{name: stopped[name] for name in names}}

    log = log_from_folder(run_folder, old["step"])
    log["seconds"] = max(log["seconds"], old.get("seconds", 0))
    steps_per_epoch = Config(**settings, num_shards=old["num_shards"]).steps_per_epoch
    # An epoch whose validation was interrupted has no row, and is not done.
    is_logged = any(row["step"] == old["step"] for row in log["rows"])
    epochs_done = (old["step"] if is_logged else old["step"] - 1) // steps_per_epoch
    if "optimizer_class" in old:
        optimizer = {"class": old["optimizer_class"], **old["optimizer"]}
    else:
        optimizer = state_from_momentum(old["momentum"])
    return {
        **old,
        "settings": settings,
        "trained_on": {
            "count": old["train_count"],
            "checksums": old.get("train_checksums", []),
            "digest": old.get("train_digest"),
        },
        "optimizer": optimizer,
        "epochs_done": epochs_done,
        "train_sums": old["train_sums"] if old["step"] > epochs_done * steps_per_epoch else None,
        "log": log,
    }


class CheckpointFolder:
    """Holds `<stem>_<epochs trained>.pt`. Each save replaces the last one that this process made.

    The `source`, --load-model-path's file, is never replaced.
    """

    def __init__(self, folder: Path, stem: str, source: Path | None) -> None:
        self.folder, self.stem, self.source = folder, stem, source
        self.last: Path | None = None

    def positions(self) -> dict[tuple[int, int], Path]:
        """The files, by the epochs and the step in their names."""
        matches = {path: FILE_NAME.fullmatch(path.name) for path in self.folder.glob("*.pt")}
        return {
            (int(match["epochs"]), int(match["step"] or 0)): path
            for path, match in matches.items()
            if match and match["stem"] == self.stem
        }

    def newest(self) -> Path | None:
        files = self.positions()
        return files[max(files)] if files else None

    def is_source(self, path: Path) -> bool:
        return self.source is not None and path.resolve() == self.source.resolve()

    def write(self, state: Checkpoint, epochs: int) -> None:
        path = self.folder / f"{self.stem}_{epochs}.pt"
        has_rival = any(epochs == theirs and step for theirs, step in self.positions())
        if self.is_source(path) or has_rival:  # that file must stay, and must sort as older
            path = path.with_stem(f"{path.stem}_step{state.step}")
        content = {"example": EXAMPLE, "format_version": FORMAT_VERSION, **on_cpu(vars(state))}
        with atomic_write(path) as file:
            torch.save(content, file)
        if self.last and self.last != path:
            self.last.unlink(missing_ok=True)
        self.last = path
