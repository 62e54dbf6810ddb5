"""Alternates the cell step and the gene step: in sweeps over cells in memory, or in epochs over any source."""

from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Self

import numpy as np

from exprmix._core.messages import InputError
from exprmix._core.progress import track_progress
from exprmix.backends.parameters import ModelParameters
from exprmix.backends.protocol import STEP_CURVATURE, CountChunk, GeneStatistics, add_histograms
from exprmix.counts.in_memory import InMemoryCounts
from exprmix.counts.sources import CountSource
from exprmix.model import cell_step
from exprmix.model.dispersion import SaturatedLikelihood
from exprmix.model.gene_step import Objective, Priors, compute_typical_curvature

MAX_EPOCHS = 6
_EPOCH_TOLERANCE = 3e-4  # on a step's expected gain, as a share of the half deviance
_GAIN_WINDOW = 3  # sweeps
_CURVATURE_INTERVAL = 4  # sweeps between updates of the typical curvatures
_EXACT_CURVATURE_GAIN = 2e-4  # the gain per sweep, in the units of `tolerance`, below which curvatures are exact
_MAX_MOMENTUM = 0.9


@dataclass(frozen=True)
class StoppingRule:
    """Stop once recent sweeps each lowered the objective by less than `tolerance` times the half deviance."""

    tolerance: float = 3e-5
    max_sweeps: int = 500

    def __post_init__(self) -> None:
        if not self.tolerance >= 0:
            raise InputError(f"The tolerance must be at least 0, not {self.tolerance}.")


@dataclass
class Solution:
    model: ModelParameters
    loadings: np.ndarray  # cells x states
    trace: np.ndarray  # for each evaluated and accepted sweep: the objective and the log-likelihood, per cell
    sweeps: int
    converged: bool

    @property
    def objective(self) -> float:
        return float(self.trace[-1, 0])


def run_solver(
    cells: InMemoryCounts,
    model: ModelParameters,
    start: np.ndarray,
    priors: Priors,
    stopping: StoppingRule,
    *,
    hold_loadings: bool = False,
) -> Solution:
    """Return the minimum of the objective, by sweeps with momentum from `model` and the loadings `start`.

    The objective is evaluated at every second sweep while it falls. If it has risen, those sweeps are reverted.
    Steps use typical curvatures until one fails or the gain is small, and from then on the exact ones.
    """
    objective = Objective(SaturatedLikelihood(cells.histogram, cells.n_cells), model, priors)
    start = start if hold_loadings else start * (cells.totals > 0)[:, None]
    loadings = cells.split_by_chunk(start.astype(np.float32))
    # `updated` is the last step's result without momentum, and `fallback` is the result of the step from `best`.
    best, best_loadings, updated, fallback = model, loadings, model, model
    trace: list[tuple[int, float, float]] = []
    streak = 0  # if positive, the count of consecutive accepted steps; if negative, of step halvings
    sweep, converged, evaluate, exact = 0, False, False, False

    for sweep in track_progress(count(1), "Fitting", "sweeps"):
        if exact:
            cell_curvatures = gene_curvature = None
        elif sweep % _CURVATURE_INTERVAL == 1:
            cell_curvatures = None if hold_loadings else model.typical_curvatures
            gene_curvature = compute_typical_curvature(np.concatenate(loadings))
        evaluate = streak <= 0 or not evaluate or sweep >= stopping.max_sweeps
        result = _run_sweep(cells, model, loadings, cell_curvatures, exact, evaluate, hold_loadings)
        (statistics, penalty, loadings), is_accepted = result, True
        if evaluate:
            value, log_likelihood = objective.evaluate_model(model, statistics)
            value = (value + penalty) / cells.n_cells
            is_accepted = not trace or value <= trace[-1][1]

        if is_accepted:
            previous, updated = updated, objective.update_model(model, statistics, gene_curvature)
            if evaluate:
                best, best_loadings, fallback = model, loadings, updated
                trace.append((sweep, value, log_likelihood / cells.n_cells))
                gain = _compute_recent_gain(trace) / (statistics.half_deviance / cells.n_cells + 1)
                converged, exact = gain < stopping.tolerance, exact or gain < _EXACT_CURVATURE_GAIN
            streak = max(streak, 0) + 1
            momentum = min(_MAX_MOMENTUM, (streak - 1) / (streak + 1)) if sweep > 2 else 0
            model = _interpolate_models(updated, previous, -momentum) if momentum else updated
        else:
            # First drop the momentum. If the plain step fails too, halve it until it is negligible.
            streak = min(streak, 0) - (model is fallback or streak < 0)
            updated, loadings = fallback, best_loadings
            model = _interpolate_models(fallback, best, 1 - 2.0**streak) if streak else fallback
            converged, exact = streak < -5, exact or streak < 0
        if converged or sweep >= stopping.max_sweeps:
            break
    return Solution(best, np.concatenate(best_loadings), np.array(trace)[:, 1:], sweep, converged)


def _run_sweep(
    cells: InMemoryCounts,
    model: ModelParameters,
    start: list[np.ndarray],
    cell_curvatures: np.ndarray | None,
    exact: bool,
    evaluate: bool,
    hold_loadings: bool,
) -> tuple[GeneStatistics, float, list[np.ndarray]]:
    """Return the gene statistics after one cell step, the penalty on the weights, and each chunk's new loadings."""
    loadings, penalties = list(start), [0.0] * len(start)

    def sweep_chunk(chunk: CountChunk, index: int) -> GeneStatistics:
        if not hold_loadings:
            loadings[index], _ = cell_step.update_loadings(chunk, model, start[index], cell_curvatures)
            penalties[index] = cell_step.compute_loading_penalty(loadings[index]) if evaluate else 0
        return chunk.compute_gene_statistics(
            model, loadings[index], STEP_CURVATURE, diagonal=not exact, with_measures=evaluate
        )

    return cells.sum_results(sweep_chunk, range(len(start))), sum(penalties), loadings


def _compute_recent_gain(trace: list[tuple[int, float, float]]) -> float:
    """Return the objective's decrease per sweep over at least _GAIN_WINDOW sweeps, or infinity if there were fewer."""
    last_sweep, last_value, _ = trace[-1]
    for sweep, value, _ in reversed(trace):
        if sweep <= last_sweep - _GAIN_WINDOW:
            return (value - last_value) / (last_sweep - sweep)
    return np.inf


def _interpolate_models(model: ModelParameters, target: ModelParameters, share: float) -> ModelParameters:
    """Return `model` moved by `share` of the distance to `target`. A negative `share` extrapolates away from it."""
    profiles = np.maximum(model.profiles + share * (target.profiles - model.profiles), model.profiles / 2)
    dispersion, factors = model.dispersion, model.batch_factors
    if share > 0:
        dispersion = dispersion + share * (target.dispersion - dispersion)
    if factors is not target.batch_factors:
        factors = factors * (target.batch_factors / factors) ** share
    return ModelParameters(profiles, dispersion, factors)


@dataclass
class EpochResult:
    model: ModelParameters
    converged: bool  # whether the step's expected gain was below _EPOCH_TOLERANCE


def run_epoch(cells: CountSource, model: ModelParameters, priors: Priors) -> EpochResult:
    """Return `model` after one gene step on all `cells`, whose loadings are solved chunk by chunk and discarded."""
    sums = cells.sum_results(partial(_EpochSums.from_chunk, model))
    statistics, saturated = sums.statistics, SaturatedLikelihood(sums.histogram, cells.n_cells)
    updated = Objective(saturated, model, priors).update_model(model, statistics)
    gain = np.vdot(statistics.derivatives.gradient.T, model.profiles - updated.profiles) / 2
    return EpochResult(updated, bool(gain < _EPOCH_TOLERANCE * statistics.half_deviance))


@dataclass
class _EpochSums:
    statistics: GeneStatistics
    histogram: np.ndarray

    @classmethod
    def from_chunk(cls, model: ModelParameters, chunk: CountChunk) -> Self:
        loadings = cell_step.solve_chunk_loadings(chunk, model)
        return cls(chunk.compute_gene_statistics(model, loadings, STEP_CURVATURE), chunk.histogram)

    def __iadd__(self, other: Self) -> Self:
        self.statistics += other.statistics
        self.histogram = add_histograms([self.histogram, other.histogram])
        return self
