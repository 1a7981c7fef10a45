"""Write a .mdl or a .pt as ONNX, with the input `data` and the outputs `logits` and `softmax`.

  python export.py resnext_model_90.mdl model.onnx --image_size 224

`data` is (batch, channels, size, size): blue, green and red, each as (value - mean) / std.
The file's metadata has the classes and the preprocessing flags as JSON, under `description`.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
from functools import partial
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path[:0] = [str(HERE), str(HERE.parent)]  # for this folder's files, and for common/
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime reads it when imported

import onnx
import onnxruntime
import torch
from google.protobuf.message import DecodeError
from torch import Tensor, nn

from common.locking import BLANK_CHECKSUM, atomic_write, with_checksum

import flags
from flags import Argv, UsageError
from train import load_classifier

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
def to_onnx(model: nn.Module, data: Tensor, description: str) -> bytes:
    """Return the ONNX file's content, after checking its logits on the three images in `data`."""
    ours, _ = model(data)
    if not ours.isfinite().all():
        raise UsageError("the checkpoint's logits are not finite: it has diverged")
    program = torch.onnx.export(
        model,
        (data[:2],),  # exporting with two images and checking with three tests the batch axis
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
        raise UsageError(
            f"onnxruntime's logits differ from PyTorch's by {error:.1e} of the largest, "
            "so nothing was written"
        )
    print(f"onnxruntime's logits are within {error:.1e} of PyTorch's")
    for node in program.model.graph:
        node.metadata_props.clear()  # remove the stack traces, which contain local file paths
    program.model.metadata_props.update(description=description, checksum=BLANK_CHECKSUM)
    return with_checksum(program.model_proto.SerializeToString())


def is_exported(path: Path) -> bool:
    """Whether this script wrote the file. Only such a file may be overwritten."""
    try:
        graph = onnx.load_model_from_string(path.read_bytes()).graph
    except DecodeError:
        return False
    return [end.name for end in (*graph.input, *graph.output)] == INPUTS + OUTPUTS


@flags.short_errors()
def main(argv: Argv = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=flags.HelpWithDefaults, allow_abbrev=False
    )
    add = parser.add_argument
    add("checkpoint", type=flags.path, metavar="CHECKPOINT", help="a .mdl, a .pt or a run folder")
    add("output", type=flags.path, metavar="OUT.onnx", help="the file to write")
    add(
        "--image-size",
        type=flags.side,
        help="height and width of the input; by default the size saved in a .pt, or 224 for a .mdl",
    )
    options = parser.parse_args(flags.respell_flags(argv, parser))
    output = options.output
    if output.exists() and not is_exported(output):
        raise UsageError(f"{output} exists, and is not from an export; choose another name")

    model, classes, args = load_classifier(options.checkpoint)
    size = options.image_size or args.image_size
    preprocessing = {name: getattr(args, name) for name in flags.INPUT_FLAGS}
    preprocessing.update(image_size=size, resize=max(args.resize, size))
    description = json.dumps({"format_version": 1, "classes": classes, **preprocessing})
    data = torch.randn(3, args.num_channels, size, size)
    content = to_onnx(WithSoftmax(model).eval(), data, description)
    output.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(output) as file:
        file.write(content)
    print(f"wrote {output}")


if __name__ == "__main__":
    main()
