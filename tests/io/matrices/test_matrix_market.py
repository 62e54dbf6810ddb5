import numpy as np
import pytest
from click.testing import CliRunner
from scipy import sparse
from scipy.io import mmwrite

import exprmix as em
from exprmix._core.messages import InputError
from exprmix.cli import main
from exprmix.io.matrices import matrix_market


@pytest.mark.parametrize("zipped", [False, True])
def test_directory_parent_and_matrix_paths_are_equivalent(
    assert_counts, tmp_path, counts, write_mtx, zipped, monkeypatch
):
    monkeypatch.setattr(matrix_market, "_CHUNK_BYTES", 1000)
    directory = write_mtx(tmp_path / "outs/filtered", counts, "GSM1_a_", zipped)
    for path in (tmp_path, directory, next(directory.glob("*.mtx*"))):
        adata = em.read(path)
        assert_counts(adata, counts)
        assert (adata.var_names[3], adata.var["gene_ids"].iloc[3], adata.obs_names[2]) == ("G3", "idG3", "c2-1")


def test_samples_in_one_directory_are_paired_by_prefix(tmp_path, counts, write_mtx):
    write_mtx(tmp_path, counts, "GSM1_1_")
    write_mtx(tmp_path, counts, "GSM1_10_", genes=[f"other{n}" for n in range(60)])
    with pytest.raises(InputError, match=r"--sample.*GSM1_10_matrix.mtx, GSM1_1_matrix.mtx"):
        em.read(tmp_path)
    assert em.read(tmp_path, sample="_10_").var_names[0] == "other0"
    (tmp_path / "GSM1_10_barcodes.tsv").unlink()
    with pytest.raises(InputError, match="no list of cells"):
        em.read(tmp_path / "GSM1_10_matrix.mtx")


@pytest.mark.parametrize(
    ("matrix", "genes", "cells", "header"),
    [
        ("cells_x_genes.mtx", "cells_x_genes.genes.txt", "cells_x_genes.barcodes.txt", ""),
        ("cells_x_genes.total.mtx", "cells_x_genes.genes.txt", "cells_x_genes.barcodes.txt", ""),
        ("GSM1_Amatrix.mtx", "GSM1_A.genes.txt", "GSM1_Abarcodes.tsv", ""),
        ("quants_mat.mtx", "quants_mat_cols.txt", "quants_mat_rows.txt", ""),
        ("count_matrix.mtx", "all_genes.csv", "cell_metadata.csv", "id\n"),
    ],
)
def test_square_matrix_orientation_follows_file_names(assert_counts, tmp_path, counts, matrix, genes, cells, header):
    mmwrite(tmp_path / matrix, sparse.coo_matrix(counts[:60] / 3))
    (tmp_path / genes).write_text(header + "".join(f"g{n}\n" for n in range(60)))
    (tmp_path / cells).write_text(header + "".join(f"c{n}\n" for n in range(60)))
    adata = em.read(tmp_path)
    assert_counts(adata, counts[:60] / 3)
    assert (adata.obs_names[0], adata.var_names[0]) == ("c0", "g0")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("coordinate integer general\n%\n\n3 2 2\r\n1 1 4\r\n\r\n3 2 5\r\n\r\n", [[4, 0, 0], [0, 0, 5]]),
        ("coordinate integer general\n3 2 3\n1 1 1.5\n1 1 1e+01\n3 2 16777217", [[11.5, 0, 0], [0, 0, 16777217]]),
        ("coordinate unsigned-integer general\n3 2 2\n  1\t 1   4 \n3\t2\t5\n", [[4, 0, 0], [0, 0, 5]]),
        ("coordinate real general\n3 2 0\n", [[0, 0, 0], [0, 0, 0]]),
        ("coordinate pattern general\n3 2 1\n2 1\n", [[0, 1, 0], [0, 0, 0]]),
        ("array real general\n3 2\n1\n2\n0\n4\n5\n6\n", [[1, 2, 0], [4, 5, 6]]),
    ],
)
def test_format_variants_are_read(assert_counts, tmp_path, write_mtx, text, expected):
    write_mtx(tmp_path, np.ones((2, 3)))
    (tmp_path / "matrix.mtx").write_bytes(f"%%MatrixMarket matrix {text}".encode())
    assert_counts(em.read(tmp_path), expected)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("3 2 2\n1 1 4\n", "declares 2 entries but has 1"),
        ("3 2 1\n1 1 4\n2 2 1\n", "more than the 1 entries"),
        ("3 2 2\n1 1 4\n2 2", "line 4.*2 fields"),
        ("3 2 2\n1 1 4\n4 2 1\n", "line 4.*out of bounds"),
        ("3 2 1\n0 1 4\n", "out of bounds"),
        ("3 2 1\n1 1 3,5\n", "'3,5'"),
        ("3 2 1\n1 1 4 0 2\n", "5 fields"),
        ("% note\n\n3 2 2\n1 1 4\n\n2 1 1.2.3\n", "line 7 is '2 1 1.2.3'"),
        ("3 2 1\n1 1 1-2\n", "line 3 is '1 1 1-2'"),
        ("3 2 1\n2 1.5 5\n", "line 3.*'1.5'"),
        ("3 2 2\n1 1 4\n2 1 5 6\n", "line 4.*4 fields"),
        ("3 2 1\n1 1 many\n", "'many'"),
        ("3 2 99999999999999\n1 1 4\n", "GB"),
        ("3000000000 2000000000 1\n1 1 4\n", "lists 3 genes"),
        ("3 -2 1\n", "size"),
    ],
)
def test_malformed_matrix_is_rejected(tmp_path, write_mtx, body, cause):
    write_mtx(tmp_path, np.ones((2, 3)))
    (tmp_path / "matrix.mtx").write_text(f"%%MatrixMarket matrix coordinate integer general\n{body}")
    with pytest.raises(InputError, match=f"matrix.mtx.*{cause}"):
        em.read(tmp_path)


@pytest.mark.parametrize("part", ["matrix.mtx.gz", "features.tsv.gz", "barcodes.tsv.gz"])
def test_truncated_empty_or_missing_file_is_rejected(tmp_path, counts, write_mtx, part):
    path = write_mtx(tmp_path, counts, zipped=True) / part
    for content in (path.read_bytes()[:-20], b""):
        path.write_bytes(content)
        with pytest.raises(InputError, match=f"{part}.*damaged"):
            em.read(tmp_path)
    path.unlink()
    with pytest.raises(InputError, match=part.removesuffix(".gz")):
        em.read(tmp_path)


@pytest.mark.parametrize("separator", ",;")
def test_feature_list_from_spreadsheet_is_read(tmp_path, counts, write_mtx, separator):
    path = write_mtx(tmp_path, counts) / "features.tsv"
    path.write_text(path.read_text().replace("\t", separator), encoding="utf-8-sig", newline="\r\n")
    assert em.read(tmp_path).var["gene_ids"].to_dict() == {f"G{n}": f"idG{n}" for n in range(60)}


def test_starsolo_matrices_share_their_lists(assert_counts, tmp_path, counts, write_mtx):
    mmwrite(write_mtx(tmp_path, counts) / "UniqueAndMult-EM.mtx", sparse.coo_matrix(counts.T / 2))
    assert_counts(em.read(tmp_path, sample="EM"), counts / 2)


@pytest.mark.parametrize("storage", [np.asarray, sparse.coo_matrix])
def test_symmetric_matrix_is_expanded(assert_counts, tmp_path, counts, write_mtx, storage):
    square = (counts[:60] + counts[:60].T).astype(np.uint32)
    mmwrite(write_mtx(tmp_path, square) / "matrix.mtx", storage(square), symmetry="symmetric")
    assert_counts(em.read(tmp_path), square)


def test_error_line_number_is_counted_across_chunks(tmp_path, counts, write_mtx, monkeypatch):
    monkeypatch.setattr(matrix_market, "_CHUNK_BYTES", 1000)
    path = write_mtx(tmp_path / "in", counts) / "matrix.mtx"
    lines = path.read_text().splitlines()
    path.write_text("\n".join([*lines[:1233], "1 1 1.2.3", *lines[1234:]]))
    run = CliRunner().invoke(main, ["states", str(path), "-o", str(tmp_path / "out")])
    assert run.exit_code and "line 1,234 is '1 1 1.2.3'" in run.output


@pytest.mark.parametrize("layout", ["grouped", "interleaved", "named once"])
def test_alevin_fry_usa_columns_are_summed(assert_counts, tmp_path, counts, layout):
    genes = ["HLA-A", "HLA", *(f"G{number}" for number in range(18))]
    names = np.array([gene + suffix for suffix in ("", "-U", "-A") for gene in genes])
    order = np.arange(60).reshape(3, 20).T.ravel() if layout == "interleaved" else np.arange(60)
    (directory := tmp_path / "alevin").mkdir()
    mmwrite(directory / "quants_mat.mtx", sparse.coo_matrix(counts[:, order]))
    (directory / "quants_mat_rows.txt").write_text("\n".join(f"c{cell}" for cell in range(120)))
    (directory / "quants_mat_cols.txt").write_text("\n".join(genes if layout == "named once" else names[order]))
    if layout == "named once":
        with pytest.raises(InputError, match="lists 20 genes"):
            em.read(tmp_path)
        (tmp_path / "quant.json").write_text('{"usa_mode": true}')
    adata = em.read(tmp_path)
    assert_counts(adata, counts.reshape(120, 3, 20).sum(axis=1))
    np.testing.assert_array_equal(adata.layers["unspliced"].toarray(), counts[:, 20:40])
    assert list(adata.var_names) == genes
    assert "Summed" in "".join(adata.uns["read"]["notes"])


def test_genes_with_usa_like_suffixes_are_not_summed(tmp_path, counts, write_mtx):
    assert em.read(write_mtx(tmp_path, counts[:, :3], genes=["HLA", "HLA-B", "HLA-A"])).n_vars == 3


@pytest.mark.parametrize("human", ["GRCh38", "GRCh38_premrna"])
def test_genome_is_selected_by_gene_prefix(assert_counts, tmp_path, counts, write_mtx, human):
    prefixes = [human] * 30 + ["mm10".ljust(len(human), "_")] * 29
    lines = [f"{prefix}_id{n}\t{prefix}_G{n}\tGene Expression\n" for n, prefix in enumerate(prefixes)]
    (write_mtx(tmp_path, counts) / "features.tsv").write_text("".join(lines) + "CD3\tCD3\tAntibody Capture\n")
    assert_counts(em.read(tmp_path, genome=human), counts[:, :30])
    assert_counts(em.read(tmp_path, genome="mm10"), counts[:, 30:59])
    assert "every genome (GRCh38, mm10)" in "".join(em.read(tmp_path).uns["read"]["notes"])
    with pytest.raises(InputError, match=r"no genome 'mm1'.*GRCh38, mm10"):
        em.read(tmp_path, genome="mm1")


def test_genome_is_selected_by_directory(assert_counts, tmp_path, counts, write_mtx):
    write_mtx(tmp_path / "hg19", counts)
    write_mtx(tmp_path / "mm10", counts * 2)
    assert_counts(em.read(tmp_path, genome="mm10"), counts * 2)
    with pytest.raises(InputError, match="Leave out --genome"):
        em.read(tmp_path / "hg19", genome="mm10")
