"""A run's bookkeeping: its checks, its position and its files. Rank 0 keeps the files."""

from __future__ import annotations

import math
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from common.locking import directory_lock, newest_run, run_folder
from common.meters import ScoreMeter, Scores, log_metrics, progress, seconds_until, write_result

from c2_checkpoint import CheckpointFolder, read_checkpoint, restore_network
from c2_databases import Database
from c2_experiment_log import ExperimentLog
from c2_flags import NO_SUCH_THING, short_errors
from c2_input import Records
from c2_networks import build_network
from c2_settings import INPUT, NETWORK, RECIPE, adopt, settle

RUNS = Path("runs/caffe2_port")
UNSCORED = {"val_loss": None, "top1": None, "top5": None, "val_count": 0}


class Run(ExitStack):
    """Making one finds every mistake that can be known before training.

    Rank 0 holds its folders' locks until the run's `with` block ends.
    """

    def __init__(self, args: Namespace, rank: int) -> None:
        super().__init__()
        self.args, self.rank = args, rank
        self.world_size = args.num_shards * args.num_devices
        self.started = time.perf_counter()
        self.notes: list[str] = []
        self.checkpoint: dict[str, Any] = {}  # the one that the run starts from
        with short_errors(OSError, ValueError), ExitStack() as held:
            paths = {"test": args.test_data}
            if not args.evaluate and str(args.train_data) != "null":
                paths["train"] = args.train_data
            self.databases = {name: Database(p, args.db_type) for name, p in paths.items() if p}
            records = {name: Records(each, args) for name, each in self.databases.items()}
            self.train, self.test = records.get("train"), records.get("test")
            if rank == 0:
                self._prepare(held)
            self.push(held.pop_all())

    def _prepare(self, held: ExitStack) -> None:
        args = self.args
        self.start = args.evaluate or args.load_model_path
        apart = None if args.evaluate else args.file_store_path  # checkpoints go there, if given
        marker = "metrics.jsonl" if apart else "*.pt"
        earlier = any(args.output.glob(marker)) if args.output else bool(newest_run(RUNS, marker))
        # With --load_model_path, --resume may find nothing yet: one command serves every start.
        reopens = args.resume and (earlier or not (self.start or apart))
        claim = run_folder(args.output, RUNS, marker, reopens)
        folder = held.enter_context(claim) if reopens else None
        resuming = False
        if apart:
            held.enter_context(directory_lock(apart / f".{args.save_model_name}", wait=False))
        if place := apart or folder:
            resuming = self._choose_start(CheckpointFolder(place, args.save_model_name, self.start))
        self.checkpoint = read_checkpoint(self.start) if self.start else {}
        self.classes = settle(args, self.checkpoint, resuming, self.databases, self.notes.append)
        for records in filter(None, (self.train, self.test)):
            records.check(training=records is self.train)

        self.folder = folder or held.enter_context(claim)  # last, so a mistake leaves no folder
        self.saved = CheckpointFolder(
            apart or self.folder, args.save_model_name, args.load_model_path
        )
        self.log = ExperimentLog(self.folder, args, self.checkpoint.get("step", 0))
        self.started -= seconds_until(self.folder, self.checkpoint["step"]) if resuming else 0

    def _choose_start(self, saved: CheckpointFolder) -> bool:
        """Under --resume the run's own checkpoint wins. Say whether there was one."""
        newest = saved.newest()
        if newest and self.args.resume:
            self.start = newest
            return True
        if newest and not saved.is_source(newest):
            raise FileExistsError(f"{newest} is there; use --resume, or another --save_model_name")
        if self.args.resume and not self.start:
            raise ValueError(f"--resume found no {saved.stem}_<epochs>.pt in {saved.folder}")
        return False

    def share(self) -> None:
        """Give all ranks rank 0's checkpoint and settings. They need no common disk."""
        counts = [len(each or []) for each in (self.train, self.test)]
        stops = ("num_epochs", "max_steps", "test_epoch_size", "eval_batch_stats")
        box: list[Any] = [self.checkpoint, self._values(*NETWORK, *INPUT, *RECIPE, *stops), counts]
        if self.world_size > 1:
            dist.broadcast_object_list(box, src=0)
        self.checkpoint = box[0]
        with short_errors(ValueError):
            adopt(self.args, box[1], "shard 0", strict=True)
            if counts != box[2]:
                raise ValueError(
                    f"shard 0 has {box[2]} training and test records, and this {counts}"
                )
        self.global_batch_size = self.args.batch_size * self.args.num_shards
        self.steps_per_epoch = (self.args.epoch_size or 0) // self.global_batch_size

    def _values(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self.args, name) for name in names}

    def network(self) -> nn.Module:
        torch.manual_seed(self.args.seed)
        if self.checkpoint:
            network = restore_network(self.checkpoint)
        else:
            network = build_network(**self._values(*NETWORK))
        return network.to(memory_format=torch.channels_last)

    def epochs(self) -> Iterator[tuple[int, range]]:
        """Each epoch (from 1) that has steps left to take, with those steps (from 0)."""
        step, total = self.checkpoint.get("step", 0), self.args.num_epochs * self.steps_per_epoch
        last = min(total, self.args.max_steps or total)
        if step >= last:
            self.say(
                f"note: step {step} is already at the end that --num_epochs or --max-steps sets"
            )
        while step < last:
            epoch = step // self.steps_per_epoch + 1
            steps = range(step, min(epoch * self.steps_per_epoch, last))
            yield epoch, steps
            step = steps.stop

    def sums_before(self, step: int) -> list[float]:
        """The training sums of an epoch that was stopped midway. One rank carries them on."""
        midway = step % self.steps_per_epoch > 0 and self.rank == 0
        return self.checkpoint.get("train_sums", [0] * 4) if midway else [0] * 4

    def progress(self, epoch: int, steps: range, meter: ScoreMeter) -> Iterator[int]:
        return progress(
            steps,
            f"epoch {epoch}/{self.args.num_epochs}",
            self.steps_per_epoch,
            done=steps.start % self.steps_per_epoch,
            status=lambda: str(meter.scores()),
            show=self.rank == 0,
        )

    def say(self, text: str) -> None:
        if self.rank == 0:
            print(text, flush=True)

    def announce(self, device: torch.device) -> None:
        args = self.args
        self.say(f"device {device.type}, precision {args.precision}, processes {self.world_size}")
        counts = [f"{len(each):,}" if each else "no" for each in (self.train, self.test)]
        if args.evaluate:
            self.say(f"evaluating {args.evaluate} on {counts[1]} pictures")
        else:
            self.say(
                f"{args.model}: epochs {args.num_epochs}, global batch {self.global_batch_size}, "
                f"learning rate {args.base_learning_rate:g}\n"
                f"{counts[0]} training and {counts[1]} validation "
                f"pictures in {args.num_labels} classes"
            )
            if self.checkpoint and self.rank == 0:
                self.say(f"resuming {self.start} at step {self.checkpoint['step']}")
        for name in args.given:
            if name in NO_SUCH_THING:
                self.say(f"note: --{name} has no effect: {NO_SUCH_THING[name]}")
        for note in self.notes:
            self.say(note)

    def end_epoch(
        self, rate: float, speed: float, train: Scores, test: Scores | None, **state: Any
    ) -> None:
        """Log and save. `state` is what the loop needs to go on, with its step."""
        if self.rank > 0:
            return
        step, seconds = state["step"], time.perf_counter() - self.started
        epoch = math.ceil(step / self.steps_per_epoch)
        row = {"epoch": epoch, "step": step, "lr": rate}
        row.update(train_loss=train.loss, train_top1=train.top1, images_per_second=speed)
        log_metrics(
            self.folder, {**row, "seconds": seconds, **(test.as_validation() if test else {})}
        )
        self.log.add(epoch, step, rate, train, test)
        state.update(network=self._values(*NETWORK), settings=self._values(*INPUT, *RECIPE))
        state.update(classes=self.classes, num_shards=self.args.num_shards)
        state["train_count"] = len(self.train or [])
        self.saved.write(state, step // self.steps_per_epoch)
        self.say(
            f"epoch {epoch}/{self.args.num_epochs}  train loss {train.loss:.4f}  "
            f"{f'val {test}  ' if test else ''}{speed:,.1f} images/s  {seconds:.0f} s"
        )

    def finish(self, test: Scores | None, speed: float) -> None:
        if self.rank > 0:
            return
        result: dict[str, Any] = dict(test.as_validation() if test else UNSCORED)
        result.update(images_per_second=speed or None, seconds=time.perf_counter() - self.started)
        result["checkpoint"] = (self.saved.last or self.start).resolve()
        write_result(self.folder, result, vars(self.args))
        self.say(
            f"result: {test or 'not scored, for want of --test_data'}\nrun folder: {self.folder}"
        )
