import os
import signal

import pytest

from support import load_script, messy_folder, words
from support.cifar import write_cifar

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ["WANDB_MODE"] = "offline"


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport():
    """A skip is for a user's machine. CI installs everything, so there it hides a fault."""
    report = (yield).get_result()
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"skipped in CI: {report.longrepr[-1]}"


@pytest.fixture(autouse=True, scope="session")
def hearing_ctrl_c():
    """A shell starts background jobs with SIGINT ignored, and their children inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    """Default run folders land here, and no import can lean on the working directory."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def cifar(tmp_path_factory):
    return write_cifar(tmp_path_factory.mktemp("cifar"))


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A tidy image folder: 24 training and 13 validation pictures in 6 classes."""
    root = messy_folder.write(tmp_path_factory.mktemp("pictures") / "data")
    messy_folder.put(root / "val" / "ant" / "extra.jpg", messy_folder.draw(0, 9))
    return root


@pytest.fixture(scope="session")
def databases(folder, tmp_path_factory):
    """The flags that name a training database of 24 records and a test database of 13."""
    place = tmp_path_factory.mktemp("databases")
    for split in ("train", "val"):
        load_script("caffe2_port/make_db.py").main(words(folder / split, place / split))
    return words("--train_data", place / "train", "--test_data", place / "val")
