"""Lose no work: save before each validation and on SIGTERM, and never keep diverged weights."""

from __future__ import annotations

import math
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import pytorch_lightning as pl
import torch.distributed as dist

from plumbing import CHECK_EVERY, SIGTERM_STATUS, UsageError, check_loss, check_result
from resnet_checkpoint import NAME
from resnet_cluster import requeueing
from resnet_data import UnreadableImageError
from resnet_report import Report
from resnet_run import Run


class SaveEachEpoch(pl.Callback):
    """Saves before the validation, where ModelCheckpoint would lose the epoch if that failed.

    The checkpoint is then on trial: if its validation loss is not finite, the previous one
    returns. Put this before Report, so that nothing is logged that was not saved.
    """

    def __init__(self, run: Run) -> None:
        self.run, self.module = run, run.module
        self.step = self.saved_step = run.first_step
        self.stopping = False  # some rank has had SIGTERM
        self.previous = run.checkpoint_path.with_name(f".{NAME}.previous")
        self.on_trial = False
        run.callback(self._forget_previous)

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        before, self.step = self.step, self.module.step
        if self.step == before:  # still accumulating
            return
        if self.step // CHECK_EVERY > before // CHECK_EVERY:
            self._check(sum(self.module.gather(self.module.train_meter.scores().loss)))
        self.stopping = self._vote()
        if self.stopping:
            trainer.should_stop = True  # one of the next two hooks follows

    def on_validation_start(self, trainer: pl.Trainer, _: Any) -> None:
        if self.step > self.saved_step:
            self.on_trial = True
            if self.run.rank == 0:
                self.previous.unlink(missing_ok=True)
                if self.run.checkpoint_path.exists():
                    self._keep_previous()
            self._save()

    def on_train_epoch_end(self, trainer: pl.Trainer, _: Any) -> None:
        if self.step > self.saved_step:
            self._save()

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        if self._vote():
            self._stop()

    def on_validation_end(self, trainer: pl.Trainer, _: Any) -> None:
        val = self.module.val_scores
        assert val is not None
        if self.on_trial and not math.isfinite(val.loss):
            self._take_back()
            self._check(val.loss)
        check_result(val.loss, val.samples)
        self._forget_previous()

    def _check(self, loss: float) -> None:
        check_loss(loss, f"in epoch {self.run.epoch_of(self.step)}")

    def _vote(self) -> bool:
        """Signals reach the ranks at different times, and all must stop at the same step."""
        return any(self.module.gather(self.run.sigterm.received))

    def _save(self) -> None:
        self._check(self.module.train_scores().loss)
        finite = all(weight.isfinite().all() for weight in self.module.state_dict().values())
        if not all(self.module.gather(finite)):
            self._check(math.nan)
        self.module.save(self.run.checkpoint_path)
        self.saved_step = self.step
        if self.run.rank == 0:
            (self.run.folder / "metrics.jsonl").touch()  # tells other runs that the folder is taken
        if self.stopping:
            self._stop()

    def _keep_previous(self) -> None:
        try:
            os.link(self.run.checkpoint_path, self.previous)
        except OSError:  # cloud drives and exFAT have no hard links
            shutil.copyfile(self.run.checkpoint_path, self.previous)

    def _take_back(self) -> None:
        if self.run.rank > 0:
            return
        if self.previous.exists():
            self.previous.replace(self.run.checkpoint_path)
            return
        self.run.checkpoint_path.unlink()
        metrics = self.run.folder / "metrics.jsonl"
        if not metrics.stat().st_size:
            metrics.unlink()

    def _forget_previous(self) -> None:
        if self.on_trial and self.run.rank == 0:
            self.previous.unlink(missing_ok=True)
        self.on_trial = False

    def _stop(self) -> NoReturn:
        self.run.say(f"SIGTERM: saved at step {self.saved_step}; --resume continues from there")
        self.module.gather(None)  # a launcher may end the others when one ends, so wait for rank 0
        if dist.is_initialized():
            dist.destroy_process_group()
        raise SystemExit(SIGTERM_STATUS)


def train_and_score(
    run: Run, trainer: pl.Trainer, datamodule: pl.LightningDataModule, report: Report
) -> dict[str, Any]:
    """Take the run's remaining steps, score the model, and return the result."""
    args, module = run.args, run.module
    # Lightning's SIGTERM handler saves nothing, and its SLURM one saves outside the run folder.
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]

    def validate() -> None:
        limit, trainer.limit_val_batches = trainer.limit_val_batches, 1.0
        trainer.validate(module, datamodule=datamodule, verbose=False)
        trainer.limit_val_batches = limit
        pass_on_ctrl_c()

    def pass_on_ctrl_c() -> None:
        if trainer.interrupted:  # Lightning 1.9 swallows it
            raise KeyboardInterrupt

    with reported_once(run.rank), ExitStack() as signals:
        if not args.evaluate:
            signals.enter_context(run.sigterm)
            signals.enter_context(requeueing(run.sigterm, run.rank))
        if run.saved_row:  # its validation may have been cut short
            # Only rank 0 can tell, and the ranks have not yet met, so several always validate.
            if args.validation_mode == "during" and (run.replicas > 1 or not run.row_is_logged):
                validate()
            if not run.row_is_logged:
                report.log_epoch(run.saved_row, module.val_scores)
        if run.first_step < run.last_step:
            resumed = run.checkpoint_path if args.resume else None
            trainer.fit(module, datamodule=datamodule, ckpt_path=resumed)
            pass_on_ctrl_c()
        if run.data.val_count and not module.val_scores:
            validate()
        return run.finish(module.val_scores, report.speed, len(run.data.skipped))


@contextmanager
def reported_once(rank: int) -> Iterator[None]:
    """All ranks meet these errors together, and the first says why."""
    try:
        yield
    except (FloatingPointError, UnreadableImageError, UsageError):
        if rank > 0:
            raise SystemExit(2) from None
        raise
