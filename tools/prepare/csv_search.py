"""Of the CSV files that lie in SRC, find those that label its images."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from .columns import label_columns
from .image_index import ImageIndex
from .samples import say, some
from .splits import split_mentioned, split_of_file
from .table import file_column, names_images, read_table
from image_folder import LABEL_FILES


def find_tables(root: Path, names: Sequence[str], index: ImageIndex, required: bool) -> list[Path]:
    """One, or one for each split. Unless a CSV is `required`, class folders may count instead."""
    if any(Path(name).name in LABEL_FILES for name in names) and not required:
        return []  # Kaggle's ImageNet, whose labels the examples' reader knows how to read
    tables = []
    for name in names:
        if "submission" in name.lower():  # Kaggle's sample has made-up labels
            continue
        if not names_images(root / name, index):
            say(f"note: {root / name} is not used: it labels none of these images")
        elif not required and _folders_are_the_labels(root / name, index):
            say(f"note: {root / name} is not used; to take labels from it, pass --labels")
        else:
            tables.append(name)
    splits = [split_of_file(name) for name in tables]
    if len(set(splits)) < len(splits) or {None, "train"} <= set(splits):
        raise ValueError(f"{some(tables)} all name images in {root}; choose with --labels")
    return [root / name for name in tables]


def _folders_are_the_labels(path: Path, index: ImageIndex) -> bool:
    """Whether the images are sorted by class already, and the CSV only says more about them.

    Several folders do not prove that: a large data set may come as part_1/ and part_2/.
    """
    sorted_images = [image for image in index.paths if _class_folder(image)]
    if len(set(map(_class_folder, sorted_images))) < 2:
        return False
    table = read_table(path, index)
    files = file_column(table, index, None)
    others = [heading for heading in table.useful_headings() if heading != files]
    folders = [set(map(_class_folder, index.find(name))) for name in table.probes(files)]
    repeats_the_folders = any(
        all(cell in names for cell, names in zip(table.probes(heading), folders) if names)
        for heading in others
    )
    lists_a_few = 2 * len(table.rows) < len(sorted_images) and not split_mentioned(path.name)
    if lists_a_few and not repeats_the_folders:
        raise ValueError(
            f"{path} lists only {len(table.rows):,} of {len(index.paths):,} images, which lie in "
            "several folders. Choose the labels with --layout csv or --layout folders"
        )
    if not repeats_the_folders:
        say(f"note: {path} is used; if the folders are the classes, pass --layout folders")
        return False
    return lists_a_few or len(label_columns(others)) > 1


def _class_folder(image: str) -> str:
    """The name of the folder that an image is in, unless that is a split's."""
    folder = image.rpartition("/")[0].rpartition("/")[2]
    return "" if split_mentioned(folder) else folder
