"""The examples' images.py, so that the commands list and decode images as training does.

None of it imports torch.
"""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from .isolation import example_module

images = example_module("imagenet_elastic", "images")

UnreadableImage, open_image = images.UnreadableImage, images.open_image
fold, some, heic_hint = images.fold, images.some, images.heic_hint
subfolders, find_splits = images.subfolders, images.find_splits
find_label_file, label_by_table = images.find_label_file, images.label_by_table


class WholeImage(NamedTuple):
    """A crop for images.load_image that cuts nothing off."""

    size: int

    def draw_box(self, width: int, height: int) -> tuple[int, int, int, int]:
        return 0, 0, width, height


def load_small(path: Path, short_side: int) -> Image.Image:
    """The whole image. A JPEG comes sooner, at 1/2, 1/4 or 1/8 scale, if `short_side` allows it."""
    return images.load_image(path, WholeImage(short_side))


def is_junk(name: str) -> bool:
    """Whether a file or folder is hidden, or was left behind by a system or an editor."""
    return bool(images.JUNK.fullmatch(name))


def split_named(name: str) -> str | None:
    """The split (train, val or test), for any of that split's names in any case."""
    found = (split for split, names in images.SPLITS.items() if re.fullmatch(names, fold(name)))
    return next(found, None)
