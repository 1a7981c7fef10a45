"""Write a .mdl or a .pt as ONNX, with the input `data` and the outputs `logits` and `softmax`.

  python export.py resnext_model_90.mdl model.onnx --image_size 224

`data` is (batch, channels, size, size): blue, green and red, each as (value - mean) / std.
"""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path[:0] = [str(HERE), str(HERE.parent)]  # for the siblings, and for common/
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime reads it when imported

import onnx
import onnxruntime
import torch
from google.protobuf.message import DecodeError
from torch import Tensor, nn

from common.locking import atomic_write

import checkpoint
import plumbing
import start
from flags import SIDE
from plumbing import UsageError
from ranks import SIGTERM_STATUS, Sigterm
from train import create_model

INPUTS, OUTPUTS = ["data"], ["logits", "softmax"]
TOLERANCE = 1e-3  # between onnxruntime and PyTorch, as a fraction of the largest logit


class WithSoftmax(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, data: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.model(data)
        return logits, logits.softmax(1)


@torch.no_grad()
def to_onnx(model: nn.Module, data: Tensor) -> bytes:
    """The ONNX file's content, if onnxruntime gives the model's logits for three images `data`."""
    ours, _ = model(data)
    if not ours.isfinite().all():
        raise UsageError("the checkpoint's logits are not finite: it has diverged")
    program = torch.onnx.export(
        model,
        (data[:2],),  # so the check on all three shows that the batch size is free
        input_names=INPUTS,
        output_names=OUTPUTS,
        dynamic_shapes=({0: torch.export.Dim("batch")},),
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    on_cpu = partial(onnxruntime.InferenceSession, providers=["CPUExecutionProvider"])
    program.initialize_inference_session(on_cpu)
    theirs, _ = program(data)
    error = (theirs - ours).abs().max() / ours.abs().max().clamp(min=1e-6)
    if not error < TOLERANCE:
        raise UsageError(f"onnxruntime's logits are {error:.1e} off PyTorch's; nothing is written")
    print(f"onnxruntime's logits are within {error:.1e} of PyTorch's")
    for node in program.model.graph:
        node.metadata_props.clear()  # stack traces, with the paths of this computer
    return program.model_proto.SerializeToString()


def is_exported(path: Path) -> bool:
    """An export may replace an earlier export, and no other file."""
    try:
        graph = onnx.load_model_from_string(path.read_bytes()).graph
    except DecodeError:
        return False
    return [end.name for end in (*graph.input, *graph.output)] == INPUTS + OUTPUTS


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("checkpoint", type=Path, metavar="CHECKPOINT", help="a .mdl or a .pt")
    parser.add_argument("output", type=Path, metavar="OUT.onnx", help="the file to write")
    size = "side of the input images, in px (default: a .pt's own, or 224)"
    parser.add_argument("--image-size", "--image_size", type=SIDE, metavar="N", help=size)
    return parser.parse_args(argv)


@plumbing.short_errors()
@plumbing.safe_printing()
def main(argv: Sequence[str] | None = None) -> None:
    command = parse_args(argv)
    output = command.output
    if output.exists() and not is_exported(output):
        raise UsageError(f"{output} exists, and is not from an export; choose another name")
    saved = checkpoint.read(command.checkpoint)
    args = start.loaded_config({}, saved)
    model = WithSoftmax(start.build_model(create_model, args, saved)).eval()
    size = command.image_size or args.image_size
    content = to_onnx(model, torch.randn(3, args.num_channels, size, size))
    output.parent.mkdir(parents=True, exist_ok=True)
    with Sigterm() as sigterm, atomic_write(output) as file:  # SIGTERM waits for the whole file
        file.write(content)
    print(f"wrote {output}")
    if sigterm.received:
        raise SystemExit(SIGTERM_STATUS)


if __name__ == "__main__":
    main()
