"""Converts rows of any count matrix, on the host, to the validated CSR form that back ends accept."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from exprmix._core.messages import InputError
from exprmix._core.validation import check_sparse_structure

_MAX_COUNT = 1e12


@dataclass
class InvalidCountError(Exception):
    """Carries indices only: the names stay with the caller, which may be on another machine."""

    cell: int
    gene: int
    value: float

    def __reduce__(self) -> tuple[type, tuple[int, int, float]]:
        return InvalidCountError, (self.cell, self.gene, self.value)


@contextmanager
def name_invalid_counts(cells: Any = None, genes: Any = None) -> Iterator[None]:
    """Convert an InvalidCountError to an InputError with the names from `cells` and `genes`, or else the indices."""
    try:
        yield
    except InvalidCountError as error:
        cell = error.cell if cells is None else repr(str(cells[error.cell]))
        gene = error.gene if genes is None else repr(str(genes[error.gene]))
        # scikit-learn's checks look for these words.
        kind = "Negative values in data" if error.value < 0 else "NaN, infinite or absurd values in data"
        raise InputError(
            f"{kind} cannot be counts. The first is {error.value:g}, for cell {cell} and gene {gene}. "
            f"Pass raw counts, from 0 to {_MAX_COUNT:g}."
        ) from None


def validate_counts(matrix: Any, first_cell: int = 0, first_gene: int = 0) -> sparse.csr_array:
    """Return `matrix` as float32 CSR with sorted, distinct int32 indices, without modifying it.

    `first_cell` and `first_gene` offset the indices that an InvalidCountError reports.
    """
    counts = _convert_sparse(convert_to_csr(matrix)) if sparse.issparse(matrix) else _convert_dense(np.asarray(matrix))
    if counts.nnz and not (counts.data.min() >= 0 and counts.data.max() <= _MAX_COUNT):
        entry = int(np.argmin((counts.data >= 0) & (counts.data <= _MAX_COUNT)))
        cell = first_cell + int(np.searchsorted(counts.indptr, entry, side="right")) - 1
        raise InvalidCountError(cell, first_gene + int(counts.indices[entry]), float(counts.data[entry]))
    return counts


def slice_rows(matrix: Any, start: int, stop: int) -> Any:
    """Return matrix[start:stop] of a CSR, dense or on-disk `matrix`."""
    if not sparse.issparse(matrix):
        return matrix[start:stop]
    # SciPy's slicing copies, and silently drops entries whose index is out of range.
    first, last = matrix.indptr[start], matrix.indptr[stop]
    rows = sparse.csr_array((stop - start, matrix.shape[1]))
    rows.data, rows.indices = matrix.data[first:last], matrix.indices[first:last]
    rows.indptr = matrix.indptr[start : stop + 1] - first
    return rows


def convert_to_csr(matrix: Any) -> Any:
    if matrix.format == "csc":
        check_sparse_structure(matrix)  # SciPy's conversion does not check the indices
    if matrix.format == "coo":  # the conversion sums duplicates, which could overflow a small integer
        matrix = sparse.coo_array((_convert_to_float32(matrix.data), matrix.coords), matrix.shape)
    return matrix.tocsr()


def clip_counts(counts: sparse.csr_array, ceiling: float) -> sparse.csr_array:
    """Return `counts`, each limited to its cell's sum of min(count, `ceiling`), so a deep cell keeps its shares."""
    if np.isinf(ceiling):
        return counts
    totals = _replace_data(counts, np.minimum(counts.data, ceiling)).sum(1)
    return _replace_data(counts, np.minimum(counts.data, totals.repeat(np.diff(counts.indptr))))


def zero_rows(counts: sparse.csr_array, mask: np.ndarray) -> sparse.csr_array:
    return _replace_data(counts, counts.data * ~mask.repeat(np.diff(counts.indptr))) if mask.any() else counts


def _replace_data(counts: sparse.csr_array, data: np.ndarray) -> sparse.csr_array:
    return sparse.csr_array((data, counts.indices, counts.indptr), counts.shape)


def _convert_to_float32(values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):  # a value that overflows is rejected as infinite
        return np.require(values, np.float32, ["C", "W"])


def _convert_sparse(matrix: Any) -> sparse.csr_array:
    check_sparse_structure(matrix)
    indices, indptr = np.require(matrix.indices, np.int32, ["C", "W"]), matrix.indptr.astype(np.int32)
    counts = sparse.csr_array((_convert_to_float32(matrix.data), indices, indptr), matrix.shape)
    if not counts.has_canonical_format:
        counts = counts.copy()
        counts.sum_duplicates()
    return counts


def _convert_dense(matrix: np.ndarray) -> sparse.csr_array:
    # Flat indices of a boolean mask are several times faster than SciPy's conversion, which goes through COO.
    dense = _convert_to_float32(matrix)
    entries, row_starts = np.flatnonzero(dense != 0), np.arange(len(dense) + 1) * dense.shape[1]
    data, indptr = dense.ravel()[entries], np.searchsorted(entries, row_starts)
    entries -= row_starts[:-1].repeat(np.diff(indptr))
    return sparse.csr_array((data, entries.astype(np.int32), indptr.astype(np.int32)), dense.shape)
