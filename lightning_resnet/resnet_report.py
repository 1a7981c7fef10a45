"""The callback that times a run, reports its epochs and stops it at --max-steps."""

from __future__ import annotations

import sys
import time
from typing import Any

import pytorch_lightning as pl

from common.meters import Scores, Throughput, log_metrics

from plumbing import check_loss
from resnet_checkpoint import Checkpoint, outline_optimizer
from resnet_run import Run


class Report(pl.Callback):
    """It also adds the run's settings to each checkpoint."""

    speed = 0.0  # images a second, over the whole run
    epoch_speed: float
    throughput: Throughput
    step: int  # optimizer steps taken
    rate: float  # the learning rate that the optimizer held for the last of them
    epoch_started: float  # these three are perf_counter's seconds
    step_started: float
    printed: float

    def __init__(self, run: Run) -> None:
        self.run, self.args, self.module = run, run.args, run.module
        self.steps_per_epoch = run.module.hparams["steps_per_epoch"]
        self.classes = len(run.data.classes)
        self.mixed = self.args.mixup_alpha or self.args.cutmix_alpha  # then no label is the answer

    def on_train_start(self, trainer: pl.Trainer, _: Any) -> None:
        self.throughput = Throughput(self.module.device)
        self.printed = time.perf_counter()
        trainer.should_stop = self.module.step >= self.run.last_step

    def on_train_epoch_start(self, trainer: pl.Trainer, _: Any) -> None:
        self.throughput.start()
        self.epoch_started = self.step_started = time.perf_counter()
        self.step = self.module.step

    def on_train_batch_start(self, trainer: pl.Trainer, _: Any, batch: Any, batch_idx: int) -> None:
        self.rate = float(trainer.optimizers[0].param_groups[0]["lr"])
        overdue = batch_idx > 0 and time.perf_counter() - self.printed > 15
        if overdue and not sys.stdout.isatty():  # a terminal has Lightning's bar
            self.printed = time.perf_counter()
            epoch, done = divmod(self.step, self.steps_per_epoch)
            scores = self.module.train_meter.scores()
            status = f"loss {scores.loss:.4f}" if self.mixed else scores.describe(self.classes)
            position = f"{done}/{self.steps_per_epoch}"
            self.run.say(f"epoch {epoch + 1}/{self.args.epoch}  {position}  {status}")

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        if self.module.step == self.step:  # still accumulating
            return
        self.throughput.step((self.module.step - self.step) * self.args.global_batch_size)
        self.step, now = self.module.step, time.perf_counter()
        if trainer.global_step % trainer.log_every_n_steps == 0:
            self._log({"Step elapsed time": now - self.step_started, "lr": self.rate})
        self.step_started = now

        if self.step >= self.run.last_step:
            trainer.should_stop = True
        if trainer.should_stop or self.step % self.steps_per_epoch == 0:
            self.throughput.stop()  # the save and the validation come next, and stay out
            self.epoch_speed, self.speed = self.throughput.lap(), self.throughput.overall()
            self._log({"Epoch_elapsed_time": now - self.epoch_started})

    def on_train_epoch_end(self, trainer: pl.Trainer, _: Any) -> None:
        row = self._training_row(self.module.train_scores())
        self._log({name: row[name] for name in ("train_loss", "train_top1") if name in row})
        self.log_epoch(row, self.module.val_scores)

    def _log(self, metrics: dict[str, float]) -> None:
        for logger in self.module.loggers:
            logger.log_metrics(metrics, self.module.global_step)

    def _training_row(self, train: Scores) -> dict[str, Any]:
        epoch = self.run.epoch_of(self.step)
        row = {"epoch": epoch, "step": self.step, "lr": self.rate, "train_loss": train.loss}
        if not self.mixed:
            row["train_top1"] = train.top1
        return {**row, "images_per_second": self.epoch_speed}

    def log_epoch(self, training_row: dict[str, Any], val: Scores | None) -> None:
        """Add a row to metrics.jsonl, and print it."""
        row = {**training_row, "seconds": self.run.seconds()}
        row.update(val.as_validation() if val else {})
        check_loss(row["train_loss"] + row.get("val_loss", 0), f"in epoch {row['epoch']}")
        if self.run.rank == 0:
            log_metrics(self.run.folder, row)
        below_the_bar = "\n" if sys.stdout.isatty() else ""
        validation = f"val {val.describe(self.classes)}  " if val else ""
        self.run.say(
            f"{below_the_bar}epoch {row['epoch']}/{self.args.epoch}  "
            f"train loss {row['train_loss']:.4f}  {validation}"
            f"{row['images_per_second']:,.1f} images/s  {row['seconds']:.0f} s"
        )

    def on_save_checkpoint(self, trainer: pl.Trainer, _: Any, checkpoint: dict[str, Any]) -> None:
        run, train = self.run, self.module.epoch_scores
        ours = Checkpoint(
            settings=run.settings(),
            preset=run.preset,
            train_digest=run.data.digest(),
            unreadable=sorted(run.data.unreadable),
            seconds=run.seconds(),
        )
        if self.args.checkpoint_output_dir:
            ours["run_folder"] = str(run.folder)
        if self.args.device != "ipu":
            state = checkpoint["optimizer_states"][0]
            ours["settings"]["optimizer_outline"] = outline_optimizer(trainer.optimizers[0], state)
        # SIGTERM in mid-epoch gets no row: the resumed run writes that epoch's.
        if train and (self.step % self.steps_per_epoch == 0 or self.step >= run.last_step):
            ours["row"] = self._training_row(train)
        checkpoint.update(ours)
