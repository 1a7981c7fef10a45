"""The command's flags. This module imports no library, so that --help answers at once."""

import argparse
from pathlib import Path

from vision_recipes.data.prepare.flags import fraction


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Write the next version of a data set, with mended labels and more images. Every image "
        "keeps its split, and DEST/manifest.csv accounts for each. SRC is never changed."
    )
    flag = parser.add_argument_group("what to write").add_argument
    flag("source", type=path, metavar="SRC", help="class folders, alone or in train/, val/, test/")
    flag("destination", type=path, metavar="DEST", help="a new or empty folder outside SRC")
    about = "a CSV file with the columns path and label; a blank label removes the image"
    flag("--decisions", type=path, action="append", default=[], metavar="FILE", help=about)
    about = "class folders, or the CSV file of `predict --format csv`; may be repeated"
    flag("--add", type=path, action="append", default=[], metavar="MORE", help=about)
    about = "add the predictions from this confidence up (default: %(default)s)"
    flag("--min-confidence", type=probability, default=0.8, metavar="P", help=about)

    flag = parser.add_argument_group("less often").add_argument
    about = "the part that training holds out of a SRC without val/, and that is held out of "
    about += "added class folders (default: %(default)s)"
    flag("--val-fraction", "--val_fraction", type=fraction, default=0.2, metavar="F", help=about)
    about = "keep added images on one side if they share what this regular expression finds in "
    about += r"the path, such as 'patient\d+'; or none"
    flag("--group-pattern", metavar="REGEX", help=about)
    about = "of the CSV files, such as cp1251 (default: UTF-8, UTF-16 or Windows-1252)"
    flag("--encoding", metavar="NAME", help=about)
    flag("--link", action="store_true", help="make hard links, which share their bytes with SRC")
    parser.set_defaults(size=None, bit_depth=None)  # prepare's steps then copy the bytes unchanged


def path(text: str) -> Path:
    return Path(text).expanduser()  # a shell leaves the ~ in --add=~/photos


def probability(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise argparse.ArgumentTypeError("must be from 0 to 1")
    return float(text)
