"""cifar_resnet's train_ipu.py over the mock, against its train.py on current PyTorch."""

import json
from pathlib import Path

import pytest

from support import (
    ROOT,
    assert_identical,
    assert_same_update,
    load_script,
    metrics,
    refusal,
    result,
    weights,
    words,
)
from support.cifar import write_cifar

pytestmark = pytest.mark.legacy
SCRIPT = ROOT / "cifar_resnet" / "train_ipu.py"
FIRST = "checkpoint-instance-0.pt"


def plain(*flags):
    return load_script("cifar_resnet/train.py").main(words(*flags, "--device cpu --precision fp32"))


def assert_train_py_scores_alike(run, data):
    again = plain(f"--evaluate {run}/{FIRST} --data-dir", data)
    ours = result(Path(run))
    assert (ours["val_count"], ours["top1"]) == (37, again["top1"])
    assert ours["val_loss"] == pytest.approx(again["val_loss"], rel=1e-3)
    assert ours["val_digest"] == again["val_digest"]


def test_two_instances_agree_and_write_a_run_that_train_py_scores(poprun, capsys):
    """Of 31 images, a call of two steps takes 24, and 37 do not fill the validation's last call."""
    data = write_cifar(Path("data"), train=31, test=37)
    flags = "--epochs 2 --batch-size 6 --device-iterations 2 --dataloader-workers 1 --output run"
    assert poprun(SCRIPT, flags, "--data-dir", data).stdout.count("global batch 12") == 1
    assert_identical(weights("run/checkpoint-instance-1.pt"), weights(f"run/{FIRST}"))
    rows = metrics(Path("run"))
    assert [(row["step"], "top1" in row) for row in rows] == [(2, False), (4, True)]
    calls = Path("calls.jsonl").read_text().splitlines()
    assert [json.loads(call)["lr"] for call in calls] == [0.001, 0.001]
    cached = Path(".cache/vision-recipes/cifar_resnet").iterdir()
    assert sorted(path.name for path in cached) == ["inference", "training"]

    assert_train_py_scores_alike("run", data)
    longer = ["--output run --resume --epochs 3 --data-dir", data]
    assert "PopTorch's SGD" in refusal(capsys, plain, *longer)


def test_the_update_is_that_of_train_pys_original_recipe(sdk, poprun, without_batch_norm):
    data = write_cifar(Path("data"), train=24, test=37)
    flags = ["--epochs 1 --lr 0.02 --data-dir", data]
    for rest in ("--output plain", "--output start --lr 0"):
        job = "--recipe original --batch-size 12 --device cpu --precision fp32"
        without_batch_norm(SCRIPT.with_name("train.py"), *flags, job, rest)
    flags.append("--batch-size 6 --num-replicas 2 --dataloader-workers 0")
    for name, launch in (("one", sdk), ("two", poprun)):
        launch("wrapper.py", SCRIPT, *flags, "--output", name)
        assert_same_update(*(weights(f"{each}/{FIRST}") for each in (name, "plain", "start")))
        ours, theirs = (metrics(Path(each))[0] for each in (name, "plain"))
        assert ours["train_loss"] == pytest.approx(theirs["train_loss"], rel=1e-3)
        assert_train_py_scores_alike(name, data)


def test_the_simulator_refuses_replicas(sdk, cifar):
    refused = sdk(SCRIPT, "--data-dir", cifar, status=2, POPTORCH_IPU_MODEL="1")
    assert "--num-replicas 1" in refused.stderr
