"""The data sets, which are held whole on the device as uint8, and each epoch's batches.

A batch is cut out and augmented in a few tensor operations, so no DataLoader is needed.
"""

from __future__ import annotations

import gzip
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor

from cifar_files import CIFAR10, CIFAR100, Split, find_or_download, load_cifar
from flags import Config
from plumbing import UsageError

SMALL_SIZE = 24  # px; 56% of the work of a full-sized image
GARMENTS = [
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
]

# Reading


def load_dataset(name: str, data_dir: Path, training: bool = True) -> tuple[Split | None, Split]:
    """The training split, if it is wanted, and the test split. What is missing is downloaded."""
    names = ["train", "test"] if training else ["test"]
    if name.startswith("cifar"):
        splits = load_cifar(data_dir, *names, edition=CIFAR10 if name == "cifar10" else CIFAR100)
    else:
        folder = _mnist_folder(name, data_dir.expanduser())
        classes = list("0123456789") if name == "mnist" else GARMENTS
        splits = [_read_mnist(folder, split, classes) for split in names]
    return (splits[0] if training else None), splits[-1]


def as_split(samples: Iterable[tuple[Image.Image, int]], classes: Sequence[str]) -> Split:
    """Hold (PIL image, label) pairs, such as an ImageFolder's, as their centres at 32 px."""
    images, labels = [], []
    for image, label in samples:
        images.append(np.asarray(ImageOps.fit(image.convert("RGB"), (32, 32))))
        labels.append(label)
    pixels = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)
    return Split(pixels, torch.tensor(labels), list(classes))


def _mnist_folder(name: str, data_dir: Path) -> Path:
    title = "MNIST" if name == "mnist" else "FashionMNIST"
    places = [data_dir / title / "raw", data_dir / name, data_dir]  # the first is torchvision's

    def find() -> Path | None:
        return next((place for place in places if any(place.glob("t10k-labels*"))), None)

    def download() -> None:
        from torchvision import datasets  # slow, and a local copy does without

        getattr(datasets, title)(str(data_dir), download=True)

    advice = "Point --data-dir at the publisher's four files."
    return find_or_download(title, data_dir, find, download, advice)


def _read_mnist(folder: Path, split: str, classes: list[str]) -> Split:
    prefix = "train" if split == "train" else "t10k"
    images = _read_idx(folder, f"{prefix}-images", dimensions=3)  # (N, 28, 28)
    labels = _read_idx(folder, f"{prefix}-labels", dimensions=1)
    padded = F.pad(images, [2] * 4)
    return Split(padded[:, None].repeat(1, 3, 1, 1), labels.long(), classes)


def _read_idx(folder: Path, stem: str, dimensions: int) -> Tensor:
    """An IDX file holds a type code, each size as a big-endian int32, and then the bytes."""
    paths = sorted(path for path in folder.glob(f"{stem}?idx*") if path.is_file())
    if not paths:
        raise FileNotFoundError(f"{folder} lacks {stem}-idx{dimensions}-ubyte; check --data-dir")
    content = paths[0].read_bytes()
    try:
        if paths[0].suffix == ".gz":
            content = gzip.decompress(content)
        shape = np.frombuffer(content, ">u4", count=dimensions, offset=4)
        values = np.frombuffer(content, np.uint8, offset=4 + shape.nbytes)
        return torch.tensor(values.reshape(shape))
    except (EOFError, OSError, ValueError, zlib.error) as error:
        raise UsageError(f"{paths[0]} is cut short or not an IDX file; replace it") from error


class Data:
    """What create_datasets gave, checked and on the device."""

    def __init__(
        self, splits: tuple[Split | None, Split], args: Config, device: torch.device
    ) -> None:
        train, test = splits
        if train is None:  # under --evaluate
            train = test
        for split in (test, train):
            _check_split(split, test)
        self.device, self.classes, self.digest = device, test.classes, train.digest()
        self.val_digest = test.digest()
        self.train, self.test = train.to(device), test.to(device)
        self.sample = normalise(self.test.images[:1])  # for trying the model out
        # The few images beyond the last whole batch are different ones in each epoch.
        at_once = args.global_batch_size * args.device_iterations  # only an IPU takes several steps
        self.steps_per_epoch = len(train.labels) // at_once * args.device_iterations
        if not args.evaluate and self.steps_per_epoch == 0:
            raise UsageError(
                f"a step of {at_once:,} images is larger than the "
                f"{len(train.labels):,} training images; lower --batch-size"
            )
        if not args.evaluate and args.global_batch_size < 2 * args.num_replicas:
            raise UsageError("BatchNorm needs two images or more per replica; raise --batch-size")

    def validation_chunks(self, rank: int, world_size: int) -> tuple[Tensor, ...]:
        """This rank's batches of test images, as indices. None is padded, and none left out.

        The ranks take whole chunks. An image then has the same neighbours at any number of ranks,
        so that not even rounding can change a score.
        """
        size = 100 if self.device.type == "cpu" else 1000  # 100 images fit a CPU's cache
        chunks = torch.arange(len(self.test.labels), device=self.device).split(size)
        return chunks[rank::world_size]


def _check_split(split: Split, test: Split) -> None:
    if not isinstance(split, Split):
        raise UsageError("create_datasets must return two Splits; as_split in data.py makes one")
    images, labels, classes = split
    if images.dtype != torch.uint8 or images.shape != (len(labels), 3, 32, 32):
        raise UsageError("create_datasets must give a uint8 image of 3 x 32 x 32 per label")
    if classes != test.classes:
        raise UsageError("create_datasets gave the two splits different class names")
    in_range = len(labels) > 0 and 0 <= labels.min() <= labels.max() < len(classes)
    if labels.dtype != torch.int64 or not in_range:
        raise UsageError(
            f"create_datasets must give class indices as labels: int64, 0 to {len(classes) - 1}"
        )


# Batches


class Batch(NamedTuple):
    images: Tensor  # (N, 3, 32, 32) uint8
    labels: Tensor  # (N,)
    flipped: Tensor  # (N,) whether this epoch mirrors the image
    corners: Tensor  # (N, 2) the top and left of this epoch's crop


class EpochPlan:
    """One epoch's order and augmentation, drawn at once from (seed, epoch).

    An image gets the same treatment whichever rank takes it and wherever a run resumed.
    """

    def __init__(self, data: Data, args: Config, epoch: int) -> None:
        self.data, self.size = data, args.global_batch_size
        count, device = len(data.train.labels), data.device
        draws = np.random.default_rng([args.seed, epoch])
        self.order = torch.tensor(draws.permutation(count), device=device)
        self.corners = torch.tensor(draws.integers(2 * args.shift + 1, size=(count, 2))).to(device)
        # Flips alternate: two epochs show both sides of an image, where coin tosses might not.
        first_side = np.random.default_rng(args.seed).integers(2, size=count)
        self.flipped = torch.tensor((first_side + epoch) % 2 == 1, device=device)

    def shard(self, step: int, rank: int, world_size: int) -> Tensor:
        """One rank's part of a step's global batch, as indices. Shards differ by one at most."""
        start = step % self.data.steps_per_epoch * self.size
        return self.order[start : start + self.size][rank::world_size]

    def batch(self, indices: Tensor) -> Batch:
        images, labels = self.data.train.images[indices], self.data.train.labels[indices]
        return Batch(images, labels, self.flipped[indices], self.corners[indices])


def normalise(images: Tensor) -> Tensor:
    """uint8 to floats from -1 to 1, in the memory layout that convolutions are fastest in."""
    return (images / 127.5 - 1).contiguous(memory_format=torch.channels_last)


def flip(images: Tensor, chosen: Tensor) -> Tensor:
    return torch.where(chosen.view(-1, 1, 1, 1), images.flip(3), images)


def shift(images: Tensor, corners: Tensor, margin: int) -> Tensor:
    """Pad by reflection, then crop each image at its own (top, left) corner."""
    padded = F.pad(images, [margin] * 4, mode="reflect")
    windows = padded.unfold(2, 32, 1).unfold(3, 32, 1)  # a view: (N, 3, top, left, 32, 32)
    each = torch.arange(len(images), device=images.device)
    tops, lefts = corners.T
    return windows[each, :, tops, lefts].contiguous(memory_format=torch.channels_last)


def shrink(images: Tensor) -> Tensor:
    return F.interpolate(images, SMALL_SIZE, mode="bilinear")
