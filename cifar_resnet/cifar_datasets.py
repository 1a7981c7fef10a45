"""CIFAR-100, MNIST, Fashion-MNIST or your own images, in the form that CIFAR-10 has."""

from __future__ import annotations

import gzip
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps

from common.locking import directory_lock

from cifar_files import IMAGE_BYTES, Split, announce_download, load_cifar, read_files, unpickle
from plumbing import UsageError

TORCHVISION_NAMES = {"cifar100": "CIFAR100", "mnist": "MNIST", "fashion-mnist": "FashionMNIST"}
CIFAR100_PLACES = ("cifar-100-binary", "cifar-100-python")  # folders, or with .tar.gz, archives
GARMENTS = [
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
]


def load_dataset(name: str, data_dir: Path, training: bool = True) -> tuple[Split | None, Split]:
    """The training split, if it is wanted, and the test split. What is missing is downloaded."""
    data_dir = data_dir.expanduser()
    names = ["train", "test"] if training else ["test"]
    if name == "cifar10":
        splits = load_cifar(data_dir, *names)
    elif name == "cifar100":
        splits = _read_cifar100(_find(name, data_dir) or _download(name, data_dir), names)
    else:
        folder = _find(name, data_dir) or _download(name, data_dir)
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


def check_splits(train: Split | None, test: Split) -> None:
    """Refuse what create_datasets may return that would train quietly to nothing."""
    for split in (test,) if train is None else (train, test):
        if not isinstance(split, Split):
            raise UsageError("create_datasets must return two Splits; as_split makes one")
        images, labels, classes = split
        if images.dtype != torch.uint8 or images.shape != (len(labels), 3, 32, 32):
            raise UsageError("create_datasets must give a uint8 image of 3 x 32 x 32 per label")
        if classes != test.classes:
            raise UsageError("create_datasets gave the two splits different class names")
        in_range = len(labels) > 0 and 0 <= labels.min() <= labels.max() < len(classes)
        if labels.dtype != torch.int64 or not in_range:
            raise UsageError(f"create_datasets must give int64 labels from 0 to {len(classes) - 1}")


def _find(name: str, data_dir: Path) -> Path | None:
    if name == "cifar100":
        places = [
            data_dir / f"{place}{end}" for end in ("", ".tar.gz") for place in CIFAR100_PLACES
        ]
        found = [place for place in places if place.exists()]
        if any(path.is_file() for path in (data_dir, data_dir / "meta", data_dir / "test.bin")):
            found.append(data_dir)
    else:
        places = [data_dir / TORCHVISION_NAMES[name] / "raw", data_dir / name, data_dir]
        found = [place for place in places if any(place.glob("t10k-labels*"))]
    return found[0] if found else None


def _download(name: str, data_dir: Path) -> Path:
    from torchvision import datasets  # a slow import that a local copy does without

    title = TORCHVISION_NAMES[name]
    with directory_lock(data_dir):
        if not _find(name, data_dir):  # another process may have fetched it while this one waited
            announce_download(title, data_dir)
            try:
                getattr(datasets, title)(str(data_dir), download=True)
            except (OSError, RuntimeError) as error:
                cause = str(error).partition("\n")[0]
                raise OSError(
                    f"{title} is not in {data_dir}, and its download failed: {cause}\n"
                    "Point --data-dir at the publisher's files."
                ) from error
    return _find(name, data_dir) or data_dir


def _read_cifar100(source: Path, names: list[str]) -> list[Split]:
    """The 100 fine labels (Krizhevsky, 2009), from the binary layout or the Python one."""
    files = read_files(source, ["meta", "fine_label_names", *names])
    splits = []
    try:
        for name in names:
            if "meta" in files:
                classes = unpickle(source / "meta", files["meta"])["fine_label_names"]
                batch = unpickle(source / name, files.pop(name))
                pixels, labels = batch["data"], batch["fine_labels"]
            else:  # each record is a coarse label, a fine label and the pixels
                classes = files["fine_label_names.txt"].decode().split()
                records = np.frombuffer(files.pop(f"{name}.bin"), np.uint8)
                records = records.reshape(-1, 2 + IMAGE_BYTES)
                pixels, labels = records[:, 2:], records[:, 1]
            images = torch.tensor(pixels.reshape(len(labels), 3, 32, 32))
            splits.append(Split(images, torch.tensor(labels).long(), classes))
    except KeyError as error:
        raise ValueError(f"{source} is not a whole copy of CIFAR-100: it lacks {error}") from error
    except ValueError as error:
        raise ValueError(f"{source} holds a damaged file of CIFAR-100: {error}") from error
    return splits


def _read_mnist(folder: Path, split: str, classes: list[str]) -> Split:
    prefix = "train" if split == "train" else "t10k"
    images = _read_idx(folder, f"{prefix}-images", dimensions=3)  # (N, 28, 28)
    labels = _read_idx(folder, f"{prefix}-labels", dimensions=1)
    padded = F.pad(images, [2] * 4)
    return Split(padded[:, None].repeat(1, 3, 1, 1), labels.long(), classes)


def _read_idx(folder: Path, stem: str, dimensions: int) -> torch.Tensor:
    """An IDX file holds a type code, each size as a big-endian int32, and then the bytes."""
    paths = sorted(path for path in folder.glob(f"{stem}?idx*") if path.is_file())
    if not paths:
        raise FileNotFoundError(f"{folder} lacks {stem}-idx{dimensions}-ubyte; check --data-dir")
    content = paths[0].read_bytes()
    try:
        if paths[0].suffix == ".gz":
            content = gzip.decompress(content)
        shape = np.frombuffer(content, ">u4", count=dimensions, offset=4)
        return torch.tensor(
            np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)
        )
    except (EOFError, OSError, ValueError, zlib.error) as error:
        raise ValueError(f"{paths[0]} is cut short or not an IDX file; replace it") from error
