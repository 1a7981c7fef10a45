"""Find, download and read CIFAR-10 (Krizhevsky, 2009), in either of the publisher's layouts."""

from __future__ import annotations

import hashlib
import http.client
import io
import pickle
import tarfile
import urllib.request
import zlib
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from common.locking import atomic_write, directory_lock  # copy common/ with this folder

URL = "https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz"
MD5 = "c58f30108f718f92721af3b95e74349a"
FOLDERS = ("cifar-10-batches-bin", "cifar-10-batches-py", ".")
ARCHIVES = ("cifar-10-binary.tar.gz", "cifar-10-python.tar.gz")
BATCHES = {"train": [f"data_batch_{n}" for n in range(1, 6)], "test": ["test_batch"]}
CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
IMAGE_BYTES = 3 * 32 * 32
PICTURE_BYTES = IMAGE_BYTES  # an older name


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


def load_cifar(data_dir: Path, *splits: str) -> list[Split]:
    """Read the named splits ("train", "test"), after a download if `data_dir` lacks them."""
    data_dir = data_dir.expanduser()
    source = _find(data_dir) or _download(data_dir)
    stems = ["batches", *(stem for split in splits for stem in BATCHES[split])]
    files = read_files(source, stems)
    classes = _class_names(source, files)
    loaded = []
    for split in splits:
        batches = [_read_batch(source, files, stem, len(classes)) for stem in BATCHES[split]]
        pixels, labels = (torch.from_numpy(np.concatenate(part)) for part in zip(*batches))
        loaded.append(Split(pixels.view(-1, 3, 32, 32), labels, classes))
    return loaded


def _find(data_dir: Path) -> Path | None:
    folders = [data_dir / name for name in FOLDERS]
    found = [path for path in folders if any(path.glob("*_batch*"))]
    found += [path for path in (data_dir, *map(data_dir.joinpath, ARCHIVES)) if path.is_file()]
    return found[0] if found else None


def announce_download(title: str, data_dir: Path) -> None:
    """A folder that holds other data may be the data that the user meant."""
    others = sorted(path.name for path in data_dir.glob("[!.]*"))
    split_folders = any(data_dir.glob("[Tt]rain*/*/*"))
    class_folders = any(any(data_dir.glob(f"*/*.{suffix}")) for suffix in ("jpg", "JPEG", "png"))
    if split_folders or class_folders:
        raise ValueError(
            f"{data_dir} holds image folders, not {title}.\n"
            f"Train on those with imagenet_elastic, or name another folder to download {title}."
        )
    holding = f", which holds other data ({', '.join(others[:3])})" if others else ""
    print(f"note: downloading {title} into {data_dir}{holding}", flush=True)


def _download(data_dir: Path) -> Path:
    archive = data_dir / URL.rpartition("/")[2]
    try:
        with directory_lock(data_dir):
            found = _find(data_dir)  # another process may have fetched it while this one waited
            if found:
                return found
            announce_download("CIFAR-10", data_dir)
            _fetch(archive)
    except (OSError, http.client.HTTPException) as error:
        raise OSError(
            f"CIFAR-10 is not in {data_dir}, and its download failed: {error}\n"
            f"Save {URL} as {archive}, or point --data-dir at a copy."
        ) from error
    return archive


def _fetch(archive: Path) -> None:
    digest = hashlib.md5()
    with urllib.request.urlopen(URL, timeout=30) as response, atomic_write(archive) as file:
        with tqdm(desc=archive.name, total=response.length, unit="B", unit_scale=True) as bar:
            while chunk := response.read(1 << 20):
                digest.update(chunk)
                bar.update(file.write(chunk))
        if digest.hexdigest() != MD5:
            raise OSError(f"its checksum is {digest.hexdigest()}, not {MD5}")


def read_files(source: Path, stems: list[str]) -> dict[str, bytes]:
    """The wanted files of a folder or an archive, by name. An archive is never unpacked to disk."""
    if source.is_dir():
        paths = [path for path in source.iterdir() if path.name.partition(".")[0] in stems]
        return {path.name: path.read_bytes() for path in paths if path.is_file()}
    files = {}
    try:
        with tarfile.open(source) as archive:
            for member in archive:
                name = PurePosixPath(member.name).name
                if name.partition(".")[0] in stems and (file := archive.extractfile(member)):
                    files[name] = file.read()
    except (tarfile.TarError, EOFError, zlib.error, OSError) as error:
        raise ValueError(f"{source} is not a whole CIFAR archive; replace it") from error
    return files


def _class_names(source: Path, files: dict[str, bytes]) -> list[str]:
    if "batches.meta.txt" in files:
        lines = files["batches.meta.txt"].decode("utf-8-sig", "replace").splitlines()
        return [line.strip() for line in lines if line.strip()] or CLASSES
    if "batches.meta" in files:
        meta = unpickle(source / "batches.meta", files["batches.meta"])
        return [_text(name) for name in meta.get("label_names", CLASSES)]
    return CLASSES


def _read_batch(
    source: Path, files: dict[str, bytes], stem: str, classes: int
) -> tuple[np.ndarray, np.ndarray]:
    """One batch file as pixels (N, 3072) and labels (N,)."""
    if f"{stem}.bin" in files:
        path = source / f"{stem}.bin"
        raw = np.frombuffer(files.pop(path.name), np.uint8)
        if raw.size == 0 or raw.size % (1 + IMAGE_BYTES):
            raise ValueError(f"{path} is truncated: {raw.size:,} bytes are not 3,073-byte records")
        records = raw.reshape(-1, 1 + IMAGE_BYTES)
        pixels, labels = records[:, 1:], records[:, 0]
    elif stem in files:
        path = source / stem
        batch = unpickle(path, files.pop(stem))
        pixels, labels = np.asarray(batch.get("data")), np.asarray(batch.get("labels"))
        whole = labels.dtype.kind in "iu" and pixels.dtype == np.uint8
        if not (whole and labels.size and pixels.shape == (*labels.shape, IMAGE_BYTES)):
            raise ValueError(f"{path} does not hold a label and 3,072 bytes for each image")
    else:
        raise FileNotFoundError(f"{source} lacks {stem}.bin or {stem}; check --data-dir")
    wrong = np.flatnonzero((labels < 0) | (labels >= classes))
    if wrong.size:
        raise ValueError(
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


def unpickle(path: Path, content: bytes) -> dict[str, Any]:
    try:
        # The publisher's pickles come from Python 2; latin-1 keeps their bytes as they are.
        entries = _ArrayUnpickler(io.BytesIO(content), encoding="latin1").load()
        return {_text(key): value for key, value in entries.items()}
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise ValueError(f"{path} is truncated or not a CIFAR file ({error})") from error


def _text(value: str | bytes) -> str:
    return value.decode("latin1") if isinstance(value, bytes) else value
