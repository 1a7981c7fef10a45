"""Write a .mdl or a .pt as ONNX, with the input `data` and the outputs `logits` and `softmax`.

  python export.py resnext_model_90.mdl model.onnx --image_size 224

`data` is (batch, channels, size, size): blue, green and red, each as (value - mean) / std.
"""

from __future__ import annotations

import argparse
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path

sys.path[:0] = [str(Path(__file__).resolve().parent), str(Path(__file__).resolve().parents[1])]

import onnxruntime
import torch
from torch import Tensor, nn

from common.locking import atomic_write  # copy common/ with this folder

from c2_checkpoint import Checkpoint, read_checkpoint, restore_network
from c2_flags import Config
from c2_settings import check_side
from plumbing import at_least, flag_group, new_parser, safe_printing, short_errors

TOLERANCE = 1e-3  # between onnxruntime and PyTorch, as a fraction of the largest logit


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = new_parser(__doc__, "CHECKPOINT OUT.onnx [flags]")
    parser.add_argument("checkpoint", type=Path, metavar="CHECKPOINT", help="a .mdl or a .pt")
    parser.add_argument("onnx", type=Path, metavar="OUT.onnx", help="the file to write")
    flag = flag_group(parser, "input")
    size = "side of the input images, in pixels (default: a .pt's own, or 224)"
    flag("--image_size --image-size", at_least(7), None, size)
    return parser.parse_args(argv)


class WithSoftmax(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, data: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.network(data)
        return logits, logits.softmax(1)


def load_network(checkpoint: Checkpoint) -> tuple[nn.Module, Config]:
    """The network of train.py's create_model with these weights, and the flags that made it."""
    train = runpy.run_path(str(Path(__file__).resolve().with_name("train.py")))
    args = train["parse_args"](["--train_data", "null"])
    vars(args).update(checkpoint["network"] | checkpoint.get("settings", {}))
    return restore_network(checkpoint, train["create_model"](args, args.num_labels)), args


def to_onnx(model: nn.Module, data: Tensor) -> bytes:
    program = torch.onnx.export(
        model,
        (data,),
        input_names=["data"],
        output_names=["logits", "softmax"],
        dynamic_shapes=({0: torch.export.Dim("batch")},),
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    return program.model_proto.SerializeToString()


def relative_error(content: bytes, model: nn.Module, data: Tensor) -> float:
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    (theirs,) = session.run(["logits"], {"data": data.numpy()})
    ours, _ = model(data)
    return float((torch.from_numpy(theirs) - ours).abs().max() / ours.abs().max().clamp(min=1e-6))


@safe_printing()
@torch.no_grad()
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    with short_errors(OSError, ValueError):
        if args.onnx.exists() and args.onnx.suffix != ".onnx":
            raise FileExistsError(f"{args.onnx} is there, and is no .onnx file to replace")
        network, trained = load_network(read_checkpoint(args.checkpoint))
        size = args.image_size or trained.image_size
        check_side("image_size", size)
        model = WithSoftmax(network).eval()
        data = torch.randn(3, trained.num_channels, size, size)
        logits, _ = model(data)
        if not logits.isfinite().all():
            raise ValueError(f"the logits of {args.checkpoint} are not finite: it has diverged")

        content = to_onnx(model, data[:2])
        error = relative_error(content, model, data)  # of three images, so the batch size is free
        if not error < TOLERANCE:
            raise ValueError(
                f"onnxruntime's logits are {error:.1e} off PyTorch's; nothing is written"
            )
        args.onnx.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(args.onnx) as file:
            file.write(content)
    print(f"wrote {args.onnx}; onnxruntime's logits are within {error:.1e} of PyTorch's")


if __name__ == "__main__":
    main()
