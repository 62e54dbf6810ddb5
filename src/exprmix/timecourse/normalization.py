"""Detects whether a genes x samples table holds counts, abundances or logs, and converts it to normalised logs."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from exprmix._core.messages import InputError, log_note, log_warning
from exprmix.cluster.scaling import convert_to_rows
from exprmix.io.values.kinds import ValueScale, classify_scale, has_long_tail
from exprmix.io.values.sampling import sample_matrix_rows
from exprmix.stats.depth import MIN_GENES, compute_size_factors
from exprmix.timecourse.layout import CourseLayout, has_order

COUNT_KINDS = (ValueScale.INTEGER, ValueScale.FRACTIONAL)
_MIN_UNLOGGED_MAX, _MIN_GENES_TO_LOG = 30, 10
_MIN_WHOLE_TABLE_GENES = 1000  # a shorter table may be a selection of genes that respond together
_MIN_DEPTH_RATIO = 2.0  # of the deepest sample to the shallowest
_MIN_TEMPORAL_SHARE = 0.9  # of the variance in depth, above which it may be a response
_MIN_INTENSITY, _MIN_INTEGER_INTENSITY = 20, 1000  # with no positive value below this, zeros are missing values
_NO_COUNTS_OPTION = "--no-counts (counts=False in Python)"


@dataclass(frozen=True)
class NormalizedValues:
    """Arrays of genes x samples, and the samples' size factors. Only `logs` exists for a table with no count scale."""

    logs: np.ndarray
    normalized_counts: np.ndarray | None = None
    counts: np.ndarray | None = None  # as given, or estimated from abundances
    depths: np.ndarray | None = None


def classify_values(table: pd.DataFrame, are_counts: bool | None) -> tuple[pd.DataFrame, ValueScale | None]:
    """Return `table` as floats with NaN for missing values, and its scale, which is None if it is not to be logged."""
    raw = convert_to_rows(table, "The table")
    if are_counts and (raw < 0).any():
        raise InputError("Counts cannot be negative, so these are not raw counts. Do not ask to treat them as such.")
    scale = _detect_unlogged_scale(raw) if are_counts is None else ValueScale.INTEGER if are_counts else None
    if scale and are_counts is None and _has_missing_as_zero(raw):
        log_note(f"Nothing lies near the {np.count_nonzero(raw == 0):,} zeros, so they are taken as missing.")
        raw, scale = np.where(raw == 0, np.nan, raw), ValueScale.AMBIGUOUS
    return pd.DataFrame(raw, table.index, table.columns), scale


def normalize_values(
    table: pd.DataFrame, scale: ValueScale | None, layout: CourseLayout, are_counts: bool | None
) -> NormalizedValues:
    """Divide `table` by size factors and take its log2. `table` and `scale` are as `classify_values` returns them."""
    raw = table.to_numpy()
    if scale is None:
        log_note("The values are used as they are, as logs or log ratios would be.")
        return NormalizedValues(raw)
    unit = _estimate_count_unit(raw) if scale not in COUNT_KINDS and (raw == 0).any() else None
    depths = compute_size_factors(raw if unit is None else raw / unit, list(table.columns))
    if are_counts is None and len(raw) < _MIN_WHOLE_TABLE_GENES and not _is_depth_effect(raw, depths, layout):
        log_warning(
            f"These {len(raw)} genes are too few to show each sample's depth, so they are used as they are. "
            "If they are raw counts, pass --counts (counts=True in Python), or better the whole table with --genes."
        )
        return NormalizedValues(raw)
    method = f"divided by each sample's depth (the deepest is {depths.max() / depths.min():.1f} times the shallowest)"
    hint = f"To use them as they are, pass {_NO_COUNTS_OPTION}."
    if scale in COUNT_KINDS:
        log_note(f"The values are treated as raw counts: {method} and logged, as log2(count + 1). {hint}")
        return NormalizedValues(np.log2(raw / depths + 1), raw / depths, raw, depths)
    log_note(f"The values look like abundances, such as TPM, FPKM or intensities: {method} and logged. {hint}")
    if unit is None:
        return NormalizedValues(np.log2(raw / depths))
    return NormalizedValues(np.log2(raw / depths + unit), raw / depths / unit, raw / unit, depths)


def _detect_unlogged_scale(values: np.ndarray) -> ValueScale | None:
    """Return the scale of `values` if they span the range of unlogged abundances, and else None."""
    observed = values[~np.isnan(values)]
    if len(values) < _MIN_GENES_TO_LOG or not observed.size or observed.min() < 0 or observed.max() < _MIN_UNLOGGED_MAX:
        return None
    scale = classify_scale(sample_matrix_rows(values.T))
    return scale if scale is ValueScale.INTEGER or (scale is not ValueScale.ROOTS and has_long_tail(observed)) else None


def _has_missing_as_zero(raw: np.ndarray) -> bool:
    """Return whether zeros are missing values, as in proteomics. True zeros lie near small values, in weak genes."""
    if not (is_zero := raw == 0).any():
        return False
    min_positive = np.where(raw > 0, raw, np.inf).min()
    if not np.nanmax(raw % 1):
        return min_positive >= _MIN_INTEGER_INTENSITY
    # A gene that is off at some times has zeros too, but weakly expressed genes have far more.
    order = np.argsort(np.where(raw > 0, raw, 0).sum(1) / np.maximum((raw > 0).sum(1), 1))
    weak_zero_share, *_, strong_zero_share = (is_zero[genes].mean() for genes in np.array_split(order, 4))
    return min_positive >= _MIN_INTENSITY or strong_zero_share > max(0.01, weak_zero_share / 3)


def _estimate_count_unit(values: np.ndarray) -> np.ndarray:
    """Return genes x 1: the value of one count, which depends on gene length, from the minima of genes with zeros."""
    minima = np.where(values > 0, values, np.inf).min(1)
    has_zero = (values == 0).any(1) & np.isfinite(minima)
    typical = np.median(minima[has_zero]) if has_zero.any() else minima.min()
    return np.where(has_zero, np.minimum(minima, 4 * typical), np.minimum(minima, typical))[:, None]


def _is_depth_effect(raw: np.ndarray, depths: np.ndarray, layout: CourseLayout) -> bool:
    """Return whether the `depths` of a short table are sequencing depth, and not a response that its genes share."""
    if depths.max() < _MIN_DEPTH_RATIO * depths.min():
        return len(raw) >= MIN_GENES
    if _compute_signal_share(np.log(depths)[None], layout)[0] < _MIN_TEMPORAL_SHARE:
        return True
    if len(raw) < MIN_GENES:
        return False
    # Dividing by depth leaves most genes flat. Genes that respond differ in their fold changes.
    if np.nanmedian(_compute_signal_share(np.log1p(raw / depths), layout)) < 0.5:
        return True
    raise InputError(
        f"These {len(raw):,} genes rise and fall together, {depths.max() / depths.min():.1f}-fold. That "
        "could be their response or the samples' depth. Give the whole table, and choose genes with --genes (genes= in "
        "Python). If it is depth, pass --counts (counts=True). If they are normalised, log them and pass "
        f"{_NO_COUNTS_OPTION}."
    )


def _compute_signal_share(logs: np.ndarray, layout: CourseLayout) -> np.ndarray:
    """Return the share of each row's variance that is not noise, as replicates or else second differences show it."""
    means, points = layout.average_replicates(logs), layout.point_indices
    if layout.members.sum(0).min() > 1:
        noise = np.square(logs - means[:, points]).sum(1) / (len(points) - len(np.unique(points)))
    else:
        noise = np.mean(np.diff(means, 2) ** 2, 1) / 6 if means.shape[1] > 3 and has_order(layout.points) else np.inf
    return 1 - noise / (logs.var(1, ddof=1) + 1e-30)
