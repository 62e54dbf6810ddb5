"""The input of gene clustering: validation of the table and the options, and scaling of each row."""

from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from exprmix._core.messages import InputError, format_names
from exprmix._core.validation import check_integer
from exprmix.cluster.kmeans import NormalizedPoints

_MAX_GENES = 200_000  # for methods that compute all pairwise distances
MAX_CLUSTERS = 1000
_MAX_DENSIFIED_VALUES = 200_000_000
_MAX_MAGNITUDE = 1e100  # squares must not overflow
_RELATIVE_TOLERANCE = 5e-7  # of a gene's level: a few float32 ULPs
_ZERO_TOLERANCE = 1e-13  # of the median gene's level: the cancellation error of a difference that should be 0
_MIN_RANGE = 1e-100  # squares must not underflow


def get_expression_table(data: Any) -> Any:
    """Return `data`, or its "expression" entry if it is a mapping such as `plot_cluster_patterns` takes."""
    if not isinstance(data, Mapping):
        return data
    if "expression" not in data:
        raise InputError(
            f"A mapping must have its genes x times table under 'expression'. It has: {format_names(data)}."
        )
    return data["expression"]


def convert_to_rows(data: Any, name: str = "The data") -> np.ndarray:
    """Return `data` as a new C-ordered float64 array, with NaN for missing values. `name` is used in errors."""
    data = get_expression_table(data)
    if sparse.issparse(data) and data.shape[0] * data.shape[1] > _MAX_DENSIFIED_VALUES:
        raise InputError(
            f"{name} is {data.shape[0]:,} x {data.shape[1]:,}; the limit is {_MAX_DENSIFIED_VALUES:,} values."
        )
    try:
        if isinstance(data, pd.DataFrame):
            rows = np.array(data.to_numpy(np.float64, na_value=np.nan), order="C")
        else:
            dense = data.toarray() if sparse.issparse(data) else data
            rows = np.array(np.ma.asarray(dense, dtype=np.float64).filled(np.nan), order="C")
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a table of numbers, with any names in its index: {error}") from error
    if rows.ndim != 2 or not rows.size:
        raise InputError(f"{name} must be a table of genes x columns, but its shape is {rows.shape}.")
    if np.fmax.reduce(rows, axis=None) > _MAX_MAGNITUDE or np.fmin.reduce(rows, axis=None) < -_MAX_MAGNITUDE:
        row, column = np.argwhere(np.abs(rows) > _MAX_MAGNITUDE)[0].tolist()
        names = (data.index[row], data.columns[column]) if isinstance(data, pd.DataFrame) else (row, column)
        raise InputError(
            f"{name} holds {rows[row, column]:g} for gene {names[0]} in column {names[1]}. Correct it or make it "
            "missing. If it is the log of 0, add 1 before taking logs."
        )
    return rows


def check_choice(value: object, name: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(f"{name} must be one of {format_names(map(repr, choices))}, not {value!r}.")


def check_schedule(temp: Any, cool: Any, iterations: Any) -> None:
    if temp is not None and not (isinstance(temp, Real) and 0 <= float(temp) < np.inf):
        raise InputError(f"The temperature must be a finite number of at least 0, not {temp!r}.")
    if cool is not None and not (isinstance(cool, Real) and 0 < float(cool) <= 1):
        raise InputError(f"The cooling factor must be above 0 and at most 1 (try 0.9999), not {cool!r}.")
    if iterations is not None:
        check_integer(iterations, "The number of iterations", 0)


def check_gene_count(n_genes: int) -> None:
    if n_genes > _MAX_GENES:
        raise InputError(
            f"There are {n_genes:,} genes, and comparing every pair is limited to {_MAX_GENES:,}. Keep those that vary "
            "most, or use exprmix.kmeans, which has no such limit."
        )


def count_distinct_rows(points: NormalizedPoints) -> int:
    """Return the number of rows that differ by more than rounding, in a projection on one pseudo-random direction."""
    values = np.where(np.isnan(points.values), np.pi, points.values) if points.has_missing else points.values
    projections = np.sort(np.einsum("ij,j->i", values, np.sin(np.arange(1, values.shape[1] + 1) ** 2)))
    return 1 + int(np.count_nonzero(np.diff(projections) > 1e-11))


def check_cluster_count(k: Any, points: NormalizedPoints) -> int:
    k = check_integer(k, "K", 1)
    if k > len(points):
        raise InputError(f"K = {k:,} is more than the {len(points):,} genes that can be clustered. Lower K.")
    if k > MAX_CLUSTERS:
        raise InputError(f"K = {k:,} is above the limit of {MAX_CLUSTERS:,} clusters. Lower K.")
    if k > (n_distinct := count_distinct_rows(points)):
        raise InputError(
            f"Only {n_distinct} distinct shape{'s exist' if n_distinct > 1 else ' exists'} among the "
            f"{len(points):,} genes, so they cannot form {k} clusters. Use K = {n_distinct} at most."
        )
    return k


def _compute_row_extrema(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.fmin.reduce(rows, axis=1), np.fmax.reduce(rows, axis=1)


def is_flat(rows: np.ndarray) -> np.ndarray:
    """Return a mask of the `rows` that are constant, up to rounding, or have no values."""
    low, high = _compute_row_extrema(rows)
    level = np.nan_to_num(np.fmax(-low, high))
    return ~(
        high - low
        > np.maximum(
            _RELATIVE_TOLERANCE * level, _ZERO_TOLERANCE * np.quantile(level, 0.5, method="lower") + _MIN_RANGE
        )
    )


def compute_observed_mean(values: np.ndarray, axis: int) -> np.ndarray:
    """Return np.nanmean of `values`, without its warning for an all-NaN slice."""
    with np.errstate(invalid="ignore"):
        return np.nansum(values, axis=axis) / np.count_nonzero(~np.isnan(values), axis=axis)


def compute_observed_variance(rows: np.ndarray) -> np.ndarray:
    return compute_observed_mean(np.square(rows - compute_observed_mean(rows, 1)[:, None]), 1)


def _divide_rows(mat: Any, shifted: np.ndarray, divisors: np.ndarray, flat: np.ndarray) -> Any:
    """Return `shifted` / `divisors` in the container type of `mat`, with zeros in the `flat` rows."""
    scaled = shifted / np.where(flat, np.inf, divisors)[:, None] + 0.0  # adding 0 turns -0 into 0
    if isinstance(table := get_expression_table(mat), pd.DataFrame):
        scaled = pd.DataFrame(scaled, table.index, table.columns)
    return scaled if table is mat else {**mat, "expression": scaled}


def zscore_rows(mat: Any) -> Any:
    """Return a new array or DataFrame in which each row has mean 0 and standard deviation 1 (ddof 0).

    Missing values stay missing and are ignored. A constant row becomes zeros.

    Parameters
    ----------
    mat
        Genes x columns: an array, a sparse matrix or a DataFrame, or a mapping with one under "expression".

    Returns
    -------
    ndarray, DataFrame or dict
        The scaled rows, in the form that was given.

    Examples
    --------
    >>> import exprmix as em
    >>> em.zscore_rows([[1, 3], [5, 5]]).tolist()
    [[-1.0, 1.0], [0.0, 0.0]]
    """
    rows = convert_to_rows(mat)
    centred = rows - compute_observed_mean(rows, 1)[:, None]
    return _divide_rows(mat, centred, np.sqrt(compute_observed_variance(rows)), is_flat(rows))


def minmax_rows(mat: Any) -> Any:
    """Return a new array or DataFrame in which each row runs from 0 to 1.

    Missing values stay missing and are ignored. A constant row becomes zeros.

    Parameters
    ----------
    mat
        Genes x columns: an array, a sparse matrix or a DataFrame, or a mapping with one under "expression".

    Returns
    -------
    ndarray, DataFrame or dict
        The scaled rows, in the form that was given.

    Examples
    --------
    >>> import exprmix as em
    >>> em.minmax_rows([[2, 4, 10]]).tolist()
    [[0.0, 0.25, 1.0]]
    """
    rows = convert_to_rows(mat)
    low, high = _compute_row_extrema(rows)
    return _divide_rows(mat, rows - low[:, None], high - low, is_flat(rows))


def detect_scaling(rows: np.ndarray) -> str:
    """Return the first key of `SCALINGS` that leaves `rows` unchanged."""
    subset = rows[:: 1 + len(rows) // 1000]
    return next(name for name, scale in SCALINGS.items() if np.allclose(scale(subset), subset, 0, 1e-3, equal_nan=True))


SCALINGS: dict[str, Callable[[Any], Any]] = {"zscore": zscore_rows, "minmax": minmax_rows, "none": convert_to_rows}
