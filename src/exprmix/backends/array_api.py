"""The reference back end: the model's formulas on dense float64 arrays of any array API namespace.

It is the oracle for the kernels' tests. A count x has mean mu = (loadings @ profiles) * batch factor, and variance
mu (1 + a mu), where a is the dispersion.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy import sparse

from exprmix.backends import protocol
from exprmix.backends.parameters import ModelParameters
from exprmix.backends.protocol import CountChunk, Derivatives, ElementwiseFunction, GeneStatistics, Prior


@dataclass(frozen=True)
class ArrayApiBackend:
    """Keeps counts and derivatives on the default device of the namespace `xp`."""

    xp: Any = np

    def pack_counts(self, counts: sparse.csr_array, batch: np.ndarray, genes: np.ndarray | None = None) -> CountChunk:
        dense = (counts if genes is None else counts[:, genes]).toarray()
        return ArrayApiChunk(_copy_to_device(self.xp, dense), batch, dense.shape[1])

    def estimate_bytes_per_gene(self, n_states: int) -> int:
        return 8 * n_states * (n_states + 1)


@dataclass(eq=False)
class ArrayApiChunk(CountChunk):
    _counts: Any  # cells x genes
    batch: np.ndarray
    n_genes: int

    @property
    def _xp(self) -> Any:
        return self._counts.__array_namespace__()

    @property
    def totals(self) -> np.ndarray:
        return _copy_to_host(self._xp.sum(self._counts, axis=1))

    @property
    def histogram(self) -> np.ndarray:
        x, bins = _copy_to_host(self._counts), protocol.BIN_VALUES
        indicators = np.eye(len(bins))[: np.searchsorted(bins, x.max(initial=0)) + 2]
        return np.array([(np.interp(x, bins, indicator) * (x > 0)).sum(0) for indicator in indicators])

    def _compute_entry_parameters(self, model: ModelParameters, loadings: np.ndarray) -> tuple[Any, Any, Any]:
        """Return each entry's batch factor, mean and dispersion."""
        xp = self._xp
        scale = _copy_to_device(xp, model.batch_factors[self.batch])
        mu = _copy_to_device(xp, loadings) @ _copy_to_device(xp, model.profiles) * scale + 1e-12
        return scale, mu, xp.clip(_copy_to_device(xp, model.dispersion), min=1e-20)

    def _differentiate_entries(self, model: ModelParameters, loadings: np.ndarray, share: float) -> tuple[Any, Any]:
        """Return each entry's slope and curvature in loadings @ profiles, with `share` of the observed curvature."""
        x, (scale, mu, a) = self._counts, self._compute_entry_parameters(model, loadings)
        information = 1 / (mu * (1 + a * mu))
        return (mu - x) * information * scale, information * (1 - share + share * x / mu) * scale**2

    def compute_cell_derivatives(
        self, model: ModelParameters, loadings: np.ndarray, observed_share: float, *, diagonal: bool = False
    ) -> Derivatives:
        return ArrayApiDerivatives(*self._differentiate_entries(model, loadings, observed_share), model.profiles.T)

    def compute_gene_statistics(
        self,
        model: ModelParameters,
        loadings: np.ndarray,
        observed_share: float | None,
        *,
        diagonal: bool = False,
        with_measures: bool = True,
    ) -> GeneStatistics:
        xp, x, (_, mu, a) = self._xp, self._counts, self._compute_entry_parameters(model, loadings)
        slopes, curvatures = self._differentiate_entries(model, loadings, observed_share or 0.0)
        residual, information = (x - mu) / (1 + a * mu), mu / (1 + a * mu)
        log_ratio = xp.log1p(a * residual)  # log((1 + a x) / (1 + a mu))
        half_deviance = x * xp.log(xp.where(x > 0, x, mu) / mu) - (x + 1 / a) * log_ratio
        measures = xp.stack([half_deviance, residual - log_ratio / a, information**2, residual, information])
        membership = _copy_to_device(xp, self.batch == np.arange(len(model.batch_factors) * with_measures)[:, None])
        derivatives = ArrayApiDerivatives(slopes.T, curvatures.T, loadings)
        return GeneStatistics(derivatives, _copy_to_host(membership @ measures))

    def sum_squared_residuals(self, model: ModelParameters, loadings: np.ndarray) -> np.ndarray:
        xp, (_, mu, a) = self._xp, self._compute_entry_parameters(model, loadings)
        variance = mu * (1 + a * mu)
        terms = xp.clip((self._counts - mu) ** 2 / (variance + 0.25), max=25.0), variance / (variance + 0.25)
        return _copy_to_host(xp.sum(xp.stack(terms, axis=1), axis=2))

    def select_cells(self, mask: np.ndarray) -> Self:
        return replace(self, _counts=self._counts[self._xp.asarray(mask)], batch=self.batch[mask])

    def transform_counts(self, scales: np.ndarray, function: ElementwiseFunction) -> Self:
        return replace(self, _counts=_copy_to_device(self._xp, function(_copy_to_host(self._counts) * scales[:, None])))

    def multiply_matrix(self, per_gene: np.ndarray) -> np.ndarray:
        return _copy_to_host(self._counts @ _copy_to_device(self._xp, per_gene))

    def pool_cells(self, per_cell: np.ndarray) -> np.ndarray:
        return _copy_to_host(_copy_to_device(self._xp, per_cell.T) @ self._counts)


class ArrayApiDerivatives(Derivatives):
    def __init__(self, slopes: Any, curvatures: Any, fixed_factors: np.ndarray) -> None:
        """`slopes` and `curvatures` are items x N, and `fixed_factors` (N x K) are those of the other axis."""
        xp = slopes.__array_namespace__()
        fixed = _copy_to_device(xp, fixed_factors)
        self._gradient = slopes @ fixed
        self._curvature = xp.tensordot(curvatures, fixed[:, :, None] * fixed[:, None, :], axes=1)

    @property
    def _xp(self) -> Any:
        return self._gradient.__array_namespace__()

    @property
    def gradient(self) -> np.ndarray:
        return _copy_to_host(self._gradient)

    def invert_curvature(self, ridges: np.ndarray) -> np.ndarray:
        xp = self._xp
        ridge = _copy_to_device(xp, ridges) + protocol.MIN_RIDGE * xp.linalg.diagonal(self._curvature)
        return _copy_to_host(xp.linalg.inv(self._curvature + ridge[:, :, None] * xp.eye(ridges.shape[1])))

    def __iadd__(self, other: Self) -> Self:
        self._gradient, self._curvature = self._gradient + other._gradient, self._curvature + other._curvature
        return self

    def _approximate_curvature(self, typical: Any, factors: Any) -> Any:
        """Return each item's mixture of the `typical` curvatures, rescaled to its exact diagonal."""
        xp, shares = self._xp, factors[:, : typical.shape[0]]
        mixed = xp.tensordot((shares / (xp.sum(shares, axis=1, keepdims=True) + 1e-30)) ** 2 + 1e-6, typical, axes=1)
        scales = xp.sqrt(xp.linalg.diagonal(self._curvature) / (xp.linalg.diagonal(mixed) + 1e-30))
        return mixed * scales[:, :, None] * scales[:, None, :]

    def solve_newton_step(
        self, factors: np.ndarray, prior: Prior, iteration_count: int, typical_curvatures: np.ndarray | None = None
    ) -> np.ndarray:
        xp, curvature = self._xp, self._curvature
        start, pseudo_counts, rates = (_copy_to_device(xp, a) for a in np.broadcast_arrays(factors, *prior))
        if typical_curvatures is not None:
            curvature = self._approximate_curvature(_copy_to_device(xp, typical_curvatures), start)
        u, slopes = xp.asarray(start, copy=True), self._gradient + rates
        for k in list(range(u.shape[1])) * iteration_count:
            # The positive root of slope + h (new - old) - c / new = 0, or h new**2 - b new - c = 0.
            h, old, c = curvature[:, k, k] + 1e-30, u[:, k], pseudo_counts[:, k]
            b = h * old - slopes[:, k]
            stable_sum = xp.sqrt(b**2 + 4 * h * c) + xp.abs(b) + 1e-300
            root = xp.where(b > 0, stable_sum / (2 * h), 2 * c / stable_sum)
            new = xp.where(c > 0, xp.maximum(root, protocol.STEP_FLOOR * start[:, k]), old)
            slopes = slopes + curvature[:, :, k] * (new - old)[:, None]
            u[:, k] = new
        return _copy_to_host(u)


def _copy_to_device(xp: Any, values: np.ndarray) -> Any:
    return xp.asarray(np.array(values, np.float64))


def _copy_to_host(values: Any) -> np.ndarray:
    return np.from_dlpack(values, device="cpu").copy()
