"""Moderated F tests, in which the variance of each row is shrunk towards a trend (Smyth 2004).

`LinearTest` takes logged values, which may be missing. `QuasiLikelihoodTest` takes counts, whose variance is a factor
per row times that of a negative binomial with a dispersion that follows the mean (Lund et al. 2012).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.linalg import orth
from scipy.optimize import brentq
from scipy.special import digamma, fdtrc, polygamma, stdtrit

from exprmix.stats.regression import DesignMatrix, fit_regressions

_ROWS_PER_BIN, _MAX_BINS = 100, 15
_ROWS_PER_DEGREE = 5  # of freedom that the prior may be worth
_MAX_FREEDOM = 1e4
_MIN_RELATIVE_VARIANCE = 1e-9  # of the rows' mean variance
_INITIAL_DISPERSION, _DISPERSION_RANGE = 0.05, (1e-3, 4.0)
_ROWS_FOR_TREND = 4000
_PRIOR_COUNT = 0.125  # for each sample of average size; it keeps a fold change finite


def _estimate_trend(levels: np.ndarray, estimate_bin: Callable[[np.ndarray], float]) -> np.ndarray:
    """Return `estimate_bin(row indices)` for bins of rows with similar `levels`, interpolated to every row."""
    bin_count = int(np.clip(len(levels) // _ROWS_PER_BIN, 1, _MAX_BINS))
    bins = np.array_split(np.argsort(levels, kind="stable"), bin_count)
    return np.interp(levels, [levels[rows].mean() for rows in bins], [*map(estimate_bin, bins)])


@dataclass(frozen=True)
class ModeratedVariances:
    """One value per row in each array."""

    variances: np.ndarray
    freedom: np.ndarray
    prior_variances: np.ndarray
    prior_freedom: np.ndarray  # for a row that is no outlier
    outlier_probabilities: np.ndarray  # that the row is noisier than the prior allows


def moderate_variances(
    levels: np.ndarray, deviance: np.ndarray, residual_freedom: np.ndarray, min_variance: float
) -> ModeratedVariances:
    """Shrink `deviance / residual_freedom` towards a prior that is matched to the moments of its logarithm.

    Both the centre and the width of the prior follow `levels`. Rows with few counts all have the variance of sampling,
    while those with many differ widely in their biological variance: one width for both would overstate the evidence
    in the latter by orders of magnitude.
    """
    freedom = np.maximum(residual_freedom, 0.5)
    row_values = np.maximum(deviance / freedom, min_variance)
    logs, noise = np.log(row_values) - digamma(freedom / 2) + np.log(freedom / 2), polygamma(1, freedom / 2)
    precisions = ((residual_freedom > 0.5) + 1e-6) / noise
    centres = _estimate_trend(levels, lambda rows: np.average(logs[rows], weights=precisions[rows]))
    excess = np.square(logs - centres) - noise
    width_freedom = 1 / _estimate_trend(
        levels, lambda rows: 1 / _match_freedom(np.average(excess[rows], weights=precisions[rows]))
    )
    prior = np.exp(centres + digamma(width_freedom / 2) - np.log(width_freedom / 2))
    # A few rows can look alike by chance, so their number limits the weight of the prior.
    prior_freedom = np.minimum(width_freedom, len(levels) / _ROWS_PER_DEGREE)
    # A row far noisier than the prior allows is an outlier, and keeps its variance (Phipson et al. 2016).
    tails = fdtrc(freedom, prior_freedom, row_values / prior)
    typical_probabilities = np.minimum(tails * len(tails) / (np.argsort(np.argsort(tails)) + 0.5), 1)
    weights = prior_freedom * typical_probabilities
    variances = (weights * prior + freedom * row_values) / (weights + freedom)
    return ModeratedVariances(variances, weights + freedom, prior, prior_freedom, 1 - typical_probabilities)


def _match_freedom(log_variance: float) -> float:
    """Return the degrees of freedom of the chi-squared variable whose logarithm has the variance `log_variance`."""
    if log_variance <= polygamma(1, _MAX_FREEDOM / 2):
        return _MAX_FREEDOM
    return brentq(lambda freedom: polygamma(1, freedom / 2) - log_variance, 1e-3, _MAX_FREEDOM)


def compute_residual_squares(values: np.ndarray, design: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the residual sum of squares and degrees of freedom of each row of `values`. `design` may be singular."""
    is_observed, basis = ~np.isnan(values), orth(design)
    filled = np.where(is_observed, values, 0)
    squares = np.square(filled - filled @ basis @ basis.T).sum(1)
    freedom = is_observed.sum(1) - float(basis.shape[1])
    # A missing value acts as an extra parameter. Rows with equally many are solved together.
    residual_projection, missing_counts = np.eye(len(basis)) - basis @ basis.T, (~is_observed).sum(1)
    for count in np.unique(missing_counts[missing_counts > 0]):
        matching_rows = np.flatnonzero(missing_counts == count)
        for rows in np.array_split(matching_rows, 1 + len(matching_rows) * count**2 // 2**22):
            missing = np.nonzero(~is_observed[rows])[1].reshape(len(rows), count)
            sizes, axes = np.linalg.eigh(residual_projection[missing[:, :, None], missing[:, None]])
            components = np.einsum(
                "rg,rga->ra", np.take_along_axis(filled[rows] @ residual_projection, missing, 1), axes
            )
            squares[rows] -= (components**2 / np.where(sizes > 1e-9, sizes, np.inf)).sum(1)
            freedom[rows] += (sizes <= 1e-9).sum(1)
    return np.maximum(squares, 0), freedom


class LinearTest:
    def __init__(self, values: np.ndarray, design: np.ndarray) -> None:
        """Fit `values` (rows x samples) on `design` (samples x terms), which must span a constant."""
        levels = np.nanmean(values, 1)
        self._values = values - levels[:, None]
        self._squares, self._residual_freedom = compute_residual_squares(self._values, design)
        minimum = _MIN_RELATIVE_VARIANCE * np.nanmean(self._values**2)
        moderated = moderate_variances(levels, self._squares, self._residual_freedom, minimum)
        self.variances, self._freedom = moderated.variances, moderated.freedom

    def compute_pvalues(self, null: np.ndarray) -> np.ndarray:
        """Return each row's p-value for the design against the nested design `null`."""
        squares, null_freedom = compute_residual_squares(self._values, null)
        tested_freedom = np.maximum(null_freedom - self._residual_freedom, 1)
        statistic = np.maximum(squares - self._squares, 0) / tested_freedom / self.variances
        return np.where(null_freedom > self._residual_freedom, fdtrc(tested_freedom, self._freedom, statistic), 1)


@dataclass
class Effect:
    """One term's estimate, 95% interval and p-value, for each row."""

    log2_fold_change: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    pvalue: np.ndarray


class QuasiLikelihoodTest:
    def __init__(
        self, counts: np.ndarray, sizes: np.ndarray, design: DesignMatrix, sampling_factors: np.ndarray | float = 1.0
    ) -> None:
        """Fit `counts` (rows x samples) on `design`. `sizes` holds size factors, and broadcasts to `counts`.

        `sampling_factors` is the variance-to-mean ratio of each row under sampling alone, a lower bound.
        """
        self._counts, self._sizes, self._design = counts, np.broadcast_to(sizes, counts.shape), design
        self._levels = np.log(counts.mean(1) + 0.1)
        self._dispersion = self._estimate_dispersion_trend()
        self._fit = fit_regressions(counts, sizes, design, self._dispersion)
        self._moderated = moderate_variances(self._levels, self._fit.deviance, self._fit.freedom, min_variance=1e-2)
        typical_count = (self._fit.means * counts).sum(1) / np.maximum(counts.sum(1), 1e-9)
        self._min_factors = sampling_factors / (1 + self._dispersion * typical_count)
        self._factors, self._freedom = np.maximum(self._moderated.variances, self._min_factors), self._moderated.freedom

    def estimate_effects(self, terms: Sequence[int]) -> list[Effect]:
        """Return an `Effect` for each index in `terms`."""
        pseudo_counts = _PRIOR_COUNT * self._sizes / self._sizes.mean(1, keepdims=True)
        fit, effects = fit_regressions(self._counts + pseudo_counts, self._sizes, self._design, self._dispersion), []
        for term in terms:
            change, statistic = fit.coefficients[:, term], self._compute_statistic(self._design.drop_term(term))
            # Wald's error is far too large where one side has only zeros, so a clear change uses the implied error.
            test_error = np.abs(change) / np.sqrt(np.maximum(statistic, 1))
            error = np.where(statistic > 1, test_error, np.sqrt(fit.variances[:, term] * self._factors))
            half_width = stdtrit(self._freedom, 0.975) * error
            log2_values = np.array([change, change - half_width, change + half_width]) / np.log(2)
            effects.append(Effect(*log2_values, pvalue=fdtrc(1, self._freedom, statistic)))  # type: ignore[misc]
        return effects

    def compute_pvalues(self, null: np.ndarray) -> np.ndarray:
        """Return each row's p-value for the design against the nested, full-rank terms `null`. Both have the blocks."""
        tested_freedom = self._design.terms.shape[1] - null.shape[1]
        return fdtrc(
            tested_freedom,
            self._freedom,
            self._compute_statistic(DesignMatrix(null, self._design.blocks)) / tested_freedom,
        )

    def compute_decoys(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's p-value had all its residual variation followed one term, and its outlier probability."""
        prior, freedom = self._moderated, np.maximum(self._fit.freedom, 0.5)
        total_freedom = prior.prior_freedom + freedom
        factors = np.maximum(prior.prior_freedom * prior.prior_variances / total_freedom, self._min_factors)
        statistic = self._fit.deviance * (freedom + 1) / freedom / factors
        return fdtrc(1, total_freedom, statistic), prior.outlier_probabilities

    def _compute_statistic(self, null: DesignMatrix) -> np.ndarray:
        deviance = fit_regressions(self._counts, self._sizes, null, self._dispersion, deviance_only=True).deviance
        return np.maximum(deviance - self._fit.deviance, 0) / self._factors

    def _estimate_dispersion_trend(self) -> np.ndarray:
        """Return per row the trend of the dispersion at which Pearson's statistic, winsorized, equals its freedom."""
        subset = np.argsort(self._levels, kind="stable")[:: 1 + len(self._levels) // _ROWS_FOR_TREND]
        initial_fit = fit_regressions(
            self._counts[subset], self._sizes[subset], self._design, np.full(len(subset), _INITIAL_DISPERSION)
        )
        squares, (minimum, maximum) = (
            np.square(self._counts[subset] - initial_fit.means) / initial_fit.means,
            np.log(_DISPERSION_RANGE),
        )

        def estimate_bin(rows: np.ndarray) -> float:
            row_values, means, freedom = squares[rows], initial_fit.means[rows], initial_fit.freedom[rows]

            def compute_excess(log_dispersion: float) -> float:
                pearson = (row_values / (1 + np.exp(log_dispersion) * means)).sum(1)
                return float(np.minimum(pearson - freedom, 4 * np.sqrt(2 * freedom.clip(0))).sum())

            if compute_excess(minimum) <= 0:
                return minimum
            return maximum if compute_excess(maximum) >= 0 else brentq(compute_excess, minimum, maximum, xtol=0.01)

        return np.exp(
            np.interp(self._levels, self._levels[subset], _estimate_trend(self._levels[subset], estimate_bin))
        )
