"""Likelihoods of any factorisation, in plain NumPy and SciPy, so that no tool is judged by its own code."""

import numpy as np
from scipy import sparse
from scipy.special import gammaln

MIN_MEAN = 1e-6
_DEFAULT_SIZE = 10
_FLOORS = (0.05, 0.15, 0.5, 1.5)  # counts of a gene in a state
_SIZES = np.geomspace(0.01, 1e4, 25)


def compute_log_likelihoods(counts: sparse.csr_matrix, means: np.ndarray) -> tuple[float, float]:
    """Return the per-cell log-likelihoods: negative binomial, with each gene's best size from a grid; and Poisson."""
    means, stored = np.maximum(means, MIN_MEAN), counts.tocoo()
    x, mu = stored.data.astype(float), means[stored.coords]
    values, inverse = np.unique(x, return_inverse=True)
    shared = x @ np.log(mu) - gammaln(x + 1).sum()
    best = np.full(counts.shape[1], -np.inf)
    for size in _SIZES:
        nonzero_terms = (gammaln(values + size) - gammaln(size))[inverse] - x * np.log(mu + size)
        per_gene = np.bincount(stored.col, nonzero_terms, len(best)) - size * np.log1p(means / size).sum(0)
        best = np.maximum(best, per_gene)
    return (shared + best.sum()) / len(means), (shared - means.sum()) / len(means)


def compute_held_out_log_likelihood(counts: sparse.csr_matrix, loadings: np.ndarray, profiles: np.ndarray) -> float:
    """Return the per-cell log-likelihood of held-out `counts`, predicting each half of the genes from the other.

    Tools differ in how near zero they leave a rare gene, so each is scored at the best of the same floors.
    """
    state_counts = loadings.sum(0, float)[:, None] * profiles
    state_counts = state_counts[state_counts.any(1)]
    return max(_score_gene_halves(counts, np.maximum(state_counts, floor)) for floor in _FLOORS)


def _score_gene_halves(counts: sparse.csr_matrix, profiles: np.ndarray) -> float:
    """Return the log-likelihood under `profiles`, with the same negative binomial updates of weights for every tool."""
    profiles = profiles / profiles.sum(1, keepdims=True)
    dense, means = counts.toarray(), np.empty(counts.shape)
    for observed, predicted in ((slice(0, None, 2), slice(1, None, 2)), (slice(1, None, 2), slice(0, None, 2))):
        half, x = profiles[:, observed], dense[:, observed]
        loadings = np.outer(x.sum(1) + 1, np.ones(len(half)) / half.sum())
        for _ in range(200):
            mu = loadings @ half
            loadings = (loadings * ((x / mu) @ half.T) + 0.01) / (((x + _DEFAULT_SIZE) / (mu + _DEFAULT_SIZE)) @ half.T)
        means[:, predicted] = loadings @ profiles[:, predicted]
    return compute_log_likelihoods(counts, means)[0]
