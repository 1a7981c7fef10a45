"""Callbacks that need current Lightning and torchvision."""

from __future__ import annotations

import re
import signal
import sys
from argparse import Namespace
from typing import Any

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from pytorch_lightning.utilities.exceptions import SIGTERMException
from torch.nn.parallel import DistributedDataParallel
from torchvision.transforms import v2

from image_folder import mix_seeds

PEER_ERRORS = re.compile("gloo|pair closure", re.I)  # gloo raises plain RuntimeErrors


class Mixing(pl.Callback):
    """Mixup or CutMix on each training batch, with one of them at random if both are on."""

    def __init__(self, args: Namespace, classes: int) -> None:
        kinds = ((v2.MixUp, args.mixup_alpha), (v2.CutMix, args.cutmix_alpha))
        mixes = [kind(alpha=alpha, num_classes=classes) for kind, alpha in kinds if alpha]
        self.mix, self.seed = v2.RandomChoice(mixes), args.seed

    def on_train_batch_start(self, trainer: pl.Trainer, _: Any, batch: Any, batch_idx: int) -> None:
        part = batch_idx % trainer.accumulate_grad_batches
        torch.manual_seed(mix_seeds(self.seed, trainer.global_step, trainer.global_rank, part, 1))
        batch[:] = self.mix(*batch)


class SettleGradientOrder(pl.Callback):
    """DDP regroups the gradients after its first pass, which changes the order of their sums.

    Throwing that pass away makes a resumed run round exactly as an unbroken one.
    """

    def on_train_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        if isinstance(trainer.model, DistributedDataParallel):
            trainer.model.eval()(torch.zeros(2, 3, 32, 32, device=module.device)).sum().backward()
            trainer.model.train().zero_grad()


class EndTogether(pl.Callback):
    """Left alone, Lightning ends on SIGTERM with status 0, and on an error leaves its replicas."""

    def on_exception(self, trainer: pl.Trainer, _: Any, exception: BaseException) -> None:
        if trainer.strategy.launcher:
            trainer.strategy.launcher.kill(signal.SIGKILL)
        if isinstance(exception, (KeyboardInterrupt, SIGTERMException)):
            if trainer.is_global_zero:
                print("interrupted; --resume goes on from the last checkpoint", file=sys.stderr)
            by_keyboard = isinstance(exception, KeyboardInterrupt)
            raise SystemExit(128 + (signal.SIGINT if by_keyboard else signal.SIGTERM))
        from_gloo = isinstance(exception, RuntimeError) and PEER_ERRORS.search(str(exception))
        if from_gloo or isinstance(exception, dist.DistError):
            cause = str(exception).splitlines()[0]
            raise OSError(f"rank {trainer.global_rank} lost a peer: {cause}") from exception
