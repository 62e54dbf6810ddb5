"""Genes under other names, and features that are not genes."""

import anndata
import numpy as np
import pandas as pd
import pytest

import exprmix as em


def index_by_id(adata, column):
    ids = [f"ENSG{number:011}.{number % 7}" for number in range(adata.n_vars)]
    return anndata.AnnData(adata.X, adata.obs[[]], pd.DataFrame({column: adata.var_names}, ids))


def test_markers_and_gene_sets_match_by_symbol_and_outputs_show_symbols(command, cells, tmp_path):
    em.io.write_h5ad(index_by_id(cells, "feature_name"), path := tmp_path / "cells.h5ad")
    marker_names = cells.var_names[cells.var["marker_of"] == 1]
    (sets := tmp_path / "b.gmt").write_text("\t".join(["B", "", *marker_names.str.upper()]))
    run = command("states", path, "-k", 3, "--markers", sets, "--gene-sets", sets)
    top = pd.read_csv(run.output_directory / "markers.csv").query("state == 'B'").iloc[0]
    assert top["gene"].startswith("ENSG") and top["symbol"] in marker_names
    assert top["symbol"] in (run.output_directory / "report.html").read_text()
    assert pd.read_csv(run.output_directory / "enrichment.csv", index_col=0)["qvalue"].idxmin() == "B"


@pytest.mark.parametrize("column", ["feature_name", "unrelated"])
def test_model_stores_ids_and_symbols(fitted, tmp_path, column):
    query = index_by_id(fitted, column)[:, ::-1].copy()
    fitted.var["gene_ids"] = query.var_names[::-1].str.split(".").str[0]
    em.tl.save_model(fitted, tmp_path / "model.h5ad")
    em.tl.project(query, tmp_path / "model.h5ad")
    np.testing.assert_allclose(query.obsm["states"], fitted.obsm["states"], atol=2e-3)
    np.testing.assert_allclose(query.varm["states"][::-1], fitted.varm["states"])


@pytest.mark.parametrize("flags", [[1.0, np.nan], [True, None], ["True", "False"]])
def test_highly_variable_accepts_missing_values(cells, flags):
    cells.var["highly_variable"] = np.repeat(np.array(flags), [150, 50])
    em.tl.states(cells, 3)
    assert (cells.var["states_fitted"] == (np.arange(200) < 150)).all()


def test_antibody_features_are_excluded(cells):
    antibodies = anndata.AnnData(
        np.random.default_rng(0).poisson(np.tile([[2000, 5], [5, 2000]], (150, 3))), cells.obs[[]]
    )
    combined = anndata.concat(
        [antibodies, cells], axis=1, label="feature_types", keys=["Antibody Capture", "Gene Expression"]
    )
    for adata in (combined, cells):
        em.tl.states(adata, 3)
    assert (combined.obsm["states"] == cells.obsm["states"]).all() and not combined.varm["states"][:6].any()
    assert "6 Antibody Capture" in " ".join(combined.uns["states"]["notes"])
    assert em.tl.markers(combined).equals(em.tl.markers(cells))
    np.testing.assert_allclose(em.tl.project(combined, cells, copy=True).obs["state_depth"], cells.obs["state_depth"])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("case", "arguments"),
    [
        ("h5ad_non_gene_features", ["cells.h5ad"]),
        ("seuratdisk_raw_names", ["cells.h5ad"]),
        ("cellbender_na", ["out_filtered.h5"]),
        ("hv_nan", ["cells.h5ad"]),
        ("symbols_in_var_column", ["cells.h5ad", "--markers", "markers.gmt"]),
        ("barcode_suffix", ["counts.csv", "--cell-info", "cells.csv", "--groupby", "type"]),
    ],
)
def test_command_recovers_alternating_states_of_irregular_files(shared, command, monkeypatch, case, arguments):
    monkeypatch.chdir(shared / "cases" / case)
    states = pd.read_csv(command("states", *arguments, "-k", 2).output_directory / "cells.csv")["state"]
    assert (pd.factorize(states)[0] == np.arange(len(states)) % 2).all()
