import pytest
import torch

from support import load_script, words
from support.dino import tiny_vit


@pytest.fixture(scope="session")
def place(tmp_path_factory):
    """Holds the runs, and dino_linear's backbone."""
    place = tmp_path_factory.mktemp("runs")
    torch.save(tiny_vit(), place / "vit.pth")
    return place


@pytest.fixture(scope="session")
def flags_of(folder, place):
    """For an example's name, the flags of a tiny run on `folder`."""
    probe = ["--pretrained_weights", place / "vit.pth", "--cache_dir", place / "cache"]
    jobs = {
        "imagenet_elastic": ["--arch squeezenet1_1 --image-size 32 --lr 0.001"],
        "lightning_resnet": ["--width 16 --image-size 16"],
        "dino_linear": [*probe, "--image-size 24 --n_last_blocks 1 --lr 0.1"],
    }
    rest = ["--batch-size 6 --epochs 1 --device cpu --precision fp32 --data", folder]
    return lambda example: [*jobs[example], *rest]


@pytest.fixture(scope="session")
def run_of(flags_of, place):
    """For an example's name, the folder of that run. Tests must not change it."""

    def run_of(example):
        if not (place / example).exists():
            flags = words(*flags_of(example), "--output", place / example)
            load_script(f"{example}/train.py").main(flags)
        return place / example

    return run_of
