"""The three train_ipu.py over the mock, against their train.py on current PyTorch."""

import json
from pathlib import Path

import pytest
import torch

from support import (
    ROOT,
    assert_identical,
    assert_same_update,
    load_script,
    metrics,
    result,
    weights,
    words,
)
from support.cifar import write_cifar
from support.dino import tiny_vit
from support.resnet import Classifier, predictions

pytestmark = pytest.mark.legacy
CIFAR, LIGHTNING, DINO = (
    ROOT / name / "train_ipu.py" for name in ("cifar_resnet", "lightning_resnet", "dino_linear")
)
FIRST = "checkpoint-instance-0.pt"
WHOLE_AND_IN_PARTS = [
    "--output run",
    "SIGTERM 2 --output resumed",
    "--output resumed --resume --max-steps 7",
    "--output resumed --resume",
]


def plain(script, *flags):
    load_script(f"{script.parent.name}/train.py").main(
        words(*flags, "--device cpu --precision fp32")
    )


def calls(name):
    """One value from each training call that the mock has had."""
    return [json.loads(line)[name] for line in Path("calls.jsonl").read_text().splitlines()]


def cached_executables(example):
    return sorted(path.name for path in Path(".cache/vision-recipes", example).iterdir())


def assert_scores_alike(run, again, count):
    run, again = result(Path(run)), result(Path(again))
    assert (run["val_count"], run["top1"]) == (count, again["top1"])
    assert run["val_loss"] == pytest.approx(again["val_loss"], rel=1e-3, abs=1e-4)


@pytest.mark.parametrize("instances", [1, 2])
def test_cifar_learns_counts_and_resumes(instances, sdk, poprun):
    launch, data = (sdk, poprun)[instances - 1], write_cifar(Path("data"), train=80, test=37)
    flags = "--recipe quick --epochs 6 --batch-size 6 --num-replicas 2 --device-iterations 2"
    flags += " --dataloader-workers 1"
    printed = launch(CIFAR, flags, "--data-dir", data, each=WHOLE_AND_IN_PARTS).stdout
    assert printed.count("global batch 12") == 4  # once a run
    assert printed.count("SIGTERM: saved at step 4") == 1
    expected = [0.4 * (36 - step) / 28.8 for step in range(8, 36, 2)]
    assert calls("lr")[4:18] == pytest.approx(expected)
    for index in range(instances):
        assert_identical(
            weights(f"resumed/checkpoint-instance-{index}.pt"), weights(f"run/{FIRST}")
        )
    plain(CIFAR, f"--evaluate run/{FIRST} --output again --data-dir", data)
    assert_scores_alike("run", "again", 37)
    assert result(Path("run"))["top1"] > 50
    assert cached_executables("cifar_resnet") == ["inference", "training"]


def test_cifar_matches_the_plain_update(sdk, poprun, without_batch_norm, cifar):
    flags = ["--recipe quick --optimizer sgd --lr 0.02 --max-steps 3 --precision fp32"]
    flags += ["--data-dir", cifar]
    for rest in ("--output plain", "--output start --lr 0"):
        without_batch_norm(
            CIFAR.with_name("train.py"), *flags, "--batch-size 12 --device cpu", rest
        )
    flags.append("--batch-size 6 --num-replicas 2 --dataloader-workers 0")
    for name, launch in (("one", sdk), ("two", poprun)):
        launch("wrapper.py", CIFAR, *flags, "--output", name)
        assert_same_update(*(weights(f"{each}/{FIRST}") for each in (name, "plain", "start")))


def test_cifar_in_half_precision_with_tta(sdk, cifar):
    flags = "--recipe best --batch-size 2 --max-steps 1 --precision fp16 --dataloader-workers 0"
    sdk(CIFAR, flags, "--output run --data-dir", cifar)
    assert calls("input") == calls("weights") == ["torch.float16"]
    assert calls("stochastic_rounding") == [True]
    plain(CIFAR, f"--evaluate run/{FIRST} --output again --data-dir", cifar)
    assert result(Path("run"))["top1_tta"] == result(Path("again"))["top1_tta"]


def test_cifar_validates_an_epoch_that_sigterm_ended(sdk, cifar):
    flags = "--recipe quick --epochs 2 --batch-size 10 --num-replicas 2 --dataloader-workers 0"
    parts = ["--output run", "SIGTERM 3 --output resumed", "--output resumed --resume"]
    sdk(CIFAR, flags, "--data-dir", cifar, each=parts)
    whole, resumed = (metrics(Path(x), "seconds", "images_per_second") for x in ("run", "resumed"))
    assert resumed == whole and len(whole) == 2


def test_cifar_refuses_replicas_on_the_ipu_model(sdk, cifar):
    refused = sdk(CIFAR, "--data-dir", cifar, status=2, POPTORCH_IPU_MODEL="1")
    assert "--num-replicas 1" in refused.stderr


@pytest.fixture
def resnet(folder):
    flags = "--width 16 --stem pooled --image-size 24 --dataloader-worker 0"
    return [flags, "--imagenet-data-path", folder]


@pytest.mark.parametrize("instances", [1, 2])
def test_lightning_learns_counts_and_resumes(instances, sdk, poprun, resnet):
    launch = (sdk, poprun)[instances - 1]
    flags = "--precision 32.32 --epochs 12 --lr 0.02 --batch-size 4 --replicas 2 --mixup-alpha 0.1"
    flags += " --optimizer sgd_combined --loss-scaling 8 --initial-loss-scaling 2"
    printed = launch(LIGHTNING, *resnet, flags, each=WHOLE_AND_IN_PARTS).stdout
    assert printed.count("global batch 8") == 4  # once a run
    assert printed.count("SIGTERM: saved at step 2") == 1
    scales = [2] * 12 + [4] * 12 + [8] * 12
    assert calls("loss_scaling") == calls("velocity_scaling") == scales + scales[2:]
    assert_identical(weights("resumed/last.ckpt"), weights("run/last.ckpt"))
    plain(LIGHTNING, *resnet, "--evaluate run/last.ckpt --output again")
    assert_scores_alike("run", "again", 13)
    ours, theirs = ([row["prediction"] for row in predictions(Path(x))] for x in ("run", "again"))
    assert ours == theirs
    assert result(Path("run"))["top1"] > 35
    assert cached_executables("lightning_resnet") == ["inference", "training"]


@pytest.mark.parametrize("instances", [1, 2])
def test_lightning_matches_the_plain_update(instances, sdk, poprun, cifar):
    """CIFAR's crops are not resized. Library versions round a resize differently."""
    launch = (sdk, poprun)[instances - 1]
    optimizers = ["sgd_combined", "adamw", "rmsprop", "rmsprop_tf"] if instances == 1 else ["sgd"]
    flags = ["--width 16 --stem pooled --dataloader-worker 0 --data-dir", cifar]
    flags += ["--norm-type group --norm-num-groups 4 --label-smoothing 0.1 --max-steps 2"]
    flags += ["--optimizer-eps 0.1 --lr 0.0002 --validation-mode after"]
    ipu = "--batch-size 1 --replicas 2 --gradient-accumulation 3 --pipeline-splits layer3/0"
    each = [f"--optimizer {name} --output {name}" for name in optimizers]
    launch(LIGHTNING, *flags, ipu, "--precision 32.32", each=each)
    plain(LIGHTNING, *flags, "--batch-size 6 --output start --lr 0 --validation-mode none")
    for name in optimizers:
        plain(LIGHTNING, *flags, f"--batch-size 6 --optimizer {name} --output plain/{name}")
        runs = (name, f"plain/{name}", "start")
        assert_same_update(*(weights(f"{run}/last.ckpt") for run in runs))
        assert_scores_alike(name, f"plain/{name}", 23)


def test_lightning_in_half_precision_with_device_iterations(sdk, resnet):
    flags = "--batch-size 4 --device-iterations 3 --epochs 2 --lr-schedule exponential"
    sdk(LIGHTNING, *resnet, flags, each=["--output half --precision 16.16", "--output default"])
    assert calls("input") == ["torch.float16"] * 8
    assert calls("weights") == ["torch.float16"] * 4 + ["torch.float32"] * 4
    assert calls("stochastic_rounding") == [True] * 4 + [False] * 4
    assert calls("lr") == pytest.approx([0.01 * 0.5 ** (step / 6) for step in (0, 3, 6, 9)] * 2)
    for run in (Path("half"), Path("default")):
        assert [row["step"] for row in metrics(run)] == [6, 12]
        plain(LIGHTNING, *resnet, "--evaluate", run / "last.ckpt", "--output", run / "again")
        assert result(run)["val_loss"] == pytest.approx(result(run / "again")["val_loss"], rel=0.02)


def test_lightning_validates_an_epoch_that_sigterm_ended(sdk, resnet):
    parts = ["--output run", "SIGTERM 2 --output resumed", "--output resumed --resume"]
    sdk(LIGHTNING, *resnet, "--epochs 2 --batch-size 12 --precision 32.32", each=parts)
    whole, resumed = (metrics(Path(x), "seconds", "images_per_second") for x in ("run", "resumed"))
    assert resumed == whole and len(whole) == 2
    module = Classifier.load_from_checkpoint("resumed/last.ckpt")
    assert_identical(module.state_dict(), weights("run/last.ckpt"))


def test_lightning_checks_a_pipeline_first(sdk, resnet):
    refused = sdk(LIGHTNING, *resnet, "--pipeline-splits layer2 layer3", status=2)
    assert "--gradient-accumulation 5" in refused.stderr
    assert list(Path().glob("runs/*/*")) == []


@pytest.fixture
def probe(folder):
    torch.save(tiny_vit(version=2), "vit.pth")
    return [
        "--pretrained_weights vit.pth --cache_dir cache --image-size 32 --num_workers 0",
        "--data_path",
        folder,
    ]


@pytest.mark.parametrize("instances", [1, 2])
def test_dino_matches_the_plain_run_and_resumes(instances, sdk, poprun, probe):
    launch = (sdk, poprun)[instances - 1]
    flags = [*probe, "--epochs 6 --lr 0.1"]
    plain(DINO, *flags, "--augment --batch_size 18 --output plain")
    ipu = "--batch_size 3 --ga 3 --replica 2 --precision fp32 --output run"
    launch(DINO, *flags, ipu, each=["--max-steps 3", "--resume"])
    torch.testing.assert_close(
        weights("run/checkpoint.pth"), weights("plain/checkpoint.pth"), atol=2e-4, rtol=0
    )
    assert_scores_alike("run", "plain", 13)
    assert result(Path("run"))["top1"] > 80


def test_dino_device_iterations_leave_the_rate_alone(sdk, probe):
    sdk(DINO, *probe, "--epochs 1 --batch_size 2 --ga 2 --di 3 --output run")
    assert calls("lr") == pytest.approx([0.001 * 4 / 256, 0.0005 * 4 / 256])
    assert set(calls("input")) == {"torch.float16"}
    plain(DINO, *probe, "--evaluate run/checkpoint.pth --output again")
    assert_scores_alike("run", "again", 13)


DINO_SIGTERM = """
import runpy, signal, sys
import poptorch.optim

def terminating(self, *args, step=poptorch.optim.SGD.device_step, **kwargs):
    signal.raise_signal(signal.SIGTERM)
    return step(self, *args, **kwargs)

poptorch.optim.SGD.device_step = terminating
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


def test_dino_saves_on_sigterm_and_resumes_with_no_other_flag(sdk, probe, folder):
    Path("terminate.py").write_text(DINO_SIGTERM)
    flags = [*probe, "--epochs 2 --lr 0.1 --batch_size 3 --ga 1 --whole-image --balance-classes"]
    plain(DINO, *flags, "--augment --batch_size 6 --output plain")
    ipu = "--replica 2 --precision fp32 --output run"
    assert "saved at step 1" in sdk("terminate.py", DINO, *flags, ipu, status=143).stdout
    sdk(DINO, "--resume --output run --num_workers 0 --data_path", folder)
    torch.testing.assert_close(
        weights("run/checkpoint.pth"), weights("plain/checkpoint.pth"), atol=2e-4, rtol=0
    )
    assert_scores_alike("run", "plain", 13)


def test_dino_refuses_replicas_on_the_simulator(sdk, probe):
    assert (
        "--replica 1" in sdk(DINO, *probe, "--replica 2", status=2, POPTORCH_IPU_MODEL="1").stderr
    )


def test_dino_compiles_without_training(sdk, probe):
    sdk(DINO, *probe, "--compile-only --output run")
    assert sorted(path.name for path in Path("cache/executables").iterdir()) == [
        "inference",
        "training",
    ]
    assert not Path("run/checkpoint.pth").exists()
