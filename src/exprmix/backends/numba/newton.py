"""Kernels on the summed derivatives: the Newton step of both cells and genes, and the curvature's inverse.

An `*_offset` is a panel's flat index in its array. `padded_states` is the row at which the curvature begins in `sums`.
"""

import numpy as np

from exprmix._core.jit import jit
from exprmix._core.simd import WIDTH, Floats, Index, Register, define_vector_routine, emit_loop, maximum, sqrt, where
from exprmix.backends.numba.likelihood import emit_product, is_zero_panel
from exprmix.backends.numba.tiles import PANEL

_LANES = range(0, PANEL, WIDTH)


def _get_row(triangle: Floats, k: Index) -> Floats:
    return triangle + k * (k + 1) * (PANEL // 2)


@define_vector_routine
def _mix_curvatures(triangle: Floats, typical: Floats, factors: Floats, offset: Index, weights: Floats) -> None:
    """Set `triangle` to the sum of the `typical` triangles, weighted by the squares of each item's shares."""
    typical_count, row_count = typical.shape
    for lane in _LANES:
        total = Register(1e-30)
        for k in emit_loop(typical_count):
            total.value += factors[offset + k * PANEL + lane]
        for k in emit_loop(typical_count):
            share = factors[offset + k * PANEL + lane] / total.value
            weights[k * PANEL + lane] = share * share + 1e-6
    emit_product(triangle, row_count, lambda row, k: typical.broadcast(k * row_count + row), weights, typical_count)


@define_vector_routine
def _solve_panel(
    all_factors: Floats,
    factors_offset: Index,
    sums: Floats,
    sums_offset: Index,
    triangles: Floats,
    triangle_offset: Index,
    is_scaled: Index,
    n_states: Index,
    padded_states: Index,
    prior: Floats,
    prior_offset: Index,
    scratch: Floats,
    iteration_count: Index,
    step_floor: Floats,
) -> None:
    """Minimise quadratic(u) - pseudo_count * log(u) + rate * u for 64 items at once, by coordinate descent.

    The curvature is the triangle times scales[k] * scales[j]. `deltas` are kept in the triangle's units.
    """
    factors, gradient, pseudo_counts = all_factors + factors_offset, sums + sums_offset, prior + prior_offset
    triangle = triangles + triangle_offset
    slopes, floors, scales, curvatures, deltas = (scratch + n_states * (part * PANEL) for part in range(5))
    for k in emit_loop(n_states):
        for lane in _LANES:
            index = k * PANEL + lane
            slopes[index] = gradient[index] + pseudo_counts[n_states * PANEL + index]
            floors[index], scales[index], deltas[index] = factors[index] * step_floor.broadcast(0), 1, 0
            curvatures[index] = _get_row(triangle, k)[index] + 1e-30
            for _ in emit_loop(is_scaled):
                scales[index] = sqrt(gradient[padded_states * PANEL + index] / curvatures[index])
                curvatures[index] = gradient[padded_states * PANEL + index] + 1e-30
    for _ in emit_loop(iteration_count):
        for k in emit_loop(n_states):
            slope_changes, row = [Register() for _ in _LANES], _get_row(triangle, k)
            # The newest delta comes last, so that the rest of the sum does not depend on it.
            for j in emit_loop(n_states, start=k):
                for lane, change in zip(_LANES, slope_changes, strict=True):
                    change.value += _get_row(triangle, j)[k * PANEL + lane] * deltas[j * PANEL + lane]
            for j in emit_loop(k):
                for lane, change in zip(_LANES, slope_changes, strict=True):
                    change.value += row[j * PANEL + lane] * deltas[j * PANEL + lane]
            for lane, change in zip(_LANES, slope_changes, strict=True):
                index = k * PANEL + lane
                old, h, c = factors[index], curvatures[index], pseudo_counts[index]
                b = h * old - slopes[index] - change.value * scales[index]
                root = sqrt(b * b + 4 * h * c)
                # The two forms of the positive root of h u**2 - b u - c; each cancels badly where the other does not.
                new = where(b > 0, b + root, 2 * c) / where(b > 0, 2 * h, root - b)
                new = where(c > 0, maximum(new, floors[index]), old)
                factors[index] = new
                deltas[index] += (new - old) * scales[index]


@jit
def solve_steps(
    factors: np.ndarray,
    sums: np.ndarray,
    typical: np.ndarray,
    prior: np.ndarray,
    padded_states: int,
    iteration_count: int,
    step_floor: np.ndarray,
    scratch: np.ndarray,
    mixed: np.ndarray,
) -> None:
    """Update `factors` in place. `prior` holds K rows of pseudo-counts, then K of rates.

    If `typical` is empty, `sums` has the curvature. Otherwise it has the diagonal, to which their mixture is scaled.
    """
    n_states, is_scaled = prior.shape[1] // 2, min(len(typical), 1)
    for panel in range(len(factors)):
        if is_zero_panel(factors, panel):
            continue
        slot = panel * PANEL
        triangles, triangle_offset = sums, slot * sums.shape[1] + padded_states * PANEL
        if is_scaled:
            _mix_curvatures(mixed, typical, factors, slot * n_states, scratch)
            triangles, triangle_offset = mixed, 0
        _solve_panel(
            factors, slot * n_states, sums, slot * sums.shape[1], triangles, triangle_offset, is_scaled, n_states,
            padded_states, prior, slot * prior.shape[1], scratch, iteration_count, step_floor,
        )  # fmt: skip


@define_vector_routine
def _invert_panel(
    sums: Floats, triangle_offset: Index, ridges: Floats, ridges_offset: Index, out: Floats, n: Index, matrix: Floats
) -> None:
    """Invert by Gauss-Jordan elimination, one vector of items at a time, so that their matrices stay in the cache."""
    for lane in emit_loop(PANEL, WIDTH):
        triangle, ridge, inverse = sums + (triangle_offset + lane), ridges + (ridges_offset + lane), out + lane
        for k in emit_loop(n):
            for j in emit_loop(k + 1):
                value = _get_row(triangle, k)[j * PANEL]
                matrix[(k * n + j) * WIDTH] = matrix[(j * n + k) * WIDTH] = value
            matrix[(k * n + k) * WIDTH] += ridge[k * PANEL]
        scaled_row = matrix + n * n * WIDTH
        for k in emit_loop(n):
            pivot_row = matrix + k * n * WIDTH
            scale = 1 / maximum(pivot_row[k * WIDTH], ridge[k * PANEL])  # only rounding puts a pivot below the ridge
            pivot_row[k * WIDTH] = 1
            for j in emit_loop(n):
                scaled_row[j * WIDTH] = pivot_row[j * WIDTH] * scale
            for i in emit_loop(n):
                row = matrix + i * n * WIDTH
                multiple, row[k * WIDTH] = row[k * WIDTH], 0
                for j in emit_loop(n):
                    row[j * WIDTH] -= multiple * scaled_row[j * WIDTH]
            for j in emit_loop(n):
                pivot_row[j * WIDTH] = scaled_row[j * WIDTH]
        for entry in emit_loop(n * n):
            inverse[entry * PANEL] = matrix[entry * WIDTH]


@jit
def invert_curvatures(
    sums: np.ndarray, padded_states: int, ridges: np.ndarray, items: np.ndarray, out: np.ndarray, scratch: np.ndarray
) -> None:
    """Fill `out` (items x K**2) with the inverses of curvature + `ridges`. `items` has each slot's item, or -1."""
    n_states, inverses, matrix = ridges.shape[1], scratch[0], scratch[1]
    for panel in range(len(sums)):
        slot = panel * PANEL
        triangle_offset = slot * sums.shape[1] + padded_states * PANEL
        _invert_panel(sums, triangle_offset, ridges, slot * n_states, inverses, n_states, matrix)
        for lane in range(PANEL):
            item = items[slot + lane]
            if item >= 0:
                for entry in range(out.shape[1]):
                    out[item, entry] = inverses[entry, lane]
