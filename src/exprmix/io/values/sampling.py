"""Sampling of the values of a matrix in memory, on disk or on Dask, without loading it."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from anndata.abc import CSCDataset, CSRDataset
from scipy import sparse

from exprmix._core.messages import InputError
from exprmix._core.validation import check_pointers, check_sparse_structure
from exprmix.io.errors import build_corruption_error

_RANGE_COUNT = 8  # files are sorted by sample or cell type, so the sampled rows are spread over them
_SAMPLED_ROWS = 256
_MIN_VALUES, _MAX_VALUES = 20_000, 2_000_000


def is_valid_count(values: np.ndarray) -> np.ndarray:
    return np.isfinite(values) & (values >= 0)


def validate_before_slicing(matrix: Any) -> Any:
    """Return `matrix` with its indices checked, lazily on Dask. SciPy drops or follows invalid ones as it slices."""
    if hasattr(matrix, "map_blocks"):
        return matrix.map_blocks(check_sparse_structure, meta=matrix._meta)
    if isinstance(matrix, CSRDataset | CSCDataset):
        check_pointers(matrix.group["indptr"][...], matrix.group["indices"].shape[0], _count_stored_values(matrix))
    return check_sparse_structure(matrix)


def sample_matrix_rows(matrix: Any) -> sparse.csr_matrix:
    """Return a few hundred rows of `matrix`. If it is column-major, they have only a subset of its columns."""
    cells, genes = matrix.shape
    if not cells or not genes:
        raise InputError(f"The matrix has {cells:,} cells and {genes:,} genes.")
    matrix = validate_before_slicing(matrix)
    value_count = max(_count_stored_values(matrix), 1)
    if _is_column_major(matrix):
        rows = np.unique(np.linspace(0, cells - 1, 2 * _SAMPLED_ROWS).astype(int))
        if hasattr(matrix, "numblocks"):  # a Dask chunk is computed whole, so two are used in full
            chunks = (matrix.blocks[0, index].compute()[rows] for index in sorted({0, matrix.numblocks[1] // 2}))
            return sparse.hstack(list(map(_convert_to_csr, chunks)), "csr")
        ranges = _select_ranges(genes, 5 * _MAX_VALUES * genes // value_count)
        return sparse.hstack([chunk[rows] for chunk in _read_ranges(matrix, ranges)], "csr")
    count = min(_MAX_VALUES * cells // value_count, max(_SAMPLED_ROWS, _MIN_VALUES * cells // value_count))
    ranges = _select_ranges(cells, count)
    if getattr(matrix, "format", None) == "csc":  # one pass over the matrix, not one for each range
        rows = np.concatenate([np.arange(*bounds) for bounds in ranges])
        return _convert_to_csr(matrix[rows])
    return sparse.vstack(list(_read_ranges(matrix, ranges)), "csr")


def sum_by_gene(matrix: Any) -> np.ndarray:
    """Return each gene's total over sampled cells or, if `matrix` is column-major, over all cells."""
    if not _is_column_major(matrix):
        return np.asarray(sample_matrix_rows(matrix).sum(axis=0)).ravel()
    chunks = _iterate_chunks(validate_before_slicing(matrix))
    return np.concatenate([np.asarray(chunk.sum(axis=0)).ravel() for _, chunk in chunks])


def _iterate_chunks(matrix: Any) -> Iterator[tuple[int, sparse.csr_matrix]]:
    """Yield all of `matrix` in chunks along its storage axis, each with the index at which it starts."""
    size, other_size = matrix.shape[::-1] if _is_column_major(matrix) else matrix.shape
    step = max(1, 10 * _MAX_VALUES // other_size)
    for start in range(0, size, step):
        yield start, next(_read_ranges(matrix, [(start, min(start + step, size))]))


def find_first_invalid_count(matrix: Any) -> tuple[int, int, float]:
    """Return the row, column and value of the first negative or non-finite entry of `matrix`, which must have one."""
    is_column_major, invalid = _is_column_major(matrix), []
    for start, chunk in _iterate_chunks(matrix):
        entries = chunk.tocoo()
        for index in np.flatnonzero(~is_valid_count(entries.data))[:1]:
            row, column, value = entries.row[index], entries.col[index], entries.data[index]
            invalid.append((row, column + start, value) if is_column_major else (row + start, column, value))
        if invalid and not is_column_major:
            break
    return min(invalid)


def _is_column_major(matrix: Any) -> bool:
    """Return whether reading one row of `matrix` requires reading all of it."""
    if hasattr(matrix, "numblocks"):  # Dask
        return matrix.numblocks[0] == 1 < matrix.numblocks[1]
    return isinstance(matrix, CSCDataset)


def _read_ranges(matrix: Any, ranges: list[tuple[int, int]]) -> Iterator[sparse.csr_matrix]:
    """Yield a copy of each of `ranges` of rows or, if `matrix` is column-major, of columns."""
    chunks = (matrix[:, start:stop] if _is_column_major(matrix) else matrix[start:stop] for start, stop in ranges)
    try:
        if hasattr(matrix, "compute"):
            import dask

            chunks = dask.compute(*chunks)  # together, so that a chunk that several ranges share is computed once
        yield from map(_convert_to_csr, chunks)
    except (OSError, RuntimeError) as error:  # from the codecs of a matrix that was left on disk
        raise InputError(f"The matrix cannot be read: {build_corruption_error(error)}") from error


def _convert_to_csr(chunk: Any) -> sparse.csr_matrix:
    if chunk.dtype.kind not in "biuf":
        raise InputError(f"Counts must be numbers, but the matrix holds {chunk.dtype}.")
    chunk = sparse.csr_matrix(check_sparse_structure(chunk).astype(np.float64))
    chunk.sum_duplicates()
    return chunk


def _count_stored_values(matrix: Any) -> int:
    if isinstance(matrix, CSRDataset | CSCDataset):
        return matrix.group["data"].shape[0]
    return int(matrix.nnz) if sparse.issparse(matrix) else matrix.shape[0] * matrix.shape[1]


def _select_ranges(size: int, count: int) -> list[tuple[int, int]]:
    """Return evenly spaced (start, stop) ranges that cover about `count` of `size` indices."""
    length = max(1, count // _RANGE_COUNT)
    if size <= length * _RANGE_COUNT:
        return [(0, size)]
    return [(int(start), int(start) + length) for start in np.linspace(0, size - length, _RANGE_COUNT)]
