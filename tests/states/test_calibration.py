"""Calibration of the choice of K, marker tests and intervals, against the ground truth of simulations."""

import anndata
import numpy as np
import pytest
from anndata import AnnData
from scipy import stats

import exprmix as em
from exprmix.backends.parameters import ModelParameters
from exprmix.counts.in_memory import InMemoryCounts
from exprmix.counts.validation import validate_counts
from exprmix.states.markers import DEFAULT_FOLD_CHANGE, compute_marker_pvalues

pytestmark = pytest.mark.filterwarnings("ignore:Redundant")


def simulate_noise(kind, seed):
    if kind == "poisson":
        return AnnData(np.random.default_rng(seed).poisson(1, (1000, 50)))
    return em.simulate.mixtures(500, 200, 1, inverse_dispersion=1.5, rng=seed)


@pytest.mark.parametrize("k", [2, 4, 9])
def test_auto_finds_the_true_k(k):
    adata = em.simulate.mixtures(800, 400, k, rng=k)
    em.tl.states(adata, n_restarts=1)
    assert adata.obsm["states"].shape[1] == k
    assert adata.uns["states"]["k_curve"].iloc[-1].tolist() == [k, k]


@pytest.mark.parametrize("kind", ["poisson", "overdispersed"])
@pytest.mark.parametrize("seed", range(3))
def test_noise_has_one_state_and_no_markers(kind, seed):
    adata = simulate_noise(kind, seed)
    em.tl.states(adata, "auto", rng=seed)
    assert adata.obsm["states"].shape[1] == 1
    em.tl.states(adata, 2, rng=seed)
    assert (em.tl.markers(adata, fold_change=1)["qvalue"] == 1).all()  # the second state is redundant


@pytest.mark.parametrize("kind", ["poisson", "overdispersed"])
@pytest.mark.parametrize("seed", range(3))
def test_marker_pvalues_hold_their_level_for_states_fitted_to_simulate_noise(kind, seed):
    """`tl.markers` reports p = 1 for every redundant state, so `compute_marker_pvalues` is is_significant directly."""
    counts, estimator = simulate_noise(kind, seed).X, em.NBMixture(2, random_state=seed)
    weights, genes = estimator.fit_transform(counts), np.arange(counts.shape[1])
    model = ModelParameters(estimator.components_, 1 / estimator.inverse_dispersion_, np.ones((1, len(genes))))
    pvalues = compute_marker_pvalues(
        InMemoryCounts(validate_counts(counts)), model, genes, weights, DEFAULT_FOLD_CHANGE
    )
    assert (pvalues <= 0.05).mean() <= 0.05


@pytest.mark.parametrize("n_batches", [1, 3])
def test_simulated_markers_are_detected_at_the_nominal_false_discovery_rate(matching, n_batches):
    adata = em.simulate.mixtures(1500, 600, 4, marker_fold=4, n_batches=n_batches)
    em.tl.states(adata, 4, batch_key="batch")
    table = em.tl.markers(adata)
    assert len(table) == 4 * 600
    np.testing.assert_allclose(table["qvalue"], stats.false_discovery_control(table["pvalue"]))
    marker_states = np.append(matching(adata.obsm["true_weights"], adata.obsm["states"]), -1)[adata.var["marker_of"]]
    genes = adata.var_names.get_indexer(table["gene"])
    is_marker, is_significant = marker_states[genes] == table["state"].cat.codes, table["qvalue"] <= 0.05
    assert (~is_marker[is_significant]).mean() <= 0.05
    expressed = is_marker & (adata.X.mean(0).A1[genes] > 0.5)
    assert is_significant[expressed].mean() > 0.9
    assert table["log2_fold_change"][expressed].median() == pytest.approx(2, abs=0.25)
    assert table["log2_fold_change"][marker_states[genes] < 0].median() == pytest.approx(0, abs=0.1)


def test_markers_match_genes_by_name(fitted):
    fitted.raw = fitted[:, ::-1][:, :280].copy()
    table = em.tl.markers(fitted, layer="raw").query("qvalue < 0.05")
    expected = em.tl.markers(fitted).query("qvalue < 0.05")
    assert len(table.merge(expected, on=["state", "gene"])) > 0.9 * len(table) > 40


def test_markers_annotate_states_by_enrichment(fitted, matching):
    em.tl.markers(fitted)
    sets = {f"set{state}": fitted.var_names[fitted.var["marker_of"] == state] for state in range(4)}
    enriched = em.tl.enrichment(fitted, sets, key="states").query("qvalue < 0.001").sort_values("gene_set")
    assert [*enriched["group"].astype(int)] == [*matching(fitted.obsm["true_weights"], fitted.obsm["states"])]


@pytest.mark.parametrize("depth", [400, 8000])
def test_intervals_cover_the_truth(matching, depth):
    adata = em.simulate.mixtures(2000, 500, 4, depth=depth)
    em.tl.states(adata, 4, intervals=True, n_restarts=1)
    truth = adata.obsm["true_weights"]
    lower, upper = (
        adata.obsm[f"states_{side}"][:, matching(truth, adata.obsm["states"])] for side in ("lower", "upper")
    )
    covered = (lower <= truth) & (truth <= upper)
    assert 0.9 <= covered.mean() <= 0.98 and 0.9 <= covered[truth > 0.05].mean() <= 0.98


def test_canonical_pbmc_markers_rank_first(shared):
    adata = anndata.read_h5ad(shared / "data/counts/pbmc_facs.h5ad")
    em.tl.states(adata, 10, n_restarts=1)
    top = em.tl.markers(adata).groupby("state", observed=True)["gene"].agg(lambda genes: [*genes[:3]])
    for label, gene in {"CD19+ B": "CD79A", "CD56+ NK": "GNLY", "CD14+ Monocyte": "S100A8"}.items():
        assert gene in top[adata.obs["state"][adata.obs["label"] == label].mode()[0]]
