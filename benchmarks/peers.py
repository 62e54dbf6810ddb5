"""Other factorisations, each on its fastest ordinary input. Each returns seconds, loadings and profiles."""

import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from measuring import timed
from scipy import io, sparse
from sklearn.decomposition import NMF

_RCPPML = """
suppressMessages({library(Matrix); library(RcppML)})
arguments <- commandArgs(TRUE); k <- as.integer(arguments[1]); seed <- as.integer(arguments[2])
counts <- as(readMM("counts.mtx"), "CsparseMatrix") * 1
invisible(nmf(counts[, 1:50], 2, verbose = FALSE))
runs <- lapply(list(counts, as.matrix(counts)), function(input) {
    start <- Sys.time(); fit <- nmf(input, k, seed = seed, verbose = FALSE)
    c(fit, seconds = as.numeric(Sys.time() - start, units = "secs"))
})
fit <- runs[[which.min(sapply(runs, `[[`, "seconds"))]]
writeBin(c(fit$seconds, fit$h * fit$d, fit$w), "fit.bin")
"""


class Factors(NamedTuple):
    seconds: float
    loadings: np.ndarray
    profiles: np.ndarray


def fit_sklearn_kl(counts: sparse.csr_matrix, k: int, seed: int) -> Factors:
    """Return the Kullback-Leibler NMF of dense float32 counts, which is faster than sparse. Conversion is untimed."""
    model = NMF(k, beta_loss="kullback-leibler", solver="mu", random_state=seed)
    return Factors(*timed(model.fit_transform, counts.astype(np.float32).toarray()), model.components_)


def fit_rcppml(counts: sparse.csr_matrix, k: int, seed: int) -> Factors:
    """Return the least-squares NMF, timed inside R, on the faster of a sparse and a dense matrix."""
    if not shutil.which("Rscript"):
        raise SystemExit("This benchmark needs R and RcppML: apt-get install r-cran-rcppml")
    with tempfile.TemporaryDirectory() as directory:
        io.mmwrite(Path(directory, "counts.mtx"), counts.T.astype(float))
        Path(directory, "fit.R").write_text(_RCPPML)
        subprocess.run(["Rscript", "fit.R", str(k), str(seed + 1)], cwd=directory, check=True)
        seconds, loadings, profiles = np.split(np.fromfile(Path(directory, "fit.bin")), [1, 1 + k * counts.shape[0]])
    return Factors(seconds[0], loadings.reshape(-1, k), profiles.reshape(k, -1))
