"""The gene step of the solver: the objective, and the update of profiles, dispersions and batch factors."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from exprmix.backends.parameters import ModelParameters
from exprmix.backends.protocol import GeneStatistics
from exprmix.model.cell_step import PSEUDO_COUNT
from exprmix.model.dispersion import SaturatedLikelihood, compute_dispersion_penalty, update_dispersion

_TYPICAL_ITERATIONS, _EXACT_ITERATIONS = 5, 12  # of coordinate descent, by kind of curvature
_BATCH_PRECISION = 1.0  # of log batch factors around zero


@dataclass(frozen=True)
class Priors:
    """Which parameters are learned, and the prior on the profiles."""

    learn_dispersion: bool = True
    learn_batches: np.ndarray | bool = True  # per batch, or for all
    pseudo_counts: np.ndarray | float = PSEUDO_COUNT  # states x genes, or a scalar; an entry with 0 stays fixed


class Objective:
    """The negative log posterior of one set of cells."""

    def __init__(self, saturated: SaturatedLikelihood, start: ModelParameters, priors: Priors) -> None:
        self._saturated, self._start, self._priors = saturated, start, priors
        self._pseudo_counts = np.broadcast_to(priors.pseudo_counts, start.profiles.shape)
        self._prior_sizes = self._pseudo_counts.sum(1)
        # With free profiles, batch factors are identified only by centring, so a single batch has none to learn.
        self._centre_batches = bool(self._prior_sizes.any())
        self._batches = np.flatnonzero(np.broadcast_to(priors.learn_batches, len(start.batch_factors)))
        self._learn_batches = len(self._batches) > self._centre_batches
        # Fitted means absorb part of the noise. Counting only the residual degrees of freedom unbiases dispersions.
        n_states, n_genes = start.profiles.shape
        self._residual_share = max(1 - n_states / saturated.n_cells, 0.5) * max(1 - n_states / n_genes, 0.5)
        self._cache: tuple[ModelParameters, np.ndarray, np.ndarray] | None = None

    @cached_property
    def _fixed_saturated(self) -> float:
        return self._saturated.compute_total(self._start.dispersion)

    def _interpolate_saturated(self, model: ModelParameters) -> tuple[np.ndarray, np.ndarray]:
        if self._cache is None or self._cache[0] is not model:
            self._cache = model, *self._saturated.interpolate_by_gene(model.dispersion)
        return self._cache[1:]

    def evaluate_model(self, model: ModelParameters, statistics: GeneStatistics) -> tuple[float, float]:
        """Return the objective without the prior on the weights, and the log-likelihood."""
        learn_dispersion = self._priors.learn_dispersion
        saturated = float(self._interpolate_saturated(model)[0].sum()) if learn_dispersion else self._fixed_saturated
        value = statistics.half_deviance - self._residual_share * saturated
        value -= float(np.vdot(self._pseudo_counts, np.log(model.profiles)))
        value += float(self._prior_sizes @ np.log(model.profiles.sum(1)))
        if learn_dispersion:
            value += compute_dispersion_penalty(model.dispersion)
        if self._learn_batches:
            value += _BATCH_PRECISION / 2 * float(np.square(np.log(model.batch_factors)).sum())
        return value, saturated - statistics.half_deviance

    def update_model(
        self, model: ModelParameters, statistics: GeneStatistics, typical_curvature: np.ndarray | None = None
    ) -> ModelParameters:
        """Return `model` after one step. If `typical_curvature` is None, `statistics` must have the exact one."""
        rates = self._prior_sizes / np.maximum(model.profiles.sum(1), 1e-12)  # an unused state's sum may tend to 0
        iteration_count = _EXACT_ITERATIONS if typical_curvature is None else _TYPICAL_ITERATIONS
        prior = np.atleast_2d(self._priors.pseudo_counts).T, rates[None]
        levels = statistics.derivatives.solve_newton_step(model.profiles.T, prior, iteration_count, typical_curvature)
        profiles, dispersion, factors = levels.T.astype(np.float64, order="C"), model.dispersion, model.batch_factors
        if not statistics.stacked_measures.size:
            return ModelParameters(profiles, dispersion, factors)
        measures = statistics.measures
        if self._priors.learn_dispersion:
            saturated_slope = self._residual_share * self._interpolate_saturated(model)[1]
            dispersion = update_dispersion(dispersion, measures, saturated_slope)
        if self._learn_batches:
            factors, batches = factors.copy(), self._batches
            slope, information = measures.scale_slope[batches], measures.scale_information[batches]
            factors[batches] = _update_batch_factors(factors[batches], slope, information, self._centre_batches)
        return ModelParameters(profiles, dispersion, factors)


def compute_typical_curvature(loadings: np.ndarray) -> np.ndarray:
    """Return 1 x K x K: up to a factor, the curvature of a gene with the same level in all states."""
    return (loadings / (np.einsum("ck->c", loadings)[:, None] + 1e-20)).T[None] @ loadings


def _update_batch_factors(factors: np.ndarray, slope: np.ndarray, information: np.ndarray, centre: bool) -> np.ndarray:
    """Return `factors` after a scoring step on their logs. With `centre`, each gene's logs sum to 0."""
    logs = np.log(factors)
    if centre:  # the part common to all batches belongs to the profiles, which are updated in the same step
        slope = slope - information * slope.sum(0) / np.maximum(information.sum(0), 1e-12)
    slope = slope - _BATCH_PRECISION * logs
    curvature = information + np.abs(slope) + _BATCH_PRECISION
    if not centre:
        return np.exp(logs + slope / curvature)
    logs += (slope - (slope / curvature).sum(0) / (1 / curvature).sum(0)) / curvature / 2
    return np.exp(logs - logs.mean(0))
