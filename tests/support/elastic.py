"""For the tests of imagenet_elastic: its scripts, and readers of what they write."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from . import load_script, words
from .edits import documented_edits

script = load_script("imagenet_elastic/train.py")
EDITS = documented_edits("imagenet_elastic")
LAST = "checkpoint.pth.tar"
CPU = "--device cpu --precision fp32 -j 0"


def saved(run):
    return torch.load(Path(run, LAST), map_location="cpu", weights_only=True)


def predictions(run):
    with Path(run, "predictions.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def predict(capsys, *flags, main=None):
    """The lines of predict.py, which must be all that it writes to standard output."""
    main = main or load_script("imagenet_elastic/predict.py").main
    capsys.readouterr()
    main(words(*flags, "--device cpu --workers 0"))
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def assert_predicts_as_it_validated(run, folder, capsys, main):
    lines = predict(capsys, run / LAST, folder / "val", main=main)
    validated = [float(row["confidence"]) for row in predictions(run)]
    assert [line["probabilities"][0] for line in lines] == pytest.approx(validated, abs=1e-4)


def probabilities(lines, classes):
    """A row for each of predict.py's lines, in the order of `classes`."""
    rows = [dict(zip(line["classes"], line["probabilities"])) for line in lines]
    return torch.tensor([[row[name] for name in classes] for row in rows])


def write_noise(path, width=30, height=23, seed=0):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(path)
    return Path(path)
