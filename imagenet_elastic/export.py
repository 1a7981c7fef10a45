"""Write a checkpoint or published weights as ONNX or safetensors, with a JSON file beside it.

python export.py runs/imagenet_elastic/checkpoint.pth.tar model.onnx
python export.py runs/imagenet_elastic/checkpoint.pth.tar model.safetensors

ONNX needs `pip install onnx onnxscript onnxruntime`.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

sys.path[:0] = [str(Path(__file__).resolve().parent), str(Path(__file__).resolve().parents[1])]

import model_export
from elastic_classifier import load_classifier
from elastic_flags import add_preprocessing_flags


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = model_export.new_parser(__doc__)
    add_preprocessing_flags(parser)
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> None:
    model_export.export(parse_args(argv), load_classifier)


if __name__ == "__main__":
    main()
