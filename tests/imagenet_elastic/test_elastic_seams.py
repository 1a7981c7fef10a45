"""The README's edits as printed, and the other first edits that people make."""

import random
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from sklearn.metrics import f1_score
from torch import nn
from torch.utils.data import ChainDataset, Dataset, TensorDataset, random_split

from elastic_datasets import read_image_folder
from support import assert_identical, metrics, refusal, result, weights, words
from support.edits import edited_copy, readme_edits
from support.elastic import CPU, LAST, predict, predictions, saved, script

EDITS = readme_edits("imagenet_elastic")
LEARN = "--epochs 12 -b 12 --lr-schedule cosine"


@pytest.fixture
def train_resume_and_evaluate(train, folder):
    """Whatever the edit, a resume is exact and --evaluate gives the run's score."""

    def run(*flags, main=script.main):
        whole = train("whole", *flags, main=main)
        train("parts", *flags, "--max-steps 3 -j 1", main=main)
        assert_identical(weights(train("parts", *flags, main=main) / LAST), weights(whole / LAST))
        again = main(words(folder, CPU, "--evaluate", whole / LAST))
        assert again["val_loss"] == pytest.approx(result(whole)["val_loss"], rel=1e-5)
        return whole

    return run


def assert_predicts_as_it_validated(run, folder, capsys, main):
    lines = predict(capsys, run / LAST, folder / "val", main=main)
    validated = {row["path"]: float(row["confidence"]) for row in predictions(run)}
    predicted = {line["path"]: line["probabilities"][0] for line in lines}
    assert predicted == pytest.approx(validated, abs=1e-4)


def test_the_readme_has_the_five_edits():
    assert list(EDITS) == [f"Own {x}" for x in ("model", "data", "optimizer", "loss", "metric")]


def test_own_model(train_resume_and_evaluate, folder, capsys):
    with edited_copy("imagenet_elastic", EDITS["Own model"]) as load:
        run = train_resume_and_evaluate(LEARN, main=load())
        assert_predicts_as_it_validated(run, folder, capsys, load("predict.py"))
        load("export.py")(words(run / LAST, "model.safetensors"))
    assert saved(run)["layers"]["Conv2d"] == 2 and result(run)["top1"] > 60
    exported = safetensors.torch.load_file("model.safetensors")
    assert_identical(exported, dict(weights(run / LAST)))


def test_own_data(tiny, train_resume_and_evaluate, folder, capsys):
    with edited_copy("imagenet_elastic", EDITS["Own data"]) as load:
        run = train_resume_and_evaluate(LEARN, main=load())
        assert_predicts_as_it_validated(run, folder, capsys, load("predict.py"))
    assert saved(run)["own_input_shape"] == [3, 32, 32] and result(run)["top1"] > 50


def test_own_optimizer(tiny, train, train_resume_and_evaluate, capsys):
    with edited_copy("imagenet_elastic", EDITS["Own optimizer"]) as load:
        run = train_resume_and_evaluate("--lr-schedule cosine", main=load())
    optimizer = saved(run)["optimizer"]
    assert optimizer["state"][0]["step"] == 10 and optimizer["state"][0]["square_avg"].any()
    rates = [0.001 * (1 + np.cos(np.pi * step / 10)) / 2 for step in (4, 9)]
    assert [row["lr"] for row in metrics(run)] == pytest.approx(rates)
    assert optimizer["param_groups"][0]["lr"] == pytest.approx(rates[1])
    assert "create_optimizer" in refusal(capsys, train, "parts")


def test_own_loss(tiny, train):
    seen = []
    with edited_copy("imagenet_elastic", EDITS["Own loss"]) as load:
        main = load()
        hook = nn.modules.module.register_module_forward_hook(
            lambda layer, _, out: seen.append(out) if layer.training else None
        )
        with hook:
            run = train("run", "-b 24 --epochs 1", main=main)
    order = np.random.default_rng([0, 1]).permutation(24)
    right = seen[-1].softmax(1)[torch.arange(24), order // 4]  # each class has four images
    focal = -((1 - right) ** 2 * right.log()).mean()
    assert metrics(run)[0]["train_loss"] == pytest.approx(focal.item(), rel=1e-4)


def test_own_metric(tiny, train):
    with edited_copy("imagenet_elastic", EDITS["Own metric"]) as load:
        run = train("run", "--epochs 4", main=load())
    labels, answers = zip(*((row["label"], row["prediction"]) for row in predictions(run)))
    assert 0 < result(run)["macro_f1"] == pytest.approx(f1_score(labels, answers, average="macro"))


class Noisy(Dataset):
    """Grey images whose brightness gives the class, augmented by all three usual generators."""

    def __len__(self):
        return 22

    def __getitem__(self, index):
        noise = torch.randn(1, 6, 10) + np.random.normal(0, 0.1) + random.gauss(0, 0.1)
        return index % 2 + 0.3 * noise.double(), np.int64(index % 2)


class Viewing(nn.Module):
    def __init__(self, activation=nn.ReLU):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(1, 4, 2, stride=2), activation())
        self.head = nn.Linear(60, 2)

    def forward(self, images):
        return self.head(self.features(images).view(len(images), -1))


def test_any_dataset_and_a_model_that_cannot_take_channels_last(
    train, train_resume_and_evaluate, folder, monkeypatch, capsys
):
    monkeypatch.setattr(script, "create_datasets", lambda _: (Noisy(), Noisy(), ["dark", "light"]))
    monkeypatch.setattr(script, "create_model", lambda *_: Viewing())
    run = train_resume_and_evaluate("--epochs 4 --lr 0.03 --balance-classes")
    assert result(run)["top1"] == 100
    assert [row["path"] for row in predictions(run)] == [str(index) for index in range(22)]
    assert "square RGB" in refusal(capsys, predict, capsys, run / LAST, folder)
    monkeypatch.setattr(script, "create_model", lambda *_: Viewing(nn.GELU))
    assert "create_model's model differs" in refusal(capsys, train, "whole", "--epochs 4")


def test_floats_reach_the_model_unchanged_and_new_labels_stop_a_resume(
    tiny, train, monkeypatch, capsys
):
    data = TensorDataset(torch.randn(6, 3, 8, 8), torch.tensor([0, 1] * 3))
    monkeypatch.setattr(script, "create_datasets", lambda _: (data, data, "ab"))
    run = train("run", "--max-steps 1")
    model = script.build_arch(script.parse_args(words("data --image-size 8")), 2)
    model.load_state_dict(weights(run / LAST))
    loss = F.cross_entropy(model.eval()(data.tensors[0]), data.tensors[1])
    assert result(run)["val_loss"] == pytest.approx(loss.item(), rel=1e-5)
    data.tensors[1][0] = 1
    assert "labels of the training data have changed" in refusal(capsys, train, "run")


def test_a_random_part_of_the_folder_is_the_same_on_every_start(
    tiny, train_resume_and_evaluate, monkeypatch
):
    def create_datasets(args):
        train, val, classes = read_image_folder(args)
        return train and random_split(train, [0.75, 0.25])[0], val, classes

    monkeypatch.setattr(script, "create_datasets", create_datasets)
    assert saved(train_resume_and_evaluate())["settings"]["train_count"] == 18


def pairs(*samples):
    return lambda _: (list(samples), list(samples), ["a", "b"])


IMAGE = torch.zeros(3, 8, 8)


@pytest.mark.parametrize(
    ("seam", "edit", "cause"),
    [
        ("create_optimizer", lambda model, _: torch.optim.SGD(model[9].parameters()), "0.weight"),
        ("create_optimizer", lambda model, _: torch.optim.LBFGS(model.parameters()), "LBFGS"),
        ("compute_loss", lambda x, y, args: F.cross_entropy(x, y, reduction="sum"), "mean"),
        ("create_model", lambda *_: nn.Linear(5, 6), "[2, 3, 32, 32]"),
        ("create_model", lambda *_: nn.Sequential(nn.Flatten(), nn.Linear(3072, 3)), "6 classes"),
        ("create_datasets", lambda _: ([], []), "class names"),
        ("create_datasets", lambda _: (ChainDataset([]), ChainDataset([]), "ab"), "map-style"),
        ("create_datasets", pairs({"image": IMAGE}), "pairs"),
        ("create_datasets", pairs((IMAGE.numpy(), 0)), "ToTensor"),
        ("create_datasets", pairs((IMAGE, "a")), "one integer"),
        ("create_datasets", pairs((IMAGE, 0), (IMAGE, 2)), "label 2, of 2 classes"),
        ("create_datasets", pairs((IMAGE, 0), (IMAGE[:, :7], 1)), "[3, 8, 8]"),
    ],
)
def test_an_edit_that_cannot_work_names_its_seam(
    seam, edit, cause, tiny, train, monkeypatch, capsys
):
    monkeypatch.setattr(script, seam, edit)
    message = refusal(capsys, train, "run")
    assert seam in message and cause in message
    assert not Path("run", LAST).exists()
