"""Write a ViT backbone as plain tensors, which old PyTorch opens safely.

  python export_backbone.py facebook/dinov2-small backbone.pth

train_ipu.py needs this form. Run this script on current PyTorch.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path[:0] = [str(HERE), str(HERE.parent)]  # for this folder's files, and for common/

import torch

from common.locking import atomic_write

import flags
import weights
from model import HEAD_WIDTH, describe_vit
from published import published_flags


def needed_flags(name: str, width: int) -> str:
    """The flags that replace the weights' config files, wherever those differ from the defaults."""
    defaults = {**vars(flags.build_parser().parse_args([])), "num_heads": width // HEAD_WIDTH}
    stated = published_flags(name)
    stated.pop("timm_model", None)
    if "image_size" in stated:  # always give --resize too, or --image-size would rescale it
        defaults["resize"] = None
    words = []
    for flag, value in stated.items():
        if value not in (None, defaults[flag]):
            words += [flags.as_flag(flag), *(value if isinstance(value, list) else [value])]
    return " ".join(map(str, words))


@flags.short_errors()
def main(argv: flags.Argv = None) -> None:
    raw = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=raw, allow_abbrev=False)
    add = parser.add_argument
    add("weights", type=flags.weights_name, help="a file, a model folder or a Hugging Face name")
    add("output", type=flags.path, help="the .pth file to write")
    add(
        "--checkpoint_key",
        "--checkpoint-key",
        default="teacher",
        help="which network of a DINO checkpoint to use: teacher or student",
    )
    args = parser.parse_args(argv)
    if args.output.exists():
        raise FileExistsError(f"{args.output} already exists; name another file")

    tensors = weights.read_vit(weights.locate(args.weights), args.checkpoint_key)
    info = describe_vit(tensors)
    needed = needed_flags(args.weights, info.width)
    with atomic_write(args.output) as file:
        torch.save(tensors, file)
    print(f"wrote {args.output}: width {info.width}, depth {info.depth}")
    if needed:
        print(f"note: the file contains only tensors, so use it with {needed}")


if __name__ == "__main__":
    main()
