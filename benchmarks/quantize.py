"""Measure the size, speed and accuracy of four models after `vision-recipes quantize`.

python -m benchmarks.quantize clothing [--exports FOLDER] [--models resnet18.a1_in1k ...]

A model is trained and exported only if FOLDER lacks it, under a name such as
clothing-resnet18.a1_in1k.onnx.
"""

from __future__ import annotations

import argparse
import re
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import vision_recipes
from vision_recipes.images import drawn_image

from .runner import machine, row, run, table

PROBE = "dinov2-small"
MODELS = ["resnet18.a1_in1k", "mobilenetv3_small_100.lamb_in1k", "convnext_atto.d2_in1k", PROBE]
COMMAND = ("-m", "vision_recipes.cli")
BATCH_SIZE, ROUNDS = 8, 9


def train_and_export(model: str, data: Path, export: Path) -> None:
    fine_tune = ["--weights", f"timm/{model}", "--image-size", 112, "--epochs", 2]
    job = ["dino_linear", "--data", data] if model == PROBE else ["imagenet_elastic", data]
    with tempfile.TemporaryDirectory() as folder:
        run(*COMMAND, *job, *([] if model == PROBE else fine_tune), "--output", folder)
        run(*COMMAND, "export", folder, export)


def speed_up(original: Path, quantized: Path) -> float:
    """The median ratio of CPU times, with the two models taking turns."""
    models = [vision_recipes.load(original), vision_recipes.load(quantized)]
    pixels = np.stack([models[0].pixels(drawn_image())] * BATCH_SIZE)
    ratios = []
    for _ in range(ROUNDS):
        seconds = []
        for model in models:
            start = time.process_time()
            model.forward(pixels)
            seconds.append(time.process_time() - start)
        ratios.append(seconds[0] / seconds[1])
    return statistics.median(ratios)


def cells_of(name: str, printed: str) -> list[str]:
    """A row of the command's table: MB, speed, top-1, balanced accuracy and agreement."""
    return re.findall(rf"^{name} +(.*)", printed, re.M)[0].split()


def measure(export: Path, data: Path) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "int8.onnx")
        measured = run(*COMMAND, "quantize", export, data, output)
        speed = speed_up(export, output)
    printed = measured["printed"]
    method = re.findall(r"^chose (.+?):", printed, re.M)[0]
    before, after = cells_of("original", printed), cells_of(method, printed)
    size, _, top1, balanced, _ = (f"{old} to {new}" for old, new in zip(before, after))
    cost = f"{measured['cpu']:.0f} s, {measured['peak_gb']:.1f} GB"
    return [method, size, f"{speed:.1f}x", top1, balanced, after[4], cost]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, help="an image folder with train/ and val/")
    parser.add_argument(
        "--exports",
        type=Path,
        default=Path("runs/exports"),
        metavar="FOLDER",
        help="where the exported models are kept (default: %(default)s)",
    )
    parser.add_argument("--models", nargs="+", default=MODELS, help=f"timm's names, or {PROBE}")
    args = parser.parse_args(argv)

    print(machine())
    table("Model", "Method", "MB", "Speed", "Top-1", "Balanced", "Agreement", "CPU time, memory")
    for model in args.models:
        export = args.exports / f"{args.data.resolve().name}-{model}.onnx"
        if not export.exists():
            train_and_export(model, args.data, export)
        row(model, *measure(export, args.data))


if __name__ == "__main__":
    main()
