"""Decides which states to merge, and merges them: those that fail the split-half test, and batch duplicates."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from scipy.linalg import eigh
from scipy.optimize import nnls
from scipy.spatial.distance import pdist, squareform

from exprmix.backends.parameters import ModelParameters, compute_weights_and_depths
from exprmix.backends.protocol import CountChunk
from exprmix.counts.in_memory import InMemoryCounts
from exprmix.counts.sources import get_learnable_batch_mask
from exprmix.model.cell_step import UnconstrainedShares, solve_chunk_loadings, solve_loadings
from exprmix.model.gene_step import Priors
from exprmix.model.solver import Solution, StoppingRule, run_solver

WEIGHT_SMOOTHING = 0.3  # pseudo-counts per state
_GENE_SMOOTHING = 0.5  # pseudo-counts per gene, so that held-out cells may have a gene that the training cells lack
_MIN_Z = 3.0
_MIN_CORRELATION = 0.03  # replaces a correlation that is zero or negative by chance
_MAX_MERGE_CANDIDATES = 3
_MAX_DUPLICATE_DISTANCE = 0.75  # as a fraction of the median distance between states
_MAX_DUPLICATE_PRESENCE = 0.5  # a duplicate's squared weight in the other's batches, over its mean across batches


def split_genes(profiles: np.ndarray) -> list[np.ndarray]:
    """Return the indices of two halves of the genes that are about equally informative of every state."""
    information = profiles * np.log(profiles / (profiles.mean(0) + 1e-30) + 1e-30)
    order = np.lexsort((-information.max(0), information.argmax(0)))
    is_first = np.isin(np.arange(len(order)) % 4, (0, 3))
    return [np.sort(order[is_first]), np.sort(order[~is_first])]


def _estimate_free_shares(model: ModelParameters, sizes: np.ndarray, chunk: CountChunk) -> np.ndarray:
    return UnconstrainedShares.from_chunk(
        chunk, model, solve_chunk_loadings(chunk, model, WEIGHT_SMOOTHING), sizes
    ).shares


@dataclass(frozen=True)
class SplitHalfTest:
    """Tests whether two halves of the genes give correlated shares in held-out cells.

    The halves' noise is independent, so they correlate along a direction only if cells differ along it. K states are
    supported if K directions are. Unlike a likelihood comparison, this needs no true dispersion, and an excess state
    gains nothing by smoothing.
    """

    shares: np.ndarray  # halves x cells x states; may be negative

    @classmethod
    def from_counts(cls, held_out: InMemoryCounts, model: ModelParameters, loadings: np.ndarray) -> SplitHalfTest:
        """`loadings` are those of the training cells."""
        counts = loadings.sum(0, dtype=np.float64)[:, None] * model.profiles + _GENE_SMOOTHING
        model, shares = replace(model, profiles=counts).normalize_profiles(), []
        for genes in split_genes(model.profiles):
            half = model.select_genes(genes)
            task = partial(_estimate_free_shares, half.normalize_profiles(), 1 / half.profiles.sum(1))
            shares.append(held_out.select_genes(genes).stack_results(task))
        depths = held_out.totals[:, None]
        return cls(np.array(shares, np.float64) * np.sqrt(depths / (depths + np.median(depths))))  # weighted by depth

    @property
    def weights(self) -> np.ndarray:
        """Approximate positive weights (cells x states), to initialise a fit."""
        shares = self.shares.sum(0).clip(0)
        shares += 0.1 * shares.mean(1, keepdims=True) + 1e-12
        return shares / shares.sum(1, keepdims=True)

    @cached_property
    def directions(self) -> tuple[np.ndarray, np.ndarray]:
        """The correlation between the halves along each of K directions, and those directions as columns."""
        first, second = self.shares
        cross, total = first.T @ second, first.T @ first + second.T @ second
        return eigh(cross + cross.T, total + 1e-9 * (1 + np.trace(total)) * np.eye(len(total)))

    @cached_property
    def z_scores(self) -> np.ndarray:
        """Per direction. Each cell's variance is estimated from the difference of its halves, which is pure noise.

        Among few cells a chance correlation also shrinks that difference, so Fisher's z is an upper bound.
        """
        correlations, directions = self.directions
        first, second = self.shares @ directions
        z_scores = (first * second).sum(0) / np.sqrt(np.square(np.square(first - second)).sum(0) / 12 + 1e-30)
        fisher = np.arctanh(np.clip(correlations, 0, 1 - 1e-12)) * np.sqrt(max(len(first) - 2, 0))
        return np.minimum(z_scores, fisher)

    @property
    def log_support(self) -> float:
        """The sum of log(z / _MIN_Z) over the supported directions.

        On this scale, halving the z of a rare type costs as much as halving that of a common one. The number of
        supported directions is too coarse: it is unchanged when a merge dilutes a rare type from z = 20 to z = 5.
        """
        return float(np.log(np.maximum(self.z_scores / _MIN_Z, 1)).sum())

    def count_unsupported(self, n_constrained: int = 0) -> int:
        """Return the number of unsupported states, excluding any among the first `n_constrained`."""
        count = np.count_nonzero(self.z_scores < _MIN_Z)
        if n_constrained:
            count -= np.count_nonzero(SplitHalfTest(self.shares[..., :n_constrained]).z_scores < _MIN_Z)
        return int(np.clip(count, 0, len(self.z_scores) - max(n_constrained, 1)))


@dataclass
class Candidates:
    """The states under test, with the loadings of the training cells."""

    model: ModelParameters
    loadings: np.ndarray
    test: SplitHalfTest
    ids: np.ndarray  # each state's index in the first proposal
    nearest_mixtures: tuple[np.ndarray, np.ndarray] | None = None  # each state's `_find_nearest_mixture`, if cached

    def remove_states(self, count: int, n_constrained: int, *, only_unsupported: bool) -> Candidates:
        """Return the candidates with up to `count` states removed, each merged into the nearest mixture of the rest."""
        loadings, test, ids = self.loadings * self.model.profiles.sum(1), self.test, self.ids
        counts = loadings.sum(0)[:, None] * self.model.normalize_profiles().profiles + 1e-6
        profiles = _normalize_counts(counts)
        dispersion = (self.model.dispersion * np.median(loadings.sum(1))).astype(
            np.float32
        )  # of a median cell's shares
        nearest = (_find_nearest_mixture(profiles, state, dispersion) for state in range(len(counts)))
        mixtures, distances = map(np.array, self.nearest_mixtures or zip(*nearest, strict=True))
        for _ in range(count):
            if only_unsupported and not test.count_unsupported(n_constrained):
                break
            refreshed = set()
            while True:  # merges make the cached mixtures stale, so that of the cheapest state is recomputed
                losses = (distances * _compute_lost_variance(test, mixtures, counts.sum(1)))[n_constrained:]
                if (state := n_constrained + int(losses.argmin())) in refreshed:
                    break
                mixtures[state], distances[state] = _find_nearest_mixture(profiles, state, dispersion)
                refreshed.add(state)
            # Noise can give an excess state a higher loss than a rare type, so the cheapest few are compared by z.
            cheapest = np.argsort(losses, kind="stable")[: _MAX_MERGE_CANDIDATES if test.count_unsupported() else 1]
            state, transfer, test = _select_merge(test, mixtures, n_constrained + cheapest)
            # Weights are squared, or small fractions of many large states would add up to swamp a rare one.
            # The removed profile is added so that its markers follow the mixture's weights. By their levels alone,
            # all would go to the one state whose level is not near zero, however small its weight in the mixture.
            allocation = np.square(mixtures[state])[:, None] * (profiles + profiles[state]) + 1e-30
            counts = np.delete(counts + allocation * counts[state] / allocation.sum(0), state, 0)
            profiles, loadings = _normalize_counts(counts), loadings @ transfer
            mixtures, distances, ids = (np.delete(table, state, 0) for table in (mixtures @ transfer, distances, ids))
            mixtures[np.diag_indices_from(mixtures)] = 0
        counts[:n_constrained] = self.model.profiles[:n_constrained]
        model = replace(self.model, profiles=counts).normalize_profiles()
        return Candidates(model, loadings, test, ids, (mixtures, distances))


def _normalize_counts(counts: np.ndarray) -> np.ndarray:
    return (counts / counts.sum(1, keepdims=True)).astype(np.float32)


def _find_nearest_mixture(profiles: np.ndarray, state: int, dispersion: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the K weights of the mixture of other states nearest to `state`, and its squared distance over noise."""
    profile, others = profiles[state], np.delete(profiles, state, 0)

    def compute_precision(level: np.ndarray) -> np.ndarray:
        return 1 / (level * (1 + dispersion * level) + 1e-12)

    weighted = others * compute_precision(0.75 * profile + 0.25 * profiles.mean(0))
    gram = (weighted @ others.T).astype(np.float64)
    root = np.linalg.cholesky(gram + 1e-4 * np.diag(np.diag(gram)))
    mixture = nnls(root.T, np.linalg.solve(root, weighted @ profile))[0] + 1e-9
    nearest = mixture.astype(np.float32) @ others
    distance = (profile - nearest) ** 2 @ compute_precision((profile + nearest) / 2)
    return np.insert(mixture / mixture.sum(), state, 0), float(distance)


def _compute_lost_variance(test: SplitHalfTest, mixtures: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return, per state, the variance of its held-out weight that its row of `mixtures` (K x K) cannot reproduce.

    This is the geometric mean of two bounds: that straight after the merge, and that if profiles could then move
    freely. The first alone overrates a state inside the others' simplex, and the second underrates a vertex.
    """
    (correlations, directions), identity = test.directions, np.eye(len(sizes))
    signal = np.maximum(correlations, _MIN_CORRELATION)
    absorbed = mixtures * sizes[:, None] / (sizes + mixtures * sizes[:, None])
    residual = identity * (1 - (absorbed * mixtures).sum(1)) - absorbed
    upper_bound = np.square(np.linalg.solve(directions, residual.T)).T @ signal
    lower_bound = 1 / (np.square((identity - mixtures) @ directions) @ (1 / signal))
    return np.sqrt(upper_bound * lower_bound)


def _select_merge(
    test: SplitHalfTest, mixtures: np.ndarray, states: np.ndarray
) -> tuple[int, np.ndarray, SplitHalfTest]:
    """Return the first of `states` whose removal retains most support, its K x (K - 1) transfer, and the new test."""
    n_states, merges = len(mixtures), []
    for state in states:
        transfer = np.delete(np.eye(n_states) + np.outer(np.arange(n_states) == state, mixtures[state]), state, 1)
        merges.append((state, transfer, SplitHalfTest(test.shares @ transfer)))
    return max(merges, key=lambda merge: merge[2].log_support)


def find_batch_duplicates(cells: InMemoryCounts, solution: Solution, n_constrained: int) -> tuple[int, int] | None:
    """Return two states, after the first `n_constrained`, that are one cell type in different batches; or None.

    A factor per gene cannot express a batch effect that differs by cell type, so the fit gives such a type two states.
    """
    if len(batches := np.flatnonzero(get_learnable_batch_mask(cells))) < 2:
        return None
    weights = compute_weights_and_depths(solution.loadings, solution.model, cells.batch)[0]
    squares = np.square(weights)  # discounts a state's small weights in cells of other types
    presence = np.array([squares[cells.batch == batch].mean(0) for batch in batches])
    # The mean of a state's cells replaces its profile, which noise displaces outwards.
    profiles = (squares.T @ weights + 1e-9) @ solution.model.normalize_profiles().profiles
    return find_duplicate_pair(presence.T, profiles, _MAX_DUPLICATE_PRESENCE, n_constrained)


def find_duplicate_pair(
    presence: np.ndarray, profiles: np.ndarray, max_presence: float, n_constrained: int = 0
) -> tuple[int, int] | None:
    """Return the closest two similar groups, each under `max_presence` of its mean in the other's batches; or None.

    `presence` is groups x batches, and `profiles` is groups x genes.
    """
    if len(presence) < 4 or presence.shape[1] < 2:  # the median distance needs groups that the batches share
        return None
    presence = presence / (presence.sum(1, keepdims=True) + 1e-30)
    is_rarer = presence[:, None] < presence
    is_absent = (presence[:, None] * is_rarer).sum(2) < max_presence * is_rarer.mean(2)
    distances = pdist(np.sqrt(profiles / profiles.sum(1, keepdims=True)))
    eligible = np.where(is_absent & is_absent.T, squareform(distances), np.inf)
    eligible[:n_constrained] = eligible[:, :n_constrained] = np.inf
    is_similar = eligible.min() < _MAX_DUPLICATE_DISTANCE * np.median(distances)
    return divmod(int(eligible.argmin()), len(eligible)) if is_similar else None


def merge_states(cells: InMemoryCounts, solution: Solution, pair: tuple[int, int], priors: Priors) -> Solution:
    """Return `solution` with `pair` replaced by its mean. `priors` are those of the merged model, with K - 1 states.

    The profiles stay fixed while the other parameters are refitted, or the duplicates would separate again.
    """
    profiles, (first, second) = solution.model.normalize_profiles().profiles, pair
    profiles[first] = (profiles[first] + profiles[second]) / 2
    model = replace(solution.model, profiles=np.delete(profiles, second, 0))
    refit = run_solver(cells, model, solve_loadings(cells, model), replace(priors, pseudo_counts=0), StoppingRule(1e-4))
    factors, is_learned = refit.model.batch_factors.copy(), get_learnable_batch_mask(cells)
    centre = np.exp(np.log(factors[is_learned]).mean(0))
    factors[is_learned] /= centre
    # The free profiles absorb the factors' centre. Fixed ones, which have no pseudo-counts, stay as they were given.
    is_free = np.broadcast_to(priors.pseudo_counts, model.profiles.shape) > 0
    model = ModelParameters(model.profiles * np.where(is_free, centre, 1), refit.model.dispersion, factors)
    return replace(solution, model=model, loadings=refit.loadings)
