"""The protocol's implementation on the CPU: converts host arrays to panels and tiles, and calls the kernels."""

from copy import copy
from dataclasses import dataclass
from functools import cache, cached_property, partial
from threading import Lock
from typing import ClassVar, NamedTuple, Self
from weakref import WeakKeyDictionary

import numpy as np
from scipy import sparse

from exprmix._core.jit import allocate_aligned
from exprmix.backends import protocol
from exprmix.backends.numba import likelihood, newton, tiles
from exprmix.backends.numba.tiles import PANEL
from exprmix.backends.parameters import ModelParameters
from exprmix.backends.protocol import CountChunk, Derivatives, ElementwiseFunction, GeneStatistics, Prior

_allocate_zeros = partial(allocate_aligned, dtype=np.float32)
_STEP_FLOOR = np.array([protocol.STEP_FLOOR], np.float32)


class NumbaBackend:
    def pack_counts(self, counts: sparse.csr_array, batch: np.ndarray, genes: np.ndarray | None = None) -> CountChunk:
        return TiledChunk(counts, batch, genes)

    def estimate_bytes_per_gene(self, n_states: int) -> int:
        return 4 * _count_term_rows(n_states)


class TiledChunk(CountChunk):
    """All cells of a panel have one batch, so each batch's last panel may have unused slots."""

    def __init__(self, counts: sparse.csr_array, batch: np.ndarray, genes: np.ndarray | None = None) -> None:
        self.n_genes = counts.shape[1] if genes is None else len(genes)
        self._genes = _Layout.from_count(self.n_genes)
        gene_slots = np.full(counts.shape[1], -1, np.int32)
        gene_slots[slice(None) if genes is None else genes] = np.arange(self.n_genes)
        self._assign_cell_slots(batch)
        packed = np.empty(counts.nnz, np.uint16), np.empty(counts.nnz, np.float32)
        indptr, indices = _make_contiguous(counts.indptr, np.int64), _make_contiguous(counts.indices, np.int32)
        data = _make_contiguous(counts.data)
        tiles.pack_entries(indptr, indices, data, self._cells.items, gene_slots, (self._starts, *packed))
        size = self._entry_count
        self._positions, self._counts = (array if size == len(array) else array[:size].copy() for array in packed)

    def _assign_cell_slots(self, batch: np.ndarray) -> None:
        order, batch_sizes = np.argsort(batch, kind="stable"), np.bincount(batch)
        padding = -batch_sizes % PANEL
        self.batch, self._panel_batch = batch, np.repeat(np.arange(len(padding)), (batch_sizes + padding) // PANEL)
        slots = np.empty(len(order), np.intp)
        slots[order] = np.arange(len(order)) + (np.cumsum(padding) - padding)[batch[order]]
        self._cells = _Layout(slots, len(self._panel_batch))
        self._starts = np.empty((self._cells.panel_count, self._genes.panel_count + 1), np.uint64)

    @property
    def _entry_count(self) -> int:
        """The number of packed non-zero counts, which is the offset at which the last tile ends."""
        return int(self._starts[:, -1].max(initial=0))

    @property
    def _tiles(self) -> tiles.Tiles:
        return self._starts, self._positions, self._counts

    @cached_property
    def _totals_and_histogram(self) -> tuple[np.ndarray, np.ndarray]:
        totals = np.zeros(self._cells.panel_count * PANEL)
        histogram = np.zeros((np.searchsorted(protocol.BIN_VALUES, self._counts.max(initial=0)) + 2, self.n_genes))
        bins = protocol.BIN_VALUES, protocol.EXACT_BINS, protocol.BINS_PER_DOUBLING
        tiles.add_totals_and_histogram(self._tiles, *bins, totals, histogram)
        return totals[self._cells.slots], histogram

    @property
    def totals(self) -> np.ndarray:
        return self._totals_and_histogram[0]

    @property
    def histogram(self) -> np.ndarray:
        return self._totals_and_histogram[1]

    def compute_cell_derivatives(
        self, model: ModelParameters, loadings: np.ndarray, observed_share: float, *, diagonal: bool = False
    ) -> Derivatives:
        cells, genes = self._cells.build_panels(loadings), _GenePanels.from_model(model).get_terms(diagonal)
        sums, _ = self._run_pass(model, cells, genes, False, observed_share, genes.shape[1], 0)
        return TiledDerivatives(sums, self._cells, model.n_states)

    def compute_gene_statistics(
        self,
        model: ModelParameters,
        loadings: np.ndarray,
        observed_share: float | None,
        *,
        diagonal: bool = False,
        with_measures: bool = True,
    ) -> GeneStatistics:
        genes, batch_count = _GenePanels.from_model(model).factors, len(model.batch_factors) * with_measures
        if observed_share is None:
            cells, row_count, observed_share = self._cells.build_panels(loadings), 0, protocol.FISHER_CURVATURE
        else:
            cells = self._cells.build_terms(loadings, diagonal)
            row_count = cells.shape[1]
        sums, measures = self._run_pass(model, genes, cells, True, observed_share, row_count, batch_count)
        stacked = measures.transpose(2, 0, 1, 3).reshape(likelihood.MEASURE_COUNT, batch_count, len(sums) * PANEL)
        return GeneStatistics(TiledDerivatives(sums, self._genes, model.n_states), stacked[..., : self.n_genes])

    def sum_squared_residuals(self, model: ModelParameters, loadings: np.ndarray) -> np.ndarray:
        cells, genes = self._cells.build_panels(loadings), _GenePanels.from_model(model).factors
        _, measures = self._run_pass(model, cells, genes, False, protocol.FISHER_CURVATURE, 0, 1)
        return self._cells.read_panels(measures[0].astype(np.float32), 2)

    def _run_pass(
        self,
        model: ModelParameters,
        factors: np.ndarray,
        fixed_terms: np.ndarray,
        by_gene: bool,
        observed_share: float,
        row_count: int,
        batch_count: int,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return, for the panels of `factors`, `row_count` rows of sums and `batch_count` sets of measures."""
        sums = _allocate_zeros(len(factors), row_count, PANEL)
        measures = np.zeros((batch_count, len(factors), likelihood.MEASURE_COUNT * PANEL))
        likelihood.add_derivatives(
            self._tiles, self._panel_batch, factors, fixed_terms, _GenePanels.from_model(model).constants,
            np.array([observed_share], np.float32), model.n_states, _pad_row_count(model.n_states), by_gene, sums,
            measures, _allocate_zeros(4, likelihood.TILE),
        )  # fmt: skip
        return sums, measures.reshape(batch_count, len(factors), likelihood.MEASURE_COUNT, PANEL)

    def _copy_without_cache(self) -> Self:
        chunk = copy(self)
        vars(chunk).pop("_totals_and_histogram", None)
        return chunk

    def select_cells(self, mask: np.ndarray) -> Self:
        chunk, capacity = self._copy_without_cache(), len(self._counts) + 1
        chunk._assign_cell_slots(self.batch[mask])
        old_slots, new_slots = self._cells.slots[mask], np.full(self._cells.panel_count * PANEL, -1, np.int32)
        new_slots[old_slots] = chunk._cells.slots
        items = chunk._cells.items.reshape(-1, PANEL)
        source_panels = old_slots[np.column_stack([items[:, 0], items.max(1)])] // PANEL
        packed = np.empty(capacity, np.uint16), np.empty(capacity, np.float32)
        tiles.select_cells(self._tiles, new_slots, source_panels, (chunk._starts, *packed))
        chunk._positions, chunk._counts = (array[: chunk._entry_count] for array in packed)
        return chunk

    def transform_counts(self, scales: np.ndarray, function: ElementwiseFunction) -> Self:
        chunk, scaled = self._copy_without_cache(), self._counts.copy()
        tiles.scale_cells(self._starts, self._positions, self._cells.build_panels(scales[:, None]).ravel(), scaled)
        chunk._counts = _make_contiguous(function(scaled))
        return chunk

    def multiply_matrix(self, per_gene: np.ndarray) -> np.ndarray:
        return self._compute_product(per_gene, by_gene=False)

    def pool_cells(self, per_cell: np.ndarray) -> np.ndarray:
        return self._compute_product(per_cell, by_gene=True).T

    def _compute_product(self, table: np.ndarray, *, by_gene: bool) -> np.ndarray:
        outer, inner = (self._genes, self._cells) if by_gene else (self._cells, self._genes)
        row_count = _pad_row_count(table.shape[1])
        sums, tile = _allocate_zeros(outer.panel_count, row_count, PANEL), _allocate_zeros(likelihood.TILE)
        likelihood.add_product(self._tiles, inner.build_panels(table, row_count), by_gene, sums, tile)
        return outer.read_panels(sums, table.shape[1])


@dataclass
class TiledDerivatives(Derivatives):
    sums: np.ndarray  # [panel, the gradient and then the curvature's lower triangle or its diagonal, lane]
    layout: _Layout
    n_states: int

    @property
    def gradient(self) -> np.ndarray:
        return self.layout.read_panels(self.sums, self.n_states)

    def __iadd__(self, other: Self) -> Self:
        self.sums += other.sums
        return self

    def solve_newton_step(
        self, factors: np.ndarray, prior: Prior, iteration_count: int, typical_curvatures: np.ndarray | None = None
    ) -> np.ndarray:
        k, panels = self.n_states, self.layout.build_panels(factors)
        priors, pairs, triangles = _allocate_zeros(len(panels), 2 * k, PANEL), _index_triangle(k), _allocate_zeros(0, 0)
        for first_row, table in zip((0, k), prior, strict=True):
            self.layout.fill_rows(priors, first_row, k, table)
        if typical_curvatures is not None:
            triangles = _make_contiguous(typical_curvatures.reshape(len(typical_curvatures), -1).take(pairs, 1))
        newton.solve_steps(
            panels, self.sums, triangles, priors, _pad_row_count(k), iteration_count, _STEP_FLOOR,
            _allocate_zeros(5 * k, PANEL), _allocate_zeros(1, len(pairs), PANEL),
        )  # fmt: skip
        return self.layout.read_panels(panels, k)

    def invert_curvature(self, ridges: np.ndarray) -> np.ndarray:
        k, inverses = self.n_states, np.empty((*ridges.shape, self.n_states), np.float32)
        diagonal = self.sums[:, _pad_row_count(k) + np.cumsum(np.arange(1, k + 1)) - 1]
        ridges, scratch = self.layout.build_panels(ridges), _allocate_zeros(2, (k + 1) * k, PANEL)
        # In place: a new array could inherit the layout of `diagonal`, which is not C-contiguous.
        ridges += np.float32(protocol.MIN_RIDGE) * diagonal
        ridges += np.float32(1e-30)
        flat_inverses = inverses.reshape(-1, k * k)
        newton.invert_curvatures(self.sums, _pad_row_count(k), ridges, self.layout.items, flat_inverses, scratch)
        return inverses


class _Layout(NamedTuple):
    """The slot of each cell or gene. Unused slots hold zeros."""

    slots: np.ndarray
    panel_count: int

    @staticmethod
    @cache
    def from_count(item_count: int) -> _Layout:
        """Return the layout with item i in slot i."""
        return _Layout(np.arange(item_count), -(-item_count // PANEL))

    @property
    def items(self) -> np.ndarray:
        """The item in each slot, or -1."""
        items = np.full(self.panel_count * PANEL, -1)
        items[self.slots] = np.arange(len(self.slots))
        return items

    def build_panels(self, table: np.ndarray, row_count: int | None = None) -> np.ndarray:
        """Return panels with a row for each column of `table` (items x columns), zero-padded to `row_count` rows."""
        panels = _allocate_zeros(self.panel_count, row_count or table.shape[1], PANEL)
        self.fill_rows(panels, 0, table.shape[1], table)
        return panels

    def build_terms(self, factors: np.ndarray, diagonal: bool) -> np.ndarray:
        """Return panels of `factors` (items x K) and then their pairwise products, or if `diagonal` their squares."""
        n_states, padded_states = factors.shape[1], _pad_row_count(factors.shape[1])
        panels = self.build_panels(factors, 2 * padded_states if diagonal else _count_term_rows(n_states))
        if diagonal:
            np.square(panels[:, :padded_states], out=panels[:, padded_states:])
        else:
            likelihood.fill_pair_products(panels, n_states, padded_states)
        return panels

    def fill_rows(self, panels: np.ndarray, first_row: int, row_count: int, table: np.ndarray) -> None:
        """Write `table`, which broadcasts to items x `row_count`, into `panels`."""
        tiles.copy_to_panels(_make_contiguous(table), self.slots, panels, first_row, row_count)

    def read_panels(self, panels: np.ndarray, row_count: int) -> np.ndarray:
        """Return the first rows of `panels`, as items x `row_count`."""
        table = np.empty((len(self.slots), row_count), np.float32)
        tiles.copy_from_panels(panels, self.slots, table)
        return table


class _GenePanels:
    """A model as panels, shared by all chunks until the model is garbage-collected."""

    _cache: ClassVar[WeakKeyDictionary[ModelParameters, _GenePanels]] = WeakKeyDictionary()
    _lock = Lock()

    def __init__(self, model: ModelParameters) -> None:
        self._profiles, self._layout = model.profiles, _Layout.from_count(len(model.dispersion))
        self._terms: dict[bool, np.ndarray] = {}
        self.factors = self._layout.build_panels(model.profiles.T)
        inverse = 1 / np.maximum(model.dispersion, 1e-20)
        tables = (np.column_stack([model.dispersion, inverse, row]) for row in model.batch_factors)
        self.constants = np.stack([self._layout.build_panels(table) for table in tables])

    @classmethod
    def from_model(cls, model: ModelParameters) -> _GenePanels:
        with cls._lock:
            if model not in cls._cache:
                cls._cache[model] = cls(model)
            return cls._cache[model]

    def get_terms(self, diagonal: bool) -> np.ndarray:
        with self._lock:
            if diagonal not in self._terms:
                self._terms[diagonal] = self._layout.build_terms(self._profiles.T, diagonal)
            return self._terms[diagonal]


def _make_contiguous(array: np.ndarray, dtype: type = np.float32) -> np.ndarray:
    """Return `array` as C-contiguous, writable `dtype`, the only form that kernels are compiled for."""
    return np.require(array, dtype, ["C", "W"])


def _pad_row_count(row_count: int) -> int:
    return row_count + -row_count % likelihood.ROW_GROUP


def _count_term_rows(n_states: int) -> int:
    return _pad_row_count(n_states) + _pad_row_count(n_states * (n_states + 1) // 2)


@cache
def _index_triangle(n_states: int) -> np.ndarray:
    """Return, for each row of a padded lower triangle, its index in the flattened K x K matrix."""
    indices = np.flatnonzero(np.tri(n_states))
    return np.resize(indices, _pad_row_count(len(indices)))
