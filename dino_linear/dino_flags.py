"""The command line, which train.py, train_ipu.py, predict.py and export.py share."""

from __future__ import annotations

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from image_folder import VAL_FRACTION, Preprocessing
from plumbing import (
    UsageError,
    at_least,
    flag_group,
    new_parser,
    short_errors,  # noqa: F401 (also importable from here)
)

CACHE = Path("~/.cache/vision-recipes/dino_linear")
DEFAULT_WEIGHTS = "facebook/dinov2-small"
WIDTHS = {"vit_tiny": 192, "vit_small": 384, "vit_base": 768, "vit_large": 1024, "vit_giant": 1536}
DINO_PREPROCESSING = Preprocessing.default(224, "bicubic")


class Config(argparse.Namespace):
    """Everything that `args` holds.

    A flag that is not typed takes its value from the checkpoint (in `Run`), or else from the
    files that come with the weights (in `prepare`). A Namespace made by hand may lack those that
    have a value here.
    """

    # Flags; --help describes them.
    data_path: Path
    val_fraction: float = VAL_FRACTION
    num_labels: int
    skip_bad_pictures: bool
    num_workers: int
    pretrained_weights: str
    checkpoint_key: str
    arch: str | None
    patch_size: int | None
    num_heads: int | None
    norm_eps: float | None = None
    n_last_blocks: int
    patch_mean: bool
    image_size: int
    resize: int | None = None  # 0 stands for --whole-image
    interpolation: str | None = None
    mean: list[float] | None = None
    std: list[float] | None = None
    epochs: int
    lr: float | None  # None: try several, and choose
    batch_size: int | None
    ga: int | None
    global_batch_size: int  # `Run` derives it, unless it is typed
    balance_classes: bool = False
    output: Path | None
    resume: bool
    evaluate: Path | None
    max_steps: int | None
    seed: int
    log: Path
    save_freq: int
    print_freq: int
    cache_dir: Path
    augment: bool
    device: str
    precision: str  # `main` replaces "auto" with its choice
    compile: bool

    # Derived values, which are no flags.
    given: list[str]  # the flags that were typed
    timm_model: dict[str, Any] | None = None  # how timm builds the backbone; None for DINO's ViT


def fill_in(args: argparse.Namespace) -> None:
    """Complete a Namespace that was made by hand. Each value in it counts as typed."""
    vars(args).setdefault("given", [name for name, each in vars(args).items() if each is not None])
    for name in Config.__annotations__:
        if hasattr(Config, name):
            vars(args).setdefault(name, getattr(Config, name))


def build_parser(description: str | None) -> argparse.ArgumentParser:
    parser = new_parser(description, "--data_path DIR [flags]")
    count = at_least(1)

    flag = flag_group(parser, "data")
    layout = "a folder per class, alone or in train/ and val/"
    flag("--data_path", Path, None, layout, required=True)
    flag("--val-fraction", _fraction, VAL_FRACTION, "part of each class to hold out, without val/")
    flag("--num_labels", at_least(2), None, "outputs of the head (default: one per class)")
    skip = "--skip-bad-images --skip-bad-pictures"
    flag(skip, bool, False, "leave out and count unreadable files", dest="skip_bad_pictures")
    flag("--num_workers", at_least(0), None, "loader processes per rank (default: by the cores)")

    add_backbone_flags(parser)

    flag = flag_group(parser, "head")
    flag("--epochs", count, 100, "passes over the training set")
    rate = "peak learning rate for a batch of 256, scaled linearly (default: the best of eight)"
    flag("--lr", at_least(0, float), None, rate)
    flag("--batch_size", count, None, "images per process and pass (default: 256 over all ranks)")
    flag("--ga", count, None, "gradient accumulation: passes per optimizer step (default: 1)")
    flag("--balance-classes", bool, False, "weight the loss so that every class counts equally")

    flag = flag_group(parser, "run")
    flag("--output", Path, None, "the run folder (default: runs/dino_linear/<n>)")
    flag("--resume", bool, False, "continue the run in --output, or the newest, with its settings")
    flag("--evaluate", Path, None, "score this checkpoint, or any linear head, and stop")
    flag("--max-steps", count, None, "save, validate and stop after step N")
    flag("--seed", at_least(0), 0, "random seed of the head, the order and the augmentation")
    log = "file in the run folder that keeps what is printed; torchrun takes --log for its own"
    flag("--log_name --log", Path, Path("linear.log"), log, dest="log")
    flag("--save_freq", count, 10, "also keep the head every N epochs, as linear_<epoch>.pth")
    flag("--print_freq", count, 10, "print every N epochs, or every N steps with --augment")
    return parser


def add_backbone_flags(parser: argparse.ArgumentParser) -> None:
    """The flags that decide an image's features."""
    count = at_least(1)

    flag = flag_group(parser, "backbone")
    sources = "a file, a model folder, or a Hugging Face name such as timm/resnet50.a1_in1k"
    sources = f"the backbone: {sources} (default: {DEFAULT_WEIGHTS})"
    flag("--pretrained_weights --pretrained-weights", str, None, sources)
    flag("--checkpoint_key", str, "teacher", "which network to take from a training checkpoint")
    flag("--arch", str, None, "stop unless the weights are a ViT of this size", choices=WIDTHS)
    flag("--patch_size", count, None, "stop unless the weights have patches of this size")
    flag("--num-heads", count, None, "attention heads (default: config.json's, or width / 64)")
    epsilon = "epsilon of the ViT's LayerNorm (default: config.json's, or DINO's 1e-6)"
    flag("--norm-eps", at_least(1e-30, float), None, epsilon)
    blocks = "use the class tokens of the last N blocks (default: 4, or timm's pooled output)"
    flag("--n_last_blocks", count, None, blocks)
    flag("--patch-mean", bool, False, "also use the mean of the last block's patch tokens")

    title = "preprocessing (default: that of the checkpoint or the weights, or else DINO's)"
    flag = flag_group(parser, title)
    flag("--image-size", count, None, "side of the backbone's square input, in px")
    flag("--resize", at_least(0), None, "short side before the centre crop, in px")
    whole = "resize the whole image to the square, with no centre crop; the same as --resize 0"
    flag("--whole-image", bool, None, whole, action="store_const", const=0, dest="resize")
    flag("--interpolation", str, None, "filter for resizing", choices=["bilinear", "bicubic"])
    flag("--mean", at_least(0, float), None, "means of red, green and blue, from 0 to 1", nargs=3)
    deviations = "standard deviations of red, green and blue, from 0 to 1"
    flag("--std", at_least(1e-6, float), None, deviations, nargs=3)
    parser.set_defaults(image_size=DINO_PREPROCESSING.image_size)


def _fraction(text: str) -> float:
    if not 0 <= float(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 0 and below 1, not {text}")
    return float(text)


def global_batch_size(flags: Mapping[str, Any], world_size: int) -> int:
    if not flags["batch_size"]:
        return 256
    trainers = world_size if flags["augment"] else 1  # cached features are rank 0's alone
    replicas = flags.get("replica", trainers)  # only train_ipu.py has that flag
    return flags["batch_size"] * (flags["ga"] or 1) * replicas


def preprocessing_from(
    flags: Mapping[str, Any], base: Preprocessing = DINO_PREPROCESSING
) -> Preprocessing:
    """`base`, with whatever these flags say in its place."""
    size = flags.get("image_size") or base.image_size
    chosen = base.with_size(size)
    resize = flags.get("resize")
    if resize and resize < size:
        raise UsageError(f"--resize {resize} is smaller than the crop, --image-size {size}")
    if resize is not None:
        chosen = chosen._replace(resize=resize or None)
    others = {name: flags[name] for name in ("interpolation", "mean", "std") if flags.get(name)}
    return chosen._replace(**others)


def preprocessing_flags(preprocessing: Preprocessing) -> dict[str, Any]:
    """The values that the flags have for this preprocessing."""
    return {
        "image_size": preprocessing.image_size,
        "resize": preprocessing.resize or 0,
        "interpolation": preprocessing.interpolation,
        "mean": list(preprocessing.mean),
        "std": list(preprocessing.std),
    }
