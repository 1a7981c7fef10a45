"""The command's flags. This module imports no heavy library, so that --help is fast."""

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
    flag(
        "--size",
        type=at_least(1),
        metavar="N",
        help="shrink larger images so that their short side is N pixels",
    )
    help_text = (
        "convert 16-bit images to 8 bits, given that their pixel values use N bits (8 to 32)"
    )
    flag("--bit-depth", type=int, choices=range(8, 33), metavar="N", help=help_text)
    help_text = "fraction of each class to hold out if SRC has no validation split (default: 0.2)"
    flag("--val-fraction", type=fraction, metavar="F", help=help_text)
    help_text = (
        "keep images in the same split if they share a value in this column, such as a patient "
        "id. Also accepts 'folder' (the image's own folder), 'folder1', 'folder2'... (its folder "
        "at that depth), or 'none' (no groups)"
    )
    flag("--group-column", metavar="NAME", help=help_text)
    help_text = (
        "keep images in the same split if this regular expression finds the same text in their "
        r"paths, such as 'patient\d+'"
    )
    flag("--group-pattern", metavar="REGEX", help=help_text)
    flag(
        "--link",
        action="store_true",
        help="make hard links instead of copies; editing one then changes the original too",
    )

    flag = parser.add_argument_group("how to read SRC, if it is ambiguous").add_argument
    layouts = ("folders", "csv", "parquet", "webdataset")
    flag("--layout", choices=layouts, help="where the labels are; csv stands for any table")
    help_text = (
        "read the labels from this table and ignore other tables; repeat the flag for several"
    )
    flag("--labels", type=Path, action="append", default=[], metavar="FILE", help=help_text)
    help_text = "skip this file, folder or pattern, relative to SRC; may be repeated"
    flag("--ignore", action="append", default=[], metavar="PATH", help=help_text)
    help_text = (
        "text encoding of tables and sidecar files, such as cp1251 (default: UTF-8, UTF-16 or "
        "Windows-1252)"
    )
    flag("--encoding", metavar="NAME", help=help_text)
    flag(
        "--file-column",
        metavar="NAME",
        help="the column that names or contains the images; for tar shards, the images' suffix",
    )
    help_text = (
        "the column, sidecar file suffix or JSON key that contains the labels; A,B,C for one-hot "
        "columns"
    )
    flag("--label-column", metavar="NAME", help=help_text)
    flag(
        "--split-column",
        metavar="NAME",
        help="the column that says train, val or test; 'none' if no column does",
    )
    flag(
        "--class-level",
        type=at_least(1),
        metavar="N",
        help="which level of nested folders gives the classes; 1 is the outermost",
    )
    help_text = (
        "treat the folder, file or cell NAME as train, val or test; 'skip' leaves its images "
        "out, and 'none' says that it is not a split; may be repeated"
    )
    flag(
        "--split-value",
        type=split,
        action="append",
        default=[],
        metavar="NAME=SPLIT",
        help=help_text,
    )
    help_text = "rename a label; OLD= with no new name leaves its images out; may be repeated"
    flag("--label-value", action="append", default=[], metavar="OLD=NEW", help=help_text)
    help_text = "make every distinct label a class, even NA, a|b, or both Dog and dog"
    flag("--labels-as-written", action="store_true", help=help_text)
    flag(
        "--skip-missing",
        action="store_true",
        help="continue even if listed images are missing or most labels are blank",
    )


def fraction(text: str) -> float:
    if not 0 < float(text) < 1:
        raise argparse.ArgumentTypeError("must be above 0 and below 1")
    return float(text)


def split(text: str) -> tuple[str, str]:
    name, meaning = text.rsplit("=", 1)
    if meaning not in ("train", "val", "test", "skip", "none"):
        raise argparse.ArgumentTypeError("must end in =train, =val, =test, =skip or =none")
    return name, meaning
