"""Files written by other programs, compared with values that were obtained independently of this package."""

import json

import numpy as np
import pytest
from scipy import sparse

import exprmix as em
from exprmix._core.messages import InputError
from exprmix.io import find_counts, read_gene_sets


def summarize_matrix(matrix, var, obs):
    values = matrix.toarray() if sparse.issparse(matrix) else matrix
    return {
        "genes": len(var),
        "samples": len(obs),
        "sum": pytest.approx(np.nansum(values, dtype=np.float64), rel=1e-6),
        "missing": np.isnan(values).sum(),
        "first_gene": var.index[0],
        "first_sample": obs.index[0],
        "duplicate_gene_names": var.index.duplicated().sum(),
        "first_gene_id": var["gene_ids"].iloc[0] if "gene_ids" in var else None,
    }


def assert_reads_as(expected, matrix, var, obs):
    actual = {name: value for name, value in summarize_matrix(matrix, var, obs).items() if name in expected}
    assert actual == {name: expected[name] for name in actual}, expected.get("path")


@pytest.fixture(scope="module")
def cases(shared):
    records = json.loads((shared / "formats/expected.json").read_text())
    return [case | {"path": shared / "formats" / case["path"]} for case in records]


def test_unambiguous_cases_match_expected_values(cases):
    unambiguous = [c for c in cases if c["kind"] != "gene_sets" and not c.get("should_fail")]
    unambiguous = [c for c in unambiguous if c["format"] == "h5ad" or not c.get("ambiguous")]
    others = [c for c in cases if c["format"] in ("xlsx", "10x_h5_v2") and c.get("ambiguous")]
    assert len(unambiguous) + len(others) + 2 == len(cases), "a case has no test"  # the gene sets and the empty series
    for case in unambiguous:
        adata = em.read(case["path"])
        assert_reads_as(case, adata.X, adata.var, adata.obs)
        if "raw" in case.get("alternatives", {}):
            assert_reads_as(case["alternatives"]["raw"], adata.raw.X, adata.raw.var, adata.obs)


@pytest.mark.parametrize(("file_format", "option"), [("xlsx", "sheet"), ("10x_h5_v2", "genome")])
def test_ambiguous_files_list_their_choices_and_each_choice_reads(cases, file_format, option):
    ambiguous = [case for case in cases if case["format"] == file_format and case.get("ambiguous")]
    assert ambiguous
    for case in ambiguous:
        with pytest.raises(InputError, match=f"--{option}") as error:
            em.read(case["path"])
        for choice, expected in case["alternatives"].items():
            assert choice in str(error.value)
            adata = em.read(case["path"], **{option: choice})
            assert_reads_as(expected, adata.X, adata.var, adata.obs)


def test_empty_series_matrix_points_to_the_supplementary_files(cases):
    (case,) = [case for case in cases if case.get("should_fail")]
    with pytest.raises(InputError, match=r"GSE99709.*supplementary"):
        em.read(case["path"])


def test_gene_sets_match_expected_values(cases):
    (case,) = [case for case in cases if case["kind"] == "gene_sets"]
    sets = read_gene_sets(case["path"])
    assert (len(sets), sum(map(len, sets.values()))) == (case["samples"], case["sum"])
    assert len(set().union(*sets.values())) == case["genes"]
    assert sets[case["first_sample"]][0] == case["first_gene"]


def test_matrix_directories_are_found_from_their_parent(shared):
    assert em.read(shared / "formats/10x-v2-mtx").shape == (12, 343)
    assert em.read(shared / "formats/starsolo").shape == (20, 20)
    with pytest.raises(InputError, match=r"--sample.*GSM7022374.*GSM7022375"):
        em.read(shared / "formats/10x-geo-two-samples")
    assert em.read(shared / "formats/10x-geo-two-samples", sample="3-5").X.sum() == 161978


@pytest.mark.parametrize("path", ["h5ad-2018-raw/10x_pbmc68k_reduced.h5ad", "gct-1.2/all_aml_train.gct"])
def test_files_without_counts_are_refused(shared, path):
    with pytest.raises(InputError, match="needs raw counts"):
        find_counts(em.read(shared / "formats" / path), None)


def test_alevin_fry_and_cellbender_outputs_are_read(shared):
    summed = em.read(shared / "cases/usa_split_genes")
    assert (summed.shape, summed.X.sum()) == ((20, 9), 784)
    assert em.read(shared / "cases/cellbender_na/out_filtered.h5").shape == (40, 20)


def test_seuratdisk_counts_are_found_with_their_names(shared):
    with pytest.warns(UserWarning, match="raw"):
        counts = find_counts(em.read(shared / "cases/seuratdisk_raw_names/cells.h5ad"), None)
    assert list(counts.var.index) == [f"Zq{number}" for number in range(1, 21)]


def test_h5seurat_without_annotation_is_read(shared):
    adata = em.read(shared / "cases/h5seurat/cells.h5Seurat")
    assert adata.shape == (40, 20) and adata.X.nnz == 512
