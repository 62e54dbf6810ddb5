"""Pooling of single cells into a time course."""

import anndata
import dask.array
import h5py
import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from scipy import sparse

import exprmix as em


@pytest.fixture
def cells():
    rng = np.random.default_rng(0)
    obs = pd.DataFrame({"day": np.repeat(range(4), 100), "pseudotime": np.linspace(0, 1, 400)}).rename(index=str)
    means = np.exp(np.outer(obs["pseudotime"], rng.normal(size=60)))
    return AnnData(sparse.csr_matrix(rng.poisson(means).astype(np.float32)), obs)


@pytest.mark.parametrize("options", [{"groupby": "day"}, {"groupby": "day", "counts": False}, {"time_key": "day"}])
@pytest.mark.parametrize("store", ["memory", "backed", "dask"])
@pytest.mark.parametrize("sparse_type", [sparse.csr_matrix, sparse.csc_matrix])
@pytest.mark.parametrize("index", [10**8, -5])
def test_sparse_index_out_of_range_is_rejected(cells, tmp_path, options, store, sparse_type, index):
    cells.X = matrix = sparse_type(cells.X)
    cells.X.indices[matrix.nnz // 5] = index
    if store == "backed":
        cells.write_h5ad(tmp_path / "cells.h5ad")
        cells = anndata.read_h5ad(tmp_path / "cells.h5ad", "r")
    if store == "dask":
        chunk = dask.delayed(lambda matrix=cells.X: matrix)()
        cells = AnnData(dask.array.from_delayed(chunk, cells.shape, meta=sparse_type((0, 0))), cells.obs)
    with pytest.raises(em.InputError, match="index lies outside"):
        em.tl.patterns(cells, 2, **options)


def test_corrupt_counts_do_not_fall_back_to_logged_values(cells, command, tmp_path):
    cells.layers["counts"], cells.X = cells.X, cells.X.log1p()
    cells.write_h5ad(tmp_path / "cells.h5ad")
    with h5py.File(tmp_path / "cells.h5ad", "r+") as file:
        file["layers/counts/indices"][7] = 10**8
    with pytest.raises(em.InputError, match="index lies outside"):
        em.tl.patterns(anndata.read_h5ad(tmp_path / "cells.h5ad"), 2, groupby="day")
    assert "index lies outside" in command(tmp_path / "cells.h5ad", "--groupby", "day").output


def test_cells_with_infinite_pseudotime_are_excluded(cells, command, tmp_path):
    expected = em.tl.patterns(cells[:340], 2, groupby="pseudotime", copy=True).varm["patterns"]
    cells.obs.iloc[340:, 1] = np.inf
    cells.write_h5ad(tmp_path / "cells.h5ad")
    with pytest.warns(em.ExprmixWarning, match="60 cells.*infinite"):
        em.tl.patterns(cells, 2, groupby="pseudotime")
    np.testing.assert_array_equal(cells.varm["patterns"], expected)
    assert command(tmp_path / "cells.h5ad", "--groupby", "pseudotime", "-k", 2).code == 0
    with pytest.raises(em.InputError, match="infinite for 340"):
        em.tl.patterns(cells, 2, time_key="pseudotime")


@pytest.mark.filterwarnings("ignore:The values in X look")
def test_raw_genes_are_matched_by_id(cells):
    cells.var_names = ids = [f"ENSG{number:011}" for number in range(60)]
    expected = em.tl.patterns(cells, 2, groupby="day", copy=True).varm["patterns"]
    var = pd.DataFrame({"gene_ids": ids}, [f"G{number}" for number in range(60)])
    logged = AnnData(cells.X.log1p(), cells.obs, var)
    logged.raw = cells[:, ::-1].copy()
    np.testing.assert_allclose(em.tl.patterns(logged, 2, groupby="day", copy=True).varm["patterns"], expected)
    del logged.var["gene_ids"]
    with pytest.raises(em.InputError, match="cannot be matched to the genes G0"):
        em.tl.patterns(logged, 2, groupby="day")


def simulate_cells(samples_per_day, day_count=4):
    """Return 40 cells for each sample. Samples differ from each other, but no gene changes with the day."""
    rng = np.random.default_rng(0)
    sample = np.arange(day_count * samples_per_day).repeat(40)
    means = rng.lognormal(0, 1, 300) * rng.lognormal(0, 0.3, (sample.max() + 1, 300))
    obs = pd.DataFrame({"day": sample // samples_per_day, "tube": [f"secret{number}" for number in sample]})
    return AnnData(sparse.csr_matrix(rng.poisson(means[sample])), obs.rename(index=str))


@pytest.mark.parametrize("heading", ["sample", "orig.ident", "mouse_id", "Patient"])
def test_samples_are_the_replicates_of_cells(heading):
    cells = simulate_cells(3)
    cells.obs = cells.obs.rename(columns={"tube": heading})
    em.tl.patterns(cells, 2, fdr=1, groupby="day")
    assert list(cells.uns["patterns"]["points"]["replicates"]) == [3] * 4
    assert cells.var["pattern_qvalue"].notna().mean() > 0.9 and (cells.var["pattern_qvalue"] <= 0.05).sum() <= 3
    assert "secret" not in str([*cells.uns["patterns"]["samples"].index, *cells.uns["patterns"]["notes"]])


@pytest.mark.parametrize("heading", ["sample", "tube"])
def test_one_sample_a_day_gives_no_qvalues(heading):
    cells = simulate_cells(1)
    cells.obs = cells.obs.rename(columns={"tube": heading})
    with pytest.warns(em.ExprmixWarning, match="needs replicates"):
        em.tl.patterns(cells, 2, groupby="day")
    assert cells.var["pattern_qvalue"].isna().all()


def test_long_unreplicated_course_is_tested_for_smoothness():
    cells = em.tl.patterns(simulate_cells(1, day_count=8), 2, fdr=1, groupby="day", copy=True)
    assert cells.var["pattern_qvalue"].notna().mean() > 0.9 and (cells.var["pattern_qvalue"] <= 0.05).sum() <= 3


def test_small_pools_are_dropped():
    cells = simulate_cells(3)
    em.tl.patterns(cells := cells[38:].copy(), 2, fdr=1, groupby="day", block_key="tube")
    assert list(cells.uns["patterns"]["points"]["replicates"]) == [2, 3, 3, 3]


@pytest.mark.parametrize("options", [{}, {"time_key": "day"}])
def test_unpooled_cells_are_rejected(options):
    cells = simulate_cells(1)
    with pytest.raises(em.InputError, match=r"single cells.*--groupby"):
        em.tl.patterns(cells, 2, **options)
