"""Turns fixed profiles, labelled cells and marker lists into initial profiles and priors for the first states."""

from dataclasses import dataclass, field, replace

import numpy as np
from scipy.optimize import linear_sum_assignment

from exprmix._core.messages import InputError, format_names
from exprmix.backends.parameters import ModelParameters
from exprmix.counts.in_memory import InMemoryCounts
from exprmix.model.cell_step import PSEUDO_COUNT, solve_loadings
from exprmix.states.initialization import LABEL_WEIGHT, estimate_batch_factors, estimate_profiles

_LABEL_STRENGTH = 2.0  # the prior of a labelled state, as a multiple of its cells' counts
_MAX_MARKER_CELLS = 300


@dataclass(frozen=True)
class Supervision:
    """The user's description of some states. Their order is that of the fields."""

    fixed_profiles: dict[str, np.ndarray] = field(default_factory=dict)  # profiles, with NaN for a missing gene
    label_names: list[str] = field(default_factory=list)
    labels: np.ndarray = field(default_factory=lambda: np.empty(0, np.intp))  # per cell; -1 is unlabelled
    markers: dict[str, np.ndarray] = field(default_factory=dict)  # gene indices

    @property
    def names(self) -> list[str]:
        return [*self.fixed_profiles, *self.label_names, *self.markers]

    @property
    def marker_genes(self) -> np.ndarray:
        return np.concatenate([np.empty(0, np.intp), *self.markers.values()])

    def filter_genes(self, genes: np.ndarray) -> np.ndarray:
        """Return those of the indices `genes` that every fixed profile has."""
        return genes[~np.isnan(np.sum([*self.fixed_profiles.values()], 0)[genes])] if self.fixed_profiles else genes

    def build_constraints(
        self, cells: InMemoryCounts, cell_indices: np.ndarray, genes: np.ndarray, n_states: int
    ) -> StateConstraints:
        """Return the constraints for `cells`, which holds the rows `cell_indices` and columns `genes` of the data."""
        fixed = (
            ModelParameters.from_profiles(profile[None, genes], genes * 0) for profile in self.fixed_profiles.values()
        )
        constraints = StateConstraints(StateConstraint(model.profiles[0], np.inf) for model in fixed)
        if self.label_names:
            labels = self.labels[cell_indices]
            for label, (profile, total) in enumerate(_pool_labels(cells, labels, len(self.label_names))):
                constraints.append(StateConstraint(profile, _LABEL_STRENGTH * total, np.flatnonzero(labels == label)))
        marker_lists = [np.flatnonzero(np.isin(genes, markers)) for markers in self.markers.values()]
        if unexpressed := [name for name, markers in zip(self.markers, marker_lists, strict=True) if not len(markers)]:
            names = format_names(unexpressed)
            raise InputError(f"No cell expresses any marker of {names}. Leave that out, or list other genes.")
        if marker_lists:
            labels = _label_by_markers(cells, marker_lists, n_states)
            constraints += [StateConstraint(*pair) for pair in _pool_labels(cells, labels, len(marker_lists))]
        return constraints

    def restore_fixed_profiles(self, model: ModelParameters, genes: np.ndarray) -> ModelParameters:
        """Return `model` with the given values of the fixed profiles outside the fitted `genes` too."""
        profiles = model.profiles.copy()
        unfitted = np.setdiff1d(self.filter_genes(np.arange(len(model.dispersion))), genes)
        for row, profile in zip(profiles, self.fixed_profiles.values(), strict=False):
            row[unfitted] = profile[unfitted] / profile[genes].sum()
        return replace(model, profiles=profiles)


def _pool_labels(cells: InMemoryCounts, labels: np.ndarray, n_labels: int) -> list[tuple[np.ndarray, float]]:
    """Return each label's pooled profile and total count."""
    members = labels[:, None] == np.arange(n_labels)
    profiles = estimate_profiles(cells, members, estimate_batch_factors(cells))
    return list(zip(profiles, cells.totals @ members, strict=True))


def _label_by_markers(cells: InMemoryCounts, marker_lists: list[np.ndarray], n_states: int) -> np.ndarray:
    """Return the index of a list for the cells that score highest on its genes, and -1 for all other cells."""
    scores = np.column_stack([_score_markers(cells.select_genes(genes), cells.depth_scales) for genes in marker_lists])
    labels, max_cells = np.full(cells.n_cells, -1), int(np.clip(cells.n_cells // (5 * n_states), 1, _MAX_MARKER_CELLS))
    for index, score in enumerate(scores.T):
        best = np.argsort(np.where(scores.argmax(1) == index, -score, np.inf), kind="stable")[:max_cells]
        labels[best[score[best] >= np.median(score[best[:5]]) / 2]] = index  # a rare state has fewer than max_cells
    return labels


def _score_markers(markers: InMemoryCounts, scales: np.ndarray) -> np.ndarray:
    """Return each cell's mean, over the genes of `markers`, of the standardised log(1 + counts x `scales`)."""
    uniform = np.full((markers.n_cells, 1), 1 / markers.n_cells)
    means, squares = (markers.pool_cells(uniform, scales, f)[0] for f in (np.log1p, lambda x: np.log1p(x) ** 2))
    weights = 1 / (np.sqrt(np.maximum(squares - means**2, 0)) + 0.05) / markers.n_genes
    sums = markers.stack_results(
        lambda chunk, part: chunk.transform_counts(part, np.log1p).multiply_matrix(weights[:, None]),
        markers.split_by_chunk(scales),
    )
    return sums[:, 0] - means @ weights


@dataclass(frozen=True)
class StateConstraint:
    profile: np.ndarray  # sums to 1
    strength: float  # of the prior, in counts; infinite for a fixed profile
    pure_cells: np.ndarray | None = None  # indices of training cells that are, on average, this state alone


class StateConstraints(list[StateConstraint]):
    """One constraint for each of the first states of a model."""

    def get_anchored_mask(self, n_states: int) -> np.ndarray:
        """Return, per state, whether a fixed profile or labelled cells determine its vertex of the simplex."""
        is_anchored = [np.isinf(constraint.strength) or constraint.pure_cells is not None for constraint in self]
        return np.array(is_anchored + [False] * (n_states - len(self)))

    def compute_pseudo_counts(self, n_states: int) -> np.ndarray | float:
        """Return the prior on the profiles: one number, or states x genes with zeros for a fixed profile."""
        if not self:
            return PSEUDO_COUNT
        table = np.full((n_states, len(self[0].profile)), PSEUDO_COUNT)
        for row, constraint in zip(table, self, strict=False):
            row[:] = 0 if np.isinf(constraint.strength) else row + constraint.strength * constraint.profile
        return table

    def insert_profiles(self, cells: InMemoryCounts, model: ModelParameters) -> tuple[ModelParameters, np.ndarray]:
        """Return an initial model and loadings in which each constraint replaces the most similar state of `model`."""
        profiles = np.array([constraint.profile for constraint in self])
        _, replaced = linear_sum_assignment(np.sqrt(profiles) @ np.sqrt(model.profiles).T, maximize=True)
        model = replace(model, profiles=np.vstack([profiles, np.delete(model.profiles, replaced, 0)]))
        loadings = solve_loadings(cells, model)
        return model, LABEL_WEIGHT * loadings + (1 - LABEL_WEIGHT) * loadings.mean(1, keepdims=True)

    def anchor_labelled_states(self, model: ModelParameters, loadings: np.ndarray) -> ModelParameters:
        """Return `model` with each labelled state at its cells' mean fitted profile, which is free of their noise."""
        mixing = np.eye(model.n_states)
        for row, constraint in zip(mixing, self, strict=False):
            if constraint.pure_cells is not None and (labelled := loadings[constraint.pure_cells]).any():
                labelled = labelled[labelled.any(1)]
                row[:] = (labelled / labelled.sum(1, keepdims=True)).mean(0)
        if np.array_equal(mixing, np.eye(model.n_states)):
            return model
        return replace(model, profiles=mixing @ model.profiles).normalize_profiles()
