"""The points of a time course (one per condition and time), and summaries of genes x points arrays."""

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd

from exprmix.cluster.scaling import compute_observed_mean
from exprmix.design.samples import Design
from exprmix.design.tokens import sort_labels


@dataclass(frozen=True)
class CourseLayout:
    """The samples of each point. Those of a shared baseline are in the first point of several conditions."""

    points: pd.DataFrame  # indexed by label: condition, time, stage (its name, or ""), replicates, shared, ordered
    members: np.ndarray  # samples x points, boolean
    unit: str

    @classmethod
    def from_design(cls, design: Design) -> CourseLayout:
        """Order the points by condition (as `sort_labels` does) and time, whatever the order of the samples."""
        samples = pd.DataFrame({"condition": design.conditions, "time": design.times, "stage": design.stages or ""})
        baselines = _match_baselines(samples) if design.is_ordered else {}
        copies = [samples[samples["condition"] == label].assign(condition=name) for name, label in baselines.items()]
        rows = pd.concat([samples[~samples["condition"].isin(baselines.values())], *copies])
        rows["order"] = pd.Index(sort_labels(rows["condition"])).get_indexer(rows["condition"])
        grouped = rows.groupby(["order", "time"])
        members = np.zeros((len(samples), grouped.ngroups), bool)
        members[rows.index, grouped.ngroup()] = True
        points = grouped.first().reset_index()[["condition", "time", "stage"]]
        points = points.assign(replicates=members.sum(0), shared=members[members.sum(1) > 1].any(0))
        points["ordered"] = design.is_ordered
        times = [point.stage or f"{point.time:.10g}{design.unit}" for point in points.itertuples()]
        labels = [f"{condition} {time}".strip() for condition, time in zip(points["condition"], times, strict=True)]
        return cls(points.set_axis(pd.Index(labels)), members, design.unit)

    @property
    def point_indices(self) -> np.ndarray:
        """The index of each sample's first point."""
        return self.members.argmax(1)

    @property
    def condition_codes(self) -> np.ndarray:
        """The integer code of each point's condition."""
        return pd.factorize(self.points["condition"])[0]

    @property
    def weights(self) -> np.ndarray:
        """Each point's number of samples, scaled to a mean of 1. A shared sample is divided among its points."""
        samples = (self.members / self.members.sum(1, keepdims=True)).sum(0)
        return samples / samples.mean()

    def average_replicates(self, values: np.ndarray, sample_mask: np.ndarray | bool = True) -> np.ndarray:
        """Return genes x points: the means of `values` (genes x samples) over the samples in `sample_mask`."""
        members, is_observed = (self.members.T & sample_mask).T.astype(float), ~np.isnan(values)
        with np.errstate(invalid="ignore"):
            return np.where(is_observed, values, 0) @ members / (is_observed @ members)


def _match_baselines(samples: pd.DataFrame) -> dict[str, str]:
    """Map each condition that starts late to the condition of the first time alone that shares most words with it."""
    ranges = samples.groupby("condition", sort=False)["time"].agg(["min", "max"])
    first_time, baselines = ranges["min"].min(), {}
    candidates = ranges.index[ranges["max"] == first_time]
    for name in ranges.index[ranges["min"] > first_time] if len(candidates) else ():
        words = set(re.split(r"[ _]", name))
        overlaps = np.array([len(words & set(re.split(r"[ _]", candidate))) for candidate in candidates])
        if np.count_nonzero(overlaps == overlaps.max()) == 1:
            baselines[name] = candidates[overlaps.argmax()]
    return baselines


def has_order(points: pd.DataFrame) -> bool:
    """Return whether `points` are times or stages, and not categories. Results of older versions lack the column."""
    return "ordered" not in points or bool(points["ordered"].all())


def describe_axis(points: pd.DataFrame) -> str:
    """Return the phrase that follows "change" in a message about `points`."""
    return "over time" if has_order(points) else "between categories"


def compute_group_means(values: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Return `values` (genes x columns) with each entry replaced by the gene's mean over columns of equal `codes`."""
    means = [compute_observed_mean(values[:, codes == code], 1) for code in range(codes.max() + 1)]
    return np.stack(means, 1)[:, codes]


def remove_condition_offsets(courses: np.ndarray, points: pd.DataFrame) -> np.ndarray:
    """Return `courses` (genes x points) with each condition shifted to the gene's overall mean."""
    conditions = pd.factorize(points["condition"])[0]
    if not conditions.any():
        return courses
    return courses - compute_group_means(courses, conditions) + compute_observed_mean(courses, 1)[:, None]


def compute_fold_changes(levels: np.ndarray, points: pd.DataFrame) -> pd.DataFrame:
    """Return each gene's signed `log2_fold_change`, and the `fold_change_contrast` that names its two points.

    `levels` is genes x points, in log2. Each point is compared with the first observed point of its condition, and the
    difference of largest magnitude is returned. It is NaN if no condition has two observed points.
    """
    genes, baselines = np.arange(len(levels)), np.empty(levels.shape, np.intp)
    for columns in points.groupby("condition").indices.values():
        baselines[:, columns] = columns[np.isnan(levels[:, columns]).argmin(1), None]
    changes = np.where(baselines == np.arange(len(points)), np.nan, levels - np.take_along_axis(levels, baselines, 1))
    largest = find_peak_indices(np.abs(changes))
    change, contrast = changes[genes, largest], points.index[largest] + " vs " + points.index[baselines[genes, largest]]
    return pd.DataFrame({"log2_fold_change": change, "fold_change_contrast": contrast.where(np.abs(change) > 0)})


def find_peak_indices(courses: np.ndarray) -> np.ndarray:
    return np.nan_to_num(courses, nan=-np.inf).argmax(axis=1)
