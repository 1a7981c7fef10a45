"""A run's bookkeeping, the same on every back end: its checks, its module and its files."""

from __future__ import annotations

import inspect
import time
from argparse import Namespace
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning.loggers import CSVLogger, Logger, TensorBoardLogger, WandbLogger

from common.locking import directory_lock, newest_run, run_folder
from common.meters import Scores, seconds_until, write_result

from resnet_checkpoint import NAME, read_checkpoint
from resnet_data import Data
from resnet_flags import short_errors
from resnet_module import Classifier

RUNS = Path("runs/lightning_resnet")
MODULE_FLAGS = list(inspect.signature(Classifier).parameters)[2:]
# A resume must keep these and the module's flags. It may change --epoch and the process count.
SETTINGS = (
    "data",
    "global_batch_size",
    "device_iterations",
    "mixup_alpha",
    "cutmix_alpha",
    "trivial_augment",
    "random_erasing",
    "ema_decay",
    "seed",
)
UNSCORED = {"val_loss": None, "top1": None, "top5": None, "val_count": 0}


class Run(ExitStack):
    """Making one finds every mistake that can be known before training.

    Rank 0 holds its folders' locks until the run's `with` block ends.
    """

    def __init__(self, args: Namespace, rank: int, kind: type[Classifier] = Classifier) -> None:
        super().__init__()
        self.args, self.rank = args, rank
        self.started = time.perf_counter()
        self.first_step = 0
        with short_errors(OSError, ValueError), ExitStack() as held:
            for flag in ("tensorboard", "wandb"):
                if getattr(args, flag) and not find_spec(flag):
                    raise ValueError(f"--{flag} needs `pip install {flag}`")
            torch.manual_seed(args.seed)
            self.module = self._restore(kind) if args.evaluate else self._build(kind)
            self._claim_folders(held)
            if args.resume:
                self._check_resumable(read_checkpoint(self.checkpoint_path))
            self.push(held.pop_all())

    def _restore(self, kind: type[Classifier]) -> Classifier:
        args, checkpoint = self.args, read_checkpoint(self.args.evaluate)
        saved = checkpoint["hyper_parameters"]
        vars(args).update({name: saved[name] for name in MODULE_FLAGS})
        self.data = Data(args, self.say, checkpoint["classes"])
        module = kind(**saved)
        try:
            module.load_state_dict(checkpoint["state_dict"])
        except RuntimeError as error:
            raise ValueError(
                "the checkpoint's weights do not fit the model that it names"
            ) from error
        return module

    def _build(self, kind: type[Classifier]) -> Classifier:
        args = self.args
        last_side = args.image_size / {"standard": 32, "pooled": 16, "small": 8}[args.stem]
        if args.norm_type == "batch" and args.micro_batch_size == 1 and last_side <= 1:
            raise ValueError("BatchNorm needs two pictures or more per batch; raise --batch-size")
        self.data = Data(args, self.say)
        flags = {name: getattr(args, name) for name in MODULE_FLAGS}
        return kind(self.data.classes, self.data.steps_per_epoch(), **flags)

    def _claim_folders(self, held: ExitStack) -> None:
        args = self.args
        apart = None if args.evaluate else args.checkpoint_output_dir
        marker = "metrics.jsonl" if apart else NAME
        if self.rank > 0:  # it writes nothing, and needs the folder only to resume
            self.folder = args.output or newest_run(RUNS, marker) or RUNS
        else:
            if apart:
                held.enter_context(directory_lock(apart, wait=False))
                if (apart / NAME).exists() and not args.resume:
                    raise FileExistsError(f"{apart / NAME} is there; train on with --resume")
            self.folder = held.enter_context(run_folder(args.output, RUNS, marker, args.resume))
        self.checkpoint_path = (apart or self.folder) / NAME

    def _check_resumable(self, checkpoint: dict[str, Any]) -> None:
        saved = {**checkpoint["hyper_parameters"], **checkpoint["settings"]}
        now = {**self.module.hparams, **self.settings()}
        changes = [
            f"--{name.replace('_', '-')} {saved[name]}, not {now[name]}"
            for name in (*MODULE_FLAGS, *SETTINGS)
            if name != "epoch" and saved[name] != now[name]
        ]
        if (saved["classes"], saved["train_count"]) != (now["classes"], now["train_count"]):
            changes.append(f"other classes or pictures ({saved['train_count']:,} for training)")
        if changes:
            raise ValueError(f"cannot --resume: the run was started with {'; '.join(changes)}")
        if checkpoint["step"] > now["epoch"] * now["steps_per_epoch"]:
            raise ValueError(
                f"cannot --resume: the run is past --epoch {now['epoch']}, of {saved['epoch']}"
            )
        if ("ipu_state" in checkpoint["optimizer_states"][0]) != (self.args.device == "ipu"):
            raise ValueError("cannot --resume: momentum does not move to or from an IPU")
        self.first_step = checkpoint["step"]
        self.started -= seconds_until(self.folder, checkpoint["step"])

    def settings(self) -> dict[str, Any]:
        flags = {name: getattr(self.args, name) for name in SETTINGS}
        return {**flags, "train_count": len(self.data.train)}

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
            self.say(f"evaluating {args.evaluate} on {data.val_count:,} pictures")
            return
        self.say(
            f"{args.model}: epochs {args.epoch}, global batch {args.global_batch_size}, "
            f"learning rate {args.lr:g}\n"
            f"{len(data.train):,} training and {data.val_count:,} validation "
            f"pictures in {len(data.classes)} classes"
        )
        if args.resume:
            self.say(f"resuming {self.folder} at step {self.first_step}")

    def finish(self, val: Scores | None, speed: float, skipped: int) -> None:
        if self.rank > 0:
            return
        result: dict[str, Any] = dict(val.as_validation() if val else UNSCORED)
        result.update(images_per_second=speed or None, seconds=self.seconds())
        result["checkpoint"] = (self.args.evaluate or self.checkpoint_path).resolve()
        write_result(self.folder, {**result, "skipped_pictures": skipped}, vars(self.args))
        skips = f"  ({skipped} skipped)" if skipped else ""
        self.say(f"result: {val or 'not validated'}{skips}\nrun folder: {self.folder}")
