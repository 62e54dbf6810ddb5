"""Kernels for k-means: seeding, Lloyd's iterations and Hartigan's single-point moves.

`points` is C-ordered float64, with a typical norm near 1 and column means of 0. With `has_missing` it may contain NaN,
and the inertia is over the observed entries. A tile is LANES points, stored column by column.
"""

from functools import partial
from typing import Any

import numpy as np
from numba import types

from exprmix._core.jit import jit
from exprmix._core.simd import (
    DOUBLES,
    LANES,
    Floats,
    Index,
    Indices,
    Register,
    Vector,
    add,
    broadcast_doubles,
    broadcast_float64,
    define_vector_routine,
    emit_branches,
    emit_loop,
    load,
    multiply,
    sqrt_float64,
    store,
    subtract,
    where,
    where_less,
)

_MAX_DISTANCE = 1e100
_ROUNDING_ERROR = 1e-22  # a squared distance below this is the rounding error of a mean


@define_vector_routine
def gather_tile(points: Floats, rows: Indices, first: Index, tile: Floats) -> None:
    """Fill `tile` with the points rows[first : first + LANES]. Plain loops compile to slow scatters."""
    starts = [rows[first + lane] * points.shape[1] for lane in range(LANES)]
    for column in emit_loop(points.shape[1]):
        tile[column * LANES] = (points + column).gather(starts)


@partial(define_vector_routine, result_type=lambda _, rows, *__: types.UniTuple(types.UniTuple(DOUBLES, 2), len(rows)))
def compute_squared_distances(
    points: Floats, rows: list[Index], tiles: Floats, tile: Index, has_missing: Any
) -> list[tuple[Vector, Vector]]:
    """Return, for each index in `rows`, the squared distances to a tile's points and the numbers of shared columns.

    With `has_missing`, a column in which either point is NaN is skipped. Pass four `rows` at a time: with one, each
    addition waits for the previous one.
    """
    n_columns = points.shape[1]
    tile_values, starts = tiles + tile * (n_columns * LANES), [row * n_columns for row in rows]
    sums = [(Register(broadcast_doubles(0)), Register(broadcast_doubles(0))) for _ in rows]
    for is_masked in emit_branches(has_missing):
        for column in emit_loop(n_columns):
            values = tile_values[column * LANES]
            for start, (total, n_shared) in zip(starts, sums, strict=True):
                difference = values - points.broadcast(start + column)
                if is_masked:
                    is_observed = difference.is_number()
                    difference = where(is_observed, difference, 0)
                    n_shared.value += where(is_observed, broadcast_doubles(1), 0)
                total.value += difference * difference
        if not is_masked:
            for _, n_shared in sums:
                n_shared.value = broadcast_doubles(n_columns)
    return [(total.value, n_shared.value) for total, n_shared in sums]


@jit
def _allocate_zeros(size: int) -> np.ndarray:
    """Return `size` zeros aligned to a cache line, from which vectors load twice as fast."""
    buffer = np.empty(size + 8)
    for i in range(size + 8):
        buffer[i] = 0.0
    start = (8 - np.int64(buffer.ctypes.data) % 64 // 8) % 8
    return buffer[start : start + size]


@jit
def seed_kmeans_plusplus(points: np.ndarray, has_missing: bool, uniforms: np.ndarray, centroids: np.ndarray) -> None:
    """Fill `centroids` by greedy k-means++. Each row of `uniforms` samples the candidates for one centroid."""
    n, n_columns = points.shape
    tile, results = _allocate_zeros(n_columns * LANES), np.empty(n * LANES)
    min_distances, cumulative, totals = np.empty(n), np.empty(n), np.empty(LANES)
    for i in range(n):
        min_distances[i], cumulative[i] = _MAX_DISTANCE, i + 1.0
    for c in range(len(centroids)):
        for lane in range(uniforms.shape[1] if c else 1):
            target, low, high = uniforms[c, lane] * cumulative[n - 1], 0, n - 1
            while low < high:
                middle = (low + high) >> 1
                if cumulative[middle] <= target:
                    low = middle + 1
                else:
                    high = middle
            for j in range(n_columns):
                tile[j * LANES + lane] = points[low, j] if points[low, j] == points[low, j] else 0.0
        inertia = broadcast_float64(0.0)
        for i in range(n):
            distance = compute_squared_distances(points, (i,), tile, 0, has_missing)[0][0]
            previous = broadcast_float64(min_distances[i])
            distance = where_less(distance, previous, distance, previous)
            store(results, i * LANES, distance)
            inertia = add(inertia, distance)
        store(totals, 0, inertia)
        best, running_sum = 0, 0.0
        for lane in range(uniforms.shape[1] if c else 1):
            if totals[lane] < totals[best]:
                best = lane
        for j in range(n_columns):
            centroids[c, j] = tile[j * LANES + best]
        for i in range(n):
            min_distances[i] = results[i * LANES + best]
            running_sum += min_distances[i]
            cumulative[i] = running_sum


@jit
def run_sweeps(
    points: np.ndarray,
    has_missing: bool,
    centroids: np.ndarray,
    labels: np.ndarray,
    squared_errors: np.ndarray,
    utilities: np.ndarray,
    max_sweeps: int,
    lloyd_sweeps: int,
    tolerance: float,
    bound_factor: float,
) -> None:
    """Update `centroids` in place, until a sweep moves no point or lowers the inertia by a fraction below `tolerance`.

    The first `lloyd_sweeps` are Lloyd's. Later ones are Hartigan's: the centroids are updated after each move, and a
    point moves if that lowers the inertia, which is possible even when its current centroid is the nearest.

    A point is skipped until the centroids' drift, times `bound_factor`, exceeds its margin (Hamerly's bound). A factor
    of 1 is exact for Lloyd's sweeps. Centroids rarely move straight towards a point, so a lower one misses few moves.

    Fills `labels`, each cluster's inertia (`squared_errors`), and the increase if it were removed (`utilities`).
    """
    n, n_columns = points.shape
    k = len(centroids)
    sums, n_observed = np.empty((k, n_columns)), np.empty((k, n_columns))
    old_centroids = _allocate_zeros(k * n_columns)
    sizes, drift, shifts = _allocate_zeros(k), _allocate_zeros(k), _allocate_zeros(k)
    add_scale, remove_scale = _allocate_zeros(k), _allocate_zeros(k)
    tile, results = _allocate_zeros(n_columns * LANES), _allocate_zeros(4 * LANES)
    drift_limits, distances, queue = np.empty(n), np.empty(n), np.empty(n + LANES, np.int64)
    for c in range(k):
        squared_errors[c] = utilities[c] = 0.0
        for j in range(n_columns):
            sums[c, j] = n_observed[c, j] = 0.0
            old_centroids[c * n_columns + j] = centroids[c, j]
    sweep, is_full_sweep, is_final_sweep, inertia = 0, True, False, 0.0

    while True:
        is_hartigan = sweep >= lloyd_sweeps and not is_final_sweep
        for c in range(k):
            add_scale[c] = sizes[c] / (sizes[c] + 1.0) if is_hartigan and sizes[c] > 0 else 1.0
            remove_scale[c] = sizes[c] / (sizes[c] - 1.0) if is_hartigan and sizes[c] > 1 else 1.0
        n_queued = 0
        for i in range(n):
            queue[n_queued] = i
            n_queued += is_full_sweep or drift_limits[i] <= drift[labels[i]]

        n_moves, gain = 0, 0.0
        for first in range(0, n_queued, LANES):
            n_lanes = min(LANES, n_queued - first)
            for lane in range(LANES):
                if lane >= n_lanes:
                    queue[first + lane] = 0
                results[lane] = labels[queue[first + lane]] if sweep else -1
            gather_tile(points, queue, first, tile)
            _find_alternatives(tile, has_missing, centroids, add_scale, remove_scale, results)

            for lane in range(n_lanes):
                i = queue[first + lane]
                old, new = labels[i], np.int64(results[lane])
                old_cost, new_cost, margin = results[LANES + lane], results[2 * LANES + lane], results[3 * LANES + lane]
                if is_final_sweep:
                    squared_errors[old] += old_cost
                    utilities[old] += new_cost - old_cost
                    continue
                if sweep:
                    drift_limits[i], distances[i] = drift[old] + margin, old_cost
                    if new_cost + _ROUNDING_ERROR >= old_cost * (1.0 - 1e-12):
                        continue
                    if is_hartigan:  # the centroids may have moved since this tile's costs were computed
                        old_cost = new_cost = 0.0
                        for j in range(n_columns):
                            x, n_old, n_new = points[i, j], n_observed[old, j], n_observed[new, j]
                            is_counted = x == x and n_old > 1
                            old_cost += (x - centroids[old, j]) ** 2 * n_old / (n_old - 1.0) if is_counted else 0.0
                            new_cost += (x - centroids[new, j]) ** 2 * n_new / (n_new + 1.0) if x == x else 0.0
                        if new_cost + _ROUNDING_ERROR >= old_cost * (1.0 - 1e-12):
                            continue
                    gain += old_cost - new_cost
                    _accumulate_point(points, i, old, -1.0, sums, n_observed, sizes)
                else:
                    inertia, gain = inertia + new_cost, np.inf
                _accumulate_point(points, i, new, 1.0, sums, n_observed, sizes)
                labels[i], drift_limits[i], distances[i] = new, -np.inf, new_cost
                n_moves += 1
                if is_hartigan:
                    _update_centroid(old, sums, n_observed, centroids)
                    _update_centroid(new, sums, n_observed, centroids)
        if is_final_sweep:
            return

        for c in range(k):
            if not sizes[c]:  # an empty cluster takes the point farthest from its centroid
                farthest, max_distance = np.int64(-1), _ROUNDING_ERROR  # a literal -1 would compile the callee twice
                for i in range(n):
                    if distances[i] > max_distance and sizes[labels[i]] > 1:
                        farthest, max_distance = np.int64(i), distances[i]
                if farthest >= 0:
                    _accumulate_point(points, farthest, labels[farthest], -1.0, sums, n_observed, sizes)
                    _accumulate_point(points, farthest, c, 1.0, sums, n_observed, sizes)
                    labels[farthest], drift_limits[farthest], distances[farthest] = c, -np.inf, 0.0
                    n_moves, gain = n_moves + 1, np.inf

        max_shift = 0.0
        for c in range(k):
            _update_centroid(c, sums, n_observed, centroids)
            shift = 0.0
            for j in range(n_columns):
                shift += (centroids[c, j] - old_centroids[c * n_columns + j]) ** 2
                old_centroids[c * n_columns + j] = centroids[c, j]
            shifts[c] = np.sqrt(shift)
            max_shift = max(max_shift, shifts[c])
        for c in range(k):
            drift[c] += bound_factor * (shifts[c] + max_shift)

        sweep += 1
        # With no tolerance, only a sweep that skipped no point proves convergence.
        converged = gain < tolerance * inertia or (not n_moves and n_queued == n)
        is_final_sweep = converged or sweep >= max_sweeps
        is_full_sweep = is_final_sweep or not n_moves


@jit
def _find_alternatives(
    tile: np.ndarray,
    has_missing: bool,
    centroids: np.ndarray,
    add_scale: np.ndarray,
    remove_scale: np.ndarray,
    results: np.ndarray,
) -> None:
    """Read a tile's labels from `results`, and write four vectors to it: each point's best other cluster, its cost in
    the current cluster, its cost in that other cluster, and the margin between the two as a distance."""
    last = len(centroids) - 1
    old, half, max_cost = load(results, 0), broadcast_float64(0.5), broadcast_float64(_MAX_DISTANCE)
    best, old_cost, new_cost = old, max_cost, max_cost
    for first in range(0, last + 1, 4):
        group = (first, min(first + 1, last), min(first + 2, last), min(first + 3, last))
        group_distances = compute_squared_distances(centroids, group, tile, 0, has_missing)
        for member in range(4):
            c, distance = group[member], group_distances[member][0]
            offset = subtract(old, broadcast_float64(c))
            squared_offset = multiply(offset, offset)
            old_cost = where_less(
                squared_offset, half, multiply(distance, broadcast_float64(remove_scale[c])), old_cost
            )
            distance = where_less(squared_offset, half, max_cost, multiply(distance, broadcast_float64(add_scale[c])))
            best = where_less(distance, new_cost, broadcast_float64(c), best)
            new_cost = where_less(distance, new_cost, distance, new_cost)
    store(results, 0, best)
    store(results, LANES, old_cost)
    store(results, 2 * LANES, new_cost)
    store(results, 3 * LANES, subtract(sqrt_float64(new_cost), sqrt_float64(old_cost)))


@jit
def _accumulate_point(
    points: np.ndarray, i: int, c: int, sign: float, sums: np.ndarray, n_observed: np.ndarray, sizes: np.ndarray
) -> None:
    sizes[c] += sign
    for j in range(points.shape[1]):
        x = points[i, j]
        sums[c, j] += sign * x if x == x else 0.0
        n_observed[c, j] += sign if x == x else 0.0


@jit
def _update_centroid(c: int, sums: np.ndarray, n_observed: np.ndarray, centroids: np.ndarray) -> None:
    for j in range(sums.shape[1]):
        mean, old = sums[c, j] / n_observed[c, j], centroids[c, j]
        centroids[c, j] = mean if n_observed[c, j] > 0 else old
