"""Write any supported backbone as plain tensors, which old PyTorch opens safely.

  python export_backbone.py facebook/dinov2-small backbone.pth

train_ipu.py needs this form. Run this script on current PyTorch.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

sys.path[:0] = [str(Path(__file__).resolve().parent), str(Path(__file__).resolve().parents[1])]

import torch

from common.locking import atomic_write  # copy common/ with this folder

from dino_backbone import describe
from dino_flags import short_errors
from dino_weights import locate, read_backbone


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__,
        usage="%(prog)s WEIGHTS OUT.pth [flags]",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    flag = parser.add_argument
    flag("weights", metavar="WEIGHTS", help="a file, a model folder or a Hugging Face name")
    flag("output", type=Path, metavar="OUT.pth")
    flag("--checkpoint_key", "--checkpoint-key", default="teacher", help="(default: teacher)")
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    with short_errors(OSError, ValueError):
        if args.output.exists():
            raise FileExistsError(f"{args.output} is already there; name another file")
        weights = read_backbone(locate(args.weights), args.checkpoint_key)
        about = describe(weights)
        with atomic_write(args.output) as file:
            torch.save(weights, file)
    print(f"wrote {args.output}: width {about['width']}, depth {about['depth']}")


if __name__ == "__main__":
    main()
