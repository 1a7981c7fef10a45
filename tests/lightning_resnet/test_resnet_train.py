import math
import multiprocessing
import shutil
import signal
import sys
import time
import warnings
from pathlib import Path

import pytest
import torch
import torchvision

from image_folder import DataWait
from resnet_data import Samples
from resnet_module import Classifier
from support import (
    assert_identical,
    load_script,
    messy_folder,
    metrics,
    refusal,
    result,
    run_python,
    untimed_metrics,
    weights,
    words,
)
from support.resnet import BASE, EVERYTHING, MACHINE, SCRIPT, logged, script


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
        "batch_loss",
    }
    for name in ("train_loss", "train_top1", "val_loss", "lr"):
        values = [float(row[name]) for row in logged(run) if row[name]]
        assert values == pytest.approx([row[name] for row in metrics(run)]), name

    again = script.main(words(MACHINE, "--evaluate run/last.ckpt --imagenet-data-path", folder))
    assert again["val_loss"] == pytest.approx(result(run)["val_loss"], rel=1e-4)
    module = Classifier.load_from_checkpoint(run / "last.ckpt", map_location="cpu")
    assert module.hparams.classes == list(messy_folder.CLASSES)
    assert module(torch.zeros(2, 3, 24, 24)).shape == (2, 6)


def test_the_weights_load_into_torchvision(train):
    run = train("run", "--width 64 --stem standard --max-steps 1")
    module = Classifier.load_from_checkpoint(run / "last.ckpt", map_location="cpu").eval()
    safetensors = pytest.importorskip("safetensors.torch")
    load_script("lightning_resnet/export.py").main(["run/last.ckpt", "model.safetensors"])
    theirs = torchvision.models.resnet18(num_classes=6).eval()
    theirs.load_state_dict(safetensors.load_file("model.safetensors"))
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
    for passes in (1, 2):
        rates.clear()
        batch = ["--batch-size", 8 // passes, "--gradient-accumulation", passes]
        train(f"run{passes}", flags, "--epochs 3 --validation-mode none", *batch)
        assert rates == pytest.approx([0.01 * formula(step / 3) for step in range(9)])


def test_the_logged_learning_rate_is_the_optimizers_own(train, rates, monkeypatch):
    monkeypatch.setattr(Classifier, "lr_scheduler_step", lambda *_: None)  # a stuck scheduler
    assert [row["lr"] for row in metrics(train("run"))] == rates[:2] == [0.01, 0.01]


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
def test_stopping_and_resuming_equals_the_uninterrupted_run(flags, stops, train, rates):
    flags += " --epochs 4 --gradient-accumulation 2"
    whole, expected_rates = train("whole", flags), rates.copy()
    rates.clear()
    for index, stop in enumerate([*stops, 99]):
        resumed = train("run", flags, "--max-steps", stop, "--resume" * (index > 0))
    assert rates == expected_rates
    ours, theirs = (torch.load(run / "last.ckpt", weights_only=True) for run in (resumed, whole))
    for key in ("state_dict", "current_model_state")[: 1 + ("ema" in flags)]:
        assert_identical(ours[key], theirs[key])
    assert untimed_metrics(resumed) == untimed_metrics(whole)
    assert result(resumed)["val_loss"] == result(whole)["val_loss"]
    assert ("train_top1" in metrics(resumed)[0]) == ("mixup" not in flags)


def test_the_ema_is_what_is_saved_and_scored(train):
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


@pytest.mark.parametrize(("decay", "warned"), [(0.99997, True), (0.04, False)])
def test_an_ema_that_remembers_the_start_gets_a_warning(decay, warned, train, capsys):
    train("run", "--max-steps 2 --ema-decay", decay)
    assert ("untrained weights; lower --ema-decay" in capsys.readouterr().out) == warned


def test_the_workers_last_for_the_whole_run_and_change_nothing(train, monkeypatch):
    workers = []

    def note(_):
        workers.append({each.pid for each in multiprocessing.active_children()})

    before = set(multiprocessing.active_children())
    alone = train("alone", "--trivial-augment")
    monkeypatch.setattr(Classifier, "on_train_epoch_end", note)
    run = train("run", "--trivial-augment --dataloader-worker 1")
    assert workers[0] == workers[1] and len(workers[0]) == len(before) + 2
    assert not any(each.is_alive() for each in set(multiprocessing.active_children()) - before)
    assert_identical(weights(run / "last.ckpt"), weights(alone / "last.ckpt"))


def test_a_killed_worker_gets_a_short_error(train, monkeypatch, capsys):
    monkeypatch.setattr(Samples, "__getitem__", lambda *_: signal.raise_signal(signal.SIGKILL))
    assert "worker was killed" in refusal(capsys, train, "run", "--dataloader-worker 1")


def test_a_slow_loader_is_mentioned_once(train, monkeypatch, capsys):
    load = Samples.__getitem__
    monkeypatch.setattr(Samples, "__getitem__", lambda *key: time.sleep(0.02) or load(*key))
    monkeypatch.setattr(DataWait, "MIN_SECONDS", 0.1)
    train("run", "--validation-mode none")
    assert capsys.readouterr().out.count("waiting for data. Raise --dataloader-worker") == 1


@pytest.mark.slow
def test_a_compiled_model_trains_as_an_eager_one(train):
    graphs = []

    def backend(graph, _):  # Inductor would take a minute
        graphs.append(graph)
        return graph

    flags = "--max-steps 2 --validation-mode none --ema-decay 0.5"
    with torch.compiler.set_stance(force_backend=backend):
        compiled = train("compiled", flags, "--compile")
    assert len(graphs) == 1
    eager = train("eager", flags)
    torch.testing.assert_close(weights(compiled / "last.ckpt"), weights(eager / "last.ckpt"))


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
    (optimizer,) = torch.load(runs[0] / "last.ckpt", weights_only=True)["optimizer_states"]
    assert optimizer["param_groups"][0]["fused"] is None  # False would slow a GPU down


def test_a_bad_image_is_named_or_skipped_and_counted(train, capsys):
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
        ("--width 1000000", "out of memory"),
        ("--evaluate run/result.json", "not a checkpoint"),
        ("--output run", "--resume"),
        ("--output run --resume --lr 1", "--lr 0.01, not 1"),
    ],
)
def test_a_mistake_gets_a_short_error(flags, cause, train, stopped_run, capsys, monkeypatch):
    for name in ("tensorboard", "wandb", "horovod"):
        monkeypatch.setitem(sys.modules, name, None)
    shutil.copytree(stopped_run, "run")
    assert cause in refusal(capsys, train, "new", flags)
    assert not Path("new").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_is_no_success(number, train, monkeypatch):
    monkeypatch.setattr(Classifier, "on_train_batch_start", lambda *_: signal.raise_signal(number))
    handler = signal.getsignal(number)
    with pytest.raises(SystemExit) as ended:
        train("run")
    assert signal.getsignal(number) == handler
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
