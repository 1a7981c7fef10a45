"""The head, its standardising and k-NN, against scikit-learn and plain PyTorch."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.datasets import make_classification
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import recall_score
from sklearn.neighbors import KNeighborsClassifier

from support import load_script, result, weights
from support.dino import LAST

script, heads, features = (
    load_script(f"dino_linear/{name}.py") for name in ("train", "head", "features")
)
ROWS, LABELS = make_classification(
    500, 6, n_informative=6, n_redundant=0, n_classes=4, random_state=0
)
ROWS, LABELS = torch.tensor(ROWS, dtype=torch.float32), torch.tensor(LABELS)


def feature_set(rows, labels):
    return features.FeatureSet(rows, torch.arange(len(labels)), labels, "cpu")


@pytest.mark.parametrize("balance", [None, "balanced"])
def test_the_head_is_scikit_learns_logistic_regression(balance, train, monkeypatch):
    """Each image's two colours are its six features."""

    class TwoPixels(torch.nn.Module):
        def forward(self, images):
            return images[:, :, 0].flatten(1)

    levels = (128 + 12 * ROWS[:200]).clamp(0, 255).byte()
    is_val = np.arange(200) >= 160
    kept = ((LABELS[:200] > 0) | (torch.arange(200) % 4 == 0)).numpy() | is_val
    for index in np.flatnonzero(kept):
        folder = Path("data", "val" if is_val[index] else "train", str(int(LABELS[index])))
        folder.mkdir(parents=True, exist_ok=True)
        pixels = levels[index].view(3, 2).T.expand(2, 2, 3)
        Image.fromarray(pixels.numpy().copy()).save(folder / f"{index}.png")
    monkeypatch.setattr(script, "create_backbone", lambda _: TwoPixels())
    flags = "--image-size 2 --resize 2 --mean 0.5 0.5 0.5 --std 0.1 0.1 0.1"
    flags += " --batch_size 16 --global_batch_size 256 --lr 2 --epochs 120"
    run = train("run", flags, "" if balance else "--no-balance-classes", data=Path("data"))

    rows, labels = ((levels / 255 - 0.5) / 0.1).numpy(), LABELS[:200].numpy()
    theirs = LogisticRegression(C=np.inf, tol=1e-8, max_iter=1000, class_weight=balance)
    theirs.fit(rows[kept & ~is_val], labels[kept & ~is_val])
    ours = F.linear(torch.tensor(rows[is_val]), **weights(run / LAST)).softmax(1)
    np.testing.assert_allclose(ours, theirs.predict_proba(rows[is_val]), atol=5e-3)
    recalls = recall_score(labels[is_val], theirs.predict(rows[is_val]), average=None)
    assert list(result(run)["per_class_top1"].values()) == pytest.approx(100 * recalls)


@pytest.mark.parametrize("seed", range(5))
def test_folding_keeps_the_logits(seed):
    torch.manual_seed(seed)
    head = heads.Standardised(torch.nn.Linear(6, 4), 3 * torch.randn(6), 0.1 + torch.rand(6))
    linear = heads.folded(head)
    assert type(linear) is torch.nn.Linear
    torch.testing.assert_close(linear(ROWS), head(ROWS), atol=1e-4, rtol=0)


def test_the_statistics_in_chunks_are_those_of_the_readable_images(monkeypatch):
    monkeypatch.setattr(features, "CHUNK", 16)
    train = feature_set(ROWS + 1000, LABELS)
    train.places[:7] = features.MISSING
    mean, variance = train.mean_and_variance()
    np.testing.assert_allclose(mean, ROWS[7:].numpy().mean(0) + 1000, rtol=1e-6)
    np.testing.assert_allclose(variance, ROWS[7:].numpy().var(0), rtol=1e-3)


def test_without_lr_the_features_size_and_offset_do_not_matter(train, monkeypatch):
    """One feature is constant, as a dead channel is."""

    def scores(name, size, offset, *flags):
        class Colours(torch.nn.Module):
            def forward(self, images):
                return size * F.pad(images.mean((2, 3)), (0, 1)) + offset

        monkeypatch.setattr(script, "create_backbone", lambda _: Colours())
        return result(train(name, "--epochs 30 --global_batch_size 256", *flags))

    usual = scores("usual", 1, 0)
    assert usual["top1"] == 100 and usual["chosen_lr"] == 0.7 / 30
    assert scores("other", 0.01, 0.1)["val_loss"] == pytest.approx(usual["val_loss"], rel=1e-3)
    rates = [scores(f"crops{n}", n, 0, "--augment --epochs 1")["chosen_lr"] for n in (1, 10)]
    assert rates[0] == pytest.approx(100 * rates[1], rel=1e-4)


@pytest.mark.parametrize("count", [7, 347])
def test_knn_in_chunks_is_scikit_learns_brute_force(count, monkeypatch):
    monkeypatch.setattr(features, "CHUNK", 16)
    theirs = KNeighborsClassifier(
        min(20, count),
        weights=lambda gap: np.exp((1 - gap) / 0.07),
        metric="cosine",
        algorithm="brute",
    ).fit(ROWS[:count, 1:], LABELS[:count])
    train, val = feature_set(ROWS[:count], LABELS[:count]), feature_set(ROWS[347:], LABELS[347:])
    ours = script.knn_top1(train, val, slice(1, None))
    assert ours == pytest.approx(100 * theirs.score(ROWS[347:, 1:], LABELS[347:]))
