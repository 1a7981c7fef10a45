"""Calibration: whether a model that is 80% confident is also right 80% of the time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .intervals import Interval, wilson

BINS = 10
THRESHOLDS = (0.0, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)


class Subset(NamedTuple):
    """A group of images that were selected by the model's confidence in them."""

    lowest: float  # the lower limit of the confidence
    images: int
    share: float  # the fraction of all images that are in the group
    confidence: float  # the group's mean
    accuracy: float

    @property
    def interval(self) -> Interval:
        return wilson(self.accuracy, self.images)


class Calibration:
    def __init__(self, confidences: Sequence[float], is_right: Sequence[int]) -> None:
        self.confidences = np.nan_to_num(confidences).clip(0, 1)
        self.is_right = np.array(is_right)

    def bins(self) -> list[Subset]:
        """The points of a reliability diagram: ten equal bins of confidence, if not empty."""
        edges = np.arange(BINS) / BINS
        bin_numbers = np.digitize(self.confidences, edges) - 1
        return [self._subset(edges[n], bin_numbers == n) for n in np.unique(bin_numbers)]

    def expected_error(self) -> float:
        """The expected calibration error: |confidence - accuracy|, averaged over the bins.

        Each bin is weighted by its share of the images.
        """
        return sum(each.share * abs(each.confidence - each.accuracy) for each in self.bins())

    def thresholds(self) -> list[Subset]:
        """For each threshold, the images that reach it. Thresholds that none reach are omitted."""
        reached = [each for each in THRESHOLDS if each <= self.confidences.max()]
        return [self._subset(each, self.confidences >= each) for each in reached]

    def _subset(self, lowest: float, chosen: np.ndarray) -> Subset:
        confidence, accuracy = self.confidences[chosen].mean(), self.is_right[chosen].mean()
        return Subset(lowest, int(chosen.sum()), chosen.mean(), confidence, accuracy)
