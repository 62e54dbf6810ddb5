"""Kernels for the negative binomial deviance and its derivatives, by cell or by gene.

A panel's *terms* are its K factors (loadings or profiles), then their pairwise products. Its *sums* are the gradient,
then the lower triangle of the curvature. Each part is padded to a multiple of ROW_GROUP rows. The axis being updated
lies along the vector lanes and the other is *fixed*, so that each stage of a tile is a small matrix product, and
nothing is summed across lanes.

With dispersion a = 1 / r, an entry with count x and mean mu has

    half deviance  x log(x / mu) - (x + 1/a) log((1 + a x) / (1 + a mu))
    slope in mu    (mu - x) / (mu (1 + a mu))
    information    1 / (mu (1 + a mu))

The curvature is the information times (1 - s) + s x / mu. An observed share s of 0 gives Fisher's curvature, and
one near 1 the observed curvature, which converges in fewer steps.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from exprmix._core.jit import jit
from exprmix._core.simd import (
    WIDTH,
    Floats,
    Index,
    Register,
    Vector,
    define_vector_routine,
    emit_loop,
    split_exponent,
    where,
)
from exprmix.backends.numba.tiles import PANEL, Tiles

TILE = PANEL * PANEL
ROW_GROUP = 2
MEASURE_COUNT = 5  # the fields of GeneMeasures; a pass by cell uses the first two rows for its residuals
_MIN_MEAN = 1e-12

_TRANSPOSED = np.arange(TILE, dtype=np.uint16).reshape(PANEL, PANEL).T.ravel()
# log1p(f) = f - f**2 * polynomial(f), to float32 precision
_LOG_COEFFICIENTS: list[float] = (
    Chebyshev.interpolate(lambda f: (f - np.log1p(f)) / f**2, 7, domain=[0.5**0.5 - 1, 2**0.5 - 1])
    .convert(kind=Polynomial)
    .coef.real.tolist()
)


def emit_product(
    out: Floats, rows: Index | int, left: Callable[..., Vector], right: Floats, steps: Index | int, add: bool = False
) -> None:
    """Emit register-blocked code for out[row, :] (+)= the sum over `steps` of left(row, step) * right[step, :]."""
    span = WIDTH * WIDTH // 4  # with four rows, 16 of AVX-512's 32 registers, or 8 of AVX2's 16
    split = rows & -4
    for height, start, stop in [(4, 0, split), (ROW_GROUP, split, rows)][: 1 if split == rows else 2]:
        offsets = [(row, lane) for row in range(height) for lane in range(0, span, WIDTH)]
        for first_row in emit_loop(stop, height, start):
            for first_lane in emit_loop(PANEL, span):
                origin = out + (first_row * PANEL + first_lane)
                totals = [Register(origin[row * PANEL + lane] if add else 0) for row, lane in offsets]
                for step in emit_loop(steps):
                    for total, (row, lane) in zip(totals, offsets, strict=True):
                        total.value += left(first_row + row, step) * right[step * PANEL + first_lane + lane]
                for total, (row, lane) in zip(totals, offsets, strict=True):
                    origin[row * PANEL + lane] = total.value


@define_vector_routine
def _fill_means(
    means: Floats, factors: Floats, factors_offset: Index, terms: Floats, terms_offset: Index, n_states: Index
) -> None:
    fixed = terms + terms_offset
    emit_product(means, PANEL, lambda item, k: fixed.broadcast(k * PANEL + item), factors + factors_offset, n_states)


@define_vector_routine
def _add_terms(sums: Floats, sums_offset: Index, terms: Floats, terms_offset: Index, rows: Index, tile: Floats) -> None:
    """Add `rows` rows of `terms` @ `tile` to `sums`."""
    fixed = terms + terms_offset
    emit_product(sums + sums_offset, rows, lambda row, item: fixed.broadcast(row * PANEL + item), tile, PANEL, add=True)


def _emit_log(ratio: Vector, delta: Vector) -> tuple[Vector, Vector, object]:
    """Return log(ratio), (delta - log(ratio)) / delta, and the mask of the lanes where the second is valid.

    `delta` is ratio - 1. Near 1, `ratio` has lost digits that `delta` still has, and large counts multiply that loss.
    """
    mantissa, exponent = split_exponent(ratio)
    is_near_one = exponent * exponent < 0.5
    fraction = where(is_near_one, delta, mantissa - 1)
    polynomial = Vector(_LOG_COEFFICIENTS[-1])
    for coefficient in _LOG_COEFFICIENTS[-2::-1]:
        polynomial = polynomial * fraction + coefficient
    remainder = fraction * polynomial
    return exponent * float(np.log(2)) + (fraction - fraction * remainder), remainder, is_near_one


def _emit_gene_measures(x: Vector, mu: Vector, a: Vector, r: Vector, precision: Vector) -> list[Vector]:
    damping = mu * precision
    residual, information, count_inflation = (x - mu) * damping, mu * damping, a * x + 1
    log_ratio, remainder, is_near_one = _emit_log(count_inflation * damping, a * residual)
    excess = where(is_near_one, residual * remainder, residual - r * log_ratio)
    unit = 1 / (mu * count_inflation)
    log_count, _, _ = _emit_log(x * (a * mu + 1) * unit, (x - mu) * unit)
    return [x * log_count - residual + excess, excess, information * information, residual, information]


def _emit_squared_residuals(x: Vector, mu: Vector, a: Vector, r: Vector, precision: Vector) -> list[Vector]:
    variance = mu * (a * mu + 1)
    weight = 1 / (variance + 0.25)
    squared = (x - mu) * (x - mu) * weight
    return [where(squared < 25, squared, 25), variance * weight]


def _define_differentiation(by_gene: bool, emit_measures: Callable[..., list[Vector]] = lambda *_: []) -> Any:
    """Return the routine that fills a tile of `slopes`, replaces `means` by curvatures and clears `counts`."""

    def differentiate_tile(
        counts: Floats, means: Floats, slopes: Floats, genes: Floats, offset: Index, observed: Floats, measures: Floats
    ) -> None:
        observed_share = observed.broadcast(0)
        for lane in emit_loop(PANEL, WIDTH):
            totals = [Register() for _ in range(MEASURE_COUNT)]
            for item in emit_loop(PANEL):
                index = item * PANEL + lane
                a, r, scale = (
                    genes[offset + row + lane] if by_gene else genes.broadcast(offset + row + item)
                    for row in range(0, 3 * PANEL, PANEL)
                )
                x, mu = counts[index], means[index] * scale + _MIN_MEAN
                inflation = a * mu + 1
                precision = 1 / (mu * inflation)
                slopes[index] = slope = (mu - x) * (precision * scale)
                means[index] = precision * scale * (scale - observed_share * slope * inflation)
                counts[index] = 0
                for total, measure in zip(totals, emit_measures(x, mu, a, r, precision), strict=False):
                    total.value += measure
            for row, total in enumerate(totals):
                measures[row * PANEL + lane] = total.value

    return define_vector_routine(differentiate_tile)


_differentiate_cells = _define_differentiation(False)
_measure_cells = _define_differentiation(False, _emit_squared_residuals)
_differentiate_genes = _define_differentiation(True)
_measure_genes = _define_differentiation(True, _emit_gene_measures)


@define_vector_routine
def _multiply_pairs(terms: Floats, offset: Index, n_states: Index, padded_states: Index) -> None:
    factors = terms + offset
    for k in emit_loop(n_states):
        for j in emit_loop(k + 1):
            for lane in range(0, PANEL, WIDTH):
                pair = padded_states * PANEL + k * (k + 1) * (PANEL // 2) + j * PANEL + lane
                factors[pair] = factors[k * PANEL + lane] * factors[j * PANEL + lane]


@jit
def fill_pair_products(terms: np.ndarray, n_states: int, padded_states: int) -> None:
    for panel in range(len(terms)):
        _multiply_pairs(terms, panel * terms.shape[1] * PANEL, n_states, padded_states)


@jit
def is_zero_panel(factors: np.ndarray, panel: int) -> bool:
    """Return whether all of a panel's factors are 0, as for cells that are empty or have converged."""
    for lane in range(PANEL):
        for row in range(factors.shape[1]):
            if factors[panel, row, lane] != 0:
                return False
    return True


@jit
def _scatter_counts(
    tile: np.ndarray, positions: np.ndarray, counts: np.ndarray, start: int, stop: int, by_gene: bool
) -> None:
    if by_gene:
        for entry in range(start, stop):
            tile[positions[entry]] = counts[entry]
    else:
        for entry in range(start, stop):
            tile[_TRANSPOSED[positions[entry]]] = counts[entry]


@jit
def add_derivatives(
    tiles: Tiles,
    panel_batch: np.ndarray,
    factors: np.ndarray,
    fixed_terms: np.ndarray,
    gene_constants: np.ndarray,
    observed_share: np.ndarray,
    n_states: int,
    padded_states: int,
    by_gene: bool,
    sums: np.ndarray,
    measures: np.ndarray,
    scratch: np.ndarray,
) -> None:
    """Add a chunk's derivatives in `factors` to `sums`, and its measures to `measures`.

    The row count of `sums` selects its content: nothing, or the gradient and the curvature or its diagonal.
    `gene_constants` is [batch, gene panel, (a, r, batch factor), lane].
    `measures` is [batch, panel, measure * lane], or empty to skip them.
    """
    tile, means, slopes, tile_measures = scratch[0], scratch[1], scratch[2], scratch[3]
    (starts, positions, counts), row_count, skip = tiles, sums.shape[1], padded_states * PANEL
    for panel in range(len(factors)):
        if not by_gene and is_zero_panel(factors, panel):
            continue
        for fixed_panel in range(len(fixed_terms)):
            cells, genes = (fixed_panel, panel) if by_gene else (panel, fixed_panel)
            batch = panel_batch[cells]
            terms_offset, sums_offset = fixed_panel * fixed_terms.shape[1] * PANEL, panel * row_count * PANEL
            genes_offset = (batch * gene_constants.shape[1] + genes) * 3 * PANEL
            _scatter_counts(tile, positions, counts, starts[cells, genes], starts[cells, genes + 1], by_gene)
            _fill_means(means, factors, panel * factors.shape[1] * PANEL, fixed_terms, terms_offset, n_states)
            if by_gene and not len(measures):
                _differentiate_genes(tile, means, slopes, gene_constants, genes_offset, observed_share, tile_measures)
            elif by_gene:
                _measure_genes(tile, means, slopes, gene_constants, genes_offset, observed_share, tile_measures)
            elif len(measures):
                _measure_cells(tile, means, slopes, gene_constants, genes_offset, observed_share, tile_measures)
            else:
                _differentiate_cells(tile, means, slopes, gene_constants, genes_offset, observed_share, tile_measures)
            if len(measures):
                target = measures[batch if by_gene else 0, panel]
                for index in range(MEASURE_COUNT * PANEL):
                    target[index] += tile_measures[index]
            if row_count:
                _add_terms(sums, sums_offset, fixed_terms, terms_offset, padded_states, slopes)
                _add_terms(sums, sums_offset + skip, fixed_terms, terms_offset + skip, row_count - padded_states, means)


@define_vector_routine
def _clear_tile(tile: Floats) -> None:
    for index in emit_loop(TILE, WIDTH):
        tile[index] = 0


@jit
def add_product(tiles: Tiles, operand: np.ndarray, by_gene: bool, sums: np.ndarray, tile: np.ndarray) -> None:
    """Add the product of a chunk's counts and `operand`, which has the panels of the fixed axis, to `sums`."""
    (starts, positions, counts), row_count = tiles, sums.shape[1]
    for panel in range(len(sums)):
        for fixed_panel in range(len(operand)):
            cells, genes = (fixed_panel, panel) if by_gene else (panel, fixed_panel)
            _scatter_counts(tile, positions, counts, starts[cells, genes], starts[cells, genes + 1], by_gene)
            _add_terms(sums, panel * row_count * PANEL, operand, fixed_panel * row_count * PANEL, row_count, tile)
            _clear_tile(tile)
