import csv

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from scipy import sparse

from exprmix.io import write_csv, write_h5ad


def test_csv_keeps_names_and_escapes_formulas(tmp_path):
    plain = ["mt-Co1", "007", "NA", "1-Mar", "<b>x</b>", 'say "a", b', "two\nlines", "Gène", "-30", "-", ""]
    formulas = ["=1+1", "@SUM(A1)", "+A1", "-2+3", " =1"]
    names = plain + formulas
    write_csv(pd.DataFrame({"=x": pd.Categorical(names), 15: -1}, pd.Index(names, name="gene")), tmp_path / "a.csv")
    with (tmp_path / "a.csv").open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    assert header == ["gene", "'=x", "15"]
    assert rows == [[name, name, "-1"] for name in plain + [f"'{formula}" for formula in formulas]]


def test_csv_quotes_only_tables_that_need_it(tmp_path):
    frame = pd.DataFrame({"a": [True, False], "b": ["x", None], "c": pd.array([None, 2], "Int64")}, ["g", "h"])
    write_csv(frame, tmp_path / "plain.csv")
    assert (tmp_path / "plain.csv").read_text() == ",a,b,c\ng,True,x,\nh,False,,2\n"
    write_csv(frame.replace("x", "x;=1").set_axis(["a", "a", "c,d"], axis=1), tmp_path / "quoted.csv", index=False)
    assert (tmp_path / "quoted.csv").read_text() == '"a","a","c,d"\n"True","x;=1",\n"False",,2\n'


@pytest.mark.parametrize("rows", [0, 100_001])
def test_csv_numbers_round_trip_exactly(tmp_path, rows):
    values = np.random.default_rng(0).lognormal(0, 8, rows)
    values[::7] = np.nan
    frame = pd.DataFrame({"single": values.astype(np.float32), "double": values})
    write_csv(frame, tmp_path / "a.csv", index=False)
    restored = pd.read_csv(tmp_path / "a.csv", dtype=object).astype(frame.dtypes.to_dict())
    pd.testing.assert_frame_equal(restored, frame, check_exact=True, check_index_type=False)


@pytest.mark.filterwarnings("ignore:.*names are not unique")
def test_h5ad_escapes_names_without_modifying_the_object(tmp_path):
    columns = {
        "mg/ml": [1.5, 2, 3],
        "": ["a", None, "c"],
        7: pd.array(["x", "y", "z"], dtype="string"),
        "_index": [1, "mixed", 2.5],
        "cell": pd.Categorical(["k", "j", "k"], ["k", "j"], ordered=True),
        "n": pd.array([1, None, 3], dtype="Int64"),
    }
    obs = pd.DataFrame(columns, pd.Index(["c", "c", "NA"], name="cell"))
    adata = AnnData(sparse.csr_matrix(np.eye(3)), obs=obs.copy(), uns={"run": {"notes": ["a"], "none": []}})
    adata.raw = AnnData(np.ones((3, 5)))
    write_h5ad(adata, tmp_path / "a.h5ad")
    restored = anndata.read_h5ad(tmp_path / "a.h5ad")
    assert (list(restored.obs_names), list(restored.obs)) == (
        ["c", "c", "NA"],
        ["mg_ml", "_", "7", "_index_", "cell", "n"],
    )
    assert restored.obs.iloc[2].tolist() == [3, "c", "z", "2.5", "k", 3]
    assert restored.obs.iloc[1].isna().sum() == 2
    assert (restored.X.sum(), restored.raw.shape, list(restored.obs["cell"].cat.categories)) == (3, (3, 5), ["k", "j"])
    assert adata.obs.equals(obs)


def test_h5ad_has_no_encoding_that_old_anndata_lacks(tmp_path):
    text = pd.DataFrame({"a": ["x", "y"], "b": ["x", None], "c": pd.Categorical(["x", "y"])}, ["c1", "c2"])
    write_h5ad(AnnData(obs=text, obsm={"table": text}, uns={"run": {"table": text}}), tmp_path / "a.h5ad")
    encodings = set()
    with h5py.File(tmp_path / "a.h5ad") as file:
        file.visititems(lambda _, item: encodings.add(item.attrs["encoding-type"]))
    assert encodings == {"array", "string-array", "categorical", "dataframe", "dict"}
    assert list(anndata.read_h5ad(tmp_path / "a.h5ad").obsm["table"]["a"]) == ["x", "y"]


def test_failed_h5ad_write_preserves_existing_file(tmp_path):
    (tmp_path / "a.h5ad").write_text("old")
    with pytest.raises(Exception, match="No method registered"):
        write_h5ad(AnnData(np.eye(2), uns={"bad": object()}), tmp_path / "a.h5ad")
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"a.h5ad": "old"}
