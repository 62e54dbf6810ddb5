"""The public building blocks of k-means and annealing: distances, the energy and a move proposal."""

from typing import Any

import numpy as np
import pandas as pd

from exprmix._core.messages import InputError
from exprmix._core.validation import Seed, check_integer, create_rng
from exprmix.cluster.annealing_kernels import sample_move
from exprmix.cluster.annealing_state import (
    OBJECTIVES,
    compute_centroid_distances,
    compute_cluster_energies,
    create_random_state,
)
from exprmix.cluster.scaling import check_choice, convert_to_rows, get_expression_table


def _align_to_columns(values: Any, table: Any) -> Any:
    """Return `values` in the order of the columns of `table` if it is a Series with those labels, or else as it is."""
    is_labelled = isinstance(values, pd.Series) and isinstance(table, pd.DataFrame) and values.index.is_unique
    if is_labelled and len(values) == table.shape[1] and set(values.index) == set(table.columns):
        return values[table.columns]
    return values


def _validate_labels(assignments: Any, k: int) -> np.ndarray:
    labels = np.asarray(assignments)
    if labels.ndim != 1 or labels.dtype.kind not in "iuf" or not np.isin(labels, np.arange(-1, k)).all():
        raise InputError(f"The assignments must be one cluster number per gene, from 0 to K - 1 = {k - 1}.")
    return labels.astype(np.int64)


def dist(a: Any, b: Any) -> float:
    """Return the Euclidean distance between two courses, with missing values treated as in `dist_to_centroid`.

    Parameters
    ----------
    a, b
        A value for each time. Two Series are matched by name.

    Returns
    -------
    float
        The distance.

    Examples
    --------
    >>> import exprmix as em
    >>> round(em.dist([0, 0], [3, 4]), 6)
    5.0
    """
    if np.ndim(a) != 1 or np.shape(a) != np.shape(b):
        raise InputError(f"Give two courses of one length, not of shapes {np.shape(a)} and {np.shape(b)}.")
    return float(np.ravel(dist_to_centroid(a, b.to_frame().T if isinstance(b, pd.Series) else [b]))[0])


def dist_to_centroid(centroid: Any, mat: Any) -> Any:
    """Return the Euclidean distance from each row to the centroid.

    With missing values it is taken over the shared columns, times sqrt(all / shared), and is NaN if none is shared.

    Parameters
    ----------
    centroid
        A value for each column. A Series is matched to a DataFrame's columns by name.
    mat
        Genes x columns: an array, a sparse matrix or a DataFrame, or a mapping with one under "expression".

    Returns
    -------
    ndarray or Series
        A distance for each row: a Series for a DataFrame.

    Examples
    --------
    >>> import exprmix as em
    >>> em.dist_to_centroid([0, 0], [[3, 4], [0, 1]]).round(6).tolist()
    [5.0, 1.0]
    """
    rows = convert_to_rows(mat := get_expression_table(mat))
    centre = convert_to_rows(np.atleast_2d(_align_to_columns(centroid, mat)), "The centroid")
    if centre.shape != (1, rows.shape[1]):
        raise InputError(f"The centroid must have {rows.shape[1]} values, as each row has, not {np.shape(centroid)}.")
    distances = compute_centroid_distances(rows, centre)[:, 0]
    return pd.Series(distances, mat.index, name="distance") if isinstance(mat, pd.DataFrame) else distances


def energy(assignments: Any, dist_matrix: Any, K: int, objective: str = "sum") -> float:
    """Return the mean over K clusters of the summed distance between members, over ordered pairs.

    With the objective "mean", each cluster's sum is first divided by its size. An empty cluster contributes 0, and a
    gene labelled -1 belongs to none.

    Parameters
    ----------
    assignments
        Each gene's cluster, from 0 to K - 1, or -1 for none.
    dist_matrix
        The square matrix of distances between genes.
    K
        The number of clusters.
    objective
        "sum" or "mean".

    Returns
    -------
    float
        The energy that `anneal` minimizes.

    Examples
    --------
    >>> import exprmix as em
    >>> em.energy([0, 0, 1], [[0, 3, 9], [3, 0, 9], [9, 9, 0]], 2)
    3.0
    """
    check_choice(objective, "The objective", OBJECTIVES)
    k = check_integer(K, "K", 1)
    labels, distances = _validate_labels(_align_to_columns(assignments, dist_matrix), k), np.asarray(dist_matrix)
    if distances.shape != (len(labels), len(labels)):
        raise InputError(
            f"{len(labels):,} assignments need a square distance matrix of that size, not one of {distances.shape}. "
            "scipy.spatial.distance.squareform expands a condensed one."
        )
    submatrices = (distances[np.ix_(labels == cluster, labels == cluster)] for cluster in range(k))
    within, sizes = np.array([(part.sum(dtype=float) - part.trace(dtype=float), len(part)) for part in submatrices]).T
    if np.isnan(within).any():
        raise InputError("A distance between two genes of one cluster is missing.")
    return float(compute_cluster_energies(within, sizes, objective == "mean").mean())


def propose_move(assignments: Any, K: int, rng: Seed = None) -> tuple[Any, int]:
    """Return a random gene, and a random cluster other than its current one.

    Parameters
    ----------
    assignments
        Each gene's cluster, from 0 to K - 1, or -1 for none.
    K
        The number of clusters, at least 2.
    rng
        A seed or a NumPy generator.

    Returns
    -------
    gene
        An index, or a label if the assignments are a Series.
    cluster : int
        The proposed cluster.

    Examples
    --------
    >>> import exprmix as em
    >>> em.propose_move([-1, 0], 2)
    (1, 1)
    """
    k = check_integer(K, "To move a gene, K", 2)
    labels = _validate_labels(assignments, k)
    assigned = np.flatnonzero(labels >= 0)
    if not len(assigned):
        raise InputError("There is no assigned gene to move.")
    gene, cluster = sample_move(labels[assigned], k, create_random_state(create_rng(rng)))
    return assignments.index[assigned[gene]] if isinstance(assignments, pd.Series) else int(assigned[gene]), cluster
