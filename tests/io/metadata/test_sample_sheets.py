import pandas as pd
import pytest

from exprmix.io import read_sample_sheet

SHEET = {"sample": ["007", "NA", "Gène 1"], "time": ["0", "1,5 h", ""]}


@pytest.mark.parametrize(
    ("separator", "encoding", "title"),
    [(",", "utf-8-sig", ""), (";", "cp1252", "Samples\n\n"), ("\t", "utf-16", "")],
)
def test_sample_sheets_stay_text(tmp_path, separator, encoding, title):
    (tmp_path / "s.csv").write_bytes((title + pd.DataFrame(SHEET).to_csv(sep=separator, index=False)).encode(encoding))
    assert read_sample_sheet(tmp_path / "s.csv").to_dict("list") == SHEET


def test_sample_sheet_is_read_from_spreadsheet(tmp_path):
    pd.DataFrame(SHEET).to_excel(tmp_path / "s.xlsx", index=False)
    assert read_sample_sheet(tmp_path / "s.xlsx").to_dict("list") == SHEET


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('"type"\n"c1" "B cell"\n"c2" "T"\n', {"": ["c1", "c2"], "type": ["B cell", "T"]}),
        ("cell,type\nc1,CD4 T cell\nc2,CD8 T cell\n", {"cell": ["c1", "c2"], "type": ["CD4 T cell", "CD8 T cell"]}),
        ("```\ncell\ttype\nc1\tB\nc2\tT\n```\n", {"cell": ["c1", "c2"], "type": ["B", "T"]}),
        ("About,Kind,\ncell,t,n\nc1,B,1\n", {"cell": ["c1"], "t": ["B"], "n": ["1"]}),
        ("cell,type\nc1,B cell\nc\xa02,B\xa0cell\n", {"cell": ["c1", "c\xa02"], "type": ["B cell", "B cell"]}),
        ("cell,donor\nc1,Zo\u00eb\nc2,Zoe\u0308\n", {"cell": ["c1", "c2"], "donor": ["Zo\u00eb"] * 2}),
        ("type\nB cell\nT cell\nNK cell\n", {"type": ["B cell", "T cell", "NK cell"]}),
    ],
)
def test_cell_table_variants_are_read(tmp_path, text, expected):
    (tmp_path / "labels.txt").write_text(text, encoding="utf-8")
    assert read_sample_sheet(tmp_path / "labels.txt").to_dict("list") == expected
