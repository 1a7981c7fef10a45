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
from model import MODELS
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

RUNS = Path("runs/lightning_resnet")
KINDS_OF_DATA = ("cifar10", "imagenet", "synthetic", "generated")
IMAGENET_SCALE = (0.08, 1.0)
# predict.py and export.py take these too.
PREDICT_FLAGS = ("image_size", "val_resize_size", "interpolation", "mean", "std")
IPU_FLAGS = ("device_iterations", "pipeline_splits", "loss_scaling", "initial_loss_scaling")


# fmt: off
@dataclass(frozen=True)
class Config:
    """What the seams get as `args`."""

    data: str = flag("cifar10",
        "a folder of images, cifar10, imagenet (with --imagenet-data-path), or random pixels: synthetic, generated",
        title="data", metavar="DIR|KIND")
    imagenet_data_path: Path = flag(None, "images in a folder per class, alone or under train/ and val/", resume=FREE)
    data_dir: Path = flag(Path("~/.torch/datasets"), "holds CIFAR-10, or receives its download", resume=FREE)
    val_fraction: float = flag(0.2, "part of each class to validate on, if there is no val/", type=fraction)
    skip_bad_images: bool = flag(False, "leave out and count unreadable files", resume=KEPT)
    score_copies: bool = flag(False, "also score validation images that are copies of training images", resume=KEPT)
    dataloader_worker: int | None = flag(None, "loader processes for each training process (default: by the cores)",
        "--workers", type=WHOLE, resume=FREE)

    model: str = flag("resnet18", ", ".join(MODELS), title="model", choices=list(MODELS), metavar="NAME")
    norm_type: str = flag("batch", "normalisation layer", choices=["batch", "group", "none"])
    norm_num_groups: int = flag(32, "number of groups for --norm-type group", type=COUNT)
    stem: str = flag("standard",
        "first layer: standard is 7 x 7 with pooling; small is 3 x 3, the default up to 64 px; pooled adds pooling",
        choices=["standard", "small", "pooled"])
    # Below 16 channels, PyTorch's strided 1 x 1 convolution can crash in channels-last on a CPU.
    width: int = flag(64, "channels of the first stage", type=at_least(16))

    image_size: int = flag(224, "side of the model's square input, in px; 32 for cifar10",
        title="preprocessing", type=COUNT)
    val_resize_size: int = flag(256, "short side before the centre crop, in px; follows the image size",
        "--resize", type=COUNT)
    interpolation: str = flag("bilinear", "filter for resizing", choices=["bilinear", "bicubic"])
    mean: tuple[float, ...] = flag((0.485, 0.456, 0.406), "of red, green and blue, from 0 to 1", type=AMOUNT, nargs=3)
    std: tuple[float, ...] = flag((0.229, 0.224, 0.225), "of red, green and blue, from 0 to 1",
        type=at_least(1e-6, float), nargs=3)

    scale: tuple[float, float] | None = flag(None,
        "a random crop's part of the image's area (default: 0.08 1 for a folder; cifar10 is shifted instead)",
        title="augmentation and regularisation", type=PROBABILITY, nargs=2, metavar=("MIN", "MAX"))
    hflip: float = flag(0.5, "probability of a horizontal flip", type=PROBABILITY, metavar="P")
    trivial_augment: bool = flag(False, "augment with TrivialAugment; --no-trivial-augment overrides a preset")
    random_erasing: float = flag(0.0, "probability of erasing a random rectangle", type=PROBABILITY, metavar="P")
    mixup_alpha: float = flag(0.0, "strength of mixup, which blends two images; 0 is off", type=AMOUNT)
    cutmix_alpha: float = flag(0.0, "strength of CutMix, which pastes in a patch; 0 is off", type=AMOUNT)
    label_smoothing: float = flag(0.0, "part of each label to spread over all classes", type=PROBABILITY)
    ema_decay: float = flag(0.0, "score and save an exponential moving average (EMA) of the weights; 0 is off",
        type=PROBABILITY)
    ema_warmup: bool = flag(True, "raise the EMA's decay gradually, so that it forgets the untrained weights (default)")

    micro_batch_size: int = flag(32, "images that one replica takes at once", "--batch-size",
        title="batch", type=COUNT, resume=KEPT)
    gradient_accumulation: int = flag(1, "micro-batches whose gradients add up to one step", type=COUNT, resume=KEPT)
    global_batch_size: int = flag(None, "images in a step, over all replicas; it sets the accumulation", type=COUNT)

    optimizer: str = flag("sgd", "update rule; sgd_combined differs from sgd only on IPUs",
        title="optimizer", choices=["sgd", "sgd_combined", "adamw", "rmsprop", "rmsprop_tf"])
    lr: float = flag(0.01, "peak learning rate, for the global batch", type=AMOUNT)
    momentum: float = flag(0.9, "momentum of SGD; 0 for RMSprop", type=AMOUNT)
    weight_decay: float = flag(1e-4, "weight decay; biases and normalisation layers get none", type=AMOUNT)
    optimizer_eps: float = flag(1e-8, "epsilon of AdamW and RMSprop", type=AMOUNT)
    rmsprop_decay: float = flag(0.99, "decay of RMSprop's mean squared gradient", type=PROBABILITY)
    clip_grad: float = flag(0.0, "largest norm of the gradient; 0 is off", type=AMOUNT)

    epoch: int = flag(10, "passes over the training set", "--epochs", title="schedule", type=COUNT, resume=KEPT)
    lr_schedule: str = flag("cosine", "how the learning rate decays; step with --lr-epoch-decay",
        choices=["step", "cosine", "exponential"])
    lr_decay: float = flag(0.5, "factor on the learning rate at a drop or an exponential update", type=PROBABILITY)
    lr_epoch_decay: tuple[float, ...] = flag((), "epochs at which the learning rate drops", type=AMOUNT)
    warmup_epoch: float = flag(0.0, "epochs of linear warm-up, which multiplies the schedule", type=AMOUNT)
    lr_scheduler_freq: float = flag(0.0, "updates of the learning rate per epoch; 0 is every step", type=AMOUNT)

    config: str | None = flag(None, "a preset (cifar10, resnet50, torchvision-v2) or a YAML file; flags override it",
        title="the run", resume=FREE)
    output: Path = flag(None, f"the run folder (default: {RUNS}/<n>)", resume=FREE)
    resume: bool = flag(False, "continue the run in --output, or the newest, with its settings", resume=FREE)
    evaluate: Path | None = flag(None, "score this checkpoint and stop", resume=FREE)
    split: str = flag("val", "the split that --evaluate scores", choices=["val", "test"], resume=FREE)
    max_steps: int | None = flag(None, "save, validate and stop after step N", type=COUNT, resume=FREE)
    seed: int = flag(0, "random seed of the weights, the order and the augmentation", type=WHOLE)
    validation_mode: str = flag("during", "validate never, after each epoch, or once at the end",
        choices=["none", "during", "after"], resume=KEPT)
    checkpoint_output_dir: Path | None = flag(None, "where last.ckpt goes (default: the run folder)", resume=FREE)
    tensorboard: bool = flag(False, "also log for TensorBoard, in the run folder", resume=KEPT)
    wandb: bool = flag(False, "also log to Weights & Biases", resume=KEPT)

    device: str = flag("auto", "where to train",
        title="the machine", choices=["auto", "cpu", "cuda", "mps"], resume=FREE)
    precision: str = flag("auto", "number format; auto takes mixed precision where it pays, and 16.* is fp16",
        choices=["auto", "fp32", "bf16", "fp16", "16.16", "16.32", "32.32"], resume=KEPT)
    replicas: int = flag(1, "copies of the model on each machine, which share each batch", type=COUNT, resume=FREE)
    num_nodes: int = flag(1, "machines, each with --replicas processes", type=COUNT, resume=FREE)
    compile: bool = flag(False, "compile the model with torch.compile", resume=FREE)

    device_iterations: int = flag(1, "optimizer steps that one call to the IPUs takes",
        title="only for train_ipu.py", type=COUNT)
    pipeline_splits: tuple[str, ...] = flag((), "layers that begin a new IPU, such as layer3/0", resume=KEPT)
    loss_scaling: float = flag(1.0, "factor on the loss that keeps small gradients in float16",
        type=at_least(1, float), resume=KEPT)
    initial_loss_scaling: float | None = flag(None, "start there, and double up to --loss-scaling",
        type=at_least(1, float), resume=KEPT)

    trained_on: dict[str, Any] | None = unsaved()  # no flag: the checkpoint's record of its data
    # fmt: on

    @property
    def preprocessing(self) -> Preprocessing:
        sizes = self.image_size, self.val_resize_size
        return Preprocessing(*sizes, self.interpolation, self.mean, self.std)

    @property
    def validates(self) -> bool:
        return bool(self.evaluate) or self.validation_mode != "none"

    @property
    def mixes_labels(self) -> bool:
        return bool(self.mixup_alpha or self.cutmix_alpha)


def dependent_defaults(values: dict[str, Any]) -> dict[str, Any]:
    """For a new run, the defaults that depend on other flags."""
    given = Config(**values)
    size = values.get("image_size", 32 if given.data == "cifar10" else 224)
    defaults: dict[str, Any] = {"image_size": size, "val_resize_size": size}
    if given.data == "imagenet":
        defaults.update(val_resize_size=Preprocessing.default(size).resize, scale=IMAGENET_SCALE)
    if size <= 64:
        defaults["stem"] = "small"
    if given.lr_epoch_decay:
        defaults["lr_schedule"] = "step"
    if not given.optimizer.startswith("sgd"):
        defaults["momentum"] = 0.0
    if given.validation_mode == "none":
        defaults["val_fraction"] = 0.0
    return defaults


def checked(args: Config) -> Config:
    """Refuse flags that contradict each other."""
    if args.data == "imagenet" and not args.imagenet_data_path:
        raise UsageError("name the folder of images, with --data DIR or --imagenet-data-path DIR")
    if args.data == "cifar10" and args.imagenet_data_path:
        raise UsageError("--imagenet-data-path needs --data imagenet")
    if args.split == "test" and not args.evaluate:
        raise UsageError("--split test is for --evaluate")
    if args.lr_epoch_decay and args.lr_schedule != "step":
        raise UsageError("--lr-epoch-decay needs --lr-schedule step")
    if not 1 <= args.val_resize_size / args.image_size <= 1.5:
        raise UsageError(
            f"--val-resize-size {args.val_resize_size} is not 1 to 1.5 times --image-size"
        )
    return args
