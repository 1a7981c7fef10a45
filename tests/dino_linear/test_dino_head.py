import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import make_classification
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import recall_score
from sklearn.neighbors import KNeighborsClassifier

from common.meters import ScoreMeter

import dino_features
import dino_head
from dino_features import FeatureSet, knn_top1
from dino_head import (
    Heads,
    balanced_weights,
    best_rate,
    deal_folds,
    hold_out,
    new_head,
    rate_factor,
    score,
)
from support import assert_identical

ROWS, LABELS = make_classification(
    500, 6, n_informative=6, n_redundant=0, n_classes=4, random_state=0
)
ROWS, LABELS = ROWS.astype(np.float32), torch.tensor(LABELS)
TRAIN, VAL = (
    FeatureSet(ROWS[s], LABELS[s], torch.device("cpu")) for s in (slice(347), slice(347, None))
)


def fit(rates, rows, labels, held, steps, weights=1, kind=torch.optim.SGD, **options):
    heads = Heads(rates, new_head(6, 4, seed=0), folds=held.view(len(held), -1).shape[1])
    optimizer = kind(heads.parameters(), **(options or {"momentum": 0.9}))
    heads.adopt(optimizer)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = rate_factor(step, steps, 256)
        optimizer.zero_grad()
        losses = heads.losses(heads(torch.tensor(rows)), labels) * weights
        (heads.objective(losses, held) / 347).backward()
        optimizer.step()
    return heads


def logits_of(head, rows):
    return torch.tensor(rows) @ head["weight"].T + head["bias"]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(dino_head, "CHUNK", 16)
    monkeypatch.setattr(dino_features, "CHUNK", 16)


def test_the_head_is_scikit_learns_logistic_regression():
    head = fit([0.5], TRAIN.rows, TRAIN.labels, torch.zeros(347).bool(), 400).head(0)
    theirs = LogisticRegression(C=np.inf, tol=1e-8, max_iter=1000).fit(TRAIN.rows, TRAIN.labels)
    ours = logits_of(head, VAL.rows).softmax(1)
    np.testing.assert_allclose(ours, theirs.predict_proba(VAL.rows), atol=2e-3)
    meter = score(head, VAL, "abcd")
    assert meter.scores().top1 == pytest.approx(100 * theirs.score(VAL.rows, VAL.labels))
    recalls = recall_score(VAL.labels, theirs.predict(VAL.rows), average=None)
    assert list(meter.per_class().values()) == pytest.approx(100 * recalls)


def test_batched_heads_equal_single_ones_and_twins_never_see_the_held_out():
    held = hold_out(TRAIN.labels, seed=0)
    together = fit([0.01, 0.3, 1e38], TRAIN.rows, TRAIN.labels, held, 10)
    for index, rate in enumerate([0.01, 0.3]):
        torch.testing.assert_close(
            together.head(index), fit([rate], TRAIN.rows, TRAIN.labels, held, 10).head(0)
        )
        rest = fit([rate], TRAIN.rows[~held], TRAIN.labels[~held], held[~held], 10)
        torch.testing.assert_close(together.head(3 + index), rest.head(0))
    assert best_rate(together.judge(TRAIN, held)) == 1


def test_balanced_weights_give_scikit_learns_balanced_regression():
    kept = (TRAIN.labels > 0) | (torch.arange(347) % 8 == 0)
    rows, labels = TRAIN.rows[kept], TRAIN.labels[kept]
    nothing = torch.zeros(len(labels)).bool()
    head = fit([0.5], rows, labels, nothing, 600, balanced_weights(labels)[:, None]).head(0)
    theirs = LogisticRegression(C=np.inf, tol=1e-8, max_iter=1000, class_weight="balanced")
    expected = theirs.fit(rows, labels).predict_proba(VAL.rows)
    np.testing.assert_allclose(logits_of(head, VAL.rows).softmax(1), expected, atol=5e-3)


def test_all_heads_score_at_once_as_each_does_alone():
    rates, held = [0.01, 0.3], deal_folds(TRAIN.labels, 0, 5)
    heads = fit(rates, TRAIN.rows, TRAIN.labels, held, 10)
    for index, rate in enumerate(rates):
        alone = score(heads.head(index), VAL, "abcd").scores()
        assert heads.validate(VAL)[index] == pytest.approx(alone)
        meter = ScoreMeter(TRAIN.device)
        for fold in held.T:
            head = fit([rate], TRAIN.rows[~fold], TRAIN.labels[~fold], fold[~fold], 10).head(0)
            logits, labels = logits_of(head, TRAIN.rows[fold]), TRAIN.labels[fold]
            loss = F.cross_entropy(logits, labels, reduction="sum", label_smoothing=0.5 / 347)
            meter.add(logits, labels, loss)
        assert heads.judge(TRAIN, held)[index] == pytest.approx(meter.scores(), rel=1e-5)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
def test_each_head_of_any_optimizer_moves_at_its_own_rate(kind):
    held = hold_out(TRAIN.labels, seed=0)
    heads = fit([0.01, 0.3], TRAIN.rows, TRAIN.labels, held, 10, kind=kind, weight_decay=0.1)
    for index, rate in enumerate(heads.rates):
        layer = torch.nn.Linear(6, 4)
        layer.load_state_dict(new_head(6, 4, seed=0))
        optimizer = kind(layer.parameters(), weight_decay=0.1)
        for step in range(10):
            optimizer.param_groups[0]["lr"] = rate * rate_factor(step, 10, 256)
            optimizer.zero_grad()
            F.cross_entropy(layer(torch.tensor(TRAIN.rows)), TRAIN.labels).backward()
            optimizer.step()
        torch.testing.assert_close(heads.head(index), dict(layer.state_dict()))


def test_a_few_easy_held_out_images_do_not_choose_an_overconfident_head():
    """The training classes are apart, and one validation image in twenty is on the wrong side."""
    draws = torch.Generator().manual_seed(0)
    labels = (torch.arange(360) % 4 == 0).long()
    rows = (torch.randn(360, 6, generator=draws) + 6 * (2 * labels[:, None] - 1)).numpy()
    labels[40::20] = 1 - labels[40::20]
    train, val = (FeatureSet(rows[s], labels[s], VAL.device) for s in (slice(40), slice(40, None)))
    held = deal_folds(train.labels, 0, 5)
    heads = fit([0.0003, 0.003, 0.03, 0.3, 3], train.rows, train.labels, held, 100)
    table, losses = heads.judge(train, held), [each.loss for each in heads.validate(val)]
    assert table[-1].top1 == 100 and losses[-1] > 10 * min(losses)
    assert losses[best_rate(table)] < 2 * min(losses)


@pytest.mark.parametrize("seed", range(20))
def test_folds_hold_each_image_out_once_and_split_each_class_evenly(seed):
    counts = torch.tensor(np.random.default_rng(seed).integers(1, 12, size=5))
    labels = torch.arange(5).repeat_interleave(counts)
    held = deal_folds(labels, seed, 5)
    assert_identical(held.sum(1), (counts[labels] > 1).long())
    for label in range(5):
        sizes = held[labels == label].sum(0)
        assert sizes.max() - sizes.min() <= 1


def test_a_tenth_of_each_class_is_held_out():
    labels = torch.arange(4).repeat_interleave(torch.tensor([1, 2, 40, 100]))
    assert labels[hold_out(labels, 0)].bincount().tolist() == [0, 1, 4, 10]
    assert_identical(hold_out(labels, 0), hold_out(labels, 0))


@pytest.mark.parametrize("count", [7, 347])
def test_knn_in_chunks_is_scikit_learns_brute_force(count):
    theirs = KNeighborsClassifier(
        min(20, count),
        weights=lambda gap: np.exp((1 - gap) / 0.07),
        metric="cosine",
        algorithm="brute",
    ).fit(ROWS[:count, 1:], LABELS[:count])
    ours = knn_top1(FeatureSet(ROWS[:count], LABELS[:count], VAL.device), VAL, slice(1, None))
    assert ours == pytest.approx(100 * theirs.score(VAL.rows[:, 1:], VAL.labels))
