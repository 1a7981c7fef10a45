"""Paired tests: whether two models, scored on the same images, differ by more than noise.

An image is a win if only the first model got it right, a loss if only the second did, and otherwise
a tie. Ties say nothing about which model is better. Because a paired test sets them aside, it can
tell two models apart even if their confidence intervals overlap.

SciPy is imported only when it is needed, because that takes a second.
"""

from __future__ import annotations

import math

import numpy as np

BISECTIONS = 32


def mcnemar(wins: int, losses: int) -> float:
    """The p-value for equal top-1, by McNemar's exact test.

    If the two models are equally good, each win or loss is the toss of a fair coin.
    """
    from scipy.stats import binomtest

    return float(binomtest(wins, wins + losses).pvalue) if wins + losses else 1.0


def balanced_test(wins: np.ndarray, losses: np.ndarray, images: np.ndarray) -> float:
    """The p-value for equal balanced accuracy. Each argument has one count for each class.

    This is an approximate score test, which extends McNemar's chi-squared test to several classes
    of equal weight. With one class it is exactly that test, with its continuity correction.

    The gap in balanced accuracy is divided by its standard deviation. That is computed from the
    most likely rates of wins and losses under which the models are equally good. The observed rates
    would not do: a small class in which the models happen to agree would seem to have no variance.
    As a result, a class of two or three images can leave even a wide gap within noise.
    """
    gap = ((wins - losses) / images).sum()  # the sum of the classes' gaps in recall
    if gap < 0:
        return balanced_test(losses, wins, images)
    corrected = gap - 1 / images.max()  # continuity correction: one image's smallest effect
    if corrected <= 0:
        return 1.0
    win_rates, loss_rates = rates_without_gap(wins, losses, images)
    # This is an upper bound. The exact formula subtracts each class's squared gap, which would
    # leave a class of one image with no variance.
    variance = ((win_rates + loss_rates) / images).sum()
    return math.erfc(corrected / math.sqrt(2 * variance))


def rates_without_gap(
    wins: np.ndarray, losses: np.ndarray, images: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each class's most likely rates of wins and of losses, given that the gaps add up to zero.

    The observed gap must be positive. Maximising the likelihood with Lagrange multipliers gives:

        win rate  = wins / (scale + multiplier)
        tie rate  = ties / scale
        loss rate = losses / (scale - multiplier)

    Each class has its own `scale`, found by bisection so that its three rates add up to 1. All
    classes share one `multiplier`, found by Brent's method so that the total gap is zero.
    """
    from scipy.optimize import brentq

    ties = images - wins - losses

    def rates(multiplier: float) -> tuple[np.ndarray, np.ndarray]:
        # The scale lies between multiplier and multiplier + images, so start in the middle.
        scale, step = multiplier + images / 2, images / 2
        for _ in range(BISECTIONS):
            total = wins / (scale + multiplier) + ties / scale + losses / (scale - multiplier)
            step = step / 2
            scale = scale + np.copysign(step, total - 1)
        win_rates = wins / (scale + multiplier)
        # The loss rate is the remainder, since it can be positive even if no loss was observed.
        return win_rates, 1 - win_rates - ties / scale

    def gap(multiplier: float) -> float:
        return float(np.subtract(*rates(multiplier)).sum())

    return rates(brentq(gap, 0, 2 * images.max(), rtol=1e-8))
