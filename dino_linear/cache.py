"""The feature cache on disk, which finds an image's features by the content of its file.

A cache is a folder under --cache_dir. Its name is a digest of everything that decides the features:
see `Extractor.settings` in features.py. It contains three files:

  features.bin   one row of little-endian float32 features for each image; rows are only appended
  progress.json  `format_version`, and the count and CRC-32 of the rows that are safely written
  index.pt       the digest of the image file behind each row, the digests of the files seen so
                 far, and the features of one fixed test image, which reveal edited code

An unreadable image gets no row, so every run tries it again. Nothing is ever evicted: delete the
folders when you like. A cache that has all the images may be read-only.
"""

from __future__ import annotations

import hashlib
import json
import os
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock, Timeout
from torch import Tensor

from common.locking import atomic_write, checked_load
from common.meters import progress, say

from images import ImageFiles, file_digests

FORMAT_VERSION = 2
COMMIT_SECONDS = 20  # the most work that a kill can lose
MISSING = -1  # the row of an image that has none


def folder_name(settings: dict[str, Any]) -> str:
    text = json.dumps([FORMAT_VERSION, settings], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


class Rows:
    """The rows in `features.bin`. If they do not match `progress.json`, they count as empty."""

    def __init__(self, folder: Path, width: int) -> None:
        self.data, self.record = folder / "features.bin", folder / "progress.json"
        self.width, self.count, self.checksum = width, 0, 0
        self.problems: list[tuple[int, str]] = []  # older caches have rows for unreadable images
        with suppress(OSError, ValueError, KeyError, TypeError):  # rebuild after any damage
            saved = json.loads(self.record.read_bytes())
            count, checksum, problems = saved["rows"], saved["crc32"], saved["problems"]
            if saved["format_version"] <= FORMAT_VERSION and self._matches(count, checksum):
                self.count, self.checksum, self.problems = count, checksum, problems

    def _matches(self, count: int, expected: int) -> bool:
        checksum, left = 0, count * self.width * 4
        with self.data.open("rb") as file:
            while block := file.read(min(left, 1 << 24)):
                checksum, left = zlib.crc32(block, checksum), left - len(block)
        return (left, checksum) == (0, expected)

    def valid_rows(self) -> list[int]:
        """The numbers of the rows that contain an image's features."""
        return sorted(set(range(self.count)) - {row for row, _ in self.problems})

    def read(self) -> np.ndarray:
        """Memory-map the rows rather than load them, since ImageNet's take 8 GB."""
        if not self.count:
            return np.zeros((0, self.width), "<f4")
        return np.memmap(self.data, "<f4", "r", shape=(self.count, self.width))

    def append(self, features: np.ndarray) -> None:
        if not self.count:  # a new file, since another job may have a damaged one mapped
            self.data.unlink(missing_ok=True)
        block = features.astype("<f4").tobytes()
        with self.data.open("ab") as file:
            file.truncate(self.count * self.width * 4)  # drop a killed run's uncommitted rows
            file.write(block)
        self.count, self.checksum = self.count + len(features), zlib.crc32(block, self.checksum)

    def commit(self) -> None:
        with self.data.open("ab") as file:
            os.fsync(file.fileno())
        record = {"format_version": FORMAT_VERSION, "rows": self.count, "crc32": self.checksum}
        with atomic_write(self.record) as file:
            file.write(json.dumps({**record, "problems": self.problems}).encode())


class Cache:
    """One cache folder, which all splits and data sets share. Use `opened` to get one.

    `index.pt` has a digest of the image file behind each row, so a file that is renamed,
    relabelled or copied keeps its features. Hashing every file in every run would take too long,
    so the index also remembers each file's digest under its `_stamp`, which is quick to compute.
    """

    def __init__(self, folder: Path, width: int, writable: bool) -> None:
        self.folder, self.writable = folder, writable
        self.rows = Rows(folder, width)
        self.row_digests: list[str] = []
        self.by_stamp: dict[int, str] = {}
        self.sample: Tensor | None = None  # the features of a fixed image, to notice edited code
        with suppress(OSError, KeyError):  # rebuild after any damage
            saved = checked_load(folder / "index.pt")
            self.by_stamp = dict(zip(saved["stamps"].tolist(), _as_hex(saved["stamp_digests"])))
            self.row_digests, self.sample = _as_hex(saved["row_digests"]), saved.get("sample")
        if len(self.row_digests) < self.rows.count:
            self.rows.count, self.rows.checksum, self.rows.problems = 0, 0, []
        del self.row_digests[self.rows.count :]  # rows that a stopped run did not commit

    def identify(self, paths: Sequence[Path]) -> list[str]:
        """The digest of each file, as from `file_digests`. Only new and changed files are read."""
        stamps = [_stamp(path) for path in paths]
        new = {stamp: path for stamp, path in zip(stamps, paths) if stamp not in self.by_stamp}
        digests = progress(file_digests(list(new.values())), "hashing the images", len(new))
        found = {stamp: digest for digest, stamp in zip(digests, new) if digest}
        self.by_stamp.update(found)
        if found and self.writable:
            self._write_index()
        return [self.by_stamp.get(stamp, "") for stamp in stamps]

    def find(self, digests: Sequence[str]) -> np.ndarray:
        """The row of each digest, or MISSING."""
        rows = {self.row_digests[row]: row for row in self.rows.valid_rows()}
        return np.array([rows.get(each, MISSING) if each else MISSING for each in digests], int)

    def extend(self, batches: Iterable[tuple[list[str], np.ndarray]]) -> None:
        """Store batches of (digests, features). If interrupted, the rows so far are kept."""
        before, committed = self.rows.count, time.monotonic()
        try:
            for digests, features in batches:
                self._append(digests, features)
                if time.monotonic() - committed > COMMIT_SECONDS:
                    self._commit()
                    committed = time.monotonic()
        finally:
            if self.rows.count > before:
                self._commit()

    def _append(self, digests: list[str], features: np.ndarray) -> None:
        advice = "choose another --cache_dir"
        if not self.writable:
            raise OSError(f"the cache {self.folder} lacks images, and is read-only; {advice}")
        self.row_digests += digests  # first, so that no signal can leave a row without one
        try:
            self.rows.append(features)
        except OSError as error:
            raise OSError(f"cannot write to {self.folder} ({error.strerror}); {advice}") from error

    def _commit(self) -> None:
        self._write_index()  # first, so that every committed row has its digest
        self.rows.commit()

    def _write_index(self) -> None:
        index = {
            "row_digests": _as_numbers(self.row_digests),
            "stamps": torch.tensor(list(self.by_stamp), dtype=torch.int64),
            "stamp_digests": _as_numbers(self.by_stamp.values()),
            "sample": self.sample,
        }
        with atomic_write(self.folder / "index.pt") as file:
            torch.save(index, file)


@contextmanager
def opened(folder: Path, width: int) -> Iterator[Cache]:
    """Lock and open a cache. A read-only one needs no lock, since its rows never change."""
    lock = FileLock(folder / ".lock")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0)
    except Timeout:
        say(f"waiting for another job's lock on the cache {folder}; or use another --cache_dir")
        lock.acquire()
    except OSError:
        pass
    try:
        yield Cache(folder, width, writable=lock.is_locked and os.access(folder, os.W_OK))
    finally:
        lock.release()


def version_1_name(settings: dict[str, Any], dataset: ImageFiles) -> str:
    """The folder name of a version 1 cache. It stored one split, and depended on every image."""
    digest = hashlib.sha256(json.dumps([1, settings], sort_keys=True).encode())
    digest.update(np.array(dataset.targets, np.int64).data)
    for path in dataset.split.paths():
        with suppress(OSError):
            status = path.stat()
            digest.update(os.fsencode(path.name))
            digest.update(b"/%d/%d/%d/" % (status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return digest.hexdigest()[:32]


def _stamp(path: Path) -> int:
    """A hash of a file's path and metadata, which changes whenever its content may have changed.

    It includes the ctime, which every write updates and which, unlike the mtime, cannot be reset.
    """
    try:
        status = path.stat()
    except OSError:  # the loader will name the cause
        return 0
    facts = (path.absolute(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return int(hashlib.sha256(ascii(facts).encode()).hexdigest()[:16], 16) - 2**63


def _as_numbers(digests: Iterable[str]) -> Tensor:
    """A digest has 64 bits, and the index holds it as a signed integer."""
    return torch.tensor([int(each or "0", 16) - 2**63 for each in digests], dtype=torch.int64)


def _as_hex(numbers: Tensor) -> list[str]:
    return [f"{number + 2**63:016x}" for number in numbers.tolist()]
