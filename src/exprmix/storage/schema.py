"""The schema of a stored result, from which writing, reading, migration and the detection of edits follow.

A result never replaces a user's values. Each row of each written slot gets a checksum in obsm or varm[KEY_checksums],
which follows its cell or gene when the AnnData is subset, reordered or saved. uns[KEY_checksums] has a checksum for
each entry of uns[KEY], down to the columns of its tables. Legacy results, which lack checksums, are validated by the
`is_legacy` and `legacy_keys` of their fields.
"""

import dataclasses
import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from copy import copy, deepcopy
from dataclasses import MISSING, dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from exprmix._core.messages import InputError, allow_duplicate_names, format_names, log_note
from exprmix._core.validation import get_column

type Table = Literal["obs", "obsm", "var", "varm", "uns"]
type EntryPath = tuple[str, ...]  # the keys, and then any column, that lead to a value inside uns[KEY]


@dataclass(frozen=True)
class Field:
    """One stored value of a result."""

    table: Table
    name: str  # in "uns", a key of uns[KEY]; otherwise a template that may contain {key} or {column}
    decode: Callable[[Any], Any] = lambda value: value
    encode: Callable[[Any], Any] = lambda value: value
    default: Any = ...  # read in place of an absent value; an ellipsis marks a required field
    is_signature: bool = False  # uns[KEY] is a result of this kind only if it has this entry
    constant: str | None = None  # the value that such an entry always has
    legacy_keys: str | None = ""  # in "uns": a regex of its keys or columns before version 0.3; None if added later
    # Outside "uns": given all undecoded fields of a result without checksums, whether the job wrote this one.
    is_legacy: Callable[[Mapping[str, Any]], bool] = lambda _: False


def collect_fields(cls: Any) -> dict[str, Field]:
    """Return the `Field` in each `Annotated` attribute of the dataclass `cls`, with the attribute's default."""
    fields = {}
    for item in dataclasses.fields(cls):
        for field in getattr(item.type, "__metadata__", ()):
            default = item.default if item.default_factory is MISSING else item.default_factory()
            fields[item.name] = field if default is MISSING else replace(field, default=default)
    return fields


def drop_none(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


class Slot(NamedTuple):
    table: Table
    name: str

    def __str__(self) -> str:
        return f"{self.table}[{self.name!r}]"

    def is_in(self, adata: AnnData) -> bool:
        container = getattr(adata, self.table)
        return self.name in getattr(container, "columns", container)

    def read(self, adata: AnnData) -> Any:
        container = getattr(adata, self.table)
        return get_column(container, self.name, self.table) if self.table in ("obs", "var") else container[self.name]

    def write(self, adata: AnnData, value: Any) -> None:
        getattr(adata, self.table)[self.name] = value

    def remove(self, adata: AnnData) -> None:
        if self.is_in(adata):
            container = getattr(adata, self.table)  # a lazy table cannot delete a column, but its dataset can
            del (container.ds if hasattr(container, "to_memory") else container)[self.name]


class ResultSchema:
    """The `fields` that `tl.<job>` stores under `key`. `column` is the stem of their names in obs or var."""

    def __init__(self, job: str, fields: Mapping[str, Field], key: str, column: str = "") -> None:
        self.job, self.fields, self.key, self._uns_slot = job, fields, key, Slot("uns", key)
        self._entry_fields = {field.name: field for field in fields.values() if field.table == "uns"}
        self.slots = {
            name: Slot(field.table, field.name.format(key=key, column=column))
            for name, field in fields.items()
            if field.table != "uns"
        }

    def get_entries(self, adata: AnnData) -> Mapping[str, Any]:
        """Return uns[key], or an empty mapping if that is absent or is not a mapping."""
        return entries if isinstance(entries := adata.uns.get(self.key), Mapping) else {}

    def is_stored(self, adata: AnnData) -> bool:
        entries = self.get_entries(adata)
        return all(
            field.name in entries and (field.constant is None or str(entries[field.name]) == field.constant)
            for field in self.fields.values()
            if field.is_signature
        )

    def require_stored(self, adata: AnnData, noun: str) -> None:
        if not self.is_stored(adata):
            raise InputError(f"There are no {noun} under {self._uns_slot}. Run exprmix.tl.{self.job} first.")

    def has_field(self, adata: AnnData, name: str) -> bool:
        is_slot = name in self.slots
        return self.slots[name].is_in(adata) if is_slot else self.fields[name].name in self.get_entries(adata)

    def read_field(self, adata: AnnData, name: str) -> Any:
        """Return the decoded field `name`, or its default if it is absent. Without a default, raise `InputError`."""
        field = self.fields[name]
        if self.has_field(adata, name):
            return field.decode(self._read_undecoded(adata, name))
        if field.default is ...:
            location = self.slots.get(name, f"{self._uns_slot}[{field.name!r}]")
            raise InputError(f"There is no result in {location}. Run exprmix.tl.{self.job} first.")
        return copy(field.default)

    def read_dataclass[T](self, adata: AnnData, cls: type[T], **other_attributes: Any) -> T:
        return cls(**{name: self.read_field(adata, name) for name in collect_fields(cls)}, **other_attributes)

    def _read_undecoded(self, adata: AnnData, name: str) -> Any:
        return self.slots[name].read(adata) if name in self.slots else adata.uns[self.key][self.fields[name].name]

    def write_fields(self, adata: AnnData, values: Mapping[str, Any]) -> None:
        """Replace the whole result by `values`, keyed by field. Fields that are omitted or None are removed."""
        values = {name: field.constant for name, field in self.fields.items()} | dict(values)
        encoded = {name: self.fields[name].encode(value) for name, value in drop_none(values).items()}
        checksums: dict[Slot, dict[str, np.ndarray]] = defaultdict(dict)
        for name, slot in self.slots.items():
            if name in encoded:
                slot.write(adata, encoded.pop(name))
                checksums[self._get_checksum_slot(slot.table)][".".join(slot)] = _hash_rows(slot.read(adata))
            else:
                slot.remove(adata)
        for slot, columns in checksums.items():
            slot.write(adata, pd.DataFrame(columns, adata.obs_names if slot.table == "obsm" else adata.var_names))
        adata.uns[self.key] = {self.fields[name].name: value for name, value in encoded.items()}
        self._get_checksum_slot("uns").write(adata, " ".join(_hash_entries(adata.uns[self.key]).values()))

    def update_entries(self, adata: AnnData, **values: Any) -> None:
        """Add or replace fields of uns[key]. The user's edits of its other entries stay detectable."""
        updates = {self.fields[name].name: self.fields[name].encode(value) for name, value in values.items()}
        if (slot := self._get_checksum_slot("uns")).is_in(adata):
            obsolete = _hash_entries(self.get_entries(adata), updates).values()
            retained = [checksum for checksum in slot.read(adata).split() if checksum not in obsolete]
            slot.write(adata, " ".join([*retained, *_hash_entries(updates).values()]))
        adata.uns[self.key] = {**adata.uns[self.key], **updates}  # not in place: a view shares it with its parent

    def require_no_conflicts(self, adata: AnnData) -> None:
        """Raise `InputError` if `write_fields` would fail or replace a user's values. Call it before the analysis."""
        require_writable(adata)
        locations = [*map(str, conflicts := self._find_conflicts(adata))]
        if self._uns_slot in conflicts:  # it is last
            locations[-1:] = self._find_edited_entries(adata) or locations[-1:]
        _reject_conflicts(locations, ", or store the results under another name with key_added")

    def require_unedited_entries(self, adata: AnnData, *names: str) -> None:
        """Raise `InputError` if the user added or edited anything in the fields `names` of uns[key]."""
        _reject_conflicts(self._find_edited_entries(adata, [self.fields[name].name for name in names]), " first")

    def rename_conflicts(self, adata: AnnData) -> dict[Slot, str]:
        """Prefix "input_" to each slot with a user's values that the result would replace. Return the new names."""
        new_names = {}
        for slot in self._find_conflicts(adata):
            target = slot
            while target.is_in(adata):
                target = target._replace(name=f"input_{target.name}")
            target.write(adata, slot.read(adata))
            slot.remove(adata)
            log_note(f"The input's own {slot} is called {target.name!r} in the results.")
            new_names[slot] = target.name
        return new_names

    def is_edited(self, adata: AnnData, name: str) -> bool:
        """Return whether the slot of the field `name` exists and holds anything but what the job wrote."""
        if not (slot := self.slots[name]).is_in(adata):
            return False
        if (checksum_slot := self._get_checksum_slot(slot.table)).is_in(adata):
            checksums, column = checksum_slot.read(adata), ".".join(slot)
            return not (column in checksums.columns and np.array_equal(checksums[column], _hash_rows(slot.read(adata))))
        values = {name: self._read_undecoded(adata, name) for name in self.fields if self.has_field(adata, name)}
        with suppress(KeyError):  # a field that `is_legacy` compares with is absent
            return not (self.is_stored(adata) and self.fields[name].is_legacy(values))
        return True

    def _get_checksum_slot(self, table: str) -> Slot:
        return Slot("uns" if table == "uns" else "obsm" if table.startswith("obs") else "varm", f"{self.key}_checksums")

    def _find_conflicts(self, adata: AnnData) -> list[Slot]:
        """Return the slots that hold a user's values. If any checksum slot does, return only those."""
        if conflicts := [
            slot
            for slot in map(self._get_checksum_slot, ("obs", "var", "uns"))
            if slot.is_in(adata)
            and not (isinstance(slot.read(adata), str) if slot.table == "uns" else hasattr(slot.read(adata), "columns"))
        ]:
            return conflicts
        is_uns_edited = self.key in adata.uns and (not self.is_stored(adata) or self._find_edited_entries(adata))
        conflicts = [slot for name, slot in self.slots.items() if self.is_edited(adata, name)]
        return [*conflicts, self._uns_slot] if is_uns_edited else conflicts

    def _find_edited_entries(self, adata: AnnData, names: Collection[str] = ()) -> list[str]:
        """Return the locations of the user's additions and edits in uns[key], or only in its entries `names`."""
        checksums = _hash_entries(self.get_entries(adata), names)
        if (slot := self._get_checksum_slot("uns")).is_in(adata):
            recorded = set(str(slot.read(adata)).split())
            paths = [path for path, checksum in checksums.items() if checksum not in recorded]
        else:
            paths = [path for path in checksums if not self._is_legacy_path(path)]
        return [str(self._uns_slot) + "".join(f"[{name!r}]" for name in path) for path in paths]

    def _is_legacy_path(self, path: EntryPath) -> bool:
        pattern = field.legacy_keys if (field := self._entry_fields.get(path[0])) else None
        return pattern is not None and all(re.fullmatch(pattern, name) for name in path[1:])


def _reject_conflicts(locations: list[str], advice: str) -> None:
    if locations:
        raise InputError(
            f"The results would replace {format_names(locations)}, which this function did not write or which has been "
            f"changed since. Move or delete that{advice}."
        )


def _iterate_leaves(value: Any, path: EntryPath) -> Iterator[tuple[EntryPath, Any]]:
    """Yield the path and value of each leaf of nested mappings. A table's leaves are its index and its columns."""
    if hasattr(value, "to_memory"):  # a table of a lazy AnnData
        value = value.to_memory()
    if isinstance(value, pd.DataFrame | Mapping):
        yield path, value.index if isinstance(value, pd.DataFrame) else []
        for name, item in value.items():
            yield from _iterate_leaves(item, (*path, str(name)))
    else:
        yield path, value


def _hash_entries(entries: Mapping[str, Any], names: Collection[str] = ()) -> dict[EntryPath, str]:
    """Return a checksum of each leaf of `entries`, or only of its entries `names`. Saving as h5ad preserves it."""
    checksums = {}
    for name in (name for name in entries if not names or name in names):
        for path, value in _iterate_leaves(entries[name], (str(name),)):
            digest = hashlib.blake2b(repr(path).replace("/", "_").encode(), digest_size=6)  # as `write_h5ad` renames
            with suppress(TypeError, ValueError):  # ragged or unhashable values, which no job writes
                values = value if isinstance(value, pd.Series | pd.Index) else np.asarray(value).ravel()
                digest.update(_hash_rows(values))
            checksums[path] = digest.hexdigest()
    return checksums


def _hash_rows(values: Any) -> np.ndarray:
    """Return a uint16 checksum of each row of `values`, independent of the dtype in which a file stores them."""
    if values.ndim == 1 and values.dtype.kind not in "biuf":
        labels = pd.Categorical(values)
        hashes = np.append(pd.util.hash_array(labels.categories.astype(str).to_numpy(object)), np.uint64(0))
        return hashes[labels.codes].astype(np.uint16)
    hashes = np.zeros(values.shape[0], np.uint64)
    try:
        matrix = np.asarray(values, np.float32).reshape(len(hashes), -1 if values.size else 0)
    except TypeError, ValueError:  # a matrix that is not numeric, which no job writes
        return np.empty(0, np.uint16)
    for column in matrix.T:
        hashes = pd.util.hash_array(hashes + np.where(np.isnan(column), 1, column.view(np.uint32)))
    return hashes.astype(np.uint16)


def require_writable(adata: object) -> None:
    if not isinstance(adata, AnnData):
        raise InputError("Pass an AnnData, as exprmix.read gives it. For a bare matrix, use NBMixture or kmeans.")
    if adata.is_view and _is_on_disk(adata):
        raise InputError(
            "This is a view of an AnnData that is on disk, which cannot hold results. Load the part first, with "
            "anndata.read_h5ad(path, backed='r')[cells].to_memory()."
        )


def copy_anndata(adata: AnnData) -> AnnData:
    """Return a copy that shares any matrices on disk. `AnnData.copy` would load them, or close the caller's file."""
    if not _is_on_disk(adata):
        return adata.copy()

    def copy_matrix(matrix: Any) -> Any:
        return matrix.copy() if _is_in_memory(matrix) else matrix

    slots = {name: deepcopy(dict(getattr(adata, name))) for name in ("obsm", "varm", "obsp", "varp", "uns")}
    layers = {name: copy_matrix(layer) for name, layer in adata.layers.items() if name is not None}
    raw = adata.raw and {"X": copy_matrix(adata.raw.X), "var": adata.raw.var.copy()}
    matrix = copy_matrix(adata.X) if not adata.isbacked or "X" in adata.file else None
    with allow_duplicate_names():
        return AnnData(matrix, adata.obs.copy(), adata.var.copy(), layers=layers, raw=raw, **slots)


def _is_in_memory(matrix: Any) -> bool:
    return isinstance(matrix, np.ndarray) or sparse.issparse(matrix)


def _is_on_disk(adata: AnnData) -> bool:
    if adata.isbacked:
        return True
    parent = adata._adata_ref if adata.is_view else adata  # accessing a view's matrix would read it
    matrices = [parent.X, *parent.layers.values(), parent.raw and parent.raw.X]
    return not all(matrix is None or _is_in_memory(matrix) or hasattr(matrix, "dask") for matrix in matrices)
