"""Detects query cells of a type that the reference lacks.

One cell has too few counts to decide, so groups of cells are tested. In log expression, a group of a known type is

    group mean = label mean + shift + label effect + variation within the label

The shift is shared by all labels. The label effect is what the platform or a treatment does to one label. It can exceed
the difference between related types, so it only has to leave the group similar to a state of the reference. But it is
shared by the label's groups, and cancels between them. The group nearest to a label is its anchor, and a group whose
separation from the anchor exceeds the variation within the label is another type.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from exprmix.cluster.kmeans import find_best_partition
from exprmix.counts.in_memory import InMemoryCounts
from exprmix.counts.pooling import sum_by_group
from exprmix.mapping.populations import DEPTH_FACTOR, cluster_populations, compute_log_depth, normalize_points
from exprmix.mapping.reference import Reference, compute_max_of_others

_MAX_SEPARATION = 1.4
_MIN_SIMILARITY, _RETENTION_WEIGHT = 0.75, 0.5  # similarity is the cosine plus this multiple of the marker retention
_MAX_COSINE_DEFICIT = 0.35  # below the cosine that the labels of the batch typically reach
_REFERENCE_GENE_COUNT, _QUERY_GENE_COUNT = 600, 200
_AMBIENT_LEVEL = 0.02  # of a gene's highest label mean; added before the log, so that ambient RNA has no effect
_HALF_WEIGHT_RANGE, _MIN_GENE_WEIGHT = 1.2, 0.1  # a gene with this log range between labels has a weight of 0.5
_BACKGROUND = 0.7  # of the mean over labels; subtracted before cosine similarities
_LABEL_MARGIN = 0.05  # a group is tested against every label within this of its highest cosine
_VARIANCE_FLOOR = 0.3  # added to a gene's variance between cells
_NUISANCE_WEIGHT, _NUISANCE_RIDGE = 20.0, 5.0  # for the variation within other labels: by gene, and by direction
_LABEL_EFFECT_SCALE = 3.0  # a label effect of this many standard deviations doubles the variance within the label
_TYPICAL_COSINE = 0.85  # the tolerance shrinks below this cosine, and grows above it
_CORE_MARGIN = 0.1  # a label's core groups have a cosine within this of its highest
_STATE_WEIGHT = 0.5  # of a state's deviation from its label; the rest is noise that k-means fitted
_SCORE_CAP = 4.5  # on the separation in one partition, before partitions are averaged
_SAME_TYPE_DISTANCE = 0.6  # of a group's squared distance to its anchor
_DIMENSION_RANGE, _SPARE_DIMENSIONS, _MAX_SUBGROUPS, _SUBGROUP_DIMENSIONS = (15, 30), 8, 15, 4
# Neighbours and resolution of the communities, and the subgroups of a label per square root of its cell count.
_PARTITION_SETTINGS = ((7, 2.0, 0.6), (10, 2.5, 0.45))


@dataclass(frozen=True)
class _Moments:
    """Groups x genes, of log expression."""

    means: np.ndarray
    variances: np.ndarray  # between cells, shrunk towards that of counting by a prior of two cells
    sizes: np.ndarray  # groups x 1

    @classmethod
    def from_cells(cls, logs: sparse.csr_array, groups: np.ndarray) -> _Moments:
        sizes = np.bincount(groups)[:, None]
        means, squares = (sum_by_group(table, groups).toarray() / sizes for table in (logs, logs.power(2)))
        return cls(means, (np.maximum(squares - means**2, 0) * sizes + means) / (sizes + 1), sizes)

    @cached_property
    def errors(self) -> np.ndarray:
        """The sampling variances of `means`."""
        return self.variances / self.sizes


class NoveltyModel:
    """The reference's cells, in the genes that differ between its labels or are high in some cells of `query`."""

    def __init__(self, reference: Reference, query: InMemoryCounts) -> None:
        assert reference.get_cells is not None
        offset, counts = 1 / compute_log_depth(query.totals), query.counts
        background = np.quantile(reference.types, 0.25, axis=0) + offset
        # The factorial moment estimates a gene's share of the counts in the cells that express it, however few.
        levels = (counts.power(2).sum(0) - counts.sum(0)) / (query.totals @ counts + 30 / offset / DEPTH_FACTOR)
        self.genes = np.union1d(
            np.argsort(-(reference.types.max(0) + offset) / background, kind="stable")[:_REFERENCE_GENE_COUNT],
            np.argsort(-(levels + offset) / background, kind="stable")[:_QUERY_GENE_COUNT],
        )
        cells, self.cell_states = reference.get_cells(self.genes)
        totals = cells.totals / reference.states[:, self.genes].sum(1)[self.cell_states]
        self.shares, self.profiles = _compute_shares(cells.counts, totals), reference.types[:, self.genes]
        self.state_labels = reference.state_types

    def detect_novel_cells(self, batch: InMemoryCounts, rng: np.random.Generator) -> np.ndarray:
        """Return a mask of the cells of `batch`, which has all of the reference's genes, that are of no known type.

        A cell's scores are those of its groups, averaged over several partitions so that no one clustering decides.
        """
        space = _LogSpace(self, compute_log_depth(batch.totals))
        logs = space.compute_logs(_compute_shares(batch.counts[:, self.genes], batch.totals))
        scores = [fit.compute_scores()[:, fit.groups] for fit in _fit_partitions(space, logs, rng)]
        similarity, cosine_deficit, separation = np.mean(scores, 0)
        return (similarity < _MIN_SIMILARITY) | (cosine_deficit > _MAX_COSINE_DEFICIT) | (separation > _MAX_SEPARATION)


def _fit_partitions(space: _LogSpace, logs: sparse.csr_array, rng: np.random.Generator) -> Iterator[_GroupFit]:
    """Graph communities isolate rare types. Subgroups of each label's cells resolve types that share a community."""
    points = space.embed_cells(logs, int(np.clip(np.sqrt(logs.shape[0]) / 2, *_DIMENSION_RANGE)), rng)
    for neighbor_count, resolution, subgroup_factor in _PARTITION_SETTINGS:
        yield (fit := _GroupFit(space, logs, cluster_populations(points, neighbor_count, resolution)))
        labels = fit.labels[fit.groups]
        subgroups = labels * _MAX_SUBGROUPS
        for label in np.unique(labels):
            cells = np.flatnonzero(labels == label)
            if (count := min(round(subgroup_factor * np.sqrt(len(cells))), _MAX_SUBGROUPS)) > 1:
                label_points = normalize_points(space.embed_cells(logs[cells], min(count, _SUBGROUP_DIMENSIONS), rng))
                subgroups[cells] += find_best_partition(label_points, count, rng, n_init=1)[0]
        yield _GroupFit(space, logs, np.unique(subgroups, return_inverse=True)[1])


def _compute_shares(counts: sparse.csr_array, totals: np.ndarray) -> sparse.csr_array:
    return sparse.diags_array(1 / np.maximum(totals, 1e-6)) @ counts


class _LogSpace:
    """The reference in log expression, at the `depth` of one query batch."""

    def __init__(self, model: NoveltyModel, depth: float) -> None:
        highest = model.profiles.max(0)
        self._offsets, self.state_labels = 1 / depth + _AMBIENT_LEVEL * highest, model.state_labels
        logs, cell_labels = self.compute_logs(model.shares), model.state_labels[model.cell_states]
        self.label_cells = [logs[np.flatnonzero(cell_labels == label)] for label in range(len(model.profiles))]
        self.labels = _Moments.from_cells(logs, cell_labels)
        self.state_means = _Moments.from_cells(logs, model.cell_states).means
        # Types differ in genes that differ between the known types, whereas a treatment mostly induces other genes.
        ranges = np.log((highest + self._offsets) / (np.quantile(model.profiles, 0.25, axis=0) + self._offsets))
        self.gene_weights = np.maximum(ranges**4 / (ranges**4 + _HALF_WEIGHT_RANGE**4), _MIN_GENE_WEIGHT)

    def compute_logs(self, shares: sparse.csr_array) -> sparse.csr_array:
        return (shares @ sparse.diags_array(1 / self._offsets)).log1p()

    def embed_cells(self, logs: sparse.csr_array, dimensions: int, rng: np.random.Generator) -> np.ndarray:
        """Return up to `dimensions` principal components of `logs`, with the genes weighted."""
        table = logs.astype(np.float32).toarray()
        table -= table.mean(0)
        table *= np.sqrt((self.gene_weights + 0.2) / (table.std(0) + 0.1))
        basis = rng.standard_normal((table.shape[1], dimensions + _SPARE_DIMENSIONS), np.float32)
        for _ in range(3):  # randomised subspace iteration
            basis = np.linalg.qr(table.T @ (table @ basis))[0]
        vectors, singular_values, _ = np.linalg.svd(table @ basis, full_matrices=False)
        return (vectors * singular_values)[:, :dimensions]


class _GroupFit:
    """The model, fitted to one partition of a batch. `groups` has each cell's group, and `labels` each group's."""

    def __init__(self, space: _LogSpace, logs: sparse.csr_array, groups: np.ndarray) -> None:
        self._space, self.groups, self._moments = space, groups, _Moments.from_cells(logs, groups)
        sizes, self._shift = self._moments.sizes, np.zeros(logs.shape[1])
        for _ in range(2):
            self._state_cosines = self._compute_cosines()
            self.labels = space.state_labels[self._state_cosines.argmax(1)]
            residuals = self._moments.means - space.labels.means[self.labels]
            label_indices = np.unique(self.labels, return_inverse=True)[1]
            label_sizes = sum_by_group(sizes, label_indices)
            label_residuals = sum_by_group(residuals * sizes, label_indices) / label_sizes
            # Each label counts once, and so does zero, so that a query of one type cannot be shifted onto any label.
            self._shift = np.median(np.vstack([label_residuals, np.zeros_like(self._shift)]), 0)
        self._cosine = self._state_cosines.max(1)
        # The retention is the share of a label's exclusive expression that a group has. Unlike the cosine, it ignores
        # the shift, which absorbs part of the difference in a batch of one type.
        exclusive = np.maximum(space.labels.means - compute_max_of_others(space.labels.means), 0)[self.labels]
        retention = ((exclusive + residuals).clip(0, exclusive) * exclusive).sum(1) / ((exclusive**2).sum(1) + 1e-30)
        # A pure group has a low cosine to a label whose cells are impure, but retains all of its markers.
        self._adjusted_cosine = np.maximum(self._cosine, retention**3)
        is_same_label = self.labels[:, None] == self.labels
        self._best_cosine, self._best_retention = (
            np.where(is_same_label, values, 0).max(1) for values in (self._cosine, retention)
        )
        self._residuals, self._deviations = residuals - self._shift, residuals - label_residuals[label_indices]
        self._label_shares = (sizes / label_sizes[label_indices])[:, 0]

    def _compute_cosines(self) -> np.ndarray:
        """Return groups x states of weighted cosines, corrected for the groups' sampling noise."""
        weights, background = self._space.gene_weights, _BACKGROUND * self._space.labels.means.mean(0)
        groups, states = self._moments.means - self._shift - background, self._space.state_means - background
        squared_norms = groups**2 @ weights
        squared_norms = np.maximum(squared_norms - self._moments.errors @ weights, squared_norms / 5)
        return groups * weights @ states.T / np.sqrt(np.outer(squared_norms, states**2 @ weights) + 1e-30)

    def compute_scores(self) -> np.ndarray:
        """Return 3 x groups: the similarity to the label, the cosine deficit, and the separation."""
        similarity = self._cosine + _RETENTION_WEIGHT * self._best_retention
        cosine_deficit = np.median(self._best_cosine[self.groups]) - self._adjusted_cosine
        return np.array([similarity, cosine_deficit, self._compute_separations()])

    def _compute_separations(self) -> np.ndarray:
        """Return each group's minimum separation from the anchor of a label that it is similar to."""
        space, means, errors = self._space, self._moments.means, self._moments.errors
        precisions = space.gene_weights / (_VARIANCE_FLOOR + space.labels.variances)
        separations, anchors = np.full(len(means), np.inf), np.zeros(len(means), np.intp)
        for label in np.unique(self.labels):
            residuals, in_label = means - space.labels.means[label] - self._shift, self.labels == label
            states = np.flatnonzero(space.state_labels == label)
            cosines = self._state_cosines[:, states].max(1)
            tested = np.flatnonzero(cosines >= self._cosine - _LABEL_MARGIN)
            cosines = np.where(in_label, self._adjusted_cosine, cosines)[tested]
            candidates = tested[cosines >= cosines.max() - _CORE_MARGIN]
            anchors[in_label] = anchor = candidates[(residuals[candidates] ** 2 @ precisions[label]).argmin()]
            # In each gene, a group may lie anywhere between the levels of the label, the anchor and its nearest state.
            nearest_states = states[self._state_cosines[np.ix_(tested, states)].argmax(1)]
            state_offsets = _STATE_WEIGHT * (space.state_means[nearest_states] - space.labels.means[label])
            lower = np.minimum(state_offsets, np.minimum(residuals[anchor], 0))
            upper = np.maximum(state_offsets, np.maximum(residuals[anchor], 0))
            excess = residuals[tested] - residuals[tested].clip(lower, upper)
            # A residual that other labels share (a treatment, a donor, cell quality) is no sign of another type. Only
            # their core groups count: a novel type that is split between two labels would otherwise cancel itself.
            is_control = ~in_label & (self._cosine >= self._best_cosine - _CORE_MARGIN)
            nuisance, other_errors = self._residuals[is_control], errors[is_control]
            gram = nuisance * precisions[label] @ nuisance.T
            gram += np.diag(_NUISANCE_RIDGE * other_errors @ precisions[label] + 1)
            excess -= np.linalg.solve(gram, nuisance * precisions[label] @ excess.T).T @ nuisance
            shares = self._label_shares[is_control]
            variances = np.maximum(shares @ (self._deviations[is_control] ** 2 - other_errors), 0)
            variances /= shares @ (1 - shares) + 0.5

            distances = self._compute_distances(label, tested, excess, errors[anchor], variances)
            label_effect = self._compute_distances(
                label, np.array([anchor]), residuals[[anchor]], space.labels.errors[label], variances
            )
            separations[tested] = np.minimum(
                separations[tested], distances / np.hypot(1, label_effect / _LABEL_EFFECT_SCALE)
            )
        separations *= np.exp(_TYPICAL_COSINE - np.minimum(self._cosine, 1))

        # A group that is much nearer to a separated group than to its anchor is of the separated group's type.
        weights = precisions[self.labels]
        distances = ((means**2 - errors) * weights).sum(1, keepdims=True)
        distances = distances - 2 * (means * weights) @ means.T + weights @ (means**2 - errors).T
        indices = np.arange(len(means))
        is_near = distances < _SAME_TYPE_DISTANCE * distances[indices, anchors, None]
        is_near &= (anchors[:, None] == anchors) & (anchors != indices)[:, None]
        return np.maximum(separations, (is_near * separations).max(1)).clip(0, _SCORE_CAP)

    def _compute_distances(
        self, label: int, groups: np.ndarray, differences: np.ndarray, base_errors: np.ndarray, nuisance: np.ndarray
    ) -> np.ndarray:
        """Return the length of each row of `differences`, in standard deviations of single cells along its direction.

        The rows belong to `groups`, and are measured from a mean whose sampling variances are `base_errors`.
        `nuisance` is each gene's variance between the core groups of labels other than `label`.
        """
        variances, errors = self._moments.variances[groups], self._moments.errors[groups] + base_errors
        cell_variances = (self._space.labels.variances[label] + variances) / 2
        weights = self._space.gene_weights / (_VARIANCE_FLOOR + cell_variances + _NUISANCE_WEIGHT * nuisance)
        directions = weights * (differences - differences.clip(-np.sqrt(errors), np.sqrt(errors)))
        # Stein's correction for fitting a direction to the same noise, doubled since the clustering fitted it too.
        lengths = (directions * differences - 2 * weights * errors * (directions != 0)).sum(1)
        spread = (self._space.label_cells[label] @ directions.T).var(0) + (directions**2 * variances).sum(1)
        return np.maximum(lengths, 0) / np.sqrt(spread / 2 + 1e-6)
