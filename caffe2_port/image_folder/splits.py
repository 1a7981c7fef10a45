"""Which folders are the splits, and what to hold out when there is none for validation."""

from __future__ import annotations

import hashlib
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from .labels import find_label_file
from .walking import some, subfolders

TRAIN_NAMES = ("train", "training")
VAL_NAMES = ("val", "valid", "validation", "test", "testing")  # the first that exists is used
VAL_FRACTION = 0.2
PREPARE_HINT = "`vision-recipes prepare` converts other layouts (CSV labels, parquet, tar shards)"
SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(TRAIN_NAMES + VAL_NAMES)})(set|data)?(?![a-z])")


def held_out(names: Sequence[str], fraction: float = VAL_FRACTION) -> set[str]:
    """Those of one class's files that go to validation. Two files or more give both sides some.

    Files are ranked by a hash of their name without its folders. So no seed matters, and adding a
    file moves at most one other between the sides.
    """
    if not 0 <= fraction < 1:
        raise ValueError(f"--val-fraction must be at least 0 and below 1, not {fraction}")
    if fraction == 0 or len(names) < 2:
        return set()

    def rank(name: str) -> tuple[bytes, str]:
        base = unicodedata.normalize("NFC", name.rpartition("/")[2])  # macOS decomposes accents
        return hashlib.sha256(base.encode(errors="surrogateescape")).digest(), name

    count = min(max(round(fraction * len(names)), 1), len(names) - 1)
    return set(sorted(names, key=rank)[:count])


def named_folders(root: Path, names: Sequence[str]) -> list[Path]:
    """The folders in `root` that have these names, in any case, in the order of `names`."""
    if not root.is_dir():
        hint = f"; {PREPARE_HINT}" if root.exists() else ""
        raise FileNotFoundError(f"there is no data folder at {root}{hint}")
    found = subfolders(root)
    return [root / each for name in names for each in found if each.lower() == name]


def val_folder(root: Path) -> Path | None:
    """None if there is none, or only a competition's test images, which have no labels."""
    for folder in named_folders(root, VAL_NAMES):
        if not is_test(folder) or subfolders(folder) or find_label_file(folder):
            return folder
    return None


def is_test(folder: Path) -> bool:
    return folder.name.lower() in ("test", "testing")


def train_folder(root: Path) -> Path:
    """The folder of the training classes: root/train, or `root` itself if it has no splits."""
    named = named_folders(root, TRAIN_NAMES)
    folders = subfolders(root)
    has_splits = named_folders(root, VAL_NAMES) or _look_like_splits(root, folders)
    if named and (has_splits or subfolders(named[0])):  # otherwise it is a class, as beside "bus"
        return named[0]
    if has_splits:
        raise FileNotFoundError(
            f"{root} needs a folder named train or training; it holds {some(folders)}. If those "
            "are splits, name them train and val; if they are classes, move them into train/.\n"
            f"{PREPARE_HINT}."
        )
    return root


def _look_like_splits(root: Path, folders: Sequence[str]) -> bool:
    """Most have names such as seg_train, or two of them hold folders of the same names."""
    if 2 * sum(bool(SPLIT_WORD.search(name.lower())) for name in folders) > len(folders):
        return True
    inner = Counter(name for folder in folders for name in subfolders(root / folder))
    return sum(count > 1 for count in inner.values()) > 1
