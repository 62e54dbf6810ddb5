"""Tests each gene for change over time, and for a change that differs between conditions."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from exprmix.design.samples import Design, build_indicators, select_independent_columns
from exprmix.stats.moderated_tests import LinearTest, QuasiLikelihoodTest, compute_residual_squares
from exprmix.stats.qvalues import compute_qvalues
from exprmix.stats.regression import DesignMatrix
from exprmix.timecourse.layout import CourseLayout, compute_group_means, describe_axis, has_order
from exprmix.timecourse.normalization import NormalizedValues

MIN_SMOOTH_POINTS = 6
_MAX_COUNT_MODEL_TERMS = 50  # a count model's time is cubic in its terms, and with so many points the logs do as well
_MIN_VARIANCE_INFLATION = 4.0  # of the median gene: numbered replicates that double its standard errors are batches


@dataclass(frozen=True)
class NestedModels:
    """Model matrices of samples x terms. The span of `full` contains those of the two null models."""

    full: np.ndarray
    constant: np.ndarray  # no change over time
    parallel: np.ndarray  # the same course in every condition
    is_smooth: bool
    has_blocks: bool


@dataclass(frozen=True)
class ChangeTests:
    """Arrays with an entry for each gene, which is NaN if the gene was not tested."""

    qvalues: np.ndarray
    interaction_qvalues: np.ndarray  # all NaN if there are no conditions to compare
    noise: np.ndarray  # the variance of one sample's log
    description: str


def select_blocks(logs: np.ndarray, layout: CourseLayout, design: Design) -> np.ndarray | None:
    """Return each sample's block code, or None. Replicate numbers are blocks only if they explain much of `logs`."""
    if design.blocks is None:
        return None
    blocks, points = design.encode_blocks(), layout.point_indices
    if not design.blocks_are_certain and not layout.points["shared"].any():  # rep1 of two conditions may be two animals
        blocks = np.unique(blocks * len(layout.points) + layout.condition_codes[points], return_inverse=True)[1]
    logs, terms = logs[:: 1 + len(logs) // 2000], build_indicators(points)
    squares, dof = compute_residual_squares(logs, terms)
    blocked_squares, blocked_dof = compute_residual_squares(logs, np.hstack([terms, build_indicators(blocks)]))
    if not (is_testable := (blocked_dof > 0) & (dof > blocked_dof)).any():
        return None
    inflation = (squares * blocked_dof)[is_testable] / (blocked_squares * dof + 1e-30)[is_testable]
    return blocks if design.blocks_are_certain or np.median(inflation) > _MIN_VARIANCE_INFLATION else None


def remove_block_effects(logs: np.ndarray, layout: CourseLayout, blocks: np.ndarray) -> np.ndarray:
    """Return `logs` (genes x samples) without the effects of `blocks`, so that a missing sample biases no point."""
    effects = np.zeros_like(logs)
    for _ in range(4):
        residuals = logs - layout.average_replicates(logs - effects)[:, layout.point_indices]
        effects = np.nan_to_num(compute_group_means(residuals, blocks))
    return logs - effects


def build_models(layout: CourseLayout, blocks: np.ndarray | None) -> NestedModels | None:
    """Return models with a term for each point, or smooth ones if replicates are few; None if neither can be tested."""
    points, conditions, has_blocks = layout.point_indices, layout.condition_codes, blocks is not None
    times = np.unique(layout.points["time"], return_inverse=True)[1]
    # Conditions that start from one baseline share an intercept.
    intercepts = pd.Series(layout.members.argmax(0)).groupby(conditions).transform("first").to_numpy()[points]
    block_terms = build_indicators(np.zeros_like(points) if blocks is None else blocks)
    base = np.hstack([build_indicators(intercepts), block_terms])
    constant, saturated = select_independent_columns(base), select_independent_columns(base, build_indicators(points))
    residual_dof = len(points) - saturated.shape[1]
    can_smooth = has_order(layout.points) and np.bincount(conditions).max() >= MIN_SMOOTH_POINTS
    if constant.shape[1] == saturated.shape[1] or not (can_smooth or residual_dof):
        return None
    if residual_dof >= len(times) / 3 or not can_smooth:
        parallel = select_independent_columns(base, build_indicators(times[points]))
        return NestedModels(saturated, constant, parallel, False, has_blocks)
    cosines = [_build_cosine_basis(conditions == code)[points] for code in range(conditions.max() + 1)]
    full = select_independent_columns(base, *cosines)
    is_aligned = len({tuple(times[conditions == code]) for code in conditions}) == 1
    parallel = select_independent_columns(base, np.sum(cosines, 0)) if is_aligned else full
    return NestedModels(full, constant, parallel, True, has_blocks)


def _build_cosine_basis(point_mask: np.ndarray) -> np.ndarray:
    """Return points x terms: the lower half of the cosine frequencies over `point_mask`, taken as evenly spaced."""
    count = np.count_nonzero(point_mask)
    positions = (np.cumsum(point_mask) - 0.5) / count
    return np.cos(np.pi * np.outer(positions, np.arange(1, (count + 1) // 2))) * point_mask[:, None]


def run_change_tests(
    values: NormalizedValues, gene_mask: np.ndarray, models: NestedModels, layout: CourseLayout
) -> ChangeTests:
    """Test the genes in `gene_mask` against both null `models`: on counts where possible, and else on logs."""
    test: LinearTest | QuasiLikelihoodTest
    test = linear_test = LinearTest(values.logs[gene_mask], models.full)
    can_fit_counts = not models.is_smooth and models.full.shape[1] <= _MAX_COUNT_MODEL_TERMS
    if can_fit_counts and values.counts is not None and values.depths is not None and not np.isnan(values.counts).any():
        test = QuasiLikelihoodTest(values.counts[gene_mask], values.depths, DesignMatrix(models.full))
    qvalues, interaction_qvalues, noise = np.full((3, len(gene_mask)), np.nan)
    for output, null in ((qvalues, models.constant), (interaction_qvalues, models.parallel)):
        if null.shape[1] < models.full.shape[1]:
            output[gene_mask] = compute_qvalues(test.compute_pvalues(null))
    noise[gene_mask] = linear_test.variances
    kind = "moderated F tests on their logs" if test is linear_test else "negative binomial quasi-likelihood F tests"
    description = (
        f"{gene_mask.sum():,} genes{', normalised by median ratios,' * (values.normalized_counts is not None)} were "
        f"tested for {'smooth ' * models.is_smooth}change {describe_axis(layout.points)} by {kind}"
        f"{', with blocks' * models.has_blocks}."
    )
    return ChangeTests(qvalues, interaction_qvalues, noise, description)
