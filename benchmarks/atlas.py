"""Time, memory and accuracy on simulated atlases: from disk, in memory and on Dask.

ATLAS_DIRECTORY=scratch python benchmarks/atlas.py [PART ...]

The atlases are cached in that directory, and take 22 GB.
"""

import os
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
import psutil
from anndata.io import read_elem, sparse_dataset, write_elem
from distributed import Client, LocalCluster, wait
from measuring import run_command, run_parts, show, timed, weight_error
from scoring import compute_held_out_log_likelihood
from sklearn.decomposition import MiniBatchNMF

import exprmix as em
from exprmix._core.threads import map_in_threads
from exprmix.backends.parameters import ModelParameters, simulate_counts
from exprmix.counts.dask import convert_to_dask
from exprmix.counts.opening import open_counts
from exprmix.model.gene_step import Priors
from exprmix.model.solver import run_epoch

DIRECTORY = Path(os.environ.get("ATLAS_DIRECTORY", Path(tempfile.gettempdir()) / "exprmix-atlases"))
RARE_FRACTION = 0.002


def create_atlas(n_cells: int, n_genes: int = 2000, n_states: int = 20) -> Path:
    """Return the path of a cached atlas: 10% non-zero, sorted by dominant state, with a state in the last 0.2% only."""
    path = DIRECTORY / f"{n_cells}x{n_genes}x{n_states}.h5ad"
    if path.exists():
        return path
    genes, rng = em.simulate.mixtures(1, n_genes, n_states), np.random.default_rng(n_cells)
    profiles, sizes = genes.varm["true_profiles"].T, genes.var["true_inverse_dispersion"].to_numpy()
    weights = np.zeros((n_cells, n_states), np.float32)
    weights[:, :-1] = rng.dirichlet(np.full(n_states - 1, 0.05), n_cells)
    rare = int(RARE_FRACTION * n_cells)
    weights[:rare] *= 0.2
    weights[:rare, -1] = 0.8
    weights = weights[np.argsort(weights.argmax(1), kind="stable")]
    loadings = weights * rng.lognormal(np.log(0.135 * n_genes), 0.3, (n_cells, 1))

    DIRECTORY.mkdir(parents=True, exist_ok=True)
    obs = pd.DataFrame({"type": pd.Categorical(weights.argmax(1))}).rename("cell{}".format)
    partial_path = path.with_suffix(".partial")
    em.io.write_h5ad(anndata.AnnData(obs=obs, var=genes.var, varm=genes.varm), partial_path)
    chunks = np.array_split(loadings, n_cells * n_genes // 2**22 + 1)
    jobs = zip(chunks, rng.spawn(len(chunks)), strict=True)
    with h5py.File(partial_path, "r+") as file:
        for counts in map_in_threads(lambda job: simulate_counts(job[0] @ profiles, sizes, job[1]), jobs):
            if "X" in file:
                sparse_dataset(file["X"]).append(counts)
            else:
                write_elem(file, "X", counts, dataset_kwargs={"indptr_dtype": "int64", "chunks": (2**16,)})
    np.save(path.with_suffix(".npy"), weights)
    return partial_path.rename(path)


def benchmark_command(n_cells: int, n_genes: int = 2000, n_states: int = 20, *, auto: bool = False) -> dict:
    path = create_atlas(n_cells, n_genes, n_states)
    with tempfile.TemporaryDirectory() as directory:
        cost = run_command("states", path, "-k", "auto" if auto else n_states, "-o", directory)
        with h5py.File(f"{directory}/result.h5ad") as file:
            weights, passes = read_elem(file["obsm/states"]), read_elem(file["uns/states/passes"])
            fitted = read_elem(file["var"])["states_fitted"].to_numpy()
    truth, adata = np.load(path.with_suffix(".npy")), em.read(path, lazy=True)
    row = {"cells": n_cells, "genes": n_genes, "K": f"auto: {weights.shape[1]}" if auto else n_states}
    row |= {"non-zero": adata.X.group["data"].size / n_cells / n_genes, "passes": passes} | cost
    is_rare = weights.argmax(1) == weights[truth[:, -1] > 0].mean(0).argmax()
    row |= {"rare recall": is_rare[truth[:, -1] > 0].mean(), "rare precision": (truth[is_rare, -1] > 0).mean()}
    if weights.shape != truth.shape or n_cells * n_genes > 1e10:
        return row
    oracle = {"profiles": pd.DataFrame(adata.varm["true_profiles"], adata.var_names), "mask_var": fitted}
    em.tl.states(adata, n_states, inverse_dispersion=adata.var["true_inverse_dispersion"], n_restarts=1, **oracle)
    error = weight_error(truth, weights)
    return row | {"error": error, "over true profiles'": error / weight_error(truth, adata.obsm["states"])}


def measure_sizes() -> None:
    show([benchmark_command(n_cells) for n_cells in (10_000, 100_000, 1_000_000)])


def measure_all_genes() -> None:
    """This atlas takes 17 GB."""
    show([benchmark_command(1_000_000, 20_000, auto=True)])


def measure_shapes() -> None:
    show([benchmark_command(100_000, 30_000, auto=True), benchmark_command(100_000, n_states=50)])


@contextmanager
def start_cluster() -> Iterator[None]:
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster,
        Client(cluster),
    ):
        yield


def measure_sources() -> None:
    """`tl.states` on two threads in memory and from disk, and on two Dask workers of one thread each."""
    path, rows, weights = create_atlas(100_000), [], []
    with start_cluster():
        sources = {
            "memory": em.read(path),
            "disk": em.read(path, lazy=True),
            "dask": convert_to_dask(em.read(path, lazy=True)),
        }
        em.tl.states(convert_to_dask(em.simulate.mixtures(200, 50)), 2)  # loads the kernels everywhere
        for name, adata in sources.items():
            seconds = min(timed(em.tl.states, adata, 20, threads=2)[0] for _ in range(2))
            weights.append(adata.obsm["states"])
            rows.append({"source": name, "seconds": seconds, "difference": np.abs(weights[-1] - weights[0]).mean()})
    show([row | {"over memory": row["seconds"] / rows[0]["seconds"]} for row in rows])


def measure_traffic() -> None:
    """The bytes that cross the loopback interface in one pass on Dask, once the workers hold their chunks."""
    rows = []
    with start_cluster():
        for n_cells in (100_000, 1_000_000):
            adata = convert_to_dask(em.read(create_atlas(n_cells), lazy=True))
            cells = open_counts(adata.X)
            model = ModelParameters.from_profiles(adata.varm["true_profiles"].T, np.full(2000, 0.1))
            wait(cells._packed_chunks)
            before = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
            run_epoch(cells, model, Priors())
            sent = psutil.net_io_counters(pernic=True)["lo"].bytes_sent - before
            file_size = create_atlas(n_cells).stat().st_size
            rows.append({"cells": n_cells, "MB a pass": sent / 1e6, "MB of counts": file_size / 1e6})
    show(rows)


def measure_peer() -> None:
    """With its defaults MiniBatchNMF stops early, so it also runs with that turned off."""
    counts, truth = em.read(create_atlas(100_000)).X, np.load(create_atlas(100_000).with_suffix(".npy"))
    is_test = np.arange(counts.shape[0]) % 50 == 0
    training, rows = counts[~is_test], []
    em.NBMixture(2).fit(training[:100])
    minibatch = partial(MiniBatchNMF, 20, beta_loss="kullback-leibler", random_state=0)
    matrices = [training.astype(np.float32), training.astype(np.float32).toarray()]
    fastest = min(matrices, key=lambda counts: timed(minibatch().fit_transform, counts)[0])
    for name, model in {
        "exprmix": em.NBMixture(20),
        "MiniBatchNMF": minibatch(),
        "MiniBatchNMF, 50 epochs": minibatch(max_iter=50, tol=0, max_no_improvement=None),
    }.items():
        seconds, loadings = timed(model.fit_transform, training if name == "exprmix" else fastest)
        weights = loadings * model.components_.sum(1) + 1e-30
        row = {"tool": name, "seconds": seconds}
        row["error"] = weight_error(truth[~is_test], weights / weights.sum(1, keepdims=True))
        loadings = loadings * getattr(model, "depth_", np.ones(1))[:, None]
        rows.append(row | {"held-out": compute_held_out_log_likelihood(counts[is_test], loadings, model.components_)})
    show([row | {"over exprmix": row["seconds"] / rows[0]["seconds"]} for row in rows])


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    run_parts(measure_sizes, measure_shapes, measure_all_genes, measure_sources, measure_traffic, measure_peer)
