"""The LightningModule. It runs on Lightning 1.9.5 too, where train_ipu.py overrides its steps.

An IPU traces a step once, so the steps only compute. Counting and logging happen in the hooks.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import pytorch_lightning as pl
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from common.meters import ScoreMeter, Scores  # copy common/ with this folder

from resnet_models import ScaledResNet
from resnet_optim import build_optimizer, rate_factor

FORMAT_VERSION = 1


class Classifier(pl.LightningModule):
    """The arguments are train.py's flags of the same names. Checkpoints keep them."""

    updates_per_step = 1  # optimizer steps in one of Lightning's; an IPU may take several

    def __init__(
        self,
        classes: list[str],
        steps_per_epoch: int,
        image_size: int = 224,
        val_resize_size: int = 256,
        model: str = "resnet18",
        norm_type: str = "batch",
        norm_num_groups: int = 32,
        stem: str = "standard",
        width: int = 64,
        label_smoothing: float = 0.0,
        optimizer: str = "sgd",
        lr: float = 0.01,
        momentum: float = 0.9,
        weight_decay: float = 1e-4,
        optimizer_eps: float = 1e-8,
        rmsprop_decay: float = 0.99,
        epoch: int = 10,
        lr_schedule: str = "cosine",
        lr_decay: float = 0.5,
        lr_epoch_decay: Sequence[float] = (),
        warmup_epoch: float = 0.0,
        lr_scheduler_freq: float = 0.0,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.model = ScaledResNet(model, len(classes), norm_type, norm_num_groups, stem, width)
        self.carried_sums: Sequence[float] = (0, 0, 0, 0)  # of an epoch that was stopped midway
        self.val_scores: Scores | None = None

    @property
    def step(self) -> int:
        """Optimizer steps taken."""
        return self.global_step * self.updates_per_step

    def forward(self, images: Tensor) -> Tensor:
        """Normalised pictures (N, 3, height, width) to logits (N, classes)."""
        return self.model(images)

    def training_step(self, batch: Sequence[Tensor], batch_idx: int) -> dict[str, Tensor]:
        images, targets = batch[:2]  # labels, or after mixing, probabilities
        logits = self(images).float()
        loss = F.cross_entropy(logits, targets, label_smoothing=self.hparams["label_smoothing"])
        # Lightning divides "loss" by the accumulation, so the meter gets a copy of its own.
        return {"loss": loss, "batch_loss": loss.detach(), "logits": logits.detach()}

    def validation_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        return self(batch[0])

    def configure_optimizers(self) -> Any:
        optimizer = self.build_optimizer()
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: rate_factor(self.hparams, step * self.updates_per_step)
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def build_optimizer(self) -> torch.optim.Optimizer:
        # A fused step that fp16's scaler skips would leave SGD's momentum unset.
        scaled = self._trainer is not None and self.trainer.precision == "16-mixed"
        return build_optimizer(self.model, self.hparams, fused=not scaled)

    def rate(self, step: int) -> float:
        return self.hparams["lr"] * rate_factor(self.hparams, step)

    def is_first(self) -> bool:
        return self.trainer.is_global_zero

    def total(self, meter: ScoreMeter) -> ScoreMeter:
        """The sums of all processes."""
        return meter.total()

    def on_train_start(self) -> None:
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = self.rate(self.step)  # a resume may have stretched the schedule

    def on_train_epoch_start(self) -> None:
        sums = self.carried_sums if self.is_first() else (0, 0, 0, 0)  # or each would add them
        self.train_meter = ScoreMeter(self.device, sums)
        self.carried_sums, self.val_scores = (0, 0, 0, 0), None

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        labels = batch[1] if batch[1].ndim == 1 else batch[1].argmax(1)
        self.train_meter.add(outputs["logits"], labels, outputs["batch_loss"].mean() * len(labels))

    def train_scores(self) -> Scores:
        """The epoch's scores over all processes, which must call this together, once."""
        self.train_meter = self.total(self.train_meter)
        return self.train_meter.scores()

    def on_validation_epoch_start(self) -> None:
        self.val_meter = ScoreMeter(self.device)
        if dist.is_initialized():
            # Each rank's BatchNorm statistics come from its own pictures. Score rank 0's.
            for buffer in self.buffers():
                dist.broadcast(buffer, src=0)

    def on_validation_batch_end(
        self, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        real = batch[1] >= 0  # neither padding nor a skipped picture
        self.val_meter.add(outputs[real].float(), batch[1][real])

    def on_validation_epoch_end(self) -> None:
        self.val_scores = self.total(self.val_meter).scores()
        self.log("Validation_accuracy", self.val_scores.top1, prog_bar=True, sync_dist=True)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(example="lightning_resnet", format_version=FORMAT_VERSION)
        checkpoint.update(classes=self.hparams["classes"], step=self.step)
        if self.step % self.hparams["steps_per_epoch"]:
            checkpoint["train_sums"] = self.train_meter.sums.tolist()
            # Lightning counts a stopped epoch as done. Taking that back makes a resume enter it
            # again, and the sampler then gives the steps that are left.
            for counts in checkpoint["loops"]["fit_loop"]["epoch_progress"].values():
                counts.update({name: count - 1 for name, count in counts.items()})

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.carried_sums = checkpoint.get("train_sums", self.carried_sums)
