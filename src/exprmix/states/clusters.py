"""Clusters cells into types, and classifies the states by their distribution over the clusters."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from exprmix.cluster.graph import build_snn_graph, find_communities, find_nearest_neighbors
from exprmix.counts.pooling import average_by_group, sum_by_group
from exprmix.counts.sampling import sample_by_group
from exprmix.counts.sources import CountSource, get_learnable_batch_mask
from exprmix.states.merging import find_duplicate_pair

_NEIGHBOR_COUNT, _RESOLUTION, _FINE_RESOLUTION = 20, 0.3, 3.0
_MAX_GRAPH_CELLS = 10_000
_MIN_EDGE_FRACTION = 1e-3  # of the smaller cluster's edge weight, for two clusters to be adjacent
_MIN_OVERLAP = 0.83  # the Bhattacharyya coefficient of two clusters' mean weights, for them to merge
_MAX_DUPLICATE_PRESENCE = 0.2  # lower than for states: a type that a treatment only depletes must stay separate
_MIN_CONCENTRATION = 2 / 3  # the fraction of a type state's squared weight that is in one cluster


def cluster_cells(
    points: np.ndarray, weights: np.ndarray, dominant: np.ndarray, profiles: np.ndarray, cells: CountSource
) -> np.ndarray:
    """Return each cell's cluster, numbered by size; -1 without a `dominant` state. `cells` supplies the batches."""
    labels, is_learned = _cluster_points(points, weights, dominant), get_learnable_batch_mask(cells)
    while np.count_nonzero(is_learned) > 1 and (mask := labels >= 0).any():  # merges batch duplicates
        sizes = np.zeros((labels.max() + 1, cells.n_batches))
        np.add.at(sizes, (labels[mask], cells.batch[mask]), 1)
        # Half a pseudo-cell, so that a small cluster is not absent by chance.
        presence = (sizes[:, is_learned] + 0.5) / (sizes.sum(0)[is_learned] + 1)
        means = average_by_group(weights[mask], labels[mask]) @ profiles
        if not (pair := find_duplicate_pair(presence, means, _MAX_DUPLICATE_PRESENCE)):
            break
        labels = _renumber_by_size(np.where(labels == pair[1], pair[0], labels))
    return labels


def _cluster_points(points: np.ndarray, weights: np.ndarray, dominant: np.ndarray) -> np.ndarray:
    labels, indices, n_states = np.minimum(dominant, 0), np.flatnonzero(dominant >= 0), weights.shape[1]
    if n_states == 1 or len(indices) < 4:
        return labels
    nodes = indices
    if len(indices) > _MAX_GRAPH_CELLS:
        stratified = sample_by_group(dominant, _MAX_GRAPH_CELLS // (4 * n_states))
        nodes = np.union1d(sample_by_group(labels, 3 * _MAX_GRAPH_CELLS // 4), stratified)
    graph = build_snn_graph(points[nodes], int(np.clip(len(nodes) // 3, 2, _NEIGHBOR_COUNT)))
    # Louvain cannot undo an early merge, so it runs again from its clusters, split into small neighbourhoods.
    fine = find_communities(graph, _FINE_RESOLUTION)
    clusters = find_communities(graph, _RESOLUTION, _intersect_labels(find_communities(graph, _RESOLUTION), fine))
    clusters = _merge_similar_clusters(graph, clusters, weights[nodes])
    clusters = _reassign_boundary_cells(graph, clusters, _intersect_labels(clusters, fine), weights[nodes])
    # Cells in tiny clusters or outside the graph get the cluster of the nearest centroid of a (cluster, state) pair.
    is_large = np.bincount(clusters)[clusters] >= min(5, np.bincount(clusters).max())
    nodes, clusters = nodes[is_large], clusters[is_large]
    pairs, pair_indices = np.unique(clusters * n_states + dominant[nodes], return_inverse=True)
    centroids = average_by_group(points[nodes], pair_indices).astype(points.dtype)
    labels[indices] = (pairs // n_states)[find_nearest_neighbors(points[indices], centroids, 1)[:, 0]]
    labels[nodes] = clusters
    return _renumber_by_size(labels)


def _intersect_labels(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.unique(second * len(first) + first, return_inverse=True)[1]


def _renumber_by_size(labels: np.ndarray) -> np.ndarray:
    sizes = np.bincount(labels[labels >= 0])
    return np.append(np.argsort(np.argsort(-sizes, kind="stable")), -1)[labels]


def _merge_similar_clusters(graph: sparse.csr_array, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return `labels` with adjacent clusters of similar mean `weights` merged: modularity splits even uniform groups.

    Linkage is complete, or a continuum would chain its ends together.
    """
    labels = np.unique(labels, return_inverse=True)[1]
    edges = sum_by_group(sum_by_group(graph, labels).T, labels).toarray()
    roots = np.sqrt(average_by_group(weights, labels))
    is_adjacent, overlaps = edges > _MIN_EDGE_FRACTION * np.minimum.outer(*[edges.sum(1)] * 2), roots @ roots.T
    np.fill_diagonal(overlaps, 0)
    while (eligible := overlaps * is_adjacent).max() >= _MIN_OVERLAP:
        first, second = divmod(eligible.argmax(), len(eligible))
        labels[labels == second] = first
        is_adjacent[first] = is_adjacent[:, first] = is_adjacent[first] | is_adjacent[second]
        overlaps[first] = overlaps[:, first] = np.minimum(overlaps[first], overlaps[second])
        is_adjacent[second] = is_adjacent[:, second] = False
    return labels


def _reassign_boundary_cells(
    graph: sparse.csr_array, labels: np.ndarray, groups: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return `labels` with each of the small `groups` moved to the adjacent cluster of most similar mean `weights`.

    Modularity may assign boundary cells to the smaller cluster, whatever their type.
    """
    is_adjacent = sum_by_group(sum_by_group(graph + sparse.eye_array(len(labels)), labels).T, groups).toarray() > 0
    overlaps = np.sqrt(average_by_group(weights, groups)) @ np.sqrt(average_by_group(weights, labels)).T
    return (overlaps * is_adjacent).argmax(1)[groups]


@dataclass
class StateKinds:
    """Each field has one value per state."""

    main_clusters: np.ndarray  # the cluster with most of its squared weight, among any in which it is the largest state
    is_shared: np.ndarray  # whether it is spread over clusters, and is the largest state in none
    depth_correlation: np.ndarray  # of its weight with log depth, within clusters

    @classmethod
    def from_weights(cls, weights: np.ndarray, clusters: np.ndarray, totals: np.ndarray) -> StateKinds:
        indices = np.flatnonzero(clusters >= 0)[:: 1 + len(clusters) // 200_000]
        weights, clusters, depths = weights[indices], clusters[indices], np.log(totals[indices, None])
        squares, means = sum_by_group(weights**2, clusters), average_by_group(weights, clusters)
        is_largest = means.argmax(1)[:, None] == np.arange(weights.shape[1])
        main_clusters = np.where(is_largest.any(0), (squares * is_largest).argmax(0), squares.argmax(0))
        is_shared = ~is_largest.any(0) & (squares.max(0) < _MIN_CONCENTRATION * squares.sum(0))
        weights, depths = weights - means[clusters], (depths - average_by_group(depths, clusters)[clusters])[:, 0]
        correlation = depths @ weights / (np.linalg.norm(depths) * np.linalg.norm(weights, axis=0) + 1e-30)
        return cls(main_clusters, is_shared, correlation)
