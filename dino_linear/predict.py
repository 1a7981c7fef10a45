"""Label images with a checkpoint. Writes a line for each image.

python predict.py runs/dino_linear/1/checkpoint.pth photo.jpg more_photos/
python predict.py runs/dino_linear/1/checkpoint.pth photos/ --format csv > labels.csv

The checkpoint names its backbone. If that has moved, give --pretrained_weights.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

sys.path[:0] = [str(Path(__file__).resolve().parent), str(Path(__file__).resolve().parents[1])]

import inference
from dino_classifier import load_classifier
from dino_flags import add_backbone_flags
from plumbing import parse_flags


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = inference.new_parser(__doc__)
    add_backbone_flags(parser)
    return parse_flags(parser, argv, argparse.Namespace())


def main(argv: Sequence[str] | None = None) -> None:
    inference.label_images(parse_args(argv), load_classifier)


if __name__ == "__main__":
    main()
