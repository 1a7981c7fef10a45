from pathlib import Path

import pytest
from torch.optim.optimizer import register_optimizer_step_pre_hook

from support import words
from support.resnet import BASE, script


@pytest.fixture
def train(folder):
    def run(output, *flags):
        has_data = {"--data", "--imagenet-data-path"} & set(words(*flags))
        data = [] if has_data else ["--data", folder]
        script.main(words(BASE, *data, "--output", output, *flags))
        return Path(output)

    return run


@pytest.fixture(scope="session")
def stopped_run(folder, tmp_path_factory):
    """A run folder after step 1. Copy it before changing it."""
    place = tmp_path_factory.mktemp("stopped")
    script.main(words(BASE, "--max-steps 1 --imagenet-data-path", folder, "--output", place))
    return place


@pytest.fixture(scope="session")
def whole_run(folder, tmp_path_factory):
    """The same run, uninterrupted."""
    place = tmp_path_factory.mktemp("whole")
    script.main(words(BASE, "--imagenet-data-path", folder, "--output", place))
    return place


@pytest.fixture
def rates():
    """The learning rate of each step that an optimizer really takes."""
    seen = []
    with register_optimizer_step_pre_hook(lambda each, *_: seen.append(each.param_groups[0]["lr"])):
        yield seen
