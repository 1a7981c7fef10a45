"""The recipes and the command line, which train.py, train_horovod.py and train_ipu.py share."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from plumbing import (
    at_least,
    flag_group,
    new_parser,
    parse_flags,
    short_errors,  # noqa: F401 (also importable from here)
)

DATASETS = ("cifar10", "cifar100", "mnist", "fashion-mnist")


class Recipe(NamedTuple):
    widths: tuple[int, ...]  # of the three stages; none means torchvision's ResNet-18
    epochs: int
    global_batch_size: int
    optimizer: str
    learning_rate: float  # the peak
    momentum: float
    smoothing: float  # label smoothing
    flip: bool
    shift: int  # px each way
    small_share: float  # the fraction of the steps, from the start, that see 24 px images
    tta: bool  # also report the score with test-time augmentation
    plateau: float = 0.0  # the fraction of the steps before the learning rate starts to fall
    hurry: bool = False  # validate only at the end, and keep TTA for the images that need it


# fmt: off
RECIPES = {
    #                  widths      epochs batch optimizer  lr   mom. smooth flip shift small  tta
    "quick":    Recipe((32,  64, 128),  1, 128, "muon",   0.4,  0.85, 0.2,  True,  0,  0.0, False),
    "standard": Recipe((32,  96, 160),  6, 192, "muon",   0.4,  0.85, 0.2,  True,  1,  0.5, False),
    "best":     Recipe((64, 192, 256), 12, 384, "muon",   0.4,  0.85, 0.2,  True,  2,  0.5, True),
    "speedrun": Recipe((64, 192, 256),  9, 384, "muon",   0.32, 0.85, 0.2,  True,  2,  0.6, True,
                       plateau=0.4, hurry=True),
    "original": Recipe((),              5, 256, "sgd",    0.001, 0.9, 0.0,  False, 0,  0.0, False),
}
# fmt: on


class Config(argparse.Namespace):
    """Everything that `args` holds. `Run` applies a checkpoint's settings over these."""

    # Flags; --help describes them.
    dataset: str = "cifar10"
    data_dir: Path
    dataloader_workers: int | None
    recipe: str
    epochs: int
    batch_size: int | None
    learning_rate: float
    momentum: float
    optimizer: str
    output: Path | None
    resume: bool
    evaluate: Path | None
    max_steps: int | None
    seed: int
    num_replicas: int  # `main` fills it in from the launcher or the GPUs
    device: str
    precision: str  # `connected` replaces "auto" with its choice
    compile: bool
    no_cuda_graphs: bool = False
    device_iterations: int  # 1, except on IPUs

    # Derived values, which are no flags. From `widths` on, see Recipe.
    given: list[str]  # the flags that were typed
    global_batch_size: int  # --batch-size times the replicas, or else the recipe's
    widths: tuple[int, ...]
    smoothing: float
    flip: bool
    shift: int
    small_share: float
    tta: bool
    plateau: float = 0.0
    hurry: bool = False


def build_parser(description: str | None) -> argparse.ArgumentParser:
    parser = new_parser(description)
    count, amount = at_least(1), at_least(0, float)

    flag = flag_group(parser, "data")
    flag("--dataset", str, "cifar10", "the data set to train on", choices=DATASETS)
    flag("--data-dir", Path, Path("~/.torch/datasets"), "holds the data, or receives its download")
    flag("--dataloader-workers", at_least(0), None, "loader processes, only for IPUs (default: 5)")

    flag = flag_group(parser, "recipe (flags that are left out take its values)")
    flag("--recipe", str, "standard", "the model's size and training settings", choices=RECIPES)
    flag("--epochs", count, None, f"passes over the training set {_by_recipe('epochs')}")
    batch = f"images per replica and step; left out, they split {_by_recipe('global_batch_size')}"
    flag("--batch-size", count, None, batch)
    flag("--learning-rate --lr", amount, None, f"peak learning rate {_by_recipe('learning_rate')}")
    flag("--momentum", amount, None, f"momentum of SGD {_by_recipe('momentum')}")
    optimizers = f"optimizer of the convolution weights {_by_recipe('optimizer')}"
    flag("--optimizer", str, None, optimizers, choices=["muon", "sgd"])

    flag = flag_group(parser, "run")
    flag("--output", Path, None, "the run folder (default: runs/cifar_resnet/<n>)")
    flag("--resume", bool, False, "continue the run in --output, or the newest, with its settings")
    flag("--evaluate", Path, None, "score this checkpoint and stop")
    flag("--max-steps", count, None, "save, validate and stop after step N")
    flag("--seed", at_least(0), 0, "random seed of the weights, the order and the augmentation")
    replicas = "data-parallel copies of the model (default: 1 on a CPU, 1 a GPU up to 4, 4 on IPUs)"
    flag("--num-replicas", count, None, replicas)
    parser.set_defaults(device_iterations=1)
    return parser


def add_device_flags(parser: argparse.ArgumentParser) -> None:
    flag = flag_group(parser, "machine")
    flag("--device", str, "auto", "where to train", choices=["auto", "cpu", "cuda", "mps"])
    precision = "number format; auto uses mixed precision where the hardware has it"
    flag("--precision", str, "auto", precision, choices=["auto", "fp32", "bf16", "fp16"])
    flag("--compile", bool, False, "compile the model with torch.compile")


def _by_recipe(field: str) -> str:
    values = ", ".join(f"{name} {getattr(recipe, field)}" for name, recipe in RECIPES.items())
    return f"({values})"


def recipe_values(recipe: str, dataset: str) -> dict[str, Any]:
    values = RECIPES[recipe]._asdict()
    if dataset == "mnist":  # a mirrored digit is no digit
        values.update(flip=False, tta=False)
    return values


def parse_with_recipe(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> Config:
    """Parse the flags, and fill those that were left out from the recipe."""
    flags = vars(parse_flags(parser, argv, argparse.Namespace()))
    if flags["evaluate"] and flags["resume"]:
        parser.error("--evaluate and --resume exclude each other")
    if flags["recipe"] == "original" and flags["optimizer"] == "muon":
        parser.error("--recipe original has only --optimizer sgd")
    for name, value in recipe_values(flags["recipe"], flags["dataset"]).items():
        if flags.get(name) is None:
            flags[name] = value
    return Config(**flags)
