from functools import cache

import numpy as np
import pytest
from scipy import optimize, special, stats

from vision_recipes.judge.paired import balanced_test, rates_without_gap


@pytest.mark.parametrize("wins, losses", [(20, 8), (0, 9), (5, 4)])
def test_with_one_class_it_is_mcnemars_chi_squared_test(wins, losses):
    expected = stats.chi2.sf((abs(wins - losses) - 1) ** 2 / (wins + losses), df=1)
    assert balanced_test(*np.array([[wins], [losses], [100]])) == pytest.approx(expected)


@pytest.mark.parametrize(
    "counts",
    [
        [[28, 0], [0, 0], [285, 15]],
        [[0, 13], [28, 0], [285, 15]],
        [[9, 4, 1], [3, 1, 0], [60, 9, 1]],
    ],
)
def test_the_rates_are_those_that_a_general_optimizer_finds(counts):
    wins, losses, images = np.array(counts)

    def cost(rates):
        won, lost = rates.reshape(2, -1)
        cells = np.array([won, lost, 1 - won - lost]).clip(1e-12)
        return -special.xlogy([wins, losses, images - wins - losses], cells).sum() / images.sum()

    best = optimize.minimize(
        cost,
        np.full(2 * len(images), 0.2),
        method="SLSQP",
        bounds=optimize.Bounds(0, 1),
        constraints=[
            {"type": "eq", "fun": lambda rates: np.subtract(*rates.reshape(2, -1)).sum()},
            {"type": "ineq", "fun": lambda rates: 1 - rates.reshape(2, -1).sum(0)},
        ],
        tol=1e-12,
    )
    assert np.ravel(rates_without_gap(wins, losses, images)) == pytest.approx(best.x, abs=1e-3)


@pytest.mark.parametrize(
    "images, win_rates, loss_rates, least, most",
    [
        ([285, 15], [0.02, 0.3], [0.02, 0.3], 0.01, 0.07),
        # One time in five the small class shows no loss, and a permutation test is then sure.
        ([285, 15], [0.1, 0], [0, 0.1], 0, 0.07),
        ([4] + [1] * 20, [0.1] * 21, [0.1] * 21, 0, 0.07),
        ([285, 15], [0, 0.8], [0.1, 0], 0.95, 1),  # a real gap is found
    ],
)
def test_how_often_it_finds_a_gap(images, win_rates, loss_rates, least, most):
    rates = np.column_stack([win_rates, loss_rates, 1 - np.add(win_rates, loss_rates)])
    samples = np.random.default_rng(0).multinomial(images, rates, (200, len(images)))

    @cache
    def p_value(classes):
        return balanced_test(*np.transpose(classes))

    draws = [tuple(sorted(zip(each[:, 0], each[:, 1], images))) for each in samples]
    assert least <= np.mean([p_value(draw) < 0.05 for draw in draws]) <= most
