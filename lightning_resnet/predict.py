"""Label images with a trained model, and write one JSON line or CSV row for each.

python predict.py runs/lightning_resnet/1/last.ckpt photo.jpg more_photos/
"""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

sys.path[:0] = [str(Path(__file__).resolve().parent), str(Path(__file__).resolve().parents[1])]

import inference
from resnet_checkpoint import load_classifier


def parse_args(argv: Sequence[str] | None = None) -> Namespace:
    return inference.new_parser(__doc__).parse_args(argv)


def main(argv: Sequence[str] | None = None) -> None:
    inference.label_images(parse_args(argv), load_classifier)


if __name__ == "__main__":
    main()
