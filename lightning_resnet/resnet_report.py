"""The callback that times a run, reports its epochs and stops it at --max-steps."""

from __future__ import annotations

import math
import sys
import time
from typing import Any

import pytorch_lightning as pl

from common.meters import Throughput, log_metrics

from resnet_run import Run


class Report(pl.Callback):
    def __init__(self, run: Run) -> None:
        self.run, self.args, self.module = run, run.args, run.module
        self.speed = 0.0  # images a second, over the whole run
        self.mixed = self.args.mixup_alpha or self.args.cutmix_alpha  # then no label is the answer

    def on_train_start(self, trainer: pl.Trainer, _: Any) -> None:
        self.throughput = Throughput(self.module.device)
        self.printed = time.monotonic()
        trainer.should_stop = self.module.step >= (self.args.max_steps or math.inf)

    def on_train_epoch_start(self, trainer: pl.Trainer, _: Any) -> None:
        self.throughput.start()
        self.epoch_started = self.step_started = time.perf_counter()
        self.step = self.module.step

    def on_train_batch_start(self, trainer: pl.Trainer, _: Any, batch: Any, batch_idx: int) -> None:
        """A log gets plain lines, where a terminal has Lightning's bar."""
        if batch_idx > 0 and not sys.stdout.isatty() and time.monotonic() - self.printed > 15:
            self.printed, steps = time.monotonic(), self.module.hparams["steps_per_epoch"]
            epoch, done = divmod(self.step, steps)
            scores = self.module.train_meter.scores()
            status = f"loss {scores.loss:.4f}" if self.mixed else scores
            self.run.say(f"epoch {epoch + 1}/{self.args.epoch}  {done}/{steps}  {status}")

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        module, steps = self.module, self.module.hparams["steps_per_epoch"]
        if module.step == self.step:  # still accumulating
            return
        self.throughput.step((module.step - self.step) * self.args.global_batch_size)
        self.rate, self.step, now = module.rate(self.step), module.step, time.perf_counter()
        if trainer.global_step % trainer.log_every_n_steps == 0:
            self._log({"Step elapsed time": now - self.step_started, "lr": self.rate})
        self.step_started = now

        trainer.should_stop = self.step >= (self.args.max_steps or math.inf)
        if trainer.should_stop or self.step % steps == 0:  # validation comes next, and stays out
            self.throughput.stop()
            self._log({"Epoch_elapsed_time": now - self.epoch_started})

    def _log(self, metrics: dict[str, float]) -> None:
        for logger in self.module.loggers:
            logger.log_metrics(metrics, self.module.global_step)

    def on_train_epoch_end(self, trainer: pl.Trainer, _: Any) -> None:
        """Record the epoch. A diverged run stops here, before its checkpoint is written."""
        module, run = self.module, self.run
        train, val = module.train_scores(), module.val_scores
        epoch = math.ceil(module.step / module.hparams["steps_per_epoch"])
        finite = all(weight.isfinite().all() for weight in module.state_dict().values())
        if not (finite and math.isfinite(train.loss + (val.loss if val else 0))):
            if run.rank > 0:
                raise SystemExit(2)  # every rank has the same scores; one says why
            raise FloatingPointError(
                f"the loss is not finite in epoch {epoch}, which was not saved; lower --lr"
            )
        speed, self.speed = self.throughput.lap(), self.throughput.overall()
        row = {"epoch": epoch, "step": module.step, "lr": self.rate, "train_loss": train.loss}
        if not self.mixed:
            row["train_top1"] = train.top1
        row.update(images_per_second=speed, seconds=run.seconds())
        row.update(val.as_validation() if val else {})
        if run.rank == 0:
            log_metrics(run.folder, row)
        below_the_bar = "\n" if sys.stdout.isatty() else ""
        run.say(
            f"{below_the_bar}epoch {epoch}/{self.args.epoch}  "
            f"train loss {train.loss:.4f}  {f'val {val}  ' if val else ''}"
            f"{speed:,.1f} images/s  {row['seconds']:.0f} s"
        )

    def on_save_checkpoint(self, trainer: pl.Trainer, _: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint["settings"] = self.run.settings()
