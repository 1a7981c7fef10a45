"""Tiny data sets in CIFAR-10's binary layout."""

import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from torchvision.datasets import ImageFolder

from . import load_script, words

# Runs a script without BatchNorm's statistics, so that the shards' gradients add up exactly.
# The stem gets fixed directions too, since each LAPACK gives eigenvectors its own signs.
WITHOUT_BATCH_NORM = """
import runpy, sys, torch
torch.nn.BatchNorm2d.forward = lambda m, x: x * m.weight[:, None, None] + m.bias[:, None, None]
torch.linalg.eigh = lambda matrix: (matrix.diag(), torch.eye(12).double())
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def without_batch_norm(monkeypatch):
    """Write wrapper.py for other processes, and return a function that runs it in this one."""
    Path("wrapper.py").write_text(WITHOUT_BATCH_NORM)
    for owner, name in ((torch.nn.BatchNorm2d, "forward"), (torch.linalg, "eigh")):
        monkeypatch.setattr(owner, name, getattr(owner, name))  # to undo the wrapper's changes

    def run(*parts):
        monkeypatch.setattr(sys, "argv", words("wrapper.py", *parts))
        exec(WITHOUT_BATCH_NORM, {})

    return run


def narrow_recipes():
    """A `with` block in which cifar_resnet's networks are a quarter as wide, to save time."""
    recipes = load_script("cifar_resnet/flags.py").RECIPES
    narrow = {
        name: recipe._replace(widths=[width // 4 for width in recipe.widths])
        for name, recipe in recipes.items()
    }
    return patch.dict(recipes, narrow)


def records(count, seed):
    """Noise around one colour per class, which a few steps can learn. (count, 3073) uint8."""
    draws = np.random.default_rng(seed)
    labels = draws.integers(10, size=count)
    colours = np.random.default_rng(99).integers(200, size=(10, 3, 1))
    pixels = colours[labels] + draws.integers(56, size=(count, 3, 1024))
    return np.column_stack([labels, pixels.reshape(count, -1)]).astype(np.uint8)


def write_cifar(folder, train=60, test=23):
    batches = folder / "cifar-10-batches-bin"
    batches.mkdir(parents=True)
    for number, part in enumerate(np.array_split(records(train, 0), 5), 1):
        part.tofile(batches / f"data_batch_{number}.bin")
    records(test, 1).tofile(batches / "test_batch.bin")
    return folder


def assert_folder_holds(root, split):
    """torchvision must find each of the split's records under `root`, in a file named by index."""
    folder = ImageFolder(root)
    assert len(folder) == len(split.labels)
    for (image, label), (path, _) in zip(folder, folder.samples):
        index = int(path[-8:-4])
        assert label == split.labels[index]
        assert folder.classes[label] == split.classes[split.labels[index]]
        assert np.array_equal(image, split.images[index].permute(1, 2, 0))
