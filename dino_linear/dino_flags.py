"""The command line, which train.py and train_ipu.py share."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

CACHE = Path("~/.cache/vision-recipes/dino_linear")
DEFAULT_WEIGHTS = "facebook/dinov2-small"
WIDTHS = {"vit_tiny": 192, "vit_small": 384, "vit_base": 768, "vit_large": 1024, "vit_giant": 1536}


def at_least(low: float, kind: type = int) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= kind(text) <= 1e18:
            raise argparse.ArgumentTypeError(f"must be from {low} to 1e18, not {text}")
        return kind(text)

    return number


def flag_group(parser: argparse.ArgumentParser, title: str) -> Callable[..., None]:
    """Give a function that declares a flag in one line. Hyphens work in place of underscores."""
    group = parser.add_argument_group(title)

    def flag(names: str, kind: Any, default: Any, text: str, **more: Any) -> None:
        spellings = [each for name in names.split() for each in (name, name.replace("_", "-"))]
        if kind is bool:
            more["action"] = "store_true"
        else:
            metavar = None if "choices" in more else {Path: "PATH", str: "NAME"}.get(kind, "N")
            more = {"type": kind, "metavar": metavar, **more}
            text += " (default: %(default)s)" if default not in (None, "", []) else ""
        group.add_argument(*dict.fromkeys(spellings), default=default, help=text, **more)

    return flag


def build_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description,
        usage="%(prog)s --data_path DIR [flags]",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    count = at_least(1)

    flag = flag_group(parser, "data")
    flag("--data_path", Path, None, "holds train/ and val/, with a folder per class", required=True)
    flag("--num_labels", at_least(2), None, "outputs of the head (default: one per class)")
    flag("--image-size", count, 224, "px; a multiple of the patch size")
    flag("--skip-bad-pictures", bool, False, "leave out and count unreadable files")
    flag("--num_workers", at_least(0), None, "loader processes per rank (default: by the cores)")

    flag = flag_group(parser, "backbone")
    sources = f"a file, a model folder or a Hugging Face name (default: {DEFAULT_WEIGHTS})"
    flag("--pretrained_weights", str, None, sources)
    flag("--checkpoint_key", str, "teacher", "which network of a training checkpoint")
    flag("--arch", str, None, "only checked against the weights", choices=WIDTHS)
    flag("--patch_size", count, None, "only checked against the weights")
    flag("--num-heads", count, None, "which the weights do not tell (default: the width over 64)")
    flag("--n_last_blocks", count, None, "use the class tokens of this many blocks (default: 4)")
    flag("--patch-mean", bool, False, "also use the mean of the last block's patch tokens")

    flag = flag_group(parser, "head")
    flag("--epochs", count, 100, "passes over the training set")
    flag("--lr", at_least(0, float), None, "for a batch of 256, scaled linearly (default: try 8)")
    flag("--batch_size", count, None, "per process and pass (default: a global batch of 256)")
    flag("--ga", count, None, "passes of --batch_size per optimizer step (default: 1)")

    flag = flag_group(parser, "run")
    flag("--output", Path, None, "run folder (default: runs/dino_linear/<n>)")
    flag("--resume", bool, False, "go on from --output, or from the newest run")
    flag("--evaluate", Path, None, "score this checkpoint's head and stop")
    flag("--max-steps", count, None, "save, validate and stop after step N")
    flag("--seed", at_least(0), 0, "of the head, the order and the augmentation")
    flag("--log", Path, Path("linear.log"), "keeps what is printed, in the run folder")
    flag("--save_freq", count, 10, "also keep the head every N epochs, as linear_<epoch>.pth")
    flag("--print_freq", count, 10, "steps between lines of a log; epochs, on cached features")
    return parser


@contextmanager
def short_errors(*kinds: type[Exception]) -> Iterator[None]:
    """End with the message and status 2 on these errors. Any other is a bug: it keeps its trace."""
    try:
        yield
    except kinds as error:
        print(f"error: {error}", file=sys.stderr, flush=True)
        raise SystemExit(2) from None
    except KeyboardInterrupt:
        print("interrupted; the cache is kept, and --resume goes on with a head", file=sys.stderr)
        raise SystemExit(130) from None
