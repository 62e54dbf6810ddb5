"""The functions of UNCURL's negative binomial mode, with its signatures. Rows are genes."""

from typing import Any

import numpy as np
from scipy import sparse

from exprmix._core.messages import InputError, log_warning
from exprmix._core.progress import show_progress
from exprmix._core.threads import use_threads
from exprmix._core.validation import Seed, check_integer, create_rng
from exprmix.backends.parameters import ModelParameters
from exprmix.counts import statistics
from exprmix.counts.in_memory import InMemoryCounts
from exprmix.counts.validation import name_invalid_counts, validate_counts
from exprmix.model.dispersion import parse_dispersion
from exprmix.model.gene_step import Priors
from exprmix.model.solver import Solution, StoppingRule, run_solver
from exprmix.states.initialization import estimate_profiles, soften_labels
from exprmix.states.other_genes import fit_remaining_genes
from exprmix.states.search import SearchConfig, check_state_count, find_states, fit_from_model


def _parse_counts(data: Any) -> sparse.csr_array:
    """Return the validated counts, cells x genes, of `data`, which is genes x cells."""
    names = (data.columns, data.index) if hasattr(data, "columns") else ()
    matrix = data if sparse.issparse(data) else np.asarray(data)
    if matrix.ndim != 2 or 0 in matrix.shape or matrix.dtype.kind not in "biuf":
        raise InputError(f"data must be a table of numbers, genes x cells, not {matrix.dtype} of shape {matrix.shape}.")
    with name_invalid_counts(*names):
        return validate_counts(matrix.T)


def find_nb_genes(data: Any) -> np.ndarray:
    """Find the overdispersed genes.

    Parameters
    ----------
    data
        Genes x cells: dense, sparse or a DataFrame.

    Returns
    -------
    For each gene, whether its mean is below 0.9 times its variance.
    """
    return statistics.flag_overdispersed_genes(_parse_counts(data))


def nb_fit(
    data: Any, P_init: Any = None, R_init: Any = None, epsilon: float = 1e-8, max_iters: int = 100
) -> tuple[np.ndarray, np.ndarray]:
    """Each gene's maximum-likelihood (P, R), with mean = R * P / (1 - P).

    Parameters
    ----------
    data
        Genes x cells: dense, sparse or a DataFrame.
    P_init, R_init, epsilon, max_iters
        UNCURL's start and stopping rule. The maximum is unique and is always reached, so they change nothing.

    Returns
    -------
    P and R. A gene that varies no more than Poisson has the limit, P = 0 and R = inf.
    """
    counts = _parse_counts(data)
    means, sizes = statistics.compute_gene_moments(counts)[0], statistics.estimate_inverse_dispersion(counts)
    return means / (means + sizes), sizes


def kmeans_pp(data: Any, k: int, centers: Any = None, *, random_state: Seed = None) -> tuple[np.ndarray, np.ndarray]:
    """k-means++ seeding of the cells under Poisson deviance.

    Parameters
    ----------
    data
        Genes x cells: dense, sparse or a DataFrame.
    k
        The number of centers.
    centers
        The first few, genes x any number.
    random_state
        A seed or a NumPy generator.

    Returns
    -------
    The centers, genes x k, and each cell's nearest.
    """
    counts, k = _parse_counts(data), check_integer(k, "k", 1)
    initial = np.empty((counts.shape[1], 0)) if centers is None else np.asarray(centers, np.float64)
    initial = initial.reshape(len(initial), -1) if initial.size else initial
    if len(initial) != counts.shape[1] or initial.shape[1] > k or not (np.isfinite(initial) & (initial >= 0)).all():
        raise InputError(f"centers must hold counts, with {counts.shape[1]:,} rows and at most {k} columns.")
    if k - initial.shape[1] > counts.shape[0]:
        raise InputError(f"k = {k:,} is more than the {counts.shape[0]:,} cells. Lower k.")
    seeds, assignments = statistics.seed_centres(counts, k, initial.T, create_rng(random_state))
    return seeds.T, assignments


def initialize_from_assignments(assignments: Any, k: int, max_assign_weight: float = 0.75) -> np.ndarray:
    """Starting weights from a clustering.

    Parameters
    ----------
    assignments
        Each cell's label, from 0 to k - 1.
    k
        The number of clusters.
    max_assign_weight
        The weight on a cell's label. The remainder is shared equally.

    Returns
    -------
    The weights, k x cells.

    Examples
    --------
    >>> initialize_from_assignments([1, 0], 2).tolist()
    [[0.25, 0.75], [0.75, 0.25]]
    """
    labels, k = np.asarray(assignments), check_integer(k, "k", 1)
    if labels.ndim != 1 or not np.isin(labels, np.arange(k)).all():
        raise InputError(f"assignments must be a vector of labels from 0 to {k - 1}.")
    if not 0 <= max_assign_weight <= 1:
        raise InputError(f"max_assign_weight must be from 0 to 1, not {max_assign_weight}.")
    return soften_labels(labels, k, max_assign_weight).T


def nb_estimate_state(
    data: Any,
    clusters: int,
    R: Any = None,
    init_means: Any = None,
    init_weights: Any = None,
    max_iters: int = 10,
    tol: float = 1e-4,
    disp: bool = True,
    inner_max_iters: int = 400,
    normalize: bool = True,
    *,
    random_state: Seed = 0,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
    """Fit states by maximum likelihood, with R held fixed.

    Parameters
    ----------
    data
        Genes x cells: dense, sparse or a DataFrame.
    clusters
        The number of states.
    R
        Each gene's inverse dispersion; by default `nb_fit` of the genes that `find_nb_genes` accepts, and inf for the
        others. Genes with R = inf take no part in W or ll, and get their Poisson profile.
    init_means
        A row for every gene, or for every gene that takes part. Its number of columns overrides `clusters`.
    init_weights
        Clusters x cells, or a label for each cell.
    max_iters, inner_max_iters, tol
        At most `max_iters` rounds of `inner_max_iters` sweeps, until a round moves neither W nor M by `tol`.
    disp
        Show progress.
    normalize
        Make each column of W sum to 1. Without it, M @ W is the fitted mean.
    random_state
        A seed or a NumPy generator.

    Returns
    -------
    tuple
        M (genes x clusters, in counts), W (clusters x cells, from 0 to 1), R, and the objective
        ll = sum((x + R) log(mu + R) - x log(mu)) / genes, over the genes that took part.
    """
    all_gene_counts, rng = InMemoryCounts(_parse_counts(data)), create_rng(random_state)
    sizes = _parse_sizes(all_gene_counts.counts, R)
    genes = np.flatnonzero(np.isfinite(sizes))
    if not len(genes):
        raise InputError("No gene has a finite R, as none varies more than Poisson. Give R, or use NBMixture.")
    means = _parse_means(init_means, genes, len(sizes))
    n_states = check_integer(clusters, "clusters", 1) if means is None else len(means)
    rounds = check_integer(max_iters, "max_iters", 1)
    stopping = StoppingRule(2e-6, check_integer(inner_max_iters, "inner_max_iters", 1))
    check_state_count(n_states)

    with use_threads(), show_progress(disp):
        cells = all_gene_counts.select_genes(genes)
        weights = _parse_weights(init_weights, n_states, cells.n_cells)
        solution = _run_first_round(cells, SearchConfig(n_states, 1 / sizes[genes], stopping), means, weights, rng)
        for _ in range(rounds - 1):
            if solution.converged:
                break
            before = _scale_factors(solution, solution.model)
            solution = run_solver(cells, solution.model, solution.loadings, Priors(False), stopping)
            after = _scale_factors(solution, solution.model)
            if all(np.linalg.norm(new - old) < tol * new.size for new, old in zip(after, before, strict=True)):
                break
        else:
            if not solution.converged:
                log_warning("The fit had not converged. Raise max_iters or inner_max_iters.")
        deviance = cells.compute_gene_statistics(solution.model, solution.loadings, None).half_deviance
        model = fit_remaining_genes(all_gene_counts, genes, solution.model, solution.loadings, 1 / sizes, robust=False)
    M, W = _scale_factors(solution, model)
    if normalize:
        depths = W.sum(0)
        M, W = M * depths.mean(), np.where(depths > 0, W, 1) / np.where(depths > 0, depths, n_states)
    return M, W, sizes, (deviance + statistics.compute_saturated_loss(cells.counts, sizes[genes])) / len(genes)


def _scale_factors(solution: Solution, model: ModelParameters) -> tuple[np.ndarray, np.ndarray]:
    """Return M for the genes of `model` and W, such that M @ W is the mean and the deepest cell's weights sum to 1."""
    sizes = solution.model.profiles.sum(1)
    scaled = solution.loadings.astype(np.float64) * sizes
    max_depth = max(scaled.sum(1).max(), 1e-30)
    return model.profiles.T * (max_depth / sizes), scaled.T / max_depth


def _parse_sizes(counts: sparse.csr_array, sizes: Any) -> np.ndarray:
    """Return each gene's R: `sizes` broadcast or, if that is None, the estimate for overdispersed genes and inf."""
    if sizes is None:
        sizes, genes = np.full(counts.shape[1], np.inf), np.flatnonzero(statistics.flag_overdispersed_genes(counts))
        sizes[genes] = statistics.estimate_inverse_dispersion(counts[:, genes])
        return sizes
    parse_dispersion(sizes, counts.shape[1])
    return np.broadcast_to(np.asarray(sizes, np.float64).ravel(), counts.shape[1]).copy()


def _parse_means(means: Any, genes: np.ndarray, n_genes: int) -> np.ndarray | None:
    if means is None:
        return None
    means = np.asarray(means, np.float64)
    if means.ndim != 2 or len(means) not in (n_genes, len(genes)) or not means.size:
        raise InputError(f"init_means must have {n_genes:,} or {len(genes):,} rows, but its shape is {means.shape}.")
    # UNCURL clips initial values to its bounds, so callers may pass negative ones, such as true means plus noise.
    return np.maximum(means[genes] if len(means) == n_genes else means, 0).T


def _parse_weights(weights: Any, n_states: int, n_cells: int) -> np.ndarray | None:
    if weights is None:
        return None
    weights = initialize_from_assignments(weights, n_states) if np.ndim(weights) == 1 else np.asarray(weights, float)
    if weights.shape != (n_states, n_cells) or not (np.isfinite(weights) & (weights >= 0)).all():
        raise InputError(f"init_weights must be {n_states} x {n_cells:,} and not negative, or a label for each cell.")
    return weights.T


def _run_first_round(
    cells: InMemoryCounts,
    config: SearchConfig,
    means: np.ndarray | None,
    weights: np.ndarray | None,
    rng: np.random.Generator,
) -> Solution:
    """Return the fit from `means` (states x genes) and `weights` (cells x states), or from a search without either."""
    assert config.dispersion is not None
    model = None if means is None else ModelParameters.from_profiles(means, config.dispersion)
    if weights is None:
        return (find_states(cells, config, rng) if model is None else fit_from_model(cells, config, model)).solution
    shares = (weights + 1e-3 * weights.max() + 1e-30) * (1 if means is None else means.sum(1) + 1e-30)
    shares /= shares.sum(1, keepdims=True)
    factors = np.ones((1, cells.n_genes))
    model = model or ModelParameters(estimate_profiles(cells, shares**2, factors), config.dispersion, factors)
    return run_solver(cells, model, shares * cells.totals[:, None], Priors(False), config.stopping)
