"""Callbacks that need current Lightning and torchvision."""

from __future__ import annotations

import signal
import sys
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins import Precision
from pytorch_lightning.utilities.exceptions import SIGTERMException
from torch.nn.parallel import DistributedDataParallel
from torchvision.transforms import v2

from image_folder import mix_seeds
from plumbing import (
    PEER_ERRORS,  # noqa: F401 (also importable from here)
    SIGTERM_STATUS,
    UsageError,
    agreed_precision,
    naming_lost_peers,
)
from resnet_flags import Config
from resnet_run import Run


class SeedEachBatch(pl.Callback):
    """Make dropout a function of the step and the rank, so that a resume draws the same."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def on_train_batch_start(self, trainer: pl.Trainer, _: Any, batch: Any, batch_idx: int) -> None:
        micro_batch = batch_idx % trainer.accumulate_grad_batches
        seed = mix_seeds(self.seed, trainer.global_step, trainer.global_rank, micro_batch, 1)
        torch.manual_seed(seed)


class Mixing(SeedEachBatch):
    """Mixup or CutMix on each training batch, with one of them at random if both are on."""

    def __init__(self, args: Config, classes: int) -> None:
        super().__init__(args.seed)
        kinds = ((v2.MixUp, args.mixup_alpha), (v2.CutMix, args.cutmix_alpha))
        mixes = [kind(alpha=alpha, num_classes=classes) for kind, alpha in kinds if alpha]
        self.mix = v2.RandomChoice(mixes)

    def on_train_batch_start(self, trainer: pl.Trainer, _: Any, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(trainer, _, batch, batch_idx)
        batch[:] = self.mix(*batch)


class AgreeAtStart(pl.Callback):
    """Ranks on different machines may have chosen different precisions, or found different data."""

    def __init__(self, run: Run) -> None:
        self.run = run

    def setup(self, trainer: pl.Trainer, _: Any, stage: str) -> None:
        run, gather = self.run, self.run.module.gather
        precisions = gather(run.args.precision)
        if len(set(precisions)) > 1:
            run.args.precision = agreed_precision(precisions)
            trainer.strategy.precision_plugin = Precision()  # float32
            run.say(f"note: the ranks chose different precisions, so all use {run.args.precision}")
        found = (run.data.digest(), run.data.val_count, run.first_step)
        if len(set(gather(found))) > 1:
            raise UsageError("the ranks do not all have the same data and checkpoint")


class SettleGradientOrder(pl.Callback):
    """DDP regroups the gradients after its first pass, which changes the order of their sums.

    Throwing that pass away makes a resumed run round exactly as an uninterrupted one.
    """

    def on_train_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        if isinstance(trainer.model, DistributedDataParallel):
            size = module.hparams["image_size"]
            images = torch.zeros(2, 3, size, size, device=module.device)
            trainer.model.eval()(images).sum().backward()
            trainer.model.train().zero_grad()


class EndTogether(pl.Callback):
    """When one rank stops, leave no replica behind, and end with a status that says why."""

    def on_exception(self, trainer: pl.Trainer, _: Any, exception: BaseException) -> None:
        started = getattr(trainer.strategy.launcher, "procs", [])
        while started:  # off the list first: Lightning watches it, and would kill this process too
            started.pop().kill()
        if isinstance(exception, SIGTERMException):  # Lightning's own would end with status 0
            raise SystemExit(SIGTERM_STATUS)
        if isinstance(exception, KeyboardInterrupt):
            if trainer.is_global_zero:
                print("interrupted; --resume continues from the last checkpoint", file=sys.stderr)
            raise SystemExit(128 + signal.SIGINT)
        if isinstance(exception, RuntimeError):
            with naming_lost_peers(trainer.global_rank):
                raise exception
