"""For the tests of imagenet_elastic: its scripts, and readers of what they write."""

import csv
import json
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from . import load_script, words

script = load_script("imagenet_elastic/train.py")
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


def probabilities(lines, classes):
    """A row for each of predict.py's lines, in the order of `classes`."""
    rows = [dict(zip(line["classes"], line["probabilities"])) for line in lines]
    return torch.tensor([[row[name] for name in classes] for row in rows])


def write_noise(path, width=30, height=23, seed=0):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(path)
    return Path(path)
