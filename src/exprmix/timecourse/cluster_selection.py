"""Clusters the genes of a `Course` by shape, selects K on held-out samples, and scores genes and clusters."""

from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Literal

import numpy as np
import pandas as pd
from scipy.linalg import orth
from scipy.special import softmax

from exprmix._core.messages import format_names, log_note, log_warning
from exprmix._core.threads import map_in_threads
from exprmix._core.validation import Seed, create_rng
from exprmix.cluster.annealing import AnnealResult
from exprmix.cluster.annealing_state import PackedRows
from exprmix.cluster.kmeans import (
    NormalizedPoints,
    Partition,
    find_best_partition,
    run_kmeans,
    seed_centroids,
    select_centroids,
)
from exprmix.cluster.partition import anneal, kmeans
from exprmix.cluster.scaling import (
    SCALINGS,
    check_cluster_count,
    check_gene_count,
    compute_observed_mean,
    compute_observed_variance,
    count_distinct_rows,
    zscore_rows,
)
from exprmix.counts.pooling import build_membership_matrix
from exprmix.timecourse.course import CLUSTERED, Course
from exprmix.timecourse.layout import CourseLayout, find_peak_indices, remove_condition_offsets

MIN_DISTINCT_SILHOUETTE = 0.25  # the customary mean silhouette below which clusters are not distinct
MIN_SHARPNESS = 2  # pure noise and smooth gradients stay below this sharpness
_MAX_WEIGHTED_SWEEPS, _MIN_GENE_WEIGHT = 100, 0.05
_MAX_AUTO_K, _LOOKAHEAD = 24, 3
_MIN_CURVE_GENES, _MAX_CURVE_GENES, _MAX_CURVE_SWEEPS, _CURVE_TOLERANCE = 4, 12_000, 50, 1e-3
_MIN_SHARE, _MIN_SHARE_AT_ELBOW, _MIN_SHARE_BEYOND_TWO = 0.93, 0.9, 0.85  # of the variance that the best K explains
_PREFERRED_K = (2, 3, 4, 6, 8, 12, 16, 24)
_MIN_UNEXPLAINED = 1e-6  # of the variance

type _Halves = tuple[np.ndarray, np.ndarray]  # each genes x points, from disjoint samples


@dataclass
class GeneClusters:
    """The first four arrays have a row for each clustered gene. Clusters are in the order of their peaks."""

    courses: np.ndarray  # scaled over all conditions at once, so with the offsets that the partition ignores
    labels: np.ndarray
    silhouettes: np.ndarray
    memberships: np.ndarray
    centroids: np.ndarray
    recurrence: np.ndarray
    k_curve: pd.DataFrame | None = None
    annealing: AnnealResult | None = None


@dataclass(frozen=True)
class _WeightedCourses:
    rows: np.ndarray  # genes x points: scaled courses, times the square root of each point's weight
    noise: np.ndarray  # each gene's variance at a point, on that scale

    @property
    def weights(self) -> np.ndarray:
        """The share of each gene's variance that is not noise."""
        return np.clip(1 - self.noise / (compute_observed_variance(self.rows) + 1e-300), _MIN_GENE_WEIGHT, 1)

    def fit_labels(self, k: int, rng: np.random.Generator) -> np.ndarray:
        """Return the labels of weighted k-means, started from the best unweighted partition."""
        labels, weights = find_best_partition(self.rows, k, rng)[0], self.weights
        for _ in range(_MAX_WEIGHTED_SWEEPS):
            updated = _compute_squared_distances(self.rows, _compute_centroids(self.rows, labels, k, weights)).argmin(1)
            if np.array_equal(updated, labels) or len(np.unique(updated)) < k:
                break
            labels = updated
        return labels

    def compute_memberships(self, labels: np.ndarray, k: int) -> np.ndarray:
        """Return genes x clusters of probabilities, from each gene's noise and the spread in the centroids' span."""
        centroids = _compute_centroids(self.rows, labels, k, self.weights)
        basis = orth(np.nan_to_num(centroids - centroids[labels[0]]).T)
        squares = np.square(np.nan_to_num(self.rows - centroids[labels]) @ basis)
        variances = max(squares.sum() / max(squares.size, 1) - self.noise.mean(), 0) + self.noise
        return softmax(-_compute_squared_distances(self.rows, centroids) / (2 * variances + 1e-300)[:, None], 1)


def cluster_genes(
    course: Course,
    gene_mask: np.ndarray,
    k: int | Literal["auto"],
    scaling: str,
    schedule: dict[str, Any] | None,
    is_weighted: bool,
    seed: Seed,
) -> GeneClusters:
    """Cluster the genes in `gene_mask` by annealing if there is a `schedule`, and else by k-means.

    If `is_weighted`, k-means weights genes by their precision and points by their number of samples.
    """
    layout, rng, scale = course.layout, create_rng(seed), SCALINGS[scaling]
    if not gene_mask.any():
        empty = np.empty((0, len(layout.points)))
        return GeneClusters(empty, np.empty(0, np.intp), np.empty(0), np.empty((0, 0)), empty, np.empty(0))
    check_gene_count(gene_mask.sum())
    levels = remove_condition_offsets(course.means[gene_mask], layout.points)
    rows, point_scales = scale(levels), np.sqrt(layout.weights) if is_weighted and not schedule else 1.0
    noise = course.tests.noise[gene_mask] * len(layout.points) / len(layout.members) if course.tests else 0
    scaled_noise = noise * compute_observed_variance(rows) / (compute_observed_variance(levels) + 1e-300)
    weighted = _WeightedCourses(rows * point_scales, scaled_noise)
    if halves := course.split_in_half():
        first, second = (scale(remove_condition_offsets(half[gene_mask], layout.points)) for half in halves)
        halves = first * point_scales, second * point_scales

    curve = annealing = None
    shape_count = count_distinct_rows(points := NormalizedPoints.from_rows(rows))
    if k == "auto" and (shape_count < 2 or len(rows) < _MIN_CURVE_GENES):
        log_note("There are too few genes or shapes to choose K, so they form one cluster.")
        k = 1
    elif k == "auto":
        subset = np.arange(len(rows))[:: -(-len(rows) // _MAX_CURVE_GENES)]
        curve = _compute_k_curve(weighted.rows[subset], halves and (halves[0][subset], halves[1][subset]), rng)
        k = _choose_k(curve)
    elif k > len(rows) and gene_mask.sum() < np.count_nonzero(course.status == CLUSTERED) and is_weighted:
        log_warning(f"Only {len(rows)} genes are left, too few for K = {k}. Each shape is a cluster.")
        k = shape_count
    k = check_cluster_count(k, points)
    if schedule:
        annealing = anneal(rows, k, **schedule, seed=seed)
        labels = annealing.labels
    else:
        labels = weighted.fit_labels(k, rng) if is_weighted else kmeans(rows, k, seed=seed)[0]
    if empty_count := k - len(np.unique(labels)):
        log_warning(f"The last {empty_count} of the {k} clusters ended empty. Cool for longer, or lower K.")
    courses = scale(course.means[gene_mask])
    labels = np.argsort(_sort_by_peak(_compute_centroids(courses, labels, k), layout.points["time"].to_numpy()))[labels]
    return GeneClusters(
        courses,
        labels,
        _compute_silhouettes(PackedRows.from_points(points), labels, k),
        weighted.compute_memberships(labels, k),
        _compute_centroids(courses, labels, k),
        _compute_recurrence(halves, _compute_centroids(rows, labels, k) * point_scales)
        if halves
        else np.full(k, np.nan),
        curve,
        annealing,
    )


def summarize_clusters(
    clusters: GeneClusters, names: list[str], layout: CourseLayout, interaction_qvalues: np.ndarray, fdr: float
) -> pd.DataFrame:
    """Return a row for each cluster in `names`. `interaction_qvalues` are those of the clustered genes."""
    sizes = np.bincount(clusters.labels, minlength=len(names))
    peaks = np.where(sizes > 0, layout.points.index[find_peak_indices(clusters.centroids)], "").astype(object)
    columns = {"genes": sizes, "peak": peaks, "recurrence": clusters.recurrence.round(3)}
    summary = pd.DataFrame(columns, pd.Index(names, dtype=object, name="cluster"))
    if not np.isnan(interaction_qvalues).all():
        is_differing = interaction_qvalues <= fdr
        summary["share_differing"] = np.bincount(clusters.labels, is_differing, len(names)) / np.maximum(sizes, 1)
        summary["differs"] = summary["share_differing"] > 0.5
        log_note(
            f"{is_differing.sum():,} of the clustered genes take different courses in the conditions. "
            f"Clusters in which most do: {format_names(summary.index[summary['differs']], 30) or 'none'}."
        )
    return summary


def _compute_centroids(rows: np.ndarray, labels: np.ndarray, k: int, weights: np.ndarray | float = 1.0) -> np.ndarray:
    """Return k x points: the weighted mean of each cluster's observed values, or NaN where it has none."""
    members, is_observed = build_membership_matrix(k, labels).toarray() * weights, ~np.isnan(rows)
    with np.errstate(invalid="ignore"):
        return members @ np.where(is_observed, rows, 0) / (members @ is_observed)


def _compute_squared_distances(rows: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    """Return rows x centroids, over each row's observed points; infinite for an empty cluster.

    A missing value of a centroid is replaced by the mean of the other centroids.
    """
    is_observed, mean = ~np.isnan(rows), np.nan_to_num(compute_observed_mean(centroids, 0))
    centred, offsets = np.where(is_observed, rows - mean, 0), np.nan_to_num(centroids - mean)
    norms = np.einsum("gp,gp->g", centred, centred)[:, None]
    distances = norms - 2 * centred @ offsets.T + is_observed @ (offsets**2).T
    return np.where(np.isnan(centroids).all(1), np.inf, distances)


def _sort_by_peak(centroids: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Return the cluster indices by time of peak, and then by height-weighted mean time. Empty clusters are last."""
    heights = np.nan_to_num(centroids - np.fmin.reduce(centroids, axis=1)[:, None])
    peaks = np.where(np.isnan(centroids).all(axis=1), np.inf, times[find_peak_indices(centroids)])
    return np.lexsort(((heights * times).sum(axis=1) / np.maximum(heights.sum(axis=1), 1e-300), peaks))


def _compute_silhouettes(rows: PackedRows, labels: np.ndarray, k: int) -> np.ndarray:
    """Return (b - a) / max(a, b), for a gene's mean distance a within its cluster and b to the nearest; 0 if alone."""
    genes, sizes = np.arange(len(labels)), np.bincount(labels, minlength=k)
    sums = rows.sum_cluster_distances(labels, k)[:, : len(labels)]
    with np.errstate(invalid="ignore", divide="ignore"):
        within = sums[labels, genes] / (sizes[labels] - 1)
        sums[labels, genes] = np.nan
        between = np.fmin.reduce(sums / sizes[:, None], axis=0)
        return np.nan_to_num((between - within) / np.maximum(within, between))


def _compute_recurrence(halves: _Halves, centroids: np.ndarray) -> np.ndarray:
    """Return each centroid's mean correlation, in one of `halves`, with the genes that the other assigns to it."""
    sums, counts = np.zeros((2, len(centroids)))
    for train, test in (halves, halves[::-1]):
        labels = _compute_squared_distances(train, centroids).argmin(1)
        observed, expected = (zscore_rows(np.where(np.isnan(test), np.nan, rows)) for rows in (test, centroids[labels]))
        correlations = compute_observed_mean(observed * expected, 1)
        sums += np.bincount(labels, np.nan_to_num(correlations), len(centroids))
        counts += np.bincount(labels, ~np.isnan(correlations), len(centroids))
    return sums / np.where(counts > 0, counts, np.nan)


def _compute_k_curve(rows: np.ndarray, halves: _Halves | None, rng: np.random.Generator) -> pd.DataFrame:
    """Return, for each `k` from 1, the `unexplained` share of the variance of `rows`, and the elbow's `sharpness`.

    Sharpness is how far the K-th cluster lowers the log of that share, over the most that any later cluster does.
    With `halves`, `held_out` is the share of the second half's variance that clusters of the first explain.
    """
    shape_count = count_distinct_rows(points := NormalizedPoints.from_rows(rows))
    max_k = min(_MAX_AUTO_K + _LOOKAHEAD, shape_count, max(3, len(points) // 2))
    tables = [points] if halves is None else [points, NormalizedPoints.from_rows(np.nan_to_num(halves[0]))]
    jobs = zip(tables, rng.spawn(2), strict=False)
    paths = list(map_in_threads(lambda job: _fit_partition_path(job[0], max_k, job[1]), jobs))
    unexplained = np.maximum(np.array([fit.inertia for fit in paths[0]]) / paths[0][0].inertia, _MIN_UNEXPLAINED)
    gains = -np.diff(np.log(unexplained), prepend=np.nan)
    # Gains beyond `max_k` are undefined, unless it leaves nothing to explain.
    later_gains = np.fmax.accumulate(np.r_[gains[1:], 0 if max_k == shape_count else np.nan][::-1])[::-1]
    sharpness = gains / np.maximum(later_gains, _MIN_UNEXPLAINED)
    curve = pd.DataFrame({"k": np.arange(max_k) + 1, "unexplained": unexplained, "sharpness": sharpness})
    if halves is not None:
        train, test = halves
        predictions = (_compute_centroids(train, fit.labels, k)[fit.labels] for k, fit in enumerate(paths[1], 1))
        errors = np.array([np.nansum(np.square(test - prediction)) for prediction in predictions])
        curve["held_out"] = 1 - errors / (errors[0] + 1e-300)
    return curve.head(_MAX_AUTO_K)


def _fit_partition_path(points: NormalizedPoints, max_k: int, rng: np.random.Generator) -> list[Partition]:
    """Return a partition for each K to `max_k`: from K - 1 with its worst cluster split, or K + 1 with one dropped."""

    def refine_centroids(centroids: np.ndarray) -> Partition:
        return run_kmeans(points, centroids, _MAX_CURVE_SWEEPS, _CURVE_TOLERANCE)

    path = [run_kmeans(points, seed_centroids(points, 1, rng), 1)]
    for k in range(2, max_k + 1):
        centroids, errors = path[-1].centroids, path[-1].squared_errors
        jitter = rng.normal(0, 0.01 * np.sqrt(errors.sum() / points.values.size), centroids.shape[1])
        starts = [np.vstack([centroids, centroids[errors.argmax()] + jitter]), seed_centroids(points, k, rng)]
        path.append(min(map(refine_centroids, starts), key=attrgetter("inertia")))
    for k in range(max_k - 1, 1, -1):
        path[k - 1] = min(path[k - 1], refine_centroids(select_centroids(path[k], k)), key=attrgetter("inertia"))
    return path


def _choose_k(curve: pd.DataFrame) -> int:
    """Return, of the K in `curve` that explain nearly as much as the best, a sharp elbow or else the smallest."""
    curve, measure = curve.set_index("k")[1:], "variance in held-out samples" if "held_out" in curve else "variance"
    explained = curve["held_out"] if "held_out" in curve else 1 - curve["unexplained"]
    share = explained / explained.max() if explained.max() > 0 else explained * 0 + 1
    # Without replicates, only smooth shapes recur in held-out points, so the training fit counts too.
    training_share = (1 - curve["unexplained"]) / (1 - curve["unexplained"].min())
    if (sharpness := curve["sharpness"][np.fmax(share, training_share) >= _MIN_SHARE_AT_ELBOW]).max() >= MIN_SHARPNESS:
        k, reason = sharpness.idxmax(), "further clusters gain far less"
    else:
        # Where a rising and a falling cluster dominate, most of the variance beyond them must be explained too.
        has_detail = (share - share.iloc[0]) >= _MIN_SHARE_BEYOND_TWO * (1 - share.iloc[0])
        # A coarse grid keeps the choice stable under noise.
        candidates = share.index[(share >= _MIN_SHARE) & has_detail & share.index.isin(_PREFERRED_K)]
        k = min(candidates, default=share.idxmax())
        reason = "the shapes form a continuum, of which more would show little more"
    log_note(
        f"Chose K = {k}: these clusters explain {explained[k]:.0%} of the {measure}, where the best K explains "
        f"{explained.max():.0%}, and {reason}. Give K yourself for more or less detail."
    )
    return int(k)
