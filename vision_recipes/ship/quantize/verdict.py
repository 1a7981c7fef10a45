"""Decide from two models' answers whether the quantized one is as good as the original."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vision_recipes.text import printable

ENOUGH_IMAGES = 200  # with fewer validation images, accuracy is too coarse to decide alone
# Multiples of --max-drop.
ONE_CLASS = 10  # what the recall of a single class may lose
CHANGED_ANSWERS = 5  # how many answers may change, even if the gains make up for the losses


class Loss(NamedTuple):
    description: str
    max_drop: float  # the lowest --max-drop that allows it
    may_be_chance: bool


@dataclass(frozen=True)
class Answers:
    """Each field has an entry for each image. The first three hold the names of classes."""

    labels: np.ndarray
    original: np.ndarray
    quantized: np.ndarray
    is_validation: np.ndarray  # the others may have been trained on

    def agreement(self) -> float:
        return float(np.mean(self.quantized == self.original))

    def accuracies(self) -> tuple[float, float]:
        """The quantized model's top-1 and balanced accuracy, on the validation images."""
        is_right = (self.quantized == self.labels)[self.is_validation]
        return is_right.mean(), is_right @ self.balancing_weights()

    def balancing_weights(self) -> np.ndarray:
        """For the validation images. They sum to 1, and every class has the same share."""
        labels = self.labels[self.is_validation]
        _, index, counts = np.unique(labels, return_inverse=True, return_counts=True)
        return 1 / (counts[index] * len(counts))

    def harm(self) -> np.ndarray:
        """1 for an image that is lost, -1 for one that is gained, and otherwise 0.

        Accuracy on training images proves nothing, so there any changed answer is a loss.
        """
        lost = (self.original == self.labels).astype(int) - (self.quantized == self.labels)
        return np.where(self.is_validation, lost, self.quantized != self.original)

    def excesses(self, max_drop: float, others: Iterable[Loss] = ()) -> list[Loss]:
        """The losses that `max_drop` does not allow, the largest first."""
        losses = [*self.accuracy_losses(), *self.class_losses(), *self.changes(max_drop)]
        losses += others
        too_large = [loss for loss in losses if round(loss.max_drop, 6) > max_drop]
        return sorted(too_large, key=lambda loss: -loss.max_drop)

    def accuracy_losses(self) -> Iterator[Loss]:
        harm = self.harm()[self.is_validation]
        if not len(harm):
            return
        points = 100 * harm.mean()
        may_be_chance = len(harm) < ENOUGH_IMAGES and not is_beyond_chance(harm)
        yield Loss(f"top-1 falls by {points:.2f} points", points, may_be_chance)
        weighted = harm * self.balancing_weights()
        points, may_be_chance = 100 * weighted.sum(), not is_beyond_chance(weighted)
        yield Loss(f"balanced accuracy falls by {points:.2f} points", points, may_be_chance)

    def class_losses(self) -> Iterator[Loss]:
        """Among many classes, one can collapse and hardly move the balanced accuracy."""
        all_harm = self.harm()
        for name in np.unique(self.labels):
            harm = all_harm[self.labels == name]
            if is_beyond_chance(harm):
                description = f"{printable(name)} loses {harm.sum()} of its {len(harm)} images"
                yield Loss(description, 100 * harm.mean() / ONE_CLASS, False)

    def changes(self, max_drop: float) -> Iterator[Loss]:
        changed, count = np.sum(self.quantized != self.original), len(self.labels)
        points = 100 * changed / count
        yield Loss(f"{changed:,} of {count:,} answers change", points / CHANGED_ANSWERS, False)
        if self.is_validation.sum() < ENOUGH_IMAGES:
            lost, allowed = self.harm().sum(), count * max_drop / 100
            may_be_chance = lost <= allowed + 2 * math.sqrt(allowed)  # two standard deviations
            yield Loss(
                f"{lost} of {count:,} answers may be lost", 100 * lost / count, may_be_chance
            )


def is_beyond_chance(harm: np.ndarray) -> bool:
    """McNemar's test: the sum is over two standard deviations of what tossing coins would give.

    With equal weights and no gains, that takes five lost images.
    """
    return bool(harm.sum() > 2 * np.linalg.norm(harm) + 1e-9)
