"""The command line, which train.py and train_ipu.py share."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from resnet_models import MODELS
from resnet_presets import preset_flags


def at_least(low: float, kind: type = int, high: float = 1e18) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= kind(text) <= high:
            raise argparse.ArgumentTypeError(f"must be from {low} to {high:g}, not {text}")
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
    count, amount, share = at_least(1), at_least(0, float), at_least(0, float, 1)

    flag = flag_group(parser, "data")
    kinds = ["cifar10", "imagenet", "synthetic", "generated"]
    flag("--data", str, None, "(default: imagenet if given its path, else cifar10)", choices=kinds)
    flag("--data-dir", Path, Path("~/.torch/datasets"), "holds CIFAR-10, or receives its download")
    flag("--imagenet-data-path", Path, None, "holds train/ and val/, with a folder per class")
    flag("--image-size", count, None, "px (default: 32 for cifar10, else 224)")
    flag("--val-resize-size", count, None, "px before validation's crop (default: 8/7 of it)")
    flag("--skip-bad-pictures", bool, False, "leave out and count unreadable files")
    flag("--dataloader-worker", at_least(0), None, "processes per rank (default: by the cores)")

    flag = flag_group(parser, "model")
    flag("--model", str, "resnet18", "torchvision's network", choices=MODELS)
    flag("--norm-type", str, "batch", "the normalisation", choices=["batch", "group", "none"])
    flag("--norm-num-groups", count, 32, "for --norm-type group")
    stems = "small is 3 x 3, and pooled then halves the size (default: small up to 64 px)"
    flag("--stem", str, None, stems, choices=["standard", "small", "pooled"])
    # Below 16 channels, PyTorch's strided 1 x 1 convolution can crash in channels-last on a CPU.
    flag("--width", at_least(16), 64, "channels of the first stage")

    flag = flag_group(parser, "batch")
    flag("--micro-batch-size --batch-size", count, 32, "per replica and pass")
    flag("--gradient-accumulation", count, None, "passes per optimizer step (default: 1)")
    flag("--global-batch-size", count, None, "sets the accumulation, at any replica count")
    flag("--replicas", count, 1, "data-parallel copies of the model, per node")

    flag = flag_group(parser, "optimizer")
    optimizers = ["sgd", "sgd_combined", "adamw", "rmsprop", "rmsprop_tf"]
    flag("--optimizer", str, "sgd", "sgd_combined differs only on IPUs", choices=optimizers)
    flag("--lr", amount, 0.01, "the peak rate, for the global batch")
    flag("--momentum", amount, None, "(default: 0.9 for SGD, 0 for RMSprop)")
    flag("--weight-decay", amount, 1e-4, "never on one-dimensional parameters")
    flag("--optimizer-eps", amount, 1e-8, "AdamW's and RMSprop's")
    flag("--rmsprop-decay", share, 0.99, "of its mean square")

    flag = flag_group(parser, "schedule")
    flag("--epoch --epochs", count, 10, "passes over the training set")
    schedules = ["step", "cosine", "exponential"]
    flag("--lr-schedule", str, None, "(default: cosine; step if given drops)", choices=schedules)
    flag("--lr-decay", share, 0.5, "the factor of a drop, or of an exponential update")
    flag("--lr-epoch-decay", amount, [], "the epochs of the drops", nargs="+")
    flag("--warmup-epoch", amount, 0.0, "linear from zero, multiplying the schedule")
    flag("--lr-scheduler-freq", amount, 0.0, "updates of the rate per epoch; 0 is smooth")

    flag = flag_group(parser, "regularising")
    flag("--label-smoothing", share, 0.0, "the share of a label that is spread over all classes")
    flag("--mixup-alpha", amount, 0.0, "0 is off")
    flag("--cutmix-alpha", amount, 0.0, "0 is off")
    flag("--trivial-augment", bool, False, "use TrivialAugment")
    flag("--no-trivial-augment", bool, False, "whatever --config says")
    flag("--random-erasing", share, 0.0, "its probability")
    flag("--ema-decay", share, 0.0, "score and save a moving average of the weights; 0 is off")

    flag = flag_group(parser, "run")
    flag("--config", str, None, "cifar10, resnet50, torchvision-v2 or a YAML file; flags override")
    flag("--output", Path, None, "run folder (default: runs/lightning_resnet/<n>)")
    flag("--resume", bool, False, "go on from --output, or from the newest run")
    flag("--evaluate", Path, None, "score this checkpoint and stop")
    flag("--max-steps", count, None, "save, validate and stop after step N")
    flag("--seed", at_least(0), 0, "of the weights, the order and the augmentation")
    flag("--validation-mode", str, "during", "when to score", choices=["none", "during", "after"])
    flag("--checkpoint-output-dir", Path, None, "(default: the run folder)")
    flag("--tensorboard", bool, False, "also log for TensorBoard")
    flag("--wandb", bool, False, "also log to Weights & Biases")
    return parser


def parse_with_preset(
    parser: argparse.ArgumentParser, argv: Sequence[str] | None
) -> argparse.Namespace:
    argv = sys.argv[1:] if argv is None else argv
    args = parser.parse_args(argv)
    if args.config:
        with short_errors(OSError, ValueError):
            accumulation = args.gradient_accumulation if args.global_batch_size is None else None
            args = parser.parse_args([*preset_flags(args.config, parser), *argv])
        if accumulation:  # the command line overrides the preset's way of saying it, too
            args.global_batch_size = None

    args.data = args.data or ("imagenet" if args.imagenet_data_path else "cifar10")
    args.image_size = args.image_size or (32 if args.data == "cifar10" else 224)
    margin = 8 / 7 if args.data == "imagenet" else 1
    args.val_resize_size = args.val_resize_size or round(args.image_size * margin)
    args.stem = args.stem or ("small" if args.image_size <= 64 else "standard")
    args.lr_schedule = args.lr_schedule or ("step" if args.lr_epoch_decay else "cosine")
    args.trivial_augment &= not args.no_trivial_augment
    if args.momentum is None:
        args.momentum = 0.9 if args.optimizer.startswith("sgd") else 0.0
    if args.data == "imagenet" and not args.imagenet_data_path:
        parser.error("--data imagenet needs --imagenet-data-path")
    if args.data == "cifar10" and args.imagenet_data_path:
        parser.error("--imagenet-data-path needs --data imagenet")
    if args.lr_epoch_decay and args.lr_schedule != "step":
        parser.error("--lr-epoch-decay needs --lr-schedule step")
    if not 1 <= args.val_resize_size / args.image_size <= 1.5:
        parser.error(f"--val-resize-size {args.val_resize_size} is not 1 to 1.5 times --image-size")
    if args.evaluate and args.resume:
        parser.error("--evaluate and --resume exclude each other")
    return args


def settle_batch(args: argparse.Namespace, replicas: int) -> None:
    """Make the accumulation and the global batch agree, now that the replica count is known."""
    one_pass = args.micro_batch_size * replicas
    passes = args.gradient_accumulation or max(1, (args.global_batch_size or 0) // one_pass)
    if args.global_batch_size not in (None, passes * one_pass):
        raise ValueError(
            f"--global-batch-size {args.global_batch_size} is not --micro-batch-size "
            f"{args.micro_batch_size} x {replicas} replicas x a whole --gradient-accumulation"
        )
    args.gradient_accumulation, args.global_batch_size = passes, passes * one_pass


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
