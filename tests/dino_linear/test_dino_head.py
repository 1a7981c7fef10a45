import numpy as np
import pytest
import torch
from sklearn.datasets import make_classification
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import recall_score
from sklearn.neighbors import KNeighborsClassifier

import dino_head
from dino_head import FeatureSet, Heads, hold_out, knn_top1, new_head, rate_factor, score
from support import assert_identical

ROWS, LABELS = make_classification(
    500, 6, n_informative=6, n_redundant=0, n_classes=4, random_state=0
)
ROWS, LABELS = ROWS.astype(np.float32), torch.tensor(LABELS)
TRAIN, VAL = (
    FeatureSet(ROWS[s], LABELS[s], torch.device("cpu")) for s in (slice(347), slice(347, None))
)


def fit(rates, rows, labels, held, steps):
    heads = Heads(rates, new_head(6, 4, seed=0))
    optimizer = torch.optim.SGD(heads.parameters(), 0, 0.9)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = rate_factor(step, steps, 256)
        optimizer.zero_grad()
        (heads.objective(heads.losses(heads(torch.tensor(rows)), labels), held) / 347).backward()
        optimizer.step()
    return heads


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(dino_head, "CHUNK", 16)


def test_the_head_is_scikit_learns_logistic_regression():
    head = fit([0.5], TRAIN.rows, TRAIN.labels, torch.zeros(347).bool(), 400).head(0)
    theirs = LogisticRegression(C=np.inf, tol=1e-8, max_iter=1000).fit(TRAIN.rows, TRAIN.labels)
    ours = (torch.tensor(VAL.rows) @ head["weight"].T + head["bias"]).softmax(1)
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
    assert dino_head.best_rate(together.judge(TRAIN, held)) == 1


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
