from pathlib import Path

import pytest

from support import load_script, words


@pytest.fixture(scope="session")
def small(databases):
    network = "--num_layers 18 --resnext_width_per_group 2 --image_size 32 --use_cpu --dtype float"
    return [*databases, *words(network, "--batch_size 4 --lr 0.002 --num_epochs 2")]


@pytest.fixture(scope="session")
def train(small):
    """Run the small job into a folder, with more flags. Returns the folder."""

    def run(output, *flags):
        load_script("caffe2_port/train.py").main([*small, *words("--output", output, *flags)])
        return Path(output)

    return run


@pytest.fixture(scope="session")
def uninterrupted(train, tmp_path_factory):
    return train(tmp_path_factory.mktemp("uninterrupted"))
