import csv
import io
import json
import os

import pytest
import torch
from sklearn import metrics

from common.accuracy import Scorecard, score_batch


def collect(classes, logits, labels, batches):
    parts = [score_batch(map(int, each), logits[each], labels[each]) for each in batches]
    return Scorecard(classes, [row for part in parts for row in part])


def judge(classes, labels, answers, outputs=None):
    """The scorecard of a model that gives these answers."""
    logits = torch.eye(outputs or len(classes))[answers]
    return collect(classes, logits, torch.tensor(labels), [range(len(labels))])


def written(card, paths=None):
    return list(csv.DictReader(io.StringIO(card.as_csv(paths).decode(), newline="")))


def random_validation(seed, images=60, classes=7):
    torch.manual_seed(seed)
    labels = torch.multinomial(torch.rand(classes) ** 3, images, replacement=True)
    logits = torch.randn(images, classes) + 1.5 * torch.eye(classes)[labels]
    return [f"class {label}" for label in range(classes)], logits, labels


@pytest.mark.filterwarnings("ignore:y_pred contains classes not in y_true")
@pytest.mark.parametrize("seed", range(5))
def test_scores_and_rows_are_scikit_learns(seed):
    classes, logits, labels = random_validation(seed)
    card = collect(classes, logits, labels, torch.randperm(60).split(16))
    result, rows = card.as_result(), written(card)
    probabilities, answers, every = logits.double().softmax(1), logits.argmax(1), range(7)

    recalls = metrics.recall_score(labels, answers, labels=every, average=None, zero_division=0)
    per_class = {classes[i]: 100 * recalls[i] if i in labels else None for i in every}
    assert list(result["per_class_top1"]) == classes
    assert result.pop("per_class_top1") == pytest.approx(per_class)
    assert json.loads(json.dumps(result)) == pytest.approx(
        {
            "val_loss": metrics.log_loss(labels, probabilities, labels=every),
            "top1": 100 * metrics.accuracy_score(labels, answers),
            "top5": 100 * metrics.top_k_accuracy_score(labels, logits, k=5, labels=every),
            "val_count": 60,
            "balanced_top1": 100 * metrics.balanced_accuracy_score(labels, answers),
        }
    )
    assert list(rows[0]) == ["path", "label", "prediction", "confidence", "loss"]
    assert [row["path"] for row in rows] == [str(index) for index in range(60)]
    for row, label, each in zip(rows, labels, probabilities):
        assert (row["label"], row["prediction"]) == (classes[label], classes[each.argmax()])
        assert float(row["confidence"]) == pytest.approx(each.max().item(), abs=2e-6)
        assert float(row["loss"]) == pytest.approx(-each[label].log().item(), abs=2e-6)


def test_an_empty_batch_changes_nothing():
    classes, logits, labels = random_validation(0)
    card = collect(classes, logits, labels, [[], [1, 0], []])
    assert [row["path"] for row in written(card)] == ["0", "1"]


def test_the_result_line_exposes_a_constant_answer():
    warning, line = judge(["ants", "bees"], [0] * 28 + [1] * 4, [0] * 32).summary().splitlines()
    assert line == "result: loss 0.4383  top-1 87.50%  balanced accuracy 50.00%  of 32"
    assert warning.startswith("warning: ") and warning.endswith("'ants'")
    one_better = judge(["ants", "bees"], [0] * 28 + [1] * 4, [0] * 31 + [1]).summary()
    assert one_better.startswith("result: ") and "balanced accuracy 62.50%" in one_better


def test_on_uneven_classes_a_useful_model_is_not_called_constant():
    card = judge(["ants", "bees"], [0] * 28 + [1] * 4, [1] * 6 + [0] * 22 + [1] * 4)
    assert card.scores.top1 < 87.5 and card.summary().startswith("result: ")


def test_even_classes_get_the_plain_line():
    card = judge(list("abcdef"), [0, 1, 2, 3, 4, 5], [0, 1, 2, 3, 4, 0])
    assert card.summary() == f"result: {card.scores.describe(6)}"


def test_an_output_beyond_the_classes_is_a_mistake_with_a_name():
    card = judge(["a", "b"], [0, 1], [0, 8], outputs=9)
    assert [row["prediction"] for row in written(card)] == ["a", "output 8"]
    assert card.as_result()["per_class_top1"] == {"a": 100, "b": 0}


def test_names_stay_text():
    cells = {
        "=1+1": "'=1+1",
        "\t@SUM(A1)": "'\t@SUM(A1)",
        "-1": "-1",
        "-2+3": "'-2+3",
        "'=1+1": "''=1+1",
        "'s-Hertogenbosch": "'s-Hertogenbosch",
        'a,"b"\r=c\n': 'a,"b"\r=c\n',
        "猫": "猫",
        os.fsdecode(b"caf\xe9"): r"caf\udce9",
    }
    names, labels = list(cells), list(range(len(cells)))
    rows = written(judge(names, labels, labels), [f"{name}.png" for name in names])
    assert [row["label"] for row in rows] == list(cells.values())
    assert rows[0]["path"] == "'=1+1.png"
    assert rows[-1]["path"] == r"caf\udce9.png"
