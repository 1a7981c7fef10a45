"""Write a trained model as ONNX or safetensors, with its classes and preprocessing in JSON.

python export.py runs/lightning_resnet/1/last.ckpt model.onnx

ONNX needs `pip install onnx onnxscript onnxruntime`, and the other `pip install safetensors`.
"""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

sys.path[:0] = [str(Path(__file__).resolve().parent), str(Path(__file__).resolve().parents[1])]

import model_export
from resnet_checkpoint import load_classifier


def parse_args(argv: Sequence[str] | None = None) -> Namespace:
    return model_export.new_parser(__doc__).parse_args(argv)


def main(argv: Sequence[str] | None = None) -> None:
    model_export.export(parse_args(argv), load_classifier)


if __name__ == "__main__":
    main()
