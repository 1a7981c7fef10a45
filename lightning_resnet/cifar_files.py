"""Find, download and read CIFAR-10 and CIFAR-100 (Krizhevsky, 2009), as pickles or binary files.

torchvision downloads them. Its reader is not used, since it takes only the publisher's very
pickles, and so no subset, binary copy or data of your own.

This is a shared file: it is the same in every example that has it, and runs on Python 3.8.
"""

from __future__ import annotations

import http.client
import io
import pickle
import tarfile
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from common.locking import directory_lock

HOST = "https://www.cs.toronto.edu/~kriz"
IMAGE_BYTES = 3 * 32 * 32
CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]


class BadFileError(ValueError):
    """A fault in the data's files. It ends the program with its message, and no traceback."""

    is_usage_error = True


class Split(NamedTuple):
    images: Tensor  # (N, 3, 32, 32) uint8
    labels: Tensor  # (N,) int64
    classes: list[str]

    def to(self, device: torch.device) -> Split:
        return Split(self.images.to(device), self.labels.to(device), self.classes)

    def digest(self) -> str:
        """Changes with any pixel, label or class name, so that a resume can notice."""
        checksum = zlib.crc32(repr(self.classes).encode())
        for tensor in (self.labels, self.images):
            checksum = zlib.crc32(tensor.contiguous().numpy().data, checksum)
        return f"{checksum:08x}"


class Edition(NamedTuple):
    name: str
    md5: str  # of the archive of pickles
    folders: tuple[str, str]  # what the two archives unpack to
    batches: dict[str, list[str]]  # each split's files; the binary ones end in .bin
    label_bytes: int  # before each image in a binary file; the last one is the class
    class_files: tuple[str, str]  # the class names, as text and as a pickle
    key: str  # how a pickle's keys for the labels and their names begin


CIFAR10 = Edition(
    name="cifar-10",
    md5="c58f30108f718f92721af3b95e74349a",
    folders=("cifar-10-batches-bin", "cifar-10-batches-py"),
    batches={"train": [f"data_batch_{n}" for n in range(1, 6)], "test": ["test_batch"]},
    label_bytes=1,
    class_files=("batches.meta.txt", "batches.meta"),
    key="label",
)
CIFAR100 = Edition(
    name="cifar-100",
    md5="eb9058c3a382ffc7106e4002c42a8d85",
    folders=("cifar-100-binary", "cifar-100-python"),
    batches={"train": ["train"], "test": ["test"]},
    label_bytes=2,
    class_files=("fine_label_names.txt", "meta"),
    key="fine_label",
)


def load_cifar(data_dir: Path, *splits: str, edition: Edition = CIFAR10) -> list[Split]:
    """Read the named splits ("train", "test"), after a download if `data_dir` lacks them."""
    data_dir = data_dir.expanduser()
    source = find_or_download(
        edition.name.upper(),
        data_dir,
        find=lambda: _find(data_dir, edition),
        download=lambda: _download(data_dir, edition),
        advice=f"Save {HOST}/{edition.name}-python.tar.gz there, or point --data-dir at a copy.",
    )
    stems = [stem for split in splits for stem in edition.batches[split]]
    files = _read_files(source, [*edition.class_files, *stems, *(f"{s}.bin" for s in stems)])
    classes = _class_names(source, files, edition)
    loaded = []
    for split in splits:
        stems = edition.batches[split]
        batches = [_read_batch(source / stem, files, edition, len(classes)) for stem in stems]
        pixels, labels = (torch.from_numpy(np.concatenate(part)) for part in zip(*batches))
        loaded.append(Split(pixels.view(-1, 3, 32, 32), labels, classes))
    return loaded


def find_or_download(
    title: str,
    data_dir: Path,
    find: Callable[[], Path | None],
    download: Callable[[], object],
    advice: str,
) -> Path:
    """Where the data set lies. If several processes miss it, one downloads and the others wait."""
    if found := find():
        return found
    image_patterns = ("[Tt]rain*/*/*", "*/*.jpg", "*/*.JPEG", "*/*.png")
    if any(any(data_dir.glob(pattern)) for pattern in image_patterns):
        raise BadFileError(
            f"{data_dir} holds image folders, not {title}.\n"
            f"Train on those with imagenet_elastic, or name another folder to download {title}."
        )
    try:
        with directory_lock(data_dir):
            if not find():
                others = sorted(path.name for path in data_dir.glob("[!.]*"))[:3]
                holding = f", which holds other data ({', '.join(others)})" if others else ""
                print(f"note: downloading {title} into {data_dir}{holding}", flush=True)
                download()
    except (OSError, RuntimeError, http.client.HTTPException) as error:
        cause = " ".join(str(error).split())[:200]
        raise OSError(
            f"{title} is not in {data_dir}, and its download failed: {cause}\n{advice}"
        ) from error
    return find() or data_dir


def _find(data_dir: Path, edition: Edition) -> Path | None:
    """The data set's folder or archive, which is `data_dir` or lies in it."""
    stems = [stem for stems in edition.batches.values() for stem in stems]
    for folder in [*(data_dir / name for name in edition.folders), data_dir]:
        if any((folder / f"{stem}{end}").is_file() for stem in stems for end in ("", ".bin")):
            return folder
    archives = [data_dir / f"{edition.name}-{layout}.tar.gz" for layout in ("binary", "python")]
    return next((path for path in [data_dir, *archives] if path.is_file()), None)


def _download(data_dir: Path, edition: Edition) -> None:
    from torchvision.datasets.utils import download_url  # slow, and a local copy does without

    name = f"{edition.name}-python.tar.gz"
    with tempfile.TemporaryDirectory(prefix=".", dir=data_dir) as folder:  # until it is whole
        download_url(f"{HOST}/{name}", folder, md5=edition.md5)
        Path(folder, name).replace(data_dir / name)


def _read_files(source: Path, names: list[str]) -> dict[str, bytes]:
    """Those of `names` that a folder or an archive has. An archive is never unpacked to disk."""
    if source.is_dir():
        return {name: (source / name).read_bytes() for name in names if (source / name).is_file()}
    files = {}
    try:
        with tarfile.open(source) as archive:
            for member in archive:
                name = PurePosixPath(member.name).name
                if name in names and (file := archive.extractfile(member)):
                    files[name] = file.read()
    except (tarfile.TarError, EOFError, zlib.error, OSError) as error:
        raise BadFileError(f"{source} is not a whole CIFAR archive; replace it") from error
    return files


def _class_names(source: Path, files: dict[str, bytes], edition: Edition) -> list[str]:
    text, pickled = edition.class_files
    lines = files.get(text, b"").decode("utf-8-sig", "replace").splitlines()
    names = [line.strip() for line in lines if line.strip()]
    if not names and pickled in files:
        meta = _unpickle(source / pickled, files[pickled])
        names = [_text(name) for name in meta.get(f"{edition.key}_names", [])]
    if not names and edition is CIFAR100:
        raise BadFileError(f"{source} lacks the class names, {text} or {pickled}")
    return names or CLASSES


def _read_batch(
    path: Path, files: dict[str, bytes], edition: Edition, classes: int
) -> tuple[np.ndarray, np.ndarray]:
    """One batch file as pixels (N, 3072) and labels (N,)."""
    if f"{path.name}.bin" in files:
        path = path.with_suffix(".bin")
        raw, size = np.frombuffer(files.pop(path.name), np.uint8), edition.label_bytes + IMAGE_BYTES
        if raw.size == 0 or raw.size % size:
            raise BadFileError(f"{path} is truncated: it is not made of {size:,}-byte records")
        records = raw.reshape(-1, size)
        pixels, labels = records[:, edition.label_bytes :], records[:, edition.label_bytes - 1]
    elif path.name in files:
        batch = _unpickle(path, files.pop(path.name))
        pixels, labels = np.asarray(batch.get("data")), np.asarray(batch.get(f"{edition.key}s"))
        whole = labels.dtype.kind in "iu" and pixels.dtype == np.uint8
        if not (whole and labels.size and pixels.shape == (*labels.shape, IMAGE_BYTES)):
            raise BadFileError(f"{path} does not hold a label and 3,072 bytes for each image")
    else:
        raise FileNotFoundError(f"there is no {path} or {path.name}.bin; check --data-dir")
    wrong = np.flatnonzero((labels < 0) | (labels >= classes))
    if wrong.size:
        raise BadFileError(
            f"{path}: record {wrong[0]} has label {labels[wrong[0]]}, outside 0 to {classes - 1}"
        )
    return pixels, labels.astype(np.int64)


class _ArrayUnpickler(pickle.Unpickler):
    """Builds NumPy arrays and plain values. An ordinary unpickler runs any code in the file."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in {("_codecs", "encode"), ("numpy", "ndarray"), ("numpy", "dtype")}:
            return super().find_class(module, name)
        if module.startswith(("numpy.core.", "numpy._core.")):
            # NumPy 2 moved these builders, so ask the installed version for its own.
            samples = [(np.empty(1), 2), (np.empty(1), 5), (np.int64(0), 2)]
            for sample, protocol in samples:
                builder: Any = sample.__reduce_ex__(protocol)[0]
                if builder.__name__ == name:
                    return builder
        raise pickle.UnpicklingError(f"it asks for {module}.{name}")


def _unpickle(path: Path, content: bytes) -> dict[str, Any]:
    try:
        # The publisher's pickles come from Python 2; latin-1 keeps their bytes as they are.
        entries = _ArrayUnpickler(io.BytesIO(content), encoding="latin1").load()
        return {_text(key): value for key, value in entries.items()}
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise BadFileError(f"{path} is truncated or not a CIFAR file ({error})") from error


def _text(value: str | bytes) -> str:
    return value.decode("latin1") if isinstance(value, bytes) else value
