"""Selects the cells and genes that the states are fitted to, and checks that they suffice."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from exprmix._core.messages import InputError, log_note, log_warning
from exprmix.counts import sampling
from exprmix.counts.in_memory import InMemoryCounts
from exprmix.counts.sampling import CountSummary
from exprmix.counts.sources import CountSource, StreamedCounts, get_learnable_batch_mask
from exprmix.qc.droplets import compute_empty_droplet_threshold
from exprmix.states.initialization import compute_principal_components, get_max_clusters, partition_cells
from exprmix.states.search import MAX_PROPOSED_STATES
from exprmix.states.supervision import StateConstraints, Supervision

MAX_FITTED_GENES, _VARIABLE_GENE_COUNT = 2000, 800
_MIN_DETECTED_CELLS = 3  # for a gene to be informative
_CELLS_PER_LABEL = 100
_SHARED_AXIS_COUNT = 5
_SWITCH_FOLD_CHANGE = 15.0  # between two batches


@dataclass
class TrainingData:
    all_cells: StreamedCounts  # all genes, with empty droplets masked
    summary: CountSummary  # its counts have all genes if `is_complete`, and otherwise only `genes`
    genes: np.ndarray  # indices of the fitted genes
    cells: InMemoryCounts  # sampled cells x fitted genes
    constraints: StateConstraints
    is_complete: bool  # whether `cells` has every valid cell

    def get_weight_source(self) -> CountSource:
        """Return all cells x fitted genes: the packed training cells if they are all the cells, or else a stream."""
        if self.cells.n_cells == self.all_cells.n_cells:
            return self.cells
        return self.all_cells.select_genes(self.genes).label_progress("Weights")


def sample_valid_cells(
    all_cells: StreamedCounts,
    n_states: int,
    supervision: Supervision,
    rng: np.random.Generator,
    fingerprint: bool,
    detect_empty: bool,
) -> tuple[CountSummary, np.ndarray, bool]:
    """Return a summary with sampled valid cells, the mask of empty droplets, and whether all valid cells were sampled.

    A valid cell is neither an empty droplet nor a depth outlier.
    """

    def sample_from(candidates: np.ndarray) -> CountSummary:
        size = sampling.compute_sample_size(len(candidates), n_states)
        indices = candidates[sampling.sample_cells(all_cells.batch[candidates], size, rng)]
        if supervision.label_names:
            labelled = candidates[sampling.sample_by_group(supervision.labels[candidates], _CELLS_PER_LABEL)]
            indices = pd.unique(np.append(labelled, indices))
        return sampling.scan_counts(all_cells, indices, fingerprint=fingerprint)

    summary = sample_from(np.arange(all_cells.n_cells))
    is_empty = summary.totals < (compute_empty_droplet_threshold(summary.totals, summary.counts) if detect_empty else 0)
    is_valid = ~is_empty & (summary.totals <= sampling.compute_depth_outlier_threshold(summary.totals))
    if not is_valid.all():
        summary = sample_from(np.flatnonzero(is_valid))
    if np.isfinite(summary.count_ceiling):
        log_warning(
            f"Counts above {summary.count_ceiling:,.0f}, three times the total of nearly any cell, were cut down. "
            "Their cells have weights, but took no part in finding the states. Check them for faults."
        )
    return summary, is_empty, bool(summary.counts.n_cells == is_valid.sum())


def select_fitted_genes(
    cells: InMemoryCounts, mask: np.ndarray | None, supervision: Supervision, rng: np.random.Generator, *, use_all: bool
) -> np.ndarray:
    """Return the indices of the listed markers, and of all or the most informative expressed genes in `mask`."""
    usable = supervision.filter_genes(cells.expressed_genes)
    selected = usable if mask is None else usable[mask[usable]]
    if len(selected) > MAX_FITTED_GENES and not use_all:
        ranked = [_rank_by_dispersion(cells, selected)[:_VARIABLE_GENE_COUNT], _rank_by_cluster(cells, selected, rng)]
        selected = pd.unique(np.concatenate(ranked))[:MAX_FITTED_GENES]
    genes = np.union1d(selected, np.intersect1d(supervision.marker_genes, usable))
    if not len(genes):
        raise InputError("No gene that could be fitted has any counts. Check the matrix, and the choice of genes.")
    suffix = " The others get profiles too, but do not move the weights." * (len(genes) < cells.n_genes)
    log_note(f"Fitting on {len(genes):,} of {cells.n_genes:,} genes.{suffix}")
    return genes


def _rank_by_dispersion(cells: InMemoryCounts, genes: np.ndarray) -> np.ndarray:
    """Return `genes` by falling dispersion, standardised within 20 bins of mean expression."""
    scales, uniform = cells.depth_scales, np.full((cells.n_cells, 1), 1 / cells.n_cells)
    mean, square, rate = (cells.pool_cells(uniform, scales, f)[0, genes] for f in (np.positive, np.square, np.sign))
    is_detected = np.rint(rate * cells.n_cells) >= _MIN_DETECTED_CELLS
    dispersions = pd.Series(np.log(np.maximum(square / mean - mean, 1e-9))).where(is_detected)
    mean_ranks = pd.Series(mean).where(is_detected).rank(method="first").fillna(0)
    bins = dispersions.groupby(pd.qcut(mean_ranks, 20, False, duplicates="drop"))
    scores = (dispersions - bins.transform("median")) / (bins.transform("std") + 1e-9)
    return genes[np.argsort(-scores.fillna(-np.inf).to_numpy(), kind="stable")]


def _rank_by_cluster(cells: InMemoryCounts, genes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the most upregulated `genes` of many small clusters, interleaved and with repeats.

    Dispersion over all cells misses the markers of a rare type, so the clusters are computed from all `genes`.
    """
    n_clusters = int(np.clip(get_max_clusters(cells), 1, MAX_PROPOSED_STATES))
    # Genes without counts change nothing, and keeping them saves packing the counts again.
    subset = cells if len(genes) == len(cells.expressed_genes) else cells.select_genes(genes)
    members = partition_cells(subset, n_clusters, rng)[:, None] == np.arange(n_clusters)
    logs, detections = (cells.pool_cells(members, cells.depth_scales, f)[:, genes] for f in (np.log1p, np.sign))
    overall, means = logs.sum(0) / cells.n_cells, logs / np.maximum(members.sum(0)[:, None], 1)
    scores = (means - overall) / np.sqrt(cells.log_standard_deviations[genes] ** 2 + means / 2 + 1e-3)
    order = np.argsort(-(scores * (detections >= _MIN_DETECTED_CELLS)), axis=1, kind="stable")
    return genes[order[:, :MAX_FITTED_GENES].T.ravel()]


def check_data_size(cells: InMemoryCounts, n_states: int) -> None:
    for count, noun in ((np.count_nonzero(cells.totals), "cells with counts"), (cells.n_genes, "fitted genes")):
        if n_states > count:
            raise InputError(f"K = {n_states} is more than the number of {noun}, {count:,}. Lower K.")


def check_batch_confounding(cells: InMemoryCounts, rng: np.random.Generator) -> None:
    """Raise `InputError` if the batches differ as cell types do, since batch factors would erase those differences.

    A batch scales most genes slightly, while a type switches some on and off. The between-batch variance of switched
    genes is compared with the shared variance: that within each batch, along the leading axes of the others.
    """
    batches = np.flatnonzero(get_learnable_batch_mask(cells))
    if len(batches) < 2:
        return
    members = cells.batch[:, None] == batches
    sizes, counts = members.sum(0), cells.pool_cells(members)
    totals = counts.sum(1, keepdims=True) + 1
    is_switched = (counts / totals).max(0) > _SWITCH_FOLD_CHANGE * ((counts + 1) / totals).min(0)
    means = cells.pool_cells(members, cells.depth_scales, np.log1p) / sizes[:, None]
    between = sizes @ np.square(means - sizes @ means / sizes.sum())
    is_switched &= (
        2 * between > sizes.sum() * cells.log_standard_deviations**2
    )  # excludes markers of a type in one batch

    scores = compute_principal_components(cells, 4 * _SHARED_AXIS_COUNT, rng, scale_genes=False)[0].astype(np.float64)
    scatters = np.array([scores[mask].T @ scores[mask] for mask in members.T])
    shared, within = (_project_scatters(scatters, reference) for reference in (scatters.sum(0) - scatters, scatters))
    if between[is_switched].sum() > 0.75 * shared and shared < 0.9 * within:  # equal axes imply the same cell types
        raise InputError(
            "Batch and cell type cannot be told apart: the batches switch genes on and off as types do, and have "
            "little variation in common. Batch factors would erase those differences. Fit without batches, or name a "
            "column whose batches share cell types. If they do hold the same cells, pass --force-batches "
            "(force_batches=True in Python)."
        )


def _project_scatters(scatters: np.ndarray, reference: np.ndarray) -> float:
    """Return the summed variance of `scatters` (batches x D x D) along the leading axes of `reference` (the same)."""
    axes = np.linalg.eigh(reference)[1][..., -_SHARED_AXIS_COUNT:]
    return float(np.einsum("bik,bij,bjk->", axes, scatters, axes))
