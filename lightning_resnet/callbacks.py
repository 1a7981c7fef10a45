"""All that happens around a step and is no mathematics: seeding, stopping, saving and timing."""

from __future__ import annotations

import math
import sys
import time
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.callbacks import WeightAveraging
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from common.accuracy import ScoreMeter
from common.meters import Log, say

import harness
import plumbing
import ranks
import start
from checkpoint import SPARE_NAME, Checkpoint
from data import DataModule
from flags import Config


def ema(args: Config) -> WeightAveraging:
    """Lightning's moving average of the weights, which is then what is validated and saved."""

    def update(averages: Any, weights: Any, count: Tensor | int) -> None:
        decay = args.ema_decay
        if args.ema_warmup:  # or a short run's average would be mostly untrained weights
            decay = min(decay, (1 + int(count)) / (10 + int(count)))
        get_ema_multi_avg_fn(decay)(averages, weights, count)

    return WeightAveraging(multi_avg_fn=update)


class Repeatable(pl.Callback):
    """Makes a resumed run draw and round exactly as an uninterrupted one."""

    def __init__(self, seed: int, sample: Tensor) -> None:
        self.seed, self.sample = seed, sample

    def on_train_start(self, trainer: Any, module: Any) -> None:
        # With several ranks, the first backward pass changes the order in which the later ones
        # sum the gradients. So the first is thrown away.
        if trainer.world_size > 1:
            with harness.evaluating(module):
                trainer.model(self.sample).sum().backward()
            module.zero_grad()

    def on_train_batch_start(self, trainer: pl.Trainer, _: Any, batch: Any, batch_idx: int) -> None:
        # For dropout and mixup. The 1 keeps these seeds apart from the augmentation's.
        micro_batch = batch_idx % trainer.accumulate_grad_batches
        plumbing.seed_everything(self.seed, trainer.global_step, ranks.rank(), micro_batch, 1)


class Stoppable(pl.Callback):
    """Ends a validation on SIGTERM, with all ranks together.

    Lightning's own handler saves nothing, exits with status 0, and can hang several ranks.
    """

    def __init__(self, sigterm: ranks.Sigterm) -> None:
        self.sigterm = sigterm

    def on_validation_start(self, trainer: pl.Trainer, module: Any) -> None:
        self.sigterm.listen()

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        if ranks.anyone(self.sigterm.received)[0]:
            self.stop()

    def stop(self) -> None:
        raise SystemExit(ranks.SIGTERM_STATUS)


class Saving(Stoppable):
    """Logs and saves each epoch, and saves on SIGTERM. Diverged weights are never kept.

    ModelCheckpoint would lose the epoch if its validation failed. So a spare checkpoint is written
    before the validation, and takes the place of the last one if that happens.
    """

    def __init__(
        self, args: Config, data: DataModule, state: Checkpoint, log: Log, sigterm: ranks.Sigterm
    ) -> None:
        super().__init__(sigterm)
        self.args, self.data, self.state, self.run_log = args, data, state, log
        self.path = start.checkpoint_path(args)
        self.spare = self.path.with_name(SPARE_NAME)
        self.has_spare = self.stopping = False

    def on_train_start(self, trainer: pl.Trainer, module: Any) -> None:
        self.sigterm.listen()

    def on_train_epoch_start(self, trainer: pl.Trainer, module: Any) -> None:
        # If the epoch was stopped midway, one rank carries its sums on.
        sums = self.state.train_sums if ranks.rank() == 0 else None
        module.train_meter, module.scorecard = ScoreMeter(module.device, sums), None

    def on_before_optimizer_step(self, trainer: pl.Trainer, module: Any, optimizer: Any) -> None:
        self.state.rate = float(optimizer.param_groups[0]["lr"])

    def on_train_batch_end(self, trainer: pl.Trainer, module: Any, *_: Any) -> None:
        if trainer.global_step == self.state.step:  # the gradients are still adding up
            return
        step = self.state.step = trainer.global_step
        if step % plumbing.CHECK_EVERY == 0:
            plumbing.check_finite(module.train_meter.total().scores().loss, step)
        (self.stopping,) = ranks.anyone(self.sigterm.received)
        if self.stopping:
            trainer.limit_val_batches = 0  # there is no time for it
        if self.stopping or step >= start.last_step(self.args, self.data):
            trainer.should_stop = True

    def on_validation_start(self, trainer: pl.Trainer, module: Any) -> None:
        self.agree_on_state(module)
        trainer.save_checkpoint(self.spare, weights_only=False)
        self.has_spare = ranks.rank() == 0

    def on_train_epoch_end(self, trainer: pl.Trainer, module: Any) -> None:
        if module.scorecard and not math.isfinite(module.scorecard.scores.loss):
            self.drop_spare()  # add_row will stop the run, and the last good checkpoint stays
        self.agree_on_state(module)
        if not self.stopping:
            if sys.stdout.isatty():
                say("")  # below the progress bar
            start.add_row(self.run_log, self.state, self.args, self.data, module.scorecard)
        trainer.save_checkpoint(self.path, weights_only=False)
        self.run_log.write_metrics()
        self.drop_spare()
        if self.stopping:
            self.stop()

    def drop_spare(self) -> None:
        if self.has_spare:
            self.has_spare = False
            self.spare.unlink()

    def on_exception(self, *_: Any) -> None:
        """A bad image, a lost peer or Ctrl-C in a validation must not cost the epoch."""
        if self.has_spare:
            self.spare.replace(self.path)
            self.has_spare = False
            self.run_log.write_metrics()

    def stop(self) -> None:
        self.on_exception()
        ranks.exit_after_saving(self.state.step)

    def agree_on_state(self, module: Any) -> None:
        """Sum over the ranks. A run that has diverged stops here, unsaved."""
        total = module.train_meter.total()
        plumbing.check_finite(total.scores().loss, self.state.step, module)
        self.state.train_sums = total.sums.tolist()
        self.state.skipped = tuple(self.data.skipped())

    def on_save_checkpoint(self, trainer: pl.Trainer, _: Any, checkpoint: dict[str, Any]) -> None:
        self.state.log = self.run_log.state()
        self.state.optimizer_class = type(trainer.optimizers[0]).__name__
        checkpoint.update(self.state.own_keys())
        # Have a resume begin the unfinished epoch, of which the DataModule gives the remaining
        # steps. Lightning's own place in an epoch would not hold for another accumulation.
        for counts in checkpoint["loops"]["fit_loop"]["epoch_progress"].values():
            counts.update(dict.fromkeys(counts, self.state.step // self.data.steps_per_epoch))

    def on_load_checkpoint(self, _: pl.Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        """Refuse an optimizer that was edited, and lay its state out for this machine."""
        (saved,) = checkpoint["optimizer_states"]
        optimizer = module.build_optimizer({"class": self.state.optimizer_class, **saved})
        for group, saved_group in zip(optimizer.param_groups, saved["param_groups"]):
            group["lr"] = saved_group["lr"]
        checkpoint["optimizer_states"] = [optimizer.state_dict()]


class Timing(pl.Callback):
    """Times the steps, feeds Lightning's loggers, and shows progress where there is no terminal."""

    def __init__(self, args: Config, state: Checkpoint, log: Log) -> None:
        self.args, self.state, self.run_log = args, state, log

    def on_train_epoch_start(self, trainer: pl.Trainer, module: Any) -> None:
        self.run_log.throughput.start()
        self.epoch_started = self.step_started = self.printed = time.perf_counter()
        self.step = trainer.global_step

    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any) -> None:
        if trainer.global_step == self.step:
            return
        self.step, now = trainer.global_step, time.perf_counter()
        self.run_log.throughput.step(self.args.global_batch_size)
        if self.step % trainer.log_every_n_steps == 0:
            self.record(trainer, {"Step elapsed time": now - self.step_started})
            self.record(trainer, {"lr": self.state.rate})
        self.step_started = now
        epochs_done, done = divmod(self.step, module.steps_per_epoch)
        if trainer.should_stop or done == 0:
            self.run_log.throughput.stop()  # the save and the validation stay out
            self.record(trainer, {"Epoch_elapsed_time": now - self.epoch_started})
        elif now - self.printed > 15 and not sys.stdout.isatty():
            self.printed = now
            position = f"{epochs_done + 1}/{self.args.epoch}  {done}/{module.steps_per_epoch}"
            say(f"epoch {position}  loss {module.train_meter.scores().loss:.4f}")

    def on_train_epoch_end(self, trainer: pl.Trainer, module: Any) -> None:
        row = self.run_log.rows[-1]
        self.record(trainer, {key: row[key] for key in ("train_loss", "train_top1") if key in row})

    def record(self, trainer: pl.Trainer, metrics: dict[str, float]) -> None:
        for logger in trainer.loggers:
            logger.log_metrics(metrics, trainer.global_step)
