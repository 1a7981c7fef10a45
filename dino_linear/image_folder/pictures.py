"""The listing of one split: each image's path and label."""

from __future__ import annotations

import hashlib
import os
from array import array
from collections import Counter
from collections.abc import Container, Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from .decoding import load_picture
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
        """Changes with any name, label or place in the order, but not with `root`.

        A training image's name begins with its class's, so the class names count too.
        """
        digest = hashlib.sha256()
        for part in (self._ends, self.labels, self._names):
            digest.update(part.numpy().data)
        digest.update(self._telling_content)
        return digest.hexdigest()

    @cached_property
    def _telling_content(self) -> bytes:
        """Classes whose files are all named 1.jpg, 2.jpg... could swap unseen but for this."""
        labels, firsts = np.unique(self.labels.numpy(), return_index=True)
        first_names = [Path(self.name(index)).name for index in firsts]
        uses = Counter(first_names)
        alike = [label for label, name in zip(labels, first_names) if uses[name] > 1]
        unreadable = self.record.read()
        return b"".join(self._first_readable_digest(label, unreadable) for label in alike)

    def _first_readable_digest(self, label: int, unreadable: Container[str]) -> bytes:
        """Mending or removing an unreadable image must not change it."""
        for index in np.flatnonzero(self.labels.numpy() == label).tolist():
            if self.name(index) in unreadable:
                continue
            with suppress(ValueError):
                load_picture(self.path(index), short_side=1)
                return hashlib.sha256(self.path(index).read_bytes()).digest()
        return b""
