"""The flags of `vision-recipes explain`. It imports no library, so that --help is quick."""

from __future__ import annotations

import argparse
from pathlib import Path

MAX_IMAGES = 200  # more would make a page too long to read, and of over 20 MB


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
        help=f"at most {MAX_IMAGES} images; without any, the run's worst mistakes",
    )
    images.required = False  # with nargs="*", images that follow a flag would be refused
    add("--output", type=Path, metavar="PAGE.html", help="default: explain.html in the run folder")
    add("--data", type=Path, metavar="DIR", help="the run's image folder, if that has moved")
    add("--code", type=Path, metavar="FOLDER", help="the edited copy that made the run")
    add("--device", default="auto", help="auto, cpu, cuda or mps")
