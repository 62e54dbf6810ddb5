"""The solver's trace and sweep count, against an objective that is computed with SciPy."""

import numpy as np
import pytest
from scipy import sparse, stats
from sklearn.exceptions import ConvergenceWarning

import exprmix as em
from exprmix.backends.parameters import ModelParameters
from exprmix.counts.in_memory import InMemoryCounts
from exprmix.counts.validation import validate_counts
from exprmix.model import solver
from exprmix.model.cell_step import PSEUDO_COUNT
from exprmix.model.gene_step import Objective, Priors
from exprmix.model.solver import StoppingRule

CELL_COUNT, GENE_COUNT, STATE_COUNT, INVERSE_DISPERSION = 120, 60, 3, 5
# Up to 32, the solver's log-likelihood interpolates nothing.
COUNTS = em.simulate.mixtures(CELL_COUNT, GENE_COUNT, STATE_COUNT, depth=200).X.toarray().clip(max=32)


def run_solver(max_sweeps):
    """Return the solution from a seeded random start."""
    rng = np.random.default_rng(0)
    profiles = rng.dirichlet(np.ones(GENE_COUNT), STATE_COUNT)
    model = ModelParameters(profiles, np.full(GENE_COUNT, 1 / INVERSE_DISPERSION), np.ones((1, GENE_COUNT)))
    loadings = rng.dirichlet(np.ones(STATE_COUNT), CELL_COUNT) * COUNTS.sum(1, keepdims=True)
    cells = InMemoryCounts(validate_counts(sparse.csr_array(COUNTS)))
    return solver.run_solver(cells, model, loadings, Priors(learn_dispersion=False), StoppingRule(1e-6, max_sweeps))


def compute_log_likelihood(means):
    return stats.nbinom.logpmf(COUNTS, INVERSE_DISPERSION, INVERSE_DISPERSION / (INVERSE_DISPERSION + means)).sum()


def compute_trace_row(solution):
    """Return the objective and the log-likelihood per cell."""
    factors = solution.loadings.astype(float), solution.model.profiles
    log_likelihood, saturated = compute_log_likelihood(factors[0] @ factors[1]), compute_log_likelihood(COUNTS)
    log_prior = PSEUDO_COUNT * sum(np.log(table / table.sum(1, keepdims=True)).sum() for table in factors)
    fitted_share = 1 - (1 - STATE_COUNT / CELL_COUNT) * (1 - STATE_COUNT / GENE_COUNT)  # of the degrees of freedom
    return np.array([fitted_share * saturated - log_likelihood - log_prior, log_likelihood]) / CELL_COUNT


@pytest.mark.parametrize("max_sweeps", [1, 2, 5, 12, 500])
def test_last_trace_row_describes_the_returned_solution(max_sweeps):
    solution = run_solver(max_sweeps)
    np.testing.assert_allclose(solution.trace[-1], compute_trace_row(solution), rtol=1e-5)


def test_solver_converges_below_every_earlier_objective():
    solution = run_solver(500)
    earlier = [compute_trace_row(run_solver(max_sweeps))[0] for max_sweeps in (1, 3, 9, 15)]
    assert solution.converged and solution.sweeps < 500
    assert (np.diff([*earlier, compute_trace_row(solution)[0]]) < 0).all()


def test_step_that_raises_the_objective_is_reverted(monkeypatch):
    expected, update_model, models = compute_trace_row(run_solver(500))[0], Objective.update_model, []

    def corrupt_sixth_step(*arguments):
        models.append(model := update_model(*arguments))
        return (
            ModelParameters(model.profiles[:, ::-1], model.dispersion, model.batch_factors)
            if len(models) == 6
            else model
        )

    monkeypatch.setattr(Objective, "update_model", corrupt_sixth_step)
    solution = run_solver(500)
    assert solution.sweeps > len(models) > 6  # a sweep that is reverted takes no step
    assert (np.diff(solution.trace[:, 0]) <= 0).all()
    assert compute_trace_row(solution)[0] == pytest.approx(expected, abs=0.01)


def test_n_iter_is_the_number_of_sweeps(monkeypatch):
    model = em.NBMixture(STATE_COUNT, init=COUNTS[:STATE_COUNT] + 1, max_iter=7, tol=0)
    with pytest.warns(ConvergenceWarning, match="7 sweeps"):
        assert model.fit(COUNTS).n_iter_ == 7
    run_sweep, calls = solver._run_sweep, []
    monkeypatch.setattr(solver, "_run_sweep", lambda *arguments: calls.append(1) or run_sweep(*arguments))
    model.set_params(max_iter=500, tol=1e-4).fit(COUNTS)
    assert model.converged_ and model.n_iter_ == len(calls) > len(model.trace_)
