"""Results that earlier releases wrote are read completely, and are replaced only if unedited.

The files in results/ hold simulated data. Those named "no-checksums" were written by commit a38f993, and those named
"row-checksums", which lack the checksums of uns, by commit 2d81ea4. The states of a38f993 are in states/models/.
"""

import gzip
from pathlib import Path

import anndata
import numpy as np
import pytest

import exprmix as em
from exprmix.storage.mapping import StoredMapping
from exprmix.storage.patterns import PatternResult
from exprmix.storage.states import get_schema

PATTERN_PLOTS = [em.pl.patterns, em.pl.pattern_heatmap]
RESULTS = {
    "states-row-checksums": (get_schema("states"), [em.pl.states, em.pl.state_genes, em.pl.convergence]),
    "patterns-row-checksums": (PatternResult.get_schema(), [*PATTERN_PLOTS, em.pl.pattern_samples]),
    "patterns-no-checksums": (PatternResult.get_schema(), [*PATTERN_PLOTS, em.pl.annealing_trace]),
    "annotate-row-checksums": (StoredMapping("annotate", "predicted").schema, [em.pl.labels, em.pl.label_genes]),
    "deconvolve-row-checksums": (StoredMapping("deconvolve", "fractions").schema, [em.pl.fractions]),
}


@pytest.fixture
def extract_result(tmp_path):
    def extract_file(name):
        compressed = (Path(__file__).parent / f"results/{name}.h5ad.gz").read_bytes()
        (path := tmp_path / f"{name}.h5ad").write_bytes(gzip.decompress(compressed))
        return path

    return extract_file


@pytest.mark.parametrize("name", RESULTS)
def test_legacy_result_is_plotted_and_rewritten_without_loss(extract_result, name):
    (schema, plots), adata = RESULTS[name], anndata.read_h5ad(extract_result(name))
    for plot in plots:
        assert plot(adata) is not None
    schema.require_no_conflicts(adata)
    values = {field: schema.read_field(adata, field) for field in schema.fields if schema.has_field(adata, field)}
    schema.write_fields(rewritten := anndata.AnnData(obs=adata.obs[[]], var=adata.var[[]]), values)
    assert set(rewritten.uns[schema.key]) == set(adata.uns[schema.key])
    for field in values.keys() & schema.slots:
        np.testing.assert_equal(*(np.asarray(schema.slots[field].read(data)).tolist() for data in (rewritten, adata)))
    assert {*rewritten.obsm, *rewritten.varm} >= {*adata.obsm, *adata.varm}


@pytest.mark.parametrize("name", RESULTS)
def test_legacy_result_with_added_entry_is_not_replaced(extract_result, name):
    schema, adata = RESULTS[name][0], anndata.read_h5ad(extract_result(name))
    adata.uns[schema.key]["custom"] = 1
    with pytest.raises(em.InputError, match=rf"would replace uns\['{schema.key}'\]\['custom'\],"):
        schema.require_no_conflicts(adata)


def test_legacy_model_projects_its_training_cells(extract_result):
    adata = anndata.read_h5ad(extract_result("states-row-checksums"))
    projected = em.tl.project(adata, extract_result("model-row-checksums"), copy=True)
    np.testing.assert_allclose(projected.obsm["states"], adata.obsm["states"], atol=5e-3)
