"""A run's bookkeeping, the same on every back end: its checks, its position and its files."""

from __future__ import annotations

import math
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.locking import atomic_write, run_folder
from common.meters import Scores, log_metrics, seconds_until, write_result

from dino_backbone import check_flags, feature_width
from dino_checkpoint import (
    FEATURES,
    FORMAT_VERSION,
    NAME,
    RECIPE,
    adopt_features,
    check_backbone,
    check_resumable,
    recognise,
)
from dino_flags import DEFAULT_WEIGHTS
from dino_head import ClassMeter, new_head
from image_folder import SKIP_HINT, Scanner


class Run(ExitStack):
    """Making one and calling `begin` finds every mistake that can be known before training.

    Rank 0 holds the run folder's lock until the run's `with` block ends. `read` opens a
    checkpoint file, in the safest way that the back end's PyTorch has.
    """

    def __init__(
        self, args: Namespace, read: Callable[[Path], dict[str, Any]], rank: int, world_size: int
    ) -> None:
        super().__init__()
        self.args, self.read, self.rank, self.world_size = args, read, rank, world_size
        self.started = time.perf_counter()
        self.folder: Path | None = None
        self.checkpoint: dict[str, Any] = {}  # the one that the run starts from
        scanner = Scanner(args.data_path, args.skip_bad_pictures, self.say)
        if args.evaluate:
            self.checkpoint = recognise(read(args.evaluate), args.evaluate)
            adopt_features(args, self.checkpoint)
            self.classes = self.checkpoint["classes"] or scanner.class_names()
            args.num_labels = len(self.checkpoint["state_dict"]["bias"])
        else:
            self.train, self.classes = scanner.train()
            args.pretrained_weights = args.pretrained_weights or DEFAULT_WEIGHTS
            args.n_last_blocks = args.n_last_blocks or 4
            args.num_labels = args.num_labels or len(self.classes)
        if args.num_labels < len(self.classes):
            raise ValueError(f"--num_labels {args.num_labels} is below {len(self.classes)} classes")
        if args.num_labels > len(self.classes):
            self.say(
                f"note: the sorted classes are the first of the head's {args.num_labels} outputs"
            )
        self.val = scanner.val(self.classes)
        self.skipped = set(scanner.skipped)

    def begin(self, about: dict[str, Any], steps_per_epoch: int) -> None:
        """Check the flags against the backbone that `about` describes, and claim the folder."""
        args = self.args
        self.steps_per_epoch, self.total_steps = steps_per_epoch, args.epochs * steps_per_epoch
        source = Path(args.pretrained_weights).expanduser()
        name = str(source.resolve()) if source.exists() else args.pretrained_weights
        self.backbone = {**about, "pretrained_weights": name, "checkpoint_key": args.checkpoint_key}
        if args.evaluate:
            check_backbone(args, self.checkpoint, about)
        check_flags(args, about)
        if self.rank > 0:
            return
        claim = run_folder(args.output, Path("runs/dino_linear"), NAME, args.resume)
        self.folder = self.enter_context(claim)
        if args.resume:
            self.checkpoint = recognise(self.read(self.folder / NAME), self.folder / NAME)
            if "progress" not in self.checkpoint:
                raise ValueError(f"cannot --resume {self.folder / NAME}; --evaluate scores it")
            if self.checkpoint["classes"] != self.classes:
                raise ValueError("cannot --resume: the run had other classes than --data_path has")
            check_resumable(self.checkpoint, args, len(self.train))
            check_backbone(args, self.checkpoint, about)
            self.started -= seconds_until(self.folder, self.checkpoint["step"])

    def first_head(self) -> dict[str, Tensor]:
        width = feature_width(self.args, self.backbone)
        return self.checkpoint.get("state_dict") or new_head(
            width, self.args.num_labels, self.args.seed
        )

    def order(self, epoch: int) -> Tensor:
        return torch.tensor(
            np.random.default_rng([self.args.seed, epoch]).permutation(len(self.train))
        )

    def epochs(self) -> Iterator[tuple[int, range]]:
        """Each epoch (from 1) that has steps left to take, with those steps (from 0)."""
        step = self.checkpoint.get("step", 0)
        last = min(self.total_steps, self.args.max_steps or self.total_steps)
        while step < last:
            epoch = step // self.steps_per_epoch + 1
            steps = range(step, min(epoch * self.steps_per_epoch, last))
            yield epoch, steps
            step = steps.stop

    def skip(self, problem: str) -> None:
        if not self.args.skip_bad_pictures:
            raise OSError(f"{problem}; {SKIP_HINT}")
        if problem not in self.skipped:
            self.say(f"skipped: {problem}")
        self.skipped.add(problem)

    def say(self, text: str, show: bool = True) -> None:
        if self.rank == 0 and show:
            print(text, flush=True)
        if self.folder:
            with (self.folder / self.args.log).open("a", encoding="utf-8", errors="replace") as log:
                print(text, file=log)

    def announce(self, device: str) -> None:
        args, about = self.args, self.backbone
        self.say(
            f"device {device}, precision {args.precision}, processes {self.world_size}\n"
            f"{args.pretrained_weights}: width {about['width']}, patch {about['patch_size']}, "
            f"class tokens {args.n_last_blocks}{', and the patch mean' * args.patch_mean}"
        )
        if args.evaluate:
            self.say(f"evaluating {args.evaluate} on {len(self.val):,} pictures")
            return
        scaled = (
            "to be chosen" if args.lr is None else f"{args.lr * args.global_batch_size / 256:g}"
        )
        self.say(
            f"linear head: epochs {args.epochs}, global batch {args.global_batch_size}, "
            f"learning rate {scaled}\n"
            f"{len(self.train):,} training and {len(self.val):,} validation "
            f"pictures in {len(self.classes)} classes"
        )
        if self.checkpoint:
            self.say(f"resuming {self.folder} at step {self.checkpoint['step']}")

    def log_epoch(self, step: int, rate: float, speed: float, train: Scores, val: Scores) -> None:
        """Record the epoch that `step` ends, or stop the run if it has diverged."""
        assert self.folder
        args, epoch = self.args, math.ceil(step / self.steps_per_epoch)
        if not math.isfinite(train.loss + val.loss):
            raise FloatingPointError(
                f"the loss is not finite in epoch {epoch}, which was not saved; lower --lr"
            )
        row = {"epoch": epoch, "step": step, "lr": rate}
        row.update(train_loss=train.loss, train_top1=train.top1, images_per_second=speed)
        row.update(seconds=time.perf_counter() - self.started, **val.as_validation())
        log_metrics(self.folder, row)
        self.say(
            f"epoch {epoch}/{args.epochs}  train loss {train.loss:.4f}  val {val}  "
            f"{speed:,.1f} images/s  {row['seconds']:.0f} s",
            show=args.augment or epoch % args.print_freq == 0,
        )

    def save(self, step: int, head: dict[str, Tensor], progress: dict[str, Any]) -> None:
        """Write the head, what identifies its input, and what the back end needs to go on."""
        assert self.folder
        checkpoint = {
            "example": "dino_linear",
            "format_version": FORMAT_VERSION,
            "classes": self.classes,
            "backbone": self.backbone,
            "features": {name: getattr(self.args, name) for name in FEATURES},
            "settings": {name: getattr(self.args, name) for name in RECIPE},
            "train_count": len(self.train),
            "step": step,
            "state_dict": head,
        }
        if step % (self.steps_per_epoch * self.args.save_freq) == 0:
            with atomic_write(self.folder / f"linear_{step // self.steps_per_epoch}.pth") as file:
                torch.save(checkpoint, file)
        with atomic_write(self.folder / NAME) as file:
            torch.save({**checkpoint, "progress": progress}, file)

    def finish(self, val: ClassMeter, speed: float, **more: Any) -> None:
        assert self.folder
        result: dict[str, Any] = {**val.scores().as_validation(), **more}
        result.update(images_per_second=speed or None, seconds=time.perf_counter() - self.started)
        result["checkpoint"] = (self.args.evaluate or self.folder / NAME).resolve()
        result.update(skipped_pictures=len(self.skipped), per_class_top1=val.per_class())
        write_result(self.folder, result, vars(self.args))
        skips = f"  ({len(self.skipped)} skipped)" if self.skipped else ""
        self.say(f"result: {val.scores()}{skips}\nrun folder: {self.folder}")
