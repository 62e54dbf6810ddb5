"""Detects empty droplets: a separate, much shallower population of barcodes that holds only ambient RNA."""

import numpy as np
from scipy.ndimage import gaussian_filter1d

from exprmix.counts.in_memory import InMemoryCounts
from exprmix.counts.sampling import CountSummary, sample_cells, scan_counts
from exprmix.counts.sources import StreamedCounts

_MIN_DEPTH_RATIO, _CONCLUSIVE_DEPTH_RATIO = 5.0, 20.0  # of the median total of cells to that of droplets
_MIN_POPULATION_SIZE = 20


def sample_nonempty_cells(
    barcodes: StreamedCounts, size: int, rng: np.random.Generator
) -> tuple[CountSummary, np.ndarray]:
    """Return a summary of up to `size` non-empty cells (any barcodes, if there are none), and the droplets' mask."""
    summary = scan_counts(barcodes, sample_cells(barcodes.batch, size, rng))
    is_empty = summary.totals < compute_empty_droplet_threshold(summary.totals, summary.counts)
    if 0 < len(indices := np.flatnonzero(~is_empty & (summary.totals > 0))) < barcodes.n_cells:
        summary = scan_counts(barcodes, indices[sample_cells(barcodes.batch[indices], size, rng)])
    return summary, is_empty


def compute_empty_droplet_threshold(totals: np.ndarray, barcodes: InMemoryCounts) -> float:
    """Return the total below which a barcode is an empty droplet, or 0 if none is. `barcodes` are sampled at random."""
    logs = np.log10(totals[totals > 0])
    if len(logs) < 2 * _MIN_POPULATION_SIZE:
        return 0.0
    density, edges = np.histogram(logs, np.arange(logs.min(), logs.max() + 0.1, 0.05))
    density = gaussian_filter1d(density.astype(float), 2, mode="constant")
    peaks = np.minimum(np.maximum.accumulate(density), np.maximum.accumulate(density[::-1])[::-1])
    is_minimum = np.r_[False, (density[1:-1] <= density[:-2]) & (density[1:-1] < density[2:]), False]
    for threshold in edges[:-1][is_minimum & (density < peaks / 3)][::-1] if len(density) > 2 else ():
        low, high = 10 ** logs[logs < threshold], 10 ** logs[logs >= threshold]
        if min(len(low), len(high)) < _MIN_POPULATION_SIZE:
            continue
        # Platelets and neutrophils are shallow too, but seldom this shallow, and never similar to the average cell.
        ratio = np.median(high) / np.median(low)
        is_conclusive = ratio > _CONCLUSIVE_DEPTH_RATIO and low.max() < 200
        if is_conclusive or (ratio >= _MIN_DEPTH_RATIO and _is_ambient(barcodes, 10**threshold)):
            return float(10**threshold)
    return 0.0


def _is_ambient(barcodes: InMemoryCounts, threshold: float) -> bool:
    """Return whether barcodes below `threshold` resemble the sum of the rest, and vary only by sampling noise."""
    is_low = (barcodes.totals > 0) & (barcodes.totals < threshold)
    low, high = barcodes.pool_cells(np.column_stack([is_low, barcodes.totals >= threshold]))
    if not (low.any() and high.any()):
        return False
    similarity = np.sqrt(low / low.sum()) @ np.sqrt(high / high.sum()) + np.count_nonzero(high) / (8 * low.sum())
    top_genes = np.argsort(-low)[: min(50, np.count_nonzero(low))]
    counts = barcodes.counts[np.flatnonzero(is_low)][:, top_genes].toarray()
    expected = np.outer(barcodes.totals[is_low], low[top_genes] / low.sum())
    variance_ratios = np.square(counts - expected).sum(0) / (expected + expected**2 / 50).sum(0)
    return bool(similarity > 0.9 and variance_ratios.mean() < 1.2)
