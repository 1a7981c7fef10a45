"""The data that needs no image folder: CIFAR-10, and random pixels. It runs on Python 3.8."""

from __future__ import annotations

import os
import zlib
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from PIL import Image
from torchvision.datasets import CIFAR10

from images import DataError

RECORD_BYTES = 1 + 3 * 32 * 32  # of the binary layout: a label, then red, green and blue
CIFAR_CLASSES = "airplane automobile bird cat deer dog frog horse ship truck"


class Cifar:
    """A split of CIFAR-10, or of any data in its binary layout."""

    def __init__(self, data_dir: Path, train: bool, transform: Callable) -> None:
        places = [data_dir / "cifar-10-batches-bin", data_dir]
        binary = [place for place in places if (place / "test_batch.bin").exists()]
        found = read_binary(binary[0], train) if binary else read_pickles(data_dir, train)
        self.pixels, self.targets, self.classes = found  # pixels: uint8 (N, 32, 32, 3)
        self.transform = transform
        self.checksum = f"{zlib.crc32(self.pixels.tobytes()):08x}"  # a resume compares it

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self.transform(Image.fromarray(self.pixels[index])), self.targets[index]


def read_binary(folder: Path, train: bool) -> tuple[np.ndarray, list[int], list[str]]:
    names = [f"data_batch_{n}.bin" for n in range(1, 6)] if train else ["test_batch.bin"]
    parts = [np.fromfile(folder / name, np.uint8) for name in names]
    for name, part in zip(names, parts):
        if part.size == 0 or part.size % RECORD_BYTES:
            raise DataError(f"{folder / name} is cut short, or is not a CIFAR-10 file")
    records, meta = np.concatenate(parts).reshape(-1, RECORD_BYTES), folder / "batches.meta.txt"
    lines = meta.read_text("utf-8-sig", "replace").splitlines() if meta.exists() else []
    classes = [line.strip() for line in lines if line.strip()] or CIFAR_CLASSES.split()
    if records[:, 0].max() >= len(classes):
        raise DataError(
            f"{folder} has the label {records[:, 0].max()}, but only {len(classes)} classes; "
            "list them all in batches.meta.txt"
        )
    pixels = records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    return pixels, records[:, 0].tolist(), classes


def read_pickles(data_dir: Path, train: bool) -> tuple[np.ndarray, list[int], list[str]]:
    """Read the pickled layout. torchvision downloads it, and verifies it before unpickling."""
    root = data_dir.parent if data_dir.name == CIFAR10.base_folder else data_dir
    folder = root / CIFAR10.base_folder
    has_images = any(any(root.glob(each)) for each in ("[Tt]rain*/*/*", "*/*.jpg", "*/*.png"))
    if has_images and not folder.exists():
        raise DataError(f"{root} holds image folders, not CIFAR-10; name it with --data")
    try:
        is_read_only = root.exists() and not os.access(root, os.W_OK)
        with nullcontext() if is_read_only else FileLock(root / ".lock"):  # one process downloads
            dataset = CIFAR10(root, train, download=not folder.exists())  # never overwrite files
    except (OSError, RuntimeError) as error:
        raise DataError(
            f"{root} has no intact copy of CIFAR-10: {str(error).partition('. ')[0]}.\n"
            f"Unpack {CIFAR10.url} there, or choose another --data-dir."
        ) from error
    return dataset.data, dataset.targets, dataset.classes


class Noise:
    """Random images, to time a run without a disk. With `repeat`, all are the same one."""

    def __init__(self, count: int, size: int, repeat: bool, transform: Callable) -> None:
        self.count, self.size, self.transform = count, size, transform
        self.classes = [str(label) for label in range(1000)]
        self.only = self.draw(0) if repeat else None

    def draw(self, index: int) -> Image.Image:
        shape = (self.size, self.size, 3)
        return Image.fromarray(np.random.default_rng(index).integers(256, size=shape, dtype="u1"))

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self.transform(self.only or self.draw(index)), index % len(self.classes)
