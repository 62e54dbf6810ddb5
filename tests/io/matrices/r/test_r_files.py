"""The objects were written by R itself, with write_objects.R."""

import gzip
import shutil
import subprocess
import sys
import warnings
from contextlib import suppress
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import exprmix as em
from exprmix._core.messages import ExprmixWarning, InputError
from exprmix.io import read_samples
from exprmix.io.features import get_gene_mask
from exprmix.io.values.counts import find_counts

OBJECTS = Path(__file__).parent / "objects"
GENES = ["MT-CO1", "HLA-DRA", *(f"G{number}" for number in range(10, 0, -1))]
CELLS = [f"c{number}-1" for number in range(8, 0, -1)]
COUNTS = np.array([[(g * c + g // 2 + c // 3) % 7 * ((g + c) % 3 > 0) for g in range(1, 13)] for c in range(1, 9)])
SPARSE = ["sparse.rds", "triplets.rds", "by_rows.rds", "uncompressed.rds", "version2.rds", "read10x.rds"]
SEURAT = ["seurat3.rds", "seurat4.h5Seurat.gz", "seurat4.rds", "seurat5.rds", "seurat5_split.rds", "seurat5.RData"]
VISIUM = ["visium_rows_first.rds", "visium_orientation_unset.rds", "visium_horizontal.rds"]
ANNOTATED = [*SEURAT, "sce.rds", "se.rds", "se_ranged.rds"]

pytestmark = pytest.mark.filterwarnings("error")


def read_object(name, **options):
    return em.read(OBJECTS / name, **options)


def get_notes(adata):
    return " ".join(adata.uns["read"]["notes"])


def list_values(column):
    return [None if pd.isna(value) else value for value in column]


@pytest.mark.parametrize("name", [*SPARSE, *ANNOTATED, "dense_s4.rds", "sce_from_sct.rds", "se_partly_on_disk.rds"])
def test_counts_and_names_match_r(assert_counts, name):
    adata = read_object(name)
    assert_counts(adata, COUNTS)
    assert list(adata.obs_names) == CELLS and list(adata.var_names) == GENES
    assert find_counts(adata, None).source == "X"


@pytest.mark.parametrize("name", ANNOTATED)
def test_annotation_is_read_and_writable(tmp_path, name):
    adata = read_object(name)
    assert list(adata.obs["type"].cat.categories[:2]) == ["T", "B"]
    assert list_values(adata.obs["type"]) == ["T", "B", None, "T", "B", "T", "B", "T"]
    assert list_values(adata.obs["donor"])[:3] == ["Zoë", "René", "NA" if "h5Seurat" in name else None]
    assert list_values(adata.obs["age"]) == [*range(1, 8), None]
    assert list_values(adata.obs["score"])[:3] == [None, 0.5, 1]
    assert list_values(adata.obs["kept"])[:3] == [True, False, None]
    assert list(adata.var["gene_ids"]) == [f"id{number}" for number in range(1, 13)]
    adata.write_h5ad(tmp_path / "saved.h5ad")
    assert list_values(anndata.read_h5ad(tmp_path / "saved.h5ad").obs["donor"]) == list_values(adata.obs["donor"])


def test_bioconductor_column_types_are_converted():
    adata = read_object("sce.rds")
    assert list(adata.obs["type"].cat.categories) == ["T", "B", "NK"]
    assert list(adata.obs["day"][:2]) == ["2020-02-28", "2020-02-29"]
    assert "".join(adata.obs["run"]) == "xxxyyyyy"
    assert list(adata.obs["rank"]) == list(range(8, 0, -1))
    assert list(adata.obs["qc.sum"]) == list(COUNTS.sum(1))
    assert "not one value each: lists." in get_notes(adata)


@pytest.mark.parametrize("name", SEURAT)
def test_seurats_identities_are_kept(name):
    assert list(read_object(name).obs["ident"]) == ["early"] * 4 + ["late"] * 4


@pytest.mark.parametrize("name", ["seurat4.rds", "seurat5.rds", *VISIUM])
def test_positions_are_matched_by_name(name):
    np.testing.assert_array_equal(read_object(name).obsm["spatial"], np.outer(range(1, 9), [1, 10]))


@pytest.mark.parametrize("name", [*SEURAT, "sce.rds"])
def test_sample_option_selects_assay(assert_counts, name):
    assert "picks another: ADT" in get_notes(read_object(name))
    assert_counts(adata := read_object(name, sample="ADT"), 10 * COUNTS[:, :3])
    assert list(adata.var_names) == ["CD3", "CD4", "CD8"] and "type" in adata.obs
    with pytest.raises(InputError, match=r"no sample 'HTO'.*ADT"):
        read_object(name, sample="HTO")


def test_corrected_counts_are_read_only_when_named(assert_counts):
    with pytest.raises(InputError, match=r"only corrected or integrated.*--sample corrected"):
        read_object("seurat4_corrected.rds")
    for name, assay in (("seurat4.rds", "corrected"), ("sce_from_sct.rds", "SCT")):
        with pytest.warns(ExprmixWarning, match="not raw counts"):
            assert_counts(read_object(name, sample=assay), 2 * COUNTS)


def test_logged_assay_is_not_accepted_as_counts():
    with pytest.raises(InputError, match="needs raw counts"):
        find_counts(read_object("seurat4_logged.rds"), None)


@pytest.mark.parametrize(("name", "layer"), [("seurat5_split.rds", "data"), ("sce.rds", "logcounts")])
def test_layers_keep_their_names(name, layer):
    adata = read_object(name)
    np.testing.assert_allclose(adata.layers[layer].toarray(), np.log1p(COUNTS / 7))
    assert find_counts(adata, "counts").source == "X"


def test_layers_with_different_genes_are_merged_by_name():
    expected = pd.DataFrame(COUNTS, CELLS, GENES, copy=True)
    expected.iloc[:3, 10:] = expected.iloc[3:, :1] = 0
    with pytest.warns(ExprmixWarning, match="3 genes are absent"):
        merged = read_object("seurat5_merged.rds").to_df()
    pd.testing.assert_frame_equal(merged[GENES], expected, check_dtype=False)


def test_layers_of_feature_types_become_a_column(assert_counts):
    assert_counts(adata := read_object("seurat5_read10x.rds"), np.hstack([COUNTS, 10 * COUNTS[:, :3]]))
    assert list(adata.var["feature_types"]) == ["Gene Expression"] * 12 + ["Antibody Capture"] * 3


@pytest.mark.parametrize("name", ["seurat5_cite_merged.rds", "seurat5_cite_merged_with_rna.rds"])
def test_merged_layers_keep_their_feature_types(assert_counts, name):
    adata = read_object(name)
    assert list(adata.var.loc[["CD3", "CD4", "CD8"], "feature_types"]) == ["Antibody Capture"] * 3
    genes = adata[:, get_gene_mask(adata.var)]
    assert list(genes.var_names) == GENES
    assert_counts(genes, COUNTS)


@pytest.mark.parametrize("options", [{}, {"genes_in": "columns"}, {"column": "c3-1"}])
@pytest.mark.parametrize("name", ["matrix", "gaps", "integers", "frame", "named_in_column"])
def test_table_matches_its_csv(name, options):
    adata, expected = read_object(f"{name}.rds", **options), read_object(f"{name}.csv", **options)
    np.testing.assert_allclose(adata.X, expected.X, rtol=1e-14)  # write.csv keeps 15 digits
    pd.testing.assert_frame_equal(adata.obs, expected.obs)
    pd.testing.assert_frame_equal(adata.var, expected.var)


def test_unnamed_matrix_keeps_all_columns(assert_counts):
    with pytest.warns(ExprmixWarning, match="numbered"):
        assert_counts(read_object("nameless.rds"), COUNTS)


def test_genes_in_transposes_sparse_matrix(assert_counts):
    assert_counts(adata := read_object("sparse.rds", genes_in="columns"), COUNTS.T)
    assert list(adata.obs_names) == GENES and isinstance(adata.X, sparse.csr_matrix)


def test_deferred_strings_are_formatted_as_in_r():
    adata = read_object("deferred.rds")
    assert list(adata.var_names) == [str(number) for number in range(100_001, 99_989, -1)]
    assert list(adata.obs_names[:3]) == ["1e+05", "0.3", "1"]


def test_workspace_with_functions_and_many_variables_is_read(assert_counts):
    limit = sys.getrecursionlimit()
    with pytest.raises(InputError, match=r"--sample.*first, samples/a, samples/b\.$"):
        read_object("workspace.RData")
    assert_counts(read_object("workspace.RData", sample="first"), COUNTS)
    assert_counts(read_object("workspace.RData", sample="samples/b"), COUNTS[3:])
    assert_counts(read_object("seurat5.RData", sample="object/ADT"), 10 * COUNTS[:, :3])
    assert sys.getrecursionlimit() == limit


def test_doubly_compressed_rds_is_named_without_suffixes(tmp_path):
    (tmp_path / "a.rds.gz").write_bytes(gzip.compress((OBJECTS / "seurat5.rds").read_bytes()))
    shutil.copy(OBJECTS / "sce.rds", tmp_path / "b.RDS")
    with warnings.catch_warnings(action="ignore"):
        merged = read_samples([tmp_path / "a.rds.gz", tmp_path / "b.RDS"])
    assert list(merged.obs["sample"]) == ["a"] * 8 + ["b"] * 8


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("ascii.rds", {}, "text, native or early format.*saveRDS"),
        ("function.rds", {}, "class function, and no Seurat object"),
        ("symmetric.rds", {}, "dsCMatrix.*dgCMatrix"),
        ("se_on_disk.rds", {}, "HDF5Matrix, whose values are on disk.*dgCMatrix"),
        ("seurat5_overlapping.rds", {}, "counts.raw, counts.clean hold the same cells"),
        ("seurat5_cite_clash.rds", {}, "CD3, CD4, CD8 are genes in one layer"),
        ("seurat5.rds", {"genes_in": "rows"}, "does not apply to a Seurat object"),
        ("sparse.rds", {"sample": "RNA"}, "does not apply"),
        ("frame.rds", {"header": False}, "does not apply"),
    ],
)
def test_error_message_names_the_cause(name, options, message):
    with pytest.raises(InputError, match=message), warnings.catch_warnings(action="ignore"):
        read_object(name, **options)


def test_out_of_range_index_is_rejected(tmp_path):
    content, indices = (OBJECTS / "uncompressed.rds").read_bytes(), sparse.csr_matrix(COUNTS).indices.astype(">i4")
    (tmp_path / "bad.rds").write_bytes(content.replace(indices.tobytes(), (indices + 1).astype(">i4").tobytes()))
    with pytest.raises(InputError, match="outside its shape"):
        em.read(tmp_path / "bad.rds")


@pytest.mark.parametrize("name", ["sce.rds", "triplets.rds", "by_rows.rds", "uncompressed.rds"])
def test_truncated_file_is_rejected(tmp_path, name):
    content = (OBJECTS / name).read_bytes()
    for size in (*range(20, len(content), 37), len(content) - 1):
        (tmp_path / name).write_bytes(content[:size])
        with pytest.raises(InputError):
            em.read(tmp_path / name)


@pytest.mark.parametrize("name", ["sparse.rds", "frame.rds", "sce.rds", "seurat5_split.rds"])
def test_corrupt_byte_raises_only_input_error(tmp_path, name):
    content, rng = gzip.decompress((OBJECTS / name).read_bytes()), np.random.default_rng(0)
    for offset in rng.integers(len(content), size=60):
        (tmp_path / name).write_bytes(content[:offset] + rng.bytes(1) + content[offset + 1 :])
        with suppress(InputError), warnings.catch_warnings(action="ignore"):
            em.read(tmp_path / name)


def test_other_formats_do_not_import_the_parser():
    code = "import sys, exprmix; exprmix.read(sys.argv[1]); sys.exit('rdata' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, OBJECTS / "matrix.csv"], check=True)
