"""The recipes and the command line. To add a flag, call add_argument in build_parser.

Every flag is saved in the checkpoint, and --resume and --evaluate inherit it from there. List it
in PER_COMMAND if it should not be saved, or in MAY_CHANGE if a resume may change it. What the user
typed wins over what was saved, and that wins over the recipe.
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

# These flags hold for one command, and are not saved.
PER_COMMAND = {
    "data_dir", "batch_size", "output", "resume", "evaluate", "max_steps",
    "num_replicas", "device", "compile", "cuda_graphs", "dataloader_workers",
}  # fmt: skip
# Of the saved flags, a resume may change only these.
MAY_CHANGE = {"epochs", "precision", "tensorboard", "wandb"}


class Recipe(NamedTuple):
    """Defaults for `args`. To make one of them a flag, add an argument of its name."""

    widths: list[int]  # of the three stages; none means torchvision's ResNet-18
    epochs: int
    global_batch_size: int
    optimizer: str
    learning_rate: float
    momentum: float
    smoothing: float
    flip: bool  # mirror the training images
    shift: int  # move them by up to this many px each way
    small_share: float  # the part of the steps, from the start, that see 24 px images
    tta: bool  # also report the score with test-time augmentation
    plateau: float = 0.0  # the part of the steps before the learning rate starts to fall
    hurry: bool = False  # validate only at the end, and keep TTA for the images that need it


RECIPES = {
    #                  widths      epochs batch optimizer  lr   mom. smooth flip shift small  tta
    "quick":    Recipe([32,  64, 128],  1, 128, "muon",   0.4,  0.85, 0.2,  True,  0,  0.0, False),
    "standard": Recipe([32,  96, 160],  6, 192, "muon",   0.4,  0.85, 0.2,  True,  1,  0.5, False),
    "best":     Recipe([64, 192, 256], 12, 384, "muon",   0.4,  0.85, 0.2,  True,  2,  0.5, True),
    "speedrun": Recipe([64, 192, 256],  9, 384, "muon",   0.32, 0.85, 0.2,  True,  2,  0.6, True,
                       plateau=0.4, hurry=True),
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
    add("--data-dir", "--data", type=path, default="~/.torch/datasets", help="holds or receives it")

    add = parser.add_argument_group("training").add_argument
    add(
        "--recipe",
        choices=RECIPES,
        default="standard",
        help="the model's size and the defaults below. On CIFAR-10, quick scores about 83%%, "
        "standard 91%%, best and speedrun 94%%, and original, a ResNet-18, 57%%",
    )
    add("--epochs", type=count, help="passes over the training set")
    add("--global-batch-size", type=count, help="images in a step, over all replicas")
    add("--batch-size", type=count, help="images in a step per replica, in place of the above")
    add("--optimizer", choices=["muon", "sgd"], help="optimizer of the convolutions")
    add("--learning-rate", "--lr", type=amount, help="peak learning rate")
    add("--momentum", type=amount, help="momentum of SGD")
    add("--smoothing", type=fraction, help="part of each label to spread over all classes")
    add("--clip-grad", type=amount, default=0.0, help="largest norm of the gradient; 0 is off")
    add("--seed", type=whole, default=0, help="for the weights, the order and the augmentation")

    add = parser.add_argument_group("the run").add_argument
    add("--output", type=path, help=f"the run folder; by default a new one in {RUNS}")
    add("--resume", action="store_true", help="continue the run in --output, or else the newest")
    add("--evaluate", type=path, metavar="CHECKPOINT", help="score this checkpoint and stop")
    add("--max-steps", type=count, help="validate, save and stop after this step")
    add("--tensorboard", action=switch, default=False, help="also log for TensorBoard")
    add("--wandb", action=switch, default=False, help="also log to Weights & Biases")

    add = parser.add_argument_group("the machine").add_argument
    add("--num-replicas", type=count, default=1, help="processes, each with a GPU if there are any")
    add("--device", type=device, default="auto", help="auto, cpu, cuda or mps")
    add("--precision", choices=["auto", "fp32", "bf16", "fp16"], default="auto", help="in training")
    add("--compile", action=switch, default=False, help="use torch.compile")
    add("--cuda-graphs", action=switch, default=False, help="faster on a GPU; see cuda_graph.py")
    add("--dataloader-workers", "--workers", type=whole, help="ignored: there is no DataLoader")
    return parser


class HelpWithDefaults(argparse.RawDescriptionHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str | None:
        if action.default not in (None, False, argparse.SUPPRESS):
            return f"{action.help} (default: %(default)s)"
        if action.dest in Recipe._fields:
            values = [f"{name} {getattr(each, action.dest)}" for name, each in RECIPES.items()]
            return f"{action.help} ({', '.join(values)})"
        return action.help


# The layers of defaults


def first_look(argv: Sequence[str], description: str | None = None) -> Namespace:
    """The flags before a checkpoint is read. Only those in PER_COMMAND are final."""
    args = lenient_parser(description).parse_args(argv)
    if args.resume and args.evaluate:
        raise UsageError("--evaluate and --resume exclude each other")
    return args if args.resume or args.evaluate else build_parser().parse_args(argv)


def lenient_parser(description: str | None = None) -> ArgumentParser:
    """A parser that requires no flag, since a checkpoint may supply it."""
    parser = build_parser(description)
    for action in parser._actions:  # argparse has no public list of its flags
        action.required = False
    return parser


def parse(argv: Sequence[str], saved: dict[str, Any], output: Path | None = None) -> Namespace:
    """The typed flags, over those that a checkpoint has `saved`, over the recipe's."""
    parser = lenient_parser()
    # argparse sets no default over a None, so this shows what stands on the command line.
    typed = parser.parse_args(argv, Namespace(**dict.fromkeys(vars(parser.parse_args([])))))
    if unknown := saved.keys() - {*vars(typed), *Recipe._fields}:
        raise UsageError(
            f"the checkpoint was trained with {as_flag(min(unknown))}, which flags.py lacks; "
            "use the scripts of the project that wrote it"
        )

    def set_defaults(values: dict[str, Any]) -> Namespace:
        parser.set_defaults(**{k: v for k, v in values.items() if getattr(typed, k, None) is None})
        return parser.parse_args(argv)

    inherited = with_paths(saved, parser)
    args = set_defaults(inherited)
    if args.recipe in RECIPES:  # a saved one may be gone
        set_defaults(RECIPES[args.recipe]._asdict())
    if args.dataset == "mnist":  # a mirrored digit is no digit
        set_defaults({"flip": False, "tta": False})
    set_defaults({**inherited, "output": output})
    if args.batch_size:
        total = args.batch_size * world_size()
        if set_defaults({"global_batch_size": total}).global_batch_size != total:
            raise UsageError("give either --batch-size or --global-batch-size")
    if args.recipe == "original" and args.optimizer == "muon":
        raise UsageError("--recipe original has only --optimizer sgd")
    return parser.parse_args(argv)


def with_paths(saved: dict[str, Any], parser: ArgumentParser) -> dict[str, Any]:
    """A file holds a path as text. argparse converts one such default back, but not a list."""
    values = dict(saved)
    for action in parser._actions:
        if action.type in (Path, path) and isinstance(saved.get(action.dest), list):
            values[action.dest] = [Path(each) for each in saved[action.dest]]
    return values


def refuse_contradictions(args: Namespace, saved: dict[str, Any]) -> None:
    """A resume goes on with the flags that the run was started with."""
    before = to_save(parse([], saved))
    changes = [
        f"{as_flag(name)} {before[name]}, not {value}"
        for name, value in to_save(args).items()
        if name not in MAY_CHANGE and value != before[name]
    ]
    if changes:
        raise UsageError(
            f"cannot resume: the run was started with {'; '.join(changes)}.\n"
            "Leave that out to resume, or choose another --output for a new run."
        )


def to_save(args: Namespace) -> dict[str, Any]:
    """The flags that a checkpoint keeps, as a file can hold them: a Path becomes text."""
    kept = {name: value for name, value in vars(args).items() if name not in PER_COMMAND}
    return json.loads(json.dumps(kept, default=str))


def as_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


# The types of the flags. Each converts the text of the command line, or refuses it.


def amount(text: str) -> float:
    return float(text) if 0 <= float(text) < 1e30 else refuse("must be a number from 0 up")


def fraction(text: str) -> float:
    return float(text) if 0 <= float(text) < 1 else refuse("must be at least 0 and below 1")


def whole(text: str) -> int:
    return int(text) if 0 <= int(text) <= 1e18 else refuse("must be from 0 to 1e18")


def count(text: str) -> int:
    return int(text) if int(text) >= 1 else refuse("must be 1 or more")


def path(text: str) -> Path:
    return Path(text).expanduser()  # a shell leaves the ~ in --data=~/cifar


def device(name: str) -> str:
    """PyTorch can count a GPU that it cannot use, so ask whether one is available."""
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
    """What to tell the user, if the error is one that they can mend."""
    if isinstance(error, (UsageError, OSError, ModuleNotFoundError)):
        return str(error)
    if isinstance(error, MemoryError) or OUT_OF_MEMORY.search(str(error)):
        return "out of memory; lower --batch-size"
    return None


@contextmanager
def short_errors() -> Iterator[None]:
    """End with status 2 on a mistake, 130 on Ctrl-C and 143 on SIGTERM. A bug keeps its trace."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # no other may set a handler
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
