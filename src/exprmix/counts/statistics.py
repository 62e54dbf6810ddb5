"""Model-free statistics of validated cells x genes counts on the host, for the functions of UNCURL."""

import numpy as np
from scipy import sparse
from scipy.optimize.elementwise import find_root
from scipy.special import digamma, xlogy

_MIN_CENTRE_VALUE = 1e-10  # inside a log


def compute_gene_moments(counts: sparse.csr_array) -> tuple[np.ndarray, np.ndarray]:
    """Return each gene's mean and variance."""
    values, (n_cells, n_genes) = counts.data.astype(np.float64), counts.shape
    means = np.bincount(counts.indices, values, n_genes) / n_cells
    squares = np.bincount(counts.indices, np.square(values - means[counts.indices]), n_genes)
    return means, (squares + (n_cells - np.bincount(counts.indices, minlength=n_genes)) * means**2) / n_cells


def flag_overdispersed_genes(counts: sparse.csr_array) -> np.ndarray:
    means, variances = compute_gene_moments(counts)
    return means < 0.9 * variances


def estimate_inverse_dispersion(counts: sparse.csr_array) -> np.ndarray:
    """Return each gene's maximum-likelihood r at its sample mean: infinite unless its variance exceeds that mean."""
    (n_cells, n_genes), (means, variances) = counts.shape, compute_gene_moments(counts)
    pairs, repeats = np.unique(counts.indices.astype(np.int64) << 32 | counts.data.view(np.uint32), return_counts=True)
    genes, values = pairs >> 32, pairs.astype(np.uint32).view(np.float32).astype(np.float64)

    def compute_slope(log_size: np.ndarray, indices: np.ndarray) -> np.ndarray:
        sizes, indices = np.ones(n_genes), indices.astype(np.intp)
        sizes[indices] = np.exp(log_size)
        sums = np.bincount(genes, repeats * (digamma(values + sizes[genes]) - digamma(sizes)[genes]), n_genes)
        return (sizes * (sums / n_cells - np.log1p(means / sizes)))[indices]

    sizes, indices = np.full(n_genes, np.inf), np.flatnonzero(variances > means)
    if len(indices):
        # Far above the root, the slope is lost in rounding. Fractional counts may have no root at all.
        moment_estimate = np.log(means[indices] ** 2 / (variances - means)[indices])
        bracket = np.minimum(moment_estimate, 0) - 20, np.logaddexp(moment_estimate + 3, 5)
        root = find_root(compute_slope, bracket, args=(indices,), tolerances={"xatol": 1e-9})
        sizes[indices] = np.exp(np.where(root.success, root.x, moment_estimate))
    return sizes


def compute_saturated_loss(counts: sparse.csr_array, sizes: np.ndarray) -> float:
    """Return sum((x + r) log(mu + r) - x log(mu)) at mu = x, r = `sizes`. A model adds its half deviance to this."""
    x, r = counts.data.astype(np.float64), sizes[counts.indices]
    nonzero_terms = x * np.log(x + r) + r * np.log1p(x / r) - xlogy(x, x)
    return float(nonzero_terms.sum() + counts.shape[0] * xlogy(sizes, sizes).sum())


def seed_centres(
    counts: sparse.csr_array, k: int, initial_centres: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return `k` centres and each cell's nearest, by k-means++ under Poisson deviance from `initial_centres`."""
    counts = counts.astype(np.float64)
    x, n_cells = counts.data, counts.shape[0]
    constants = sparse.csr_array((xlogy(x, x) - x, counts.indices, counts.indptr), counts.shape).sum(1)
    centres, is_centre = list(initial_centres), np.zeros(n_cells, bool)
    min_deviance, labels = np.full(n_cells, np.inf), np.zeros(n_cells, np.intp)
    for label in range(k):
        if label == len(centres):
            weights = np.where(is_centre, 0, min_deviance + 1e-300 if label else 1)
            cell = rng.choice(n_cells, p=weights / weights.sum())
            centres.append(counts[[cell]].toarray()[0])
            is_centre[cell] = True
        centre = centres[label]
        deviance = 2 * np.maximum(constants - counts @ np.log(np.maximum(centre, _MIN_CENTRE_VALUE)) + centre.sum(), 0)
        labels[deviance < min_deviance] = label
        min_deviance = np.minimum(min_deviance, deviance)
    return np.array(centres), labels
