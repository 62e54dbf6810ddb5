"""Kernels for single-gene moves between clusters, under an energy of within-cluster distances.

`rows` is a `PackedRows` as a tuple, and `state` is `AnnealingState.arrays`, which gives any energy delta in O(1).
"""

from typing import Any

import numpy as np

from exprmix._core.jit import jit
from exprmix._core.simd import (
    LANES,
    add,
    broadcast_float64,
    divide,
    load,
    multiply,
    sqrt_float64,
    store,
    subtract,
    where_less,
)
from exprmix.cluster.kmeans_kernels import compute_squared_distances


@jit
def update_distance_sums(
    rows: Any, genes: np.ndarray, old: np.ndarray, new: np.ndarray, sums: np.ndarray, start: int, stop: int
) -> None:
    """Move the distances of `genes` from rows `old` (-1: none) of `sums` to rows `new`, in tiles [start, stop)."""
    points, tiles, has_missing, default_distance, _ = rows
    last, stride = len(genes) - 1, sums.shape[1]
    for tile in range(start, stop):
        for i in range(0, last + 1, 4):
            group = (genes[i], genes[min(i + 1, last)], genes[min(i + 2, last)], genes[min(i + 3, last)])
            results = compute_squared_distances(points, group, tiles, tile, has_missing)
            for member in range(4):
                if i + member <= last:
                    total, n_shared = results[member]
                    if has_missing:
                        total = divide(multiply(total, broadcast_float64(points.shape[1])), n_shared)
                        total = where_less(
                            n_shared, broadcast_float64(0.5), broadcast_float64(default_distance**2), total
                        )
                    distance = sqrt_float64(total)
                    target, source = new[i + member] * stride + tile * LANES, old[i + member] * stride + tile * LANES
                    store(sums, target, add(load(sums, target), distance))
                    if source >= 0:
                        store(sums, source, subtract(load(sums, source), distance))


@jit
def _compute_delta(within: float, size: float, distance: float, sign: float, by_size: bool) -> float:
    """Return a cluster's energy delta when a gene at the summed `distance` is added (`sign` 1) or removed (-1)."""
    if not by_size:
        return 2.0 * sign * distance
    return (within + 2.0 * sign * distance) / max(size + sign, 1.0) - within / max(size, 1.0)


@jit
def compute_energy_deltas(state: Any, by_size: bool, deltas: np.ndarray) -> None:
    """Fill `deltas`, clusters x genes, with the delta of each move: infinite if it is a no-op or empties a cluster."""
    labels, sums, within, sizes = state
    for gene in range(len(labels)):
        old = labels[gene]
        removal = _compute_delta(within[old], sizes[old], sums[old, gene], -1.0, by_size) if sizes[old] > 1 else np.inf
        for new in range(len(sizes)):
            deltas[new, gene] = removal + _compute_delta(within[new], sizes[new], sums[new, gene], 1.0, by_size)
        deltas[old, gene] = np.inf


@jit
def list_moves(deltas: np.ndarray, labels: np.ndarray, max_delta: float, moves: np.ndarray) -> int:
    """Fill `moves` as `AnnealingState.list_moves` describes, and return their number."""
    n_moves = 0
    for gene in range(len(labels)):
        n_previous = n_moves
        for cluster in range(len(deltas)):
            moves[n_moves, 0], moves[n_moves, 1] = gene, cluster
            n_moves += deltas[cluster, gene] < max_delta
        moves[n_moves, 0], moves[n_moves, 1] = gene, labels[gene]
        n_moves += n_moves > n_previous
    return n_moves


@jit
def _generate_random_bits(random_state: np.ndarray) -> np.uint64:
    """Return 64 bits from SplitMix64. A call to NumPy's generator would cost as much as the rest of a proposal."""
    z = random_state[0] = random_state[0] + np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


@jit
def sample_move(labels: np.ndarray, k: int, random_state: np.ndarray) -> tuple[np.int64, np.int64]:
    """Return a gene and a cluster other than its current one, each sampled uniformly."""
    bits, shift = _generate_random_bits(random_state), np.uint64(32)
    gene = np.int64((bits >> shift) * np.uint64(len(labels)) >> shift)
    other = np.int64((bits & np.uint64(0xFFFFFFFF)) * np.uint64(k - 1) >> shift)
    return gene, other + (other >= labels[gene])


@jit
def run_metropolis(
    rows: Any,
    state: Any,
    by_size: bool,
    moves: np.ndarray,
    random_state: np.ndarray,
    temp: float,
    cool: float,
    iterations: int,
    best_labels: np.ndarray,
    excess_energy: float,
) -> float:
    """Run the Metropolis loop, and return the new `excess_energy`: the energy of `state` above that of `best_labels`.

    `best_labels` is updated in place. If `moves` has rows, only these (gene, cluster) pairs are proposed, and no
    cluster is emptied.
    """
    labels, sums, within, sizes = state
    distances, stride, is_unsaved = rows[4], sums.shape[1], False
    moved, source, target = np.empty(1, np.int64), np.empty(1, np.int64), np.empty(1, np.int64)
    for _ in range(iterations):
        if len(moves):
            index = (_generate_random_bits(random_state) >> np.uint64(32)) * np.uint64(len(moves)) >> np.uint64(32)
            gene, new = moves[index, 0], moves[index, 1]
        else:
            gene, new = sample_move(labels, len(sizes), random_state)
        old = labels[gene]
        delta = _compute_delta(within[old], sizes[old], sums[old, gene], -1.0, by_size)
        delta += _compute_delta(within[new], sizes[new], sums[new, gene], 1.0, by_size)
        delta = np.inf if new == old or (len(moves) and sizes[old] == 1) else delta
        x, uniform = delta / temp, np.int64(_generate_random_bits(random_state) >> np.uint64(11)) * 2.0**-53
        temp = temp * cool if temp > 1e-100 else 0.0  # denormals are slow
        # The series is below exp(x), so it rejects most proposals before the exponential is needed.
        is_accepted = delta < 0 or (uniform * (1.0 + x * (1.0 + x * (0.5 + x / 6.0))) < 1.0 and np.exp(-x) > uniform)
        if not is_accepted:
            continue
        if is_unsaved and delta > 0:
            _copy_array(labels, best_labels)
            is_unsaved = False
        labels[gene] = new
        within[old] -= 2.0 * sums[old, gene]
        within[new] += 2.0 * sums[new, gene]
        sizes[old] -= 1.0
        sizes[new] += 1.0
        if len(distances):
            for offset in range(0, stride, LANES):
                distance = load(distances, gene * stride + offset)
                store(sums, old * stride + offset, subtract(load(sums, old * stride + offset), distance))
                store(sums, new * stride + offset, add(load(sums, new * stride + offset), distance))
        else:
            moved[0], source[0], target[0] = gene, old, new
            update_distance_sums(rows, moved, source, target, sums, np.int64(0), stride // LANES)
        excess_energy += delta
        if excess_energy < 0:
            excess_energy, is_unsaved = 0.0, True
    if is_unsaved:
        _copy_array(labels, best_labels)
    return excess_energy


@jit
def _copy_array(source: np.ndarray, target: np.ndarray) -> None:
    """Copy in a loop, because numba takes seconds to compile a slice assignment."""
    for i in range(len(source)):
        target[i] = source[i]
