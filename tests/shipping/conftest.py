import pytest
import torch

from support import load_script, words
from support.dino import tiny_vit


@pytest.fixture(scope="session")
def run_of(folder, tmp_path_factory):
    """For an example's name, the folder of a tiny run on `folder`. Tests must not change it."""
    place = tmp_path_factory.mktemp("runs")
    torch.save(tiny_vit(), place / "vit.pth")
    probe = ["--pretrained_weights", place / "vit.pth", "--cache_dir", place / "cache"]
    jobs = {
        "imagenet_elastic": ["--arch squeezenet1_1 --image-size 32 --lr 0.001"],
        "lightning_resnet": ["--width 16 --image-size 16"],
        "dino_linear": [*probe, "--image-size 24 --n_last_blocks 1 --lr 0.1"],
    }

    def run_of(example):
        if not (place / example).exists():
            flags = words(*jobs[example], "--batch-size 6 --epochs 1 --device cpu --precision fp32")
            flags += words("--data", folder, "--output", place / example)
            load_script(f"{example}/train.py").main(flags)
        return place / example

    return run_of
