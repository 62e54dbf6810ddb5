"""The results of a fit or a projection. Cells, genes and batches are indices; callers attach their names."""

from dataclasses import dataclass, replace

import numpy as np

from exprmix.backends.parameters import ModelParameters, compute_weights_and_depths
from exprmix.counts.sources import CountSource
from exprmix.states.clusters import StateKinds
from exprmix.states.weights import Projection, compute_intervals


@dataclass(frozen=True)
class StateModel:
    """The parameters that are needed to project cells."""

    model: ModelParameters  # of all genes; each profile sums to 1
    fitted_genes: np.ndarray  # indices of the genes that determine the weights
    deviance_limit: float
    count_ceiling: float  # counts above this are clipped
    variance_factor: float  # a weight's variance over that from counting noise

    @property
    def fitted_scale_model(self) -> ModelParameters:
        """The model with each profile summing to 1 over the fitted genes: the scale of the loadings."""
        profiles = self.model.profiles
        return replace(self.model, profiles=profiles / profiles[:, self.fitted_genes].sum(1, keepdims=True))

    def reindex_genes(self, indices: np.ndarray) -> StateModel:
        """Return the model of the genes at `indices`. A gene at -1 gets a profile of zero."""
        mask, model = indices >= 0, self.model.select_genes(indices)
        model = ModelParameters(model.profiles * mask, model.dispersion * mask, np.where(mask, model.batch_factors, 1))
        return replace(self, model=model, fitted_genes=np.flatnonzero(np.isin(indices, self.fitted_genes)))


@dataclass
class CellWeights:
    weights: np.ndarray  # cells x states; uniform for a cell without counts in the fitted genes
    expected_totals: np.ndarray
    totals: np.ndarray
    dominant: np.ndarray  # -1 for such a cell
    deviance: np.ndarray
    poor_fit: np.ndarray
    is_empty: np.ndarray  # mask of empty droplets
    intervals: tuple[np.ndarray, np.ndarray] | None  # lower and upper, each cells x states

    @property
    def mean_weights(self) -> np.ndarray:
        """Each state's mean weight."""
        has_counts = self.dominant[:, None] >= 0
        return self.weights.sum(0, float, where=has_counts) / max(has_counts.sum(), 1)

    @classmethod
    def from_projection(
        cls,
        cells: CountSource,
        states: StateModel,
        projection: Projection,
        totals: np.ndarray,
        empty: np.ndarray,
        with_intervals: bool,
    ) -> CellWeights:
        """`cells` has only the fitted genes of `states`, and `projection` is on their scale."""
        model, loadings, bounds = states.fitted_scale_model, projection.loadings, None
        weights, depths = compute_weights_and_depths(loadings, model, cells.batch)
        if with_intervals:
            lower, upper = compute_intervals(cells, model, states.fitted_genes, loadings, states.variance_factor)
            bounds = np.minimum(lower, weights), np.maximum(upper, weights)
        dominant = np.where(depths > 0, weights.argmax(1), -1)
        deviance = np.where(depths > 0, projection.deviance[:, 0], np.nan)
        poor_fit = projection.flag_high_deviance_cells(states.deviance_limit)
        return cls(weights, depths, totals, dominant, deviance, poor_fit, empty, bounds)


@dataclass
class ClusterResult:
    embedding: np.ndarray  # cells x dimensions
    clusters: np.ndarray  # -1 for a cell without a dominant state
    state_kinds: StateKinds
    ranked_genes: list[np.ndarray]  # per state: indices of its markers, strongest first


@dataclass
class FitResult:
    states: StateModel
    cells: CellWeights
    names: list[str]
    clustering: ClusterResult
    trace: np.ndarray  # of the final fit to the training cells: sweeps x (objective, log-likelihood), per cell
    converged: bool
    epoch_count: int  # passes over all cells after that fit
    redundant: np.ndarray  # this and the following fields are as in `SearchResult`
    stability: np.ndarray
    search_rounds: np.ndarray
    merged_count: int
    restart_correlations: np.ndarray
