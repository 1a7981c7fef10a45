"""A modern recipe in one file: a ResNet as a textbook LightningModule.

python minimal.py DIR --image-size 32 --epochs 4

DIR holds train/<class>/ and val/<class>/. Each run leaves its metrics and its checkpoint in a new
folder under lightning_logs/.

The idea: the module says what to compute, and Lightning's Trainer runs the loop. Look for what is
missing here: zero_grad, backward, step, train and eval modes, no_grad, and moves to the device.
What remains is the recipe: augmentation, label smoothing, weight decay, warm-up and a cosine.
"""

from __future__ import annotations

import argparse
import math
from pathlib import Path

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.utilities.types import OptimizerLRSchedulerConfig
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision import transforms as T
from torchvision.datasets import ImageFolder
from torchvision.models.resnet import BasicBlock


def load_folders(root: Path, size: int) -> tuple[ImageFolder, ImageFolder]:
    to_floats = [T.ToTensor(), T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]
    augment = [T.RandomResizedCrop(size, scale=(0.5, 1)), T.RandomHorizontalFlip()]
    centre = [T.Resize(round(size * 8 / 7)), T.CenterCrop(size)]
    train_set = ImageFolder(root / "train", T.Compose(augment + to_floats))
    val_set = ImageFolder(root / "val", T.Compose(centre + to_floats))
    if unshared := set(train_set.classes) ^ set(val_set.classes):  # the labels would not line up
        raise ValueError(f"only one of train/ and val/ has the class {min(unshared)}")
    return train_set, val_set


def create_model(num_classes: int) -> nn.Module:
    """A ResNet small enough for a laptop. For photographs, return one of torchvision's instead."""
    layers = [nn.Conv2d(3, 32, 3, stride=2, padding=1, bias=False), nn.BatchNorm2d(32), nn.ReLU()]
    for inputs, outputs in [(32, 32), (32, 64), (64, 128)]:
        shortcut = nn.Conv2d(inputs, outputs, kernel_size=1, stride=2)
        layers.append(BasicBlock(inputs, outputs, stride=2, downsample=shortcut))
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, num_classes)]
    return nn.Sequential(*layers, *head)


class Classifier(pl.LightningModule):
    def __init__(self, classes: list[str], lr: float) -> None:
        super().__init__()
        self.save_hyperparameters()  # lets Classifier.load_from_checkpoint(path) rebuild it
        self.lr = lr
        self.model = create_model(len(classes))

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images)

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        images, labels = batch
        # Smoothing spreads a tenth of the target over all classes, against overconfidence.
        loss = F.cross_entropy(self(images), labels, label_smoothing=0.1)
        self.log("loss", loss, on_step=False, on_epoch=True, prog_bar=True)
        return loss

    def validation_step(self, batch: tuple[Tensor, Tensor]) -> None:
        images, labels = batch
        hits = self(images).argmax(1) == labels
        # Lightning weights each batch by its size, so a short last batch does not count extra.
        self.log("top1", 100 * hits.float().mean(), batch_size=len(labels), prog_bar=True)

    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        # Weight decay is for the weight matrices, not for biases or BatchNorm's scales.
        matrices = [parameter for parameter in self.parameters() if parameter.ndim > 1]
        vectors = [parameter for parameter in self.parameters() if parameter.ndim <= 1]
        groups: list[dict] = [{"params": matrices, "weight_decay": 5e-4}, {"params": vectors}]
        optimizer = torch.optim.SGD(groups, self.lr, momentum=0.9, nesterov=True)

        total_steps = int(self.trainer.estimated_stepping_batches)
        scheduler = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: warmup_cosine(step, total_steps)
        )
        # By default Lightning would advance the schedule only once in each epoch.
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }


def warmup_cosine(step: int, total_steps: int) -> float:
    """The fraction of the peak learning rate: a line up to 1, then half a cosine down to 0.

    The line, or warm-up, takes a tenth of the run. It keeps the steps small while the weights are
    random and the gradients are large.
    """
    warmup_steps = total_steps // 10
    if step < warmup_steps:
        return (step + 1) / warmup_steps
    progress = (step - warmup_steps) / (total_steps - warmup_steps)
    return (1 + math.cos(math.pi * progress)) / 2


def main(argv: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(usage="%(prog)s DIR [options]", allow_abbrev=False)
    flag = parser.add_argument
    flag("data", type=Path, metavar="DIR", help="holds train/<class>/ and val/<class>/")
    flag("--image-size", type=int, default=64, help="side of the input, in pixels")
    flag("--epochs", type=int, default=10, help="passes over the training set")
    flag("--batch-size", type=int, default=32, help="images per step")
    flag("--lr", type=float, default=0.05, help="peak learning rate")
    args = parser.parse_args(argv)
    if not all(n > 0 for n in (args.image_size, args.epochs, args.lr)):
        parser.error("--image-size, --epochs and --lr must be above 0")
    try:
        train_set, val_set = load_folders(args.data, args.image_size)
    except (OSError, ValueError) as error:
        parser.error(f"cannot use {args.data}: {error}")
    if not 2 <= args.batch_size <= len(train_set):  # BatchNorm needs two images
        parser.error(f"--batch-size must be from 2 to {len(train_set)}")

    pl.seed_everything(0, verbose=False)
    train_loader = DataLoader(train_set, args.batch_size, shuffle=True, drop_last=True)
    val_loader = DataLoader(val_set, args.batch_size)
    classifier = Classifier(train_set.classes, args.lr)
    trainer = pl.Trainer(
        max_epochs=args.epochs,
        # On several devices Lightning repeats validation images to give each device as many,
        # which changes the score. train.py counts each image once.
        devices=1,
        logger=CSVLogger("."),
        log_every_n_steps=1,
    )
    try:
        trainer.fit(classifier, train_loader, val_loader)
    except OSError as error:  # an unreadable image, or a full disk
        parser.error(str(error))

    top1 = trainer.callback_metrics["top1"].item()  # from the validation after the last epoch
    print(f"top-1 {top1:.2f}%")
    return {"top1": top1}


if __name__ == "__main__":
    main()
