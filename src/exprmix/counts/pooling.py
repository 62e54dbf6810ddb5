"""Sums over groups of cells, on the host."""

from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from exprmix.counts.sources import StreamedCounts


def build_membership_matrix(n_pools: int, pool_indices: np.ndarray) -> sparse.csr_array:
    """Return the pools x cells indicator matrix. A cell with a negative index is in no pool."""
    cells = np.flatnonzero(pool_indices >= 0)
    return sparse.csr_array((np.ones(len(cells)), (pool_indices[cells], cells)), (n_pools, len(pool_indices)))


def sum_by_group(table: Any, groups: np.ndarray) -> Any:
    """Return the sum of each group's rows of a dense or sparse `table`."""
    return build_membership_matrix(groups.max() + 1, groups) @ table


def average_by_group(table: np.ndarray, groups: np.ndarray) -> np.ndarray:
    return sum_by_group(table, groups) / np.maximum(np.bincount(groups), 1)[:, None]


def pool_counts(
    cells: StreamedCounts, genes: np.ndarray, pool_indices: np.ndarray, shape: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """Return groups x samples x genes of counts, and groups x genes of the cells' squared deviations from their pools.

    `pool_indices` has each cell's flat index into `shape`, which is groups x samples.
    """
    sums, squares, depths = np.zeros((shape[0] * shape[1], len(genes))), np.zeros((shape[0], len(genes))), []
    results = cells.map_raw_chunks(partial(_pool_chunk, genes, shape), cells.split_by_chunk(pool_indices))
    for chunk_sums, chunk_squares, chunk_depths in results:
        sums[chunk_sums.coords] += chunk_sums.data
        squares[chunk_squares.coords] += chunk_squares.data
        depths.append(chunk_depths)
    membership = build_membership_matrix(len(sums), pool_indices)
    totals, square_totals = (membership @ np.concatenate(depths) ** power for power in (1, 2))
    table, squared_shares = sums.reshape(*shape, -1), (square_totals / np.maximum(totals, 1) ** 2).reshape(shape)
    return table, squares - np.einsum("ps,psg,psg->pg", squared_shares, table, table)


def _pool_chunk(
    genes: np.ndarray, shape: tuple[int, int], counts: sparse.csr_array, pool_indices: np.ndarray
) -> tuple[sparse.coo_array, sparse.coo_array, np.ndarray]:
    counts = counts if len(genes) == counts.shape[1] else counts[:, genes]
    sums = build_membership_matrix(shape[0] * shape[1], pool_indices) @ counts
    squares = build_membership_matrix(shape[0], pool_indices // shape[1]) @ counts.power(2)
    return sums.tocoo(), squares.tocoo(), counts.sum(1).astype(float)
