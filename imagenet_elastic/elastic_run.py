"""A run's bookkeeping: its position, its log and its files."""

from __future__ import annotations

import math
import sys
import time
from collections import ChainMap
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import Dataset

from common.meters import ScoreMeter, Scores, log_metrics, write_metrics, write_result

import seams
from elastic_architectures import build_arch
from elastic_checkpoint import EXAMPLE, Checkpoint, CheckpointFile
from elastic_cluster import Cluster
from elastic_datasets import Datasets, FolderDataset, Split, read_image_folder
from elastic_flags import Config, add_missing_defaults
from elastic_lock import FolderLocks
from elastic_optim import prepare_optimizer
from elastic_start import start_evaluation, start_training
from image_folder import Loader
from plumbing import check_loss, check_result, no_step_note, short_errors
from scorecard import Scorecard


@dataclass
class Position:
    """How far training has come. With the tensors, this is all that an exact resume needs."""

    step: int  # optimizer steps taken
    epochs_done: int  # trained and validated
    train_sums: list[float]  # the ScoreMeter of the epoch under way, over all ranks


@dataclass
class Log:
    """What the run reports. It travels in the checkpoint, for a node that has seen none of it."""

    history: list[dict[str, Any]]  # the rows of metrics.jsonl
    best_acc1: float
    skipped: list[str]  # why each bad image was left out
    seconds: float  # until the last save
    images_per_second: float | None


class State(ChainMap):
    """Several dicts as one. A change goes to the dict that has the key."""

    def __setitem__(self, key: str, value: Any) -> None:
        owner = next((each for each in self.maps if key in each), self.maps[0])
        owner[key] = value


class Run(ExitStack):
    """Making one finds every mistake that can be known before training.

    The first process of each node writes the files, so the nodes need no common disk. It holds
    their folders' locks until the run's `with` block ends. `create_datasets` and `create_model`
    are train.py's; without them, the image folder and --arch are used.
    """

    args: Config
    cluster: Cluster
    writes: bool  # whether this process writes the run folder
    model: nn.Module
    train: Split  # when evaluating, the same as `val`
    val: Split
    classes: list[str]
    checkpoint: Checkpoint  # its fields that describe the model, the data and the settings
    file: CheckpointFile
    steps_per_epoch: int
    position: Position
    log: Log
    state: State  # `checkpoint`, `position` and `log` as one dict: what is saved with the tensors
    skipped: set[str] | None  # the bad images that this rank has met; None if they stop the run
    scorecard: Scorecard | None = None  # of the last validation
    logged_ratio: float = 1.0  # the logged learning rate over the schedule's

    def __init__(
        self,
        args: Config,
        cluster: Cluster,
        create_datasets: Callable[[Config], Datasets] = read_image_folder,
        create_model: Callable[[Config, int], nn.Module] = build_arch,
    ) -> None:
        super().__init__()
        add_missing_defaults(args)
        self.args, self.cluster, self.say = args, cluster, cluster.say
        self.started = self.saved_at = time.monotonic()
        self.writes = cluster.rank == 0 or (cluster.local_rank == 0 and not args.evaluate)
        self._loaders: dict[int, Loader] = {}
        self._logged_rows: int | None = None  # how many of metrics.jsonl this process has written
        with short_errors(OSError, ValueError), ExitStack() as held:
            self.locks = held.enter_context(FolderLocks(cluster.job_name(), self.writes))
            start = start_evaluation if args.evaluate else start_training
            started = start(args, cluster, self.locks, create_datasets, create_model)
            self.push(held.pop_all())
        self.model, self.train, self.val, self.classes, self.checkpoint, self.file = started

        saved: Any = self.checkpoint
        self.position = Position(
            **{field.name: saved.pop(field.name) for field in fields(Position)}
        )
        self.log = Log(**{field.name: saved.pop(field.name) for field in fields(Log)})
        self.state = State(saved, vars(self.position), vars(self.log))

        self.steps_per_epoch = math.ceil(len(self.train) / args.global_batch_size)
        if self.position.step == 0:  # the original example's checkpoint counts only epochs
            self.position.step = self.position.epochs_done * self.steps_per_epoch
        self.log.skipped = sorted({*self.log.skipped, *self.val.skipped})
        self.skipped = set(self.log.skipped) if args.skip_bad_pictures else None
        self.started -= self.log.seconds

    def seconds(self) -> float:
        """The run's time so far, with that of the earlier parts that it resumed."""
        return time.monotonic() - self.started

    def announce(self, device: torch.device) -> None:
        args, processes = self.args, self.cluster.world_size
        self.say(f"device {device.type}, precision {args.precision}, processes {processes}")
        if args.evaluate:
            self.say(f"evaluating {args.evaluate} on {len(self.val):,} images")
        else:
            name = getattr(self.model, "arch", type(self.model).__name__)
            self.say(
                f"{name}: epochs {args.epochs}, global batch {args.global_batch_size}, "
                f"learning rate {args.lr:g}\n"
                f"{len(self.train):,} training and {len(self.val):,} validation "
                f"images in {len(self.classes)} classes"
            )
        if not self.checkpoint["own_input_shape"]:
            self.say(f"preprocessing: {args.preprocessing}")
        if self.position.step:
            self.say(f"resuming {args.output} at step {self.position.step}")

    def adopt_optimizer(self, optimizer: Optimizer, scaler: torch.amp.GradScaler) -> None:
        """Tie create_optimizer's groups to the schedule, and give both their saved state."""
        seams.follow_schedule(optimizer, self.model, self.args.lr)
        kind = self.checkpoint.get("optimizer_class", "SGD")
        prepare_optimizer(optimizer, self.checkpoint.pop("optimizer", None), kind)
        scaler.load_state_dict(self.checkpoint.pop("scaler", {}) or scaler.state_dict())
        self.checkpoint["optimizer_class"] = type(optimizer).__name__
        self.logged_ratio = seams.logged_ratio(optimizer)
        peaks = sorted({self.args.lr * group["ratio"] for group in optimizer.param_groups})
        rates = " and ".join(f"{peak:g}" for peak in peaks)
        self.say(f"optimizer: {type(optimizer).__name__}, peak learning rate {rates}")

    def batches(
        self, dataset: Dataset, keys: Iterable[Any], device: torch.device
    ) -> Generator[Any, None, None]:
        """One batch for each list of keys. A dataset's loader workers last as long as the run."""
        if id(dataset) not in self._loaders:
            loader = Loader(dataset, self.args.workers, device)
            self._loaders[id(dataset)] = self.enter_context(loader)
        return self._loaders[id(dataset)].batches(keys)

    def epochs(self) -> Iterator[tuple[int, range]]:
        """Each epoch (from 1) that is still to train or validate, with its steps left (from 0)."""
        position, history = self.position, self.log.history
        total_steps = self.args.epochs * self.steps_per_epoch
        last_step = min(total_steps, self.args.max_steps or sys.maxsize)
        validated = history[-1]["step"] if history else position.epochs_done * self.steps_per_epoch
        if last_step <= position.step == validated:
            self.say(no_step_note(position.step, total_steps))
            return
        last_epoch = math.ceil(max(last_step, position.step) / self.steps_per_epoch)
        for epoch in range(position.epochs_done + 1, last_epoch + 1):
            yield epoch, range(position.step, min(epoch * self.steps_per_epoch, last_step))

    def carried_sums(self) -> list[float]:
        """The training sums of an epoch that was stopped midway. One rank carries them on."""
        return self.position.train_sums if self.cluster.rank == 0 else [0, 0, 0, 0]

    def end_epoch(self, epoch: int, rate: float, speed: float, train: Scores, val: Scores) -> bool:
        """Add the row of an epoch, or of the part that --max-steps left. Is it the best so far?"""
        check_loss(train.loss + val.loss, f"in epoch {epoch}")
        row = {
            "epoch": epoch,
            "step": self.position.step,
            "lr": rate * self.logged_ratio,
            "train_loss": train.loss,
            "train_top1": train.top1,
            "images_per_second": speed or None,
            "seconds": self.seconds(),
            **val.as_validation(),
        }
        self.log.history = [*(old for old in self.log.history if old["epoch"] < epoch), row]
        if self.position.step < epoch * self.steps_per_epoch:
            return False
        self.position.epochs_done = epoch
        best = val.top1 > self.log.best_acc1
        self.log.best_acc1 = max(val.top1, self.log.best_acc1)
        return best

    def report_epoch(self, val: Scores) -> None:
        row = self.log.history[-1]
        self.say(
            f"epoch {row['epoch']}/{self.args.epochs}  train loss {row['train_loss']:.4f}  "
            f"val {val.describe(len(self.classes))}  "
            f"{row['images_per_second'] or 0:,.1f} images/s  {row['seconds']:.0f} s"
        )

    def save_is_due(self) -> bool:
        steps, seconds = self.args.checkpoint_steps, self.args.checkpoint_seconds
        by_steps = steps is not None and self.position.step % steps == 0
        return by_steps or time.monotonic() - self.saved_at > seconds

    def save(self, meter: ScoreMeter, best: bool = False, **more: Any) -> None:
        """All ranks call this together."""
        self.synchronise(meter)
        self.write(best, **more)

    def synchronise(self, meter: ScoreMeter) -> None:
        """Give every rank the same state to save. A diverged run stops here, and saves nothing."""
        self.cluster.sync_buffers(self.model)
        self._gather_skipped()
        total, where = meter.total(), f"by step {self.position.step}"
        check_loss(total.scores().loss, where)
        if _has_diverged(self.model):
            check_loss(math.nan, where)
        midway = self.position.step > self.position.epochs_done * self.steps_per_epoch
        self.position.train_sums = total.sums.tolist() if midway else [0, 0, 0, 0]

    def write(self, best: bool = False, **more: Any) -> None:
        """Write this node's checkpoint and metrics. It needs no peer, so it outlasts a lost one."""
        if self.writes:
            self.locks.claim()
            self.log.seconds = self.seconds()
            self.file.write({**self.state, "state_dict": self.model.state_dict(), **more}, best)
            self._write_metrics()
        self.saved_at = time.monotonic()

    def _write_metrics(self) -> None:
        """Append where that is safe. Nodes may share the file, so each replaces it whole."""
        rows, one_node = self.log.history, self.cluster.world_size == self.cluster.local_size
        if one_node and self._logged_rows == len(rows) - 1:
            log_metrics(self.args.output, rows[-1])
        else:
            write_metrics(self.args.output, rows)
        self._logged_rows = len(rows)

    def _gather_skipped(self) -> None:
        met = self.cluster.gather(self.skipped or set())
        self.log.skipped = sorted(set(self.log.skipped).union(*met))

    def finish(self, val: Scores, **more: Any) -> dict[str, Any]:
        """Write result.json, with `more` in it. Rank 0 returns what it holds."""
        args, card = self.args, self.scorecard or Scorecard(self.classes, val, [])
        check_result(val.loss, val.samples)
        self._gather_skipped()
        if not self.writes:
            return {}
        result = {
            "example": EXAMPLE,
            **card.as_result(),
            **more,
            "seconds": self.seconds(),
            "images_per_second": self.log.images_per_second,
            "checkpoint": self.file.path.resolve(),
            "skipped_pictures": len(self.log.skipped),
        }
        if not args.evaluate:  # a finished run's file may be damaged, or missing on this node
            write_metrics(args.output, self.log.history)
        has_paths = isinstance(self.val, FolderDataset) or self.val.files
        card.write_predictions(args.output, self.val.path if has_paths else None)
        derived = ("preprocessing", "saved_classes", "saved_digest")
        flags = {name: value for name, value in vars(args).items() if name not in derived}
        record = write_result(args.output, result, flags)
        self.say(f"{card.summary(skipped=len(self.log.skipped))}\nrun folder: {args.output}")
        return record if self.cluster.rank == 0 else {}


def _has_diverged(model: nn.Module) -> bool:
    if not all(weight.isfinite().all() for weight in model.parameters()):
        return True
    # An attention mask may hold -inf, but an infinite variance would silence its channel.
    return any(buffer.isnan().any() or (buffer == math.inf).any() for buffer in model.buffers())
