from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import exprmix as em

MODEL_DIRECTORY = Path(__file__).parent / "models"


def project_copy(query, reference, **options):
    return em.tl.project(query.copy(), reference, copy=True, **options)


def test_projection_of_training_cells_matches_fitted_weights(fitted, tmp_path):
    em.tl.save_model(fitted, tmp_path / "model.h5ad")
    assert anndata.read_h5ad(tmp_path / "model.h5ad").n_obs == 0
    extra = anndata.concat([fitted, anndata.AnnData(np.ones((600, 5)), fitted.obs[[]])], axis=1)
    for reference in (fitted, tmp_path / "model.h5ad"):
        for query in (fitted, fitted[:, ::-1], extra):
            np.testing.assert_allclose(project_copy(query, reference).obsm["states"], fitted.obsm["states"], atol=2e-3)
    np.testing.assert_allclose(project_copy(fitted[9], fitted).obsm["states"], fitted.obsm["states"][[9]], atol=2e-3)


@pytest.fixture(scope="module")
def _three_types():
    adata = em.simulate.mixtures(240, 150, 3, depth=1500, concentration=0.01)
    em.tl.states(adata, 3)
    em.tl.states(adata, 3, key_added="coarse")
    return adata


@pytest.fixture
def three_types(_three_types):
    return _three_types.copy()


@pytest.mark.parametrize("reference_form", ["model", "result", "anndata", "projection"])
@pytest.mark.parametrize(
    "rename",
    [
        lambda clusters: clusters.cat.rename_categories(["T", "B", "NK"]),
        lambda clusters: clusters.cat.rename_categories(["2", "0", "1"]),
        lambda clusters: clusters.map({"0": "T", "1": "B", "2": "T"}),
    ],
    ids=["renamed", "permuted", "merged"],
)
def test_model_keeps_renamed_clusters(three_types, tmp_path, rename, reference_form):
    query, reference = anndata.AnnData(three_types.to_df()), tmp_path / "reference.h5ad"
    clusters = three_types.obs["state_cluster"] = rename(three_types.obs["state_cluster"])
    if reference_form == "anndata":
        reference = three_types
    elif reference_form == "result":
        three_types.write_h5ad(reference)
    else:
        em.tl.save_model(three_types if reference_form == "model" else project_copy(query, three_types), reference)
    em.tl.annotate(query, reference)
    assert (query.obs["predicted_label"].astype(str) == clusters.astype(str)).mean() > 0.95
    em.tl.project(query, reference)
    assert (query.obs["state"].map(query.uns["states"]["summary"]["family"]).astype(str) == clusters).mean() > 0.95


@pytest.mark.parametrize(
    ("labels", "expected"), [(["T", "B", "NK"], ["T", "B", "NK"]), (["T", "B", "T"], ["T (0)", "B", "T (2)"])]
)
def test_model_keeps_renamed_states_and_accepts_key_of_fit(three_types, tmp_path, labels, expected):
    three_types.obs["coarse"] = three_types.obs["coarse"].map(dict(zip("012", labels, strict=True)))
    em.tl.save_model(three_types, path := tmp_path / "model.h5ad", key="coarse")
    three_types.write_h5ad(tmp_path / "result.h5ad")
    for reference in (path, anndata.read_h5ad(path), tmp_path / "result.h5ad", three_types):
        query = project_copy(three_types, reference, key="coarse", key_added="new")
        assert query.uns["new"]["names"] == expected == [*query.uns["new"]["summary"].index]
        np.testing.assert_allclose(query.obsm["new"], three_types.obsm["coarse"], atol=2e-3)
    em.tl.annotate(query, path)
    assert set(query.obs["predicted_label"].cat.categories) == set(labels)
    with pytest.raises(em.InputError, match=r"no fitted states under uns\['course'\]"):
        project_copy(three_types, tmp_path / "result.h5ad", key="course")


def test_unrelated_state_column_does_not_rename_states(three_types):
    three_types.obs["state"] = pd.Categorical(["ill", "well", "unknown"] * 80)
    assert project_copy(three_types, three_types, key_added="new").uns["new"]["names"] == ["0", "1", "2"]


def test_missing_genes_are_not_treated_as_zeros(fitted):
    assert np.abs(project_copy(fitted[:, :260], fitted).obsm["states"] - fitted.obsm["states"]).mean() < 0.015
    with pytest.warns(em.ExprmixWarning, match="overlap is poor"):
        project_copy(fitted[:, :150], fitted)
    with pytest.raises(em.InputError, match="overlap is too poor"):
        project_copy(fitted[:, :30], fitted)
    with pytest.raises(em.InputError, match="transposed"):
        project_copy(anndata.AnnData(fitted.to_df().T), fitted)


def test_cells_of_novel_state_are_flagged():
    adata = em.simulate.mixtures(1500, 500, 4, concentration=0.05)
    novel = adata.obsm["true_weights"][:, 0]
    reference = em.tl.states(adata[novel < 0.01].copy(), 3, copy=True)
    flagged = project_copy(adata, reference).obs["state_poor_fit"]
    assert flagged[novel > 0.9].mean() > 0.95 and flagged[novel < 0.01].mean() < 0.01


def test_new_batch_gets_learned_factors(error):
    adata = em.simulate.mixtures(1800, 300, 3, n_batches=3)
    reference = em.tl.states(adata[adata.obs["batch"] != "2"].copy(), 3, batch_key="batch", copy=True)
    np.testing.assert_allclose(project_copy(reference, reference).obsm["states"], reference.obsm["states"], atol=2e-3)
    new = project_copy(adata[adata.obs["batch"] == "2"], reference)
    assert error(new) < 1.5 * error(reference) and new.obs["state_poor_fit"].mean() < 0.02


def test_format_1_model_projects_correctly():
    model = anndata.read_h5ad(MODEL_DIRECTORY / "format-1.h5ad")
    assert model.uns["states"]["format"] == 1
    weights = np.array([[1, 0, 0], [0.2, 0.3, 0.5]])
    profiles = model.varm["states"] * model.varm["states_batch_factors"][:, [1]]
    counts = np.round([[3e5], [7e5]] * weights @ (profiles / profiles.sum(0)).T)
    query = anndata.AnnData(sparse.csr_matrix(counts), pd.DataFrame({"batch": "1"}, ["a", "b"]), model.var[[]])
    em.tl.project(query, MODEL_DIRECTORY / "format-1.h5ad")
    np.testing.assert_allclose(query.obsm["states"], weights, atol=0.01)
    assert query.uns["states"]["names"] == ["0", "1", "named"]


def test_invalid_model_files_are_rejected(fitted, cells, tmp_path):
    em.tl.save_model(fitted, tmp_path / "newer.h5ad")
    with h5py.File(tmp_path / "newer.h5ad", "r+") as file:
        file["uns/states/format"][()] = 2
    em.io.write_h5ad(cells, tmp_path / "counts.h5ad")
    (tmp_path / "text.h5ad").write_text("gene,cell")
    messages = {
        "newer": "format 2.*Upgrade",
        "counts": "no fitted states",
        "text": "not a saved model",
        "gone": "No such",
    }
    for name, message in messages.items():
        with pytest.raises(em.InputError, match=message):
            em.tl.project(fitted, tmp_path / f"{name}.h5ad")
