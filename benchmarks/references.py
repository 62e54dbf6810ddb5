"""Compares labels with logistic regression, and fractions with non-negative least squares, on public data.

EXPRMIX_DATA=path/to/data python benchmarks/references.py [PART...]
"""

import warnings
from collections.abc import Iterable, Iterator
from functools import cache

import anndata
import numpy as np
import pandas as pd
from anndata import AnnData
from measuring import data_path, load, run_parts, timed
from scipy import sparse
from scipy.optimize import nnls
from sklearn.linear_model import LogisticRegression

import exprmix as em

# The authors' names, spelled as kang_ifnb's.
NAMES = {"Naive CD4 T": "CD4 Naive T", "Memory CD4 T": "CD4 Memory T", "CD14+ Mono": "CD14 Mono", "Platelet": "Mk"}
NAMES |= {"FCGR3A+ Mono": "CD16 Mono", "CD19+ B": "B", "CD56+ NK": "NK", "CD14+ Monocyte": "CD14 Mono"}
NAMES |= {"CD4+/CD45RO+ Memory": "CD4 Memory T", "CD4+/CD45RA+/CD25- Naive T": "CD4 Naive T"}
NAMES |= {"CD8+ Cytotoxic T": "CD8 T"}
T_CELLS = ["CD4 Naive T", "CD4 Memory T", "CD8 T", "T activated"]
T_CELLS += ["CD4+ T Helper2", "CD8+/CD45RA+ Naive Cytotoxic", "CD4+/CD25 T Reg"]
LINEAGES = {"T": T_CELLS, "B": ["B", "B Activated"], "NK": ["NK"], "Mono": ["CD14 Mono", "CD16 Mono"]}
FOUR_TYPES = {name: lineage for lineage, names in LINEAGES.items() for name in names}
SEVEN_TYPES = {name: name for name in (*T_CELLS[:3], "B", "NK", *LINEAGES["Mono"])}
PAIRS = [("control", "stimulated"), ("pbmc3k", "control"), ("stimulated", "control"), ("control", "pbmc3k")]
PAIRS += [("pbmc3k", "stimulated"), ("pbmc3k", "pbmc_facs"), ("pbmc_facs", "pbmc3k")]


@cache
def load_cells(name: str) -> AnnData:
    if name in ("control", "stimulated"):
        adata = load_cells("kang_ifnb")
        is_control = adata.obs["batch"].str.lower().str.startswith("c")
        half = adata[is_control == (name == "control")]
        return half[half.obs["label"].map(half.obs["label"].value_counts()).to_numpy() >= 3].copy()
    adata = load(name)
    adata.obs["label"] = adata.obs["label"].astype(str).replace(NAMES)
    return adata


def load_relabelled(name: str, names: dict[str, str]) -> AnnData:
    adata = load_cells(name)[load_cells(name).obs["label"].isin(names)].copy()
    adata.obs["label"] = adata.obs["label"].map(names)
    return adata


def load_mixtures(name: str) -> AnnData:
    return anndata.read_h5ad(data_path("..") / "mixtures" / f"{name}.h5ad")


def select_shared_genes(*sets: AnnData) -> list[sparse.csr_array]:
    genes = sets[0].var_names.intersection(sets[1].var_names)
    return [sparse.csr_array(adata[:, genes].X).astype(float) for adata in sets]


def is_shared_type(reference: AnnData, query: AnnData) -> np.ndarray:
    """Return a mask of the `query` cells whose type has at least 10 cells in adata sets."""
    sizes = [query.obs["label"].map(adata.obs["label"].value_counts()) for adata in (reference, query)]
    return ((sizes[0] >= 10) & (sizes[1] >= 10)).to_numpy()


def compute_balanced_accuracy(reference: AnnData, query: AnnData, predictions: np.ndarray | pd.Series) -> float:
    truth, is_shared = query.obs["label"], is_shared_type(reference, query)
    return (truth == np.asarray(predictions, object))[is_shared].groupby(truth).mean().mean()


def predict_logistic(reference: AnnData, query: AnnData) -> np.ndarray:
    train, test = (
        counts.multiply(1e4 / counts.sum(1)[:, None]).tocsr().log1p()
        for counts in select_shared_genes(reference, query)
    )
    return LogisticRegression(max_iter=300).fit(train, reference.obs["label"]).predict(test)


def annotate_query(reference: AnnData, query: AnnData, seed: int = 0) -> pd.DataFrame:
    return em.tl.annotate(query, reference, labels_key="label", rng=seed, copy=True).obs


def measure_labels() -> Iterator[dict]:
    """Means of three seeds. Unassigned cells count as wrong."""
    for names in PAIRS:
        (reference, query), runs = map(load_cells, names), []
        for seed in range(3):
            (seconds, obs), is_shared = timed(annotate_query, reference, query, seed), is_shared_type(reference, query)
            confident = obs[is_shared & (obs["predicted_probability"] >= 0.9)]
            runs.append({
                "balanced": compute_balanced_accuracy(reference, query, obs["predicted_label"]),
                "unassigned": obs["predicted_label"][is_shared].isna().mean(),
                "confident": len(confident) / is_shared.sum(),
                "correct if confident": np.mean(confident["predicted_label"].astype(str) == confident["label"]),
                "seconds": seconds,
            })  # fmt: skip
        seconds, peer = timed(predict_logistic, reference, query)
        row = {"task": ", ".join(names), **pd.DataFrame(runs).mean().round(3)}
        yield row | {
            "logistic": round(compute_balanced_accuracy(reference, query, peer), 3),
            "logistic seconds": round(seconds, 2),
        }


def measure_one_type() -> Iterator[dict]:
    """The query is one type of kang_ifnb's control cells, and the reference pbmc3k."""
    reference = load_cells("pbmc3k")
    model = em.tl.states(reference, 9, labels_key="label", copy=True)
    for name in SEVEN_TYPES:
        query = load_relabelled("control", {name: name})
        calls = {
            "annotate": annotate_query(reference, query)["predicted_label"],
            "project": em.tl.project(query, model, copy=True).obs["state"],
            "logistic": predict_logistic(reference, query),
        }
        yield {"type": name} | {
            tool: round(np.mean(np.asarray(call, object) == name), 2) for tool, call in calls.items()
        }


type Task = tuple[str, AnnData, AnnData, str | None]  # name, reference, query, the query's batch key


def make_tasks(name: str) -> Iterator[Task]:
    """Yield random halves of a set; and, if it has batches, each batch as the query and each as the reference."""
    adata = load_cells(name)
    is_reference = np.random.default_rng(0).permutation(adata.n_obs) % 2 == 0
    yield f"{name}, halves", adata[is_reference], adata[~is_reference], "batch" if "batch" in adata.obs else None
    for batch in sorted(set(adata.obs.get("batch", []))):
        is_batch = adata.obs["batch"] == batch
        yield f"{name}, other batches to one", adata[~is_batch], adata[is_batch], None
        if adata.obs["batch"].nunique() > 2:
            yield f"{name}, one batch to the others", adata[is_batch], adata[~is_batch], "batch"


def leave_types_out(tasks: Iterable[Task]) -> Iterator[dict]:
    """Yield, for the tasks of each name, the mean shares unassigned: of left-out types, and of shared types.

    A type is left out if it has ten cells or more, five of them in the query.
    """
    rows = []
    for name, full_reference, query, batch_key in tasks:
        sizes, truth = full_reference.obs["label"].value_counts(), query.obs["label"]
        usable = sizes.index[sizes >= 3]
        query_sizes = truth.value_counts().reindex(usable, fill_value=0)
        for left_out in [None, *usable[(query_sizes >= 5) & (query_sizes + sizes[usable] >= 10)]]:
            reference = full_reference[
                full_reference.obs["label"].isin(usable) & (full_reference.obs["label"] != left_out)
            ]
            result = em.tl.annotate(query, reference, labels_key="label", batch_key=batch_key, copy=True)
            is_unassigned = result.obs["predicted_label"].isna()
            shared = is_unassigned[truth.isin(reference.obs["label"])].mean()
            rows.append((name, left_out, is_unassigned[truth == left_out].mean(), shared))
    for name, runs in pd.DataFrame(rows, columns=["task", "type", "novel", "shared"]).groupby("task", sort=False):
        by_type, complete = runs.groupby("type")["novel"].mean(), runs["shared"][runs["type"].isna()]
        yield {
            "task": name,
            "left out": round(by_type.mean(), 3),
            "NK": round(by_type.get("NK", np.nan), 3),
            "shared": round(runs["shared"].mean(), 3),
            "shared, none left out": round(complete.mean(), 3),
            "maximum": round(complete.max(), 3),
            "under 0.7": ", ".join(f"{label} {share:.2f}" for label, share in by_type[by_type < 0.7].items()),
        }


def measure_unseen() -> Iterator[dict]:
    """The sets on which the model was developed."""
    tasks = [task for name in ("pbmc3k", "panc8", "pbmc_chemistries") for task in make_tasks(name)]
    tasks += [(", ".join(names), *map(load_cells, names), None) for names in (*PAIRS[:2], PAIRS[3])]
    return leave_types_out(tasks)


def measure_held_out() -> Iterator[dict]:
    """Halves of sets whose types were never left out during development, and the two protocols of two_protocols."""
    names = "pbmc_facs", "kang_ifnb", "mca_bladder", "merfish_cells", "five_lines"
    return leave_types_out([*(next(make_tasks(name)) for name in names), *make_tasks("two_protocols")])


def measure_models() -> Iterator[dict]:
    """From fitted states in place of cells: `annotate`, and the flag of `project`, also with B cells left out."""
    for names in PAIRS[:2]:
        reference, query = map(load_cells, names)
        model, is_shared = em.tl.states(reference, labels_key="label", copy=True), is_shared_type(reference, query)
        row = {"task": ", ".join(names)}
        row["annotate"] = compute_balanced_accuracy(
            reference, query, em.tl.annotate(query, model, copy=True).obs["predicted_label"]
        )
        row["flagged"] = em.tl.project(query, model, copy=True).obs["state_poor_fit"][is_shared].mean()
        model = em.tl.states(reference[~reference.obs["label"].isin(LINEAGES["B"])].copy(), copy=True)
        flags = em.tl.project(query, model, copy=True).obs["state_poor_fit"]
        yield row | {"unseen B flagged": flags[query.obs["label"].isin(LINEAGES["B"])].mean()}


def pool_mixtures(adata: AnnData, n_mixtures: int, n_cells: int, concentration: float) -> AnnData:
    rng, (codes, names) = np.random.default_rng(0), pd.factorize(adata.obs["label"])
    cell_counts = rng.multinomial(n_cells, rng.dirichlet([concentration] * len(names), n_mixtures))
    members = [np.flatnonzero(codes == code) for code in range(len(names))]
    indices = np.concatenate([rng.choice(rows, n) for row in cell_counts for rows, n in zip(members, row, strict=True)])
    membership = sparse.csr_array(
        (np.ones(len(indices)), (np.arange(len(indices)) // n_cells, indices)), (n_mixtures, adata.n_obs)
    )
    mixtures = AnnData(sparse.csr_matrix(membership @ adata.X).sorted_indices().astype(np.int32), var=adata.var[[]])
    mixtures.obsm["true_proportions"] = pd.DataFrame(cell_counts / n_cells, mixtures.obs_names, names)
    return mixtures


def fit_nnls(reference: AnnData, mixtures: AnnData, n_genes: int, power: float) -> pd.DataFrame:
    """Return NNLS fractions on the `n_genes` most specific genes, each divided by its highest mean ** `power`."""
    (reference_counts, observed), indicators = (
        select_shared_genes(reference, mixtures),
        pd.get_dummies(reference.obs["label"], dtype=float),
    )
    means = (indicators / indicators.sum()).to_numpy().T @ reference_counts
    second, first = np.sort(means + 0.05, axis=0)[-2:]
    genes = np.argsort(second / first)[:n_genes]
    weights = first[genes] ** -power
    design = (means[:, genes] * weights).T
    fits = np.array([nnls(design, row)[0] for row in observed[:, genes].toarray() * weights])
    return pd.DataFrame(fits / (fits.sum(1, keepdims=True) + 1e-30), mixtures.obs_names, indicators.columns)


def measure_fractions() -> list[dict]:
    """NNLS has nine settings. It is given with the one that is best over all tasks, and with the best for each."""
    rows, peer_errors = [], []
    bulk = load_mixtures("bulk_hoek_tpm")
    measured = bulk.obsm["true_proportions"][[*LINEAGES]]
    bulk.obsm["true_proportions"] = measured.div(measured.sum(axis=1), axis=0)
    tasks = {
        f"Hoek, by {name}": (load_relabelled(name, FOUR_TYPES), bulk) for name in ("pbmc3k", "control", "pbmc_facs")
    }
    tasks["merfish spots"] = load_cells("merfish_cells"), load_mixtures("merfish_spots")
    for source, target in [
        ("pbmc3k", "control"),
        ("control", "pbmc3k"),
        ("pbmc3k", "stimulated"),
        ("pbmc3k", "pbmc_facs"),
    ]:
        for types in (FOUR_TYPES, SEVEN_TYPES)[: 1 + (target != "pbmc_facs")]:
            task = load_relabelled(source, types), pool_mixtures(load_relabelled(target, types), 30, 500, 2)
            tasks[f"bulk of {target}, by {source}, {len(set(types.values()))} types"] = task
    for source, target in [("pbmc3k", "control"), ("control", "pbmc3k")]:
        tasks[f"spots of {target}, by {source}"] = (
            load_relabelled(source, SEVEN_TYPES),
            pool_mixtures(load_relabelled(target, SEVEN_TYPES), 300, 6, 0.5),
        )
    for reference, mixtures in tasks.values():
        truth, result = (
            mixtures.obsm["true_proportions"],
            em.tl.deconvolve(mixtures, reference, labels_key="label", copy=True),
        )
        estimate, lower, upper = (result.obsm[f"fractions{side}"][truth.columns] for side in ("", "_lower", "_upper"))
        peers = (fit_nnls(reference, mixtures, n, power) for n in (200, 2000, 20_000) for power in (0, 0.5, 1))
        peer_errors.append([(peer - truth).abs().mean(axis=None) for peer in peers])
        rows.append({
            "covered": ((lower <= truth) & (truth <= upper)).mean(axis=None),
            "width": (upper - lower).mean(axis=None),
            "unexplained": result.obs["fractions_unexplained"].median(),
            "error": (estimate - truth).abs().mean(axis=None),
        })  # fmt: skip
    table, errors = pd.DataFrame(rows, pd.Index(tasks, name="task")), np.array(peer_errors)
    table = table.assign(NNLS=errors[:, errors.mean(0).argmin()], hindsight=errors.min(1))
    table.loc["mean"] = table.mean()
    return table.round(3).reset_index().to_dict("records")


def measure_unknown() -> Iterator[dict]:
    """The unexplained share of bulk samples in which a share of the RNA is from a type that the reference lacks."""
    _, reference, query, _ = next(make_tasks("pbmc3k"))
    tumour, hoek, shares = load_cells("wu_breast"), load_mixtures("bulk_hoek_tpm"), np.array([0, 0.25, 0.5, 0.75, 1])
    fibroblasts, cancer = (tumour[tumour.obs["label"].str.startswith(name)] for name in ("CAFs", "Cancer"))
    tasks = {"fibroblasts in pbmc3k": (reference, query, fibroblasts), "cancer in pbmc3k": (reference, query, cancer)}
    for name, types in LINEAGES.items():
        is_lineage = query.obs["label"].isin(types)
        tasks[f"{name} in pbmc3k"] = (
            reference[~reference.obs["label"].isin(types)],
            query[~is_lineage],
            query[is_lineage],
        )
    for name, blood in {
        "pbmc_facs": load_relabelled("pbmc_facs", FOUR_TYPES),
        "control": load_cells("control"),
        "Hoek": hoek[0],
    }.items():
        tasks[f"fibroblasts in {name}"] = reference, blood, fibroblasts
    for name, (reference, *parts) in tasks.items():
        genes = parts[0].var_names.intersection(parts[1].var_names).intersection(reference.var_names)
        first, second = (
            counts / counts.sum() for counts in (np.asarray(part[:, genes].X.sum(0), float).ravel() for part in parts)
        )
        counts = np.round(2e6 * (np.outer(1 - shares, first) + np.outer(shares, second)))
        samples = AnnData(counts, var=pd.DataFrame(index=genes))
        em.tl.deconvolve(samples, reference, labels_key="label")
        yield {"task": name} | dict(zip(shares, samples.obs["fractions_unexplained"].round(2), strict=True))


def measure_speed() -> Iterator[dict]:
    """5,000 spots, from labelled cells. NNLS gets its means, its genes and a dense matrix untimed. Best of three."""
    for name, reference, source in (
        ("another laboratory", load_relabelled("pbmc3k", SEVEN_TYPES), load_relabelled("control", SEVEN_TYPES)),
        ("the same, 25 types", *[load_cells("wu_breast")[is_shared_type(*[load_cells("wu_breast")] * 2)].copy()] * 2),
        ("the same, a panel", *[load_cells("merfish_cells")] * 2),
    ):
        spots = pool_mixtures(source, 5000, 6, 0.5)
        reference_counts, observed = select_shared_genes(reference, spots)
        design = reference_counts.T @ pd.get_dummies(reference.obs["label"], dtype=float).to_numpy()
        row = {"reference": name, "genes": len(design), "types": design.shape[1]}
        row["deconvolve"] = min(timed(em.tl.deconvolve, spots, reference, labels_key="label")[0] for _ in range(3))
        for title, genes in {"nnls": slice(None), "nnls, 2,000 genes": np.argsort(-design.std(1))[:2000]}.items():
            rows, basis = observed[:, genes].toarray(), np.ascontiguousarray(design[genes])
            row[title] = min(timed(list, (nnls(basis, spot) for spot in rows))[0] for _ in range(3))
        yield row


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    run_parts(
        measure_labels, measure_one_type, measure_unseen, measure_held_out,
        measure_models, measure_fractions, measure_unknown, measure_speed,
    )  # fmt: skip
