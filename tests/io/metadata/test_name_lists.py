import numpy as np
import pytest

import exprmix as em

IDS = [f"ENSG0000000000{number}" for number in range(3)]
COUNTS = np.arange(15).reshape(5, 3)


def format_lines(template, names):
    rows = enumerate(names)
    return "".join(template.format(name=name, id=IDS[n % 3], n=n, row=n + 1) + "\n" for n, name in rows)


@pytest.mark.parametrize(
    ("header", "template"),
    [
        ("", "{id} {name}"),
        ("", "{name}\tprotein_coding"),
        ("", "{name}\tGene Expression"),
        ('"x"\n', '"{row}" "{name}"'),
        ('"","id","symbol"\n', '"{row}","{id}","{name}"'),
        (",gene_ids,feature_types\n", "{name},{id},Gene Expression"),
        (",n_cells,mt\n", "{name},1{n},False"),
        ("gene_id,gene_name,genome\n", "{id},{name},hg38"),
    ],
)
def test_gene_list_variants_are_read(tmp_path, write_mtx, header, template):
    (write_mtx(tmp_path, COUNTS) / "features.tsv").write_text(header + format_lines(template, "ABC"))
    adata = em.read(tmp_path)
    assert list(adata.var_names) == list("ABC")
    assert list(adata.var["gene_ids"]) == (IDS if "{id}" in template else list("ABC"))


@pytest.mark.parametrize(
    ("header", "template"),
    [
        ("", "{name}"),
        ("0\n", "{name}"),
        ('"x"\n', '"{row}" "{name}"'),
        ("", "{n}\t{name}"),
        ("bc_wells,s\n", "{name},1"),
    ],
)
def test_cell_list_variants_are_read(tmp_path, write_mtx, header, template):
    cells = [f"well {letter}" for letter in "abcde"]
    (write_mtx(tmp_path, COUNTS) / "barcodes.tsv").write_text(header + format_lines(template, cells))
    assert list(em.read(tmp_path).obs_names) == cells


def test_first_cell_numbered_0_is_not_a_header(tmp_path, write_mtx):
    (write_mtx(tmp_path, COUNTS[:4]) / "barcodes.tsv").write_text("0\n1\n2\n3\n")
    assert list(em.read(tmp_path).obs_names) == list("0123")
