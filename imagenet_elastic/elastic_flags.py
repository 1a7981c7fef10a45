"""The command line, its defaults, and all that `args` holds."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from image_folder import VAL_FRACTION, Preprocessing
from plumbing import (
    at_least,
    flag_group,
    new_parser,
    parse_flags,
    short_errors,  # noqa: F401 (also importable from here)
)

RUNS = Path("runs/imagenet_elastic")  # fixed, since a restarted job must find it
DEFAULT_ARCH = "resnet18"
FROM_SCRATCH = {"epochs": 90, "lr": 0.1, "lr_schedule": "step", "warmup_epochs": 0.0}
FINE_TUNING = {"epochs": 10, "lr": 0.02, "lr_schedule": "cosine", "warmup_epochs": 0.5}
WEIGHT_DECAY = {"sgd": 1e-4, "adamw": 0.05}
ADAMW_LR = {"from scratch": 1e-3, "fine-tuning": 1e-4}
NEW_HEAD_LR_FACTOR = {"sgd": 1.0, "adamw": 10.0}  # README.md has the measurements


class Config(argparse.Namespace):
    """Everything that `args` holds. `Run` fills in what the weights or the checkpoint decide."""

    # Flags; --help describes them. A Namespace made by hand may lack those with a value here.
    data: Path
    val_fraction: float = VAL_FRACTION
    balance_classes: bool = False
    skip_bad_pictures: bool
    workers: int
    arch: str
    weights: str | None
    image_size: int
    resize: int | None = None
    interpolation: str | None = None
    mean: list[float] | None = None
    std: list[float] | None = None
    epochs: int
    batch_size: int
    global_batch_size: int
    optimizer: str = "sgd"
    lr: float
    head_lr_factor: float = 1.0
    lr_schedule: str
    warmup_epochs: float
    momentum: float
    weight_decay: float
    label_smoothing: float = 0.0
    output: Path
    resume: bool
    evaluate: Path | None
    max_steps: int | None
    seed: int
    checkpoint_file: Path
    checkpoint_steps: int | None
    checkpoint_seconds: float
    print_freq: int
    device: str
    precision: str  # `main` replaces "auto" with its choice
    compile: bool
    no_cuda_graphs: bool = False
    dist_backend: str | None
    dist_timeout: float

    # Derived values, which are no flags.
    given: list[str]  # the flags that were typed
    preprocessing: Preprocessing  # the five flags from image_size to std, as one value
    timm_options: dict[str, Any] | None = None  # for timm.create_model; None means torchvision
    transform_input: bool = False  # GoogLeNet's and Inception's published weights need it
    saved_classes: list[str] | None = None  # those of the checkpoint that --evaluate scores
    saved_digest: str | None = None  # of that checkpoint's training data


def add_missing_defaults(args: argparse.Namespace) -> None:
    """Let a Namespace that has only the first release's flags serve as a Config."""
    for name in Config.__annotations__:
        if hasattr(Config, name):
            vars(args).setdefault(name, getattr(Config, name))


def build_parser(description: str | None) -> argparse.ArgumentParser:
    parser = new_parser(description, "DIR [flags]")
    count, amount = at_least(1), at_least(0, float)

    flag = flag_group(parser, "data")
    layout = "images in a folder per class, either directly or under train/ and val/"
    flag("data", Path, None, layout, metavar="DIR")
    held_out = "part of each class to validate on, if DIR has no validation split"
    flag("--val-fraction", fraction, VAL_FRACTION, held_out)
    flag("--balance-classes", bool, False, "sample every class equally often in training")
    skip = "--skip-bad-images --skip-bad-pictures"
    flag(skip, bool, False, "leave out and count unreadable files", dest="skip_bad_pictures")
    flag("-j --workers", at_least(0), None, "loader processes per rank (default: by the cores)")

    flag = flag_group(parser, "model")
    flag("-a --arch", str, DEFAULT_ARCH, "a classifier of torchvision, or of timm as timm/NAME")
    sources = "a file, a folder, torchvision's (DEFAULT) or Hugging Face's (timm/resnet18.a1_in1k)"
    flag("--weights", str, None, f"pretrained weights to fine-tune: {sources}")
    add_preprocessing_flags(parser)

    flag = flag_group(parser, "recipe")
    flag("--epochs", count, None, f"passes over the training set {_defaults('epochs')}")
    micro = "the most images that one process takes at once; a larger shard is accumulated"
    flag("-b --batch-size", count, 32, micro)
    whole = "images per step, for the whole run (default: -b times the first process count)"
    flag("--global-batch-size", count, None, whole)
    optimizers = "update rule (default: sgd, or adamw for an architecture of timm)"
    flag("--optimizer", str, None, optimizers, choices=["sgd", "adamw"])
    adamw = "for adamw, {from scratch} and {fine-tuning}".format_map(ADAMW_LR)
    flag("--lr --learning-rate", amount, None, f"peak learning rate {_defaults('lr')}; {adamw}")
    factor = "(default: 1; {adamw:g} for a new head under adamw, unless --lr is given)"
    head = f"multiplies the last layer's learning rate {factor.format_map(NEW_HEAD_LR_FACTOR)}"
    flag("--head-lr-factor", at_least(1, float), None, head)
    schedules = f"learning rate decay; step is tenfold every 30 epochs {_defaults('lr_schedule')}"
    flag("--lr-schedule", str, None, schedules, choices=["step", "cosine"])
    flag("--warmup-epochs", amount, None, f"epochs of linear warm-up {_defaults('warmup_epochs')}")
    flag("--momentum", amount, 0.9, "momentum of SGD")
    decay = "weight decay (default: {sgd}; for adamw, {adamw}, but none on biases and norms)"
    flag("--weight-decay --wd", amount, None, decay.format_map(WEIGHT_DECAY))
    flag("--label-smoothing", fraction, 0.0, "part of each label to spread over all classes")

    flag = flag_group(parser, "run")
    flag("--output", Path, None, f"the run folder (default: {RUNS})")
    flag("--resume", bool, False, "has no effect: this example always resumes")
    flag("--evaluate", Path, None, "score this checkpoint and stop")
    flag("--max-steps", count, None, "save, validate and stop after step N")
    flag("--seed", at_least(0), 0, "random seed of the weights, the order and the augmentation")
    place = "where to save, with model_best.pth.tar beside it (default: in the run folder)"
    flag("--checkpoint-file", Path, None, place)
    flag("--checkpoint-steps", count, None, "also save every N steps")
    flag("--checkpoint-seconds", amount, 300, "the most seconds between two saves")
    flag("-p --print-freq", count, 10, "steps between the lines of a log")

    flag = flag_group(parser, "machine")
    flag("--device", str, "auto", "where to train", choices=["auto", "cpu", "cuda", "mps"])
    precision = "number format; auto uses mixed precision where the hardware has it"
    flag("--precision", str, "auto", precision, choices=["auto", "fp32", "bf16", "fp16"])
    flag("--compile", bool, False, "compile the model with torch.compile")
    flag("--no-cuda-graphs", bool, False, "run each step eagerly; do not replay a CUDA graph")
    backends = "how the ranks communicate (default: nccl on GPUs, else gloo)"
    flag("--dist-backend", str, None, backends, choices=["nccl", "gloo"])
    flag("--dist-timeout", at_least(1, float), 600, "seconds to wait for a silent peer")
    return parser


def add_preprocessing_flags(parser: argparse.ArgumentParser) -> None:
    title = "preprocessing (default: that of the weights or the checkpoint, or else ImageNet's)"
    flag = flag_group(parser, title)
    flag("--image-size", at_least(1), None, "side of the model's square input, in px")
    resize = "short side before the centre crop, in px; 0 squashes the whole image instead"
    flag("--resize", at_least(0), None, resize)
    flag("--interpolation", str, None, "filter for resizing", choices=["bilinear", "bicubic"])
    flag("--mean", at_least(0, float), None, "means of red, green and blue, from 0 to 1", nargs=3)
    deviations = "standard deviations of red, green and blue, from 0 to 1"
    flag("--std", at_least(1e-6, float), None, deviations, nargs=3)


def fraction(text: str) -> float:
    if not 0 <= float(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 0 and below 1, not {text}")
    return float(text)


def _defaults(name: str) -> str:
    return f"(default: {FROM_SCRATCH[name]}; with --weights, {FINE_TUNING[name]})"


def default_recipe(optimizer: str, fine_tuning: bool) -> dict[str, Any]:
    recipe: dict[str, Any] = dict(FINE_TUNING if fine_tuning else FROM_SCRATCH)
    recipe.update(optimizer=optimizer, weight_decay=WEIGHT_DECAY[optimizer], head_lr_factor=1.0)
    if optimizer == "adamw":
        recipe["lr"] = ADAMW_LR["fine-tuning" if fine_tuning else "from scratch"]
    return recipe


def parse_with_defaults(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> Config:
    """Parse the flags, and fill in the defaults that depend on other flags."""
    flags = vars(parse_flags(parser, argv, argparse.Namespace()))
    for name, value in default_recipe(flags["optimizer"] or "sgd", bool(flags["weights"])).items():
        if flags[name] is None:
            flags[name] = value
    args = Config(**flags)
    if not args.evaluate:
        # Two jobs with a --checkpoint-file each must not meet in the default run folder.
        args.output = args.output or (args.checkpoint_file.parent if args.checkpoint_file else RUNS)
        args.checkpoint_file = args.checkpoint_file or args.output / "checkpoint.pth.tar"
    return args
