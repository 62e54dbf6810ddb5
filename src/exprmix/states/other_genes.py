"""Profiles for the genes outside a fit, by regression on fixed loadings."""

import numpy as np

from exprmix._core.progress import track_progress
from exprmix.backends.parameters import ModelParameters
from exprmix.counts.in_memory import InMemoryCounts
from exprmix.counts.sampling import CountSummary, compute_sample_size, sample_by_group, scan_counts
from exprmix.counts.sources import StreamedCounts, get_learnable_batch_mask
from exprmix.model.dispersion import INITIAL_DISPERSION
from exprmix.model.gene_step import Priors
from exprmix.model.solver import StoppingRule, run_solver
from exprmix.states.initialization import estimate_batch_factors
from exprmix.states.robustness import clip_outlier_counts

_SAMPLED_CELLS, _MIN_CELLS_PER_STATE = 12_000, 400
_GENES_PER_GROUP = 4096  # a sweep holds K x K numbers for each
_STOPPING = StoppingRule(tolerance=2e-4, max_sweeps=30)


def sample_cells_by_state(cells: StreamedCounts, dominant: np.ndarray, n_states: int) -> CountSummary:
    """Return all cells with a `dominant` state or, for large data, up to an equal number from each state."""
    is_small = compute_sample_size(n_cells := int(np.count_nonzero(dominant >= 0)), n_states) == n_cells
    indices = sample_by_group(dominant, n_cells if is_small else max(_MIN_CELLS_PER_STATE, _SAMPLED_CELLS // n_states))
    return scan_counts(cells.label_progress("Sampling cells of each state"), indices)


def rescale_loadings(cells: InMemoryCounts, loadings: np.ndarray) -> np.ndarray:
    """Return `loadings` scaled to each cell's total over all genes, a better measure of depth than the fitted genes."""
    loadings, totals = loadings.astype(np.float64), cells.totals
    sizes, sums = np.ones(loadings.shape[1]), loadings.sum(0) + 1e-30
    for _ in range(20):  # Poisson regression of totals on loadings: states differ in their share of the fitted genes
        sizes *= (totals / (loadings @ sizes + 1e-30)) @ loadings / sums + 1e-6
    return loadings * (totals / (loadings @ sizes + 1e-30))[:, None]


def fit_remaining_genes(
    cells: InMemoryCounts,
    genes: np.ndarray,
    model: ModelParameters,
    loadings: np.ndarray,
    dispersion: np.ndarray | None,
    *,
    robust: bool,
) -> ModelParameters:
    """Return the model of all genes of `cells`, given the `model` of `genes`. An unexpressed gene's profile is zero."""
    profiles, factors = np.zeros((model.n_states, cells.n_genes)), np.ones((cells.n_batches, cells.n_genes))
    dispersions = np.zeros(cells.n_genes) if dispersion is None else dispersion.copy()
    remaining, indices = np.setdiff1d(cells.expressed_genes, genes), np.flatnonzero(loadings.any(1))
    cells, fits = cells.select_cells(indices), [(genes, model)]  # zero loadings cannot explain a count
    groups = np.array_split(remaining, -(-len(remaining) // _GENES_PER_GROUP)) if len(remaining) else []
    for group in track_progress(groups, "Fitting all genes", "groups"):
        group_dispersion = None if dispersion is None else dispersion[group]
        fits.append((group, _regress_genes(cells.select_genes(group), loadings[indices], group_dispersion, robust)))
    for group, fit in fits:
        profiles[:, group], dispersions[group], factors[:, group] = fit.profiles, fit.dispersion, fit.batch_factors
    return ModelParameters(profiles, dispersions, factors)


def _regress_genes(
    cells: InMemoryCounts, loadings: np.ndarray, dispersion: np.ndarray | None, robust: bool
) -> ModelParameters:
    members = np.square(loadings / (loadings.sum(1, keepdims=True) + 1e-30))
    pooled, exposure = cells.pool_cells(members), (members.T @ loadings.sum(1))[:, None]
    profiles = (pooled + (pooled.sum(0) + 0.01) * 0.05 * exposure / exposure.sum()) / (exposure + 1e-9) + 1e-12
    initial_dispersion = np.full(cells.n_genes, INITIAL_DISPERSION) if dispersion is None else dispersion
    initial = ModelParameters(profiles, initial_dispersion, estimate_batch_factors(cells))
    cells = clip_outlier_counts(cells, initial, loadings) if robust else cells
    priors = Priors(dispersion is None, get_learnable_batch_mask(cells))
    return run_solver(cells, initial, loadings, priors, _STOPPING, hold_loadings=True).model
