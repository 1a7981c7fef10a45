"""lightning_resnet's train_ipu.py over the mock, against its train.py on current PyTorch."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from support import ROOT, assert_identical, assert_same_update, metrics, result, weights, words
from support.resnet import MACHINE, Classifier, predictions, script

pytestmark = pytest.mark.legacy
IPU = ROOT / "lightning_resnet" / "train_ipu.py"
SMALL = "--width 16 --stem pooled --dataloader-worker 0"


def plain(*flags):
    return script.main(words(MACHINE, *flags))


def calls(name):
    """One value from each training call that the mock has had."""
    return [json.loads(line)[name] for line in Path("calls.jsonl").read_text().splitlines()]


def assert_scores_alike(run, again, count):
    run, again = result(Path(run)), result(Path(again))
    assert (run["val_count"], run["top1"]) == (count, again["top1"])
    assert run["val_loss"] == pytest.approx(again["val_loss"], rel=1e-3, abs=1e-4)


@pytest.mark.parametrize("instances", [1, 2])
def test_it_learns_and_counts_each_image_once(instances, sdk, poprun, folder):
    shutil.copytree(folder, "data")
    shutil.copy(next(folder.glob("train/ant/*")), "data/val/ant/copy.jpg")
    flags = "--precision 32.32 --epochs 12 --lr 0.02 --batch-size 4 --replicas 2 --mixup-alpha 0.1"
    flags += " --optimizer sgd_combined --loss-scaling 8 --initial-loss-scaling 2 --image-size 24"
    launch = (sdk, poprun)[instances - 1]
    printed = launch(IPU, SMALL, flags, "--imagenet-data-path data --output run").stdout
    assert printed.count("global batch 8") == printed.count("result:") == 1
    assert calls("loss_scaling") == calls("velocity_scaling") == [2] * 12 + [4] * 12 + [8] * 12
    assert result(Path("run"))["top1"] > 35

    plain("--data data --evaluate run --output again")
    assert_scores_alike("run", "again", 13)
    ours, theirs = (
        [(row["path"], row["prediction"]) for row in predictions(Path(each))]
        for each in ("run", "again")
    )
    assert ours == theirs
    module = Classifier.load_from_checkpoint("run/last.ckpt")
    assert_identical(module.state_dict(), weights("run/last.ckpt"))
    cached = Path(".cache/vision-recipes/lightning_resnet").iterdir()
    assert sorted(path.name for path in cached) == ["inference", "training"]


def flat_colours():
    """Ten images that no crop or flip changes. In one batch, their order does not matter either."""
    draws = np.random.default_rng(0)
    Path("flat").mkdir()
    for name in [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]:
        count = 7 if name == "test_batch" else 2
        pixels = draws.integers(256, size=(count, 3)).repeat(1024, axis=1)
        records = np.column_stack([draws.integers(10, size=count), pixels])
        records.astype(np.uint8).tofile(f"flat/{name}.bin")
    return "--data-dir flat"


@pytest.mark.parametrize("instances", [1, 2])
def test_it_matches_the_plain_update(instances, sdk, poprun):
    launch = (sdk, poprun)[instances - 1]
    optimizers = ["sgd_combined", "adamw", "rmsprop", "rmsprop_tf"] if instances == 1 else ["sgd"]
    flags = [SMALL, flat_colours(), "--config cifar10 --epochs 2 --warmup-epoch 0"]
    flags += ["--norm-type group --norm-num-groups 4 --optimizer-eps 0.1 --lr 0.0002"]
    flags += ["--validation-mode after"]
    ipu = "--batch-size 1 --replicas 2 --global-batch-size 10 --pipeline-splits layer3/0"
    each = [f"--optimizer {name} --output {name}" for name in optimizers]
    launch(IPU, *flags, ipu, "--precision 32.32", each=each)
    plain(*flags, "--batch-size 10 --output start --lr 0")
    for name in optimizers:
        plain(*flags, f"--batch-size 10 --optimizer {name} --output plain/{name}")
        runs = (name, f"plain/{name}", "start")
        assert_same_update(*(weights(f"{run}/last.ckpt") for run in runs))
        assert_scores_alike(name, f"plain/{name}", 7)


def test_half_precision_with_device_iterations(sdk, folder):
    flags = "--image-size 24 --batch-size 4 --device-iterations 3 --epochs 2"
    flags += " --lr-schedule exponential --imagenet-data-path"
    each = ["--output half --precision 16.16", "--output default --dataloader-worker 1"]
    sdk(IPU, SMALL, flags, folder, each=each)
    assert calls("input") == ["torch.float16"] * 8
    assert calls("weights") == ["torch.float16"] * 4 + ["torch.float32"] * 4
    assert calls("stochastic_rounding") == [True] * 4 + [False] * 4
    assert calls("lr") == pytest.approx([0.01 * 0.5 ** (step / 6) for step in (0, 3, 6, 9)] * 2)
    for run in (Path("half"), Path("default")):
        assert [row["step"] for row in metrics(run)] == [6, 12]
        again = plain("--data", folder, "--evaluate", run)
        assert result(run)["val_loss"] == pytest.approx(again["val_loss"], rel=0.02)


def test_a_pipeline_is_checked_first(sdk):
    refused = sdk(IPU, "--data generated --pipeline-splits layer2 layer3", status=2)
    assert "--gradient-accumulation 5" in refused.stderr
    assert list(Path().glob("runs/*/*")) == []
