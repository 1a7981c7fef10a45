"""The flags of `vision-recipes explain`. No large library is imported, so --help is fast."""

from __future__ import annotations

import argparse
from pathlib import Path

MAX_IMAGES = 200  # more would make a page too long to read, and larger than 20 MB


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s RUN [IMAGE_OR_FOLDER ...] [flags]"
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="a run folder or a checkpoint")
    images = add(
        "images",
        type=Path,
        nargs="+",
        default=[],
        metavar="IMAGE_OR_FOLDER",
        help=f"the images to explain, at most {MAX_IMAGES} (default: the run's worst mistakes)",
    )
    images.required = False  # with nargs="*", images that follow a flag would be refused
    add(
        "--output",
        type=Path,
        metavar="PAGE.html",
        help="the page to write (default: explain.html in the run folder)",
    )
    add("--data", type=Path, metavar="DIR", help="the run's image folder, if it has moved")
    add(
        "--code",
        type=Path,
        metavar="FOLDER",
        help="the folder of your edited copy of the example, if the run was trained with one",
    )
    add("--device", default="auto", help="where to run the model: auto, cpu, cuda or mps")
