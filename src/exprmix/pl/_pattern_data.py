"""The input of the pattern figures: clustered time courses, from a stored result or from the user's labels."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from natsort import natsorted

from exprmix._core.messages import InputError, format_names
from exprmix._core.validation import check_integer, get_column
from exprmix.cluster.scaling import MAX_CLUSTERS, SCALINGS, convert_to_rows, detect_scaling
from exprmix.design.sample_names import AmbiguousNamesError
from exprmix.design.samples import Design
from exprmix.design.sheets import infer_design
from exprmix.pl._time_axis import TimeAxis
from exprmix.storage.patterns import PatternResult
from exprmix.timecourse.layout import CourseLayout
from exprmix.timecourse.pooling import MAX_POINTS, get_matrix, iterate_cell_chunks

_SCALE_LABELS = {"zscore": "Expression (z-score)", "minmax": "Expression (scaled 0 to 1)", "none": "Expression"}


class ClusteredCourses(NamedTuple):
    values: np.ndarray  # genes x points
    clusters: pd.Categorical
    axis: TimeAxis
    scale: str

    @property
    def scale_label(self) -> str:
        return _SCALE_LABELS[self.scale]


def read_stored_courses(result: PatternResult) -> ClusteredCourses:
    if not result.params.k:
        raise InputError("No gene changes, so there are no clusters to draw. To cluster all, pass fdr=1.")
    axis = TimeAxis(result.points, result.unit, result.params.groupby)
    # Results stored before 0.3.0 have each condition centred in `courses`, but not in `evidence.levels`.
    courses = SCALINGS[result.params.scale](result.statistics.levels) if result.statistics else result.courses
    return ClusteredCourses(courses, result.clusters, axis, result.params.scale)


def read_labelled_courses(data: AnnData | Mapping[str, Any], column: str, k: int | None) -> ClusteredCourses:
    """Return the courses of `data`, clustered by `column`. A stored result that wrote `column` takes precedence."""
    if isinstance(data, AnnData):
        labels = get_column(data.var, column, "var")
        for key in data.uns:
            if PatternResult.is_stored(data, key) and PatternResult.list_columns(key)[0] == column:
                stored = read_stored_courses(PatternResult.read(data, key))
                return stored._replace(clusters=_encode_clusters(pd.Series(stored.clusters), k))
        if data.n_obs > MAX_POINTS:
            raise InputError(f"There are {data.n_obs:,} samples, and a figure shows up to {MAX_POINTS:,}. Pool them.")
        values = np.vstack([convert_to_rows(chunk) for _, chunk in iterate_cell_chunks(get_matrix(data, None))]).T
        samples = data.obs
    elif isinstance(data, Mapping) and {"expression", "genes"} <= set(data):
        expression, labels = data["expression"], get_column(pd.DataFrame(data["genes"]), column, "genes")
        values = convert_to_rows(expression, "expression")
        if len(values) != len(labels):
            raise InputError(f"expression has {len(values):,} rows, but genes has {len(labels):,}. Rows are genes.")
        headers = pd.RangeIndex(values.shape[1])
        if isinstance(expression, pd.DataFrame):
            headers = expression.columns
            if labels.index.is_unique and set(labels.index) == set(expression.index):
                labels = labels.loc[expression.index]
        samples = pd.DataFrame(index=headers)
    else:
        raise InputError("Pass an AnnData, or a mapping with 'expression' (genes x times) and 'genes' (a DataFrame).")
    try:
        design = infer_design(samples, None, None, False)
        if not design.is_ordered:  # no result depends on the order here, so the user's is kept
            design = design._replace(times=pd.factorize(design.times)[0].astype(float))
        layout = CourseLayout.from_design(design)
    except AmbiguousNamesError:  # no result depends on the times, so the columns are drawn in input order
        times, stages = np.arange(len(samples), dtype=float), [*map(str, samples.index)]
        layout = CourseLayout.from_design(Design(times, [""] * len(samples), stages=stages))
    axis = TimeAxis(layout.points, layout.unit)
    return ClusteredCourses(
        layout.average_replicates(values), _encode_clusters(labels, k), axis, detect_scaling(values)
    )


def _encode_clusters(labels: pd.Series, k: int | None) -> pd.Categorical:
    """Return `labels` as `k` categories. Numbers start at 0 if 0 occurs, else at 1. NaN and -1 are unclustered."""
    names = list(labels.cat.categories if labels.dtype == "category" else natsorted(labels.dropna().unique()))
    numbers = pd.to_numeric(pd.Series(names, dtype=object), errors="coerce")
    if is_numbered := bool((numbers % 1 == 0).all()):
        labels = pd.to_numeric(labels.astype(object))
        names = sorted({int(number) for number in numbers if number >= 0})
    if not 0 < len(names) <= MAX_CLUSTERS:
        raise InputError(f"The column holds {len(names):,} clusters, and a figure shows 1 to {MAX_CLUSTERS:,}.")
    if k is not None and (k := check_integer(k, "K", 1)) != len(names):
        if not len(names) < k <= MAX_CLUSTERS or not is_numbered or names[-1] >= min(names[0], 1) + k:
            raise InputError(f"K = {k} does not fit the {len(names)} clusters, {format_names(names)}. Leave K out.")
        names = list(range(min(names[0], 1), min(names[0], 1) + k))
    return pd.Categorical.from_codes(pd.Index(names).get_indexer(labels), names)
