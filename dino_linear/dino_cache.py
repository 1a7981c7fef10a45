"""One split's features on disk: rows that only grow, and a record of how many can be trusted."""

from __future__ import annotations

import hashlib
import json
import os
import time
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from common.locking import atomic_write  # copy common/ with this folder

from image_folder import Pictures

FORMAT_VERSION = 1
COMMIT_SECONDS = 10  # the most work that a kill can lose


def file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def cache_key(settings: dict[str, Any], pictures: Pictures) -> str:
    """Changes with the settings and with any picture's name, label or content.

    Reading every picture would take too long. The system sets a file's change time on any write,
    and no tool can set it back.
    """
    digest = hashlib.sha256(json.dumps([FORMAT_VERSION, settings], sort_keys=True).encode())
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
        self.problems: list[tuple[int, str]] = []  # the rows of pictures that could not be read
        with suppress(OSError, ValueError, KeyError, TypeError):  # whatever is amiss, rebuild
            saved = json.loads(self.record.read_bytes())
            rows, checksum, problems = saved["rows"], saved["crc32"], saved["problems"]
            if saved["format_version"] == FORMAT_VERSION and self._holds(rows, checksum):
                self.rows, self.checksum, self.problems = rows, checksum, problems

    def _holds(self, rows: int, expected: int) -> bool:
        checksum, left = 0, rows * self.width * 4
        with self.data.open("rb") as file:
            while block := file.read(min(left, 1 << 24)):
                checksum, left = zlib.crc32(block, checksum), left - len(block)
        return (left, checksum) == (0, expected)

    def extend(self, batches: Iterable[tuple[np.ndarray, list[str]]]) -> None:
        """Append features (N, width), each with its picture's problem or an empty string."""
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
