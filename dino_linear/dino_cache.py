"""Features on disk: rows that only grow, and an index that finds an image's row by its content."""

from __future__ import annotations

import hashlib
import json
import os
import time
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common.locking import atomic_write  # copy common/ with this folder
from common.meters import progress

from image_folder import Pictures
from plumbing import read_tensors

FORMAT_VERSION = 2
COMMIT_SECONDS = 10  # the most work that a kill can lose
MISSING = -1  # the row of an image that has none
UNOPENED = 0  # the digest of a file that cannot be opened

Extracted = tuple[np.ndarray, list[str]]  # features (N, width), and each image's problem or ""


def file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def settings_key(settings: dict[str, Any]) -> str:
    """The name of the folder that holds all features made with these settings."""
    text = json.dumps([FORMAT_VERSION, settings], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def cache_key(settings: dict[str, Any], pictures: Pictures) -> str:
    """The name of a version 1 folder, which held one split and changed with any of its images."""
    digest = hashlib.sha256(json.dumps([1, settings], sort_keys=True).encode())
    digest.update(pictures.labels.numpy().data)
    for index in range(len(pictures)):
        path = pictures.path(index)
        status = path.stat()
        digest.update(os.fsencode(path.name))
        digest.update(b"/%d/%d/%d/" % (status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return digest.hexdigest()[:32]


class FeatureCache:
    """`features.bin` holds float32 rows. `progress.json` holds their count and checksum.

    Hold the folder's lock while making one and while extending it.
    """

    def __init__(self, folder: Path, width: int) -> None:
        self.data, self.record = folder / "features.bin", folder / "progress.json"
        self.width, self.rows, self.checksum = width, 0, 0
        self.problems: list[tuple[int, str]] = []  # the rows of images that could not be read
        with suppress(OSError, ValueError, KeyError, TypeError):  # whatever is amiss, rebuild
            saved = json.loads(self.record.read_bytes())
            rows, checksum, problems = saved["rows"], saved["crc32"], saved["problems"]
            if saved["format_version"] <= FORMAT_VERSION and self._holds(rows, checksum):
                self.rows, self.checksum, self.problems = rows, checksum, problems

    def _holds(self, rows: int, expected: int) -> bool:
        checksum, left = 0, rows * self.width * 4
        with self.data.open("rb") as file:
            while block := file.read(min(left, 1 << 24)):
                checksum, left = zlib.crc32(block, checksum), left - len(block)
        return (left, checksum) == (0, expected)

    def clear(self) -> None:
        """Start again in a new file, since another job may have the old one mapped."""
        self.rows, self.checksum, self.problems = 0, 0, []
        self.record.unlink(missing_ok=True)
        self.data.unlink(missing_ok=True)

    def extend(self, batches: Iterable[Extracted]) -> None:
        committed = time.monotonic()
        with self.data.open("ab", buffering=0) as file:
            file.truncate(self.rows * self.width * 4)  # what a killed run wrote after its record
            try:
                for features, problems in batches:
                    block = features.astype("<f4").tobytes()
                    if file.write(block) < len(block):
                        raise OSError(
                            f"the disk of {self.data} is full; choose another --cache_dir"
                        )
                    self.problems += [each for each in enumerate(problems, self.rows) if each[1]]
                    checksum = zlib.crc32(block, self.checksum)
                    self.rows, self.checksum = self.rows + len(features), checksum
                    if time.monotonic() - committed > COMMIT_SECONDS:
                        committed = self._commit(file.fileno())
            finally:
                self._commit(file.fileno())

    def _commit(self, descriptor: int) -> float:
        os.fsync(descriptor)
        record = {"format_version": FORMAT_VERSION, "rows": self.rows, "crc32": self.checksum}
        with atomic_write(self.record) as file:
            file.write(json.dumps({**record, "problems": self.problems}).encode())
        return time.monotonic()

    def read(self) -> np.ndarray:
        """Mapped, not loaded: ImageNet's rows take 8 GB."""
        return np.memmap(self.data, "<f4", "r", shape=(self.rows, self.width))


class SplitCache:
    """One split's view of a FeatureCache, which all splits and data sets share.

    `index.pt` holds a digest of the image file behind each row, so a file that is renamed,
    relabelled or copied keeps its features. Reading every file in every run would take too long,
    so the index also remembers each file's digest by its `_stamp`. Hold the folder's lock.
    """

    digests: list[int]  # of each of the split's images
    rows: np.ndarray  # each image's row, or MISSING
    suspects: list[int]  # the images that have failed to open or decode; they count as MISSING

    def __init__(self, folder: Path, width: int, pictures: Pictures) -> None:
        self.features, self._index = FeatureCache(folder, width), folder / "index.pt"
        self._row_digests, self._by_stamp = self._read_index()
        if not 0 < self.features.rows <= len(self._row_digests):
            self.features.clear()
        del self._row_digests[self.features.rows :]  # rows that a stopped run did not get to

        stamps_before = len(self._by_stamp)
        indices = progress(range(len(pictures)), "checking image", len(pictures))
        self.digests = [self._identify(pictures.path(index)) for index in indices]
        if len(self._by_stamp) > stamps_before:
            self._write_index()

        by_digest = {digest: row for row, digest in enumerate(self._row_digests)}
        self.rows = np.array([by_digest.get(digest, MISSING) for digest in self.digests])
        failed = np.isin(self.rows, [row for row, _ in self.features.problems])
        self.suspects = np.flatnonzero(failed | (np.array(self.digests) == UNOPENED)).tolist()
        self.rows[self.suspects] = MISSING

    def missing(self) -> list[int]:
        return np.flatnonzero(self.rows == MISSING).tolist()

    def extend(self, indices: Sequence[int], batches: Iterable[Extracted]) -> None:
        """Store the features of these images, which `batches` gives in the same order."""
        first = self.features.rows
        self._row_digests += [self.digests[index] for index in indices]
        self._write_index()  # first, so that every committed row has its digest
        self.features.extend(batches)
        self.rows[indices] = range(first, self.features.rows)
        self.rows[np.isin(self.rows, [row for row, _ in self.features.problems])] = MISSING

    def adopt(self, old: FeatureCache) -> None:
        """Copy in what is missing from a version 1 cache, whose rows are in the split's order."""
        unreadable = {row for row, _ in old.problems}
        indices = [each for each in self.missing() if each < old.rows and each not in unreadable]
        if indices:
            rows = old.read()
            parts = (indices[start : start + 2048] for start in range(0, len(indices), 2048))
            self.extend(indices, ((rows[part], []) for part in parts))

    def _identify(self, path: Path) -> int:
        try:
            stamp = _stamp(path)
            if stamp not in self._by_stamp:
                self._by_stamp[stamp] = _as_int64(file_digest(path))
            return self._by_stamp[stamp]
        except OSError:  # the loader will name the cause
            return UNOPENED

    def _read_index(self) -> tuple[list[int], dict[int, int]]:
        with suppress(OSError, ValueError, KeyError):  # whatever is amiss, rebuild
            saved = read_tensors(self._index)
            by_stamp = dict(zip(saved["stamps"].tolist(), saved["stamp_digests"].tolist()))
            return saved["row_digests"].tolist(), by_stamp
        return [], {}

    def _write_index(self) -> None:
        columns = {
            "row_digests": self._row_digests,
            "stamps": list(self._by_stamp),
            "stamp_digests": list(self._by_stamp.values()),
        }
        tensors = {name: torch.tensor(each, dtype=torch.int64) for name, each in columns.items()}
        with atomic_write(self._index) as file:
            torch.save(tensors, file)


def _stamp(path: Path) -> int:
    """Changes whenever the file may have. Any write sets its ctime, and no tool can set it back."""
    status = path.stat()
    facts = (path.absolute(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return _as_int64(hashlib.sha256(ascii(facts).encode()).hexdigest())


def _as_int64(hexadecimal: str) -> int:
    return int(hexadecimal[:16], 16) - 2**63
