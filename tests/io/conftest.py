import gzip

import h5py
import numpy as np
import pytest
from anndata import AnnData
from scipy import sparse
from scipy.io import mmwrite


@pytest.fixture
def counts():
    """Return 120 cells x 60 genes of overdispersed counts, with unequal depths and abundances."""
    rng = np.random.default_rng(0)
    means = np.outer(rng.lognormal(0, 0.5, 120), rng.lognormal(-0.5, 1.4, 60))
    return rng.poisson(means * rng.gamma(4, 0.25, means.shape))


@pytest.fixture
def write_mtx():
    def write_directory(directory, matrix, prefix="", zipped=False, genes=None):
        """Write `matrix` (cells x genes) into `directory` as Cell Ranger 3 does."""
        directory.mkdir(parents=True, exist_ok=True)
        genes = genes or [f"G{number}" for number in range(matrix.shape[1])]
        mmwrite(directory / f"{prefix}matrix.mtx", sparse.coo_matrix(matrix.T))
        (directory / f"{prefix}features.tsv").write_text("".join(f"id{g}\t{g}\tGene Expression\n" for g in genes))
        (directory / f"{prefix}barcodes.tsv").write_text("".join(f"c{cell}-1\n" for cell in range(len(matrix))))
        for name in ("matrix.mtx", "features.tsv", "barcodes.tsv") if zipped else ():
            plain = directory / f"{prefix}{name}"
            (directory / f"{prefix}{name}.gz").write_bytes(gzip.compress(plain.read_bytes()))
            plain.unlink()
        return directory

    return write_directory


@pytest.fixture
def tenx_h5(tmp_path, counts):
    """Return a Cell Ranger 3 file with two genomes, whose last five features are antibodies."""
    matrix = sparse.csr_matrix(counts)
    with h5py.File(tmp_path / "sample.h5", "w") as file:
        for name, values in {
            "data": matrix.data,
            "indices": matrix.indices.astype(np.int64),
            "indptr": matrix.indptr,
            "shape": counts.shape[::-1],
            "barcodes": np.array([f"c{cell}" for cell in range(120)], "S"),
            "features/id": np.array([f"id{gene}" for gene in range(60)], "S"),
            "features/name": np.array([f"G{gene}" for gene in range(60)], "S"),
            "features/feature_type": np.array(["Gene Expression"] * 55 + ["Antibody Capture"] * 5, "S"),
            "features/genome": np.array(["human"] * 30 + ["mouse"] * 25 + [""] * 5, "S"),
        }.items():
            file[f"matrix/{name}"] = values
    return tmp_path / "sample.h5"


@pytest.fixture
def h5ad(tmp_path, counts):
    AnnData(sparse.csr_matrix(counts)).write_h5ad(tmp_path / "sample.h5ad")
    return tmp_path / "sample.h5ad"


@pytest.fixture
def assert_counts():
    return lambda adata, counts: np.testing.assert_array_equal(sparse.csr_matrix(adata.X).toarray(), counts)
