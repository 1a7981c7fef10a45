"""How far a model's confidence can be trusted: its reliability, and accuracy above thresholds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .intervals import Interval, wilson

BINS = 10
THRESHOLDS = (0.0, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)


class Subset(NamedTuple):
    lowest: float  # the confidence at which it begins
    images: int
    share: float  # of all images
    confidence: float  # the mean
    accuracy: float

    @property
    def interval(self) -> Interval:
        return wilson(self.accuracy, self.images)


class Calibration:
    def __init__(self, confidences: Sequence[float], is_right: Sequence[int]) -> None:
        self.confidences = np.nan_to_num(confidences).clip(0, 1)
        self.is_right = np.array(is_right)

    def bins(self) -> list[Subset]:
        """The images in each tenth of the range of confidence. Empty bins are left out."""
        edges = np.arange(BINS) / BINS
        places = np.digitize(self.confidences, edges) - 1
        return [self._subset(edges[place], places == place) for place in np.unique(places)]

    def expected_error(self) -> float:
        """The expected calibration error: the bins' mean gap between confidence and accuracy."""
        return sum(each.share * abs(each.confidence - each.accuracy) for each in self.bins())

    def thresholds(self) -> list[Subset]:
        """The images that each threshold keeps, as far as it keeps any."""
        reached = [each for each in THRESHOLDS if each <= self.confidences.max()]
        return [self._subset(each, self.confidences >= each) for each in reached]

    def _subset(self, lowest: float, chosen: np.ndarray) -> Subset:
        confidence, accuracy = self.confidences[chosen].mean(), self.is_right[chosen].mean()
        return Subset(lowest, int(chosen.sum()), chosen.mean(), confidence, accuracy)
