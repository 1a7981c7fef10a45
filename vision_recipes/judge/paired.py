"""Paired tests: whether two models, scored on the same images, differ by more than noise.

An image is a win if only the first model got it right, and a loss if only the second did. SciPy is
not imported until it is needed, as that takes a second.
"""

from __future__ import annotations

import math

import numpy as np

BISECTIONS = 32


def mcnemar(wins: int, losses: int) -> float:
    """The p-value for equal top-1. By McNemar's exact test, each disagreement is a coin toss."""
    from scipy.stats import binomtest

    return float(binomtest(wins, wins + losses).pvalue) if wins + losses else 1.0


def balanced_test(wins: np.ndarray, losses: np.ndarray, images: np.ndarray) -> float:
    """The p-value for equal balanced accuracy, from each class's counts, by a score test.

    The gap's variance is taken at the most likely rates of wins and losses that leave no gap. The
    observed rates would not do: a small class without a disagreement would seem certain. With one
    class, this is McNemar's chi-squared test with its continuity correction.
    """
    gap = ((wins - losses) / images).sum()  # the number of classes times that in balanced accuracy
    if gap < 0:
        return balanced_test(losses, wins, images)
    corrected = gap - 1 / images.max()  # for continuity, by the least that one image can move it
    if corrected <= 0:
        return 1.0
    win_rates, loss_rates = rates_without_gap(wins, losses, images)
    # An upper bound. Taking off each class's squared gap would make a class of one image certain.
    variance = ((win_rates + loss_rates) / images).sum()
    return math.erfc(corrected / math.sqrt(2 * variance))


def rates_without_gap(
    wins: np.ndarray, losses: np.ndarray, images: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each class's most likely rates of wins and of losses, given that the gaps add up to zero.

    The wins must lead. By Lagrange's method, the rates of wins, ties and losses are their counts
    over (scale + pull), scale and (scale - pull). `pull` is one number that closes the gap, and
    `scale` makes a class's rates add up to 1.
    """
    from scipy.optimize import brentq

    ties = images - wins - losses

    def rates(pull: float) -> tuple[np.ndarray, np.ndarray]:
        scale, reach = pull + images / 2, images / 2  # it lies between pull and pull + images
        for _ in range(BISECTIONS):
            total = wins / (scale + pull) + ties / scale + losses / (scale - pull)
            reach = reach / 2
            scale = scale + np.copysign(reach, total - 1)
        win_rates = wins / (scale + pull)
        return win_rates, 1 - win_rates - ties / scale  # a class without losses may get some

    def gap(pull: float) -> float:
        return float(np.subtract(*rates(pull)).sum())

    return rates(brentq(gap, 0, 2 * images.max(), rtol=1e-8))
