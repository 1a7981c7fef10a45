"""Label pictures with a checkpoint. Writes a JSON line for each: path, classes, probabilities.

python predict.py runs/imagenet_elastic/checkpoint.pth.tar photo.jpg more_photos/
"""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

sys.path[:0] = [str(Path(__file__).resolve().parent), str(Path(__file__).resolve().parents[1])]

import torch

from elastic_checkpoint import read_checkpoint
from elastic_flags import at_least, short_errors
from elastic_machine import choose_device
from elastic_model import restore_model
from image_folder import normalise, unlabelled_batches, val_transform


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__,
        usage="%(prog)s CHECKPOINT PICTURE_OR_FOLDER... [flags]",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    flag = parser.add_argument
    flag("checkpoint", type=Path, metavar="CHECKPOINT")
    flag("pictures", type=Path, nargs="+", metavar="PICTURE_OR_FOLDER")
    flag("--top", type=at_least(1), default=5, metavar="K", help="classes a line (default: 5)")
    flag("--skip-bad-pictures", action="store_true", help="name unreadable files, and go on")
    flag("--device", choices=["auto", "cpu", "cuda", "mps"], default="auto", help="(default: auto)")
    return parser.parse_args(argv)


@torch.no_grad()
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    with short_errors(OSError, ValueError):
        device = choose_device(args.device)
        state = read_checkpoint(args.checkpoint)
        model = restore_model(state).to(device).eval()
        # The original's checkpoints have no names, so their outputs go by number.
        names = state["classes"] or [str(output) for output in range(state["model"]["outputs"])]
        transform = val_transform(state["model"]["image_size"])
        for paths, images in unlabelled_batches(args.pictures, transform, args.skip_bad_pictures):
            probabilities = model(normalise(images.to(device)))[:, : len(names)].softmax(1)
            top = probabilities.topk(min(args.top, len(names)))
            for path, values, labels in zip(paths, top.values.tolist(), top.indices.tolist()):
                classes = [names[label] for label in labels]
                print(json.dumps({"path": str(path), "classes": classes, "probabilities": values}))


if __name__ == "__main__":
    main()
