"""Reader of a Matrix Market file and its gene and cell lists, as Cell Ranger, STARsolo, kallisto and GEO name them."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from anndata import AnnData
from pyarrow import csv
from scipy import sparse

from exprmix._core.identifiers import normalize_heading
from exprmix._core.memory import require_memory
from exprmix._core.messages import InputError, log_note
from exprmix._core.threads import map_in_threads
from exprmix.io.errors import build_corruption_error, prefix_errors
from exprmix.io.features import classify_declared_types
from exprmix.io.matrices.assembly import downcast_floats, select_gene_expression
from exprmix.io.options import ReadOptions
from exprmix.io.sources import open_bytes, read_prefix
from exprmix.io.tables.layout import LABEL_HEADING
from exprmix.io.tables.rows import NON_SPACE_SEPARATORS, SEPARATORS, is_numeric, open_text, read_text_rows, strip_cell

_COMPRESSION_SUFFIX = r"(\.(gz|bz2|xz|zst))?$"
MATRIX_NAME = re.compile(r"\.mtx(\.txt)?" + _COMPRESSION_SUFFIX, re.IGNORECASE)
_LIST_NAME = re.compile(r"\.(tsv|txt|csv)" + _COMPRESSION_SUFFIX, re.IGNORECASE)
# The words in a file's name that give its role, in order of preference.
_ROLES = {
    "genes": ("features", "genes", "feature", "gene", "genenames", "cols"),
    "cells": ("barcodes", "barcode", "cells", "cell", "rows"),
}
_ROLE_WORDS = {word for words in _ROLES.values() for word in words}
_STOP_WORDS = _ROLE_WORDS | {"matrix", "counts", "count", "all", "metadata", "names", "ids"}
# kallisto-bustools (x.genes.txt), alevin and Parse write cells as rows. Only a square matrix is ambiguous.
_CELLS_ARE_ROWS = re.compile(r"\.genes\.txt|_cols\.txt|all_genes\.csv")
_LIST_FIELD_COUNT = 4  # id, symbol and type, optionally after a row number
_ENSEMBL_ID = re.compile(r"ENS[A-Z]*[GT]\d{9}")
_USA_SUFFIXES = {"spliced": "", "unspliced": "-U", "ambiguous": "-A"}  # of a gene's columns in alevin-fry's USA mode
_CHUNK_BYTES = 1 << 22
_BANNER = re.compile(rb"(?:\xef\xbb\xbf)?%%?matrixmarket\s+matrix\s+(coordinate|array)\s+(\S+)\s+(\S+)")


class _Header(NamedTuple):
    fields: dict[str, str]  # of an entry, with their types
    is_symmetric: bool
    shape: tuple[int, int]
    entry_count: int
    line_count: int


def read_matrix_market(path: Path, options: ReadOptions) -> AnnData:
    """Return cells x genes from the matrix at `path` and the lists beside it, whose lengths give its orientation."""
    with prefix_errors(path.name), open_bytes(path) as stream:
        shape = _read_header(stream).shape
    gene_file, cell_file = _find_name_list(path, "genes"), _find_name_list(path, "cells")
    genes, cells = (_read_name_list(file, shape, options) for file in (gene_file, cell_file))
    if shape[1] == 3 * len(genes) and _is_usa_mode(path):  # the list names each gene once
        genes = np.concatenate([np.where(genes == "", "", genes + suffix) for suffix in _USA_SUFFIXES.values()])
    matches = {"rows": (len(genes), len(cells)) == shape, "columns": (len(cells), len(genes)) == shape}
    default_order = ("columns", "rows") if _CELLS_ARE_ROWS.search(gene_file.name) else ("rows", "columns")
    genes_in = next((axis for axis in ([options.genes_in] if options.genes_in else default_order) if matches[axis]), "")
    if not genes_in:
        fix = "Leave out --genes-in (genes_in=)" if any(matches.values()) else "They are damaged or from different runs"
        raise InputError(
            f"{path.name} declares {shape[0]:,} rows and {shape[1]:,} columns, but {gene_file.name} lists "
            f"{len(genes):,} genes and {cell_file.name} lists {len(cells):,} cells. {fix}."
        )
    with prefix_errors(path.name):
        matrix = _read_matrix(path)
    matrix = (matrix.T if genes_in == "rows" else matrix).tocsr()
    log_note(f"Using {path.name} (genes are {genes_in}) with {gene_file.name} and {cell_file.name}.")
    symbol_file = gene_file.with_name(gene_file.name.replace(".genes.txt", ".genes.names.txt"))  # kallisto-bustools
    symbols = _read_name_list(symbol_file, (), options) if symbol_file != gene_file and symbol_file.exists() else None
    if symbols is not None and len(symbols) == len(genes):
        genes[:, 1] = symbols[:, 0]
    obs, var = pd.DataFrame(index=pd.Index(cells[:, 0].tolist())), _add_genomes(_build_var(genes), options.genome)
    # Cell Ranger 2 writes a directory for each genome.
    genome = None if "genome" not in var and options.genome == path.parent.name else options.genome
    return _sum_usa_columns(select_gene_expression(AnnData(matrix, obs, var), genome))


def _split_words(path: Path, suffix: re.Pattern[str]) -> list[str]:
    name = suffix.sub("", path.name).lower()
    return re.findall(r"[^\W_]+", re.sub(r"(barcodes|features|genes|matrix)$", r"_\1", name))


def _remove_stop_words(words: list[str]) -> list[str]:
    return [word for word in words if word not in _STOP_WORDS]


def _find_name_list(matrix: Path, role: str) -> Path:
    """Return the list of `role` ("genes" or "cells") whose name shares the longest prefix with that of `matrix`."""
    files = sorted(file for file in matrix.parent.iterdir() if not file.name.startswith("."))
    matrix_prefix = _remove_stop_words(_split_words(matrix, MATRIX_NAME))
    prefixes = [_remove_stop_words(_split_words(file, MATRIX_NAME)) for file in files if MATRIX_NAME.search(file.name)]
    matching, unpaired = [], []
    for file in files:
        words = _split_words(file, _LIST_NAME) if _LIST_NAME.search(file.name) else []
        if (role_word := next((word for word in reversed(words) if word in _ROLE_WORDS), "")) not in _ROLES[role]:
            continue
        prefix = _remove_stop_words(words)
        if prefix == matrix_prefix[: len(prefix)] and (prefix in ([], matrix_prefix) or prefix not in prefixes):
            matching.append((-len(prefix), _ROLES[role].index(role_word), len(file.name), file))
        elif prefix not in prefixes and not any(word.startswith("gsm") for word in prefix):
            unpaired.append(file)
    if matching:
        return min(matching)[-1]
    if len(unpaired) == 1 and role == "genes":  # a GEO series may have one gene list for all its samples
        return unpaired[0]
    expected = "features.tsv or genes.tsv" if role == "genes" else "barcodes.tsv"
    raise InputError(
        f"{matrix.name} has no list of {role} beside it. Put {expected}, gzipped or not, in the same directory, "
        "with the same prefix as the matrix."
    )


def _read_name_list(path: Path, shape: tuple[int, ...], options: ReadOptions) -> np.ndarray:
    """Return the leading fields (names x fields) of each non-empty line of `path`, padded with empty strings."""
    with prefix_errors(path.name), open_text(path, options.encoding) as text:
        # A name may hold a space, so spaces separate only R's quoted fields, or an Ensembl id from what follows.
        may_use_spaces = re.match(rb'"|ENS\w+(\.\d+)? ', read_prefix(path))
        rows = read_text_rows(text, SEPARATORS if may_use_spaces else NON_SPACE_SEPARATORS)
        fields = (strip_cell(cell) for row in rows for cell in [*row.cells, "", "", ""][:_LIST_FIELD_COUNT])
        names = np.fromiter(fields, object).reshape(-1, _LIST_FIELD_COUNT)
    names = names[names.astype(bool).any(axis=1)]
    # Lists written from R or pandas may have a header, and row numbers. pandas heads an unnamed column "0".
    if len(names) > 1 and len(names) - 1 in shape:
        is_pandas_header = names[0, 0] == "0" and len(names) not in shape
        names = names[bool(is_pandas_header or LABEL_HEADING.fullmatch(normalize_heading(names[0, 0]))) :]
    ends = (names[0, 0], names[-1, 0]) if len(names) and names[-1, 1] else None
    return names[:, ends in (("0", str(len(names) - 1)), ("1", str(len(names)))) :]


def _build_var(genes: np.ndarray) -> pd.DataFrame:
    """Return `var` from Cell Ranger's id, symbol and type. Other programs omit or swap these, or add statistics."""
    ids, second, third = genes.T[:3].tolist()
    types = next((column for column in (third, second) if "Gene Expression" in column), None)
    if types is None and any(classify_declared_types(pd.DataFrame({"type": third}))[0]):
        types = third
    names = [name or gene_id for name, gene_id in zip(second, ids, strict=True)]
    if second is types or 2 * len(set(names)) < len(set(ids)) or all(map(is_numeric, names)):
        names = ids
    elif all(map(_ENSEMBL_ID.match, names[:20])) and not all(map(_ENSEMBL_ID.match, ids[:20])):
        names, ids = ids, names
    return pd.DataFrame({"gene_ids": ids} | ({"feature_types": types} if types else {}), index=pd.Index(names))


def _add_genomes(var: pd.DataFrame, requested: str | None) -> pd.DataFrame:
    """Return `var` with a column "genome", if ids and names have Cell Ranger's padded prefixes: GRCh38_, mm10___."""
    pattern = rf"^({re.escape(requested or '')}(?<=.)|[^_]+)_"
    ids, names = (text.str.extract(pattern)[0].fillna("").to_numpy() for text in (var["gene_ids"], var.index))
    is_prefixed = any(ids) and all((ids == names) & (ids != "") | (classify_declared_types(var)[0] != ""))
    # NM_ and NR_ are not genomes, so a list without separate names needs the genome to be requested.
    return var.assign(genome=ids) if is_prefixed and (requested or any(var.index != var["gene_ids"])) else var


def _is_usa_mode(matrix: Path) -> bool:
    records = (directory / name for directory in matrix.parents[:2] for name in ("quant.json", "meta_info.json"))
    return any(re.search(rb'"usa_mode"\s*:\s*true', record.read_bytes()) for record in records if record.is_file())


def _sum_usa_columns(adata: AnnData) -> AnnData:
    """Sum each gene's three USA columns, grouped or interleaved, if every gene has them: HLA-A is a separate gene."""
    ids, indices = adata.var["gene_ids"].to_numpy(object), np.arange(adata.n_vars)
    for parts in (indices.reshape(3, -1), indices.reshape(-1, 3).T) if len(ids) and len(ids) % 3 == 0 else ():
        columns = dict(zip(_USA_SUFFIXES, parts, strict=True))
        if all((ids[columns[name]] == ids[parts[0]] + suffix).all() for name, suffix in _USA_SUFFIXES.items()):
            layers = {name: adata.X[:, part] for name, part in columns.items()}
            log_note("Summed each gene's spliced, unspliced and ambiguous counts. The three are kept as layers.")
            return AnnData(sum(layers.values()), adata.obs, adata.var.iloc[parts[0]], layers=layers)
    return adata


def _read_header(stream: BinaryIO) -> _Header:
    lines = iter(lambda: stream.readline(_CHUNK_BYTES), b"")
    if not (banner := _BANNER.match(next(lines, b"").lower())):
        raise build_corruption_error("it does not start with the Matrix Market line")
    storage, values, symmetry = (word.decode(errors="replace") for word in banner.groups())
    if not re.fullmatch("((unsigned-)?integer|real|double|pattern) (general|symmetric)", f"{values} {symmetry}"):
        raise InputError(f"it holds a {values}, {symmetry} matrix, which cannot be expression. Export the counts.")
    sizes = ((number, line.split()) for number, line in enumerate(lines, 2) if line.strip() and line[:1] != b"%")
    number, words = next(sizes, (0, []))
    if len(words) != 2 + (storage == "coordinate") or not all(word.isdigit() and len(word) < 19 for word in words):
        raise build_corruption_error("the line with the matrix's size is missing or malformed")
    rows, columns, entries = *map(int, words[:2]), int(words[-1])
    if (is_symmetric := symmetry == "symmetric") and rows != columns:
        raise build_corruption_error("it is declared symmetric, but its size is not square")
    fields = {"row": "int32", "column": "int32"} | ({} if values == "pattern" else {"value": "float64"})
    if storage == "array":
        fields, entries = {"value": "float64"}, rows * (rows + 1) // 2 if is_symmetric else rows * columns
    return _Header(fields, is_symmetric, (rows, columns), entries, number)


def _read_matrix(path: Path) -> sparse.spmatrix:
    with open_bytes(path) as stream:
        header, count = _read_header(stream), 0
        require_memory(20 * header.entry_count)
        parts = {name: [np.empty(0, np.float32 if name == "value" else np.int32)] for name in header.fields}
        chunks = _read_chunks(stream, header.line_count + 1)
        for entries in map_in_threads(lambda chunk: _parse_chunk(*chunk, header), chunks):
            for name, numbers in entries.items():
                parts[name].append(numbers)
            if (count := count + len(numbers)) > header.entry_count:
                raise build_corruption_error(f"it has more than the {header.entry_count:,} entries that it declares")
    if count < header.entry_count:
        raise build_corruption_error(f"it declares {header.entry_count:,} entries but has {count:,}")
    fields = {name: np.concatenate(parts.pop(name)) for name in header.fields}  # popping halves the peak memory
    values = fields["value"] if "value" in fields else np.ones(count, np.float32)
    if "row" in fields:
        matrix = sparse.coo_matrix((values, (fields["row"], fields["column"])), header.shape)
    elif header.is_symmetric:  # the lower triangle, by columns
        matrix = sparse.coo_matrix((values, np.triu_indices(header.shape[0])), header.shape)
        matrix.eliminate_zeros()
    else:
        matrix = sparse.coo_matrix(values.reshape(header.shape, order="F"))
    return matrix + matrix.T - sparse.diags(matrix.diagonal(), dtype=matrix.dtype) if header.is_symmetric else matrix


def _read_chunks(stream: BinaryIO, line_number: int) -> Iterator[tuple[bytes, int]]:
    """Yield chunks of whole lines, each with the number of its first line."""
    while chunk := stream.read(_CHUNK_BYTES) + stream.readline(_CHUNK_BYTES):
        yield chunk, line_number
        line_number += chunk.count(b"\n")


def _parse_chunk(chunk: bytes, first_line: int, header: _Header) -> dict[str, np.ndarray]:
    """Return the entries of `chunk` by field. Raise `InputError` with the first malformed line."""
    with suppress(ValueError):
        return _parse_entries(chunk.replace(b"\t", b" "), header)
    lines = [b" ".join(line.split()) for line in chunk.split(b"\n")]  # some programs align their columns
    with suppress(ValueError):
        return _parse_entries(b"\n".join(lines), header)

    def find_error(last: int) -> str:
        try:
            _parse_entries(b"\n".join(lines[: last + 1]), header)
        except ValueError as error:
            return str(error).rpartition(": ")[2]
        return ""

    index = bisect_left(range(len(lines)), True, key=lambda last: bool(find_error(last)))
    line, count, expected = lines[index][:60].decode(errors="replace"), len(lines[index].split()), len(header.fields)
    cause = find_error(index)[:80] if count == expected else f"it has {count} fields, not {expected}"
    raise build_corruption_error(f"line {first_line + index:,} is {line!r}: {cause}")


def _parse_entries(text: bytes, header: _Header) -> dict[str, np.ndarray]:
    """Parse with Arrow, because SciPy reads "1.2.3" as 1.2 and ignores a fourth field. Indices become 0-based."""
    table = csv.read_csv(
        pa.BufferReader(text + b"\n"),
        csv.ReadOptions(column_names=list(header.fields), use_threads=False, block_size=len(text) + 1),
        csv.ParseOptions(delimiter=" ", quote_char=False),
        csv.ConvertOptions(column_types=header.fields, null_values=[]),
        memory_pool=pa.system_memory_pool(),  # Arrow's own keeps what it frees
    )
    entries = {name: table[name].to_numpy() for name in header.fields}
    for name, size in zip(("row", "column"), header.shape, strict=True):
        if name in entries and not ((entries[name] >= 1) & (entries[name] <= size)).all():
            raise ValueError(f"its {name} is out of bounds, 1 to {size:,}")
    return {name: downcast_floats(values) if name == "value" else values - 1 for name, values in entries.items()}
