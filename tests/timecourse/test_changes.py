"""Tests of change, blocks, memberships and sample checks."""

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from scipy import stats
from sklearn.metrics import adjusted_rand_score

import exprmix as em
from exprmix.stats.moderated_tests import LinearTest, compute_residual_squares

HOURS = np.array([0, 2, 4, 8, 16, 24])
RISE = np.linspace(0, 1, 6)
SHAPES = {"up": RISE, "down": 1 - RISE, "pulse": np.array([0, 0.6, 1, 0.6, 0.1, 0]), "steady": np.zeros(6)}
KINDS = np.repeat([*SHAPES], [150, 150, 100, 1200])


def simulate_counts(log2_changes, names, seed=0):
    """Return an AnnData of counts, from genes x samples of `log2_changes`."""
    rng = np.random.default_rng(seed)
    means = rng.lognormal(5, 1.3, (len(log2_changes), 1)) * 2.0**log2_changes * rng.uniform(0.5, 2, len(names))
    return AnnData(rng.negative_binomial(50, 50 / (50 + means)).T, pd.DataFrame(index=names))


@pytest.fixture
def counts():
    return simulate_counts(
        2 * np.array([SHAPES[kind] for kind in KINDS]).repeat(3, 1), [f"{h}h_rep{r}" for h in HOURS for r in "123"]
    )


def test_only_genes_that_change_are_clustered(counts):
    em.tl.patterns(counts)
    var, is_steady = counts.var, KINDS == "steady"
    assert var["pattern"][~is_steady].notna().mean() > 0.95 and is_steady[var["pattern"].notna()].mean() < 0.08
    assert set(var["pattern_status"][var["pattern_qvalue"] > 0.05]) == {"not changing"}
    is_called = ~is_steady & var["pattern"].notna()
    assert adjusted_rand_score(KINDS[is_called], var["pattern"][is_called]) > 0.97
    assert var["pattern_interaction_qvalue"].isna().all()
    assert (em.tl.patterns(counts, 3, fdr=1, copy=True).var["pattern"].notna() == var["pattern_qvalue"].notna()).all()


@pytest.mark.parametrize("replicates", [1, 3])
def test_noise_yields_no_clusters_and_a_message(command, replicates):
    names = em.simulate.time_courses((1,), range(8), replicates=replicates).obs_names
    run = command(
        pd.DataFrame(np.random.default_rng(0).normal(size=(2000, len(names))), columns=names).add_prefix("g", axis=0)
    )
    genes = pd.read_csv(run.output_directory / "clusters.csv")
    assert len(genes) == 2000 and set(genes["status"]) == {"not changing"} and genes["qvalue"].min() > 0.05
    assert (
        "No gene changes over time" in run.output
        and "No gene changes" in (run.output_directory / "report.html").read_text()
    )


def test_a_result_without_clusters_can_be_saved_and_replaced(tmp_path):
    adata = AnnData(np.random.default_rng(0).normal(size=(10, 600)))
    with pytest.warns(em.ExprmixWarning, match="no patterns"):
        em.tl.patterns(adata, 3)
    em.io.write_h5ad(adata, tmp_path / "none.h5ad")
    with pytest.raises(em.InputError, match="no clusters"):
        em.pl.patterns(loaded := em.read(tmp_path / "none.h5ad"))
    assert em.tl.patterns(loaded, 3, fdr=1, copy=True).var["pattern"].nunique() == 3


def test_preselected_genes_are_all_clustered_at_a_given_k(shared):
    adata = em.read(shared / "data/timecourse/Spellman_Yeast_Cell_Cycle.tsv")
    for options in ({"k": 8}, {"iterations": 1000}):
        assert em.tl.patterns(adata, **options, copy=True).var["pattern"].notna().all()


def test_donor_blocks_increase_power():
    rng = np.random.default_rng(0)
    log2_changes = 0.6 * np.array([SHAPES[kind] for kind in KINDS]).repeat(3, 1) + np.tile(
        rng.normal(0, 1, (len(KINDS), 3)), 6
    )
    adata = simulate_counts(log2_changes, [f"{h}h_donor{r}" for h in HOURS for r in "123"])
    power = [
        em.tl.patterns(adata, 3, block_key=key, fdr=1, copy=True)
        .var["pattern_qvalue"][KINDS != "steady"]
        .lt(0.05)
        .mean()
        for key in (None, "")
    ]
    assert power[0] > 0.35 and power[1] < 0.05


def test_interaction_test_detects_different_courses_and_ignores_offsets():
    wt = 2 * np.array([SHAPES[kind] for kind in KINDS])
    offsets = np.random.default_rng(1).normal(0, 1.5, (len(KINDS), 1))
    ko = np.where(KINDS[:, None] == "pulse", 0, wt) + offsets
    adata = simulate_counts(
        np.hstack([wt, ko]).repeat(2, 1), [f"{c}_{h}h_rep{r}" for c in ("WT", "KO") for h in HOURS for r in "12"]
    )
    em.tl.patterns(adata, 3)
    var, summary = adata.var[KINDS != "steady"].dropna(), adata.uns["patterns"]["summary"]
    assert adjusted_rand_score(KINDS[var.index.astype(int)], var["pattern"]) > 0.95
    differs = pd.Series(adata.var["pattern_interaction_qvalue"].to_numpy() <= 0.05).groupby(KINDS).mean()
    assert differs["pulse"] > 0.85 and differs.drop("pulse").max() < 0.03
    assert summary["peak"][summary["differs"]].tolist() == ["WT 4h"]


def test_a_shared_baseline_starts_every_condition():
    names = [f"{point}_rep{r}" for point in ("0h", "LPS_2h", "LPS_6h", "mock_2h", "mock_6h") for r in "123"]
    adata = simulate_counts(np.outer(KINDS == "up", np.repeat([0, 2, 2, 0, 0], 3)), names)
    em.tl.patterns(adata, 1)
    assert [*adata.uns["patterns"]["points"].index] == [f"{c} {h}h" for c in ("mock", "LPS") for h in (0, 2, 6)]
    np.testing.assert_array_equal(*adata.varm["patterns_levels"][:, [0, 3]].T)
    assert (adata.var.loc[KINDS == "up", ["pattern_qvalue", "pattern_interaction_qvalue"]] <= 0.05).mean().min() > 0.9


def test_noise_lowers_membership_and_recurrence():
    precise, noisy = (em.simulate.time_courses((80,) * 6, replicates=2, noise=noise) for noise in (0.2, 2))
    combined = AnnData(np.hstack([precise.X, noisy.X]), precise.obs)
    em.tl.patterns(combined, 6, fdr=1)
    memberships = combined.varm["patterns_membership"]
    np.testing.assert_allclose(memberships.sum(1), 1)
    assert memberships[:480].max(1).mean() > 0.98 > 0.9 > memberships[480:].max(1).mean()
    assert adjusted_rand_score(precise.var["true_pattern"], combined.var["pattern"][:480]) == 1
    noise = AnnData(np.random.default_rng(0).normal(size=(32, 3000)), precise.obs)
    recurrences = [
        em.tl.patterns(adata, 6, fdr=1, copy=True).uns["patterns"]["summary"]["recurrence"]
        for adata in (precise, noise)
    ]
    assert recurrences[0].min() > 0.9 and recurrences[1].abs().max() < 0.1


def test_swapped_samples_are_flagged(counts):
    assert not any(em.tl.patterns(counts, 3, copy=True).uns["patterns"]["samples"]["suspect"])
    counts.X[[0, 16]] = counts.X[[16, 0]]
    with pytest.warns(em.ExprmixWarning, match="unlike its replicates"):
        em.tl.patterns(counts, 3)
    assert counts.uns["patterns"]["samples"].query("suspect != ''")["suspect"].to_dict() == {
        "0h_rep1": "more like 24h",
        "24h_rep2": "more like 0h",
    }


@pytest.mark.parametrize("kind", ["TPM", "FPKM", "intensities", "intensities with zeros"])
def test_abundances_give_the_clusters_of_their_counts(counts, kind):
    rng = np.random.default_rng(0)
    counts.X[:, -200:] = rng.poisson(0.7, (18, 200))
    rates = counts.X / rng.lognormal(0.5, 0.6, counts.n_vars)
    values = {"TPM": 1e6 * rates / rates.sum(1, keepdims=True), "FPKM": 1e4 * rates / counts.X.sum(1, keepdims=True)}
    values = values.get(kind, 1e4 * (rates + 1) * (rng.random(rates.shape) > 0.08 * ("zeros" in kind)))
    var = em.tl.patterns(AnnData(values.round(3), counts.obs), 3, copy=True).var
    changing = var[KINDS != "steady"].dropna(subset="pattern")
    assert len(changing) > 360 and adjusted_rand_score(KINDS[changing.index.astype(int)], changing["pattern"]) > 0.95
    if kind in ("TPM", "FPKM"):
        assert (var["pattern_status"][-200:] == "barely expressed").mean() > 0.95


def test_genes_are_selected_after_normalisation():
    folds = np.where(KINDS == "up", np.random.default_rng(0).uniform(1, 5, len(KINDS)), 0)
    adata = simulate_counts(np.outer(folds, RISE.repeat(3)), [f"{h}h_rep{r}" for h in HOURS for r in "123"])
    em.tl.patterns(adata, 2, genes=adata.var_names[KINDS == "up"])
    assert (np.diff(adata.uns["patterns"]["centroids"][:, [0, -1]]) > 2).all()
    with pytest.raises(em.InputError, match="--genes"):
        em.tl.patterns(AnnData(np.rint(2 ** adata.varm["patterns_samples"][KINDS == "up"].T), adata.obs))


def test_a_small_table_of_counts_is_normalised(shared):
    adata = em.read(shared / "cases/all_zero_geomean/table.csv")
    assert "treated as raw counts" in str(em.tl.patterns(adata, 2, copy=True).uns["patterns"]["notes"])


def test_peak_and_fold_change_are_exported(command):
    table = pd.DataFrame(
        {"a": [1, 4, 2, 1, 1, 1.0], "b": [3, 3, 3, 0, 5, 9], "c": [2] * 6},
        [f"{c}_{h}h" for c in ("wt", "ko") for h in (0, 3, 9)],
    ).T
    run = command(table, "-k", 2)
    genes = pd.read_csv(run.output_directory / "clusters.csv", index_col=0)[
        ["peak_time", "peak_condition", "log2_fold_change"]
    ]
    assert genes[:2].to_numpy().tolist() == [[3, "wt", 3], [9, "ko", 9]] and pd.isna(genes.loc["c", "peak_time"])
    np.testing.assert_array_equal(pd.read_csv(run.output_directory / "courses.csv", index_col=0), table)


def test_residuals_ignore_missing_values():
    rng = np.random.default_rng(0)
    design = np.hstack([np.eye(4).repeat(3, 0), np.tile(np.eye(3), (4, 1))])
    values = np.where(rng.random((200, 12)) < 0.3, np.nan, rng.normal(size=(200, 12)))
    for row, squares, dof in zip(values, *compute_residual_squares(values, design), strict=True):
        terms = design[is_observed := ~np.isnan(row)]
        assert squares == pytest.approx(
            np.square(row[is_observed] - terms @ np.linalg.lstsq(terms, row[is_observed])[0]).sum(), abs=1e-8
        )
        assert dof == is_observed.sum() - np.linalg.matrix_rank(terms)


def test_null_pvalues_are_uniform():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(4000, 8)) / np.sqrt(rng.chisquare(5, (4000, 1)))
    assert (
        stats.kstest(LinearTest(values, np.eye(4).repeat(2, 0)).compute_pvalues(np.ones((8, 1))), "uniform").pvalue
        > 0.01
    )


def test_clustering_functions_accept_a_mapping(table):
    data = em.zscore_rows({"expression": table, "genes": pd.DataFrame(index=table.index)})
    scaled = em.zscore_rows(table)
    assert data["expression"].equals(scaled) and em.minmax_rows(data)["genes"] is data["genes"]
    assert em.kmeans(data, 3, seed=0)[0].equals(em.kmeans(scaled, 3, seed=0)[0])
    assert em.anneal(data, 3, seed=0).labels.equals(em.anneal(scaled, 3, seed=0).labels)
    first, second = scaled.iloc[0], scaled.iloc[1]
    assert em.dist(first[::-1], second) == pytest.approx(np.linalg.norm(first - second))
    assert em.dist_to_centroid(first, data).iloc[1] == pytest.approx(em.dist(first, second))


def test_peak_is_independent_of_the_largest_fold_change(command):
    table = pd.DataFrame(
        [[5, 1, 0, 7, 6], [0, 1, 2, 3, 4]], ["a", "b"], ["0h", "mock_2h", "mock_6h", "LPS_2h", "LPS_6h"]
    )
    genes = pd.read_csv(command(table, "-k", 2).output_directory / "clusters.csv", index_col=0)
    assert genes.loc["a", ["peak_time", "peak_condition", "log2_fold_change"]].tolist() == [2, "LPS", -5]
