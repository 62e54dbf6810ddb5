"""The fit's speed and accuracy beside scikit-learn's and RcppML's, on public data.

EXPRMIX_DATA=path/to/data python benchmarks/states.py [PART ...]
"""

import tempfile
import warnings
from collections.abc import Iterator
from itertools import combinations, product

import numpy as np
import pandas as pd
from anndata import AnnData
from measuring import data_path, load, run_command, run_parts, show, timed, weight_error
from peers import Factors, fit_rcppml, fit_sklearn_kl
from scipy import sparse
from scipy.optimize import linear_sum_assignment
from scipy.special import xlogy
from scoring import compute_held_out_log_likelihood, compute_log_likelihoods
from sklearn.metrics import normalized_mutual_info_score
from threadpoolctl import threadpool_limits

import exprmix as em

SETS = ("pbmc_facs", "kang_ifnb", "five_lines", "rna_mix", "cell_mix", "pbmc_400")
TISSUES = ("pbmc_facs", "kang_ifnb", "pbmc3k", "wu_breast", "mca_bladder", "cerebellum", "merfish_cells", "paul15")


def load_case(name: str) -> tuple[AnnData, sparse.csr_matrix, int]:
    adata = load(name)
    return adata, sparse.csr_matrix(adata.X[:, adata.var["benchmark"].to_numpy()]), int(adata.uns["n_states"])


def fit_exprmix(counts: sparse.csr_matrix, k: int, seed: int, **options: object) -> Factors:
    model = em.NBMixture(k, random_state=seed, **options)
    seconds, weights = timed(model.fit_transform, counts)
    return Factors(seconds, weights * model.depth_[:, None], model.components_)


TOOLS = {"exprmix": fit_exprmix, "sklearn_kl": fit_sklearn_kl, "rcppml": fit_rcppml}


def compute_scores(adata: AnnData, counts: sparse.csr_matrix, factors: Factors) -> dict[str, float]:
    _, loadings, profiles = factors
    row = dict(zip(("NB", "Poisson"), compute_log_likelihoods(counts, loadings @ profiles), strict=True))
    weights = loadings * profiles.sum(1) + 1e-300
    weights /= weights.sum(1, keepdims=True)
    if "true_proportions" in adata.obsm:
        return row | {"error": weight_error(adata.obsm["true_proportions"].to_numpy(), weights)}
    return row | {"NMI": normalized_mutual_info_score(adata.obs["label"], weights.argmax(1))}


def load_tissues() -> Iterator[tuple[str, sparse.csr_matrix]]:
    """Yield each tissue's 2,000 genes of highest Poisson deviance, where it has more."""
    for name in TISSUES:
        adata = load(name)
        counts = sparse.coo_matrix(adata.X)
        expected = np.ravel(counts.sum(1))[counts.row] * np.ravel(counts.sum(0) / counts.sum())[counts.col]
        deviance = np.bincount(counts.col, xlogy(counts.data, counts.data / expected), adata.n_vars)
        yield name, counts.tocsr()[:, np.sort(np.argsort(-deviance)[:2000])]


def run_default_analysis(counts: sparse.csr_matrix) -> None:
    em.tl.markers(em.tl.states(AnnData(counts), copy=True))


def measure_speed() -> None:
    """One run of each. The default run chooses its own K, and includes the markers."""
    run_default_analysis(load_case("pbmc_400")[1])
    for k in (10, 30):
        rows = []
        for name, counts in load_tissues():
            row = {tool: fit(counts, k, 0).seconds for tool, fit in TOOLS.items()}
            if k == 30:
                row["default run"] = timed(run_default_analysis, counts)[0]
            rows.append({"set": name} | row)
        logs = np.log(pd.DataFrame(rows).set_index("set")).mean()
        show([*rows, {"set": f"K = {k}, over exprmix", **np.exp(logs - logs["exprmix"])}])


def measure_held_out() -> Iterator[dict]:
    """On the tissues, with one cell in five left out of the fit."""
    for name, counts in load_tissues():
        is_test = np.random.default_rng(0).permutation(counts.shape[0]) % 5 == 0
        for k in (10, 30):
            fits = {tool: fit(counts[~is_test], k, 0) for tool, fit in TOOLS.items()}
            yield {"set": name, "K": k} | {
                tool: compute_held_out_log_likelihood(counts[is_test], *factors[1:]) for tool, factors in fits.items()
            }


def measure_time_to_target() -> None:
    """The shortest complete call, by `max_iter`, whose training likelihood is above scikit-learn's last."""
    rows = []
    for (name, counts), k in product(load_tissues(), (10, 30)):
        peer = fit_sklearn_kl(counts, k, 0)
        target, row = compute_log_likelihoods(counts, peer.loadings @ peer.profiles)[0], {"set": name, "K": k}
        for sweeps in (1, 2, 4, 8, 16, 32, 64):
            result = fit_exprmix(counts, k, 0, max_iter=sweeps, tighten=False, tol=0)
            if compute_log_likelihoods(counts, result.loadings @ result.profiles)[0] > target:
                row |= {"max_iter": sweeps, "speedup": peer.seconds / result.seconds}
                break
        rows.append(row)
    show(rows)
    print(np.exp(np.log(pd.DataFrame(rows).set_index("K")["speedup"]).groupby("K").mean()))


def measure_scaling() -> Iterator[dict]:
    """`NBMixture` on 5,000 simulated cells of 2,000 genes: the best of three."""
    for k, depth in ((20, 3000), (50, 3000), (20, 160), (20, 1750)):
        counts = em.simulate.mixtures(5000, 2000, k, depth=depth).X
        seconds = min(fit_exprmix(counts, k, 0).seconds for _ in range(3))
        yield {"K": k, "non-zero": counts.nnz / np.prod(counts.shape), "seconds": seconds}


def measure_fit() -> None:
    """Medians of three seeds. A further fit, to four cells in five, gives the held-out likelihood."""
    rows = []
    for name in SETS:
        adata, counts, k = load_case(name)
        is_test = np.random.default_rng(0).permutation(adata.n_obs) % 5 == 0
        for tool, fit in TOOLS.items():
            table = pd.DataFrame(compute_scores(adata, counts, fit(counts, k, seed)) for seed in range(3))
            held_out = compute_held_out_log_likelihood(counts[is_test], *fit(counts[~is_test], k, 0)[1:])
            rows.append({"set": name, "tool": tool, **table.median(), "held-out": held_out})
    show(rows)


def measure_seeds() -> None:
    """The minimum correlation of matched profiles among five seeds, and the likelihoods without tightening."""
    rows = []
    for name in SETS:
        adata, counts, k = load_case(name)
        fits = [fit_exprmix(counts, k, seed).profiles for seed in range(5)]
        poisson_fit = fit_exprmix(counts, k, 0, inverse_dispersion=np.inf)
        tables = [np.corrcoef(one, other)[:k, k:] for one, other in combinations(fits, 2)]
        rows.append({
            "set": name,
            "min correlation": min(table[linear_sum_assignment(-table)].min() for table in tables),
            "NB, tighten=False": compute_scores(adata, counts, fit_exprmix(counts, k, 0, tighten=False))["NB"],
            "Poisson, r = inf": compute_scores(adata, counts, poisson_fit)["Poisson"],
        })  # fmt: skip
    show(rows)


def measure_threads() -> None:
    """Beside a large matrix product, which shows what the machine's second core can give."""
    rows, square = [], np.ones((2000, 2000), np.float32)

    def time_matrix_product(n_threads: int) -> float:
        with threadpool_limits(n_threads):
            return timed(np.matmul, square, square)[0]

    for (name, counts), k in product(load_tissues(), (10, 30)):
        one, two = np.min([[fit_exprmix(counts, k, 0, n_threads=n).seconds for n in (1, 2)] for _ in range(3)], 0)
        blas = np.divide(*np.min([[time_matrix_product(n) for n in (1, 2)] for _ in range(3)], 0))
        rows.append({"set": name, "K": k, "one thread": one, "two threads": two, "ratio": one / two, "BLAS": blas})
    show([*rows, {"set": "geometric mean", **np.exp(np.log(pd.DataFrame(rows)[["ratio", "BLAS"]]).mean())}])


def measure_uncurl() -> None:
    sizes = pd.read_csv(data_path("pbmc_400_R.tsv"), sep="\t", index_col=0).iloc[:, 0]
    data = load("pbmc_400")[:, sizes.index].X.T
    runs = [timed(em.nb_estimate_state, data, 8, sizes.to_numpy(), disp=False, random_state=seed) for seed in range(5)]
    show([{"seconds": np.median([seconds for seconds, _ in runs]), "ll": np.median([fit[3] for _, fit in runs])}])


def measure_commands() -> None:
    pbmc, kang = data_path("pbmc_facs.h5ad"), data_path("kang_ifnb.h5ad")
    with tempfile.TemporaryDirectory() as directory:
        runs = {
            "--help": ["--help"],
            "demo": ["demo", "-o", f"{directory}/demo"],
            "states pbmc_facs -k 10": ["states", pbmc, "-k", 10, "-o", f"{directory}/fit"],
            "states kang_ifnb --batch batch": ["states", kang, "--batch", "batch", "-o", directory],
            "project pbmc_facs": ["project", f"{directory}/fit", pbmc, "-o", f"{directory}/new"],
        }
        show([{"command": name} | run_command(*arguments) for name, arguments in runs.items()])


def measure_shapes() -> None:
    """Seconds for each function, on simulations that played no part in choosing the defaults."""
    em.tl.states(em.simulate.mixtures(100, 50), 2)
    rows = []
    for n_cells, n_genes, k, depth, dense in (
        (300, 20_000, 2, 5000, False),
        (5000, 2000, 10, 300, False),
        (5000, 2000, 10, 50_000, True),
        (5000, 20_000, 10, 5000, False),
        (5000, 2000, 30, 3000, False),
        (5000, 2000, 50, 3000, False),
    ):
        adata = em.simulate.mixtures(n_cells, n_genes, k, depth=depth, rng=2027)
        adata.X = adata.X.toarray() if dense else adata.X
        row = {"cells": n_cells, "genes": n_genes, "K": k, "depth": depth, "dense": dense}
        row["NBMixture"] = timed(em.NBMixture(k).fit, adata.X)[0]
        row["tl.states"], row["tl.markers"] = timed(em.tl.states, adata, k)[0], timed(em.tl.markers, adata)[0]
        row["tl.project, intervals"] = timed(em.tl.project, adata, adata, intervals=True, key_added="new")[0]
        rows.append(row)
    show(rows)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    run_parts(
        measure_speed,
        measure_held_out,
        measure_time_to_target,
        measure_scaling,
        measure_fit,
        measure_seeds,
        measure_threads,
        measure_uncurl,
        measure_commands,
        measure_shapes,
    )
