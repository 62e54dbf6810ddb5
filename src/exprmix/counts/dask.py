"""Counts in a Dask array: the same chunks and tasks as on one machine, run by the active scheduler."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from copy import deepcopy
from functools import cached_property, reduce
from itertools import pairwise
from operator import iadd
from pathlib import Path
from typing import Any, Self

import dask
import dask.array
import h5py
import numpy as np
import zarr
from anndata import AnnData
from anndata.io import sparse_dataset
from dask.base import get_scheduler
from dask.delayed import Delayed
from scipy import sparse

from exprmix._core.messages import InputError, allow_duplicate_names
from exprmix._core.threads import get_thread_count
from exprmix.counts.sources import StreamedCounts, compute_stream_bounds
from exprmix.counts.validation import slice_rows, validate_counts
from exprmix.io.errors import prefix_errors
from exprmix.io.matrices.hdf5 import require_filters

_CSC_GENES = 1000


class DaskCounts(StreamedCounts):
    """On a cluster, workers keep the chunks that they have packed. Those of a lost worker are recomputed."""

    def select_genes(self, genes: np.ndarray, ceiling: float | None = None) -> Self:
        view = super().select_genes(genes, ceiling)
        vars(view).pop("_packed_chunks", None)
        return view

    @cached_property
    def _client(self) -> Any:
        scheduler = getattr(get_scheduler(collections=[self.matrix]), "__self__", None)
        return scheduler if hasattr(scheduler, "persist") else None

    @cached_property
    def _raw_chunks(self) -> list[Delayed]:
        """The validated counts within each of `bounds`, assembled from the array's Dask blocks."""
        row_edges, column_edges = (np.cumsum([0, *sizes]).tolist() for sizes in self.matrix.chunks)
        validate_block = dask.delayed(validate_counts)
        blocks = [
            [validate_block(block, top, column) for block, column in zip(row, column_edges, strict=False)]
            for row, top in zip(self.matrix.to_delayed(), row_edges, strict=False)
        ]

        def assemble_chunk(start: int, stop: int) -> Delayed:
            grid = [
                [dask.delayed(_copy_rows)(block, max(start, top) - top, min(stop, bottom) - top) for block in row]
                for row, (top, bottom) in zip(blocks, pairwise(row_edges), strict=True)
                if max(start, top) < min(stop, bottom)
            ]
            return grid[0][0] if len(grid) == len(grid[0]) == 1 else dask.delayed(_stack_grid)(grid)

        return [assemble_chunk(*bounds) for bounds in self.bounds]

    @cached_property
    def _packed_chunks(self) -> list[Delayed]:
        chunks = _delay_tasks(self._pack_function, self._raw_chunks, self._batch_codes)
        return self._client.persist(chunks) if self._client else chunks

    def map_raw_chunks[Result](self, task: Callable[..., Result], *per_chunk: Sequence[Any]) -> Iterator[Result]:
        return self._track_chunks(self._compute_tasks(_delay_tasks(task, self._raw_chunks, *per_chunk)))

    def run_pass[Result](self, task: Callable[..., Result], *per_chunk: Sequence[Any]) -> Iterator[Result]:
        return self._track_chunks(self._compute_tasks(_delay_tasks(task, self._packed_chunks, *per_chunk)))

    def sum_results[Result](self, task: Callable[..., Result], *per_chunk: Sequence[Any]) -> Result:
        """On a cluster, each thread sums over chunks that its worker holds, and only its sum is transferred."""
        if not self._client:
            return super().sum_results(task, *per_chunk)
        from distributed import as_completed, futures_of, wait

        wait(futures := futures_of(self._packed_chunks))
        workers_by_key, thread_counts = self._client.who_has(futures), self._client.nthreads()
        shared, chunk_counts = self._client.submit(_SharedTask, task, pure=False), Counter[str | None]()
        sums: dict[tuple[str | None, int], Any] = {}
        completed = as_completed(loop=self._client.loop)
        for chunk, *items in zip(self._packed_chunks, *per_chunk, strict=True):
            worker = min(workers_by_key[chunk.key], default=None)
            chunk_counts[worker] += 1
            key = worker, chunk_counts[worker] % thread_counts.get(worker, 1)
            options = {"workers": worker, "allow_other_workers": bool(worker), "pure": False}
            sums[key] = self._client.submit(_add_result, sums.get(key), shared, *futures_of(chunk), *items, **options)
            completed.add(sums[key])
        for _ in self._track_chunks(completed):
            pass
        return reduce(iadd, map(deepcopy, self._client.gather(list(sums.values()))))

    def _compute_tasks(self, tasks: list[Delayed]) -> Iterator[Any]:
        if self._client:
            futures = self._client.compute(tasks)[::-1]
            while futures:
                yield futures.pop().result()
        else:
            group_size = 4 * get_thread_count()
            for start in range(0, len(tasks), group_size):
                yield from dask.compute(*tasks[start : start + group_size])


class _SharedTask:
    """A task as one node of the graph, so that the model that it holds is sent once to each worker."""

    def __init__(self, task: Callable[..., Any]) -> None:
        self._task = task

    def run_task(self, *arguments: Any) -> Any:
        return self._task(*arguments)


def _delay_tasks(task: Callable[..., Any], *per_chunk: Sequence[Any]) -> list[Delayed]:
    shared = dask.delayed(_SharedTask(task), traverse=False)
    return [dask.delayed(_SharedTask.run_task)(shared, *arguments) for arguments in zip(*per_chunk, strict=True)]


def _add_result(total: Any, shared: _SharedTask, *arguments: Any) -> Any:
    result = shared.run_task(*arguments)
    return result if total is None else iadd(result, total)  # `total` belongs to the scheduler, and must not change


def _copy_rows(counts: sparse.csr_array, start: int, stop: int) -> sparse.csr_array:
    return counts if stop - start == counts.shape[0] else slice_rows(counts, start, stop).copy()


def _stack_grid(grid: list[list[sparse.csr_array]]) -> sparse.csr_array:
    return validate_counts(sparse.vstack([sparse.hstack(row, "csr") for row in grid], "csr"))


def convert_to_dask(adata: AnnData) -> AnnData:
    """Return `adata` with Dask arrays as its matrices. Workers read those on disk directly from the file."""
    layers = {name: _wrap_matrix(layer) for name, layer in adata.layers.items() if name is not None}
    raw = adata.raw and {"X": _wrap_matrix(adata.raw.X), "var": adata.raw.var}
    slots = {slot: dict(getattr(adata, slot)) for slot in ("obsm", "varm", "uns")}
    with allow_duplicate_names():
        return AnnData(_wrap_matrix(adata.X), adata.obs, adata.var, layers=layers, raw=raw, **slots)


def _wrap_matrix(matrix: Any) -> Any:
    if matrix is None:
        return None
    chunks = max(stop - start for start, stop in compute_stream_bounds(matrix.shape)), matrix.shape[1]
    if not isinstance(getattr(matrix, "group", matrix), h5py.Group | h5py.Dataset | zarr.Group | zarr.Array):
        return dask.array.from_array(matrix, chunks, asarray=False, name=False)
    if getattr(matrix, "format", "") == "csc":
        chunks = matrix.shape[0], _CSC_GENES
    return dask.array.from_array(_FileMatrix(matrix), chunks, asarray=False, name=False, meta=matrix[:1, :1])


class _FileMatrix:
    """An on-disk matrix that a worker reopens by path, after checking that the file is the client's."""

    def __init__(self, matrix: Any) -> None:
        stored = getattr(matrix, "group", matrix)
        self.shape, self.dtype, self.ndim, self.element = matrix.shape, matrix.dtype, 2, stored.name
        self.is_zarr = isinstance(stored, zarr.Group | zarr.Array)
        self.path = Path(stored.store.root if self.is_zarr else stored.file.filename).absolute()
        self.signature = self._read_signature()

    def _read_signature(self) -> list[tuple[int, int]]:
        """Return sizes and modification times, which all machines agree on. Writing to zarr rewrites its metadata."""
        metadata = [self.path / self.element.lstrip("/") / name for name in ("zarr.json", ".zgroup", ".zarray")]
        statuses = [file.stat() for file in (metadata if self.is_zarr else [self.path]) if file.exists()]
        return [(status.st_size, status.st_mtime_ns) for status in statuses]

    def __getitem__(self, index: Any) -> Any:
        with prefix_errors(self.path), ExitStack() as stack:
            if self._read_signature() != self.signature:
                raise InputError(
                    "a worker finds no file or another file at this path. Put it where every worker can open it, "
                    "or copy it with its times (rsync -a), and leave it unchanged during the run."
                )
            if self.is_zarr:
                file = zarr.open_group(self.path, mode="r")
            else:
                require_filters(file := stack.enter_context(h5py.File(self.path, "r")))
            stored = file[self.element]
            return (stored if hasattr(stored, "dtype") else sparse_dataset(stored, should_cache_indptr=False))[index]
