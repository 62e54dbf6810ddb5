"""An assignment of genes to clusters, with the distance sums that give its energy and the delta of any move.

Distances are Euclidean. With missing values they are taken over the shared columns, times sqrt(all / shared).
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from exprmix._core.jit import allocate_aligned
from exprmix._core.simd import LANES
from exprmix._core.threads import map_in_threads
from exprmix.cluster import annealing_kernels as kernels
from exprmix.cluster.kmeans import NormalizedPoints

OBJECTIVES = ("mean", "sum")
_MAX_PRECOMPUTED_GENES = 1024  # above this, computing a row of distances is about as fast as loading it
_WORK_PER_TASK = 50_000_000  # pairs x columns
_UNRESTRICTED_MOVES = np.empty((0, 2), np.int64)


class PackedRows(NamedTuple):
    """The rows of a table in the layout of the kernels, which take these fields as a plain tuple."""

    points: np.ndarray  # genes x columns
    tiles: np.ndarray  # tiles x columns x LANES
    has_missing: bool
    default_distance: float  # between two genes that share no column
    distances: np.ndarray  # genes x padded genes, or no rows if not precomputed

    @classmethod
    def from_array(cls, points: np.ndarray, has_missing: bool, default_distance: float) -> PackedRows:
        n_genes, n_columns = points.shape
        padded = np.zeros((n_genes + -n_genes % LANES, n_columns))
        padded[:n_genes] = points
        tiles = allocate_aligned(len(padded) // LANES, n_columns, LANES)
        tiles[:] = padded.reshape(-1, LANES, n_columns).transpose(0, 2, 1)
        return cls(padded[:n_genes], tiles, has_missing, default_distance, np.empty((0, 0)))

    @classmethod
    def from_points(cls, points: NormalizedPoints) -> PackedRows:
        """Pack `points`, with the root-mean-square distance between them as `default_distance`."""
        return cls.from_array(points.values, points.has_missing, np.sqrt(2) * points.radius).precompute_distances()

    def select_genes(self, genes: np.ndarray) -> PackedRows:
        return PackedRows.from_array(self.points[genes], self.has_missing, self.default_distance)

    def precompute_distances(self) -> PackedRows:
        if (n_genes := len(self.points)) > _MAX_PRECOMPUTED_GENES:
            return self
        return self._replace(distances=self.sum_cluster_distances(np.arange(n_genes), n_genes))

    def sum_cluster_distances(self, labels: np.ndarray, k: int) -> np.ndarray:
        """Return each gene's summed distance to each cluster: k x genes, padded to whole tiles."""
        sums = allocate_aligned(k, len(self.tiles) * LANES)
        self.update_distance_sums(np.arange(len(labels)), np.full(len(labels), -1), labels, sums)
        return sums

    def update_distance_sums(self, genes: np.ndarray, old: np.ndarray, new: np.ndarray, sums: np.ndarray) -> None:
        """Update `sums` for `genes` that move from clusters `old` (-1: none) to `new`."""
        n_tasks = min(len(self.tiles), 1 + len(genes) * self.points.size // _WORK_PER_TASK)
        # Tasks write disjoint columns of `sums`, so the result does not depend on the number of threads.
        ranges = pairwise(len(self.tiles) * task // n_tasks for task in range(n_tasks + 1))
        map_tasks = map_in_threads if n_tasks > 1 else map
        list(map_tasks(lambda tiles: kernels.update_distance_sums(tuple(self), genes, old, new, sums, *tiles), ranges))


def compute_centroid_distances(rows: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    """Return the distances, rows x centroids, with NaN where the two share no column."""
    has_missing = bool(np.isnan(rows).any() or np.isnan(centroids).any())
    packed = PackedRows.from_array(np.asarray(rows, float), has_missing, np.nan)
    packed = packed._replace(points=np.array(centroids, float, order="C"))  # the kernel measures from points to tiles
    sums, indices = allocate_aligned(len(centroids), len(packed.tiles) * LANES), np.arange(len(centroids))
    kernels.update_distance_sums(tuple(packed), indices, np.full(len(indices), -1), indices, sums, 0, len(packed.tiles))
    return sums[:, : len(rows)].T


def compute_cluster_energies(within: np.ndarray, sizes: np.ndarray, by_size: bool) -> np.ndarray:
    """Return each cluster's energy from `within`, its summed distance over ordered pairs."""
    return within / np.maximum(sizes, 1) if by_size else within


def create_random_state(rng: np.random.Generator) -> np.ndarray:
    """Return a state for the kernels' random number generator."""
    return rng.integers(2**64, size=1, dtype=np.uint64)


@dataclass
class AnnealingState:
    """Its energies are sums over the clusters, and so K times those of the public `energy` on `rows`."""

    rows: PackedRows
    by_size: bool  # whether the objective is "mean"
    labels: np.ndarray
    distance_sums: np.ndarray  # [c, i]: the summed distance from gene i to the members of cluster c
    within: np.ndarray  # each cluster's summed distance over ordered pairs
    sizes: np.ndarray

    @classmethod
    def from_labels(cls, rows: PackedRows, labels: np.ndarray, k: int, by_size: bool) -> AnnealingState:
        sums = rows.sum_cluster_distances(labels, k)
        within = np.bincount(labels, sums[labels, np.arange(len(labels))], k)
        return cls(rows, by_size, labels.copy(), sums, within, np.bincount(labels, minlength=k).astype(float))

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def k(self) -> int:
        return len(self.sizes)

    @property
    def energy(self) -> float:
        return float(compute_cluster_energies(self.within, self.sizes, self.by_size).sum())

    @property
    def tolerance(self) -> float:
        """The energy delta below which a change is rounding error of the running sums."""
        return 1e-11 * (1 if self.by_size else len(self))

    @property
    def arrays(self) -> tuple[np.ndarray, ...]:
        """The kernels' `state` argument."""
        return self.labels, self.distance_sums, self.within, self.sizes

    def copy(self, genes: np.ndarray | None = None) -> AnnealingState:
        """Return a copy in which only `genes` (None: all) can move. The other genes still count in its energy."""
        indices = np.arange(len(self)) if genes is None else genes
        sums = allocate_aligned(self.k, len(indices) + -len(indices) % LANES)
        sums[:, : len(indices)] = self.distance_sums[:, indices]
        rows = self.rows if genes is None else self.rows.select_genes(genes)
        return AnnealingState(rows, self.by_size, self.labels[indices], sums, self.within.copy(), self.sizes.copy())

    def move_genes(self, genes: np.ndarray, labels: np.ndarray) -> None:
        """Assign `genes` to `labels` in one batch, which is several times faster than single moves."""
        is_moved, sums = labels != self.labels[genes], self.distance_sums
        genes, old, new = genes[is_moved], self.labels[genes[is_moved]], labels[is_moved]
        # For a membership vector z and distances D, z'Dz changes by (z1 - z0)'(D z0 + D z1).
        source_sums, target_sums = sums[old, genes], sums[new, genes]
        self.rows.update_distance_sums(genes, old, new, sums)
        self.within += np.bincount(new, target_sums + sums[new, genes], self.k)
        self.within -= np.bincount(old, source_sums + sums[old, genes], self.k)
        self.labels[genes] = new
        self.sizes += np.bincount(new, minlength=self.k) - np.bincount(old, minlength=self.k)

    def compute_energy_deltas(self) -> np.ndarray:
        """Return the delta of each move, k x genes: infinite if it changes nothing or would empty a cluster."""
        deltas = np.empty((self.k, len(self)))
        kernels.compute_energy_deltas(self.arrays, self.by_size, deltas)
        return deltas

    def list_moves(self, max_delta: float) -> np.ndarray:
        """Return the (gene, cluster) moves with a delta below `max_delta`, and the reverse move of each such gene."""
        moves = np.empty((len(self) * self.k + 1, 2), np.int64)
        return moves[: kernels.list_moves(self.compute_energy_deltas(), self.labels, max_delta, moves)]


class MetropolisChain:
    """Updates `state` in place, and records the assignment with the lowest energy in `best_labels`."""

    def __init__(self, state: AnnealingState, rng: np.random.Generator) -> None:
        self.state, self.random_state = state, create_random_state(rng)
        self.best_labels, self.excess_energy = state.labels.copy(), 0.0

    @property
    def best_energy(self) -> float:
        return self.state.energy - self.excess_energy

    def run_iterations(
        self, iterations: int, temp: float, cool: float = 1.0, moves: np.ndarray = _UNRESTRICTED_MOVES
    ) -> None:
        if self.state.k > 1:
            self.excess_energy = kernels.run_metropolis(
                tuple(self.state.rows), self.state.arrays, self.state.by_size, moves, self.random_state,
                float(temp), float(cool), int(iterations), self.best_labels, self.excess_energy,
            )  # fmt: skip

    def run_descent(self) -> None:
        """Run at temperature 0 until no single move lowers the energy."""
        while len(moves := self.state.list_moves(-self.state.tolerance)):
            self.run_iterations(4 * len(moves), 0.0, moves=moves)
