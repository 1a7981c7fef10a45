"""The command line. To add a flag, call add_argument in build_parser.

Every flag is saved in the checkpoint, and a resume, --evaluate, predict.py and export.py inherit
it from there. List it in PER_COMMAND if it should not be saved, or in MAY_CHANGE if a resume may
change it.

Some defaults depend on the weights, the data or the checkpoint. Once we know them, we give them to
the parser and parse again. So a flag given on the command line always takes priority, and no code
ever assigns to `args`.
"""

from __future__ import annotations

import argparse
import json
import re
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn, Optional, Sequence

import torch

from common.locking import OUT_OF_MEMORY

from images import DataError, is_mostly_tall

Argv = Optional[Sequence[str]]

RUNS = Path("runs/dino_linear")
CACHE = "~/.cache/vision-recipes/dino_linear"
BASE_BATCH = 256  # the global batch that --lr is meant for, and the default one
WIDTHS = {"vit_tiny": 192, "vit_small": 384, "vit_base": 768, "vit_large": 1024, "vit_giant": 1536}

# These flags apply to one command only, and are not saved.
PER_COMMAND = {
    "data_path", "cache_dir", "arch", "patch_size", "output", "resume", "evaluate", "split",
    "max_steps", "print_freq", "log", "device", "num_workers", "compile", "compile_only",
}  # fmt: skip
# Of the saved flags, a resume may change only these. The weights' path may change, but not their
# content.
MAY_CHANGE = {
    "pretrained_weights", "checkpoint_key", "epochs", "batch_size", "ga", "precision",
    "skip_bad_images", "score_copies", "save_freq", "tensorboard", "wandb", "replica",
}  # fmt: skip
PREPROCESSING = ("image_size", "resize", "interpolation", "mean", "std")
FEATURE_FLAGS = ("n_last_blocks", "patch_mean", "num_heads", "norm_eps", *PREPROCESSING)
WEIGHTS_FLAGS = ("pretrained_weights", "checkpoint_key")
INPUT_FLAGS = (*WEIGHTS_FLAGS, "arch", "patch_size", *FEATURE_FLAGS, "whole_image")

# It gives both --name and --no-name. The IPU's Python 3.8 lacks it.
switch: Any = getattr(argparse, "BooleanOptionalAction", "store_true")


def build_parser(description: str | None = None) -> ArgumentParser:
    parser = ArgumentParser(
        description=description,
        usage="%(prog)s --data DIR [flags]",
        formatter_class=HelpWithDefaults,
        allow_abbrev=False,
    )
    add = parser.add_argument_group("data").add_argument
    add("--data_path", "--data-path", "--data", type=path, help="images, in a folder per class")
    add(
        "--val-fraction",
        type=fraction,
        default=0.2,
        help="fraction of the images to hold out for validation, if there is no val/ folder",
    )
    add("--skip-bad-images", action=switch, default=False, help="leave out unreadable files")
    add(
        "--score-copies",
        action=switch,
        default=False,
        help="also score validation images that are copies of training images",
    )
    add("--num_workers", "--num-workers", "--workers", type=whole, help="data loader processes")
    add("--cache_dir", "--cache-dir", type=path, default=CACHE, help="folder of the feature cache")

    add_input_flags(parser)

    add = parser.add_argument_group("augmentation").add_argument
    add("--augment", action=switch, default=False, help="train on random crops: far slower")
    add(
        "--scale",
        type=fraction,
        nargs=2,
        default=[0.08, 1.0],
        help="smallest and largest area of a random crop, as fractions of the image",
    )
    add("--hflip", type=fraction, default=0.5, help="probability of a horizontal flip")

    add = parser.add_argument_group("training the head").add_argument
    add("--epochs", type=count, default=100, help="passes over the data")
    add(
        "--lr",
        type=amount,
        help="peak learning rate for a global batch of 256, on the raw features; without this "
        "flag, the features are standardised and the rate is chosen for you",
    )
    add("--batch_size", "--batch-size", type=count, help="images that a process takes at once")
    add(
        "--ga", type=count, help="gradient accumulation: batches of --batch_size per optimizer step"
    )
    add(
        "--global_batch_size",
        "--global-batch-size",
        type=count,
        help="images per optimizer step; by default --batch_size x --ga x training processes, "
        "or 256 without --batch_size",
    )
    add(
        "--balance-classes",
        action=switch,
        help="give all classes the same weight in the loss; on by default if the largest class "
        "has over three times the images of the smallest",
    )
    add(
        "--num_labels",
        "--num-labels",
        type=count,
        help="outputs of the head; by default one per class",
    )
    add("--seed", type=whole, default=0, help="seed of the head, shuffling and augmentation")

    add = parser.add_argument_group("the run").add_argument
    add("--output", type=path, help=f"the run folder; by default {RUNS}/<n>")
    add("--resume", action="store_true", help="continue the run in --output, or the newest")
    add("--evaluate", type=path, metavar="CHECKPOINT", help="score a saved head, and stop")
    add("--split", choices=["val", "test"], default="val", help="the split that --evaluate scores")
    add("--max-steps", type=count, help="validate, save and stop after this step")
    add(
        "--save_freq",
        "--save-freq",
        type=count,
        default=10,
        help="keep the head of every Nth epoch, as linear_<epoch>.pth",
    )
    add(
        "--print_freq",
        "--print-freq",
        type=count,
        default=10,
        help="print progress every N epochs, or every N steps with --augment",
    )
    add(
        "--log",
        "--log_name",
        "--log-name",
        default="linear.log",
        help="file in the run folder that gets a copy of what is printed",
    )
    add("--tensorboard", action=switch, default=False, help="also log for TensorBoard")
    add("--wandb", action=switch, default=False, help="also log to Weights & Biases")

    add = parser.add_argument_group("the machine, for the backbone").add_argument
    add("--device", type=device, default="auto", help="auto, cpu, cuda or mps")
    add(
        "--precision",
        choices=["auto", "fp32", "bf16", "fp16"],
        default="auto",
        help="number format that the backbone computes in",
    )
    add("--compile", action=switch, default=False, help="use torch.compile")
    return parser


def add_input_flags(parser: ArgumentParser) -> None:
    """How an image becomes the head's input. The other scripts take these flags too."""
    add = parser.add_argument_group("the backbone, which stays frozen").add_argument
    add(
        *("--pretrained_weights", "--pretrained-weights", "--weights"),
        type=weights_name,
        default="facebook/dinov2-small",
        help="a file, a model folder, or a Hugging Face name such as timm/resnet50.a1_in1k",
    )
    add(
        "--checkpoint_key",
        "--checkpoint-key",
        default="teacher",
        help="which network of a DINO checkpoint to use: teacher or student",
    )
    add("--arch", choices=list(WIDTHS), help="check that the weights are a ViT of this size")
    add(
        "--patch_size",
        "--patch-size",
        type=count,
        help="check that the weights have this patch size",
    )
    add(
        "--num-heads",
        type=count,
        help="a ViT's attention heads; by default from config.json, or else its width / 64",
    )
    add(
        "--norm-eps",
        type=positive,
        help="a ViT's LayerNorm epsilon; by default from config.json, or else 1e-6",
    )
    add(
        "--n_last_blocks",
        "--n-last-blocks",
        type=count,
        default=4,
        help="use the class tokens of this many of a ViT's last blocks as the features",
    )
    add("--patch-mean", action=switch, default=False, help="also use the mean of the patch tokens")
    # These two are not flags. The weights or the checkpoint decide them, and they are saved.
    parser.set_defaults(timm_model=None, antialias=False)

    add = parser.add_argument_group(
        "preprocessing (the weights' config may set other defaults)"
    ).add_argument
    add("--image-size", type=count, default=224, help="height and width of the input, in pixels")
    add(
        "--resize",
        type=whole,
        default=256,
        help="resize an image's shorter side to this, before the centre crop; 0 is no crop",
    )
    add(
        "--whole-image",
        action=switch,
        default=False,
        help="squash the whole image into a square, with no centre crop; on by default if most "
        "images are very tall or wide",
    )
    add(
        "--interpolation",
        choices=["bilinear", "bicubic"],
        default="bicubic",
        help="how to resize images",
    )
    add(
        "--mean",
        type=amount,
        nargs=3,
        default=[0.485, 0.456, 0.406],
        help="subtracted from the red, green and blue values, on a scale of 0 to 1",
    )
    add(
        "--std",
        type=positive,
        nargs=3,
        default=[0.229, 0.224, 0.225],
        help="what the red, green and blue values are then divided by",
    )


def preprocessing(args: Namespace) -> dict[str, Any]:
    """The preprocessing flags, in the form that an export gives to other programs."""
    return {**{name: getattr(args, name) for name in PREPROCESSING}, "resize": args.resize or None}


class HelpWithDefaults(argparse.RawDescriptionHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str | None:
        default = action.default
        has_default = default is not False and default not in (None, argparse.SUPPRESS)
        return f"{action.help} (default: %(default)s)" if has_default else action.help


# The layers of defaults


class Command:
    """One command line, which is parsed again whenever more of its defaults are known.

    `explicit` has the names of the flags given on the command line, which no default overrides.
    Flags passed in `given`, as predict.py does, count as explicit too.
    """

    def __init__(self, parser: ArgumentParser, argv: Argv, **given: Any) -> None:
        self.parser, self.argv = parser, argv
        self.actions = parser._actions  # argparse has no public list of its flags
        self.required = [action for action in self.actions if action.required]
        for action in self.required:  # a checkpoint may supply them
            action.required = False
        parser.set_defaults(**plain(given))
        unset = Namespace(**dict.fromkeys(vars(parser.parse_args(argv))))
        # argparse sets no default for a name that is already there, so flags not given stay None.
        values = vars(parser.parse_args(argv, unset))
        self.explicit = {*given, *(name for name, value in values.items() if value is not None)}

    def parse(self, **defaults: Any) -> Namespace:
        """Parse the flags with these defaults, which also apply to every later call."""
        self.parser.set_defaults(**{k: v for k, v in defaults.items() if k not in self.explicit})
        return self.parser.parse_args(self.argv)

    def for_new_run(self, processes: int) -> Namespace:
        """Check the recipe, and settle the global batch."""
        for action in self.required:
            action.required = True
        args = self.parse()
        if not args.augment and self.explicit & {"scale", "hflip"}:
            raise UsageError("--scale and --hflip describe random crops, so they need --augment")
        if not 0 < args.scale[0] <= args.scale[1]:
            raise UsageError("--scale needs two numbers above 0, the smaller one first")
        return self.parse(global_batch_size=global_batch_size(args, processes))

    def for_new_head(self, stated: dict[str, Any]) -> Namespace:
        """The backbone's flags, but with no centre crop if that would drop most of each image."""
        if not self.explicit & {"resize", "whole_image"} and is_mostly_tall(self.parse().data_path):
            stated = {**stated, "resize": 0}
        return self.for_backbone({**stated, "antialias": True})  # see resize_positions in model.py

    def for_backbone(self, stated: dict[str, Any]) -> Namespace:
        """Take a backbone's flags as the defaults.

        --resize scales with --image-size, so that the crop keeps the same part of the image.
        """
        size, resize = stated.get("image_size", 224), stated.get("resize", 256)
        args = self.inherit(stated)
        takes_whole = "whole_image" in self.explicit and args.whole_image
        ratio = 8 / 7 if resize == round(size * 8 / 7) else resize / size  # ImageNet's, unrounded
        args = self.parse(resize=0 if takes_whole else round(ratio * args.image_size))
        if takes_whole and args.resize:
            raise UsageError("--whole-image takes no centre crop, so leave out --resize")
        if 0 < args.resize < args.image_size:
            raise UsageError(f"--resize {args.resize} is below the image size, {args.image_size}")
        return self.parse(whole_image=args.resize == 0)

    def for_resume(self, saved: dict[str, Any], processes: int) -> Namespace:
        """Take the run's flags as the defaults, and refuse a flag that contradicts them."""
        args = self.inherit(saved)
        for name, value in to_save(args).items():
            before = plain(saved.get(name, self.parser.get_default(name)))
            if name in self.explicit and name not in MAY_CHANGE and value != before:
                raise UsageError(
                    f"cannot resume: the run was started with {as_flag(name)} {before}, not "
                    f"{value}.\nLeave that out to resume, or choose another --output for a new run."
                )
        if self.explicit & {"batch_size", "ga"} and "global_batch_size" not in self.explicit:
            size, now = args.global_batch_size, global_batch_size(args, processes)
            if size != now:
                raise UsageError(f"cannot resume: the run has a global batch of {size}, not {now}")
        return args

    def inherit(self, saved: dict[str, Any]) -> Namespace:
        if unknown := saved.keys() - vars(self.parse()).keys():
            raise UsageError(
                f"the checkpoint was trained with {as_flag(min(unknown))}, which flags.py lacks; "
                "use the scripts of the project that wrote it"
            )
        # Paths are saved as text. argparse converts a single one back to a Path, but not a list.
        lists = {
            action.dest: [Path(each) for each in saved[action.dest]]
            for action in self.actions
            if action.type in (Path, path) and isinstance(saved.get(action.dest), list)
        }
        return self.parse(**{**plain(saved), **lists})


def global_batch_size(args: Namespace, processes: int) -> int:
    if not args.batch_size:
        if args.ga:
            raise UsageError("--ga needs --batch_size")
        return BASE_BATCH
    trainers = processes if args.augment else 1  # one process trains on cached features
    return args.batch_size * (args.ga or 1) * trainers


def changed(args: Namespace, **values: Any) -> Namespace:
    """A copy of `args` with other values."""
    return Namespace(**{**vars(args), **values})


def as_trained(args: Namespace, saved: dict[str, Any]) -> Namespace:
    """A copy of `args` with the preprocessing that a checkpoint was trained with."""
    return changed(args, **{name: saved[name] for name in (*PREPROCESSING, "whole_image")})


def to_save(args: Namespace) -> dict[str, Any]:
    return {name: plain(value) for name, value in vars(args).items() if name not in PER_COMMAND}


def plain(value: Any) -> Any:
    """The value in a form that can be saved: a Path becomes text, and a tuple a list."""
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
    return Path(text).expanduser()  # a shell does not expand the ~ in --data=~/photos


def weights_name(text: str) -> str:
    """Keep a Hugging Face name as it is. Make a path absolute, so that it works from any folder."""
    file = path(text)
    has_suffix = file.suffix in (".pth", ".pt", ".tar", ".bin", ".ckpt", ".safetensors")
    is_on_hub = re.fullmatch(r"\w[\w.-]*/[\w.-]+", text) and not has_suffix and not file.exists()
    # Do not resolve symlinks: those in Hugging Face's cache lead to files without a suffix.
    return text if is_on_hub else str(file.absolute())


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
    """If the user can fix an error, print it and exit with status 2. A bug keeps its traceback."""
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
        print("error: out of memory; lower --batch_size or --image-size", file=sys.stderr)
        sys.exit(2)
