"""Judging frozen features in one file: extract them once, then score a linear probe and k-NN.

python minimal.py DIR --image-size 56 --epochs 4

DIR holds train/<class>/ and val/<class>/. The first run fetches the backbone, DINOv2-small (88 MB):
a network that was trained without labels to turn an image into 384 numbers, its features.

The idea: a frozen backbone gives an image the same features in every epoch. So it runs once, and
both classifiers work on the table of features that it leaves. Both are too simple to learn much
themselves, which makes their accuracy a measure of the backbone.
"""

from __future__ import annotations

import argparse
import math
import os
from pathlib import Path

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # read when timm is imported

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

BACKBONE = "vit_small_patch14_dinov2.lvd142m"
PATCH = 14  # the backbone cuts an image into squares of this many pixels a side


def load_folders(root: Path, size: int) -> tuple[ImageFolder, ImageFolder]:
    """No augmentation: a random crop would need a new pass of the backbone in every epoch."""
    to_floats = [T.ToTensor(), T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]
    centre = [T.Resize(round(size * 8 / 7), T.InterpolationMode.BICUBIC), T.CenterCrop(size)]
    train_set = ImageFolder(root / "train", T.Compose(centre + to_floats))
    val_set = ImageFolder(root / "val", T.Compose(centre + to_floats))
    if unshared := set(train_set.classes) ^ set(val_set.classes):  # the labels would not line up
        raise ValueError(f"only one of train/ and val/ has the class {min(unshared)}")
    return train_set, val_set


def create_backbone(size: int) -> nn.Module:
    """timm fits the position embeddings to a size in its own way, so train.py's scores differ."""
    return timm.create_model(BACKBONE, pretrained=True, num_classes=0, img_size=size)


@torch.no_grad()
def extract(backbone: nn.Module, data: ImageFolder, device: str) -> tuple[Tensor, Tensor]:
    """Features (N, 384) and labels (N,). This is nearly all of the run's work."""
    print(f"extracting the features of {len(data)} images in {data.root}", flush=True)
    backbone.eval()
    features = [backbone(images.to(device)) for images, _ in DataLoader(data, batch_size=64)]
    return torch.cat(features), torch.tensor(data.targets, device=device)


def train_probe(features: Tensor, labels: Tensor, args: argparse.Namespace) -> nn.Module:
    """A linear probe is one linear layer, trained on frozen features."""
    probe = nn.Linear(features.shape[1], int(labels.max()) + 1, device=features.device)
    nn.init.zeros_(probe.weight)  # with no hidden layer, there is no symmetry to break
    optimizer = torch.optim.SGD(probe.parameters(), args.lr, momentum=0.9)
    total_steps = args.epochs * math.ceil(len(labels) / args.batch_size)

    step = 0
    for epoch in range(args.epochs):
        order = torch.randperm(len(labels), device=labels.device)
        for indices in order.split(args.batch_size):
            cosine = (1 + math.cos(math.pi * step / total_steps)) / 2
            optimizer.param_groups[0]["lr"] = args.lr * cosine
            loss = F.cross_entropy(probe(features[indices]), labels[indices])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
        print(f"epoch {epoch + 1}/{args.epochs}  loss {loss.item():.3f}", flush=True)
    return probe


def standardise(features: Tensor, train_features: Tensor) -> Tensor:
    """Give each feature mean 0 and deviation 1, so that one learning rate suits most data.

    The statistics are the training set's alone: nothing may be learnt from validation images.
    """
    return (features - train_features.mean(0)) / (train_features.std(0) + 1e-6)


def knn_votes(queries: Tensor, features: Tensor, labels: Tensor, k: int = 20) -> Tensor:
    """k nearest neighbours: the k training images most like a query vote for their own classes.

    Nothing is trained. The result is (queries, classes), to be read as the probe's logits are.
    """
    features = F.normalize(features)  # between unit vectors, a dot product is a cosine
    num_classes = int(labels.max()) + 1
    votes = []
    for chunk in F.normalize(queries).split(256):  # all pairs at once might not fit in memory
        cosines, neighbours = (chunk @ features.T).topk(min(k, len(features)))  # (chunk, k)
        weights = (cosines / 0.07).exp()  # DINO's temperature: a closer image counts far more
        tally = weights.new_zeros(len(chunk), num_classes)
        votes.append(tally.scatter_add(1, labels[neighbours], weights))
    return torch.cat(votes)


def accuracy(scores: Tensor, labels: Tensor) -> float:
    """Top-1 accuracy in percent: how often the class with the highest score is the right one."""
    hits = int((scores.argmax(1) == labels).sum())
    return 100 * hits / len(labels)


def main(argv: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(usage="%(prog)s DIR [options]", allow_abbrev=False)
    flag = parser.add_argument
    flag("data", type=Path, metavar="DIR", help="holds train/<class>/ and val/<class>/")
    flag("--image-size", type=int, default=224, help="side of the input, in pixels")
    flag("--epochs", type=int, default=20, help="the probe's passes over the training features")
    flag("--batch-size", type=int, default=32, help="the probe's images per step")
    flag("--lr", type=float, default=0.01, help="the probe's peak learning rate")
    args = parser.parse_args(argv)
    if not all(n > 0 for n in (args.image_size, args.epochs, args.batch_size, args.lr)):
        parser.error("--image-size, --epochs, --batch-size and --lr must be above 0")
    if args.image_size % PATCH:  # the pixels left over would be dropped
        parser.error(f"--image-size must be a multiple of {PATCH}, such as 56 or 224")
    try:
        train_set, val_set = load_folders(args.data, args.image_size)
    except (OSError, ValueError) as error:
        parser.error(f"cannot use {args.data}: {error}")

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        backbone = create_backbone(args.image_size).to(device)
        train_features, train_labels = extract(backbone, train_set, device)
        val_features, val_labels = extract(backbone, val_set, device)
    except OSError as error:  # a failed download, or an unreadable image
        parser.error(str(error))

    probe = train_probe(standardise(train_features, train_features), train_labels, args)
    top1 = accuracy(probe(standardise(val_features, train_features)), val_labels)
    knn_top1 = accuracy(knn_votes(val_features, train_features, train_labels), val_labels)
    print(f"k-NN scores {knn_top1:.2f}%, and the linear probe:")
    print(f"top-1 {top1:.2f}%")
    return {"top1": top1, "knn_top1": knn_top1}


if __name__ == "__main__":
    main()
