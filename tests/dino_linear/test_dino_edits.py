"""The edits of EDITS.md, each applied as printed to a fresh copy."""

import csv
import json
from pathlib import Path

import pytest
import torch
import torchvision
from safetensors.torch import load_file
from sklearn.metrics import f1_score
from torch.optim import SGD

from image_files import Preprocessing
from support import assert_identical, load_script, metrics, refusal, result, weights, words
from support.dino import BASE, LAST, MACHINE
from support.edits import documented_edits, edited_copy
from support.shipping import torchvision_logits

script = load_script("dino_linear/train.py")
EDITS = documented_edits("dino_linear")


def predictions(run):
    with Path(run, "predictions.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_every_edit_has_a_test():
    assert [f"test_{title.lower().replace(' ', '_')}" in globals() for title in EDITS] == [True] * 6


def run_everywhere(load, flags, data, capsys):
    """Train whole and in two parts, then evaluate, predict and export without `flags`."""
    common = words(MACHINE, "--data_path", data)
    whole = load()([*common, *words(flags, "--output whole")])
    load()([*common, *words(flags, "--output run --max-steps 3")])
    load()([*common, *words("--output run --resume")])
    assert_identical(weights(f"run/{LAST}"), weights(f"whole/{LAST}"))
    again = load()([*common, *words(f"--cache_dir new --evaluate run/{LAST}")])
    assert again["val_loss"] == pytest.approx(whole["val_loss"], abs=1e-5)

    rows = predictions("run")
    capsys.readouterr()
    load("predict.py")([f"run/{LAST}", *(row["path"] for row in rows), "--device", "cpu"])
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    expected = pytest.approx([float(row["confidence"]) for row in rows], abs=1e-4)
    assert [line["probabilities"][0] for line in lines] == expected
    load("export.py")([f"run/{LAST}", "out.safetensors"])
    assert_identical(load_file("out.safetensors")["head.bias"], weights(f"run/{LAST}")["bias"])
    return whole


def test_own_flag(train, folder, capsys):
    plain = result(train("plain", "--lr 0.1"))  # fills the cache that the flag must not meet
    with edited_copy("dino_linear", EDITS["Own flag"]) as load:
        mirrored = run_everywhere(load, f"{BASE} --lr 0.1 --mirror", folder, capsys)
        flags = words(MACHINE, "--output run --resume --no-mirror --data_path", folder)
        assert "--mirror True" in refusal(capsys, load(), flags)
    assert mirrored["val_loss"] != pytest.approx(plain["val_loss"], rel=1e-4)
    assert "--mirror" in refusal(capsys, train, "other", f"--evaluate run/{LAST}")


def test_own_model(folder, capsys):
    torch.manual_seed(0)
    model = torchvision.models.resnet18()
    torch.save(model.state_dict(), "resnet18.pth")
    flags = words(MACHINE, "--image-size 32 --epochs 5 --data_path", folder)
    with edited_copy("dino_linear", EDITS["Own model"]) as load:
        assert run_everywhere(load, "--image-size 32 --epochs 2", folder, capsys)["knn_top1"] > 90

        with torch.no_grad():
            model.conv1.weight.neg_()
            torch.save(model.state_dict(), "resnet18.pth")
            model.conv1.weight.neg_()
        assert "other weights" in refusal(capsys, load(), [*flags, "--evaluate", f"run/{LAST}"])

    model.fc = torch.nn.Linear(512, 6)
    model.fc.load_state_dict(weights(f"run/{LAST}"))
    paths = [row["path"] for row in predictions("run")]
    logits = torchvision_logits(model, paths, Preprocessing.default(32, "bicubic"))
    expected = pytest.approx(logits.softmax(1).amax(1).tolist(), abs=1e-4)
    assert [float(row["confidence"]) for row in predictions("run")] == expected


def test_an_edit_to_a_models_forward_never_meets_a_stale_cache(train, passes, monkeypatch):
    class Means(torch.nn.Module):
        def forward(self, images):
            return images.mean((2, 3))

    monkeypatch.setattr(script, "create_backbone", Means)
    train("first")
    train("again")
    assert sum(passes) == 37
    Means.forward = lambda _, images: images.amax((2, 3))
    train("edited")
    assert sum(passes) == 2 * 37


def test_a_model_that_returns_a_feature_map_is_refused_by_name(train, capsys, monkeypatch):
    monkeypatch.setattr(script, "create_backbone", lambda: torch.nn.Conv2d(3, 4, 3))
    assert "create_backbone" in refusal(capsys, train, "run")


def test_own_data(train, folder, capsys):
    Path("table").mkdir()
    for split in ("train", "val"):
        lines = ["file,label"]
        for path in sorted((folder / split).glob("*/*")):
            Path("table", path.name).write_bytes(path.read_bytes())
            lines.append(f"{path.name},{path.parent.name}")
        Path("table", f"{split}.csv").write_text("\n".join(lines))
    with edited_copy("dino_linear", EDITS["Own data"]) as load:
        assert run_everywhere(load, BASE, "table", capsys)["val_count"] == 13
    assert_identical(weights(f"run/{LAST}"), weights(train("folders") / LAST))


def test_own_optimizer(train, folder, capsys):
    with edited_copy("dino_linear", EDITS["Own optimizer"]) as load:
        assert run_everywhere(load, BASE, folder, capsys)["top1"] == 100
    saved = torch.load(f"run/{LAST}", weights_only=True)
    assert "exp_avg" in saved["optimizer"]["state"][0]
    assert "that one is AdamW" in refusal(capsys, train, "run", "--resume --epochs 5")


def test_an_edit_to_the_optimizer_in_mid_run_or_a_scheduler_is_refused(train, capsys, monkeypatch):
    def with_scheduler(head, create=script.create_optimizer):
        return torch.optim.lr_scheduler.StepLR(create(head), 1).optimizer

    train("run", "--lr 0.1 --max-steps 1")
    monkeypatch.setattr(script, "create_optimizer", with_scheduler)
    assert "learning_rate" in refusal(capsys, train, "other")
    monkeypatch.setattr(
        script, "create_optimizer", lambda head: SGD(head.parameters(), momentum=0.5)
    )
    assert "momentum has changed" in refusal(capsys, train, "run", "--resume")


def test_own_loss(train, folder, capsys):
    flags = "--lr 0.3 --epochs 20"
    with edited_copy("dino_linear", EDITS["Own loss"]) as load:
        smoothed = run_everywhere(load, f"{BASE} {flags}", folder, capsys)
    target = torch.tensor([0.9 + 0.1 / 6, *[0.1 / 6] * 5])
    entropy = -(target * target.log()).sum()  # the least that the smoothed loss can be
    plain = metrics(train("plain", flags))[-1]["train_loss"]
    assert plain < entropy < metrics(Path("run"))[-1]["train_loss"] and smoothed["top1"] == 100


def test_a_mean_loss_is_refused_by_name(train, capsys, monkeypatch):
    monkeypatch.setattr(script, "compute_losses", torch.nn.functional.cross_entropy)
    assert "compute_losses" in refusal(capsys, train, "run")


def test_own_metric(train, folder):
    with edited_copy("dino_linear", EDITS["Own metric"]) as load:
        final = load()(words(BASE, "--lr 0.003 --epochs 1 --output run --data_path", folder))
    labels, answers = ([row[key] for row in predictions("run")] for key in ("label", "prediction"))
    assert 0 < final["macro_f1"] < 1
    assert final["macro_f1"] == pytest.approx(f1_score(labels, answers, average="macro"))
