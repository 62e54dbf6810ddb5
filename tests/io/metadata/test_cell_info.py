import anndata
import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from click.testing import CliRunner

from exprmix._core.messages import InputError
from exprmix.cli import main
from exprmix.io.annotations import add_cell_info

BARCODES = ["AAACCTGA", "CCCTCCTA", "GGGATTAC"]


@pytest.fixture
def annotate_cells(tmp_path):
    def write_and_annotate(values, names=BARCODES, cells=BARCODES):
        adata = AnnData(np.ones((len(cells), 2)), pd.DataFrame(index=cells), uns={"read": {"notes": []}})
        pd.DataFrame({"cell": names, "label": values}).to_csv(tmp_path / "cells.tsv", sep="\t", index=False)
        add_cell_info(adata, tmp_path / "cells.tsv")
        adata.write_h5ad(tmp_path / "cells.h5ad")
        return [None if pd.isna(value) else value for value in anndata.read_h5ad(tmp_path / "cells.h5ad").obs["label"]]

    return write_and_annotate


@pytest.mark.parametrize("missing", ["", "NA", "N/A", "n/a", "None", "null", "NaN", "#N/A", "<NA>", "-"])
def test_missing_values_are_neither_labels_nor_text(annotate_cells, missing):
    assert annotate_cells(["B", missing, "T"]) == ["B", None, "T"]
    assert annotate_cells(["0.5", missing, "2e3"]) == [0.5, None, 2000]


@pytest.mark.parametrize(
    ("written", "expected"),
    [("3 10 -1", "[3, 10, -1]"), ("3 NA 1", "[3, None, 1]"), ("0,5 1,25 2", "[0.5, 1.25, 2.0]")],
)
def test_numeric_columns_are_parsed(annotate_cells, written, expected):
    assert str([getattr(value, "item", lambda v=value: v)() for value in annotate_cells(written.split())]) == expected


@pytest.mark.parametrize("written", ["007 12 7", "1.1 1.10 2", "12345678901234567 1 2", "+ - +", "ND T2D ND", "1 2 x"])
def test_ids_and_labels_stay_text(annotate_cells, written):
    assert annotate_cells(written.split()) == written.split()


def test_cells_are_matched_without_their_suffix_unless_that_is_ambiguous(annotate_cells):
    assert annotate_cells(list("ab"), BARCODES[:0:-1], [f"{barcode}-1" for barcode in BARCODES]) == [None, "b", "a"]
    with pytest.raises(InputError, match=r"cells.tsv: .*ambiguous"):
        annotate_cells(list("abc"), cells=[f"{BARCODES[0]}-{sample}" for sample in (1, 2)])
    with pytest.raises(InputError, match="names none of the cells"):
        annotate_cells(list("abc"), cells=["x", "y"])


def test_command_accepts_unsuffixed_barcodes_and_numeric_groups(tmp_path, counts):
    barcodes = ["".join(row) for row in np.random.default_rng(0).choice(list("ACGT"), (120, 16))]
    pd.DataFrame(counts, barcodes).add_suffix("-1", axis=0).add_prefix("G").T.to_csv(tmp_path / "counts.csv")
    table = pd.DataFrame({"kind": ["1", "2", "N/A"] * 40, "run": [1, 2] * 60}, barcodes)
    table[::-1].to_csv(tmp_path / "cells.csv")
    arguments = ["states", tmp_path / "counts.csv", "--cell-info", tmp_path / "cells.csv", "-o", tmp_path / "out"]
    arguments += ["-k", 2, "--groupby", "kind", "--batch", "run"]
    run = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert run.exit_code == 0, run.output
    assert "Matched 120 cells ignoring the barcodes' suffix" in run.output
