from pathlib import Path

import pytest
import torch

from support import load_script, words
from support.dino import BASE, tiny_vit


@pytest.fixture
def train(folder):
    """Run train.py with a tiny ViT, and give the run folder."""
    torch.save(tiny_vit(), "vit.pth")

    def run(output, *flags, data=folder):
        main = load_script("dino_linear/train.py").main
        main(words(BASE, "--data_path", data, "--output", output, *flags))
        return Path(output)

    return run


@pytest.fixture
def passes(monkeypatch):
    """The size of each batch that goes through the backbone."""
    extractor = load_script("dino_linear/features.py").Extractor
    sizes, call = [], extractor.__call__

    def counting(self, images):
        sizes.append(len(images))
        return call(self, images)

    monkeypatch.setattr(extractor, "__call__", counting)
    return sizes
