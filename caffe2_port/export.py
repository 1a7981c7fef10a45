"""Write a .mdl or a .pt as ONNX, with the input `data` and the outputs `logits` and `softmax`.

  python export.py resnext_model_90.mdl model.onnx --image_size 224

`data` is (batch, channels, size, size): blue, green and red, each as (value - mean) / deviation.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

sys.path[:0] = [str(Path(__file__).resolve().parent), str(Path(__file__).resolve().parents[1])]

import onnxruntime
import torch
from torch import Tensor, nn

from common.locking import atomic_write  # copy common/ with this folder

from c2_checkpoint import read_checkpoint, restore_network
from c2_flags import at_least, short_errors


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__,
        usage="%(prog)s CHECKPOINT OUT.onnx [flags]",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    flag = parser.add_argument
    flag("checkpoint", type=Path, metavar="CHECKPOINT")
    flag("onnx", type=Path, metavar="OUT.onnx")
    flag("--image_size", "--image-size", type=at_least(7), help="(default: a .pt's own, or 224)")
    return parser.parse_args(argv)


class WithSoftmax(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, data: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.network(data)
        return logits, logits.softmax(1)


@torch.no_grad()
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    with short_errors(OSError, ValueError):
        if args.onnx.exists() and args.onnx.suffix != ".onnx":
            raise FileExistsError(f"{args.onnx} is there, and is no .onnx file to replace")
        checkpoint = read_checkpoint(args.checkpoint)
        args.onnx.parent.mkdir(parents=True, exist_ok=True)
    model = WithSoftmax(restore_network(checkpoint)).eval()
    size = args.image_size or checkpoint.get("settings", {}).get("image_size", 224)
    data = torch.randn(3, checkpoint["network"]["num_channels"], size, size)

    program = torch.onnx.export(
        model,
        (data[:2],),
        input_names=["data"],
        output_names=["logits", "softmax"],
        dynamic_shapes=({0: torch.export.Dim("batch")},),
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    content = program.model_proto.SerializeToString()

    # Another batch size than the traced one shows that it is free.
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    theirs, ours = session.run(["logits"], {"data": data.numpy()})[0], model(data)[0].numpy()
    error = abs(theirs - ours).max() / abs(ours).max()
    with short_errors(OSError, ValueError):
        if not error < 1e-3:
            raise ValueError(
                f"onnxruntime's logits are {error:.1e} off PyTorch's; nothing is written"
            )
        with atomic_write(args.onnx) as file:
            file.write(content)
    print(f"wrote {args.onnx}; onnxruntime's logits are within {error:.1e} of PyTorch's")


if __name__ == "__main__":
    main()
