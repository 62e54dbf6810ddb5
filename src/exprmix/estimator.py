"""The states model as a scikit-learn estimator."""

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted, validate_data

from exprmix._core.messages import InputError, emit_warning
from exprmix._core.threads import use_threads
from exprmix._core.validation import Seed, check_integer, create_rng
from exprmix.backends.parameters import ModelParameters, compute_weights_and_depths
from exprmix.counts.opening import open_counts
from exprmix.counts.sources import StreamedCounts
from exprmix.counts.validation import name_invalid_counts
from exprmix.model import likelihood
from exprmix.model.cell_step import solve_loadings
from exprmix.model.dispersion import INITIAL_DISPERSION, parse_dispersion
from exprmix.model.solver import StoppingRule
from exprmix.states.pipeline import FitConfig, estimate_weights, fit_mixture, name_states
from exprmix.states.search import QUICK


class NBMixture(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Each cell (row) as a convex mixture of expression states, with negative binomial counts.

    Every column is used. The mean of the fitted cells is ``depth_[:, None] * weights @ components_``.

    Parameters
    ----------
    n_states
        K, up to 100.
    inverse_dispersion
        r in variance = mean + mean**2 / r: one number, one for each gene, or None to learn it. np.inf is Poisson.
    init
        Profiles to start from, states x genes, such as an earlier fit's `components_`.
    tighten
        Undo maximum likelihood's inflation of the simplex, for better weights at a slightly lower training
        likelihood. By default this is done unless the counts are taken as Poisson, which understates their noise.
    max_iter, tol
        The fit ends after `max_iter` sweeps, with a warning, or when a sweep gains less than `tol` x half the deviance.
    random_state
        A seed, or a NumPy generator.
    n_threads
        By default all cores. The result does not depend on it.

    Attributes
    ----------
    components_
        States x genes; rows sum to 1. States are ordered by their total weight.
    depth_
        Each fitted cell's expected total.
    inverse_dispersion_
        Each gene's r.
    ceiling_
        Every method clips counts above this, as corrupt values. Usually infinite.
    redundant_
        For each state, whether held-out cells fail to support it, so that it is there only because K was given.
    trace_
        The objective, which never rises, per cell, at each sweep that measured it.
    n_iter_, converged_
        The number of sweeps, which is at most `max_iter`, and whether the fit ended by `tol`.

    Examples
    --------
    >>> import exprmix as em
    >>> em.NBMixture(3).fit_transform(em.simulate.mixtures(200, 100, 3).X).shape
    (200, 3)
    """

    def __init__(
        self,
        n_states: int = 10,
        *,
        inverse_dispersion: Any = None,
        init: Any = None,
        tighten: bool | None = None,
        max_iter: int = StoppingRule.max_sweeps,
        tol: float = 3e-4,
        random_state: Seed = 0,
        n_threads: int | None = None,
    ) -> None:
        self.n_states = n_states
        self.inverse_dispersion = inverse_dispersion
        self.init = init
        self.tighten = tighten
        self.max_iter = max_iter
        self.tol = tol
        self.random_state = random_state
        self.n_threads = n_threads

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit the states.

        Parameters
        ----------
        X
            Counts, cells x genes: dense, sparse, a DataFrame, on disk or on Dask.
        y
            Ignored.

        Returns
        -------
        The estimator.
        """
        self.fit_transform(X)
        return self

    def fit_transform(self, X: Any, y: Any = None) -> np.ndarray:
        """Fit the states, and return the cells' weights.

        Parameters
        ----------
        X, y
            As in `fit`.

        Returns
        -------
        Cells x states. Rows sum to 1; a cell without counts gets equal weights.
        """
        stopping = StoppingRule(self.tol, check_integer(self.max_iter, "max_iter", 1))
        n_states, rng = check_integer(self.n_states, "n_states", 1), create_rng(self.random_state)
        with use_threads(self.n_threads), _label_errors(X):
            cells = self._open_counts(X, reset=True)
            dispersion = parse_dispersion(self.inverse_dispersion, cells.n_genes)
            config = FitConfig(
                n_states,
                limit_states=False,
                mask_empty_droplets=False,
                select_genes=False,
                dispersion=dispersion,
                initial_model=self._parse_init(n_states, cells.n_genes, dispersion),
                effort=QUICK,
                robust=False,
                stopping=stopping,
                tighten=self.tighten,
            )
            fit = fit_mixture(cells, config, rng)
            loadings = estimate_weights(fit).loadings
            _, order = name_states([], fit.model, loadings, cells.batch)
        solution, self.ceiling_ = fit.search.solution, fit.data.summary.count_ceiling
        if not solution.converged:
            emit_warning(f"The fit had not converged after {self.max_iter} sweeps. Raise max_iter.", ConvergenceWarning)
        self.components_, self.inverse_dispersion_ = fit.model.profiles[order], fit.model.inverse_dispersion
        self.trace_, self.n_iter_, self.converged_ = solution.trace[:, 0], solution.sweeps, solution.converged
        weights, self.depth_ = _compute_weights(loadings[:, order], self._build_model(), cells.batch)
        self.redundant_ = fit.search.redundant[order]
        return weights

    def transform(self, X: Any) -> np.ndarray:
        """Return the weights of any cells. Each cell is solved independently.

        Parameters
        ----------
        X
            Counts of the fitted genes.

        Returns
        -------
        Cells x states.
        """
        check_is_fitted(self)
        with use_threads(self.n_threads), _label_errors(X):
            cells, model = self._open_counts(X, reset=False), self._build_model()
            return _compute_weights(solve_loadings(cells, model), model, cells.batch)[0]

    def score(self, X: Any, y: Any = None) -> float:
        """Return the log-likelihood per cell, predicting each half of a cell's genes from the other half.

        Weights fitted to the same counts that are scored would always favour more states in a grid search.

        Parameters
        ----------
        X, y
            As in `fit`.

        Returns
        -------
        The mean over cells. Higher is better.
        """
        check_is_fitted(self)
        with use_threads(self.n_threads), _label_errors(X):
            return likelihood.compute_held_out_log_likelihood(self._open_counts(X, reset=False), self._build_model())

    def _open_counts(self, X: Any, *, reset: bool) -> StreamedCounts:
        is_streamed = hasattr(X, "__dask_graph__") or hasattr(X, "group")
        options = {"accept_sparse": True, "ensure_all_finite": False, "skip_check_array": is_streamed}
        cells = open_counts(validate_data(self, X, reset=reset, **options))
        return cells if reset else cells.select_genes(np.arange(cells.n_genes), self.ceiling_)

    def _parse_init(self, n_states: int, n_genes: int, dispersion: np.ndarray | None) -> ModelParameters | None:
        if self.init is None:
            return None
        profiles = np.asarray(self.init, np.float64)
        if profiles.shape != (n_states, n_genes):
            raise InputError(f"init must be states x genes, {(n_states, n_genes)}, not {profiles.shape}.")
        dispersion = np.full(n_genes, INITIAL_DISPERSION) if dispersion is None else dispersion
        return ModelParameters.from_profiles(profiles, dispersion)

    def _build_model(self) -> ModelParameters:
        return ModelParameters(self.components_, 1 / self.inverse_dispersion_, np.ones((1, self.n_features_in_)))

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.positive_only = True
        return tags


def _compute_weights(loadings: np.ndarray, model: ModelParameters, batch: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights (cells x states) and expected totals in float64, with rows that sum to 1 at that precision."""
    weights, depths = compute_weights_and_depths(loadings, model, batch)
    return np.ascontiguousarray(weights / weights.sum(1, np.float64, keepdims=True)), depths.astype(np.float64)


def _label_errors(X: Any) -> Any:
    """Return a context in which an invalid count is reported with its row and column labels, if `X` has them."""
    labels = (X.index, X.columns) if hasattr(X, "columns") and hasattr(X, "index") else ()
    return name_invalid_counts(*labels)
