"""Find the image that a CSV's cell names: with or without its suffix, its folders or its case."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence

from .names import split_suffix
from image_folder.labels import fold


class ImageIndex:
    """The images' relative paths, sorted from the name backwards, so that any ending is a range."""

    def __init__(self, paths: Sequence[str]) -> None:
        self.paths = sorted(paths, key=_backwards)
        self._keys = [_backwards(path) for path in self.paths]

    def find(self, cell: str) -> list[str]:
        """The paths that end as the cell does. If some are spelled more like it, only those."""
        written = "/".join(part for part in cell.replace("\\", "/").split("/") if part != ".")
        key = _backwards(written)
        # "0" is the character after "/", so this range holds all keys that start with `key`.
        found = self.paths[bisect_left(self._keys, key) : bisect_left(self._keys, key[:-1] + "0")]
        # A path from another machine, such as ../input/train/1.jpg, has folders to spare.
        while not found and key.count("/") > 1:
            key = key[: key.rindex("/", 0, -1) + 1]
            found = self.paths[bisect_left(self._keys, key) : bisect_left(self._keys, key + "\0")]
        if len(found) > 1:
            name = written.rpartition("/")[2]
            found = (
                [path for path in found if path == written and "/" in written]
                or [path for path in found if name in _spellings(path)]
                or [path for path in found if fold(name) in _spellings(fold(path))]
                or found
            )
        return found


def _backwards(path: str) -> str:
    """Train/Cats/1.JPG gives 1/cats/train/."""
    parts = split_suffix(fold(path))[0].split("/")
    return "/".join(reversed(parts)) + "/"


def _spellings(path: str) -> tuple[str, str]:
    name = path.rpartition("/")[2]
    return name, split_suffix(name)[0]
