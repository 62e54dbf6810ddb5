"""The default run of `tl.patterns` on public time courses, beside edgeR.

EXPRMIX_DATA=path/to/data python benchmarks/courses.py [agreement nulls held_out cycle tpm speed]
"""

import os
import shutil
import subprocess
import tempfile
import warnings
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from anndata import AnnData
from measuring import load, run_parts, timed
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score

import exprmix as em

DATA_DIRECTORY = Path(os.environ["EXPRMIX_DATA"], "data/timecourse")
SETS = ("zebrafish", "fission", "tcell")
_EDGER = """
suppressMessages(library(edgeR))
counts <- as.matrix(read.csv("counts.csv", row.names = 1)); s <- read.csv("samples.csv", colClasses = "factor")
start <- Sys.time()
level <- if ("donor" %in% names(s)) s$donor else s$condition
design <- model.matrix(if ("donor" %in% names(s)) ~ level + s$time else ~ level + level:s$time)
y <- DGEList(counts); y <- calcNormFactors(y[filterByExpr(y, design), , keep.lib.sizes = FALSE])
fit <- glmQLFit(estimateDisp(y, design), design)
test <- glmQLFTest(fit, coef = (nlevels(level) + 1):ncol(design))
cat(as.numeric(Sys.time() - start, units = "secs"))
"""


@cache
def load_course(name: str) -> AnnData:
    """Return the set `name`, with its design in `obs`. tcell has only the samples that edgeR's results cover."""
    if name == "zebrafish":
        adata = em.read(DATA_DIRECTORY / "zebrafish_mzsox_counts.tsv")
        adata.obs[["condition", "time", "replicate"]] = [sample.split("_") for sample in adata.obs_names]
        return adata
    adata = em.read(DATA_DIRECTORY / f"{name}_counts.csv.gz")
    sheet = pd.read_csv(DATA_DIRECTORY / f"{name}_samples.csv", index_col=0)
    if name == "fission":
        adata.obs = sheet.drop(columns="id").set_axis(["condition", "time", "replicate"], axis=1).loc[adata.obs_names]
        return adata
    adata.obs = sheet.set_axis(["donor", "time", "condition"], axis=1).loc[adata.obs_names]
    return adata[adata.obs["condition"] != "ctr"].copy()


def load_edger_results(name: str) -> pd.DataFrame:
    return pd.read_csv(DATA_DIRECTORY / f"{name}_edger.tsv.gz", sep="\t", index_col=0)


def run_patterns(adata: AnnData, **options: object) -> AnnData:
    return em.tl.patterns(adata, copy=True, **options)


def measure_agreement() -> Iterator[dict]:
    for name in SETS:
        var, peer = run_patterns(load_course(name)).var, load_edger_results(name)
        for column, peer_column in (("pattern_qvalue", "q_time"), ("pattern_interaction_qvalue", "q_interaction")):
            if peer_column in peer:
                calls = var.index[var[column] <= 0.05]
                yield {
                    "set": name,
                    "test": peer_column,
                    "calls": len(calls),
                    "edgeR's": np.count_nonzero(peer[peer_column] <= 0.05),
                    "of its q < 0.01": peer.index[peer[peer_column] < 0.01].isin(calls).mean(),
                    "with its q < 0.2": (peer[peer_column].reindex(calls) < 0.2).mean(),
                }


def measure_nulls() -> Iterator[dict]:
    """Count the runs, of 30, that cluster under 0.5% of the genes. Times are shuffled within conditions and donors."""

    def run_shuffled(name: str, rng: np.random.Generator) -> AnnData:
        adata = load_course(name).copy()
        times = adata.obs.groupby("donor" if name == "tcell" else "condition")["time"]
        adata.obs["time"] = times.transform(rng.permutation)
        return run_patterns(adata, condition_key=[] if name == "tcell" else None)

    def run_unreplicated(rng: np.random.Generator) -> AnnData:
        adata = load_spellman("alpha")
        return run_patterns(AnnData(rng.permutation(adata.X), adata.obs))

    def run_noise(replicates: int, rng: np.random.Generator) -> AnnData:
        names = em.simulate.time_courses((1,), range(8), replicates=replicates).obs
        return run_patterns(AnnData(rng.normal(size=(len(names), 5000)) * rng.lognormal(0, 0.5, 5000), names))

    def run_random_pseudotime(rng: np.random.Generator) -> AnnData:
        cells.obs["pseudotime"] = rng.random(cells.n_obs)
        return run_patterns(cells, groupby="pseudotime")

    cells = load("paul15")
    cases = {f"{name}, shuffled": lambda rng, name=name: run_shuffled(name, rng) for name in SETS}
    cases |= {f"noise, {n} a point": lambda rng, n=n: run_noise(n, rng) for n in (1, 3)}
    cases |= {"alpha, shuffled": run_unreplicated, "paul15, shuffled pseudotime": run_random_pseudotime}
    for name, run in cases.items():
        shares = np.array([run(np.random.default_rng(seed)).var["pattern"].notna().mean() for seed in range(30)])
        yield {"null": name, "under 0.5%": np.count_nonzero(shares < 0.005), "none": np.count_nonzero(shares == 0)}


def measure_held_out() -> Iterator[dict]:
    """Fit scikit-learn's k-means to half of the replicates of edgeR's significant genes, and score the other half."""
    for name in SETS:
        adata, peer = load_course(name), load_edger_results(name)
        counts, point = adata.to_df(), adata.obs["condition"] + adata.obs["time"].astype(str)
        logs = np.log2(1 + 1e6 * counts.div(counts.sum(axis=1), axis=0))[peer.index[peer["q_time"] <= 0.05]]
        is_first = point.groupby(point).cumcount() % 2 == 0
        train, test = (em.zscore_rows(logs[half].groupby(point).mean().T) for half in (is_first, ~is_first))
        chosen_k, explained = run_patterns(adata).uns["patterns"]["params"]["k"], {}
        for k in {2, 4, 8, 12, 16, 24, chosen_k}:
            model = KMeans(k, n_init=3, random_state=0).fit(train)
            error = np.square(test.to_numpy() - model.cluster_centers_[model.labels_]).sum()
            explained[k] = 1 - error / np.square(test.to_numpy()).sum()
        yield {
            "set": name,
            "K": chosen_k,
            "explains": explained[chosen_k],
            "of the best": explained[chosen_k] / max(explained.values()),
        }


@cache
def load_spellman(series: str) -> AnnData:
    adata = em.read(DATA_DIRECTORY / "spellman_full.tsv")
    return adata[adata.obs_names.str.startswith(series)].copy()


def measure_cycle() -> Iterator[dict]:
    """Report the clusters of marker genes of the cell cycle, in order of phase from G1 to M/G1."""
    markers = {
        "CLN2": "YPL256C",
        "RNR1": "YER070W",
        "HTA1": "YDR225W",
        "CLB2": "YPR119W",
        "SWI5": "YDR146C",
        "EGT2": "YNL327W",
    }
    for series in ("alpha", "cdc15", "cdc28"):
        result = run_patterns(load_spellman(series))
        row = {
            "series": series,
            "changing": result.var["pattern"].notna().sum(),
            "K": result.uns["patterns"]["params"]["k"],
        }
        yield row | {symbol: result.var["pattern"][gene] for symbol, gene in markers.items()}


def measure_tpm() -> Iterator[dict]:
    """Compare the clusters of counts with those of TPM, from random gene lengths and rounded to two decimals."""
    for name in SETS:
        adata = load_course(name)
        rates = adata.X / np.random.default_rng(0).lognormal(7.5, 0.7, adata.n_vars)
        scaled = AnnData(np.round(1e6 * rates / rates.sum(1, keepdims=True), 2), adata.obs, adata.var)
        clusters = pd.DataFrame(
            {kind: run_patterns(data).var["pattern"] for kind, data in (("counts", adata), ("TPM", scaled))}
        )
        row = {"set": name, **clusters.notna().sum(), **clusters.nunique().add_prefix("K of ")}
        yield row | {"ARI": adjusted_rand_score(*clusters.dropna().T.to_numpy())}


def measure_speed() -> Iterator[dict]:
    """Time edgeR inside R, from counts to one test, and `tl.patterns`, which runs both tests and chooses K."""
    if not shutil.which("Rscript"):
        raise SystemExit("This benchmark needs R and edgeR: apt-get install r-bioc-edger")
    run_patterns(load_course("fission"))
    for name in SETS:
        with tempfile.TemporaryDirectory() as directory:
            load_course(name).to_df().T.to_csv(Path(directory, "counts.csv"))
            load_course(name).obs.to_csv(Path(directory, "samples.csv"))
            peer = float(
                subprocess.run(["Rscript", "-e", _EDGER], cwd=directory, check=True, capture_output=True).stdout
            )
        seconds = timed(run_patterns, load_course(name))[0]
        yield {"set": name, "tl.patterns": seconds, "edgeR": peer, "ratio": peer / seconds}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    run_parts(measure_agreement, measure_nulls, measure_held_out, measure_cycle, measure_tpm, measure_speed)
