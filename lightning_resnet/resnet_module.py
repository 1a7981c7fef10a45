"""The LightningModule, which says what to compute. Lightning's Trainer runs the loop around it."""

from __future__ import annotations

from typing import Any

import pytorch_lightning as pl
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR
from torchvision.transforms import v2

from common.accuracy import Predictions, Scorecard, ScoreMeter

import harness
import plumbing
import ranks
from flags import Config
from image_folder import Batch
from model import ScaledResNet
from resnet_optim import OPTIMIZERS, optimizer_options, parameter_groups, rate_factor

# The seams: the functions that you edit to make this example yours. Training, resuming,
# --evaluate, predict.py and export.py all go through them. Those of the data are in data.py, and
# EDITS.md has worked examples.


def create_model(args: Config, num_classes: int) -> nn.Module:
    """Any module from normalised images (N, C, H, W) to logits (N, num_classes)."""
    norm = args.norm_type, args.norm_num_groups
    return ScaledResNet(args.model, num_classes, *norm, args.stem, args.width)


def create_optimizer(model: nn.Module, args: Config) -> Optimizer:
    """Any optimizer. Each group follows the schedule, and peaks at its own learning rate."""
    options = optimizer_options(args)
    if args.device != "mps" and not args.optimizer.startswith("rmsprop"):
        options["fused"] = True  # one kernel for all weights
    return OPTIMIZERS[args.optimizer](parameter_groups(model, args.weight_decay), **options)


def compute_loss(logits: Tensor, labels: Tensor, args: Config) -> Tensor:
    """The batch's mean. Under mixup or CutMix, the labels are probabilities (N, classes)."""
    return F.cross_entropy(logits, labels, label_smoothing=args.label_smoothing)


def extra_metrics(scorecard: Scorecard) -> dict[str, Any]:
    """More numbers for result.json. `scorecard.rows` has each validation image's answer."""
    return {}


class Classifier(pl.LightningModule):
    """`flags` are fields of Config. The checkpoint keeps them, for `load_from_checkpoint`."""

    def __init__(self, classes: list[str], steps_per_epoch: int, **flags: Any) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.args = Config(**plumbing.resumed(Config, flags, typed={}))
        self.classes, self.steps_per_epoch = classes, steps_per_epoch
        self.model = create_model(self.args, len(classes))
        strengths = {v2.MixUp: self.args.mixup_alpha, v2.CutMix: self.args.cutmix_alpha}
        mixers = [kind(alpha=a, num_classes=len(classes)) for kind, a in strengths.items() if a]
        self.mix = v2.RandomChoice(mixers) if mixers else None
        self.train_meter = ScoreMeter(self.device)  # this rank's sums; each epoch gets a new one
        self.scorecard: Scorecard | None = None  # the last validation, image by image

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images)

    def training_step(self, batch: Batch) -> Tensor:
        """The loss of one micro-batch. Lightning then runs backward, unscale, clip and update."""
        images, labels = batch[:2]
        if self.mix:
            images, labels = self.mix(images, labels)
        logits = self(images).float()
        loss = compute_loss(logits, labels, self.args)
        self.train_meter.add(logits, labels, loss * len(labels))
        self.log("batch_loss", loss)
        return loss

    def configure_optimizers(self) -> Any:
        optimizer = self.build_optimizer()
        schedule = LambdaLR(
            optimizer, lambda step: rate_factor(self.args, step, self.steps_per_epoch)
        )
        # By default, Lightning would move the schedule only once in each epoch.
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def build_optimizer(self, saved: dict[str, Any] | None = None) -> Optimizer:
        """The seam's optimizer, checked against the model and against a `saved` state."""
        optimizer = create_optimizer(self.model, self.args)
        if "initial_lr" in optimizer.param_groups[0]:
            raise plumbing.UsageError(
                "create_optimizer attaches a scheduler, which would never be stepped; "
                "put your schedule into the function rate_factor"
            )
        harness.adopt_optimizer(optimizer, self.model, self.args.lr, saved)
        return optimizer

    def on_train_start(self) -> None:
        """A resume with more epochs stretches the schedule, so its saved rate is out of date."""
        schedule = self.lr_schedulers()
        if isinstance(schedule, LambdaLR):
            for group, factor in zip(schedule.optimizer.param_groups, schedule.lr_lambdas):
                group["lr"] = group["initial_lr"] * factor(schedule.last_epoch)

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: Any = 0, gradient_clip_algorithm: Any = None
    ) -> None:
        """Lightning's own clipping refuses a fused optimizer in mixed precision."""
        if not gradient_clip_val:
            return
        scaler = getattr(self.trainer.precision_plugin, "scaler", None)
        if scaler and optimizer.defaults.get("fused"):  # Lightning unscales for the others
            scaler.unscale_(optimizer)
        if gradient_clip_algorithm == "value":
            nn.utils.clip_grad_value_(self.parameters(), gradient_clip_val)
        else:
            nn.utils.clip_grad_norm_(self.parameters(), gradient_clip_val)

    def on_validation_epoch_start(self) -> None:
        ranks.sync_buffers(self.model)
        self.predictions = Predictions(self.classes, self.device)

    def validation_step(self, batch: Batch) -> None:
        if len(batch.labels):  # an empty batch only keeps this rank in step with the others
            self.predictions.add(batch.indices, self(batch.images), batch.labels)

    def on_validation_epoch_end(self) -> None:
        self.scorecard = self.predictions.scorecard(ranks.gather)
        self.log("Validation_accuracy", self.scorecard.scores.top1, prog_bar=True, sync_dist=True)
        self.log("val_loss", self.scorecard.scores.loss, sync_dist=True)
