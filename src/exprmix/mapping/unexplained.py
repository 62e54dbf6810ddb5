"""Estimates the share of a deep mixture's RNA that comes from types that the reference lacks.

An unknown type can only add counts to a gene. So the known types' RNA is measured on their specific genes that the
unknown type does not express, which are the lowest mode of the log residuals. The rest of the RNA is the deficit.
A platform's gene effects cause a deficit too, which grows with their spread. So the deficit is reported only if it
exceeds a tolerance, together with the excess of counts in genes that the known types do not express.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from exprmix.states.weights import CONFIDENCE

_QUANTILE, _N_SPECIFIC_GENES, _SPECIFICITY_POWER = 0.15, 600, 6
_QUANTILE_STEPS, _MODE_STEPS = 80, 10
_PSEUDO_SHARE = 0.05  # added before logs, as a multiple of the mean gene's share
_MAX_BANDWIDTH = 0.5  # a sample without known types has no mode, and a wider kernel would drift to its mean residual
_MAX_TOLERANCE = 3.0  # of the log deficit: no platform loses 95% of the specific genes' RNA
_EXCESS_THRESHOLD = 10  # standard deviations of the gene effects, which have heavy tails
_EXCLUSIVE_SHARE = 0.05  # of an unknown type's RNA: the typical part that exceeds that threshold


@dataclass(frozen=True)
class UnexplainedFit:
    shares: np.ndarray  # of each mixture's RNA
    loadings: np.ndarray  # mixtures x types: the composition of the rest, with the row sums of the given loadings


def fit_unexplained(counts: np.ndarray, profiles: np.ndarray, loadings: np.ndarray) -> UnexplainedFit:
    """Fit each row of `counts` (mixtures x genes) independently, to `profiles` (types x genes, rows that sum to 1).

    `loadings` (mixtures x types) are from a fit that assumes no unknown type. They are returned unchanged where none
    is detected, and otherwise move towards the fit to the mode, which the unknown type's counts do not bias.
    """
    totals, loading_sums = (table.sum(1, keepdims=True) + 1e-30 for table in (counts, loadings))
    offsets, composition = _PSEUDO_SHARE / counts.shape[1] + 1 / totals, loadings / loading_sums
    observed = counts / totals + offsets
    regression = _SpecificGeneRegression(observed, offsets, profiles)
    lower_bounds = regression.fit_quantile(0.9 * composition + 0.1 / len(profiles))
    expected = lower_bounds / lower_bounds.sum(1, keepdims=True) @ profiles + offsets
    common = _select_common_genes(profiles)
    # A relative of the known types inflates the spread in their specific genes, and a distant type that in common ones.
    spreads = np.minimum(
        regression.estimate_spread(lower_bounds),
        _estimate_lower_spread(np.log(observed[:, common] / expected[:, common])),
    )
    type_shares, standard_errors = regression.fit_mode(lower_bounds, np.minimum(spreads, _MAX_BANDWIDTH))
    known_shares = type_shares.sum(1, keepdims=True)
    deficits = np.maximum(-np.log(known_shares), 1e-9)
    excesses = np.maximum(observed - np.exp(_EXCESS_THRESHOLD * spreads) * expected, 0).sum(1, keepdims=True)
    # Shares sum to 1, so the genes with raised effects lower all the others, by a multiple of the effects' variance.
    tolerances = np.minimum(spreads + 2 * spreads**2, _MAX_TOLERANCE)
    # A smooth threshold: 0 within the tolerance, and near 1 far beyond it.
    evidence = 1 - np.minimum(tolerances / (deficits + excesses / _EXCLUSIVE_SHARE), 1) ** 6
    min_deficits = np.maximum(deficits - ndtri((1 + CONFIDENCE) / 2) * standard_errors, 0)
    composition = composition + evidence * (type_shares / known_shares - composition)
    return UnexplainedFit(
        -np.expm1(-evidence * min_deficits)[:, 0], composition * loading_sums * loadings.any(1, keepdims=True)
    )


class _SpecificGeneRegression:
    """Regressions of log shares on the types' specific genes. Coefficients are RNA shares, mixtures x types.

    `observed` (mixtures x genes) includes the pseudo-counts `offsets` (mixtures x 1).
    """

    def __init__(self, observed: np.ndarray, offsets: np.ndarray, profiles: np.ndarray) -> None:
        highest, baseline = profiles.max(0), np.quantile(profiles, 0.25, axis=0, method="lower")
        specificity = (highest - baseline) / (highest + 1 / profiles.shape[1])
        genes = np.argsort(-specificity, kind="stable")[:_N_SPECIFIC_GENES]
        self.observed, self.offsets, self.profiles = observed[:, genes], offsets, profiles[:, genes]
        # A gene informs the types that express it most. In the others its level is mostly ambient RNA.
        self.influence = (specificity[genes] ** _SPECIFICITY_POWER + 1e-30) * self.profiles**2 / highest[genes]

    def compute_residuals(self, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the log residuals and the expected values, each mixtures x genes."""
        expected = shares @ self.profiles + self.offsets
        return np.log(self.observed / expected), expected

    def fit_quantile(self, shares: np.ndarray) -> np.ndarray:
        """Return the coefficients of the low quantile regression, from the start `shares`."""
        for step in range(_QUANTILE_STEPS):
            residuals, expected = self.compute_residuals(shares)
            # The gradient of the quantile loss, with a smoothed corner. The smoothing and the step size both decay.
            gradients = np.abs((residuals <= 0) - _QUANTILE) * np.tanh(residuals / (0.005 + 0.3 * 0.95**step))
            shares = shares * np.exp(2 * 0.96**step * self._average_by_type(gradients, 1 / expected))
        return shares

    def estimate_spread(self, shares: np.ndarray) -> np.ndarray:
        residuals, expected = self.compute_residuals(shares)
        return _estimate_lower_spread(residuals, shares @ self.influence / expected)

    def fit_mode(self, lower_bounds: np.ndarray, spreads: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the coefficients at the lowest mode, by mean shift, and the standard error of their log sum.

        `spreads` (mixtures x 1) is the standard deviation of the residuals in that mode, and the kernel's bandwidth.
        """
        shares = lower_bounds * np.exp(-ndtri(_QUANTILE) * spreads)
        for _ in range(_MODE_STEPS):
            residuals, expected = self.compute_residuals(shares)
            weights = (np.exp(-np.square(residuals / spreads) / 2) + 1e-30) / expected
            shares = shares * np.exp(self._average_by_type(residuals, weights))
        weights *= shares @ self.influence
        # The weights depend on the residuals. For normal ones that makes the variance 4/3 of a weighted mean's.
        return shares, spreads * np.sqrt(4 / 3 * np.square(weights / weights.sum(1, keepdims=True)).sum(1))[:, None]

    def _average_by_type(self, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return ((values * weights) @ self.influence.T) / (weights @ self.influence.T)


def _select_common_genes(profiles: np.ndarray) -> np.ndarray:
    """Return the indices of the half of the abundant genes that varies least between the types."""
    means = profiles.mean(0)
    abundant = np.flatnonzero(means >= min(means.mean(), means.max()))  # the mean of equal values can round up
    variation = profiles[:, abundant].std(0) / means[abundant]
    return abundant[variation <= np.median(variation)]


def _estimate_lower_spread(residuals: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Return each row's standard deviation (mixtures x 1) from its lower tail, which added counts affect least."""
    weights = np.ones_like(residuals) if weights is None else weights
    low, high = np.quantile(residuals, [_QUANTILE, 2 * _QUANTILE], 1, weights=weights, method="inverted_cdf")[..., None]
    # In a normal distribution, the mean below the 15% quantile is 1.03 standard deviations below the 30% quantile.
    return np.maximum(high - np.average(residuals, 1, weights * (residuals <= low), keepdims=True), 0.01)
