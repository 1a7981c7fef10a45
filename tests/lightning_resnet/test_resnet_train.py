import math
import multiprocessing
import shutil
import signal
import sys
import warnings
from argparse import Namespace
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import torchvision

from support import (
    assert_identical,
    load_script,
    messy_folder,
    metrics,
    refusal,
    result,
    weights,
    words,
)
from support.resnet import BASE, MACHINE, Classifier, data, flags, logged, resnet_module, script


def test_a_run_learns_without_a_warning_and_its_checkpoint_stands_alone(train, folder, capsys):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run = train("run", "--epochs 8 --lr 0.02")
    assert [str(each.message) for each in caught] == []
    assert capsys.readouterr().err == ""
    assert result(run)["top1"] == metrics(run)[-1]["top1"] > 45
    for name in ("Step elapsed time", "Epoch_elapsed_time", "Validation_accuracy", "batch_loss"):
        assert len(logged(run, name)) == 8, name
    for name in ("train_loss", "train_top1", "val_loss", "lr"):
        expected = {row["step"]: row[name] for row in metrics(run)}
        assert logged(run, name) == pytest.approx(expected), name

    again = script.main(words(MACHINE, "--evaluate run/last.ckpt --imagenet-data-path", folder))
    assert again["val_loss"] == pytest.approx(result(run)["val_loss"], rel=1e-4)
    module = Classifier.load_from_checkpoint(run / "last.ckpt", map_location="cpu")
    assert module.hparams.classes == list(messy_folder.CLASSES)
    assert module(torch.zeros(2, 3, 24, 24)).shape == (2, 6)


def test_the_weights_load_into_torchvision(train):
    run = train("run", "--width 64 --stem standard --max-steps 1 --validation-mode none")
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
    train(
        "run", flags, "--epochs 3 --validation-mode none --batch-size 4 --gradient-accumulation 2"
    )
    assert rates == pytest.approx([0.01 * formula(step / 3) for step in range(9)])


def test_more_epochs_stretch_the_schedule_from_the_next_step(train, rates):
    train("run", "--epochs 1")
    train("run", "--epochs 2 --resume")
    cosine = [0.01 * (1 + math.cos(math.pi * step / 8)) / 2 for step in range(4, 8)]
    assert rates[4:] == pytest.approx(cosine)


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


@pytest.mark.parametrize(("flags", "decay"), [("", 2 / 11), ("--no-ema-warmup", 0.75)])
def test_the_ema_is_what_is_saved_and_scored(flags, decay, train, stopped_run):
    first = weights(stopped_run / "last.ckpt")["model.fc.weight"]
    second = weights(train("second", "--max-steps 2") / "last.ckpt")["model.fc.weight"]
    run = train("run", "--max-steps 2 --ema-decay 0.75 --validation-mode after", flags)
    torch.testing.assert_close(
        weights(run / "last.ckpt")["model.fc.weight"], decay * first + (1 - decay) * second
    )
    assert "top1" not in metrics(run)[0]
    assert (
        result(train("again", "--evaluate", run / "last.ckpt"))["val_loss"]
        == result(run)["val_loss"]
    )


def test_the_workers_last_for_the_whole_run_and_change_nothing(train, whole_run, monkeypatch):
    workers = []

    def note(_):
        workers.append({each.pid for each in multiprocessing.active_children()})

    before = set(multiprocessing.active_children())
    monkeypatch.setattr(Classifier, "on_train_epoch_end", note)
    run = train("run", "--dataloader-worker 1")
    assert workers[0] == workers[1] and len(workers[0]) == len(before) + 2
    assert not any(each.is_alive() for each in set(multiprocessing.active_children()) - before)
    assert_identical(weights(run / "last.ckpt"), weights(whole_run / "last.ckpt"))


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


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--tensorboard", "pip install tensorboard"),
        ("--wandb", "pip install wandb"),
        ("--config resnet5", "no preset"),
        ("--replicas 2", "command line"),
        ("--width 8", "--width must be 16 or more"),
        ("--batch-size 1 --image-size 16", "raise --batch-size"),
        ("--val-resize-size 232", "--val-resize-size"),
        ("--lr-schedule cosine --lr-epoch-decay 1", "--lr-schedule step"),
        ("--batch-size 25", "lower --batch-size"),
        ("--global-batch-size 20", "--global-batch-size 20"),
        ("--norm-type group --norm-num-groups 5", "--norm-num-groups"),
        ("--data cifar", "none of cifar10"),
        ("--scale 0.9 0.5", "--scale"),
        ("--split test", "--evaluate"),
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


def test_ctrl_c_is_no_success(train, monkeypatch):
    number = signal.SIGINT
    monkeypatch.setattr(Classifier, "on_train_batch_start", lambda *_: signal.raise_signal(number))
    handler = signal.getsignal(number)
    with pytest.raises(SystemExit, match="130"):
        train("run")
    assert signal.getsignal(number) == handler and not Path("run/result.json").exists()


def test_running_out_of_memory_gets_a_short_error(train, capsys):
    assert "out of memory" in refusal(capsys, train, "run", "--width 1000000")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_clipping_bounds_the_true_gradient(precision, train, monkeypatch):
    """Plain SGD moves the weights by the rate times the gradient."""
    monkeypatch.setattr(
        torch.amp.GradScaler.__init__, "__defaults__", ("cpu", 64.0, 2.0, 0.5, 9, True)
    )
    flags = "--max-steps 1 --batch-size 2 --momentum 0 --weight-decay 0 --validation-mode none"
    start = weights(train("start", flags, "--lr 0") / "last.ckpt")
    run = train("run", flags, "--lr 1 --clip-grad 0.25 --precision", precision)
    moved = weights(run / "last.ckpt")
    steps = [
        (moved[key] - start[key]).flatten() for key in start if key.endswith(("weight", "bias"))
    ]
    assert torch.cat(steps).norm().item() == pytest.approx(0.25, rel=1e-3)


def test_validation_is_in_fp32_whatever_the_training_is(train):
    run = train("run", "--max-steps 1 --batch-size 2 --precision fp16")
    again = train("again", "--batch-size 2 --evaluate", run)
    assert result(run)["val_loss"] == result(again)["val_loss"]


def test_several_gpus_without_nccl_use_gloo(folder, monkeypatch):
    args = flags.parse_args(words(BASE, "--replicas 2 --data", folder))
    on_gpus = Namespace(**{**vars(args), "device": "cuda", "output": Path("run")})
    monkeypatch.setattr(script.pl, "Trainer", lambda strategy, **_: strategy.process_group_backend)
    for has_nccl, backend in ((True, "nccl"), (False, "gloo")):
        monkeypatch.setattr(torch.distributed, "is_nccl_available", Mock(return_value=has_nccl))
        assert script.build_trainer(on_gpus, data.DataModule(args), None, None) == backend


def test_a_frozen_layer_stays_frozen(train, monkeypatch):
    create_model = resnet_module.create_model

    def with_frozen_norm(*arguments):
        model = create_model(*arguments)
        model.bn1.eval()
        return model

    monkeypatch.setattr(resnet_module, "create_model", with_frozen_norm)
    saved = weights(train("run") / "last.ckpt")
    counts = [saved[f"model.{name}.num_batches_tracked"] for name in ("bn1", "layer1.0.bn1")]
    assert counts == [0, 8]


@pytest.mark.parametrize(
    ("flags", "change"),
    [
        ("--hflip 0", lambda images: images),
        ("--hflip 1", lambda images: images.flip(3)),
    ],
    ids=["never", "always"],
)
def test_hflip_and_scale_reach_the_model(flags, change, train, monkeypatch):
    """A crop of all the area, of square images of the model's size, is the image itself."""
    image = torch.randint(256, (3, 24, 24), dtype=torch.uint8, generator=torch.Generator())
    for path in (Path("data", name, f"{n}.png") for name in "ab" for n in range(3)):
        path.parent.mkdir(parents=True, exist_ok=True)
        torchvision.transforms.functional.to_pil_image(image).save(path)
    seen = []
    monkeypatch.setattr(Classifier, "on_train_batch_start", lambda _, b, __: seen.append(b[0]))
    train("run", flags, "--data data --scale 1 1 --epochs 1 --validation-mode none")
    normalise = torchvision.transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    torch.testing.assert_close(seen[0], change(normalise(image / 255).expand(6, -1, -1, -1)))
