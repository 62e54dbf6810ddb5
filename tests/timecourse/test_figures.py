import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from matplotlib import pyplot

import exprmix as em
from exprmix.pl._style import get_palette

TIMES = [0, 1, 2, 10, 24]


@pytest.fixture
def adata():
    return em.tl.patterns(em.simulate.time_courses((12, 8, 6, 4, 3), TIMES), 5, method="anneal", copy=True)


def get_titles(figure):
    return [ax.get_title() for ax in figure.axes if ax.get_visible()]


def test_panel_draws_members_and_mean_at_sampled_times(adata):
    figure = em.pl.patterns(adata, ncols=3)
    assert [ax.get_visible() for ax in figure.axes] == [True] * 5 + [False]
    assert [bool(ax.get_ylabel()) for ax in figure.axes[:5]] == [True, False, False, True, False]
    assert "0 to 1" in figure.axes[0].get_ylabel()
    assert len({ax.get_ylim() for ax in figure.axes[:5]}) == 1
    for number, ax in enumerate(figure.axes[:5], 1):
        members = adata.varm["patterns"][adata.var["pattern"] == str(number)]
        assert ax.get_title().startswith(f"Cluster {number} ({len(members)} gene")
        np.testing.assert_allclose([line[:, 1] for line in ax.collections[0].get_segments()], members)
        np.testing.assert_allclose(ax.lines[0].get_xydata(), np.c_[TIMES, members.mean(axis=0)])


def test_conditions_are_overlaid_from_shared_baseline():
    adata = AnnData(np.random.default_rng(0).normal(size=(5, 9)))
    adata.obs_names = ["0h", "wt_7h", "wt_30h", "ko_7h", "ko_30h"]
    with pytest.warns(em.ExprmixWarning, match="too short to test"):
        figure = em.pl.patterns(em.tl.patterns(adata, 1, copy=True))
    wt, ko = figure.axes[0].lines
    assert [*wt.get_xdata()] == [*ko.get_xdata()] == [*figure.axes[0].get_xticks()] == [0, 7, 30]
    assert wt.get_ydata()[0] == pytest.approx(ko.get_ydata()[0])
    assert [text.get_text().strip() for text in figure.legends[0].texts] == ["wt", "ko"]


def test_gene_courses_draws_excluded_gene_with_replicates():
    adata = em.simulate.time_courses((5, 5), range(4), replicates=3)
    em.tl.patterns(adata, 2, exclude_genes="gene3")
    (ax,) = em.pl.gene_courses(adata, "gene3").axes
    means, samples = ax.lines
    np.testing.assert_allclose(samples.get_ydata(), adata.X[:, 2])
    np.testing.assert_allclose(means.get_ydata(), adata.X[:, 2].reshape(4, 3).mean(1))


def test_plots_draw_on_supplied_axes(adata):
    figure, axes = pyplot.subplots(1, 6)
    assert em.pl.patterns(adata, ax=axes[:5]) is figure
    assert em.pl.pattern_heatmap(adata, ax=axes[5]) is axes[5]
    with pytest.raises(em.InputError, match="as many axes"):
        em.pl.patterns(adata, ax=axes[:2])


def test_heatmap_is_sorted_by_cluster_and_score(adata):
    order = adata.var.reset_index().sort_values(["pattern", "pattern_score"], ascending=[True, False]).index
    np.testing.assert_array_equal(em.pl.pattern_heatmap(adata).images[0].get_array(), adata.varm["patterns"][order])


def test_annealing_trace_matches_result_and_missing_k_curve_raises(adata):
    plotted = em.pl.annealing_trace(adata).lines[0].get_ydata()
    np.testing.assert_array_equal(plotted, adata.uns["patterns"]["annealing"]["trace"]["energy"])
    with pytest.raises(em.InputError, match="k='auto'"):
        em.pl.pattern_k_curve(adata)


@pytest.mark.parametrize(
    ("labels", "k", "expected"),
    [
        ([0, 0, 2, -1], 3, ["0 (2 genes)", "1 (0 genes)", "2 (1 gene)"]),
        ([1.0, 1.0, 2.0, np.nan], 3, ["1 (2 genes)", "2 (1 gene)", "3 (0 genes)"]),
        (["c10", "c2", "c2", None], None, ["c2 (2 genes)", "c10 (1 gene)"]),
    ],
)
def test_plot_cluster_patterns_accepts_mapping(labels, k, expected):
    data = {"expression": em.zscore_rows(np.eye(4)), "genes": pd.DataFrame({"label": labels})}
    figure = em.plot_cluster_patterns(data, "label", k, show_centroid=False)
    assert get_titles(figure) == [f"Cluster {title}" for title in expected]
    assert [ax.axison for ax in figure.axes if ax.get_visible()] == ["0 genes" not in title for title in expected]
    assert "z-score" in figure.axes[0].get_ylabel()
    assert not figure.axes[0].lines


def test_plot_cluster_patterns_aligns_labels_by_gene_name():
    expression = pd.DataFrame([[1, 2], [7, 5]], ["a", "b"], ["2h", "0h"])
    figure = em.plot_cluster_patterns({"expression": expression, "genes": pd.DataFrame({"c": {"b": 0, "a": 1}})}, "c")
    assert figure.axes[0].lines[0].get_xydata().tolist() == [[0, 5], [2, 7]]


def test_plot_cluster_patterns_scales_only_stored_clusters(adata):
    assert "0 to 1" in em.plot_cluster_patterns(adata, "pattern").axes[0].get_ylabel()
    plotted = em.plot_cluster_patterns(adata, "true_pattern").axes[0].lines[0].get_ydata()
    np.testing.assert_allclose(plotted, adata[:, adata.var["true_pattern"] == "1"].X.mean(axis=1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda adata: em.plot_cluster_patterns(adata, "nope"), "no column 'nope'"),
        (lambda adata: em.plot_cluster_patterns(adata, "pattern", 2), "does not fit"),
        (lambda adata: em.plot_cluster_patterns(adata.X, "pattern"), "Pass an AnnData"),
        (lambda adata: em.plot_cluster_patterns({"expression": adata.X, "genes": adata.var}, "pattern"), "Rows are"),
        (lambda adata: em.pl.patterns(adata, ncols=0), "ncols"),
        (lambda adata: em.pl.patterns(adata, key="other"), "no patterns"),
    ],
)
def test_invalid_arguments_raise_input_error(adata, call, message):
    with pytest.raises(em.InputError, match=message):
        call(adata)


def test_palette_has_no_duplicates():
    assert len(set(get_palette(50))) == 50
