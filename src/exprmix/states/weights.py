"""Per-cell estimates under a fixed model: loadings, deviance, embedding coordinates and confidence intervals."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.special import ndtri

from exprmix.backends.parameters import ModelParameters
from exprmix.backends.protocol import CountChunk
from exprmix.counts.in_memory import InMemoryCounts
from exprmix.counts.sources import CountSource
from exprmix.model.cell_step import UnconstrainedShares, compute_cell_deviance, solve_chunk_loadings, solve_loadings
from exprmix.states.initialization import compute_pearson_residuals

CONFIDENCE = 0.95
_MAX_EMBEDDING_CELLS, _MAX_RESIDUAL_CELLS = 2000, 1500


@dataclass(frozen=True)
class Embedding:
    """Maps cells to the principal axes of denoised log expression."""

    levels: np.ndarray  # states x genes: the expected counts of a pure cell of median depth
    axes: np.ndarray  # genes x dimensions
    origins: np.ndarray  # batches x dimensions
    radius: float

    def compute_scores(self, chunk: CountChunk, loadings: np.ndarray) -> np.ndarray:
        """Return cells x (denoised, observed) x dimensions: log counts along the axes, not centred."""
        logged = chunk.transform_counts(self.levels[0].sum() / np.maximum(chunk.totals, 1e-6), np.log1p)
        return np.stack([_denoise_counts(self.levels, loadings) @ self.axes, logged.multiply_matrix(self.axes)], 1)

    def embed_chunk(self, chunk: CountChunk, loadings: np.ndarray) -> np.ndarray:
        """Return cells x dimensions: midway between denoised and observed counts, which keep what the states omit.

        Far from the origin only the direction matters, since depth and purity spread cells of one type along a ray.
        """
        points = (self.compute_scores(chunk, loadings).sum(1) - self.origins[chunk.batch]) * (chunk.totals[:, None] > 0)
        return points / np.hypot(np.linalg.norm(points, axis=1, keepdims=True), self.radius / 2)


def fit_embedding(cells: InMemoryCounts, model: ModelParameters) -> Embedding:
    """Return the embedding of the training `cells`, with K dimensions and an origin for each batch."""
    loadings, has_counts = solve_loadings(cells, model), cells.totals > 0
    levels = (np.median(cells.totals[has_counts]) * model.normalize_profiles().profiles).astype(np.float32)
    deviations, batch = cells.log_standard_deviations + 0.05, cells.batch[has_counts]
    indices = np.flatnonzero(has_counts)[:: 1 + has_counts.sum() // _MAX_EMBEDDING_CELLS]
    table = (_denoise_counts(levels, loadings[indices]) / deviations).astype(np.float32)
    table -= table.mean(0)
    # The axes lie close to the span of the log profiles, so one step of subspace iteration finds them.
    basis = np.linalg.qr(table.T @ (table @ (np.log1p(levels) / deviations).T.astype(np.float32)))[0]
    axes = basis @ np.linalg.svd(table @ basis, full_matrices=False)[2].T / deviations[:, None]

    uncentred = Embedding(levels, axes.astype(np.float32), np.zeros((cells.n_batches, axes.shape[1])), 1.0)
    scores = cells.stack_results(uncentred.compute_scores, cells.split_by_chunk(loadings))
    denoised, observed = scores[has_counts].swapaxes(0, 1)
    members = batch == np.arange(cells.n_batches)[:, None]
    origins = 2 * denoised.mean(0) + members @ (observed - denoised) / np.maximum(members.sum(1), 1)[:, None]
    radius = np.median(np.linalg.norm(denoised + observed - origins[batch], axis=1))
    return replace(uncentred, origins=origins, radius=float(radius) + 1e-9)


def _denoise_counts(levels: np.ndarray, loadings: np.ndarray) -> np.ndarray:
    return np.log1p((loadings / (loadings.sum(1, keepdims=True) + 1e-30)).astype(np.float32) @ levels)


@dataclass
class Projection:
    loadings: np.ndarray  # cells x states
    deviance: np.ndarray  # cells x (deviance, its standard error)
    points: np.ndarray  # cells x dimensions; no columns without an embedding

    @classmethod
    def from_counts(cls, cells: CountSource, model: ModelParameters, embedding: Embedding | None = None) -> Projection:
        table = cells.stack_results(partial(_project_chunk, model, embedding))
        return cls(*np.split(table, [model.n_states, model.n_states + 2], 1))

    def compute_deviance_limit(self) -> float:
        """Return the outlier threshold: 6 median absolute deviations, and at least 10%, above the median deviance."""
        if not len(deviance := self.deviance[self.loadings.any(1), 0]):
            return np.inf
        median = np.median(deviance)
        return float(max(median + 6 * np.median(np.abs(deviance - median)), 1.1 * median))

    def flag_high_deviance_cells(self, limit: float) -> np.ndarray:
        """Return the mask of cells whose deviance is above `limit`, and also 4 standard errors above 1."""
        deviance, error = self.deviance.T
        return (deviance > limit) & (deviance > 1 + 4 * error)


def _project_chunk(model: ModelParameters, embedding: Embedding | None, chunk: CountChunk) -> np.ndarray:
    loadings = solve_chunk_loadings(chunk, model)
    points = [embedding.embed_chunk(chunk, loadings)] if embedding else []
    return np.hstack([loadings, compute_cell_deviance(chunk, model, loadings), *points], dtype=np.float32)


def estimate_variance_factor(
    cells: InMemoryCounts, model: ModelParameters, loadings: np.ndarray, rng: np.random.Generator
) -> float:
    """Return the variance of a weight over that from counting noise.

    Real cells vary in ways that move many genes together. Orthogonal to the states' span that shows in the residuals;
    within it, it changes the weights. The two are assumed equally strong. The strength is the residuals' largest
    variance in any direction, minus that after random signs have removed their correlations.
    """
    indices = np.flatnonzero(loadings.any(1))
    residuals = compute_pearson_residuals(cells, model, loadings, indices[:: 1 + len(indices) // _MAX_RESIDUAL_CELLS])
    decorrelated = residuals * rng.choice(np.array([-1, 1], np.float32), residuals.shape)
    return 1 + max(_estimate_top_variance(residuals, rng) - _estimate_top_variance(decorrelated, rng), 0)


def _estimate_top_variance(table: np.ndarray, rng: np.random.Generator) -> float:
    axes = rng.standard_normal((table.shape[1], 8), np.float32)
    for _ in range(8):
        axes = np.linalg.qr(table.T @ (table @ axes))[0]
    return float(np.linalg.norm(table @ axes, 2) ** 2 / len(table))


def compute_intervals(
    cells: CountSource, model: ModelParameters, genes: np.ndarray, loadings: np.ndarray, variance_factor: float
) -> np.ndarray:
    """Return (lower, upper) x cells x states: Wald intervals of the weights. `cells` has only `genes` of `model`."""
    task = partial(_compute_chunk_intervals, model.select_genes(genes), variance_factor, model.state_sizes)
    return cells.stack_results(task, cells.split_by_chunk(loadings)).swapaxes(0, 1)


def _compute_chunk_intervals(
    model: ModelParameters, variance_factor: float, state_sizes: np.ndarray, chunk: CountChunk, loadings: np.ndarray
) -> np.ndarray:
    estimate = UnconstrainedShares.from_chunk(chunk, model, loadings, state_sizes[chunk.batch])
    margin = ndtri((1 + CONFIDENCE) / 2) * np.sqrt(variance_factor * estimate.variances)
    bounds = np.stack([estimate.shares - margin, estimate.shares + margin], 1).clip(0, 1)
    bounds[~loadings.any(1)] = [[0], [1]]
    return bounds.astype(np.float32)
