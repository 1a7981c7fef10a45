"""The listing of one split: each image's path and label."""

from __future__ import annotations

import hashlib
import os
from array import array
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch

from .unreadable import UnreadableRecord


class Pictures:
    """Paths and labels in three flat tensors, which loader workers share.

    A list of a million strings would be copied into each worker as it is read.
    """

    def __init__(self, root: Path, samples: Iterable[tuple[str, int]]) -> None:
        self.root = root
        self.record = UnreadableRecord()  # where images that cannot be read are noted
        self.removed: set[str] = set()  # the names of such images that are gone, and keep a place
        names, ends, labels = bytearray(), array("q", [0]), array("q")
        for name, label in samples:
            names += os.fsencode(name)
            ends.append(len(names))
            labels.append(label)
        self._names = torch.from_numpy(np.asarray(names))
        self._ends = torch.from_numpy(np.asarray(ends))
        self.labels = torch.from_numpy(np.asarray(labels))

    def __len__(self) -> int:
        return len(self.labels)

    def name(self, index: int) -> str:
        """The image's path below `root`."""
        start, end = self._ends.numpy()[index : index + 2]
        return os.fsdecode(self._names.numpy()[start:end].tobytes())

    def path(self, index: int) -> Path:
        return self.root / self.name(index)

    def digest(self) -> str:
        """Changes with any name, label or place in the order, but not with `root` or the pixels.

        A training image's name begins with its class's, so the class names count too.
        """
        digest = hashlib.sha256()
        for part in (self._ends, self.labels, self._names):
            digest.update(part.numpy().data)
        return digest.hexdigest()
