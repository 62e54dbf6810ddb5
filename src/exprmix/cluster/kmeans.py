"""The k-means search: coarse runs from several starts, relocation of centroids, and a final run to convergence."""

from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from exprmix._core.threads import map_in_threads
from exprmix.cluster.kmeans_kernels import run_sweeps, seed_kmeans_plusplus

_CANDIDATES_PER_SEED = 8
_MIN_SEEDING_POINTS = 1000
_COARSE_TOLERANCE, _FINE_TOLERANCE = 3e-4, 5e-5  # relative decreases of the inertia per sweep
_BOUND_FACTOR = 0.25
_N_REFINED_STARTS = 2
_MAX_RELOCATED = 5
_MIN_THREADED_WORK = 200_000  # points x columns x k
_get_inertia = attrgetter("inertia")


@dataclass(frozen=True)
class NormalizedPoints:
    """Rows centred on `origin` and divided by `unit` to a norm near 1, so that one tolerance serves any scale."""

    values: np.ndarray
    has_missing: bool
    origin: np.ndarray
    unit: float
    radius: float  # the root-mean-square norm of `values`

    @classmethod
    def from_rows(cls, rows: np.ndarray) -> NormalizedPoints:
        values = np.array(rows, dtype=np.float64, order="C")
        is_missing = np.isnan(values)
        has_missing = bool(is_missing.any())
        if has_missing:
            values[is_missing] = 0
        n_observed = np.maximum((~is_missing).sum(axis=0), 1) if has_missing else len(values)
        origin = np.einsum("ij->j", values) / n_observed
        values -= origin
        if has_missing:
            values[is_missing] = 0
        norm = np.sqrt(np.einsum("ij,ij->", values, values) / len(values))
        unit = float(np.ldexp(1.0, np.frexp(norm)[1]))  # a power of two divides without rounding
        values /= unit
        if has_missing:
            values[is_missing] = np.nan
        return cls(values, has_missing, origin, unit, float(norm / unit))

    def __len__(self) -> int:
        return len(self.values)


class Partition(NamedTuple):
    labels: np.ndarray
    centroids: np.ndarray
    squared_errors: np.ndarray  # of each cluster
    utilities: np.ndarray  # the increase of the inertia if a cluster were removed
    inertia: float


def run_kmeans(
    points: NormalizedPoints, start: np.ndarray, max_sweeps: int, tolerance: float = 0.0, refine: bool = True
) -> Partition:
    """Return the partition of one run from the centroids `start`. Without `refine` it is exactly Lloyd's algorithm."""
    centroids, labels = np.array(start, order="C"), np.empty(len(points), np.int64)
    errors, utilities = np.empty(len(start)), np.empty(len(start))
    lloyd_sweeps, bound_factor = (1, _BOUND_FACTOR) if refine else (max_sweeps, 1.0)
    run_sweeps(
        points.values, points.has_missing, centroids, labels, errors, utilities,
        max_sweeps, lloyd_sweeps, tolerance, bound_factor,
    )  # fmt: skip
    return Partition(labels, centroids, errors, utilities, errors.sum())


def seed_centroids(points: NormalizedPoints, k: int, rng: np.random.Generator) -> np.ndarray:
    """Return `k` k-means++ centroids, from a random subset: relocation finds the small clusters that it misses."""
    subset, size = points.values, max(_MIN_SEEDING_POINTS, 20 * k)
    if len(subset) > size:
        subset = subset[rng.choice(len(subset), size, replace=False)]
    centroids = np.empty((k, subset.shape[1]))
    seed_kmeans_plusplus(subset, points.has_missing, rng.random((k, _CANDIDATES_PER_SEED)), centroids)
    return centroids


def select_centroids(partition: Partition, k: int) -> np.ndarray:
    """Return the `k` centroids of `partition` that remain after greedy removal of those with the lowest utility."""
    centroids, utilities = partition.centroids, partition.utilities.copy()
    is_kept = np.ones(len(centroids), bool)
    for _ in range(len(centroids) - k):
        dropped = np.where(is_kept, utilities, np.inf).argmin()
        is_kept[dropped] = False
        # Two close centroids both have a low utility, but only while the other one is kept.
        offsets = centroids - centroids[dropped]
        utilities[np.where(is_kept, np.einsum("ij,ij->i", offsets, offsets), np.inf).argmin()] += partition.inertia
    return centroids[is_kept]


def _relocate_centroids(
    points: NormalizedPoints, max_sweeps: int, start: Partition, rng: np.random.Generator
) -> Partition:
    """Split the clusters with the highest errors, then remove as many of low utility; one fewer after each failure."""
    k, n_columns = start.centroids.shape
    best = run_kmeans(points, start.centroids, max_sweeps, _FINE_TOLERANCE)
    n_relocated = min(_MAX_RELOCATED, 1 + k // 3, k - 1, len(points) - k)
    while n_relocated > 0 and best.inertia > 0:
        worst = np.argsort(-best.squared_errors * rng.uniform(0.5, 1, k))[:n_relocated]
        jitter = rng.normal(0, 0.01 * np.sqrt(best.inertia / points.values.size), (n_relocated, n_columns))
        centroids = np.concatenate([best.centroids, best.centroids[worst] + jitter])
        expanded = run_kmeans(points, centroids, max_sweeps, _COARSE_TOLERANCE)
        trial = run_kmeans(points, select_centroids(expanded, k), max_sweeps, _FINE_TOLERANCE)
        n_relocated -= trial.inertia >= best.inertia * (1 - _FINE_TOLERANCE)
        best = min(best, trial, key=_get_inertia)
    return best


def search_partition(
    points: NormalizedPoints, k: int, rng: np.random.Generator, n_init: int = 10, max_sweeps: int = 300
) -> Partition:
    """Return the best partition from `n_init` starts. Each task has its own seed, so threads do not affect it."""
    map_tasks = map_in_threads if points.values.size * k > _MIN_THREADED_WORK else map
    starts = (seed_centroids(points, k, rng) for _ in range(n_init))
    coarse = map_tasks(lambda start: run_kmeans(points, start, max_sweeps, _COARSE_TOLERANCE), starts)
    partitions = sorted(coarse, key=_get_inertia)
    tasks = [(start, np.random.default_rng(rng.integers(2**63))) for start in partitions[:_N_REFINED_STARTS]]
    best = min(map_tasks(lambda task: _relocate_centroids(points, max_sweeps, *task), tasks), key=_get_inertia)
    return run_kmeans(points, best.centroids, max_sweeps)


def find_best_partition(
    points: np.ndarray, k: int, rng: np.random.Generator, n_init: int = 10
) -> tuple[np.ndarray, np.ndarray]:
    """Return the labels and centroids of `search_partition`. Clusters can be empty if points are duplicates."""
    normalized = NormalizedPoints.from_rows(points)
    best = search_partition(normalized, k, rng, n_init)
    return best.labels, best.centroids * normalized.unit + normalized.origin
