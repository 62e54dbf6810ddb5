"""The kernels against the reference back end, and that against SciPy's densities and their numerical derivatives."""

import array_api_strict
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, stats

from exprmix.backends import get_backend
from exprmix.backends.array_api import ArrayApiBackend
from exprmix.backends.parameters import ModelParameters
from exprmix.backends.protocol import EXACT_BINS, FISHER_CURVATURE, MIN_RIDGE, STEP_CURVATURE
from exprmix.counts.in_memory import InMemoryCounts
from exprmix.counts.validation import validate_counts
from exprmix.model.cell_step import UnconstrainedShares
from exprmix.model.dispersion import SaturatedLikelihood
from exprmix.model.gene_step import compute_typical_curvature
from exprmix.model.likelihood import compute_log_likelihood

STRICT_BACKEND = ArrayApiBackend(array_api_strict)


class Case:
    """Seeded counts, with the model and loadings that generated them."""

    def __init__(self, seed, n_cells=70, n_genes=90, n_states=3, depth=200, dispersion=0.3, n_batches=2):
        rng = np.random.default_rng(seed)
        self.batch = rng.integers(n_batches, size=n_cells)
        self.model = ModelParameters(
            rng.dirichlet(np.ones(n_genes), n_states),
            dispersion * rng.lognormal(0, 0.5, n_genes),
            rng.lognormal(0, 0.3, (n_batches, n_genes)),
        )
        self.loadings = depth * rng.dirichlet(np.full(n_states, 3), n_cells)
        self.counts = rng.poisson(self.compute_means() * rng.gamma(5, 0.2, (n_cells, n_genes)))
        self.cells = InMemoryCounts(validate_counts(sparse.csr_array(self.counts)), self.batch, n_batches)

    def compute_means(self):
        return self.loadings @ self.model.profiles * self.model.batch_factors[self.batch]

    def compute_log_densities(self, means, dispersion=None):
        dispersion = self.model.dispersion if dispersion is None else dispersion
        if not dispersion.any():
            return stats.poisson.logpmf(self.counts, means)
        return stats.nbinom.logpmf(self.counts, 1 / dispersion, 1 / (1 + dispersion * means))

    def compute_slopes(self):
        """Return the slope of each entry's negative log density in loadings @ profiles, by central differences."""
        means = self.compute_means()
        difference = self.compute_log_densities(means * 0.9999) - self.compute_log_densities(means * 1.0001)
        return difference / (0.0002 * means) * self.model.batch_factors[self.batch]

    def compute_information(self):
        means = self.compute_means()
        return self.model.batch_factors[self.batch] ** 2 / (means + self.model.dispersion * means**2)


@given(
    seed=st.integers(0, 1000),
    n_cells=st.integers(1, 140),
    n_genes=st.integers(2, 140),
    n_states=st.integers(1, 9),
    depth=st.sampled_from([5, 300, 2000]),
    dispersion=st.sampled_from([0, 1e-4, 0.1, 5]),
)
def test_log_likelihood_matches_scipy(seed, n_cells, n_genes, n_states, depth, dispersion):
    case = Case(seed, n_cells, n_genes, n_states, depth, dispersion)
    expected = case.compute_log_densities(case.compute_means()).sum()
    actual = compute_log_likelihood(case.cells, case.model, case.loadings)
    interpolated_count = np.count_nonzero(case.counts > EXACT_BINS)  # their saturated term is interpolated
    assert actual == pytest.approx(expected, rel=1e-5, abs=1e-3 + 0.005 * interpolated_count)


@pytest.mark.parametrize("depth", [20, 1e4, 1e7])
@pytest.mark.parametrize("dispersion", [0, 0.01, 2])
def test_deviance_is_exact_at_any_depth(depth, dispersion):
    case = Case(0, depth=depth, dispersion=dispersion)
    expected = (case.compute_log_densities(case.counts) - case.compute_log_densities(case.compute_means())).sum()
    assert case.cells.compute_gene_statistics(case.model, case.loadings, None).half_deviance == pytest.approx(
        expected, 1e-5
    )


def assert_inverse_matches(derivatives, curvature):
    ridged = curvature * (1 + MIN_RIDGE * np.eye(curvature.shape[1]))
    np.testing.assert_allclose(np.linalg.inv(derivatives.invert_curvature(np.zeros(curvature.shape[:2]))), ridged, 1e-6)


@pytest.mark.parametrize("dispersion", [0, 0.3])
@pytest.mark.parametrize("n_states", [1, 4, 7])
def test_reference_derivatives_match_scipy_density(dispersion, n_states):
    case = Case(1, n_states=n_states, dispersion=dispersion)
    profiles, loadings, chunk = (
        case.model.profiles,
        case.loadings,
        STRICT_BACKEND.pack_counts(case.cells.counts, case.batch),
    )
    by_cell = chunk.compute_cell_derivatives(case.model, loadings, FISHER_CURVATURE)
    np.testing.assert_allclose(by_cell.gradient, case.compute_slopes() @ profiles.T, rtol=1e-3, atol=1e-5)
    assert_inverse_matches(by_cell, np.einsum("cg,kg,jg->ckj", case.compute_information(), profiles, profiles))
    by_gene = chunk.compute_gene_statistics(case.model, loadings, FISHER_CURVATURE).derivatives
    np.testing.assert_allclose(by_gene.gradient, case.compute_slopes().T @ loadings, rtol=1e-3, atol=0.05)
    assert_inverse_matches(by_gene, np.einsum("cg,ck,cj->gkj", case.compute_information(), loadings, loadings))


def test_dispersion_and_batch_slopes_match_finite_differences():
    case = Case(2)
    measures = (
        STRICT_BACKEND.pack_counts(case.cells.counts, case.batch)
        .compute_gene_statistics(case.model, case.loadings, None)
        .measures
    )
    dispersion, means = case.model.dispersion, case.compute_means()
    difference = case.compute_log_densities(means, dispersion * np.exp(1e-4)) - case.compute_log_densities(
        means, dispersion * np.exp(-1e-4)
    )
    actual = (
        measures.dispersion_slope.sum(0)
        + SaturatedLikelihood(case.cells.histogram, 70).interpolate_by_gene(dispersion)[1]
    )
    np.testing.assert_allclose(actual, difference.sum(0) / 2e-4, atol=0.02)

    by_entry = -case.compute_slopes() * (case.loadings @ case.model.profiles)
    expected = [by_entry[case.batch == batch].sum(0) for batch in range(2)]
    np.testing.assert_allclose(measures.scale_slope, expected, atol=1e-3)


@given(
    seed=st.integers(0, 1000),
    n_cells=st.integers(20, 140),
    n_genes=st.integers(20, 140),
    n_states=st.integers(1, 9),
    dispersion=st.sampled_from([0, 0.01, 2]),
    observed_share=st.sampled_from([FISHER_CURVATURE, STEP_CURVATURE]),
)
def test_kernels_match_the_reference(seed, n_cells, n_genes, n_states, dispersion, observed_share):
    case = Case(seed, n_cells, n_genes, n_states, dispersion=dispersion)
    model, loadings, prior = case.model, case.loadings, np.full((1, 1), 0.5)

    def generate_results(backend):
        chunk = backend.pack_counts(case.cells.counts, case.batch)
        by_cell, statistics = (
            chunk.compute_cell_derivatives(model, loadings, observed_share),
            chunk.compute_gene_statistics(model, loadings, observed_share),
        )
        for derivatives, factors in ((by_cell, loadings), (statistics.derivatives, model.profiles.T)):
            yield from (
                derivatives.gradient,
                derivatives.invert_curvature(1 / factors**2) / factors[:, None] / factors[:, :, None],
                derivatives.solve_newton_step(factors, (prior, prior / 50), 5),
            )
        mask = np.arange(n_cells) % 3 != 1
        diagonal = chunk.select_cells(mask).compute_cell_derivatives(
            model, loadings[mask], observed_share, diagonal=True
        )
        yield diagonal.solve_newton_step(loadings[mask], (prior, prior / 50), 5, model.typical_curvatures)
        diagonal = chunk.compute_gene_statistics(
            model, loadings, observed_share, diagonal=True, with_measures=False
        ).derivatives
        yield diagonal.solve_newton_step(model.profiles.T, (prior, prior / 50), 5, compute_typical_curvature(loadings))
        yield from statistics.stacked_measures
        yield from (chunk.totals, chunk.histogram, chunk.sum_squared_residuals(model, loadings))
        yield from (
            chunk.multiply_matrix(model.profiles.T),
            chunk.transform_counts(1 / loadings[:, 0], np.log1p).pool_cells(loadings),
        )

    for actual, expected in zip(generate_results(get_backend()), generate_results(STRICT_BACKEND), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=2e-4 * max(np.abs(expected).max(), 1e-3))


def test_unconstrained_share_covariance_matches_delta_method():
    case, sizes = Case(3, n_cells=40, depth=2000), np.array([1, 2, 0.5])
    free = UnconstrainedShares.from_chunk(case.cells.chunks[0], case.model, case.loadings, sizes)
    depths, profiles = (case.loadings @ sizes)[:, None, None], case.model.profiles
    jacobians = (np.eye(3) - (case.loadings * sizes)[:, :, None] / depths) * sizes / depths
    information = (
        np.einsum("cg,kg,jg->ckj", case.compute_information(), profiles, profiles) + np.diag(sizes**2) / depths**2
    )
    covariance = jacobians @ np.linalg.inv(information) @ jacobians.swapaxes(1, 2)
    np.testing.assert_allclose(free.variances, np.einsum("ckk->ck", covariance), rtol=1e-3)
    expected = np.einsum("ck,ckj->kj", case.loadings, covariance)
    np.testing.assert_allclose(free.sum_covariances(case.loadings), expected, rtol=1e-3)
