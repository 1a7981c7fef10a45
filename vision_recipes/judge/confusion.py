"""Summarise a run's predictions: the confusion matrix, per-class scores and worst mistakes."""

from __future__ import annotations

import heapq
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable
from statistics import mean
from typing import NamedTuple

from vision_recipes.examples import example_module

from .intervals import Interval, balanced_interval, wilson
from .run_files import Prediction

KEPT_MISTAKES = 48
UNEVEN = example_module("common", "accuracy").UNEVEN


class ClassScore(NamedTuple):
    name: str
    images: int
    recall: float | None  # the fraction of its images that were found; None without images
    precision: float | None  # the fraction of its predictions that were right; None without any
    taken_for: str | None  # the most common wrong prediction for its images

    @property
    def interval(self) -> Interval | None:
        return None if self.recall is None else wilson(self.recall, self.images)


class Pair(NamedTuple):
    label: str
    prediction: str
    images: int


class Confusion:
    """Built in one pass over the predictions. It keeps the counts and each image's confidence."""

    def __init__(self, predictions: Iterable[Prediction], classes: Iterable[str] = ()) -> None:
        self.counts: dict[str, Counter[str]] = defaultdict(Counter)  # [label][prediction]
        self.images: Counter[str] = Counter()
        self.predicted: Counter[str] = Counter()
        self.confidences, self.is_right = array("d"), bytearray()
        worst: list[tuple[float, float, Prediction]] = []  # a heap: least confident on top
        for row in predictions:
            self.counts[row.label][row.prediction] += 1
            self.images[row.label] += 1
            self.predicted[row.prediction] += 1
            self.confidences.append(row.confidence)
            self.is_right.append(row.prediction == row.label)
            if row.prediction != row.label:
                # Many confidences round to 1. The loss still tells those apart.
                heapq.heappush(worst, (row.confidence, row.loss, row))
                if len(worst) > KEPT_MISTAKES:
                    heapq.heappop(worst)
        self.mistakes = [row for _, _, row in sorted(worst, reverse=True)]
        self.classes = list(dict.fromkeys([*classes, *sorted(self.images)]))
        # A head may have outputs beyond its classes, which are predictions but never labels.
        self.outputs = list(dict.fromkeys([*self.classes, *sorted(self.predicted)]))
        self.total = self.images.total()
        self.hits = sum(self.counts[name][name] for name in self.images)

    @property
    def is_uneven(self) -> bool:
        """Whether class sizes differ enough for top-1 to mislead. Training uses the same rule."""
        return bool(max(self.images.values()) > UNEVEN * min(self.images.values()))

    def accuracy(self) -> float:
        return self.hits / self.total

    def balanced_accuracy(self) -> float:
        return mean(self.counts[name][name] / images for name, images in self.images.items())

    def balanced_interval(self) -> Interval:
        classes = [(self.counts[name][name] / size, size) for name, size in self.images.items()]
        return balanced_interval(classes)

    def class_score(self, name: str) -> ClassScore:
        hits, images, predicted = self.counts[name][name], self.images[name], self.predicted[name]
        wrong = (other for other, _ in self.counts[name].most_common(2) if other != name)
        return ClassScore(
            name,
            images,
            recall=hits / images if images else None,
            precision=hits / predicted if predicted else None,
            taken_for=next(wrong, None),
        )

    def class_scores(self) -> list[ClassScore]:
        """Sorted by recall, lowest first. Classes that have no image come last."""
        scores = map(self.class_score, self.classes)
        return sorted(scores, key=lambda score: (score.recall is None, score.recall))

    def confused_pairs(self, count: int) -> list[Pair]:
        pairs = (
            Pair(label, prediction, images)
            for label, row in self.counts.items()
            for prediction, images in row.items()
            if prediction != label
        )
        return heapq.nlargest(count, pairs, key=lambda pair: pair.images)
