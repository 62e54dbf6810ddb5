import gzip

import anndata
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from scipy import io

import exprmix as em
from exprmix.cli import main

HEADER = "barcode,in_tissue,array_row,array_col,pxl_row_in_fullres,pxl_col_in_fullres"


def run_command(*arguments):
    result = CliRunner().invoke(main, [*map(str, arguments)], catch_exceptions=False)
    assert not result.exit_code, result.output


@pytest.fixture
def visium(tissue, tmp_path):
    """A Space Ranger directory without its positions table, and that table, reversed and with an extra row."""
    spots = tissue.mixtures(np.random.default_rng(0).multinomial(4, [0.2] * 5, 36))
    matrix, barcodes = tmp_path / "outs/filtered_feature_bc_matrix", [f"ACGTAC{number:02}-1" for number in range(37)]
    for directory in (matrix, tmp_path / "outs/spatial"):
        directory.mkdir(parents=True)
    io.mmwrite(matrix / "matrix.mtx", spots.X.T.astype(int))
    (matrix / "barcodes.tsv").write_text("\n".join(barcodes[:36]))
    (matrix / "features.tsv").write_text("\n".join(f"{gene}\t{gene}\tGene Expression" for gene in spots.var_names))
    rows, columns = np.divmod(np.arange(37), 6)
    table = pd.DataFrame(
        dict(zip(HEADER.split(","), [barcodes, 1, rows, columns, 100 * rows, 10.5 * columns], strict=True))
    )
    return tmp_path / "outs", table[::-1]


@pytest.mark.parametrize("name", ["tissue_positions.csv", "tissue_positions_list.csv.gz", "tissue_positions.parquet"])
def test_read_loads_visium_positions(visium, name):
    directory, table = visium
    if name.endswith("parquet"):
        table.to_parquet(directory / "spatial" / name)
    else:
        text = table.to_csv(index=False, header="list" not in name).encode()
        (directory / "spatial" / name).write_bytes(gzip.compress(text) if name.endswith("gz") else text)
    for path in (directory, directory / "filtered_feature_bc_matrix"):
        assert em.read(path).obsm["spatial"][[0, 8]].tolist() == [[0, 0], [21, 100]]


@pytest.mark.parametrize("text", [f"{HEADER}\nother,1,0,0,0,0", "a,b\n1,2", f"{HEADER}\nACGTAC00-1,1,0,0,x,0", ""])
def test_read_warns_on_invalid_positions(visium, text):
    (visium[0] / "spatial/tissue_positions.csv").write_text(text)
    with pytest.warns(em.ExprmixWarning, match="no positions"):
        assert "spatial" not in em.read(visium[0]).obsm


def test_deconvolve_writes_fractions_and_maps_for_spots(visium, reference, tmp_path):
    directory, table = visium
    table.to_csv(directory / "spatial/tissue_positions.csv", index=False)
    reference.to_df().T.to_csv(tmp_path / "cells.csv")
    reference.obs.replace({"B": "=B<i>"}).to_csv(tmp_path / "types.csv")
    options = ["--reference-info", tmp_path / "types.csv", "--labels", "type", "-o", tmp_path / "out"]
    run_command("deconvolve", tmp_path / "cells.csv", directory, *options)
    fractions = pd.read_csv(tmp_path / "out/fractions.csv", index_col=0)
    assert fractions.shape == (36, 5) and np.allclose(fractions.sum(axis=1), 1) and "'=B<i>" in fractions
    page = (tmp_path / "out/report.html").read_text()
    assert "=B&lt;i&gt;" in page and "36 spots" in page and (tmp_path / "out/maps.png").exists()
    run_command("states", directory, "-k", 2, "-o", tmp_path / "states")
    assert (tmp_path / "states/maps.png").exists()


def test_spatial_plot_draws_values_at_their_coordinates(tissue):
    spots = tissue.mixtures([[9, 0, 0, 0, 0], [0, 9, 0, 0, 0]] * 2)
    spots.obs["x"], spots.obs["y"] = [0, 10, 0, 10], [0, 0, 10, 10]
    em.tl.deconvolve(spots, tissue.table)
    image = em.pl.spatial(spots, "fractions").axes[0].images[0].get_array()
    left, right = np.array_split(image, 2, axis=1)
    assert left.min() > 0.9 and right.max() < 0.1


def test_deconvolve_accepts_one_sample_and_profile_table(tissue, tmp_path):
    tissue.table.to_csv(tmp_path / "types.csv")
    tissue.mixtures([[500, 250, 250, 0, 0]]).to_df().T.to_csv(tmp_path / "bulk.tsv", sep="\t")
    run_command("deconvolve", tmp_path / "types.csv", tmp_path / "bulk.tsv", "-o", tmp_path / "out")
    np.testing.assert_allclose(
        pd.read_csv(tmp_path / "out/fractions.csv", index_col=0), [[0.5, 0.25, 0.25, 0, 0]], atol=0.02
    )


def test_annotate_accepts_output_directory_as_reference(tissue, reference, tmp_path):
    query = tissue.cells([30, 30, 30, 0, 0], tissue.shift)
    query.obs["predicted_label"] = "user_label"
    for name, adata in {"reference": reference, "query": query}.items():
        adata.write_h5ad(tmp_path / f"{name}.h5ad")
    run_command("states", tmp_path / "reference.h5ad", "--labels", "type", "-o", tmp_path / "fit")
    run_command("annotate", tmp_path / "fit", tmp_path / "query.h5ad", "-o", tmp_path / "out")
    labels = pd.read_csv(tmp_path / "out/labels.csv", index_col=0)
    assert labels.index.equals(query.obs_names) and (labels["predicted_label"] == query.obs["type"].astype(str)).all()
    assert set(anndata.read_h5ad(tmp_path / "out/result.h5ad").obs["input_predicted_label"]) == {"user_label"}
