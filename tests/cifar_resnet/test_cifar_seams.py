"""The README's edits as printed, and the other first edits that people make."""

from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import confusion_matrix
from torch import nn
from torch.optim import Adafactor
from torchvision.models import VisionTransformer

from cifar_batches import EpochBatches, normalise
from cifar_checkpoint import restore_model
from cifar_files import load_cifar
from support import assert_identical, load_script, metrics, refusal, words
from support.edits import edited_copy, readme_edits

script = load_script("cifar_resnet/train.py")
EDITS = readme_edits("cifar_resnet")


@pytest.fixture
def job(cifar):
    def flags(*more):
        base = "--recipe quick --epochs 2 --batch-size 12 --device cpu --precision fp32 --data-dir"
        return words(base, cifar, *more)

    return flags


def saved(result):
    return torch.load(result["checkpoint"], weights_only=True)


def train_resume_and_evaluate(main, job, *flags):
    """Whatever the edit, a resume is exact and --evaluate gives the run's score."""
    whole = main(job(*flags, "--output whole"))
    main(job(*flags, "--output parts --max-steps 3"))
    resumed = main(job(*flags, "--output parts --resume"))
    assert_identical(saved(resumed)["state_dict"], saved(whole)["state_dict"])
    again = main(job(*flags, "--evaluate", Path(whole["checkpoint"])))
    assert again["val_loss"] == whole["val_loss"]
    return whole


def test_the_readme_has_the_five_edits():
    assert list(EDITS) == [f"Own {x}" for x in ("model", "data", "optimizer", "loss", "metric")]


def test_own_model(job, capsys):
    with edited_copy("cifar_resnet", EDITS["Own model"]) as load:
        final = train_resume_and_evaluate(load(), job, "--recipe standard --epochs 8 --lr 0.02")
    assert saved(final)["layers"]["Dropout"] == 1 and final["top1"] > 50
    assert "cannot take 24 px" in capsys.readouterr().out


def test_own_data(job, folder):
    with edited_copy("cifar_resnet", EDITS["Own data"]) as load:
        final = train_resume_and_evaluate(load(), job, "--batch-size 6 --data-dir", folder)
    assert saved(final)["classes"] == sorted(path.name for path in (folder / "train").iterdir())
    assert (saved(final)["train_count"], final["val_count"]) == (24, 13)


def test_own_optimizer(job, capsys):
    with edited_copy("cifar_resnet", EDITS["Own optimizer"]) as load:
        final = train_resume_and_evaluate(load(), job)
    optimizer = saved(final)["optimizer"]
    *_, head = optimizer["state"].values()
    assert head["step"] == 10 and head["exp_avg"].any()
    assert [row["lr"] for row in metrics(Path("whole"))] == pytest.approx([0.0018, 0.0003])
    assert optimizer["param_groups"][0]["lr"] == pytest.approx(0.0003)
    assert "create_optimizer" in refusal(capsys, script.main, job("--output parts --resume"))


def test_own_loss(job, cifar):
    with edited_copy("cifar_resnet", EDITS["Own loss"]) as load:
        final = load()(job("--batch-size 60 --epochs 1 --lr 0 --output run"))
    (data,) = load_cifar(cifar, "train")
    flipped, _ = EpochBatches(data, script.parse_args(job()), epoch=1).load(torch.arange(60))
    logits = restore_model(saved(final)).train()(flipped)
    right = logits.softmax(1)[torch.arange(60), data.labels]
    focal = -((1 - right) ** 2 * right.log()).mean()
    assert metrics(Path("run"))[0]["train_loss"] == pytest.approx(focal.item(), rel=1e-4)


def test_own_metric(job, cifar, capsys):
    with edited_copy("cifar_resnet", EDITS["Own metric"]) as load:
        final = load()(job("--max-steps 2"))
    (test,) = load_cifar(cifar, "test")
    predictions = restore_model(saved(final)).eval()(normalise(test.images)).argmax(1)
    expected = confusion_matrix(test.labels, predictions, labels=range(10))
    assert str(torch.tensor(expected)) in capsys.readouterr().out


class Viewing(nn.Module):
    def __init__(self, activation=nn.ReLU):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 32, 8, stride=8), activation())
        self.head = nn.Linear(32 * 4 * 4, 10)

    def forward(self, images):
        return self.head(self.features(images).view(len(images), -1))


def test_a_model_that_cannot_take_channels_last_trains_and_a_changed_one_is_refused(
    job, monkeypatch, capsys
):
    monkeypatch.setattr(script, "create_model", lambda *_: Viewing())
    assert train_resume_and_evaluate(script.main, job, "--epochs 6 --lr 0.05")["top1"] > 50
    monkeypatch.setattr(script, "create_model", lambda *_: Viewing(nn.GELU))
    flags = job("--epochs 6 --lr 0.05 --output whole --resume")
    assert "create_model's model differs" in refusal(capsys, script.main, flags)


def test_an_optimizer_with_two_kinds_of_state_resumes(job, monkeypatch):
    monkeypatch.setattr(script, "create_optimizer", lambda model, _: Adafactor(model.parameters()))
    assert saved(train_resume_and_evaluate(script.main, job))["optimizer_class"] == "Adafactor"


def test_a_convolution_that_starts_at_zero_trains(job, monkeypatch):
    model = Viewing(nn.Identity)
    nn.init.zeros_(model.features[0].weight)
    monkeypatch.setattr(script, "create_model", lambda *_: model)
    weight = saved(script.main(job("--lr 0.02")))["state_dict"]["features.0.weight"]
    assert weight.any() and weight.isfinite().all()


def test_a_failed_validation_does_not_cost_the_epoch(job, monkeypatch, capsys):
    whole = script.main(job("--output whole"))
    with monkeypatch.context() as patch:
        patch.setattr(script, "validate", Mock(side_effect=MemoryError))
        assert "out of memory" in refusal(capsys, script.main, job("--output run"))
    resumed = script.main(job("--output run --resume"))
    assert "at step 5" in capsys.readouterr().out
    assert_identical(saved(resumed)["state_dict"], saved(whole)["state_dict"])


def test_every_parameter_of_a_vit_trains(job, monkeypatch):
    monkeypatch.setattr(script, "create_model", lambda *_: VisionTransformer(32, 8, 1, 2, 8, 8))
    start, end = (saved(script.main(job("--lr", lr)))["state_dict"] for lr in (0, 0.02))
    assert [name for name in start if torch.equal(start[name], end[name])] == []


@pytest.mark.parametrize(
    ("seam", "edit", "cause"),
    [
        ("create_optimizer", lambda model, _: torch.optim.SGD(model.head.parameters()), "stages.0"),
        ("compute_loss", lambda x, y, args: F.cross_entropy(x, y, reduction="sum"), "mean"),
        ("compute_loss", lambda x, y, args: F.cross_entropy(x, y, reduction="none"), "one number"),
        ("create_model", lambda *_: nn.Linear(5, 10), "[2, 3, 32, 32]"),
        ("create_model", lambda *_: nn.Sequential(nn.Flatten(), nn.Linear(3072, 3)), "10 classes"),
        ("create_datasets", lambda _: ([], []), "as_split"),
    ],
)
def test_an_edit_that_cannot_work_names_its_seam(seam, edit, cause, job, monkeypatch, capsys):
    monkeypatch.setattr(script, seam, edit)
    message = refusal(capsys, script.main, job("--output run"))
    assert seam in message and cause in message
    assert not list(Path("run").glob("*.pt"))


def test_minimal_py_stands_alone_and_learns(cifar, capsys):
    minimal = load_script("cifar_resnet/minimal.py")
    top1 = minimal.main(words("--epochs 8 --batch-size 12 --data-dir", cifar))["top1"]
    assert capsys.readouterr().out.endswith(f"top-1 {top1:.2f}%\n") and top1 > 60
    (test,) = load_cifar(cifar, "test")
    assert_identical(minimal.load_cifar10(cifar, train=False), test[:2])
