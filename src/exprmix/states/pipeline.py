"""The steps from counts to fitted states. Each has a heading of its name in docs/states-methods.md."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import partial
from typing import Any, get_type_hints

import numpy as np
from natsort import index_natsorted

from exprmix import __version__
from exprmix._core.messages import log_note
from exprmix.backends.parameters import ModelParameters, compute_weights_and_depths
from exprmix.counts.sampling import CountSummary, compute_depth_outlier_threshold
from exprmix.counts.sources import StreamedCounts
from exprmix.model.cell_step import solve_loadings
from exprmix.model.solver import MAX_EPOCHS, EpochResult, StoppingRule, run_epoch
from exprmix.states import search, training_data
from exprmix.states.clusters import StateKinds, cluster_cells
from exprmix.states.markers import rank_markers
from exprmix.states.other_genes import fit_remaining_genes, rescale_loadings, sample_cells_by_state
from exprmix.states.result import CellWeights, ClusterResult, FitResult, StateModel
from exprmix.states.robustness import add_profile_prior, shrink_simplex
from exprmix.states.search import SearchConfig, SearchEffort, SearchResult
from exprmix.states.supervision import Supervision
from exprmix.states.training_data import TrainingData
from exprmix.states.weights import Embedding, Projection, estimate_variance_factor, fit_embedding

# Returns the arrays of the named stage, from a checkpoint or else from the callable.
CheckpointStore = Callable[[str, Callable[[], dict[str, np.ndarray]]], dict[str, np.ndarray]]
CheckpointOpener = Callable[[str], CheckpointStore]  # takes the digest of the counts and the configuration


@dataclass(frozen=True)
class FitConfig:
    """The options of a fit. The defaults are those of `tl.states`."""

    n_states: int | None  # None selects K on held-out cells
    limit_states: bool = True  # reject a K above the number of cells or fitted genes
    mask_empty_droplets: bool = True
    select_genes: bool = True  # False fits every column, including those without counts
    allowed_genes: np.ndarray | None = None  # mask of the genes that may be selected
    use_all_allowed_genes: bool = False  # False selects the most informative of them
    force_batches: bool = False  # learn batch factors even if batches are confounded with cell types
    dispersion: np.ndarray | None = None  # per gene; None learns it
    supervision: Supervision = field(default_factory=Supervision)
    initial_model: ModelParameters | None = None  # replaces the first search
    effort: SearchEffort = search.THOROUGH
    robust: bool = True  # as in `SearchConfig`
    restarts: int = 1
    stopping: StoppingRule = field(default_factory=StoppingRule)
    tighten: bool | None = None  # None shrinks the simplex unless counts are Poisson, which understates their noise
    intervals: bool = False

    def __post_init__(self) -> None:
        search.check_state_count(self.n_states)


@dataclass
class RefinedFit:
    model: ModelParameters  # the likelihood's optimum; each profile sums to 1
    loadings: np.ndarray  # training cells x states
    epoch_count: int


@dataclass
class MixtureFit:
    """The results of the steps in `fit_mixture`, and the state that later steps continue from."""

    data: TrainingData
    search: SearchResult
    refined: RefinedFit
    model: ModelParameters  # the final model of the fitted genes
    run: CheckpointedRun
    rng: np.random.Generator


def fit_mixture(
    all_cells: StreamedCounts, config: FitConfig, rng: np.random.Generator, checkpoint: CheckpointOpener | None = None
) -> MixtureFit:
    """Return the model of the fitted genes: the first steps, which `fit_states` and `NBMixture` share."""
    seeds = rng.integers(2**63, size=3)  # separate streams, so that a resumed stage shifts no later draw
    sampling_rng, search_rng, remaining_rng = map(np.random.default_rng, seeds)
    data = prepare_training_data(all_cells, config, sampling_rng, fingerprint=checkpoint is not None)
    run = CheckpointedRun(checkpoint(_compute_digest(data, config, seeds)) if checkpoint else None)
    search_result = run.run_stage("search", SearchResult, partial(search_states, data, config, search_rng))
    refined = refine_on_all_cells(data, search_result, config, run)
    model = set_simplex_vertices(data, refined, config)
    return MixtureFit(data, search_result, refined, model, run, remaining_rng)


def fit_states(
    all_cells: StreamedCounts, config: FitConfig, rng: np.random.Generator, checkpoint: CheckpointOpener | None = None
) -> FitResult:
    """Return the states of `all_cells`, with the cells' weights and clusters and the states' ranked markers."""
    fit = fit_mixture(all_cells, config, rng, checkpoint)
    embedding = fit_embedding(fit.data.cells, fit.model)
    projection = estimate_weights(fit, embedding)
    model, all_gene_counts = fit_all_genes(fit.data, fit.model, projection.loadings, config)
    names, order = name_states(config.supervision.names, model, projection.loadings, all_cells.batch)
    states, cells = estimate_uncertainty(fit, model, projection, order, config)
    profiles = states.model.profiles
    clusters = cluster_cells(projection.points, cells.weights, cells.dominant, profiles[:, fit.data.genes], all_cells)
    ranked_genes = rank_markers(all_gene_counts, profiles, cells.weights, cells.dominant)

    kinds = StateKinds.from_weights(cells.weights, clusters, cells.totals)
    clustering = ClusterResult(np.ascontiguousarray(projection.points), clusters, kinds, ranked_genes)
    return FitResult(
        states,
        cells,
        names,
        clustering,
        trace=fit.search.solution.trace,
        converged=fit.search.solution.converged,
        epoch_count=fit.refined.epoch_count,
        redundant=fit.search.redundant[order],
        stability=fit.search.stability[order],
        search_rounds=fit.search.rounds,
        merged_count=fit.search.merged_count,
        restart_correlations=fit.search.restart_correlations[order],
    )


def prepare_training_data(
    all_cells: StreamedCounts, config: FitConfig, rng: np.random.Generator, *, fingerprint: bool
) -> TrainingData:
    """Return the cells and genes to fit, in memory. `fingerprint` also hashes all counts, for a checkpoint."""
    supervision, genes = config.supervision, np.arange(all_cells.n_genes)
    summary, is_empty, is_complete = training_data.sample_valid_cells(
        all_cells, config.n_states or 1, supervision, rng, fingerprint, config.mask_empty_droplets
    )
    all_cells = all_cells.select_genes(genes, summary.count_ceiling).mask_cells(is_empty)
    if config.select_genes:
        genes = training_data.select_fitted_genes(
            summary.counts, config.allowed_genes, supervision, rng, use_all=config.use_all_allowed_genes
        )
    cells = summary.counts.select_genes(genes)
    if config.limit_states:
        training_data.check_data_size(cells, max(config.n_states or 1, len(supervision.names)))
    if not config.force_batches:
        training_data.check_batch_confounding(cells, rng)
    if not is_complete:
        log_note(f"Starting from {cells.n_cells:,} cells sampled from the whole file.")
        summary.counts = cells = cells.replace_counts(cells.counts)  # frees the other genes
    n_states = config.n_states or len(supervision.names)
    constraints = supervision.build_constraints(cells, summary.sampled_indices, genes, n_states)
    return TrainingData(all_cells, summary, genes, cells, constraints, is_complete)


def search_states(data: TrainingData, config: FitConfig, rng: np.random.Generator) -> SearchResult:
    """Return the best of `config.restarts` searches on the training cells. The first one determines K."""
    cells, search_config = data.cells, _build_search_config(data, config)
    if config.initial_model is None:
        first = search.find_states(cells, search_config, rng)
    else:
        first = search.fit_from_model(cells, search_config, config.initial_model)
    search_config = replace(search_config, n_states=first.solution.model.n_states)
    restarts = (search.find_states(cells, search_config, rng) for _ in range(config.restarts - 1))
    best, *others = search.rank_fits(cells, search_config, [first, *restarts])
    correlations = np.full((len(best.redundant), 2), np.nan)
    for other in others:
        correlations = np.fmin(correlations, search.compute_state_correlations(best.solution, other.solution))
    return replace(best, rounds=first.rounds, restart_correlations=correlations)


def refine_on_all_cells(data: TrainingData, start: SearchResult, config: FitConfig, run: CheckpointedRun) -> RefinedFit:
    """Return the model after up to MAX_EPOCHS passes over all valid cells; none if `data` holds them all."""
    model, loadings, epoch = start.solution.model, start.solution.loadings, 0
    if not data.is_complete:
        totals = data.summary.totals
        valid_cells = data.all_cells.select_genes(data.genes).mask_cells(
            totals > compute_depth_outlier_threshold(totals)
        )
        priors = _build_search_config(data, config).build_priors(data.cells, model.n_states)
        if config.robust:
            priors = replace(priors, pseudo_counts=add_profile_prior(data.cells, model, loadings, priors).pseudo_counts)
        for epoch in range(1, MAX_EPOCHS + 1):
            task = partial(run_epoch, valid_cells.label_progress(f"Pass {epoch}"), model, priors)
            result: EpochResult = run.run_stage(f"epoch{epoch}", EpochResult, task)
            model = result.model
            if result.converged:
                break
        loadings = solve_loadings(data.cells, model)
    return RefinedFit(model.normalize_profiles(), loadings * model.profiles.sum(1), epoch)


def set_simplex_vertices(data: TrainingData, refined: RefinedFit, config: FitConfig) -> ModelParameters:
    """Return the model with labelled states at the mean of their cells, and the simplex shrunk if `config.tighten`."""
    model, loadings = data.constraints.anchor_labelled_states(refined.model, refined.loadings), refined.loadings
    if model is not refined.model:
        loadings = solve_loadings(data.cells, model)
    if model.dispersion.any() if config.tighten is None else config.tighten:
        return shrink_simplex(data.cells, model, loadings, data.constraints.get_anchored_mask(model.n_states))
    return model


def estimate_weights(fit: MixtureFit, embedding: Embedding | None = None) -> Projection:
    """Return every cell's loadings, deviance and point in `embedding`, from one pass over the counts."""
    task = partial(Projection.from_counts, fit.data.get_weight_source(), fit.model, embedding)
    return fit.run.run_stage("projection", Projection, task)


def fit_all_genes(
    data: TrainingData, model: ModelParameters, loadings: np.ndarray, config: FitConfig
) -> tuple[ModelParameters, CountSummary]:
    """Return `model` extended to all genes by regression on all cells' `loadings`, and the counts that were used."""
    summary = data.summary
    if len(data.genes) == data.all_cells.n_genes:
        return model, summary
    if not data.is_complete:
        summary = sample_cells_by_state(
            data.all_cells, np.where(loadings.any(1), loadings.argmax(1), -1), model.n_states
        )
    loadings = rescale_loadings(summary.counts, loadings[summary.sampled_indices])
    model = fit_remaining_genes(summary.counts, data.genes, model, loadings, config.dispersion, robust=config.robust)
    return config.supervision.restore_fixed_profiles(model, data.genes), summary


def name_states(
    given_names: list[str], model: ModelParameters, loadings: np.ndarray, batch: np.ndarray
) -> tuple[list[str], np.ndarray]:
    """Return the names in natural order, and each one's index in `model`. Free states are numbered by total weight."""
    weights, depths = compute_weights_and_depths(loadings, model, batch)
    largest_first = np.argsort(-weights.sum(0, np.float64, where=depths[:, None] > 0), kind="stable")
    free = largest_first[largest_first >= len(given_names)]
    numbers = [str(number) for number in range(model.n_states) if str(number) not in given_names]
    names = given_names + numbers[: len(free)]
    order = index_natsorted(names)
    return [names[index] for index in order], np.append(np.arange(len(given_names)), free)[order]


def estimate_uncertainty(
    fit: MixtureFit, model: ModelParameters, projection: Projection, order: np.ndarray, config: FitConfig
) -> tuple[StateModel, CellWeights]:
    """Return the states in `order` with their deviance limit and variance factor; and weights, flags and intervals."""
    data, summary = fit.data, fit.data.summary
    variance_factor = estimate_variance_factor(data.cells, fit.refined.model, fit.refined.loadings, fit.rng)
    model = replace(model, profiles=model.profiles[order]).normalize_profiles()
    states = StateModel(model, data.genes, projection.compute_deviance_limit(), summary.count_ceiling, variance_factor)
    projection = replace(projection, loadings=projection.loadings[:, order])
    return states, CellWeights.from_projection(
        data.get_weight_source(), states, projection, summary.totals, data.all_cells.is_masked, config.intervals
    )


def _build_search_config(data: TrainingData, config: FitConfig) -> SearchConfig:
    dispersion = None if config.dispersion is None else config.dispersion[data.genes]
    return SearchConfig(config.n_states, dispersion, config.stopping, data.constraints, config.robust, config.effort)


def _compute_digest(data: TrainingData, config: FitConfig, seeds: np.ndarray) -> str:
    """Return a hash of the inputs that determine the checkpointed stages."""
    supervision, digest = config.supervision, hashlib.sha256()
    parts = (data.summary.fingerprint, __version__, seeds, data.cells.batch, data.genes)
    options = (config.n_states, config.restarts, config.dispersion, supervision.names, supervision.labels)
    for part in (*parts, *options, *supervision.fixed_profiles.values(), *supervision.markers.values()):
        digest.update(part.tobytes() if isinstance(part, np.ndarray) else repr(part).encode())
    return digest.hexdigest()


@dataclass(frozen=True)
class CheckpointedRun:
    store: CheckpointStore | None

    def run_stage[Result](self, name: str, result_type: type[Result], task: Callable[[], Result]) -> Result:
        """Return the stored or new result of `task`, a dataclass of arrays, numbers and other such dataclasses."""
        if self.store is None:
            return task()
        return _unflatten_result(result_type, self.store(name, lambda: _flatten_result(task(), name)), name)


def _flatten_result(value: Any, key: str) -> dict[str, np.ndarray]:
    if not is_dataclass(value):
        return {key: np.asarray(value)}
    parts = (_flatten_result(getattr(value, member.name), f"{key}.{member.name}") for member in fields(value))
    return {name: array for part in parts for name, array in part.items()}


def _unflatten_result(result_type: Any, arrays: dict[str, np.ndarray], key: str) -> Any:
    if key in arrays:
        return arrays[key] if result_type is np.ndarray else result_type(arrays[key])
    hints = get_type_hints(result_type)
    return result_type(**{name: _unflatten_result(hint, arrays, f"{key}.{name}") for name, hint in hints.items()})
