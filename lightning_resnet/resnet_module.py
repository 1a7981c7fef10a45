"""The LightningModule, which says what to compute. Lightning's Trainer runs the loop around it."""

from __future__ import annotations

import math
from argparse import Namespace
from itertools import count
from typing import Any

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR
from torchvision.transforms import v2

from common.accuracy import Row, Scorecard, ScoreMeter, score_batch
from common.meters import gather

import checkpoint
import flags
from data import seed_everything
from flags import UsageError
from model import ScaledResNet
from resnet_optim import OPTIMIZERS, optimizer_options, parameter_groups, rate_factor

# The seams: the functions that you edit to make this example yours. Training, resuming,
# --evaluate, predict.py and export.py all go through them. Those of the data are in data.py, and
# EDITS.md has worked examples.


def create_model(args: Namespace, num_classes: int) -> nn.Module:
    """Any module from normalised images (N, C, H, W) to logits (N, num_classes)."""
    norm = args.norm_type, args.norm_num_groups
    model = ScaledResNet(args.model, num_classes, *norm, args.stem, args.width)
    # Channels-last is faster, but on MPS PyTorch gets BatchNorm's gradients wrong in that layout.
    # On CUDA before 2.14 the same is true of padded average pooling, which a ResNet does not use.
    return model if args.device == "mps" else model.to(memory_format=torch.channels_last)


def create_optimizer(model: nn.Module, args: Namespace) -> Optimizer:
    """Any optimizer. Each group follows the schedule, and peaks at its own learning rate."""
    groups = parameter_groups(model, args.weight_decay)
    return OPTIMIZERS[args.optimizer](groups, **optimizer_options(args))


def compute_loss(logits: Tensor, labels: Tensor, args: Namespace) -> Tensor:
    """Return the batch's mean loss. Labels are (N,), or (N, classes) with mixup or CutMix."""
    return F.cross_entropy(logits, labels, label_smoothing=args.label_smoothing)


def to_probabilities(logits: Tensor) -> Tensor:
    """What predict.py and an exported model report, from logits (N, classes)."""
    return logits.softmax(1)


def extra_metrics(scorecard: Scorecard) -> dict[str, Any]:
    """More numbers for result.json. `scorecard.rows` has each validation image's prediction."""
    return {}


class Classifier(pl.LightningModule):
    """`settings` are flags, as in Classifier(classes, width=32). The rest take their defaults."""

    def __init__(self, classes: list[str], **settings: Any) -> None:
        super().__init__()
        self.classes, self.args = classes, flags.parse(checkpoint.without_retired(settings))
        self.save_hyperparameters({"classes": classes, **flags.to_save(self.args)})
        self.model = create_model(self.args, len(classes))
        if not self.model.training:  # some libraries use eval mode, which Lightning would keep
            self.model.train()
        strengths = {v2.MixUp: self.args.mixup_alpha, v2.CutMix: self.args.cutmix_alpha}
        mixers = [kind(alpha=a, num_classes=len(classes)) for kind, a in strengths.items() if a]
        self.mix = v2.RandomChoice(mixers) if mixers else None
        self.steps_per_epoch, self.total_steps = 1, math.inf  # until training starts
        self.train_meter = ScoreMeter("cpu")  # this process's sums, over the epoch so far
        self.rows: list[Row] | None = None  # this process's predictions, during a validation
        self.scorecard: Scorecard | None = None  # the scores of all processes, until the next step

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images)

    def training_step(self, batch: Any) -> Tensor:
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
        def factor(step: int) -> float:
            return rate_factor(self.args, step, self.steps_per_epoch, self.total_steps)

        optimizer = create_optimizer(self.model, self.args)
        schedule = LambdaLR(optimizer, factor)
        # By default, Lightning would step the scheduler only once per epoch.
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def on_train_start(self) -> None:
        """Fit the schedule to the length of the run, which a resume may have raised."""
        trainer, schedule = self.trainer, self.lr_schedulers()
        batches = trainer.num_training_batches
        self.steps_per_epoch = math.ceil(batches / trainer.accumulate_grad_batches)
        self.total_steps = trainer.estimated_stepping_batches
        if isinstance(schedule, LambdaLR):
            for group, factor in zip(schedule.optimizer.param_groups, schedule.lr_lambdas):
                group["lr"] = group["initial_lr"] * factor(schedule.last_epoch)
        self.train_meter = ScoreMeter(self.device)

    def on_train_epoch_start(self) -> None:
        self.train_meter = ScoreMeter(self.device)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        # Seed dropout and mixup. The final 1 makes these seeds differ from the augmentation's.
        seed_everything(self.args.seed, self.current_epoch, batch_idx, self.global_rank, 1)
        self.scorecard = None

    def on_validation_epoch_start(self) -> None:
        self.rows = []

    def validation_step(self, batch: Any) -> None:
        """Validate in fp32, to match predict.py and because fp16 can overflow early in training."""
        images, labels, *indices = batch
        with torch.autocast(self.device.type, enabled=False):
            logits = self(images)
        assert self.rows is not None
        replicas = self.trainer.world_size  # a loader of your own may give no indices
        own_numbers = count(len(self.rows) * replicas + self.global_rank, replicas)
        self.rows += score_batch(indices[0].tolist() if indices else own_numbers, logits, labels)

    def on_validation_epoch_end(self) -> None:
        # Lightning repeats some images so that all processes get the same number. Keying the rows
        # by the image's index counts each image once.
        by_image = {row.image: row for part in gather(self.rows) for row in part or []}
        self.rows, self.scorecard = None, Scorecard(self.classes, by_image.values())
        if not math.isfinite(self.scorecard.scores.loss):
            raise UsageError("the validation loss is not finite: the weights diverged; lower --lr")
        self.log_dict(self.scorecard.metrics, sync_dist=True)
        self.log("Validation_accuracy", self.scorecard.scores.top1, prog_bar=True, sync_dist=True)

    def on_save_checkpoint(self, content: dict[str, Any]) -> None:
        checkpoint.add_description(content, self)

    def on_load_checkpoint(self, content: dict[str, Any]) -> None:
        checkpoint.check_outputs(content, self)
