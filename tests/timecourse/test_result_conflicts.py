"""Patterns never replace a user's values in an AnnData."""

import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import exprmix as em
from exprmix.tl import _patterns


@pytest.fixture
def adata():
    adata = em.simulate.time_courses((12, 10, 8), missing=0.02)
    adata.X[:, 0] = 1
    return adata


@pytest.fixture(params=["with checksums", "format 1"])
def fitted(adata, request):
    em.tl.patterns(adata, 3)
    if request.param == "format 1":
        for name in ("checksums", "membership", "levels", "samples"):
            del adata.varm[f"patterns_{name}"]
        adata.var = adata.var.drop(columns=["pattern_qvalue", "pattern_interaction_qvalue"])
        del adata.uns["patterns_checksums"]
        entries = adata.uns["patterns"]
        del (
            entries["test"],
            entries["samples"],
            entries["summary"],
            entries["params"]["fdr"],
            entries["points"]["shared"],
        )
        del entries["points"]["ordered"]
    return adata


def forbid_fitting(monkeypatch):
    monkeypatch.setattr(
        _patterns, "prepare_course", lambda *_, **__: pytest.fail("The run should have been rejected before this.")
    )


@pytest.mark.parametrize("copy", [False, True])
@pytest.mark.parametrize(
    ("table", "name"),
    [
        ("var", "pattern"),
        ("var", "pattern_score"),
        ("var", "pattern_status"),
        ("varm", "patterns"),
        ("uns", "patterns"),
    ],
)
def test_user_slot_is_rejected_before_fit(adata, monkeypatch, table, name, copy):
    getattr(adata, table)[name] = user_values = np.arange(30)
    em.tl.patterns(adata, 3, key_added="shape")
    forbid_fitting(monkeypatch)
    with pytest.raises(em.InputError, match=rf"{table}\['{name}'\].*key_added"):
        em.tl.patterns(adata, 3, copy=copy)
    np.testing.assert_array_equal(np.ravel(getattr(adata, table)[name]), user_values)


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("pattern", lambda column: column.cat.rename_categories(["early", "middle", "late"])),
        ("pattern", lambda column: column.where(column != "2")),
        ("pattern_score", lambda column: column.rank()),
        ("pattern_status", lambda column: "checked"),
    ],
)
def test_refit_rejects_edited_column(fitted, monkeypatch, name, edit):
    fitted.var[name] = edit(fitted.var[name])
    forbid_fitting(monkeypatch)
    with pytest.raises(em.InputError, match=rf"replace var\['{name}'\], which"):
        em.tl.patterns(fitted, 2)


def test_refit_detects_one_reassigned_gene_and_added_entry(adata):
    em.tl.patterns(adata, 3)
    adata.var.loc[adata.var_names[adata.var["pattern"] == "1"][0], "pattern"] = "2"
    adata.uns["patterns"]["enriched"] = "custom"
    with pytest.raises(em.InputError, match=r"var\['pattern'\], uns\['patterns'\]"):
        em.tl.patterns(adata, 3)


@pytest.mark.parametrize("entry", [None, "params", "points"])
def test_refit_rejects_and_keeps_addition_to_uns(fitted, monkeypatch, entry):
    container = fitted.uns["patterns"][entry] if entry else fitted.uns["patterns"]
    container["annotation"] = "custom"
    forbid_fitting(monkeypatch)
    with pytest.raises(em.InputError, match=r"replace uns\['patterns'\].*\['annotation'\]"):
        em.tl.patterns(fitted, 2)
    assert np.all(container["annotation"] == "custom")


def test_plot_shows_renamed_clusters(fitted):
    fitted.var["pattern"] = fitted.var["pattern"].cat.rename_categories(["early", "middle", "late"])
    assert [ax.get_title().split()[1] for ax in em.pl.patterns(fitted).axes] == ["early", "middle", "late"]


@pytest.mark.filterwarnings("ignore::anndata.ImplicitModificationWarning")
def test_refit_accepts_saved_and_subset_results(fitted, tmp_path):
    fitted.write_h5ad(tmp_path / "fitted.h5ad")
    for parent in (fitted, anndata.read_h5ad(tmp_path / "fitted.h5ad")):
        before = parent.var.copy()
        subset = parent[:12, np.flatnonzero(parent.var["pattern"] != "3")[::-1]]
        em.tl.patterns(subset, 2)
        assert subset.var["pattern"].nunique() == 2
        assert parent.var.equals(before) and parent.uns["patterns"]["params"]["k"] == 3
        em.tl.patterns(parent, 4)
        assert parent.var["pattern"].nunique() == 4


OPENERS = {
    "backed": lambda path: anndata.read_h5ad(path, backed="r"),
    "lazy": lambda path: em.read(path, lazy=True),
    "anndata's lazy": anndata.experimental.read_lazy,
}


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_matrix])
@pytest.mark.parametrize("opener", OPENERS)
def test_copy_of_on_disk_data_keeps_file_open(adata, tmp_path, opener, convert):
    adata.X = convert(np.nan_to_num(adata.X))
    adata.write_h5ad(tmp_path / "course.h5ad")
    opened, expected = OPENERS[opener](tmp_path / "course.h5ad"), em.tl.patterns(adata, 3, copy=True).var["pattern"]
    copied = em.tl.patterns(opened, 3, copy=True)
    assert "pattern" not in opened.var.columns and not (opened.isbacked and not opened.file.is_open)
    em.tl.patterns(opened, 3)
    for result in (copied, opened):
        em.tl.patterns(result, 3)
        assert pd.Series(np.asarray(result.var["pattern"])).equals(pd.Series(np.asarray(expected)))


@pytest.mark.parametrize("copy", [False, True])
def test_backed_view_is_rejected_before_fit(adata, tmp_path, monkeypatch, copy):
    adata.write_h5ad(tmp_path / "course.h5ad")
    forbid_fitting(monkeypatch)
    with pytest.raises(em.InputError, match="view of an AnnData that is on disk"):
        em.tl.patterns(anndata.read_h5ad(tmp_path / "course.h5ad", backed="r")[:, :20], 3, copy=copy)


def test_command_renames_conflicting_input_columns(command, table):
    run = command(table.assign(pattern="circadian", cluster="custom", input_cluster="other"), "-k", 3)
    genes = pd.read_csv(run.output_directory / "clusters.csv")
    user_values = genes.loc[0, ["input_pattern", "input_input_cluster", "input_cluster"]]
    assert (set(genes["cluster"]), list(user_values)) == ({1, 2, 3}, ["circadian", "custom", "other"])
    assert "input_pattern" in run.output and "input_pattern" in (run.output_directory / "report.html").read_text()
