"""Inference of a table's layout from its first rows: which cells are names, annotation and data."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from exprmix._core.identifiers import is_missing, normalize_heading
from exprmix._core.messages import InputError
from exprmix.io.tables.rows import Row, is_numeric, strip_cell


class Dialect(NamedTuple):
    """The table that one program writes. Headings are normalised, and separated by spaces."""

    name: str
    signature: str = ""  # the headings that identify it
    annotation: str = ""  # further headings that are not samples
    label_column: int | None = None  # the index of the column of gene names
    value_heading: str | None = None  # of the only column of counts, in a file that holds one sample


_DIALECTS = (
    Dialect("CDT", "gid gweight", "gorder", label_column=1),
    Dialect("CDT", "gid name", label_column=1),
    Dialect("PCL", "gweight", "gorder", label_column=0),
    Dialect("featureCounts", "geneid chr start end strand length"),
    Dialect("Salmon", "effectivelength numreads", "tpm", value_heading="numreads"),
    Dialect("kallisto", "efflength estcounts", "tpm", value_heading="estcounts"),
    Dialect("RSEM", "effectivelength expectedcount", "tpm fpkm isopct", value_heading="expectedcount"),
    Dialect("GDC", "unstranded strandedfirst strandedsecond", "tpmunstranded", value_heading="unstranded"),
    Dialect("StringTie", "reference coverage fpkm tpm", value_heading="tpm"),
    Dialect("DESeq2", "basemean lfcse", "stat"),
    *(Dialect("edgeR", f"logcpm pvalue {statistic}") for statistic in ("lr", "f")),
    *(Dialect("limma", f"aveexpr pvalue {statistics}") for statistics in ("t b", "f")),
    Dialect("CosMx", "fov cellid"),
    Dialect("Cufflinks", "trackingid classcode nearestrefid", "tssid coverage"),
    # Without a chromosome or strand, "start" and "end" may be time points.
    *(
        Dialect("", heading, "start end stop width position pos copies")
        for heading in ("chr", "chrom", "chromosome", "seqnames", "strand", "chromosomename")
    ),
    Dialect(""),  # any other table
)

# The heading of a column of names. IDS is a gene.
LABEL_HEADING = re.compile(
    r"(?!ids$)(ensembl|entrez|ncbi|hugo|hgnc|mgi|external|official|systematic|standard|refseq|affy)?"
    r"(genes?|transcripts?|features?|probe(set)?s?|y?orfs?|locus(link|tag)?|proteins?|targets?|tracking|clone|row|uniq)?"
    r"(ids?|idref|identifier|names?|shortname|symbols?|accession|stableid|number)?"
    r"|x|v1|uid|index|unnamed0|barcodes?|bcwells|cell(s|id|barcode|name)?|sample(s|id|name)?"
)
GENE_ID_HEADING = re.compile(r"(ensembl|entrez|ncbi)(gene)?(id)?|geneids?")
_TIME = r"(time(point)?s?|hours?|days?|minutes?)(s|sec|min|h|hr|hrs|hours|d|days)?"
TIME_HEADING = re.compile(rf"{_TIME}|t|zt|ct|tmin")
# Numeric columns that are not samples. Text columns are always annotation.
_ANNOTATION_HEADING = re.compile(
    r"(gene|transcript|exon|eff|effective|exonic)?(length|len|size)(bp|kb)?|(gene|tx|transcript)(start|end)(bp)?"
    r"|(start|end)position|gc(content|percent)|(percent|percentagegene)gc(content)?|description|(gene)?(bio)?type"
    r"|(entrez|ncbi|hgnc|locuslink|genes?|probe(set)?|transcript|feature|tax)+(ids?|number|name|symbol)?|symbol"
    r"|(cell|sample|row)?(id|index|number|name)|(cell|sample|row)ids"
    r"|basemean|aveexpr|logcpm|lfcse|fdr|\w*(log2?fc|foldchange|pval|pvalue|padj|qval|qvalue|conflo|confhi)\d*"
    r"|n(counts?|genes?|umis?|features?)(rna)?|totalcounts|percentm(t|ito)|batch"
    r"|(row|grand)?(total|sum|mean|average|median|stdev|variance)s?|cluster|module|notes?|comments?"
)
# Rows below the header that describe the samples, even if numeric.
_ANNOTATION_ROW = re.compile(rf"eweight|eorder|batch|cluster|replicate|group|condition|age|{_TIME}")
# Rows of totals, or of unassigned reads (HTSeq, STAR). These two match the name as written.
_HTSEQ_ROW = re.compile(r"(__)?(no_feature|ambiguous|too_low_aQual|not_aligned|alignment_not_unique)")
SUMMARY_ROW = re.compile(
    rf"{_HTSEQ_ROW.pattern}|N_(unmapped|multimapping|noFeature|ambiguous)|(?i:(grand )?totals?:?|sum|mean|average)"
)
# In a table of cells x genes: the heading of the cell ids, and of numeric columns that are not genes.
CELL_HEADING = re.compile(r"(cell|spot|entity)(s|ids?|index|name|label|number)?|(cell|spot)?barcodes?")
CELL_ANNOTATION_HEADING = re.compile(
    rf"{CELL_HEADING.pattern}|{_TIME}|(fov|fieldofview|slide|slice|section|region|roi|tile|plate|well|lane|run|sample"
    r"|donor|patient|mouse|animal|replicate|condition|group|celltype|label|class|leiden|louvain|(seurat)?clusters?)(id)?"
    r"|(cell|nucleus|nuclear)?(area|volume|perimeter)|width|height|aspectratio|intissue|array(row|col)|age|sex"
    r"|(center|centre|centroid|global|min|max|pos|coord|spatial)[xyz](local|global)?(px|um|mm)?|(umap|tsne)[12]"
    r"|[xyz](centroid|center|centre|pos|position|coord|location|(local|global|slide)?(px|um|mm))"
    r"|(transcript|controlprobe|controlcodeword)counts?|ngenesbycounts|pctcounts\w+"
)
_MARKUP = re.compile(r"![A-Za-z]+_|```")  # GEO's !Series_title and the like, or a Markdown fence


@dataclass
class Layout:
    header: list[str] | None  # one heading for each column
    width: int
    label_column: int | None  # the column that names the rows
    data_columns: list[int]
    annotation_columns: list[int]
    dialect: Dialect
    body_start: int = 0  # the index of the first row of data
    sample_rows: list[Row] = field(default_factory=list)  # rows next to the header that describe the columns
    title_count: int = 0
    declared_row_count: int | None = None


def is_comment(row: Row) -> bool:
    """Return whether `row` is a comment or markup. A gene may be called #N/A, but then it has numbers beside it."""
    if (first := row.first_cell.lstrip()).startswith("#"):
        return not is_missing(first) and not any(map(is_numeric, row.cells[1:]))
    return _MARKUP.match(first) is not None


def infer_layout(head: list[Row], tail: list[Row], has_header: bool | None) -> Layout:
    """Return the layout of a table, from its first and last rows. With None, `has_header` is inferred too."""
    if re.fullmatch(r"#1\.[23]", head[0].cells[0].strip()):
        return _read_gct_layout(head)
    rows = [row for row in head if not is_comment(row)]
    if not (numeric_rows := [row for row in rows if any(map(is_numeric, row.cells[1:]))]):
        raise _build_no_data_error(head, rows)
    lower_rows = numeric_rows[len(numeric_rows) // 2 :]  # below any titles
    attributes = _find_htseq_attributes(tail)
    columns = range(attributes.stop, _estimate_width(lower_rows))
    numeric_columns = [column for column in columns if _classify_column(lower_rows, column) == "numbers"]
    start = end = _find_first_row(head, numeric_columns or [1])
    if has_header is None:
        is_header = _is_text_header(head[start].cells, numeric_columns)
        has_header = is_header or (not attributes and _has_numeric_header(head[start:]))
    if has_header:
        name_patterns = {_mask_digits(name) for name in _get_column(lower_rows, 0) if name}
        end += 1
        while end < len(head) and _is_extra_header(head[end].cells, numeric_columns, name_patterns):
            end += 1
    if not (body := [row for row in head[end:] if not is_comment(row)]):
        raise _build_no_data_error(head, rows)
    width = _estimate_width(body)
    header_row = max(head[start:end], key=_rank_header_row, default=None)
    header = _align_header(header_row.cells, body, width) if header_row else None
    layout = _assign_columns(header, body, len(header) if header else width, attributes)
    layout.body_start, layout.title_count = end, sum(not is_comment(row) for row in head[:start])
    layout.sample_rows = [row for row in head[:start] if row.cells[0] == "!Sample_title"]  # GEO's
    layout.sample_rows += [row for row in head[start:end] if row is not header_row]
    return layout


def _read_gct_layout(head: list[Row]) -> Layout:
    """Return the layout that a GCT declares: genes, samples and, from version 1.3, the annotation counts of each."""
    sizes = [cell.strip() for cell in head[1].cells if cell.strip()] if len(head) > 2 else []
    if len(sizes) not in (2, 4) or not all(size.isdecimal() and len(size) < 19 for size in sizes):
        raise InputError("a GCT file needs the numbers of genes and samples on its second line, then a header.")
    genes, samples, gene_fields, sample_fields = [*map(int, sizes), 1, 0][:4]
    header = [strip_cell(cell) for cell in head[2].cells[: _count_fields(head[2].cells)]]
    first, start = 1 + gene_fields, 3 + sample_fields
    if len(header) - first != samples or start >= len(head):
        raise InputError(f"its second line declares {genes:,} genes and {samples:,} samples, which the table lacks.")
    # GTEx puts row numbers before the names.
    label = int(first > 1 and normalize_heading(header[1]) == "name" and _is_row_numbers(_get_column(head[start:], 0)))
    data, annotation = list(range(first, len(header))), [column for column in range(first) if column != label]
    return Layout(header, len(header), label, data, annotation, Dialect("GCT"), start, head[3:start], 0, genes)


def _build_no_data_error(head: list[Row], rows: list[Row]) -> InputError:
    if head[0].cells[0].startswith("!Series"):
        return InputError(
            "this GEO series matrix has no data rows, as is usual for sequencing. "
            "Download the counts from the supplementary files of the series instead."
        )
    if len(rows) <= 1:
        return InputError("it has no rows of data below its header.")
    return InputError(
        f"no columns of numbers were found; line {rows[-1].line:,} starts with {rows[-1].cells[0][:40]!r}. A table "
        "needs names in its first column and numbers in the others, separated by tabs, commas, semicolons or spaces "
        "(--separator names which)."
    )


def _find_htseq_attributes(tail: list[Row]) -> range:
    """Return the columns between HTSeq's ids and its counts, which only its summary rows leave empty."""
    summaries = [row.cells for row in tail if _HTSEQ_ROW.fullmatch(row.first_cell.strip())]
    starts = [next((index for index, cell in enumerate(cells) if index and cell.strip()), 1) for cells in summaries]
    return range(1, min(starts, default=1))


def _count_fields(cells: list[str]) -> int:
    """Return the number of `cells`, less trailing empty ones."""
    return next((end for end in range(len(cells), 0, -1) if cells[end - 1].strip()), 0)


def _estimate_width(rows: list[Row]) -> int:
    """Return the column count. Rows with more fields than the median are malformed, and are reported when read."""
    median = sorted(len(row.cells) for row in rows)[len(rows) // 2]
    return max(_count_fields(row.cells[:median]) for row in rows)


def _get_column(rows: Sequence[Row], column: int) -> list[str]:
    return [row.cells[column].strip() for row in rows if column < len(row.cells)]


def _classify_column(rows: list[Row], column: int) -> str:
    """Return "numbers", "text" or "empty"."""
    number_count, texts = 0, []
    for cell in (row.cells[column] for row in rows if column < len(row.cells)):
        if is_numeric(cell):
            number_count += 1
        elif not is_missing(cell):
            texts.append(cell)
        if column > 30 and number_count >= 3 and not texts:  # there may be too many columns to test every cell
            break
    # Numbers among many repeats of one word, such as "undetected", are a malformed sample, and not annotation.
    if len(texts) > number_count and (not number_count or len(set(texts)) > 1):
        return "text"
    return "numbers" if number_count else "empty"


def _find_first_row(head: list[Row], numeric_columns: list[int]) -> int:
    """Return the index of the first row that spans `numeric_columns`, which titles and export details do not."""
    last = numeric_columns[-1]
    for index, (row, below) in enumerate(zip(head, [*head[1:], None], strict=True)):
        cells = row.cells
        filled_count = sum(bool(cells[column].strip()) for column in numeric_columns if column < len(cells))
        is_r_header = _count_fields(cells) == last and all(cells[:last])  # one field short, over few samples
        has_data_below = below and not is_comment(below) and not _is_text_header(below.cells, numeric_columns)
        if is_comment(row):
            if cells[0].startswith("#") and has_data_below and _count_fields(cells) > last:
                return index  # a header written as a comment
        elif filled_count >= min(2, len(numeric_columns)) or (is_r_header and has_data_below):
            return index
    return 0


def _get_present_cells(cells: list[str], columns: list[int]) -> list[str]:
    return [cells[column].strip() for column in columns[:200] if column < len(cells) and not is_missing(cells[column])]


def _is_text_header(cells: list[str], numeric_columns: list[int]) -> bool:
    values = _get_present_cells(cells, numeric_columns)
    has_words = any(not is_numeric(value) or value[-1].isalpha() for value in values)  # "2 h" is a heading
    return has_words or not values or _is_label_heading(cells[0])


def _is_extra_header(cells: list[str], numeric_columns: list[int], name_patterns: set[str]) -> bool:
    """Return whether a row below the first header row also describes the columns: groups, units, times or weights."""
    corner, values = normalize_heading(cells[0]), _get_present_cells(cells, numeric_columns)
    if _ANNOTATION_ROW.fullmatch(corner) or (len(corner) > 2 and LABEL_HEADING.fullmatch(corner)):
        return True
    if _mask_digits(cells[0]) in name_patterns and any(map(str.isdigit, corner)):
        return False
    return bool(name_patterns and not cells[0].strip()) or (len(values) > 1 and not any(map(is_numeric, values)))


def _is_label_heading(cell: str) -> bool:
    return any(pattern.fullmatch(normalize_heading(cell)) for pattern in (LABEL_HEADING, CELL_HEADING, TIME_HEADING))


def _rank_header_row(row: Row) -> tuple[bool, bool, int]:
    """Return a sort key that is highest for the header row that names the columns."""
    corner = normalize_heading(row.cells[0]) or normalize_heading("".join(row.cells[1:2]))  # it may be in column 2
    distinct_count = len({cell.strip() for cell in row.cells[1:]} - {""})
    has_label_heading = bool(corner and LABEL_HEADING.fullmatch(corner)) and distinct_count > 1
    return corner not in ("aid", "eweight", "eorder"), has_label_heading, distinct_count


def _mask_digits(name: str) -> str:
    return re.sub(r"\d+", "0", name.strip())


def _has_numeric_header(rows: list[Row]) -> bool:
    """Return whether the numbers in `rows[0]` are times, not a gene's values. Raise `InputError` if it is ambiguous."""
    cells = rows[0].cells[: _count_fields(rows[0].cells)]
    if rows[1:] and len(rows[1].cells) - len(rows[0].cells) == _count_fields(rows[1].cells) - len(cells) == 1:
        return True  # R omits the corner
    is_like_gene_names = _mask_digits(cells[0]) in map(_mask_digits, _get_column(rows[1:], 0))
    if is_like_gene_names or len(cells) <= 2 or SUMMARY_ROW.fullmatch(cells[0]):
        return False
    if all(re.fullmatch(r"\d+([.,]\d{1,2})?", cell.strip()) for cell in cells[1:]):
        times = [float(cell.replace(",", ".")) for cell in cells[1:]]
        below = [cell for row in rows[1:20] for cell in row.cells[1:50] if is_numeric(cell)]
        has_fractions = sum(not cell.strip().isdecimal() for cell in below) > len(below) / 2
        if (times == sorted(times) and len(set(times)) >= 5) or (has_fractions and all(map(float.is_integer, times))):
            return len(set(times)) > 1
    raise InputError(
        f"line {rows[0].line:,} ({cells[0]}, {cells[1]}, {cells[2]}, ...) could be a header or the first gene. "
        "Say which with --header or --no-header (header=True or False in Python)."
    )


def _align_header(cells: list[str], body: list[Row], width: int) -> list[str]:
    """Return the header `cells` as one heading for each column of `body`."""
    header = [strip_cell(cell) for cell in cells[: _count_fields(cells)]]
    is_shorter = len(cells) < len(body[0].cells)
    first, second = [*header, "", ""][:2]
    is_like_second = _mask_digits(first) == _mask_digits(second) or len(first) == len(second)
    starts_with_sample = is_like_second and not _is_label_heading(first)
    has_names_last = _classify_column(body, 0) == "numbers" and _classify_column(body, width - 1) == "text"
    # R's write.table has no heading for the column of names. A spreadsheet then pads the header at its end.
    if len(header) == width - 1 and (is_shorter or (starts_with_sample and not has_names_last)):
        return ["", *header]
    if len(header) == width and is_shorter and starts_with_sample:
        return ["", *header]  # its last column is empty
    if is_shorter and len(header) < width:
        raise InputError(
            f"its header has {len(header):,} fields but line {body[0].line:,} has {width:,}. "
            "Look for a missing heading, or for commas that are both separators and decimal marks."
        )
    return header + [""] * (width - len(header))


def _assign_columns(header: list[str] | None, body: list[Row], width: int, attributes: range) -> Layout:
    """Return a layout in which each column holds the labels, data or annotation. `attributes` are HTSeq's."""
    headings = [normalize_heading(name) for name in header] if header else [""] * width
    dialect = next(dialect for dialect in _DIALECTS if set(dialect.signature.split()) <= set(headings))
    kinds = [_classify_column(body, column) for column in range(width)]
    # A column with no heading and no values is only padding.
    used = [column for column in range(width) if kinds[column] != "empty" or not header or header[column] or not column]
    if dialect.label_column is None:
        label = _find_label_column(used, headings if header else None, kinds, body)
    else:
        label = used[dialect.label_column]
    reserved = {*dialect.signature.split(), *dialect.annotation.split()}

    def is_data(column: int) -> bool:
        heading = headings[column]
        if dialect.value_heading:
            return heading == dialect.value_heading
        if column in attributes or (column < (label or 0) and not heading):  # or row numbers
            return False
        return not (kinds[column] == "text" or heading in reserved or _ANNOTATION_HEADING.fullmatch(heading))

    if not (data := [column for column in used if column != label and is_data(column)]):
        raise InputError("it has names and annotation, but no column of expression values.")
    return Layout(header, width, label, data, sorted(set(used) - {label, *data}), dialect)


def _is_row_numbers(values: list[str]) -> bool:
    return values in ([str(number) for number in range(start, start + len(values))] for start in (0, 1))


def _find_label_column(used: list[int], headings: list[str] | None, kinds: list[str], body: list[Row]) -> int | None:
    """Return the one of the `used` columns that names the rows, or None."""
    first, first_heading = used[0], headings[used[0]] if headings else ""
    values = [value for value in _get_column(body, first) if not SUMMARY_ROW.fullmatch(value)]
    texts = [column for column in used if kinds[column] == "text"]
    has_repeats = len(set(values)) < 0.7 * len(values)
    # A field of view, a sample, a position or the counts may precede the cell ids.
    may_precede_ids = first_heading == "x" or CELL_ANNOTATION_HEADING.fullmatch(first_heading)
    id_columns = [column for column in used if CELL_HEADING.fullmatch(headings[column])] if headings else []
    if id_columns and (may_precede_ids or (has_repeats and kinds[first] == "numbers")):
        return max(id_columns, key=lambda column: len(set(_get_column(body, column))))
    if kinds[first] != "numbers" and any(values) and not all(map(str.isdecimal, values)):
        if headings and has_repeats and not _is_label_heading(first_heading):
            # A chromosome or a biotype precedes the names.
            return next((column for column in texts if headings[column] and _is_label_heading(headings[column])), first)
        return first
    if headings and first_heading in ("", "x", "index", "unnamed0") and used[1:]:
        has_label_heading = bool(headings[used[1]] and LABEL_HEADING.fullmatch(headings[used[1]]))
        if _is_row_numbers(values) + (used[1] in texts) + has_label_heading >= 2:
            return used[1]
    if headings and _is_label_heading(first_heading):
        return first
    if headings and texts and texts[0] != used[1] and _is_label_heading(headings[texts[0]]):
        return texts[0]  # the names follow the samples
    is_like_ids = all(map(str.isdecimal, values)) and len(set(values)) > 0.9 * len(values) and "0" not in values[1:]
    is_like_next_sample = headings and used[1:] and _mask_digits(first_heading) == _mask_digits(headings[used[1]])
    if is_like_ids and not is_like_next_sample:
        return first  # Entrez ids
    return texts[0] if texts else None
