import anndata
import dask.array
import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from scipy import sparse
from sklearn.metrics import adjusted_rand_score, silhouette_samples

import exprmix as em


@pytest.fixture
def adata():
    return em.simulate.time_courses((40, 30, 20, 10), replicates=2)


@pytest.mark.parametrize("options", [{}, {"method": "anneal"}, {"objective": "mean", "iterations": 100_000}], ids=str)
def test_true_clusters_are_recovered_and_numbered_by_peak(adata, options):
    before = adata.X.copy()
    assert em.tl.patterns(adata, 4, **options) is None
    assert list(adata.var["pattern"]) == list(adata.var["true_pattern"])
    np.testing.assert_array_equal(adata.X, before)


@pytest.mark.parametrize(("method", "scale"), [("kmeans", em.zscore_rows), ("anneal", em.minmax_rows)])
def test_each_method_has_its_scaling_and_scores_are_silhouettes(adata, method, scale):
    em.tl.patterns(adata, 6, method=method)
    scaled = scale((adata.X[::2] + adata.X[1::2]).T / 2)
    np.testing.assert_allclose(adata.varm["patterns"], scaled, atol=1e-12)
    np.testing.assert_allclose(adata.var["pattern_score"], silhouette_samples(scaled, adata.var["pattern"]), atol=1e-7)


def test_copy_mask_var_layer_and_key_added_are_honoured(adata):
    adata.layers["negated"], adata.var["chosen"] = -adata.X, adata.var["true_pattern"] != "4"
    result = em.tl.patterns(adata, 3, layer="negated", mask_var="chosen", key_added="inverse", copy=True)
    assert not adata.uns
    assert list(result.var["inverse_status"] == "not selected") == list(~adata.var["chosen"])
    assert set(result.var["inverse"][adata.var["true_pattern"] == "3"]) == {"1"}


def test_result_round_trips_through_h5ad(adata, tmp_path):
    em.tl.patterns(adata, iterations=1000)
    adata.write_h5ad(tmp_path / "result.h5ad")
    loaded = anndata.read_h5ad(tmp_path / "result.h5ad")
    pd.testing.assert_frame_equal(loaded.var, adata.var)
    for plot in (em.pl.patterns, em.pl.pattern_heatmap, em.pl.annealing_trace, em.pl.pattern_k_curve):
        assert plot(loaded).figure.axes[0].has_data()


@pytest.mark.parametrize("k", range(2, 13))
def test_auto_selects_the_true_k(k):
    rng = np.random.default_rng(k)
    waves = em.simulate.time_courses(rng.integers(15, 60, k), missing=0.02, rng=rng)
    shapes = np.repeat(rng.normal(size=(16, k)), rng.integers(15, 60, k), axis=1)
    replicated = AnnData(rng.normal(shapes.repeat(2, 0), 0.4), em.simulate.time_courses((1,), replicates=2).obs)
    for adata, fdr in ((waves, None), (replicated, None), (AnnData(rng.normal(shapes, 0.3)), 1)):
        em.tl.patterns(adata, "auto", fdr=fdr)
        curve = adata.uns["patterns"]["k_curve"].set_index("k")
        assert adata.var["pattern"].nunique() == curve["sharpness"].idxmax() == k


def test_abundances_are_detected_and_logs_are_not():
    rng = np.random.default_rng(0)
    estimated = rng.lognormal(4, 2, 500) * rng.gamma(20, 0.05, (6, 500)) * np.arange(1, 7)[:, None]

    def is_normalised(values, **options):
        return "and logged" in str(em.tl.patterns(AnnData(values), 2, copy=True, **options).uns["patterns"]["notes"])

    assert is_normalised(estimated)
    assert not is_normalised(estimated, counts=False)
    assert not is_normalised(np.log1p(estimated))


def test_sample_without_counts_is_rejected():
    counts = pd.DataFrame(np.random.default_rng(0).poisson(50, (3, 60)) * [[1], [0], [1]], ["0h", "1h", "2h"])
    with pytest.raises(em.InputError, match="no counts at all in 1h"):
        em.tl.patterns(AnnData(counts.rename(columns=str)), 2)


@pytest.fixture
def cells():
    """A third of the genes rise along pseudotime, a third fall, and a third peak halfway."""
    rng = np.random.default_rng(0)
    time, truth = rng.random(600), np.arange(90) % 3
    means = 0.5 + 5 * np.exp(-(((time[:, None] - truth / 2) / 0.25) ** 2))
    obs = pd.DataFrame({"pseudotime": time, "day": np.floor(time * 5) ** 2, "donor": rng.choice(["x", "y"], 600)})
    obs["stage"] = pd.cut(time, 4, labels=["naive", "early", "late", "exhausted"])
    var = pd.DataFrame({"truth": (truth + 1).astype(str)}).rename(index=str)
    return AnnData(sparse.csr_matrix(rng.poisson(means)), obs.rename(index=str), var)


@pytest.mark.parametrize(("groupby", "points"), [("day", 5), ("stage", 4), ("pseudotime", 8)])
def test_cells_are_pooled_along_an_ordered_column(cells, groupby, points):
    em.tl.patterns(cells, 3, groupby=groupby)
    assert len(cells.uns["patterns"]["points"]) == points
    assert list(cells.var["pattern"]) == list(cells.var["truth"])


def test_pooling_equals_clustering_the_summed_counts(cells):
    summed = AnnData(cells.to_df().groupby(cells.obs["donor"] + "_" + cells.obs["day"].astype(str) + "d").sum())
    em.tl.patterns(summed, 3, fdr=1)
    em.tl.patterns(cells, 3, fdr=1, groupby="day", condition_key="donor", block_key="donor")
    courses = [pd.DataFrame(a.varm["patterns"], columns=a.uns["patterns"]["points"].index) for a in (cells, summed)]
    pd.testing.assert_frame_equal(*courses, check_like=True, atol=1e-9)


def test_pooling_reads_lazy_backed_dask_and_raw_counts(cells, tmp_path):
    expected = em.tl.patterns(cells, 3, groupby="day", copy=True).varm["patterns"]
    cells.write_h5ad(tmp_path / "cells.h5ad")
    chunked = AnnData(dask.array.from_array(cells.X.toarray(), chunks=(100, 90)), cells.obs)
    for variant in (
        em.read(tmp_path / "cells.h5ad", lazy=True),
        anndata.read_h5ad(tmp_path / "cells.h5ad", "r"),
        chunked,
    ):
        em.tl.patterns(variant, 3, groupby="day")
        np.testing.assert_allclose(variant.varm["patterns"], expected)
    cells.raw, cells.X = cells.copy(), cells.X.log1p()
    with pytest.warns(em.ExprmixWarning, match="raw"):
        np.testing.assert_allclose(em.tl.patterns(cells, 3, groupby="day", copy=True).varm["patterns"], expected)


def test_logged_cells_without_counts_are_averaged(cells):
    cells.X = cells.X.log1p()
    em.tl.patterns(cells, 3, groupby="day")
    assert adjusted_rand_score(cells.var["truth"], cells.var["pattern"]) == 1
    assert "averaging their values" in str(cells.uns["patterns"]["notes"])


def test_cells_without_groupby_are_rejected(cells):
    with pytest.raises(em.InputError, match="groupby"):
        em.tl.patterns(AnnData(cells.X, pd.DataFrame(index=[f"cell{n}-1" for n in range(600)])), 3)


def test_the_command_pools_cells(command, cells, tmp_path):
    cells.write_h5ad(tmp_path / "cells.h5ad")
    genes = pd.read_csv(command(tmp_path / "cells.h5ad", "--groupby", "stage").output_directory / "clusters.csv")
    assert genes["cluster"].equals(genes["truth"])
