import csv
import math
import signal
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torchvision
from torch.optim.optimizer import register_optimizer_step_pre_hook

from resnet_module import Classifier
from support import (
    ROOT,
    assert_identical,
    load_script,
    messy_folder,
    metrics,
    refusal,
    result,
    run_python,
    torchrun,
    untimed_metrics,
    weights,
    words,
)

script = load_script("lightning_resnet/train.py")
SCRIPT = ROOT / "lightning_resnet" / "train.py"
BASE = "--width 16 --stem pooled --image-size 24 --batch-size 6 --epochs 2"
BASE += " --device cpu --precision fp32"
EVERYTHING = "--mixup-alpha 0.2 --cutmix-alpha 1 --trivial-augment --random-erasing 0.5"
EVERYTHING += " --ema-decay 0.7 --label-smoothing 0.1 --warmup-epoch 1"


@pytest.fixture
def train(folder):
    def run(output, *flags):
        data = [] if "cifar10" in words(*flags) else ["--imagenet-data-path", folder]
        script.main(words(BASE, *data, "--output", output, *flags))
        return Path(output)

    return run


@pytest.fixture
def rates():
    """The rate of each step that an optimizer really takes."""
    seen = []
    hook = register_optimizer_step_pre_hook(
        lambda each, *_: seen.append(each.param_groups[0]["lr"])
    )
    yield seen
    hook.remove()


def logged(folder):
    (path,) = folder.glob("csv/*/metrics.csv")
    return list(csv.DictReader(path.read_text().splitlines()))


def test_a_run_learns_without_a_warning_and_its_checkpoint_stands_alone(train, folder, capsys):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run = train("run", "--epochs 8 --lr 0.02")
    assert [str(each.message) for each in caught] == []
    assert capsys.readouterr().err == ""
    assert result(run)["top1"] == metrics(run)[-1]["top1"] > 45
    assert logged(run)[0].keys() >= {
        "Step elapsed time",
        "Epoch_elapsed_time",
        "Validation_accuracy",
    }

    script.main(
        words(
            "--device cpu --precision fp32 --output again --imagenet-data-path",
            folder,
            "--evaluate",
            run / "last.ckpt",
        )
    )
    assert result(Path("again"))["val_loss"] == pytest.approx(result(run)["val_loss"], rel=0.02)
    module = Classifier.load_from_checkpoint(run / "last.ckpt", map_location="cpu")
    assert module.hparams.classes == list(messy_folder.CLASSES)
    assert module(torch.zeros(2, 3, 24, 24)).shape == (2, 6)


def test_the_weights_load_into_torchvision(train):
    run = train("run", "--width 64 --stem standard --max-steps 1")
    module = Classifier.load_from_checkpoint(run / "last.ckpt", map_location="cpu").eval()
    theirs = torchvision.models.resnet18(num_classes=6).eval()
    theirs.load_state_dict(module.model.state_dict())
    images = torch.randn(2, 3, 24, 24)
    torch.testing.assert_close(module(images), theirs(images))


@pytest.mark.parametrize(
    ("flags", "formula"),
    [
        ("--warmup-epoch 1", lambda t: min(1, t) * (1 + math.cos(math.pi * t / 3)) / 2),
        ("--lr-epoch-decay 1 2.5 --lr-decay 0.1", lambda t: 0.1 ** ((t >= 1) + (t >= 2.5))),
        ("--lr-schedule exponential", lambda t: 0.5**t),
        ("--lr-schedule exponential --lr-scheduler-freq 2", lambda t: 0.5 ** int(2 * t)),
        ("--lr-scheduler-freq 0.5", lambda t: 1 if t < 2 else 0.25),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_rates_of_a_real_fit_follow_the_formula(flags, formula, train, rates):
    for passes in (1, 4):
        rates.clear()
        batch = ["--batch-size", 8 // passes, "--gradient-accumulation", passes]
        train(f"run{passes}", flags, "--epochs 3 --validation-mode none", *batch)
        assert rates == pytest.approx([0.01 * formula(step / 3) for step in range(9)])


@pytest.mark.parametrize("norm", ["group --norm-num-groups 4", "none"])
def test_accumulation_gives_the_whole_batchs_weights_and_loss(norm, train):
    flags = f"--precision fp32 --max-steps 2 --norm-type {norm}"
    whole = train("whole", flags, "--batch-size 8")
    parts = train("parts", flags, "--batch-size 2 --gradient-accumulation 4")
    torch.testing.assert_close(
        weights(parts / "last.ckpt"), weights(whole / "last.ckpt"), atol=5e-4, rtol=0
    )
    assert metrics(parts)[0]["train_loss"] == pytest.approx(
        metrics(whole)[0]["train_loss"], rel=1e-4
    )


@pytest.mark.parametrize(
    ("flags", "stops"),
    [
        (f"{EVERYTHING} --optimizer rmsprop_tf", [4]),
        (EVERYTHING, [1, 5, 5]),
        ("--optimizer adamw", [3, 8]),
    ],
    ids=["two and two", "mid-epoch", "finished"],
)
def test_stopping_and_resuming_equals_the_unbroken_run(flags, stops, train, rates):
    flags += " --epochs 4 --gradient-accumulation 2"
    unbroken, expected_rates = train("unbroken", flags), rates.copy()
    rates.clear()
    for index, stop in enumerate([*stops, 99]):
        resumed = train("run", flags, "--max-steps", stop, "--resume" * (index > 0))
    assert rates == expected_rates
    ours, theirs = (torch.load(run / "last.ckpt", weights_only=True) for run in (resumed, unbroken))
    for key in ("state_dict", "current_model_state")[: 1 + ("ema" in flags)]:
        assert_identical(ours[key], theirs[key])
    assert untimed_metrics(resumed) == untimed_metrics(unbroken)
    assert result(resumed)["val_loss"] == result(unbroken)["val_loss"]
    assert ("train_top1" in metrics(resumed)[0]) == ("mixup" not in flags)


def test_the_average_is_what_is_saved_and_scored(train):
    first = weights(train("first", "--max-steps 1") / "last.ckpt")["model.fc.weight"]
    second = weights(train("second", "--max-steps 2") / "last.ckpt")["model.fc.weight"]
    run = train("run", "--max-steps 2 --ema-decay 0.75 --validation-mode after")
    torch.testing.assert_close(
        weights(run / "last.ckpt")["model.fc.weight"], 0.75 * first + 0.25 * second
    )
    assert "top1" not in metrics(run)[0]
    assert (
        result(train("again", "--evaluate", run / "last.ckpt"))["val_loss"]
        == result(run)["val_loss"]
    )


@pytest.mark.parametrize(
    "flags", ["--data synthetic", "--data generated --precision bf16", "--data cifar10"]
)
def test_the_other_kinds_of_data(flags, train, cifar):
    run = train("run", flags, "--max-steps 1 --checkpoint-output-dir kept --data-dir", cifar)
    assert result(run)["val_count"] == (23 if "cifar" in flags else 100)
    assert result(run)["checkpoint"] == str(Path("kept/last.ckpt").resolve())


def test_the_originals_precisions(train):
    runs = [
        train(name, "--max-steps 1 --batch-size 2 --precision", name) for name in ("16.32", "32.32")
    ]
    assert [result(run)["flags"]["precision"] for run in runs] == ["fp16", "fp32"]
    half, full = (metrics(run)[0]["train_loss"] for run in runs)
    assert half != full and half == pytest.approx(full, rel=0.02)


def test_a_bad_picture_is_named_or_skipped_and_counted(train, capsys):
    data = messy_folder.write(Path("data"), "truncated")
    (data / "val/ant/ant_val_4.jpg").write_text("<html>")
    flags = "--imagenet-data-path data --dataloader-worker 1 --epochs 1"
    assert "cat_train_0.jpg" in refusal(capsys, train, "run", flags)
    final = result(train("run", flags, "--skip-bad-pictures"))
    assert (final["skipped_pictures"], final["val_count"]) == (2, 11)


def test_divergence_leaves_the_last_good_checkpoint(train, capsys, monkeypatch):
    monkeypatch.setattr("resnet_module.rate_factor", lambda _, step: 1 if step < 5 else 1e30)
    assert "not finite in epoch 2" in refusal(capsys, train, "run")
    assert torch.load("run/last.ckpt", weights_only=True)["step"] == 4


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--tensorboard", "pip install tensorboard"),
        ("--wandb", "pip install wandb"),
        ("--config resnet5", "no preset"),
        ("--loss-scaling 128", "train_ipu.py"),
        ("--val-resize-size 232", "--val-resize-size"),
        ("--lr-schedule cosine --lr-epoch-decay 1", "--lr-schedule step"),
        ("--batch-size 25", "lower --batch-size"),
        ("--global-batch-size 20", "--global-batch-size 20"),
        ("--norm-type group --norm-num-groups 5", "--norm-num-groups"),
        ("--evaluate run/result.json", "not a checkpoint"),
        ("--output run", "--resume"),
        ("--output run --resume --lr 1", "--lr 0.01, not 1"),
    ],
)
def test_a_mistake_gets_a_short_error(flags, cause, train, capsys, monkeypatch):
    for name in ("tensorboard", "wandb", "horovod"):
        monkeypatch.setitem(sys.modules, name, None)
    if "run" in flags:
        train("run", "--max-steps 1")
    assert cause in refusal(capsys, train, "new", flags)
    assert not Path("new").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_is_no_success(number, train, monkeypatch):
    monkeypatch.setattr(Classifier, "on_train_batch_start", lambda *_: signal.raise_signal(number))
    handlers = {each: signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)}
    with pytest.raises(SystemExit) as ended:
        train("run")
    for each in handlers.items():
        signal.signal(*each)
    assert ended.value.code == 128 + number and not Path("run/result.json").exists()


@pytest.mark.slow
def test_tensorboard_and_wandb_offline(folder):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    pytest.importorskip("wandb")
    env = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    run_python(
        SCRIPT, BASE, "--tensorboard --wandb --output run --imagenet-data-path", folder, env=env
    )
    scalars = (
        events.EventAccumulator("run/tensorboard/version_0").Reload().Scalars("Validation_accuracy")
    )
    assert [each.value for each in scalars] == pytest.approx(
        [row["top1"] for row in metrics(Path("run"))]
    )
    assert b"Validation_accuracy" in next(Path("run").glob("wandb/offline-*/*.wandb")).read_bytes()


@pytest.mark.slow
def test_three_replicas_resume_exactly_and_one_two_and_three_agree(train, folder):
    flags = [SCRIPT, BASE, "--imagenet-data-path", folder, "--precision fp32"]
    three = [*flags, "--replicas 3 --batch-size 2 --ema-decay 0.5"]
    printed = run_python(*three, "--output unbroken")
    assert printed.stdout.count("global batch 6") == 1 and "Warn" not in printed.stderr
    run_python(*three, "--max-steps 3")
    run_python(*three, "--resume")
    assert_identical(weights("runs/lightning_resnet/1/last.ckpt"), weights("unbroken/last.ckpt"))

    one = train("one", "--precision fp32 --evaluate unbroken/last.ckpt")
    torchrun(
        2, *flags, "--batch-size 16 --output two --evaluate unbroken/last.ckpt"
    )  # one gets none
    for name in ("two", "unbroken"):
        assert (result(Path(name))["val_count"], result(Path(name))["top1"]) == (
            13,
            result(one)["top1"],
        )
        assert result(Path(name))["val_loss"] == pytest.approx(result(one)["val_loss"], rel=1e-4)
    assert logged(Path("unbroken"))[0].keys() == logged(train("single"))[0].keys()
