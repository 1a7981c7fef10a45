"""The command's flags. This module imports no library, so that --help answers at once."""

import argparse
from pathlib import Path

from vision_recipes.flag_types import at_least

Options = argparse.Namespace  # the values of the flags below


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Write DEST/train/<class>/, DEST/val/<class>/ and DEST/manifest.csv from class folders, "
        "images with a table of labels, parquet files or tar shards. SRC is never changed."
    )
    flag = parser.add_argument_group("what to write").add_argument
    flag("source", type=Path, metavar="SRC", help="a folder, or one table, parquet or tar file")
    flag("destination", type=Path, metavar="DEST", help="a new or empty folder outside SRC")
    flag("--size", type=at_least(1), metavar="N", help="shrink larger images to a short side of N")
    about = "scale N-bit levels in 16-bit files to 8-bit files"
    flag("--bit-depth", type=int, choices=range(8, 33), metavar="N", help=about)
    about = "fraction of each class to hold out if SRC has no validation split (default: 0.2)"
    flag("--val-fraction", type=fraction, metavar="F", help=about)
    about = "keep images on one side if they share a value in this column, such as a patient's id"
    flag("--group-column", metavar="NAME", help=f"{about}; folder, folder1, folder2...; or none")
    about = r"the same, if they share what this regular expression finds in the path: 'patient\d+'"
    flag("--group-pattern", metavar="REGEX", help=about)
    flag("--link", action="store_true", help="make hard links, which share their bytes with SRC")

    flag = parser.add_argument_group("where SRC can be read in two ways").add_argument
    layouts = ("folders", "csv", "parquet", "webdataset")
    flag("--layout", choices=layouts, help="where the labels are; csv stands for any table")
    about = "read this table and no other; repeat the flag for several"
    flag("--labels", type=Path, action="append", default=[], metavar="FILE", help=about)
    about = "pass over this file, folder or pattern, relative to SRC; may be repeated"
    flag("--ignore", action="append", default=[], metavar="PATH", help=about)
    about = "of tables and sidecar files, such as cp1251 (default: UTF-8, UTF-16 or Windows-1252)"
    flag("--encoding", metavar="NAME", help=about)
    flag("--file-column", metavar="NAME", help="the column of images; in tar shards, their suffix")
    about = "the column of labels, a suffix or a JSON key; A,B,C for one-hot columns"
    flag("--label-column", metavar="NAME", help=about)
    flag("--split-column", metavar="NAME", help="the column that says train, val or test; or none")
    flag("--class-level", type=at_least(1), metavar="N", help="the level of the class folders")
    about = "what a cell or a name means: train, val, test, skip, or none if it is no split"
    flag("--split-value", type=split, action="append", default=[], metavar="NAME=SPLIT", help=about)
    about = "rename a label; OLD= leaves its images out"
    flag("--label-value", action="append", default=[], metavar="OLD=NEW", help=about)
    about = "take labels such as NA, a|b, or Dog beside dog, as classes"
    flag("--labels-as-written", action="store_true", help=about)
    flag("--skip-missing", action="store_true", help="go on without missing images or labels")


def fraction(text: str) -> float:
    if not 0 < float(text) < 1:
        raise argparse.ArgumentTypeError("must be above 0 and below 1")
    return float(text)


def split(text: str) -> tuple[str, str]:
    name, meaning = text.rsplit("=", 1)
    if meaning not in ("train", "val", "test", "skip", "none"):
        raise argparse.ArgumentTypeError("must end in =train, =val, =test, =skip or =none")
    return name, meaning
