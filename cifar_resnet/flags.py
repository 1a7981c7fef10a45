"""The recipes and the command line. To add a flag, call add_argument in build_parser.

Every flag is saved in the checkpoint, and --resume and --evaluate inherit it from there. List it
in PER_COMMAND if it should not be saved, or in MAY_CHANGE if a resume may change it. A value given
on the command line overrides a saved one, and a saved one overrides the recipe's.
"""

from __future__ import annotations

import argparse
import json
import signal
import sys
import threading
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch

from common.locking import OUT_OF_MEMORY
from common.meters import world_size

RUNS = Path("runs/cifar_resnet")

# These flags apply to one command only, and are not saved.
PER_COMMAND = {
    "data_dir", "batch_size", "output", "resume", "evaluate", "max_steps",
    "num_replicas", "device", "compile", "cuda_graphs", "dataloader_workers",
}  # fmt: skip
# Of the saved flags, a resume may change only these.
MAY_CHANGE = {"epochs", "precision", "tensorboard", "wandb"}


class Recipe(NamedTuple):
    """Defaults for `args`. To turn a field into a flag, add an argument with the same name."""

    widths: list[int]  # channels in each of the three stages; empty means torchvision's ResNet-18
    epochs: int
    global_batch_size: int
    optimizer: str
    learning_rate: float
    momentum: float
    smoothing: float
    flip: bool  # mirror the training images
    shift: int  # shift the training images by up to this many pixels in each direction
    small_share: float  # the fraction of the steps, from the start, that train on 24 px images
    tta: bool  # also report the score with test-time augmentation
    plateau: float = 0.0  # the fraction of the steps before the learning rate starts to fall
    # Save time: validate only after the last epoch, and use test-time augmentation only on the
    # images that the model is unsure about.
    lazy_validation: bool = False


RECIPES = {
    #                  widths      epochs batch optimizer  lr   mom. smooth flip shift small  tta
    "quick":    Recipe([32,  64, 128],  1, 128, "muon",   0.4,  0.85, 0.2,  True,  0,  0.0, False),
    "standard": Recipe([32,  96, 160],  6, 192, "muon",   0.4,  0.85, 0.2,  True,  1,  0.5, False),
    "best":     Recipe([64, 192, 256], 12, 384, "muon",   0.4,  0.85, 0.2,  True,  2,  0.5, True),
    "speedrun": Recipe([64, 192, 256],  9, 384, "muon",   0.32, 0.85, 0.2,  True,  2,  0.6, True,
                       plateau=0.4, lazy_validation=True),
    "original": Recipe([],              5, 256, "sgd",    0.001, 0.9, 0.0,  False, 0,  0.0, False),
}  # fmt: skip


def build_parser(description: str | None = None) -> ArgumentParser:
    parser = ArgumentParser(
        description=description,
        usage="%(prog)s [flags]",
        formatter_class=HelpWithDefaults,
        allow_abbrev=False,
    )
    switch = argparse.BooleanOptionalAction  # gives both --name and --no-name

    add = parser.add_argument_group("data").add_argument
    datasets = ["cifar10", "cifar100", "mnist", "fashion-mnist"]
    add("--dataset", choices=datasets, default="cifar10", help="the data set to train on")
    add(
        "--data-dir",
        "--data",
        type=path,
        default="~/.torch/datasets",
        help="the folder that contains the data set; it is downloaded there if it is missing",
    )

    add = parser.add_argument_group("training").add_argument
    add(
        "--recipe",
        choices=RECIPES,
        default="standard",
        help="sets the model's size and the defaults of the flags below. On CIFAR-10, quick scores "
        "about 83%%, standard 91%%, best and speedrun 94%%, and original (a ResNet-18) 57%%",
    )
    add("--epochs", type=count, help="passes over the training set")
    add("--global-batch-size", type=count, help="images in a step, over all replicas")
    add(
        "--batch-size",
        type=count,
        help="images in a step per replica; an alternative to --global-batch-size",
    )
    add(
        "--optimizer",
        choices=["muon", "sgd"],
        help="optimizer for the convolutions; the other layers always use SGD",
    )
    add("--learning-rate", "--lr", type=amount, help="peak learning rate")
    add("--momentum", type=amount, help="momentum of SGD")
    add(
        "--smoothing",
        type=fraction,
        help="label smoothing: the fraction of each label that is spread over all classes",
    )
    add(
        "--clip-grad",
        type=amount,
        default=0.0,
        help="clip the gradient to this norm; 0, the default, turns clipping off",
    )
    add(
        "--seed",
        type=whole,
        default=0,
        help="random seed for the initial weights, the order of the images and the augmentation",
    )

    add = parser.add_argument_group("the run").add_argument
    add("--output", type=path, help=f"the run folder; by default a new one in {RUNS}")
    add(
        "--resume",
        action="store_true",
        help="continue the run in --output, or the newest run if --output is not given",
    )
    add("--evaluate", type=path, metavar="CHECKPOINT", help="score this checkpoint and stop")
    add("--max-steps", type=count, help="validate, save and stop after this step")
    add("--tensorboard", action=switch, default=False, help="also log for TensorBoard")
    add("--wandb", action=switch, default=False, help="also log to Weights & Biases")

    add = parser.add_argument_group("the machine").add_argument
    add(
        "--num-replicas",
        type=count,
        default=1,
        help="number of data-parallel processes; on GPUs, each needs its own GPU",
    )
    add("--device", type=device, default="auto", help="where to run: auto, cpu, cuda or mps")
    add(
        "--precision",
        choices=["auto", "fp32", "bf16", "fp16"],
        default="auto",
        help="floating-point precision of training; validation always uses fp32",
    )
    add("--compile", action=switch, default=False, help="compile the model with torch.compile")
    add(
        "--cuda-graphs",
        action=switch,
        default=False,
        help="record the training step as a CUDA graph and replay it, which is faster; "
        "needs an NVIDIA GPU, one replica, and bf16 or fp32",
    )
    add(
        "--dataloader-workers",
        "--workers",
        type=whole,
        help="accepted but ignored, since this script uses no DataLoader",
    )
    return parser


class HelpWithDefaults(argparse.RawDescriptionHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str | None:
        if action.default is not False and action.default not in (None, argparse.SUPPRESS):
            return f"{action.help} (default: %(default)s)"
        if action.dest in Recipe._fields:
            values = [f"{name} {getattr(each, action.dest)}" for name, each in RECIPES.items()]
            return f"{action.help} ({', '.join(values)})"
        return action.help


# Combining the command line, the saved flags and the recipe


def parse_preliminary(argv: Sequence[str], description: str | None = None) -> Namespace:
    """Parse the flags before a checkpoint is read. Only those in PER_COMMAND are final yet."""
    args = lenient_parser(description).parse_args(argv)
    if args.resume and args.evaluate:
        raise UsageError("--evaluate and --resume exclude each other; give only one of them")
    return args if args.resume or args.evaluate else build_parser().parse_args(argv)


def lenient_parser(description: str | None = None) -> ArgumentParser:
    """A parser that requires no flag, since a checkpoint may supply it."""
    parser = build_parser(description)
    for action in parser._actions:  # argparse has no public list of its flags
        action.required = False
    return parser


def parse(argv: Sequence[str], saved: dict[str, Any], output: Path | None = None) -> Namespace:
    """Take each flag from the command line, or else from `saved`, or else from the recipe."""
    parser = lenient_parser()
    # argparse does not replace a None with a default, so only the flags in `argv` get a value here.
    explicit = parser.parse_args(argv, Namespace(**dict.fromkeys(vars(parser.parse_args([])))))
    if unknown := saved.keys() - {*vars(explicit), *Recipe._fields}:
        raise UsageError(
            f"the checkpoint was trained with {as_flag(min(unknown))}, which flags.py does not "
            "define; use the scripts of the project that wrote the checkpoint"
        )

    def set_defaults(values: dict[str, Any]) -> Namespace:
        parser.set_defaults(
            **{k: v for k, v in values.items() if getattr(explicit, k, None) is None}
        )
        return parser.parse_args(argv)

    inherited = with_paths(saved, parser)
    args = set_defaults(inherited)
    if args.recipe in RECIPES:  # a checkpoint may name a recipe that has since been removed
        set_defaults(RECIPES[args.recipe]._asdict())
    if args.dataset == "mnist":  # digits must not be mirrored
        set_defaults({"flip": False, "tta": False})
    set_defaults({**inherited, "output": output})
    if args.batch_size:
        total = args.batch_size * world_size()
        if set_defaults({"global_batch_size": total}).global_batch_size != total:
            raise UsageError("give either --batch-size or --global-batch-size, not both")
    if args.recipe == "original" and args.optimizer == "muon":
        raise UsageError("--recipe original supports only --optimizer sgd")
    return parser.parse_args(argv)


def with_paths(saved: dict[str, Any], parser: ArgumentParser) -> dict[str, Any]:
    """Turn saved lists of strings back into lists of Paths. argparse converts only single paths."""
    values = dict(saved)
    for action in parser._actions:
        if action.type in (Path, path) and isinstance(saved.get(action.dest), list):
            values[action.dest] = [Path(each) for each in saved[action.dest]]
    return values


def refuse_contradictions(args: Namespace, saved: dict[str, Any]) -> None:
    """Raise an error if a resume changes a saved flag that is not in MAY_CHANGE."""
    before = to_save(parse([], saved))
    changes = [
        f"{as_flag(name)} {before[name]}, not {value}"
        for name, value in to_save(args).items()
        if name not in MAY_CHANGE and value != before[name]
    ]
    if changes:
        raise UsageError(
            f"cannot resume: the run was started with {'; '.join(changes)}.\n"
            "Leave out the changed flags to resume, or choose another --output for a new run."
        )


def to_save(args: Namespace) -> dict[str, Any]:
    """The flags that a checkpoint saves, as plain JSON values: a Path becomes a string."""
    kept = {name: value for name, value in vars(args).items() if name not in PER_COMMAND}
    return json.loads(json.dumps(kept, default=str))


def as_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


# The types of the flags. Each converts the text of the command line, or refuses it.


def amount(text: str) -> float:
    if float(text) >= 1e30:
        refuse("is too large")
    return float(text) if float(text) >= 0 else refuse("must be 0 or more")


def fraction(text: str) -> float:
    return float(text) if 0 <= float(text) < 1 else refuse("must be at least 0 and below 1")


def whole(text: str) -> int:
    if int(text) > 1e18:
        refuse("is too large")
    return int(text) if int(text) >= 0 else refuse("must be 0 or more")


def count(text: str) -> int:
    return int(text) if int(text) >= 1 else refuse("must be 1 or more")


def path(text: str) -> Path:
    return Path(text).expanduser()  # a shell does not expand the ~ in --data=~/cifar


def device(name: str) -> str:
    """Check `is_available`, since `device_count` also counts GPUs that PyTorch cannot use."""
    found = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    usable = [*filter(found.get, found), "cpu"]
    if name == "auto":
        return usable[0]
    return name if name in usable else refuse(f"PyTorch can use only {' and '.join(usable)} here")


def refuse(reason: str) -> NoReturn:
    raise argparse.ArgumentTypeError(reason)


class UsageError(ValueError):
    """A user's mistake. It ends the program with its message, and without a traceback."""


def explanation(error: Exception) -> str | None:
    """The message for an error that the user can fix, or None if the error is a bug."""
    if isinstance(error, (UsageError, OSError, ModuleNotFoundError)):
        return str(error)
    if isinstance(error, MemoryError) or OUT_OF_MEMORY.search(str(error)):
        return "out of memory; lower --batch-size"
    return None


@contextmanager
def short_errors() -> Iterator[None]:
    """Exit with status 2 on a user's mistake, 130 on Ctrl-C and 143 on SIGTERM. Bugs propagate."""
    with ExitStack() as stack:
        # Only the main thread may set a signal handler.
        if threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
            stack.callback(signal.signal, signal.SIGTERM, before)
        try:
            yield
        except KeyboardInterrupt:
            sys.exit(130)
        except Exception as error:
            if not explanation(error):
                raise
            print(f"error: {explanation(error)}", file=sys.stderr)
            sys.exit(2)
