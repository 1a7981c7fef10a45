"""A run's bookkeeping, the same on every back end: its checks, its module and its files."""

from __future__ import annotations

import math
import time
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning.loggers import CSVLogger, Logger, TensorBoardLogger, WandbLogger

from common.locking import directory_lock, newest_run, remove_leftovers, run_folder
from common.meters import Scores, read_metrics, write_result

from image_folder import Pictures
from plumbing import Sigterm, UsageError, check_result, load_weights, no_step_note, short_errors
from resnet_checkpoint import (
    MISFIT,
    MODULE_FLAGS,
    NAME,
    SETTINGS,  # noqa: F401 (also importable from here)
    Checkpoint,
    check_optimizer,
    read_checkpoint,
    saved_preprocessing,
)
from resnet_cluster import job_marker, requeued_values
from resnet_data import Data
from resnet_flags import Config, batch_values, check_flags
from resnet_module import Classifier
from resnet_resume import INHERITED, check_same_data, evaluated_values, resumed_values

RUNS = Path("runs/lightning_resnet")
UNSCORED = {"val_loss": None, "top1": None, "top5": None, "val_count": 0}


class Run(ExitStack):
    """Making one finds every mistake that can be known before training.

    Rank 0 holds its folders' locks until the run's `with` block ends.
    """

    args: Config
    rank: int
    replicas: int  # on all nodes together
    folder: Path  # on other ranks than 0, right only when resuming
    checkpoint_path: Path
    data: Data
    module: Classifier  # with the checkpoint's weights, if there is one
    sigterm: Sigterm
    inherited: dict[str, Any]  # the flags that a resume takes over; the precision is as typed
    preset: dict[str, Any]  # what --config said of them
    first_step: int = 0
    last_step: int = 0  # where this command stops
    total_steps: int = 0  # of the whole schedule
    saved_row: dict[str, Any] | None = None  # of the resumed step, whose validation came after
    row_is_logged: bool = False

    def __init__(self, args: Config, rank: int, kind: type[Classifier] = Classifier) -> None:
        super().__init__()
        self.args, self.rank = args, rank
        self.replicas = args.replicas * getattr(args, "num_nodes", 1)
        self.started = time.perf_counter()
        self.sigterm, self.preset = Sigterm(), {}
        with short_errors(OSError, ValueError), ExitStack() as locks:
            for flag in ("tensorboard", "wandb"):
                if getattr(args, flag) and not find_spec(flag):
                    raise UsageError(f"--{flag} needs `pip install {flag}`")
            marker = job_marker(args)
            vars(args).update(requeued_values(args, RUNS, marker))
            torch.manual_seed(args.seed)
            if args.resume:
                self._claim_folders(locks)
                self._resume(kind, read_checkpoint(self.checkpoint_path, resume=True))
            else:
                if args.evaluate:
                    self._restore(kind, read_checkpoint(args.evaluate))
                else:
                    self._start(kind)
                self._claim_folders(locks)  # last, so that a mistake leaves no folder behind
            if rank == 0 and marker:
                (self.folder / marker).touch()
            if rank == 0 and self.data.scanner and not args.evaluate:
                self.data.scanner.record_in(self.folder)
            self.push(locks.pop_all())

    def _start(self, kind: type[Classifier]) -> None:
        vars(self.args).update(batch_values(self.args, self.replicas))
        self.data = Data(self.args, self.say, run_folder=self.args.output)
        self._build(kind)

    def _resume(self, kind: type[Classifier], checkpoint: Checkpoint) -> None:
        args = self.args
        vars(args).update(resumed_values(checkpoint, args, self.replicas, self.folder))
        check_flags(args)
        preprocessing = saved_preprocessing(checkpoint)
        self.data = Data(args, self.say, preprocessing=preprocessing, run_folder=self.folder)
        check_same_data(checkpoint, self.data)
        self.data.recount(checkpoint.get("unreadable", []))
        self.preset = checkpoint.get("preset", {})
        self._build(kind)

        self.first_step = checkpoint["step"]
        if self.first_step > self.total_steps:
            raise UsageError(
                f"cannot resume: the run is past --epoch {args.epoch}, "
                f"of {checkpoint['hyper_parameters']['epoch']}"
            )
        if args.ema_decay:
            load_weights(self.module, checkpoint["current_model_state"], MISFIT)
        load_weights(self.module, checkpoint["state_dict"], MISFIT)
        if args.device != "ipu":
            check_optimizer(self.module.build_optimizer(), checkpoint)

        logged = read_metrics(self.folder) if self.rank == 0 else []
        rows = [row for row in logged if row.get("step", 0) <= self.first_step]
        logged_seconds = max((row.get("seconds", 0) for row in rows), default=0)
        self.started -= max(logged_seconds, checkpoint.get("seconds", 0))
        self.saved_row = checkpoint.get("row")
        self.row_is_logged = any(row.get("step") == self.first_step for row in rows)

    def _restore(self, kind: type[Classifier], checkpoint: Checkpoint) -> None:
        args = self.args
        values, preprocessing = evaluated_values(checkpoint, args)
        vars(args).update(values)
        vars(args).update(batch_values(args, self.replicas))
        check_flags(args)
        self.data = Data(args, self.say, checkpoint["classes"], preprocessing)
        self.module = kind(**checkpoint["hyper_parameters"])
        load_weights(self.module, checkpoint["state_dict"], MISFIT)
        if self.data.scanner:
            self.data.scanner.warn_if_trained_on(checkpoint.get("train_digest"))

    def _build(self, kind: type[Classifier]) -> None:
        """Make the module for training, and work out the schedule's length."""
        args = self.args
        last_side = args.image_size / {"standard": 32, "pooled": 16, "small": 8}[args.stem]
        if args.norm_type == "batch" and args.micro_batch_size == 1 and last_side <= 1:
            raise UsageError("BatchNorm needs two images or more per batch; raise --batch-size")
        steps_per_epoch = self.data.steps_per_epoch()
        flags = {name: getattr(args, name) for name in MODULE_FLAGS}
        self.module = kind(self.data.classes, steps_per_epoch, **flags)
        self.module.preprocessing = self.data.preprocessing
        self.total_steps = args.epoch * steps_per_epoch
        self.last_step = min(self.total_steps, args.max_steps or self.total_steps)
        self.inherited = {name: getattr(args, name) for name in INHERITED if hasattr(args, name)}
        for name, value in getattr(args, "preset", {}).items():
            if name in (*MODULE_FLAGS, *INHERITED):
                self.preset[name] = value

    def _claim_folders(self, locks: ExitStack) -> None:
        args = self.args
        apart = None if args.evaluate else args.checkpoint_output_dir
        saved_file = "metrics.jsonl" if apart else NAME  # in the folder of a run that has saved
        if apart and args.resume and not args.output:
            args.output = folder_of_run(apart / NAME)
        if self.rank > 0:  # it writes nothing
            self.folder = args.output or newest_run(RUNS, saved_file) or RUNS
        else:
            if apart:
                locks.enter_context(directory_lock(apart, wait=False))
                remove_leftovers(apart)
                if (apart / NAME).exists() and not args.resume:
                    raise FileExistsError(f"{apart / NAME} is there; continue it with --resume")
            claim = run_folder(args.output, RUNS, saved_file, args.resume, "lightning_resnet")
            self.folder = locks.enter_context(claim)
        self.checkpoint_path = (apart or self.folder) / NAME

    def settings(self) -> dict[str, Any]:
        return {**self.inherited, "train_count": len(self.data.train)}

    def epoch_of(self, step: int) -> int:
        """The epoch, from 1, in which the run has taken this many steps."""
        return math.ceil(step / self.module.hparams["steps_per_epoch"])

    def loggers(self) -> list[Logger]:
        place = str(self.folder)
        loggers: list[Logger] = [CSVLogger(place, "csv")]
        if self.args.tensorboard:
            loggers.append(TensorBoardLogger(place, "tensorboard"))
        if self.args.wandb:
            loggers.append(WandbLogger(project="lightning_resnet", save_dir=place))
        return loggers

    def seconds(self) -> float:
        """The run's time so far, with that of the earlier parts that it resumed."""
        return time.perf_counter() - self.started

    def say(self, text: str) -> None:
        if self.rank == 0:
            print(text, flush=True)

    def announce(self, processes: int) -> None:
        args, data = self.args, self.data
        self.say(f"device {args.device}, precision {args.precision}, processes {processes}")
        if args.evaluate:
            self.say(f"evaluating {args.evaluate} on {data.val_count:,} images")
            self.say(f"preprocessing: {data.preprocessing}")
            return
        self.say(
            f"{args.model}: epochs {args.epoch}, global batch {args.global_batch_size}, "
            f"learning rate {args.lr:g}\n"
            f"{len(data.train):,} training and {data.val_count:,} validation "
            f"images in {len(data.classes)} classes\n"
            f"preprocessing: {data.preprocessing}"
        )
        untrained = args.ema_decay ** (self.last_step - 1)  # the EMA starts as step 1's weights
        if args.ema_decay and untrained > 0.05:
            self.say(
                f"warning: after {self.last_step:,} steps the EMA, which is what is scored, is "
                f"still {untrained:.0%} untrained weights; lower --ema-decay or train for longer"
            )
        if args.resume:
            self.say(f"resuming {self.folder} at step {self.first_step}")
        if self.first_step >= self.last_step:
            self.say(no_step_note(self.first_step, self.total_steps))

    def finish(self, val: Scores | None, speed: float, skipped: int) -> dict[str, Any]:
        """Write result.json and return what it holds. Other ranks than 0 return nothing."""
        if val:
            check_result(val.loss, val.samples)
        if self.rank > 0:
            return {}
        card = self.module.scorecard if val else None
        result: dict[str, Any] = {"example": "lightning_resnet"}
        result.update(val.as_validation() if val else UNSCORED)
        if card:
            source = self.data.val.source
            path_of = source.path if isinstance(source, Pictures) else None
            card.write_predictions(self.folder, path_of)
            result.update(card.as_result())
        else:  # an earlier part of the run may have left those of older weights
            (self.folder / "predictions.csv").unlink(missing_ok=True)
        result["images_per_second"] = speed or None
        result["seconds"] = self.seconds()
        result["checkpoint"] = (self.args.evaluate or self.checkpoint_path).resolve()
        result["skipped_pictures"] = skipped
        record = write_result(self.folder, result, vars(self.args))
        skips = f"  ({skipped} skipped)" if skipped else ""
        self.say(card.summary(skipped) if card else f"result: {val or 'not validated'}{skips}")
        self.say(f"run folder: {self.folder}")
        return record


def folder_of_run(checkpoint: Path) -> Path | None:
    """The run folder that goes with a checkpoint kept elsewhere. The newest may be another's."""
    saved = read_checkpoint(checkpoint).get("run_folder")
    if saved:
        return Path(saved)
    newest = newest_run(RUNS, "metrics.jsonl")  # version 1 does not say
    if newest and (newest / NAME).exists():
        raise UsageError(f"name the run folder of {checkpoint} with --output; it is not {newest}")
    return newest
