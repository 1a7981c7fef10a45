"""Which images judge a quantized model, and what their answers decide."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import accuracy_score, balanced_accuracy_score

from vision_recipes.ship.quantize.command import Trial, choose
from vision_recipes.ship.quantize.samples import Entry, choose_images
from vision_recipes.ship.quantize.verdict import Answers


def images(name, kept=0, lost=0, gained=0, wrong=0, validation=True):
    """Rows of a label, the original's answer, the quantized model's, and the split."""
    pairs = [(name, name)] * kept + [(name, "x")] * lost + [("x", name)] * gained
    return [(name, *pair, validation) for pair in pairs + [("x", "x")] * wrong]


def trial(rows, method="int8", max_drop=2):
    answers = Answers(*map(np.array, zip(*rows)))
    return Trial(method, "", b"", answers.violations(max_drop))


def verdict(rows, max_drop=2):
    judged = trial(rows, max_drop=max_drop)
    return "fails" if not judged.is_acceptable() else "excused" if judged.violations else "within"


@pytest.mark.parametrize("classes", [1, 5, 50])
@pytest.mark.parametrize("gained", [0, 2])
def test_a_rare_class_must_not_collapse_though_top_1_rises(classes, gained):
    rows = images("rare", kept=3 - gained, lost=8 + gained, gained=gained, wrong=9 - gained)
    rows += images("common", kept=280, gained=10)
    for number in range(1, classes):
        rows += images(f"class {number}", kept=100)
    assert verdict(rows) == "fails"
    assert verdict(rows, max_drop=20) == "within"


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (images("a", 297) + images("rare", 2, lost=1), "excused"),
        (
            images("a", 20) + images("rare", 2, lost=1) + images("a", 40, validation=False),
            "excused",
        ),
        (images("a", 196, lost=4), "within"),
        (images("a", 195, lost=5), "fails"),
        (images("a", 175, lost=12, gained=7, wrong=6), "fails"),
        # Each small class loses too little to show alone.
        (images("a", 500) + [row for name in "bcdefg" for row in images(name, 8, 1)], "fails"),
        # The gains make up for the losses, but this is another model.
        (images("a", 140, lost=30, gained=30), "fails"),
        # Too few validation images: of all classes, and of one.
        (images("a", 2) + images("a", 188, lost=10, validation=False), "fails"),
        (images("a", 2) + images("a", 195, lost=3, validation=False), "within"),
        (images("a", 300) + images("rare", 1) + images("rare", 9, 10, validation=False), "fails"),
        (images("a", 114, 3, 3) + images("a", 78, lost=2, validation=False), "within"),
        # On training images a gain is no better than a loss.
        (images("a", 180, lost=10, gained=10, validation=False), "fails"),
    ],
)
def test_verdicts(rows, expected):
    assert verdict(rows) == expected


def test_a_method_within_the_limit_beats_one_that_chance_excuses():
    def losing(method, count):
        return trial(images("a", 300) + images("rare", 10 - count, lost=count), method)

    assert choose(iter([losing("first", 1), losing("second", 0)])).method == "second"
    assert choose(iter([losing("first", 1), losing("second", 1)])).method == "first"
    assert choose(iter([losing("first", 3), losing("second", 1)])).method == "second"


@pytest.mark.parametrize("seed", range(3))
def test_the_scores_are_those_of_scikit_learn(seed):
    draws = np.random.default_rng(seed)
    labels, original, quantized = draws.choice([*"abc"], (3, 200), p=[0.7, 0.2, 0.1])
    held = draws.random(200) < 0.7
    answers = Answers(labels, original, quantized, held)
    metrics = [accuracy_score, balanced_accuracy_score]
    before, after = (
        np.array([metric(labels[held], each[held]) for metric in metrics])
        for each in (original, quantized)
    )
    assert answers.accuracies() == pytest.approx(after)
    drops = [drop.max_drop for drop in answers.accuracy_drops()]
    assert drops == pytest.approx(100 * (before - after))


@pytest.mark.parametrize("classes", [2, 7, 300])
@pytest.mark.parametrize("val_share", [0, 0.01, 1])
def test_every_class_calibrates_and_judges_and_no_image_does_both(classes, val_share):
    sizes = np.random.default_rng(classes).choice([1, 2, 5, 12_000 // classes], classes)
    train, val = (
        [
            Entry(Path(f"{is_val}-{name}-{number}"), str(name), is_val)
            for name, size in enumerate(sizes)
            for number in range(int(size * share))
        ]
        for is_val, share in [(False, 1), (True, val_share)]
    )
    calibration, evaluation = choose_images(train, val)
    assert {entry.class_name for entry in calibration} == {*map(str, range(classes))}
    assert {*calibration} <= {*train} - {*evaluation} and len(calibration) <= max(128, classes)
    counts = Counter(entry.class_name for entry in evaluation)
    assert all(counts[str(name)] >= min(size // 2, 16) for name, size in enumerate(sizes))
    assert len({*evaluation}) == len(evaluation) <= 10_000
