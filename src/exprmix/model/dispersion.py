"""The saturated log-likelihood, which depends only on counts and dispersions, and the step that learns dispersions.

log-likelihood = saturated log-likelihood - half deviance. The back end gives the deviance. The saturated term takes
each count as its own mean, so it is a sum over each gene's histogram and needs no pass over the cells.
"""

from functools import cache, cached_property
from typing import Any

import numpy as np
from scipy.special import betaln, digamma

from exprmix._core.messages import InputError
from exprmix.backends.protocol import BIN_VALUES, GeneMeasures

INITIAL_DISPERSION = 0.1
_LOG_GRID, _SPACING = np.linspace(np.log(1e-5), np.log(1e3), 62, retstep=True)
_PRIOR_PRECISION = 0.5  # of log dispersions around their mean over genes


def parse_dispersion(inverse_dispersion: Any, n_genes: int) -> np.ndarray | None:
    """Return each gene's dispersion from a user's `inverse_dispersion`, or None if that is None."""
    if inverse_dispersion is None:
        return None
    sizes = np.asarray(inverse_dispersion)
    if sizes.dtype.kind not in "iuf" or sizes.shape not in ((), (n_genes,), (1, n_genes)) or not (sizes >= 1e-9).all():
        raise InputError(f"The inverse dispersion must be above 0: one number, or one for each of {n_genes:,} genes.")
    return np.broadcast_to(1 / sizes.ravel().astype(np.float64), n_genes).copy()


class SaturatedLikelihood:
    """The saturated log-likelihood of `n_cells` cells as a function of the dispersions, from their `histogram`."""

    def __init__(self, histogram: np.ndarray, n_cells: int) -> None:
        self._frequencies, self.n_cells = histogram[1:], n_cells

    @cached_property
    def _curves(self) -> np.ndarray:
        return np.tensordot(self._frequencies, _tabulate_log_densities()[: len(self._frequencies)], (0, 0))

    def compute_total(self, dispersion: np.ndarray) -> float:
        bins, genes = np.nonzero(self._frequencies)
        return float(self._frequencies[bins, genes] @ _compute_log_density(BIN_VALUES[bins + 1], dispersion[genes]))

    def interpolate_by_gene(self, dispersion: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each gene's value and its slope in log dispersion, by cubic Hermite interpolation on a grid."""
        position = np.clip((np.log(dispersion) - _LOG_GRID[0]) / _SPACING, 0, len(_LOG_GRID) - 1.000001)
        knot, genes = position.astype(np.intp), np.arange(len(position))
        (value, slope), (next_value, next_slope) = self._curves[genes, :, knot].T, self._curves[genes, :, knot + 1].T
        cubic = slope + next_slope - 2 * (next_value - value)
        quadratic, t = next_value - value - slope - cubic, position - knot
        slopes = (slope + t * (2 * quadratic + 3 * t * cubic)) / _SPACING
        return value + t * (slope + t * (quadratic + t * cubic)), slopes


def _compute_log_density(count: np.ndarray, dispersion: np.ndarray) -> np.ndarray:
    """Return log P(count | mean = count), for `count` above 0."""
    r = 1 / np.maximum(dispersion, 1e-16)
    return -np.log(count) - betaln(count, r) - count * np.log1p(r / count) - r * np.log1p(count / r)


@cache
def _tabulate_log_densities() -> np.ndarray:
    """Return [bin, (value, slope per grid step), log dispersion]."""
    count, r = BIN_VALUES[1:, None], np.exp(-_LOG_GRID)
    slope = r * (np.log1p(count / r) - digamma(count + r) + digamma(r))
    return np.stack([_compute_log_density(count, 1 / r), slope * _SPACING], 1)


def compute_dispersion_penalty(dispersion: np.ndarray) -> float:
    return float(_PRIOR_PRECISION / 2 * np.var(np.log(dispersion)) * len(dispersion))


def update_dispersion(dispersion: np.ndarray, measures: GeneMeasures, saturated_slope: np.ndarray) -> np.ndarray:
    """Return the dispersions after a damped scoring step on their logs and on the mean of their prior."""
    logs, information = np.log(dispersion), measures.dispersion_information.sum(0)
    slope = measures.dispersion_slope.sum(0) + saturated_slope
    slope -= _PRIOR_PRECISION * (logs - logs.mean())
    curvature = dispersion**2 * information / 2 + np.abs(slope) / 1.5 + _PRIOR_PRECISION
    mean_step = np.mean(slope / curvature) / max(1 - np.mean(_PRIOR_PRECISION / curvature), 1e-3)
    step = (slope + _PRIOR_PRECISION * np.clip(mean_step, -0.5, 0.5)) / curvature
    return np.exp(np.clip(logs + step, _LOG_GRID[0], _LOG_GRID[-1]))
