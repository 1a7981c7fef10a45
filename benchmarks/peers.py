"""Train on DIR/train with another library's default recipe, and print the top-1 on DIR/val.

python -m benchmarks.peers fastai DIR --weights resnet18.a1_in1k --image-size 112 --epochs 10
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

import timm
import timm.optim
import timm.scheduler
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

BATCH = 32


def pretrained(args: argparse.Namespace, num_classes: int) -> tuple[nn.Module, dict]:
    """The model, and timm's description of its input at the chosen size."""
    fixed_size = timm.get_pretrained_cfg(args.weights).fixed_input_size  # type: ignore[union-attr]
    options = {"img_size": args.image_size} if fixed_size else {}
    model = timm.create_model(args.weights, pretrained=True, num_classes=num_classes, **options)
    config = timm.data.resolve_data_config({"img_size": args.image_size}, model=model)
    return model.to(memory_format=torch.channels_last), config


@torch.no_grad()
def outputs(model: nn.Module, folder: Path, config: dict) -> tuple[Tensor, Tensor]:
    images = ImageFolder(folder, timm.data.create_transform(**config))
    batches = [model.eval()(batch) for batch, _ in DataLoader(images, BATCH)]
    return torch.cat(batches), torch.tensor(images.targets)


def probe(args: argparse.Namespace) -> float:
    """No fine-tuning: cross-validated logistic regression on the frozen features."""
    from sklearn.linear_model import LogisticRegressionCV
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    model, config = pretrained(args, num_classes=0)
    head = make_pipeline(StandardScaler(), LogisticRegressionCV(Cs=[0.003, 0.03, 0.3], cv=3))
    head.fit(*outputs(model, args.data / "train", config))
    return head.score(*outputs(model, args.data / "val", config))


def timms_recipe(args: argparse.Namespace) -> float:
    """The defaults of timm's train.py at our batch size, but with a half-epoch warm-up."""
    train = ImageFolder(args.data / "train")
    model, config = pretrained(args, len(train.classes))
    augmentation: dict = {"is_training": True, "color_jitter": 0.4, "interpolation": "random"}
    train.transform = timm.data.create_transform(**config | augmentation)
    loader = DataLoader(train, BATCH, shuffle=True, drop_last=True)
    optimizer = timm.optim.create_optimizer_v2(model, "sgd", 0.1 * BATCH / 256, 2e-5, 0.9)
    scheduler, _ = timm.scheduler.create_scheduler_v2(
        optimizer,
        "cosine",
        num_epochs=args.epochs,
        warmup_epochs=0.5,  # type: ignore[arg-type]
        step_on_epochs=False,
        updates_per_epoch=len(loader),
    )
    for epoch in range(args.epochs):
        for step, (images, labels) in enumerate(loader, epoch * len(loader) + 1):
            optimizer.zero_grad()
            F.cross_entropy(model(images), labels, label_smoothing=0.1).backward()
            optimizer.step()
            scheduler.step_update(step)
    logits, labels = outputs(model, args.data / "val", config)
    return (logits.argmax(1) == labels).float().mean().item()


def fastais_recipe(args: argparse.Namespace) -> float:
    """`fine_tune`: an epoch of the head alone, then the rest, with fastai's usual augmentation."""
    from fastai.vision import all as fastai

    loaders = fastai.ImageDataLoaders.from_folder(
        args.data,
        valid="val",
        bs=BATCH,
        item_tfms=fastai.Resize(args.image_size),
        batch_tfms=fastai.aug_transforms(),
        num_workers=0,
        device="cpu",
    )
    learner = fastai.vision_learner(loaders, args.weights, metrics=fastai.accuracy)
    with learner.no_bar():
        learner.fine_tune(args.epochs - 1)
    return float(learner.recorder.values[-1][-1])


PEERS = {"probe": probe, "timm": timms_recipe, "fastai": fastais_recipe}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    flag = parser.add_argument
    flag("peer", choices=PEERS, help="the method to train with")
    flag("data", type=Path, metavar="DIR", help="an image folder with train/ and val/")
    flag("--weights", required=True, help="timm's name for the pretrained weights")
    flag("--image-size", type=int, required=True, help="the input size in pixels")
    flag("--epochs", type=int, default=10, help="the epochs to train for (default: 10)")
    flag("--seed", type=int, default=0, help="PyTorch's random seed (default: 0)")
    args = parser.parse_args(argv)
    torch.manual_seed(args.seed)
    print(json.dumps({"top1": 100 * PEERS[args.peer](args)}))


if __name__ == "__main__":
    main()
