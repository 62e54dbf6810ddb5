import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from scipy import stats

import exprmix as em


@pytest.fixture
def adata():
    adata = em.simulate.time_courses((40, 30, 20))
    adata.X[:, :10] = 1
    return em.tl.patterns(adata, 3, copy=True)


def test_pvalues_equal_fisher_test_on_clustered_genes(adata):
    rng = np.random.default_rng(0)
    sets = {f"set{n}": [*rng.choice(adata.var_names, 4 + 3 * n), "absent"] for n in range(8)}
    genes, expected = adata.var["pattern"].dropna(), {}
    for group in "123":
        for name, members in sets.items():
            counts = pd.crosstab(genes == group, genes.index.isin(members))
            expected[group, name] = stats.fisher_exact(counts, alternative="greater").pvalue
    expected = pd.DataFrame({"pvalue": expected}).assign(qvalue=lambda f: stats.false_discovery_control(f["pvalue"]))
    result = em.tl.enrichment(adata, sets).set_index(["group", "gene_set"])
    np.testing.assert_allclose(result[["pvalue", "qvalue"]], expected.loc[result.index])
    assert (expected.drop(result.index)["pvalue"] == 1).all()
    for (group, name), shared in result["genes"].items():
        assert set(shared.split(", ")) == set(sets[name]) & set(genes.index[genes == group])


def test_case_is_ignored_if_most_genes_then_match(adata):
    result = em.tl.enrichment(adata, {"second": adata.var_names[adata.var["pattern"] == "2"].str.upper()})
    assert list(result["group"]) == ["2"]


def test_states_are_tested_by_markers():
    markers = pd.DataFrame({"state": np.repeat(["B", "T"], 50), "gene": [f"g{n}" for n in range(50)] * 2})
    markers["qvalue"] = np.tile(np.repeat([0.001, 0.9], [10, 40]), 2)
    markers["log2_fold_change"], markers["expression"] = np.repeat([2, -2], 50), np.tile(np.arange(50) < 45, 2)
    result = em.tl.enrichment(AnnData(uns={"states": {"markers": markers}}), {"s": ["g0", "g1", "g20"]}, key="states")
    assert result[["group", "overlap", "group_size", "set_size"]].to_numpy().tolist() == [["B", 2, 10, 3]]
    assert result["pvalue"][0] == pytest.approx(stats.fisher_exact([[2, 8], [1, 34]], alternative="greater").pvalue)
    markers["qvalue"] = 1.0
    assert em.tl.enrichment(AnnData(uns={"states": {"markers": markers}}), {"s": ["g0", "g1"]}, key="states").empty


@pytest.mark.parametrize(
    ("sets", "key", "message"),
    [
        ({"s": ["TP53"]}, "patterns", "name none of the genes"),
        ({}, "patterns", "name none of the genes"),
        ({"s": "gene20"}, "patterns", "list of genes"),
        ({"s": ["gene20"]}, "states", "no markers"),
        ({"s": ["gene20"]}, "other", "no patterns"),
    ],
)
def test_invalid_input_is_rejected(adata, sets, key, message):
    with pytest.raises(em.InputError, match=message):
        em.tl.enrichment(adata, sets, key=key)


@pytest.fixture
def adata_with_ids():
    adata = em.simulate.time_courses((12, 10, 8))
    adata.var["feature_name"] = [f"Sym{number}" for number in range(30)]
    adata.var_names = [f"ENSG{number:011}.2" for number in range(30)]
    return adata


def test_sets_match_by_id_or_symbol_and_show_symbols(adata_with_ids):
    em.tl.patterns(adata_with_ids, 3)
    late = adata_with_ids.var.loc[adata_with_ids.var["pattern"] == "3", "feature_name"]
    for sets in ({"a": late.str.upper()}, {"a": late.index.str[:-2]}, {"a": late, "b": late.index}):
        result = em.tl.enrichment(adata_with_ids, sets)
        assert result[["group", "genes"]].to_numpy().tolist() == [["3", ", ".join(late)]] * len(sets)
    labels = em.pl.pattern_heatmap(adata_with_ids).child_axes[0].get_yticklabels()
    assert {label.get_text() for label in labels} == set(adata_with_ids.var["feature_name"])


def test_command_matches_and_shows_symbols(adata_with_ids, command, tmp_path):
    late = adata_with_ids.var.loc[adata_with_ids.var["true_pattern"] == "3", "feature_name"]
    adata_with_ids.write_h5ad(tmp_path / "course.h5ad")
    (tmp_path / "sets.gmt").write_text("\t".join(["late", "", *late]))
    output_directory = command(tmp_path / "course.h5ad", "-k", 3, "--gene-sets", tmp_path / "sets.gmt").output_directory
    assert list(pd.read_csv(output_directory / "enrichment.csv")["genes"]) == [", ".join(late)]
    assert list(pd.read_csv(output_directory / "clusters.csv").query("cluster == 3")["feature_name"]) == list(late)
    visible_html, scripts = (output_directory / "report.html").read_text().split("<script", 1)
    assert "ENSG0" not in visible_html and "ENSG0" in scripts


def test_state_enrichment_uses_symbol_column(shared):
    case = shared / "cases/symbols_in_var_column"
    cells = em.read(case / "cells.h5ad")
    em.tl.states(cells, 2)
    em.tl.markers(cells)
    result = em.tl.enrichment(cells, case / "markers.gmt", key="states").groupby("group", observed=True).head(1)
    assert set(result["gene_set"]) == {"alpha", "beta"}
    assert set(", ".join(result["genes"]).split(", ")) <= set(cells.var["feature_name"])


@pytest.mark.filterwarnings("ignore:.*names are not unique")
def test_duplicate_genes_count_once_and_unclustered_genes_are_excluded(adata):
    assert em.tl.enrichment(adata, {"flat": adata.var_names[:10]}).empty
    late = adata.var_names[adata.var["pattern"] == "3"]
    adata.var_names = adata.var_names.where(adata.var_names != late[0], late[1])
    assert list(em.tl.enrichment(adata, {"late": late})["overlap"]) == [len(late) - 1]
