import uuid

import numpy as np
import pandas as pd
import pytest

import exprmix as em
from exprmix._core.messages import InputError

HUMAN = ["CD3D", "IL7R", "CCR7", "MS4A1", "BANK1", "LYZ", "S100A8", "FCN1", "TYROBP", "GAPDH", "TPT1", "PTMA"]
MOUSE = ["Ace2", "Adora2a", "Aqp4", "Avpr1a", "Bdnf", "Cckar", "Gad1", "Galr1", "Oxtr", "Slc17a6", "Sox4", "Ttyh2"]
FLY = ["Act5C", "Ubi-p63E", "Gapdh1", "elav", "repo", "wg", "dpp", "hh", "Antp", "Ubx", "Su2", "Cyp6g1"]
ENSEMBL = [f"ENSG{number:011}" for number in range(12)]
LOCUS_TAGS = [f"SPAC212.{number:02}c" for number in range(12)]
ENTREZ = [str(7157 + 13 * number) for number in range(12)]
NUMBERS = [str(number) for number in range(1, 13)]
SAMPLES = [f"{condition}_{number}" for condition in ("wt", "ko") for number in range(6)]
TISSUES = ["Liver", "Heart", "Brain", "Lung", "Kidney", "Spleen", "Skin", "Muscle", "Testis", "Ovary", "Colon", "Blood"]
CELL_TYPES = ["B", "NK", "CD4", "CD8", "CD14", "CD16", "CD34", "DC", "Mono", "Treg", "MAIT", "Plasma"]
CELL_LINES = ["A549", "HELA", "K562", "MCF7", "HCT116", "HEPG2", "PC3", "SW480", "HT29", "JURKAT", "LNCAP", "THP1"]
VALUES = np.random.default_rng(0).poisson(3, (12, 12))


@pytest.fixture
def read_table(tmp_path):
    def write_and_read(corner, rows, columns, leading=None, **options):
        table = pd.DataFrame(VALUES, pd.Index(rows, name=corner), columns).reset_index(names=corner)
        pd.concat([pd.DataFrame(leading), table], axis=1).to_csv(tmp_path / "table.csv", index=False)
        return em.read(tmp_path / "table.csv", **options)

    return write_and_read


@pytest.mark.parametrize(
    ("corner", "cells", "genes"),
    [
        ("cell", NUMBERS, HUMAN),
        ("cell_id", NUMBERS, LOCUS_TAGS),
        ("EntityID", [str(10**18 + number) for number in range(12)], LOCUS_TAGS),
        ("", [str(10**38 + number) for number in range(12)], FLY),
        ("", [str(uuid.UUID(int=number)) for number in range(12)], LOCUS_TAGS),
        ("", [f"aaaaaaa{letter}-1" for letter in "abcdefghijkl"], FLY),
        ("", NUMBERS, MOUSE),
        ("", SAMPLES, HUMAN),
        ("sample", SAMPLES, FLY),
        ("gene", SAMPLES, ENSEMBL),
    ],
)
def test_cells_in_rows_are_recognized(read_table, corner, cells, genes):
    adata = read_table(corner, cells, genes)
    assert (list(adata.obs_names), list(adata.var_names)) == (cells, genes)
    np.testing.assert_array_equal(adata.X, VALUES)


@pytest.mark.parametrize(
    ("corner", "genes", "samples"),
    [
        ("", ENTREZ, SAMPLES),
        ("", LOCUS_TAGS, TISSUES),
        ("", LOCUS_TAGS, CELL_TYPES),
        ("", HUMAN, CELL_LINES),
        ("GeneID", ENTREZ, CELL_LINES),
        ("", HUMAN, MOUSE),  # knockouts
        ("", ENSEMBL, HUMAN),
        ("cell", HUMAN, NUMBERS),
        ("cell_id", LOCUS_TAGS, [f"cell_{number}" for number in NUMBERS]),
        ("sample", MOUSE, SAMPLES),
        ("time", LOCUS_TAGS, NUMBERS),
    ],
)
def test_genes_in_rows_remain_the_default(read_table, corner, genes, samples):
    adata = read_table(corner, genes, samples)
    assert (list(adata.obs_names), list(adata.var_names)) == (samples, genes)
    np.testing.assert_array_equal(adata.X, VALUES.T)


@pytest.mark.parametrize(
    ("corner", "rows", "columns"),
    [("", NUMBERS, FLY), ("cell", SAMPLES, LOCUS_TAGS), ("gene", ENTREZ, HUMAN), ("", ENTREZ, CELL_LINES)],
)
def test_weak_or_conflicting_evidence_requires_genes_in(read_table, corner, rows, columns):
    with pytest.raises(InputError, match="--genes-in columns"):
        read_table(corner, rows, columns)
    assert list(read_table(corner, rows, columns, genes_in="columns").var_names) == columns
    assert list(read_table(corner, rows, columns, genes_in="rows").var_names) == rows


@pytest.mark.parametrize("options", [{}, {"genes_in": "columns"}])
@pytest.mark.parametrize(
    "leading",
    [
        {"fov": [1] * 6 + [2] * 6, "volume": np.arange(12) + 0.5},
        {"x": np.arange(12) + 0.5, "y": range(100, 112)},
        {"sample": ["a"] * 6 + ["b"] * 6, "center_x": range(12), "CenterY_global_px": range(12)},
    ],
)
def test_columns_before_the_cell_ids_are_annotation(read_table, leading, options):
    adata = read_table("cell", NUMBERS, HUMAN, leading, **options)
    assert (list(adata.obs_names), list(adata.var_names)) == (NUMBERS, HUMAN)
    assert adata.obs.to_dict("list") == {name: list(values) for name, values in leading.items()}
    np.testing.assert_array_equal(adata.X, VALUES)


def test_cell_ids_may_follow_the_counts(tmp_path):
    pd.DataFrame(VALUES, columns=HUMAN).assign(cell=NUMBERS).to_csv(tmp_path / "table.csv", index=False)
    adata = em.read(tmp_path / "table.csv")
    assert (list(adata.obs_names), list(adata.var_names)) == (NUMBERS, HUMAN)


def test_the_fly_gene_y_is_not_a_coordinate(read_table):
    assert list(read_table("cell", NUMBERS, ["y", "z", *FLY[2:]]).var_names) == ["y", "z", *FLY[2:]]


@pytest.mark.parametrize("order", [["fov", "cell_ID"], ["cell_ID", "fov"], ["fov", "cell_ID", "cell"]])
def test_cosmx_cells_get_unique_names_and_cell_0_is_excluded(tmp_path, order):
    ids = pd.DataFrame({"fov": np.repeat([1, 2], 6), "cell_ID": np.tile(range(6), 2)})
    ids["cell"] = [f"c_1_{fov}_{cell}" for fov, cell in ids.to_numpy()]
    ids[order].join(pd.DataFrame(VALUES, columns=LOCUS_TAGS)).to_csv(tmp_path / "exprMat_file.csv", index=False)
    adata, cells = em.read(tmp_path / "exprMat_file.csv"), ids[ids["cell_ID"] > 0]
    expected = cells["cell"] if "cell" in order else [f"{cell}_{fov}" for fov, cell, _ in cells.to_numpy()]
    assert (list(adata.obs_names), list(adata.var_names)) == (list(expected), LOCUS_TAGS)
    assert adata.obs[["fov", "cell_ID"]].to_dict("list") == cells[["fov", "cell_ID"]].to_dict("list")
    np.testing.assert_array_equal(adata.X, VALUES[cells.index])


def test_shared_cells_in_rows_case_is_read_as_cells_by_genes(shared):
    path = shared / "cases/cells_in_rows/cell_by_gene.csv"
    np.testing.assert_array_equal(em.read(path).X, pd.read_csv(path, index_col=0))
