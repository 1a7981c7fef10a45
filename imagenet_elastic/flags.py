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

RUNS = Path("runs/imagenet_elastic")  # not numbered, since a restarted job must find it
PREDICT_FLAGS = Preprocessing._fields  # predict.py and export.py take these too

# These replace Config's defaults, which are the original's recipe for training from scratch.
ADAMW = {"lr": 1e-3, "weight_decay": 0.05}
FINE_TUNING = {
    "epochs": 10,
    "lr_schedule": "cosine",
    "warmup_epochs": 0.5,
    "scale": (0.5, 1.0),
    "hflip": 0.0,  # a flip would turn a left arrow into a right one
}
FINE_TUNING_BY_OPTIMIZER: dict[str, dict[str, Any]] = {
    "adamw": {"lr": 2e-4, "freeze_bn": True, "clip_grad": 1.0},
    "sgd": {"lr": 0.02},
}
NEW_HEAD_LR_FACTOR = 25.0  # under AdamW; under SGD a faster head does harm
TALL = 2  # beyond this aspect ratio, a centre crop would drop most of an image
LOOKS_LIKE_SGD = 0.002  # a learning rate from here up would wreck pretrained weights under AdamW


# fmt: off
@dataclass(frozen=True)
class Config:
    """What the seams get as `args`."""

    data: Path = flag(None, "images in a folder per class, alone or under train/ and val/",
        title="data", positional=True, resume=FREE)
    val_fraction: float = flag(0.2, "part of each class to validate on, if there is no val/", type=fraction)
    balance_classes: bool = flag(False, "sample every class equally often in training")
    skip_bad_images: bool = flag(False, "leave out and count unreadable files", resume=KEPT)
    score_copies: bool = flag(False, "also score validation images that are copies of training images", resume=KEPT)
    workers: int | None = flag(None, "loader processes for each training process (default: by the cores)",
        "-j", type=WHOLE, resume=FREE)

    arch: str = flag("resnet18", "a classifier of torchvision, or of timm as timm/NAME", "-a", title="model")
    weights: str | None = flag(None, "pretrained weights to fine-tune: a file, a folder, DEFAULT or timm/NAME")

    image_size: int = flag(224, "side of the model's square input, in px",
        title="preprocessing (--weights bring their own)", type=COUNT)
    resize: int = flag(256, "short side before the centre crop, in px; it follows --image-size, and 0 is no crop",
        type=WHOLE)
    whole_image: bool = flag(False,
        "never cut off the ends of a tall or wide image (default: with --weights, if most are)")
    interpolation: str = flag("bilinear", "filter for resizing", choices=["bilinear", "bicubic"])
    mean: tuple[float, ...] = flag((0.485, 0.456, 0.406), "of red, green and blue, from 0 to 1", type=AMOUNT, nargs=3)
    std: tuple[float, ...] = flag((0.229, 0.224, 0.225), "of red, green and blue, from 0 to 1",
        type=at_least(1e-6, float), nargs=3)

    scale: tuple[float, float] = flag((0.08, 1.0), "a random crop's part of the image's area; 0.5 1 with --weights",
        title="augmentation", type=PROBABILITY, nargs=2, metavar=("MIN", "MAX"))
    hflip: float = flag(0.5, "probability of a horizontal flip; 0 with --weights", type=PROBABILITY, metavar="P")
    vflip: float = flag(0.0, "probability of a vertical flip", type=PROBABILITY, metavar="P")
    auto_augment: str | None = flag(None, "TrivialAugment, RandAugment, AugMix or AutoAugment",
        choices=["ta_wide", "ra", "augmix", "imagenet"], nargs="?", const="ta_wide")
    mixup: float = flag(0.0, "strength (alpha) of mixup, which blends two images; 0 is off", type=AMOUNT)
    cutmix: float = flag(0.0, "strength (alpha) of CutMix, which pastes in a patch; 0 is off", type=AMOUNT)

    epochs: int = flag(90, "passes over the training set; 10 with --weights", title="training", type=COUNT, resume=KEPT)
    batch_size: int = flag(32, "most images that one process takes at once", "-b", type=COUNT, resume=KEPT)
    global_batch_size: int = flag(None, "images in a step, over all processes (default: -b times the processes at the start)",
        type=COUNT)
    optimizer: str = flag("sgd", "the update rule; adamw with --weights, or for timm's networks", choices=["sgd", "adamw"])
    lr: float = flag(0.1, "peak learning rate; 0.001 for adamw; with --weights 0.0002, or 0.02 for sgd",
        "--learning-rate", type=AMOUNT)
    head_lr_factor: float = flag(1.0,
        "multiplies the last layer's learning rate; 25 for a new one under adamw, unless --lr is given",
        type=at_least(1, float))
    lr_schedule: str = flag("step", "step falls tenfold every 30 epochs; cosine with --weights",
        choices=["step", "cosine"])
    warmup_epochs: float = flag(0.0, "epochs of linear warm-up; 0.5 with --weights", type=AMOUNT)
    momentum: float = flag(0.9, "momentum of SGD", type=AMOUNT)
    weight_decay: float = flag(1e-4, "pulls weights to zero; 0.05 for adamw, but not on biases", "--wd", type=AMOUNT)
    label_smoothing: float = flag(0.0, "part of each label to spread over all classes", type=fraction)
    clip_grad: float = flag(0.0, "largest norm of the gradient, and 0 is off; 1 with --weights under adamw",
        type=AMOUNT)
    freeze_bn: bool | None = flag(None, "keep BatchNorm's statistics as they are (default: with --weights under adamw)")
    seed: int = flag(0, "random seed of the weights, the order and the augmentation", type=WHOLE)

    output: Path = flag(None, f"the run folder (default: {RUNS})", title="the run", resume=FREE)
    resume: bool = flag(False, "take a finished run's recipe from its checkpoint; a stopped run always resumes", resume=FREE)
    evaluate: Path | None = flag(None, "score this checkpoint and stop", resume=FREE)
    split: str = flag("val", "the split that --evaluate scores", choices=["val", "test"], resume=FREE)
    max_steps: int | None = flag(None, "save, validate and stop after step N", type=COUNT, resume=FREE)
    checkpoint_file: Path = flag(None, "where to save, with model_best.pth.tar beside it (default: in the run folder)",
        resume=FREE)
    checkpoint_steps: int | None = flag(None, "also save every N steps", type=COUNT, resume=FREE)
    checkpoint_seconds: float = flag(300, "most seconds between two saves", type=AMOUNT, resume=FREE)
    print_freq: int = flag(10, "steps between the lines of a log", "-p", type=COUNT, resume=FREE)
    tensorboard: bool = flag(False, "also log for TensorBoard, in the run folder", resume=KEPT)
    wandb: bool = flag(False, "also log to Weights & Biases", resume=KEPT)

    device: str = flag("auto", "where to train",
        title="the machine", choices=["auto", "cpu", "cuda", "mps"], resume=FREE)
    precision: str = flag("auto", "number format; auto takes mixed precision where it pays",
        choices=["auto", "fp32", "bf16", "fp16"], resume=KEPT)
    compile: bool = flag(False, "compile the model with torch.compile", resume=FREE)
    cuda_graphs: bool | None = flag(None, "replay each step as a CUDA graph; see cuda_graph.py before editing the step",
        resume=FREE)
    dist_backend: str | None = flag(None, "how processes communicate (default: nccl on GPUs, else gloo)",
        choices=["nccl", "gloo"], resume=FREE)
    dist_timeout: float = flag(600, "seconds to wait for a silent process", type=at_least(1, float), resume=FREE)

    # These are no flags. The weights or the checkpoint decide them.
    timm_options: dict[str, Any] | None = None  # for timm.create_model; None means torchvision
    transform_input: bool = False  # GoogLeNet's and Inception's published weights need it
    trained_on: dict[str, Any] | None = unsaved()  # the checkpoint's record of its training data
    # fmt: on

    @property
    def preprocessing(self) -> Preprocessing:
        resize = self.resize or None
        return Preprocessing(self.image_size, resize, self.interpolation, self.mean, self.std)


def as_flags(preprocessing: Preprocessing) -> dict[str, Any]:
    return {**preprocessing._asdict(), "resize": preprocessing.resize or 0}


def resolve(typed: dict[str, Any], source: dict[str, Any], processes: int = 1) -> Config:
    """The typed flags, over those of the `source` (weights or a checkpoint), over the defaults."""
    values = {**source, **typed}
    if typed.get("whole_image") and typed.get("resize"):
        raise UsageError("--whole-image takes no centre crop, so leave out --resize")
    if typed.get("whole_image"):
        values["resize"] = 0
    elif "image_size" in typed and "resize" not in typed:  # keep the same view of the image
        view = Config(**source).preprocessing.with_size(typed["image_size"])
        values["resize"] = view.resize or 0

    defaults = default_recipe(values)
    defaults["global_batch_size"] = values.get("batch_size", Config.batch_size) * processes
    args = Config(**{**defaults, **values})
    if 0 < args.resize < args.image_size:
        raise UsageError(f"--resize {args.resize} is below the image size, {args.image_size}")
    if not 0 < args.scale[0] <= args.scale[1]:
        raise UsageError("--scale needs a MIN above 0, and a MAX that is no smaller")
    return args


def default_recipe(values: dict[str, Any]) -> dict[str, Any]:
    """The defaults that depend on --weights, the architecture and the optimizer."""
    fine_tuning, is_timms = bool(values.get("weights")), values.get("timm_options") is not None
    optimizer = values.get("optimizer", "adamw" if fine_tuning or is_timms else "sgd")
    recipe = {"optimizer": optimizer, "freeze_bn": False}
    if optimizer == "adamw":
        recipe |= ADAMW
    if fine_tuning:
        recipe |= FINE_TUNING | FINE_TUNING_BY_OPTIMIZER[optimizer]
    could_mean_sgd = fine_tuning and not is_timms and "optimizer" not in values
    if could_mean_sgd and values.get("lr", 0) >= LOOKS_LIKE_SGD:
        raise UsageError(
            f"--lr {values['lr']:g} suits SGD, but --weights are fine-tuned with AdamW.\n"
            "Leave out --lr, or say which you mean: --optimizer sgd or --optimizer adamw."
        )
    return recipe
