"""Model selection: propose too many states, fit them to some cells, and merge those that held-out cells reject."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import count

import numpy as np
from scipy.optimize import linear_sum_assignment

from exprmix._core.messages import InputError
from exprmix._core.progress import track_progress
from exprmix.backends.parameters import ModelParameters, compute_weights_and_depths
from exprmix.counts.in_memory import InMemoryCounts
from exprmix.counts.sources import get_learnable_batch_mask
from exprmix.model.cell_step import solve_loadings
from exprmix.model.gene_step import Priors
from exprmix.model.solver import Solution, StoppingRule, run_solver
from exprmix.states.initialization import add_residual_states, get_max_clusters, initialize_from_labels, partition_cells
from exprmix.states.merging import WEIGHT_SMOOTHING, Candidates, SplitHalfTest, find_batch_duplicates, merge_states
from exprmix.states.robustness import add_profile_prior, clip_outlier_counts, clip_shared_outliers
from exprmix.states.supervision import StateConstraints

MAX_STATES, MAX_PROPOSED_STATES = 100, 40
# All genes share one dispersion during the search. A learned one would grow until it hid the rare type that it marks.
_SEARCH_DISPERSION = 0.25
_SEARCH_TOLERANCE = 2e-4
_MAX_HELD_OUT = 100  # cells per initial cluster


@dataclass(frozen=True)
class SearchEffort:
    excess_fraction: float  # a given K is exceeded by this fraction of it, plus two, in the proposal
    initial_sweeps: int
    round_sweeps: int  # before each test
    retest: bool  # whether to refit and test again after a merge, or reuse the first test


THOROUGH, QUICK = SearchEffort(0.25, 12, 4, retest=True), SearchEffort(0, 3, 3, retest=False)


@dataclass(frozen=True)
class SearchConfig:
    n_states: int | None  # None keeps all supported states
    dispersion: np.ndarray | None = None  # per gene; None learns it
    stopping: StoppingRule = field(default_factory=StoppingRule)
    constraints: StateConstraints = field(default_factory=StateConstraints)
    robust: bool = False  # clip outlier counts and add the profile prior in the final fit
    effort: SearchEffort = THOROUGH

    def build_priors(self, cells: InMemoryCounts, n_states: int) -> Priors:
        pseudo_counts = self.constraints.compute_pseudo_counts(n_states)
        return Priors(self.dispersion is None, get_learnable_batch_mask(cells), pseudo_counts)


@dataclass
class SearchResult:
    solution: Solution
    redundant: np.ndarray  # per state: whether it is unsupported, and kept only because K was given
    stability: np.ndarray  # per state: the correlation of its held-out weights between the two halves of the genes
    rounds: np.ndarray  # rounds x (states tested, directions supported)
    merged_count: int = 0  # merges of batch duplicates
    # States x (profile, weight): the lowest correlation with another restart; NaN without one. Set by `search_states`.
    restart_correlations: np.ndarray = field(default_factory=lambda: np.empty((0, 2)))


def check_state_count(n_states: int | None) -> None:
    if n_states and n_states > MAX_STATES:
        raise InputError(f"K = {n_states:,} is above the limit of {MAX_STATES} states. Lower K.")


def find_states(cells: InMemoryCounts, config: SearchConfig, rng: np.random.Generator) -> SearchResult:
    """Return the fitted states of `cells`, constrained ones first, with batch duplicates merged."""
    n_states, tried = config.n_states, {0}
    results = list(_search_and_merge(cells, config, rng))
    if not n_states:
        return results[-1]
    # Each merge removes a state, so the search is repeated with that many more.
    result = results[0]
    while (excess := min(len(results) - 1, MAX_STATES - n_states)) not in tried and len(tried) <= 3:
        tried.add(excess)
        results = list(_search_and_merge(cells, replace(config, n_states=n_states + excess), rng))
        result = results[excess] if excess < len(results) else result
    return result


def fit_from_model(cells: InMemoryCounts, config: SearchConfig, model: ModelParameters) -> SearchResult:
    """Return the fit that starts from `model`, whose states are not tested."""
    n_states = model.n_states
    priors = config.build_priors(cells, n_states)
    solution = run_solver(cells, model, solve_loadings(cells, model), priors, config.stopping)
    return SearchResult(solution, np.zeros(n_states, bool), np.full(n_states, np.nan), np.empty((0, 2), int))


def rank_fits(cells: InMemoryCounts, config: SearchConfig, fits: list[SearchResult]) -> list[SearchResult]:
    """Sort `fits`, which have the same K, by the objective of their final models on the same counts, lowest first.

    Their traces are not comparable: each fit clipped different outliers, and may have merged states afterwards.
    """
    if len(fits) == 1:
        return fits
    if config.robust:
        cells = clip_shared_outliers(cells, [fit.solution for fit in fits])
    # A single sweep evaluates its initial model, and returns it unchanged.
    config = replace(config, stopping=StoppingRule(max_sweeps=1))
    return sorted(fits, key=lambda fit: fit_from_model(cells, config, fit.solution.model).solution.objective)


def compute_state_correlations(first: Solution, second: Solution) -> np.ndarray:
    """Return states x (profile, weight): each state's correlations with its match in `second`, of the same cells."""
    has_counts = first.loadings.any(1)
    scaled = (fit.loadings[has_counts] * fit.model.profiles.sum(1) + 1e-30 for fit in (first, second))
    weights = _correlate_rows(*((table / table.sum(1, keepdims=True)).T for table in scaled))
    similarity = np.dstack([_correlate_rows(first.model.profiles, second.model.profiles), weights])
    return similarity[linear_sum_assignment(similarity.sum(2), maximize=True)]


def _correlate_rows(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return Pearson's correlation of each row of `first` with each row of `second`; 1 for two constant rows."""
    first, second = (table - table.mean(1, keepdims=True) + 1e-9 for table in (first, second))
    return first @ second.T / np.outer(np.linalg.norm(first, axis=1), np.linalg.norm(second, axis=1))


def _search_and_merge(cells: InMemoryCounts, config: SearchConfig, rng: np.random.Generator) -> Iterator[SearchResult]:
    """Yield the result of one search, and then that after each merge of batch duplicates."""
    yield (result := _run_search(cells, config, rng))
    while pair := find_batch_duplicates(cells, result.solution, len(config.constraints)):
        solution = merge_states(cells, result.solution, pair, config.build_priors(cells, len(result.redundant) - 1))
        redundant, stability = (np.delete(values, pair[1]) for values in (result.redundant, result.stability))
        yield (result := SearchResult(solution, redundant, stability, result.rounds, result.merged_count + 1))


def _run_search(cells: InMemoryCounts, config: SearchConfig, rng: np.random.Generator) -> SearchResult:
    n_states, n_constrained, effort = config.n_states, len(config.constraints), config.effort
    max_testable = min(get_max_clusters(cells), cells.n_genes // 3)
    n_proposed = MAX_PROPOSED_STATES + n_constrained // 2
    if n_states:
        n_proposed = n_states + 2 + int(effort.excess_fraction * n_states)
    n_proposed = max(min(max_testable, n_proposed), n_states or 1, n_constrained)
    labels = partition_cells(cells, n_proposed, rng)
    is_held_out = _select_held_out_cells(np.where(cells.totals > 0, labels, -1), rng)
    if n_proposed == 1 or not max_testable or np.count_nonzero(is_held_out) < 2:  # too little data for a test
        n_states = n_states or max(n_constrained, 1)
        return fit_from_model(cells, config, _initialize_states(cells, labels % n_states, n_states, config)[0])
    training, held_out = (cells.select_cells(np.flatnonzero(mask)) for mask in (~is_held_out, is_held_out))

    initial = _initialize_states(training, labels[~is_held_out], n_proposed, config)
    proposed = add_residual_states(training, *_run_short_fit(training, *initial, config, effort.initial_sweeps))
    kept, supported_ids, rounds = _prune_states(training, held_out, *proposed, config)
    loadings = np.empty((cells.n_cells, len(kept.ids)), np.float32)
    loadings[~is_held_out] = kept.loadings
    loadings[is_held_out] = kept.test.weights * held_out.totals[:, None] / kept.model.state_sizes[held_out.batch]
    stability = np.diag(_correlate_rows(*kept.test.shares.swapaxes(1, 2)))
    solution = _run_final_fit(cells, kept.model, loadings, config)
    return SearchResult(solution, ~np.isin(kept.ids, supported_ids), stability, rounds)


def _select_held_out_cells(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a mask of every third cell of each cluster, so that a rare type is fitted and tested. -1 is no cluster."""
    order, rank = np.lexsort((rng.random(len(labels)), labels)), np.empty(len(labels), np.intp)
    rank[order] = np.arange(len(order)) - np.searchsorted(labels[order], labels[order])
    return (rank % 3 == 1) & (rank < 3 * _MAX_HELD_OUT) & (labels >= 0)


def _initialize_states(
    cells: InMemoryCounts, labels: np.ndarray, n_states: int, config: SearchConfig
) -> tuple[ModelParameters, np.ndarray]:
    dispersion = np.full(cells.n_genes, _SEARCH_DISPERSION) if config.dispersion is None else config.dispersion
    model, loadings = initialize_from_labels(cells, labels, n_states, dispersion)
    if np.count_nonzero(get_learnable_batch_mask(cells)) > 1:
        # Batch factors are nearly confounded with a weight that a whole batch shares, so they stay near their start.
        # Clusters pair dissimilar states of different batches; the states of a short fit do not.
        unconstrained = replace(config, constraints=StateConstraints())
        model, loadings = _run_short_fit(cells, model, loadings, unconstrained, THOROUGH.initial_sweeps)
        labels = compute_weights_and_depths(loadings, model, cells.batch)[0].argmax(1)
        model, loadings = initialize_from_labels(cells, labels, n_states, dispersion)
    return config.constraints.insert_profiles(cells, model) if config.constraints else (model, loadings)


def _run_short_fit(
    cells: InMemoryCounts, model: ModelParameters, loadings: np.ndarray, config: SearchConfig, sweeps: int
) -> tuple[ModelParameters, np.ndarray]:
    priors = replace(config.build_priors(cells, model.n_states), learn_dispersion=False)
    solution = run_solver(cells, model, loadings, priors, StoppingRule(_SEARCH_TOLERANCE, sweeps))
    return solution.model, solution.loadings


def _prune_states(
    cells: InMemoryCounts, held_out: InMemoryCounts, model: ModelParameters, loadings: np.ndarray, config: SearchConfig
) -> tuple[Candidates, np.ndarray, np.ndarray]:
    """Return the states to keep, the ids of the supported ones, and the rounds as in `SearchResult`."""
    n_states, n_constrained, ids, kept = config.n_states, len(config.constraints), np.arange(model.n_states), None
    rounds: list[tuple[int, int]] = []
    for _ in track_progress(count(), "Testing states", "rounds"):
        if not rounds or config.effort.retest:
            model, loadings = _run_short_fit(cells, model, loadings, config, config.effort.round_sweeps)
            candidates = Candidates(model, loadings, SplitHalfTest.from_counts(held_out, model, loadings), ids)
        n_unsupported = candidates.test.count_unsupported(n_constrained)
        rounds.append((len(ids), len(ids) - n_unsupported))
        if n_states and len(ids) > n_states:
            candidates = candidates.remove_states(len(ids) - n_states, n_constrained, only_unsupported=False)
        else:
            # With K given, further rounds only determine which states are redundant.
            kept = kept if n_states and kept else candidates
            if not n_unsupported:
                break
            candidates = candidates.remove_states(n_unsupported, n_constrained, only_unsupported=True)
        model, loadings, ids = candidates.model, candidates.loadings, candidates.ids
    assert kept is not None
    return kept, ids, np.array(rounds)


def _run_final_fit(cells: InMemoryCounts, model: ModelParameters, start: np.ndarray, config: SearchConfig) -> Solution:
    """Return the converged fit from the loadings `start`. Its trace excludes the sweeps with the profile prior."""
    priors = config.build_priors(cells, model.n_states)
    if not config.robust:
        return run_solver(cells, model, start, priors, config.stopping)
    loadings = solve_loadings(cells, model, WEIGHT_SMOOTHING)
    cells = clip_outlier_counts(cells, model, loadings)
    final = solution = run_solver(cells, model, loadings, priors, config.stopping)
    stopping = StoppingRule(_SEARCH_TOLERANCE, config.effort.round_sweeps)
    for _ in range(2):
        profile_prior = add_profile_prior(cells, final.model, final.loadings, priors)
        final = run_solver(cells, final.model, final.loadings, profile_prior, stopping)
    return replace(solution, model=final.model, loadings=final.loadings)
