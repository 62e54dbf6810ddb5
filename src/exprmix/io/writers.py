"""Atomic writers of result files: CSV that is safe to open in a spreadsheet, and h5ad."""

import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO

import h5py
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from anndata import AnnData, settings
from anndata.io import write_elem
from pyarrow import csv

from exprmix._core.messages import allow_duplicate_names
from exprmix.io.sources import Location

_FORMULA = r"^\s*[=@+-]."
_SIGNED_NUMBER = r"^[+-](\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
# Some spreadsheets split at semicolons and tabs too, which could start a cell with "=".
_NEEDS_QUOTES = r'[",;\t\r\n]'


class _ErrorCapturingFile:
    """A binary file that continues in memory after a failed write, since HDF5 crashes when it closes such a file."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.error: OSError | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def write(self, data: Any) -> int:
        remaining = memoryview(data).cast("B")
        while remaining:
            remaining = remaining[self._call_method("write", remaining) :]
        return len(data)

    def truncate(self, size: int) -> int:
        return self._call_method("truncate", size)

    def _call_method(self, method: str, argument: Any) -> int:
        position = self._file.tell()
        try:
            return getattr(self._file, method)(argument)
        except OSError as error:
            self.error = error.with_traceback(None)  # its frames point into HDF5's buffers
        self._file.seek(0)
        self._file = BytesIO(self._file.read())
        self._file.seek(position)
        return getattr(self._file, method)(argument)


@contextmanager
def _create_hdf5(path: Path) -> Iterator[h5py.File]:
    """Yield a new HDF5 file at `path`. A write error is raised after the file is closed."""
    with path.open("w+b", buffering=0) as on_disk:
        stream = _ErrorCapturingFile(on_disk)
        with h5py.File(stream, "w") as file:
            yield file
    if stream.error:
        raise stream.error


@contextmanager
def replace_atomically(path: Location) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block succeeds."""
    target = Path(path)
    temporary = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def write_csv(frame: pd.DataFrame, path: Location, index: bool = True) -> None:
    """Write UTF-8 CSV. Text that a spreadsheet would run as a formula gets a leading apostrophe.

    Parameters
    ----------
    frame
        The table. Numbers are written so that they read back exactly, and missing values as empty fields.
    path
        The output file.
    index
        Whether the index comes first, as a column for each of its levels.

    Writes
    ------
    The file at `path`, atomically.
    """
    levels = [frame.index.get_level_values(level) for level in range(frame.index.nlevels)] if index else []
    headings = ["" if level.name is None else level.name for level in levels] + list(frame.columns)
    header = _convert_to_arrow(pd.Index(list(map(str, headings)), dtype=object))
    columns = [_convert_to_arrow(column) for column in (*levels, *(column for _, column in frame.items()))]
    options = csv.WriteOptions(quoting_style=_select_quoting(columns), quoting_header=_select_quoting([header]))
    with replace_atomically(path) as temporary, temporary.open("wb") as file:
        csv.write_csv(pa.table(columns, header.to_pylist()), file, options)


def _convert_to_arrow(column: pd.Series | pd.Index) -> pa.Array:
    if column.dtype.kind in "iuf":
        return pa.array(column, from_pandas=True)
    text = pa.array(column.astype("string"), pa.string(), from_pandas=True)
    formula = pc.and_not(pc.match_substring_regex(text, _FORMULA), pc.match_substring_regex(text, _SIGNED_NUMBER))
    return pc.if_else(formula, pc.utf8_replace_slice(text, 0, 0, "'"), text)


def _select_quoting(columns: list[pa.Array]) -> str:
    """Return "none", which suits cut, grep and awk, unless any of `columns` needs quotes: Arrow quotes all or none."""
    texts = (column for column in columns if column.type == pa.string())
    return "needed" if any(pc.any(pc.match_substring_regex(text, _NEEDS_QUOTES)).as_py() for text in texts) else "none"


def write_h5ad(adata: AnnData, path: Location) -> None:
    """Write an h5ad that old and new versions of anndata can read.

    Parameters
    ----------
    adata
        It is not modified. In the file, a slash in a column's name becomes an underscore.
    path
        The output file.

    Writes
    ------
    The file at `path`, atomically.
    """
    # pandas 3 holds text as nullable strings, which anndata cannot read before 0.11.
    with allow_duplicate_names(), settings.override(allow_write_nullable_strings=False):
        slots = {slot: dict(getattr(adata, slot)) for slot in ("obsm", "varm", "obsp", "varp", "uns")}
        layers = {name: layer for name, layer in adata.layers.items() if name is not None}
        raw = adata.raw and {"X": adata.raw.X, "var": adata.raw.var, "varm": dict(adata.raw.varm)}
        storable = AnnData(
            adata.X, layers=layers, **_convert_for_hdf5(dict(slots, obs=adata.obs, var=adata.var, raw=raw))
        )
        with replace_atomically(path) as temporary, _create_hdf5(temporary) as file:
            write_elem(file, "/", storable)
            if raw is None:
                file.pop("raw", None)  # older versions cannot read the null that stands for it


def _convert_for_hdf5(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _convert_for_hdf5(item) for name, item in value.items()}
    if not isinstance(value, pd.DataFrame):
        return value
    columns: dict[str, Any] = {}
    for heading, column in value.items():
        name = _escape_hdf5_name(heading)
        while name in columns or name == "_index":
            name += "_"
        columns[name] = _convert_column(column)
    index_name = None if value.index.name is None else _escape_hdf5_name(value.index.name)
    return pd.DataFrame(columns, _convert_labels(value.index).rename(None if index_name in columns else index_name))


def _escape_hdf5_name(heading: object) -> str:
    """Return `heading` as an HDF5 name, which cannot hold a slash, be empty or be a single dot."""
    return re.sub(r"/|\0|^\.?$", "_", str(heading))


def _convert_labels(labels: pd.Index) -> pd.Index:
    return labels.astype(str).astype(object) if labels.dtype.kind == "O" else labels


def _convert_column(column: pd.Series) -> Any:
    """Return a numeric `column` unchanged, and any other as strings: as a categorical if some are missing."""
    if column.dtype.kind in "biufc":
        return column.array
    if column.dtype != "category":
        if not column.hasnans:
            return column.astype(str).to_numpy(object)
        column = column.astype("string").astype("category")
    return pd.Categorical.from_codes(
        column.cat.codes, _convert_labels(column.cat.categories), ordered=column.cat.ordered
    )
