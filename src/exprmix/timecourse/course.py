"""From a genes x samples table and its `Design` to a normalised and tested `Course`, with checks of its samples."""

from dataclasses import dataclass
from zlib import crc32

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist

from exprmix._core.messages import InputError, format_names, log_note, log_warning
from exprmix.cluster.scaling import is_flat
from exprmix.design.samples import Design
from exprmix.design.sheets import merge_runs
from exprmix.stats.qvalues import FDR_THRESHOLD
from exprmix.timecourse.change_tests import (
    MIN_SMOOTH_POINTS,
    ChangeTests,
    build_models,
    remove_block_effects,
    run_change_tests,
    select_blocks,
)
from exprmix.timecourse.layout import CourseLayout, describe_axis, has_order
from exprmix.timecourse.normalization import COUNT_KINDS, NormalizedValues, classify_values, normalize_values

CLUSTERED, NOT_CHANGING = "clustered", "not changing"
_PCA_GENE_COUNT = 1000
_MAX_DISTANCE_RATIO = 3.0  # of a sample's distance to its nearest replicate, over the median of such distances
_SWAP_DISTANCE_RATIO = 0.5  # of its distance to another point over that to its nearest replicate


@dataclass(frozen=True)
class Course:
    """A time course, with a row for every gene."""

    layout: CourseLayout
    sample_names: pd.Index  # in an order that does not depend on the input's
    input_order: np.ndarray  # the indices that restore the input's order of samples
    blocks: np.ndarray | None  # each sample's code
    logs: np.ndarray  # genes x samples, without the effects of blocks
    means: np.ndarray  # genes x points
    status: np.ndarray  # CLUSTERED, or why the gene cannot be tested
    tests: ChangeTests | None  # None if the course is too short to test

    @property
    def is_replicated(self) -> bool:
        return bool(np.median(self.layout.points["replicates"]) >= 2)

    def split_in_half(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Return two independent estimates of `means`: from alternate replicates, or through alternate points."""
        layout = self.layout
        if self.is_replicated:
            points = layout.point_indices
            order = np.lexsort((np.zeros(len(points)) if self.blocks is None else self.blocks, points))
            is_even = np.empty(len(order), bool)
            is_even[order] = (np.arange(len(order)) - np.searchsorted(points[order], points[order])) % 2 == 0
            return layout.average_replicates(self.logs, is_even), layout.average_replicates(self.logs, ~is_even)
        if self.tests is None or not has_order(layout.points):
            return None
        halves = np.full((2, *self.means.shape), np.nan)
        for condition in np.unique(layout.condition_codes):
            points = np.flatnonzero(layout.condition_codes == condition)
            for half, knots in zip(halves, (points[::2], points[len(points) > 1 :: 2]), strict=True):
                weights = np.array([np.interp(points, knots, row) for row in np.eye(len(knots))])
                values = self.means[:, knots]
                with np.errstate(invalid="ignore"):
                    half[:, points] = np.nan_to_num(values) @ weights / (~np.isnan(values) @ weights)
        return halves[0], halves[1]


def prepare_course(
    table: pd.DataFrame, design: Design, are_counts: bool | None, min_count: float, *, are_pools: bool
) -> Course:
    """Normalise, filter and test the genes of `table`. If `are_pools`, a point's pools reach `min_count` together."""
    table, scale = classify_values(table, are_counts)
    if not are_pools:  # pools hold different cells, so they are never runs of one library
        table, design = merge_runs(table, design, scale in COUNT_KINDS)
    sample_order = _sort_samples(table, design)
    table, design = table.iloc[:, sample_order], design.select_samples(sample_order)
    layout = CourseLayout.from_design(design)
    if len(layout.points) < 2:
        raise InputError("A pattern needs at least two time points, and there is one. Check the columns and times.")
    values = normalize_values(table, scale, layout, are_counts)
    _log_layout(layout)
    status = _filter_genes(table, values, layout, min_count, are_pools)
    is_usable, logs = status == CLUSTERED, values.logs
    if (blocks := select_blocks(logs[is_usable], layout, design)) is not None:
        log_note(f"Each of {blocks.max() + 1} series of samples has a level of its own, as a block.")
        logs = remove_block_effects(logs, layout, blocks)
    if not (models := build_models(layout, blocks)):
        problem = (
            f"The course is too short to test: that needs replicates, or {MIN_SMOOTH_POINTS} times in a condition."
            if design.is_ordered
            else "Categories cannot be tested without replicates."
        )
        log_warning(f"{problem} Every gene is clustered, also those that differ only by chance.")
    elif models.is_smooth:
        log_note(
            "Without replicates, a gene is tested for a smooth course. A change at a single time passes for noise."
        )
    tests = run_change_tests(values, is_usable, models, layout) if models else None
    means = layout.average_replicates(logs)
    return Course(layout, table.columns, np.argsort(sample_order), blocks, logs, means, status, tests)


def _sort_samples(table: pd.DataFrame, design: Design) -> np.ndarray:
    """Return the column indices by condition, time, block, name and values, so that the input's order has no effect."""
    digests = [crc32(np.ascontiguousarray(column).data) for column in table.to_numpy().T]
    names = [str(name) for name in table.columns]
    keys = (digests, names, design.blocks or names, design.times, design.conditions)
    return np.lexsort([np.array(key) for key in keys])


def _log_layout(layout: CourseLayout) -> None:
    for condition, points in layout.points.groupby("condition", sort=False):
        times = format_names((point.stage or f"{point.time:g}" for point in points.itertuples()), 20)
        minimum, maximum = points["replicates"].min(), points["replicates"].max()
        replicates = f", each the mean of {f'{minimum} to ' * int(minimum < maximum)}{maximum} replicates"
        noun = "Times" if has_order(points) else "Categories"
        heading = f"{noun} in condition {condition!r}" if condition else noun
        log_note(f"{heading}{f' ({layout.unit})' if layout.unit else ''}: {times}{replicates if maximum > 1 else ''}.")


def _filter_genes(
    table: pd.DataFrame, values: NormalizedValues, layout: CourseLayout, min_count: float, are_pools: bool
) -> np.ndarray:
    """Return each gene's status: `CLUSTERED`, or the first reason why it is excluded."""
    means = layout.average_replicates(values.logs)
    observed = np.count_nonzero(~np.isnan(means), axis=1)
    point_count = np.count_nonzero(~np.isnan(means).all(axis=0))
    min_observed = max(min(3, point_count), (point_count + 1) // 2, 2)
    is_weak = np.zeros(len(table), bool)
    if values.normalized_counts is not None:
        counts = layout.average_replicates(values.normalized_counts) * (layout.members.sum(0) if are_pools else 1)
        is_weak = ~(counts >= min_count).any(axis=1)
    reasons = {
        "no values": (observed == 0, "missing throughout"),
        "too few values": (observed < min_observed, f"observed at under {min_observed} of the {point_count} points"),
        "flat": (is_flat(table.to_numpy(float)) | is_flat(means), "the same at every point"),
        "barely expressed": (is_weak, f"under {min_count:g} normalised counts at every point"),
    }
    status = np.full(len(table), CLUSTERED, object)
    for reason, (mask, meaning) in reasons.items():
        if (genes := mask & (status == CLUSTERED)).any():
            status[genes] = reason
            log_note(f"Set aside ({reason}: {meaning}): {genes.sum():,} genes, {format_names(table.index[genes], 3)}.")
    if incomplete_count := np.isnan(means[_require_usable_genes(status)]).any(axis=1).sum():
        log_note(f"{incomplete_count:,} genes lack some points, and are compared on those that were observed.")
    return status


def _require_usable_genes(status: np.ndarray) -> np.ndarray:
    """Return the mask of `status == CLUSTERED`. Raise `InputError` if it is empty."""
    if not (is_usable := status == CLUSTERED).any():
        raise InputError(f"No gene can be clustered: all are set aside as {format_names(sorted(set(status)))}.")
    return is_usable


def select_changing_genes(course: Course, gene_mask: np.ndarray, fdr: float) -> np.ndarray:
    """Return each gene's status, which is `CLUSTERED` only in `gene_mask` and at a q-value of at most `fdr`."""
    status = np.where(gene_mask, course.status, "not selected")
    is_usable = _require_usable_genes(status)
    if course.tests is None:
        return status
    threshold = FDR_THRESHOLD if fdr == 1 else fdr
    is_constant = is_usable & (course.tests.qvalues > threshold)
    count, axis = np.count_nonzero(is_usable & ~is_constant), describe_axis(course.layout.points)
    message = f"{count:,} of {is_usable.sum():,} genes change {axis}, at a false discovery rate of {threshold:.3g}."
    if fdr == 1:
        log_note(f"{message} All are clustered; for those alone, pass --fdr {FDR_THRESHOLD}.")
        return status
    if not count:
        log_warning(f"{message} So there are no patterns to find. To cluster the genes all the same, pass --fdr 1.")
    else:
        log_note(f"{message} Only they are clustered.")
    return np.where(is_constant, NOT_CHANGING, status)


def summarize_samples(course: Course) -> pd.DataFrame:
    """Return a row for each sample: its `point`, `pc1`, `pc2`, and why it is `suspect` (or ""). Warn of outliers."""
    logs, layout = course.logs[course.status == CLUSTERED], course.layout
    centred = np.nan_to_num(logs - np.nanmean(logs, 1, keepdims=True))
    profiles = centred[np.argsort(-centred.var(1), kind="stable")[:_PCA_GENE_COUNT]].T
    eigenvalues, eigenvectors = np.linalg.eigh(profiles @ profiles.T)
    first, second = (eigenvectors[:, :-3:-1] * np.sqrt(eigenvalues[:-3:-1].clip(0))).T
    columns = {"point": layout.points.index[layout.point_indices], "pc1": first, "pc2": second}
    table = pd.DataFrame(columns, course.sample_names.astype(str)).assign(suspect=_describe_outliers(profiles, layout))
    for name, reason in table["suspect"][table["suspect"] != ""].items():
        log_warning(
            f"Sample {name} is unlike its replicates: it is {reason}. Check it, or leave it out with --columns."
        )
    return table.rename_axis("sample")


def _describe_outliers(profiles: np.ndarray, layout: CourseLayout) -> list[str]:
    """Return why each row of `profiles` (samples x genes) is an outlier among its replicates, or ""."""
    points, distances, reasons = layout.point_indices, cdist(profiles, profiles), [""] * len(profiles)
    np.fill_diagonal(distances, np.inf)
    # With the nearest replicate and not the mean, one outlier does not make its replicates outliers too.
    nearest = np.where(points[:, None] == points, distances, np.inf).min(1)
    if len(replicated := np.flatnonzero(np.isfinite(nearest))) < 4:
        return reasons
    point_distances = np.column_stack([np.median(distances[:, members], 1) for members in layout.members.T])
    point_distances[layout.members] = np.inf
    ratios = nearest / (np.median(nearest[replicated]) + 1e-30)
    is_swapped = (point_distances.min(1) < _SWAP_DISTANCE_RATIO * nearest) & (ratios > _MAX_DISTANCE_RATIO / 2)
    for index in replicated:
        if is_swapped[index]:
            reasons[index] = f"more like {layout.points.index[point_distances[index].argmin()]}"
        elif ratios[index] > _MAX_DISTANCE_RATIO:
            reasons[index] = f"{ratios[index]:.1f} times as far from them as is usual"
    return reasons
