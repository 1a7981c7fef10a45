"""The recipes and the command line, which train.py, train_horovod.py and train_ipu.py share."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple


class Recipe(NamedTuple):
    widths: tuple[int, ...]  # of the three stages; none means torchvision's ResNet-18
    epochs: int
    global_batch_size: int
    optimizer: str
    learning_rate: float  # the peak
    momentum: float
    smoothing: float  # of the labels
    flip: bool
    shift: int  # px each way
    small_share: float  # of the steps, from the start, that see 24 px pictures
    tta: bool  # also report the score of six views of each test picture


# fmt: off
RECIPES = {
    #                  widths      epochs batch optimizer  rate  mom. smooth flip shift small  tta
    "quick":    Recipe((32,  64, 128),  1, 128, "muon",   0.4,  0.85, 0.2,  True,  0,  0.0, False),
    "standard": Recipe((32,  96, 160),  6, 192, "muon",   0.4,  0.85, 0.2,  True,  1,  0.5, False),
    "best":     Recipe((64, 192, 256), 12, 384, "muon",   0.4,  0.85, 0.2,  True,  2,  0.5, True),
    "original": Recipe((),              5, 256, "sgd",    0.001, 0.9, 0.0,  False, 0,  0.0, False),
}
# fmt: on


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
        usage="%(prog)s [flags]",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    count, amount = at_least(1), at_least(0, float)

    flag = flag_group(parser, "data")
    flag("--data-dir", Path, Path("~/.torch/datasets"), "holds CIFAR-10, or receives its download")
    flag("--dataloader-workers", at_least(0), None, "matters only on IPUs (default: 5)")

    flag = flag_group(parser, "recipe (unset flags take its values)")
    flag("--recipe", str, "standard", "a row of the table in cifar_flags.py", choices=RECIPES)
    flag("--epochs", count, None, f"passes over the training set {_by_recipe('epochs')}")
    flag("--batch-size", count, None, f"per replica; they share {_by_recipe('global_batch_size')}")
    peak = f"the peak; other rates keep their ratio to it {_by_recipe('learning_rate')}"
    flag("--learning-rate --lr", amount, None, peak)
    flag("--momentum", amount, None, f"SGD's {_by_recipe('momentum')}")
    flag("--optimizer", str, None, f"of filters {_by_recipe('optimizer')}", choices=["muon", "sgd"])

    flag = flag_group(parser, "run")
    flag("--output", Path, None, "run folder (default: runs/cifar_resnet/<n>)")
    flag("--resume", bool, False, "go on from --output, or from the newest run")
    flag("--evaluate", Path, None, "score this checkpoint and stop")
    flag("--max-steps", count, None, "save, validate and stop after step N")
    flag("--seed", at_least(0), 0, "of the weights, the order and the augmentation")
    replicas = "copies of the model (default: 1 on a CPU, one per GPU up to 4, 4 on IPUs)"
    flag("--num-replicas", count, None, replicas)
    parser.set_defaults(device_iterations=1)
    return parser


def add_device_flags(parser: argparse.ArgumentParser) -> None:
    flag = flag_group(parser, "machine")
    flag("--device", str, "auto", "where to train", choices=["auto", "cpu", "cuda", "mps"])
    flag("--precision", str, "auto", "of the arithmetic", choices=["auto", "fp32", "bf16", "fp16"])
    flag("--compile", bool, False, "use torch.compile")


def _by_recipe(field: str) -> str:
    values = ", ".join(f"{name} {getattr(recipe, field)}" for name, recipe in RECIPES.items())
    return f"({values})"


def parse_with_recipe(
    parser: argparse.ArgumentParser, argv: Sequence[str] | None
) -> argparse.Namespace:
    """Parse the flags, and fill those that were left out from the recipe."""
    args = parser.parse_args(argv)
    if args.evaluate and args.resume:
        parser.error("--evaluate and --resume exclude each other")
    if args.recipe == "original" and args.optimizer == "muon":
        parser.error("--recipe original has only --optimizer sgd")
    for name, value in RECIPES[args.recipe]._asdict().items():
        if getattr(args, name, None) is None:
            setattr(args, name, value)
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
        print("interrupted; --resume goes on from the last checkpoint", file=sys.stderr)
        raise SystemExit(130) from None
