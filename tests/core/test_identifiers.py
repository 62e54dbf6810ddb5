import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from exprmix._core.identifiers import get_gene_symbols, match_names
from exprmix._core.messages import (
    ExprmixWarning,
    InputError,
    capture_messages,
    get_captured_messages,
    suppress_messages,
)

IDS = [f"ENSG{number:011}" for number in range(4)]
A, C = "AAACCTGAGCGTCAAG", "CCCTCCTAGTACGTTC"


@pytest.mark.parametrize(
    ("axis", "queries", "targets", "expected", "message"),
    [
        ("genes", "b x a", "a b", [1, -1, 0], None),
        ("genes", "a a b", "a a b", [0, 1, 2], None),
        ("genes", "", "a", [], None),
        ("genes", "a", "", [-1], None),
        ("genes", "HLA.DRA", "CD4 HLA-DRA", [1], "punctuation"),
        ("genes", f"{IDS[1]}.12", f"{IDS[0]}.3 {IDS[1]}.9", [1], "version"),
        ("genes", "CD4 ACTB C3", "C3 Actb Cd4", [2, 1, 0], "case"),
        ("genes", "CD4 CD8A Cd19", "CD19 CD4 CD8A", [1, 2, 0], "case"),
        ("genes", "wg Antp dl", "Antp Dl wg", [2, 0, -1], None),
        ("cells", f"{A}-1 {C}-1", f"{C} {A}", [1, 0], "suffix"),
        ("cells", f"{A} {C}", f"{C}-1 {A}-1", [1, 0], "suffix"),
        ("cells", f"{A}-1", f"{C}-1_2 {A}-1_2", [1], "suffix"),
        ("cells", f"{A}-1-0", f"{C} {A}", [1], "suffix"),
        ("cells", f"{A}.1", f"{A}-2 {A}-1", [1], "punctuation"),
        ("cells", f"{A}-1", f"{A}-2", [-1], None),
        ("cells", "plate_2 c3", "plate c", [-1, -1], None),
        ("samples", "X0h WT.1", "wt-1 0h", [1, 0], "ignoring"),
        ("samples", "bam/s1.sorted.bam s2Aligned.sortedByCoord.out.bam", "s2 s1", [1, 0], "file endings"),
    ],
)
@capture_messages()
def test_names_match_across_spellings(axis, queries, targets, expected, message):
    assert match_names(queries.split(), targets.split(), axis).tolist() == expected
    assert message in get_captured_messages()[0] if message else not get_captured_messages()


@pytest.mark.parametrize(
    ("axis", "queries", "targets"),
    [
        ("cells", f"{A}-1 {A}-2", A),
        ("cells", A, f"{A}-1 {A}-2"),
        ("cells", "a a b c", "a a c b"),
        ("samples", "s1", "one/s1.bam two/s1.bam"),
        ("samples", "Wt", "WT wt"),
    ],
)
def test_ambiguous_cells_and_samples_are_refused(axis, queries, targets):
    with pytest.raises(InputError, match="ambiguous"):
        match_names(queries.split(), targets.split(), axis)


def test_a_repeated_symbol_is_matched_only_by_its_id():
    queries = pd.DataFrame({"gene_ids": IDS[:3]}, ["TBCE", "TBCE", "CD4"])
    targets = pd.DataFrame({"feature_name": ["CD4", "TBCE", "TBCE"]}, [IDS[2], IDS[3], IDS[0] + ".2"])
    with pytest.warns(ExprmixWarning, match="ambiguous.*TBCE"):
        assert match_names(queries, targets, "genes").tolist() == [2, -1, 0]


def test_ids_outrank_names_that_were_made_unique():
    queries, targets = (pd.DataFrame({"gene_ids": ids}, ["TBCE", "TBCE-1"]) for ids in (IDS[:2], IDS[1::-1]))
    assert match_names(queries, targets, "genes").tolist() == [1, 0]


def test_row_numbers_name_no_gene_and_entrez_ids_may_be_floats():
    queries, targets = (pd.DataFrame({"id": [1, 2, 3], "symbol": list(names)}) for names in ("abc", "cab"))
    assert match_names(queries, targets, "genes").tolist() == [1, 2, 0]
    var = pd.DataFrame({"Entrez ID": [np.nan, 7157, 672]}, list("abc"))
    assert match_names(["672", ""], var, "genes").tolist() == [2, -1]


def test_symbols_replace_only_ids():
    var = pd.DataFrame({"gene": IDS, "feature_name": pd.Categorical(["CD4", None, "NA", "NA"])}, IDS)
    assert list(get_gene_symbols(var)) == ["CD4", *IDS[1:]]
    assert list(get_gene_symbols(var.set_axis(list("abcd")))) == list("abcd")


@given(*[st.lists(st.text("aA-.1", max_size=3), unique=True, max_size=12)] * 2)
def test_exact_names_always_pair_and_none_is_used_twice(queries, targets):

    with suppress_messages():
        indices = match_names(queries, targets, "genes")
    assert len(set(indices[indices >= 0])) == (indices >= 0).sum()
    assert all(targets[index] == name for name, index in zip(queries, indices, strict=True) if name and name in targets)
