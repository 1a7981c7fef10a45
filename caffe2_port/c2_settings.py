"""Fill the flags that were left out from a checkpoint and the databases, and check the result."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any

from c2_checkpoint import (
    INPUT,
    MAY_CHANGE,
    NETWORK,  # noqa: F401 (also importable from here)
    RECIPE,
    Checkpoint,
)
from c2_databases import Database
from c2_flags import SHORT_SIDE, Config
from c2_networks import TINY_SIZE
from c2_start import check_same_data
from plumbing import given_flags, resumed_settings

CAFFE2_EPOCH_SIZE = 1_500_000
MAX_SIDE = 8192  # px; one such image takes 4 GB in a ResNet's first layer


def resolve_settings(
    args: Config,
    checkpoint: Checkpoint,
    resuming: bool,
    databases: Mapping[str, Database],
    say: Callable[[str], None],
) -> Config:
    """A checked copy of `args`, with the flags that were left out filled in."""
    classes = class_names(checkpoint, databases)
    values = left_out(args, {"num_labels": len(classes)}) if classes else {}
    network, saved = checkpoint.get("network", {}), checkpoint.get("settings", {})
    if resuming:
        values |= resumed_settings(network | saved, given_flags(args), MAY_CHANGE)
        if checkpoint["num_shards"] != args.num_shards:
            raise ValueError(f"cannot resume: the run had --num_shards {checkpoint['num_shards']}")
    else:
        check_agreement(args, network, "the checkpoint")
        values |= network
        values |= left_out(args, {name: saved[name] for name in (*INPUT, *RECIPE) if name in saved})

    settings = copy.copy(args)
    vars(settings).update(values)
    caffe2_default = [128.0] * settings.num_channels
    settings.image_mean_per_channel = settings.image_mean_per_channel or caffe2_default
    settings.image_std_per_channel = settings.image_std_per_channel or caffe2_default
    train = databases.get("train")
    if settings.epoch_size is None and not args.evaluate:
        if train and not checkpoint:
            settings.epoch_size = len(train)
        else:
            settings.epoch_size = CAFFE2_EPOCH_SIZE
            say(
                f"note: --epoch_size is Caffe2's {CAFFE2_EPOCH_SIZE:,}; "
                "the learning rate's drops follow it"
            )

    _check_input(settings, databases)
    if not args.evaluate:
        _check_batch(settings, train)
    if classes and settings.num_labels > len(classes):
        say(f"note: the database's classes are the first of {settings.num_labels} outputs")
    return settings


def left_out(args: Config, values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `values` whose flags were not typed."""
    given = given_flags(args)
    return {name: value for name, value in values.items() if name not in given}


def check_agreement(args: Config, values: Mapping[str, Any], source: str) -> None:
    """Refuse a typed flag that differs from its value in `values`."""
    for name, typed in given_flags(args).items():
        if values.get(name, typed) != typed:
            raise ValueError(f"{source} has --{name} {values[name]}, not {typed}")


def class_names(checkpoint: Checkpoint, databases: Mapping[str, Database]) -> list[str] | None:
    """The class names, if anything knows them. Caffe2's own files do not."""
    known = [each.classes for each in databases.values()] + [checkpoint.get("classes")]
    named = [names for names in known if names]
    if any(names != named[0] for names in named):
        raise ValueError("--train_data, --test_data and the checkpoint name different classes")
    return named[0] if named else None


def check_side(flag: str, pixels: int) -> None:
    if pixels > MAX_SIDE:
        raise ValueError(f"--{flag} {pixels} would not fit in memory; the limit is {MAX_SIDE:,}")


def _check_input(args: Config, databases: Mapping[str, Database]) -> None:
    check_side("image_size", args.image_size)
    check_side("resize", args.resize)
    for name in ("image_mean_per_channel", "image_std_per_channel"):
        if len(getattr(args, name)) != args.num_channels:
            raise ValueError(f"--{name} needs a value for each of {args.num_channels} channels")
    if databases and args.num_channels not in (1, 3):
        raise ValueError("a database gives --num_channels 3, or 1 for grey")
    if args.batch_size % args.num_devices:
        raise ValueError(f"{args.num_devices} devices cannot split --batch_size {args.batch_size}")


def _check_batch(args: Config, train: Database | None) -> None:
    if args.epoch_size < args.batch_size * args.num_shards:
        raise ValueError(
            f"the global batch of {args.batch_size * args.num_shards:,} is larger than an epoch "
            f"of {args.epoch_size:,}; lower --batch_size or raise --epoch_size"
        )
    if train and len(train) < args.num_shards:
        raise ValueError(f"{train.path} has fewer records than --num_shards")
    if args.batch_size == args.num_devices and args.image_size <= TINY_SIZE:
        raise ValueError("BatchNorm needs two images or more per device; raise --batch_size")


def at_same_epoch(checkpoint: Checkpoint, args: Config, say: Callable[[str], None]) -> Checkpoint:
    """If an epoch now has another number of steps, move the step, and so keep the learning rate."""
    if args.evaluate or "settings" not in checkpoint:
        return checkpoint
    old = checkpoint["settings"]
    before = old["epoch_size"] // (old["batch_size"] * checkpoint["num_shards"])
    now = args.epoch_size // (args.batch_size * args.num_shards)
    if now == before:
        return checkpoint
    say(f"note: an epoch had {before:,} steps and now has {now:,}; the step moves to match")
    return checkpoint | Checkpoint(step=checkpoint["step"] * now // before, train_sums=[0] * 4)


# The same in a form that changes its arguments, for programs that call these two.


def adopt(args: Config, values: dict[str, Any], source: str, strict: bool) -> None:
    """Flags that were left out take these values. If `strict`, the others must agree."""
    if strict:
        check_agreement(args, values, source)
    vars(args).update(left_out(args, values))


def settle(
    args: Config,
    checkpoint: Checkpoint,
    resuming: bool,
    databases: dict[str, Database],
    say: Callable[[str], None],
) -> list[str] | None:
    """Fill in and check `args`, move the checkpoint's step, and return the class names."""
    vars(args).setdefault("resize", SHORT_SIDE)
    vars(args).update(vars(resolve_settings(args, checkpoint, resuming, databases, say)))
    checkpoint.update(at_same_epoch(checkpoint, args, say))
    if resuming:
        check_same_data(checkpoint, databases.get("train"))
    return class_names(checkpoint, databases)
