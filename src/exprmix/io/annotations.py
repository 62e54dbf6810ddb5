"""Readers of annotation files: sample sheets, cell tables, gene lists and gene sets."""

import re
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from anndata import AnnData
from natsort import natsorted

from exprmix._core.identifiers import is_missing, match_names, normalize_heading
from exprmix._core.messages import InputError, capture_messages, format_names, log_note, log_warning
from exprmix.io.errors import prefix_errors
from exprmix.io.sources import Location, resolve_local_path
from exprmix.io.tables import rows as table_rows
from exprmix.io.tables.layout import LABEL_HEADING
from exprmix.io.tables.rows import FIELD_DELIMITER, NotANumberError, Row, has_match, open_text, strip_cell


def read_sample_sheet(path: Location, *, sheet: str | None = None) -> pd.DataFrame:
    """Read a table of samples or of cells.

    Parameters
    ----------
    path
        Delimited text or a spreadsheet, with a header.
    sheet
        The sheet to read, in a workbook with several.

    Returns
    -------
    The table as strings. Every column stays a column, and an empty cell is the empty string.
    """
    with prefix_errors(path), ExitStack() as cleanup:
        if table_rows.is_workbook(local_path := resolve_local_path(path, cleanup)):
            rows = table_rows.read_workbook_rows(local_path, sheet)
        else:
            rows = table_rows.read_text_rows(cleanup.enter_context(open_text(local_path)), _list_separators(local_path))
        unfenced = (row for row in rows if not row.text.startswith("```"))  # as pasted from Markdown
        return _build_sheet([Row(row.line, FIELD_DELIMITER.join(map(strip_cell, row.cells))) for row in unfenced])


def _list_separators(path: Path) -> tuple[str, ...]:
    """Return the candidates. Labels such as "B cell" hold spaces, so those need a space or quote in the first line."""
    with open_text(path) as lines:
        may_use_spaces = {" ", '"'} & set(next(lines, "")) and not {".csv", ".tsv"} & set(path.suffixes)
    return table_rows.SEPARATORS if may_use_spaces else table_rows.NON_SPACE_SEPARATORS


def _count_title_rows(rows: list[Row]) -> int:
    """Return the number of `rows` above the header: titles, and merged cells that group the headings."""
    counts = [sum(map(bool, row.cells)) for row in rows]
    median = sorted(counts)[len(rows) // 2] if rows else 0
    for index, (row, below) in enumerate(pairwise(rows)):
        first, corner = row.cells[0], normalize_heading(below.cells[0])
        # A title fills one cell. So does R's header for two columns, which is one word directly above them.
        is_unlike_header = len(row.cells) > 1 or " " in first or "=" in first or below.line > row.line + 1
        is_title = (
            counts[index] == 1 and first and (median > 2 or first[0] == "#" or (median == 2 and is_unlike_header))
        )
        if not (is_title or (counts[index] < counts[index + 1] and corner and LABEL_HEADING.fullmatch(corner))):
            return index
    return len(rows)


def _build_sheet(rows: list[Row]) -> pd.DataFrame:
    if len(rows := rows[_count_title_rows(rows) :]) < 2:
        raise InputError("it needs a header and at least one row below it.")
    header, body = rows[0].cells, rows[1:]
    if all(len(row.cells) == len(header) + 1 for row in body) and any(row.cells[-1] for row in body):
        header = ["", *header]  # R's write.table
    for row in body:
        if any(row.cells[len(header) :]):
            raise InputError(f"line {row.line:,} has {len(row.cells)} fields where the header has {len(header)}.")
    cells = [(row.cells + [""] * len(header))[: len(header)] for row in body]
    used = [column for column, name in enumerate(header) if name or any(row[column] for row in cells)]
    frame = pd.DataFrame(cells, columns=header, dtype=str).iloc[:, used]
    if frame.columns.has_duplicates:
        raise InputError(f"several columns are headed {format_names(frame.columns[frame.columns.duplicated()])}.")
    return frame.apply(_normalize_spelling)


def _normalize_spelling(labels: pd.Series) -> pd.Series:
    """Return `labels` with no-break spaces and decomposed accents respelled, where that spelling occurs too."""
    normalized = labels.str.replace("\u00a0", " ").str.normalize("NFC")
    return normalized.where(normalized.isin(labels), labels)


def add_cell_info(adata: AnnData, path: Location) -> None:
    """Add the columns of the table at `path` to `adata.obs`, matching its first column to the cell names."""
    with capture_messages() as notes:
        sheet = read_sample_sheet(path)
        names, table = sheet.iloc[:, 0], sheet.iloc[:, 1:]
        with prefix_errors(path):
            rows = match_names(adata.obs_names, names, "cells")
            if not (matched_count := (rows >= 0).sum()):
                raise InputError(
                    f"its first column names none of the cells. It has {format_names(names[:3])}, and the matrix has "
                    f"{format_names(adata.obs_names[:3])}."
                )
        if len(replaced := table.columns.intersection(adata.obs.columns)):
            log_warning(f"The table's annotation replaces the matrix's: {format_names(replaced)}.")
        for name, texts in table.items():
            if (numbers := _parse_numeric_column(texts)) is None:
                adata.obs[name] = _parse_labels(texts).take(rows, allow_fill=True)
            else:
                adata.obs[name] = _convert_integers(np.append(numbers, np.nan)[rows])
        log_note(f"Annotated {matched_count:,} of the {adata.n_obs:,} cells with {table.shape[1]:,} columns.")
    adata.uns["read"]["notes"] = [*adata.uns["read"]["notes"], *notes]


def _parse_numeric_column(texts: pd.Series) -> np.ndarray | None:
    """Return `texts` as floats, or None if they hold words, or ids that parsing would change: 007, or 1.1 and 1.10."""
    if has_match(cells := pa.array(texts.to_numpy(object), pa.string()), r"^[-+]?(0\d|\d{16,}$)"):
        return None
    try:
        numbers = table_rows.parse_numbers(
            cells, table_rows.detect_decimal_mark(cells) if has_match(cells, ",") else "."
        )
    except NotANumberError, InputError:
        return None
    is_nested = texts.str.fullmatch(r"\d+\.[1-9]\d?").to_numpy(bool)
    return None if texts[is_nested].nunique() > len(np.unique(numbers[is_nested])) else numbers


def _convert_integers(numbers: np.ndarray) -> Any:
    """Return `numbers` as integers if they all are, even beside NaN, so that cluster 3 is not labelled 3.0."""
    present = numbers[~np.isnan(numbers)]
    if not len(present) or not np.all((present == np.rint(present)) & (np.abs(present) < 1e15)):
        return numbers
    return numbers.astype(np.int64) if len(present) == len(numbers) else pd.array(numbers, "Int64")


def _parse_labels(texts: pd.Series) -> pd.Categorical:
    levels = natsorted(texts.unique())
    # Among labels, ND is a normal donor or diet, and a minus is the opposite of a plus.
    exempt = {"ND", "-"} if "+" in levels else {"ND"}
    missing = [level for level in levels if is_missing(level) and level not in exempt]
    if any(missing):
        log_note(f"In {texts.name!r}, {format_names(map(repr, filter(None, missing)))} is taken to mean missing.")
    return pd.Categorical(texts, levels).remove_categories(missing)


def read_gene_list(path: Location) -> list[str]:
    with prefix_errors(path), ExitStack() as cleanup, open_text(resolve_local_path(path, cleanup)) as lines:
        return [name for line in lines if not line.startswith("#") for name in re.findall(r'[^\s,;"]+', line)]


def read_gene_sets(path: Location) -> dict[str, list[str]]:
    """Read the sets of a GMT file.

    Parameters
    ----------
    path
        A file or URL whose lines hold a name, a description and then genes, separated by tabs.

    Returns
    -------
    Each set's genes, without repeats, by its name.
    """
    sets: dict[str, list[str]] = {}
    with prefix_errors(path), ExitStack() as cleanup, open_text(resolve_local_path(path, cleanup)) as lines:
        for number, line in enumerate(lines, 1):
            name, *fields = (strip_cell(cell).strip('"') for cell in line.split("\t"))
            if not any(fields) and (not name or name.startswith("#")):
                continue
            if not fields:
                raise InputError(f"line {number:,} is not a name, a description and genes, separated by tabs (GMT).")
            genes = list(dict.fromkeys(filter(None, fields[1:])))
            if sets.setdefault(name, genes) != genes:
                raise InputError(f"line {number:,} gives a second, different set called {name!r}. Rename one.")
        if not any(sets.values()):
            raise InputError("it holds no gene sets.")
    return sets
