"""What a checkpoint holds, how either kind is read, and how this example's own are named."""

from __future__ import annotations

import glob
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypedDict, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from common.locking import atomic_write  # copy common/ with this folder

import seams
from c2_flags import SHORT_SIDE
from c2_mdl import read_mdl
from c2_networks import build_network
from c2_optimizer import Caffe2SGD
from plumbing import check_checkpoint, load_optimizer, load_weights, read_tensors

FORMAT_VERSION = 2
# A resume must keep these flags. It may change the devices per shard.
NETWORK = (
    "model",
    "num_layers",
    "resnext_num_groups",
    "resnext_width_per_group",
    "num_channels",
    "num_labels",
)
INPUT = ("image_size", "image_mean_per_channel", "image_std_per_channel", "resize")
RECIPE = ("batch_size", "epoch_size", "base_learning_rate", "weight_decay", "seed")
# A resume keeps these too, unless they are given.
MAY_CHANGE = ("num_epochs", "test_epoch_size", "eval_batch_stats", "precision")
TO_EVALUATE = ("network", "settings", "state_dict")
TO_TRAIN = (*TO_EVALUATE, "momentum", "step", "train_sums", "train_count", "num_shards")
FILE_NAME = re.compile(r"(?P<stem>.*)_(?P<epochs>\d+)(_step(?P<step>\d+))?\.pt")


class Checkpoint(TypedDict, total=False):
    # A .mdl gives only these four.
    network: dict[str, Any]  # NETWORK
    state_dict: dict[str, Tensor]
    momentum: dict[str, Tensor]  # Caffe2SGD's, by parameter name
    step: int  # optimizer steps taken

    example: str
    format_version: int
    classes: list[str] | None
    settings: dict[str, Any]  # INPUT, RECIPE and, from version 2, MAY_CHANGE
    num_shards: int
    train_count: int
    train_sums: list[float]  # the ScoreMeter of the epoch under way
    scaler: dict[str, Any]  # fp16's loss scale
    # Version 1 lacks these.
    train_checksums: list[int]  # see Database.checksums
    train_digest: str | None  # of the file names and labels, if make_db.py wrote the database
    layers: dict[str, int]
    seconds: float
    optimizer_class: str  # this and the next, only for another optimizer than Caffe2SGD
    optimizer: dict[str, Any]


def read_checkpoint(path: Path, training: bool = False) -> Checkpoint:
    """The content decides the kind, not the name. Only this example's own has "settings"."""
    if not path.is_file():
        raise FileNotFoundError(f"there is no checkpoint file at {path}")
    with path.open("rb") as file:
        if file.read(4) != b"PK\3\4":  # PyTorch writes zip archives
            return cast(Checkpoint, read_mdl(path))
    content = read_tensors(path)
    keys = TO_TRAIN if training else TO_EVALUATE
    check_checkpoint(content, path, "caffe2_port", FORMAT_VERSION, keys)
    content["settings"].setdefault("resize", SHORT_SIDE)  # version 1 knew no other
    saved = content["network"] | content["settings"]
    if missing := [name for name in (*NETWORK, *INPUT, *RECIPE) if name not in saved]:
        raise ValueError(f"{path} is not a whole checkpoint: it lacks {', '.join(missing)}")
    return cast(Checkpoint, content)


def restore_network(checkpoint: Checkpoint, network: nn.Module | None = None) -> nn.Module:
    """Load the weights into `network`, or else into the Caffe2 network that they name."""
    if network is None:
        network = build_network(**checkpoint["network"])
    problem = "the checkpoint's weights do not fit create_model's network"
    load_weights(network, checkpoint["state_dict"], problem)
    seams.check_layers(network, checkpoint.get("layers"))
    return network


def optimizer_state(optimizer: Optimizer) -> Checkpoint:
    """The part of a checkpoint that `restore_optimizer` reads."""
    if isinstance(optimizer, Caffe2SGD):
        return Checkpoint(momentum=optimizer.momentum)
    kind = type(optimizer).__name__
    return Checkpoint(momentum={}, optimizer_class=kind, optimizer=optimizer.state_dict())


def restore_optimizer(optimizer: Optimizer, checkpoint: Checkpoint) -> None:
    if not isinstance(optimizer, Caffe2SGD):
        load_optimizer(optimizer, checkpoint.get("optimizer", {}))
    elif checkpoint["momentum"] or "settings" in checkpoint:  # an exported .mdl has none
        optimizer.load_momentum(checkpoint["momentum"])


class CheckpointFolder:
    """Holds `<stem>_<epochs done>.pt`. Each save replaces the one that this run made before."""

    def __init__(self, folder: Path, stem: str, source: Path | None) -> None:
        self.folder, self.stem, self.source = folder, stem, source
        self.last: Path | None = None

    def newest(self) -> Path | None:
        found = {}
        for path in self.folder.glob("*.pt"):
            match = FILE_NAME.fullmatch(path.name)
            if match and match["stem"] == self.stem:
                found[int(match["epochs"]), int(match["step"] or 0)] = path
        return found[max(found)] if found else None

    def is_source(self, path: Path) -> bool:
        """Whether this is --load_model_path's file, which is never replaced."""
        return self.source is not None and path.resolve() == self.source.resolve()

    @contextmanager
    def writing(self, checkpoint: Mapping[str, Any], epochs_done: int) -> Iterator[None]:
        """Save at once, but replace the last save only if the block finds no divergence."""
        path = self.folder / f"{self.stem}_{epochs_done}.pt"
        pending = path.with_stem(f"{path.stem}_step{checkpoint['step']}")
        if self.is_source(path) or any(self.folder.glob(f"{glob.escape(path.stem)}_step*.pt")):
            path = pending  # an earlier file of this epoch must stay, and must sort as older
        header = Checkpoint(example="caffe2_port", format_version=FORMAT_VERSION)
        with atomic_write(pending) as file:
            torch.save({**header, **checkpoint}, file)
        try:
            yield
        except FloatingPointError:
            pending.unlink()
            raise
        finally:
            if pending.exists():
                pending.replace(path)
                if self.last and self.last != path:
                    self.last.unlink(missing_ok=True)
                self.last = path

    def write(self, checkpoint: Mapping[str, Any], epochs_done: int) -> None:
        with self.writing(checkpoint, epochs_done):
            pass
