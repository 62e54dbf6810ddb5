import bz2
import csv
import gzip
import io
import lzma
import tracemalloc
from unittest.mock import patch

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

import exprmix as em
from exprmix._core.messages import ExprmixWarning, InputError
from exprmix.io.tables.rows import read_text_rows

NAMES = ["mt-Co1", "HLA-A", "007", "NA", "1-Mar", "7157", "=1+1", "<b>x</b>", "$a_$", "Gène", "3' UTR", "a,b;c", "TH"]
NAN = np.nan


@pytest.fixture
def read_text(tmp_path):
    def write_and_read(text, name="table.txt", **options):
        (tmp_path / name).write_text(text.replace("|", "\t"), encoding="utf-8")
        return em.read(tmp_path / name, **options)

    return write_and_read


def assert_table(adata, genes, samples, rows):
    assert (list(adata.var_names), list(adata.obs_names)) == (genes, samples)
    np.testing.assert_array_equal(adata.X.T, rows)


@st.composite
def generate_tables(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    genes = ["ACT1", *draw(st.lists(st.sampled_from(NAMES), min_size=2, max_size=8)), "CDC28", "CLB2", "SIC1"]
    samples = draw(st.sampled_from([["0", "15", "15", "30"], ["wt 1", "ko 1"], ["0 h", "2 h"], ["A", "B", "C"]]))
    shape = len(genes), len(samples)
    values = rng.normal(size=shape).round(2) if draw(st.booleans()) else rng.poisson(rng.gamma(1, 500, shape)) * 1.0
    values[rng.integers(len(genes)), rng.integers(len(samples))] = NAN
    return genes, samples, values


@st.composite
def generate_styles(draw):
    separator = draw(st.sampled_from(",\t;"))
    choices = {
        "separator": [separator],
        "decimal": ["."] if separator == "," else [".", ","],
        "encoding": ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"],
        "newline": ["\n", "\r\n", "\r"],
        "missing": ["", "NA", "NaN", "n/a", "#N/A", "null", "-"],
        "corner": ["", "gene", "Gene ID", None],
        "title": [[], ["Cell cycle, batch 2", ""], ["# made by a script"], [f"Exported{separator}May"]],
        "compress": [bytes, gzip.compress, bz2.compress, lzma.compress],
        **dict.fromkeys(["quote", "trailing", "spaces", "empty_rows"], (False, True)),
    }
    return {name: draw(st.sampled_from(options)) for name, options in choices.items()}


def format_table(genes, samples, values, style):
    def format_name(name):
        return f'"{name}"' if style["quote"] or style["separator"] in name else name + " " * style["spaces"]

    def format_number(value):
        return (
            style["missing"] if np.isnan(value) else " " * style["spaces"] + f"{value:g}".replace(".", style["decimal"])
        )

    rows = [[format_name(name) for name in [style["corner"], *samples] if name is not None]]
    rows += [[format_name(gene), *map(format_number, row)] for gene, row in zip(genes, values, strict=True)]
    lines = [style["separator"].join(row + [""] * style["trailing"]) for row in rows]
    if style["empty_rows"]:
        lines = [*lines[:3], "", *lines[3:], style["separator"] * len(samples), ""]
    return style["compress"](style["newline"].join([*style["title"], *lines, ""]).encode(style["encoding"]))


@settings(max_examples=300)
@given(table=generate_tables(), style=generate_styles(), chunk_size=st.sampled_from([150, 10_000]))
def test_table_round_trips_in_any_text_style(tmp_path_factory, table, style, chunk_size):
    path = tmp_path_factory.getbasetemp() / "styled.csv"
    path.write_bytes(format_table(*table, style))
    with (
        patch("exprmix.io.tables.rows._CHUNK_CHARACTERS", 2 * chunk_size),
        patch("exprmix.io.tables.table._CHUNK_CELLS", chunk_size // 8),
    ):
        assert_table(em.read(path), *table)


@settings(max_examples=200)
@given(
    rows=st.lists(st.lists(st.text('a1 ,"\n', max_size=4), min_size=4, max_size=4), max_size=8),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    chunk_size=st.integers(1, 60),
)
def test_rows_round_trip_through_csv_module(rows, quoting, chunk_size):
    rows = [["g", *(cell.strip() for cell in row)] for row in rows]
    written = io.StringIO()
    csv.writer(written, quoting=quoting, lineterminator="\n").writerows(rows)
    written.seek(0)
    with patch("exprmix.io.tables.rows._CHUNK_CHARACTERS", chunk_size):
        actual = [(row.line, row.cells) for row in read_text_rows(written, [","])]
    lines = np.cumsum([1, *(1 + "".join(row).count("\n") for row in rows)])
    assert actual == list(zip(lines[:-1], rows, strict=True))


@given(table=generate_tables(), margin=st.integers(0, 2))
def test_table_round_trips_through_spreadsheet(tmp_path_factory, table, margin):
    genes, samples, values = table
    book = openpyxl.Workbook()
    book.active.append(["Notes on the experiment"])
    sheet = book.create_sheet("data")
    rows = [["Table S1"], [], ["gene", *(int(name) if name.isdecimal() else name for name in samples)]]
    rows += [[gene, *(None if np.isnan(v) else v for v in row)] for gene, row in zip(genes, values, strict=True)]
    for row in [*rows, [], ["Values are means of three."]]:
        sheet.append([None] * margin + row)
    for cell in (cell for row in sheet.iter_rows() for cell in row if cell.data_type == "f"):
        cell.data_type = "s"
    book.save(path := tmp_path_factory.getbasetemp() / "book.xlsx")
    assert_table(em.read(path), *table)


LAYOUTS = {
    "R write.table": '"a" "b"\n"g1" 1 2\n"g2" 3 4\n',
    "R write.table, saved by a spreadsheet": "a,b,\ng1,1,2\ng2,3,4\n",
    "R write.csv with row numbers": '"","gene","a","b"\n"1","g1",1,2\n"2","g2",3,4\n',
    "R write.table with row numbers": "gene|a|b\n1|g1|1|2\n2|g2|3|4\n",
    "pandas index": ",symbol,a,b\n0,g1,1,2\n1,g2,3,4\n",
    "aligned with spaces": "gene     a    b\ng1     1.0    2\ng2       3  4.0\n",
    "featureCounts": "# Program:featureCounts\nGeneid|Chr|Start|End|Strand|Length|a|b\n"
    "g1|1;1|5;9|7;12|+;+|70|1|2\ng2|2|5|9|-|80|3|4\n",
    "merged HTSeq": "|a|b\ng1|1|2\ng2|3|4\n__no_feature|9|9\n__ambiguous|8|8\n",
    "GCT 1.2": "#1.2\n2|2\nName|Description|a|b\ng1|11|1|2\ng2|12|3|4\n",
    "GCT 1.3": "#1.3\n2|2|2|2\nid|pr_id|kind|a|b\ndose|na|na|10|20\nline|na|na|x|y\ng1|11|p|1|2\ng2|12|q|3|4\n",
    "PCL": "YORF|NAME|GWEIGHT|GORDER|a|b\nEWEIGHT||||1|1\nEORDER||||1|2\ng1|x y|1|1|1|2\ng2||1|2|3|4\n",
    "CDT": "GID|ORF|NAME|GWEIGHT|a|b\nAID||||ARRY0X|ARRY1X\nEWEIGHT||||1|1\nGENE1X|g1|x|1|1|2\nGENE0X|g2|y|1|3|4\n",
    "GEO": '!Series_title|"A, b"\n\n!Sample_taxid|"9606"|"9606"\n!series_matrix_table_begin\n"ID_REF"|"a"|"b"\n'
    '"g1"|1|2\n"g2"|3|4\n!series_matrix_table_end\n',
    "cBioPortal": "Hugo_Symbol|Entrez_Gene_Id|a|b\ng1|7157|1|2\ng2|672|3|4\n",
    "coordinates and totals": "id,chr,start,end,a,b,Total,note\ng1,1,5,9,1,2,3,x\ng2,2,6,9,3,4,7,\nTotal,,,,4,6,10,\n",
    "unnamed totals": "id,a,b\ng1,1,2\ng2,3,4\n,4,6\n",
    "header as a comment": "# counts\n#gene|a|b\ng1|1|2\ng2|3|4\n",
    "groups above, units below": ",WT,WT\ngene,a,b\n,TPM,TPM\ng1,1,2\ng2,3,4\n",
    "row of times": "gene,a,b\ntime,0,15\ng1,1,2\ng2,3,4\n",
    "Excel's separator line": "sep=;\ngene;a;b\ng1;1;2\ng2;3;4\nSource: our own lab\n",
    "descriptions with spaces": "id,about,a,b\ng1,heat shock protein 70 kDa family 1,1,2\ng2,a b c d 70 e f 2,3,4\n",
    "GTEx": "#1.3\n2|2|2|0\nid|Name|Description|a|b\n0|g1|A|1|2\n1|g2|B|3|4\n",
    "CDT with totals": "GID|ORF|NAME|a|b\nGENE1X|g1|x|1|2\nGENE0X|g2|y|3|4\nTotal|||5|5\n",
    "the same description on every row": "id;a;b;about\ng1;1;2;not known, at all\ng2;3;4;not known, at all\n",
    "quoted descriptions": 'id,about,a,b\ng1,"x, ""y""\nz",1,2\ng2,"5\0",3,4\n',
    "biotype before the names": "biotype,gene_name,a,b\ncoding,g1,1,2\ncoding,g2,3,4\n",
    "cell annotation headed in column 2": "|tissue|x|x\n|total mol|40|60\n|cell_id|a|b\ng1|1|1|2\ng2|7|3|4\n",
    "limma": "ID,AveExpr,F,P.Value,a,b\ng1,5,30.1,0.01,1,2\ng2,4,20.2,0.1,3,4\n",
    "edgeR": ",logFC,logCPM,LR,PValue,a,b\ng1,1.2,5,30.1,0.01,1,2\ng2,-1,4,20.2,0.1,3,4\n",
    "Cufflinks": "tracking_id|class_code|nearest_ref_id|coverage|a|a_conf_lo|b\ng1|-|-|-|1|0|2\ng2|-|-|-|3|2|4\n",
    "empty margins": ",,,,\n,,gene,a,b\n, ,g1,1,2\n,,g2,3,4\n",
    "names last": "a,b,\n1,2,g1\n3,4,g2\n",
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_annotation_never_becomes_data(read_text, layout):
    assert_table(read_text(LAYOUTS[layout]), ["g1", "g2"], ["a", "b"], [[1, 2], [3, 4]])


@pytest.mark.parametrize(
    "text",
    [
        "g1|5\ng2|7\n__no_feature|100\n__alignment_not_unique|3\n",
        "g1|A|5\ng2|B|7\nno_feature||100\n",
        "Name|Length|EffectiveLength|TPM|NumReads\ng1|900|750.5|3.2|5.000\ng2|800|650.5|9.1|7.000\n",
        "target_id|length|eff_length|est_counts|tpm\ng1|900|750.5|5|3.2\ng2|800|650.5|7|9.1\n",
        "gene_id|transcript_id(s)|length|effective_length|expected_count|TPM|FPKM\ng1|t|9|7|5|3|2\ng2|u|8|6|7|9|4\n",
    ],
    ids=["HTSeq", "old HTSeq with names", "Salmon", "kallisto", "RSEM"],
)
def test_single_sample_is_named_after_the_file(read_text, text):
    assert_table(read_text(text, "liver.txt"), ["g1", "g2"], ["liver"], [[5], [7]])


def test_star_counts_require_column_option(read_text):
    text = "N_unmapped|9|9|9\nN_multimapping|8|8|8\nN_noFeature|1|5|2\nN_ambiguous|1|0|1\ng1|6|1|5\ng2|7|0|7\n"
    with pytest.raises(InputError, match=r"--column.*unstranded, forward, reverse"):
        read_text(text)
    assert_table(read_text(text, "liver.tab", column="reverse"), ["g1", "g2"], ["liver"], [[5], [7]])


@pytest.mark.parametrize("corner", ["", "GeneID,", "entrez,", "my key,", ","])
def test_entrez_ids_are_names_and_times_are_a_header(read_text, corner):
    adata = read_text(f"{corner}0,15,15,30\n7157,0.5,1.5,2.5,3.5\n672,4.5,5.5,6.5,7.5\n")
    assert_table(adata, ["7157", "672"], ["0", "15", "15", "30"], np.arange(8).reshape(2, 4) + 0.5)


@pytest.mark.parametrize(
    ("header", "samples"),
    [
        ("Strain,0 h,2 h,4 h,6 h", "0 h,2 h,4 h,6 h"),
        (",WT,WT,KO,X\ngene,0,15,0,15", "0,15,0,15"),
        ("strain,WT,WT,KO,KO\n,0,15,30,45", "0,15,30,45"),
    ],
)
def test_time_headers_with_units_or_groups_are_read(read_text, header, samples):
    assert_table(
        read_text(f"{header}\nA,1,2,3,4\nB,5,6,7,8\n"), ["A", "B"], samples.split(","), np.arange(1, 9).reshape(2, 4)
    )


def test_rows_without_a_name_are_kept(read_text):
    with pytest.warns(ExprmixWarning, match="no name"):
        assert_table(read_text("gene,a,b\n,1,2\n,3,4\n"), ["", ""], ["a", "b"], [[1, 2], [3, 4]])


def test_genes_named_like_headings_or_comments_are_kept(read_text):
    adata = read_text("gene,a,b\nIDS,1,2\n#REF!,NA,NA\n!x,3,4\n")
    assert_table(adata, ["IDS", "#REF!", "!x"], ["a", "b"], [[1, 2], [NAN, NAN], [3, 4]])


def test_htseq_with_entrez_ids_is_read(read_text):
    assert_table(read_text("1|5\n10|0\n100|7\n__no_feature|9\n"), ["1", "10", "100"], ["table"], [[5], [0], [7]])


@pytest.mark.parametrize("header", [False, True])
@pytest.mark.parametrize("samples", [["a"], ["a", "b"]])
@pytest.mark.parametrize("attributes", [["{n}"], ["x{n}", "{n}"], ["{chromosome}", "{n}"]])
def test_htseq_attributes_are_annotation_even_as_numbers(read_text, header, samples, attributes):
    genes, blanks = ["A1BG", *(f"G{n}" for n in range(1, 700))], [""] * len(attributes)
    rows = [["", *blanks, *samples]] * header
    for n, gene in enumerate(genes):
        annotation = [cell.format(n=n + 100, chromosome=n // 30 + 1 if n < 660 else "X") for cell in attributes]
        rows.append([gene, *annotation, *[str(n % 7)] * len(samples)])
    rows += [[name, *blanks, *["9"] * len(samples)] for name in ("__no_feature", "__ambiguous")]
    adata = read_text("".join("|".join(row) + "\n" for row in rows))
    assert (list(adata.var_names), adata.var.shape[1]) == (genes, len(attributes))
    np.testing.assert_array_equal(adata.X, [np.arange(700) % 7] * len(samples))
    assert not header or list(adata.obs_names) == samples


@pytest.mark.parametrize("samples", [1, 3000])
def test_exon_lists_do_not_change_the_detected_separator(read_text, samples):
    header = "Geneid,Chr,Start,End,Strand,Length" + "".join(f",s{n}" for n in range(samples))
    exons = [";".join(map(str, range(10**6, 10**6 + count))) for count in [8, 3, 20] * 20]
    rows = [f"g{n},{positions},{positions},{positions},+,70" + f",{n}" * samples for n, positions in enumerate(exons)]
    np.testing.assert_array_equal(read_text("\n".join([header, *rows])).X, [range(60)] * samples)


def test_start_and_end_are_times_where_there_is_no_chromosome(read_text):
    assert list(read_text("gene,start,middle,end\ng1,1,2,3\ng2,4,5,6\n").obs_names) == ["start", "middle", "end"]


def test_ambiguous_first_row_requires_header_option(read_text):
    text = "A1BG,5,0,3\nNAT2,1,2,3\nADA,0,0,1\n"
    with pytest.raises(InputError, match="--no-header"):
        read_text(text)
    assert read_text(text, header=True).shape == (3, 2)
    with pytest.warns(ExprmixWarning, match="no header"):
        assert list(read_text(text, header=False).var_names) == ["A1BG", "NAT2", "ADA"]


def test_table_without_names_keeps_first_column_as_data(read_text):
    with pytest.warns(ExprmixWarning, match="no column of names"):
        assert_table(read_text("T1,T2\n-0.5,1\n0.25,2\n"), ["row_1", "row_2"], ["T1", "T2"], [[-0.5, 1], [0.25, 2]])


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (",GC,TH,SET\nAAACCTGAGCGTCAAG-1,1,2,3\ns2_AAACCTGAGCGTTTTT,4,5,6\n", {}),
        (",ENSG00000000003,ENSG00000000005,ENSG00000000419\na,1,2,3\nb,4,5,6\n", {}),
        (",nCount_RNA,IDS,CD4,TH\nlib1_cell_1,6,1,2,3\nlib1_cell_2,15,4,5,6\n", {}),
        ("time,ACT1,CLB2,SIC1\n0,1,2,3\n7.5,4,5,6\n", {}),
        (",ACT1,CLB2,SIC1\na,1,2,3\nb,4,5,6\n", {"genes_in": "columns"}),
    ],
)
def test_labels_or_genes_in_select_genes_as_columns(read_text, text, options):
    adata = read_text(text, **options)
    np.testing.assert_array_equal(adata.X, [[1, 2, 3], [4, 5, 6]])
    assert "2 cells or samples x 3 genes" in adata.uns["read"]["notes"][-1]
    assert read_text(text, genes_in="rows").shape == (3, 2)


@pytest.mark.parametrize(("mark", "other"), [".,", ",."])
def test_ambiguous_thousands_require_decimal_option(read_text, mark, other):
    text = f"gene;a;b\ng1;1{mark}234;5\ng2;12;999\n"
    with pytest.raises(InputError, match="--decimal"):
        read_text(text)
    assert (read_text(text, decimal=mark).X[0, 0], read_text(text, decimal=other).X[0, 0]) == (1.234, 1234)
    assert read_text(text.replace("999", f"2{mark}345{mark}678")).X.tolist() == [[1234, 12], [5, 2345678]]


@pytest.mark.parametrize(
    ("text", "genes", "rows"),
    [
        ("A1BG 8,26\nNAT2 0,5\nADA 12\n", ["A1BG", "NAT2", "ADA"], [[8.26], [0.5], [12]]),
        ("gene a\nA1BG 8,26\nNAT2 -0,5\nADA 1,5e2\n", ["A1BG", "NAT2", "ADA"], [[8.26], [-0.5], [150]]),
        ('"a" "b"\n"A1BG" 8,26 1\n"NAT2" 0,5 NA\n', ["A1BG", "NAT2"], [[8.26, 1], [0.5, NAN]]),
        ("Run 2, May\ngene  0,5  1\nA1BG  8,26  1,5\nNAT2  0,5  2,5\n", ["A1BG", "NAT2"], [[8.26, 1.5], [0.5, 2.5]]),
        ("gene a b\nA1BG 1,234.5 1,000\nNAT2 2,345,678 7\n", ["A1BG", "NAT2"], [[1234.5, 1000], [2345678, 7]]),
        ("A1BG;8,26\nNAT2;0,5\nADA;12,1\n", ["A1BG", "NAT2", "ADA"], [[8.26], [0.5], [12.1]]),
        ("gene,count\nactin 1,26\ntubulin 2,5\nmyosin 7,3\n", ["actin 1", "tubulin 2", "myosin 7"], [[26], [5], [3]]),
        ("Gene 1,26\nGene 2,5\nGene 3,7\n", ["Gene 1", "Gene 2", "Gene 3"], [[26], [5], [7]]),
    ],
)
def test_comma_inside_number_is_not_the_separator(read_text, text, genes, rows):
    adata = read_text(text)
    assert list(adata.var_names) == genes
    np.testing.assert_array_equal(adata.X.T, rows)


def test_cp1252_is_detected_from_late_accent(tmp_path):
    lines = ["gene,a,b", *(f"g{number},1,2" for number in range(30_000)), "Gène,3,4"]
    (tmp_path / "t.csv").write_bytes("\n".join(lines).encode("cp1252"))
    assert em.read(tmp_path / "t.csv").var_names[-1] == "Gène"


def test_other_code_page_is_noted_and_selectable(tmp_path):
    (tmp_path / "t.csv").write_bytes("gene,опыт,b\ng1,1,2\ng2,3,4\n".encode("cp1251"))
    assert "--encoding" in em.read(tmp_path / "t.csv").uns["read"]["notes"][0]
    assert em.read(tmp_path / "t.csv", encoding="cp1251").obs_names[0] == "опыт"


def test_sparse_table_is_never_held_dense(tmp_path):
    matrix = sparse.random(600, 8000, 0.02, "csr", rng=0, data_rvs=lambda size: np.arange(size) % 9 + 1).astype(int)
    lines = [f"g{gene}," + ",".join(map(str, row.tolist())) for gene, row in enumerate(matrix.toarray())]
    (tmp_path / "sparse.csv").write_text("\n".join(["," + ",".join(f"c{n}" for n in range(8000)), *lines]))
    tracemalloc.start()
    adata = em.read(tmp_path / "sparse.csv")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (adata.X != matrix.T).nnz == 0
    assert peak < 600 * 8000 * 8 * 0.7


def test_values_match_pandas_on_a_real_table(shared):
    path = shared / "data/timecourse/spellman_full.tsv"
    expected = pd.read_csv(path, sep="\t", index_col=0)
    assert_table(em.read(path), list(expected.index), list(expected.columns), expected)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        ("gene,a,b\n", "no rows of data"),
        ("gene,a,b\ng1,1,2\ng2,oops,4\ng3,5,6\n", r"line 3, column 'a' holds 'oops'"),
        ("gene,a,b\ng1,low,low\ng2,3,4\ng3,5,6\n", r"line 2, column 'a' holds 'low'"),
        ("gene,a,b\ng1,1,2 mg\ng2,3,4 mg\n", r"line 2, column 'b' holds '2 mg'"),
        ("gene,a,b\ng1,1,low\ng2,3,low\ng3,5,6\n", r"column 'b' holds 'low'"),
        ("gene;a;b\ng1;1,5;2,5\ng2;3.5;4,5\n", r"holds '3.5'"),
        ("gene,a,b\ng1,1,2\ng2,3,4\ng3,5", "line 4.*cut short"),
        ("gene,a,b\ng1,1,2\ng2,3,4,5\ng3,5,6\n", "line 3.*4 fields"),
        ("gene,a,b\ng1,1,5,2,5\ng2,3,5,4,5\n", "decimal marks"),
        ('gene|note|a|b\ng1|"x|1|2\ng2|y"|3|4\ng3|z|5|6\n', "quotation mark"),
        ("#1.2\n3|2\nName|Description|a|b\ng1|x|1|2\ng2|y|3|4\n", "declares 3 genes but has 2"),
        ("#1.2\n2|999999999999\nName|Description|a|b\ng1|x|1|2\n", "999,999,999,999 samples"),
        ("!Series_title|x\nID_REF|a|b\ng1|1|2\ng2|3|4\n", "cut short"),
        ("gene,time,value\n" + "".join(f"g{g},{t},1.5\n" for g in range(4) for t in range(3)), "long table"),
        ("<!DOCTYPE html><html>", "web page"),
        ("just some\nwords of prose\nand more\n", "no columns of numbers"),
    ],
)
def test_invalid_table_error_names_file_and_cause(read_text, text, cause):
    with pytest.raises(InputError, match=f"table.txt: .*{cause}"):
        read_text(text)
