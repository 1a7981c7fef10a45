"""A run's bookkeeping, the same on every back end: its checks, its position and its files."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from common.locking import atomic_write, run_folder
from common.meters import Scores, log_metrics, progress, seconds_until, write_result

from dino_backbone import check_flags, feature_width
from dino_checkpoint import (
    FORMAT_VERSION,
    MAY_CHANGE,
    NAME,
    NEWER_RECIPE,
    RECIPE,
    Checkpoint,
    check_resumable,
    evaluation_flags,
    feature_flags,
    input_flags,
    recognise,
    resumed_flags,
)
from dino_flags import DEFAULT_WEIGHTS, Config, fill_in, global_batch_size, preprocessing_from
from dino_head import ClassMeter, balanced_weights, new_head
from image_folder import SKIP_HINT, PictureDataset, Pictures, Scanner, train_transform
from plumbing import (
    CHECK_EVERY,
    SIGTERM_STATUS,
    UsageError,
    check_loss,
    check_result,
    given_flags,
    no_step_note,
)

RUNS = Path("runs/dino_linear")


def list_training_images(scanner: Scanner) -> tuple[Pictures, list[str]]:
    """A seam: the training images' paths and labels, and the class names."""
    return scanner.train()


def list_validation_images(scanner: Scanner, classes: list[str]) -> Pictures:
    """A seam: the validation images, labelled by their place in `classes`."""
    return scanner.val(classes)


class Run(ExitStack):
    """Making one and calling `begin` finds every mistake that can be known before training.

    Rank 0 holds the run folder's lock until the run's `with` block ends. `read` opens a
    checkpoint file, in the safest way that the back end's PyTorch has. `broadcast` gives every
    rank the value that rank 0 passes.
    """

    args: Config
    folder: Path | None = None  # only rank 0 has one
    checkpoint: Checkpoint  # the one that the run starts from; empty for a new run
    settings: dict[str, Any]  # what a resume inherits
    train: Pictures  # not when evaluating
    val: Pictures
    classes: list[str]
    skipped: set[str]  # why each bad image was left out
    # `begin` sets these.
    backbone: dict[str, Any]  # its description and its source
    steps_per_epoch: int
    total_steps: int  # of the whole schedule
    last_step: int  # where this command stops

    def __init__(
        self,
        args: Config,
        read: Callable[[Path], dict[str, Any]],
        rank: int,
        world_size: int,
        broadcast: Callable[[Any], Any] = lambda value: value,
    ) -> None:
        super().__init__()
        fill_in(args)
        self.args, self.read, self.rank, self.world_size = args, read, rank, world_size
        self._broadcast = broadcast
        self.started = time.perf_counter()
        self.checkpoint = {}
        with ExitStack() as lock:
            resumed = None
            if args.resume:
                opened = self._reopen(lock) if rank == 0 else (None, {}, {})
                resumed, self.checkpoint, flags = broadcast(opened)
            elif args.evaluate:
                self.checkpoint = recognise(read(args.evaluate), args.evaluate)
                flags = evaluation_flags(self.checkpoint, given_flags(args))
                flags["num_labels"] = len(self.checkpoint["state_dict"]["bias"])
            else:
                flags = {}
            vars(args).update(flags)
            if not self.checkpoint:
                args.pretrained_weights = args.pretrained_weights or DEFAULT_WEIGHTS
                args.n_last_blocks = args.n_last_blocks or 4
            if not args.resume and "global_batch_size" not in args.given:
                args.global_batch_size = global_batch_size(vars(args), world_size)
            self._list_images(resumed)
            self.push(lock.pop_all())
        names = (*RECIPE, *NEWER_RECIPE, *MAY_CHANGE)
        self.settings = {name: value for name, value in vars(args).items() if name in names}

    def _claim_folder(self) -> AbstractContextManager[Path]:
        return run_folder(self.args.output, RUNS, NAME, self.args.resume, "dino_linear")

    def _reopen(self, lock: ExitStack) -> tuple[Path, Checkpoint, dict[str, Any]]:
        """The folder of the run to resume, its checkpoint, and the values that the flags take."""
        self.folder = folder = lock.enter_context(self._claim_folder())
        checkpoint = recognise(self.read(folder / NAME), folder / NAME, resume=True)
        flags = resumed_flags(checkpoint, self.args, folder, self.world_size)
        if "epochs" not in flags and "epochs" not in self.args.given:
            self.say(f"note: this older checkpoint lacks its --epochs; taking {self.args.epochs}")
        self.started -= max(seconds_until(folder, checkpoint["step"]), checkpoint.get("seconds", 0))
        return folder, checkpoint, flags

    def _list_images(self, resumed: Path | None) -> None:
        args = self.args
        self._scanner = scanner = Scanner(
            args.data_path, args.skip_bad_pictures, self.say, args.val_fraction, resumed
        )
        if args.evaluate:
            self.classes = self.checkpoint["classes"] or scanner.class_names()
        else:
            self.train, self.classes = list_training_images(scanner)
            args.num_labels = args.num_labels or len(self.classes)
        if resumed:
            if self.checkpoint["classes"] != self.classes:
                raise UsageError("cannot resume: the run had other classes than --data_path has")
            check_resumable(self.checkpoint, args, len(self.train), self._train_digest)
        if args.num_labels < len(self.classes):
            raise UsageError(f"--num_labels {args.num_labels} is below {len(self.classes)} classes")
        if args.num_labels > len(self.classes):
            self.say(
                f"note: the sorted classes are the first of the head's {args.num_labels} outputs"
            )
        self.val = list_validation_images(scanner, self.classes)
        self.skipped = set(scanner.skipped)
        if args.evaluate:
            scanner.warn_if_trained_on(self.checkpoint.get("train_digest"))

    @cached_property
    def _train_digest(self) -> str:
        return self.train.digest()

    def begin(self, about: dict[str, Any], steps_per_epoch: int) -> None:
        """Check the flags against the backbone that `about` describes, and claim the folder."""
        args = self.args
        self.steps_per_epoch, self.total_steps = steps_per_epoch, args.epochs * steps_per_epoch
        self.last_step = min(self.total_steps, args.max_steps or self.total_steps)
        source = Path(args.pretrained_weights).expanduser()
        # Not resolved: a link in Hugging Face's cache leads to a file without a suffix.
        name = str(source.absolute()) if source.exists() else args.pretrained_weights
        self.backbone = {**about, "pretrained_weights": name, "checkpoint_key": args.checkpoint_key}
        if self.checkpoint:
            vars(args).update(input_flags(args, self.checkpoint, about))
        check_flags(args, about)
        if args.resume:
            return
        if self.rank == 0:  # last, so that a mistake leaves no folder behind
            self.folder = self.enter_context(self._claim_folder())
            for note in self.folder.glob(f"unreadable/{'[0-9a-f]' * 16}.json"):
                note.unlink()  # from an attempt that saved nothing
        self._scanner.record_in(self._broadcast(self.folder))

    def first_head(self) -> dict[str, Tensor]:
        if self.checkpoint:
            return self.checkpoint["state_dict"]
        width = feature_width(self.args, self.backbone)
        return new_head(width, self.args.num_labels, self.args.seed)

    @cached_property
    def crops(self) -> PictureDataset:
        """The training images under the original's augmentation."""
        transform = train_transform(self.args.image_size)  # DINO trains on bilinear crops
        if getattr(self.args, "timm_model", None):
            transform = preprocessing_from(vars(self.args)).train_transform()
        return PictureDataset(self.train, transform, self.args.seed)

    def image_weights(self) -> Tensor:
        """How much each training image counts in the loss."""
        labels = self.train.labels
        return balanced_weights(labels) if self.args.balance_classes else torch.ones(len(labels))

    def order(self, epoch: int) -> Tensor:
        return torch.tensor(
            np.random.default_rng([self.args.seed, epoch]).permutation(len(self.train))
        )

    def batches(self, epoch: int, steps: range) -> Sequence[Tensor]:
        """The indices of each step's global batch."""
        done = steps.start % self.steps_per_epoch
        return self.order(epoch).split(self.args.global_batch_size)[done : done + len(steps)]

    def epochs(self) -> Iterator[tuple[int, range]]:
        """Each epoch (from 1) that has steps left to take, with those steps (from 0)."""
        step = self.checkpoint.get("step", 0)
        if step >= self.last_step:
            self.say(no_step_note(step, self.total_steps))
        while step < self.last_step:
            epoch = step // self.steps_per_epoch + 1
            steps = range(step, min(epoch * self.steps_per_epoch, self.last_step))
            yield epoch, steps
            step = steps.stop

    def is_due_a_row(self, step: int) -> bool:
        """Whether `step` ends an epoch or this command. Only SIGTERM stops anywhere else."""
        return step % self.steps_per_epoch == 0 or step == self.last_step

    def sums_before(self, step: int) -> list[Any]:
        """The training sums of an epoch that was stopped midway, if any. Rank 0 carries them on."""
        midway = step % self.steps_per_epoch > 0 and self.rank == 0
        return self.checkpoint["progress"]["train_sums"] if midway else []

    def progress(self, epoch: int, steps: range, loss: Callable[[], float]) -> Iterator[int]:
        """Yield the steps under a progress bar, and stop early if the loss has diverged."""
        args = self.args
        for step in progress(
            steps,
            f"epoch {epoch}/{args.epochs}",
            self.steps_per_epoch,
            done=steps.start % self.steps_per_epoch,
            show=self.rank == 0,
            every=args.print_freq if args.augment else None,
        ):
            if step % CHECK_EVERY == 0:
                self.check_loss(step + 1, loss())
            yield step

    def check_loss(self, step: int, loss: float) -> None:
        check_loss(loss, f"in epoch {math.ceil(step / self.steps_per_epoch)}")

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
        if about["version"] == 0 and args.n_last_blocks == 1 and not args.patch_mean:
            inputs = "pooled output"
        else:
            inputs = f"patch {about['patch_size']}, class tokens {args.n_last_blocks}"
            inputs += ", and the patch mean" if args.patch_mean else ""
        self.say(
            f"device {device}, precision {args.precision}, processes {self.world_size}\n"
            f"{about.get('label', args.pretrained_weights)}: width {about['width']}, {inputs}\n"
            f"preprocessing: {preprocessing_from(vars(args))}"
        )
        if args.evaluate:
            self.say(f"evaluating {args.evaluate} on {len(self.val):,} images")
            return
        scaled = (
            "to be chosen" if args.lr is None else f"{args.lr * args.global_batch_size / 256:g}"
        )
        self.say(
            f"linear probe: epochs {args.epochs}, global batch {args.global_batch_size}, "
            f"learning rate {scaled}\n"
            f"{len(self.train):,} training and {len(self.val):,} validation "
            f"images in {len(self.classes)} classes"
        )
        if self.checkpoint:
            self.say(f"resuming {self.folder} at step {self.checkpoint['step']}")

    def save(self, step: int, head: dict[str, Tensor], progress: dict[str, Any]) -> None:
        """Write the head, what identifies its input, and what the back end needs to resume."""
        assert self.folder
        self.check_loss(step, sum(tensor.sum().item() for tensor in head.values()))
        checkpoint = Checkpoint(
            example="dino_linear",
            format_version=FORMAT_VERSION,
            classes=self.classes,
            backbone=self.backbone,
            features=feature_flags(vars(self.args)),
            settings=self.settings,
            train_count=len(self.train),
            train_digest=self._train_digest,
            step=step,
            state_dict=head,
            seconds=self.seconds(),
        )
        if step % (self.steps_per_epoch * self.args.save_freq) == 0:
            with atomic_write(self.folder / f"linear_{step // self.steps_per_epoch}.pth") as file:
                torch.save(checkpoint, file)
        with atomic_write(self.folder / NAME) as file:
            torch.save({**checkpoint, "progress": progress}, file)
        (self.folder / "metrics.jsonl").touch()  # tells other examples that the folder is taken

    def row(
        self, step: int, rate: float, speed: float, train: Scores, val: Scores
    ) -> dict[str, Any]:
        """The row of metrics.jsonl for the epoch that `step` ends."""
        return {
            "epoch": math.ceil(step / self.steps_per_epoch),
            "step": step,
            "lr": rate,
            "train_loss": train.loss,
            "train_top1": train.top1,
            "images_per_second": speed,
            "seconds": self.seconds(),
            **val.as_validation(),
        }

    def log_epoch(self, step: int, rate: float, speed: float, train: Scores, val: Scores) -> None:
        """Record the epoch that `step` ends, or stop the run if it has diverged."""
        assert self.folder
        self.check_loss(step, train.loss + val.loss)
        args, row = self.args, self.row(step, rate, speed, train, val)
        log_metrics(self.folder, row)
        self.say(
            f"epoch {row['epoch']}/{args.epochs}  train loss {train.loss:.4f}  "
            f"val {val.describe(len(self.classes))}  {speed:,.1f} images/s  {row['seconds']:.0f} s",
            show=args.augment or row["epoch"] % args.print_freq == 0,
        )

    def seconds(self) -> float:
        """The run's time so far, with that of the earlier parts that it resumed."""
        return time.perf_counter() - self.started

    def stop(self, step: int) -> NoReturn:
        self.say(f"SIGTERM: saved at step {step}; --resume continues from there")
        raise SystemExit(SIGTERM_STATUS)

    def finish(self, val: ClassMeter, speed: float, **more: Any) -> dict[str, Any]:
        """Write predictions.csv and result.json, and return what the second holds."""
        assert self.folder
        card = val.scorecard()
        check_result(card.scores.loss, card.scores.samples)
        result = {
            "example": "dino_linear",
            **card.as_result(),
            **more,
            "images_per_second": speed or None,
            "seconds": self.seconds(),
            "checkpoint": (self.args.evaluate or self.folder / NAME).resolve(),
            "skipped_pictures": len(self.skipped),
        }
        card.write_predictions(self.folder, self.val.path)
        record = write_result(self.folder, result, vars(self.args))
        self.say(f"{card.summary(len(self.skipped))}\nrun folder: {self.folder}")
        return record
