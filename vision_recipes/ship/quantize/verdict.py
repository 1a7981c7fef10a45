"""Decide from two models' answers whether the quantized one is as good as the original.

An image is "lost" if only the original gets it right, and "gained" if only the quantized model
does. Every limit is a multiple of --max-drop, which is 2 percentage points by default:

    Measure                                Limit  Excused if it may be due to chance?
    fall in top-1                          1x     only with under 200 validation images
    fall in balanced accuracy              1x     yes
    fall in one class's recall             10x    it counts only if it is beyond chance
    changed answers, for better or worse   5x     no
    net share of all images that is lost   1x     yes; checked with under 200 validation images
    changes in `familiar`                  2x     only for a single image (familiarity.py)

A drop is beyond chance if it exceeds two standard deviations. A model with an excused drop is
written only if no method stays within every limit.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vision_recipes.text import printable

ENOUGH_IMAGES = 200  # with fewer validation images, accuracy is too coarse to decide alone
# Multiples of --max-drop.
ONE_CLASS = 10  # how far the recall of a single class may fall
CHANGED_ANSWERS = 5  # how many answers may change, even if the gains make up for the losses


class Drop(NamedTuple):
    """One measure by which the quantized model is worse than the original."""

    description: str
    max_drop: float  # the lowest --max-drop that allows it
    may_be_chance: bool


@dataclass(frozen=True)
class Answers:
    """Each field has an entry for each image. The first three contain class names."""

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
        """A weight for each validation image. They sum to 1, and each class has an equal share."""
        labels = self.labels[self.is_validation]
        _, index, counts = np.unique(labels, return_inverse=True, return_counts=True)
        return 1 / (counts[index] * len(counts))

    def harm(self) -> np.ndarray:
        """1 for an image that is lost, -1 for one that is gained, and otherwise 0.

        Accuracy on training images proves nothing, so there any changed answer is a loss.
        """
        lost = (self.original == self.labels).astype(int) - (self.quantized == self.labels)
        return np.where(self.is_validation, lost, self.quantized != self.original)

    def violations(self, max_drop: float, others: Iterable[Drop] = ()) -> list[Drop]:
        """The drops that exceed their limit, the largest first."""
        drops = [*self.accuracy_drops(), *self.class_drops(), *self.changes(max_drop)]
        drops += others
        too_large = [drop for drop in drops if round(drop.max_drop, 6) > max_drop]
        return sorted(too_large, key=lambda drop: -drop.max_drop)

    def accuracy_drops(self) -> Iterator[Drop]:
        harm = self.harm()[self.is_validation]
        if not len(harm):
            return
        points = 100 * harm.mean()
        may_be_chance = len(harm) < ENOUGH_IMAGES and not is_beyond_chance(harm)
        yield Drop(f"top-1 falls by {points:.2f} points", points, may_be_chance)
        weighted = harm * self.balancing_weights()
        points, may_be_chance = 100 * weighted.sum(), not is_beyond_chance(weighted)
        yield Drop(f"balanced accuracy falls by {points:.2f} points", points, may_be_chance)

    def class_drops(self) -> Iterator[Drop]:
        """Among many classes, one can collapse and hardly move the balanced accuracy."""
        all_harm = self.harm()
        for name in np.unique(self.labels):
            harm = all_harm[self.labels == name]
            if is_beyond_chance(harm):
                description = f"{printable(name)} loses {harm.sum()} of its {len(harm)} images"
                yield Drop(description, 100 * harm.mean() / ONE_CLASS, False)

    def changes(self, max_drop: float) -> Iterator[Drop]:
        changed, count = np.sum(self.quantized != self.original), len(self.labels)
        points = 100 * changed / count
        yield Drop(f"{changed:,} of {count:,} answers change", points / CHANGED_ANSWERS, False)
        if self.is_validation.sum() < ENOUGH_IMAGES:
            lost, allowed = self.harm().sum(), count * max_drop / 100
            may_be_chance = lost <= allowed + 2 * math.sqrt(allowed)  # two standard deviations
            yield Drop(
                f"{lost} of {count:,} answers may be lost", 100 * lost / count, may_be_chance
            )


def is_beyond_chance(harm: np.ndarray) -> bool:
    """McNemar's test: whether the net harm is over two standard deviations from zero.

    If each change were equally likely to be a loss or a gain, the sum's standard deviation would be
    the norm of `harm`. With equal weights and no gains, it takes five lost images to exceed twice
    that.
    """
    return bool(harm.sum() > 2 * np.linalg.norm(harm) + 1e-9)
