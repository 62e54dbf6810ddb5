"""Departures of real tissues from the model: rare types, outlier cells, droplets, doublets and ambient RNA."""

import anndata
import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from scipy import sparse
from sklearn.metrics import adjusted_rand_score, normalized_mutual_info_score

import exprmix as em


def simulate_tissue(sizes, seed=0, n_genes=600, depths=1500, ambient=0.0):
    """Return pure cell types of the given `sizes`, each with twenty markers."""
    rng, types = np.random.default_rng(seed), np.repeat(np.arange(len(sizes)), sizes)
    profiles = rng.lognormal(0, 1, n_genes) * np.where(
        np.arange(n_genes) // 20 == np.arange(len(sizes))[:, None], 8, 0.5
    )
    shares = (profiles / profiles.sum(1, keepdims=True))[types]
    shares = (1 - ambient) * shares + ambient * shares.mean(0)
    means = shares * (np.broadcast_to(depths, len(sizes))[types] * rng.lognormal(0, 0.3, len(types)))[:, None]
    counts = sparse.csr_matrix(rng.poisson(rng.gamma(8, means / 8)).astype(np.float32))
    return AnnData(
        counts, pd.DataFrame({"type": types}).rename(str), pd.DataFrame(index=[f"g{n}" for n in range(n_genes)])
    )


def append_rows(adata, counts):
    return AnnData(sparse.vstack([adata.X, sparse.csr_matrix(counts)], "csr"), var=adata.var[[]])


def find_significant_markers(adata):
    return em.tl.markers(adata).query("qvalue <= 0.05")


@pytest.mark.parametrize(
    "departure",
    [{}, {"ambient": 0.2}, {"depths": [500, 1000, 2000, 6000, 700]}, {"n_genes": 5000, "depths": 4000}],
    ids=str,
)
def test_each_type_has_a_state_a_cluster_and_markers_however_rare(departure):
    adata = simulate_tissue([700, 400, 200, 40, 9], **departure)
    em.tl.states(adata)
    summary = adata.uns["states"]["summary"]
    assert len(summary) == 5 and (summary["kind"] == "type").all() and summary["family"].is_unique
    assert adjusted_rand_score(adata.obs["type"], adata.obs["state"]) == 1
    assert (adata.obs["state_cluster"].astype(int) == adata.obs["type"]).all()
    markers, state_types = find_significant_markers(adata), adata.obs.groupby("state", observed=True)["type"].first()
    assert (markers["gene"].str[1:].astype(int) // 20 == state_types[markers["state"]].to_numpy()).mean() > 0.97
    assert markers.groupby("state", observed=False).size().min() >= 10
    assert all(int(title.split(",")[0][1:]) // 20 == state_types[state] for state, title in summary["title"].items())


def test_doublets_are_mixtures_and_get_no_state():
    adata = simulate_tissue([500, 400, 300])
    adata = em.tl.states(append_rows(adata, adata.X[:80] + adata.X[500:580]), copy=True)
    assert adata.obsm["states"].shape[1] == 3
    np.testing.assert_allclose(adata.obsm["states"][-80:].mean(0), [0.5, 0.5, 0], atol=0.07)


def test_noise_in_many_genes_has_one_state_and_one_cluster():
    adata = em.tl.states(simulate_tissue([900], n_genes=6000, depths=3000), copy=True)
    assert adata.obsm["states"].shape[1] == 1 == adata.obs["state_cluster"].nunique()


@pytest.mark.parametrize(("prefix", "kind"), [("ISG", "programme"), ("RPL", "technical"), ("MT-CO", "technical")])
def test_a_state_shared_by_types_is_a_programme_or_technical(prefix, kind):
    adata, rng = simulate_tissue([400, 300, 300]), np.random.default_rng(1)
    extra = rng.poisson(rng.uniform(0, 8, (1000, 1)) * np.ones(30))
    adata = anndata.concat(
        [adata, AnnData(sparse.csr_matrix(extra), var=pd.DataFrame(index=[f"{prefix}{n}" for n in range(30)]))],
        axis=1,
        merge="first",
    )
    em.tl.states(adata, 4)
    summary = adata.uns["states"]["summary"]
    assert [*summary["kind"]] == ["type"] * 3 + [kind] and prefix in summary["title"].iloc[3]
    assert adjusted_rand_score(adata.obs["type"], adata.obs["state_cluster"]) == 1
    em.tl.states(adata, exclude_genes=f"{prefix.lower()}*")
    assert adata.obsm["states"].shape[1] == 3 and adata.var["states_fitted"].sum() == 600


@pytest.mark.parametrize("is_fitted", [True, False])
def test_outlier_counts_do_not_enter_the_profiles(is_fitted):
    adata = simulate_tissue([300, 200])
    counts = adata.X.toarray()
    counts[:, -3:], counts[-2:, -3:] = 0, 900
    adata.X = counts
    em.tl.states(adata, 2, mask_var=np.arange(600) < 597 + 3 * is_fitted)
    assert adata.varm["states"][-3:].max() < 2e-4  # without clipping, 3e-3 in the second state
    assert not find_significant_markers(adata)["gene"].isin(adata.var_names[-3:]).any()


def test_a_few_cells_of_two_types_give_two_states():
    means = np.array([[9] * 15 + [1] * 15 + [5] * 15, [1] * 15 + [9] * 15 + [5] * 15]).repeat(20, 0)
    runs = [em.tl.states(AnnData(np.random.default_rng(seed).poisson(means)), copy=True) for seed in range(20)]
    assert [run.obsm["states"].shape[1] for run in runs] == [2] * 20


def test_markers_are_exact_when_most_genes_differ():
    means = np.array([[9] * 15 + [1] * 15 + [5] * 15, [1] * 15 + [9] * 15 + [5] * 15])
    adata = em.tl.states(AnnData(np.random.default_rng(0).poisson(means.repeat([120, 80], 0))), copy=True)
    markers = find_significant_markers(adata)
    assert sorted(zip(markers["state"].astype(int), markers["gene"].astype(int), strict=True)) == [
        (g // 15, g) for g in range(30)
    ]
    np.testing.assert_allclose(markers["log2_fold_change"], np.log2(9), atol=0.6)
    expected_rates = (adata.X[:120, 0] > 0).mean(), (adata.X[120:, 0] > 0).mean()
    np.testing.assert_allclose(
        markers.query("gene == '0'")[["share_inside", "share_outside"]].iloc[0], expected_rates, atol=0.03
    )


@pytest.mark.parametrize(("n_droplets", "level"), [(3000, 150), (3000, 8), (60_000, 15)])
def test_empty_droplets_are_flagged_and_do_not_change_other_weights(n_droplets, level):
    cells, rng = simulate_tissue([700, 500, 300], n_genes=200), np.random.default_rng(1)
    ambient = cells.X.sum(0).A1 / cells.X.sum()
    adata = append_rows(cells, rng.poisson(level * rng.lognormal(0, 0.3, (n_droplets, 1)) * ambient))
    with pytest.warns(em.ExprmixWarning, match="are empty droplets"):
        em.tl.states(adata)
    assert (adata.obs["state_empty"] != (np.arange(adata.n_obs) >= 1500)).sum() <= 3
    assert adata.obs[adata.obs["state_empty"]][["state", "state_cluster"]].isna().all(axis=None)
    assert np.abs(adata.obsm["states"][:1500] - em.tl.states(cells, copy=True).obsm["states"]).mean() < 0.005
    assert len(find_significant_markers(adata)) == pytest.approx(60, abs=3)


def test_a_low_depth_type_is_not_flagged_as_empty():
    adata = em.tl.states(simulate_tissue([600, 300, 200], depths=[200, 3000, 3000]), copy=True)
    assert not adata.obs["state_empty"].any() and (adata.obs["state"].astype(int) == adata.obs["type"]).all()


def test_a_depth_outlier_does_not_change_other_weights():
    cells = simulate_tissue([300, 200, 100])
    with pytest.warns(em.ExprmixWarning, match="took no part"):
        adata = em.tl.states(append_rows(cells, 1000 * cells.X[350]), copy=True)
    np.testing.assert_allclose(adata.obsm["states"][:600], em.tl.states(cells, copy=True).obsm["states"], atol=0.02)
    assert adata.obs["state"].iloc[-1] == "1" and len(find_significant_markers(adata)) == pytest.approx(60, abs=3)


def test_genes_are_chosen_and_excluded_by_the_command(command, tmp_path):
    em.io.write_h5ad(simulate_tissue([100, 80]), path := tmp_path / "cells.h5ad")
    (tmp_path / "genes.txt").write_text("".join(f"g{n}\r\n" for n in range(100)))
    run = command(
        "states", path, "--genes", tmp_path / "genes.txt", "--exclude-genes", "^g9\\d", "--exclude-genes", "g1,g2"
    )
    assert anndata.read_h5ad(run.output_directory / "result.h5ad").var["states_fitted"].sum() == 88
    assert [*pd.read_csv(run.output_directory / "cells.csv")["cluster"]] == [0] * 100 + [1] * 80
    assert "No gene or file is called gone.txt" in command("states", path, "--genes", "gone.txt", fails=True).output


def test_pbmc3k_has_the_expected_types_and_markers(shared):
    adata = anndata.read_h5ad(shared / "data/tissues/pbmc3k.h5ad")
    em.tl.states(adata)
    markers, means = (
        find_significant_markers(adata),
        pd.DataFrame(adata.obsm["states"]).groupby(adata.obs["label"].array, observed=True).mean(),
    )
    expected_markers = {
        "B": "CD79A",
        "NK": "GZMB",
        "Platelet": "PPBP",
        "FCGR3A+ Mono": "FCGR3A",
        "DC": "FCER1A",
        "CD8 T": "CCL5",
    }
    for label, gene in expected_markers.items():
        assert gene in markers["gene"][markers["state"] == str(means.loc[label].idxmax())].head(10).tolist()
    assert normalized_mutual_info_score(adata.obs["label"], adata.obs["state_cluster"]) > 0.75
    weights, depths = adata.obsm["states"], adata.obs["state_depth"].to_numpy()
    platelets = (adata.obs["label"] == "Platelet").to_numpy()
    expected, observed = depths[platelets] @ weights[platelets] @ adata.varm["states"].T, adata.X[platelets].sum(0).A1
    assert np.maximum(expected - 2 * observed, 0).sum() < 0.2 * observed.sum()  # the profile matches its few cells


def test_a_labelled_state_has_the_markers_of_its_cells(shared):
    adata = anndata.read_h5ad(shared / "data/counts/pbmc_facs.h5ad")
    em.tl.states(adata, 10, labels_key="label")
    top = find_significant_markers(adata).groupby("state", observed=True)["gene"].agg(lambda genes: [*genes[:5]])
    assert "CD8B" in top["CD8+/CD45RA+ Naive Cytotoxic"] and "CD8B" not in top.get("CD4+/CD45RA+/CD25- Naive T", [])


def test_cell_lines_are_clusters_and_cannot_be_batches(shared):
    adata = anndata.read_h5ad(shared / "data/counts/five_lines.h5ad")
    with pytest.raises(em.InputError, match="cannot be told apart"):
        em.tl.states(adata, batch_key="label")
    em.tl.states(adata)
    assert normalized_mutual_info_score(adata.obs["label"], adata.obs["state_cluster"]) >= 0.95


def test_intervals_cover_designed_mixtures(shared, matching):
    adata = anndata.read_h5ad(shared / "data/counts/rna_mix.h5ad")
    em.tl.states(adata, 3, intervals=True)
    truth = adata.obsm["true_proportions"].to_numpy()
    lower, upper = (
        adata.obsm[f"states_{side}"][:, matching(truth, adata.obsm["states"])] for side in ("lower", "upper")
    )
    assert ((lower <= truth) & (truth <= upper)).mean() > 0.8 and (upper - lower).mean() < 0.25


def test_merging_excess_states_keeps_a_rare_type():
    runs = (em.tl.states(simulate_tissue([700, 400, 200, 40, 9], seed), copy=True) for seed in range(1, 6))
    assert [adata.obsm["states"].shape[1] for adata in runs] == [5] * 5
