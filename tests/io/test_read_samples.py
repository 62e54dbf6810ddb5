import numpy as np
import pandas as pd
import pytest
from anndata import AnnData

from exprmix._core.messages import ExprmixWarning, InputError
from exprmix.io import find_counts, read_samples
from exprmix.io.features import get_gene_mask


def test_samples_are_concatenated_over_shared_genes(tmp_path, counts, write_mtx):
    genes = [f"G{number}" for number in range(60)]
    first = write_mtx(tmp_path / "ctrl/outs/filtered_feature_bc_matrix", counts[:50])
    second = write_mtx(tmp_path / "stim/outs/filtered_feature_bc_matrix", counts[50:, :0:-1], genes=genes[:0:-1])
    with pytest.warns(ExprmixWarning, match="1 genes of ctrl.*G0"):
        adata = read_samples([first, second])
    np.testing.assert_array_equal(adata.X.toarray(), counts[:, 1:])
    assert list(adata.obs["sample"]) == ["ctrl"] * 50 + ["stim"] * 70
    assert (list(adata.var_names), list(adata.obs_names[[0, 50]])) == (genes[1:], ["c0-1", "c0-1"])
    with pytest.raises(InputError, match="twice"):
        read_samples([first, first])


def test_samples_are_matched_across_ids_and_symbols(tmp_path, counts):
    ids, names = [f"ENSG{n:011}" for n in range(60)], [f"G{n}" for n in range(60)]
    AnnData(counts, var=pd.DataFrame({"gene_ids": ids}, names)).write_h5ad(tmp_path / "a.h5ad")
    pd.DataFrame(counts.T, [f"{name}.4" for name in ids]).add_prefix("c")[::-1].to_csv(tmp_path / "b.csv")
    adata = read_samples([tmp_path / "a.h5ad", tmp_path / "b.csv"])
    np.testing.assert_array_equal(adata.X.toarray(), np.vstack([counts, counts]))
    assert "Matched 60 genes through the column 'gene_ids'" in str(adata.uns["read"]["notes"])


def test_counts_are_selected_in_each_input_before_concatenation(tmp_path, counts):
    paths = [tmp_path / "a.h5ad", tmp_path / "b.h5ad"]
    for path in paths:
        AnnData(np.log1p(counts), obs={"sample": ["own"] * 120}, layers={"umi": counts}).write_h5ad(path)
    adata = read_samples(paths, layer="umi", lazy="auto")
    assert find_counts(adata, "umi").matrix.sum() == 2 * counts.sum()
    assert (set(adata.obs["sample"]), set(adata.obs["original_sample"])) == ({"a", "b"}, {"own"})


@pytest.mark.parametrize(("other", "cause"), [("A-1 A A", "repeats the names A"), ("x y z", "share only 0 genes")])
def test_unmatchable_genes_are_rejected(tmp_path, other, cause):
    for name, genes in {"a.csv": "A A A-1", "b.csv": other, "c.csv": "A A A-1"}.items():
        (tmp_path / name).write_text("gene,s,t\n" + "".join(f"{gene},1,2\n" for gene in genes.split()))
    with pytest.raises(InputError, match=cause):
        read_samples([tmp_path / "a.csv", tmp_path / "b.csv"])
    assert list(read_samples([tmp_path / "a.csv", tmp_path / "c.csv"]).var_names) == ["A", "A", "A-1"]


@pytest.mark.parametrize("first_columns", [{}, {"feature_types": "Gene Expression"}])
def test_feature_types_and_gene_ids_of_a_later_input_are_kept(tmp_path, counts, first_columns):
    names, ids = [f"G{number}" for number in range(60)], [f"ENSG{number:011}" for number in range(60)]
    var = pd.DataFrame({"gene_ids": ids, "feature_types": ["Gene Expression"] * 55 + ["Antibody Capture"] * 5}, names)
    AnnData(counts, var=pd.DataFrame(first_columns, names)).write_h5ad(tmp_path / "a.h5ad")
    AnnData(counts[:, ::-1], var=var[::-1].assign(highly_variable=True)).write_h5ad(tmp_path / "b.h5ad")
    var = read_samples([tmp_path / "a.h5ad", tmp_path / "b.h5ad"]).var
    assert list(var.index[get_gene_mask(var)]) == names[:55]
    assert list(var["gene_ids"]) == ids and "highly_variable" not in var
