"""The command line, which train.py and train_ipu.py share."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from image_folder import VAL_FRACTION
from plumbing import UsageError, flag_group, given_flags, new_parser, parse_flags, short_errors
from resnet_models import MODELS
from resnet_presets import preset_flags


class Config(argparse.Namespace):
    """Everything that `args` holds. `Run` applies a checkpoint's settings over these."""

    # Flags; --help describes them.
    data: str
    data_dir: Path
    imagenet_data_path: Path
    val_fraction: float
    image_size: int
    val_resize_size: int
    skip_bad_pictures: bool
    dataloader_worker: int  # `main` fills it in from the cores
    model: str
    norm_type: str
    norm_num_groups: int
    stem: str
    width: int
    micro_batch_size: int
    gradient_accumulation: int  # `Run` makes this and the next agree
    global_batch_size: int
    replicas: int  # `main` takes this from the launcher, if there is one
    optimizer: str
    lr: float
    momentum: float
    weight_decay: float
    optimizer_eps: float
    rmsprop_decay: float
    epoch: int
    lr_schedule: str
    lr_decay: float
    lr_epoch_decay: list[float]
    warmup_epoch: float
    lr_scheduler_freq: float
    label_smoothing: float
    mixup_alpha: float
    cutmix_alpha: float
    trivial_augment: bool
    no_trivial_augment: bool
    random_erasing: float
    ema_decay: float
    config: str | None
    output: Path | None
    resume: bool  # also set when SLURM has requeued the job
    evaluate: Path | None
    max_steps: int | None
    seed: int
    validation_mode: str
    checkpoint_output_dir: Path | None
    tensorboard: bool
    wandb: bool
    device: str  # `main` replaces "auto" with its choice, here and in the next
    precision: str
    num_nodes: int  # this and the next only in train.py
    compile: bool
    device_iterations: int  # 1, except on IPUs
    pipeline_splits: list[str]  # this and the next two only in train_ipu.py
    loss_scaling: float
    initial_loss_scaling: float | None

    # Derived values, which are no flags.
    given: list[str]  # the flags that were set, by hand or by --config
    typed: list[str]  # those that were set by hand
    preset: dict[str, Any]  # all that --config says
    # How a flag was given is no part of the result, so these two stay out of vars(args).
    __slots__ = ("preset", "typed")


def at_least(low: float, kind: type = int, high: float = 1e18) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= kind(text) <= high:
            raise argparse.ArgumentTypeError(f"must be from {low} to {high:g}, not {text}")
        return kind(text)

    return number


def build_parser(description: str | None) -> argparse.ArgumentParser:
    parser = new_parser(description)
    count, amount, fraction = at_least(1), at_least(0, float), at_least(0, float, 1)

    flag = flag_group(parser, "data")
    data = "the kind of data (default: imagenet, any image folder, if given its path; else cifar10)"
    flag("--data", str, None, data, choices=["cifar10", "imagenet", "synthetic", "generated"])
    flag("--data-dir", Path, Path("~/.torch/datasets"), "holds CIFAR-10, or receives its download")
    flag("--imagenet-data-path", Path, None, "a folder per class, alone or within train/ and val/")
    held_out = "part of each class to hold out, if the folder has no validation split"
    flag("--val-fraction", fraction, VAL_FRACTION, held_out)
    flag("--image-size", count, None, "side of the input, px (default: 32 for cifar10, else 224)")
    resize = "short side before the centre crop, px (default: 8/7 of the image size for a folder)"
    flag("--val-resize-size", count, None, resize)
    skip = "leave out and count unreadable files"
    flag("--skip-bad-images --skip-bad-pictures", bool, False, skip, dest="skip_bad_pictures")
    flag("--dataloader-worker", at_least(0), None, "loader processes per rank (default: by cores)")

    flag = flag_group(parser, "model")
    flag("--model", str, "resnet18", "torchvision architecture", choices=MODELS)
    flag("--norm-type", str, "batch", "normalisation layer", choices=["batch", "group", "none"])
    flag("--norm-num-groups", count, 32, "number of groups for --norm-type group")
    stem = "first layers: small is 3 x 3, and pooled adds max pooling (default: small up to 64 px)"
    flag("--stem", str, None, stem, choices=["standard", "small", "pooled"])
    # Below 16 channels, PyTorch's strided 1 x 1 convolution can crash in channels-last on a CPU.
    flag("--width", at_least(16), 64, "channels of the first stage")

    flag = flag_group(parser, "batch")
    flag("--micro-batch-size --batch-size", count, 32, "images per replica and forward pass")
    flag("--gradient-accumulation", count, None, "forward passes per optimizer step (default: 1)")
    flag("--global-batch-size", count, None, "images per optimizer step; sets the accumulation")
    flag("--replicas", count, 1, "data-parallel copies of the model, per node")

    flag = flag_group(parser, "optimizer")
    optimizers = ["sgd", "sgd_combined", "adamw", "rmsprop", "rmsprop_tf"]
    flag("--optimizer", str, "sgd", "update rule; off IPUs sgd_combined is sgd", choices=optimizers)
    flag("--lr", amount, 0.01, "peak learning rate, for the global batch")
    flag("--momentum", amount, None, "momentum (default: 0.9 for SGD, 0 for RMSprop)")
    flag("--weight-decay", amount, 1e-4, "weight decay; biases and normalisation layers get none")
    flag("--optimizer-eps", amount, 1e-8, "epsilon of AdamW and RMSprop")
    flag("--rmsprop-decay", fraction, 0.99, "decay of RMSprop's mean squared gradient")

    flag = flag_group(parser, "schedule")
    flag("--epoch --epochs", count, 10, "passes over the training set")
    schedule = "how the learning rate decays (default: cosine; step with --lr-epoch-decay)"
    flag("--lr-schedule", str, None, schedule, choices=["step", "cosine", "exponential"])
    flag("--lr-decay", fraction, 0.5, "factor on the learning rate at a drop or exponential update")
    flag("--lr-epoch-decay", amount, [], "epochs at which the learning rate drops", nargs="+")
    flag("--warmup-epoch", amount, 0.0, "epochs of linear warm-up, which multiplies the schedule")
    flag("--lr-scheduler-freq", amount, 0.0, "updates of the learning rate per epoch; 0 is smooth")

    flag = flag_group(parser, "regularisation")
    flag("--label-smoothing", fraction, 0.0, "part of each label that is spread over all classes")
    flag("--mixup-alpha", amount, 0.0, "strength of mixup, which blends two images; 0 is off")
    flag("--cutmix-alpha", amount, 0.0, "strength of CutMix, which pastes in a patch; 0 is off")
    flag("--trivial-augment", bool, False, "augment with TrivialAugment")
    flag("--no-trivial-augment", bool, False, "do without TrivialAugment, whatever --config says")
    flag("--random-erasing", fraction, 0.0, "probability of erasing a random rectangle")
    flag("--ema-decay", fraction, 0.0, "score and save an EMA of the weights; 0 is off")

    flag = flag_group(parser, "run")
    preset = "a preset (cifar10, resnet50, torchvision-v2) or a YAML file; flags override it"
    flag("--config", str, None, preset)
    flag("--output", Path, None, "the run folder (default: runs/lightning_resnet/<n>)")
    flag("--resume", bool, False, "continue the run in --output, or the newest, with its settings")
    flag("--evaluate", Path, None, "score this checkpoint and stop")
    flag("--max-steps", count, None, "save, validate and stop after step N")
    flag("--seed", at_least(0), 0, "random seed of the weights, the order and the augmentation")
    modes = ["none", "during", "after"]
    flag("--validation-mode", str, "during", "validate never, each epoch or once", choices=modes)
    flag("--checkpoint-output-dir", Path, None, "where last.ckpt goes (default: the run folder)")
    flag("--tensorboard", bool, False, "also log for TensorBoard")
    flag("--wandb", bool, False, "also log to Weights & Biases")
    return parser


def parse_with_preset(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> Config:
    """Parse the flags. Those that were left out come from --config, or else from the defaults."""
    argv = sys.argv[1:] if argv is None else argv
    typed = given_flags(parse_flags(parser, argv, argparse.Namespace()))
    with short_errors(OSError, ValueError):
        preset_words = preset_flags(typed["config"], parser) if typed.get("config") else []
    preset = given_flags(parse_flags(parser, preset_words, argparse.Namespace()))
    if "gradient_accumulation" in typed:  # it overrides the preset's other way of saying it
        preset.pop("global_batch_size", None)
    if "no_trivial_augment" in {**preset, **typed}:
        typed["trivial_augment"] = False
    given = {**preset, **typed}

    args = Config(**{**vars(parser.parse_args([])), **given})
    args.given, args.typed, args.preset = sorted(given.keys() - {"config"}), sorted(typed), preset
    vars(args).update(dependent_defaults(args))
    if args.evaluate and args.resume:
        parser.error("--evaluate and --resume exclude each other")
    if not (args.evaluate or args.resume):  # or `Run` checks, once it has the saved values
        with short_errors():
            check_flags(args)
    return args


def dependent_defaults(args: Config) -> dict[str, Any]:
    """The values of the flags whose defaults depend on other flags."""
    data = args.data or ("imagenet" if args.imagenet_data_path else "cifar10")
    image_size = args.image_size or (32 if data == "cifar10" else 224)
    margin = 8 / 7 if data == "imagenet" else 1
    usual_momentum = 0.9 if args.optimizer.startswith("sgd") else 0.0
    holds_out = args.validation_mode != "none" or "val_fraction" in args.given
    return {
        "data": data,
        "val_fraction": args.val_fraction if holds_out else 0.0,
        "image_size": image_size,
        "val_resize_size": args.val_resize_size or round(image_size * margin),
        "stem": args.stem or ("small" if image_size <= 64 else "standard"),
        "lr_schedule": args.lr_schedule or ("step" if args.lr_epoch_decay else "cosine"),
        "momentum": usual_momentum if args.momentum is None else args.momentum,
    }


def check_flags(args: Config) -> None:
    """Refuse flags that contradict each other."""
    if args.data == "imagenet" and not args.imagenet_data_path:
        raise UsageError("--data imagenet needs --imagenet-data-path, the image folder")
    if args.data == "cifar10" and args.imagenet_data_path:
        raise UsageError("--imagenet-data-path needs --data imagenet")
    if args.lr_epoch_decay and args.lr_schedule != "step":
        raise UsageError("--lr-epoch-decay needs --lr-schedule step")
    if not 1 <= args.val_resize_size / args.image_size <= 1.5:
        raise UsageError(
            f"--val-resize-size {args.val_resize_size} is not 1 to 1.5 times --image-size"
        )


def batch_values(args: Config, replicas: int) -> dict[str, int]:
    """The accumulation and the global batch, which must agree at this replica count."""
    one_pass = args.micro_batch_size * replicas
    passes = args.gradient_accumulation or max(1, (args.global_batch_size or 0) // one_pass)
    if args.global_batch_size not in (None, passes * one_pass):
        raise UsageError(
            f"--global-batch-size {args.global_batch_size} is not --micro-batch-size "
            f"{args.micro_batch_size} x {replicas} replicas x a whole --gradient-accumulation"
        )
    return {"gradient_accumulation": passes, "global_batch_size": passes * one_pass}


def settle_batch(args: Config, replicas: int) -> None:
    """Write `batch_values` into `args`."""
    vars(args).update(batch_values(args, replicas))
