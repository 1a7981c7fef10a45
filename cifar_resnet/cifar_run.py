"""A run's bookkeeping, the same on every back end: its checks, its position and its files."""

from __future__ import annotations

import math
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from common.locking import atomic_write, run_folder
from common.meters import ScoreMeter, Scores, log_metrics, progress, seconds_until, write_result

from cifar_batches import normalise
from cifar_checkpoint import (
    FORMAT_VERSION,
    NAME,
    SETTINGS,
    check_resumable,
    read_checkpoint,
    restore_model,
)
from cifar_files import load_cifar
from cifar_flags import short_errors
from cifar_model import SmallResNet, build_model


class Run(ExitStack):
    """Making one finds every mistake that can be known before training.

    Instance 0 holds the run folder's lock until the run's `with` block ends.
    """

    def __init__(self, args: Namespace, instance: int = 0) -> None:
        super().__init__()
        self.args, self.instance = args, instance
        self.started = time.perf_counter()
        self.folder = Path()
        self.checkpoint: dict[str, Any] = {}  # the one that the run starts from
        with short_errors(OSError, ValueError), ExitStack() as lock:
            self._load_data()
            if instance == 0:
                self._claim_folder(lock)
            self.push(lock.pop_all())

    def _load_data(self) -> None:
        args = self.args
        if args.batch_size:
            args.global_batch_size = args.batch_size * args.num_replicas
        if args.evaluate:
            (self.test,) = load_cifar(args.data_dir, "test")
            return
        self.train, self.test = load_cifar(args.data_dir, "train", "test")
        # The few pictures beyond the last whole batch are different ones in each epoch.
        call = args.global_batch_size * args.device_iterations  # only an IPU takes several steps
        self.steps_per_epoch = len(self.train.labels) // call * args.device_iterations
        self.total_steps = args.epochs * self.steps_per_epoch
        if self.steps_per_epoch == 0:
            raise ValueError(
                f"a step of {call:,} pictures is larger than the "
                f"{len(self.train.labels):,} training pictures; lower --batch-size"
            )
        if args.global_batch_size < 2 * args.num_replicas:
            raise ValueError("BatchNorm needs two pictures or more per replica; raise --batch-size")

    def _claim_folder(self, lock: ExitStack) -> None:
        args = self.args
        if args.evaluate:
            self.checkpoint = read_checkpoint(args.evaluate, self.test.classes)
        claim = run_folder(args.output, Path("runs/cifar_resnet"), NAME.format("*"), args.resume)
        self.folder = lock.enter_context(claim)
        if args.resume:
            self.checkpoint = read_checkpoint(self.folder / NAME.format(0), self.test.classes)
            check_resumable(self.checkpoint, args, len(self.train.labels))
            self.started -= seconds_until(self.folder, self.checkpoint["step"])

    def share(self, broadcast: Callable[[Any], Any]) -> None:
        """Give all instances the folder and checkpoint of instance 0. They need no common disk."""
        shared = broadcast((self.folder, self.checkpoint, self.args.precision))
        # One precision too: a scaled fp16 gradient must not be averaged with an unscaled one.
        self.folder, self.checkpoint, self.args.precision = shared
        self.folder.mkdir(parents=True, exist_ok=True)

    def model(self) -> nn.Module:
        """The checkpoint's model, or a new one from the seed."""
        torch.manual_seed(self.args.seed)
        if self.checkpoint:
            with short_errors(ValueError):
                model = restore_model(self.checkpoint)
        else:
            model = build_model(self.args.widths, len(self.train.classes))
            if isinstance(model, SmallResNet):
                sample = self.train.images[:: len(self.train.images) // 2000 + 1]
                model.stem.fit(normalise(sample))
        return model

    def restore_optimizer(self, optimizer: Optimizer) -> None:
        saved = self.checkpoint["optimizer"]
        with short_errors(ValueError):
            if ("ipu_state" in saved) != ("ipu_state" in optimizer.state_dict()):
                raise ValueError("cannot --resume: momentum does not move to or from an IPU")
        optimizer.load_state_dict(saved)

    def wants_tta(self) -> bool:
        return self.checkpoint.get("tta", self.args.tta)

    def epochs(self) -> Iterator[tuple[int, range]]:
        """Each epoch (from 1) that has steps left to take, with those steps (from 0)."""
        step = self.checkpoint.get("step", 0)
        last = min(self.total_steps, self.args.max_steps or self.total_steps)
        while step < last:
            epoch = step // self.steps_per_epoch + 1
            steps = range(step, min(epoch * self.steps_per_epoch, last))
            yield epoch, steps
            step = steps.stop

    def sums_before(self, step: int) -> list[float]:
        """The training sums of an epoch that was stopped midway. One instance carries them on."""
        midway = step % self.steps_per_epoch > 0 and self.instance == 0
        return self.checkpoint["train_sums"] if midway else [0, 0, 0, 0]

    def progress(self, epoch: int, steps: range, meter: ScoreMeter) -> Iterator[int]:
        return progress(
            steps,
            f"epoch {epoch}/{self.args.epochs}",
            self.steps_per_epoch,
            done=steps.start % self.steps_per_epoch,
            status=lambda: str(meter.scores()),
            show=self.instance == 0,
        )

    def say(self, text: str) -> None:
        if self.instance == 0:
            print(text, flush=True)

    def announce(self, device: str, processes: int) -> None:
        args = self.args
        self.say(f"device {device}, precision {args.precision}, processes {processes}")
        if args.evaluate:
            self.say(f"evaluating {args.evaluate} on {len(self.test.labels):,} pictures")
            return
        self.say(
            f"recipe {args.recipe}: epochs {args.epochs}, global batch {args.global_batch_size}, "
            f"learning rate {args.learning_rate:g}\n"
            f"{len(self.train.labels):,} training and {len(self.test.labels):,} validation "
            f"pictures in {len(self.test.classes)} classes"
        )
        if self.checkpoint:
            self.say(f"resuming {self.folder} at step {self.checkpoint['step']}")

    def log_epoch(self, step: int, rate: float, speed: float, train: Scores, test: Scores) -> None:
        """Record the epoch that `step` ends, or stop the run if it has diverged."""
        epoch = math.ceil(step / self.steps_per_epoch)
        if not math.isfinite(train.loss + test.loss):
            if self.instance > 0:
                raise SystemExit(2)  # every instance has the same scores; one says why
            raise FloatingPointError(
                f"the loss is not finite in epoch {epoch}, which was not saved; lower --lr"
            )
        if self.instance > 0:
            return
        row = {"epoch": epoch, "step": step, "lr": rate}
        row.update(train_loss=train.loss, train_top1=train.top1, images_per_second=speed)
        row.update(seconds=self.seconds(), **test.as_validation())
        log_metrics(self.folder, row)
        self.say(
            f"epoch {epoch}/{self.args.epochs}  train loss {train.loss:.4f}  val {test}  "
            f"{speed:,.1f} images/s  {row['seconds']:.0f} s"
        )

    def seconds(self) -> float:
        """The run's time so far, with that of the earlier parts that it resumed."""
        return time.perf_counter() - self.started

    def save(
        self, model: nn.Module, optimizer: dict, step: int, meter: ScoreMeter, **more: Any
    ) -> None:
        """Write this instance's checkpoint. All instances write the same."""
        # PopTorch gives buffers a class of its own, which a safe load would refuse.
        weights = {k: v.cpu().as_subclass(torch.Tensor) for k, v in model.state_dict().items()}
        checkpoint = {
            "example": "cifar_resnet",
            "format_version": FORMAT_VERSION,
            "classes": self.test.classes,
            "widths": self.checkpoint.get("widths", list(self.args.widths)),
            "tta": self.args.tta,
            "settings": {name: getattr(self.args, name) for name in SETTINGS},
            "train_count": len(self.train.labels),
            "state_dict": weights,
            "optimizer": optimizer,
            "step": step,
            "train_sums": meter.sums.tolist(),
            **more,
        }
        with atomic_write(self.folder / NAME.format(self.instance)) as file:
            torch.save(checkpoint, file)

    def finish(self, test: Scores, speed: float, test_tta: Scores | None = None) -> None:
        if self.instance > 0:
            return
        result: dict[str, Any] = {**test.as_validation(), "images_per_second": speed or None}
        result["seconds"] = self.seconds()
        result["checkpoint"] = (self.args.evaluate or self.folder / NAME.format(0)).resolve()
        self.say(f"result: {test}")
        if test_tta:
            result["top1_tta"] = test_tta.top1
            self.say(f"with six views of each picture: {test_tta}")
        write_result(self.folder, result, vars(self.args))
        self.say(f"run folder: {self.folder}")
