"""`NBMixture`: accuracy, input formats and the scikit-learn interface."""

import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor

import anndata
import numpy as np
import pytest
from scipy import optimize, sparse, stats
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

import exprmix as em


def fit_weights(counts, **options):
    return em.NBMixture(3, **options).fit_transform(counts)


@pytest.mark.filterwarnings("ignore")
def test_passes_sklearn_estimator_checks():
    check_estimator(em.NBMixture(2))


def test_weights_depths_and_dispersions_are_recovered(error):
    adata = em.simulate.mixtures(2000, 300, 4, depth=3000, inverse_dispersion=5)
    model = em.NBMixture(4)
    weights = model.fit_transform(adata.X)
    assert error(adata, weights) < 0.03
    np.testing.assert_allclose([*weights.sum(1), *model.components_.sum(1)], 1)
    assert (np.diff(weights.sum(0)) <= 0).all()
    assert np.corrcoef(model.depth_, adata.X.sum(1).A1)[0, 1] > 0.98
    ratios = np.log(model.inverse_dispersion_ / adata.var["true_inverse_dispersion"])
    assert abs(ratios.median()) < 0.05
    assert ratios.abs().median() < 0.08


@pytest.mark.parametrize("size", [3.0, np.inf])
def test_cell_loadings_match_the_scipy_optimum(cells, size):
    model = em.NBMixture(3, inverse_dispersion=size)
    loadings = model.fit_transform(cells.X) * model.depth_[:, None]
    np.testing.assert_allclose(model.inverse_dispersion_, size)

    def compute_loss(loading, counts):
        means = loading @ model.components_
        density = stats.poisson(means) if np.isinf(size) else stats.nbinom(size, size / (size + means))
        return -density.logpmf(counts).sum()

    for loading, counts in zip(loadings[:5], cells.X[:5].toarray(), strict=True):
        best = optimize.minimize(compute_loss, loading + 50, (counts,), "Nelder-Mead", bounds=[(1e-6, None)] * 3)
        assert compute_loss(loading, counts) < best.fun + 0.05


def test_tighten_lowers_the_weight_error(error):
    adata = em.simulate.mixtures(2000, 500, 5, depth=500)
    plain, tight = (em.NBMixture(5, tighten=tighten).fit_transform(adata.X) for tighten in (False, True))
    assert error(adata, tight) < 0.8 * error(adata, plain)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_more_sweeps_never_lower_scipys_likelihood(cells):
    def compute_log_likelihood(sweeps):
        model = em.NBMixture(4, inverse_dispersion=5, max_iter=sweeps, tighten=False)
        means = model.fit_transform(cells.X) * model.depth_[:, None] @ model.components_
        return stats.nbinom.logpmf(cells.X.toarray(), 5, 5 / (5 + means)).sum() / cells.n_obs

    gains = np.diff([compute_log_likelihood(sweeps) for sweeps in range(1, 25)])
    assert gains.min() > -0.01 and gains.sum() > 0.3


def test_a_rare_state_is_recovered():
    adata = em.simulate.mixtures(12_000, 400, 5, concentration=0.03)
    rare = adata.obsm["true_weights"][:, 0]
    adata = adata[np.r_[np.flatnonzero(rare < 1e-3)[:3000], np.flatnonzero(rare > 0.95)[:12]]]
    dominant = em.NBMixture(5).fit_transform(adata.X).argmax(1)
    assert (dominant == dominant[-1]).tolist() == [False] * 3000 + [True] * 12


def test_a_huge_count_has_the_same_weights_when_fitted_and_when_transformed(cells):
    counts, model = cells.X.toarray(), em.NBMixture(3)
    counts[0, 0] = 1e7
    with pytest.warns(em.ExprmixWarning, match="were cut down"):
        weights = model.fit_transform(counts)
        cells = em.tl.states(anndata.AnnData(counts), 3, copy=True)
    np.testing.assert_allclose(model.transform(counts), weights, atol=1e-3)
    np.testing.assert_allclose(
        em.tl.project(cells[:1], cells, copy=True).obsm["states"], cells.obsm["states"][:1], atol=1e-3
    )


def test_init_resumes_an_unconverged_fit(cells):
    with pytest.warns(ConvergenceWarning, match="3 sweeps"):
        stopped = em.NBMixture(3, max_iter=3, tighten=False).fit(cells.X)
    converged = em.NBMixture(3, tighten=False).fit(cells.X)
    resumed = em.NBMixture(3, init=stopped.components_, tighten=False).fit(cells.X)
    assert converged.converged_ and not stopped.converged_
    assert resumed.trace_[-1] == pytest.approx(converged.trace_[-1], abs=0.05)
    assert resumed.trace_[0] < converged.trace_[0]


def test_weights_do_not_depend_on_the_thread_count():
    counts = em.simulate.mixtures(2500, 150, 3).X
    one, two, three = (fit_weights(counts, n_threads=count) for count in (1, 2, 3))
    assert (one == two).all() and (one == three).all()


def reverse_indices(counts):
    flipped = counts[:, ::-1].tocsr()
    return sparse.csr_matrix((flipped.data, counts.shape[1] - 1 - flipped.indices, flipped.indptr), counts.shape)


def duplicate_entries(counts):
    half = np.floor(counts.data / 2)  # some are stored zeros
    data = np.column_stack([half, counts.data - half]).ravel()
    return sparse.csr_matrix((data, counts.indices.repeat(2), 2 * counts.indptr), counts.shape)


def convert_indices_to_int64(counts):
    counts = counts.copy()
    counts.indices, counts.indptr = counts.indices.astype(np.int64), counts.indptr.astype(np.int64)
    return counts


def make_read_only(counts):
    dense = counts.toarray()
    dense.flags.writeable = False
    return dense


DTYPES = ("uint8", "uint16", "int32", "int64", "float64")
CONVERTERS = {
    **{dtype: lambda counts, dtype=dtype: counts.astype(dtype) for dtype in DTYPES},
    "unsorted": reverse_indices,
    "duplicated": duplicate_entries,
    "int64_indices": convert_indices_to_int64,
    "read_only": make_read_only,
    "csc_array": sparse.csc_array,
    "coo_array": sparse.coo_array,
    "fortran": lambda counts: counts.toarray("F"),
    "view": lambda counts: counts.toarray().repeat(2, 1)[:, ::2],
}


@pytest.mark.parametrize("matrix_format", CONVERTERS)
def test_every_matrix_format_gives_the_same_result_and_is_not_modified(cells, matrix_format):
    cells.X = cells.X.minimum(255)
    expected = em.tl.states(cells, 3, copy=True).obsm["states"]
    matrix = CONVERTERS[matrix_format](cells.X)
    before, direct = pickle.dumps(matrix.data if sparse.issparse(matrix) else matrix), fit_weights(cells.X)
    assert (fit_weights(matrix) == direct).all()
    if matrix_format != "coo_array":  # which AnnData rejects
        cells.X = None
        cells.X = matrix
        assert (em.tl.states(cells, 3, copy=True).obsm["states"] == expected).all()
    assert pickle.dumps(matrix.data if sparse.issparse(matrix) else matrix) == before


def test_transform_gives_the_fitted_weights_together_or_singly(cells):
    model = em.NBMixture(3)
    weights = model.fit_transform(cells.X)
    np.testing.assert_allclose(model.transform(cells.X), weights, atol=1e-3)
    np.testing.assert_allclose(model.transform(cells.X[[7]]), weights[[7]], atol=1e-3)


def test_supports_pipelines_grid_search_and_pandas_output(cells):
    search = GridSearchCV(em.NBMixture(), {"n_states": [1, 2, 3, 8]}, cv=2).fit(cells.X)
    assert search.best_params_ == {"n_states": 3}
    pipeline = make_pipeline(em.NBMixture(3), LogisticRegression()).fit(cells.X, cells.obs["true_state"])
    assert pipeline.score(cells.X, cells.obs["true_state"]) > 0.9
    table = em.NBMixture(3).set_output(transform="pandas").fit_transform(cells.to_df())
    assert table.index.equals(cells.obs_names) and table.shape[1] == 3


@pytest.mark.filterwarnings("ignore:.*fork")
def test_results_are_equal_after_pickling_and_in_threads_and_forks(cells):
    model = em.NBMixture(3)
    weights = model.fit_transform(cells.X)
    assert (pickle.loads(pickle.dumps(model)).transform(cells.X) == model.transform(cells.X)).all()
    with ThreadPoolExecutor(2) as pool:
        assert all((run == weights).all() for run in pool.map(lambda _: clone(model).fit_transform(cells.X), range(2)))
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert (pool.apply_async(clone(model).fit_transform, (cells.X,)).get(120) == weights).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_states": 0}, "at least 1"),
        ({"n_states": 2.5}, "whole number"),
        ({"n_states": 101}, "limit of 100"),
        ({"inverse_dispersion": -1}, "above 0"),
        ({"inverse_dispersion": [1, 2]}, "each of 200"),
        ({"init": np.ones((2, 2))}, "states x genes"),
        ({"n_threads": 0}, "threads"),
    ],
)
def test_invalid_options_are_rejected(cells, options, message):
    with pytest.raises(em.InputError, match=message):
        em.NBMixture(**options).fit(cells.X)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("counts", [np.zeros((70, 3)), np.full((1, 30), 1e4), np.arange(30.0)[:, None]])
def test_degenerate_matrices_give_finite_weights(counts):
    np.testing.assert_allclose(em.NBMixture(5).fit_transform(counts).sum(1), 1)


def test_out_of_range_sparse_indices_are_rejected(cells):
    cells.X.indices[5] = 10_000
    with pytest.raises(em.InputError, match="outside its shape"):
        fit_weights(cells.X)
