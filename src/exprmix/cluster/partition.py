"""The public `kmeans` and `anneal`, on arrays and DataFrames whose rows are genes."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from exprmix._core.messages import InputError, emit_warning, logger
from exprmix._core.validation import Seed, check_integer, create_rng
from exprmix.cluster.annealing import AnnealResult, run_automatic_annealing, run_textbook_annealing
from exprmix.cluster.annealing_state import OBJECTIVES, compute_centroid_distances
from exprmix.cluster.kmeans import NormalizedPoints, run_kmeans, search_partition, seed_centroids
from exprmix.cluster.scaling import (
    check_choice,
    check_cluster_count,
    check_gene_count,
    check_schedule,
    convert_to_rows,
    get_expression_table,
)


def _normalize_observed_rows(rows: np.ndarray) -> tuple[NormalizedPoints, np.ndarray]:
    """Return the rows that have a value, normalized, and their mask."""
    is_missing = np.isnan(rows)
    has_values = ~is_missing.all(axis=1) if is_missing.any() else np.ones(len(rows), bool)
    if not has_values.any():
        raise InputError("Every value is missing.")
    if has_values.all():
        return NormalizedPoints.from_rows(rows), has_values
    emit_warning(f"Rows with no values get the label -1: {(~has_values).sum():,} of them.")
    return NormalizedPoints.from_rows(rows[has_values]), has_values


def _expand_labels(data: Any, has_values: np.ndarray, labels: np.ndarray) -> Any:
    """Return a label for every row of `data`: -1 outside `has_values`. A DataFrame gives a Series."""
    all_labels = np.full(len(has_values), -1)
    all_labels[has_values] = labels
    return pd.Series(all_labels, data.index, name="cluster") if isinstance(data, pd.DataFrame) else all_labels


def kmeans(
    data: Any,
    k: int,
    maxiter: int = 300,
    seed: Seed = None,
    n_init: int = 10,
    *,
    init: Any = None,
    refine: bool = True,
) -> tuple[Any, Any, Any]:
    """Cluster the rows, as given, so that their squared distance to their cluster's mean is small.

    Parameters
    ----------
    data
        Genes x columns: an array, a sparse matrix or a DataFrame, or a mapping with one under "expression". Missing
        values (NaN) are ignored.
    k
        The number of clusters.
    maxiter
        The maximum number of passes over the genes in one run.
    seed
        A seed or a NumPy generator.
    n_init
        The number of k-means++ starts.
    init
        k x columns: initial centroids, which replace those starts.
    refine
        Whether to relocate centroids and move single genes. Without it this is plain Lloyd's algorithm.

    Returns
    -------
    labels : ndarray or Series
        From 0 to k - 1, or -1 for a row with no values. A DataFrame gives a Series and two DataFrames.
    centroids : ndarray or DataFrame
        k x columns.
    D : ndarray or DataFrame
        Genes x k: the distances to the centroids.

    Examples
    --------
    >>> import exprmix as em
    >>> labels, centroids, D = em.kmeans([[0, 0], [0, 2], [9, 9]], 2, seed=0)
    >>> sorted(centroids.round().astype(int).tolist())
    [[0, 1], [9, 9]]
    """
    rows, rng = convert_to_rows(data := get_expression_table(data)), create_rng(seed)
    maxiter, n_init = check_integer(maxiter, "maxiter", 1), check_integer(n_init, "n_init", 1)
    points, has_values = _normalize_observed_rows(rows)
    k = check_cluster_count(k, points)
    if init is not None:
        start = convert_to_rows(init, "init")
        if start.shape != (k, rows.shape[1]) or np.isnan(start).any():
            raise InputError(f"init must hold {k} centroids of {rows.shape[1]} values each, with none missing.")
        best = run_kmeans(points, (start - points.origin) / points.unit, maxiter, refine=refine)
    elif refine:
        best = search_partition(points, k, rng, n_init, maxiter)
    else:
        partitions = (run_kmeans(points, seed_centroids(points, k, rng), maxiter, refine=False) for _ in range(n_init))
        best = min(partitions, key=lambda partition: partition.inertia)
    centroids = best.centroids * points.unit + points.origin
    if points.has_missing:
        is_observed = np.zeros(centroids.shape, bool)
        np.logical_or.at(is_observed, best.labels, ~np.isnan(points.values))
        centroids[~is_observed] = np.nan
    labels, distances = _expand_labels(data, has_values, best.labels), compute_centroid_distances(rows, centroids)
    if isinstance(data, pd.DataFrame):
        clusters = pd.RangeIndex(k, name="cluster")
        return labels, pd.DataFrame(centroids, clusters, data.columns), pd.DataFrame(distances, data.index, clusters)
    return labels, centroids, distances


def anneal(
    data: Any,
    k: int,
    objective: str | None = None,
    temp: float | None = None,
    cool: float | None = None,
    iterations: int | None = None,
    seed: Seed = None,
) -> AnnealResult:
    """Cluster the rows, as given, by simulated annealing of their within-cluster distances.

    Parameters
    ----------
    data
        Genes x columns: an array, a sparse matrix or a DataFrame, or a mapping with one under "expression". Missing
        values (NaN) are ignored.
    k
        The number of clusters.
    objective
        "sum" or "mean": see `energy`. By default "sum" in textbook mode and "mean" in automatic mode.
    temp, cool, iterations
        Giving any of them selects the textbook Metropolis loop from a random assignment, and the others are derived.
        With none, the search is automatic: it starts from the partition that `kmeans` finds with this seed, and ends
        with no empty cluster and no single move that lowers the energy.
    seed
        A seed or a NumPy generator.

    Returns
    -------
    AnnealResult
        With `labels` (from 0; -1 for a row with no values), `start_energy`, `final_energy` and `trace`.

    Examples
    --------
    >>> import exprmix as em
    >>> round(em.anneal([[0, 0], [0, 2], [9, 9], [9, 7]], 2, seed=0).final_energy, 6)
    2.0
    """
    check_schedule(temp, cool, iterations)
    is_automatic = temp is None and cool is None and iterations is None
    if objective is None:
        objective = "mean" if is_automatic else "sum"
    check_choice(objective, "The objective", OBJECTIVES)
    points, has_values = _normalize_observed_rows(convert_to_rows(data := get_expression_table(data)))
    check_gene_count(len(points))
    k, rng = check_cluster_count(k, points), create_rng(seed)
    logger.info("Annealing in %s mode, with the objective %r.", "automatic" if is_automatic else "textbook", objective)
    if is_automatic:
        result = run_automatic_annealing(points, k, objective, rng)
    else:
        result = run_textbook_annealing(
            points, k, objective, temp, cool, None if iterations is None else int(iterations), rng
        )
    return replace(result, labels=_expand_labels(data, has_values, result.labels))
