"""Results are invariant to the order of columns, of a sheet's rows and of categories."""

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from hypothesis import given, settings
from hypothesis import strategies as st

import exprmix as em
from exprmix._core.messages import suppress_messages
from exprmix.design.columns import read_time_column

pytestmark = pytest.mark.filterwarnings("ignore::exprmix.ExprmixWarning", "ignore:Observation names are not unique")

TISSUES = ["liver", "heart", "brain", "lung", "kidney", "spleen"]
IDS = [f"GSM{100 + row}" for row in range(12)]
DESIGNS = {
    "times alone": (IDS, {"time": np.repeat([0, 1, 4, 9], 3)}),
    "conditions and donors": (
        IDS,
        {"time": np.repeat([0, 1, 4], 4), "diet": ["lean", "rich"] * 6, "donor": list("xxyy") * 3},
    ),
    "stages": (IDS, {"stage": np.repeat(["egg", "larva", "pupa", "adult"], 3)}),
    "names": ([f"{name}_{hour}h" for name in ("WT", "KO") for hour in range(6)], None),
    "equal names": (["0h", "1h", "4h", "9h"] * 3, None),
    "categories": ([f"{tissue}_rep{number}" for tissue in TISSUES for number in (1, 2)], None),
}


def simulate_table(names):
    rng = np.random.default_rng(0)
    means = rng.lognormal(5, 1, 120) * rng.lognormal(0, 0.5, (len(names), 120))
    return AnnData(rng.poisson(means), pd.DataFrame(index=names))


@pytest.mark.parametrize("design", DESIGNS)
@settings(max_examples=4, deadline=None)
@given(columns=st.permutations(range(12)), rows=st.permutations(range(12)))
def test_result_is_invariant_to_column_and_sheet_order(design, columns, rows):
    names, sheet = DESIGNS[design]
    adata, sheet = simulate_table(names), sheet and pd.DataFrame(sheet, names)
    expected = em.tl.patterns(adata, fdr=1, samples=sheet, copy=True)
    shuffled = em.tl.patterns(
        adata[columns].copy(), fdr=1, samples=None if sheet is None else sheet.iloc[rows], copy=True
    )
    pd.testing.assert_frame_equal(shuffled.var, expected.var)
    for table in ("points", "summary", "k_curve"):
        pd.testing.assert_frame_equal(shuffled.uns["patterns"][table], expected.uns["patterns"][table])
    assert list(shuffled.uns["patterns"]["samples"].index) == list(shuffled.obs_names)
    np.testing.assert_allclose(shuffled.varm["patterns_samples"], expected.varm["patterns_samples"][:, columns])


@pytest.mark.parametrize("names", [TISSUES, [f"cluster_{number}" for number in (0, 2, 4, 6, 8, 10)]])
def test_categories_are_not_tested_for_smoothness(names):
    adata, reversed_adata = simulate_table(names), simulate_table(names)[::-1].copy()
    for table in (adata, reversed_adata):
        em.tl.patterns(table)
    assert adata.var["pattern_qvalue"].isna().all() and not adata.uns["patterns"]["points"]["ordered"].any()
    pd.testing.assert_frame_equal(adata.var, reversed_adata.var)


@pytest.mark.parametrize(
    ("heading", "values", "stages"),
    [
        ("leiden", pd.Categorical(["10", "0", "2"]), "0 2 10"),
        ("seurat_clusters", [5, 0, 2], "0 2 5"),
        ("RNA_snn_res.0.5", [5.0, 0.0, 2.0], "0 2 5"),
        ("assignment", [2, 0, 1], "0 1 2"),
        ("tissue", ["liver", "heart", "brain"], "brain heart liver"),
        ("annotation", ["T1", "NK", "B"], "B NK T1"),
        ("stage", ["shield", "dome", "bud"], "bud dome shield"),
        ("stimulus", ["LPS", "PBS", "IFN"], "PBS IFN LPS"),
    ],
)
def test_columns_of_labels_are_categories(heading, values, stages):
    with suppress_messages():
        design = read_time_column(pd.Series(values, name=heading))
    assert (design.is_ordered, design.unit) == (False, "")
    assert " ".join(np.array(design.stages)[np.argsort(design.times)]) == stages


@pytest.mark.parametrize(
    ("heading", "values", "times", "unit"),
    [
        ("day", pd.Categorical(["2", "0", "1"]), [2, 0, 1], "d"),
        ("age", [3, 1, 2], [3, 1, 2], ""),
        ("group", [24, 0, 6], [24, 0, 6], ""),
        ("group", ["1d", "0h", "6h"], [24, 0, 6], "h"),
        ("leiden", pd.Categorical(["0", "1", "2"], ["2", "0", "1"], ordered=True), [1, 2, 0], ""),
        ("stage", pd.Categorical(["bud", "dome", "shield"], ["dome", "shield", "bud"]), [2, 0, 1], ""),
        ("dpt_pseudotime", [0.5, 0, 1], [0.5, 0, 1], ""),
        ("dpt", [0.5, 0, 1], [0.5, 0, 1], ""),
        ("UMAP_y", [0.5, 0, 4], [0.5, 0, 4], ""),
        ("time_s", [0.5, 0, 4], [0.5, 0, 4], "s"),
    ],
)
def test_ordered_columns_give_times_and_unit(heading, values, times, unit):
    with suppress_messages():
        design = read_time_column(pd.Series(values, name=heading))
    assert (design.is_ordered, list(design.times), design.unit) == (True, times, unit)


def test_many_clusters_are_not_binned():
    cells = simulate_table([f"cell{number}" for number in range(120)])
    cells.obs["leiden"] = np.arange(120) // 2
    em.tl.patterns(cells, 2, groupby="leiden")
    assert list(cells.uns["patterns"]["points"].index) == [str(number) for number in range(60)]


def test_categories_are_not_plotted_or_described_as_times(command):
    adata = simulate_table(DESIGNS["categories"][0])
    run = command(adata.to_df().T.add_prefix("g", axis=0), "-k", 2, "--fdr", 1)
    report = (run.output_directory / "report.html").read_text()
    assert "change between categories" in run.output
    assert not [text for text in ("over time", "time of peak", "Time course") if text in run.output + report]
    assert set(pd.read_csv(run.output_directory / "clusters.csv")["peak_category"]) == set(TISSUES)
    panel = em.pl.patterns(em.tl.patterns(adata, 1, fdr=1, copy=True)).axes[0]
    assert panel.get_xlabel() == "Category" and {line.get_linestyle() for line in panel.lines} == {"None"}
