"""The source whose chunks are packed once, for many sweeps: a small data set, or cells sampled from a large one."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from exprmix._core.threads import map_in_threads
from exprmix.backends.parameters import ModelParameters
from exprmix.backends.protocol import Backend, CountChunk, ElementwiseFunction, GeneStatistics, add_histograms
from exprmix.counts.sources import CountSource, compute_chunk_bounds
from exprmix.counts.validation import slice_rows


class InMemoryCounts(CountSource):
    """Validated cells x genes `counts`, or only their distinct columns `genes`, which packing selects with no copy."""

    def __init__(
        self,
        counts: sparse.csr_array,
        batch: np.ndarray | None = None,
        n_batches: int = 1,
        genes: np.ndarray | None = None,
        *,
        backend: Backend | None = None,
    ) -> None:
        n_cells, n_genes = counts.shape[0], counts.shape[1] if genes is None else len(genes)
        batch = np.zeros(n_cells, np.intp) if batch is None else batch
        super().__init__(n_genes, batch, n_batches, compute_chunk_bounds(n_cells), backend)
        self._matrix, self._genes = counts, genes

    @property
    def counts(self) -> sparse.csr_array:
        """The host copy, from which rows and entries are selected. Passes over all counts use the chunks."""
        if self._genes is not None:
            self._matrix, self._genes = self._matrix[:, self._genes], None
        return self._matrix

    @cached_property
    def chunks(self) -> list[CountChunk]:
        def pack_chunk(bounds: tuple[int, int]) -> CountChunk:
            chunk = self.backend.pack_counts(slice_rows(self._matrix, *bounds), self.batch[slice(*bounds)], self._genes)
            _ = chunk.totals  # on this thread, while the chunk is in its cache
            return chunk

        return list(map_in_threads(pack_chunk, self.bounds))

    @cached_property
    def totals(self) -> np.ndarray:
        return np.concatenate([chunk.totals for chunk in self.chunks])

    @cached_property
    def histogram(self) -> np.ndarray:
        return add_histograms(chunk.histogram for chunk in self.chunks)

    @cached_property
    def expressed_genes(self) -> np.ndarray:
        """The indices of the genes with a non-zero count."""
        return np.flatnonzero(self.histogram.any(0))

    @property
    def depth_scales(self) -> np.ndarray:
        """The factor that brings each cell to the median total; 0 for a cell without counts."""
        nonempty = self.totals > 0
        return nonempty * (np.median(self.totals[nonempty]) if nonempty.any() else 0) / np.maximum(self.totals, 1e-6)

    @cached_property
    def log_standard_deviations(self) -> np.ndarray:
        """Each gene's standard deviation of log(1 + count at the median total)."""
        weights, scales = (self.totals > 0)[:, None] / max(int(np.count_nonzero(self.totals)), 1), self.depth_scales
        mean, square = (
            self.pool_cells(weights, scales, f)[0] for f in (np.log1p, lambda values: np.log1p(values) ** 2)
        )
        return np.sqrt(np.maximum(square - mean**2, 0))

    def select_cells(self, indices: np.ndarray) -> InMemoryCounts:
        """Return the source of the cells at `indices`, which are distinct and ascending."""
        if len(indices) == self.n_cells:
            return self
        return InMemoryCounts(self.counts[indices], self.batch[indices], self.n_batches, backend=self.backend)

    def select_genes(self, genes: np.ndarray) -> InMemoryCounts:
        if np.array_equal(genes, np.arange(self.n_genes)):
            return self
        return InMemoryCounts(self.counts, self.batch, self.n_batches, genes, backend=self.backend)

    def replace_counts(self, counts: sparse.csr_array) -> InMemoryCounts:
        """Return a source with the same cells, batches and back end, and other validated `counts`."""
        return InMemoryCounts(counts, self.batch, self.n_batches, backend=self.backend)

    def run_pass[Result](self, task: Callable[..., Result], *per_chunk: Sequence[Any]) -> Iterator[Result]:
        return map_in_threads(lambda arguments: task(*arguments), zip(self.chunks, *per_chunk, strict=True))

    def pool_cells(
        self, per_cell: np.ndarray, scales: np.ndarray | None = None, function: ElementwiseFunction = np.positive
    ) -> np.ndarray:
        """Return per_cell.T @ counts or, given one of `scales` per cell, per_cell.T @ function(counts * scales)."""

        def pool_chunk(chunk: CountChunk, bounds: tuple[int, int]) -> np.ndarray:
            rows = slice(*bounds)
            chunk = chunk if scales is None else chunk.transform_counts(scales[rows], function)
            return chunk.pool_cells(per_cell[rows]).astype(float)

        return self.sum_results(pool_chunk, self.bounds)

    def compute_gene_statistics(
        self, model: ModelParameters, loadings: np.ndarray, observed_share: float | None
    ) -> GeneStatistics:
        per_chunk = self.split_by_chunk(loadings)
        return self.sum_results(
            lambda chunk, rows: chunk.compute_gene_statistics(model, rows, observed_share), per_chunk
        )
