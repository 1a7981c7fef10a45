"""Label pictures with a checkpoint. Writes a JSON line for each: path, classes, probabilities.

python predict.py runs/dino_linear/1/checkpoint.pth photo.jpg more_photos/
"""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

sys.path[:0] = [str(Path(__file__).resolve().parent), str(Path(__file__).resolve().parents[1])]

import torch
import torch.nn.functional as F

from dino_backbone import Backbone, describe
from dino_checkpoint import adopt_features, check_backbone, recognise
from dino_flags import at_least, short_errors
from dino_machine import choose_device
from dino_weights import locate, open_safely, read_backbone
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
    flag("--pretrained_weights", "--pretrained-weights", help="the backbone, if it has moved")
    flag("--skip-bad-pictures", action="store_true", help="name unreadable files, and go on")
    flag("--device", choices=["auto", "cpu", "cuda", "mps"], default="auto", help="(default: auto)")
    # This example's checkpoints set these. Graphcore's and DINO's do not.
    parser.set_defaults(checkpoint_key="teacher", image_size=224, patch_mean=False)
    parser.set_defaults(n_last_blocks=None, num_heads=None, arch=None, patch_size=None)
    return parser.parse_args(argv)


@torch.no_grad()
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    with short_errors(OSError, ValueError):
        device = choose_device(args.device)
        checkpoint = recognise(open_safely(args.checkpoint), args.checkpoint)
        adopt_features(args, checkpoint)
        weights = read_backbone(locate(args.pretrained_weights), args.checkpoint_key)
        check_backbone(args, checkpoint, describe(weights))
        backbone = Backbone(weights, args).to(device)
        weight, bias = (checkpoint["state_dict"][name].to(device) for name in ("weight", "bias"))
        names = checkpoint["classes"] or [str(output) for output in range(len(bias))]
        transform = val_transform(args.image_size, bicubic=True)
        for paths, images in unlabelled_batches(args.pictures, transform, args.skip_bad_pictures):
            logits = F.linear(backbone(normalise(images.to(device))), weight, bias)
            top = logits[:, : len(names)].softmax(1).topk(min(args.top, len(names)))
            for path, values, labels in zip(paths, top.values.tolist(), top.indices.tolist()):
                classes = [names[label] for label in labels]
                print(json.dumps({"path": str(path), "classes": classes, "probabilities": values}))


if __name__ == "__main__":
    main()
