"""Write a checkpoint with its backbone as ONNX or safetensors, with a JSON file beside it.

python export.py runs/dino_linear/1/checkpoint.pth model.onnx
python export.py runs/dino_linear/1/checkpoint.pth model.safetensors

ONNX needs `pip install onnx onnxscript onnxruntime`.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

sys.path[:0] = [str(Path(__file__).resolve().parent), str(Path(__file__).resolve().parents[1])]

import model_export
from dino_classifier import load_classifier
from dino_flags import add_backbone_flags
from plumbing import parse_flags


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = model_export.new_parser(__doc__)
    add_backbone_flags(parser)
    return parse_flags(parser, argv, argparse.Namespace())


def main(argv: Sequence[str] | None = None) -> None:
    model_export.export(parse_args(argv), load_classifier)


if __name__ == "__main__":
    main()
