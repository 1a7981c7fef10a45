from pathlib import Path

import pytest
import torchvision

from support import words
from support.elastic import CPU, script
from support.tiny_model import tiny_model


@pytest.fixture
def tiny(monkeypatch):
    monkeypatch.setattr(torchvision.models, "get_model", tiny_model)


@pytest.fixture
def train(folder):
    """Two epochs of five steps, the last one short. Returns the run folder."""

    def run(output, *flags, data=folder, main=script.main):
        main(words(data, CPU, "--image-size 32 -b 5 --epochs 2 --output", output, *flags))
        return Path(output)

    return run
