"""The command line, and the short errors that answer a mistake in it."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

RUNS = Path("runs/imagenet_elastic")  # fixed, since a restarted job must find it
FROM_SCRATCH = {"epochs": 90, "lr": 0.1, "lr_schedule": "step", "warmup_epochs": 0.0}
FINE_TUNING = {"epochs": 10, "lr": 0.02, "lr_schedule": "cosine", "warmup_epochs": 0.5}


def at_least(low: float, kind: type = int) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= kind(text) <= 1e18:
            raise argparse.ArgumentTypeError(f"must be from {low} to 1e18, not {text}")
        return kind(text)

    return number


def build_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description,
        usage="%(prog)s DIR [flags]",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    count, amount = at_least(1), at_least(0, float)

    flag = parser.add_argument_group("data").add_argument
    flag("data", type=Path, metavar="DIR", help="holds train/ and val/, with a folder per class")
    flag("--image-size", type=count, metavar="PX", help="(default: 224, or the checkpoint's)")
    flag("--skip-bad-pictures", action="store_true", help="leave out and count unreadable files")
    flag(
        "-j",
        "--workers",
        type=at_least(0),
        metavar="N",
        help="loader processes per rank (default: by the number of cores)",
    )

    flag = parser.add_argument_group("model").add_argument
    flag("-a", "--arch", default="resnet18", help="a torchvision classifier (default: %(default)s)")
    flag(
        "--weights",
        help="start from a file, a torchvision name (DEFAULT, IMAGENET1K_V2) or a Hugging Face "
        "repository (timm/resnet18.a1_in1k)",
    )

    flag = parser.add_argument_group("recipe").add_argument
    flag("--epochs", type=count, metavar="N", help=_defaults("epochs"))
    flag(
        "-b",
        "--batch-size",
        type=count,
        default=32,
        metavar="N",
        help="the most pictures that one process takes at once (default: %(default)s)",
    )
    flag(
        "--global-batch-size",
        type=count,
        metavar="N",
        help="pictures per optimizer step, fixed for the whole run "
        "(default: --batch-size times the first process count)",
    )
    flag("--lr", "--learning-rate", type=amount, metavar="RATE", help=_defaults("lr"))
    flag(
        "--lr-schedule",
        choices=["step", "cosine"],
        help=f"step divides by 10 every 30 epochs {_defaults('lr_schedule')}",
    )
    flag("--warmup-epochs", type=amount, metavar="N", help=_defaults("warmup_epochs"))
    flag("--momentum", type=amount, default=0.9, help="(default: %(default)s)")
    flag("--weight-decay", "--wd", type=amount, default=1e-4, help="(default: %(default)s)")

    flag = parser.add_argument_group("run").add_argument
    flag("--output", type=Path, metavar="DIR", help=f"run folder (default: {RUNS})")
    flag("--resume", action="store_true", help="has no effect: this example always resumes")
    flag("--evaluate", type=Path, metavar="CHECKPOINT", help="score a checkpoint and stop")
    flag("--max-steps", type=count, metavar="N", help="save, validate and stop after step N")
    flag("--seed", type=at_least(0), default=0, metavar="N", help="(default: %(default)s)")
    flag(
        "--checkpoint-file",
        type=Path,
        metavar="FILE",
        help="(default: checkpoint.pth.tar in the run folder); model_best.pth.tar goes beside it",
    )
    flag("--checkpoint-steps", type=count, metavar="N", help="also save every N steps")
    flag(
        "--checkpoint-seconds",
        type=amount,
        default=300,
        metavar="S",
        help="save at least this often (default: %(default)s)",
    )
    flag(
        "-p",
        "--print-freq",
        type=count,
        default=10,
        metavar="N",
        help="steps between the lines of a log (default: %(default)s)",
    )

    flag = parser.add_argument_group("machine").add_argument
    flag("--device", choices=["auto", "cpu", "cuda", "mps"], default="auto", help="(default: auto)")
    flag(
        "--precision",
        choices=["auto", "fp32", "bf16", "fp16"],
        default="auto",
        help="auto takes half precision where the hardware is faster with it (default: auto)",
    )
    flag("--compile", action="store_true", help="use torch.compile")
    flag("--dist-backend", choices=["nccl", "gloo"], help="(default: nccl on GPUs, else gloo)")
    flag(
        "--dist-timeout",
        type=at_least(1, float),
        default=600,
        metavar="S",
        help="how long to wait for a silent peer (default: %(default)s)",
    )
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
