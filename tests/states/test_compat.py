"""The functions of UNCURL's negative binomial mode."""

import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, sparse, special, stats

import exprmix as em


@pytest.fixture
def data(cells):
    """Genes x cells. The first gene is constant, so it is not overdispersed."""
    dense = cells.X.toarray().T.astype(float)
    dense[0] = 3
    return dense


def compute_objective(data, M, W, R):
    is_fitted = np.isfinite(R)
    x, means, sizes = data[is_fitted], (M @ W)[is_fitted], R[is_fitted, None]
    return ((x + sizes) * np.log(means + sizes) - special.xlogy(x, means)).sum() / is_fitted.sum()


def test_outputs_have_the_documented_shapes_and_values(data):
    M, W, R, ll = em.nb_estimate_state(data, 3, disp=False, normalize=False)
    is_overdispersed = data.mean(1) < 0.9 * data.var(1)
    assert (em.find_nb_genes(data) == is_overdispersed).all() and (np.isfinite(R) == is_overdispersed).all()
    assert (M.shape, W.shape) == ((200, 3), (3, 300)) and W.min() >= 0 and W.max() <= 1
    np.testing.assert_allclose(R[is_overdispersed], em.nb_fit(data[is_overdispersed])[1])
    assert ll == pytest.approx(compute_objective(data, M, W, R), rel=1e-6)
    assert (M @ W)[0].mean() == pytest.approx(3, rel=0.01)
    np.testing.assert_allclose(em.nb_estimate_state(data, 3, disp=False)[1], W / W.sum(0))


def test_genes_without_a_finite_r_do_not_move_the_weights(data):
    sizes = np.r_[np.inf, np.full(199, 10.0)]
    first = em.nb_estimate_state(data, 3, R=sizes[None], disp=False)
    data[0] = np.arange(300)
    second = em.nb_estimate_state(data, 3, R=sizes, disp=False)
    assert (first[1] == second[1]).all() and first[3] == second[3] and (first[2] == sizes).all()


def test_every_initialization_and_matrix_type_reaches_the_same_objective(data, cells):
    M, W, R, ll = em.nb_estimate_state(data, 3, disp=False)
    starts = [
        {"init_means": M},
        {"init_means": M[np.isfinite(R)], "init_weights": W},
        {"init_weights": cells.obs["true_state"].cat.codes},
        {"init_means": em.kmeans_pp(data, 3, random_state=0)[0]},
    ]
    for start in starts:
        clusters = 7 if "init_means" in start else 3
        assert em.nb_estimate_state(data, clusters, disp=False, **start)[3] == pytest.approx(ll, abs=0.02)
    for convert in (sparse.csc_matrix, pd.DataFrame):
        assert em.nb_estimate_state(convert(data), 3.0, disp=False)[3] == ll


def test_uncurls_other_arguments_are_accepted(data):
    np.testing.assert_array_equal(em.nb_fit(data, np.full(200, 0.5), np.ones(200), 1e-8, 100), em.nb_fit(data))
    M, _, _, ll = em.nb_estimate_state(data, 3, disp=False)
    noisy = M + np.random.default_rng(0).uniform(-0.5, 0.5, M.shape)
    assert noisy.min() < 0
    assert em.nb_estimate_state(data, 3, init_means=noisy, disp=False)[3] == pytest.approx(ll, abs=0.02)


def test_reaching_max_iters_warns(data):
    with pytest.warns(em.ExprmixWarning, match="not converged"):
        em.nb_estimate_state(data, 3, max_iters=1, inner_max_iters=2, disp=False)


def test_nb_fit_matches_the_scipy_optimum(data):
    P, R = em.nb_fit(data[:8])
    assert (P[0], R[0]) == (0, np.inf)
    for counts, p, r in zip(data[1:8], P[1:], R[1:], strict=True):
        best = optimize.minimize_scalar(
            lambda log, x=counts: -stats.nbinom.logpmf(x, np.exp(log), 1 / (1 + x.mean() / np.exp(log))).sum(),
            bounds=(-5, 10),
        )
        assert r == pytest.approx(np.exp(best.x), rel=1e-3)
        assert r * p / (1 - p) == pytest.approx(counts.mean())


def test_kmeans_pp_keeps_given_centres_and_assigns_by_poisson_deviance(data):
    centres, labels = em.kmeans_pp(data + 1, 4, data[:, :2] + 1, random_state=0)
    assert (centres[:, :2] == data[:, :2] + 1).all()
    assert (labels == stats.poisson.logpmf(data[..., None] + 1, centres[:, None]).sum(0).argmax(1)).all()


def test_initialize_from_assignments():
    np.testing.assert_allclose(em.initialize_from_assignments([2, 0], 3, 0.8), [[0.1, 0.8], [0.1, 0.1], [0.8, 0.1]])
    with pytest.raises(em.InputError, match="from 0 to 2"):
        em.initialize_from_assignments([3], 3)


def test_objective_on_pbmc_400_meets_the_reference_value(shared):
    adata = anndata.read_h5ad(shared / "data/counts/pbmc_400.h5ad")
    sizes = pd.read_csv(shared / "data/counts/pbmc_400_R.tsv", sep="\t", index_col=0).iloc[:, 0]
    assert em.nb_estimate_state(adata[:, sizes.index].X.T, 8, R=sizes.to_numpy(), disp=False)[3] <= 407.1
