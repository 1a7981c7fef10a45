"""A run's bookkeeping, the same on every back end: its checks, its position and its files."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import nn
from torch.optim import Optimizer

from common.locking import atomic_write, run_folder
from common.meters import ScoreMeter, Scores, log_metrics, progress, seconds_until, write_result

import seams
from cifar_batches import SMALL_SIZE, normalise
from cifar_checkpoint import (
    FORMAT_VERSION,
    MAY_CHANGE,
    MISFIT,
    NAME,
    SETTINGS,
    Checkpoint,
    check_classes,
    check_resumable,
    read_checkpoint,
    saved_values,
)
from cifar_datasets import check_splits, load_dataset
from cifar_files import Split
from cifar_flags import Config
from cifar_model import SmallResNet, WhiteningStem, build_model
from cifar_optim import MuonSGD
from plumbing import (
    CHECK_EVERY,
    SIGTERM_STATUS,
    UsageError,
    check_loss,
    check_result,
    load_optimizer,
    load_weights,
    no_step_note,
    short_errors,
)

RUNS = Path("runs/cifar_resnet")


class Run(ExitStack):
    """Making one finds every mistake in flags, data and checkpoint before training starts.

    Instance 0 holds the run folder's lock until the run's `with` block ends. `create_datasets` and
    `create_model` are train.py's; without them, the built-in data sets and models are used.
    """

    args: Config
    instance: int  # this process's rank
    folder: Path
    checkpoint: Checkpoint  # the one that the run starts from; empty for a new run
    settings: dict[str, Any]  # what a resume inherits
    train: Split  # when evaluating, the same as `test`
    test: Split
    train_digest: str
    steps_per_epoch: int
    total_steps: int  # of the whole schedule
    last_step: int  # where this command stops
    small_steps: float = 0  # how many see 24 px images; set by `model`
    optimizer_class: str = ""  # this and the next are set by `adopt_optimizer`
    logged_ratio: float = 1.0  # the logged learning rate over the schedule's

    def __init__(
        self,
        args: Config,
        instance: int = 0,
        create_datasets: Callable[[Config], tuple[Split | None, Split]] | None = None,
        create_model: Callable[[Config, int], nn.Module] | None = None,
    ) -> None:
        super().__init__()
        for name in ("dataset", "no_cuda_graphs", "hurry"):  # a plain Namespace may lack them
            vars(args).setdefault(name, getattr(Config, name))
        self.args, self.instance = args, instance
        self._create_datasets = create_datasets or _built_in_datasets
        self._create_model = create_model or _built_in_model
        self.started = time.perf_counter()
        self.folder, self.checkpoint = Path(), {}
        with short_errors(OSError, ValueError), ExitStack() as lock:
            if instance == 0:
                self._open(lock)
            elif not (args.resume or args.evaluate):  # or it waits for the settings: see `share`
                self._load_data()
            self.push(lock.pop_all())

    def _open(self, lock: ExitStack) -> None:
        args = self.args
        claim = run_folder(args.output, RUNS, NAME.format("*"), args.resume, "cifar_resnet")
        if args.resume:
            self.folder = lock.enter_context(claim)
            self.checkpoint = read_checkpoint(self.folder / NAME.format(0), resume=True)
            logged = seconds_until(self.folder, self.checkpoint["step"])
            self.started -= max(logged, self.checkpoint.get("seconds", 0))
        elif args.evaluate:
            self.checkpoint = read_checkpoint(args.evaluate)
        if self.checkpoint:
            vars(args).update(saved_values(self.checkpoint, args, self.folder))
        self._load_data()
        if not args.resume:  # last, so that a mistake leaves no folder behind
            self.folder = lock.enter_context(claim)

    def _load_data(self) -> None:
        args = self.args
        if args.batch_size:
            args.global_batch_size = args.batch_size * args.num_replicas
        self.settings = {name: getattr(args, name, "auto") for name in (*SETTINGS, *MAY_CHANGE)}
        train, self.test = self._create_datasets(args)
        check_splits(train, self.test)
        self.train = train or self.test
        self.train_digest = self.train.digest()
        # The few images beyond the last whole batch are different ones in each epoch.
        call = args.global_batch_size * args.device_iterations  # only an IPU takes several steps
        self.steps_per_epoch = len(self.train.labels) // call * args.device_iterations
        self.total_steps = args.epochs * self.steps_per_epoch
        calls = math.ceil((args.max_steps or self.total_steps) / args.device_iterations)
        self.last_step = min(self.total_steps, calls * args.device_iterations)
        if self.checkpoint:
            check_classes(self.checkpoint, self.test.classes)
        if args.resume:
            check_resumable(self.checkpoint, args, len(self.train.labels), self.train_digest)
        if not args.evaluate and self.steps_per_epoch == 0:
            raise UsageError(
                f"a step of {call:,} images is larger than the "
                f"{len(self.train.labels):,} training images; lower --batch-size"
            )
        if not args.evaluate and args.global_batch_size < 2 * args.num_replicas:
            raise UsageError("BatchNorm needs two images or more per replica; raise --batch-size")

    def share(self, broadcast: Callable[[Any], Any]) -> None:
        """Broadcast instance 0's folder, checkpoint and settings, so no common disk is needed."""
        args = self.args
        values = saved_values(self.checkpoint, args, self.folder) if self.checkpoint else {}
        self.folder, self.checkpoint, values = broadcast((self.folder, self.checkpoint, values))
        self.folder.mkdir(parents=True, exist_ok=True)
        if self.instance > 0 and self.checkpoint:
            vars(args).update(values)
            with short_errors(OSError, ValueError):
                self._load_data()
        if broadcast(self.train_digest) != self.train_digest:
            raise UsageError(f"rank {self.instance} has other data in --data-dir than rank 0")

    def model(self) -> nn.Module:
        """create_model's model, with the checkpoint's weights or with new ones from the seed."""
        args, classes = self.args, len(self.test.classes)
        torch.manual_seed(args.seed)
        with short_errors():
            model = self._create_model(args, classes)
            seams.choose_memory_format(model, torch.zeros(2, 3, 32, 32), classes)
            if self.checkpoint:
                load_weights(model, self.checkpoint["state_dict"], MISFIT)
                seams.check_layers(model, self.checkpoint.get("layers"))
        for layer in model.modules():
            if isinstance(layer, WhiteningStem) and not self.checkpoint:
                layer.fit(normalise(self.train.images[:: len(self.train.images) // 2000 + 1]))

        self.small_steps = 0 if args.evaluate else args.small_share * self.total_steps
        small = torch.zeros(2, 3, SMALL_SIZE, SMALL_SIZE)
        if self.small_steps and seams.forward_problem(model, small, classes):
            self.say(f"note: create_model's model cannot take {SMALL_SIZE} px, so all steps use 32")
            self.small_steps = 0
        return model.train()

    def adopt_optimizer(self, optimizer: Optimizer, model: nn.Module) -> None:
        """Tie create_optimizer's groups to the schedule, and give them the checkpoint's state."""
        peak = self.args.learning_rate
        seams.follow_schedule(optimizer, model, peak)
        self.optimizer_class = type(optimizer).__name__
        if self.checkpoint:
            self.restore_optimizer(optimizer)
        self.logged_ratio = seams.logged_ratio(optimizer)
        if self.logged_ratio != 1:
            self.say(f"note: create_optimizer sets the learning rate, {peak * self.logged_ratio:g}")
        elif isinstance(optimizer, MuonSGD) and not isinstance(model, SmallResNet) and peak > 0.1:
            self.say("note: this learning rate suits SmallResNet; other models may need --lr 0.02")

    def restore_optimizer(self, optimizer: Optimizer) -> None:
        saved, kind = self.checkpoint["optimizer"], type(optimizer).__name__
        with short_errors():
            if ("ipu_state" in saved) != ("ipu_state" in optimizer.state_dict()):
                raise UsageError("cannot resume: momentum does not move to or from an IPU")
            if "ipu_state" in saved:
                optimizer.load_state_dict(saved)
                return
            saved_kind = self.checkpoint.get("optimizer_class") or "MuonSGD"
            if kind != saved_kind:
                raise UsageError(f"cannot resume: create_optimizer gives {kind}, not {saved_kind}")
            load_optimizer(optimizer, saved)

    def wants_tta(self) -> bool:
        return self.args.tta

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

    def is_due_validation(self, step: int) -> bool:
        return step == self.last_step if self.args.hurry else self.is_due_a_row(step)

    def sums_before(self, step: int) -> list[float]:
        """The training sums of an epoch that was stopped midway. One instance carries them on."""
        midway = step % self.steps_per_epoch > 0 and self.instance == 0
        return self.checkpoint["train_sums"] if midway else [0, 0, 0, 0]

    def progress(self, epoch: int, steps: range, meter: ScoreMeter) -> Iterator[int]:
        """Yield the steps under a progress bar, and stop early if the loss has diverged."""
        for step in progress(
            steps,
            f"epoch {epoch}/{self.args.epochs}",
            self.steps_per_epoch,
            done=steps.start % self.steps_per_epoch,
            status=lambda: meter.scores().describe(len(self.test.classes)),
            show=self.instance == 0,
        ):
            if step % CHECK_EVERY == 0:
                check_loss(meter.scores().loss, f"in epoch {epoch}")
            yield step

    def say(self, text: str) -> None:
        if self.instance == 0:
            print(text, flush=True)

    def announce(self, device: str, processes: int) -> None:
        args = self.args
        self.say(f"device {device}, precision {args.precision}, processes {processes}")
        if args.evaluate:
            self.say(f"evaluating {args.evaluate} on {len(self.test.labels):,} images")
            return
        self.say(
            f"recipe {args.recipe}: epochs {args.epochs}, global batch {args.global_batch_size}, "
            f"learning rate {args.learning_rate:g}\n"
            f"{len(self.train.labels):,} training and {len(self.test.labels):,} validation "
            f"images in {len(self.test.classes)} classes"
        )
        if self.checkpoint:
            self.say(f"resuming {self.folder} at step {self.checkpoint['step']}")

    def save(
        self,
        model: nn.Module,
        optimizer: dict,
        step: int,
        meter: ScoreMeter,
        scores: Scores | None = None,
        **more: Any,
    ) -> None:
        """Write this instance's checkpoint, unless the run has diverged. All write the same."""
        # PopTorch gives buffers a class of its own, which a safe load would refuse.
        weights = {k: v.cpu().as_subclass(torch.Tensor) for k, v in model.state_dict().items()}
        where = f"in epoch {math.ceil(step / self.steps_per_epoch)}"
        check_loss(meter.scores().loss + (scores.loss if scores else 0), where)
        if any(weight.isnan().any() for weight in weights.values()):
            check_loss(math.nan, where)
        checkpoint = Checkpoint(
            example="cifar_resnet",
            format_version=FORMAT_VERSION,
            classes=self.test.classes,
            widths=list(self.args.widths),
            tta=self.args.tta,
            settings=self.settings,
            train_count=len(self.train.labels),
            train_digest=self.train_digest,
            layers=seams.count_layers(model),
            state_dict=weights,
            optimizer_class=self.optimizer_class,
            optimizer=optimizer,
            step=step,
            train_sums=meter.sums.tolist(),
            seconds=self.seconds(),
        )
        with atomic_write(self.folder / NAME.format(self.instance)) as file:
            torch.save({**checkpoint, **more}, file)
        (self.folder / "metrics.jsonl").touch()  # tells other examples that the folder is taken

    def validate_and_save(
        self,
        validate: Callable[[], Scores],
        model: nn.Module,
        optimizer: dict,
        step: int,
        meter: ScoreMeter,
        **more: Any,
    ) -> Scores | None:
        """Validate if that is due. One that fails must not cost the epoch's training."""
        scores = None
        try:
            if self.is_due_validation(step):
                scores = validate()
        finally:
            self.save(model, optimizer, step, meter, scores, **more)
        return scores

    def log_epoch(
        self, step: int, rate: float, speed: float, train: Scores, test: Scores | None
    ) -> None:
        """Record the epoch that `step` ends."""
        epoch = math.ceil(step / self.steps_per_epoch)
        check_loss(train.loss + (test.loss if test else 0), f"in epoch {epoch}")
        if self.instance > 0 or not self.is_due_a_row(step):
            return
        row = {
            "epoch": epoch,
            "step": step,
            "lr": rate * self.logged_ratio,
            "train_loss": train.loss,
            "train_top1": train.top1,
            "images_per_second": speed,
            "seconds": self.seconds(),
            **(test.as_validation() if test else {}),
        }
        log_metrics(self.folder, row)
        validation = f"val {test.describe(len(self.test.classes))}  " if test else ""
        self.say(
            f"epoch {epoch}/{self.args.epochs}  train loss {train.loss:.4f}  {validation}"
            f"{speed:,.1f} images/s  {row['seconds']:.0f} s"
        )

    def seconds(self) -> float:
        """The run's time so far, with that of the earlier parts that it resumed."""
        return time.perf_counter() - self.started

    def stop(self, step: int) -> NoReturn:
        self.say(f"SIGTERM: saved at step {step}; --resume continues from there")
        raise SystemExit(SIGTERM_STATUS)

    def finish(self, test: Scores, speed: float, test_tta: Scores | None = None) -> dict[str, Any]:
        """Write result.json and return what it holds. Other instances than 0 return nothing."""
        check_result(test.loss, test.samples)
        if self.instance > 0:
            return {}
        result = {
            "example": "cifar_resnet",
            **test.as_validation(),
            "images_per_second": speed or None,
            "seconds": self.seconds(),
            "checkpoint": (self.args.evaluate or self.folder / NAME.format(0)).resolve(),
        }
        if test_tta:
            result["top1_tta"] = test_tta.top1
        record = write_result(self.folder, result, vars(self.args))
        self.say(f"result: {test.describe(len(self.test.classes))}")
        if test_tta:
            self.say(f"with TTA: {test_tta.describe(len(self.test.classes))}")
        self.say(f"run folder: {self.folder}")
        return record


def _built_in_datasets(args: Config) -> tuple[Split | None, Split]:
    return load_dataset(args.dataset, args.data_dir, training=not args.evaluate)


def _built_in_model(args: Config, num_classes: int) -> nn.Module:
    return build_model(args.widths, num_classes)
