"""Every back-end method against the reference, for each memory layout of its arguments and for empty arrays."""

import numpy as np
import pytest
from scipy import sparse

from exprmix.backends import get_backend
from exprmix.backends.array_api import ArrayApiBackend
from exprmix.backends.parameters import ModelParameters
from exprmix.backends.protocol import FISHER_CURVATURE, STEP_CURVATURE, CountChunk, Derivatives


def make_read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


LAYOUTS = {
    "contiguous": np.ascontiguousarray,
    "fortran": np.asfortranarray,
    "strided": lambda array: array.repeat(2, -1)[..., ::2],
    "negative_strides": lambda array: np.flip(np.flip(array).copy()),
    "read_only": make_read_only,
}


def call_every_method(backend, convert, cell_count=150, gene_count=70, state_count=3, batch_count=2, depth=300):
    """Return each method's result by name. `convert` is applied to every array argument."""
    rng = np.random.default_rng(0)
    batch = rng.integers(batch_count, size=cell_count)
    profiles = rng.gamma(2, 1 / (2 * gene_count + 1), (state_count, gene_count))
    batch_factors = rng.lognormal(0, 0.3, (batch_count, gene_count))
    model = ModelParameters(*map(convert, (profiles, rng.uniform(0.05, 0.5, gene_count), batch_factors)))
    loadings = convert(rng.gamma(3, 30, (cell_count, state_count)).astype(np.float32))
    counts = sparse.csr_array(rng.poisson(depth / 100, (cell_count, gene_count + 5)).astype(np.float32))
    counts.data, counts.indices, counts.indptr = map(convert, (counts.data, counts.indices, counts.indptr))
    chunk = backend.pack_counts(counts, convert(batch), convert(np.arange(gene_count) + 2))
    typical = convert(np.eye(state_count, dtype=np.float32) + np.full((state_count,) * 3, 0.3, np.float32))
    mask = convert(np.arange(cell_count) % 3 != 1)

    results = {
        "totals": chunk.totals,
        "histogram": chunk.histogram,
        "sum_squared_residuals": chunk.sum_squared_residuals(model, loadings),
        "multiply_matrix": chunk.multiply_matrix(model.profiles.T),
        "multiply_matrix, no columns": chunk.multiply_matrix(np.empty((gene_count, 0))),
        "pool_cells": chunk.pool_cells(loadings),
        "pool_cells, no columns": chunk.pool_cells(np.empty((cell_count, 0))),
        "select_cells": chunk.select_cells(mask).multiply_matrix(model.profiles.T),
        "select_cells, none": chunk.select_cells(mask & False).pool_cells(loadings[:0]),
        "compute_gene_statistics": chunk.compute_gene_statistics(model, loadings, None).stacked_measures,
        "compute_gene_statistics, no measures": chunk.compute_gene_statistics(
            model, loadings, FISHER_CURVATURE, with_measures=False
        ).stacked_measures,
    }
    transformed = chunk.transform_counts(convert(loadings[:, 0]), lambda values: convert(np.log1p(values)))
    results["transform_counts"] = transformed.pool_cells(loadings)
    for diagonal in (False, True):
        for name, factors, compute_derivatives in (
            ("compute_cell_derivatives", loadings, chunk.compute_cell_derivatives),
            (
                "compute_gene_statistics",
                model.profiles.T,
                lambda *a, **k: chunk.compute_gene_statistics(*a, **k).derivatives,
            ),
        ):
            derivatives = compute_derivatives(model, loadings, STEP_CURVATURE, diagonal=diagonal)
            derivatives += compute_derivatives(model, loadings, FISHER_CURVATURE, diagonal=diagonal)
            pseudo_counts, rates = convert(np.full(factors.shape, 0.5)), convert(0.5 / factors)
            results[f"{name}, gradient, {diagonal=}"] = derivatives.gradient
            results[f"{name}, solve_newton_step, {diagonal=}"] = derivatives.solve_newton_step(
                convert(factors), (pseudo_counts, rates), 5, typical if diagonal else None
            )
            if not diagonal:
                inverse = derivatives.invert_curvature(convert(1 / factors**2))
                results[f"{name}, invert_curvature"] = inverse / factors[:, None] / factors[:, :, None]
    return results


def assert_matches_reference(convert, **sizes):
    actual = call_every_method(get_backend(), convert, **sizes)
    for name, expected in call_every_method(ArrayApiBackend(), convert, **sizes).items():
        assert actual[name].shape == expected.shape, name
        tolerance = 2e-4 * np.abs(expected).max(initial=1e-3)
        np.testing.assert_allclose(actual[name], expected, 1e-3, tolerance, equal_nan=False, err_msg=name)


def test_every_abstract_method_is_called():
    called = {part for name in call_every_method(ArrayApiBackend(), np.asarray) for part in name.split(", ")}
    assert CountChunk.__abstractmethods__ | Derivatives.__abstractmethods__ <= called | {"__iadd__"}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_memory_layout_matches_the_reference(layout):
    assert_matches_reference(LAYOUTS[layout])


@pytest.mark.parametrize("layout", ["contiguous", "fortran", "strided"])
@pytest.mark.parametrize(
    "sizes",
    [
        {"cell_count": 0},
        {"gene_count": 0},
        {"cell_count": 0, "gene_count": 0},
        {"depth": 0},
        {"cell_count": 1, "gene_count": 1, "state_count": 1},
        {"cell_count": 3, "batch_count": 9},
    ],
    ids=str,
)
def test_empty_arrays_match_the_reference(layout, sizes):
    assert_matches_reference(LAYOUTS[layout], **sizes)


@pytest.mark.parametrize(
    "sizes",
    [
        {"cell_count": 600, "batch_count": 300},
        {"cell_count": 4096, "state_count": 20},
        {"gene_count": 4096, "state_count": 20},
    ],
    ids=str,
)
def test_many_panels_match_the_reference(sizes):
    """From 256 KiB, NumPy reuses a temporary operand for the result, which then has that operand's layout."""
    assert_matches_reference(np.asarray, **{"state_count": 5} | sizes)
