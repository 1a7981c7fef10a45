"""Find or download a data set, and read all of it into memory as 32 x 32 RGB images.

torchvision reads MNIST's files and CIFAR's pickles. A pickle can run code, so torchvision opens
only those that match the publisher's checksums. CIFAR's binary layout is safe to read without that
check, so it is read here and may contain any images.
"""

from __future__ import annotations

import gzip
import tarfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from http.client import HTTPException
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from filelock import FileLock
from PIL import Image, ImageOps
from torch import Tensor

from flags import UsageError

CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]


class Source(NamedTuple):
    title: str  # the name of torchvision's Dataset class
    folder: str  # where in --data-dir torchvision keeps the files
    other_folder: str  # a second folder to look in; for CIFAR, that of the binary layout
    test_file: str  # if this file is directly in --data-dir, the data set is read from there


SOURCES = {
    "cifar10": Source("CIFAR10", "cifar-10-batches-py", "cifar-10-batches-bin", "test_batch"),
    "cifar100": Source("CIFAR100", "cifar-100-python", "cifar-100-binary", "test"),
    "mnist": Source("MNIST", "MNIST/raw", "mnist", "t10k-labels-idx1-ubyte"),
    "fashion-mnist": Source(
        "FashionMNIST", "FashionMNIST/raw", "fashion-mnist", "t10k-labels-idx1-ubyte"
    ),
}


class Split(NamedTuple):
    images: Tensor  # (N, 3, 32, 32) uint8
    labels: Tensor  # (N,) int64
    classes: list[str]

    def to(self, device: str) -> Split:
        return Split(self.images.contiguous().to(device), self.labels.to(device), self.classes)


def as_split(samples: Iterable[tuple[Image.Image, int]], classes: Sequence[str]) -> Split:
    """Make a Split from (PIL image, label) pairs. Images are centre-cropped and resized to 32."""
    images, labels = [], []
    for image, label in samples:
        images.append(np.asarray(ImageOps.fit(image.convert("RGB"), (32, 32))))
        labels.append(label)
    pixels = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)
    return Split(pixels, torch.tensor(labels), list(classes))


def load_dataset(name: str, data_dir: Path, training: bool = True) -> tuple[Split | None, Split]:
    """The training split (None unless `training`) and the test split, downloaded if missing."""
    source = SOURCES[name]
    place = find(source, data_dir) or download(source, data_dir)
    with unpacked(place) as folder:
        is_binary = source.title.startswith("CIFAR") and any(folder.glob("*.bin"))
        read = read_binary if is_binary else read_published
        return read(source, folder, True) if training else None, read(source, folder, False)


def find(source: Source, data_dir: Path) -> Path | None:
    """The data set's folder or archive: either `data_dir` itself or something inside it."""
    for folder in data_dir / source.other_folder, data_dir / source.folder:
        if any(file.is_file() for file in folder.glob("*")):
            return folder
    files = [data_dir / f"{source.test_file}{suffix}" for suffix in ("", ".bin", ".gz")]
    if any(file.is_file() for file in [data_dir, *files]):
        return data_dir
    stem = source.title.replace("CIFAR", "cifar-")
    archives = [data_dir / f"{stem}-{layout}.tar.gz" for layout in ("binary", "python")]
    return next(filter(Path.is_file, archives), None)


def download(source: Source, data_dir: Path) -> Path:
    """If several processes need the download, one does it while the others wait."""
    from torchvision import datasets  # a slow import, which the binary layout does not need

    image_patterns = ("[Tt]rain*/*/*", "*/*.jpg", "*/*.JPEG", "*/*.png")
    if any(any(data_dir.glob(pattern)) for pattern in image_patterns):
        raise UsageError(
            f"{data_dir} contains image folders, not {source.title}.\n"
            "Train on those with imagenet_elastic, or give another --data-dir for the download."
        )
    kind, folder = getattr(datasets, source.title), data_dir / source.folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        # Download to a temporary folder and rename it, so a failure leaves no incomplete files.
        with FileLock(data_dir / ".download"), TemporaryDirectory(dir=data_dir) as scratch:
            if not find(source, data_dir):
                print(f"note: downloading {source.title} into {data_dir}", flush=True)
                kind(scratch, download=True)
                Path(scratch, source.folder).rename(folder)
    except (OSError, RuntimeError, HTTPException) as error:
        cause = " ".join(str(error).split())[:200]
        files = getattr(kind, "url", "the publisher's four files")
        raise OSError(
            f"{source.title} is not in {data_dir}, and its download failed: {cause}\n"
            f"Save {files} there, or point --data-dir at a copy."
        ) from error
    return folder


@contextmanager
def unpacked(place: Path) -> Iterator[Path]:
    """The files' folder. Archives unpack to a temporary folder, as `place` may be read-only."""
    packed = list(place.glob("*-ubyte.gz"))
    if place.is_dir() and all(file.with_suffix("").exists() for file in packed):
        yield place
        return
    with TemporaryDirectory() as folder:
        try:
            for file in packed:
                Path(folder, file.stem).write_bytes(gzip.decompress(file.read_bytes()))
            if place.is_file():
                with tarfile.open(place) as archive:
                    for member in filter(tarfile.TarInfo.isfile, archive):
                        content: Any = archive.extractfile(member)
                        Path(folder, Path(member.name).name).write_bytes(content.read())
            yield Path(folder)
        except (tarfile.TarError, gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise UsageError(f"{place} is cut short or damaged; replace it") from error
        except (UsageError, FileNotFoundError) as error:  # name the archive, not the temporary copy
            raise UsageError(str(error).replace(folder, str(place))) from error


def read_published(source: Source, folder: Path, train: bool) -> Split:
    from torchvision import datasets

    kind: Any = getattr(datasets, source.title)

    class InFolder(kind):  # torchvision would look in a subfolder
        base_folder = raw_folder = str(folder.resolve())

    try:
        dataset = InFolder(folder, train)
    except (AssertionError, RuntimeError, ValueError) as error:
        raise UsageError(
            f"the {source.title} files in {folder} are incomplete or differ from the publisher's.\n"
            "Download them again. For your own images, use CIFAR's binary layout or see EDITS.md."
        ) from error
    images = torch.as_tensor(dataset.data)
    if images.ndim == 3:  # MNIST's are grey, and 28 px wide
        images = F.pad(images, [2] * 4)[..., None].expand(-1, -1, -1, 3)
    classes = [name.partition(" - ")[0] for name in dataset.classes]  # MNIST has "0 - zero"
    return Split(images.permute(0, 3, 1, 2), torch.as_tensor(dataset.targets), classes)


def read_binary(source: Source, folder: Path, train: bool) -> Split:
    """A record is a label and 3,072 pixel values. In CIFAR-100, a coarse label comes first."""
    if source.title == "CIFAR10":
        stems = [f"data_batch_{n}" for n in range(1, 6)] if train else ["test_batch"]
        size, names = 3073, folder / "batches.meta.txt"
    else:
        stems = ["train" if train else "test"]
        size, names = 3074, folder / "fine_label_names.txt"
    classes = CLASSES
    if names.exists() or source.title != "CIFAR10":
        lines = names.read_text("utf-8-sig", "replace").splitlines()
        classes = [line.strip() for line in lines if line.strip()]

    parts = []
    for path in (folder / f"{stem}.bin" for stem in stems):
        content = np.fromfile(path, np.uint8)
        if content.size == 0 or content.size % size:
            raise UsageError(
                f"{path} is empty or truncated: it must consist of {size:,}-byte records. "
                "Replace it with an intact copy."
            )
        parts.append(content.reshape(-1, size))
        if (label := parts[-1][:, -3073].max()) >= len(classes):
            raise UsageError(
                f"{path} has label {label}, but labels must be from 0 to {len(classes) - 1}"
            )
    images = torch.from_numpy(np.concatenate([part[:, -3072:] for part in parts]))
    labels = torch.from_numpy(np.concatenate([part[:, -3073] for part in parts]))
    return Split(images.view(-1, 3, 32, 32), labels.long(), classes)
