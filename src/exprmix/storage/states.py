"""The stored result of `tl.states` and `tl.project`, and its conversion to a model without cells."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Annotated, Any

import numpy as np
import pandas as pd
from anndata import AnnData

from exprmix import __version__
from exprmix._core.identifiers import get_gene_identifiers, match_names
from exprmix._core.messages import InputError, allow_duplicate_names, suppress_messages
from exprmix._core.validation import encode_groups, get_column
from exprmix.backends.parameters import ModelParameters
from exprmix.mapping.reference import Exemplars
from exprmix.states.clusters import StateKinds
from exprmix.states.result import CellWeights, ClusterResult, StateModel
from exprmix.stats.qvalues import select_significant
from exprmix.storage.schema import Field, ResultSchema, collect_fields

FORMAT = 1
type _Table = pd.DataFrame | None
_PARAMS_KEYS = "n_states|n_restarts|counts|layer|batch_key|labels_key|rng"
_MARKER_COLUMNS = "state|gene|symbol|log2_fold_change|standard_error|[pq]value|expression|share_(in|out)side"


@dataclass
class FitRecord:
    """The provenance and diagnostics of a fit. A projection has the first three, `summary` and `exemplars`."""

    params: Annotated[Mapping[str, Any], Field("uns", "params", legacy_keys=_PARAMS_KEYS)] = field(default_factory=dict)
    notes: Annotated[list[str], Field("uns", "notes")] = field(default_factory=list)
    findings: Annotated[list[str], Field("uns", "findings")] = field(default_factory=list)  # the notes on the fit
    trace: Annotated[_Table, Field("uns", "trace", legacy_keys="objective|log_likelihood")] = None
    converged: Annotated[bool | None, Field("uns", "converged")] = None
    epoch_count: Annotated[int | None, Field("uns", "passes")] = None
    stability: Annotated[_Table, Field("uns", "stability", legacy_keys="(profile|weight)_correlation|redundant")] = None
    k_curve: Annotated[_Table, Field("uns", "k_curve", legacy_keys="k|supported|held_out|reproducibility|score")] = None
    summary: Annotated[_Table, Field("uns", "summary", legacy_keys="title|kind|family|share|stability")] = None
    exemplars: Annotated[_Table, Field("uns", "exemplars", legacy_keys=r"weight_\d+|label|total")] = None
    markers: Annotated[_Table, Field("uns", "markers", legacy_keys=_MARKER_COLUMNS)] = None
    markers_params: Annotated[dict | None, Field("uns", "markers_params", legacy_keys="fold_change|n_cells")] = None
    version: Annotated[str | None, Field("uns", "version")] = None


def _decode_names(names: Iterable[object]) -> list[str]:
    return [*map(str, names)]


def _decode_transposed(matrix: Any) -> np.ndarray:
    return np.asarray(matrix, np.float64).T


def _is_legacy_dominant(stored: Mapping[str, Any]) -> bool:
    labels, expected = stored["dominant"], np.array(stored["names"], str)[stored["weights"].argmax(1)]
    return (labels.isna() | (labels.astype(str) == expected)).all()


_LegacyField = partial(Field, is_legacy=lambda _: True)  # a slot that results without checksums have too
_FIELDS = {
    "dominant": Field("obs", "{column}", is_legacy=_is_legacy_dominant),
    "totals": _LegacyField("obs", "{column}_depth", partial(np.asarray, dtype=float)),
    "deviance": _LegacyField("obs", "{column}_misfit"),
    "poor_fit": _LegacyField("obs", "{column}_poor_fit"),
    "empty": Field("obs", "{column}_empty"),
    "weights": _LegacyField("obsm", "{key}", np.asarray),
    "lower": _LegacyField("obsm", "{key}_lower", default=None),
    "upper": _LegacyField("obsm", "{key}_upper", default=None),
    "clusters": Field("obs", "{column}_cluster", default=None),
    "embedding": Field("obsm", "X_{key}"),
    "profiles": _LegacyField("varm", "{key}", _decode_transposed, np.transpose),
    "is_fitted": _LegacyField("var", "{key}_fitted"),
    "inverse_dispersion": _LegacyField("var", "{key}_inverse_dispersion", partial(np.asarray, dtype=float)),
    "batch_factors": _LegacyField("varm", "{key}_batch_factors", _decode_transposed, np.transpose),
    "format": Field("uns", "format", is_signature=True),
    "names": Field("uns", "names", _decode_names, is_signature=True),
    "deviance_limit": Field("uns", "misfit_limit", float),
    "count_ceiling": Field("uns", "ceiling", float, default=np.inf),
    "variance_factor": Field("uns", "variance_factor", float, default=1.0),
    **collect_fields(FitRecord),
    "batches": Field("uns", "batches", _decode_names, default=[]),
    "batch_key": Field("uns", "batch_key", str, default=""),
    "poisson_held_out": Field("uns", "poisson_held_out"),  # only legacy results have it
}
CELL_COLUMN_SUFFIXES = tuple(item.name.removeprefix("{column}") for item in _FIELDS.values() if item.table == "obs")


def get_schema(key: str) -> ResultSchema:
    return ResultSchema("states", _FIELDS, key, "state" if key == "states" else key)


def require_supported_format(version: int) -> None:
    if version > FORMAT:
        raise InputError(f"The model has format {version}, but this exprmix reads up to {FORMAT}. Upgrade exprmix.")


@dataclass(frozen=True)
class NamedStates:
    """A model with the names of its states, genes and batches, by which it is matched to other data."""

    states: StateModel
    names: list[str]
    genes: pd.DataFrame  # indexed by name, with any ids and symbols
    batches: list[str]  # empty without a batch key
    batch_key: str

    def select_batches(self, batches: list[str]) -> tuple[StateModel, np.ndarray]:
        """Return the model with one row of factors for each of `batches`, and a mask of the new ones, which get 1."""
        rows, model = pd.Index(self.batches, dtype=object).get_indexer(batches or [""]), self.states.model
        factors = np.where(rows[:, None] < 0, 1.0, model.batch_factors[rows])
        return replace(self.states, model=replace(model, batch_factors=factors)), rows < 0


def _build_categorical(codes: np.ndarray, names: Iterable[object]) -> pd.Categorical:
    return pd.Categorical.from_codes(codes, pd.Index(_decode_names(names), dtype=object))


def build_exemplar_table(codes: np.ndarray, names: list[str], weights: np.ndarray, totals: np.ndarray) -> pd.DataFrame:
    """Return the weights, label and total count of a few cells of each label. `codes` index `names`; -1 is no label."""
    exemplars = Exemplars.from_cells(codes, weights, totals)
    table = pd.DataFrame(exemplars.weights).add_prefix("weight_").rename(index=str)
    return table.assign(label=_build_categorical(exemplars.labels, names), total=exemplars.totals)


def write_states(
    adata: AnnData,
    key: str,
    named: NamedStates,
    record: FitRecord,
    cells: CellWeights | None = None,
    clustering: ClusterResult | None = None,
) -> None:
    """Store a fit under `key`. A projection has no `clustering`, and a model has no `cells` either."""
    states, model = named.states, named.states.model
    values = vars(record) | {"format": FORMAT, "names": named.names, "profiles": model.profiles}
    values |= {"is_fitted": np.isin(np.arange(adata.n_vars), states.fitted_genes)}
    values |= {"inverse_dispersion": model.inverse_dispersion, "deviance_limit": states.deviance_limit}
    values |= {"count_ceiling": states.count_ceiling, "variance_factor": states.variance_factor}
    if named.batches:
        values |= {"batches": named.batches, "batch_key": named.batch_key, "batch_factors": model.batch_factors}
    if cells is not None:
        values["lower"], values["upper"] = cells.intervals or (None, None)
        values |= {"weights": cells.weights, "dominant": _build_categorical(cells.dominant, named.names)}
        values |= {
            "totals": cells.totals,
            "deviance": cells.deviance,
            "poor_fit": cells.poor_fit,
            "empty": cells.is_empty,
        }
    if clustering is not None:
        clusters = _build_categorical(clustering.clusters, range(clustering.clusters.max() + 1))
        values |= {"clusters": clusters, "embedding": clustering.embedding}
    get_schema(key).write_fields(adata, values)


class StoredStates:
    """A reader of the fit, projection or model under `key`."""

    def __init__(self, adata: AnnData, key: str = "states") -> None:
        if not isinstance(adata, AnnData):
            raise InputError(f"There are no states in a {type(adata).__name__}. Pass the AnnData of exprmix.tl.states.")
        if not adata.n_obs and not self.is_stored(adata, key) and self.is_stored(adata, "states"):
            key = "states"  # the key in every model, whatever the key of its fit was
        self._adata, self.schema = adata, get_schema(key)
        self.schema.require_stored(adata, "states")
        self._read_field = partial(self.schema.read_field, adata)
        require_supported_format(self._read_field("format"))
        self.label_column = self.schema.slots["dominant"].name
        self.names: list[str] = self._read_field("names")
        self.batch_key: str = self._read_field("batch_key")
        self.record = self.schema.read_dataclass(adata, FitRecord)

    @staticmethod
    def is_stored(adata: object, key: str) -> bool:
        return isinstance(adata, AnnData) and get_schema(key).is_stored(adata)

    @cached_property
    def named_states(self) -> NamedStates:
        profiles, batches = self._read_field("profiles"), self._read_field("batches")
        factors = self._read_field("batch_factors") if batches else np.ones((1, self._adata.n_vars))
        inverse_dispersion = self._read_field("inverse_dispersion")
        fitted_genes = np.flatnonzero(self._read_field("is_fitted"))
        is_valid = (len(profiles), len(factors)) == (len(self.names), len(batches) or 1)
        is_valid &= all((np.isfinite(matrix) & (matrix >= 0)).all() for matrix in (profiles, factors))
        if not (is_valid and (inverse_dispersion > 0).all()):
            raise InputError("The stored states are damaged. Fit them again.")
        if not profiles[:, fitted_genes].any(1).all():
            raise InputError("None of the genes that the states were fitted on is left. Use the AnnData as fitted.")
        scalars = map(self._read_field, ("deviance_limit", "count_ceiling", "variance_factor"))
        states = StateModel(ModelParameters(profiles, 1 / inverse_dispersion, factors), fitted_genes, *scalars)
        return NamedStates(states, self.names, get_gene_identifiers(self._adata.var), batches, self.batch_key)

    @property
    def profiles(self) -> np.ndarray:
        """States x genes."""
        return self.named_states.states.model.profiles

    @cached_property
    def weights(self) -> np.ndarray:
        """Cells x states."""
        return self._read_field("weights")

    @property
    def weight_tables(self) -> dict[str, np.ndarray]:
        """The weights and any bounds of their intervals, keyed by the suffix of their slot."""
        tables = {"": self.weights, "_lower": self._read_field("lower"), "_upper": self._read_field("upper")}
        return {suffix: table for suffix, table in tables.items() if table is not None}

    @cached_property
    def dominant(self) -> np.ndarray:
        """The index of each cell's dominant state; -1 for a cell without usable counts."""
        return np.where(self._read_field("dominant").isna(), -1, self.weights.argmax(1))

    @property
    def clusters(self) -> pd.Series | None:
        """Each cell's cluster; None for a projection."""
        return self._read_field("clusters")

    @property
    def redundant(self) -> np.ndarray:
        """A mask of the states that held-out cells do not support."""
        table = self.record.stability
        return np.zeros(len(self.names), bool) if table is None else table["redundant"].to_numpy(bool)

    @property
    def exemplars(self) -> tuple[Exemplars, list[str]]:
        """The exemplar cells and the names of their labels. In a model without exemplars, each state is a label."""
        if (table := self.record.exemplars) is None:
            return Exemplars.from_pure_states(len(self.names)), self.names
        labels, totals = table["label"].cat.remove_unused_categories().cat, table["total"].to_numpy(float)
        weights = table.filter(like="weight_").to_numpy(float)
        return Exemplars(labels.codes.to_numpy(np.intp), weights, totals), [*labels.categories]

    @property
    def counts_layer(self) -> str | None:
        """The layer that was fitted. None for X, which may have been normalised since, unless `layer` named it."""
        layer = self.record.params.get("counts", "").removeprefix("layers/")
        return layer if layer in ("raw", *self._adata.layers) else self.record.params.get("layer")

    def get_cell_column(self, suffix: str) -> pd.Series:
        """Return the column of `obs` with `suffix`, which is one of CELL_COLUMNS."""
        return get_column(self._adata.obs, self.label_column + suffix, "obs")

    def find_distinctive_genes(self, each: int) -> list[np.ndarray]:
        """Return the indices of up to `each` genes per state: its top markers, or else those of highest contrast."""
        profiles, genes = self.profiles, self.named_states.genes.index
        others = (profiles.sum(0) - profiles) / max(len(profiles) - 1, 1)
        contrast = np.where(profiles.any(0), np.sqrt(profiles) * np.log((profiles + 1e-6) / (others + 1e-6)), -np.inf)
        ranked = np.argsort(-contrast, axis=1, kind="stable")[:, : min(each, np.count_nonzero(profiles.any(0)))]
        if self.record.markers is None:
            return list(ranked)
        top = select_significant(self.record.markers).groupby("state", observed=False).head(each)
        names = top["gene"].unique()
        with suppress_messages():
            indices = top["gene"].map(dict(zip(names, match_names(names, genes, "genes"), strict=True)))
        markers = [group[group >= 0].to_numpy(np.intp) for _, group in indices.groupby(top["state"], observed=False)]
        return [matched if len(matched) else fallback for matched, fallback in zip(markers, ranked, strict=True)]

    def to_model(self, labels_key: str | None = None) -> AnnData:
        """Return the states as an AnnData without cells, under the key "states", with the names that `obs` has now.

        The cell types are those of `labels_key`; by default the clusters or else the dominant states if the user has
        edited that column, and otherwise those of the fit.
        """
        adata, summary, exemplars, names = self._adata, self.record.summary, self.record.exemplars, self.names
        has_weights = self.schema.has_field(adata, "weights")
        if has_weights and self.schema.is_edited(adata, "dominant") and [*(labels := self._infer_names())] != names:
            codes, type_names = pd.factorize(labels)
            exemplars = self._sample_exemplars(codes[self.dominant], [*type_names])
            names = [*labels.where(~labels.duplicated(keep=False), labels + " (" + pd.Index(names) + ")")]
        if has_weights and self.schema.is_edited(adata, "clusters"):
            codes, type_names = encode_groups(adata.obs, self.schema.slots["clusters"].name)
            if ((codes := np.where(self.dominant < 0, -1, codes)) >= 0).any():
                exemplars = self._sample_exemplars(codes, [*type_names])
                summary = None if summary is None else self._rename_families(summary, codes, [*type_names])
        if labels_key:
            exemplars = self._sample_exemplars(*encode_groups(adata.obs, labels_key))
        if summary is not None:
            summary = summary.rename(index=dict(zip(self.names, names, strict=True)))
        with allow_duplicate_names():
            model = AnnData(var=self.named_states.genes.copy())
            record = FitRecord(summary=summary, exemplars=exemplars, version=__version__)
            write_states(model, "states", replace(self.named_states, names=names), record)
        return model

    def _sample_exemplars(self, codes: np.ndarray, names: list[str]) -> pd.DataFrame:
        codes = np.where(self.dominant < 0, -1, codes)
        return build_exemplar_table(codes, names, self.weights, self._read_field("totals"))

    def _infer_names(self) -> pd.Index:
        """Return each state's name in the column of dominant states; `names` if that column is no renaming of them."""
        codes, labels = encode_groups(self._adata.obs, self.label_column)
        states, codes = np.unique([self.weights.argmax(1)[codes >= 0], codes[codes >= 0]], axis=1)
        names, column = np.array(self.names, object), self._read_field("dominant")
        if len(set(states)) == len(states):
            names[states] = np.array(labels, object)[codes]
        # Renamed categories also name the states that dominate no cell.
        categories = pd.Categorical(column).categories.astype(str)
        is_in_order = len(categories) == len(names) and (categories[states] == names[states]).all()
        return categories if is_in_order and column.dtype == "category" else pd.Index(names)

    def _rename_families(self, summary: pd.DataFrame, clusters: np.ndarray, cluster_names: list[str]) -> pd.DataFrame:
        """Return `summary` with the name of each state's cluster where its family is a cluster's number."""
        indices = StateKinds.from_weights(self.weights, clusters, self._read_field("totals")).main_clusters
        families, renamed = summary["family"].astype(str), pd.Series(np.array(cluster_names)[indices], self.names)
        return summary.assign(family=families.mask(families.str.isdecimal(), renamed))
