"""Marker genes of each state: upregulated both in its profile and in its member cells."""

from dataclasses import dataclass

import numpy as np
from scipy.special import gammaincc

from exprmix.backends.parameters import ModelParameters, compute_weights_and_depths
from exprmix.counts.in_memory import InMemoryCounts
from exprmix.counts.sampling import CountSummary
from exprmix.model.cell_step import solve_loadings
from exprmix.states.merging import WEIGHT_SMOOTHING, split_genes

DEFAULT_FOLD_CHANGE = 1.5
_MIN_MEMBERS = 5
_MIN_DETECTION_RATE = 0.1  # among a state's members
_MIN_RELATIVE_LEVEL = 0.5  # of the gene's level in its highest state


def rank_markers(
    summary: CountSummary, profiles: np.ndarray, weights: np.ndarray, dominant: np.ndarray
) -> list[np.ndarray]:
    """Return each state's concordant genes, strongest first. `weights` and `dominant` are those of all cells."""
    weights = weights[summary.sampled_indices] * (dominant[summary.sampled_indices, None] >= 0)
    statistics = MarkerStatistics.from_counts(summary.counts, profiles, weights, DEFAULT_FOLD_CHANGE)
    orders = np.argsort(-statistics.ranking_scores, axis=1, kind="stable")
    return [order[mask[order]] for order, mask in zip(orders, statistics.is_concordant, strict=True)]


@dataclass
class MarkerStatistics:
    """Each field is states x genes."""

    log_fold_change: np.ndarray  # of the profile over the other profiles' mean
    standard_error: np.ndarray
    detection_rates: np.ndarray  # with a first axis of (members, other cells)
    is_concordant: np.ndarray  # whether the gene is upregulated in both the profile and the members
    ranking_scores: np.ndarray

    @classmethod
    def from_counts(
        cls, cells: InMemoryCounts, profiles: np.ndarray, weights: np.ndarray, fold_change: float
    ) -> MarkerStatistics:
        """`weights` (cells x states) are zero for an excluded cell."""
        members, scales = _select_members(weights, _count_members(weights)), cells.depth_scales * weights.any(1)
        contrast = _Contrast.from_counts(cells, members, scales)
        sizes, means = contrast.sizes, contrast.means
        rates = _sum_by_membership(cells, members, scales, np.sign) / sizes
        counts = cells.totals @ weights.astype(np.float64) + 1
        other_counts = np.maximum(counts.sum() - counts, 1)[:, None]
        others = (counts @ profiles - counts[:, None] * profiles).clip(0) / other_counts
        # Pseudo-counts keep the fold change of a rare gene finite.
        log_change = np.log((profiles + 2 / counts[:, None]) / (others + 2 / counts[:, None]))
        inside, outside = means + 1 / sizes[0]
        variances = (contrast.squares - means**2).clip(0) / sizes + 1 / sizes**2
        error = np.sqrt(variances[0] / inside**2 + variances[1] / outside**2)
        is_concordant = (log_change > np.log(fold_change)) & (profiles >= _MIN_RELATIVE_LEVEL * profiles.max(0))
        is_concordant &= (rates[0] >= _MIN_DETECTION_RATE) & (means[0] >= fold_change * means[1])
        # A useful marker is specific with confidence, and abundant enough to be detected in a cell.
        lower_bound = np.minimum(log_change, np.log(inside / outside) - 2 * error)
        abundance = np.sqrt(np.log1p(means[0]) * profiles / (profiles.max(0) + 1e-30))
        scores = np.where(lower_bound > 0, lower_bound * abundance, lower_bound)
        return cls(log_change * (len(profiles) > 1), error, rates, is_concordant & (len(profiles) > 1), scores)


def compute_marker_pvalues(
    cells: InMemoryCounts, model: ModelParameters, fitted_genes: np.ndarray, weights: np.ndarray, fold_change: float
) -> np.ndarray:
    """Return states x genes. A fitted gene is tested on members that the other half of `fitted_genes` selects."""
    fold_change **= 0.5  # members are only partly one state, and half of the genes selects them less accurately
    is_included, sizes = weights.sum(1) > 0, _count_members(weights)
    scales = cells.depth_scales * is_included
    pvalues = _Contrast.from_counts(cells, _select_members(weights, sizes), scales).compute_pvalues(fold_change)
    halves = [fitted_genes[half] for half in split_genes(model.profiles[:, fitted_genes])]
    for selecting, tested in (halves, halves[::-1]) if all(map(len, halves)) else ():
        half = model.select_genes(selecting)
        loadings = solve_loadings(cells.select_genes(selecting), half.normalize_profiles(), WEIGHT_SMOOTHING)
        half_weights = compute_weights_and_depths(loadings / half.profiles.sum(1), model, cells.batch)[0]
        members = _select_members(half_weights * is_included[:, None], sizes)
        contrast = _Contrast.from_counts(cells.select_genes(tested), members, scales)
        pvalues[:, tested] = contrast.compute_pvalues(fold_change)
    return pvalues


def _count_members(weights: np.ndarray) -> np.ndarray:
    """Return each state's summed weight, capped at the effective number of cells under its squared weights."""
    squares = np.square(weights, dtype=np.float64)
    return np.minimum(weights.sum(0), squares.sum(0) ** 2 / (np.square(squares).sum(0) + 1e-300))


def _select_members(weights: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return a cells x states mask of the `sizes` cells with the highest weight of each state."""
    ranks = np.argsort(np.argsort(-weights, axis=0, kind="stable"), axis=0)
    return ranks < np.maximum(sizes.round(), _MIN_MEMBERS)


@dataclass
class _Contrast:
    """Moments of depth-normalised counts: (members, other cells) x states x genes."""

    sizes: np.ndarray
    means: np.ndarray
    squares: np.ndarray  # mean squares

    @classmethod
    def from_counts(cls, cells: InMemoryCounts, members: np.ndarray, scales: np.ndarray) -> _Contrast:
        sizes = _stack_complement(members.sum(0)[:, None], int((scales > 0).sum())).clip(1)
        return cls(sizes, *(_sum_by_membership(cells, members, scales, f) / sizes for f in (np.positive, np.square)))

    def compute_pvalues(self, fold_change: float) -> np.ndarray:
        """Return the chance that as many random cells reach the members' sum, once that is divided by `fold_change`.

        A gamma tail approximates the permutations. It keeps their skew, so that one high cell is not significant.
        """
        fractions, scales = self.sizes / self.sizes.sum(0), np.array([1 / fold_change, 1])[:, None, None]
        mean, observed = (fractions * scales * self.means).sum(0), self.means[0] / fold_change
        variance = ((fractions * scales**2 * self.squares).sum(0) - mean**2) * fractions[1] / self.sizes[0]
        pvalues, is_higher = np.ones_like(mean), (observed > mean) & (variance > 0)
        rate = mean[is_higher] / variance[is_higher]
        pvalues[is_higher] = gammaincc(mean[is_higher] * rate, observed[is_higher] * rate)
        return pvalues


def _sum_by_membership(cells: InMemoryCounts, members: np.ndarray, scales: np.ndarray, func: np.ufunc) -> np.ndarray:
    sums = cells.pool_cells(np.column_stack([members, np.ones(len(members))]), scales, func)
    return _stack_complement(sums[:-1], sums[-1])


def _stack_complement(values: np.ndarray, total: np.ndarray | int) -> np.ndarray:
    return np.array([values, np.maximum(total - values, 0)], np.float64)
