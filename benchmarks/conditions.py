"""Comparisons of conditions: on Kang et al.'s blood cells beside edgeR's results, and in simulations.

EXPRMIX_DATA=path/to/data python benchmarks/conditions.py [clusters genes swaps nulls power simulations sizes]
"""

import warnings
from collections.abc import Iterator
from itertools import combinations, product

import numpy as np
import pandas as pd
from anndata import AnnData
from measuring import data_path, load, run_parts, timed
from sklearn.metrics import normalized_mutual_info_score as nmi

import exprmix as em
from exprmix.stats.qvalues import select_significant

PAIRED = {"sample_key": "sample", "block_key": "donor"}
TABLES = ("abundance", "activity", "expression")


def load_kang() -> AnnData:
    adata = load("kang_ifnb")
    adata.obs = adata.obs.join(pd.read_csv(data_path("kang_ifnb_samples.tsv"), sep="\t", index_col=0))
    return adata


def measure_clusters() -> Iterator[dict]:
    """Run the command's default analysis. A large cluster has at least 5% of the cells."""
    for seed in range(5):
        adata = em.tl.states(load_kang(), batch_key="sample", rng=seed, copy=True)
        seconds, result = timed(em.tl.compare, adata, "condition", **PAIRED)
        labels = adata.obs["state_cluster"]
        large = labels.cat.categories[labels.value_counts(normalize=True, sort=False) >= 0.05]
        up_genes, activity = (
            select_significant(table).query("lower > 0") for table in (result.expression, result.activity)
        )
        up_counts = up_genes["gene"].isin(["ISG15", "IFI6", "MX1"]).groupby(up_genes["group"]).sum()
        yield {
            "NMI, condition": nmi(labels, adata.obs["condition"]),
            "NMI, labels": nmi(labels, adata.obs["label"]),
            "large": len(large),
            "their minimum q": result.abundance.set_index("group")["qvalue"][large].min(),
            "three genes rise in": (up_counts.reindex(large) == 3).sum(),
            "response 1 rises in": activity.query("state == 'response 1'")["group"].isin(large).sum(),
            "its title": result.programmes["title"].iloc[0],
            "seconds": seconds,
        }  # fmt: skip


def measure_genes() -> Iterator[dict]:
    peer = pd.read_csv(data_path("kang_ifnb_edger.tsv.gz"), sep="\t").rename(columns={"label": "group"})
    result = em.tl.compare(load_kang(), "condition", groupby="label", **PAIRED)
    print("Minimum q in abundance:", result.abundance["qvalue"].min())
    merged = peer.merge(result.expression, "left", ["group", "gene"], suffixes=("_edger", ""))
    for name, rows in [*merged.groupby("group"), ("all", merged)]:
        yield {
            "type": name,
            "edgeR's, q < 0.01": (rows["qvalue_edger"] < 0.01).sum(),
            "recall": (rows["qvalue"][rows["qvalue_edger"] < 0.01] <= 0.05).mean(),
            "ours with its q < 0.2": (select_significant(rows)["qvalue_edger"] < 0.2).mean(),
            "correlation": rows["log2_fold_change"].corr(rows["log2_fold_change_edger"]),
        }


def measure_swaps() -> Iterator[dict]:
    """Report the share of runs with any call, over all 35 ways to swap the conditions in four of eight donors."""
    adata = em.tl.states(load_kang(), batch_key="sample", copy=True)
    for groupby in (None, "label"):
        calls = []
        for donors in combinations(adata.obs["donor"].unique()[1:], 4):
            adata.obs["swapped"] = (adata.obs["condition"] == "STIM") ^ adata.obs["donor"].isin(donors)
            result = em.tl.compare(adata, "swapped", groupby=groupby, **PAIRED)
            calls.append([len(select_significant(getattr(result, name))) > 0 for name in TABLES])
        yield {"groups": groupby or "clusters", **dict(zip(TABLES, np.mean(calls, 0), strict=True))}


def assign_arms(adata: AnnData, donors_per_arm: int, seed: int) -> AnnData:
    """Return the cells of randomly chosen donors, with half of the donors marked in `obs["is_case"]`."""
    donors = np.random.default_rng(seed).permutation(sorted(set(adata.obs["donor"])))[: 2 * donors_per_arm]
    adata.obs["is_case"] = adata.obs["donor"].isin(donors[:donors_per_arm])
    return adata[adata.obs["donor"].isin(donors)].copy()


def measure_nulls() -> Iterator[dict]:
    """Report the share of 40 runs with any call, with the donors of one condition shuffled between two arms."""
    cells = load_kang()
    for condition in ("CTRL", "STIM"):
        adata = em.tl.states(cells[cells.obs["condition"] == condition], batch_key="donor", copy=True)
        adata.obs["all"] = "all"
        for groupby, donors_per_arm in product((None, "label", "all"), (2, 3, 4)):
            calls = []
            for seed in range(40):
                arms = assign_arms(adata, donors_per_arm, seed)
                result = em.tl.compare(arms, "is_case", sample_key="donor", groupby=groupby)
                calls.append({name: len(select_significant(getattr(result, name))) > 0 for name in TABLES})
            table = pd.DataFrame(calls)
            settings = {"cells": condition, "groups": groupby or "clusters", "donors a side": donors_per_arm}
            yield {**settings, **table.mean(), "any table": table.any(axis=1).mean()}


def measure_power() -> Iterator[dict]:
    """Report the recall of edgeR's genes at q < 0.01, with different donors in the stimulated and control arms."""
    cells, expected = load_kang(), pd.read_csv(data_path("kang_ifnb_edger.tsv.gz"), sep="\t").query("qvalue < 0.01")
    for donors_per_arm in (2, 3, 4):
        shares = []
        for seed in range(10):
            adata = assign_arms(cells, donors_per_arm, seed)
            adata = adata[adata.obs["is_case"] == (adata.obs["condition"] == "STIM")]
            called = select_significant(
                em.tl.compare(adata, "condition", sample_key="donor", groupby="label").expression
            )
            shares.append(len(expected.merge(called, left_on=["label", "gene"], right_on=["group", "gene"])))
        yield {"donors a side": donors_per_arm, **pd.Series(shares).div(len(expected)).agg(["min", "median"])}


def measure_simulations() -> Iterator[dict]:
    """Report power and error rates with six samples per arm, grouped by true type. At fold 1 nothing changes."""
    for paired in (True, False):
        for fold in (2, 0.5, 1):
            runs = []
            for seed in range(50):
                adata = em.simulate.conditions(
                    paired=paired, abundance_fold=fold, response_fold=3 ** (fold != 1), rng=seed
                )
                result = em.tl.compare(
                    adata, "condition", sample_key="sample", block_key="donor" if paired else None, groupby="true_type"
                )
                types, called = (
                    select_significant(result.abundance)["group"],
                    select_significant(result.expression)["gene"],
                )
                is_true, first_row = (types == "0") & (fold != 1), result.abundance.iloc[0]
                runs.append({
                    "abundance called": is_true.any(),
                    "its FDR": (~is_true).sum() / max(len(types), 1),
                    "interval covers": first_row["lower"] <= np.log2(fold) <= first_row["upper"],
                    "genes called": len(called),
                    "their FDR": (~adata.var["responds"][called]).sum() / max(len(called), 1),
                    "any activity": len(select_significant(result.activity)) > 0,
                })  # fmt: skip
            yield {"paired": paired, "fold": fold, **pd.DataFrame(runs).mean()}


def measure_sizes() -> Iterator[dict]:
    for n_donors, n_cells, n_genes in (
        (3, 200, 2000),
        (6, 500, 20_000),
        *((count, 100, 2000) for count in (25, 100, 400)),
    ):
        adata = em.simulate.conditions(n_donors, n_cells, n_genes)
        seconds, _ = timed(em.tl.compare, adata, "condition", groupby="true_type", **PAIRED)
        yield {"samples": 2 * n_donors, "cells": adata.n_obs, "genes": n_genes, "seconds": seconds}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    run_parts(
        measure_clusters, measure_genes, measure_swaps, measure_nulls, measure_power, measure_simulations, measure_sizes
    )
