"""Estimates the fractions of a reference's cell types in bulk samples and in spots, with confidence intervals."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy import sparse
from scipy.special import ndtri

from exprmix.backends.parameters import ModelParameters
from exprmix.backends.protocol import FISHER_CURVATURE, Backend, CountChunk
from exprmix.counts.pooling import build_membership_matrix
from exprmix.counts.sources import StreamedCounts
from exprmix.mapping.gene_effects import GeneEffectFit, build_chunk
from exprmix.mapping.reference import Reference, compute_max_of_others
from exprmix.mapping.unexplained import UnexplainedFit, fit_unexplained
from exprmix.model import cell_step
from exprmix.states.weights import CONFIDENCE

_MARKERS_PER_TYPE, _MIN_MARKERS = 50, 150
_MARKER_PSEUDO_SHARE = 0.3  # of the mean gene's share; fold changes below this level are mostly noise
_GENES_PER_MODULE = 6  # their effects are correlated, so they count as one observation
_TYPE_EFFECT_RATIO = 0.5  # assumed spread of a platform's unidentifiable effect on a whole type, over that on genes
_MAX_STATE_VARIANCE = 0.1  # gene effects with a higher variance mask the differences between a type's states
_TYPE_SPECIFIC_VARIANCE = 0.3  # the part of that variance that differs between types, which a slide's factors miss
_SPOT_PSEUDO_COUNT, _CELLS_PER_SPOT_RANGE = 0.2, (1, 100)


@dataclass
class Fractions:
    """The first four are mixtures x types. A mixture without counts in the markers has NaN."""

    cells: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    rna: np.ndarray
    unexplained: np.ndarray  # the share of each mixture's RNA
    effect_spread: np.ndarray  # the standard deviation of the platform's log effects on genes
    markers: np.ndarray  # gene indices

    @classmethod
    def from_table(cls, table: np.ndarray, markers: np.ndarray) -> Fractions:
        cells, lower, upper, rna = np.split(table[:, :-2], 4, axis=1)
        return cls(cells, lower, upper, rna, table[:, -2], table[:, -1], markers)


def deconvolve_bulk(samples: StreamedCounts, reference: Reference) -> Fractions:
    """Return fractions that sum to 1 - `unexplained`. Each sample is fitted independently, on the reference's genes."""
    markers = _select_markers(reference)
    task = partial(_deconvolve_samples, reference.collapse_states(), markers, samples.genes, samples.backend)
    table = np.concatenate([*samples.label_progress("Fractions").map_raw_chunks(task)])
    table[:, :-2] *= 1 - table[:, -2, None]  # assumes that an unknown cell has the RNA of the mean known cell
    return Fractions.from_table(table, markers)


def deconvolve_spots(spots: StreamedCounts, reference: Reference) -> Fractions:
    """Return fractions that sum to 1. Each slide (batch) is first fitted as a bulk sample, for its gene effects."""
    markers, pooled, totals = _select_markers(reference), sparse.csr_array((spots.n_batches, spots.n_genes)), []
    task = partial(_sum_by_slide, spots.genes, spots.n_batches)
    for sums, chunk_totals in spots.label_progress("Slides").map_raw_chunks(task, spots.split_by_chunk(spots.batch)):
        pooled += sums
        totals.append(chunk_totals)
    depths, (slides, unexplained) = np.concatenate(totals), _fit_bulk(reference, markers, pooled, spots.backend)
    effect_variance = np.median(slides.effect_variance)
    reference = reference if effect_variance < _MAX_STATE_VARIANCE else reference.collapse_states()
    n_cells = np.clip(np.median(depths) / np.median(reference.rna), *_CELLS_PER_SPOT_RANGE)
    model = ModelParameters(
        reference.states[:, markers],
        reference.dispersion[markers] / np.sqrt(n_cells) + _TYPE_SPECIFIC_VARIANCE * effect_variance,
        (pooled[:, markers].toarray() + 1) / (slides.means + 1),
    )
    scales = (1 - unexplained.shares) * pooled.sum(1) / (slides.loadings.sum(1) + 1e-30)
    solver = _SpotSolver(reference, markers, model, model.normalize_profiles(), slides.effect_variance, scales)
    marker_counts = spots.select_genes(markers).label_progress("Fractions")
    table = marker_counts.stack_results(solver.deconvolve_chunk, spots.split_by_chunk(depths))
    return Fractions.from_table(table, markers)


def _select_markers(reference: Reference) -> np.ndarray:
    """Return the sorted indices of the genes with each type's highest log fold changes, less one standard error."""
    logs = np.log(reference.types + _MARKER_PSEUDO_SHARE / reference.types.shape[1])
    margins = logs - compute_max_of_others(logs) - np.sqrt(reference.gene_variance)
    n_per_type = max(_MARKERS_PER_TYPE, _MIN_MARKERS // len(logs))
    return np.unique(np.argsort(-margins, axis=1, kind="stable")[:, :n_per_type])


def _fit_bulk(
    reference: Reference, markers: np.ndarray, counts: sparse.csr_array, backend: Backend
) -> tuple[GeneEffectFit, UnexplainedFit]:
    dense = counts.toarray()
    fit = GeneEffectFit.from_counts(
        dense[:, markers], reference.types[:, markers], reference.gene_variance[markers], backend
    )
    return fit, fit_unexplained(dense, reference.types, fit.loadings)


def _deconvolve_samples(
    reference: Reference, markers: np.ndarray, genes: np.ndarray | None, backend: Backend, counts: sparse.csr_array
) -> np.ndarray:
    fit, unexplained = _fit_bulk(reference, markers, counts if genes is None else counts[:, genes], backend)
    # Information depends on the means times the dispersion, so a model of dispersion 1 serves every sample.
    variance = _GENES_PER_MODULE * fit.effect_variance[:, None] + reference.gene_variance[markers].mean() + 1e-3
    model = ModelParameters(reference.types[:, markers], np.ones(len(markers)), np.ones((1, len(markers))))
    covariance = _compute_covariance(build_chunk(fit.means, backend), model, fit.loadings * variance)
    covariance = covariance / variance[:, None]
    return _build_table(reference, unexplained.loadings, covariance, fit.effect_variance, unexplained.shares)


def _sum_by_slide(
    genes: np.ndarray | None, n_slides: int, counts: sparse.csr_array, slides: np.ndarray
) -> tuple[sparse.csr_array, np.ndarray]:
    """Return the sums of `counts`, slides x `genes` (None: all), and each spot's total over those genes."""
    sums = build_membership_matrix(n_slides, slides) @ counts
    if genes is None:
        return sums, counts.sum(1)
    return sums[:, genes], counts @ np.bincount(genes, minlength=counts.shape[1]).astype(np.float32)


@dataclass(frozen=True)
class _SpotSolver:
    reference: Reference
    markers: np.ndarray
    model: ModelParameters  # of the states, on the markers
    normalized: ModelParameters
    effect_variance: np.ndarray  # of each slide
    counts_per_loading: np.ndarray  # of each slide: the counts in all genes that a unit of loading explains

    def deconvolve_chunk(self, chunk: CountChunk, depths: np.ndarray) -> np.ndarray:
        reference, model, variance = self.reference, self.model, self.effect_variance[chunk.batch]
        loadings = cell_step.solve_chunk_loadings(chunk, self.normalized, _SPOT_PSEUDO_COUNT) / model.profiles.sum(1)
        loadings = loadings @ reference.membership
        covariance = _compute_covariance(chunk, replace(model, profiles=reference.types[:, self.markers]), loadings)
        explained = loadings.sum(1) * self.counts_per_loading[chunk.batch] / np.maximum(depths, 1e-30)
        covariance = covariance * (1 + variance[:, None, None])
        return _build_table(reference, loadings, covariance, variance, np.clip(1 - explained, 0, 1))


def _compute_covariance(chunk: CountChunk, model: ModelParameters, loadings: np.ndarray) -> np.ndarray:
    """Return the covariance of `loadings`, mixtures x types x types. The profiles of `model` may have any scale."""
    sizes = model.profiles.sum(1)
    derivatives = chunk.compute_cell_derivatives(model.normalize_profiles(), loadings * sizes, FISHER_CURVATURE)
    prior_variance = np.square(sizes * loadings.sum(1, keepdims=True) + 1)  # no type has more than all the counts
    return derivatives.invert_curvature(1 / prior_variance) / np.outer(sizes, sizes)


def _build_table(
    reference: Reference, rna: np.ndarray, covariance: np.ndarray, effect_variance: np.ndarray, unexplained: np.ndarray
) -> np.ndarray:
    """Return each mixture's row for `Fractions.from_table`, from each type's `rna` and its `covariance`."""
    cells = rna / reference.rna
    n_cells = np.where(rna.any(1), cells.sum(1), np.nan)[:, None]
    fractions, scales = cells / n_cells, 1 / (reference.rna * n_cells)
    size_variance = reference.rna_variance + reference.cell_variance / (cells + 1)
    type_variance = size_variance + _TYPE_EFFECT_RATIO**2 * effect_variance[:, None]
    covariance = covariance * scales[:, :, None] * scales[:, None]
    covariance[:, *np.diag_indices(rna.shape[1])] += type_variance * fractions**2
    # The fractions sum to 1, so the part of any error that all types share cancels.
    variance = np.einsum("mtt->mt", covariance) - 2 * fractions * covariance.sum(2)
    variance += fractions**2 * covariance.sum((1, 2))[:, None]
    margins = ndtri((1 + CONFIDENCE) / 2) * np.sqrt(np.maximum(variance, 0))
    bounds, shares = np.clip([fractions - margins, fractions + margins], 0, 1), fractions * reference.rna
    diagnostics = np.where(np.isnan(n_cells), np.nan, np.column_stack([unexplained, np.sqrt(effect_variance)]))
    return np.hstack([fractions, *bounds, shares / shares.sum(1, keepdims=True), diagnostics])
