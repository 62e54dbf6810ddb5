"""The default run on labelled tissues, beside scanpy and cNMF. The labels are used only to score.

EXPRMIX_DATA=path/to/data python benchmarks/tissues.py [PART ...]
"""

import os
import warnings
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
import scanpy
from anndata import AnnData
from measuring import load, matching, run_parts, show, timed, weight_error
from peers import fit_sklearn_kl
from scipy import sparse
from scipy.optimize import linear_sum_assignment
from sklearn.metrics import adjusted_rand_score, average_precision_score, balanced_accuracy_score
from sklearn.metrics import normalized_mutual_info_score as nmi
from sklearn.neighbors import KNeighborsClassifier

import exprmix as em
from exprmix.backends.parameters import simulate_counts

DEVELOPMENT_SETS = ("pbmc3k", "wu_breast", "cerebellum", "kang_ifnb")
HELD_OUT_SETS = ("mca_bladder", "merfish_cells", "paul15", "pbmc_facs")
SEEDS = range(3)
DATA = Path(os.environ["EXPRMIX_DATA"]) / "data"


def is_common(labels: pd.Series) -> np.ndarray:
    return labels.map(labels.value_counts()).to_numpy() >= 10


def compute_recovery(weights: np.ndarray, labels: pd.Series) -> float:
    """Return the mean over types of the average precision of the type's matched state, under a one-to-one matching."""
    types = labels[is_common(labels)].unique()
    table = np.array([[average_precision_score(labels == name, state) for state in weights.T] for name in types])
    return table[linear_sum_assignment(table, maximize=True)].sum() / len(types)


def compute_neighbor_accuracy(points: np.ndarray, labels: pd.Series) -> float:
    votes = KNeighborsClassifier(15).fit(points, labels).predict(None)
    return balanced_accuracy_score(labels[is_common(labels)], votes[is_common(labels)])


def score_markers(adata: AnnData, markers: pd.DataFrame) -> dict[str, float]:
    """Score the top markers: one is valid if near its highest level in the profile, and upregulated in the members."""
    top = markers[markers["qvalue"] <= 0.05].groupby("state", observed=True).head(5)
    weights, genes = adata.obsm["states"], adata.var_names.get_indexer_for(top["gene"])
    levels, is_valid = adata.X[:, genes].toarray() / np.maximum(np.asarray(adata.X.sum(1)).reshape(-1, 1), 1), []
    for state, profile, level in zip(top["state"].cat.codes, adata.varm["states"][genes], levels.T, strict=True):
        members, others = np.split(level[np.argsort(-weights[:, state])], [max(5, round(weights[:, state].sum()))])
        is_valid.append(
            members.mean() >= 1.5 * others.mean() and np.mean(members > 0) >= 0.1 and 2 * profile[state] >= max(profile)
        )
    return {"valid markers": np.mean(is_valid), "with markers": top["state"].nunique() / weights.shape[1]}


def run_scanpy(data: AnnData, labels: pd.Series) -> tuple[dict[str, float], np.ndarray]:
    """Return scanpy's scores at the better of two resolutions, and the mask of its 2,000 variable genes."""
    adata = AnnData(data.X.astype(np.float32))
    scanpy.pp.normalize_total(adata)
    scanpy.pp.log1p(adata)
    scanpy.pp.highly_variable_genes(adata, n_top_genes=2000)
    scanpy.pp.pca(adata, 50)
    scanpy.pp.neighbors(adata, transformer="sklearn")
    runs = []
    for resolution in (0.5, 1):
        scanpy.tl.leiden(adata, resolution=resolution, flavor="igraph", n_iterations=2)
        runs.append(
            [compute_recovery(pd.get_dummies(adata.obs["leiden"]).to_numpy(), labels), nmi(labels, adata.obs["leiden"])]
        )
    scores = dict(zip(("scanpy recovery", "scanpy NMI"), np.max(runs, 0), strict=True))
    scores["PCA neighbours"] = compute_neighbor_accuracy(adata.obsm["X_pca"], labels)
    return scores, adata.var["highly_variable"].to_numpy()


def measure_types() -> None:
    """Medians of five seeds. cNMF's figures are recorded with the data, at the better of two K."""
    em.tl.markers(em.tl.states(em.simulate.mixtures(300, 2500), copy=True))
    recorded, rows = pd.read_csv(DATA / "tissue_peers.tsv", sep="\t").query("tool.str.startswith('cNMF')"), []
    for name in DEVELOPMENT_SETS + HELD_OUT_SETS:
        data, runs, clusters = load(name), [], []
        labels = data.obs["label"].astype(str)
        for seed in range(5):
            adata = AnnData(sparse.csr_matrix(data.X), data.obs[[]], data.var[[]])
            (fitting, _), (testing, markers) = timed(em.tl.states, adata, rng=seed), timed(em.tl.markers, adata)
            clusters.append(adata.obs["state_cluster"])
            runs.append({
                "K": adata.obsm["states"].shape[1],
                "recovery": compute_recovery(adata.obsm["states"], labels),
                "NMI": nmi(labels, clusters[-1]),
                "neighbours": compute_neighbor_accuracy(adata.obsm["X_states"], labels),
                **score_markers(adata, markers),
                "seconds": fitting + testing,
            })  # fmt: skip
        table, (peer, genes) = pd.DataFrame(runs), run_scanpy(data, labels)
        row = {"set": name, **table.median(), "K": str([*table["K"]])}
        row["seeds' ARI"] = np.median([adjusted_rand_score(*pair) for pair in combinations(clusters, 2)])
        row["over KL, K = 30"] = row["seconds"] / fit_sklearn_kl(sparse.csr_matrix(data.X[:, genes]), 30, 0).seconds
        best = recorded[recorded["set"] == name][["recovery", "nmi"]].max()
        rows.append(row | peer | {"cNMF recovery": best["recovery"], "cNMF NMI": best["nmi"]})
    table = pd.DataFrame(rows).set_index("set")
    parts = {"first four": table[:4], "held out": table[4:], "all": table}
    show(table.reset_index().round(3).to_dict("records"))
    show([{"mean of": name, **part.drop(columns="K").mean().round(3)} for name, part in parts.items()])


def measure_labelled() -> None:
    rows = []
    for name in DEVELOPMENT_SETS + HELD_OUT_SETS:
        adata = load(name)
        em.tl.states(adata, adata.obs["label"].nunique(), labels_key="label")
        rows.append({"set": name} | score_markers(adata, em.tl.markers(adata)))
    show(rows)


def measure_mixtures() -> None:
    """Known proportions: errors and intervals at K = 3, and with no K the error of the families' weights."""
    rows = []
    for name in ("rna_mix", "cell_mix"):
        adata, runs = load(name), []
        truth = adata.obsm["true_proportions"].to_numpy()
        for seed in SEEDS:
            fixed_k = em.tl.states(adata, 3, intervals=True, rng=seed, copy=True).obsm
            weights, lower, upper = (
                fixed_k[f"states{side}"][:, matching(truth, fixed_k["states"])] for side in ("", "_lower", "_upper")
            )
            group_mean = pd.DataFrame(weights).groupby(adata.obs["label"].to_numpy()).transform("mean").to_numpy()
            free = em.tl.states(adata, rng=seed, copy=True)
            families = free.obsm["states"] @ pd.get_dummies(free.uns["states"]["summary"]["family"]).to_numpy()
            runs.append({
                "error": weight_error(truth, weights),
                "cover the design": np.mean((lower <= truth) & (truth <= upper)),
                "cover the group mean": np.mean((lower <= group_mean) & (group_mean <= upper)),
                "width": np.mean(upper - lower),
                "K": free.obsm["states"].shape[1],
                "family error": weight_error(truth, np.pad(families, [(0, 0), (0, 2)])),
            })  # fmt: skip
        rows.append({"set": name, **pd.DataFrame(runs).median()})
    show(rows)
    lines = [em.tl.states(load("five_lines"), rng=seed, copy=True).obs for seed in SEEDS]
    scores = [nmi(obs["label"], obs["state_cluster"]) for obs in lines]
    show([{"set": "five_lines", "NMI of the clusters": np.median(scores)}])


def measure_departures() -> None:
    """Eight pure types of 1,000 down to 8 cells, with effects that the model omits. Ten seeds each."""
    sizes, rows = np.array([1000, 600, 400, 200, 100, 40, 20, 8]), []
    truth = np.repeat(np.arange(len(sizes)), sizes)
    for name in ("rare types", "doublets", "ambient RNA", "depth follows type"):
        runs = []
        for seed in range(10):
            rng = np.random.default_rng(seed)
            base = em.simulate.mixtures(1, 1500, len(sizes), marker_share=0.03, rng=seed)
            weights = np.eye(len(sizes))[truth]
            if name == "doublets":
                weights = weights + weights[rng.permutation(len(truth))] * (rng.random((len(truth), 1)) < 0.08)
            if name == "ambient RNA":
                weights = weights + rng.uniform(0, 0.4, (len(truth), 1)) * weights.mean(0)
            depths = (
                rng.lognormal(7.5, 0.3, len(truth))
                * rng.lognormal(0, 0.7 * name.startswith("depth"), len(sizes))[truth]
            )
            means = depths[:, None] * weights @ base.varm["true_profiles"].T
            adata = AnnData(simulate_counts(means, base.var["true_inverse_dispersion"].to_numpy(), rng))
            em.tl.states(adata, rng=seed)
            is_singlet = weights.sum(1) < 1.5
            score = adjusted_rand_score(truth[is_singlet], adata.obs["state_cluster"][is_singlet])
            runs.append([adata.obsm["states"].shape[1], score])
        rows.append({"departure": name, "K": str([k for k, _ in runs]), "clusters' ARI": np.mean(runs, 0)[1]})
    show(rows)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    run_parts(measure_types, measure_labelled, measure_mixtures, measure_departures)
