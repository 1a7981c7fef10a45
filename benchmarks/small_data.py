"""dino_linear on few, uneven images, with and without its balancing of classes.

  python -m benchmarks.small_data IMAGENETTE_DIR --image-size 112

Each draw trains on 120 images of one class and 8 of another, and is scored on all validation
images of the two. Other flags are those of dino_linear's train.py.
"""

from __future__ import annotations

import io
import random
import sys
import tempfile
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from statistics import mean
from typing import Any

from vision_recipes.examples import example_module

from .runner import row, table

COUNTS, DRAWS = (120, 8), 40


def link_draw(data: Path, place: Path, seed: int) -> None:
    """Symlink a random training set. Features are cached by content, so draws share them."""
    draws = random.Random(seed)
    classes = sorted(folder.name for folder in (data / "train").iterdir())
    (place / "val").mkdir(parents=True)
    for name, count in zip(draws.sample(classes, 2), COUNTS):
        (place / "val" / name).symlink_to(data / "val" / name)
        (place / "train" / name).mkdir(parents=True)
        for path in draws.sample(sorted((data / "train" / name).iterdir()), count):
            (place / "train" / name / path.name).symlink_to(path)


def probe(data: Path, seed: int, flags: Sequence[str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        link_draw(data, Path(folder, "data"), seed)
        places = ["--data", f"{folder}/data", "--output", f"{folder}/run"]
        return example_module("dino_linear", "train").main([*places, *flags])


def main(data: str, *flags: str) -> None:
    table("Classes", "Validation loss, mean", "Worst", "Balanced accuracy (%)")
    choices = {"Balanced (the default)": [], "`--no-balance-classes`": ["--no-balance-classes"]}
    for name, choice in choices.items():
        results = [probe(Path(data).resolve(), seed, [*flags, *choice]) for seed in range(DRAWS)]
        losses = [each["val_loss"] for each in results]
        accuracy = mean(each["balanced_top1"] for each in results)
        row(name, f"{mean(losses):.2f}", f"{max(losses):.2f}", f"{accuracy:.1f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
