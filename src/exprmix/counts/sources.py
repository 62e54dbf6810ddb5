"""The interface of a source of counts, and the source that reads and packs its chunks again in every pass."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from functools import partial, reduce
from itertools import pairwise
from operator import iadd
from typing import Any, Self

import numpy as np
from scipy import sparse

from exprmix._core.progress import track_progress
from exprmix._core.threads import map_in_threads
from exprmix.backends import get_backend
from exprmix.backends.protocol import Backend, CountChunk
from exprmix.counts.validation import clip_counts, slice_rows, validate_counts, zero_rows

MIN_BATCH_CELLS = 10
MIN_CHUNK_CELLS, _MAX_CHUNK_CELLS = 64, 4096
_MAX_CHUNK_ENTRIES = 2**25  # zeros included, because a dense matrix stores them


def compute_chunk_bounds(n_cells: int, max_cells: int = _MAX_CHUNK_CELLS) -> list[tuple[int, int]]:
    """Return (start, stop) of nearly equal chunks. They ignore the thread count, so that it changes no sum."""
    unit_count = -(-n_cells // MIN_CHUNK_CELLS)
    chunk_count = max(min(16, 2 ** int(np.log2(max(unit_count / 8, min(unit_count, 2))))), -(-n_cells // max_cells))
    edges = np.minimum(np.arange(chunk_count + 1) * unit_count // chunk_count * MIN_CHUNK_CELLS, n_cells)
    return [(start, stop) for start, stop in pairwise(edges.tolist()) if stop > start]


def compute_stream_bounds(shape: tuple[int, int]) -> list[tuple[int, int]]:
    """Return the chunk bounds for streaming a cells x genes matrix of `shape`."""
    max_cells = int(np.clip(_MAX_CHUNK_ENTRIES // shape[1], MIN_CHUNK_CELLS, _MAX_CHUNK_CELLS))
    return compute_chunk_bounds(shape[0], max_cells)


class CountSource(ABC):
    """Cells in chunks of one back end. A `task` takes a `CountChunk`, then its item of each of `per_chunk`."""

    def __init__(
        self, n_genes: int, batch: np.ndarray, n_batches: int, bounds: list[tuple[int, int]], backend: Backend | None
    ) -> None:
        self.n_cells, self.n_genes, self.bounds = len(batch), n_genes, bounds
        self.batch, self.n_batches, self.backend = batch, n_batches, backend or get_backend()

    @abstractmethod
    def run_pass[Result](self, task: Callable[..., Result], *per_chunk: Sequence[Any]) -> Iterator[Result]:
        """Yield the result of `task` for each chunk, in order."""

    def map_chunks[Result](self, task: Callable[..., Result], *per_chunk: Sequence[Any]) -> list[Result]:
        return list(self.run_pass(task, *per_chunk))

    def sum_results[Result](self, task: Callable[..., Result], *per_chunk: Sequence[Any]) -> Result:
        return reduce(iadd, self.run_pass(task, *per_chunk))

    def stack_results(self, task: Callable[..., np.ndarray], *per_chunk: Sequence[Any]) -> np.ndarray:
        """Return the concatenated results of a `task` that gives one row per cell."""
        table = np.empty(0)
        for rows, (start, stop) in zip(self.run_pass(task, *per_chunk), self.bounds, strict=True):
            if not start:
                table = np.empty((self.n_cells, *rows.shape[1:]), rows.dtype)
            table[start:stop] = rows
        return table

    def split_by_chunk(self, per_cell: np.ndarray) -> list[np.ndarray]:
        return [per_cell[start:stop] for start, stop in self.bounds]


def get_learnable_batch_mask(cells: CountSource) -> np.ndarray:
    """Return which batches get factors. Those of a batch with few cells would absorb its cells' states."""
    return np.bincount(cells.batch, minlength=cells.n_batches) >= MIN_BATCH_CELLS


class StreamedCounts(CountSource):
    """The rows of a `matrix` in memory or on disk, of which only a few chunks are packed at a time."""

    def __init__(self, matrix: Any, batch: np.ndarray, n_batches: int, backend: Backend | None = None) -> None:
        super().__init__(matrix.shape[1], batch, n_batches, compute_stream_bounds(matrix.shape), backend)
        self.matrix, self._progress_label = matrix, "Reading"
        self.genes: np.ndarray | None = None  # the selected columns of `matrix`, or None for all
        self.ceiling = np.inf  # for `clip_counts`
        self.is_masked = np.zeros(self.n_cells, bool)  # cells that are packed with no counts

    def select_genes(self, genes: np.ndarray, ceiling: float | None = None) -> Self:
        """Return a view of the columns `genes`, in that order, with a new count `ceiling` if one is given."""
        view = copy(self)
        view.ceiling = self.ceiling if ceiling is None else ceiling
        if not np.array_equal(genes, np.arange(self.n_genes)):
            view.n_genes, view.genes = len(genes), genes if self.genes is None else self.genes[genes]
        return view

    def mask_cells(self, mask: np.ndarray) -> Self:
        """Return a view of the same rows, in which the cells of `mask` have no counts."""
        view = self.select_genes(np.arange(self.n_genes))
        view.is_masked = self.is_masked | mask
        return view

    def label_progress(self, label: str) -> Self:
        """Set the `label` of the next passes' progress bar, and return this source."""
        self._progress_label = label
        return self

    def map_raw_chunks[Result](self, task: Callable[..., Result], *per_chunk: Sequence[Any]) -> Iterator[Result]:
        """Like `run_pass`, but `task` takes validated CSR counts on the host: all columns, unclipped and unmasked."""

        def run_task(arguments: tuple) -> Result:
            (start, stop), *items = arguments
            return task(validate_counts(slice_rows(self.matrix, start, stop), start), *items)

        return self._track_chunks(map_in_threads(run_task, zip(self.bounds, *per_chunk, strict=True)))

    def run_pass[Result](self, task: Callable[..., Result], *per_chunk: Sequence[Any]) -> Iterator[Result]:
        pack, codes = self._pack_function, self._batch_codes
        return self.map_raw_chunks(lambda counts, code, *items: task(pack(counts, code), *items), codes, *per_chunk)

    @property
    def _batch_codes(self) -> list[np.ndarray]:
        """Each chunk's batch indices, with a masked cell's encoded as -1 - batch."""
        return self.split_by_chunk(np.where(self.is_masked, -1 - self.batch, self.batch).astype(np.int16))

    @property
    def _pack_function(self) -> Callable[[sparse.csr_array, np.ndarray], CountChunk]:
        """A function of raw counts and batch codes. It holds no reference to `matrix`, so Dask can send it."""
        return partial(_pack_chunk, self.backend, self.genes, self.ceiling)

    def _track_chunks[Result](self, results: Iterator[Result]) -> Iterator[Result]:
        return track_progress(results, self._progress_label, "chunks", len(self.bounds))


def _pack_chunk(
    backend: Backend, genes: np.ndarray | None, ceiling: float, counts: sparse.csr_array, codes: np.ndarray
) -> CountChunk:
    return backend.pack_counts(zero_rows(clip_counts(counts, ceiling), codes < 0), np.maximum(codes, -1 - codes), genes)
