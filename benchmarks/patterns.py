"""Speed and quality of the gene patterns, compared with other tools in the same run.

    EXPRMIX_DATA=path/to/data python benchmarks/patterns.py [PART ...]

Needs the `benchmark` extra. The parts are listed at the end; by default all run.
"""

import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from measuring import run_parts, timed
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score

import exprmix as em
from exprmix.pl._style import render_figure

Rows = Iterator[dict[str, Any]]

# The lowest energies on record before this annealer, on min-max scaled rows.
BASELINE_ENERGIES = {
    ("yeast", 4): {"sum": 4279.694, "mean": 66.8000},
    ("yeast", 8): {"sum": 942.250, "mean": 29.6564},
    ("yeast", 16): {"sum": 206.019, "mean": 12.9157},
    ("alpha", 8): {"sum": 414825.3, "mean": 738.867},
}


@cache
def load_table(name: str) -> np.ndarray:
    def read_table(file: str) -> pd.DataFrame:
        return pd.read_csv(Path(os.environ["EXPRMIX_DATA"], "data/timecourse", file), sep="\t", index_col=0)

    if name == "yeast":
        return read_table("Spellman_Yeast_Cell_Cycle.tsv").to_numpy()
    if name == "alpha":
        return read_table("spellman_full.tsv").filter(like="alpha").dropna().to_numpy()
    counts = read_table("zebrafish_mzsox_counts.tsv").filter(like="WT").to_numpy()
    logged = np.log1p(counts / counts.sum(axis=0) * 1e6)
    return logged[np.ptp(logged, axis=1) > 0]


def simulate_waves(genes: int, k: int, noise: float, columns: int = 24, missing: float = 0.0) -> AnnData:
    return em.simulate.time_courses([genes // k] * k, range(columns), noise=noise, missing=missing)


def simulate_shapes(genes: int, k: int, noise: float, seed: int, columns: int = 12) -> tuple[np.ndarray, np.ndarray]:
    """Return rows and labels of `k` random shapes, with correlations below 0.6 and sizes that differ up to fivefold."""
    rng, centroids = np.random.default_rng(seed), np.empty((0, columns))
    while len(centroids) < k:
        candidate = em.zscore_rows(rng.normal(size=(1, columns)))
        if (centroids @ candidate[0] < 0.6 * columns).all():
            centroids = np.r_[centroids, candidate]
    shares = rng.uniform(1, 5, k)
    truth = rng.choice(k, genes, p=shares / shares.sum())
    return centroids[truth] + rng.normal(0, noise, (genes, columns)), truth


def time_over_seeds(run: Callable[[int], Any], seeds: Iterable[int]) -> tuple[float, list[Any]]:
    """Return the median seconds of `run` over `seeds`, and its results."""
    time.sleep(0.2)  # the last tool's OpenMP threads spin for a while
    seconds, results = zip(*(timed(partial(run, seed)) for seed in seeds), strict=True)
    return float(np.median(seconds)), list(results)


def build_kmeans_tools() -> dict[str, Callable[[np.ndarray, int, int], np.ndarray]]:
    import faiss
    from bkmeans import BKMeans
    from sklearnex.cluster import KMeans as IntelKMeans

    def run_faiss(rows: np.ndarray, k: int, seed: int) -> np.ndarray:
        model = faiss.Kmeans(rows.shape[1], k, nredo=10, seed=seed, min_points_per_centroid=1)
        model.train(single := rows.astype(np.float32))
        return model.index.search(single, 1)[1][:, 0]

    return {
        "exprmix": lambda rows, k, seed: em.kmeans(rows, k, seed=seed)[0],
        "sklearn": lambda rows, k, seed: KMeans(k, n_init=10, random_state=seed).fit(rows).labels_,
        "intelex": lambda rows, k, seed: IntelKMeans(k, n_init=10, random_state=seed).fit(rows).labels_,
        "bkmeans": lambda rows, k, seed: BKMeans(n_clusters=k, random_state=seed).fit(rows).labels_,
        "faiss": run_faiss,
    }


def kmeans() -> Rows:
    tools = build_kmeans_tools()
    for tool in tools.values():
        tool(load_table("yeast"), 8, 0)
    for name, k in product(("yeast", "alpha", "zebrafish"), (8, 32)):
        rows, seconds, inertia = em.zscore_rows(load_table(name)), {}, {}
        for tool, run in tools.items():
            seconds[tool], outputs = time_over_seeds(partial(run, rows, k), range(5))
            means = (pd.DataFrame(rows).groupby(labels).transform("mean").to_numpy() for labels in outputs)
            inertia[tool] = np.median([((rows - mean) ** 2).sum() for mean in means])
        exprmix_seconds, exprmix_inertia = seconds.pop("exprmix"), inertia.pop("exprmix")
        matching = [seconds[tool] / exprmix_seconds for tool in inertia if inertia[tool] <= exprmix_inertia * 1.0001]
        yield {
            "table": name, "K": k, "ms": 1000 * exprmix_seconds, "inertia": exprmix_inertia,
            "% above best peer": 100 * (exprmix_inertia / min(inertia.values()) - 1),
            **{f"x {tool}": seconds[tool] / exprmix_seconds for tool in seconds},
            "x matching peer": min(matching, default=np.nan),
        }  # fmt: skip


def run_numpy_loop(rows: np.ndarray, k: int, iterations: int = 200_000) -> np.ndarray:
    """Return the labels of the textbook loop under "sum", with energy deltas and pregenerated random numbers."""
    rng, distances, temp = np.random.default_rng(0), cdist(rows, rows), 1.0
    labels = rng.integers(k, size=len(rows))
    random_numbers = (
        rng.integers(len(rows), size=iterations),
        rng.integers(1, k, size=iterations),
        rng.random(iterations),
    )
    for gene, step, uniform in zip(*random_numbers, strict=True):
        old = labels[gene]
        new = (old + step) % k
        delta = 2 * (distances[gene, labels == new].sum() - distances[gene, labels == old].sum()) / k
        if delta < 0 or np.exp(-delta / temp) > uniform:
            labels[gene] = new
        temp *= 0.99997
    return labels


def energies() -> Rows:
    for (name, k), baselines in BASELINE_ENERGIES.items():
        rows = em.minmax_rows(load_table(name))
        loop = timed(partial(run_numpy_loop, rows, k))[0] if name == "yeast" else np.nan
        for objective, best in baselines.items():
            run = partial(em.anneal, rows, k, objective, None, None, None)
            seconds, results = time_over_seeds(run, range(20 if name == "yeast" else 5))
            outputs = np.array([result.final_energy for result in results])
            yield {
                "table": name, "K": k, "objective": objective, "median": np.median(outputs), "lowest": outputs.min(),
                "% above known": 100 * (np.median(outputs) / best - 1), "ms": 1000 * seconds, "x NumPy": loop / seconds,
                "above k-means": sum(result.final_energy > result.start_energy for result in results),
            }  # fmt: skip


def run_in_subprocess(code: str, **environment: str) -> list[float]:
    """Return the numbers that `code` prints in a new process, which has none of this script's imports."""
    setup = "import time, numpy as np, exprmix as em\n"
    stdout = subprocess.check_output([sys.executable, "-c", setup + code], env=os.environ | environment)
    return list(map(float, stdout.split()))


def large() -> Rows:
    tables = {
        "12 waves, noise 0.3": simulate_waves(20_000, 12, 0.3).X.T,
        "12 waves, noise 1": simulate_waves(20_000, 12, 1).X.T,
        "12 shapes, noise 0.1": simulate_shapes(20_000, 12, 0.1, 0, 24)[0],
        "noise": np.random.default_rng(0).normal(size=(20_000, 24)),
        "zebrafish": load_table("zebrafish"),
        "12 waves, noise 0.6": simulate_waves(60_000, 12, 0.6).X.T,
    }
    for name, values in tables.items():
        rows = em.minmax_rows(values)
        seeds = range(3 if len(rows) <= 20_000 else 1)
        peer = time_over_seeds(lambda seed, rows=rows: KMeans(12, n_init=10, random_state=seed).fit(rows), seeds)[0]
        row = {"table": name, "genes": len(rows), "sklearn s": peer}
        for objective in ("mean", "sum"):
            seconds = time_over_seeds(partial(em.anneal, rows, 12, objective, None, None, None), seeds)[0]
            row |= {f"{objective} s": seconds, f"{objective} / sklearn": seconds / peer}
        yield row


def memory() -> Rows:
    # Linux's getrusage would count the parent's peak too.
    peak = "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    for genes in (20_000, 60_000):
        rows = f"em.minmax_rows(em.simulate.time_courses([{genes // 12}] * 12, range(24), noise=0.6).X.T)"
        yield {"genes": genes, "peak MB": run_in_subprocess(f"em.anneal({rows}, 12, seed=0)\n{peak}")[0] / 1000}


def compute_rand_index(rows: np.ndarray, truth: np.ndarray, **options: Any) -> float:
    adata = AnnData(rows.T)
    em.tl.patterns(adata, len(set(truth)), fdr=1, **options)
    return adjusted_rand_score(truth, adata.var["pattern"].cat.codes)


def methods() -> Rows:
    """Yield the adjusted Rand index with the simulated clusters, over ten simulations."""

    def simulate_unequal_waves(noise: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
        adata = em.simulate.time_courses((600, 200, 100, 50, 30, 20), noise=noise, rng=seed)
        return adata.X.T, adata.var["true_pattern"].cat.codes.to_numpy()

    cases = {f"unequal waves, noise {noise}": partial(simulate_unequal_waves, noise) for noise in (0.1, 0.3, 0.6)}
    cases |= {f"8 shapes, noise {noise}": partial(simulate_shapes, 1000, 8, noise) for noise in (0.5, 1.0)}
    choices = {"kmeans": {}, "anneal": {"method": "anneal"}, "anneal, sum": {"objective": "sum"}}
    for name, simulate in cases.items():
        row: dict[str, Any] = {"case": name}
        for choice, options in choices.items():
            outputs = [compute_rand_index(*simulate(seed), rng=seed, **options) for seed in range(10)]
            row |= {choice: np.mean(outputs), f"{choice}: worst": min(outputs)}
        yield row


def auto() -> Rows:
    def simulate_case(kind: str, k: int, seed: int) -> AnnData:
        if kind != "waves":
            return AnnData(simulate_shapes(600, k, 0.3 if kind == "shapes" else 0.7, seed)[0].T)
        return em.simulate.time_courses(np.random.default_rng(seed).integers(20, 100, k), noise=0.15, rng=seed)

    for kind in ("shapes", "waves", "noisy shapes"):
        cases = list(product(range(2, 13), range(5)))
        fdr = None if kind == "waves" else 1  # the shapes are not smooth, and have no replicates
        fits = (em.tl.patterns(simulate_case(kind, *case), fdr=fdr, copy=True) for case in cases)
        selected_k = [fit.uns["patterns"]["params"]["k"] for fit in fits]
        yield {"kind": kind, "runs": len(cases), "right": sum(np.equal(selected_k, [k for k, _ in cases]))}


def everywhere() -> Rows:
    """Yield the seconds of each public function, and for the command in a fresh process."""
    for genes, columns, k, missing in (
        (300, 8, 2, 0),
        (5000, 60, 50, 0.05),
        (20_000, 24, 12, 0),
        (20_000, 12, 30, 0.1),
    ):
        adata = simulate_waves(genes, k, 0.5, columns, missing)
        rows, rng = adata.X.T, np.random.default_rng(0)
        scaled = em.minmax_rows(rows)
        sets = {f"set{number}": rng.choice(adata.var_names, 100) for number in range(2000)}
        with tempfile.TemporaryDirectory() as directory:
            adata.to_df().T.to_csv(path := Path(directory, "table.csv"))
            command = [sys.executable, "-m", "exprmix", "patterns", path, "-k", str(k), "-o", Path(directory, "out")]
            steps = {
                "zscore_rows": partial(em.zscore_rows, rows),
                "dist_to_centroid": partial(em.dist_to_centroid, rows[0], rows),
                "kmeans": partial(em.kmeans, scaled, k, seed=0),
                "anneal": partial(em.anneal, scaled, k, seed=0),
                "textbook": partial(em.anneal, scaled, k, iterations=200_000, seed=0),
                "auto K": partial(em.tl.patterns, adata),
                "tl.patterns": partial(em.tl.patterns, adata, k),
                "enrichment": partial(em.tl.enrichment, adata, sets),
                "panels": lambda adata=adata: render_figure(em.pl.patterns(adata)),
                "heat map": lambda adata=adata: render_figure(em.pl.pattern_heatmap(adata)),
                "command": partial(subprocess.run, command, check=True, capture_output=True),
            }
            case = {"table": f"{genes} x {columns}", "K": k, "missing": missing}
            yield case | {name: timed(step)[0] for name, step in steps.items()}


def compilation() -> Rows:
    code = """
rows = np.random.default_rng(0).random((50, 4))
from exprmix.cluster.kmeans import find_best_partition
from exprmix import anneal
for run in (lambda: find_best_partition(rows, 3, np.random.default_rng(0)), lambda: anneal(rows, 3)):
    start = time.perf_counter()
    run()
    print(time.perf_counter() - start)
"""
    with tempfile.TemporaryDirectory() as directory:
        for run in ("first", "second"):
            kmeans_seconds, anneal_seconds = run_in_subprocess(code, NUMBA_CACHE_DIR=directory)
            yield {"run": run, "k-means s": kmeans_seconds, "all s": kmeans_seconds + anneal_seconds}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    em.tl.enrichment(
        em.tl.patterns(simulate_waves(90, 3, 0.1), 3, method="anneal", copy=True), {"loads the code": ["gene1"]}
    )
    run_parts(kmeans, energies, large, memory, methods, auto, everywhere, compilation)
