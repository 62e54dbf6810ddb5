"""Simulated annealing of a partition: the textbook loop and the automatic search."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from exprmix._core.messages import InputError
from exprmix._core.progress import track_progress
from exprmix._core.threads import map_in_threads
from exprmix.cluster.annealing_state import AnnealingState, MetropolisChain, PackedRows, compute_cluster_energies
from exprmix.cluster.kmeans import NormalizedPoints, run_kmeans, search_partition, seed_centroids

_HOT_FRACTION, _COLD_FRACTION = 0.25, 0.005  # of the genes that are outside their best cluster at equilibrium
_MIN_DEFAULT_ITERATIONS, _MAX_DERIVED_ITERATIONS = 200_000, 2_000_000_000
_MAX_TRACE_POINTS = 1000
_MAX_DESCENT_GENES, _MAX_ANNEALED_GENES = 1024, 512  # movable at a time
_SPLIT_SAMPLE_SIZE = 200  # genes of a cluster from which the energy delta of its split is estimated
_MAX_UPHILL_TRIALS, _MAX_GENES_FOR_UPHILL_TRIALS = 4, 5000
_RUNS_PER_ROUND = (16, 8, 4, 2, 1)  # the better half of a round's results start the next round
_STAGES_PER_RUN = 4
_RUN_BUDGET = 15_000  # genes x proposals of each candidate move, in a run of the first round
_BUDGET_GROWTH = 2.2  # factor per round
_MAX_DELTA_PER_TEMPERATURE = 12  # moves with a higher ratio of energy delta to temperature are not proposed


class Schedule(NamedTuple):
    temp: float
    cool: float
    iterations: int


@dataclass(frozen=True)
class AnnealResult:
    """The assignment with the lowest energy of a run, and the run's trace.

    Attributes
    ----------
    labels
        Each gene's cluster, from 0, or -1 for a row with no values. A Series when the data was a DataFrame.
    start_energy, final_energy
        The energy of the initial assignment, and of `labels`.
    objective
        "sum" or "mean".
    schedule
        The textbook loop's (temp, cool, iterations), given or derived. None in automatic mode.
    trace, trace_iterations, trace_temperatures
        Energies during the run, and the iteration and temperature of each.
    """

    labels: Any
    start_energy: float
    final_energy: float
    objective: str
    schedule: Schedule | None
    trace: np.ndarray
    trace_iterations: np.ndarray
    trace_temperatures: np.ndarray

    @property
    def mode(self) -> str:
        return "automatic" if self.schedule is None else "textbook"


class _TracePoint(NamedTuple):
    iterations: int  # since the previous point
    temp: float
    energy: float


def _build_result(
    labels: np.ndarray, energy: float, trace: list[_TracePoint], unit: float, objective: str, schedule: Schedule | None
) -> AnnealResult:
    """Return the result, with the kernels' energies and temperatures multiplied by `unit`."""
    iterations, temps, energies = np.array(trace).T
    cumulative = iterations.cumsum().astype(np.int64)
    start, final = float(energies[0] * unit), float(energy * unit)
    return AnnealResult(labels, start, final, objective, schedule, energies * unit, cumulative, temps * unit)


def run_textbook_annealing(
    points: NormalizedPoints,
    k: int,
    objective: str,
    temp: float | None,
    cool: float | None,
    iterations: int | None,
    rng: np.random.Generator,
) -> AnnealResult:
    """Run the Metropolis loop from a random assignment. Schedule parameters that are None are derived from `points`."""
    rows, unit, by_size = PackedRows.from_points(points), points.unit / k, objective == "mean"
    chain = MetropolisChain(AnnealingState.from_labels(rows, rng.integers(k, size=len(points)), k, by_size), rng)
    if temp is None or cool is None or iterations is None:
        pilot = AnnealingState.from_labels(rows, search_partition(points, k, rng, n_init=1).labels, k, by_size)
        descend_to_local_minimum(pilot, rng)
        (hot, cold), n_moves = _estimate_temperature_range(pilot), len(points) * (k - 1)
        temp, cool, iterations = _complete_schedule(temp, cool, iterations, 2 * hot * unit, cold * unit, n_moves)
    trace = [_TracePoint(0, temp / unit, chain.state.energy)]
    boundaries = np.linspace(0, iterations, min(iterations, _MAX_TRACE_POINTS) + 1).astype(np.int64).tolist()
    for start, stop in track_progress(list(pairwise(boundaries)), "Annealing", "steps"):
        chain.run_iterations(stop - start, trace[-1].temp, cool)
        trace.append(_TracePoint(stop - start, temp * cool**stop / unit, chain.state.energy))
    min_energy = min(chain.best_energy, *(point.energy for point in trace))  # they differ by rounding at most
    return _build_result(chain.best_labels, min_energy, trace, unit, objective, Schedule(temp, cool, iterations))


def run_automatic_annealing(points: NormalizedPoints, k: int, objective: str, rng: np.random.Generator) -> AnnealResult:
    """From the k-means partition: descend, split and merge clusters, anneal the boundary genes, and descend again."""
    labels = search_partition(points, k, rng).labels
    state = AnnealingState.from_labels(PackedRows.from_points(points), labels, k, objective == "mean")
    trace = [_TracePoint(0, 0.0, state.energy)]
    descend_to_local_minimum(state, rng)
    state = split_and_merge_clusters(state, rng)
    trace.append(_TracePoint(0, 0.0, state.energy))

    genes = _select_boundary_genes(state, _MAX_ANNEALED_GENES)
    subset = state.copy(genes)
    subset.rows = subset.rows.precompute_distances()
    best, halving_trace = _run_successive_halving(subset, rng)
    if best.energy < state.energy - state.tolerance:
        state.move_genes(genes, best.labels)
        descend_to_local_minimum(state, rng)
    trace += [*halving_trace, _TracePoint(0, 0.0, state.energy)]
    return _build_result(state.labels, state.energy, trace, points.unit / k, objective, None)


def _estimate_temperature_range(local_minimum: AnnealingState) -> tuple[float, float]:
    """Return (hot, cold): above `hot` the assignment is disordered, and below `cold` almost no move is accepted."""
    deltas = np.maximum(local_minimum.compute_energy_deltas(), local_minimum.tolerance)
    deltas = deltas[:, np.isfinite(deltas).any(axis=0)]
    if not deltas.size:
        return local_minimum.tolerance, local_minimum.tolerance

    def bisect_temperature(fraction: float) -> float:
        low, high = np.log(deltas.min() / 50), np.log(deltas.min(axis=0).max() * 50)
        while high - low > 0.05:
            middle = (low + high) / 2
            odds = np.exp(-np.minimum(deltas / np.exp(middle), 50)).sum(axis=0)
            low, high = (middle, high) if (odds / (1 + odds)).mean() < fraction else (low, middle)
        return float(np.exp(high))

    hot = bisect_temperature(_HOT_FRACTION)
    # Genes with a delta of 0 move at any temperature, and genes with equal deltas all start to move at the same one.
    return hot, float(np.clip(bisect_temperature(_COLD_FRACTION), hot / 100, hot / 4))


def _complete_schedule(
    temp: float | None, cool: float | None, iterations: int | None, hot: float, cold: float, n_moves: int
) -> Schedule:
    """Fill in the parameters that are None, to cool from `hot` to `cold` / 10. `n_moves` counts possible proposals."""
    final_temp = cold / 10
    default_iterations = min(max(_MIN_DEFAULT_ITERATIONS, 100 * n_moves), 20_000_000)
    if temp is None:
        temp = hot
        if cool is not None and (iterations is not None or cool == 1):  # the run must be able to reach final_temp
            temp = float(np.exp(min(np.log(hot), np.log(final_temp) - (iterations or 0) * np.log(cool))))
    log_range = np.log(max(temp / final_temp, 10))
    if temp > hot:  # above `hot` almost every move is accepted, which is slow and does not lower the energy
        limit = max(10 * n_moves, int(_MIN_DEFAULT_ITERATIONS * log_range / np.log(temp / hot)))
        default_iterations = min(default_iterations, limit)
    if iterations is None:
        iterations = default_iterations if cool in (None, 1) else int(log_range / -np.log(cool or 1)) + 10 * n_moves
        if iterations > _MAX_DERIVED_ITERATIONS:
            raise InputError(
                f"A cooling factor of {cool} would take {iterations:,} iterations, and the default is limited to "
                f"{_MAX_DERIVED_ITERATIONS:,}. Lower the cooling factor, or give the number of iterations."
            )
    if cool is None:
        cool = float(np.exp(-log_range / max(iterations, 1)))
    return Schedule(temp, cool, iterations)


def _select_boundary_genes(state: AnnealingState, n_genes: int) -> np.ndarray:
    """Return the sorted indices of the `n_genes` genes whose best move has the lowest energy delta."""
    if len(state) <= n_genes:
        return np.arange(len(state))
    return np.sort(np.argpartition(state.compute_energy_deltas().min(axis=0), n_genes)[:n_genes])


def descend_to_local_minimum(state: AnnealingState, rng: np.random.Generator) -> None:
    """Update `state` until no single move lowers its energy. Moves are made in a subset, then applied in a batch."""
    if len(state) <= _MAX_DESCENT_GENES:
        MetropolisChain(state, rng).run_descent()
    # Twice the tolerance, so that the subset also detects every decrease that is detected here.
    while state.compute_energy_deltas().min() < -2 * state.tolerance:
        genes = _select_boundary_genes(state, _MAX_DESCENT_GENES)
        subset = state.copy(genes)
        MetropolisChain(subset, rng).run_descent()
        state.move_genes(genes, subset.labels)


def split_and_merge_clusters(state: AnnealingState, rng: np.random.Generator) -> AnnealingState:
    """Return the state after splitting one cluster and merging two others, repeated while that lowers the energy.

    For few genes, proposals with a positive estimated delta are tried too: the descent that follows may reverse it.
    """
    n_uphill_trials = _MAX_UPHILL_TRIALS if len(state) <= _MAX_GENES_FOR_UPHILL_TRIALS else 0
    while state.k > 2:
        for attempt, (delta, genes, labels) in enumerate(_propose_split_merges(state, rng)):
            if delta >= 0 and attempt >= n_uphill_trials:
                return state
            trial = state.copy()
            trial.move_genes(genes, labels)
            descend_to_local_minimum(trial, rng)
            if trial.energy < state.energy * (1 - 1e-6):
                state = trial
                break
        else:
            break
    return state


def _propose_split_merges(
    state: AnnealingState, rng: np.random.Generator
) -> Iterator[tuple[float, np.ndarray, np.ndarray]]:
    """Yield (estimated energy delta, genes, new labels), lowest delta first: a split with the best merge of others."""
    within, sizes, k = state.within, state.sizes, state.k
    between = np.array([np.bincount(state.labels, row[: len(state)], k) for row in state.distance_sums])
    energies = compute_cluster_energies(within, sizes, state.by_size)
    merged = compute_cluster_energies(within[:, None] + within + 2 * between, sizes[:, None] + sizes, state.by_size)
    merge_deltas = np.where(np.eye(k, dtype=bool), np.inf, merged - energies[:, None] - energies)
    proposals: list[tuple[float, np.ndarray, int, int]] = []
    for cluster in np.argsort(-energies)[: 2 * _MAX_UPHILL_TRIALS]:
        delta, half = _propose_split(state, cluster, rng)
        others = np.delete(np.arange(k), cluster)
        pair = others[list(np.unravel_index(merge_deltas[np.ix_(others, others)].argmin(), (k - 1, k - 1)))]
        smaller, larger = pair[np.argsort(sizes[pair])]
        proposals.append((delta + merge_deltas[smaller, larger], half, smaller, larger))
    for delta, half, smaller, larger in sorted(proposals, key=lambda proposal: proposal[0]):
        if np.isfinite(delta):
            members = np.flatnonzero(state.labels == smaller)
            yield delta, np.concatenate([members, half]), np.repeat([larger, smaller], [len(members), len(half)])


def _propose_split(state: AnnealingState, cluster: int, rng: np.random.Generator) -> tuple[float, np.ndarray]:
    """Return the estimated energy delta of splitting `cluster` by 2-means, and the genes of the smaller part."""
    members = np.flatnonzero(state.labels == cluster)
    points = NormalizedPoints.from_rows(state.rows.points[members])
    labels = run_kmeans(points, seed_centroids(points, 2, rng), max_sweeps=10).labels
    sizes = np.bincount(labels, minlength=2)
    if not sizes.all():
        return np.inf, members
    indices = np.concatenate([rng.permutation(np.flatnonzero(labels == i))[: _SPLIT_SAMPLE_SIZE // 2] for i in (0, 1)])
    subset = AnnealingState.from_labels(state.rows.select_genes(members[indices]), labels[indices], 2, state.by_size)
    within = subset.within * sizes * (sizes - 1) / np.maximum(subset.sizes * (subset.sizes - 1), 1)
    old_energy = compute_cluster_energies(state.within, state.sizes, state.by_size)[cluster]
    return compute_cluster_energies(within, sizes, state.by_size).sum() - old_energy, members[labels == sizes.argmin()]


def _run_successive_halving(
    state: AnnealingState, rng: np.random.Generator
) -> tuple[AnnealingState, list[_TracePoint]]:
    """Return the best state and the trace of many short runs, then fewer, longer and colder runs from the best ones."""
    hot, cold = _estimate_temperature_range(state)
    sweeps = _RUN_BUDGET / max(len(state), 256)
    candidates, trace = [state], []
    for round_index, n_runs in enumerate(_RUNS_PER_ROUND):
        temp = hot * (cold / hot) ** (round_index / len(_RUNS_PER_ROUND))
        starts = [(candidates[run % len(candidates)], int(rng.integers(2**63))) for run in range(n_runs)]
        results = list(map_in_threads(partial(_anneal_copy, temp, cold, sweeps * _BUDGET_GROWTH**round_index), starts))
        trace += [point for _, run_trace in results for point in run_trace]
        candidates += [annealed for annealed, _ in results]
        candidates = sorted(candidates, key=lambda candidate: candidate.energy)[: n_runs // 2 or 1]
    return candidates[0], trace


def _anneal_copy(
    hot: float, cold: float, sweeps: float, state_and_seed: tuple[AnnealingState, int]
) -> tuple[AnnealingState, list[_TracePoint]]:
    """Return a copy of the state, cooled from `hot` to `cold` and descended to a local minimum, and its trace."""
    start, seed = state_and_seed
    chain, trace = MetropolisChain(state := start.copy(), np.random.default_rng(seed)), []
    for stage in range(_STAGES_PER_RUN):
        temp, factor = hot * (cold / hot) ** (stage / _STAGES_PER_RUN), (cold / hot) ** (1 / _STAGES_PER_RUN)
        moves = state.list_moves(_MAX_DELTA_PER_TEMPERATURE * temp)
        iterations = int(sweeps / _STAGES_PER_RUN * min(len(moves), 8 * len(state)))
        chain.run_iterations(iterations, temp, factor ** (1 / max(iterations, 1)), moves)
        trace.append(_TracePoint(iterations, temp * factor, state.energy))
    if chain.best_energy < min(state.energy, start.energy) - state.tolerance:
        state.move_genes(np.arange(len(state)), chain.best_labels)
    chain.run_descent()
    return state, [*trace, _TracePoint(0, 0.0, state.energy)]
