"""Graph clustering: Louvain communities in a graph of shared nearest neighbours."""

import numpy as np
from scipy import sparse

from exprmix._core.jit import jit
from exprmix._core.threads import map_in_threads


@jit
def move_nodes(
    indptr: np.ndarray, indices: np.ndarray, weights: np.ndarray, degrees: np.ndarray, scale: float, labels: np.ndarray
) -> None:
    """Move each node to the neighbouring community that raises modularity most, until no node moves.

    `scale` is the resolution divided by the sum of `degrees`. `labels` are below the number of nodes.
    """
    volumes, edge_weights, has_moved = np.zeros(len(labels)), np.zeros(len(labels)), True
    for node in range(len(labels)):
        volumes[labels[node]] += degrees[node]
    while has_moved:
        has_moved = False
        for node in range(len(labels)):
            current = best = labels[node]
            volumes[current] -= degrees[node]
            for edge in range(indptr[node], indptr[node + 1]):
                edge_weights[labels[indices[edge]]] += weights[edge] * (indices[edge] != node)
            max_gain = edge_weights[current] - scale * degrees[node] * volumes[current] + 1e-9 * (1 + degrees[node])
            for edge in range(indptr[node], indptr[node + 1]):
                other = labels[indices[edge]]
                gain = edge_weights[other] - scale * degrees[node] * volumes[other]
                if gain > max_gain:
                    best, max_gain = other, gain
            for edge in range(indptr[node], indptr[node + 1]):
                edge_weights[labels[indices[edge]]] = 0.0
            labels[node], has_moved = best, has_moved or best != current
            volumes[best] += degrees[node]


def find_nearest_neighbors(points: np.ndarray, candidates: np.ndarray, n_neighbors: int) -> np.ndarray:
    """Return the indices of the nearest `candidates`, points x `n_neighbors`, unordered."""
    half_norms = np.einsum("ij,ij->i", candidates, candidates) / 2

    def search_chunk(chunk: np.ndarray) -> np.ndarray:
        distances = half_norms - chunk @ candidates.T
        if n_neighbors == 1:
            return distances.argmin(1)[:, None]
        return np.argpartition(distances, n_neighbors - 1)[:, :n_neighbors].copy()

    chunks = np.array_split(points, 1 + len(points) * len(candidates) // 2**20)
    return np.concatenate(list(map_in_threads(search_chunk, chunks)))


def build_snn_graph(points: np.ndarray, n_neighbors: int) -> sparse.csr_array:
    """Return a symmetric graph whose edge weights are the Jaccard index of the two points' neighbourhoods.

    A group of fewer than `n_neighbors` points has neighbours outside it, so weights decay beyond the smaller radius.
    """
    neighbors, shape = find_nearest_neighbors(points, points, n_neighbors), (len(points), len(points))
    indptr = np.arange(len(points) + 1) * n_neighbors
    adjacency = sparse.csr_array((np.ones(neighbors.size), neighbors.ravel(), indptr), shape)
    overlaps = sparse.triu(adjacency @ adjacency.T, 1).tocoo()
    jaccard = overlaps.data / (2 * n_neighbors - overlaps.data)
    first, second, jaccard = (array[jaccard >= 1 / 15] for array in (*overlaps.coords, jaccard))
    squared_radii = np.square(points[neighbors] - points[:, None]).sum(2).max(1) + 1e-12
    radii = np.minimum(squared_radii[first], squared_radii[second])
    distances = np.square(points[first] - points[second]).sum(1) / radii
    graph = sparse.csr_array((jaccard * np.exp(-distances), (first, second)), shape)
    return graph + graph.T


def find_communities(graph: sparse.csr_array, resolution: float, start: np.ndarray | None = None) -> np.ndarray:
    """Return labels of high modularity, by Louvain's method with a refinement at every level.

    The labels `start`, if given, replace the first level.
    """
    degrees, labels = graph.sum(1), np.arange(graph.shape[0])
    arrays = graph.indptr.astype(np.int64), graph.indices.astype(np.int64), graph.data, degrees
    scale = resolution / (degrees.sum() + 1e-30)
    if start is None:
        move_nodes(*arrays, scale, labels)
    communities, labels = np.unique(labels if start is None else start, return_inverse=True)
    if len(communities) < len(labels):
        membership = sparse.csr_array((np.ones(len(labels)), (np.arange(len(labels)), labels)))
        labels = find_communities((membership.T @ graph @ membership).tocsr(), resolution)[labels]
        move_nodes(*arrays, scale, labels)
    return labels
