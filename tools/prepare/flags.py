"""The command's flags. This module imports no library, so that --help answers at once."""

from __future__ import annotations

import argparse
from dataclasses import dataclass, fields
from pathlib import Path

LAYOUTS = ("folders", "csv", "parquet", "webdataset")


@dataclass(frozen=True)
class Options:
    source: Path
    destination: Path
    size: int | None
    val_fraction: float | None
    layout: str | None
    labels: list[Path] | None
    file_column: str | None
    label_column: str | None
    split_column: str | None

    @classmethod
    def from_args(cls, args: argparse.Namespace) -> Options:
        return cls(**{field.name: getattr(args, field.name) for field in fields(cls)})


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False
    parser.description = (
        "Write DEST/train/<class>/ and DEST/val/<class>/ from class folders, images with a CSV of "
        "labels, Hugging Face parquet files or WebDataset tar shards. SRC is never changed."
    )
    flag = parser.add_argument
    flag("source", type=Path, metavar="SRC", help="a folder, or one CSV, parquet or tar file")
    flag("destination", type=Path, metavar="DEST", help="a new or empty folder outside SRC")
    flag(
        "--size",
        type=pixels,
        metavar="N",
        help="shrink the short side of larger images to N pixels (default: keep their bytes)",
    )
    flag(
        "--val-fraction",
        type=fraction,
        metavar="F",
        help="fraction of each class to hold out if SRC has no validation split (default: 0.2)",
    )

    flag = parser.add_argument_group("where SRC is ambiguous").add_argument
    flag("--layout", choices=LAYOUTS, help="how SRC stores its images and labels")
    flag(
        "--labels",
        type=Path,
        action="append",
        metavar="CSV",
        help="the file of labels; repeat the flag if each split has its own",
    )
    flag(
        "--file-column",
        metavar="NAME",
        help="the column that names or holds the images; in tar shards, their suffix",
    )
    flag(
        "--label-column",
        metavar="NAME",
        help="the column of labels; in tar shards, a suffix or a JSON key",
    )
    flag("--split-column", metavar="NAME", help="the column that says train, val or test")


def pixels(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def fraction(text: str) -> float:
    if not 0 < float(text) < 1:
        raise argparse.ArgumentTypeError("must be above 0 and below 1")
    return float(text)
