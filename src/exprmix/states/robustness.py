"""Corrects three biases of maximum-likelihood profiles: outlier counts, drift of rare states, and simplex inflation."""

from dataclasses import replace
from functools import reduce

import numpy as np
from scipy import sparse
from scipy.special import erfcx

from exprmix._core.threads import map_in_threads
from exprmix.backends.parameters import ModelParameters
from exprmix.backends.protocol import FISHER_CURVATURE
from exprmix.counts.in_memory import InMemoryCounts
from exprmix.counts.sampling import sample_by_group
from exprmix.model.cell_step import UnconstrainedShares
from exprmix.model.gene_step import Priors
from exprmix.model.solver import Solution

_CLIP_FACTOR = 10.0  # a count is clipped at this times (1 + its mean)
_CLIP_ITERATIONS = 8
_MAX_SHRINK_ROUNDS, _STEPS_PER_ROUND = 10, 5
_VERTEX_TOLERANCE = 0.02  # on the largest move of a vertex in a round
_MAX_CELLS_PER_STATE, _MAX_CELLS, _MAX_COVARIANCE_ENTRIES = 300, 3000, 40_000_000
_INITIAL_SHRINKAGE, _MAX_STEP = 0.1, 0.25
_FLOOR_COUNTS, _MAX_FLOOR_FRACTION = 0.15, 0.01  # added to each gene; and the limit of their sum, per profile

# Lookup tables over z, many times faster than erfcx: cdf / pdf, and a normal's mean, truncated at 0, minus max(z, 0).
_Z_LIMIT, _Z_SPACING = 10, 2**-9
_Z_GRID = np.arange(-_Z_LIMIT, _Z_LIMIT + _Z_SPACING, _Z_SPACING)
_MILLS_RATIO = (np.sqrt(np.pi / 2) * erfcx(-_Z_GRID / np.sqrt(2))).astype(np.float32)
_TRUNCATION_OFFSET = (np.minimum(_Z_GRID, 0) + 1 / _MILLS_RATIO).astype(np.float32)


def clip_outlier_counts(cells: InMemoryCounts, model: ModelParameters, loadings: np.ndarray) -> InMemoryCounts:
    """Return `cells` with counts clipped at _CLIP_FACTOR x (1 + mean), with means re-estimated from clipped counts."""
    counts, data = cells.counts, cells.counts.data.copy()
    loadings, levels = loadings.astype(np.float32), model.profiles.astype(np.float32)
    entries = np.flatnonzero(data > _CLIP_FACTOR)
    rows, genes = np.searchsorted(counts.indptr, entries, "right") - 1, counts.indices[entries]

    def compute_limits(indices: np.ndarray) -> np.ndarray:
        means = np.einsum("ek,ke->e", loadings[rows[indices]], levels[:, genes[indices]])
        return np.ceil(_CLIP_FACTOR * (1 + means * model.batch_factors[cells.batch[rows[indices]], genes[indices]]))

    def refit_levels(group: np.ndarray) -> None:
        """Run Poisson EM on the clipped counts of the genes in `group`."""
        observed, factors = counts[:, group].toarray(), model.batch_factors[:, group].astype(np.float32)[cells.batch]
        exposure = loadings.T @ factors + 1e-9
        for _ in range(_CLIP_ITERATIONS):
            means = loadings @ levels[:, group] + 1e-9
            clipped = np.minimum(observed, _CLIP_FACTOR * (1 + means * factors))
            levels[:, group] *= loadings.T @ (clipped / means) / exposure

    slices = np.array_split(np.arange(len(entries)), 1 + len(entries) // 2**16)
    outlier_genes = np.unique(genes[data[entries] > np.concatenate([*map(compute_limits, slices)])])
    if not len(outlier_genes):
        return cells
    n_groups = min(len(outlier_genes), 1 + len(outlier_genes) * cells.n_cells // 2**18)
    list(map_in_threads(refit_levels, np.array_split(outlier_genes, n_groups)))
    data[entries] = np.minimum(data[entries], np.concatenate([*map(compute_limits, slices)]))
    return _replace_values(cells, data)


def clip_shared_outliers(cells: InMemoryCounts, solutions: list[Solution]) -> InMemoryCounts:
    """Return `cells` with each count clipped to the largest value that any of `solutions` allows.

    A count that one solution explains, such as a rare type's marker, thus still counts against the others.
    """
    clipped = (clip_outlier_counts(cells, solution.model, solution.loadings).counts.data for solution in solutions)
    return _replace_values(cells, reduce(np.maximum, clipped))


def _replace_values(cells: InMemoryCounts, data: np.ndarray) -> InMemoryCounts:
    return cells.replace_counts(sparse.csr_array((data, cells.counts.indices, cells.counts.indptr), cells.counts.shape))


def add_profile_prior(cells: InMemoryCounts, model: ModelParameters, loadings: np.ndarray, priors: Priors) -> Priors:
    """Return `priors` with the counts attributed to each free state as pseudo-counts, and with batch factors fixed.

    The negative binomial barely penalises a mean that is thirty times too high in a rare type's few cells. Without the
    prior, that state drifts to fit thousands of other cells, each of which has a small weight on it.
    """
    poisson = replace(model, dispersion=np.zeros(cells.n_genes))
    gradient = cells.compute_gene_statistics(poisson, loadings, FISHER_CURVATURE).derivatives.gradient.T
    exposure = ((cells.batch == np.arange(cells.n_batches)[:, None]) @ loadings).T @ model.batch_factors
    attributed = model.profiles * (exposure - gradient).clip(0)
    base = np.broadcast_to(priors.pseudo_counts, attributed.shape)
    return replace(priors, learn_batches=False, pseudo_counts=np.where(base > 0, base + attributed, 0))


def shrink_simplex(
    cells: InMemoryCounts, model: ModelParameters, loadings: np.ndarray, is_anchored: np.ndarray
) -> ModelParameters:
    """Return `model` with each profile, unless `is_anchored`, replaced by a mixture of the maximum-likelihood ones.

    Maximum likelihood expands the simplex until it covers the noise, so pure cells appear as mixtures. The span of the
    profiles is correct; only the vertices are wrong. Cells that lack a state scatter around the opposite face with
    known variance, so each face is moved until the weights fit "zero or positive, plus noise".
    """
    n_states = model.n_states
    if n_states == 1 or is_anchored.all() or np.count_nonzero(cells.totals) <= n_states:
        return model
    state_counts = loadings.sum(0, np.float64) * model.profiles.sum(1)
    per_state = min(_MAX_CELLS_PER_STATE, _MAX_CELLS // n_states, _MAX_COVARIANCE_ENTRIES // n_states**3)
    indices = np.sort(sample_by_group(np.where(cells.totals > 0, loadings.argmax(1), -1), per_state))
    cells, shares = cells.select_cells(indices), loadings[indices] * model.profiles.sum(1)
    model, depths = model.normalize_profiles(), shares.sum(1, keepdims=True)
    shares /= depths

    # Inflated profiles have genes at zero, where the noise is greatly underestimated, so the start is inside them.
    mixing = (1 - _INITIAL_SHRINKAGE) * np.eye(n_states) + _INITIAL_SHRINKAGE * shares.mean(0)
    prior, move = _WeightPrior(n_states), np.inf
    mixing[is_anchored] = np.eye(n_states)[is_anchored]
    for _ in range(_MAX_SHRINK_ROUNDS):
        models = [replace(model, profiles=mixing @ model.profiles)] * len(cells.bounds)
        estimates = cells.map_chunks(UnconstrainedShares.from_chunk, models, cells.split_by_chunk(shares * depths))
        vertices, shares = _move_faces(cells, estimates, prior)
        previous, mixing = mixing, np.maximum(vertices @ mixing, 0)
        mixing /= mixing.sum(1, keepdims=True)
        mixing[is_anchored] = previous[is_anchored]
        previous_move, move = move, np.abs(mixing - previous).sum(1).max() / 2
        if not _VERTEX_TOLERANCE < move < previous_move:  # converged, or no longer contracting
            break
    # Inflation also leaves rare genes at zero, where a single count in a new cell would be heavily penalised.
    floor = np.minimum(_FLOOR_COUNTS / (state_counts + 1e-30), _MAX_FLOOR_FRACTION / cells.n_genes) * ~is_anchored
    return replace(model, profiles=mixing @ model.profiles + floor[:, None]).normalize_profiles()


class _WeightPrior:
    """Per state, a weight is zero with `zero_probability`, and otherwise exponential with `mean`."""

    def __init__(self, n_states: int) -> None:
        self.zero_probability, self.mean = np.full(n_states, 0.5, np.float32), np.full(n_states, 0.3, np.float32)

    def denoise_shares(self, shares: np.ndarray, error: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the posterior mean of `shares` and their probability of being zero. Takes one EM step on the prior."""
        z = shares / error - error / self.mean
        index = ((z.clip(-_Z_LIMIT, _Z_LIMIT) + _Z_LIMIT) / _Z_SPACING + 0.5).astype(np.intp)
        odds = (1 / self.zero_probability - 1) / self.mean * error * _MILLS_RATIO.take(index)
        zero = 1 / (1 + odds)
        weights = odds * zero * error * (np.maximum(z, 0) + _TRUNCATION_OFFSET.take(index))
        zero_fraction, mean_weight = (np.einsum("ck->k", table) / len(table) for table in (zero, weights))
        self.zero_probability = np.clip(zero_fraction, 0.02, 0.98)
        self.mean = np.clip(mean_weight / (np.abs(1 - zero_fraction) + 1e-6), 0.05, 1)
        return weights, zero


def _move_faces(
    cells: InMemoryCounts, parts: list[UnconstrainedShares], prior: _WeightPrior
) -> tuple[np.ndarray, np.ndarray]:
    """Return the new vertices as mixtures of the old (K x K), and denoised weights. `parts` has one item per chunk."""
    shares, variance = np.concatenate([np.stack([part.shares, part.variances]) for part in parts], 1)
    variance, identity = np.maximum(variance, 1e-8), np.eye(shares.shape[1])
    error, products = np.sqrt(variance), np.einsum("ck,cj->ckj", shares, shares).reshape(len(shares), -1)
    off_face, vertices = (1 - identity)[:, :, None] * (1 - identity)[:, None], identity
    for _ in range(_STEPS_PER_ROUND):
        weights, zero = prior.denoise_shares(shares, error)
        score = (shares - weights) / variance
        # Face k tilts by the regression of its score on the other shares, corrected for their shared noise.
        # The last term imputes the other shares in cells where state k leaves them near zero.
        means = np.maximum(shares.mean(0), 1e-3) * (1 - identity)
        noise = sum(map(UnconstrainedShares.sum_covariances, parts, cells.split_by_chunk(score * score), strict=True))
        slope = score.T @ shares - noise
        slope = slope + np.einsum("ck,ck->k", score, weights)[:, None] * means / means.sum(1, keepdims=True)
        curvature = ((score * score + zero / variance).T @ products / 2).reshape(off_face.shape) * off_face
        ridge = 25 + 1e-5 * curvature.max((1, 2), keepdims=True)
        tilt = np.linalg.solve(curvature + ridge * identity, (slope * (1 - identity))[..., None])[..., 0]
        for axis in (0, 1):
            tilt /= np.maximum(np.abs(tilt).sum(axis, keepdims=True) / _MAX_STEP, 1)
        step = np.linalg.inv(identity - tilt).T
        step /= step.sum(1, keepdims=True)
        shares, vertices = shares @ np.linalg.inv(step).astype(np.float32), step @ vertices
    weights += 1e-4
    return vertices, weights / weights.sum(1, keepdims=True)
