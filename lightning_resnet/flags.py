"""The command line. To add a flag, call add_argument in build_parser.

Every flag is saved in the checkpoint, and a resume, --evaluate, predict.py and export.py inherit
it from there. List it in PER_COMMAND if it should not be saved, or in MAY_CHANGE if a resume may
change it.

`read_command` gives what the user asked for. `for_new_run`, `for_resume` or `for_model` then lays
that over the defaults or a checkpoint's flags, and parses again. So nothing assigns to `args`.
"""

from __future__ import annotations

import argparse
import json
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

import parsing
from model import MODELS
from parsing import UsageError, amount, as_flag, count, fraction, path, positive, whole
from parsing import short_errors as short_errors  # for predict.py and export.py

Argv = Sequence[str] | None
Values = dict[str, Any]  # of some flags, by their names in `args`

RUNS = Path("runs/lightning_resnet")
KINDS_OF_DATA = ("cifar10", "imagenet", "synthetic", "generated")

# These flags hold for one command, and are not saved.
PER_COMMAND = {
    "imagenet_data_path", "data_dir", "config", "output", "checkpoint_output_dir", "resume",
    "evaluate", "split", "max_steps", "device", "replicas", "num_nodes", "dataloader_worker",
    "compile",
}  # fmt: skip
# Of the saved flags, a resume may change only these.
MAY_CHANGE = {
    "epoch", "micro_batch_size", "gradient_accumulation", "precision", "validation_mode",
    "skip_bad_images", "score_copies", "tensorboard", "wandb",
}  # fmt: skip
INPUT_FLAGS = ("image_size", "val_resize_size", "interpolation", "mean", "std")

OPTIMIZERS = ["sgd", "sgd_combined", "adamw", "rmsprop", "rmsprop_tf"]
PRECISIONS = ["auto", "fp32", "bf16", "fp16", "16.16", "16.32", "32.32"]
SCHEDULES = ["step", "cosine", "exponential"]
switch = argparse.BooleanOptionalAction  # gives both --name and --no-name


def build_parser(description: str | None = None) -> ArgumentParser:
    parser = ArgumentParser(
        description=description,
        usage="%(prog)s [flags]",
        formatter_class=parsing.HelpWithDefaults,
        allow_abbrev=False,
    )
    add = parser.add_argument_group("data").add_argument
    add("--data", default="cifar10", help="an image folder, cifar10, synthetic or generated")
    add("--imagenet-data-path", type=path, metavar="DIR", help="the same as --data DIR")
    add("--data-dir", type=path, default="~/.torch/datasets", help="holds CIFAR-10, or receives it")
    add("--val-fraction", type=fraction, default=0.2, help="part to validate on, without a val/")
    add("--skip-bad-images", action=switch, default=False, help="leave out unreadable files")
    add("--score-copies", action=switch, default=False, help="also score images it has trained on")
    add("--dataloader-worker", "--workers", type=whole, help="loader processes for each replica")

    add = parser.add_argument_group("model").add_argument
    add("--model", choices=MODELS, default="resnet18", metavar="NAME", help=", ".join(MODELS))
    add("--norm-type", choices=["batch", "group", "none"], default="batch", help="normalisation")
    add("--norm-num-groups", type=count, default=32, help="groups of --norm-type group")
    add(
        "--stem",
        choices=["standard", "small", "pooled"],
        default="standard",
        help="first layer: 7 x 7 with pooling, 3 x 3 (the default up to 64 px), or that pooled",
    )
    add("--width", type=count, default=64, help="channels of the first stage")

    add_input_flags(parser)

    add = parser.add_argument_group("augmentation and regularisation").add_argument
    add("--scale", type=fraction, nargs=2, help="a crop's least and most area; 0.08 1 for a folder")
    add("--hflip", type=fraction, default=0.5, help="chance of a horizontal flip")
    add("--trivial-augment", action=switch, default=False, help="apply TrivialAugment")
    add("--random-erasing", type=fraction, default=0.0, help="chance of erasing a rectangle")
    add("--mixup-alpha", type=amount, default=0.0, help="strength of mixup, which blends images")
    add("--cutmix-alpha", type=amount, default=0.0, help="strength of CutMix, which pastes patches")
    add("--label-smoothing", type=fraction, default=0.0, help="part of a label to spread evenly")
    add("--ema-decay", type=fraction, default=0.0, help="keep a moving average of the weights")
    add("--ema-warmup", action=switch, default=True, help="raise the average's decay gradually")

    add = parser.add_argument_group("optimizer").add_argument
    add("--micro-batch-size", "--batch-size", type=count, default=32, help="images in one pass")
    add("--gradient-accumulation", type=count, default=1, help="passes that add up to one step")
    add("--global-batch-size", type=count, help="images in a step; it sets the accumulation")
    add("--optimizer", choices=OPTIMIZERS, default="sgd", help="sgd_combined is sgd, off IPUs")
    add("--lr", type=amount, default=0.01, help="peak learning rate, for the global batch")
    add("--momentum", type=amount, default=0.9, help="momentum of SGD; 0 for RMSprop")
    add("--weight-decay", type=amount, default=1e-4, help="biases and norms get none")
    add("--optimizer-eps", type=amount, default=1e-8, help="epsilon of AdamW and RMSprop")
    add("--rmsprop-decay", type=fraction, default=0.99, help="decay of RMSprop's mean square")
    add("--clip-grad", type=amount, default=0.0, help="largest norm of the gradient; 0 is off")

    add = parser.add_argument_group("schedule").add_argument
    add("--epoch", "--epochs", type=count, default=10, help="passes over the data")
    add("--lr-schedule", choices=SCHEDULES, default="cosine", help="how the learning rate falls")
    add("--lr-decay", type=fraction, default=0.5, help="factor of a drop or an exponential update")
    add("--lr-epoch-decay", type=amount, nargs="+", default=[], help="epochs of the step's drops")
    add("--warmup-epoch", type=amount, default=0.0, help="epochs of linear warm-up")
    add("--lr-scheduler-freq", type=amount, default=0.0, help="updates an epoch; 0 is every step")

    add = parser.add_argument_group("the run").add_argument
    add("--config", help="a preset of presets.yaml, or a YAML file; flags override it")
    add("--output", type=path, help=f"the run folder; by default {RUNS}/<n>")
    add("--resume", action="store_true", help="continue the run in --output, or the newest")
    add("--evaluate", type=path, metavar="CHECKPOINT", help="score this checkpoint and stop")
    add("--split", choices=["val", "test"], default="val", help="what --evaluate scores")
    add("--max-steps", type=count, help="validate, save and stop after this step")
    add("--seed", type=whole, default=0, help="for the weights, the order and the augmentation")
    add(
        "--validation-mode",
        choices=["none", "during", "after"],
        default="during",
        help="validate never, after each epoch, or once at the end",
    )
    add("--checkpoint-output-dir", type=path, help="where to save; by default the run folder")
    add("--tensorboard", action=switch, default=False, help="also log for TensorBoard")
    add("--wandb", action=switch, default=False, help="also log to Weights & Biases")

    add = parser.add_argument_group("the machine").add_argument
    add("--device", type=device, default="auto", help="auto, cpu, cuda or mps")
    add("--precision", choices=PRECISIONS, default="auto", help="in training; 16.* is fp16")
    add("--replicas", type=count, default=1, help="processes on each machine, which share a batch")
    add("--num-nodes", type=count, default=1, help="machines")
    add("--compile", action=switch, default=False, help="use torch.compile")
    return parser


def add_input_flags(parser: ArgumentParser) -> None:
    """How an image becomes the model's input. predict.py and export.py take these flags too."""
    add = parser.add_argument_group("preprocessing").add_argument
    add("--image-size", type=count, default=224, help="side of the input; 32 for cifar10")
    add("--val-resize-size", "--resize", type=count, default=256, help="short side before the crop")
    add("--interpolation", choices=["bilinear", "bicubic"], default="bilinear", help="for resizing")
    add("--mean", type=amount, nargs=3, default=[0.485, 0.456, 0.406], help="of red, green, blue")
    add("--std", type=positive, nargs=3, default=[0.229, 0.224, 0.225], help="of red, green, blue")


def preprocessing(args: Namespace) -> Values:
    """Those flags as a checkpoint and an export state them, for other programs to read."""
    view = {"image_size": args.image_size, "resize": args.val_resize_size}
    return {**view, "interpolation": args.interpolation, "mean": args.mean, "std": args.std}


def device(name: str) -> str:
    """PyTorch can count a GPU that it cannot use, so ask whether one is available."""
    found = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    usable = [*filter(found.get, found), "cpu"]
    if name not in ("auto", *usable):
        parsing.refuse(f"PyTorch can use only {' and '.join(usable)} here")
    return usable[0] if name == "auto" else name


# The layers of defaults


def parse_args(argv: Argv = None) -> Namespace:
    """The flags of a new run, for a script with a Trainer of its own."""
    return for_new_run(read_command(argv))


def read_command(argv: Argv, description: str | None = None) -> Values:
    """The flags that were typed, over those of --config."""
    parser = lenient_parser(description)
    typed = typed_flags(parser, argv)
    if "config" not in typed:
        return typed
    preset = typed_flags(parser, parsing.config_words(parser, typed["config"]))
    if "gradient_accumulation" in typed:  # the two are ways of saying the same
        preset.pop("global_batch_size", None)
    return preset | typed


def for_new_run(asked: Values) -> Namespace:
    """Some defaults follow from other flags."""
    for action in build_parser()._actions:
        if action.required and action.dest not in asked:
            raise UsageError(f"a new run needs {as_flag(action.dest)}")
    args = parse(asked)
    size = asked.get("image_size", 32 if args.data == "cifar10" else 224)
    defaults = {"image_size": size, "val_resize_size": size}
    if args.data == "imagenet":
        defaults |= {"val_resize_size": round(size * 256 / 224), "scale": [0.08, 1.0]}
    if size <= 64:
        defaults["stem"] = "small"
    if args.lr_epoch_decay:
        defaults["lr_schedule"] = "step"
    if not args.optimizer.startswith("sgd"):
        defaults["momentum"] = 0.0
    if args.validation_mode == "none":
        defaults["val_fraction"] = 0.0
    return checked(parse(defaults | asked | split_batch(args, asked)))


def for_resume(asked: Values, saved: Values) -> Namespace:
    """Take the run's flags, and refuse a flag that contradicts them."""
    for name, before in to_save(parse(saved)).items():
        if name in asked and name not in MAY_CHANGE and plain(asked[name]) != before:
            raise UsageError(
                f"cannot resume: the run was started with {as_flag(name)} {before}, not "
                f"{asked[name]}.\nLeave that out to resume, or choose another --output."
            )
    args = parse(saved | asked)
    # BatchNorm sees one micro-batch, so that shrinks only if more replicas demand it.
    share = args.global_batch_size // (args.replicas * args.num_nodes)
    fitting = max(size for size in range(1, args.micro_batch_size + 1) if share % size == 0)
    values = saved | {"micro_batch_size": fitting} | asked
    return checked(parse(values | split_batch(parse(values), asked)))


def for_model(asked: Values, saved: Values) -> Namespace:
    """The checkpoint decides the model. The flags may choose the data, and how it is seen."""
    free = {*PER_COMMAND, *MAY_CHANGE, *INPUT_FLAGS, "data", "val_fraction"}
    chosen = {name: value for name, value in asked.items() if name in free or name not in saved}
    zoom = asked.get("image_size", saved["image_size"]) / saved["image_size"]
    defaults = {"val_resize_size": round(saved["val_resize_size"] * zoom)}  # the same view
    return parse(saved | defaults | ({"data": "cifar10"} if "data_dir" in asked else {}) | chosen)


def split_batch(args: Namespace, asked: Values) -> Values:
    """The accumulation and the global batch, which must agree at this count of replicas."""
    replicas, total = args.replicas * args.num_nodes, args.global_batch_size
    at_once = args.micro_batch_size * replicas
    passes = asked.get("gradient_accumulation", max(1, (total or 0) // at_once))
    if total not in (None, at_once * passes):
        raise UsageError(
            f"the run's --global-batch-size {total} is not --batch-size {args.micro_batch_size} x "
            f"--gradient-accumulation {passes} x {replicas} replicas"
        )
    return {"gradient_accumulation": passes, "global_batch_size": at_once * passes}


def checked(args: Namespace) -> Namespace:
    """Refuse a recipe whose flags contradict each other."""
    if args.split == "test":
        raise UsageError("--split test is for --evaluate; training validates on val/")
    if args.lr_epoch_decay and args.lr_schedule != "step":
        raise UsageError("--lr-epoch-decay needs --lr-schedule step")
    if args.scale and not 0 < args.scale[0] <= args.scale[1]:
        raise UsageError("--scale needs two rising numbers above 0")
    last_side = args.image_size / {"standard": 32, "pooled": 16, "small": 8}[args.stem]
    if args.norm_type == "batch" and args.micro_batch_size == 1 and last_side <= 1:
        raise UsageError("BatchNorm needs two images or more in a pass; raise --batch-size")
    return args


def parse(values: Values) -> Namespace:
    """These values, over the parser's defaults."""
    parser = lenient_parser()
    if unknown := values.keys() - vars(parser.parse_args([])).keys():
        raise UsageError(
            f"the model asks for {as_flag(min(unknown))}, which flags.py lacks; "
            "use the scripts of the project that trained it"
        )
    parser.set_defaults(**values)
    # A file holds a path as text. argparse converts one such default back, but not a list.
    for action in parser._actions:
        if action.type in (Path, path) and isinstance(action.default, list):
            action.default = [Path(each) for each in action.default]
    return parser.parse_args([])


def lenient_parser(description: str | None = None) -> ArgumentParser:
    """No flag is required, as a checkpoint or --config may supply it."""
    parser = build_parser(description)
    for action in parser._actions:  # argparse has no public list of its flags
        action.required = False
    return parser


def typed_flags(parser: ArgumentParser, argv: Argv) -> Values:
    """Only the flags that stand in `argv`. --data DIR becomes --imagenet-data-path DIR."""
    unset = Namespace(**dict.fromkeys(vars(parser.parse_args(argv))))  # no default replaces a None
    values = vars(parser.parse_args(argv, unset))
    typed = {name: value for name, value in values.items() if value is not None}
    if typed.get("data", "cifar10") not in KINDS_OF_DATA:
        folder = path(typed.pop("data"))
        if not folder.is_dir():
            raise UsageError(
                f"--data {folder} is no folder, and none of {', '.join(KINDS_OF_DATA)}"
            )
        if typed.setdefault("imagenet_data_path", folder) != folder:
            raise UsageError("--data and --imagenet-data-path name two folders; leave one out")
    return {"data": "imagenet"} | typed if "imagenet_data_path" in typed else typed


def to_save(args: Namespace) -> Values:
    return {name: plain(value) for name, value in vars(args).items() if name not in PER_COMMAND}


def plain(value: Any) -> Any:
    """The value as a file can hold it: a Path becomes text, and a tuple a list."""
    return json.loads(json.dumps(value, default=str))
