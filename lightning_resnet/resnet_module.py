"""The LightningModule. It runs on Lightning 1.9.5 too, where train_ipu.py overrides its steps.

An IPU traces a step once, so the steps only compute. Counting and logging happen in the hooks.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from common.meters import ScoreMeter, Scores  # copy common/ with this folder

from image_folder import BAD, Preprocessing
from plumbing import UsageError
from resnet_models import ScaledResNet
from resnet_optim import build_optimizer, rate_factor
from scorecard import Predictions, Scorecard

FORMAT_VERSION = 2  # of the checkpoint
NO_SUMS = (0.0, 0.0, 0.0, 0.0)  # an empty ScoreMeter


class Classifier(pl.LightningModule):
    """The arguments are train.py's flags of the same names. Checkpoints keep them."""

    updates_per_step = 1  # optimizer steps in one of Lightning's; an IPU may take several
    preprocessing: Preprocessing  # travels with the weights
    train_meter: ScoreMeter  # this rank's sums, until `train_scores` makes them everyone's
    carried_sums: Sequence[float] = NO_SUMS  # of an epoch that was stopped midway
    epoch_scores: Scores | None = None  # set by `train_scores`
    predictions: Predictions  # this rank's part of the validation under way
    scorecard: Scorecard | None = None  # the last validation, image by image
    val_scores: Scores | None = None  # its scores, until training moves on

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
        self.preprocessing = Preprocessing(image_size, val_resize_size)
        self.model = ScaledResNet(model, len(classes), norm_type, norm_num_groups, stem, width)

    # The mathematics. To change it, see "Make it yours" in README.md.

    def forward(self, images: Tensor) -> Tensor:
        """Normalised images (N, 3, height, width) to logits (N, classes)."""
        return self.model(images)

    def training_step(self, batch: Sequence[Tensor], batch_idx: int) -> dict[str, Tensor]:
        images, targets = batch[:2]  # labels, or after mixing, probabilities
        logits = self(images).float()
        loss = F.cross_entropy(logits, targets, label_smoothing=self.hparams["label_smoothing"])
        # Lightning divides "loss" by the accumulation, so the meter gets a copy of its own.
        return {"loss": loss, "batch_loss": loss.detach(), "logits": logits.detach()}

    def validation_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        return self(batch[0])

    def build_optimizer(self) -> torch.optim.Optimizer:
        """Any optimizer. Each group follows the schedule, and peaks at its own learning rate."""
        # A fused step that fp16's scaler skips would leave SGD's momentum unset.
        scaled = self._trainer is not None and self.trainer.precision == "16-mixed"
        return build_optimizer(self.model, self.hparams, fused=not scaled)

    def configure_optimizers(self) -> Any:
        optimizer = self.build_optimizer()
        optimized = {weight for group in optimizer.param_groups for weight in group["params"]}
        for name, weight in self.named_parameters():
            if weight.requires_grad and weight not in optimized:
                raise UsageError(f"build_optimizer leaves out {name}; add it, or freeze it")
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: rate_factor(self.hparams, step * self.updates_per_step)
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    @property
    def step(self) -> int:
        """Optimizer steps taken."""
        return self.global_step * self.updates_per_step

    def rate(self, step: int) -> float:
        """The schedule's learning rate."""
        return self.hparams["lr"] * rate_factor(self.hparams, step)

    # Counting

    def on_train_start(self) -> None:
        for group in self.trainer.optimizers[0].param_groups:  # a resume may stretch the schedule
            group["lr"] = group["initial_lr"] * rate_factor(self.hparams, self.step)

    def on_train_epoch_start(self) -> None:
        sums = self.carried_sums if self.is_first() else NO_SUMS  # or each rank would add them
        self.train_meter = ScoreMeter(self.device, sums)
        self.carried_sums = NO_SUMS
        self.epoch_scores = self.val_scores = None

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        labels = batch[1] if batch[1].ndim == 1 else batch[1].argmax(1)
        loss = outputs["batch_loss"].mean()  # an IPU gives one for each micro-batch
        self.train_meter.add(outputs["logits"], labels, loss * len(labels))
        self.log("batch_loss", loss)

    def train_scores(self) -> Scores:
        """The scores of an epoch that has ended or stopped. All ranks must call this together."""
        if self.epoch_scores is None:
            self.train_meter = self.total(self.train_meter)
            self.epoch_scores = self.train_meter.scores()
        return self.epoch_scores

    def on_validation_epoch_start(self) -> None:
        self.predictions = Predictions(self.hparams["classes"], self.device)
        if dist.is_initialized():
            # Each rank's BatchNorm statistics come from its own images. Score rank 0's.
            for buffer in self.buffers():
                dist.broadcast(buffer, src=0)

    def on_validation_batch_end(
        self, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        labels = batch[1]
        rank, world_size = self.place()
        first = (batch_idx * world_size + rank) * len(labels)  # as validation_keys shards them
        rows = (labels != BAD).nonzero().flatten()  # neither padding nor a skipped image
        self.predictions.add(first + rows.cpu(), outputs[rows], labels[rows])

    def on_validation_epoch_end(self) -> None:
        self.scorecard = self.predictions.scorecard(self.gather)
        self.val_scores = self.scorecard.scores
        self.log("Validation_accuracy", self.val_scores.top1, prog_bar=True, sync_dist=True)
        self.log("val_loss", self.val_scores.loss, sync_dist=True)

    # Checkpoints

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["example"] = "lightning_resnet"
        checkpoint["format_version"] = FORMAT_VERSION
        checkpoint["classes"] = self.hparams["classes"]
        checkpoint["preprocessing"] = dict(self.preprocessing._asdict())
        checkpoint["step"] = self.step
        epochs_done, steps_into_epoch = divmod(self.step, self.hparams["steps_per_epoch"])
        if steps_into_epoch:
            checkpoint["train_sums"] = self.train_meter.sums.tolist()
        # Wherever this was saved, make Lightning resume at the start of the unfinished epoch.
        # The DataModule then gives only the steps that are left of it.
        fit_loop = checkpoint["loops"]["fit_loop"]
        for counts in fit_loop["epoch_progress"].values():
            counts.update(dict.fromkeys(counts, epochs_done))
        # The loggers' step, which Lightning advances only after the validation.
        fit_loop["epoch_loop.state_dict"]["_batches_that_stepped"] = self.global_step

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.carried_sums = checkpoint.get("train_sums", NO_SUMS)
        if "preprocessing" in checkpoint:
            self.preprocessing = Preprocessing(**checkpoint["preprocessing"])

    # The ranks. IPUStrategy knows nothing of them, so train_ipu.py overrides these.

    def place(self) -> tuple[int, int]:
        """This process's rank, and the number of ranks."""
        return self.trainer.global_rank, self.trainer.world_size

    def is_first(self) -> bool:
        return self.place()[0] == 0

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value."""
        if not dist.is_initialized():
            return [value]
        values = [value] * dist.get_world_size()
        dist.all_gather_object(values, value)
        return values

    def total(self, meter: ScoreMeter) -> ScoreMeter:
        """The sums of all ranks."""
        return meter.total()

    def save(self, path: Path) -> None:
        """All ranks call this together, and the first one writes."""
        self.trainer.save_checkpoint(path, weights_only=False)
