"""A run's bookkeeping: its checks, its state and its files."""

from __future__ import annotations

import math
import time
from argparse import Namespace
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from common.locking import run_folder
from common.meters import ScoreMeter, Scores, write_metrics, write_result

from elastic_checkpoint import BEST_NAME, CheckpointFile, new_state, read_checkpoint
from elastic_cluster import Cluster
from elastic_flags import RUNS, short_errors
from elastic_lock import JobLock
from elastic_model import build_model, restore_model, start_from
from elastic_resume import newest_state, settle_settings
from image_folder import PictureDataset, Scanner, train_transform, val_transform


class Run(ExitStack):
    """Making one finds every mistake that can be known before training.

    The first process of each node writes the files, so the nodes need no common disk. It holds
    their folders' locks until the run's `with` block ends.
    """

    state: dict[str, Any]  # see new_state

    def __init__(self, args: Namespace, cluster: Cluster) -> None:
        super().__init__()
        self.args, self.cluster, self.say = args, cluster, cluster.say
        self.started = self.saved_at = time.monotonic()
        self.writes = cluster.rank == 0 or (cluster.local_rank == 0 and not args.evaluate)
        self.locks: list[JobLock] = []
        with short_errors(OSError, ValueError), ExitStack() as held:
            scanner = Scanner(args.data, args.skip_bad_pictures, self.say)
            prepare = self._prepare_evaluation if args.evaluate else self._prepare_training
            prepare(scanner, held)
            self.push(held.pop_all())
        self.skipped = (
            {*self.state["skipped"], *scanner.skipped} if args.skip_bad_pictures else None
        )
        self.started -= self.state["seconds"]

    def _prepare_evaluation(self, scanner: Scanner, held: ExitStack) -> None:
        args = self.args
        state = read_checkpoint(args.evaluate)
        self.state = {**state, "skipped": [], "seconds": 0, "images_per_second": None}
        args.arch = state["model"]["arch"]
        args.image_size = args.image_size or state["model"]["image_size"]
        state["model"]["image_size"] = args.image_size
        self.model = self._restore_model()
        self.state["classes"] = state["classes"] or scanner.class_names()
        self.val = PictureDataset(
            scanner.val(self.state["classes"]), val_transform(args.image_size)
        )
        if self.writes:
            claim = run_folder(args.output, RUNS / "evaluations", "*.pth.tar", resume=False)
            args.output = held.enter_context(claim)

    def _prepare_training(self, scanner: Scanner, held: ExitStack) -> None:
        args, cluster = self.args, self.cluster
        train, classes = scanner.train()
        val = scanner.val(classes)
        if len(set(cluster.gather((len(train), len(val), *classes)))) > 1:
            raise ValueError(f"the nodes do not all have the same pictures in {args.data}")
        if args.checkpoint_file.is_dir():
            raise ValueError(f"--checkpoint-file {args.checkpoint_file} is a folder")
        if self.writes:
            job, folders = cluster.job_name(), {args.output, args.checkpoint_file.parent}
            self.locks = [held.enter_context(JobLock(folder, job)) for folder in sorted(folders)]

        self.file = CheckpointFile(args.checkpoint_file)
        found = newest_state(self.file, cluster)
        best = args.checkpoint_file.with_name(BEST_NAME)
        if best.exists() and not found:
            raise FileExistsError(f"{best} is another run's; move it, or choose another folder")
        spec = {"arch": args.arch, "outputs": len(classes), "image_size": args.image_size or 224}
        self.state = found or new_state({**spec, "transform_input": False}, classes)
        nameless = self.state["classes"] is None
        settle_settings(self.state, args, classes, len(train), cluster.world_size)
        self.steps_per_epoch = math.ceil(len(train) / args.global_batch_size)
        self.state["step"] = self.state["step"] or self.state["epochs_done"] * self.steps_per_epoch

        torch.manual_seed(args.seed)
        if found:
            self.model = self._restore_model(nameless)
        elif args.weights:
            self.model = start_from(args.weights, self.state["model"], classes, self.say)
        else:
            self.model = build_model(**self.state["model"])
        self.train = PictureDataset(train, train_transform(args.image_size), args.seed)
        self.val = PictureDataset(val, val_transform(args.image_size))

    def _restore_model(self, nameless: bool = False) -> nn.Module:
        if nameless or self.state["classes"] is None:
            self.say(
                "note: this checkpoint has 1,000 outputs and no class names; its head is kept, "
                "with the sorted class folders as its first outputs"
            )
        model = restore_model(self.state)
        del self.state["state_dict"]  # or a spare copy would stay in memory
        return model

    def announce(self, device: torch.device) -> None:
        args, processes = self.args, self.cluster.world_size
        self.say(f"device {device.type}, precision {args.precision}, processes {processes}")
        if args.evaluate:
            self.say(f"evaluating {args.evaluate} on {len(self.val):,} pictures")
            return
        self.say(
            f"{args.arch}: epochs {args.epochs}, global batch {args.global_batch_size}, "
            f"learning rate {args.lr:g}\n"
            f"{len(self.train):,} training and {len(self.val):,} validation "
            f"pictures in {len(self.state['classes'])} classes"
        )
        if self.state["step"]:
            self.say(f"resuming {args.output} at step {self.state['step']}")

    def save_is_due(self) -> bool:
        steps, seconds = self.args.checkpoint_steps, self.args.checkpoint_seconds
        by_steps = bool(steps) and self.state["step"] % steps == 0
        return by_steps or time.monotonic() - self.saved_at > seconds

    def end_epoch(self, epoch: int, rate: float, speed: float, train: Scores, val: Scores) -> bool:
        """Add the row of an epoch, or of the part that --max-steps left. Is it the best so far?"""
        state = self.state
        row = {"epoch": epoch, "step": state["step"], "lr": rate}
        row.update(train_loss=train.loss, train_top1=train.top1, images_per_second=speed or None)
        row.update(seconds=self.seconds(), **val.as_validation())
        state["history"] = [*(old for old in state["history"] if old["epoch"] < epoch), row]
        self.say(
            f"epoch {epoch}/{self.args.epochs}  train loss {train.loss:.4f}  val {val}  "
            f"{speed:,.1f} images/s  {row['seconds']:.0f} s"
        )
        if state["step"] < epoch * self.steps_per_epoch:
            return False
        best = val.top1 > state["best_acc1"]
        state.update(epochs_done=epoch, best_acc1=max(val.top1, state["best_acc1"]))
        return best

    def save(self, meter: ScoreMeter, best: bool = False, **more: Any) -> None:
        """All ranks call this together. A diverged run stops here, before it spoils the file."""
        self.cluster.sync_buffers(self.model)
        self._gather_skipped()
        sums, weights = meter.total().sums, self.model.state_dict()
        if not all(tensor.isfinite().all() for tensor in (sums, *weights.values())):
            raise FloatingPointError(
                f"the loss is not finite by step {self.state['step']}, "
                "which was not saved; lower --lr"
            )
        midway = self.state["step"] > self.state["epochs_done"] * self.steps_per_epoch
        self.state.update(train_sums=sums.tolist() if midway else [0] * 4, seconds=self.seconds())
        if self.writes:
            for lock in self.locks:
                lock.claim()
            self.file.write({**self.state, "state_dict": weights, **more}, best)
            write_metrics(self.args.output, self.state["history"])
        self.saved_at = time.monotonic()

    def _gather_skipped(self) -> None:
        self.state["skipped"] = sorted(set().union(*self.cluster.gather(self.skipped or set())))

    def seconds(self) -> float:
        """The run's time so far, with that of the earlier parts that it resumed."""
        return time.monotonic() - self.started

    def finish(self, val: Scores) -> None:
        args = self.args
        self._gather_skipped()
        result: dict[str, Any] = {**val.as_validation(), "seconds": self.seconds()}
        result["images_per_second"] = self.state["images_per_second"]
        result["checkpoint"] = (args.evaluate or args.checkpoint_file).resolve()
        result["skipped_pictures"] = len(self.state["skipped"])
        if self.writes:
            write_result(args.output, result, vars(args))
        skips = f"  ({result['skipped_pictures']} skipped)" if self.state["skipped"] else ""
        self.say(f"result: {val}{skips}\nrun folder: {args.output}")
