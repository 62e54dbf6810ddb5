import numpy as np
import pytest
from scipy import optimize, stats

from exprmix.stats.moderated_tests import QuasiLikelihoodTest
from exprmix.stats.regression import DesignMatrix, fit_regressions

DESIGN = np.column_stack([np.ones(12), np.arange(12) % 3, np.arange(12) >= 6])


def simulate_counts(n_rows, log_fold=0.0):
    random = np.random.default_rng(0)
    sizes, r = random.lognormal(0, 0.5, 12), random.lognormal(2.5, 0.5, (n_rows, 1))
    means = sizes * random.lognormal(3, 1.5, (n_rows, 1)) * np.exp(DESIGN @ [0, 0.3, log_fold])
    return random.poisson(random.gamma(r, means / r)).astype(float), sizes


def test_regression_maximizes_the_scipy_likelihood():
    counts, sizes = simulate_counts(5, 1.0)
    fit = fit_regressions(counts, sizes, DesignMatrix(DESIGN), np.full(5, 0.2))

    def compute_loss(means, row):
        return -stats.nbinom.logpmf(row, 5, 5 / (5 + means)).sum()

    for row, coefficients, deviance in zip(counts, fit.coefficients, fit.deviance, strict=True):
        best = optimize.minimize(lambda b, row: compute_loss(sizes * np.exp(DESIGN @ b), row), [3, 0, 0], (row,))
        np.testing.assert_allclose(coefficients, best.x, atol=2e-3)
        assert deviance == pytest.approx(2 * (best.fun - compute_loss(row, row)), abs=1e-3)


def test_pvalues_are_uniform_where_nothing_changes():
    pvalues = QuasiLikelihoodTest(*simulate_counts(4000), DesignMatrix(DESIGN)).estimate_effects([2])[0].pvalue
    assert 0.035 < np.mean(pvalues < 0.05) < 0.065 and np.mean(pvalues < 0.001) < 0.004


def test_intervals_cover_the_fold_change():
    (effect,) = QuasiLikelihoodTest(*simulate_counts(4000, np.log(2)), DesignMatrix(DESIGN)).estimate_effects([2])
    assert 0.93 < np.mean((effect.lower <= 1) & (effect.upper >= 1)) < 0.97


def test_eliminated_blocks_equal_explicit_indicator_columns():
    (counts, sizes), blocks = simulate_counts(50, 1.0), np.array([0, 1, 2, 3, 3, 7, 0, 1, 2, 3, 7, 7])
    explicit = DesignMatrix(np.hstack([DESIGN[:, 1:], blocks[:, None] == np.unique(blocks)]))
    actual, expected = (
        fit_regressions(counts + 1, sizes, design, np.full(50, 0.2))
        for design in (DesignMatrix(DESIGN[:, 1:], blocks), explicit)
    )
    np.testing.assert_allclose(actual.coefficients, expected.coefficients[:, :2], atol=1e-3)
    np.testing.assert_allclose(actual.variances, expected.variances[:, :2], rtol=1e-3)
    np.testing.assert_allclose(actual.means, expected.means, rtol=1e-3)
    np.testing.assert_allclose(actual.freedom, 12 - 7, atol=1e-3)
