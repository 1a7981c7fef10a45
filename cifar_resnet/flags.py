"""The recipes, and every flag, declared once: its name, its default, and what a resume does.

Unless it says otherwise, a flag is FIXED, as part of the recipe: it is saved in the checkpoint,
inherited by --resume and --evaluate, and refused if a resume contradicts it.
A resume inherits one that is KEPT, but may change it. One that is FREE holds for one command.
"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from plumbing import AMOUNT, COUNT, FREE, KEPT, WHOLE, UsageError, flag, fraction

RUNS = Path("runs/cifar_resnet")


class Recipe(NamedTuple):
    """Defaults for the fields of Config that have these names."""

    widths: tuple[int, ...]
    epochs: int
    global_batch_size: int
    optimizer: str
    learning_rate: float
    momentum: float
    smoothing: float
    flip: bool
    shift: int
    small_share: float
    tta: bool
    plateau: float = 0.0
    hurry: bool = False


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


def by_recipe(text: str, field: str) -> str:
    """A help text, followed by each recipe's value."""
    values = ", ".join(f"{name} {getattr(recipe, field)}" for name, recipe in RECIPES.items())
    return f"{text} ({values})"


@dataclass(frozen=True)
class Config:
    """What the seams get as `args`."""

    dataset: str = flag("cifar10", "the data set to train on",
        title="data", choices=["cifar10", "cifar100", "mnist", "fashion-mnist"])
    data_dir: Path = flag(Path("~/.torch/datasets"), "holds the data set's files, or receives their download",
        "--data", resume=FREE)

    recipe: str = flag("standard",
        "the model's size and the settings below; on CIFAR-10, quick scores about 83%, standard 91%, "
        "best and speedrun 94%, and original, the ResNet-18 that this example began as, 57%",
        title="training", choices=list(RECIPES))
    epochs: int = flag(None, by_recipe("passes over the training set", "epochs"), type=COUNT, resume=KEPT)
    global_batch_size: int = flag(None, by_recipe("images in a step, over all replicas", "global_batch_size"),
        type=COUNT)
    batch_size: int | None = flag(None, "images in a step per replica, in place of --global-batch-size",
        type=COUNT, resume=FREE)
    optimizer: str = flag(None, by_recipe("optimizer of the convolutions", "optimizer"), choices=["muon", "sgd"])
    learning_rate: float = flag(None, by_recipe("peak learning rate", "learning_rate"), "--lr", type=AMOUNT)
    momentum: float = flag(None, by_recipe("momentum of SGD", "momentum"), type=AMOUNT)
    smoothing: float = flag(None, by_recipe("part of each label to spread over all classes", "smoothing"),
        type=fraction)
    clip_grad: float = flag(0.0, "largest norm of the gradient; 0 is off", type=AMOUNT)
    seed: int = flag(0, "random seed of the weights, the order and the augmentation", type=WHOLE)

    output: Path = flag(None, f"the run folder (default: a new one in {RUNS})", title="the run", resume=FREE)
    resume: bool = flag(False, "continue the run in --output, or else the newest, with its settings", resume=FREE)
    evaluate: Path | None = flag(None, "score this checkpoint and stop", resume=FREE)
    max_steps: int | None = flag(None, "save, validate and stop after step N", type=COUNT, resume=FREE)
    tensorboard: bool = flag(False, "also log for TensorBoard, in the run folder", resume=KEPT)
    wandb: bool = flag(False, "also log to Weights & Biases", resume=KEPT)

    num_replicas: int = flag(1, "copies of the model that share each batch, one to a process and to a GPU",
        title="the machine", type=COUNT, resume=FREE)
    device: str = flag("auto", "where to train", choices=["auto", "cpu", "cuda", "mps"], resume=FREE)
    precision: str = flag("auto", "number format; auto takes mixed precision where it pays",
        choices=["auto", "fp32", "bf16", "fp16"], resume=KEPT)
    compile: bool = flag(False, "compile the model with torch.compile", resume=FREE)
    cuda_graphs: bool | None = flag(None, "replay each step as a CUDA graph; see cuda_graph.py before editing the step",
        resume=FREE)

    device_iterations: int = flag(1, "steps that one call to the IPUs takes",
        title="only for train_ipu.py", type=COUNT)
    dataloader_workers: int = flag(5, "processes that prepare the batches", "--workers", type=WHOLE, resume=FREE)

    # Only the recipe sets these. To make one a flag, write `flag(None, "its help")` after the `=`.
    widths: tuple[int, ...] = ()  # of the three stages; none means torchvision's ResNet-18
    flip: bool = False  # mirror the training images
    shift: int = 0  # move them by up to this many px each way
    small_share: float = 0.0  # the part of the steps, from the start, that see 24 px images
    plateau: float = 0.0  # the part of the steps before the learning rate starts to fall
    tta: bool = False  # also report the score with test-time augmentation
    hurry: bool = False  # validate only at the end, and keep TTA for the images that need it
    # fmt: on


def with_replicas(typed: dict[str, Any], replicas: int) -> dict[str, Any]:
    """The typed flags once the replicas are known, and so the global batch that they ask for."""
    typed = {**typed, "num_replicas": replicas}
    if "batch_size" in typed:
        total = typed["batch_size"] * replicas
        if typed.setdefault("global_batch_size", total) != total:
            raise UsageError("give either --batch-size or --global-batch-size")
    return typed


def resolve(typed: dict[str, Any], source: dict[str, Any]) -> Config:
    """The typed flags, over those of the `source` (a checkpoint), over the recipe's."""
    values = {**source, **typed}
    recipe = values.get("recipe", Config.recipe)
    if recipe == "original" and typed.get("optimizer") == "muon":
        raise UsageError("--recipe original has only --optimizer sgd")
    return Config(**{**recipe_values(recipe, values.get("dataset", Config.dataset)), **values})


def recipe_values(recipe: str, dataset: str) -> dict[str, Any]:
    values = RECIPES[recipe]._asdict() if recipe in RECIPES else {}  # a saved one may be gone
    if dataset == "mnist":  # a mirrored digit is no digit
        values.update(flip=False, tta=False)
    return values
