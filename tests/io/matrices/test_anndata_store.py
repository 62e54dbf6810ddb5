import json

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import zarr
from anndata import AnnData
from scipy import sparse

import exprmix as em
from exprmix._core.messages import ExprmixWarning, InputError
from exprmix.io.matrices import anndata_store


@pytest.mark.filterwarnings("ignore:.*zarr")
@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
def test_large_files_open_with_every_matrix_on_disk(assert_counts, tmp_path, counts, suffix, monkeypatch):
    stored = AnnData(counts * 0.5, layers={"counts": sparse.csc_matrix(counts)}, obsm={"X_umap": counts[:, :2]})
    stored.raw = AnnData(sparse.csr_matrix(counts[:, :7]))
    getattr(stored, f"write_{suffix}")(path := tmp_path / f"a.{suffix}")
    assert_counts(em.read(path, lazy="auto"), counts * 0.5)
    assert isinstance(em.read(path, lazy="auto").X, np.ndarray)
    monkeypatch.setattr(anndata_store, "MAX_EAGER_VALUES", 1000)
    adata = em.read(path, lazy="auto")
    for matrix, expected in [(adata.X, counts * 0.5), (adata.layers["counts"], counts), (adata.raw.X, counts[:, :7])]:
        assert not isinstance(matrix, np.ndarray)
        assert not sparse.issparse(matrix)
        np.testing.assert_array_equal(sparse.csr_matrix(matrix[10:20]).toarray(), expected[10:20])
    np.testing.assert_array_equal(adata.obsm["X_umap"], counts[:, :2])


@pytest.mark.filterwarnings("ignore:The Pickle codec")
def test_pickle_codec_in_zarr_store_is_rejected(tmp_path):
    codecs = {"filters": [{"id": "vlen-utf8"}], "compressor": {"id": "pickle"}}
    array = {"zarr_format": 2, "shape": [2], "chunks": [2], "dtype": "|O", "fill_value": "", "order": "C"} | codecs
    (tmp_path / "X").mkdir()
    (tmp_path / "X/.zarray").write_text(json.dumps(array))
    (tmp_path / ".zgroup").write_text('{"zarr_format": 2}')
    with pytest.raises(InputError, match=r": .*pickle"):
        em.read(tmp_path)


@pytest.mark.filterwarnings("ignore:Writing zarr")
@pytest.mark.parametrize("part", ["data", "indices"])
def test_partially_copied_zarr_store_is_rejected(tmp_path, counts, part):
    AnnData(sparse.csr_matrix(counts)).write_zarr(tmp_path / "a.zarr")
    next((tmp_path / "a.zarr/X" / part).rglob("0")).unlink()
    with pytest.raises(InputError, match=f"X/{part}.* is missing"):
        em.read(tmp_path / "a.zarr")


@pytest.mark.parametrize("lazy", [False, True])
def test_unmarked_seuratdisk_raw_index_is_restored(tmp_path, counts, lazy):
    stored, names = AnnData(counts[:, :5] / 2), [f"G{number}" for number in range(60)]
    stored.raw = AnnData(sparse.csr_matrix(counts), var=pd.DataFrame(index=names))
    stored.write_h5ad(tmp_path / "a.h5ad")
    with h5py.File(tmp_path / "a.h5ad", "r+") as file:
        del file["raw/var"]
        file["raw/var/_index"] = names
        for name in ("/", "raw"):
            file[name].attrs.clear()
    raw = em.read(tmp_path / "a.h5ad", lazy=lazy).raw
    assert list(raw.var_names) == names and raw.var.columns.empty


def write_in_chunks(directory, matrix, element, version, chunks=(2000,)):
    store = zarr.open_group(directory, mode="w", zarr_format=version)
    anndata.io.write_elem(store, "/", AnnData(shape=matrix.shape))
    layout = {"chunks": chunks} | ({"shards": chunks} if version == 3 else {})
    parent, _, name = element.rpartition("/")
    anndata.io.write_elem(store[parent] if parent else store, name, matrix, dataset_kwargs=layout)
    return store[element]


@pytest.mark.filterwarnings("ignore:.*zarr")
@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("zeros", [slice(0, 2001), slice(1990, 4000), slice(3500, None)])
def test_omitted_sparse_chunks_of_zeros_are_read(assert_counts, tmp_path, version, zeros):
    matrix = sparse.csc_matrix(np.arange(1.0, 6001)[None])  # every index is 0
    matrix.data[zeros] = 0
    stored = write_in_chunks(tmp_path, matrix, "X", version)
    assert (stored["indices"].nchunks_initialized, stored["data"].nchunks_initialized) == (0, 2)
    assert_counts(em.read(tmp_path), matrix.toarray())


@pytest.mark.filterwarnings("ignore:.*zarr")
@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("element", ["X", "layers/counts"])
@pytest.mark.parametrize("lost", ["0", "1", "12", "012"])
def test_missing_sparse_chunks_are_rejected(tmp_path, version, element, lost):
    matrix = sparse.csr_matrix(np.ones((50, 110)))
    matrix.data[7::100] = 0  # a few stored zeros do not explain thousands in a row
    write_in_chunks(tmp_path, matrix, element, version)
    for chunk in lost:
        next((tmp_path / element / "data").rglob(chunk)).unlink()
    with pytest.raises(InputError, match=f"{element}/data/(c/)?{lost[0]} is missing"):
        em.read(tmp_path, lazy=True)


@pytest.mark.filterwarnings("ignore:.*zarr")
@pytest.mark.parametrize(("version", "element", "lazy"), [(2, "X", False), (3, "X", True), (3, "layers/counts", False)])
@pytest.mark.parametrize(("chunks", "index"), [((40, 20), (1, 1)), ((50, 60), (2, 0)), ((120, 25), (0, 0))])
def test_missing_dense_chunk_is_rejected(tmp_path, counts, version, element, lazy, chunks, index):
    key = write_in_chunks(tmp_path, counts, element, version, chunks).metadata.encode_chunk_key(index)
    (tmp_path / element / key).unlink()
    with pytest.raises(InputError, match=f"{element}/{key} is missing"):
        em.read(tmp_path, lazy=lazy)


@pytest.mark.filterwarnings("ignore:.*zarr")
def test_dense_matrix_without_its_only_chunk_is_rejected(tmp_path, counts):
    AnnData(counts).write_zarr(tmp_path / "a.zarr")
    (tmp_path / "a.zarr/X/c/0/0").unlink()
    with pytest.raises(InputError, match="X/c/0/0 is missing"):
        em.read(tmp_path / "a.zarr")


@pytest.mark.filterwarnings("ignore:.*zarr")
@pytest.mark.parametrize("version", [2, 3])
def test_omitted_dense_chunks_of_zeros_are_read(assert_counts, tmp_path, counts, version):
    counts[:47, 33:] = 0  # as an outer join leaves the genes that one sample lacks
    write_in_chunks(tmp_path, counts, "X", version, (20, 20))
    with pytest.warns(ExprmixWarning, match="lacks 2 of its 18 chunks"):
        assert_counts(em.read(tmp_path), counts)


@pytest.mark.parametrize("lazy", [False, "auto"])
def test_rejected_h5ad_is_closed(h5ad, counts, assert_counts, lazy):
    with h5py.File(h5ad, "r+") as file:
        file["X/indices"][5] = -1
    with pytest.raises(InputError) as error:  # as a notebook keeps its last traceback
        em.read(h5ad, lazy=lazy)
    AnnData(counts).write_h5ad(h5ad)
    assert "damaged" in str(error.value)
    assert_counts(em.read(h5ad), counts)
