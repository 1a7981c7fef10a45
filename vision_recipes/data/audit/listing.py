"""List the images of every split with their labels, and mark those that training holds out."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from vision_recipes import images
from vision_recipes.images import (
    find_label_file,
    find_splits,
    fold,
    label_by_table,
    split_named,
    subfolders,
)

SPLITS = ("train", "val", "test")
HELD_OUT = "hold-out"


class Entry(NamedTuple):
    name: str  # its path below the data folder
    split: str  # the name of that split's folder, or HELD_OUT, or "" if it is in none
    label: str  # "" if it has none, as in a competition's test split


def list_entries(root: Path) -> list[Entry]:
    if not root.is_dir():
        raise FileNotFoundError(f"there is no folder at {root}")
    if not find_splits(root, quiet):  # its notes apply only to training
        return [Entry(name, "", first_folder(name)) for name in images.find_images(root, print)]

    folders = subfolders(root)
    for folder in folders:
        if not split_named(folder.name) and images.find_images(folder, quiet):
            print(f"note: {folder} is not a split, so its images are left out")
    entries: list[Entry] = []
    for split in SPLITS:
        for folder in (each for each in folders if split_named(each.name) == split):
            entries += list_split(folder, {each.label for each in entries} - {""})
    return entries


def with_hold_out(root: Path, entries: list[Entry], fraction: float) -> list[Entry]:
    """If there is no split to validate on, mark the images that training would hold out."""
    splits = find_splits(root, quiet)
    if splits.keys() - {"train"}:
        return entries
    folder, split = (splits["train"], splits["train"].name) if splits else (root, "")
    files = {
        entry: images.File(entry.name.removeprefix(f"{split}/"), entry.label)
        for entry in entries
        if entry.split == split and entry.label
    }
    _, val = images.hold_out(images.Split(folder, list(files.values()), []), fraction)
    held = set(val.files)
    if not held:
        return entries
    return [
        *(each._replace(split=split or "train") for each in files if files[each] not in held),
        *(each._replace(split=HELD_OUT) for each in files if files[each] in held),
        *(each for each in entries if each not in files),
    ]


def list_split(folder: Path, classes: set[str]) -> list[Entry]:
    """List one split. Labels take the spelling of `classes`, which come from earlier splits."""
    names = images.find_images(folder, print)
    known = {fold(name): name for name in sorted(classes)}
    labels = [first_folder(name) for name in names]
    if known and known.keys().isdisjoint(map(fold, labels)):  # as in val/images/
        labels = labels_from_file(folder, names)
    spelling = {each: known.get(fold(each), each) for each in set(labels) - classes}
    return [
        Entry(f"{folder.name}/{name}", folder.name, spelling.get(label, label))
        for name, label in zip(names, labels)
    ]


def labels_from_file(folder: Path, names: list[str]) -> list[str]:
    """Read labels from Kaggle's or Tiny ImageNet's file, as training does, or return blanks."""
    if table := find_label_file(folder):
        try:
            return [file.class_name for file in label_by_table(names, table)]
        except images.DataError as error:
            if split_named(folder.name) == "val":  # the file is not expected to cover test/
                print(f"note: the images in {folder} get no labels: {error}")
    return [""] * len(names)


def quiet(_note: str) -> None:
    pass


def first_folder(name: str) -> str:
    return name.partition("/")[0] if "/" in name else ""
