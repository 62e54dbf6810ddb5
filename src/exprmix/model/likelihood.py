"""The log-likelihood of counts under a model, including that of cells that were held out of the fit."""

from functools import partial

import numpy as np
from scipy import sparse

from exprmix._core.threads import use_threads
from exprmix.backends.parameters import ModelParameters
from exprmix.backends.protocol import Backend
from exprmix.counts.in_memory import InMemoryCounts
from exprmix.counts.sources import StreamedCounts
from exprmix.counts.validation import clip_counts
from exprmix.model.cell_step import solve_loadings
from exprmix.model.dispersion import SaturatedLikelihood

# Pseudo-counts on each weight. Without them the noise in a shallow cell's weights would penalise every added state.
_WEIGHT_SMOOTHING = 1.0


def compute_log_likelihood(cells: InMemoryCounts, model: ModelParameters, loadings: np.ndarray) -> float:
    half_deviance = cells.compute_gene_statistics(model, loadings, None).half_deviance
    return SaturatedLikelihood(cells.histogram, cells.n_cells).compute_total(model.dispersion) - half_deviance


def compute_held_out_log_likelihood(cells: StreamedCounts, model: ModelParameters) -> float:
    """Return the held-out log-likelihood per cell: weights from the even genes score the odd genes, and vice versa.

    Counts are not thinned, so a misestimated dispersion cannot leak information between the halves.
    """
    return sum(cells.map_raw_chunks(partial(_score_chunk, cells.backend, model, cells.ceiling))) / cells.n_cells


def _score_chunk(backend: Backend, model: ModelParameters, ceiling: float, counts: sparse.csr_array) -> float:
    genes, total = np.arange(counts.shape[1]), 0.0
    with use_threads(1):
        cells = InMemoryCounts(clip_counts(counts, ceiling), backend=backend)
        halves = [(model.select_genes(g), cells.select_genes(g)) for g in (genes[::2], genes[len(genes) > 1 :: 2])]
        for (train_model, train_cells), (test_model, test_cells) in (halves, halves[::-1]):
            loadings = solve_loadings(train_cells, train_model.normalize_profiles(), _WEIGHT_SMOOTHING)
            loadings = loadings / train_model.profiles.sum(1) + 1e-6
            # Only shares are predicted. The noise in a predicted depth would exceed the differences between models.
            scales = test_cells.totals / (loadings @ test_model.profiles.sum(1) + 1e-30)
            total += compute_log_likelihood(test_cells, test_model, loadings * scales[:, None])
    return total
