"""The contract between the solver and a back end. K is the number of states.

Host arrays go in and host arrays come out: every array argument and result here is a NumPy array, and the counts to
pack are a SciPy matrix. Arguments may have any memory layout, and zero cells or genes. Results are float32 or float64.
A `CountChunk` or `Derivatives` object is opaque: it may keep its data in any layout, and on a device.
Different chunks are used from several threads at once, and Dask pickles back ends, chunks and derivatives.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np
from scipy import sparse

from exprmix.backends.parameters import ModelParameters

# Values of `observed_share`, the weight of the observed curvature against Fisher's: for steps, and for standard errors.
STEP_CURVATURE, FISHER_CURVATURE = 0.9, 0.0
STEP_FLOOR = 0.1  # no factor falls below this share of its value in one step
MIN_RIDGE = 4e-6  # relative to the diagonal; above the rounding error of float32 sums

# The histogram's bins. Integers up to EXACT_BINS have one each; other values are split between the two nearest bins.
EXACT_BINS, BINS_PER_DOUBLING = 32, 4
BIN_VALUES = np.r_[:EXACT_BINS, EXACT_BINS * 2 ** (np.arange(36 * BINS_PER_DOUBLING) / BINS_PER_DOUBLING)]

type ElementwiseFunction = Callable[[np.ndarray], np.ndarray]  # must map 0 to 0
type Prior = tuple[np.ndarray, np.ndarray]  # (pseudo_counts, rates) of a gamma prior; both broadcast to items x K


class Derivatives(ABC):
    """Gradient and curvature of the negative log-likelihood in the K factors of each item: a cell or a gene."""

    @property
    @abstractmethod
    def gradient(self) -> np.ndarray:
        """Items x K."""

    @abstractmethod
    def invert_curvature(self, ridges: np.ndarray) -> np.ndarray:
        """Return items x K x K inverses, after adding `ridges` (items x K) and MIN_RIDGE of itself to the diagonal."""

    @abstractmethod
    def __iadd__(self, other: Self) -> Self: ...

    @abstractmethod
    def solve_newton_step(
        self, factors: np.ndarray, prior: Prior, iteration_count: int, typical_curvatures: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the new factors u (items x K), by coordinate descent on quadratic(u) - pseudo_counts log(u) + rates u.

        A factor whose pseudo-count is 0 stays fixed.
        The curvature's diagonal costs K operations per entry, and the full matrix K squared. Derivatives computed with
        `diagonal=True` take their correlations from `typical_curvatures`: one for all items (1 x K x K), or one per
        state (K x K x K), which each item mixes by the squares of its shares.
        """


@dataclass
class GeneMeasures:
    """Sums over each batch's cells, as batches x genes."""

    half_deviance: np.ndarray
    dispersion_slope: np.ndarray  # of the negative half deviance, in log dispersion
    dispersion_information: np.ndarray  # times dispersion**2 / 2, this is the information in log dispersion
    scale_slope: np.ndarray  # of the log-likelihood, in the log of a factor on the mean
    scale_information: np.ndarray


@dataclass
class GeneStatistics:
    """The input of the gene step, which is additive over chunks."""

    derivatives: Derivatives
    stacked_measures: np.ndarray  # the fields of GeneMeasures x batches x genes

    def __iadd__(self, other: Self) -> Self:
        self.derivatives += other.derivatives
        self.stacked_measures += other.stacked_measures
        return self

    @property
    def measures(self) -> GeneMeasures:
        return GeneMeasures(*self.stacked_measures)

    @property
    def half_deviance(self) -> float:
        return float(self.measures.half_deviance.sum())


class CountChunk(ABC):
    """The immutable, packed counts of consecutive cells. In every method, `loadings` is cells x K."""

    batch: np.ndarray  # each cell's batch index
    n_genes: int

    @property
    @abstractmethod
    def totals(self) -> np.ndarray:
        """Each cell's total count, as float64."""

    @property
    @abstractmethod
    def histogram(self) -> np.ndarray:
        """Bins x genes: the frequencies of the non-zero counts, over as many of BIN_VALUES as they reach."""

    @abstractmethod
    def compute_cell_derivatives(
        self, model: ModelParameters, loadings: np.ndarray, observed_share: float, *, diagonal: bool = False
    ) -> Derivatives:
        """Return the derivatives in `loadings`. Those of a cell whose loadings are all 0 may be left at 0."""

    @abstractmethod
    def compute_gene_statistics(
        self,
        model: ModelParameters,
        loadings: np.ndarray,
        observed_share: float | None,
        *,
        diagonal: bool = False,
        with_measures: bool = True,
    ) -> GeneStatistics:
        """Return the derivatives in the profiles, and the measures.

        If `observed_share` is None, the derivatives are undefined. Unless `with_measures`, the measures have no rows.
        """

    @abstractmethod
    def sum_squared_residuals(self, model: ModelParameters, loadings: np.ndarray) -> np.ndarray:
        """Return cells x 2: the sum of min((x - mu)**2 / (variance + 0.25), 25), and its expectation without the cap.

        The offset and the cap keep any single gene from dominating.
        """

    @abstractmethod
    def select_cells(self, mask: np.ndarray) -> Self:
        """Return the chunk of the cells where `mask` is True."""

    @abstractmethod
    def transform_counts(self, scales: np.ndarray, function: ElementwiseFunction) -> Self:
        """Return the chunk of function(counts * scales), with one scale per cell. `function` maps host arrays."""

    @abstractmethod
    def multiply_matrix(self, per_gene: np.ndarray) -> np.ndarray:
        """Return counts @ per_gene."""

    @abstractmethod
    def pool_cells(self, per_cell: np.ndarray) -> np.ndarray:
        """Return per_cell.T @ counts."""


class Backend(Protocol):
    """The factory of chunks. A source of counts holds one, and hands it to every source derived from it."""

    def pack_counts(self, counts: sparse.csr_array, batch: np.ndarray, genes: np.ndarray | None = None) -> CountChunk:
        """Return the chunk of validated `counts`: the distinct columns `genes` in that order, by default all."""

    def estimate_bytes_per_gene(self, n_states: int) -> int:
        """Return the memory that one chunk's gene derivatives take per gene."""


def add_histograms(histograms: Iterable[np.ndarray]) -> np.ndarray:
    """Return the sum of bins x genes `histograms`, which may differ in their number of bins."""
    total = np.zeros((0, 0))
    for histogram in histograms:
        total, shorter = (total, histogram) if len(total) >= len(histogram) else (histogram.copy(), total)
        if len(shorter):
            total[: len(shorter)] += shorter
    return total
