"""The callbacks of train.py's Trainer: the moving average, stopping, and the run's log."""

from __future__ import annotations

import math
import signal
import sys
import threading
import time
from argparse import Namespace
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.callbacks import WeightAveraging
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from common.accuracy import Scores
from common.meters import Log, gather, say

from data import normalise
from flags import UsageError
from model import evaluating


def ema(args: Namespace) -> WeightAveraging:
    """An exponential moving average (EMA) of the weights. Lightning validates and saves the EMA."""

    def update(averages: Any, weights: Any, count: Tensor | int) -> None:
        decay = args.ema_decay
        if args.ema_warmup:  # otherwise a short run's average would be mostly untrained weights
            decay = min(decay, (1 + int(count)) / (10 + int(count)))
        get_ema_multi_avg_fn(decay)(averages, weights, count)

    return WeightAveraging(multi_avg_fn=update)


class ExitOnSigterm(pl.Callback):
    """Exit with status 143 on SIGTERM.

    Lightning's own handler exits with status 0, as if the job were done, or leaves the other
    processes hanging.
    """

    def on_train_start(self, trainer: Any, module: Any) -> None:
        def stop(*_: Any) -> None:
            if trainer.strategy.launcher:  # pass it on to the processes that this one started
                trainer.strategy.launcher.kill(signal.SIGTERM)
            if sys.platform != "win32":  # the loader's workers may have been signalled too
                signal.signal(signal.SIGCHLD, lambda *_: None)
            sys.exit(128 + signal.SIGTERM)

        if threading.current_thread() is threading.main_thread():  # only it may set a handler
            signal.signal(signal.SIGTERM, stop)  # Lightning restores the earlier one at its end
        if trainer.received_sigterm:
            stop()

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        self.on_train_start(trainer, module)


class DummyFirstPass(pl.Callback):
    """Run one throwaway backward pass, so that a resume under DDP is exact.

    DDP sums the gradients in a different order in its first pass than in later ones. If that were
    a real step, a resumed run would round differently from an uninterrupted one.
    """

    def on_train_start(self, trainer: Any, module: Any) -> None:
        if trainer.world_size > 1:
            image = normalise(trainer.datamodule.sample[None], module.args)
            with evaluating(module):
                trainer.model(image.to(module.device)).sum().backward()
            module.zero_grad()


class RunLog(pl.Callback):
    """Keeps the rows of metrics.jsonl, and stops the run at --max-steps or when it diverges."""

    def __init__(self, log: Log, args: Namespace) -> None:
        self.run_log, self.args = log, args

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self.on_train_epoch_start(trainer, module)  # Lightning skips it for a resumed epoch

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        self.run_log.throughput.start()
        self.step = trainer.global_step
        self.epoch_began = self.step_began = self.printed = time.perf_counter()

    def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Any) -> None:
        self.rate = float(optimizer.param_groups[0]["lr"])

    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any) -> None:
        trainer.callback_metrics.pop("step", None)  # or ModelCheckpoint would name files by it
        if trainer.global_step == self.step:  # gradients are still being accumulated
            return
        self.step, now = trainer.global_step, time.perf_counter()
        self.run_log.throughput.step(self.args.global_batch_size)
        module.log("Step elapsed time", now - self.step_began)
        self.step_began = now
        if self.step % 50 == 0:  # not more often, since reading the loss waits for the GPU
            self.train_scores(module)
        if now - self.printed > 15 and not trainer.progress_bar_callback:
            self.printed, loss = now, module.train_meter.scores().loss
            say(f"step {self.step}/{module.total_steps}  loss {loss:.4f}")
        # Trainer(max_steps=) would shorten the schedule, and skip the validation.
        if self.step == self.args.max_steps:
            trainer.should_stop = True

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self.run_log.throughput.stop()

    def on_validation_epoch_end(self, trainer: Any, module: Any) -> None:
        # Lightning counts from 0. Log the scores at the number of steps taken, as in metrics.jsonl.
        module.log("step", float(trainer.global_step), sync_dist=True)

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        self.run_log.throughput.start()

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        """Add the row of an epoch, or of a part of one. ModelCheckpoint then saves it."""
        log, data, train = self.run_log, trainer.datamodule, self.train_scores(module)
        self.count_time()
        data.skipped.update(*gather(data.skipped))
        epoch, epochs = trainer.current_epoch + 1, trainer.max_epochs
        log.add_epoch(
            epoch, epochs, self.step, self.rate, train, module.scorecard, bool(module.mix)
        )
        names = ("lr", "train_loss", "train_top1", "images_per_second", "seconds")
        row = {name: log.rows[-1][name] for name in names if log.rows[-1].get(name) is not None}
        row["Epoch_elapsed_time"] = time.perf_counter() - self.epoch_began
        for logger in trainer.loggers:
            logger.log_metrics(row, self.step)

    def count_time(self) -> None:
        """Bring the throughput up to date, and let its clock run on."""
        self.run_log.throughput.stop()
        self.run_log.throughput.start()

    def train_scores(self, module: Any) -> Scores:
        """This epoch's training scores so far, over all processes. Stop if the run diverged."""
        scores = Scores.from_sums(*map(sum, zip(*gather(module.train_meter.sums.tolist()))))
        if not math.isfinite(scores.loss):
            raise UsageError(f"the loss is not finite by step {self.step}; lower --lr")
        return scores

    def on_save_checkpoint(self, trainer: Any, module: Any, content: dict[str, Any]) -> None:
        if trainer.training:
            self.count_time()
        stopped_itself = trainer.should_stop and trainer.global_step != self.args.max_steps
        content.update(
            log=self.run_log.state(),
            is_finished=stopped_itself or trainer.global_step >= module.total_steps,
            optimizer_class=type(trainer.optimizers[0]).__name__,
            run_folder=str(self.args.output),  # for --checkpoint-output-dir
        )
