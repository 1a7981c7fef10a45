"""The README's "Make it yours" edits, each applied as printed to a fresh copy."""

import csv
import json
from pathlib import Path

import pytest
import torch
import torchvision
from sklearn.metrics import f1_score

from image_folder import Preprocessing
from support import assert_identical, load_script, metrics, refusal, weights, words
from support.dino import BASE, LAST, MACHINE
from support.edits import edited_copy, readme_edits
from support.shipping import torchvision_logits

EDITS = readme_edits("dino_linear")


def predictions(run):
    with Path(run, "predictions.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_every_edit_has_a_test():
    assert list(EDITS) == ["Own model", "Own data", "Own optimizer", "Own loss", "Own metric"]


def test_own_model(folder, capsys):
    torch.manual_seed(0)
    model = torchvision.models.resnet18()
    torch.save(model.state_dict(), "resnet18.pth")
    flags = words(MACHINE, "--image-size 32 --epochs 5 --data_path", folder)
    with edited_copy("dino_linear", EDITS["Own model"]) as load:
        assert load()([*flags, "--output", "run"])["knn_top1"] > 90
        capsys.readouterr()
        load("predict.py")(words(f"run/{LAST} --device cpu", folder / "val"))
        lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]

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
    assert [line["probabilities"][0] for line in lines] == expected


def test_an_edit_to_a_models_forward_never_meets_a_stale_cache(train, passes, monkeypatch):
    class Means(torch.nn.Module):
        def forward(self, images):
            return images.mean((2, 3))

    monkeypatch.setattr("dino_source.create_backbone", Means)
    train("first")
    train("again")
    assert sum(passes) == 37
    Means.forward = lambda _, images: images.amax((2, 3))
    train("edited")
    assert sum(passes) == 2 * 37


def test_a_model_that_returns_a_feature_map_is_refused_by_name(train, capsys, monkeypatch):
    monkeypatch.setattr("dino_source.create_backbone", lambda: torch.nn.Conv2d(3, 4, 3))
    assert "create_backbone" in refusal(capsys, train, "run")


def test_own_data(train, folder):
    Path("table").mkdir()
    for split in ("train", "val"):
        lines = ["file,label"]
        for path in sorted((folder / split).glob("*/*")):
            Path("table", path.name).write_bytes(path.read_bytes())
            lines.append(f"{path.name},{path.parent.name}")
        Path("table", f"{split}.csv").write_text("\n".join(lines))
    with edited_copy("dino_linear", EDITS["Own data"]) as load:
        load()(words(BASE, "--data_path table --output run"))
        again = load()(words(MACHINE, f"--data_path table --evaluate run/{LAST}"))
    assert_identical(weights(f"run/{LAST}"), weights(train("folders") / LAST))
    assert again["val_count"] == 13


def test_own_optimizer(train, folder, capsys):
    flags = words(BASE, "--data_path", folder, "--output")
    with edited_copy("dino_linear", EDITS["Own optimizer"]) as load:
        whole = load()([*flags, "whole"])
        load()([*flags, *words("run --max-steps 7")])
        load()([*flags, *words("run --resume")])
    assert_identical(weights(f"run/{LAST}"), weights(f"whole/{LAST}"))
    saved = torch.load(f"run/{LAST}", weights_only=True)["progress"]
    assert "exp_avg" in saved["optimizer"]["state"][0] and whole["top1"] == 100
    assert len({loss for loss, *_ in saved["choice"]["held_out"]}) == 8
    assert "create_optimizer gives SGD, not AdamW" in refusal(capsys, train, "run", "--resume")


def test_own_loss(train, folder):
    flags = "--lr 0.3 --epochs 20"
    with edited_copy("dino_linear", EDITS["Own loss"]) as load:
        smoothed = load()(words(BASE, flags, "--output run --data_path", folder))
    target = torch.tensor([0.9 + 0.1 / 6, *[0.1 / 6] * 5])
    entropy = -(target * target.log()).sum()  # the least that the smoothed loss can be
    plain = metrics(train("plain", flags))[-1]["train_loss"]
    assert plain < entropy < metrics(Path("run"))[-1]["train_loss"] and smoothed["top1"] == 100


def test_a_mean_loss_is_refused_by_name(train, capsys, monkeypatch):
    script = load_script("dino_linear/train.py")
    monkeypatch.setattr(script, "compute_losses", torch.nn.functional.cross_entropy)
    assert "compute_losses" in refusal(capsys, train, "run")


def test_own_metric(train, folder):
    with edited_copy("dino_linear", EDITS["Own metric"]) as load:
        final = load()(words(BASE, "--lr 0.003 --epochs 1 --output run --data_path", folder))
    labels, answers = ([row[key] for row in predictions("run")] for key in ("label", "prediction"))
    assert 0 < final["macro_f1"] < 1
    assert final["macro_f1"] == pytest.approx(f1_score(labels, answers, average="macro"))
