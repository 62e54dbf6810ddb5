"""Positions of spots or cells in the tissue."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from anndata import AnnData

from exprmix._core.identifiers import match_names
from exprmix._core.messages import InputError, log_note, log_warning, suppress_messages
from exprmix._core.validation import encode_groups, get_column
from exprmix.io.errors import report_as_corruption
from exprmix.io.tables.rows import NON_SPACE_SEPARATORS, detect_decimal_mark, open_text, parse_numbers, read_text_rows

# Space Ranger's table: with no header before version 2 (_list), and in Parquet for Visium HD.
_FILE_NAME = re.compile(r"(.*)tissue_positions(_list)?\.(csv(\.gz)?|parquet)")
_COLUMNS = ["barcode", "in_tissue", "array_row", "array_col", "pxl_row_in_fullres", "pxl_col_in_fullres"]
_AXES = (("x", "y"), ("x_centroid", "y_centroid"), ("center_x", "center_y"))
_FALSE_VALUE = re.compile(r"0(\.0*)?|f(alse)?|no", re.IGNORECASE)


def get_coordinates(adata: AnnData) -> np.ndarray | None:
    """Return cells x (x, y) from ``obsm["spatial"]`` or from columns of `obs`, or None if `adata` has neither."""
    tables = [np.asarray(adata.obsm[name]) for name in ("spatial", "X_spatial") if name in adata.obsm]
    for axes in _AXES:
        if all(name in adata.obs.columns and get_column(adata.obs, name, "obs").dtype.kind in "iuf" for name in axes):
            tables.append(np.column_stack([get_column(adata.obs, name, "obs").astype(float) for name in axes]))
    tables = [table[:, :2] for table in tables if table.ndim == 2 and table.shape[1] > 1 and table.dtype.kind in "iuf"]
    return next((table.astype(float) for table in tables if np.isfinite(table).all(1).any()), None)


def get_off_tissue_mask(obs: Any) -> np.ndarray:
    """Return, for each row of `obs` (which may be lazy), whether its "in_tissue" value is false or 0.

    A missing value, as in dissociated cells that were concatenated with a slide, does not mark a row.
    """
    if "in_tissue" not in obs.columns:
        return np.zeros(obs.shape[0], bool)
    codes, values = encode_groups(obs, "in_tissue")
    return np.isin(codes, [code for code, value in enumerate(values) if _FALSE_VALUE.fullmatch(value.strip())])


def add_spot_positions(adata: AnnData, matrix: Path) -> AnnData:
    """Add Space Ranger's positions from beside `matrix` to `adata`. They are optional, so a bad file only warns."""
    if "spatial" in adata.obsm or not (path := _find_positions_file(matrix)):
        return adata
    try:
        table = _read_positions_file(path)
        rows = match_names(adata.obs_names, table.index, "cells")
        if len(unmatched := adata.obs_names[rows < 0]):
            raise InputError(f"it lacks {len(unmatched):,} of the barcodes, such as {unmatched[0]}.")
    except InputError as error:
        log_warning(f"The spots have no positions, because {path.name} cannot be used: {error}")
        return adata
    adata.obsm["spatial"] = table[["pxl_col_in_fullres", "pxl_row_in_fullres"]].to_numpy(float)[rows]
    adata.obs["in_tissue"] = table["in_tissue"].to_numpy()[rows] > 0
    log_note(f"The spots' positions are from {path.name}.")
    return adata


def _find_positions_file(matrix: Path) -> Path | None:
    """Return the file with the longest prefix of the name of `matrix`: in GEO, many slides share a directory."""
    outs = matrix.parent.parent if matrix.parent.name.endswith("feature_bc_matrix") else matrix.parent
    files = [path for directory in (outs / "spatial", outs) for path in sorted(directory.glob("*tissue_positions*"))]
    matching = [
        path for path in files if (parts := _FILE_NAME.fullmatch(path.name)) and matrix.name.startswith(parts[1])
    ]
    return max(matching, key=lambda path: path.name.index("tissue_positions"), default=None)


@report_as_corruption()
def _read_positions_file(path: Path) -> pd.DataFrame:
    if path.suffix == ".parquet":
        return pd.read_parquet(path, columns=_COLUMNS).set_index("barcode")
    with suppress_messages(), open_text(path) as text:
        rows = [[cell.strip() for cell in row.cells] for row in read_text_rows(text, NON_SPACE_SEPARATORS)]
    has_header = bool(rows) and set(_COLUMNS) <= set(rows[0])
    table = pd.DataFrame(rows[has_header:], columns=rows[0] if has_header else _COLUMNS, dtype=object)
    columns = {name: pa.array(table[name], pa.string()) for name in _COLUMNS[1:]}
    numbers = {name: parse_numbers(cells, detect_decimal_mark(cells)) for name, cells in columns.items()}
    return pd.DataFrame(numbers, table["barcode"])
