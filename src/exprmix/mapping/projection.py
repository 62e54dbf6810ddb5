"""Projects query cells onto fixed states, with a factor on each gene for each new batch."""

from dataclasses import replace

import numpy as np

from exprmix.backends.protocol import Backend
from exprmix.counts.sources import StreamedCounts
from exprmix.mapping.gene_effects import GeneEffectFit
from exprmix.mapping.novelty import NoveltyModel
from exprmix.mapping.populations import (
    MAX_SAMPLED_CELLS,
    NoveltyClassifier,
    Populations,
    flag_novel_cells,
    split_by_batch,
)
from exprmix.mapping.reference import STATES_PER_TYPE, Exemplars, Reference
from exprmix.qc.droplets import sample_nonempty_cells
from exprmix.states.result import CellWeights, StateModel
from exprmix.states.weights import Projection

_ITERATIONS = 3
_POPULATION_VARIANCE = 0.1  # of a population's effect on a gene, beyond the batch's
_MIN_FACTOR_VARIANCE = 0.02  # of the log factors; below it, all factors are 1


def project_cells(
    all_gene_cells: StreamedCounts,
    states: StateModel,
    exemplars: Exemplars | None,
    columns: np.ndarray,
    is_new_batch: np.ndarray,
    rng: np.random.Generator,
    intervals: bool,
) -> tuple[StateModel, CellWeights]:
    """Return `states` with factors for the new batches, and the cells' weights. `columns` indexes the fitted genes."""
    genes, reference = states.fitted_genes, None
    if exemplars and is_new_batch.any() and (n_types := exemplars.labels.max() + 1) > 1:
        reference = Reference.from_model(states.model.select_genes(genes), exemplars, STATES_PER_TYPE * n_types, rng)
    summary, is_empty = sample_nonempty_cells(
        all_gene_cells.select_genes(np.arange(all_gene_cells.n_genes), states.count_ceiling), MAX_SAMPLED_CELLS, rng
    )
    profiles, factors = states.fitted_scale_model.profiles[:, genes], states.model.batch_factors.copy()
    cells = all_gene_cells.select_genes(columns, states.count_ceiling).mask_cells(is_empty)
    sampled_cells, classifiers = summary.counts.select_genes(columns), {}
    novelty = None if reference is None else NoveltyModel(reference, sampled_cells)
    for batch, batch_cells in split_by_batch(sampled_cells).items():
        if is_new_batch[batch]:
            populations = Populations.from_cells(batch_cells, rng)
            is_novel = novelty.detect_novel_cells(batch_cells, rng) if novelty else np.zeros(batch_cells.n_cells, bool)
            factors[batch, genes] = _fit_batch_factors(populations, is_novel, profiles, cells.backend)
            classifiers[batch] = NoveltyClassifier.from_cells(batch_cells, populations, is_novel)
    is_novel = flag_novel_cells(cells, summary.sampled_indices, classifiers)
    states = replace(states, model=replace(states.model, batch_factors=factors))
    projection = Projection.from_counts(cells.label_progress("Weights"), states.fitted_scale_model.select_genes(genes))
    weights = CellWeights.from_projection(cells, states, projection, summary.totals, is_empty, intervals)
    return states, replace(weights, poor_fit=weights.poor_fit | (is_novel & (weights.dominant >= 0)))


def _fit_batch_factors(
    populations: Populations, is_novel: np.ndarray, profiles: np.ndarray, backend: Backend
) -> np.ndarray:
    """Return each gene's factor from `profiles` (states x genes) to one batch, ignoring the cells in `is_novel`.

    Fitted to single cells, factors and weights would be confounded, and a batch of one type could match any state.
    So each population's pooled counts are first fitted without factors, with a random effect on every gene.
    """
    counts, factors = populations.counts, np.ones(profiles.shape[1])
    shared_fractions = populations.compute_shared_fractions(is_novel)
    for _ in range(_ITERATIONS):
        means = GeneEffectFit.from_counts(counts, profiles * factors, backend=backend).means
        weights = shared_fractions[:, None] / (1 + _POPULATION_VARIANCE * (means + counts) / 2)
        observed, expected = (weights * counts).sum(0), (weights * means).sum(0) / factors
        factors = (observed + 1) / (expected + 1)
    gene_weights = np.square(expected / (expected + 10))
    is_shifted = gene_weights @ (np.log(factors) ** 2 - 1 / (expected + 1)) > _MIN_FACTOR_VARIANCE * gene_weights.sum()
    return factors**is_shifted
