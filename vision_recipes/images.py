"""The examples' images.py, so that the commands list and decode images as training does.

None of it imports torch.
"""

from __future__ import annotations

import re
from collections import defaultdict
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from .examples import example_module

shared = example_module("imagenet_elastic", "images")

# Decoding
DataError, UnreadableImage = shared.DataError, shared.UnreadableImage
open_image, load_image = shared.open_image, shared.load_image
to_rgb, check_bit_depth, drawn_image = shared.to_rgb, shared.check_bit_depth, shared.drawn_image
MAX_ASPECT, MAX_PIXELS = shared.MAX_ASPECT, shared.MAX_PIXELS
SUFFIXES, heic_hint = shared.SUFFIXES, shared.heic_hint

# Listing
File, Split, ImageFiles = shared.File, shared.Split, shared.ImageFiles
find_images, find_splits, subfolders = shared.find_images, shared.find_splits, shared.subfolders
find_label_file, label_by_table = shared.find_label_file, shared.label_by_table
list_for_training, list_for_scoring = shared.list_for_training, shared.list_for_scoring
hold_out, held_out, fold, some = shared.hold_out, shared.held_out, shared.fold, shared.some

# Identifying the images that a model was trained on
MAX_HASHED, file_digests, without_seen = shared.MAX_HASHED, shared.file_digests, shared.without_seen
dataset_digest, sample = shared.dataset_digest, shared.sample


class WholeImage(NamedTuple):
    """A crop for load_image that cuts nothing off."""

    size: int

    def draw_box(self, width: int, height: int) -> tuple[int, int, int, int]:
        return 0, 0, width, height


def load_small(path: Path, short_side: int) -> Image.Image:
    """Load an image uncropped. A large JPEG is decoded at reduced scale, down to `short_side`."""
    return load_image(path, WholeImage(short_side))


def is_junk(name: str) -> bool:
    """Whether a file or folder is hidden, or was left behind by a system or an editor."""
    return bool(shared.JUNK.fullmatch(name))


def split_named(name: str) -> str | None:
    """The split (train, val or test) that a folder name such as "Validation" means, if any."""
    found = (split for split, names in shared.SPLITS.items() if re.fullmatch(names, fold(name)))
    return next(found, None)


def by_class(entries: list[Any]) -> list[list[Any]]:
    """Group entries by their `class_name`, into one list for each class."""
    members = defaultdict(list)
    for entry in entries:
        members[entry.class_name].append(entry)
    return list(members.values())


def round_robin(classes: list[list[Any]]) -> list[Any]:
    """The first image of each class, then the second of each, and so on."""
    return [entry for entry in chain(*zip_longest(*classes)) if entry]
