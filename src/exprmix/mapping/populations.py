"""Clusters a query batch into populations, matches them to reference states, and extends novelty to unsampled cells.

A single cell is too shallow to show a batch shift, and the noise of its abundant genes would dominate. The pooled
counts of a population weight all genes equally.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from exprmix.backends.protocol import CountChunk
from exprmix.cluster.graph import build_snn_graph, find_communities
from exprmix.counts.in_memory import InMemoryCounts
from exprmix.counts.pooling import sum_by_group
from exprmix.counts.sources import CountSource
from exprmix.mapping.reference import Reference
from exprmix.states.initialization import compute_principal_components

MAX_SAMPLED_CELLS = 10_000
DEPTH_FACTOR, _MAX_DEPTH = 2.5, 2000  # above this depth, faint genes would count as markers
_DIMENSIONS, _NEIGHBOR_COUNT, _RESOLUTION = 30, 15, 1.5
_MAX_UNCLUSTERED = 10
_MIN_DETRENDED_GENES = 50
_HALF_WEIGHT_DEVIATION = 0.3  # a gene with this standard deviation between types, in logs, has a weight of 0.5


def compute_log_depth(totals: np.ndarray) -> float:
    """Return the total count to which profiles are scaled before log1p, for cells with these `totals`."""
    return DEPTH_FACTOR * float(np.clip(np.median(totals), 1, _MAX_DEPTH))


def normalize_points(points: np.ndarray) -> np.ndarray:
    """Return the rows of `points` at about unit length. Those much shorter than the median stay short."""
    lengths = np.linalg.norm(points, axis=1, keepdims=True)
    return points / np.hypot(lengths, np.median(lengths) / 2 + 1e-9)


def cluster_populations(points: np.ndarray, neighbor_count: int, resolution: float) -> np.ndarray:
    """Return each point's community, numbered from 0. Up to `_MAX_UNCLUSTERED` points are not clustered."""
    if len(points) <= _MAX_UNCLUSTERED:
        return np.arange(len(points))
    graph = build_snn_graph(normalize_points(points), min(neighbor_count, len(points) // 3))
    return np.unique(find_communities(graph, resolution), return_inverse=True)[1]


def split_by_batch(cells: InMemoryCounts) -> dict[int, InMemoryCounts]:
    return {
        int(batch): InMemoryCounts(cells.counts[np.flatnonzero(cells.batch == batch)], backend=cells.backend)
        for batch in np.unique(cells.batch)
    }


@dataclass(frozen=True)
class Populations:
    """The clusters of one batch."""

    labels: np.ndarray  # each cell's population
    counts: np.ndarray  # populations x genes

    @classmethod
    def from_cells(cls, cells: InMemoryCounts, rng: np.random.Generator) -> Populations:
        points = compute_principal_components(cells, _DIMENSIONS, rng)[0]
        labels = cluster_populations(points, _NEIGHBOR_COUNT, _RESOLUTION)
        return cls(labels, sum_by_group(cells.counts, labels).toarray())

    @property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.labels)

    def match_states(self, reference: Reference) -> np.ndarray:
        """Return each population's most similar state, after a shift: the median residual over the matched types."""
        genes, totals = reference.informative_genes, self.counts.sum(1, keepdims=True)
        depth, sizes = compute_log_depth((totals[:, 0] / self.sizes)[self.labels]), self.sizes[:, None]
        types, states, observed = (
            np.log1p(profiles[:, genes] * depth)
            for profiles in (reference.types, reference.states, self.counts / (totals + 1e-9))
        )
        mean, weights = types.mean(0), types.std(0) / (types.std(0) + _HALF_WEIGHT_DEVIATION)
        # A protocol moves the abundant genes together against the faint ones, so trends with the mean are removed.
        trends = np.linalg.qr(weights[:, None] * np.column_stack([mean**0, mean, np.exp(-mean)]))[0]

        def compute_directions(logs: np.ndarray) -> np.ndarray:
            deviations = (logs - mean) * weights
            deviations -= deviations @ trends @ trends.T * (len(genes) > _MIN_DETRENDED_GENES)
            return deviations / (np.linalg.norm(deviations, axis=1, keepdims=True) + 1e-30)

        shift = np.zeros(len(genes))
        for _ in range(3):
            matches = (compute_directions(observed - shift) @ compute_directions(states).T).argmax(1)
            labels = np.unique(reference.state_types[matches], return_inverse=True)[1]
            residuals = sum_by_group((observed - states[matches]) * sizes, labels) / sum_by_group(sizes, labels)
            shift = np.median(np.vstack([residuals, np.zeros_like(shift)]), 0)
        return matches

    def compute_shared_fractions(self, is_novel: np.ndarray) -> np.ndarray:
        """Return the fraction of each population's cells that the mask `is_novel` does not mark."""
        return np.bincount(self.labels, ~is_novel) / self.sizes


@dataclass(frozen=True)
class NoveltyClassifier:
    """The novelty of one batch's sampled cells, and their pooled profiles, by which its other cells are classified."""

    is_novel_cell: np.ndarray  # for each sampled cell
    is_novel_pool: np.ndarray  # a pool is the novel cells of a population, or its other cells
    log_profiles: np.ndarray  # genes x pools

    @classmethod
    def from_cells(cls, cells: InMemoryCounts, populations: Populations, is_novel: np.ndarray) -> NoveltyClassifier:
        codes, pools = np.unique(2 * populations.labels + is_novel, return_inverse=True)
        pooled = sum_by_group(cells.counts, pools).toarray() + 0.5
        return cls(is_novel, codes % 2 == 1, np.log(pooled / pooled.sum(1, keepdims=True)).T)


def flag_novel_cells(
    cells: CountSource, sampled_indices: np.ndarray, classifiers: dict[int, NoveltyClassifier]
) -> np.ndarray:
    """Return a mask of the novel `cells`, which have the genes of `classifiers`. The keys are batches."""
    classifiers = {batch: classifier for batch, classifier in classifiers.items() if classifier.is_novel_pool.any()}
    is_novel = np.zeros(cells.n_cells, bool)
    if classifiers and len(sampled_indices) < cells.n_cells:
        is_novel = cells.stack_results(partial(_classify_chunk, classifiers))
    for batch, classifier in classifiers.items():
        is_novel[sampled_indices[cells.batch[sampled_indices] == batch]] = classifier.is_novel_cell
    return is_novel


def _classify_chunk(classifiers: dict[int, NoveltyClassifier], chunk: CountChunk) -> np.ndarray:
    is_novel = np.zeros(len(chunk.batch), bool)
    for batch in classifiers.keys() & set(chunk.batch):
        in_batch, classifier = chunk.batch == batch, classifiers[batch]
        pools = chunk.select_cells(in_batch).multiply_matrix(classifier.log_profiles).argmax(1)
        is_novel[in_batch] = classifier.is_novel_pool[pools]
    return is_novel
