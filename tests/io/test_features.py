import anndata
import numpy as np
import pandas as pd
import pytest

import exprmix as em
from exprmix._core.messages import ExprmixWarning, InputError, capture_messages, get_captured_messages
from exprmix.io.features import get_gene_mask

GENES = (
    "ERCC1 ERCC6-PGBD3 ERCC1-1 ADT2 adt-1 ADTRP CHTOP HTOR CITED2 ab Ab2-060 blanks NEGR1 PROT PROS1 CMO1 mir-16-1 "
    "KRTAP5-1 RP11-34P13.7 CH507-9B2.2 HLA-A si:ch211-152c2.3 zgc:101-2 CHRNA1 chrna10-1 Tb927.10.1000 chr1.g12 "
    "scaffold_12_3456 tRNA:Ala-AGC-1-1 lncRNA:CR43302 hypothetical_protein CD4|NM_000616.4|Reference_end SGCA 7 "
    "AL627309.1-1 anti-sigma_factor"
)
OTHERS = (
    "CD4|CD4|AHS0032|pAbO CD4.CD4.AHS0032.pAbO SampleTag01_hs|stAbO CD3_TotalSeqB CD3-TotalSeqC ADT_CD3 adt-CD8a "
    "CD19_ADT CD4_PROT HTO_A HTO1 Hashtag3 CMO301 sgRNA_TP53_1 chr1:9790-10675 chrX-9790-10675 KI270728.1:100-900 "
    "ERCC-00002 ERCC.00130 SIRV101 NegControlProbe_00042 UnassignedCodeword_0001 BLANK_0006 Blank-12 NegPrb3 "
    "anti-human-CD4 CD8a_protein GL000194.1-100-900"
)


@capture_messages()
def test_name_patterns_match_only_non_genes():
    names = pd.Index(f"{GENES} {OTHERS}".split())
    assert " ".join(names[get_gene_mask(pd.DataFrame(index=names))]) == GENES
    assert "4 peaks" in get_captured_messages()[0]


@pytest.mark.parametrize("dtype", [object, "category", "string"])
@pytest.mark.parametrize(
    ("heading", "genes", "others"),
    [
        ("feature_types", ["Gene Expression", None, "NA"], ["Antibody Capture", "Peaks", "Custom", "Lineage tags"]),
        ("feature_types", ["Gene Expression"], ["Negative Control Probe", "Deprecated Codeword", "Protein Expression"]),
        ("feature_types-0", ["GEX"], ["ADT", "ATAC"]),
        ("feature_types", ["NA"], []),
        ("Feature Type", ["NA"], ["CRISPR Guide Capture", "Multiplexing Capture"]),
        ("modality", ["RNA"], ["protein", "HTO", "sgRNA"]),
        ("feature_type", ["protein_coding", "lncRNA", "TEC", "antisense", "guide_RNA", "artifact", "IG_V_gene"], []),
        ("feature_biotype", ["gene"], ["spike-in"]),
        ("type", ["protein", "lncRNA", "control", "peak"], []),
        ("category", ["CRISPR", "ATAC", "ERCC"], []),
        ("description", ["antibody heavy chain", "Peaks"], []),
    ],
)
@capture_messages()
def test_feature_type_columns_determine_mask(heading, genes, others, dtype):
    mask = get_gene_mask(pd.DataFrame({heading: genes + others}, dtype=dtype))
    assert mask.tolist() == [True] * len(genes) + [False] * len(others)
    assert len(get_captured_messages()) == bool(others)
    assert all(f"1 {kind}" in get_captured_messages()[0] for kind in others)


def test_declared_type_overrides_name_except_for_spike_ins():
    var = pd.DataFrame({"feature_types": "Gene Expression"}, index=["chr1:100-900", "HTO1", "ERCC-00002"])
    assert get_gene_mask(var).tolist() == [True, True, False]


def test_mask_from_lazy_var(tmp_path):
    var = pd.DataFrame({"modality": ["RNA", "RNA", "ADT", "RNA"]}, index=["A", "B", "C", "ERCC-00002"])
    anndata.AnnData(np.ones((2, 4)), var=var).write_h5ad(tmp_path / "a.h5ad")
    lazy = anndata.experimental.read_lazy(tmp_path / "a.h5ad")
    assert get_gene_mask(lazy.var).tolist() == [True, True, False, False]


def test_table_without_genes_uses_all_features(tmp_path):
    (tmp_path / "peaks.csv").write_text("peak,0h,2h\nchr1:100-900,1,2\nchr2:100-900,3,4\n")
    with pytest.warns(ExprmixWarning, match="all are used: 2 peaks"):
        assert get_gene_mask(em.read(tmp_path / "peaks.csv").var).tolist() == [True, True]


def test_10x_data_without_genes_is_refused(tmp_path, counts, write_mtx):
    path = write_mtx(tmp_path, counts) / "features.tsv"
    path.write_text(path.read_text().replace("Gene Expression", "Antibody Capture"))
    with pytest.raises(InputError, match="no Gene Expression features, only Antibody Capture"):
        em.read(tmp_path)
