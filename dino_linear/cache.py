"""Features on disk: rows that only grow, and an index that finds an image's row by its content."""

from __future__ import annotations

import hashlib
import json
import os
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.locking import atomic_write, directory_lock, remove_leftovers
from common.meters import progress, say

from image_files import ImageList
from plumbing import read_tensors

FORMAT_VERSION = 2
COMMIT_SECONDS = 20  # the most work that a kill can lose
MISSING = -1  # the row of an image that has none
UNOPENED = 0  # the digest of a file that cannot be opened


def folder_name(settings: dict[str, Any]) -> str:
    text = json.dumps([FORMAT_VERSION, settings], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


class Rows:
    """`features.bin` holds float32 rows. `progress.json` holds their count and checksum."""

    def __init__(self, folder: Path, width: int) -> None:
        self.data, self.record = folder / "features.bin", folder / "progress.json"
        self.width, self.count, self.checksum = width, 0, 0
        self.problems: list[tuple[int, str]] = []  # older caches have rows for unreadable images
        with suppress(OSError, ValueError, KeyError, TypeError):  # whatever is amiss, rebuild
            saved = json.loads(self.record.read_bytes())
            count, checksum, problems = saved["rows"], saved["crc32"], saved["problems"]
            if saved["format_version"] <= FORMAT_VERSION and self._holds(count, checksum):
                self.count, self.checksum, self.problems = count, checksum, problems

    def _holds(self, count: int, expected: int) -> bool:
        checksum, left = 0, count * self.width * 4
        with self.data.open("rb") as file:
            while block := file.read(min(left, 1 << 24)):
                checksum, left = zlib.crc32(block, checksum), left - len(block)
        return (left, checksum) == (0, expected)

    def sound(self) -> list[int]:
        """The rows that hold an image's features."""
        return sorted(set(range(self.count)) - {row for row, _ in self.problems})

    def read(self) -> np.ndarray:
        """Mapped, not loaded: ImageNet's rows take 8 GB."""
        if not self.count:
            return np.zeros((0, self.width), "<f4")
        return np.memmap(self.data, "<f4", "r", shape=(self.count, self.width))

    def append(self, features: np.ndarray) -> None:
        if not self.count:  # a new file, since another job may have a damaged one mapped
            self.data.unlink(missing_ok=True)
        block = features.astype("<f4").tobytes()
        with self.data.open("ab") as file:
            file.truncate(self.count * self.width * 4)  # what a killed run wrote after its record
            file.write(block)
        self.count, self.checksum = self.count + len(features), zlib.crc32(block, self.checksum)

    def commit(self) -> None:
        with self.data.open("ab") as file:
            os.fsync(file.fileno())
        record = {"format_version": FORMAT_VERSION, "rows": self.count, "crc32": self.checksum}
        with atomic_write(self.record) as file:
            file.write(json.dumps({**record, "problems": self.problems}).encode())


class Cache:
    """One folder of Rows, which all splits and data sets share. `opened` gives one.

    `index.pt` holds a digest of the image file behind each row, so a file that is renamed,
    relabelled or copied keeps its features. Reading every file in every run would take too long,
    so the index also remembers each file's digest by its `_stamp`.
    """

    def __init__(self, folder: Path, width: int, writable: bool) -> None:
        self.folder, self.writable = folder, writable
        self.rows = Rows(folder, width)
        self.row_digests: list[int] = []
        self.by_stamp: dict[int, int] = {}
        self.sample: Tensor | None = None  # the features of a fixed image, to notice edited code
        with suppress(OSError, ValueError, KeyError):  # whatever is amiss, rebuild
            saved = read_tensors(folder / "index.pt")
            self.by_stamp = dict(zip(saved["stamps"].tolist(), saved["stamp_digests"].tolist()))
            self.row_digests, self.sample = saved["row_digests"].tolist(), saved.get("sample")
        if len(self.row_digests) < self.rows.count:
            self.rows.count, self.rows.checksum, self.rows.problems = 0, 0, []
        del self.row_digests[self.rows.count :]  # rows that a stopped run did not commit

    def identify(self, images: ImageList) -> np.ndarray:
        """The digest of each image's file."""
        known = len(self.by_stamp)
        indices = progress(range(len(images)), "checking image", len(images))
        digests = np.array([self._digest(images.path(index)) for index in indices], np.int64)
        if len(self.by_stamp) > known and self.writable and self.rows.count:
            self._write_index()
        return digests

    def _digest(self, path: Path) -> int:
        try:
            stamp = _stamp(path)
            if stamp not in self.by_stamp:
                self.by_stamp[stamp] = _short_digest(path.read_bytes())
            return self.by_stamp[stamp]
        except OSError:  # the loader will name the cause
            return UNOPENED

    def find(self, digests: np.ndarray) -> np.ndarray:
        """The row of each digest, or MISSING."""
        rows = {self.row_digests[row]: row for row in self.rows.sound()}
        rows.pop(UNOPENED, None)
        return np.array([rows.get(digest, MISSING) for digest in digests.tolist()], np.int64)

    def extend(self, batches: Iterable[tuple[np.ndarray, np.ndarray]]) -> None:
        """Store batches of (digests, features). Whatever stops this, the rows so far are kept."""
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

    def _append(self, digests: np.ndarray, features: np.ndarray) -> None:
        advice = "choose another --cache_dir"
        if not self.writable:
            raise OSError(f"the cache {self.folder} lacks images, and is read-only; {advice}")
        try:
            self.rows.append(features)
        except OSError as error:
            raise OSError(f"cannot write to {self.folder} ({error.strerror}); {advice}") from error
        self.row_digests += digests.tolist()

    def _commit(self) -> None:
        self._write_index()  # first, so that every committed row has its digest
        self.rows.commit()

    def _write_index(self) -> None:
        columns = {
            "row_digests": self.row_digests,
            "stamps": list(self.by_stamp),
            "stamp_digests": list(self.by_stamp.values()),
        }
        tensors = {name: torch.tensor(each, dtype=torch.int64) for name, each in columns.items()}
        with atomic_write(self.folder / "index.pt") as file:
            torch.save({**tensors, "sample": self.sample}, file)


@contextmanager
def opened(folder: Path, width: int) -> Iterator[Cache]:
    """The cache under its lock. One that cannot be written to needs none, as rows never change."""
    with ExitStack() as lock:
        writable = True
        try:
            lock.enter_context(directory_lock(folder, wait=False))
        except BlockingIOError:
            say(f"waiting for another job's lock on the cache {folder}; --cache_dir names another")
            lock.enter_context(directory_lock(folder))
        except OSError:
            writable = False
        if writable:
            remove_leftovers(folder)
        yield Cache(folder, width, writable)


def version_1_name(settings: dict[str, Any], images: ImageList) -> str:
    """A version 1 folder held one split in its order, and its name changed with any image."""
    digest = hashlib.sha256(json.dumps([1, settings], sort_keys=True).encode())
    digest.update(images.labels.data)
    for index in range(len(images)):
        with suppress(OSError):
            status = images.path(index).stat()
            digest.update(os.fsencode(images.path(index).name))
            digest.update(b"/%d/%d/%d/" % (status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return digest.hexdigest()[:32]


def _stamp(path: Path) -> int:
    """Changes whenever the file may have. Any write sets its ctime, and no tool can set it back."""
    status = path.stat()
    facts = (path.absolute(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return _short_digest(ascii(facts).encode())


def _short_digest(content: bytes) -> int:
    """64 bits of SHA-256, as a signed integer."""
    return int(hashlib.sha256(content).hexdigest()[:16], 16) - 2**63
