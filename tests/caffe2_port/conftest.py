import pytest

from support import words


@pytest.fixture(scope="session")
def small(databases):
    network = "--num_layers 18 --resnext_width_per_group 2 --image_size 32 --use_cpu --dtype float"
    return [*databases, *words(network, "--batch_size 4 --lr 0.002 --num_epochs 2")]
