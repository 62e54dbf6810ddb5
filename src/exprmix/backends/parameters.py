"""The per-gene parameters of the model: all that a chunk of cells needs from the rest of the data."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse

from exprmix._core.messages import InputError

_TYPICAL_DOMINANT_SHARE = 0.6


@dataclass(frozen=True, eq=False)
class ModelParameters:
    """A cell of batch b has mean counts (loadings @ profiles) * batch_factors[b]; its loadings are depth x weights."""

    profiles: np.ndarray  # states x genes
    dispersion: np.ndarray  # per gene: variance = mean + dispersion * mean**2, so that Poisson is 0
    batch_factors: np.ndarray  # batches x genes; one row of ones if there are no batches

    @classmethod
    def from_profiles(cls, profiles: np.ndarray, dispersion: np.ndarray) -> Self:
        """Return the model of a user's `profiles`, on any scale. Zeros are floored, so that any count is possible."""
        if not (np.isfinite(profiles) & (profiles >= 0)).all() or not profiles.any(1).all():
            raise InputError("Profiles must be finite and not negative, and none may be all zero.")
        floored = np.maximum(profiles, 1e-5 * profiles.mean(1, keepdims=True))
        return cls(floored, dispersion, np.ones((1, len(dispersion)))).normalize_profiles()

    @property
    def n_states(self) -> int:
        return len(self.profiles)

    @property
    def inverse_dispersion(self) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return 1 / self.dispersion

    @property
    def state_sizes(self) -> np.ndarray:
        """Batches x states: the expected total count per unit of loading."""
        return self.batch_factors @ self.profiles.T

    @cached_property
    def typical_curvatures(self) -> np.ndarray:
        """K x K x K: for each state, the Fisher information of a cell that it dominates, at one count per gene."""
        profiles, dispersion = self.profiles.astype(np.float32), self.dispersion.astype(np.float32)
        means = _TYPICAL_DOMINANT_SHARE * profiles + (1 - _TYPICAL_DOMINANT_SHARE) * profiles.mean(0)
        means = means / means.mean(1, keepdims=True) + 1e-12
        return np.array([profiles * row @ profiles.T for row in 1 / (means * (1 + dispersion * means))])

    def normalize_profiles(self) -> Self:
        return replace(self, profiles=self.profiles / self.profiles.sum(1, keepdims=True))

    def select_genes(self, genes: np.ndarray) -> Self:
        return type(self)(self.profiles[:, genes], self.dispersion[genes], self.batch_factors[:, genes])


def compute_weights_and_depths(
    loadings: np.ndarray, model: ModelParameters, batch: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each state's share of each cell's expected counts, and their total. Empty cells get equal shares."""
    weights = loadings * model.state_sizes.astype(loadings.dtype)[batch]
    depths = weights.sum(1)
    weights[depths == 0] = 1
    weights /= weights.sum(1, keepdims=True)
    return weights, depths


def simulate_counts(means: np.ndarray, inverse_dispersion: np.ndarray, rng: np.random.Generator) -> sparse.csr_matrix:
    """Return negative binomial counts with `means` (cells x genes); Poisson if any `inverse_dispersion` is infinite."""
    if np.isfinite(inverse_dispersion).all():
        means = rng.gamma(inverse_dispersion, means / inverse_dispersion)
    return sparse.csr_matrix(rng.poisson(means).astype(np.float32))
