"""Lets the tests import this project's scripts, and makes a tiny data set for them."""

import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

COLOURS = {"red": (160, 0, 0), "green": (0, 160, 0), "blue": (0, 0, 160)}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    """A test's data and run folders stay out of the project."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def colours(in_an_empty_folder: None) -> None:
    """Write the image folder `data`: noise around one colour for each class. Chance is 33%."""
    random = np.random.default_rng(0)
    for split, count in (("train", 32), ("val", 8)):
        for name, colour in COLOURS.items():
            folder = Path("data", split, name)
            folder.mkdir(parents=True)
            for index in range(count):
                pixels = random.integers(96, size=(32, 32, 3)) + colour
                Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{index}.png")
