"""A result never replaces a user's values in an AnnData."""

from functools import partial
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest

import exprmix as em

LEGACY_RESULT_PATH = Path(__file__).parent / "models/result-format-1.h5ad"


def rename_states(adata):
    adata.obs["state"] = adata.obs["state"].cat.rename_categories(lambda name: f"type {name}")


def relabel_one_cell(adata):
    adata.obs.loc[adata.obs["state"].eq("0").idxmax(), "state"] = "1"


def set_depths(adata):
    adata.obs["state_depth"] = 3.0


def round_weights(adata):
    adata.obsm["states"] = adata.obsm["states"].round(2)


@pytest.mark.parametrize("edit", [rename_states, relabel_one_cell, set_depths, round_weights])
def test_refit_rejects_edited_result(fitted, edit):
    edit(fitted)
    before = fitted.obs.copy()
    for call in (lambda: em.tl.states(fitted, 2), lambda: em.tl.project(fitted, fitted)):
        with pytest.raises(em.InputError, match=r"would replace obsm?\['state.*key_added"):
            call()
    pd.testing.assert_frame_equal(fitted.obs, before)
    em.tl.states(fitted, 2, key_added="coarse")


@pytest.mark.parametrize(("slot", "name"), [("obs", "state"), ("var", "states_fitted"), ("uns", "states")])
def test_fit_rejects_user_slot(cells, slot, name):
    getattr(cells, slot)[name] = "custom"
    with pytest.raises(em.InputError, match=rf"would replace {slot}\['{name}'\]"):
        em.tl.states(cells, 3)


def test_refit_accepts_subset_concatenated_and_saved_results(fitted, tmp_path):
    fitted[::-2, 20:].copy().write_h5ad(tmp_path / "subset.h5ad")
    for subset in (
        anndata.read_h5ad(tmp_path / "subset.h5ad"),
        anndata.concat([fitted[:100], fitted[300:]]),
        fitted[:200],
    ):
        em.tl.states(subset, 2)
        assert subset.obsm["states"].shape[1] == 2
    assert fitted.obsm["states"].shape[1] == fitted.uns["states"]["params"]["n_states"] == 4


def test_result_without_checksums_opens_and_is_replaced_unless_edited():
    adata, edited = anndata.read_h5ad(LEGACY_RESULT_PATH), anndata.read_h5ad(LEGACY_RESULT_PATH)
    for plot in (em.pl.states, em.pl.state_genes, em.pl.convergence, em.pl.state_k_curve):
        assert plot(adata).has_data()
    np.testing.assert_allclose(em.tl.denoised(adata).sum(axis=1), adata.obs["state_depth"], 1e-4)
    assert len(em.tl.markers(adata.copy())) == len(adata.uns["states"]["markers"])
    np.testing.assert_allclose(em.tl.project(adata, adata, copy=True).obsm["states"], adata.obsm["states"], atol=2e-3)
    em.tl.states(adata, 2)
    assert "states_lower" not in adata.obsm
    rename_states(edited)
    with pytest.raises(em.InputError, match="would replace"):
        em.tl.states(edited, 2)


UNS_EDITS = {
    "key": lambda entries: entries.update(custom="checked by eye"),
    "empty": lambda entries: entries.update(custom={}),
    "parameter": lambda entries: entries["params"].update(custom=[1, 2]),
    "column": lambda entries: entries["trace"].insert(0, "custom", "x"),
    "marker_column": lambda entries: entries["markers"].insert(0, "custom", True),
    "title": lambda entries: entries.update(summary=entries["summary"].assign(title=["T", "B", "NK", "DC"])),
    "names": lambda entries: entries.update(names=["T", "B", "NK", "DC"]),
    "note": lambda entries: entries["notes"].append("checked by eye"),
}


@pytest.mark.parametrize("edit", UNS_EDITS)
def test_refit_rejects_edited_uns(fitted, tmp_path, edit):
    em.tl.states(adata := fitted[:100].copy(), 4, key_added="coarse")
    em.tl.markers(adata, key="coarse")
    UNS_EDITS[edit](adata.uns["coarse"])
    adata.write_h5ad(tmp_path / "edited.h5ad")
    for edited in (adata, anndata.read_h5ad(tmp_path / "edited.h5ad")):
        if edit == "marker_column":
            with pytest.raises(em.InputError, match=r"would replace uns\['coarse'\]\['markers'\]\['custom'\],"):
                em.tl.markers(edited, key="coarse")
        else:
            em.tl.markers(edited, key="coarse")
        for refit in (partial(em.tl.states, edited, 2), partial(em.tl.project, edited, fitted)):
            with pytest.raises(em.InputError, match=r"would replace uns\['coarse'\]\['[^,]*, which"):
                refit(key_added="coarse")


@pytest.mark.parametrize("edit", ["key", "parameter", "column", "marker_column"])
def test_refit_rejects_addition_to_uns_without_checksums(edit):
    UNS_EDITS[edit]((adata := anndata.read_h5ad(LEGACY_RESULT_PATH)).uns["states"])
    with pytest.raises(em.InputError, match=r"would replace uns\['states'\][^,]*\['custom'\],"):
        em.tl.states(adata, 2)


@pytest.mark.parametrize("job", ["annotate", "deconvolve", "patterns"])
def test_other_jobs_replace_their_uns_unless_edited(cells, tmp_path, job):
    adata, key, run = cells[:20].copy(), "result", partial(getattr(em.tl, job), key_added="result")
    if job == "patterns":
        adata, run = em.simulate.time_courses((5, 5)), partial(run, k=2)
    else:
        run = partial(run, reference=cells, labels_key="true_state")
    run(adata)
    em.io.write_h5ad(adata, tmp_path / "result.h5ad")
    run(adata := anndata.read_h5ad(tmp_path / "result.h5ad"))
    adata.uns[key]["summary"]["custom"] = 1
    with pytest.raises(em.InputError, match=r"would replace uns\['result'\]\['summary'\]\['custom'\],"):
        run(adata)


@pytest.mark.parametrize("read", [anndata.read_h5ad, anndata.experimental.read_lazy, em.read])
def test_refit_after_saving_keeps_colours_and_accepts_deletions(fitted, tmp_path, read):
    markers = em.tl.markers(fitted)
    markers["custom"] = 1  # the returned table is not the stored one
    fitted.uns["state_cluster_colors"] = ["red", "green", "blue", "black"]
    del fitted.uns["states"]["trace"], fitted.uns["states"]["summary"]["title"]
    fitted.write_h5ad(tmp_path / "fitted.h5ad")
    em.tl.states(adata := read(tmp_path / "fitted.h5ad"), 2)
    assert len(adata.uns["states"]["names"]) == 2
    assert [*adata.uns["state_cluster_colors"]] == ["red", "green", "blue", "black"]


def test_markers_of_view_do_not_modify_parent(fitted):
    expected, view = em.tl.markers(fitted).copy(), fitted[:200]
    assert not em.tl.markers(view).equals(expected) and not view.uns["states"]["markers"].equals(expected)
    assert fitted.uns["states"]["markers"].equals(expected)


@pytest.mark.parametrize("reader", ["backed", "exprmix", "lazy"])
def test_copy_of_on_disk_data_keeps_file_open(cells, tmp_path, reader):
    em.io.write_h5ad(cells, path := tmp_path / "cells.h5ad")
    adata = {
        "backed": lambda: anndata.read_h5ad(path, backed="r"),
        "exprmix": lambda: em.read(path, lazy=True),
        "lazy": lambda: anndata.experimental.read_lazy(path),
    }[reader]()
    copied = em.tl.states(adata, 3, copy=True)
    assert "states" not in adata.uns and "state" not in adata.obs.columns
    em.tl.states(adata, 3)
    np.testing.assert_allclose(em.tl.project(adata, copied, copy=True).obsm["states"], adata.obsm["states"], atol=2e-3)
    assert (em.tl.markers(copied)["qvalue"] < 0.05).any()


def test_view_of_on_disk_data_is_rejected(cells, tmp_path):
    em.io.write_h5ad(cells, tmp_path / "cells.h5ad")
    with pytest.raises(em.InputError, match="Load the part first"):
        em.tl.states(anndata.read_h5ad(tmp_path / "cells.h5ad", backed="r")[:100], 3)


def test_save_model_overwrites_only_models(fitted, tmp_path):
    em.io.write_h5ad(fitted, tmp_path / "cells.h5ad")
    with pytest.raises(em.InputError, match="would be overwritten"):
        em.tl.save_model(fitted, tmp_path / "cells.h5ad")
    for _ in range(2):
        em.tl.save_model(fitted, tmp_path / "model.h5ad")


def test_command_renames_conflicting_input_column(command, cells, tmp_path):
    cells.obs["state"] = ["ill", "well"] * 150
    em.io.write_h5ad(cells, tmp_path / "cells.h5ad")
    run = command("states", tmp_path / "cells.h5ad", "-k", 3, "--batch", "state", "--sample-key", "state")
    result = anndata.read_h5ad(run.output_directory / "result.h5ad")
    assert [*result.obs["input_state"]] == [*cells.obs["state"]] and result.uns["states"]["batch_key"] == "input_state"
    assert [*pd.read_csv(run.output_directory / "composition.csv", index_col=0).index] == ["ill", "well"]
