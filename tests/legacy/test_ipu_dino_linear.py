"""dino_linear's train_ipu.py over the mock, against its train.py on current PyTorch."""

import json
from pathlib import Path

import pytest
import torch

from support import ROOT, assert_identical, load_script, result, untimed_metrics, weights, words
from support.dino import LAST, tiny_vit

pytestmark = pytest.mark.legacy
SCRIPT = ROOT / "dino_linear" / "train_ipu.py"


def plain(*flags):
    load_script("dino_linear/train.py").main(words(*flags, "--device cpu --precision fp32"))


def calls(name):
    """One value from each training call that the mock has had."""
    return [json.loads(line)[name] for line in Path("calls.jsonl").read_text().splitlines()]


def assert_scores_alike(run, again):
    run, again = result(Path(run)), result(Path(again))
    assert (run["val_count"], run["top1"]) == (13, again["top1"])
    assert run["val_loss"] == pytest.approx(again["val_loss"], rel=1e-3, abs=1e-4)


@pytest.fixture
def data(folder):
    return ["--cache_dir cache --num_workers 0 --data_path", folder]


@pytest.fixture
def probe(data):
    torch.save(tiny_vit(version=2), "vit.pth")
    return ["--pretrained_weights vit.pth --image-size 32", *data]


@pytest.mark.parametrize("instances", [1, 2])
def test_it_matches_the_plain_run_and_resumes_with_no_other_flag(
    instances, sdk, poprun, probe, data
):
    recipe = "--epochs 6 --lr 0.1 --whole-image"
    plain(*probe, recipe, "--augment --batch_size 18 --output plain")
    start = f"{probe[0]} {recipe} --batch_size 3 --ga 3 --replica 2 --precision fp32"
    each = [f"{start} --output run", f"SIGTERM 4 {start} --output parts"]
    each += ["--resume --output parts"] * 2
    printed = (sdk, poprun)[instances - 1](SCRIPT, *data, each=each).stdout
    assert printed.count("global batch 18") == 3 and printed.count("no step was taken") == 1

    torch.testing.assert_close(weights(f"run/{LAST}"), weights(f"plain/{LAST}"), atol=2e-4, rtol=0)
    assert_scores_alike("run", "plain")
    assert result(Path("run"))["top1"] > 80
    assert_identical(weights(f"parts/{LAST}"), weights(f"run/{LAST}"))
    assert untimed_metrics(Path("parts")) == untimed_metrics(Path("run"))


def test_device_iterations_leave_the_rate_alone_and_train_py_evaluates(sdk, probe, data, capsys):
    sdk(SCRIPT, *probe, "--epochs 1 --batch_size 2 --ga 2 --di 3 --output run")
    assert calls("lr") == pytest.approx([0.001 * 4 / 256, 0.0005 * 4 / 256])
    assert set(calls("input")) == {"torch.float16"}
    plain(*data, "--evaluate run --output again")
    assert_scores_alike("run", "again")
    with pytest.raises(SystemExit):
        plain(*data, "--resume --output run")
    assert "train_ipu.py" in capsys.readouterr().err


def test_it_compiles_both_programs_without_training(sdk, probe):
    sdk(SCRIPT, *probe, "--compile-only")
    executables = sorted(path.name for path in Path("cache/executables").iterdir())
    assert executables == ["inference", "training"] and not Path("calls.jsonl").exists()


def test_it_refuses_replicas_on_the_simulator(sdk, probe):
    refused = sdk(SCRIPT, *probe, "--replica 2", status=2, POPTORCH_IPU_MODEL="1")
    assert "--replica 1" in refused.stderr
