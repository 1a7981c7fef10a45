"""The command line, and the short errors that answer a mistake in it."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

RUNS = Path("runs/imagenet_elastic")  # fixed, since a restarted job must find it
FROM_SCRATCH = {"epochs": 90, "lr": 0.1, "lr_schedule": "step", "warmup_epochs": 0.0}
FINE_TUNING = {"epochs": 10, "lr": 0.02, "lr_schedule": "cosine", "warmup_epochs": 0.5}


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
        usage="%(prog)s DIR [flags]",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    count, amount = at_least(1), at_least(0, float)

    flag = flag_group(parser, "data")
    flag("data", Path, None, "holds train/ and val/, with a folder per class", metavar="DIR")
    flag("--image-size", count, None, "px (default: 224, or the checkpoint's)")
    flag("--skip-bad-pictures", bool, False, "leave out and count unreadable files")
    flag("-j --workers", at_least(0), None, "loader processes per rank (default: by the cores)")

    flag = flag_group(parser, "model")
    flag("-a --arch", str, "resnet18", "a torchvision classifier")
    sources = "a file, a torchvision name (DEFAULT) or a Hugging Face one (timm/resnet18.a1_in1k)"
    flag("--weights", str, None, f"start from {sources}")

    flag = flag_group(parser, "recipe")
    flag("--epochs", count, None, f"passes over the training set {_defaults('epochs')}")
    flag("-b --batch-size", count, 32, "the most pictures that one process takes at once")
    whole = "pictures per step, for the whole run (default: -b times the first process count)"
    flag("--global-batch-size", count, None, whole)
    flag("--lr --learning-rate", amount, None, f"the peak rate {_defaults('lr')}")
    schedules = f"step divides by 10 every 30 epochs {_defaults('lr_schedule')}"
    flag("--lr-schedule", str, None, schedules, choices=["step", "cosine"])
    flag("--warmup-epochs", amount, None, f"linear from zero {_defaults('warmup_epochs')}")
    flag("--momentum", amount, 0.9, "SGD's")
    flag("--weight-decay --wd", amount, 1e-4, "on all parameters")

    flag = flag_group(parser, "run")
    flag("--output", Path, None, f"run folder (default: {RUNS})")
    flag("--resume", bool, False, "has no effect: this example always resumes")
    flag("--evaluate", Path, None, "score this checkpoint and stop")
    flag("--max-steps", count, None, "save, validate and stop after step N")
    flag("--seed", at_least(0), 0, "of the weights, the order and the augmentation")
    place = "model_best.pth.tar goes beside it (default: checkpoint.pth.tar in the run folder)"
    flag("--checkpoint-file", Path, None, place)
    flag("--checkpoint-steps", count, None, "also save every N steps")
    flag("--checkpoint-seconds", amount, 300, "save at least this often")
    flag("-p --print-freq", count, 10, "steps between the lines of a log")

    flag = flag_group(parser, "machine")
    flag("--device", str, "auto", "where to train", choices=["auto", "cpu", "cuda", "mps"])
    flag("--precision", str, "auto", "of the arithmetic", choices=["auto", "fp32", "bf16", "fp16"])
    flag("--compile", bool, False, "use torch.compile")
    flag("--dist-backend", str, None, "(default: nccl only on GPUs)", choices=["nccl", "gloo"])
    flag("--dist-timeout", at_least(1, float), 600, "seconds to wait for a silent peer")
    return parser


def _defaults(name: str) -> str:
    return f"(default: {FROM_SCRATCH[name]}; with --weights, {FINE_TUNING[name]})"


def parse_with_defaults(
    parser: argparse.ArgumentParser, argv: Sequence[str] | None
) -> argparse.Namespace:
    args = parser.parse_args(argv)
    for name, value in (FINE_TUNING if args.weights else FROM_SCRATCH).items():
        if getattr(args, name) is None:
            setattr(args, name, value)
    if not args.evaluate:
        # Two jobs with a --checkpoint-file each must not meet in the default run folder.
        args.output = args.output or (args.checkpoint_file.parent if args.checkpoint_file else RUNS)
        args.checkpoint_file = args.checkpoint_file or args.output / "checkpoint.pth.tar"
    return args


@contextmanager
def short_errors(*kinds: type[Exception]) -> Iterator[None]:
    """End with the message and status 2 on these errors. Any other is a bug: it keeps its trace."""
    try:
        yield
    except kinds as error:
        print(f"error: {error}", file=sys.stderr, flush=True)
        raise SystemExit(2) from None
    except KeyboardInterrupt:
        print("interrupted; the same command goes on from the last checkpoint", file=sys.stderr)
        raise SystemExit(130) from None
