"""Delimited text and spreadsheets as rows of string cells, and the parsing of those cells as numbers."""

import csv
import datetime
import io
import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache, partial
from itertools import chain, islice
from pathlib import Path
from xml.etree import ElementTree

import chardet
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetVisibleEnum

from exprmix._core.identifiers import MISSING
from exprmix._core.messages import InputError, format_option, log_note
from exprmix.io.errors import build_corruption_error
from exprmix.io.options import select_choice
from exprmix.io.sources import ZIP_SIGNATURE, open_bytes, read_prefix

FIELD_DELIMITER = "\x1f"  # ASCII's unit separator, which `str.strip` treats as whitespace
NON_SPACE_SEPARATORS = ("\t", ";", ",")
SEPARATORS = (*NON_SPACE_SEPARATORS, " ")
# A table has too few non-ASCII characters to distinguish more code pages than the commonest.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
_ENCODING_BYTES = 1 << 24
_CHUNK_CHARACTERS, _MAX_LINE_CHARACTERS = 1 << 20, 1 << 26
_QUOTED_NAME = re.compile(r'"([^"]*)"')
# A number that follows a space and has a decimal comma, or commas between its thousands.
_COMMA_NUMBER = re.compile(r"(?<= )[-+\u2212]?(\d*(\.\d{3})*,\d+([eE][-+]?\d+)?|\d{1,3}(,\d{3})+(\.\d+)?)(?!\S)")

_MAX_SHEET_CELLS, _MAX_UNZIPPED_BYTES = 50_000_000, 2_000_000_000
_FILLED_CELL = re.compile(rb' r="([A-Z]+)(\d+)"[^<>]*(?<!/)>\s*<(?!/)')  # a cell that is only styled has no content
_FORMULA_CELL = re.compile(
    rb"<(?:\w+:)?c(?P<attributes>\b[^<>]*)>\s*<(?:\w+:)?f\b[^<>]*?(?:/>|>[^<]*</[\w:]+>)"
    rb"\s*(?:<(?:\w+:)?v\b[^<>]*>(?P<value>[^<]*))?"
)

# Broader than `_PARSABLE`, so that a column of "12 mg" or "(3.5)" is an error, and not annotation.
_NUMERIC = re.compile(
    r"[-+\u2212(<>~$€£]{0,2} ?(?:\d[\d.,'\u2019 \u00a0\u202f]*|[.,]\d+)(?:e[-+]?\d+)?"
    r"(?:[-)%*]| \w{1,3})?|[-+]?inf(?:inity)?",
    re.IGNORECASE,
)
_PARSABLE = r"^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)$"
_OTHER_MARK = {".": ",", ",": "."}


@dataclass
class Row:
    """A row's line number and cells. The cells are stored as one string, which Arrow can split in bulk."""

    line: int
    text: str

    @cached_property
    def cells(self) -> list[str]:
        return self.text.split(FIELD_DELIMITER)

    @property
    def first_cell(self) -> str:
        return self.text.partition(FIELD_DELIMITER)[0]


def strip_cell(cell: str) -> str:
    return cell.replace("\0", "").strip()


@contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[io.TextIOWrapper]:
    """Yield the decompressed text of `path`, in `encoding` or else the detected one."""
    advice = f"save it as UTF-8, or pass {format_option('encoding')}."
    if encoding is None:
        with open_bytes(path) as stream:
            chunk = stream.read(_ENCODING_BYTES)
        encoding = chardet.detect(chunk, max_bytes=_ENCODING_BYTES, include_encodings=_ENCODINGS)["encoding"]
        if encoding is None:
            raise InputError("it is neither text nor a format that can be read. Export it as h5ad or CSV.")
        if encoding == "Windows-1252":
            log_note(f"Read {path.name} as Western European Windows text. If names look wrong, {advice}")
    with open_bytes(path) as stream:
        try:
            text = io.TextIOWrapper(stream, "utf-8" if encoding == "ascii" else encoding)
        except LookupError as error:
            raise InputError(f"there is no text encoding called {encoding!r}.") from error
        try:
            yield text
        except UnicodeError as error:
            raise InputError(f"it is not valid {text.encoding} text: {advice}") from error


def read_text_rows(text: io.TextIOWrapper, separators: Sequence[str]) -> Iterator[Row]:
    """Yield the non-empty rows of `text`, split at whichever of `separators` they use."""
    chunks = iter(lambda: _read_lines(text), [])
    first_chunk = next(chunks, [])
    separator = _detect_separator(first_chunk, separators)
    lines = enumerate(chain(first_chunk, chain.from_iterable(chunks)), 1)
    for number, line in lines:
        # `csv` can split any line, but is several times slower on those with at most a quoted name.
        quoted = _QUOTED_NAME.match(line)
        name, remainder = (quoted[1], line[quoted.end() :]) if quoted else ("", line)
        if '"' in remainder or (separator == " " and "  " in f" {line}"):
            line = FIELD_DELIMITER.join(_split_quoted_row(chain([(number, line)], lines), separator, number))
        else:
            line = name + remainder.replace(separator, FIELD_DELIMITER)
        if line.strip():
            yield Row(number, line)


def _read_lines(text: io.TextIOWrapper) -> list[str]:
    chunk, remainder = text.read(_CHUNK_CHARACTERS), text.readline(_MAX_LINE_CHARACTERS)
    if len(remainder) == _MAX_LINE_CHARACTERS:
        raise InputError(f"a line is longer than the limit of {_MAX_LINE_CHARACTERS:,} characters.")
    return (chunk + remainder).replace("\ufeff", "").removesuffix("\n").split("\n") if chunk else []


def _detect_separator(lines: list[str], separators: Sequence[str]) -> str:
    import clevercsv  # slow to import

    lines = [line for line in lines if line.strip() and line[0] not in "#!"]
    # The header holds no lists, such as featureCounts' exons, and the later lines are past any title.
    lines = lines[:20] + lines[20:][-30:]
    has_distinct_first_words = len({line.split()[0] for line in lines}) > 1
    lines = [re.sub(r'"[^"]*"|\0', "x", line) for line in lines]
    # The comma in `A1BG 8,26` is part of a number, but not under `gene,count` or among `Gene 1,26` and `Gene 2,31`.
    masked = [_COMMA_NUMBER.sub("0", line) for line in lines]
    has_other_commas = any(re.search(r",\S|^\S+, \S+$", line) for line in masked)
    if " " in separators and has_distinct_first_words and not has_other_commas:
        lines = masked
    # Without candidates, clevercsv takes the spaces of descriptions, or the commas of lists, for separators.
    frequent = [mark for mark in separators if mark != " " and 2 * sum(mark in line for line in lines) > len(lines)]
    candidates = ["\t"] if "\t" in frequent else frequent or list(separators)
    dialect = clevercsv.Detector().detect("\n".join(lines)[:20_000], delimiters=candidates, method="consistency")
    return (dialect and dialect.delimiter) or candidates[0]


def _split_quoted_row(lines: Iterator[tuple[int, str]], separator: str, number: int) -> list[str]:
    """Return the cells of the row that starts at line `number`. A quoted field may span several of `lines`."""
    reader = csv.reader((f"{line}\n" for _, line in lines), delimiter=separator, skipinitialspace=True)
    try:
        cells = next(reader)
        if reader.line_num > 1 and any("\n" in cell and cell.count(separator) >= len(cells) - 1 > 0 for cell in cells):
            raise csv.Error("a quotation mark is not closed, so it swallows the rows below")
    except csv.Error as error:
        raise InputError(f"line {number:,} cannot be split into fields: {error}. Check its quotation marks.") from error
    return cells


def is_workbook(path: Path) -> bool:
    if not (prefix := read_prefix(path)).startswith(ZIP_SIGNATURE):
        return prefix.startswith(b"\xd0\xcf\x11\xe0")  # xls
    with zipfile.ZipFile(path) as archive:
        return any(name.startswith("xl/") or name == "content.xml" for name in archive.namelist())


def read_workbook_rows(path: Path, sheet: str | None) -> Iterator[Row]:
    """Return the rows of `sheet` or, with None, of the only sheet that holds numbers. Visible sheets have priority."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > _MAX_UNZIPPED_BYTES:
                raise InputError(f"it unzips to over the limit of {_MAX_UNZIPPED_BYTES / 1e9:g} GB. Save it as CSV.")
    try:
        with path.open("rb") as file:  # given a path, calamine would infer the format from its suffix
            workbook = CalamineWorkbook.from_filelike(file)
        find_error = cache(partial(_find_sheet_error, path))
        load_sheet = lru_cache(1)(partial(workbook.get_sheet_by_name, load_merged_cells=False))
        names = workbook.sheet_names
        if sheet is None and len(names) > 1:
            visible = [item.name for item in workbook.sheets_metadata if item.visible == SheetVisibleEnum.Visible]
            tables = ([n for n in group if find_error(n) or _has_numbers(load_sheet(n))] for group in (visible, names))
            names = next(filter(None, tables), names)
        selected = select_choice(names, sheet, "sheet")
        if len(workbook.sheet_names) > 1:
            log_note(f"Using the sheet {selected!r}.")
        if message := find_error(selected):
            raise InputError(message)
        return _iterate_sheet_rows(load_sheet(selected))
    except (CalamineError, ElementTree.ParseError) as error:
        raise build_corruption_error(error) from error


def _has_numbers(sheet: CalamineSheet) -> bool:
    return sum(any(map(is_numeric, row.cells[1:])) for row in islice(_iterate_sheet_rows(sheet), 200)) >= 2


def _iterate_sheet_rows(sheet: CalamineSheet) -> Iterator[Row]:
    for line, values in enumerate(() if sheet.start is None else sheet.iter_rows(), 1):
        if (text := FIELD_DELIMITER.join(map(_format_cell, values))).strip():
            yield Row(line, text)


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return value.isoformat() if isinstance(value, datetime.date) else str(value)


def _find_sheet_error(path: Path, name: str) -> str | None:
    """Return why the xlsx sheet `name` cannot be read, if calamine would abort on it or read its formulas as empty."""
    if not zipfile.is_zipfile(path) or not zipfile.Path(path, "xl/workbook.xml").exists():
        return None
    with zipfile.ZipFile(path) as archive:
        book, links = (ElementTree.XML(archive.read(f"xl/{p}")) for p in ("workbook.xml", "_rels/workbook.xml.rels"))
        sheet = next(sheet for sheet in book.iterfind(".//{*}sheet") if sheet.get("name") == name)
        link = next(value for key, value in sheet.items() if key.endswith("}id"))
        target = next(item.attrib["Target"] for item in links if item.get("Id") == link)
        parts = {part.lower().replace("\\", "/"): part for part in archive.namelist()}
        xml = archive.read(parts["xl/" + target.lower().lstrip("/").removeprefix("xl/")])
    is_stale = any(item.get("fullCalcOnLoad") in ("1", "true") for item in book.iterfind("{*}calcPr"))
    return _find_size_error(xml) or _find_formula_error(xml, is_stale)


def _find_size_error(xml: bytes) -> str | None:
    """Return a message if the bounding rectangle of the values in `xml`, which calamine allocates, is too large."""
    columns, row_count = set(), 0
    for cell in _FILLED_CELL.finditer(xml):
        columns.add(cell[1])
        row_count = max(row_count, int(cell[2]))
    last = max(columns, key=lambda column: (len(column), column), default=b"")
    if row_count * sum((letter - 64) * 26**power for power, letter in enumerate(reversed(last))) <= _MAX_SHEET_CELLS:
        return None
    return (
        f"a sheet's values reach to cell {last.decode()}{row_count}, past the limit of {_MAX_SHEET_CELLS:,} cells. "
        "Delete stray cells, or save the table as CSV."
    )


def _find_formula_error(xml: bytes, is_stale: bool) -> str | None:
    """Return a message if formulas have no result (openpyxl), or 0 and a request to recalculate (XlsxWriter)."""
    cells = list(_FORMULA_CELL.finditer(xml)) if re.search(rb"f[ />]", xml) else []
    blank = [cell for cell in cells if cell["value"] is None or not (cell["value"] or b'"str"' in cell["attributes"])]
    if not blank and is_stale and all(cell["value"] == b"0" for cell in cells):
        blank = cells
    if not blank:
        return None
    address = re.search(rb' r="(\w+)"', blank[0]["attributes"])
    return (
        f"{len(blank):,} formulas{f', from cell {address[1].decode()} on,' if address else ''} were saved without "
        "their results. Open the file in a spreadsheet program, recalculate it, and save it again."
    )


def is_numeric(cell: str) -> bool:
    return cell.isdecimal() or _NUMERIC.fullmatch(cell.strip()) is not None


class NotANumberError(ValueError):
    def __init__(self, index: int) -> None:
        self.index = index


def parse_numbers(cells: pa.Array, decimal: str | None) -> np.ndarray:
    """Return `cells` as floats, allowing for missing values and grouped thousands. `decimal` defaults to a point."""
    decimal = decimal or "."

    def replace_decimal_mark(cells: pa.Array) -> pa.Array:  # with a decimal comma, a stray point must fail to parse
        return cells if decimal == "." else pc.replace_substring(pc.replace_substring(cells, ".", "_"), ",", ".")

    with suppress(pa.ArrowInvalid):
        return pc.cast(replace_decimal_mark(cells), pa.float64()).to_numpy(zero_copy_only=False)
    cells = pc.ascii_lower(pc.utf8_trim_whitespace(cells))
    cells = pc.replace_substring(pc.if_else(pc.is_in(cells, pa.array(MISSING)), None, cells), "\u2212", "-")
    group_mark = f"[{_OTHER_MARK[decimal]}'\u2019 \u00a0\u202f]"
    is_grouped = pc.match_substring_regex(cells, rf"^[-+]?[1-9]\d{{0,2}}({group_mark}\d{{3}})+([{decimal}]\d+)?$")
    cells = replace_decimal_mark(pc.if_else(is_grouped, pc.replace_substring_regex(cells, group_mark, ""), cells))
    try:
        return pc.cast(cells, pa.float64()).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        raise NotANumberError(pc.index(pc.match_substring_regex(cells, _PARSABLE), False).as_py()) from None


def detect_decimal_mark(cells: pa.Array) -> str | None:
    """Return "." or ",", or None if no number in `cells` has either. Raise `InputError` if it is ambiguous."""
    distinct = pc.utf8_trim_whitespace(pc.unique(cells))
    marked = distinct.filter(pc.match_substring_regex(distinct, r"^[^a-zA-Z]*[.,]\d"))
    if not len(marked):
        return None
    # "1,234" and "1.234" are ambiguous. In any other number, the last mark is the decimal one unless it repeats.
    is_ambiguous = pc.match_substring_regex(marked, r"^[-+\x{2212}]?[1-9]\d{0,2}[.,]\d{3}$")
    if unambiguous := marked.filter(pc.invert(is_ambiguous))[:1000].to_pylist():
        last_marks = [(cell, cell[max(cell.rfind("."), cell.rfind(","))]) for cell in unambiguous]
        votes = [_OTHER_MARK[mark] if cell.count(mark) > 1 else mark for cell, mark in last_marks]
        return max(".,", key=votes.count)
    # Points group thousands only beside small integers, and then no large number is ungrouped.
    has_small, has_large = (has_match(distinct, pattern) for pattern in (r"^[1-9]\d{0,2}$", r"^\d{4,}$"))
    if not has_match(marked, ",") and (has_large or not has_small):
        return "."
    raise InputError(
        f"the mark in {marked[0].as_py()!r} could be a decimal mark or could group thousands. "
        f"Name the decimal mark with {format_option('decimal', '.')}, or with a comma."
    )


def has_match(cells: pa.Array, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(cells, pattern)).as_py())
