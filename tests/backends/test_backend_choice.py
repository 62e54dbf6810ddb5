"""A back end that is passed to a source packs every chunk of that source, and of those derived from it."""

import dask.array
import numpy as np
import pytest

import exprmix as em
from exprmix.backends.array_api import ArrayApiBackend, ArrayApiChunk
from exprmix.backends.numba.chunk import TiledChunk
from exprmix.backends.parameters import ModelParameters
from exprmix.counts.in_memory import InMemoryCounts
from exprmix.counts.opening import open_counts
from exprmix.counts.sampling import scan_counts
from exprmix.counts.validation import validate_counts
from exprmix.model.likelihood import compute_held_out_log_likelihood
from exprmix.states.pipeline import FitConfig, fit_states

COUNTS = em.simulate.mixtures(150, 80, 3).X
BACKEND = ArrayApiBackend()


def forbid_numba_backend(monkeypatch):
    monkeypatch.setattr(TiledChunk, "__init__", lambda *_: pytest.fail("The numba back end packed a chunk."))


@pytest.mark.parametrize("matrix", [COUNTS, dask.array.from_array(COUNTS.toarray(), (40, 30))], ids=["csr", "dask"])
def test_derived_sources_inherit_the_backend(matrix):
    indices = np.arange(0, 60, 2)
    stream = open_counts(matrix, backend=BACKEND).select_genes(np.arange(70)).mask_cells(np.arange(150) == 1)
    cells = scan_counts(stream, np.arange(100)).counts
    for source in (
        stream,
        cells,
        cells.select_genes(indices),
        cells.select_cells(indices),
        cells.replace_counts(cells.counts),
    ):
        assert set(source.map_chunks(type)) == {ArrayApiChunk}


def test_held_out_likelihood_uses_the_backend(monkeypatch):
    model = ModelParameters.from_profiles(COUNTS[:3].toarray() + 1.0, np.full(80, 0.1))
    expected = compute_held_out_log_likelihood(open_counts(COUNTS), model)
    forbid_numba_backend(monkeypatch)
    assert compute_held_out_log_likelihood(open_counts(COUNTS, backend=BACKEND), model) == pytest.approx(
        expected, rel=1e-4
    )


@pytest.mark.parametrize("backend", [None, BACKEND], ids=["numba", "array_api"])
def test_expressed_genes_include_fractional_counts(backend):
    counts = validate_counts(np.array([[0, 0.01, 0, 5000], [0, 0, 0, 0]]))
    assert InMemoryCounts(counts, backend=backend).expressed_genes.tolist() == [1, 3]


def test_estimator_on_the_reference_gives_the_same_weights(monkeypatch):
    expected = em.NBMixture(3).fit_transform(COUNTS)
    monkeypatch.setattr("exprmix.counts.sources.get_backend", ArrayApiBackend)
    forbid_numba_backend(monkeypatch)
    np.testing.assert_allclose(em.NBMixture(3).fit_transform(COUNTS), expected, atol=5e-3)


@pytest.mark.parametrize("sample_size", [300, 150], ids=["in_memory", "streamed"])
def test_whole_fit_on_the_reference_matches_numba(monkeypatch, sample_size):
    monkeypatch.setattr("exprmix.counts.sampling._SAMPLE_CELLS", (sample_size, sample_size))
    adata = em.simulate.mixtures(300, 100, 3, depth=1000, n_batches=2)
    counts, batch = adata.X.toarray(), adata.obs["batch"].cat.codes.to_numpy(np.intp)
    counts[::40, [5, 95]] += 600  # outliers, whose clipping derives new sources
    config = FitConfig(3, allowed_genes=np.arange(100) < 80, intervals=True)

    def run_fit(backend):
        return fit_states(open_counts(counts, batch, 2, backend=backend), config, np.random.default_rng(0))

    expected = run_fit(None)
    forbid_numba_backend(monkeypatch)
    actual = run_fit(BACKEND)
    assert (actual.epoch_count > 0) == (sample_size < len(counts))
    np.testing.assert_allclose(actual.cells.weights, expected.cells.weights, atol=5e-3)
    np.testing.assert_allclose(actual.cells.intervals, expected.cells.intervals, atol=5e-3)
    np.testing.assert_allclose(actual.states.model.profiles, expected.states.model.profiles, rtol=0.02, atol=1e-4)
