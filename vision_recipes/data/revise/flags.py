"""The command's flags. This module imports no heavy library, so that --help is fast."""

import argparse
from pathlib import Path

from vision_recipes.data.prepare.flags import fraction


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Write the next version of a data set, with fixed labels and more images. Every image "
        "keeps its split, and DEST/manifest.csv lists them all. SRC is never changed."
    )
    flag = parser.add_argument_group("what to write").add_argument
    flag("source", type=path, metavar="SRC", help="class folders, alone or in train/, val/, test/")
    flag("destination", type=path, metavar="DEST", help="a new or empty folder outside SRC")
    help_text = (
        "a CSV file with the columns path and label; a blank label removes the image; may be "
        "repeated"
    )
    flag("--decisions", type=path, action="append", default=[], metavar="FILE", help=help_text)
    help_text = (
        "images to add: class folders, or the CSV file of `predict --format csv`; may be repeated"
    )
    flag("--add", type=path, action="append", default=[], metavar="MORE", help=help_text)
    help_text = "add only predictions with at least this confidence (default: %(default)s)"
    flag("--min-confidence", type=probability, default=0.8, metavar="P", help=help_text)

    flag = parser.add_argument_group("less common options").add_argument
    help_text = (
        "the fraction to hold out for validation, from a SRC without val/ (as in training) and "
    )
    help_text += "from added class folders (default: %(default)s)"
    flag(
        "--val-fraction", "--val_fraction", type=fraction, default=0.2, metavar="F", help=help_text
    )
    help_text = "keep added images in the same split if this regular expression finds the same "
    help_text += r"text in their paths, such as 'patient\d+'; 'none' skips the check for such ids"
    flag("--group-pattern", metavar="REGEX", help=help_text)
    help_text = (
        "text encoding of the CSV files, such as cp1251 (default: UTF-8, UTF-16 or Windows-1252)"
    )
    flag("--encoding", metavar="NAME", help=help_text)
    flag(
        "--link",
        action="store_true",
        help="make hard links instead of copies; editing one then changes the original too",
    )
    parser.set_defaults(size=None, bit_depth=None)  # prepare's steps then copy the bytes unchanged


def path(text: str) -> Path:
    return Path(text).expanduser()  # a shell does not expand the ~ in --add=~/photos


def probability(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise argparse.ArgumentTypeError("must be from 0 to 1")
    return float(text)
