"""The head, its learning rate's search and k-NN, against scikit-learn and plain PyTorch."""

import math
import re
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

from support import assert_identical, load_script, result, weights
from support.dino import LAST

script, search, features = (
    load_script(f"dino_linear/{name}.py") for name in ("train", "search", "features")
)
RECIPE = search.Recipe(script.create_optimizer, script.compute_losses, script.learning_rate)
ROWS, LABELS = make_classification(
    500, 6, n_informative=6, n_redundant=0, n_classes=4, random_state=0
)
ROWS, LABELS = torch.tensor(ROWS, dtype=torch.float32), torch.tensor(LABELS)


def digests_of(count, seed=0):
    return torch.tensor(np.random.default_rng(seed).integers(-(2**63), 2**63, count))


def feature_set(rows, labels, seed=0):
    places, digests = torch.arange(len(labels)), digests_of(len(labels), seed)
    return features.FeatureSet(rows, places, labels, digests, torch.device("cpu"))


def config(**flags):
    return script.Config(**{"global_batch_size": 256, **flags})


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
    monkeypatch.setattr(script, "create_backbone", TwoPixels)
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


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
def test_each_image_is_scored_by_a_head_that_never_saw_its_fold(kind):
    rows, labels, digests = ROWS[:100], LABELS[:100], digests_of(100)
    folds, args = search.deal_folds(labels, digests), config(lr=0.3, epochs=10, num_labels=20)
    recipe = RECIPE._replace(
        create_optimizer=lambda head: kind(head.parameters(), weight_decay=0.1)
    )
    logits = search.cross_validate(rows, labels, folds, digests, recipe, args)
    starts = script.start.first_head(args, 6).weight.detach().split(4)
    for fold, start in enumerate(starts):
        head, seen = torch.nn.Linear(6, 4), folds != fold
        head.load_state_dict({"weight": start, "bias": torch.zeros(4)})
        optimizer = kind(head.parameters(), weight_decay=0.1)
        for step in range(10):
            optimizer.param_groups[0]["lr"] = 0.3 * (1 + math.cos(math.pi * step / 10)) / 2
            optimizer.zero_grad()
            (F.cross_entropy(head(rows[seen]), labels[seen], reduction="sum") / 100).backward()
            optimizer.step()
        torch.testing.assert_close(logits[~seen], head(rows[~seen]), atol=1e-4, rtol=0)


def test_a_few_easy_images_do_not_choose_an_overconfident_head(capsys):
    labels = (torch.arange(40) % 4 == 0).long()
    noise = torch.randn(40, 6, generator=torch.Generator().manual_seed(0))
    train = feature_set(noise + 6 * (2 * labels[:, None] - 1), labels)
    chosen = search.choose_learning_rate(train, [3e-5, 0.0003, 0.003, 0.3, 3], RECIPE, config())
    assert re.search(r"^3 .* top-1 100.00%$", capsys.readouterr().out, re.M)
    assert chosen <= 0.003


def test_a_rate_that_diverges_is_passed_over():
    train = feature_set(ROWS, LABELS)
    assert search.choose_learning_rate(train, [0.001, 0.3, 1e38], RECIPE, config(epochs=5)) == 0.3


def test_noise_does_not_tip_the_choice_between_equal_rates():
    for seed in range(20):
        losses = torch.rand(3, 200, generator=torch.Generator().manual_seed(seed))
        losses[0] += 0.5
        losses[1:] -= losses[1:].mean(1, keepdim=True) - 0.5
        losses[2] += 0.01 * (-1) ** seed
        assert search.best_rate(losses) == 1


@pytest.mark.parametrize("seed", range(20))
def test_folds_spare_each_class_and_outlast_a_new_image(seed):
    counts = torch.tensor([1, 2, *np.random.default_rng(seed).integers(8, 30, size=3)])
    labels = torch.arange(5).repeat_interleave(counts)
    digests = digests_of(len(labels), seed)
    folds = search.deal_folds(labels, digests)
    assert (folds == -1).nonzero().flatten().tolist() == [0]
    assert all(len(folds[labels == label].unique()) > 1 for label in range(1, 5))
    others = torch.arange(len(labels)) != 5
    assert_identical(search.deal_folds(labels[others], digests[others]), folds[others])
    order = digests[search.shuffled(digests, epoch=seed)]
    fewer = digests[others][search.shuffled(digests[others], epoch=seed)]
    assert_identical(order[order != digests[5]], fewer)


@pytest.mark.parametrize(("classes", "count"), [(10_000, 20_000), (3, 20_000), (41, 200)])
def test_the_search_stays_small_whatever_the_data(classes, count):
    labels = torch.arange(count) % classes
    chosen = search.sample(feature_set(torch.zeros(count, 1), labels))
    assert len(chosen) == len(chosen.unique()) <= search.MAX_IMAGES
    assert min(classes, 20) <= len(labels[chosen].unique()) <= search.MAX_CLASSES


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


@pytest.mark.parametrize(
    "losses",
    [
        lambda logits, labels: F.cross_entropy(logits, labels, torch.ones(45), reduction="none"),
        lambda logits, labels: script.compute_losses(logits, labels) * torch.arange(45)[labels],
    ],
)
def test_a_search_on_some_classes_refuses_a_loss_that_weighs_them(losses):
    train, args = feature_set(ROWS, torch.arange(500) % 45), config(num_labels=45, epochs=1)
    assert search.choose_learning_rate(train, [0.1], RECIPE, args) == 0.1
    with pytest.raises(ValueError, match="give --lr"):
        search.choose_learning_rate(train, [0.1], RECIPE._replace(losses=losses), args)
