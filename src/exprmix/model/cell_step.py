"""The cell step of the solver: each cell's loadings given the model, and their uncertainty."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from exprmix.backends.parameters import ModelParameters
from exprmix.backends.protocol import FISHER_CURVATURE, STEP_CURVATURE, CountChunk, Derivatives
from exprmix.counts.sources import MIN_CHUNK_CELLS, CountSource

# Keeps every mean positive and float32 clear of denormals, and is too weak to change a weight noticeably.
PSEUDO_COUNT = 0.01
_TYPICAL_ITERATIONS, _EXACT_ITERATIONS = 8, 16  # of coordinate descent, by kind of curvature
_MAX_TYPICAL_STEPS, _MAX_STEPS = 8, 60  # cells that need more than the first get their exact curvature
# A cell has converged once a step gains fewer nats. A step on typical curvature leaves more of the gain to come.
_TYPICAL_TOLERANCE, _EXACT_TOLERANCE = 0.0025, 0.01


def update_loadings(
    chunk: CountChunk,
    model: ModelParameters,
    loadings: np.ndarray,
    typical_curvatures: np.ndarray | None,
    pseudo_count: float = PSEUDO_COUNT,
) -> tuple[np.ndarray, Derivatives]:
    """Return `loadings` after one Newton step, and the derivatives before it. Rows of zeros stay zero.

    If `typical_curvatures` is None, the step uses the exact ones.
    """
    is_exact, depths = typical_curvatures is None, _sum_rows(loadings)
    derivatives = chunk.compute_cell_derivatives(model, loadings, STEP_CURVATURE, diagonal=not is_exact)
    prior = pseudo_count * (depths > 0), pseudo_count * loadings.shape[1] / np.maximum(depths, 1e-20)
    iteration_count = _EXACT_ITERATIONS if is_exact else _TYPICAL_ITERATIONS
    return derivatives.solve_newton_step(loadings, prior, iteration_count, typical_curvatures), derivatives


def compute_loading_penalty(loadings: np.ndarray) -> float:
    """Return the negative log prior of the weights."""
    depths = _sum_rows(loadings)
    log_weights = np.log((loadings + (depths == 0)) / (depths + (depths == 0)))
    return -PSEUDO_COUNT * float(log_weights.sum(dtype=np.float64))


def solve_chunk_loadings(chunk: CountChunk, model: ModelParameters, pseudo_count: float = PSEUDO_COUNT) -> np.ndarray:
    """Return the optimal cells x K loadings. Each cell converges separately, so its result ignores the other cells."""
    loadings = (chunk.totals[:, None] / (model.n_states * model.state_sizes[chunk.batch])).astype(np.float32)
    indices, is_active = np.arange(len(loadings)), loadings[:, 0] > 0
    for step in range(_MAX_STEPS):
        if not is_active.any():
            break
        if np.count_nonzero(~is_active) >= max(len(indices) / 3, MIN_CHUNK_CELLS):
            chunk, indices, is_active = chunk.select_cells(is_active), indices[is_active], is_active[is_active]
        before, is_exact = loadings[indices] * is_active[:, None], step >= _MAX_TYPICAL_STEPS
        curvatures, tolerance = (None, _EXACT_TOLERANCE) if is_exact else (model.typical_curvatures, _TYPICAL_TOLERANCE)
        after, derivatives = update_loadings(chunk, model, before, curvatures, pseudo_count)
        loadings[indices[is_active]] = after[is_active]
        is_active &= _sum_rows(np.abs(derivatives.gradient * (after - before)))[:, 0] > 2 * tolerance
    return loadings


def solve_loadings(cells: CountSource, model: ModelParameters, pseudo_count: float = PSEUDO_COUNT) -> np.ndarray:
    return cells.stack_results(partial(solve_chunk_loadings, model=model, pseudo_count=pseudo_count))


def compute_cell_deviance(chunk: CountChunk, model: ModelParameters, loadings: np.ndarray) -> np.ndarray:
    """Return cells x 2: the ratio of the squared residuals to their expectation, and its standard error."""
    squares, expected = chunk.sum_squared_residuals(model, loadings).T
    expected = np.maximum(expected, 1e-6)
    return np.column_stack([squares / expected, np.sqrt(3 / expected)])


@dataclass
class UnconstrainedShares:
    """Cells' shares of the states without the constraint of non-negativity, and their covariance.

    Unlike the fitted shares, these are close to normal around the true value, even where that is 0.
    A cell's covariance, units * inverse - fitted correction' - correction fitted', is never formed.
    """

    shares: np.ndarray
    _fitted: np.ndarray
    _units: np.ndarray  # the share per unit of loading
    _inverse: np.ndarray  # cells x K x K: the covariance of the loadings with the shares, at a fixed depth
    _correction: np.ndarray

    @classmethod
    def from_chunk(
        cls, chunk: CountChunk, model: ModelParameters, loadings: np.ndarray, sizes: np.ndarray | float = 1.0
    ) -> UnconstrainedShares:
        """Return the unconstrained shares of loadings * sizes."""
        derivatives = chunk.compute_cell_derivatives(model, loadings, FISHER_CURVATURE)
        depths = (loadings * sizes).sum(1, keepdims=True)
        units = np.broadcast_to(sizes / np.where(depths > 0, depths, 1), loadings.shape).astype(np.float32)
        fitted = (loadings * units).astype(np.float32)
        # The ridge assumes only that shares are of order 1; it keeps duplicate states and empty cells finite.
        inverse = derivatives.invert_curvature(units**2)
        step, total_covariance = np.moveaxis(inverse @ np.dstack([-derivatives.gradient, units]), 2, 0) * units
        inverse *= units[:, None]
        # Only the part of a step that preserves the total changes the shares.
        correction = total_covariance - fitted * total_covariance.sum(1, keepdims=True) / 2
        return cls(fitted + step - fitted * step.sum(1, keepdims=True), fitted, units, inverse, correction)

    @property
    def variances(self) -> np.ndarray:
        return np.maximum(np.einsum("ckk->ck", self._inverse) * self._units - 2 * self._fitted * self._correction, 0)

    def sum_covariances(self, weights: np.ndarray) -> np.ndarray:
        """Return K x K, whose row k is the sum over cells of weights[cell, k] * row k of the cell's covariance."""
        direct = ((weights * self._units).T.copy()[:, None] @ self._inverse.swapaxes(0, 1))[:, 0]
        return direct - (weights * self._fitted).T @ self._correction - (weights * self._correction).T @ self._fitted


def _sum_rows(table: np.ndarray) -> np.ndarray:
    return np.einsum("ck->c", table)[:, None]  # several times faster than `sum` on short rows
