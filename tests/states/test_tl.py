import numpy as np
import pandas as pd
import pytest
from anndata import AnnData, read_h5ad
from scipy import sparse

import exprmix as em


def join_notes(adata):
    return " ".join(adata.uns["states"]["notes"])


def has_valid_result(adata):
    weights, profiles = adata.obsm["states"], adata.varm["states"]
    return (
        np.allclose(weights.sum(1), 1) and np.allclose(profiles.sum(0), 1) and min(weights.min(), profiles.min()) >= 0
    )


def test_states_writes_documented_slots(fitted, error):
    weights = fitted.obsm["states"]
    assert has_valid_result(fitted) and error(fitted) < 0.035
    assert (fitted.obs["state"] == weights.argmax(1).astype(str)).all()
    assert (np.diff(weights.sum(0)) < 0).all()
    np.testing.assert_allclose(fitted.obs["state_depth"], fitted.X.sum(1).A1)
    assert fitted.uns["states"]["params"]["n_states"] == 4
    summary = fitted.uns["states"]["summary"]
    assert [*summary] == ["title", "kind", "family", "share", "stability"] and (summary["stability"] > 0.8).all()
    np.testing.assert_allclose(summary["share"], weights.mean(0), 1e-5)
    assert (
        fitted.obsm["X_states"].shape == (600, 4)
        and fitted.obs["state_cluster"].value_counts(sort=False).is_monotonic_decreasing
    )


def test_restarts_report_weight_correlations(cells):
    em.tl.states(cells, 3, n_restarts=3)
    assert cells.uns["states"]["stability"]["weight_correlation"].min() > 0.99 and "0.9): none" in join_notes(cells)


def test_copy_key_added_and_generator_seed(cells):
    copied = em.tl.states(cells, 3, key_added="programs", copy=True, rng=np.random.default_rng(5))
    assert "programs" not in cells.uns and "programs" in copied.obs
    em.tl.states(cells, 3)
    np.testing.assert_allclose(copied.obsm["programs"], cells.obsm["states"], atol=0.02)


def test_mask_or_highly_variable_selects_genes_and_all_get_profiles(cells, matching):
    cells.var["highly_variable"] = np.arange(200) < 150
    for mask, expected in ((None, cells.var["highly_variable"]), (np.arange(200) >= 50, np.arange(200) >= 50)):
        em.tl.states(cells, 3, mask_var=mask)
        assert (cells.var["states_fitted"] == expected).all()
        profiles = cells.varm["states"][:, matching(cells.obsm["true_weights"], cells.obsm["states"])]
        assert np.abs(profiles - cells.varm["true_profiles"]).sum(0).max() < 0.12


def test_default_gene_selection_keeps_markers():
    adata = em.simulate.mixtures(500, 4000, 3, depth=8000, marker_share=0.01)
    em.tl.states(adata, 3, n_restarts=1)
    assert adata.var["states_fitted"].sum() == 2000
    assert adata.var["states_fitted"][adata.var["marker_of"] >= 0].mean() > 0.97


def test_denoised_is_closer_to_truth_than_counts(fitted):
    truth = (fitted.obsm["true_weights"] @ fitted.varm["true_profiles"].T) * fitted.X.sum(1).A
    table = em.tl.denoised(fitted)
    assert np.abs(table - truth).mean(axis=None) < np.abs(fitted.X.toarray() - truth).mean() / 3
    pd.testing.assert_frame_equal(em.tl.denoised(fitted, ["gene9", "gene2"], [5]), table.iloc[[5], [8, 1]])
    np.testing.assert_allclose(em.tl.denoised(fitted, depth=100).sum(axis=1), 100, 1e-4)
    with pytest.raises(em.InputError, match="ACTB"):
        em.tl.denoised(fitted, "ACTB")


def test_composition_is_mean_weight_per_sample(fitted):
    expected = pd.DataFrame(fitted.obsm["states"]).groupby(fitted.obs["true_state"].to_numpy()).mean()
    np.testing.assert_allclose(em.tl.composition(fitted, "true_state"), expected, atol=1e-6)


@pytest.mark.filterwarnings("ignore")
def test_results_work_in_scanpy(fitted, tmp_path):
    import scanpy

    em.tl.markers(fitted)
    scanpy.pp.neighbors(fitted, use_rep="states", transformer="sklearn", method="gauss")  # UMAP compiles for minutes
    scanpy.tl.diffmap(fitted, n_comps=3)
    axes = scanpy.pl.embedding(fitted, "diffmap", color="state", show=False)
    assert [text.get_text() for text in axes.get_legend().get_texts()] == ["0", "1", "2", "3"]
    em.io.write_h5ad(fitted, tmp_path / "exprmix.h5ad")
    fitted.write_h5ad(tmp_path / "anndata.h5ad")
    for name in ("exprmix", "anndata"):
        reloaded = read_h5ad(tmp_path / f"{name}.h5ad")
        assert em.tl.denoised(reloaded).equals(em.tl.denoised(fitted))


def test_cells_without_usable_counts_keep_their_rows():
    counts = np.random.default_rng(0).poisson(np.kron(np.eye(2) * 6 + 1, np.ones((20, 10))))
    counts[0] = counts[1:9, :16] = 0
    adata = AnnData(counts)
    with pytest.warns(em.ExprmixWarning, match="9 of the cells have no counts"):
        em.tl.states(adata, 2, mask_var=np.arange(20) < 16, intervals=True)
    assert has_valid_result(adata) and (adata.obs["state"].isna() == (np.arange(40) < 9)).all()
    assert (adata.obsm["states_upper"] - adata.obsm["states_lower"])[:9].min() == 1
    assert np.isfinite(em.tl.markers(adata).iloc[:, 2:]).all(axis=None)


def test_zero_and_constant_genes_are_fitted(cells):
    cells.X = cells.X.toarray()
    cells.X[:, 3], cells.X[:, 4] = 0, 3
    em.tl.states(cells, 3)
    assert has_valid_result(cells) and not cells.varm["states"][3].any()
    assert em.tl.denoised(cells, [4]).mean(axis=None) == pytest.approx(3, rel=0.1)


@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize("location", ["counts", "raw", None])
def test_counts_are_detected_when_x_is_logged_or_scaled(cells, scale, location):
    expected = em.tl.states(cells, 3, copy=True).obsm["states"]
    if location == "raw":
        cells.raw = cells.copy()
    elif location:
        cells.layers[location] = cells.X.copy()
    logged = np.log1p(cells.X.toarray() / cells.X.sum(1).A * 1e4)
    cells.X = (logged - logged.mean(0)) / logged.std(0) if scale else logged
    if location is None:
        with pytest.raises(em.InputError, match=r"needs raw counts.*(scaled|log).*layer"):
            em.tl.states(cells, 3)
        return
    with pytest.warns(em.ExprmixWarning, match=f"counts in .*{location} are used"):
        em.tl.states(cells, 3)
    assert (cells.obsm["states"] == expected).all()
    assert (em.tl.markers(cells)["qvalue"] < 0.05).sum() > 20


@pytest.mark.filterwarnings("ignore:Using the fractional counts")
def test_fractional_counts_are_fitted(cells, error):
    cells.X.data *= np.random.default_rng(0).uniform(0.9, 1, cells.X.nnz).astype(np.float32)
    em.tl.states(cells, 3)
    markers = em.tl.markers(cells).query("qvalue < 0.05")
    assert error(cells) < 0.04 and (cells.var["marker_of"][markers["gene"]] >= 0).mean() > 0.95


@pytest.mark.parametrize("value", [-1, np.nan, np.inf])
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_matrix, sparse.csc_matrix])
def test_error_names_first_invalid_count(cells, value, convert):
    dense = cells.X.toarray()
    dense[200, 9] = dense[250, 2] = value
    cells.X = convert(dense)
    with pytest.raises(em.InputError, match="'cell201' and gene 'gene10'"):
        em.tl.states(cells, 3)


def test_outlier_count_does_not_degrade_fit(cells, error, matching):
    clean = error(em.tl.states(cells, 3, copy=True))
    cells.X = cells.X.toarray()
    cells.X[0, 0] = 1e7
    with pytest.warns(em.ExprmixWarning, match="were cut down"):
        em.tl.states(cells, 3)
    assert has_valid_result(cells) and error(cells) < 1.2 * clean
    profiles = cells.varm["states"][1:, matching(cells.obsm["true_weights"], cells.obsm["states"])]
    assert np.abs(profiles - cells.varm["true_profiles"][1:]).sum(0).max() < 0.12


def test_bulk_depths_are_fitted(error):
    adata = em.simulate.mixtures(60, 1000, 3, depth=3e7, inverse_dispersion=30)
    em.tl.states(adata, 3)
    assert has_valid_result(adata) and error(adata) < 0.02


def test_extreme_numbers_of_states(cells):
    em.tl.states(cells, 1, intervals=True)
    np.testing.assert_allclose(cells.varm["states"][:, 0], cells.X.sum(0).A1 / cells.X.sum(), rtol=0.1)
    assert em.tl.markers(cells)["qvalue"].min() == 1
    narrow = AnnData(np.random.default_rng(0).poisson(5, (100, 5)))
    with pytest.warns(em.ExprmixWarning, match="Redundant"):
        em.tl.states(narrow, 5)
    assert has_valid_result(narrow)
    with pytest.raises(em.InputError, match="K = 6 is more than the number of fitted genes, 5"):
        em.tl.states(narrow, 6)
    with pytest.raises(em.InputError, match="K = 5 is more than the number of cells with counts, 4"):
        em.tl.states(cells[:4].copy(), 5)


def test_redundant_states_are_reported():
    adata = em.simulate.mixtures(500, 300, 2)
    with pytest.warns(em.ExprmixWarning, match="Redundant"):
        em.tl.states(adata, 6)
    assert adata.uns["states"]["stability"]["redundant"].sum() == 4


@pytest.mark.filterwarnings("ignore::exprmix.ExprmixWarning")
def test_matrix_size_exceeds_32_bits():
    rng = np.random.default_rng(0)
    coordinates = np.r_[rng.integers(70_000, size=100_000), 69_999], np.r_[rng.integers(40_000, size=100_000), 39_999]
    adata = AnnData(sparse.csr_array((np.ones(100_001), coordinates), (70_000, 40_000)))
    em.tl.states(adata, 2, n_restarts=1)
    assert has_valid_result(adata) and adata.obs["state_depth"].sum() == 100_001


@pytest.mark.filterwarnings("ignore:.*names are not unique")
def test_duplicate_names_are_kept_and_not_matched(cells):
    expected = em.tl.states(cells, 3, copy=True)
    cells.var_names, cells.obs_names = ["A", "A", "A-1", *cells.var_names[3:]], ["AAC", "AAC", *cells.obs_names[2:]]
    em.tl.states(cells, 3)
    assert (cells.varm["states"] == expected.varm["states"]).all()
    assert (em.tl.markers(cells)["gene"] == "A").sum() == 6
    with pytest.warns(em.ExprmixWarning, match="ambiguous.*: A"):
        em.tl.project(cells[:, ::-1].copy(), cells)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_states": "many"}, "whole number"),
        ({"batch_key": "donor"}, "no column 'donor'.*true_state, batch"),
        ({"layer": "umi"}, "no layer 'umi'"),
        ({"mask_var": np.zeros(200, bool)}, "No gene"),
        ({"mask_var": [True]}, "each of the 200 genes"),
    ],
)
def test_invalid_options_leave_adata_unchanged(cells, options, message):
    with pytest.raises(em.InputError, match=message):
        em.tl.states(cells, **options)
    assert "states" not in cells.uns
