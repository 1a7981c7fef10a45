"""The command line. To add a flag, call add_argument in build_parser.

Every flag is saved in the checkpoint, and a resume, --evaluate, predict.py and export.py inherit
it from there. List it in PER_COMMAND if it should not be saved, or in MAY_CHANGE if a resume may
change it.

Some defaults depend on the weights, the data or the checkpoint. Once we know them, we give them to
the parser and parse again. So a flag on the command line always wins. Nothing assigns to `args`.
"""

from __future__ import annotations

import argparse
import json
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import torch

from common.locking import OUT_OF_MEMORY
from common.meters import world_size

from images import DataError

Argv = Sequence[str] | None

RUNS = Path("runs/imagenet_elastic")  # not numbered, since a restarted job must find it
CHANNELS = 3  # of an image, as the model takes it. EDITS.md shows how to take one or four.

# These flags apply to one command, and are not saved.
PER_COMMAND = {
    "dir", "data", "output", "checkpoint_file", "resume", "evaluate", "split",
    "max_steps", "checkpoint_steps", "checkpoint_seconds", "print_freq",
    "device", "workers", "compile", "cuda_graphs", "dist_backend", "dist_timeout",
}  # fmt: skip
# Of the saved flags, a resume may change only these.
MAY_CHANGE = {
    "epochs", "batch_size", "precision", "skip_bad_images", "score_copies", "tensorboard", "wandb",
}  # fmt: skip
INPUT_FLAGS = ("image_size", "resize", "whole_image", "interpolation", "mean", "std")

# The parser's own defaults train from scratch with SGD. These replace them.
ADAMW = {"lr": 1e-3, "weight_decay": 0.05}
FINE_TUNING = {
    "epochs": 10,
    "lr_schedule": "cosine",
    "warmup_epochs": 0.5,
    "scale": [0.5, 1.0],
    "hflip": 0.0,  # a flip would turn a left arrow into a right one
}
# These were chosen on held-out images, with ResNets, a MobileNet, a ConvNeXt and a ViT. A learning
# rate of 0.0005 cost the last two 4 to 7 points. Frozen BatchNorm won even with 10,000 images.
FINE_TUNING_BY_OPTIMIZER: dict[str, dict[str, Any]] = {
    "adamw": {"lr": 2e-4, "freeze_bn": True, "clip_grad": 1.0},
    "sgd": {"lr": 0.02},
}
switch = argparse.BooleanOptionalAction  # gives both --name and --no-name


def build_parser(description: str | None = None) -> ArgumentParser:
    parser = ArgumentParser(
        description=description,
        usage="%(prog)s DIR [flags]",
        formatter_class=HelpWithDefaults,
        allow_abbrev=False,
    )
    add = parser.add_argument_group("data").add_argument
    add("dir", type=path, nargs="?", metavar="DIR", help="the images, in a folder for each class")
    add("--data", type=path, help="the same as DIR")
    add("--val-fraction", type=fraction, default=0.2, help="share to hold out if there is no val/")
    add("--balance-classes", action=switch, default=False, help="draw all classes equally often")
    add("--skip-bad-images", action=switch, default=False, help="leave out unreadable files")
    add("--score-copies", action=switch, default=False, help="score training images' copies too")
    add("-j", "--workers", type=whole, help="loader workers for each process (default: automatic)")

    add = parser.add_argument_group("model").add_argument
    add("-a", "--arch", default="resnet18", help="a classifier of torchvision, or timm/NAME")
    add("--weights", help="weights to fine-tune: timm/NAME, DEFAULT, a file or a run folder")
    # These settings have no flag. The weights or the checkpoint decide them, and they are saved.
    parser.set_defaults(timm_options=None, transform_input=False)

    add_input_flags(parser)

    add = parser.add_argument_group("augmentation").add_argument
    add("--hflip", type=fraction, default=0.5, help="chance of a horizontal flip")
    add("--vflip", type=fraction, default=0.0, help="chance of a vertical flip")
    add("--scale", type=fraction, nargs=2, default=[0.08, 1.0], help="range of a crop's area")
    add(
        "--auto-augment",
        choices=["ta_wide", "ra", "augmix", "imagenet"],
        nargs="?",
        const="ta_wide",
        help="TrivialAugment, RandAugment, AugMix or AutoAugment",
    )
    add("--mixup", type=amount, default=0.0, help="strength of mixup, which blends two images")
    add("--cutmix", type=amount, default=0.0, help="strength of CutMix, which pastes in a patch")

    add = parser.add_argument_group("training").add_argument
    add("--epochs", type=count, default=90, help="passes over the data")
    add("-b", "--batch-size", type=count, default=32, help="largest batch for one forward pass")
    add("--global-batch-size", type=count, help="images in a step (default: -b times processes)")
    add(
        "--optimizer", choices=["sgd", "adamw"], help="default: sgd, or adamw for --weights or timm"
    )
    add("--lr", "--learning-rate", type=amount, default=0.1, help="peak learning rate")
    add("--head-lr-factor", type=positive, default=1.0, help="multiplies the last layer's rate")
    add("--lr-schedule", choices=["step", "cosine"], default="step", help="how the rate falls")
    add("--warmup-epochs", type=amount, default=0.0, help="epochs of linear warm-up")
    add("--momentum", type=amount, default=0.9, help="momentum of SGD")
    add("--weight-decay", "--wd", type=amount, default=1e-4, help="pulls the weights towards zero")
    add("--label-smoothing", type=fraction, default=0.0, help="share of a label to spread evenly")
    add("--clip-grad", type=amount, default=0.0, help="largest norm of the gradient; 0 is off")
    add("--freeze-bn", action=switch, default=False, help="keep BatchNorm's statistics as they are")
    add("--seed", type=whole, default=0, help="for the weights, the order and the augmentation")

    add = parser.add_argument_group("the run").add_argument
    add("--output", type=path, help=f"the run folder; by default {RUNS}")
    add("--resume", action="store_true", help="not needed: repeating a command resumes its run")
    add("--evaluate", type=path, metavar="CHECKPOINT", help="score this checkpoint and stop")
    add("--split", choices=["val", "test"], default="val", help="what --evaluate scores")
    add("--max-steps", type=count, help="validate and stop after this step")
    add("--checkpoint-file", type=path, help="where to save; by default in the run folder")
    add("--checkpoint-steps", type=count, help="save after every so many steps")
    add("--checkpoint-seconds", type=amount, default=300, help="save at least this often")
    add("-p", "--print-freq", type=count, default=10, help="steps between the lines of a log")
    add("--tensorboard", action=switch, default=False, help="also log for TensorBoard")
    add("--wandb", action=switch, default=False, help="also log to Weights & Biases")

    add = parser.add_argument_group("the machine").add_argument
    add("--device", type=device, default="auto", help="auto, cpu, cuda or mps")
    add(
        "--precision",
        choices=["auto", "fp32", "bf16", "fp16"],
        default="auto",
        help="number format in training; validation is always fp32",
    )
    add("--compile", action=switch, default=False, help="use torch.compile")
    add("--cuda-graphs", action=switch, default=False, help="faster on a GPU; see cuda_graph.py")
    add("--dist-backend", choices=["nccl", "gloo"], help="default: nccl on GPUs, or else gloo")
    add("--dist-timeout", type=positive, default=600, help="seconds to wait for another process")
    return parser


def add_input_flags(parser: ArgumentParser) -> None:
    """How an image becomes the model's input. predict.py and export.py take these flags too."""
    add = parser.add_argument_group("preprocessing (--weights change the defaults)").add_argument
    add("--image-size", type=count, default=224, help="side of the input, in pixels")
    add("--resize", type=whole, default=256, help="short side before the centre crop; 0 is no crop")
    add("--whole-image", action=switch, default=False, help="resize without a centre crop")
    add("--interpolation", choices=["bilinear", "bicubic"], default="bilinear", help="for resizing")
    mean, std = per_channel([0.485, 0.456, 0.406]), per_channel([0.229, 0.224, 0.225])  # ImageNet's
    add("--mean", type=amount, nargs=CHANNELS, default=mean, help="subtracted from each channel")
    add("--std", type=positive, nargs=CHANNELS, default=std, help="then divides each channel")


def per_channel(values: Sequence[float]) -> list[float]:
    """Fit a mean or std to CHANNELS. A grey channel, or a fourth one, gets the average."""
    average = sum(values) / len(values)
    if CHANNELS == 1:
        return [average]
    return list(values[:CHANNELS]) + [average] * (CHANNELS - len(values))


def preprocessing(args: Namespace) -> dict[str, Any]:
    """Those flags as a checkpoint and an export state them, for other programs to read."""
    view = {"image_size": args.image_size, "resize": args.resize or None}
    return {**view, "interpolation": args.interpolation, "mean": args.mean, "std": args.std}


def as_trained(args: Namespace, saved: dict[str, Any]) -> Namespace:
    """A copy of `args` with the preprocessing that a checkpoint was trained with."""
    return Namespace(**vars(args) | {name: saved[name] for name in INPUT_FLAGS if name in saved})


class HelpWithDefaults(argparse.RawDescriptionHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str | None:
        default = action.default
        has_default = default is not False and default not in (None, argparse.SUPPRESS)
        return f"{action.help} (default: %(default)s)" if has_default else action.help


# The layers of defaults


class Command:
    """One command line, which is parsed again whenever more of its defaults are known.

    `explicit` holds the flags on the command line, and those that predict.py has `given` as values.
    """

    def __init__(self, argv: Argv, description: str | None = None, **given: Any) -> None:
        self.argv, self.parser = argv, build_parser(description)
        self.actions = self.parser._actions  # argparse has no public list of its flags
        self.required = [action for action in self.actions if action.required]
        for action in self.required:  # a checkpoint may supply them
            action.required = False
        self.parser.set_defaults(**given)
        self.explicit = {**given, **explicit_flags(self.parser, argv)}

    def parse(self, **defaults: Any) -> Namespace:
        """Parse the command line, with these defaults on top of all earlier ones."""
        self.parser.set_defaults(**{k: v for k, v in defaults.items() if k not in self.explicit})
        return self.parser.parse_args(self.argv)

    def for_new_run(self, stated: dict[str, Any]) -> Namespace:
        """Apply the recipe, and the architecture and the preprocessing that the weights state."""
        for action in self.required:
            action.required = True
        args = self.for_model(stated)
        is_timms = args.timm_options is not None
        optimizer = args.optimizer or ("adamw" if args.weights or is_timms else "sgd")
        self.parse(optimizer=optimizer, global_batch_size=args.batch_size * world_size())
        if optimizer == "adamw":
            self.parse(**ADAMW)
        if args.weights:
            self.parse(**FINE_TUNING, **FINE_TUNING_BY_OPTIMIZER[optimizer])
        # Under AdamW, such a learning rate would wreck the pretrained weights.
        if args.weights and not args.optimizer and self.explicit.get("lr", 0) >= 0.002:
            raise UsageError(
                f"--lr {args.lr:g} suits SGD, but --weights are fine-tuned with AdamW.\n"
                "Leave out --lr, or say which you mean: --optimizer sgd or --optimizer adamw."
            )
        if not 0 < args.scale[0] <= args.scale[1]:
            raise UsageError("--scale needs two numbers above 0, the smaller one first")
        return self.parse()

    def for_fine_tuning(self, is_uneven: bool, has_new_head: bool) -> Namespace:
        """Apply the two defaults of fine-tuning that depend on the classes."""
        args = self.parse(balance_classes=is_uneven)
        # A new head learns faster, unless the user chose a rate. Under SGD a faster head does harm.
        if has_new_head and args.optimizer == "adamw" and "lr" not in self.explicit:
            args = self.parse(head_lr_factor=25.0)
        return args

    def for_model(self, stated: dict[str, Any]) -> Namespace:
        """Take a model's flags as the defaults. --resize scales with --image-size."""
        size, resize = stated.get("image_size", 224), stated.get("resize", 256)
        colours = {name: per_channel(stated[name]) for name in ("mean", "std") if name in stated}
        args = self.inherit(stated | colours)
        if self.explicit.get("whole_image") and self.explicit.get("resize"):
            raise UsageError("--whole-image takes no centre crop, so leave out --resize")
        resize = 0 if self.explicit.get("whole_image") else round(resize * args.image_size / size)
        args = self.parse(resize=resize)
        if 0 < args.resize < args.image_size:
            raise UsageError(f"--resize {args.resize} is below the image size, {args.image_size}")
        return args

    def for_resume(self, saved: dict[str, Any]) -> Namespace:
        """Take the run's flags as the defaults, and refuse a flag that contradicts them."""
        args = self.inherit(saved)
        for name, value in to_save(args).items():
            before = plain(saved.get(name, self.parser.get_default(name)))
            if name in self.explicit and name not in MAY_CHANGE and value != before:
                raise UsageError(
                    f"cannot resume: the run was started with {as_flag(name)} {before}, not "
                    f"{value}.\nLeave that out to resume, or choose another --output for a new run."
                )
        if args.epochs < saved["epochs"]:
            raise UsageError(f"cannot resume: --epochs may only rise, from {saved['epochs']}")
        return args

    def inherit(self, saved: dict[str, Any]) -> Namespace:
        if unknown := saved.keys() - vars(self.parse()).keys():
            raise UsageError(
                f"the checkpoint was trained with {as_flag(min(unknown))}, which flags.py lacks; "
                "use the scripts of the project that wrote it"
            )
        # A file holds a path as text. argparse converts one such default back, but not a list.
        lists = {
            action.dest: [Path(each) for each in saved[action.dest]]
            for action in self.actions
            if action.type in (Path, path) and isinstance(saved.get(action.dest), list)
        }
        return self.parse(**{**saved, **lists})


def explicit_flags(parser: ArgumentParser, argv: Argv) -> dict[str, Any]:
    """Only the flags on the command line. argparse leaves a preset None without its default."""
    unset = Namespace(**dict.fromkeys(vars(parser.parse_args(argv))))
    values = vars(parser.parse_args(argv, unset))
    return {name: value for name, value in values.items() if value is not None}


def to_save(args: Namespace) -> dict[str, Any]:
    return {name: plain(value) for name, value in vars(args).items() if name not in PER_COMMAND}


def plain(value: Any) -> Any:
    """The value as a file can hold it: a Path becomes text, and a tuple a list."""
    return json.loads(json.dumps(value, default=str))


def as_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


# The types of the flags. Each converts the text of the command line, or refuses it.


def amount(text: str) -> float:
    return float(text) if 0 <= float(text) < 1e30 else refuse("must be a number, 0 or more")


def positive(text: str) -> float:
    return amount(text) or refuse("must be above 0")


def fraction(text: str) -> float:
    return float(text) if 0 <= float(text) <= 1 else refuse("must be from 0 to 1")


def whole(text: str) -> int:
    return int(text) if int(text) >= 0 else refuse("must not be negative")


def count(text: str) -> int:
    return int(text) if int(text) >= 1 else refuse("must be 1 or more")


def path(text: str) -> Path:
    return Path(text).expanduser()  # a shell leaves the ~ in --data=~/photos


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


@contextmanager
def short_errors() -> Iterator[None]:
    """End with a message and status 2 if the user can fix the cause. A bug keeps its traceback."""
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(130)
    except (UsageError, DataError, OSError, ModuleNotFoundError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not OUT_OF_MEMORY.search(str(error)):
            raise
        print("error: out of memory; lower --batch-size or --image-size", file=sys.stderr)
        sys.exit(2)
