"""Settle the flags against what a checkpoint and a database know."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable
from typing import Any

from c2_databases import Database
from c2_networks import TINY_SIZE

NETWORK = (
    "model",
    "num_layers",
    "resnext_num_groups",
    "resnext_width_per_group",
    "num_channels",
    "num_labels",
)
INPUT = ("image_size", "image_mean_per_channel", "image_std_per_channel")
RECIPE = ("batch_size", "epoch_size", "base_learning_rate", "weight_decay", "seed")
CAFFE2_EPOCH_SIZE = 1_500_000


def adopt(args: Namespace, values: dict[str, Any], source: str, strict: bool) -> None:
    """Unset flags take these values. If `strict`, a flag that says otherwise is an error."""
    for name, value in values.items():
        if name not in args.given:
            setattr(args, name, value)
        elif strict and getattr(args, name) != value:
            raise ValueError(f"{source} has --{name} {value}, not {getattr(args, name)}")


def settle(
    args: Namespace,
    checkpoint: dict[str, Any],
    resuming: bool,
    databases: dict[str, Database],
    say: Callable[[str], None],
) -> list[str] | None:
    """Fill in and check `args`. Return the class names, if anything knows them."""
    named = [each.classes for each in databases.values() if each.classes]
    named += [checkpoint["classes"]] if checkpoint.get("classes") else []
    if any(names != named[0] for names in named):
        raise ValueError("--train_data, --test_data and the checkpoint name different classes")
    if named:
        adopt(args, {"num_labels": len(named[0])}, "the database", strict=False)
    adopt(args, checkpoint.get("network", {}), "the checkpoint", strict=True)
    adopt(args, checkpoint.get("settings", {}), "the run to --resume", strict=resuming)
    if resuming and checkpoint["num_shards"] != args.num_shards:
        raise ValueError(f"the run to --resume has --num_shards {checkpoint['num_shards']}")

    for name in INPUT[1:]:
        setattr(args, name, getattr(args, name) or [128.0] * args.num_channels)
        if len(getattr(args, name)) != args.num_channels:
            raise ValueError(f"--{name} needs a value for each of {args.num_channels} channels")
    if databases and args.num_channels not in (1, 3):
        raise ValueError("a database gives --num_channels 3, or 1 for grey")
    if args.batch_size % args.num_devices:
        raise ValueError(f"{args.num_devices} devices cannot split --batch_size {args.batch_size}")
    if not args.evaluate:
        _settle_epoch(args, databases.get("train"), bool(checkpoint), say)
        if "settings" in checkpoint:
            _keep_epoch(checkpoint, args, say)
        if resuming and checkpoint["train_count"] != len(databases.get("train", [])):
            raise ValueError(f"the run to --resume had {checkpoint['train_count']:,} records")
    if named and args.num_labels > len(named[0]):
        say(
            f"note: the database's classes are the first of the network's {args.num_labels} outputs"
        )
    return named[0] if named else None


def _keep_epoch(checkpoint: dict[str, Any], args: Namespace, say: Callable[[str], None]) -> None:
    """With another number of steps in an epoch, the same step would be another epoch and rate."""
    old = checkpoint["settings"]
    before = old["epoch_size"] // (old["batch_size"] * checkpoint["num_shards"])
    now = args.epoch_size // (args.batch_size * args.num_shards)
    if now != before:
        checkpoint.update(step=checkpoint["step"] * now // before, train_sums=[0] * 4)
        say(f"note: an epoch had {before:,} steps and now has {now:,}; the step moves to match")


def _settle_epoch(
    args: Namespace, train: Database | None, loaded: bool, say: Callable[[str], None]
) -> None:
    if args.epoch_size is None and train and not loaded:
        args.epoch_size = len(train)
    elif args.epoch_size is None:
        args.epoch_size = CAFFE2_EPOCH_SIZE
        say(f"note: --epoch_size is Caffe2's {CAFFE2_EPOCH_SIZE:,}; the rate's drops follow it")
    if args.epoch_size < args.batch_size * args.num_shards:
        raise ValueError(
            f"the global batch of {args.batch_size * args.num_shards:,} is larger than an epoch "
            f"of {args.epoch_size:,}; lower --batch_size or raise --epoch_size"
        )
    if train and len(train) < args.num_shards:
        raise ValueError(f"{train.path} has fewer records than --num_shards")
    if args.batch_size == args.num_devices and args.image_size <= TINY_SIZE:
        raise ValueError("BatchNorm needs two pictures or more per device; raise --batch_size")
