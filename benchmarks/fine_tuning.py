"""Compare ways to fine-tune with imagenet_elastic, and timm's own recipe, on an image folder.

python -m benchmarks.fine_tuning DIR head timm prepare balance
"""

from __future__ import annotations

import argparse
import runpy
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import timm
import timm.optim
import timm.scheduler
import torch
import torch.nn.functional as F
from torchvision.datasets import ImageFolder

from tools.cli import main as vision_recipes

from .runner import ROOT, Result, machine, row, table

RARE_PAIR = {"n02979186": 120, "n03425413": 8}  # training images: cassette players, petrol pumps
Runs = Iterator[tuple[str, Result]]


def ours(args: argparse.Namespace, *flags: object, data: Path | None = None) -> Result:
    train = runpy.run_path(str(ROOT / "imagenet_elastic" / "train.py"))["main"]
    job = ["--weights", args.weights, "--image-size", args.image_size, "--epochs", args.epochs]
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        machine_flags = ["--device", "cpu", "--precision", args.precision, "--output", folder]
        words = [data or args.data, *job, *machine_flags, "--seed", args.seed, *flags]
        return train([str(word) for word in words])


def head(args: argparse.Namespace) -> Runs:
    for factor in args.factors:
        yield f"`--head-lr-factor {factor}`", ours(args, "--head-lr-factor", factor)


def timms_recipe(args: argparse.Namespace) -> Runs:
    """The defaults of timm's train.py at a batch of 32, but for its five epochs of warm-up."""
    torch.manual_seed(args.seed)
    train, val = ImageFolder(args.data / "train"), ImageFolder(args.data / "val")
    name = args.weights.removeprefix("timm/")
    model = timm.create_model(name, pretrained=True, num_classes=len(train.classes))
    model.to(memory_format=torch.channels_last)
    config = timm.data.resolve_data_config({"img_size": args.image_size}, model=model)
    val.transform = timm.data.create_transform(**config)
    config.update(is_training=True, color_jitter=0.4, interpolation="random")
    train.transform = timm.data.create_transform(**config)
    loader = torch.utils.data.DataLoader(train, 32, shuffle=True, drop_last=True)
    optimizer = timm.optim.create_optimizer_v2(model, "sgd", 0.1 * 32 / 256, 2e-5, 0.9)
    scheduler, _ = timm.scheduler.create_scheduler_v2(
        optimizer,
        "cosine",
        num_epochs=args.epochs,
        warmup_epochs=0.5,  # type: ignore[arg-type]
        step_on_epochs=False,
        updates_per_epoch=len(loader),
    )

    def forward(images: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=args.precision == "bf16"):
            return model(images.to(memory_format=torch.channels_last)).float()

    for epoch in range(args.epochs):
        for step, (images, labels) in enumerate(loader, epoch * len(loader) + 1):
            optimizer.zero_grad()
            F.cross_entropy(forward(images), labels, label_smoothing=0.1).backward()
            optimizer.step()
            scheduler.step_update(step)
    model.eval()
    with torch.no_grad():
        answers = [forward(images).argmax(1) for images, _ in torch.utils.data.DataLoader(val, 32)]
    hits = torch.cat(answers) == torch.tensor(val.targets)
    yield "timm's recipe", {"top1": 100 * hits.float().mean().item(), "val_count": len(val)}


def prepare(args: argparse.Namespace) -> Runs:
    size = round(args.image_size * 256 / 224)
    with tempfile.TemporaryDirectory() as folder:
        with redirect_stdout(sys.stderr):
            vision_recipes(["prepare", str(args.data), f"{folder}/small", "--size", str(size)])
        yield f"After `prepare --size {size}`", ours(args, data=Path(folder, "small"))


def balance(args: argparse.Namespace) -> Runs:
    """Two of Imagenette's classes, at 15 to 1 in training."""
    with tempfile.TemporaryDirectory() as folder:
        for name, count in RARE_PAIR.items():
            for split, limit in (("train", count), ("val", None)):
                Path(folder, split, name).mkdir(parents=True)
                for path in sorted((args.data / split / name).iterdir())[:limit]:
                    Path(folder, split, name, path.name).symlink_to(path.resolve())
        yield "15 to 1", ours(args, data=Path(folder))
        yield "15 to 1, `--balance-classes`", ours(args, "--balance-classes", data=Path(folder))


JOBS: dict[str, Any] = {"head": head, "timm": timms_recipe, "prepare": prepare, "balance": balance}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    flag = parser.add_argument
    flag(
        "data", type=Path, metavar="DIR", help="Imagenette, or another folder with train/ and val/"
    )
    flag("jobs", nargs="+", choices=JOBS, help="the comparisons to make")
    flag("--weights", default="timm/resnet18.a1_in1k", help="(default: %(default)s)")
    flag("--image-size", type=int, default=112, help="px (default: 112)")
    flag("--epochs", type=int, default=2, help="passes over the training set (default: 2)")
    flag("--factors", type=int, nargs="+", default=[1, 10], help="of the head's learning rate")
    flag("--precision", choices=["fp32", "bf16"], default="bf16", help="(default: bf16)")
    flag("--seed", type=int, default=0, help="random seed (default: 0)")
    args = parser.parse_args(argv)
    print(machine())
    table("Run", "Top-1", "Balanced accuracy", "Of", "CPU seconds")
    for job in args.jobs:
        started = time.process_time()
        for name, result in JOBS[job](args):
            balanced = f"{result['balanced_top1']:.1f}%" if "balanced_top1" in result else ""
            seconds = round(time.process_time() - started)
            row(name, f"{result['top1']:.1f}%", balanced, result["val_count"], seconds)
            started = time.process_time()


if __name__ == "__main__":
    main()
