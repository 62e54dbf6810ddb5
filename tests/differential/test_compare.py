import tracemalloc

import anndata
import dask.array
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from sklearn.metrics import normalized_mutual_info_score

import exprmix as em
from exprmix.cli import main
from exprmix.stats.qvalues import select_significant

PAIRED = {"sample_key": "sample", "block_key": "donor"}


@pytest.fixture
def study():
    return em.simulate.conditions(5, 300, 300, abundance_fold=3)


@pytest.fixture
def small_study():
    return em.simulate.conditions(3, 60, 100)


def run_comparison(adata, key="condition", **options):
    return em.tl.compare(adata, key, **(PAIRED | {"groupby": "true_type"} | options))


def test_abundance_activity_and_expression_changes_are_detected(study):
    result, responding = run_comparison(study), set(study.var_names[study.var["responds"]])
    assert [*select_significant(result.abundance)["group"]] == ["0"] and result.reference == "control"
    assert result.abundance["lower"][0] < np.log2(3) < result.abundance["upper"][0]
    called = select_significant(result.expression)
    assert called["gene"].isin(responding).mean() > 0.85 and set(called["gene"]) >= responding
    (genes,) = result.programmes["genes"].str.split(", ")
    assert set(genes) <= responding and len(genes) > 0.7 * len(responding)
    assert len(select_significant(result.activity).query("lower > 1")) == 6


def test_depletion_of_a_large_group_leaves_other_abundances_unchanged():
    adata = em.simulate.conditions(6, 1000, 50, abundance_fold=1, response_fold=1)
    is_removed = (adata.obs["true_type"] == "1") & (adata.obs["condition"] == "treated") & (np.arange(12_000) % 10 > 0)
    result = run_comparison(adata[~is_removed])
    assert [*select_significant(result.abundance)["group"]] == ["1"] and select_significant(result.expression).empty
    assert result.abundance["log2_fold_change"].drop(1).abs().max() < 0.35


def test_burst_in_one_cell_is_not_significant():
    adata = em.simulate.conditions(3, 60, 300, response_fold=1)
    counts = adata.X.toarray()
    counts[:, 0] = 0
    counts[[0, -1], 0] = 1, 400
    adata.X, adata.obs["true_type"] = counts, "all"
    assert run_comparison(adata).expression.set_index("gene")["qvalue"]["gene1"] > 0.05


def test_three_conditions_with_reference_and_covariate():
    adata = em.simulate.conditions(8, 150, 300, paired=False)
    number = adata.obs["sample"].str[6:].astype(int)
    adata.obs["arm"], adata.obs["age"] = np.select([number > 8, number > 4], ["drug", "sugar"], "water"), number % 3
    result = run_comparison(adata, "arm", block_key=None, reference="water", covariates="age")
    called = select_significant(result.expression)["condition"].value_counts()
    assert result.conditions == ["water", "drug", "sugar"] and called.get("sugar", 0) < 0.1 * called["drug"]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"sample_key": "condition", "block_key": None}, "no replicates"),
        ({"sample_key": "donor"}, "varies within the samples"),
        ({"block_key": "sample"}, "confounded with 'sample'"),
        ({"covariates": ["condition"]}, "confounded with 'condition'"),
        ({"reference": "mock"}, "control, treated"),
        ({"groupby": "condition"}, "whole samples"),
        ({"groupby": None}, "Run exprmix.tl.states"),
    ],
)
def test_untestable_designs_are_rejected(study, options, reason):
    with pytest.raises(em.InputError, match=reason):
        run_comparison(study, **options)


def test_group_in_one_condition_is_tested_for_abundance_only(study):
    result = run_comparison(study[(study.obs["true_type"] != "3") | (study.obs["condition"] == "treated")])
    assert "3" in [*select_significant(result.abundance)["group"]] and "3" not in [*result.expression["group"]]
    assert result.notes[-1].endswith(": 3.") and len(em.pl.volcano(result).axes) == 6


def test_lazy_and_dask_results_equal_in_memory_result(study, tmp_path):
    em.io.write_h5ad(study, tmp_path / "study.h5ad")
    dask_adata = anndata.AnnData(dask.array.from_array(study.X, (700, 120), asarray=False), study.obs, study.var)
    for adata in (em.read(tmp_path / "study.h5ad", lazy=True), dask_adata):
        pd.testing.assert_frame_equal(run_comparison(adata).expression, run_comparison(study).expression)


def test_default_groups_are_the_stored_clusters():
    adata = em.simulate.conditions(4, 200, 400, abundance_fold=1, response_fold=10)
    em.tl.states(adata, 3, exclude_genes=[*adata.var_names[adata.var["responds"]]])
    result = em.tl.compare(adata, "condition", **PAIRED)
    sizes = result.samples.groupby("group")["cells"].sum()
    assert sizes.to_dict() == adata.obs["state_cluster"].value_counts().to_dict()


def test_condition_specific_clusters_warn_at_the_call_site():
    adata = em.simulate.conditions(4, 200, 400, abundance_fold=1, response_fold=10)
    em.tl.states(adata)
    with pytest.warns(em.ExprmixWarning, match="nearly absent from some condition") as caught:
        result = em.tl.compare(adata, "condition", **PAIRED)
    assert caught[0].filename == __file__
    assert [*result.abundance["group"]] == [*adata.obs["state_cluster"].cat.categories]


@pytest.mark.parametrize(
    ("control", "treated"),
    [
        ("pre", "post"),
        ("before", "after"),
        ("Pre-treatment", "Post-treatment"),
        ("uninfected", "infected"),
        ("naive", "activated"),
        ("PBS", "LPS"),
        ("WT_untreated", "WT_drug"),
        ("healthy control", "COVID"),
    ],
)
def test_control_is_the_default_reference(small_study, control, treated):
    small_study.obs["condition"] = small_study.obs["condition"].map({"control": control, "treated": treated})
    result = run_comparison(small_study)
    for table in (result.abundance, result.expression):
        assert set(zip(table["condition"], table["reference"], strict=True)) == {(treated, control)}
    is_responding = result.expression["gene"].isin(small_study.var_names[small_study.var["responds"]])
    assert result.expression["log2_fold_change"][is_responding].median() > 1


@pytest.mark.parametrize("names", [("young", "old"), ("WT", "DMSO"), ("A", "B"), ("term", "pre-eclampsia")])
def test_reference_without_a_control_needs_an_order_or_an_argument(small_study, names):
    conditions = small_study.obs["condition"].map(dict(zip(("control", "treated"), names, strict=True)))
    small_study.obs["condition"] = pd.Categorical(conditions, names)
    with pytest.raises(em.InputError, match="--reference"):
        run_comparison(small_study)
    small_study.obs["condition"] = pd.Categorical(conditions, names, ordered=True)
    assert run_comparison(small_study).reference == names[0]
    assert run_comparison(small_study, reference=names[1]).reference == names[1]


def test_figures_label_the_contrast(small_study):
    result = run_comparison(small_study)
    assert "treated against control" in em.pl.abundance(result).get_supxlabel()
    assert "treated over control" in em.pl.volcano(result).get_supxlabel()


@pytest.mark.parametrize(
    ("key", "spelling"), [("condition", "Control"), ("condition", "control "), ("donor", "Donor1")]
)
def test_two_spellings_of_one_level_are_rejected(small_study, key, spelling):
    small_study.obs.loc[small_study.obs["sample"] == "sample1", key] = spelling
    with pytest.raises(em.InputError, match="has both") as error:
        run_comparison(small_study)
    assert repr(spelling) in str(error.value) and repr(spelling.strip().lower()) in str(error.value)


def test_off_tissue_spots_are_excluded(small_study):
    small_study.obs["in_tissue"] = np.arange(small_study.n_obs) % 4 > 0
    expected = run_comparison(small_study[small_study.obs["in_tissue"]])
    pd.testing.assert_frame_equal(run_comparison(small_study).expression, expected.expression)


@pytest.mark.parametrize("options", [{}, {"block_key": None, "covariates": "donor"}])
def test_memory_is_linear_in_the_number_of_paired_samples(options):
    def measure_peak(donor_count):
        counts = np.random.default_rng(0).negative_binomial(10, 0.2, (6 * donor_count, 100))
        samples = np.arange(len(counts)) // 3
        obs = pd.DataFrame({"sample": samples, "donor": samples // 2, "condition": samples % 2, "true_type": "all"})
        adata = anndata.AnnData(counts, obs.rename(str).astype(str))
        tracemalloc.start()
        try:
            assert len(run_comparison(adata, threads=1, **options).expression) == 100
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    measure_peak(5)  # imports
    assert measure_peak(200) < 5 * measure_peak(50)


def test_command_writes_comparison_tables_and_escaped_report(study, tmp_path):
    study.obs["condition"] = study.obs["condition"].replace("treated", "<b>$x^$")
    em.io.write_h5ad(study, tmp_path / "study.h5ad")
    arguments = ["states", str(tmp_path / "study.h5ad"), "-o", str(tmp_path / "out"), "--condition-key", "condition"]
    assert "--sample-key" in CliRunner().invoke(main, arguments).output
    for _ in range(2):  # the second run replaces the first
        run = CliRunner().invoke(main, [*arguments, "--sample-key", "sample", "--block-key", "donor"])
        assert run.exit_code == 0, run.output
    abundance, report = pd.read_csv(tmp_path / "out/abundance.csv"), (tmp_path / "out/report.html").read_text("utf-8")
    assert len(abundance) == 6 and len(select_significant(abundance)) == 1
    assert "times as many" in report and "rises" in report and "<b>$" not in report


def test_interferon_changes_expression_and_not_abundance(shared):
    directory = shared / "data/counts"
    adata = anndata.read_h5ad(directory / "kang_ifnb.h5ad")
    adata.obs = adata.obs.join(pd.read_csv(directory / "kang_ifnb_samples.tsv", sep="\t", index_col=0))
    em.tl.states(adata, batch_key="sample")
    assert normalized_mutual_info_score(adata.obs["state_cluster"], adata.obs["condition"]) < 0.03
    result = run_comparison(adata, groupby="label")
    peer = pd.read_csv(directory / "kang_ifnb_edger.tsv.gz", sep="\t").rename(columns={"label": "group"})
    merged = peer.merge(result.expression, "left", ["group", "gene"], suffixes=("_edger", ""))
    assert (merged.query("qvalue_edger < 0.01")["qvalue"] <= 0.05).mean() >= 0.95 and select_significant(
        result.abundance
    ).empty
    assert merged["log2_fold_change"].corr(merged["log2_fold_change_edger"]) >= 0.95
    increased = select_significant(result.activity).query("state == 'response 1' and lower > 0")
    assert "ISG15" in result.programmes["title"].iloc[0] and set(increased["group"]) >= set(peer["group"])
