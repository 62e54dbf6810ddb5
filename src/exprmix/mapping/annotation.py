"""Labels query cells by a linear discriminant among the reference's states, shifted to each query batch."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.special import softmax

from exprmix.backends.protocol import CountChunk
from exprmix.counts.pooling import average_by_group, build_membership_matrix
from exprmix.counts.sources import MIN_BATCH_CELLS, StreamedCounts
from exprmix.mapping.novelty import NoveltyModel
from exprmix.mapping.populations import (
    MAX_SAMPLED_CELLS,
    NoveltyClassifier,
    Populations,
    flag_novel_cells,
    split_by_batch,
)
from exprmix.mapping.reference import Reference
from exprmix.qc.droplets import sample_nonempty_cells
from exprmix.states.initialization import compute_principal_components

_MAX_DIMENSIONS = 40
_RIDGE = 0.2  # of the mean variance, added in every direction
_SCATTER_WEIGHT = 0.5  # of the populations' residual covariance; the rest is sampling noise, or a wrong match
_HALF_WEIGHT_CELLS = 20  # a population of this many cells has a weight of 0.5 in the shift


@dataclass
class Annotation:
    probabilities: np.ndarray  # cells x types
    calls: np.ndarray  # each cell's type; the number of types for a novel cell; -1 for one that is empty or uncounted
    pooled: np.ndarray  # (types + 1) x genes: the counts of the sampled cells, by call


def annotate_cells(cells: StreamedCounts, reference: Reference, rng: np.random.Generator) -> Annotation:
    """Return the labels of `cells`, which have the genes of `reference`. Each batch has a separate shift."""
    embedding = _Embedding.from_reference(reference, rng)
    summary, is_empty = sample_nonempty_cells(cells, MAX_SAMPLED_CELLS, rng)
    novelty, discriminants, classifiers = NoveltyModel(reference, summary.counts), {}, {}
    for batch, batch_cells in split_by_batch(summary.counts).items():
        populations, is_novel = Populations.from_cells(batch_cells, rng), novelty.detect_novel_cells(batch_cells, rng)
        weights = populations.sizes / (populations.sizes + _HALF_WEIGHT_CELLS)
        weights *= populations.compute_shared_fractions(is_novel) * (batch_cells.n_cells >= MIN_BATCH_CELLS)
        informative = batch_cells.select_genes(embedding.genes)
        points = informative.stack_results(partial(_embed_chunk, embedding.depth, embedding.axes))
        means = average_by_group(points, populations.labels)
        discriminants[batch] = embedding.fit_discriminant(means, populations.match_states(reference), weights)
        classifiers[batch] = NoveltyClassifier.from_cells(informative, populations, is_novel)

    cells = cells.select_genes(embedding.genes, summary.count_ceiling).mask_cells(is_empty).label_progress("Labels")
    probabilities = cells.stack_results(partial(_compute_probabilities, embedding, discriminants, reference.membership))
    is_novel = flag_novel_cells(cells, summary.sampled_indices, classifiers)
    calls = np.where(probabilities.any(1), np.where(is_novel, len(reference.types), probabilities.argmax(1)), -1)
    pooled = build_membership_matrix(len(reference.types) + 1, calls[summary.sampled_indices]) @ summary.counts.counts
    return Annotation(probabilities, calls, pooled.toarray())


@dataclass(frozen=True)
class _Embedding:
    """The reference's principal components, and its states within them."""

    genes: np.ndarray
    depth: float
    axes: np.ndarray  # genes x dimensions
    centroids: np.ndarray  # states x dimensions
    covariance: np.ndarray  # within a state
    log_priors: np.ndarray  # of the states; all types are equally likely

    @classmethod
    def from_reference(cls, reference: Reference, rng: np.random.Generator) -> _Embedding:
        assert reference.get_cells is not None
        genes = reference.informative_genes
        cells, cell_states = reference.get_cells(genes)
        # Components that a few cells could fill by their noise alone would make those cells look well separated.
        dimensions = np.clip(
            min(cells.n_cells // 10, cells.n_genes // 2), len(reference.types) // 4 + 2, _MAX_DIMENSIONS
        )
        axes, depth = compute_principal_components(cells, int(dimensions), rng)[1], float(np.median(cells.totals))
        points = cells.stack_results(partial(_embed_chunk, depth, axes))
        centroids, sizes = average_by_group(points, cell_states), np.bincount(cell_states)
        residuals = points - centroids[cell_states]
        covariance = residuals.T @ residuals / max(len(points) - len(centroids), 1)
        covariance += (_RIDGE * np.trace(covariance) / len(covariance) + 1e-9) * np.eye(len(covariance))
        log_priors = np.log(sizes / (sizes @ reference.membership)[reference.state_types])
        return cls(genes, depth, axes, centroids, covariance, log_priors)

    def fit_discriminant(self, means: np.ndarray, states: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return (dimensions + 1) x states of slopes and intercepts, for populations with these `means` and `states`.

        The weighted mean of their residuals is the shift. The scatter around it is added to the covariance, so that
        the probabilities are less extreme where the query differs more from the reference.
        """
        residuals = means - self.centroids[states]
        shift = weights @ residuals / (weights.sum() + 0.1)
        scatter = residuals - shift
        covariance = self.covariance + _SCATTER_WEIGHT * (scatter.T * weights) @ scatter / (weights.sum() + 1)
        slopes = np.linalg.solve(covariance, (self.centroids + shift).T)
        return np.vstack([slopes, self.log_priors - ((self.centroids + shift).T * slopes).sum(0) / 2])


def _embed_chunk(depth: float, axes: np.ndarray, chunk: CountChunk) -> np.ndarray:
    return chunk.transform_counts(depth / np.maximum(chunk.totals, 1e-6), np.log1p).multiply_matrix(axes).astype(float)


def _compute_probabilities(
    embedding: _Embedding, discriminants: dict[int, np.ndarray], membership: np.ndarray, chunk: CountChunk
) -> np.ndarray:
    """Return cells x types, with zeros for a cell without counts."""
    points, has_counts = _embed_chunk(embedding.depth, embedding.axes, chunk), chunk.totals > 0
    probabilities = np.zeros((len(points), membership.shape[1]), np.float32)
    for batch in np.unique(chunk.batch[has_counts]):
        discriminant = discriminants.get(batch, next(iter(discriminants.values())))  # sampling may miss a tiny batch
        rows = has_counts & (chunk.batch == batch)
        probabilities[rows] = softmax(points[rows] @ discriminant[:-1] + discriminant[-1], 1) @ membership
    return probabilities
