"""Reader of an expression table from its rows: parses the body, separates the annotation and orients the matrix."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched, chain, islice
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from anndata import AnnData
from scipy import sparse

from exprmix._core.identifiers import normalize_heading
from exprmix._core.memory import require_memory
from exprmix._core.messages import InputError, format_names, format_option, log_note, log_warning
from exprmix.io.matrices.assembly import compact_matrix, make_unique_name
from exprmix.io.options import ReadOptions, select_choice
from exprmix.io.tables import layout as layouts
from exprmix.io.tables.layout import CELL_ANNOTATION_HEADING, SUMMARY_ROW, Layout, is_comment
from exprmix.io.tables.rows import FIELD_DELIMITER, NotANumberError, Row, detect_decimal_mark, parse_numbers, strip_cell

_HEAD_CELLS, _HEAD_ROWS = 100_000, 500  # from which the layout is inferred
_LOOKAHEAD_CELLS = 20_000_000
_CHUNK_CELLS = 200_000
_MIN_SPARSE_COLUMNS = 100
_MAX_LABELS = 1000  # sampled from each axis
_GENE_HEADING = re.compile(r".*(gene|transcript|feature|probe|orf|locus|protein|symbol|entrez|ensembl|idref).*")
_SAMPLE_HEADING = re.compile(r"(sample|patient|donor|subject)(s|id|name)?")
_CELL_ID = re.compile(
    r"(?<![A-Z])[ACGT]{12,}(?![A-Za-z])|^(GSM|[SED]RR)\d{5,}|^TCGA-\w\w-|(^|_)(?i:cell|spot)[_ -]?\d+$"
    # MERSCOPE, Xenium, CosMx, Visium HD
    r"|^\d{12,}$|^[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}$|^[a-p]{8}-\d+$|^c(_\d+){3}$|^s_\d+um_"
)
_GENE_ID = re.compile(
    r"^(ENS[A-Z]*[GT]\d{9,}|FBgn\d{7}|WBGene\d{8}|AT[1-5CM]G\d{5}|[NX][MR]_\d{6}|Y[A-P][LR]\d{3}[WC]"
    r"|ILMN_\d|\d+(_[a-z])?_at$|(?i:gene)[_ -]?\d+$)"
)
# Vertebrate gene families, followed by a member's number, and common markers. The group that matches names the family.
_COMMON_SYMBOL = re.compile(
    r"(ABC[A-G]|ADAM|ALDH|ANXA|AQP|ATP|BMP|CACNA|CASP|CC[LR]|CD[HK]?|CLDN|CLEC|COL|COX|CXC[LR]|CYP|DDX|EIF|FAM|FCGR|FGFR?"
    r"|FOX[A-P]|GABR[ABG]|GAD|GATA|GPR|GRI[AKN]|HOX[A-D]|HSP[AB]|HTR|IFIT|IGFBP|IL|IRF|ITG[AB]|KCN[A-Q]|KLF|KLR[A-K]|KRT"
    r"|LINC|MAPK|MMP|MS4A|MY[HL]|NDUF[ABS]|NOTCH|PAX|PDE|PSM[A-D]|RAB|RP[LS]|S100A|SERPIN[A-H]|SLC|SOX|STAT|TBX|TGFB|TLR"
    r"|TMEM|TNFR?SF|WNT|ZFP|ZNF)\d[A-Z\d]{0,5}|(HLA|MT)[-.][A-Z]+\d?|(A2M|ACTA2|ACTB|ALB|APOE|B2M|CST3|DCN|EGFR|EPCAM"
    r"|FOS|GAPDH|GFAP|GNLY|GZM[ABK]|HBB|JUN|LYZ|MALAT1|MBP|MKI67|NKG7|PDGFR[AB]|PECAM1|PPBP|PTPRC|PVALB|SST|VIM|VIP|VWF)",
    re.IGNORECASE,
)
_SYMBOL_SHAPE = re.compile(r"([A-Za-z]{2,8})(-?\d{1,3}[A-Za-z]{0,3}\d{0,2})?")


def read_table(rows: Iterator[Row], sample_name: str, options: ReadOptions) -> AnnData:
    """Return samples x genes from `rows`. `sample_name` is used if the table has one sample and does not name it."""
    head = _read_head(rows)
    width = len(head[-1].cells)
    # HTSeq's layout shows only in its last rows.
    lookahead = list(islice(rows, _LOOKAHEAD_CELLS // width)) if width < _MIN_SPARSE_COLUMNS else []
    tail, rows = (head + lookahead)[-20:], chain(head, lookahead, rows)
    if margin := min(next(index for index, cell in enumerate(row.cells) if cell.strip()) for row in head):
        head, tail = ([_remove_margin(row, margin) for row in part] for part in (head, tail))
        rows = (_remove_margin(row, margin) for row in rows)
    layout = layouts.infer_layout(head, tail, options.header)
    column_names = _name_data_columns(layout, head[layout.body_start].cells[0], sample_name, options.column)
    matrix, text_columns = _read_body(_iterate_data_rows(rows, head, layout), layout, column_names, options.decimal)
    if layout.declared_row_count not in (None, count := matrix.shape[0]):
        raise InputError(f"it declares {layout.declared_row_count:,} genes but has {count:,}. Is it cut short?")

    row_frame, column_frame = _build_row_frame(text_columns, count, layout), _build_column_frame(column_names, layout)
    is_summary = np.array([SUMMARY_ROW.fullmatch(label) is not None for label in row_frame.index.tolist()])
    is_summary[-1] |= row_frame.index[-1] == "" and _is_last_row_total(matrix, row_frame.iloc[-1])
    if is_summary.any():
        log_note(f"Left out summary rows: {format_names(name or '(unnamed)' for name in row_frame.index[is_summary])}.")
        matrix, row_frame = matrix[~is_summary], row_frame[~is_summary]
    if unnamed_count := (row_frame.index == "").sum():
        log_warning(f"{unnamed_count:,} row(s) have no name. They are kept, with an empty name.")
    if layout.dialect.name:
        log_note(f"Read as a {layout.dialect.name} table.")
    if layout.title_count:
        log_note(f"Skipped {layout.title_count} line(s) above the table.")
    corner = layout.header[layout.label_column] if layout.header and layout.label_column is not None else ""
    if has_genes_in_columns(row_frame.index, column_frame.index, [corner, *row_frame.columns], options):
        adata = _build_cells_by_genes(matrix, row_frame, column_frame, corner)
        return _identify_cosmx_cells(adata, corner) if layout.dialect.name == "CosMx" else adata
    if not options.genes_in and len(layout.data_columns) <= 3 <= row_frame.index.nunique() <= len(row_frame) / 3:
        raise InputError(
            "it looks like a long table, with each gene on many rows. Pivot it to one row for each gene and one column "
            f"for each sample. If it already is, pass {format_option('genes_in', 'rows')}."
        )
    transposed = matrix.T.tocsr() if sparse.issparse(matrix) else np.ascontiguousarray(matrix.T)
    return AnnData(transposed, obs=column_frame, var=row_frame)


def _read_head(rows: Iterator[Row]) -> list[Row]:
    head, cell_count, row_count = [], 0, 0
    for row in rows:
        head.append(row)
        if not is_comment(row):
            cell_count, row_count = cell_count + len(row.cells), row_count + 1
        if row_count >= _HEAD_ROWS or (cell_count > _HEAD_CELLS and row_count >= 40) or len(head) > 100_000:
            break
    if not head:
        raise InputError("the file is empty.")
    return head


def _remove_margin(row: Row, margin: int) -> Row:
    """Return `row` without its first `margin` cells, if they are empty. Otherwise its length is reported later."""
    *margin_cells, text = row.text.split(FIELD_DELIMITER, margin)
    return row if any(map(str.strip, margin_cells)) else Row(row.line, text)


def _name_data_columns(layout: Layout, first_label: str, sample_name: str, requested: str | None) -> list[str]:
    """Return the names of `layout.data_columns`, after reducing those in place to the `requested` one, if any."""
    header, columns = layout.header, layout.data_columns
    if is_star := header is None and first_label == "N_unmapped" and len(columns) == 3:
        names = ["unstranded", "forward", "reverse"]
    elif layout.dialect.value_heading or (header is None and len(columns) == 1):
        names = [sample_name]
    elif header is None:
        log_warning("The table has no header, so its columns are numbered. If it has one, pass --header (header=True).")
        names = [f"column_{number}" for number in range(1, len(columns) + 1)]
    else:
        names = [header[column] or f"column_{column + 1}" for column in columns]
        if unnamed := [column + 1 for column in columns if not header[column]]:
            log_warning(f"Columns with numbers but no heading are named by their position: {format_names(unnamed)}.")
    if is_star or requested is not None:
        selected = select_choice(names, requested, "column")
        layout.data_columns = [column for column, name in zip(columns, names, strict=True) if name == selected]
        return [sample_name if is_star else selected] * len(layout.data_columns)
    return names


def _iterate_data_rows(rows: Iterable[Row], head: list[Row], layout: Layout) -> Iterator[Row]:
    """Yield the rows of data, each with exactly `layout.width` cells. Comments and footnotes are skipped."""
    is_complete, last_line, width = not head[0].text.startswith("!Series"), head[layout.body_start].line, layout.width
    for row in islice(rows, layout.body_start, None):
        is_detached = row.line > last_line + 1 or FIELD_DELIMITER not in row.text
        if is_comment(row):
            is_complete |= row.text.startswith("!series_matrix_table_end")
        elif is_detached and len(row.first_cell.split()) > 2 and not any(map(str.strip, row.cells[1:])):
            log_note(f"Skipped the note on line {row.line:,}: {row.first_cell[:60]!r}.")
        else:
            last_line = row.line
            yield row if row.text.count(FIELD_DELIMITER) + 1 == width else _trim_row(row, width)
    if not is_complete:
        raise InputError("this GEO series matrix lacks its closing line, so it is cut short. Download it again.")


def _trim_row(row: Row, width: int) -> Row:
    if len(row.cells) < width or any(map(str.strip, row.cells[width:])):
        raise InputError(
            f"line {row.line:,} ({row.first_cell[:40]!r}) has {len(row.cells):,} fields where the table has "
            f"{width:,}. Complete or remove the line; if it is the last, the file may be cut short."
        )
    return Row(row.line, FIELD_DELIMITER.join(row.cells[:width]))


def _read_body(
    rows: Iterable[Row], layout: Layout, column_names: list[str], decimal: str | None
) -> tuple[Any, list[list[str]]]:
    """Return the matrix of `rows`, and their text columns: the labels, if there are any, and then the annotation."""
    parts, byte_count = [], 0
    indices = [column for column in (layout.label_column, *layout.annotation_columns) if column is not None]
    text_columns: list[list[str]] = [[] for _ in indices]
    for chunk in batched(rows, 1 + _CHUNK_CELLS // layout.width, strict=False):
        cells = pc.split_pattern(pa.array([row.text for row in chunk]), FIELD_DELIMITER).values
        part, decimal = _parse_chunk(cells, chunk, layout, column_names, decimal)
        parts.append(part)
        byte_count += part.data.nbytes * (2 if sparse.issparse(part) else 1)
        require_memory(2 * byte_count)  # to stack the parts, and to transpose them
        for texts, column in zip(text_columns, indices, strict=True):
            texts += map(strip_cell, cells[column :: layout.width].to_pylist())
    if not parts:
        raise InputError("it has no rows of data below its header.")
    if decimal == ",":
        log_note("Read commas as decimal marks.")
    if sum(part.shape[0] * (1 if sparse.issparse(part) else -1) for part in parts) > 0:  # most rows are sparse
        return sparse.vstack([compact_matrix(sparse.csr_matrix(part)) for part in parts], "csr"), text_columns
    return np.vstack([part.toarray() if sparse.issparse(part) else part for part in parts], dtype=float), text_columns


def _parse_chunk(
    cells: pa.Array, rows: Sequence[Row], layout: Layout, column_names: list[str], decimal: str | None
) -> tuple[Any, str | None]:
    """Return the data among the flattened `cells` of `rows`, sparse or dense, and the decimal mark once detected."""
    shape = len(rows), len(layout.data_columns)
    indices = np.add.outer(np.arange(0, len(cells), layout.width), layout.data_columns).ravel()
    # Most cells of a single-cell table are "0", which needs no parsing.
    filled = np.flatnonzero(pc.not_equal(cells, "0").to_numpy(zero_copy_only=False)[indices])
    texts = cells.take(indices[filled])
    try:
        values = parse_numbers(texts, decimal := decimal or detect_decimal_mark(texts))
    except NotANumberError as error:
        row, column = divmod(filled[error.index], shape[1])
        raise InputError(
            f"line {rows[row].line:,}, column {column_names[column]!r} holds {texts[error.index].as_py()[:40]!r} among "
            "numbers. Write a plain number there, or leave the cell empty if the value is missing."
        ) from None
    if shape[1] >= _MIN_SPARSE_COLUMNS and (nonzero := values != 0).sum() < len(indices) / 2:
        return compact_matrix(
            sparse.csr_matrix((values[nonzero], np.divmod(filled[nonzero], shape[1])), shape)
        ), decimal
    dense = np.zeros(len(indices))
    dense[filled] = values
    return dense.reshape(shape), decimal


def _build_row_frame(text_columns: list[list[str]], row_count: int, layout: Layout) -> pd.DataFrame:
    if layout.label_column is None:
        log_warning("The table has no column of names, so its rows are numbered and every column is read as data.")
        text_columns = [[f"row_{number}" for number in range(1, row_count + 1)], *text_columns]
    labels, *columns = text_columns
    if dates := list(filter(re.compile(r"\d{4}-\d\d-\d\d").fullmatch, labels)):
        log_warning(f"Some names are dates, as when a spreadsheet has changed SEPT2 or MARCH1: {format_names(dates)}.")
    header = layout.header or [""] * layout.width
    headings = [header[column] or f"column_{column + 1}" for column in layout.annotation_columns]
    frame = _build_frame(labels, headings, columns, "columns")
    ids = [index for index, name in enumerate(frame) if layouts.GENE_ID_HEADING.fullmatch(normalize_heading(name))]
    if ids and "gene_ids" not in frame:
        frame["gene_ids"] = columns[ids[0]]
    return frame


def _build_column_frame(names: list[str], layout: Layout) -> pd.DataFrame:
    headings = [strip_cell(row.cells[0]).lstrip("!") or f"line_{row.line}" for row in layout.sample_rows]
    padded = (row.cells + [""] * layout.width for row in layout.sample_rows)
    values = [[strip_cell(cells[column]) for column in layout.data_columns] for cells in padded]
    return _build_frame(names, headings, values, "rows")


def _build_frame(labels: list[str], headings: list[str], columns: list[list[str]], source_axis: str) -> pd.DataFrame:
    if headings:
        log_note(f"Kept as annotation, not data: the {source_axis} {format_names(headings)}.")
    frame = pd.DataFrame(index=pd.Index(labels))
    for heading, column in zip(headings, columns, strict=True):
        is_numbers = all(re.fullmatch(r"-?(0|[1-9]\d{0,14})(\.\d+)?", cell, re.ASCII) for cell in column)
        frame[make_unique_name(heading, frame)] = pd.to_numeric(column) if is_numbers else column
    return frame


def _is_last_row_total(matrix: Any, annotation: pd.Series) -> bool:
    if any(SUMMARY_ROW.fullmatch(str(cell)) for cell in annotation):
        return True
    last, total = (np.asarray(part.sum(axis=0)).ravel() for part in (matrix[-1:], matrix))
    return matrix.shape[0] > 2 and np.allclose(2 * last, total, rtol=1e-4)


def has_genes_in_columns(
    row_labels: pd.Index, column_labels: pd.Index, headings: Sequence[str], options: ReadOptions
) -> bool:
    """Return whether the genes are the columns. Raise `InputError` if the labels suggest so without establishing it.

    `headings` are those of the column of row labels and then of the annotation columns. Evidence that both axes show
    cancels out, as in a table of genes x knockouts, and leaves the default of genes in rows.
    """
    if options.genes_in:
        return options.genes_in == "columns"
    rows, columns = (list(labels[:: 1 + len(labels) // _MAX_LABELS]) for labels in (row_labels, column_labels))
    score = _score_gene_labels(columns) - _score_gene_labels(rows) + _score_headings(headings, rows, columns)
    if score <= 0:
        return False
    examples = f"the rows are {format_names(row_labels[:3])} and the columns are {format_names(column_labels[:3])}"
    if score == 1:
        raise InputError(
            f"its labels suggest that the genes are columns, but do not establish it: {examples}. "
            f"Pass {format_option('genes_in', 'columns')}, or {format_option('genes_in', 'rows')} if rows are genes."
        )
    log_note(f"Genes are taken to be columns, since {examples}. If not, pass {format_option('genes_in', 'rows')}.")
    return True


def _is_majority(pattern: re.Pattern[str], labels: list[str]) -> bool:
    return sum(pattern.search(label) is not None for label in labels) > 0.8 * len(labels)


def _score_gene_labels(labels: list[str]) -> int:
    """Return 3 for gene ids, 2 for common symbols, 1 for names shaped like symbols, -3 for cell or sample ids, or 0."""
    labels = [label for label in labels if not CELL_ANNOTATION_HEADING.fullmatch(normalize_heading(label))]
    if _is_majority(_GENE_ID, labels):
        return 3
    if _is_majority(_CELL_ID, labels):
        return -3
    # Cell types are named after the CD family, and a few cell lines have the names of other genes.
    families = [match[match.lastindex or 0].upper() for match in map(_COMMON_SYMBOL.fullmatch, labels) if match]
    if len(set(families)) >= 3 and len(families) >= 0.03 * len(labels):
        return 2
    # Samples are numbered from a few stems, and tissues are words without numbers. Symbols vary in both respects.
    shapes = [match for match in map(_SYMBOL_SHAPE.fullmatch, labels) if match]
    stems, numbered_stems = {match[1] for match in shapes}, {match[1] for match in shapes if match[2]}
    are_symbols = len(stems) > 0.4 * len(labels) >= 4 and len(numbered_stems) > max(2, 0.15 * len(labels))
    # G1 and G2 alone are more likely groups or phases.
    placeholder = re.compile(r"^[gG]\d+$" if len(labels) >= 10 else r"^g\d+$")
    return int(are_symbols or _is_majority(placeholder, labels))


def _score_headings(headings: Sequence[str], rows: list[str], columns: list[str]) -> int:
    """Return -1 if `headings` call the rows genes, 1 if they call them cells or samples, 2 if the rows agree, or 0.

    The first heading may describe the header row instead, so it cannot decide alone.
    """
    corner, *annotation = [*map(normalize_heading, headings), ""]
    if _GENE_HEADING.fullmatch(corner):
        return -1
    are_cells = any(layouts.CELL_HEADING.fullmatch(heading) for heading in (corner, *annotation))
    numeric_rows, numeric_columns = (_is_majority(re.compile(r"^-?\d"), labels) for labels in (rows, columns))
    if (are_cells or layouts.TIME_HEADING.fullmatch(corner)) and numeric_rows and not numeric_columns:
        return 2
    return int(are_cells or _SAMPLE_HEADING.fullmatch(corner) is not None)


def _build_cells_by_genes(matrix: Any, obs: pd.DataFrame, var: pd.DataFrame, corner: str) -> AnnData:
    """Return the table as it is oriented, with numeric columns such as fov or volume moved from `matrix` to `obs`."""
    keys = [normalize_heading(label) for label in var.index]
    # y and z are also fly genes.
    axes = {"x", "y", "z"} if "y" in keys and "x" in (*keys, normalize_heading(corner)) else set()
    is_annotation = np.array([key in axes or CELL_ANNOTATION_HEADING.fullmatch(key) is not None for key in keys])
    if not is_annotation.any():
        return AnnData(matrix, obs=obs, var=var)
    headings = list(var.index[is_annotation])
    log_note(f"Kept as annotation, not data: the columns {format_names(headings)}.")
    values = sparse.csc_matrix(matrix[:, is_annotation]).toarray().T
    columns = [pd.to_numeric(column, downcast="integer") for column in values]
    obs = obs.assign(**dict(zip(headings, columns, strict=True)))
    return AnnData(matrix[:, ~is_annotation], obs=obs, var=var[~is_annotation])


def _identify_cosmx_cells(adata: AnnData, corner: str) -> AnnData:
    """Name cells uniquely and drop cell 0: CosMx numbers each field of view's cells from 1, and its background 0."""
    if (numbers := pd.to_numeric(adata.obs_names.to_series(), errors="coerce")).notna().all():
        adata.obs[corner] = numbers.to_numpy()
    names = [name for name in adata.obs if normalize_heading(name) == "fov" or adata.obs[name].dtype.kind in "if"]
    headings = {normalize_heading(name): name for name in names}
    if not {"cellid", "fov"} <= set(headings):
        return adata
    cell_ids, fovs = adata.obs[headings["cellid"]], adata.obs[headings["fov"]]
    if corner in adata.obs:
        adata.obs_names = [f"{cell:.15g}_{fov}" for cell, fov in zip(cell_ids, fovs, strict=True)]
        log_note(f"Cells are named {corner}_fov, since each field of view numbers its own.")
    # Another program, with another spelling of the heading, may number all its cells from 0.
    is_background = (cell_ids == 0).to_numpy()
    if is_background.sum() > (0 if headings["cellid"] == "cell_ID" else 1):
        log_note(f"Left out {is_background.sum():,} row(s) with cell id 0, which count transcripts outside any cell.")
        return adata[~is_background].copy()
    return adata
