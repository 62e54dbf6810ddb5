"""The profiles and RNA contents of a reference's cell types, from labelled cells, a model or a table."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from scipy import sparse

from exprmix._core.messages import InputError
from exprmix.backends.parameters import ModelParameters, simulate_counts
from exprmix.cluster.kmeans import find_best_partition
from exprmix.counts.in_memory import InMemoryCounts
from exprmix.counts.pooling import average_by_group, build_membership_matrix, sum_by_group
from exprmix.counts.sampling import sample_by_group, scan_counts
from exprmix.counts.sources import StreamedCounts
from exprmix.counts.validation import validate_counts
from exprmix.states.initialization import compute_principal_components

MAX_TYPES, MIN_TYPE_CELLS, STATES_PER_TYPE = 200, 3, 3
_MAX_CELLS, _MAX_EXEMPLARS = 20_000, 300  # in total; for each type
_CELLS_PER_STATE, _SPLITTING_DIMENSIONS, _INFORMATIVE_GENE_COUNT = 20, 20, 1000
_TYPE_PRIOR, _STATE_PRIOR = 0.1, 2.0  # pseudocounts per gene: from the mean type, and from the state's type
_DEFAULT_DISPERSION = 0.3


@dataclass(frozen=True)
class Reference:
    """Cell types, each with one or more states. A profile sums to 1 over the shared genes."""

    types: np.ndarray  # types x genes
    states: np.ndarray  # states x genes
    state_types: np.ndarray  # each state's type
    rna: np.ndarray  # the counts of a type's mean cell
    cell_variance: np.ndarray  # of a cell's RNA, relative to its type's
    rna_variance: np.ndarray  # of the log of `rna`, from sampling cells and donors
    dispersion: np.ndarray  # of each gene, among the cells of a state
    gene_variance: np.ndarray  # of each gene's log level in its highest type, from sampling cells and donors
    # Given gene indices, returns sampled or simulated cells in those genes, and each cell's state.
    get_cells: Callable[[np.ndarray], tuple[InMemoryCounts, np.ndarray]] | None = None

    @property
    def membership(self) -> np.ndarray:
        """States x types."""
        return np.eye(len(self.types))[self.state_types]

    @cached_property
    def informative_genes(self) -> np.ndarray:
        return _select_informative_genes(self.types, float(np.median(self.rna)))

    def collapse_states(self) -> Reference:
        """Return the reference with one state for each type."""
        return replace(self, states=self.types, state_types=np.arange(len(self.types)), get_cells=None)

    @classmethod
    def from_cells(
        cls,
        cells: StreamedCounts,
        labels: np.ndarray,
        donors: np.ndarray | None,
        n_states: int,
        rng: np.random.Generator,
    ) -> Reference:
        """Return the types of `labels`, in which -1 is unlabelled, split into about `n_states` states in total."""
        n_types = labels.max() + 1
        summary = scan_counts(
            cells.label_progress("Reading the reference"), sample_by_group(labels, _MAX_CELLS // n_types)
        )
        sampled, labels, counts = summary.counts, labels[summary.sampled_indices], summary.counts.counts
        totals, pooled = summary.totals[summary.sampled_indices].astype(float), sum_by_group(counts, labels).toarray()
        if len(pooled) < n_types or not pooled.any(1).all():
            raise InputError("all the cells of one label lack counts in the shared genes. Leave that label out.")
        types = _shrink_profiles(pooled, (_normalize_rows(pooled).mean(0) + 0.3 / pooled.sum()), _TYPE_PRIOR)
        cell_states, state_types = labels, np.arange(n_types)
        if n_states > 1:
            informative = sampled.select_genes(_select_informative_genes(types, np.median(totals)))
            points = compute_principal_components(informative, _SPLITTING_DIMENSIONS, rng)[0]
            cell_states, state_types = _split_types(points, labels, n_states, rng)
        states = _shrink_profiles(sum_by_group(counts, cell_states).toarray(), types[state_types], _STATE_PRIOR)

        squared_means = np.bincount(cell_states, totals**2) @ states**2
        excess = counts.power(2).sum(0) - pooled.sum(0) - squared_means
        dispersion = np.clip((excess + 3 * _DEFAULT_DISPERSION) / (squared_means + 3), 0.02, 5)
        rna, cell_variance = _compute_rna_moments(totals, labels)
        gene_variance, rna_variance = 1 / (pooled.max(0) + 0.5), cell_variance / np.bincount(labels)
        if donors is not None:
            donor_variances = _compute_donor_variances(counts, labels, donors[summary.sampled_indices], types)
            gene_variance, rna_variance = gene_variance + donor_variances[0], rna_variance + donor_variances[1]
        return cls(
            types, states, state_types, rna, cell_variance, rna_variance, dispersion, gene_variance,
            lambda genes: (sampled.select_genes(genes), cell_states),
        )  # fmt: skip

    @classmethod
    def from_model(
        cls, model: ModelParameters, exemplars: Exemplars, n_states: int, rng: np.random.Generator
    ) -> Reference:
        """Return the types of `exemplars`. `model` may lack genes, so its profiles need not sum to 1."""
        labels, sizes = exemplars.labels, model.profiles.sum(1)
        loadings = exemplars.weights * exemplars.totals[:, None]
        cell_states, state_types = _split_types(np.sqrt(exemplars.weights), labels, n_states, rng)
        types, states = (
            _floor_profiles(sum_by_group(loadings, groups) @ model.profiles) for groups in (labels, cell_states)
        )
        rna, cell_variance = _compute_rna_moments(loadings @ sizes, labels)
        return cls(
            types, states, state_types, rna, cell_variance, cell_variance / np.bincount(labels),
            model.dispersion, np.zeros(types.shape[1]), partial(_simulate_cells, model, loadings, cell_states, rng),
        )  # fmt: skip

    @classmethod
    def from_table(cls, levels: np.ndarray) -> Reference:
        """Return the types of `levels`: types x genes, each row on the scale of one cell."""
        (n_types, n_genes), types, rna = levels.shape, _floor_profiles(levels), levels.sum(1)
        zeros, dispersion = np.zeros(n_types), np.full(n_genes, _DEFAULT_DISPERSION)
        return cls(types, types, np.arange(n_types), rna, zeros, zeros, dispersion, np.zeros(n_genes))


@dataclass(frozen=True)
class Exemplars:
    """The labels, state weights and totals of sampled cells. A saved model stores these in place of counts."""

    labels: np.ndarray
    weights: np.ndarray
    totals: np.ndarray

    @classmethod
    def from_cells(cls, labels: np.ndarray, weights: np.ndarray, totals: np.ndarray) -> Exemplars:
        indices = np.sort(sample_by_group(labels, _MAX_EXEMPLARS))
        return cls(labels[indices], weights[indices], totals[indices])

    @classmethod
    def from_pure_states(cls, n_states: int) -> Exemplars:
        """Return pure cells of a typical depth, with one type for each state, for a model without exemplars."""
        labels = np.arange(n_states).repeat(_MAX_EXEMPLARS // 3)
        return cls(labels, np.eye(n_states)[labels], np.full(len(labels), 2000.0))


def compute_max_of_others(profiles: np.ndarray) -> np.ndarray:
    """Return, for each profile and gene, the gene's maximum over the other `profiles`."""
    ranked = np.partition(profiles, -2, axis=0)
    return np.where(profiles == ranked[-1], ranked[-2], ranked[-1])


def select_distinctive_genes(profiles: np.ndarray, count: int, totals: np.ndarray | float = np.inf) -> np.ndarray:
    """Return profiles x `count` of gene indices, for display: abundant, and higher than in any other profile.

    `totals` are the total counts from which `profiles` were estimated.
    """
    lower_bounds = profiles - 2 * np.sqrt(profiles / np.reshape(totals, (-1, 1)))
    floor = 5 / profiles.shape[1]
    fold_changes = (lower_bounds + floor) / (compute_max_of_others(profiles) + floor)
    return np.argsort(-fold_changes, axis=1, kind="stable")[:, :count]


def _select_informative_genes(types: np.ndarray, depth: float) -> np.ndarray:
    """Return sorted gene indices: each type in turn adds its most enriched, relative to the noise at `depth`."""
    roots = np.sqrt(types)
    enrichment = (roots - roots.mean(0)) / np.sqrt(1 + 2 * _DEFAULT_DISPERSION * depth * types)
    interleaved = np.argsort(-enrichment, axis=1, kind="stable")[:, :_INFORMATIVE_GENE_COUNT].T.ravel()
    return np.sort(interleaved[np.sort(np.unique(interleaved, return_index=True)[1])[:_INFORMATIVE_GENE_COUNT]])


def _normalize_rows(table: np.ndarray) -> np.ndarray:
    return table / (table.sum(-1, keepdims=True) + 1e-30)


def _floor_profiles(levels: np.ndarray) -> np.ndarray:
    return _normalize_rows(_normalize_rows(levels) + 1e-4 / levels.shape[1])


def _shrink_profiles(pooled: np.ndarray, prior: np.ndarray, counts_per_gene: float) -> np.ndarray:
    return _normalize_rows(pooled + counts_per_gene * pooled.shape[1] * prior)


def _split_types(
    points: np.ndarray, labels: np.ndarray, n_states: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return each cell's state and each state's type, by k-means. Larger types get more states, and each at least 1."""
    subgroups, sizes = np.zeros(len(labels), np.intp), np.bincount(labels)
    state_counts = np.minimum(sizes // _CELLS_PER_STATE, n_states * _normalize_rows(np.sqrt(sizes))).astype(int)
    for label in np.flatnonzero(state_counts >= 2):
        in_type = labels == label
        subgroups[in_type] = find_best_partition(points[in_type], int(state_counts[label]), rng, n_init=1)[0]
    states, cell_states = np.unique(labels * n_states + subgroups, return_inverse=True)
    return cell_states, states // n_states


def _compute_rna_moments(totals: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean of `totals` for each label, and their squared coefficient of variation."""
    rna, mean_square = average_by_group(np.column_stack([totals, totals**2]) + 1e-9, labels).T
    return rna, np.maximum(mean_square / rna**2 - 1, 0)


def _compute_donor_variances(
    counts: sparse.csr_array, labels: np.ndarray, donors: np.ndarray, types: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the relative variance between donors, less the Poisson variance: of each gene, and of each type's RNA."""
    n_donors, highest = donors.max() + 1, types.argmax(0)
    donor_gene_variance, sizes, rna = np.zeros(counts.shape[1]), np.zeros((len(types), n_donors)), []
    for label, profile in enumerate(types):
        membership = build_membership_matrix(n_donors, np.where(labels == label, donors, -1))
        pooled, sizes[label], is_highest = (membership @ counts).toarray(), membership.sum(1), highest == label
        expected = np.outer(pooled.sum(1), profile[is_highest])
        excess = np.square(pooled[:, is_highest] - expected).sum(0) - expected.sum(0)
        donor_gene_variance[is_highest] = np.clip(excess / (np.square(expected).sum(0) + 1), 0, 2)
        rna.append(np.log((pooled.sum(1) + 1) / np.maximum(sizes[label], 1)))
    # A donor's sequencing depth scales all its types equally, and changes no fraction.
    weights, logs = sizes / (sizes + 10), np.array(rna)
    for axis in (1, 0, 1):
        logs = logs - (weights * logs).sum(axis, keepdims=True) / (weights.sum(axis, keepdims=True) + 1e-9)
    return donor_gene_variance, (weights * logs**2).sum(1) / weights.sum(1)


def _simulate_cells(
    model: ModelParameters, loadings: np.ndarray, cell_states: np.ndarray, rng: np.random.Generator, genes: np.ndarray
) -> tuple[InMemoryCounts, np.ndarray]:
    counts = simulate_counts(loadings @ model.profiles[:, genes], 1 / np.maximum(model.dispersion[genes], 1e-6), rng)
    return InMemoryCounts(validate_counts(counts)), cell_states
