"""Every image of every split, with its label if it has one. Nothing is held out or left out."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from ..isolation import example_module

image_files = example_module("imagenet_elastic", "image_files")
SPLITS = ("train", "val", "test")


class Entry(NamedTuple):
    name: str  # its path below the data folder
    split: str  # the name of that folder, or "" if there are no splits
    label: str  # "" if it has none, as in a competition's test split


def list_entries(root: Path) -> list[Entry]:
    if not root.is_dir():
        raise FileNotFoundError(f"there is no folder at {root}")
    image_files.refuse_ambiguous(root)
    if not image_files.find_splits(root):
        return [Entry(name, "", first_folder(name)) for name in image_files.list_images(root)]

    folders = image_files.subfolders(root)
    for folder in folders:
        if not image_files.split_named(folder) and image_files.holds_images(root / folder):
            print(f"note: {root / folder} is no split, so its images are left out")
    entries: list[Entry] = []
    for split in SPLITS:
        for folder in (each for each in folders if image_files.split_named(each) == split):
            entries += list_split(root / folder, {each.label for each in entries} - {""})
    return entries


def list_split(folder: Path, classes: set[str]) -> list[Entry]:
    """`classes` are those of the splits before it, whose spelling it takes."""
    names = image_files.list_images(folder)
    known = {image_files.fold(name): name for name in sorted(classes)}
    labels = [first_folder(name) for name in names]
    if known and known.keys().isdisjoint(map(image_files.fold, labels)):  # as in val/images/
        file = image_files.find_label_file(folder)
        listed = image_files.read_labels(file, set(known)) if file else {}
        labels = [listed.get(image_files.image_key(name), "") for name in names]
    spelling = {each: known.get(image_files.fold(each), each) for each in set(labels) - classes}
    return [
        Entry(f"{folder.name}/{name}", folder.name, spelling.get(label, label))
        for name, label in zip(names, labels)
    ]


def first_folder(name: str) -> str:
    return name.partition("/")[0] if "/" in name else ""
