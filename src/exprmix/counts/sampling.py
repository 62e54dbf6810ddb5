"""Samples cells from a stream into memory, in one pass that also validates and totals every count."""

import hashlib
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import sparse

from exprmix.counts.in_memory import InMemoryCounts
from exprmix.counts.sources import StreamedCounts
from exprmix.counts.validation import clip_counts

_MAX_SAMPLED_ENTRIES = 40_000_000
_SAMPLE_CELLS = (20_000, 40_000)
_MAX_OUTLIER_CELLS, _MIN_OUTLIER_TOTAL = 4, 1000
_MIN_CELLS_PER_BATCH = 100


@dataclass
class CountSummary:
    counts: InMemoryCounts  # the sampled cells, on the stream's back end
    sampled_indices: np.ndarray  # their rows in the stream
    totals: np.ndarray  # of every cell in the stream
    fingerprint: str  # a digest of all counts; empty unless requested
    count_ceiling: float  # with which `counts` were clipped; infinite unless a count exceeds it


def compute_sample_size(n_cells: int, n_states: int) -> int:
    """Return how many cells to sample: all, unless that saves enough time to pay for the epochs that follow."""
    size = int(np.clip(1000 * n_states, *_SAMPLE_CELLS))
    return n_cells if n_cells <= 1.5 * size else size


def sample_cells(batch: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    """Return up to `size` cell indices, sampled uniformly and sorted by priority. Small batches are oversampled."""
    scales = np.minimum(np.bincount(batch) * size / len(batch) / _MIN_CELLS_PER_BATCH, 1)
    return np.argsort(rng.random(len(batch)) * scales[batch], kind="stable")[:size]


def sample_by_group(groups: np.ndarray, max_size: int) -> np.ndarray:
    """Return up to `max_size` evenly spaced indices of each group, sorted by priority. A group of -1 is skipped."""
    members = (np.flatnonzero(groups == group) for group in range(max(groups.max() + 1, 1)))
    sampled = [m if len(m) <= max_size else m[np.arange(max_size) * len(m) // max_size] for m in members]
    # Multiples of the golden ratio permute a group so that every prefix is evenly spaced too.
    ranks = [np.arange(len(indices)) * 0.6180339887 % 1 * len(indices) for indices in sampled]
    return np.concatenate(sampled)[np.argsort(np.concatenate(ranks), kind="stable")]


def scan_counts(stream: StreamedCounts, requested_indices: np.ndarray, *, fingerprint: bool = False) -> CountSummary:
    """Return the summary of `stream`, with the longest prefix of `requested_indices` within _MAX_SAMPLED_ENTRIES."""
    requested_count = len(requested_indices)
    ranks = np.full(stream.n_cells, requested_count)
    ranks[requested_indices] = np.arange(requested_count)
    entries_by_rank = np.zeros(requested_count, np.int64)
    parts: list[tuple[np.ndarray, sparse.csr_array]] = []  # each chunk's sampled ranks and rows
    cell_count, entry_count, max_count, chunk_totals, digest = requested_count, 0, 0.0, [], hashlib.sha256()

    def drop_excess_cells() -> tuple[int, int]:
        cumulative = np.cumsum(entries_by_rank[:cell_count])
        limit = max(int(np.searchsorted(cumulative, _MAX_SAMPLED_ENTRIES, "right")), 1)
        for index, (row_ranks, rows) in enumerate(parts):
            parts[index] = row_ranks[row_ranks < limit], _select_rows(rows, row_ranks < limit)
        return limit, cumulative[limit - 1]

    masks = stream.split_by_chunk(ranks < requested_count)
    scans = stream.map_raw_chunks(partial(_scan_chunk, stream.genes, fingerprint), masks)
    for scan, chunk_ranks, mask in zip(scans, stream.split_by_chunk(ranks), masks, strict=True):
        rows, totals, chunk_digest, chunk_max = scan
        entries_by_rank[chunk_ranks[mask]] = np.diff(rows.indptr)
        parts.append((chunk_ranks[mask], rows))
        chunk_totals.append(totals)
        digest.update(chunk_digest)
        max_count = max(max_count, chunk_max)
        if (entry_count := entry_count + rows.nnz) > 1.2 * _MAX_SAMPLED_ENTRIES:
            cell_count, entry_count = drop_excess_cells()
    indices, totals = np.flatnonzero(ranks < drop_excess_cells()[0]), np.concatenate(chunk_totals)
    threshold = compute_depth_outlier_threshold(totals)
    ceiling = min(stream.ceiling, threshold if max_count > threshold else np.inf)
    counts = clip_counts(sparse.vstack([rows for _, rows in parts], "csr"), ceiling)
    cells = InMemoryCounts(counts, stream.batch[indices], stream.n_batches, backend=stream.backend)
    return CountSummary(cells, indices, totals, digest.hexdigest() * fingerprint, ceiling)


def compute_depth_outlier_threshold(totals: np.ndarray) -> float:
    """Return the total count above which a cell is an outlier: 3 times the fifth largest of `totals`."""
    nonzero, index = totals[totals > 0], -_MAX_OUTLIER_CELLS - 1
    if len(nonzero) < 2 * _MAX_OUTLIER_CELLS:
        return np.inf
    return max(3.0 * float(np.partition(nonzero, index)[index]), _MIN_OUTLIER_TOTAL)


def _scan_chunk(
    genes: np.ndarray | None, fingerprint: bool, counts: sparse.csr_array, mask: np.ndarray
) -> tuple[sparse.csr_array, np.ndarray, bytes, float]:
    """Return the rows of `mask`, all rows' totals, a digest and the largest count, on the columns `genes`."""
    if genes is not None:
        counts = counts[:, genes]
    digest = hashlib.sha256()
    for array in (counts.indptr, counts.indices, counts.data) * fingerprint:
        digest.update(array)
    rows = _select_rows(counts, mask)
    if not rows.data.all():  # explicit zeros must not change which cells fit in the limit
        rows = rows.copy()
        rows.eliminate_zeros()
    return rows, counts.sum(1), digest.digest(), float(counts.data.max(initial=0))


def _select_rows(counts: sparse.csr_array, mask: np.ndarray) -> sparse.csr_array:
    return counts if mask.all() else counts[np.flatnonzero(mask)]
