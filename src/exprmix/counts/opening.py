"""Opens any kind of count matrix as a stream of cells."""

import tempfile
from itertools import pairwise
from typing import Any

import h5py
import numpy as np
from scipy import sparse

from exprmix._core.progress import track_progress
from exprmix._core.validation import check_sparse_structure
from exprmix.backends.protocol import Backend
from exprmix.counts.sources import StreamedCounts, compute_stream_bounds
from exprmix.counts.validation import convert_to_csr, slice_rows, validate_counts

_STRIP_VALUES = 10_000_000
_CSR_ARRAYS = ("data", "indices", "indptr")


def open_counts(
    matrix: Any,
    batch: np.ndarray | None = None,
    n_batches: int = 1,
    rows: np.ndarray | None = None,
    *,
    backend: Backend | None = None,
) -> StreamedCounts:
    """Return a stream of a cells x genes matrix: a NumPy, SciPy or Dask array, or one that AnnData keeps on disk.

    `rows` are the ascending indices of the cells to stream, by default all. `batch` has an index for each of them.
    """
    row_count = matrix.shape[0] if rows is None else len(rows)
    rows = None if row_count == matrix.shape[0] else rows
    batch = np.zeros(row_count, np.intp) if batch is None else batch
    if hasattr(matrix, "__dask_graph__"):
        from exprmix.counts.dask import DaskCounts

        return DaskCounts(matrix if rows is None else matrix[rows], batch, n_batches, backend)
    if sparse.issparse(matrix):
        matrix = convert_to_csr(matrix)
    elif getattr(matrix, "format", None) == "csc":
        matrix = _RowMajorCopy(matrix)
    return StreamedCounts(matrix if rows is None else _RowSubset(matrix, rows), batch, n_batches, backend)


class _RowMajorCopy:
    """An on-disk CSC matrix, copied to a temporary file as CSR strips of genes, so that a row needs no full scan."""

    def __init__(self, matrix: Any) -> None:
        self.shape = matrix.shape
        strip_of_gene = matrix.group["indptr"][:-1] // _STRIP_VALUES
        self._edges = [0, *(np.flatnonzero(np.diff(strip_of_gene)) + 1).tolist(), self.shape[1]]
        self._file = h5py.File(tempfile.TemporaryFile(), "w")  # noqa: SIM115 - it is closed with this object
        for start, stop in track_progress(list(pairwise(self._edges)), "Rearranging by cells", "strips"):
            strip = validate_counts(matrix[:, start:stop], 0, start)
            for name in _CSR_ARRAYS:
                self._file[f"{start}/{name}"] = getattr(strip, name)

    def __getitem__(self, rows: slice) -> sparse.csr_array:
        strips = []
        for start, stop in pairwise(self._edges):
            data, indices, indptr = (self._file[f"{start}/{name}"] for name in _CSR_ARRAYS)
            pointers = indptr[rows.start : rows.stop + 1]
            entries, shape = slice(pointers[0], pointers[-1]), (len(pointers) - 1, stop - start)
            strips.append(sparse.csr_array((data[entries], indices[entries], pointers - pointers[0]), shape))
        return sparse.hstack(strips, "csr")


class _RowSubset:
    """The ascending `rows` of a matrix, read on demand, so that a matrix on disk stays there."""

    def __init__(self, matrix: Any, rows: np.ndarray) -> None:
        self.shape, self._matrix, self._rows = (len(rows), matrix.shape[1]), matrix, rows
        self._chunk_starts = [start for start, _ in compute_stream_bounds(matrix.shape)]

    def __getitem__(self, selection: slice) -> Any:
        # One read per chunk of the full matrix bounds the memory, however far apart the rows are.
        rows = self._rows[selection]
        chunks = [
            check_sparse_structure(slice_rows(self._matrix, int(group[0]), int(group[-1]) + 1))[group - group[0]]
            for group in np.split(rows, np.searchsorted(rows, self._chunk_starts))
            if len(group)
        ]
        return sparse.vstack(chunks, "csr") if sparse.issparse(chunks[0]) else np.vstack(chunks)
