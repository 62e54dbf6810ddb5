"""The `Design` of a comparison or a time course, and the model matrices that are built from it."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.linalg import orth, qr

from exprmix.stats.regression import DesignMatrix

_SUFFICIENT_RESIDUAL_DOF = 5


class Design(NamedTuple):
    """A row for each sample. Samples with equal time and condition are replicates.

    Arrays and lists have one entry per sample. In a comparison, all times are zero.
    """

    times: np.ndarray
    conditions: list[str]
    unit: str = ""
    stages: list[str] | None = None  # labels of times that are only ranks
    is_ordered: bool = True  # False for categories, whose times are only indices
    libraries: list[str] | None = None  # replicates with the same library are runs of one sample
    blocks: list[str] | None = None  # donors, batches or replicate series
    blocks_are_certain: bool = False  # False for replicate numbers, where equal numbers may share nothing
    covariates: tuple[np.ndarray, ...] = ()  # each the integer codes of a factor, or standardised floats
    condition_levels: tuple[str, ...] = ()  # in a comparison, the reference is first
    block_levels: tuple[str, ...] = ()

    def select_samples(self, indices: np.ndarray) -> Design:
        """Return the design of the samples at `indices`, in that order."""
        labels = {field: value for field, value in self._asdict().items() if isinstance(value, list)}
        selected: dict[str, Any] = {field: [value[index] for index in indices] for field, value in labels.items()}
        covariates = tuple(values[indices] for values in self.covariates)
        return self._replace(times=self.times[indices], covariates=covariates, **selected)

    def encode_conditions(self) -> np.ndarray:
        """Return each sample's index in `condition_levels`."""
        return _encode_labels(self.conditions, self.condition_levels)

    def encode_blocks(self) -> np.ndarray:
        """Return each sample's block as an integer from 0, ignoring letter case; zeros if there are no blocks."""
        return _encode_labels(self.blocks or [""] * len(self.times), self.block_levels)

    def build_nuisance_terms(self) -> tuple[np.ndarray, np.ndarray]:
        """Return `split_nuisances` of the blocks and covariates."""
        return split_nuisances([self.encode_blocks(), *self.covariates], len(self.times))

    def build_contrast_matrix(self, is_present: np.ndarray) -> tuple[DesignMatrix, list[str]]:
        """Return the model matrix of the samples in the mask `is_present`, and the conditions that it can test.

        The last terms compare those conditions with the reference. The list is empty if none can be tested.
        """
        all_blocks, covariates = self.build_nuisance_terms()
        codes, blocks = self.encode_conditions()[is_present], all_blocks[is_present]
        sizes = np.bincount(codes, minlength=len(self.condition_levels))
        contrast_codes = np.flatnonzero(sizes[1:]) + 1
        terms = np.hstack([covariates[is_present], codes[:, None] == contrast_codes])
        rank = compute_rank(terms, blocks)
        # A subset with few of the design's residual degrees of freedom does not represent it.
        nuisance_rank = len(np.unique(all_blocks)) + compute_rank(covariates, all_blocks)
        full_dof = max(len(self.times) - nuisance_rank - len(self.condition_levels) + 1, 0)
        if sizes[0] < 2 or len(terms) - len(np.unique(blocks)) - rank <= min(full_dof / 2, _SUFFICIENT_RESIDUAL_DOF):
            return DesignMatrix(terms, blocks), []
        tested = {
            index: self.condition_levels[code]
            for index, code in enumerate(contrast_codes, covariates.shape[1])
            if sizes[code] > 1 and compute_rank(np.delete(terms, index, 1), blocks) < rank
        }
        # An orthogonal basis of the untested terms drops those that are linearly dependent.
        basis = orth(_subtract_block_means(np.delete(terms, [*tested], 1), blocks))[:, : rank - len(tested)]
        return DesignMatrix(np.hstack([basis * np.sqrt(len(basis)), terms[:, [*tested]]]), blocks), [*tested.values()]

    def remove_nuisances(self, values: np.ndarray) -> np.ndarray:
        """Return the residuals of `values` (samples x features) from a least-squares fit on blocks and covariates."""
        blocks, covariates = self.build_nuisance_terms()
        basis = orth(_subtract_block_means(covariates, blocks))[:, : compute_rank(covariates, blocks)]
        centred = _subtract_block_means(values, blocks)
        return centred - basis @ (basis.T @ centred)


def _encode_labels(labels: Sequence[str], levels: Sequence[str]) -> np.ndarray:
    """Return integer codes of `labels`, ignoring letter case: in the order of `levels`, and then of appearance."""
    return pd.factorize(np.array([label.casefold() for label in (*levels, *labels)], object))[0][len(levels) :]


def build_indicators(codes: np.ndarray) -> np.ndarray:
    """Return samples x levels, with a 0/1 column for each distinct value of `codes`, in sorted order."""
    return (codes[:, None] == np.unique(codes)).astype(float)


def split_nuisances(nuisances: Iterable[np.ndarray], sample_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the codes of the factor with the most levels (or zeros), and all other `nuisances` as samples x terms.

    Integer arrays are the codes of factors, and floating-point arrays are numeric covariates.
    """
    factors, numbers = [np.zeros(sample_count, int)], [np.empty((sample_count, 0))]
    for values in nuisances:
        (numbers if values.dtype.kind == "f" else factors).append(values)
    *other_factors, blocks = sorted(factors, key=np.max)
    return blocks, np.column_stack([*numbers, *(build_indicators(codes)[:, 1:] for codes in other_factors)])


def compute_rank(terms: np.ndarray, blocks: np.ndarray) -> int:
    """Return the rank that `terms` (samples x terms, of order 1) add to an intercept for each block."""
    return int(np.linalg.matrix_rank(_subtract_block_means(terms, blocks), tol=1e-8)) if terms.size else 0


def select_independent_columns(*matrices: np.ndarray) -> np.ndarray:
    """Return a linearly independent subset of the columns of `matrices` (each samples x terms) that spans them all."""
    terms = np.hstack(matrices)
    _, triangle, pivots = qr(terms, mode="economic", pivoting=True)
    return terms[:, np.sort(pivots[: np.count_nonzero(np.abs(triangle.diagonal()) > 1e-9)])]


def _subtract_block_means(values: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    return values - pd.DataFrame(values).groupby(blocks).transform("mean").to_numpy()
