"""Write a ViT backbone as plain tensors, which old PyTorch opens safely.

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
from dino_flags import preprocessing_flags
from dino_hub import locate
from dino_published import Published, read_published
from dino_weights import read_backbone
from plumbing import new_parser, short_errors


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = new_parser(__doc__, "WEIGHTS OUT.pth [flags]")
    flag = parser.add_argument
    flag("weights", metavar="WEIGHTS", help="a file, a model folder or a Hugging Face name")
    flag("output", type=Path, metavar="OUT.pth", help="the file to write")
    network = "which network to take from a training checkpoint (default: teacher)"
    flag("--checkpoint_key", "--checkpoint-key", default="teacher", help=network)
    return parser.parse_args(argv)


def needed_flags(published: Published, width: int) -> list[str]:
    """The flags that say what the weights' config files said, where that is not the default."""
    values = preprocessing_flags(published.preprocessing)
    defaults = preprocessing_flags(Published().preprocessing)
    values = {} if values == defaults else values
    if published.num_heads not in (None, width / 64):
        values["num_heads"] = published.num_heads
    if published.norm_eps:
        values["norm_eps"] = published.norm_eps
    words = []
    for name, value in values.items():
        words.append(f"--{name.replace('_', '-')}")
        words.extend(map(str, value if isinstance(value, list) else [value]))
    return words


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    with short_errors(OSError, ValueError):
        if args.output.exists():
            raise FileExistsError(f"{args.output} is already there; name another file")
        source = locate(args.weights)
        weights = read_backbone(source, args.checkpoint_key)
        about = describe(weights)
        flags = needed_flags(read_published(args.weights, source), about["width"])
        with atomic_write(args.output) as file:
            torch.save(weights, file)
    print(f"wrote {args.output}: width {about['width']}, depth {about['depth']}")
    if flags:
        print(f"note: the file holds only tensors, so use it with {' '.join(flags)}")


if __name__ == "__main__":
    main()
