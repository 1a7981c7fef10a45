"""Measure how well an index detects strays: train on one data set, then predict on another.

python -m benchmarks.strays DATA --runs FOLDER

DATA has `trash` and `clothing`. Half of each val/ sets the threshold, and the rest is held out.
"""

from __future__ import annotations

import argparse
import shutil
import time
from dataclasses import replace
from itertools import permutations, product
from pathlib import Path

import numpy as np

import vision_recipes
from vision_recipes.cli import main as command
from vision_recipes.ship.model import Model

from .runner import machine, row, table

MODELS = {
    "DINOv2 probe": ("dino_linear", ""),
    "ResNet-18": ("imagenet_elastic", "--weights timm/resnet18.a1_in1k --epochs 3"),
}


def with_test_split(source: Path, folder: Path) -> Path:
    """Every second validation image moves to test/."""
    if not folder.exists():
        shutil.copytree(source / "train", folder / "train")
        for number, path in enumerate(sorted(source.glob("val/*/*"))):
            place = folder / ("val", "test")[number % 2] / path.parent.name
            place.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, place)
    return folder


def familiar_share(model: Model, paths: list[Path]) -> float:
    return sum(bool(each.familiar) for each in model.predict(paths)) / len(paths)


def slowdown(model: Model, paths: list[Path]) -> float:
    """The ratio of CPU time with the index to that without, each the best of a few rounds."""
    seconds = np.zeros((4, 2))
    for turn in seconds:
        for side, each in enumerate([model, replace(model, index=None)]):
            started = time.process_time()
            each.predict(paths[:32])
            turn[side] = time.process_time() - started
    indexed, plain = seconds.min(axis=0)
    return indexed / plain


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that contains trash/ and clothing/")
    parser.add_argument(
        "--runs", type=Path, required=True, help="the folder for the runs; finished ones are reused"
    )
    options = parser.parse_args()
    rows = []
    for name, (own, other) in product(reversed(MODELS), permutations(["clothing", "trash"])):
        example, flags = MODELS[name]
        data = with_test_split(options.data / own, options.runs / own)
        run = options.runs / f"{own}-{example}"
        if not (run / "result.json").exists():
            job = [f"--data={data}", f"--output={run}", "--image-size=112", *flags.split()]
            vision_recipes.example(example).main(job)
        if not any(run.glob("*.index.npz")):
            command(["index", str(run)])
        model, held_out = vision_recipes.load(run), sorted(data.glob("test/*/*"))
        rejected = 1 - familiar_share(model, sorted((options.data / other).glob("val/*/*")))
        kept, cost = familiar_share(model, held_out), slowdown(model, held_out)
        rows.append([name, own, f"{kept:.1%}", f"{rejected:.1%}", f"{cost:.2f}"])
    print(machine())
    table("Model", "Trained on", "Own images kept", "Strays rejected", "Time ratio")
    for cells in rows:
        row(*cells)


if __name__ == "__main__":
    main()
