"""Spots that are marked as off the tissue keep their rows, and change no result of the other spots."""

import json
import re

import anndata
import dask.array
import numpy as np
import pandas as pd
import pytest

import exprmix as em

pytestmark = pytest.mark.filterwarnings("ignore:.*off the tissue")
IN_TISSUE = (np.arange(360) % 20 < 16) & (np.arange(360) >= 80)
OPTIONS = {"batch_key": "batch", "labels_key": "label", "intervals": True}


@pytest.fixture(scope="module")
def slide():
    """A slide whose off-tissue spots have normal depths and distinct profiles, and lack a batch."""
    adata = em.simulate.mixtures(360, 120, 3, depth=1000, n_batches=2)
    counts = adata.X.toarray()
    counts[~IN_TISSUE] = counts[~IN_TISSUE, ::-1]
    adata.X = type(adata.X)(counts)
    adata.obs["in_tissue"] = IN_TISSUE.astype(int)
    adata.obs["batch"] = adata.obs["batch"].where(IN_TISSUE)
    label = np.where(IN_TISSUE, np.where(adata.obsm["true_weights"][:, 0] > 0.9, "cortex", None), "background")
    adata.obs["label"] = pd.Categorical(label)
    adata.obsm["spatial"] = np.column_stack(np.divmod(np.arange(360.0), 20))
    return adata


@pytest.fixture(scope="module")
def expected(slide):
    adata = em.tl.states(slide[IN_TISSUE].copy(), 3, copy=True, **OPTIONS)
    em.tl.markers(adata)
    return adata


def assert_equal_on_tissue(adata, expected):
    for name in expected.obsm["states_checksums"].columns:
        slot, key = name.split(".")
        values = getattr(adata, slot)[key]
        np.testing.assert_equal([*np.asarray(values)[IN_TISSUE]], [*np.asarray(getattr(expected, slot)[key])])
    excluded = adata.obs[~IN_TISSUE]
    assert excluded["state_empty"].all() and not excluded["state_poor_fit"].any()
    assert excluded.filter(["state", "state_cluster"]).isna().all(axis=None)
    assert any(note.startswith("136 of the 360 spots are off the tissue") for note in adata.uns["states"]["notes"])


@pytest.mark.parametrize("storage", ["sparse", "dense", "backed", "backed_by_genes", "dask"])
def test_fit_equals_fit_of_tissue_subset(slide, expected, tmp_path, storage):
    adata = slide.copy()
    if storage.startswith("backed"):
        adata.X = adata.X.tocsc() if storage == "backed_by_genes" else adata.X
        adata.write_h5ad(tmp_path / "slide.h5ad")
        adata = anndata.read_h5ad(tmp_path / "slide.h5ad", backed="r")
    elif storage != "sparse":
        adata.X = adata.X.toarray() if storage == "dense" else dask.array.from_array(adata.X, (50, -1), asarray=False)
    em.tl.states(adata, 3, **OPTIONS)
    assert_equal_on_tissue(adata, expected)
    np.testing.assert_array_equal(adata.obs["state_depth"], slide.X.sum(1).A1)
    pd.testing.assert_frame_equal(em.tl.markers(adata), expected.uns["states"]["markers"])
    pd.testing.assert_frame_equal(em.tl.composition(adata, "batch"), em.tl.composition(expected, "batch"))


def test_projection_equals_projection_of_tissue_subset(slide, expected):
    assert_equal_on_tissue(*(em.tl.project(adata, expected, copy=True) for adata in (slide, slide[IN_TISSUE])))


def test_slide_without_tissue_is_rejected(slide):
    with pytest.raises(em.InputError, match="every spot as off the tissue"):
        em.tl.states(slide[~IN_TISSUE].copy(), 2)


def test_spatial_plot_is_grey_off_tissue(slide, expected):
    weights, background = em.pl.spatial(em.tl.project(slide, expected, copy=True)).axes[0].images
    has_weight, is_grey = (~np.ma.getmaskarray(image.get_array()) for image in (weights, background))
    assert not (has_weight & is_grey).any()
    assert is_grey.sum() / (has_weight | is_grey).sum() == pytest.approx(136 / 360, abs=0.06)


def test_command_marks_and_counts_off_tissue_spots(command, slide, tmp_path):
    em.io.write_h5ad(slide, tmp_path / "slide.h5ad")
    run = command("states", tmp_path / "slide.h5ad", "-k", 3, "--sample-key", "batch")
    assert pd.read_csv(run.output_directory / "cells.csv")["empty"].tolist() == [*~IN_TISSUE]
    page = (run.output_directory / "report.html").read_text()
    assert "224 cells as mixtures" in page and "136 of the 360 spots" in page and "counts of 224 cells" in page
    tissue = json.loads(re.search('id="data">(.*?)</script>', page)[1])["layouts"][1]
    assert (tissue["width"], tissue["offTissue"]["width"]) == (224, 136)
