"""For make_db.py: list and decode images that are stored in one folder per class."""

from __future__ import annotations

import hashlib
import os
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps, PngImagePlugin

from common.meters import say

from data import MAX_PIXELS
from flags import UsageError

with suppress(ImportError):
    import pillow_heif

    pillow_heif.register_heif_opener()

Image.MAX_IMAGE_PIXELS = 2 * MAX_PIXELS  # Pillow refuses to open an image of twice this size
PngImagePlugin.MAX_TEXT_CHUNK = 32 * 2**20  # bytes; some colour profiles exceed the default of 1 MB
UNDECODABLE = {
    "BUFR",
    "EPS",
    "GRIB",
    "HDF5",
    "MPEG",
    "PDF",
    "WMF",
}  # Pillow cannot decode these itself
SUFFIXES = {
    suffix for suffix, kind in Image.registered_extensions().items() if kind not in UNDECODABLE
}
FORMATS = [kind for kind in Image.ID if kind not in UNDECODABLE]
JUNK = re.compile(
    r"\..*|__macosx|__pycache__|@eadir|#recycle|\$recycle\.bin|system volume information"
    r"|lost\+found|(eh)?thumbs\.db|desktop\.ini|icon\r|.*zone\.identifier|.*\.\w+~",
    re.IGNORECASE,
)
TRAIN = ("train", "training")
VAL = ("val", "valid", "validation", "dev", "test", "testing")  # the first that exists is used
PREPARE_HINT = "`vision-recipes prepare` can convert other folder layouts"


class UnreadableImage(UsageError):
    """A file that cannot be decoded."""


def load_image(path: Path) -> np.ndarray:
    """8-bit RGB as a viewer shows it: rotated by its EXIF tag, with transparent areas in white."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about damaged tags, which do not affect the pixels
            with Image.open(path, formats=FORMATS) as file:
                if file.width * file.height > MAX_PIXELS:  # a JPEG can be decoded at half its size
                    file.draft(None, (file.width // 2, file.height // 2))
                if file.width * file.height > MAX_PIXELS:
                    raise ValueError(f"it is over the limit of {MAX_PIXELS:,} pixels")
                file.load()
                return np.asarray(to_rgb(file))
    except MemoryError:  # this is not the image's fault, so it must not be skipped as unreadable
        raise
    except Exception as error:  # each of Pillow's decoders has errors of its own
        raise UnreadableImage(f"cannot read {path}: {error}") from error


def to_rgb(image: Image.Image) -> Image.Image:
    with suppress(Exception):  # a damaged tag is no reason to lose the pixels
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode[0] in "IF":  # grey with more than 8 bits, which `convert` would clip
        levels = np.asarray(image) / (1 if image.mode == "F" else 65535)
        if not 0 <= levels.min() <= levels.max() <= 1:
            raise ValueError("its grey levels are neither 16-bit nor from 0 to 1")
        image = Image.fromarray((255 * levels).round().astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


class Split(NamedTuple):
    folder: Path
    files: list[tuple[str, int]]  # each image's path below the folder, and its label
    classes: list[str]


def list_one(folder: Path) -> Split:
    """List a folder's images. If there is a train/ beside it, use that folder's class numbers."""
    if inner := find_train(folder):
        raise UsageError(
            f"{folder} contains splits; give one of them, such as {inner}, or add --val-db"
        )
    parent = Path(os.path.normpath(folder / ".."))
    train = find_train(parent) if folder.is_dir() else None
    if train:
        return list_classes(folder, None if train.samefile(folder) else list_classes(train).classes)
    split = list_classes(folder)
    say(f"note: there is no train/ beside {folder}, so its own classes decide the class numbers")
    return split


def list_both(root: Path, fraction: float) -> list[Split]:
    """The training and validation images. Without a val/, a part of each class is held out."""
    train_folder = find_train(root)
    train = list_classes(train_folder or root)
    for val_folder in named(root, VAL) if train_folder else []:
        if subfolders(val_folder) or "test" not in val_folder.name.lower():  # test/ may lack labels
            say(f"note: the validation images are those of {val_folder}")
            return [train, list_classes(val_folder, train.classes)]

    def name_hash(file: tuple[str, int]) -> bytes:  # so that the split does not depend on --seed
        name = unicodedata.normalize("NFC", Path(file[0]).name)  # macOS decomposes accents
        return hashlib.sha256(name.encode(errors="surrogateescape")).digest()

    held = set()
    for _, group in groupby(train.files, key=lambda file: file[1]):
        members = sorted(group, key=name_hash)
        count = min(max(round(fraction * len(members)), 1), len(members) - 1)
        held.update(members[:count])
    say(f"note: {len(held):,} of {len(train.files):,} images are held out (--val-fraction)")
    rest = train._replace(files=[file for file in train.files if file not in held])
    return [rest, train._replace(files=[file for file in train.files if file in held])]


def find_train(root: Path) -> Path | None:
    """The training split, which has subfolders. A train/ of only images is a class, like bus/."""
    return next(filter(subfolders, named(root, TRAIN)), None)


def named(root: Path, names: Sequence[str]) -> list[Path]:
    return [each for name in names for each in subfolders(root) if each.name.lower() == name]


def list_classes(folder: Path, classes: list[str] | None = None) -> Split:
    """List images in ImageFolder's order. Labels index `classes`, or else the folder's own."""
    images, others = [], Counter[str]()
    for name in walk(folder):
        suffix = Path(name).suffix.lower()
        if "/" in name and suffix in SUFFIXES:
            images.append((name, name.partition("/")[0]))
        else:
            others[suffix or "without a suffix"] += 1
    if others:
        kinds = ", ".join(f"{count:,} {kind}" for kind, count in others.most_common(8))
        say(f"note: ignored files in {folder} that are not images in class folders: {kinds}")
    found = sorted({class_name for _, class_name in images})
    if len(found) < (1 if classes else 2):
        raise UsageError(f"{folder} needs a folder of images for each class; {PREPARE_HINT}")
    if not classes and folder.name.lower() not in TRAIN and look_like_splits(folder):
        raise UsageError(
            f"if the folders in {folder} are splits, name them train and val; "
            f"if they are classes, move them into a new train/. {PREPARE_HINT}"
        )
    labels = {name: label_of(name, classes or found, folder) for name in found}
    return Split(folder, [(name, labels[each]) for name, each in images], classes or found)


def label_of(name: str, classes: list[str], folder: Path) -> int:
    """The class number of a folder, whose name may differ in case or Unicode form from train/'s."""
    if name in classes:
        return classes.index(name)
    folded = [unicodedata.normalize("NFC", each).casefold().strip() for each in (*classes, name)]
    if folded.count(folded[-1]) != 2:
        raise UsageError(
            f"{folder} has images of {name!r}, which is not a training class; {PREPARE_HINT}"
        )
    return folded.index(folded[-1])


def look_like_splits(root: Path) -> bool:
    """Whether a subfolder is named like a split, or several contain the same class folders."""
    names = {folder.name.lower() for folder in subfolders(root)}
    inner = Counter(each.name for folder in subfolders(root) for each in subfolders(folder))
    is_named = not names.isdisjoint({"val", "validation", "test", "testing"})
    return is_named or sum(count > 1 for count in inner.values()) > 1


def walk(folder: Path, above: Sequence[Path] = ()) -> Iterator[str]:
    """List a folder's files by name, then its subfolders' files. Links that loop are ignored."""
    real = folder.resolve()
    if any(each.is_relative_to(real) for each in above):
        return
    entries = [entry for entry in os.scandir(folder) if not JUNK.fullmatch(entry.name)]
    yield from sorted(entry.name for entry in entries if not entry.is_dir())
    for name in sorted(entry.name for entry in entries if entry.is_dir()):
        yield from (f"{name}/{each}" for each in walk(folder / name, [*above, real]))


def subfolders(folder: Path) -> list[Path]:
    names = next(os.walk(folder), ("", [], []))[1]
    return [folder / name for name in sorted(names) if not JUNK.fullmatch(name)]
