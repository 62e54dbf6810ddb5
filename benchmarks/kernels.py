"""The solver's two passes against this machine's peak, on one thread.

python benchmarks/kernels.py
"""

from collections.abc import Callable

import numpy as np
from measuring import show, timed

import exprmix as em
from exprmix._core.jit import jit
from exprmix._core.simd import WIDTH, Floats, Index, Register, define_vector_routine, emit_loop
from exprmix._core.threads import use_threads
from exprmix.backends import get_backend
from exprmix.backends.parameters import ModelParameters
from exprmix.backends.protocol import STEP_CURVATURE
from exprmix.counts.validation import validate_counts

CELL_COUNT, GENE_COUNT = 1024, 2048
# Vector operations for each entry besides the products, counted from the source. The genes' pass takes two logs.
ELEMENTWISE_OPERATIONS = {"cells": 14, "genes": 75}
CHAIN_COUNT = 12


@define_vector_routine
def _emit_chains(values: Floats, steps: Index) -> None:
    totals, factor = [Register(values[chain * WIDTH]) for chain in range(CHAIN_COUNT)], values[CHAIN_COUNT * WIDTH]
    for _ in emit_loop(steps):
        for total in totals:
            total.value = total.value * factor + factor
    for chain, total in enumerate(totals):
        values[chain * WIDTH] = total.value


@jit
def run_multiply_adds(values: np.ndarray, steps: int) -> None:
    _emit_chains(values, steps)


def measure_best_time(function: Callable[..., object], *arguments: object) -> float:
    return min(timed(function, *arguments)[0] for _ in range(15))


def main() -> None:
    steps, large_array = 10**7, np.ones(2**26, np.float32)
    peak = (
        steps
        * CHAIN_COUNT
        * WIDTH
        / measure_best_time(run_multiply_adds, np.full((CHAIN_COUNT + 1) * WIDTH, 0.5, np.float32), steps)
    )
    bandwidth = large_array.nbytes / measure_best_time(np.max, large_array)
    print(f"Peak: {peak / 1e9:.0f} G multiply-adds a second. Reading memory: {bandwidth / 1e9:.0f} GB a second.")
    rows = []
    for k in (3, 10, 20, 50):
        adata = em.simulate.mixtures(CELL_COUNT, GENE_COUNT, k, depth=500)
        chunk = get_backend().pack_counts(validate_counts(adata.X), np.zeros(CELL_COUNT, np.intp))
        model = ModelParameters.from_profiles(adata.varm["true_profiles"].T, np.full(GENE_COUNT, 0.1))
        loadings = 500 * adata.obsm["true_weights"]
        for side, function in (("cells", chunk.compute_cell_derivatives), ("genes", chunk.compute_gene_statistics)):
            seconds, operations = (
                measure_best_time(function, model, loadings, STEP_CURVATURE),
                2 * k + k * (k + 1) // 2 + ELEMENTWISE_OPERATIONS[side],
            )
            traffic = 6 * adata.X.nnz + get_backend().estimate_bytes_per_gene(k) * (CELL_COUNT + GENE_COUNT)
            rows.append({
                "K": k,
                "pass": side,
                "operations an entry": operations,
                "ns an entry": 1e9 * seconds / (CELL_COUNT * GENE_COUNT),
                "of peak": operations * CELL_COUNT * GENE_COUNT / seconds / peak,
                "of bandwidth": traffic / seconds / bandwidth,
            })  # fmt: skip
    show(rows)


if __name__ == "__main__":
    with use_threads(1):
        main()
