"""The image folder as two Datasets, and a wrapper that lets any other Dataset resume exactly."""

from __future__ import annotations

import hashlib
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset, TensorDataset
from torchvision.datasets import DatasetFolder

from elastic_flags import Config
from image_folder import BAD, PictureDataset, Scanner, mix_seeds
from plumbing import UsageError

Datasets = tuple[Dataset | None, Dataset, Sequence[str]]  # training, validation, class names
Key = int | tuple[int, int]  # an index, or in training (epoch, index)


def read_image_folder(args: Config) -> Datasets:
    """--evaluate gets no training set, and labels that follow the checkpoint's class names."""
    run_folder = None if args.evaluate else args.output
    scanner = Scanner(args.data, args.skip_bad_pictures, print, args.val_fraction, run_folder)
    train = None
    if args.evaluate:
        classes = args.saved_classes or scanner.class_names()
    else:
        files, classes = scanner.train()
        train = FolderDataset(files, args.preprocessing.train_transform(), args.seed)
    val = FolderDataset(scanner.val(classes), args.preprocessing.val_transform())
    val.skipped = scanner.skipped
    if args.evaluate:
        scanner.warn_if_trained_on(args.saved_digest)
    return train, val, classes


class FolderDataset(PictureDataset):
    """One split of the image folder. OwnDataset has the same methods."""

    skipped: Sequence[str] = ()  # why the listing left images out
    blank: Tensor  # a black image

    def __getitem__(self, key: Key) -> tuple[Tensor, int, str]:
        if not isinstance(key, tuple):  # inside a Subset, say, which passes no epoch on
            key = (int(torch.randint(2**31, ())), key)
        return super().__getitem__(key)

    def labels(self) -> np.ndarray:
        return self.pictures.labels.numpy()

    def digest(self) -> str | None:
        return self.pictures.digest()

    def path(self, index: int) -> Path:
        return self.pictures.path(index)


class OwnDataset(Dataset):
    """Any map-style Dataset of (image, label), with its random draws seeded by epoch and index.

    It gives (image, label, problem), as a FolderDataset does.
    """

    skipped: Sequence[str] = ()

    def __init__(self, dataset: Any, seed: int, num_classes: int) -> None:
        if not hasattr(dataset, "__len__") or isinstance(dataset, IterableDataset):
            raise UsageError("create_datasets must return map-style Datasets, which have a length")
        if len(dataset) == 0:
            raise UsageError("create_datasets returned an empty Dataset")
        self.dataset, self.seed, self.num_classes = dataset, seed, num_classes
        self.files = dataset.samples if isinstance(dataset, DatasetFolder) else []
        self.blank = _blank_like(self._sample(0, 0))

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, key: Key) -> tuple[Tensor, int, str]:
        epoch, index = key if isinstance(key, tuple) else (0, key)
        image, label, *problem = self._sample(epoch, index)
        where = f"sample {index} of create_datasets"
        if problem and label == BAD:  # from a FolderDataset within
            return self.blank, BAD, problem[0]
        if image.shape != self.blank.shape:
            return self.blank, BAD, f"{where} is not of the first's shape, {list(self.blank.shape)}"
        if label != int(label) or not 0 <= label < self.num_classes:
            return self.blank, BAD, f"{where} has the label {label}, of {self.num_classes} classes"
        return image, int(label), ""

    def _sample(self, epoch: int, index: int) -> Any:
        key = (epoch, index) if isinstance(self.dataset, PictureDataset) else index
        with _seeded(mix_seeds(self.seed, epoch, index)):
            return self.dataset[key]

    def labels(self) -> np.ndarray:
        """Those that the Dataset lists, unless it transforms them. Otherwise it is read once."""
        labels = _listed_labels(self.dataset)
        if labels is None or getattr(self.dataset, "target_transform", None):
            return np.array([self[index][1] for index in range(len(self))])
        return labels

    def digest(self) -> str | None:
        """Of the file names and labels, where the Dataset lists them."""
        labels = _listed_labels(self.dataset)
        if labels is None:
            return None
        names = [Path(path).name for path, _ in self.files]
        return hashlib.sha256(ascii([names, labels.tolist()]).encode()).hexdigest()

    def path(self, index: int) -> Path:
        return Path(self.files[index][0])


Split = FolderDataset | OwnDataset


def adopt(dataset: Any, args: Config, num_classes: int) -> Split:
    """Make one of create_datasets' Datasets ready for the loop."""
    if not isinstance(dataset, FolderDataset):
        return OwnDataset(dataset, args.seed, num_classes)
    dataset.blank = torch.zeros(3, args.image_size, args.image_size, dtype=torch.uint8)
    return dataset


def _listed_labels(dataset: Any) -> np.ndarray | None:
    """torchvision's Datasets and TensorDataset have their labels at hand."""
    labels = getattr(dataset, "targets", None)
    if isinstance(dataset, TensorDataset):
        labels = dataset.tensors[1].cpu()
    return np.asarray(labels) if labels is not None and len(labels) == len(dataset) else None


def _blank_like(sample: Any) -> Tensor:
    """A black image like the sample's, once that is known to be a tensor with a label."""
    has_problem = isinstance(sample, tuple) and len(sample) == 3 and isinstance(sample[2], str)
    if not isinstance(sample, (tuple, list)) or not (len(sample) == 2 or has_problem):
        raise UsageError("create_datasets must return Datasets of (image, label) pairs")
    image, label = sample[:2]
    if not isinstance(image, Tensor) or image.ndim != 3:
        raise UsageError("create_datasets: an image must be a (C, H, W) tensor, as ToTensor gives")
    if not image.is_floating_point() and (image.dtype != torch.uint8 or len(image) != 3):
        raise UsageError("create_datasets: an image must be normalised floats, or RGB in uint8")
    if isinstance(label, str) or np.size(np.asarray(label)) != 1:
        raise UsageError("create_datasets: a label must be one integer, the number of its class")
    return torch.zeros_like(image)


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seed the host's generators for a while. Without loader workers, the model shares them."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        np.random.seed(seed)
        random.seed(seed)
        yield
    random.setstate(python_state)
    np.random.set_state(numpy_state)
