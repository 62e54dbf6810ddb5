"""The stored result of `tl.patterns`."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Annotated, Any

import numpy as np
import pandas as pd
from anndata import AnnData

from exprmix._core.identifiers import get_gene_symbols
from exprmix.storage.schema import Field, ResultSchema, collect_fields, drop_none

_LEGACY_STATUSES = ["clustered", "not selected", "no values", "too few values", "flat", "barely expressed"]


def build_cluster_names(k: int) -> list[str]:
    return [str(number + 1) for number in range(k)]


def _is_legacy_courses(stored: Mapping[str, Any]) -> bool:
    return stored["courses"].shape[1:] == (len(stored["points"]),)


def _is_mask_of_courses(mask: pd.Series, stored: Mapping[str, Any]) -> bool:
    return _is_legacy_courses(stored) and np.array_equal(mask, pd.notna(np.asarray(stored["courses"])).any(axis=1))


def _is_legacy_clusters(stored: Mapping[str, Any]) -> bool:
    labels, names = stored["clusters"], build_cluster_names(stored["params"]["k"])
    is_valid = labels.dtype == "category" and labels.dropna().isin(names).all()
    return is_valid and _is_mask_of_courses(labels.notna(), stored)


def _is_legacy_scores(stored: Mapping[str, Any]) -> bool:
    is_valid = (scores := stored["scores"]).dtype.kind == "f" and scores.dropna().between(-1, 1).all()
    return is_valid and _is_mask_of_courses(scores.notna(), stored)


def _is_legacy_status(stored: Mapping[str, Any]) -> bool:
    status = stored["status"]
    return status.isin(_LEGACY_STATUSES).all() and _is_mask_of_courses(status == "clustered", stored)


def _create_dict_field(name: str, cls: Any, *table_columns: str, is_signature: bool = False) -> Field:
    """Return the field that stores the dataclass `cls` in uns as a dictionary, keyed by its attributes' names."""
    keys = [item.name for item in fields(cls)]
    return Field(
        "uns",
        name,
        decode=lambda stored: cls(**{key: stored[key] for key in keys if key in stored}),
        encode=lambda value: drop_none(vars(value)),
        is_signature=is_signature,
        legacy_keys="|".join([*keys, *table_columns]),
    )


@dataclass(frozen=True)
class PatternParams:
    """The options of `tl.patterns`, with `k`, `method` and `scale` resolved."""

    k: int
    method: str
    scale: str
    min_count: float
    groupby: str | None = None
    layer: str | None = None
    time_key: str | None = None
    objective: str | None = None
    temp: float | None = None
    cool: float | None = None
    iterations: int | None = None
    rng: int | None = None
    fdr: float = 1.0


@dataclass(frozen=True)
class AnnealingRecord:
    mode: str
    objective: str
    start_energy: float
    final_energy: float
    trace: pd.DataFrame
    temp: float | None = None  # these three are the schedule of the textbook mode
    cool: float | None = None
    iterations: int | None = None


@dataclass(frozen=True)
class PatternStatistics:
    """The tests and levels behind the clusters. A result of version 0.1.0 has none."""

    qvalues: Annotated[np.ndarray, Field("var", "{column}_qvalue", np.asarray)]
    interaction_qvalues: Annotated[np.ndarray, Field("var", "{column}_interaction_qvalue", np.asarray)]
    memberships: Annotated[np.ndarray, Field("varm", "{key}_membership", np.asarray)]  # genes x clusters
    levels: Annotated[np.ndarray, Field("varm", "{key}_levels", np.asarray)]  # genes x points
    sample_levels: Annotated[np.ndarray, Field("varm", "{key}_samples", np.asarray)]  # genes x samples
    samples: Annotated[pd.DataFrame, Field("uns", "samples", legacy_keys="point|pc1|pc2|suspect")]
    summary: Annotated[
        pd.DataFrame, Field("uns", "summary", legacy_keys="genes|peak|recurrence|share_differing|differs")
    ]
    test: Annotated[str, Field("uns", "test")]  # its description; empty if there was no test


@dataclass(frozen=True, kw_only=True)
class PatternResult:
    """A gene that was not clustered has no cluster, score or course. Courses are scaled over all conditions at once."""

    symbols: pd.Index
    clusters: Annotated[pd.Categorical, Field("var", "{column}", pd.Categorical, is_legacy=_is_legacy_clusters)]
    scores: Annotated[np.ndarray, Field("var", "{column}_score", np.asarray, is_legacy=_is_legacy_scores)]
    status: Annotated[pd.Categorical, Field("var", "{column}_status", pd.Categorical, is_legacy=_is_legacy_status)]
    courses: Annotated[np.ndarray, Field("varm", "{key}", np.asarray, is_legacy=_is_legacy_courses)]  # genes x points
    params: Annotated[PatternParams, _create_dict_field("params", PatternParams, is_signature=True)]
    points: Annotated[
        pd.DataFrame, Field("uns", "points", is_signature=True, legacy_keys="condition|time|stage|replicates|shared")
    ]
    unit: Annotated[str, Field("uns", "unit", is_signature=True)]
    centroids: Annotated[np.ndarray, Field("uns", "centroids", np.asarray, is_signature=True)]  # K x points
    notes: Annotated[list[str], Field("uns", "notes", list, is_signature=True)]
    k_curve: Annotated[pd.DataFrame | None, Field("uns", "k_curve", legacy_keys="k|unexplained|sharpness|held_out")] = (
        None
    )
    annealing: Annotated[
        AnnealingRecord | None, _create_dict_field("annealing", AnnealingRecord, "iteration", "temperature", "energy")
    ] = None
    statistics: PatternStatistics | None = None

    @staticmethod
    def get_schema(key: str = "patterns") -> ResultSchema:
        return ResultSchema("patterns", _FIELDS, key, "pattern" if key == "patterns" else key)

    @classmethod
    def list_columns(cls, key: str = "patterns") -> list[str]:
        """Return the names of the result's columns of `var`. That of the clusters is first."""
        return [slot.name for slot in cls.get_schema(key).slots.values() if slot.table == "var"]

    @classmethod
    def is_stored(cls, adata: AnnData, key: str) -> bool:
        return cls.get_schema(key).is_stored(adata)

    @classmethod
    def read(cls, adata: AnnData, key: str = "patterns") -> PatternResult:
        (schema := cls.get_schema(key)).require_stored(adata, "patterns")
        has_statistics = all(schema.has_field(adata, name) for name in collect_fields(PatternStatistics))
        statistics = schema.read_dataclass(adata, PatternStatistics) if has_statistics else None
        result = schema.read_dataclass(adata, cls, symbols=get_gene_symbols(adata.var))
        # Subsetting an AnnData drops unused categories. They are restored, unless the user has renamed the clusters.
        clusters, names = result.clusters, build_cluster_names(result.params.k)
        clusters = clusters.set_categories(names) if clusters.categories.isin(names).all() else clusters
        return replace(result, clusters=clusters, statistics=statistics)

    def write(self, adata: AnnData, key: str = "patterns") -> None:
        values = vars(self) | vars(self.statistics) | {"column": self.list_columns(key)[0]}
        self.get_schema(key).write_fields(adata, {name: values[name] for name in _FIELDS})


_FIELDS = {
    "column": Field("uns", "column", is_signature=True),
    **collect_fields(PatternResult),
    **collect_fields(PatternStatistics),
}
