"""Initial states: k-means on principal components of log-normalised counts, plus groups of poorly fitted cells."""

from dataclasses import replace

import numpy as np

from exprmix.backends.parameters import ModelParameters
from exprmix.cluster.kmeans import find_best_partition
from exprmix.counts.in_memory import InMemoryCounts
from exprmix.counts.sources import get_learnable_batch_mask
from exprmix.model.cell_step import compute_cell_deviance

LABEL_WEIGHT = 0.75
_POWER_ITERATIONS, _OVERSAMPLING = 3, 8  # of the randomised subspace iteration
_FACTOR_ITERATIONS = 10
_MIN_CELLS_PER_CLUSTER = 6
_MAX_OUTLIER_CELLS, _MAX_RESIDUAL_STATES, _MIN_GROUP_SIZE = 200, 3, 3


def get_max_clusters(cells: InMemoryCounts) -> int:
    return int(np.count_nonzero(cells.totals)) // _MIN_CELLS_PER_CLUSTER


def partition_cells(cells: InMemoryCounts, n_clusters: int, rng: np.random.Generator) -> np.ndarray:
    """Return each cell's k-means label; 0 for a cell without counts."""
    labels = np.zeros(cells.n_cells, np.intp)
    if n_clusters > 1 and len(indices := np.flatnonzero(cells.totals)):
        scores = compute_principal_components(cells, n_clusters, rng)[0][indices]
        if cells.batch.any():
            scores = _align_batches(scores, cells.batch[indices], n_clusters, rng)
        labels[indices] = find_best_partition(scores, min(n_clusters, len(scores)), rng, n_init=2)[0]
    return labels


def compute_principal_components(
    cells: InMemoryCounts, dimensions: int, rng: np.random.Generator, *, scale_genes: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """Return the scores (cells x `dimensions`), centred by batch, and their axes (genes x `dimensions`) on log counts.

    `scale_genes` divides each gene by the root of its standard deviation, which emphasises the markers of rare types.
    """
    scales, variances = cells.split_by_chunk(cells.depth_scales), np.ones((cells.n_genes, 1), np.float32)
    logged = cells.map_chunks(lambda chunk, part: chunk.transform_counts(part, np.log1p), scales)
    if scale_genes:
        variances /= cells.log_standard_deviations[:, None] + 0.01
    gene_scales = np.sqrt(variances)
    membership = (cells.batch[:, None] == np.arange(cells.n_batches)).astype(np.float32)
    averaging = membership.T / np.maximum(membership.sum(0), 1)[:, None]

    def compute_scores(axes: np.ndarray) -> np.ndarray:
        scores = np.concatenate(cells.map_chunks(lambda _, chunk: chunk.multiply_matrix(axes * gene_scales), logged))
        return scores - (averaging @ scores)[cells.batch]

    scores = compute_scores(rng.standard_normal((cells.n_genes, dimensions + _OVERSAMPLING), np.float32))
    for _ in range(_POWER_ITERATIONS):
        axes = cells.sum_results(lambda _, chunk, part: chunk.pool_cells(part), logged, cells.split_by_chunk(scores)).T
        rotation, lengths = _compute_svd(axes := axes * gene_scales)
        scores = compute_scores(axes := axes @ (rotation / lengths))
    leading = _compute_svd(scores)[0][:, :dimensions]
    return (scores @ leading).astype(np.float32), axes * gene_scales @ leading


def _compute_svd(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the right singular vectors and singular values of a tall `table`, largest first, by its Gram matrix."""
    table = table.astype(np.float64)
    squares, rotation = np.linalg.eigh(table.T @ table)
    return rotation[:, ::-1], np.sqrt(np.maximum(squares[::-1], 1e-12 * squares[-1] + 1e-30))


def _align_batches(scores: np.ndarray, batch: np.ndarray, n_states: int, rng: np.random.Generator) -> np.ndarray:
    """Return `scores` with batches centred within successively finer clusters, so that initial states span batches."""
    n_batches = batch.max() + 1
    for n_clusters in np.unique(np.linspace(0, n_states, 6)[1:-1].round().clip(2, len(scores)).astype(int)):
        labels, centres = find_best_partition(scores, n_clusters, rng, n_init=1)
        group = labels * n_batches + batch
        offsets = np.column_stack([np.bincount(group, column) for column in (scores - centres[labels]).T])
        scores = (scores - (offsets / (np.bincount(group) + 5)[:, None])[group]).astype(np.float32)
    return scores


def initialize_from_labels(
    cells: InMemoryCounts, labels: np.ndarray, n_states: int, dispersion: np.ndarray
) -> tuple[ModelParameters, np.ndarray]:
    """Return a model with the pooled profile of each label, and loadings (cells x states) that favour the label."""
    members = labels[:, None] == np.arange(n_states)
    factors = estimate_batch_factors(cells, members)
    model = ModelParameters(estimate_profiles(cells, members, factors), dispersion, factors)
    return model, soften_labels(labels, n_states) * cells.totals[:, None] / model.state_sizes[cells.batch]


def soften_labels(labels: np.ndarray, n_states: int, label_weight: float = LABEL_WEIGHT) -> np.ndarray:
    """Return cells x states: `label_weight` on each cell's label, and the remainder divided equally."""
    if n_states == 1:
        return np.ones((len(labels), 1))
    return np.where(labels[:, None] == np.arange(n_states), label_weight, (1 - label_weight) / (n_states - 1))


def estimate_batch_factors(cells: InMemoryCounts, members: np.ndarray | None = None) -> np.ndarray:
    """Return batches x genes: pooled expression over its geometric mean across batches, shrunk for low counts.

    With `members` (cells x groups), batches are compared within groups, so that their composition has no effect.
    """
    factors, learned = np.ones((cells.n_batches, cells.n_genes)), np.flatnonzero(get_learnable_batch_mask(cells))
    if len(learned) < 2:
        return factors
    members = np.ones((cells.n_cells, 1)) if members is None else members
    by_batch, by_group = cells.pool_cells(cells.batch[:, None] == learned), cells.pool_cells(members) + 1e-9
    totals = exposure = _sum_totals_by_batch(cells, members)
    for _ in range(_FACTOR_ITERATIONS):
        profiles = by_group / (exposure @ factors + 1e-9)
        logs = np.log((by_batch + 2) / (exposure.T[learned] @ profiles + 2))
        factors[learned] = np.exp(logs - logs.mean(0))
        exposure = totals / (profiles @ factors.T)
    return factors


def estimate_profiles(cells: InMemoryCounts, members: np.ndarray, batch_factors: np.ndarray) -> np.ndarray:
    """Return groups x genes: the pooled profiles of `members` (cells x groups), shrunk towards the overall profile."""
    pooled, exposure = cells.pool_cells(members), _sum_totals_by_batch(cells, members) @ batch_factors
    overall, prior = (pooled.sum(0) + 0.1) / (exposure.sum(0) + 1), 0.1 * cells.n_genes
    profiles = (pooled + prior * overall) / (exposure + prior)
    return profiles / profiles.sum(1, keepdims=True)


def _sum_totals_by_batch(cells: InMemoryCounts, members: np.ndarray) -> np.ndarray:
    return np.array([np.bincount(cells.batch, column * cells.totals, cells.n_batches) for column in members.T])


def add_residual_states(
    cells: InMemoryCounts, model: ModelParameters, loadings: np.ndarray
) -> tuple[ModelParameters, np.ndarray]:
    """Return `model` and `loadings` with a state for each group of high-deviance cells whose residuals correlate."""
    parts = cells.split_by_chunk(loadings)
    deviance, error = cells.stack_results(lambda chunk, part: compute_cell_deviance(chunk, model, part), parts).T
    z_scores = (deviance - np.median(deviance)) / error
    outliers = np.argsort(-z_scores, kind="stable")[: min(_MAX_OUTLIER_CELLS, np.count_nonzero(z_scores > 3))]
    residuals = compute_pearson_residuals(cells, model, loadings, outliers)
    similarity = residuals @ residuals.T * (1 - np.eye(len(outliers)))
    members = np.zeros((cells.n_cells, _MAX_RESIDUAL_STATES), bool)
    for group in members.T[: len(outliers) // _MIN_GROUP_SIZE]:
        leading = np.linalg.eigh(similarity)[1][:, -1]
        is_member = leading / leading[np.abs(leading).argmax()] > 1 / 3
        group[outliers[is_member]], similarity[is_member], similarity[:, is_member] = True, 0, 0
    if not (members := members[:, members.sum(0) >= _MIN_GROUP_SIZE]).size:
        return model, loadings
    loadings = loadings * model.profiles.sum(1)
    depths = loadings.sum(1, keepdims=True)
    profiles = np.vstack([model.normalize_profiles().profiles, estimate_profiles(cells, members, model.batch_factors)])
    extended = np.hstack([loadings, depths * (3 * members + 0.01)])
    return replace(model, profiles=profiles), extended * (depths / (extended.sum(1, keepdims=True) + 1e-30))


def compute_pearson_residuals(
    cells: InMemoryCounts, model: ModelParameters, loadings: np.ndarray, indices: np.ndarray
) -> np.ndarray:
    """Return the dense residuals of the cells at `indices`, regularised and clipped so that no count dominates."""
    means = (loadings[indices] @ model.profiles * model.batch_factors[cells.batch[indices]]).astype(np.float32)
    deviations = np.sqrt(means * (1 + model.dispersion.astype(np.float32) * means) + 0.05)
    return ((cells.counts[indices].toarray() - means) / deviations).clip(-5, 5)
