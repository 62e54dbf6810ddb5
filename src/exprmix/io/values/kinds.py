"""Classification of a matrix's values as counts or as a transformation of them, by statistical signatures."""

from enum import Enum
from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import chdtri, gammaln, rel_entr, xlogy

from exprmix.io.values.sampling import sum_by_gene

_MAX_LOG_VALUE = 32  # log2 of four billion: no logged expression is larger


class ValueScale(Enum):
    """The scale of a matrix. Each value is its description in messages."""

    INTEGER = "counts"
    FRACTIONAL = "fractional counts"
    # These two may be counts, but cannot be distinguished from FPKM or from the logs of corrected counts.
    AMBIGUOUS = "fractions"
    SMALL = "small fractions"
    NORMALISED = "normalised for depth"
    LOGGED = "logged"
    ROOTS = "scaled by a square root"
    SCALED = "scaled or logged"

    @property
    def is_counts(self) -> bool:
        return self.is_ambiguous or self in (ValueScale.INTEGER, ValueScale.FRACTIONAL)

    @property
    def is_ambiguous(self) -> bool:
        return self in (ValueScale.AMBIGUOUS, ValueScale.SMALL)


def classify_scale(matrix: sparse.csr_matrix) -> ValueScale:
    """Return the scale of `matrix` (sampled cells x genes). A few negative or non-finite values are ignored."""
    matrix = matrix.astype(np.float64)
    negative_count = np.count_nonzero(matrix.data < 0)
    if negative_count > max(2, 0.02 * matrix.nnz):
        return ValueScale.SCALED
    matrix.data[~(np.isfinite(matrix.data) & (matrix.data > 0))] = 0
    matrix.eliminate_zeros()
    if not matrix.nnz:
        return ValueScale.INTEGER
    integer_fraction = _compute_integer_fraction(matrix.data, 1e-6)
    matrix = matrix[np.diff(matrix.indptr) > 0]
    cells = np.split(matrix.data, matrix.indptr[1:-1])
    if integer_fraction == 1:
        return _classify_integers(matrix, cells)
    lowest = [levels[:3] for levels in map(np.unique, cells) if len(levels) > 1]
    units = _estimate_units(lowest)
    is_small = matrix.data.max() < _MAX_LOG_VALUE
    if _has_equal_totals(matrix.data, matrix.indptr):
        return ValueScale.NORMALISED
    if _has_distinct_units(units) and integer_fraction < 0.3:  # the logs of small values have units too
        return ValueScale.LOGGED if is_small and _is_underdispersed(matrix) else ValueScale.NORMALISED
    if _is_rescaled(matrix.data):
        return ValueScale.FRACTIONAL
    if is_small and any(_is_log_of_counts(matrix, lowest, base) for base in (np.e, 2, 10)):
        return ValueScale.LOGGED
    if _is_root_of_counts(matrix):
        return ValueScale.ROOTS
    if integer_fraction >= 0.3:
        return ValueScale.FRACTIONAL
    if not is_small:
        return ValueScale.AMBIGUOUS
    if _is_underdispersed(matrix) or _is_decreasing_with_depth(cells):
        return ValueScale.LOGGED
    return ValueScale.SCALED if matrix.data.max() <= 1 else ValueScale.SMALL


def is_logged_signature(levels: np.ndarray, matrix: Any, columns: np.ndarray) -> bool:
    """Return whether `levels` (types x genes) are logs, or means of logs, judged against the data that they describe.

    `matrix` holds the counts or abundances of cells x genes, and `columns` indexes the genes of `levels` in it. The
    mean logs of sparse counts are as skewed as some abundances, so the table alone cannot show its scale. Values in
    the range of logs are logs if their mixture is far flatter than the data, or if their exponentials fit it better.
    """
    if not 1 < levels.max(initial=0) < _MAX_LOG_VALUE:
        return False
    is_expressed = levels.any(axis=0)
    levels, totals = levels[:, is_expressed], sum_by_gene(matrix)[columns][is_expressed]
    if not totals.sum() > 0:
        return False
    observed = totals / totals.sum()
    candidates = (levels, np.expm1(levels), np.expm1(np.log(2) * levels))
    linear, *unlogged = (_fit_profile_mixture(candidate, observed) for candidate in candidates)
    divergences = [rel_entr(observed, fitted).sum() for fitted in (linear, *unlogged)]
    return bool(observed.max() > 2 * linear.max() or min(divergences[1:]) < 0.9 * divergences[0])


def _fit_profile_mixture(levels: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """Return the mixture of the rows of `levels` that best fits the proportions `observed`, as proportions."""
    profiles = levels[levels.any(axis=1)]
    profiles = profiles / profiles.sum(axis=1, keepdims=True)
    return (_fit_mixture_weights(profiles, observed[None]) @ profiles)[0]


def _fit_mixture_weights(components: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """Return the weights of the rows of `components` for each row of `observed`, by EM. All rows are distributions."""
    weights = np.ones((len(observed), len(components)))
    for _ in range(100):
        weights *= (observed / np.maximum(weights @ components, 1e-300)) @ components.T
    return weights


def has_long_tail(values: np.ndarray) -> bool:
    """Return whether `values` are right-skewed, as abundances are and their logs are not."""
    return bool(values.max() >= 100 and values.mean() > 1.5 * np.median(values))


def _classify_integers(matrix: sparse.csr_matrix, cells: list[np.ndarray]) -> ValueScale:
    """Return `INTEGER`, unless the integers in `matrix` are rounded logs or rounded normalised values."""
    (cell_count, gene_count), mean = matrix.shape, matrix.data.mean()
    # Variance is uninformative with few cells, and counts that are only 0 or 1 are underdispersed too.
    has_enough_cells = cell_count >= (20 if gene_count < 500 else 3)
    has_variance = has_enough_cells and len(np.unique(matrix.data)) > 2
    is_small = matrix.data.max() < _MAX_LOG_VALUE
    if is_small and has_enough_cells and _is_too_narrow_for_counts(matrix):
        return ValueScale.LOGGED
    if is_small and has_variance:
        is_narrow_band = mean >= 5 and matrix.data.var() < mean / 2  # far from zero, as the logs of TPM are
        tests = (_is_underdispersed, _is_scaled_down, _is_pairwise_underdispersed)
        if is_narrow_band or any(test(matrix) for test in tests):
            return ValueScale.LOGGED
    is_scaled = _has_rounded_totals(matrix) or _has_value_gaps(cells)
    is_scaled = is_scaled or (has_variance and (_is_scaled_down(matrix) or _has_low_gene_driven_totals(matrix)))
    return ValueScale.NORMALISED if is_scaled else ValueScale.INTEGER


def _has_rounded_totals(matrix: sparse.csr_matrix) -> bool:
    """Return whether the row totals differ from 10,000, 100,000 or a million only by rounding error.

    Counts that were downsampled to such a total equal it or, if thinned at random, scatter more. Removing weakly
    expressed genes leaves totals just below it, but then no gene is all zeros, as genes that were rounded to 0 are.
    """
    totals = np.add.reduceat(matrix.data, matrix.indptr[:-1])
    median = np.median(totals)
    target = 10 ** np.rint(np.log10(median))
    is_near = 1e4 <= target <= 1e6 and abs(median / target - 1) < 0.005 and np.mean(totals == target) < 0.5
    is_tight = len(totals) > 1 and np.quantile(np.abs(totals - median), 0.75) < 0.25 * np.sqrt(target)
    return is_near and is_tight and (totals.max() > target or (target == 1e6 and not matrix.getnnz(axis=0).all()))


def _has_low_gene_driven_totals(matrix: sparse.csr_matrix) -> bool:
    """Return whether row totals near 10,000 vary mostly through values up to 3, and not through abundant genes.

    When deep cells are scaled down to 10,000, thousands of weakly expressed genes round in the same direction.
    """
    totals, low = np.add.reduceat([matrix.data, matrix.data * (matrix.data <= 3)], matrix.indptr[:-1], axis=1)
    if len(totals) < 20 or np.quantile(np.abs(totals / 1e4 - 1), 0.9) > 0.2 or totals.std() < 300:
        return False
    return np.polyfit(totals, low, 1)[0] > max(0.6, 1.1 * low.sum() / totals.sum())


def _is_pairwise_underdispersed(matrix: sparse.csr_matrix) -> bool:
    """Return whether the ratios of abundant genes vary less than binomial ones, which is impossible for counts."""
    histogram, dof = np.bincount(matrix.data.astype(int), minlength=6), matrix.shape[0] - 1
    abundant = matrix[:, np.argsort(_compute_moments(matrix)[0])[-30:]].toarray()
    # Synthetic tables lack this noise too, but their histograms do not decay as real ones do.
    if dof < 40 or abundant.mean(axis=0).min() < 0.5 or not (histogram[2:5] > 1.5 * histogram[3:6]).all():
        return False
    single, pair = abundant[:, :, None], abundant[:, :, None] + abundant[:, None, :]
    fraction = single.sum(axis=0) / pair.sum(axis=0)
    dispersion = ((single - fraction * pair) ** 2).sum(axis=0) / (pair.sum(axis=0) * fraction * (1 - fraction))
    np.fill_diagonal(dispersion, np.inf)
    null_quantile = chdtri(dof, 0.98) / dof  # for the closest of 30 genes
    return np.median(dispersion.min(axis=0)) < 0.55 * null_quantile


def _is_too_narrow_for_counts(matrix: sparse.csr_matrix) -> bool:
    """Return whether no mixture of Poisson distributions fits the abundant genes of `matrix`, whose values are small.

    However cells differ, a gene's counts are such a mixture. Its rounded logs are not, since each mode is too narrow
    and the upper tail ends too soon. The deviance of the best mixtures is compared with that of simulated counts.
    """
    genes = np.argsort(np.asarray(matrix.power(2).sum(axis=0)).ravel())[-50:]
    values = (matrix[:, genes].toarray() - matrix.min()).astype(int)  # less a pseudocount
    cell_count = min(
        len(np.unique(values, axis=0)), 256
    )  # repeated cells, or very many, would inflate a slight deviance
    frequencies = np.array([np.bincount(gene, minlength=2 * _MAX_LOG_VALUE) for gene in values.T])
    # Synthetic values are no such mixture either. Unlike logs, they are uniform, or leave a gap below a second mode.
    histogram, positive = np.bincount(matrix.data.astype(int)), frequencies[:, 1:]
    peaks = np.minimum(np.maximum.accumulate(positive, 1), np.maximum.accumulate(positive[:, ::-1], 1)[:, ::-1])
    frequencies = frequencies[~(peaks > 2 * positive + 2).any(axis=1)]
    if 2 * histogram[-1] > histogram.max() or 2 * len(frequencies) < len(genes):
        return False
    probabilities, deviances = _fit_poisson_mixtures(frequencies * cell_count / len(values))
    simulated = np.random.default_rng(0).multinomial(cell_count, np.tile(probabilities, (4, 1)))
    null = _fit_poisson_mixtures(simulated)[1]
    excess = deviances.mean() - null.mean()
    return bool(excess > 0.5 * null.mean() and excess > 7 * np.sqrt((null.var() + 1) / len(deviances)))


def _fit_poisson_mixtures(frequencies: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fit each row of `frequencies` (genes x values) on a grid of rates. Return probabilities and deviances."""
    values, rates = np.arange(frequencies.shape[1]), np.linspace(0, 6, 37)[:, None] ** 2
    components = np.exp(xlogy(values, rates) - rates - gammaln(values + 1))
    observed = frequencies / frequencies.sum(axis=1, keepdims=True)
    fitted = _fit_mixture_weights(components, observed) @ components
    fitted /= fitted.sum(axis=1, keepdims=True)
    return fitted, 2 * frequencies.sum(axis=1) * rel_entr(observed, fitted).sum(axis=1)


def _is_scaled_down(matrix: sparse.csr_matrix) -> bool:
    """Return whether genes with means of 1 to 10 have far less than Poisson variance, as after dividing deep counts."""
    mean, variance = _compute_moments(matrix)
    low, dof = (mean >= 1) & (mean <= 10), matrix.shape[0] - 1
    fraction = 0.1 if dof >= 20 else 0.5  # among a few samples, many genes are equal by chance
    null_quantile = chdtri(dof, 1 - fraction) / dof
    return bool(low.sum() >= 100 and np.quantile(variance[low] / mean[low], fraction) < 0.65 * null_quantile)


def _has_value_gaps(cells: list[np.ndarray]) -> bool:
    """Return whether many `cells` have a frequent low value and lack the one below it, as after scaling them up."""
    histograms = [np.unique(np.rint(np.minimum(values, 1e15)).astype(np.int64), return_counts=True) for values in cells]
    all_levels = np.concatenate([levels for levels, _ in histograms])
    step, floor = (
        np.gcd.reduce(all_levels),
        all_levels.min(),
    )  # counts may all be multiplied by one number, or cut off below
    after_gaps = [
        levels[:2][(np.diff(levels[:2], prepend=floor - step) > step) & (genes[:2] >= 6)]
        for levels, genes in histograms
    ]
    firsts = [levels[0] for levels in after_gaps if len(levels)]
    return len(firsts) > 0.2 * len(cells) and len(set(firsts)) > 1


def _compute_integer_fraction(values: np.ndarray, tolerance: float) -> float:
    nearest = np.rint(values)
    return float(np.mean(np.abs(values - nearest) <= tolerance * np.minimum(nearest, 10))) if len(values) else 1.0


def _has_equal_totals(values: np.ndarray, pointers: np.ndarray) -> bool:
    totals = np.add.reduceat(values, pointers[:-1])
    return len(totals) >= 3 and np.mean(np.abs(totals / np.median(totals) - 1) < 1e-3) > 0.9


def _estimate_units(lowest: list[np.ndarray]) -> np.ndarray:
    """Return the value of one count in each cell, or nothing unless most cells' `lowest` values are multiples of it.

    Unlike equal totals, this signature of normalisation survives the selection of genes.
    """
    steps = [np.diff(levels, prepend=0).min() for levels in lowest]
    units = [
        step for step, levels in zip(steps, lowest, strict=True) if _compute_integer_fraction(levels / step, 0.015) == 1
    ]
    return np.array(units if len(units) > len(lowest) / 2 else [])


def _has_distinct_units(units: np.ndarray) -> bool:
    """Return whether `units` differ, as size factors do. A common unit is only rounding, or a change of scale."""
    return len(units) > 1 and np.mean(np.abs(units / np.median(units) - 1) < 0.01) < 0.5


def _is_rescaled(values: np.ndarray) -> bool:
    """Return whether `values` are counts times a constant, other than the precision with which they were written."""
    levels = np.unique(values)[:20]
    step = np.diff(levels, prepend=0).min()
    return len(levels) > 1 and step > 0.11 and _compute_integer_fraction(levels / step, 1e-4) == 1


def _is_log_of_counts(matrix: sparse.csr_matrix, lowest: list[np.ndarray], base: float) -> bool:
    restored = base**matrix.data - 1
    # The logs of large counts lie too close together to show anything.
    low = np.unique(matrix.data[restored < 10.5])
    rounding = 0.051 if _compute_integer_fraction(10 * matrix.data, 1e-5) == 1 else 0.0051
    errors = np.abs(low - np.log(np.rint(base**low)) / np.log(base))
    return (
        (len(low) > 1 and _compute_integer_fraction(low, 1e-6) < 1 and errors.max() < rounding)
        or _has_equal_totals(restored, matrix.indptr)
        or _has_distinct_units(_estimate_units([base**levels - 1 for levels in lowest]))
    )


def _is_root_of_counts(matrix: sparse.csr_matrix) -> bool:
    low = matrix.data[matrix.data < 10]  # squaring a large value magnifies its rounding
    return _compute_integer_fraction(low, 1e-6) < 1 and _compute_integer_fraction(low**2, 1e-5) == 1


def _compute_moments(matrix: sparse.csr_matrix) -> tuple[np.ndarray, np.ndarray]:
    mean, square = (np.asarray(values.mean(axis=0)).ravel() for values in (matrix, matrix.power(2)))
    return mean, (square - mean**2) * matrix.shape[0] / (matrix.shape[0] - 1)


def _is_underdispersed(matrix: sparse.csr_matrix) -> bool:
    """Return whether the abundant genes have far less than Poisson variance, as logs do and counts cannot."""
    if matrix.shape[0] < 2:
        return False
    mean, variance = _compute_moments(matrix)
    abundant = np.argsort(mean)[-max(1, min(50, len(mean) // 10)) :]
    abundant = abundant[mean[abundant] > 0]
    return np.median(variance[abundant] / mean[abundant]) < (0.4 if mean[abundant].min() > 1 else 0.1)


def _is_decreasing_with_depth(cells: list[np.ndarray]) -> bool:
    """Return whether `cells` with more detected genes have smaller values, as they do only after normalisation."""
    detected, low = np.array([(len(values), np.quantile(values, 0.25)) for values in cells]).T
    return len(cells) >= 20 and detected.std() > 0 and low.std() > 0 and np.corrcoef(detected, low)[0, 1] < -0.7
