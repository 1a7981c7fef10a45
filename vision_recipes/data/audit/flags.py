"""The command's flags. This module imports no heavy library, so that --help is fast."""

from __future__ import annotations

import argparse
from pathlib import Path

from vision_recipes.flag_types import at_least

VAL_FRACTION = 0.2  # as in training, and in `revise`


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False
    parser.description = (
        "Find likely wrong labels and duplicate images in DIR, and write a page to review them. "
        "It uses dino_linear's features and their cache. DIR is never changed."
    )
    flag = parser.add_argument
    layout = "a folder per class, alone or in train/, val/ and test/"
    flag("folder", type=Path, metavar="DIR", help=layout)
    flag(
        "--output",
        type=Path,
        default=Path("audit"),
        metavar="OUT",
        help="the folder for labels.csv, duplicates.csv and audit.html (default: %(default)s)",
    )
    held = (
        "the fraction of each class that training holds out if DIR has no val/ (default: "
        "%(default)s)"
    )
    flag(
        "--val-fraction", "--val_fraction", type=float, default=VAL_FRACTION, metavar="X", help=held
    )

    flag = parser.add_argument_group("features, with dino_linear's defaults").add_argument
    backbone = "the backbone: a file, a model folder or a Hugging Face name"
    flag("--weights", "--pretrained_weights", metavar="NAME", help=backbone)
    size = "size of the backbone's input, in pixels; half the size is about four times as fast"
    flag("--image-size", "--image_size", type=at_least(1), metavar="N", help=size)
    flag(
        "--cache-dir",
        "--cache_dir",
        type=Path,
        metavar="FOLDER",
        help="the folder in which features are cached",
    )
    flag("--device", choices=["auto", "cpu", "cuda", "mps"], help="where the backbone runs")
    flag(
        "--precision",
        choices=["auto", "fp32", "bf16", "fp16"],
        help="the backbone's floating-point format",
    )
    flag(
        "--workers",
        "--num_workers",
        type=at_least(0),
        metavar="N",
        help="the number of processes that load images",
    )
