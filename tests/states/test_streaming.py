"""Counts on disk and on Dask, and interrupted runs."""

import os
import signal
import subprocess
import sys
import time
from itertools import count

import anndata
import dask.array
import numpy as np
import psutil
import pytest
from distributed import Client, LocalCluster
from scipy import sparse

import exprmix as em
from exprmix.backends import get_backend
from exprmix.backends.array_api import ArrayApiBackend
from exprmix.counts import opening
from exprmix.states import pipeline
from exprmix.states.supervision import Supervision

pytestmark = [pytest.mark.usefixtures("small_training_set"), pytest.mark.filterwarnings("ignore:.*zarr")]


@pytest.fixture(scope="module")
def atlas():
    adata = em.simulate.mixtures(4000, 200, 3, depth=300, n_batches=2)
    adata = adata[np.argsort(adata.obs["true_state"], kind="stable")].copy()
    adata.var["highly_variable"] = np.arange(200) < 160
    return adata


def run_analysis(adata, **options):
    em.tl.states(adata, 3, batch_key="batch", intervals=True, n_restarts=1, **options)
    markers = em.tl.markers(adata)["log2_fold_change"]
    parts = adata.obsm["states"], adata.obsm["states_upper"], adata.varm["states"], markers
    return np.concatenate([np.ravel(part) for part in parts])


@pytest.fixture
def in_memory(atlas, small_training_set):
    return run_analysis(atlas.copy())


@pytest.fixture(scope="module")
def cluster():
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=2, processes=True, **options) as local_cluster:
        yield local_cluster


def test_epochs_over_all_cells_lower_the_profile_error(atlas, monkeypatch):
    def compute_profile_error():
        adata = em.tl.states(atlas, 3, batch_key="batch", copy=True)
        errors = np.abs(adata.varm["states"][:160, :, None] - adata.varm["true_profiles"][:160, None]).sum(0)
        return errors.min(0).mean()

    refined = compute_profile_error()
    monkeypatch.setattr(pipeline, "MAX_EPOCHS", 0)
    assert refined < 0.85 * compute_profile_error()


@pytest.mark.parametrize("convert", [sparse.csr_matrix, sparse.csc_matrix, sparse.csr_matrix.toarray])
@pytest.mark.parametrize("open_mode", ["h5ad", "zarr", "backed", "lazy"])
def test_on_disk_counts_give_the_in_memory_result(atlas, in_memory, tmp_path, monkeypatch, convert, open_mode):
    monkeypatch.setattr(opening, "_STRIP_VALUES", 100_000)
    saved, path = atlas.copy(), tmp_path / "atlas"
    saved.X = None
    saved.X = convert(atlas.X)
    saved.write_zarr(path) if open_mode == "zarr" else em.io.write_h5ad(saved, path)
    if open_mode == "lazy":
        adata = anndata.experimental.read_lazy(path.rename(path.with_suffix(".h5ad")))
    else:
        adata = anndata.read_h5ad(path, backed="r") if open_mode == "backed" else em.read(path, lazy=True)
    assert not sparse.issparse(adata.X) and not isinstance(adata.X, np.ndarray)
    np.testing.assert_allclose(run_analysis(adata), in_memory, atol=1e-4)


def test_every_step_uses_the_backend_of_its_source(monkeypatch):
    adata = em.simulate.mixtures(1600, 60, 3, depth=300)
    counts = adata.X.toarray()
    counts[0, 0] = 400  # an outlier, so that the final fit builds a clipped source
    supervision = Supervision(markers={"a": np.flatnonzero(adata.var["marker_of"] == 0)})
    config = pipeline.FitConfig(3, allowed_genes=np.arange(60) < 50, supervision=supervision, intervals=True)
    expected = pipeline.fit_states(opening.open_counts(counts), config, np.random.default_rng(0))
    monkeypatch.setattr(type(get_backend()), "pack_counts", lambda *_: pytest.fail("the default back end was used"))
    cells = opening.open_counts(counts, backend=ArrayApiBackend(np))
    result = pipeline.fit_states(cells, config, np.random.default_rng(0))
    assert result.epoch_count > 0
    assert np.abs(result.cells.weights - expected.cells.weights).mean() < 0.01


def test_an_invalid_count_in_the_last_chunk_names_its_cell(atlas, tmp_path):
    corrupt = atlas.copy()
    corrupt.X.data[-1] = -1
    em.io.write_h5ad(corrupt, tmp_path / "atlas.h5ad")
    with pytest.raises(em.InputError, match=atlas.obs_names[-1]):
        run_analysis(em.read(tmp_path / "atlas.h5ad", lazy=True))


def copy_to_dask(atlas):
    adata = atlas.copy()
    adata.X = None
    adata.X = dask.array.from_array(atlas.X, (700, 120), asarray=False)
    return adata


def test_a_killed_worker_changes_only_rounding(atlas, in_memory, cluster, monkeypatch):
    with Client(cluster) as client:
        expected = run_analysis(copy_to_dask(atlas))
        np.testing.assert_allclose(expected, in_memory, atol=1e-4)
        run_epoch, before = pipeline.run_epoch, set(client.run(os.getpid).values())

        def run_epoch_and_kill_worker(*arguments):
            refined = run_epoch(*arguments)
            os.kill(min(before), signal.SIGKILL)
            monkeypatch.setattr(pipeline, "run_epoch", run_epoch)
            return refined

        monkeypatch.setattr(pipeline, "run_epoch", run_epoch_and_kill_worker)
        # The lost chunks move to other workers, which reorders the sums.
        np.testing.assert_allclose(run_analysis(copy_to_dask(atlas)), expected, atol=1e-4)
        client.wait_for_workers(2, timeout=120)
        assert set(client.run(os.getpid).values()) != before


def test_the_command_gives_equal_weights_from_a_layer_on_a_cluster(atlas, cluster, command, tmp_path):
    saved = anndata.AnnData(atlas.X.log1p(), atlas.obs, atlas.var, layers={"counts": atlas.X})
    em.io.write_h5ad(saved, path := tmp_path / "atlas.h5ad")
    runs = [
        command("states", path, "-k", 3, *options, output=str(len(options)))
        for options in ([], ["--scheduler", cluster.scheduler_address])
    ]
    local, clustered = (anndata.read_h5ad(run.output_directory / "result.h5ad") for run in runs)
    np.testing.assert_allclose(clustered.obsm["states"], local.obsm["states"], atol=1e-4)
    assert "stay on disk" in runs[1].output and clustered.X is None and not clustered.layers


def test_an_interrupted_run_resumes_to_the_same_result(atlas, in_memory, tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO", "exprmix")
    checkpoint, run_epoch, calls = tmp_path / "run.npz", pipeline.run_epoch, count()

    def interrupt_first_epoch(*arguments):
        if not next(calls):
            raise KeyboardInterrupt
        return run_epoch(*arguments)

    monkeypatch.setattr(pipeline, "run_epoch", interrupt_first_epoch)
    with pytest.raises(KeyboardInterrupt):
        run_analysis(atlas.copy(), checkpoint=checkpoint)
    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "search_states", lambda *_: pytest.fail("the search ran again"))
        assert (run_analysis(atlas.copy(), checkpoint=checkpoint) == in_memory).all()

    stored, changed = checkpoint.read_bytes(), atlas.copy()
    changed.X.data[-1] += 1
    for content, adata, seed in ((stored, changed, 0), (stored, atlas.copy(), 1), (stored[:100], atlas.copy(), 0)):
        caplog.clear()
        checkpoint.write_bytes(content)
        run_analysis(adata, checkpoint=checkpoint, rng=seed)
        assert "so it is not used" in caplog.text


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_the_command_resumes_after_a_signal(atlas, command, tmp_path, signal_number):
    em.io.write_h5ad(atlas[::4].copy(), path := tmp_path / "atlas.h5ad")
    arguments = ["states", str(path), "-k", "3"]
    with subprocess.Popen(
        [sys.executable, "-m", "exprmix", *arguments, "-o", tmp_path / "out"],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it as ignored
    ) as process:
        while not (tmp_path / "out/.checkpoint.npz").exists() and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(signal_number)
        assert b"Traceback" not in process.communicate()[1] and process.returncode
    resumed, fresh = command(*arguments), command(*arguments, output="fresh")
    assert "Resuming" in resumed.output and not (resumed.output_directory / ".checkpoint.npz").exists()
    assert (resumed.output_directory / "weights.csv").read_bytes() == (
        fresh.output_directory / "weights.csv"
    ).read_bytes()


def test_insufficient_memory_is_reported_before_the_fit(atlas, monkeypatch):
    memory = psutil.virtual_memory()._replace(available=100_000)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    with pytest.raises(em.InputError, match=r"cannot start: it needs .* GB.*Lower K"):
        em.tl.states(atlas, 3)
