"""Label images with a checkpoint or with published weights. Writes a line for each image.

python predict.py runs/imagenet_elastic/checkpoint.pth.tar photo.jpg more_photos/
python predict.py timm/resnet50.a1_in1k photos/ --format csv > labels.csv
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

sys.path[:0] = [str(Path(__file__).resolve().parent), str(Path(__file__).resolve().parents[1])]

import inference
from elastic_classifier import load_classifier
from elastic_flags import add_preprocessing_flags


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = inference.new_parser(__doc__)
    add_preprocessing_flags(parser)
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> None:
    inference.label_images(parse_args(argv), load_classifier)


if __name__ == "__main__":
    main()
