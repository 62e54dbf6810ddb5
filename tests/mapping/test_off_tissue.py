"""Spots that are marked as off the tissue keep their rows, and change no result of the other spots."""

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import exprmix as em
from exprmix.cli import main

IS_ON_TISSUE = np.arange(120) % 3 > 0


@pytest.fixture
def slide(tissue):
    """The spots off the tissue are deep, have a different shift, and have no slide label."""
    spots, background = tissue.cells([24] * 5, tissue.shift), tissue.cells([120, 0, 0, 0, 0], 5 / tissue.shift)
    spots.X = np.where(IS_ON_TISSUE[:, None], spots.X.toarray(), background.X.toarray())
    spots.obs["slide"] = pd.Categorical(np.where(IS_ON_TISSUE, "first", None))
    spots.obsm["spatial"] = np.column_stack(np.divmod(np.arange(120.0), 12))
    return spots


@pytest.mark.parametrize(
    "in_tissue_values", [IS_ON_TISSUE, IS_ON_TISSUE.astype(int), np.where(IS_ON_TISSUE, "True", "False")]
)
def test_results_equal_those_of_tissue_subset(slide, reference, in_tissue_values):
    expected, slide.obs["in_tissue"] = slide[IS_ON_TISSUE].copy(), in_tissue_values
    for method in (em.tl.annotate, em.tl.deconvolve):
        method(expected, reference, labels_key="type", batch_key="slide")
        with pytest.warns(em.ExprmixWarning, match="40 of the 120 spots are off the tissue"):
            method(slide, reference, labels_key="type", batch_key="slide")
    pd.testing.assert_frame_equal(slide.obs[IS_ON_TISSUE][expected.obs.columns], expected.obs)
    pd.testing.assert_frame_equal(slide.obsm["fractions"][IS_ON_TISSUE], expected.obsm["fractions"])
    pd.testing.assert_frame_equal(slide.uns["predicted"]["summary"], expected.uns["predicted"]["summary"])
    assert slide.obs[~IS_ON_TISSUE][["predicted_label", "fractions_unexplained"]].isna().all(axis=None)
    assert slide.obsm["fractions"][~IS_ON_TISSUE].isna().all(axis=None)


@pytest.mark.parametrize(("method", "table"), [("annotate", "labels.csv"), ("deconvolve", "fractions.csv")])
def test_commands_keep_rows_and_count_only_tissue_spots(slide, reference, tmp_path, method, table):
    slide.obs["in_tissue"] = IS_ON_TISSUE.astype(int)
    paths = [tmp_path / "reference.h5ad", tmp_path / "slide.h5ad"]
    for adata, path in zip((reference, slide), paths, strict=True):
        adata.write_h5ad(path)
    result = CliRunner().invoke(main, [method, *map(str, paths), "--labels", "type", "-o", str(tmp_path / "out")])
    assert not result.exit_code, result.output
    assert pd.read_csv(tmp_path / "out" / table).iloc[:, 1].notna().tolist() == IS_ON_TISSUE.tolist()
    assert ("80 of 80 cells" if method == "annotate" else "80 spots") in result.output
