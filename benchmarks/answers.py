"""Calibration of the choice of K, markers, intervals, batches and labels.

EXPRMIX_DATA=path/to/data python benchmarks/answers.py [PART ...]
"""

import warnings

import numpy as np
from anndata import AnnData
from measuring import load, matching, run_parts, show
from sklearn.metrics import normalized_mutual_info_score as nmi

import exprmix as em
from exprmix.simulate import mixtures

NOISE = {
    "Poisson(1), 1,000 x 50": lambda seed: AnnData(np.random.default_rng(seed).poisson(1, (1000, 50))),
    "r = 10, 1,000 x 500": lambda seed: mixtures(1000, 500, 1, rng=seed),
    "r = 0.7, 1,000 x 500": lambda seed: mixtures(1000, 500, 1, inverse_dispersion=0.7, rng=seed),
}


def select_k(adata: AnnData, seed: int) -> int:
    return em.tl.states(adata, rng=seed, copy=True).obsm["states"].shape[1]


def measure_choice() -> None:
    rows = []
    for depth, concentration in ((2000, 0.2), (700, 0.5)):
        simulations = (mixtures(2000, 1000, k, depth=depth, concentration=concentration, rng=k) for k in range(1, 16))
        ks = [select_k(adata, k) for k, adata in enumerate(simulations, 1)]
        rows.append({"data": f"K = 1 to 15, depth {depth}", "chosen": str(ks)})
    rows += [
        {"data": name, "chosen": str([select_k(simulate(seed), seed) for seed in range(10)])}
        for name, simulate in NOISE.items()
    ]
    show(rows)


DESIGNS = {
    "default": {},
    "depth 500": {"depth": 500},
    "depth 20,000": {"depth": 20_000},
    "r = 2": {"inverse_dispersion": 2},
    "few pure cells": {"concentration": 1},
    "K = 10": {"n_states": 10},
    "500 cells": {"n_cells": 500},
    "3 batches": {"n_batches": 3},
}


def fit_simulation(design: dict, seed: int, **simulation: float) -> tuple[AnnData, np.ndarray]:
    adata = mixtures(**design, **simulation, rng=seed)
    truth = adata.obsm["true_weights"]
    em.tl.states(adata, truth.shape[1], batch_key="batch", intervals=True, rng=seed)
    return adata, matching(truth, adata.obsm["states"])


def measure_markers() -> None:
    rows = []
    for name, design in DESIGNS.items():
        runs = []
        for adata, order in (fit_simulation(design, seed, marker_fold=4) for seed in range(5)):
            table = em.tl.markers(adata)
            genes = adata.var_names.get_indexer(table["gene"])
            is_marker = np.append(order, -1)[adata.var["marker_of"]][genes] == table["state"].cat.codes
            is_significant, expressed = table["qvalue"] <= 0.05, adata.X.mean(0).A1[genes] >= 0.5
            false_fraction = (is_significant & ~is_marker).sum() / max(is_significant.sum(), 1)
            runs.append([false_fraction, is_significant[is_marker & expressed].mean()])
        rows.append({"data": name} | dict(zip(("false discoveries", "recall"), np.mean(runs, 0), strict=True)))
    for name, simulate in NOISE.items():
        fits = (em.tl.states(simulate(seed), k, rng=seed, copy=True) for seed in range(10) for k in (2, 5))
        rows.append(
            {"data": name, "false discoveries": np.mean([em.tl.markers(fit)["qvalue"].min() <= 0.05 for fit in fits])}
        )
    show(rows)


def measure_intervals() -> None:
    rows = []
    for name, design in DESIGNS.items():
        runs = []
        for adata, order in (fit_simulation(design, seed) for seed in range(3)):
            truth = adata.obsm["true_weights"]
            covered = (adata.obsm["states_lower"][:, order] <= truth) & (truth <= adata.obsm["states_upper"][:, order])
            runs.append([covered.mean(), covered[truth > 0.05].mean()])
        rows.append({"data": name} | dict(zip(("all", "above 0.05"), np.mean(runs, 0), strict=True)))
    show(rows)


def measure_batches() -> None:
    rows = []
    for name, k, key in (
        *(("two_protocols", k, key) for k, key in ((3, None), (3, "batch"), ("auto", "batch"))),
        *(("kang_ifnb", k, key) for k, key in ((13, None), (13, "batch"), ("auto", "batch"))),
    ):
        fits = [em.tl.states(load(name), k, batch_key=key, rng=seed, copy=True).obs for seed in range(3)]
        scores = {
            f"{predicted} with {reference}": np.median([nmi(obs[reference], obs[predicted]) for obs in fits])
            for predicted in ("state", "state_cluster")
            for reference in ("label", "batch")
        }
        rows.append({"data": name, "K": k, "batch_key": key} | scores)
    show(rows)


def measure_labels() -> None:
    """NMI of the other cells of pbmc_facs, when 5% are labelled."""
    adata, rows = load("pbmc_facs"), []
    for seed in range(5):
        is_unlabelled = np.random.default_rng(seed).permutation(adata.n_obs) >= 0.05 * adata.n_obs
        adata.obs["partial_label"], row = adata.obs["label"].mask(is_unlabelled), {"seed": seed}
        for name, key in (("free", None), ("supervised", "partial_label")):
            em.tl.states(adata, 10, labels_key=key, rng=seed)
            row[name] = nmi(adata.obs["label"][is_unlabelled], adata.obs["state"][is_unlabelled])
        rows.append(row)
    show(rows)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    run_parts(measure_choice, measure_markers, measure_intervals, measure_batches, measure_labels)
