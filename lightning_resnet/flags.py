"""The command line. To add a flag, call add_argument in build_parser.

Every flag is saved in the checkpoint, and a resume, --evaluate, predict.py and export.py inherit
it from there. List it in PER_COMMAND if it should not be saved, or in MAY_CHANGE if a resume may
change it.

`read_command` returns the flags that the user asked for, on the command line or through --config.
`for_new_run`, `for_resume` or `for_model` then fills in the other flags, from the defaults or from
a checkpoint, and parses again. So no code ever assigns to `args`.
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
from model import MIN_WIDTH, MODELS
from parsing import UsageError, amount, as_flag, count, fraction, path, positive, whole
from parsing import short_errors as short_errors  # for predict.py and export.py

Argv = Sequence[str] | None
Values = dict[str, Any]  # the values of some flags, by their names in `args`

RUNS = Path("runs/lightning_resnet")
KINDS_OF_DATA = ("cifar10", "imagenet", "synthetic", "generated")

# These flags apply to one command only, and are not saved.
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
    add("--data-dir", type=path, default="~/.torch/datasets", help="folder to keep CIFAR-10 in")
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
    add("--dataloader-worker", "--workers", type=whole, help="data loader processes per replica")

    add = parser.add_argument_group("model").add_argument
    add("--model", choices=MODELS, default="resnet18", metavar="NAME", help=", ".join(MODELS))
    add(
        "--norm-type",
        choices=["batch", "group", "none"],
        default="batch",
        help="the kind of normalisation layer",
    )
    add(
        "--norm-num-groups",
        type=count,
        default=32,
        help="groups of GroupNorm, for --norm-type group",
    )
    add(
        "--stem",
        choices=["standard", "small", "pooled"],
        default="standard",
        help="the first layers: standard is a 7 x 7 convolution with max pooling; small is a 3 x 3 "
        "convolution, and is chosen for images up to 64 px; pooled is 3 x 3 with max pooling",
    )
    add("--width", type=count, default=64, help="channels of the first stage; 16 or more")

    add_input_flags(parser)

    add = parser.add_argument_group("augmentation and regularisation").add_argument
    add(
        "--scale",
        type=fraction,
        nargs=2,
        help="smallest and largest area of a random crop, as fractions of the image; "
        "by default 0.08 1 for an image folder",
    )
    add("--hflip", type=fraction, default=0.5, help="probability of a horizontal flip")
    add("--trivial-augment", action=switch, default=False, help="apply TrivialAugment")
    add("--random-erasing", type=fraction, default=0.0, help="probability of erasing a rectangle")
    add("--mixup-alpha", type=amount, default=0.0, help="strength of mixup, which blends images")
    add("--cutmix-alpha", type=amount, default=0.0, help="strength of CutMix, which pastes patches")
    add(
        "--label-smoothing",
        type=fraction,
        default=0.0,
        help="fraction of each label's probability to spread evenly over all classes",
    )
    add(
        "--ema-decay",
        type=fraction,
        default=0.0,
        help="keep an exponential moving average (EMA) of the weights, with this decay; 0 is off",
    )
    add("--ema-warmup", action=switch, default=True, help="raise the EMA's decay gradually")

    add = parser.add_argument_group("optimizer").add_argument
    add(
        "--micro-batch-size",
        "--batch-size",
        type=count,
        default=32,
        help="images in one forward pass of one replica",
    )
    add("--gradient-accumulation", type=count, default=1, help="micro-batches per optimizer step")
    add(
        "--global-batch-size",
        type=count,
        help="images per optimizer step, over all replicas; this sets --gradient-accumulation",
    )
    add(
        "--optimizer",
        choices=OPTIMIZERS,
        default="sgd",
        help="the optimizer; sgd_combined differs from sgd only on IPUs",
    )
    add("--lr", type=amount, default=0.01, help="peak learning rate, for the global batch")
    add(
        "--momentum",
        type=amount,
        default=0.9,
        help="momentum of SGD and RMSprop; for RMSprop the default is 0",
    )
    add(
        "--weight-decay", type=amount, default=1e-4, help="weight decay, except on biases and norms"
    )
    add("--optimizer-eps", type=amount, default=1e-8, help="epsilon of AdamW and RMSprop")
    add("--rmsprop-decay", type=fraction, default=0.99, help="decay of RMSprop's mean square")
    add("--clip-grad", type=amount, default=0.0, help="clip the gradient to this norm; 0 is off")

    add = parser.add_argument_group("schedule").add_argument
    add("--epoch", "--epochs", type=count, default=10, help="passes over the data")
    add("--lr-schedule", choices=SCHEDULES, default="cosine", help="how the learning rate falls")
    add(
        "--lr-decay",
        type=fraction,
        default=0.5,
        help="what the step and exponential schedules multiply the learning rate by, each time",
    )
    add(
        "--lr-epoch-decay",
        type=amount,
        nargs="+",
        default=[],
        help="epochs at which the step schedule lowers the learning rate",
    )
    add("--warmup-epoch", type=amount, default=0.0, help="epochs of linear warm-up")
    add(
        "--lr-scheduler-freq",
        type=amount,
        default=0.0,
        help="how many times per epoch the schedule lowers the learning rate; 0 is at every step",
    )

    add = parser.add_argument_group("the run").add_argument
    add("--config", help="a preset of presets.yaml, or a YAML file; flags override it")
    add("--output", type=path, help=f"the run folder; by default {RUNS}/<n>")
    add("--resume", action="store_true", help="continue the run in --output, or the newest")
    add("--evaluate", type=path, metavar="CHECKPOINT", help="score this checkpoint and stop")
    add("--split", choices=["val", "test"], default="val", help="the split that --evaluate scores")
    add("--max-steps", type=count, help="validate, save and stop after this step")
    add("--seed", type=whole, default=0, help="seed of the weights, shuffling and augmentation")
    add(
        "--validation-mode",
        choices=["none", "during", "after"],
        default="during",
        help="validate never, after each epoch, or once at the end",
    )
    add("--checkpoint-output-dir", type=path, help="checkpoint folder; by default the run folder")
    add("--tensorboard", action=switch, default=False, help="also log for TensorBoard")
    add("--wandb", action=switch, default=False, help="also log to Weights & Biases")

    add = parser.add_argument_group("the machine").add_argument
    add("--device", type=device, default="auto", help="auto, cpu, cuda or mps")
    add(
        "--precision",
        choices=PRECISIONS,
        default="auto",
        help="number format in training; 16.16 and 16.32 mean fp16, and 32.32 means fp32",
    )
    add("--replicas", type=count, default=1, help="data-parallel processes on each machine")
    add("--num-nodes", type=count, default=1, help="number of machines")
    add("--compile", action=switch, default=False, help="use torch.compile")
    return parser


def add_input_flags(parser: ArgumentParser) -> None:
    """How an image becomes the model's input. predict.py and export.py take these flags too."""
    add = parser.add_argument_group("preprocessing").add_argument
    add(
        "--image-size",
        type=count,
        default=224,
        help="height and width of the model's input, in pixels; for cifar10 the default is 32",
    )
    add(
        "--val-resize-size",
        "--resize",
        type=count,
        default=256,
        help="resize a validation image's shorter side to this, before the centre crop; "
        "the default follows --image-size",
    )
    add(
        "--interpolation",
        choices=["bilinear", "bicubic"],
        default="bilinear",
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


def preprocessing(args: Namespace) -> Values:
    """The preprocessing flags, in the form that checkpoints and exports give to other programs."""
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
    """The flags given on the command line and by --config. The command line takes priority."""
    parser = lenient_parser(description)
    explicit = explicit_flags(parser, argv)
    if "config" not in explicit:
        return explicit
    preset = explicit_flags(parser, parsing.config_arguments(parser, explicit["config"]))
    if "gradient_accumulation" in explicit:  # each of these two flags determines the other
        preset.pop("global_batch_size", None)
    return preset | explicit


def for_new_run(asked: Values) -> Namespace:
    """All the flags of a new run. Some of their defaults depend on other flags."""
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
    # BatchNorm's statistics depend on the micro-batch size. So keep that size, and lower it only
    # if it does not divide a replica's share of the global batch.
    share = args.global_batch_size // (args.replicas * args.num_nodes)
    fitting = max(size for size in range(1, args.micro_batch_size + 1) if share % size == 0)
    values = saved | {"micro_batch_size": fitting} | asked
    return checked(parse(values | split_batch(parse(values), asked)))


def for_model(asked: Values, saved: Values) -> Namespace:
    """Take the model's flags from the checkpoint. The user may choose data and preprocessing."""
    free = {*PER_COMMAND, *MAY_CHANGE, *INPUT_FLAGS, "data", "val_fraction"}
    chosen = {name: value for name, value in asked.items() if name in free or name not in saved}
    zoom = asked.get("image_size", saved["image_size"]) / saved["image_size"]
    defaults = {"val_resize_size": round(saved["val_resize_size"] * zoom)}  # the same crop
    return parse(saved | defaults | ({"data": "cifar10"} if "data_dir" in asked else {}) | chosen)


def split_batch(args: Namespace, asked: Values) -> Values:
    """Work out the gradient accumulation and the global batch size, and check that they agree."""
    replicas, total = args.replicas * args.num_nodes, args.global_batch_size
    at_once = args.micro_batch_size * replicas
    passes = asked.get("gradient_accumulation", max(1, (total or 0) // at_once))
    if total not in (None, at_once * passes):
        raise UsageError(
            f"the run's --global-batch-size {total} is not --batch-size {args.micro_batch_size} x "
            f"--gradient-accumulation {passes} x {replicas} replicas; change one of them"
        )
    return {"gradient_accumulation": passes, "global_batch_size": at_once * passes}


def checked(args: Namespace) -> Namespace:
    """Refuse a recipe whose flags contradict each other."""
    if args.split == "test":
        raise UsageError("--split test is for --evaluate; training validates on val/")
    if args.width < MIN_WIDTH:  # before any data is downloaded
        raise UsageError(f"--width must be {MIN_WIDTH} or more")
    if args.lr_epoch_decay and args.lr_schedule != "step":
        raise UsageError("--lr-epoch-decay needs --lr-schedule step")
    if args.scale and not 0 < args.scale[0] <= args.scale[1]:
        raise UsageError("--scale needs two numbers above 0, the smaller one first")
    last_side = args.image_size / {"standard": 32, "pooled": 16, "small": 8}[args.stem]
    if args.norm_type == "batch" and args.micro_batch_size == 1 and last_side <= 1:
        raise UsageError("BatchNorm needs two images or more in a pass; raise --batch-size")
    return args


def parse(values: Values) -> Namespace:
    """All the flags: these values, and the parser's defaults for the others."""
    parser = lenient_parser()
    if unknown := values.keys() - vars(parser.parse_args([])).keys():
        raise UsageError(
            f"the model was trained with {as_flag(min(unknown))}, which flags.py lacks; "
            "use the scripts of the project that trained it"
        )
    parser.set_defaults(**values)
    # Paths are saved as text. argparse converts a single one back to a Path, but not a list.
    for action in parser._actions:
        if action.type in (Path, path) and isinstance(action.default, list):
            action.default = [Path(each) for each in action.default]
    return parser.parse_args([])


def lenient_parser(description: str | None = None) -> ArgumentParser:
    """The parser with no required flags, since a checkpoint or --config may supply them."""
    parser = build_parser(description)
    for action in parser._actions:  # argparse has no public list of its flags
        action.required = False
    return parser


def explicit_flags(parser: ArgumentParser, argv: Argv) -> Values:
    """Only the flags given in `argv`. --data DIR becomes --imagenet-data-path DIR."""
    # argparse sets no default for a name that is already there, so flags not given stay None.
    unset = Namespace(**dict.fromkeys(vars(parser.parse_args(argv))))
    values = vars(parser.parse_args(argv, unset))
    explicit = {name: value for name, value in values.items() if value is not None}
    if explicit.get("data", "cifar10") not in KINDS_OF_DATA:
        folder = path(explicit.pop("data"))
        if not folder.is_dir():
            raise UsageError(
                f"--data {folder} is not a folder, and is none of {', '.join(KINDS_OF_DATA)}"
            )
        if explicit.setdefault("imagenet_data_path", folder) != folder:
            raise UsageError("--data and --imagenet-data-path name two folders; leave one out")
    return {"data": "imagenet"} | explicit if "imagenet_data_path" in explicit else explicit


def to_save(args: Namespace) -> Values:
    return {name: plain(value) for name, value in vars(args).items() if name not in PER_COMMAND}


def plain(value: Any) -> Any:
    """The value in a form that can be saved: a Path becomes text, and a tuple a list."""
    return json.loads(json.dumps(value, default=str))
