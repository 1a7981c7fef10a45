"""95% confidence intervals for accuracies. Importing scipy.stats would double `report`'s time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import NormalDist, mean
from typing import NamedTuple

Z = NormalDist().inv_cdf(0.975)


class Interval(NamedTuple):
    low: float  # percent
    high: float

    def __str__(self) -> str:
        return f"{self.low:.1f} to {self.high:.1f}"


def wilson(accuracy: float, images: float) -> Interval:
    """Wilson's score interval, which holds also for few images and near 100%."""
    weight = Z**2 / images
    centre = (accuracy + weight / 2) / (1 + weight)
    reach = math.sqrt(weight * accuracy * (1 - accuracy) + weight**2 / 4) / (1 + weight)
    return Interval(100 * max(0, centre - reach), 100 * min(1, centre + reach))


def balanced_interval(classes: Sequence[tuple[float, int]]) -> Interval:
    """For the mean of the classes' recalls, given each one's recall and number of images.

    A small class makes that mean as uncertain as a plain accuracy on far fewer images. This is
    Wilson's interval at that number: the smaller of its estimates from sizes and from recalls.
    """
    accuracy = mean(recall for recall, _ in classes)
    images = len(classes) ** 2 / sum(1 / size for _, size in classes)
    variance = sum(recall * (1 - recall) / size for recall, size in classes) / len(classes) ** 2
    if variance:
        images = min(images, accuracy * (1 - accuracy) / variance)
    return wilson(accuracy, images)
