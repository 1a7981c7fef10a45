"""95% confidence intervals: how far an accuracy could move with another sample of images.

They assume that the images are independent, so duplicates make them too narrow. They do not cover
the variation between seeds, or images from another camera or place.

The formulas are written out because importing scipy.stats would double the time of `report`.
"""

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
    """Wilson's score interval, which is valid even for few images and near 0% or 100%."""
    weight = Z**2 / images
    centre = (accuracy + weight / 2) / (1 + weight)
    half_width = math.sqrt(weight * accuracy * (1 - accuracy) + weight**2 / 4) / (1 + weight)
    return Interval(100 * max(0, centre - half_width), 100 * min(1, centre + half_width))


def balanced_interval(classes: Sequence[tuple[float, int]]) -> Interval:
    """The interval of balanced accuracy, given each class's recall and number of images.

    Balanced accuracy is the mean of the recalls, so one small class makes it as uncertain as a
    plain accuracy on far fewer images. This is Wilson's interval at that effective number of
    images. The number is estimated in two ways, and the smaller is used: from the class sizes
    alone, and from the variance of the observed recalls.
    """
    accuracy = mean(recall for recall, _ in classes)
    images = len(classes) ** 2 / sum(1 / size for _, size in classes)
    variance = sum(recall * (1 - recall) / size for recall, size in classes) / len(classes) ** 2
    if variance:
        images = min(images, accuracy * (1 - accuracy) / variance)
    return wilson(accuracy, images)
