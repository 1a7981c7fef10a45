"""Write a ViT backbone as plain tensors, which old PyTorch opens safely.

  python export_backbone.py facebook/dinov2-small backbone.pth

train_ipu.py needs this form. Run this script on current PyTorch.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path[:0] = [str(HERE), str(HERE.parent)]  # for the siblings, and for common/

import torch

from common.locking import atomic_write

import plumbing
import weights
from flags import Config
from model import HEAD_WIDTH, describe_vit
from published import published_flags


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    raw = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=raw, allow_abbrev=False)
    add = parser.add_argument
    add("weights", metavar="WEIGHTS", help="a file, a model folder or a Hugging Face name")
    add("output", type=Path, metavar="OUT.pth", help="the file to write")
    plumbing.add_flags(parser, Config, ["checkpoint_key"])
    parser.set_defaults(checkpoint_key=Config.checkpoint_key)
    return parser.parse_args(argv)


def needed_flags(name: str, width: int) -> str:
    """The flags that say what the weights' config files said, where that is not the default."""
    defaults = {**Config().features, "num_heads": width // HEAD_WIDTH}
    published = published_flags(name, typed={})
    published.pop("timm_model", None)
    if "image_size" in published:  # or it would rescale the default --resize
        defaults["resize"] = None
    words = []
    for flag, value in published.items():
        if value not in (None, defaults[flag]):
            words.append(f"--{flag.replace('_', '-')}")
            words.extend(map(str, value if isinstance(value, tuple) else [value]))
    return " ".join(words)


@plumbing.short_errors()
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    if args.output.exists():
        raise FileExistsError(f"{args.output} is already there; name another file")
    tensors = weights.read_vit(weights.locate(args.weights), args.checkpoint_key)
    about = describe_vit(tensors)
    flags = needed_flags(args.weights, about.width)
    with atomic_write(args.output) as file:
        torch.save(tensors, file)
    print(f"wrote {args.output}: width {about.width}, depth {about.depth}")
    if flags:
        print(f"note: the file holds only tensors, so use it with {flags}")


if __name__ == "__main__":
    main()
