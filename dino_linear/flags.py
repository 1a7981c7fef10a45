"""Every flag, declared once: its name, its default, and what a resume does with it.

Unless it says otherwise, a flag is FIXED, as part of the recipe: it is saved in the checkpoint,
inherited by a resume, --evaluate, predict.py and export.py, and refused if a resume contradicts it.
A resume inherits one that is KEPT, but may change it. One that is FREE holds for one command.
"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from image_files import Preprocessing
from plumbing import (
    AMOUNT,
    COUNT,
    FREE,
    KEPT,
    PROBABILITY,
    WHOLE,
    UsageError,
    at_least,
    flag,
    fraction,
    unsaved,
)

RUNS = Path("runs/dino_linear")
WIDTHS = {"vit_tiny": 192, "vit_small": 384, "vit_base": 768, "vit_large": 1024, "vit_giant": 1536}
DINO_PREPROCESSING = Preprocessing.default(224, "bicubic")
BASE_BATCH = 256  # the global batch that --lr is meant for, and the default one
TALL = 2  # beyond this aspect ratio, a centre crop would drop most of an image
UNEVEN = 3  # classes are balanced if the largest has over this many times the smallest's images

# With the weights, these decide an image's features.
FEATURE_FLAGS = ("n_last_blocks", "patch_mean", "num_heads", "norm_eps", *Preprocessing._fields)
WEIGHTS_FLAGS = ("pretrained_weights", "checkpoint_key")
# predict.py and export.py take these too.
PREDICT_FLAGS = (*WEIGHTS_FLAGS, "arch", "patch_size", *FEATURE_FLAGS, "whole_image")


# fmt: off
@dataclass(frozen=True)
class Config:
    """What the code gets as `args`."""

    data_path: Path = flag(None, "images in a folder per class, alone or under train/ and val/",
        "--data_path", "--data", title="data", resume=FREE)
    val_fraction: float = flag(0.2, "part of each class to validate on, if there is no val/", type=fraction)
    skip_bad_images: bool = flag(False, "leave out and count unreadable files", resume=KEPT)
    score_copies: bool = flag(False, "also score validation images that are copies of training images", resume=KEPT)
    num_workers: int | None = flag(None, "loader processes for each training process (default: by the cores)",
        "--num_workers", "--workers", type=WHOLE, resume=FREE)
    cache_dir: Path = flag(Path("~/.cache/vision-recipes/dino_linear"), "folder that keeps the features between runs",
        "--cache_dir", resume=FREE)

    # Weights may move, so a checkpoint knows them by their digest, and only suggests these two.
    pretrained_weights: str = flag("facebook/dinov2-small",
        "a file, a model folder, or a Hugging Face name such as timm/resnet50.a1_in1k",
        "--pretrained_weights", "--weights", title="the backbone, which stays frozen", resume=FREE)
    checkpoint_key: str = flag("teacher", "which network to take from a checkpoint of DINO's training",
        "--checkpoint_key", resume=FREE)
    arch: str | None = flag(None, "stop unless the weights are a ViT of this size", choices=list(WIDTHS), resume=FREE)
    patch_size: int | None = flag(None, "stop unless the weights have patches of this size", "--patch_size",
        type=COUNT, resume=FREE)
    num_heads: int | None = flag(None, "a ViT's attention heads (default: config.json's, or width / 64)", type=COUNT)
    norm_eps: float | None = flag(None, "epsilon of a ViT's LayerNorm (default: config.json's, or DINO's 1e-6)",
        type=at_least(1e-30, float))
    n_last_blocks: int = flag(4, "use the class tokens of the last N blocks; timm's models give their pooled output",
        "--n_last_blocks", type=COUNT)
    patch_mean: bool = flag(False, "also use the mean of the last block's patch tokens")

    image_size: int = flag(224, "side of the backbone's square input, in px",
        title="preprocessing (other weights than DINO's bring their own)", type=COUNT)
    resize: int = flag(256, "short side before the centre crop, in px; it follows --image-size, and 0 is no crop",
        type=WHOLE)
    whole_image: bool = flag(False, "never cut off the ends of a tall or wide image (default: if most are)")
    interpolation: str = flag("bicubic", "filter for resizing", choices=["bilinear", "bicubic"])
    mean: tuple[float, ...] = flag((0.485, 0.456, 0.406), "of red, green and blue, from 0 to 1", type=AMOUNT, nargs=3)
    std: tuple[float, ...] = flag((0.229, 0.224, 0.225), "of red, green and blue, from 0 to 1",
        type=at_least(1e-6, float), nargs=3)

    augment: bool = flag(False, "train on random crops, which pass the backbone in every step: far slower",
        title="augmentation")
    scale: tuple[float, float] = flag((0.08, 1.0), "with --augment, a random crop's part of the image's area",
        type=PROBABILITY, nargs=2, metavar=("MIN", "MAX"))
    hflip: float = flag(0.5, "with --augment, probability of a horizontal flip", type=PROBABILITY, metavar="P")

    epochs: int = flag(100, "passes over the training set", title="training the linear head", type=COUNT, resume=KEPT)
    lr: float | None = flag(None,
        "peak learning rate for a batch of 256, scaled linearly (default: chosen by cross-validation)", type=AMOUNT)
    batch_size: int | None = flag(None, "images that one process takes at once", "--batch_size", type=COUNT, resume=KEPT)
    ga: int | None = flag(None, "gradient accumulation: batches in a step", type=COUNT, resume=KEPT)
    global_batch_size: int = flag(None, "images in a step (default: --batch-size x --ga x processes, or 256)",
        "--global_batch_size", type=COUNT)
    balance_classes: bool | None = flag(None,
        "weight the loss so that all classes count equally (default: if one is over 3 times as large as another)")
    num_labels: int = flag(None, "outputs of the head (default: one per class)", "--num_labels", type=at_least(2))
    seed: int = flag(0, "random seed of the head, the order and the augmentation", type=WHOLE)

    output: Path = flag(None, f"the run folder (default: {RUNS}/<n>)", title="the run", resume=FREE)
    resume: bool = flag(False, "continue the run in --output, or the newest, with its settings", resume=FREE)
    evaluate: Path | None = flag(None, "score this checkpoint, or any linear head, and stop", resume=FREE)
    split: str = flag("val", "the split that --evaluate scores", choices=["val", "test"], resume=FREE)
    max_steps: int | None = flag(None, "save, validate and stop after step N", type=COUNT, resume=FREE)
    save_freq: int = flag(10, "also keep the head every N epochs, as linear_<epoch>.pth", "--save_freq",
        type=COUNT, resume=KEPT)
    print_freq: int = flag(10, "print every N epochs, or every N steps with --augment", "--print_freq",
        type=COUNT, resume=FREE)
    log: Path = flag(Path("linear.log"), "keeps what is printed; write --log-name under torchrun, which takes --log",
        "--log_name", resume=FREE)
    tensorboard: bool = flag(False, "also log for TensorBoard, in the run folder", resume=KEPT)
    wandb: bool = flag(False, "also log to Weights & Biases", resume=KEPT)

    device: str = flag("auto", "where to run", title="the machine", choices=["auto", "cpu", "cuda", "mps"], resume=FREE)
    precision: str = flag("auto", "the backbone's number format; auto takes mixed precision where it pays",
        choices=["auto", "fp32", "bf16", "fp16"], resume=KEPT)
    compile: bool = flag(False, "compile the backbone with torch.compile", resume=FREE)

    # These are no flags. The weights or the checkpoint decide them.
    timm_model: dict[str, Any] | None = None  # its "architecture" and "options"; None for DINO's kind of ViT
    trained_on: dict[str, Any] | None = unsaved()  # the checkpoint's record of its training data
    # fmt: on

    @property
    def preprocessing(self) -> Preprocessing:
        resize = self.resize or None
        return Preprocessing(self.image_size, resize, self.interpolation, self.mean, self.std)

    @property
    def features(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in (*FEATURE_FLAGS, "timm_model")}


def as_flags(preprocessing: Preprocessing) -> dict[str, Any]:
    return {**preprocessing._asdict(), "resize": preprocessing.resize or 0}


def spelt_out(typed: dict[str, Any]) -> dict[str, Any]:
    """The typed flags, with --whole-image as the --resize 0 that it stands for."""
    if not typed.get("whole_image"):
        return typed
    if typed.get("resize"):
        raise UsageError("--whole-image takes no centre crop, so leave out --resize")
    return {**{name: typed[name] for name in typed if name != "whole_image"}, "resize": 0}


def global_batch_size(values: dict[str, Any], processes: int) -> int:
    if not values.get("batch_size"):
        if values.get("ga"):
            raise UsageError("--ga needs --batch_size")
        return BASE_BATCH
    trainers = processes if values.get("augment") else 1  # one process trains on cached features
    return values["batch_size"] * (values.get("ga") or 1) * trainers


def resolve(typed: dict[str, Any], source: dict[str, Any], processes: int = 1) -> Config:
    """The typed flags, over those of the `source` (weights or a checkpoint), over the defaults."""
    values = {**source, **typed}
    if "image_size" in typed and "resize" not in typed:  # keep the same view of the image
        view = Config(**source).preprocessing.with_size(typed["image_size"])
        values["resize"] = view.resize or 0
    values["whole_image"] = typed.get("whole_image", values.get("resize") == 0)
    values.setdefault("global_batch_size", global_batch_size(values, processes))
    args = Config(**values)
    if 0 < args.resize < args.image_size:
        raise UsageError(f"--resize {args.resize} is below the image size, {args.image_size}")
    if not args.augment and typed.keys() & {"scale", "hflip"}:
        raise UsageError("--scale and --hflip describe random crops, so they need --augment")
    return args
