import os

import numpy as np
import pytest
from anndata import AnnData
from distributed import Client
from scipy import sparse

import exprmix as em
from exprmix._core.messages import InputError
from exprmix.counts.dask import convert_to_dask

pytestmark = pytest.mark.filterwarnings("ignore:.*zarr")


@pytest.fixture(scope="module")
def client():
    with Client(n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None, set_as_default=False) as c:
        yield c


@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_matrix, sparse.csc_matrix])
def test_workers_read_the_clients_file_or_fail(client, tmp_path, counts, monkeypatch, suffix, storage):
    name = f"cells.{suffix}"
    for directory, values in {"client": counts, "worker": counts * 2}.items():
        (tmp_path / directory).mkdir()
        getattr(AnnData(storage(values)), f"write_{suffix}")(tmp_path / directory / name)
    client.run(os.chdir, tmp_path / "worker")
    monkeypatch.chdir(tmp_path / "client")
    matrix = convert_to_dask(em.read(name, lazy=True)).X
    np.testing.assert_array_equal(sparse.csr_matrix(client.compute(matrix).result()).toarray(), counts)
    (tmp_path / "client").rename(tmp_path / "moved")
    (tmp_path / "worker").rename(tmp_path / "client")
    with pytest.raises(InputError, match=f"client/{name}: a worker finds no file or another"):
        client.compute(matrix[:10]).result()
