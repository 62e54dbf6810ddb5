import subprocess
import sys

import h5py
import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from scipy import sparse

import exprmix as em
from exprmix._core.messages import InputError


@pytest.mark.filterwarnings("ignore:Import from:FutureWarning")
def test_10x_formats_match_scanpy(tmp_path, counts, write_mtx, tenx_h5):
    scanpy = pytest.importorskip("scanpy")
    directory = write_mtx(tmp_path / "mtx", counts, zipped=True)
    for path, peer in [(directory, scanpy.read_10x_mtx), (tenx_h5, scanpy.read_10x_h5)]:
        pd.testing.assert_frame_equal(em.read(path).to_df(), peer(path).to_df(), check_dtype=False, check_exact=True)


def test_10x_keeps_genes_and_notes_other_features(assert_counts, tenx_h5, counts):
    adata = em.read(tenx_h5)
    assert_counts(adata, counts[:, :55])
    assert "5 Antibody Capture" in adata.uns["read"]["notes"][0]
    assert_counts(em.read(tenx_h5, genome="mouse"), counts[:, 30:55])
    with pytest.raises(InputError, match="human, mouse"):
        em.read(tenx_h5, genome="rat")


@pytest.mark.parametrize("dtype", ["<i4", ">i4", "<u2", "<f8"])
def test_10x_compressed_chunks_are_read(assert_counts, tenx_h5, counts, dtype):
    with h5py.File(tenx_h5, "r+") as file:
        group = file["matrix"]
        for name, values in {"data": group["data"][:].astype(dtype), "indices": group["indices"][:]}.items():
            del group[name]
            group.create_dataset(name, data=values, chunks=(999,), compression="gzip", shuffle=True)
    assert_counts(em.read(tenx_h5), counts[:, :55])
    with h5py.File(tenx_h5, "r+") as file:
        file["matrix/indices"][5] = 2**32 + 1
    with pytest.raises(InputError, match="outside its shape"):
        em.read(tenx_h5)


def test_loom_is_read_with_layers(assert_counts, tmp_path, counts):
    with h5py.File(tmp_path / "a.loom", "w") as file:
        file["matrix"], file["layers/spliced"] = counts.T, counts.T // 2
        file["row_attrs/Gene"] = np.array(["A"] * 60, "S")
        file["row_attrs/Accession"] = np.array([f"id{n}" for n in range(60)], "S")
        file["col_attrs/CellID"], file["col_attrs/Age"] = np.array([f"c{n}" for n in range(120)], "S"), np.arange(120)
    adata = em.read(tmp_path / "a.loom")
    assert_counts(adata, counts)
    np.testing.assert_array_equal(adata.layers["spliced"].toarray(), counts // 2)
    assert (set(adata.var_names), adata.var["gene_ids"].iloc[1], adata.obs["Age"]["c7"]) == ({"A"}, "id1", 7)


@pytest.mark.parametrize(("fixture_name", "group"), [("tenx_h5", "matrix"), ("h5ad", "X")])
@pytest.mark.parametrize(
    ("part", "index", "value"), [("indices", 5, 60), ("indices", 5, -1), ("indptr", 3, 10**6), ("indptr", -1, 2000)]
)
def test_out_of_range_index_is_rejected(request, fixture_name, group, part, index, value):
    path = request.getfixturevalue(fixture_name)
    with h5py.File(path, "r+") as file:
        file[group][part][index] = value
    with pytest.raises(InputError, match=r"sample\.h5.*damaged.*index"):
        em.read(path)


@pytest.mark.parametrize("fixture_name", ["tenx_h5", "h5ad"])
def test_truncated_file_is_rejected(request, fixture_name):
    path = request.getfixturevalue(fixture_name)
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(InputError, match=r"sample\.h5.*cut short"):
        em.read(path)


def test_oversized_shapes_are_rejected(tenx_h5, h5ad):
    with h5py.File(tenx_h5, "r+") as file:
        file["matrix/shape"][1] = 2_000_000_000
    with pytest.raises(InputError, match="120 barcodes for a matrix with 2,000,000,000"):
        em.read(tenx_h5)
    with h5py.File(h5ad, "r+") as file:
        del file["X"]
        file.create_dataset("X", (10**7, 10**7), "f4", chunks=(10, 10))
    for lazy, cause in [(False, "GB"), ("auto", "120 cells")]:
        with pytest.raises(InputError, match=cause):
            em.read(h5ad, lazy=lazy)


def test_cellbender_feature_type_na_counts_as_gene(assert_counts, tenx_h5, counts):
    with h5py.File(tenx_h5, "r+") as file:
        file["matrix/features/feature_type"][:] = file["matrix/features/genome"][:] = b"NA"
    assert_counts(em.read(tenx_h5), counts)


def test_plugin_filter_is_loaded_or_reported(h5ad, counts):
    hdf5plugin = pytest.importorskip("hdf5plugin")
    AnnData(sparse.csr_matrix(counts)).write_h5ad(h5ad, compression=hdf5plugin.FILTERS["zstd"])
    code = """
import sys, exprmix
sys.modules["hdf5plugin"] = None
try:
    exprmix.read(sys.argv[1], lazy=True)
except exprmix.InputError as error:
    print(error)
del sys.modules["hdf5plugin"]
print(exprmix.read(sys.argv[1]).X.sum())"""
    message, total = subprocess.check_output([sys.executable, "-c", code, h5ad], text=True).splitlines()
    assert "filter 32015" in message and "pip install hdf5plugin" in message and "damaged" not in message
    assert int(total) == counts.sum()


def test_probe_matrix_separates_gene_ids_and_probe_ids(tenx_h5):
    with h5py.File(tenx_h5, "r+") as file:
        file["matrix/features/gene_id"] = np.array([f"gene{probe // 3}" for probe in range(60)], "S")
        file["matrix/features/gene_name"] = np.array([f"NAME{probe // 3}" for probe in range(60)], "S")
    var = em.read(tenx_h5).var[2:4]
    assert var[["gene_ids", "gene_name", "probe_ids"]].to_numpy().tolist() == [
        ["gene0", "NAME0", "id2"],
        ["gene1", "NAME1", "id3"],
    ]
