"""Negative binomial regressions with a log link: one design, and a fit for each row of a table of counts."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.special import xlogy

from exprmix._core.threads import map_in_threads

_MAX_STEPS, _DEVIANCE_TOLERANCE = 30, 1e-4
_MAX_STEP_LENGTH, _RIDGE = 3.0, 1e-6
_VANISHING = 1e-2  # a mean that a coefficient on its way to minus infinity has reached
_CHUNK_VALUES = 2**19


@dataclass(frozen=True)
class DesignMatrix:
    """The columns of `terms` (samples x terms), and an intercept for each code in `blocks`; together of full rank.

    Blocks are disjoint, so their intercepts are eliminated from the normal equations by a Schur complement. The cost
    is then linear in the number of samples, however many blocks there are.
    """

    terms: np.ndarray
    blocks: np.ndarray | None = None

    def drop_term(self, index: int) -> DesignMatrix:
        return DesignMatrix(np.delete(self.terms, index, 1), self.blocks)

    @cached_property
    def _indicators(self) -> sparse.csr_array:
        """Samples x blocks."""
        sample_count = len(self.terms)
        if self.blocks is None:
            return sparse.csr_array((sample_count, 0))
        codes = np.unique(self.blocks, return_inverse=True)[1]
        return sparse.csr_array((np.ones(sample_count), (np.arange(sample_count), codes)))

    @cached_property
    def _block_terms(self) -> sparse.csr_array:
        """Samples x (blocks * terms): each sample's terms, in the columns of its block."""
        (sample_count, term_count), (samples, blocks) = self.terms.shape, self._indicators.nonzero()
        columns = blocks[:, None] * term_count + np.arange(term_count)
        entries = self.terms[samples].ravel(), (samples.repeat(term_count), columns.ravel())
        return sparse.csr_array(entries, (sample_count, self._indicators.shape[1] * term_count))

    @cached_property
    def _term_products(self) -> np.ndarray:
        return (self.terms[:, :, None] * self.terms[:, None]).reshape(len(self.terms), -1)

    def _eliminate_blocks(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return, per row of `weights`: the blocks' total weights, their mean terms, and the terms' information."""
        row_count, term_count = len(weights), self.terms.shape[1]
        totals = weights @ self._indicators + _RIDGE
        sums = (weights @ self._block_terms).reshape(*totals.shape, term_count)
        means = sums / totals[..., None]
        information = (weights @ self._term_products).reshape(row_count, term_count, term_count)
        if self.blocks is not None:
            information -= means.mT @ sums
        return totals, means, information + _RIDGE * np.eye(term_count)

    def solve_weighted(self, weights: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the terms' coefficients and the fitted values of the weighted least-squares fit of `scores / weights`.

        `scores` is rows x samples. `weights` has the same shape, or one row that serves all.
        """
        totals, means, information = self._eliminate_blocks(weights)
        block_scores = scores @ self._indicators
        coefficients = np.linalg.solve(information, (scores @ self.terms - np.vecmat(block_scores, means))[..., None])
        intercepts = block_scores / totals - np.matvec(means, coefficients[..., 0])
        return coefficients[..., 0], coefficients[..., 0] @ self.terms.T + intercepts @ self._indicators.T

    def compute_uncertainty(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the coefficients' variances (rows x terms) and the leverages (rows x samples) under `weights`."""
        totals, means, information = self._eliminate_blocks(weights)
        covariance = np.linalg.inv(information)
        cross = means @ covariance
        fitted_variances = (
            covariance.reshape(len(weights), -1) @ self._term_products.T
            - 2 * cross.reshape(len(weights), -1) @ self._block_terms.T
            + (np.vecdot(cross, means) + 1 / totals) @ self._indicators.T
        )
        return np.einsum("rtt->rt", covariance), weights * fitted_variances


@dataclass
class Regression:
    coefficients: np.ndarray  # rows x terms
    variances: np.ndarray  # of those
    means: np.ndarray  # rows x samples
    deviance: np.ndarray
    freedom: np.ndarray  # residual degrees of it; zeros that are fitted exactly have none


def fit_regressions(
    counts: np.ndarray, sizes: np.ndarray, design: DesignMatrix, dispersion: np.ndarray, *, deviance_only: bool = False
) -> Regression:
    """Fit mean = sizes * exp(linear predictor). `sizes` broadcasts to `counts`; `dispersion` has a value per row."""
    sizes = np.broadcast_to(sizes, counts.shape)
    chunk_count = 1 + counts.size * (design.terms.shape[1] + 2) // _CHUNK_VALUES
    chunks = np.array_split(np.arange(len(counts)), min(chunk_count, len(counts)))
    fits = map_in_threads(
        lambda rows: _fit_chunk(counts[rows], sizes[rows], design, dispersion[rows, None], deviance_only), chunks
    )
    return Regression(*map(np.concatenate, zip(*fits, strict=True)))


def _compute_deviance(counts: np.ndarray, means: np.ndarray, dispersion: np.ndarray) -> np.ndarray:
    spread = np.log1p((counts - means) / (means + 1 / dispersion))
    return 2 * (xlogy(counts, counts / means) - (counts + 1 / dispersion) * spread).sum(1)


def _fit_chunk(
    counts: np.ndarray, sizes: np.ndarray, design: DesignMatrix, dispersion: np.ndarray, deviance_only: bool
) -> tuple[np.ndarray, ...]:
    """Newton's method. A row whose deviance rises tries again with half the step."""
    rates = (counts.sum(1, keepdims=True) + 0.1) / sizes.sum(1, keepdims=True)
    log_rates = np.log((counts + 0.1 * rates * sizes) / sizes)
    coefficients, predictor = design.solve_weighted(np.ones((1, counts.shape[1])), log_rates)
    means = sizes * np.exp(predictor)
    deviance = _compute_deviance(counts, means, dispersion)
    step_limits, rows = np.ones(len(counts)), np.arange(len(counts))
    for _ in range(_MAX_STEPS):
        y, mu, a = counts[rows], means[rows], dispersion[rows]
        damping = 1 / (1 + a * mu)
        step, shift = design.solve_weighted(mu * (1 + a * y) * damping**2, (y - mu) * damping)
        scale = (step_limits[rows] / np.maximum(np.abs(shift).max(1) / _MAX_STEP_LENGTH, 1))[:, None]
        moved = mu * np.exp(scale * shift)
        gain = deviance[rows] - _compute_deviance(y, moved, a)
        is_better, better = gain > 0, rows[gain > 0]
        coefficients[better] += (scale * step)[is_better]
        means[better], deviance[better] = moved[is_better], deviance[better] - gain[is_better]
        step_limits[rows] = np.where(is_better, 1, step_limits[rows] / 2)
        if not len(rows := rows[np.abs(gain) > _DEVIANCE_TOLERANCE]):
            break
    if deviance_only:
        return coefficients, np.empty(0), means, np.maximum(deviance, 0), np.empty(0)
    variances, leverages = design.compute_uncertainty(means / (1 + dispersion * means))
    freedom = ((1 - leverages) * ((counts > 0) | (means > _VANISHING * rates * sizes))).sum(1)
    return coefficients, variances, means, np.maximum(deviance, 0), freedom
