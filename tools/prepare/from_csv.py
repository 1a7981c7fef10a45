"""Images with a CSV of labels, as on Kaggle: one file for all, or one for each split."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from .columns import is_label_heading, label_columns, named_column, only
from .flags import Options
from .image_index import ImageIndex
from .samples import Findings, Sample, Source, say, some
from .splits import SPLITS, split_called, split_of_file, split_of_folders
from .table import Table, file_column, read_table
from image_folder.labels import fold


class Columns(NamedTuple):
    file: str
    label: str
    split: str | None


class Entry(NamedTuple):
    image: str
    split: str
    label: str
    line: int


def read_csv(
    root: Path, paths: Sequence[Path], index: ImageIndex, options: Options, findings: Findings
) -> Source:
    splits = {path: _split_of_table(path, root) for path in paths}
    entries: dict[tuple[str, str], Entry] = {}  # by image and split; a repeated row counts once
    label_column = None
    for path in sorted(paths, key=lambda path: SPLITS.index(splits[path] or "train")):
        table = read_table(path, index)
        if splits[path] == "test" and label_column and label_column not in table.headings:
            say(f"note: {path} is not used: it has no column {label_column!r}")
            continue
        columns = _choose_columns(table, splits[path], index, options)
        label_column = columns.label
        say(f"reading {path}: images from {columns.file!r}, labels from {columns.label!r}")
        if columns.split:
            say(f"note: the split comes from {columns.split!r}")
        for entry in _entries(table, columns, splits[path], index, findings):
            earlier = entries.setdefault((entry.image, entry.split), entry)
            if earlier.label != entry.label:
                raise ValueError(
                    f"{entry.image!r} has two labels, {earlier.label!r} and {entry.label!r} "
                    f"(lines {earlier.line} and {entry.line} of {path}); keep one"
                )
    findings.unlabelled += sorted(set(index.paths) - {image for image, _ in entries})
    samples = (
        Sample(entry.image, entry.image, entry.label, entry.split, root / entry.image)
        for entry in sorted(entries.values())
    )
    return Source(samples, len(entries))


def _split_of_table(path: Path, root: Path) -> str | None:
    """Folders above SRC say nothing about it, whatever they are called."""
    relative = Path(os.path.relpath(path, root))
    return split_of_file(path.name if ".." in relative.parts else relative.as_posix())


def _choose_columns(
    table: Table, table_split: str | None, index: ImageIndex, options: Options
) -> Columns:
    file = file_column(table, index, options.file_column)
    left = [heading for heading in table.useful_headings() if heading != file]
    splits = [each for each in left if each != options.label_column and _holds_splits(table, each)]
    if table_split in ("val", "test"):  # the file's name has settled it
        split = None
    elif options.split_column:
        split = named_column(options.split_column, table.headings, "--split-column", table.path)
    elif splits and len(left) > 1:
        split = only(splits, "splits", "--split-column", table.path)
    else:
        split = None

    if options.label_column:
        label = named_column(options.label_column, table.headings, "--label-column", table.path)
    else:
        left = [each for each in left if each != split and each not in splits] or left
        label = only(label_columns(left), "labels", "--label-column", table.path)
    return Columns(file, label, split)


def _holds_splits(table: Table, heading: str) -> bool:
    named = [_split_in_cell(heading, cell) for cell in table.probes(heading)]
    return not is_label_heading(heading) and 2 * named.count(None) < len(named)


def _split_in_cell(heading: str, cell: str) -> str | None:
    if fold(heading) == "is_valid":  # fastai's way
        return {"true": "val", "1": "val", "false": "train", "0": "train"}.get(fold(cell))
    return split_called(cell)


def _entries(
    table: Table, columns: Columns, table_split: str | None, index: ImageIndex, findings: Findings
) -> Iterator[Entry]:
    """The split comes from a column, or else the CSV's name, or else the image's folder."""
    other_splits: Counter[str] = Counter()
    has_own_folder = table_split and table_split in map(split_of_folders, index.paths)
    names_recur = _names_recur_in_test(index)
    for row in table.rows:
        name, label = table.cell(row, columns.file), table.cell(row, columns.label)
        if not label or list(row.cells) == table.headings:  # joined files repeat their header
            continue
        split = table_split
        if columns.split and (cell := table.cell(row, columns.split)):
            split = _split_in_cell(columns.split, cell)
            if not split:
                other_splits[cell] += 1
                continue
        found = index.find(name)
        if has_own_folder and "/" not in name:  # test/1.jpg is no substitute for train/1.jpg
            places = (table_split, split, None)
            found = [path for path in found if split_of_folders(path, label) in places]
        elif names_recur and "/" not in name and split != "test":
            found = [path for path in found if split_of_folders(path, label) != "test"]
        if not found:
            findings.missing.append(f"{name} (line {row.line} of {table.path.name})")
            continue
        if len(found) > 1:
            found = _likeliest(found, label, split)
        if len(found) > 1:
            raise ValueError(
                f"line {row.line} of {table.path} could mean any of {some(found)}.\n"
                "Put the folder into its name, or give that folder as SRC and the CSV as --labels"
            )
        split = split or split_of_folders(found[0], label) or "train"
        yield Entry(found[0], split, label, row.line)
    for cell, count in other_splits.items():
        say(f"note: left out {count:,} rows of {table.path}: {cell!r} is not train, val or test")


def _names_recur_in_test(index: ImageIndex) -> bool:
    """Whether the test folder numbers its images afresh, so that a name alone never means one."""
    test: set[str] = set()
    others: set[str] = set()
    for path in index.paths:
        names = test if split_of_folders(path) == "test" else others
        names.add(Path(path).stem)
    return not test.isdisjoint(others)


def _likeliest(found: list[str], label: str, split: str | None) -> list[str]:
    """Of images with one name, those in a folder of the row's split or label."""
    for suits in (
        lambda path: split and split_of_folders(path, label) == split,
        lambda path: split_of_folders(path, label) != "test",  # Kaggle never labels those
        lambda path: fold(label) in fold(path).split("/")[:-1],
    ):
        found = list(filter(suits, found)) or found
    return found
