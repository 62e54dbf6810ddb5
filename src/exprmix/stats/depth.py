"""Sequencing depth: size factors, and detection of columns that differ only by depth and Poisson noise."""

from collections.abc import Sequence

import numpy as np
from scipy.sparse.csgraph import connected_components

from exprmix._core.messages import InputError, format_names

MIN_GENES = 50  # with fewer, a change in depth cannot be told from a change in the genes
# Squared coefficients of variation beyond Poisson noise: 2% between lanes, 7% between the cleanest replicates.
_MAX_TECHNICAL_DISPERSION, _MIN_BIOLOGICAL_DISPERSION = 4e-4, 5e-3
_MIN_EXPECTED_COUNT = 1.0
_MIN_VARIANCE_RATIO = 0.9  # to the Poisson variance; rescaled values, such as FPKM, are below it
_MAX_Z_SCORE = 3.5
_MAX_GENES = 5000


def compute_size_factors(counts: np.ndarray, samples: Sequence[str]) -> np.ndarray:
    """Return each column's median ratio to the geometric means of the rows of `counts` (genes x `samples`).

    Unlike totals, these resist a few abundant genes. Totals are used if too few genes have counts in every sample.
    """
    totals = np.nansum(counts, axis=0)
    if not totals.all():
        raise InputError(
            f"There are no counts at all in {format_names(np.asarray(samples)[totals == 0])}. "
            "Leave that out by choosing the columns to use (--columns, or columns= in Python)."
        )
    logs = np.log(counts[~(counts == 0).any(axis=1) & (np.nansum(counts, axis=1) >= 10 * counts.shape[1])])
    if np.count_nonzero(~np.isnan(logs), axis=0).min() >= MIN_GENES / 2:
        factors = np.nanmedian(logs - np.nanmean(logs, axis=1, keepdims=True), axis=0)
    else:
        factors = np.log(np.nanmean(counts, axis=0))
    return np.exp(factors - factors.mean())


def find_libraries(counts: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return a library index from 0 for each column of `counts` (genes x columns, raw counts, NaN if missing).

    Columns share an index if they have the same value in `groups` and differ only by Poisson noise, as the runs of one
    library do. Every column is its own library if there are too few counts or genes to exclude biological variation.
    """
    counts = np.asarray(counts, float)
    counts = counts[~np.isnan(counts).any(1) & counts.any(1)]
    counts, column_count = counts[:: 1 + len(counts) // _MAX_GENES], counts.shape[1]
    is_technical = np.zeros((column_count, column_count), bool)
    statistics: list[tuple[float, float]] = []
    for first in range(column_count):
        others = first + 1 + np.flatnonzero(groups[first + 1 :] == groups[first])
        is_poisson, dispersions, errors = _compare_columns(counts[:, [first]], counts[:, others])
        is_technical[first, others] = is_poisson
        statistics += zip(dispersions[is_poisson], errors[is_poisson], strict=True)
    library_count, libraries = connected_components(is_technical, directed=False)
    if statistics:
        dispersion, error = np.mean(statistics, 0)
        upper_bound = dispersion + _MAX_Z_SCORE * error / np.sqrt(column_count - library_count)
        if upper_bound < _MIN_BIOLOGICAL_DISPERSION:
            return libraries
    return np.arange(column_count)


def _compare_columns(first: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return whether each of `others` differs from `first` only by Poisson noise, the dispersion and its error.

    Given a gene's total n in two columns, its count in the first is binomial with that column's share p of the depth.
    A dispersion d raises the expected squared Pearson residual from 1 to about 1 + d * 2np(1 - p).
    """
    totals = first + others
    with np.errstate(invalid="ignore", divide="ignore"):
        share = first.sum() / totals.sum(0)
        variances = totals * share * (1 - share)
        is_used = totals * np.minimum(share, 1 - share) >= _MIN_EXPECTED_COUNT
        squares = np.where(is_used, np.square(first - totals * share) / variances, 0)
        means = np.where(is_used, 2 * variances, 0)
        inflation = 1 + _MAX_TECHNICAL_DISPERSION * means
        weights = means / inflation**2
        information = (weights * means).sum(0)
        dispersions, errors = (weights * (squares - 1)).sum(0) / information, np.sqrt(2 / information)
        gene_counts = is_used.sum(0)
        min_ratio = _MIN_VARIANCE_RATIO - _MAX_Z_SCORE * np.sqrt(2 / gene_counts)
        has_poisson_variance = squares.sum(0) / gene_counts >= min_ratio
    is_copy = (first == others).all(0)
    is_poisson = has_poisson_variance & (dispersions <= _MAX_TECHNICAL_DISPERSION + _MAX_Z_SCORE * errors)
    return (is_poisson | is_copy) & (gene_counts >= MIN_GENES), dispersions, errors
