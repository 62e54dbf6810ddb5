from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest

import exprmix as em
from exprmix.mapping import annotation


def annotate_query(query, reference, **options):
    return em.tl.annotate(query, reference, **{"labels_key": "type"} | options, copy=True).obs


def get_lineages(labels):
    return labels.astype(str).str.split().str[0]


def test_shifted_query_has_correct_labels_and_calibrated_probabilities(tissue, reference):
    obs = annotate_query(tissue.cells([300] * 5, tissue.shift), reference)
    assert (get_lineages(obs["predicted_label"]) == get_lineages(obs["type"])).mean() > 0.99
    t_cells = obs[get_lineages(obs["type"]) == "T"]
    is_correct = t_cells["predicted_label"] == t_cells["type"]
    assert is_correct.mean() > 0.65 and -0.03 < is_correct.mean() - t_cells["predicted_probability"].mean() < 0.15
    assert set(obs["predicted_runner_up"].dropna()) == {"T naive", "T memory"}
    assert (obs["predicted_runner_up"].notna() == (obs["predicted_probability"] <= 0.8)).mean() > 0.99


@pytest.mark.parametrize("sizes", [[150, 0, 0, 0, 0], [0, 0, 150, 0, 0], [0, 80, 80, 0, 0], [1, 0, 0, 0, 0]])
@pytest.mark.filterwarnings("ignore:No shift")
def test_query_of_one_or_two_types_is_labelled(tissue, reference, sizes):
    obs = annotate_query(tissue.cells(sizes, tissue.shift), reference)
    assert (obs["predicted_label"] == obs["type"]).mean() > 0.98


@pytest.mark.parametrize("sample_size", [10_000, 400])
def test_novel_type_is_unassigned(tissue, reference, monkeypatch, sample_size):
    monkeypatch.setattr(annotation, "MAX_SAMPLED_CELLS", sample_size)
    query = tissue.cells([200] * 5, tissue.shift)
    em.tl.annotate(query, reference[reference.obs["type"] != "B"], labels_key="type")
    is_unassigned, is_b = query.obs["predicted_label"].isna(), query.obs["type"] == "B"
    assert is_unassigned[is_b].mean() > 0.95 and is_unassigned[~is_b].mean() < 0.02
    assert (query.obs["predicted_probability"][is_unassigned] == 0).all()
    markers = query.uns["predicted"]["summary"].loc["(unassigned)", "query_markers"].split(", ")
    assert set(markers) <= set(query.var_names[:40])


def test_shift_is_fitted_per_batch(tissue, reference):
    batches = {"unshifted": tissue.cells([60] * 5), "shifted": tissue.cells([60] * 5, tissue.shift**2)}
    obs = annotate_query(anndata.concat(batches, label="lab", index_unique="-"), reference, batch_key="lab")
    assert (get_lineages(obs["predicted_label"]) == get_lineages(obs["type"])).groupby(
        obs["lab"], observed=True
    ).mean().min() > 0.97


def test_label_may_contain_two_types(tissue, reference):
    reference.obs["type"] = reference.obs["type"].replace({"B": "other", "Mono": "other"})
    obs = annotate_query(tissue.cells([80] * 5, tissue.shift), reference)
    assert (obs["predicted_label"][obs["type"].isin(["B", "Mono"])] == "other").mean() > 0.98


def test_saved_model_serves_as_reference(tissue, reference, tmp_path):
    reference.obs["lineage"] = get_lineages(reference.obs["type"])
    em.tl.states(reference)
    em.tl.save_model(reference, tmp_path / "model.h5ad", labels_key="lineage")
    obs = annotate_query(tissue.cells([80] * 5, tissue.shift)[:, 30:].copy(), tmp_path / "model.h5ad", labels_key=None)
    assert (obs["predicted_label"] == get_lineages(obs["type"])).mean() > 0.98


def test_format_1_model_labels_by_state():
    path = Path(__file__).parents[1] / "states/models/format-1.h5ad"
    model, states = anndata.read_h5ad(path), np.arange(90) % 3
    query = anndata.AnnData(np.random.default_rng(0).poisson(2000 * model.varm["states"].T[states]), var=model.var[[]])
    with pytest.warns(em.ExprmixWarning, match="each state is a type"):
        em.tl.annotate(query, path)
    assert query.obs["predicted_label"].tolist() == np.array(["0", "1", "named"])[states].tolist()


def test_result_is_invariant_to_gene_order_storage_and_threads(tissue, reference, tmp_path):
    query = tissue.cells([40] * 5, tissue.shift)
    query.X[7] = 0
    query.write_h5ad(tmp_path / "query.h5ad")
    with pytest.warns(em.ExprmixWarning, match="no counts"):
        first = annotate_query(query, reference, threads=1)
        others = [
            annotate_query(variant, reference)
            for variant in (query[:, ::-1].copy(), em.read(tmp_path / "query.h5ad", lazy=True))
        ]
    assert pd.isna(first["predicted_label"].iloc[7]) and first.index.equals(query.obs_names)
    for other in others:
        np.testing.assert_allclose(other["predicted_probability"], first["predicted_probability"], atol=1e-3)


def test_user_column_is_not_overwritten(tissue, reference):
    query = tissue.cells([20] * 5)
    for _ in range(2):
        em.tl.annotate(query, reference, labels_key="type")
    query.obs["predicted_label"] = "mine"
    with pytest.raises(em.InputError, match="predicted_label"):
        em.tl.annotate(query, reference, labels_key="type")


def test_project_removes_shift_and_flags_novel_type(tissue, reference):
    model = em.tl.states(reference[reference.obs["type"] != "B"].copy(), labels_key="type", copy=True)
    query = tissue.cells([100] * 5, tissue.shift)
    flagged, is_b = em.tl.project(query, model, copy=True).obs["state_poor_fit"], query.obs["type"] == "B"
    assert flagged[is_b].mean() > 0.95 and flagged[~is_b].mean() < 0.05
    assert em.tl.project(query, model, new_batch=False, copy=True).obs["state_poor_fit"][~is_b].mean() > 0.5
    single_type = em.tl.project(tissue.cells([0, 0, 100, 0, 0], tissue.shift), model, copy=True)
    assert (single_type.obs["state"] == "NK").all()
