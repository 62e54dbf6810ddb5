"""Fits loadings to deep mixtures, in which a platform has multiplied each gene by an unknown effect.

The effects are log-normal with heavy tails. The solver's negative binomial models them by its dispersion, but its
gradient is linear in the count, so an outlier would dominate. So it is given counts with logged and clipped residuals.
"""

from dataclasses import dataclass

import numpy as np

from exprmix.backends import get_backend
from exprmix.backends.parameters import ModelParameters
from exprmix.backends.protocol import Backend, CountChunk
from exprmix.counts.validation import validate_counts
from exprmix.model import cell_step

PLATFORM_VARIANCE = 0.5  # only sets the count above which all genes have equal weight
_MAX_LOG_DECREASE, _MAX_LOG_INCREASE = 0.95, 1.5  # the first is below 1, so that counts stay positive
_N_ITERATIONS = 25


def build_chunk(counts: np.ndarray, backend: Backend) -> CountChunk:
    return backend.pack_counts(validate_counts(counts), np.zeros(len(counts), np.intp))


@dataclass(frozen=True)
class GeneEffectFit:
    loadings: np.ndarray
    means: np.ndarray  # mixtures x genes
    effect_variance: np.ndarray  # of each mixture's log residuals, in excess of the Poisson variance

    @classmethod
    def from_counts(
        cls,
        counts: np.ndarray,
        profiles: np.ndarray,
        gene_variance: np.ndarray | float = 0.0,
        backend: Backend | None = None,
    ) -> GeneEffectFit:
        """Fit each row of `counts` independently to `profiles` (types x genes), which may have any scale."""
        sizes, dispersion = profiles.sum(1), np.broadcast_to(PLATFORM_VARIANCE + gene_variance, counts.shape[1:])
        model = ModelParameters(profiles / sizes[:, None], dispersion, np.ones((1, counts.shape[1])))
        loadings = np.outer(counts.sum(1) / len(sizes), np.ones(len(sizes))).astype(np.float32)
        for _ in range(_N_ITERATIONS):
            means = loadings @ model.profiles
            offset_means = means + 1 / dispersion
            residuals = np.log((counts + 1 / dispersion) / offset_means)
            clipped = np.maximum(means + offset_means * residuals.clip(-_MAX_LOG_DECREASE, _MAX_LOG_INCREASE), 0)
            loadings = cell_step.update_loadings(build_chunk(clipped, backend or get_backend()), model, loadings, None)[
                0
            ]
        weights = (means / offset_means) ** 2
        excess = np.square(residuals.clip(-2 * _MAX_LOG_INCREASE, 2 * _MAX_LOG_INCREASE)) - means / offset_means**2
        variance = (weights * excess).sum(1) / ((weights**2).sum(1) + 1e-9)
        return cls(loadings / sizes, loadings @ model.profiles, np.maximum(variance, 0))
