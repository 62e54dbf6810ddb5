import h5py
import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from anndata.io import write_elem
from scipy import sparse

import exprmix as em
from exprmix._core.messages import InputError
from exprmix.io.values.counts import find_counts


@pytest.fixture
def h5mu(tmp_path, counts):
    """Return a file in mudata's layout. Its shared table has a cell that RNA lacks, and another order."""
    rna = AnnData(np.log1p(counts / 7), layers={"counts": sparse.csr_matrix(counts)})
    rna.obs["depth"] = counts.sum(1)
    cells = [str(cell) for cell in range(120, -1, -1)]
    with h5py.File(path := tmp_path / "cells.h5mu", "w", userblock_size=512) as file:
        write_elem(file, "mod", {"prot": AnnData(counts[:, :3]), "rna": rna})
        write_elem(file, "obs", pd.DataFrame({"donor": [f"d{cell}" for cell in cells], "rna:depth": 0}, cells))
    with path.open("r+b") as file:
        file.write(b"MuData (format-version=0.1.0;creator=muon)")
    return path


@pytest.mark.parametrize("lazy", [False, True])
def test_rna_modality_is_read_with_shared_annotation(h5mu, counts, lazy):
    adata = em.read(h5mu, lazy=lazy)
    np.testing.assert_array_equal(find_counts(adata, "counts").matrix[:].toarray(), counts)
    assert sparse.issparse(adata.layers["counts"]) != lazy
    assert list(adata.obs) == ["depth", "donor"]
    assert list(adata.obs["donor"]) == [f"d{cell}" for cell in range(120)]


def test_sample_option_selects_modality(assert_counts, h5mu, counts):
    assert_counts(em.read(h5mu, sample="prot"), counts[:, :3])
    with pytest.raises(InputError, match=r"no sample 'atac'.*prot, rna"):
        em.read(h5mu, sample="atac")


def test_truncated_file_is_rejected(h5mu):
    h5mu.write_bytes(h5mu.read_bytes()[:-2000])
    with pytest.raises(InputError, match="damaged or cut short"):
        em.read(h5mu)
