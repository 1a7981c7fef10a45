"""Ablations of cifar_resnet: change one thing in the quick recipe, and score held-out images.

python -m benchmarks.tricks DATA_DIR
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from typing import Any
from unittest.mock import patch

from vision_recipes.data.sample import write_cifar_layout
from vision_recipes.examples import example_module

from .runner import machine, row, table

HELD_OUT = 5000


def variants() -> dict[str, tuple[list[str], Any]]:
    """For each change, its flags and the patch that makes it."""
    recipes = example_module("cifar_resnet", "flags").RECIPES
    stem = example_module("cifar_resnet", "model").WhiteningStem
    optimizer = example_module("cifar_resnet", "optimizer")

    def recipe(**changes: Any) -> Any:
        return patch.dict(recipes, quick=recipes["quick"]._replace(**changes))

    return {
        "None": ([], nullcontext()),
        "Plain SGD in place of Muon": (["--optimizer", "sgd"], nullcontext()),
        "A random stem in place of whitening": ([], patch.object(stem, "fit")),
        "Random initialisation in place of the identity": ([], patch("torch.nn.init.dirac_")),
        "No higher learning rate for BatchNorm's biases": (
            [],
            patch.object(optimizer, "BIAS_RATIO", 1),
        ),
        "No label smoothing": (["--smoothing", "0"], nullcontext()),
        "Half the steps at 24 px, as in `standard`": ([], recipe(small_share=0.5)),
    }


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path, metavar="DATA_DIR", help="cifar_resnet's --data-dir")
    data_dir = parser.parse_args(argv).data_dir.expanduser()
    train = example_module("cifar_resnet", "train").main
    data, _ = example_module("cifar_resnet", "readers").load_dataset("cifar10", data_dir)
    images, labels = data.images.permute(0, 2, 3, 1).numpy(), data.labels.numpy()

    print(machine())
    table("Change", "Held-out top-1 (%)", "Images a second")
    with tempfile.TemporaryDirectory() as folder:
        kept, held = ((images[s], labels[s]) for s in (slice(-HELD_OUT), slice(-HELD_OUT, None)))
        write_cifar_layout(Path(folder), kept, held, data.classes)
        for index, (name, (flags, change)) in enumerate(variants().items()):
            job = ["--recipe", "quick", "--data-dir", folder, "--output", f"{folder}/{index}"]
            with change, redirect_stdout(sys.stderr):
                result = train([*job, *flags])
            row(name, f"{result['top1']:.1f}", f"{result['images_per_second']:.0f}")


if __name__ == "__main__":
    main()
