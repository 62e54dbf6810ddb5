from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData

import exprmix as em


def get_plotted_weights(ax):
    """Return the weights (bars x states), and each bar's width."""
    tops = np.array([patch.get_data().values for patch in ax.patches[::-1]]).T
    return np.diff(tops, prepend=0), np.diff(ax.patches[0].get_data().edges)


def test_structure_plot_draws_each_cell_once(fitted):
    ax = em.pl.states(fitted, "true_state")
    np.testing.assert_allclose(np.sort(get_plotted_weights(ax)[0], 0), np.sort(fitted.obsm["states"], 0), atol=1e-6)
    assert [label.get_text() for label in ax.get_xticklabels()] == ["0", "1", "2", "3"]


def test_structure_plot_averages_cells_and_widens_rare_groups():
    weights = np.random.default_rng(0).dirichlet(np.full(30, 0.1), 300_000)
    obs = pd.DataFrame({"state": weights.argmax(1), "kind": ["rare"] * 30 + ["common"] * 299_970}).rename(str)
    adata = AnnData(obs=obs, obsm={"states": weights}, uns={"states": {"format": 1, "names": [*range(30)]}})
    ax = em.pl.states(adata, "kind")
    bars, widths = get_plotted_weights(ax)
    assert len(bars) < 1100 and widths[-20:].sum() > 0.015
    np.testing.assert_allclose(bars[:-20].mean(0), weights[30:].mean(0), atol=1e-4)
    assert len({patch.get_facecolor() for patch in ax.patches}) == 30
    ax.figure.canvas.draw()
    boxes = [text.get_window_extent() for text in ax.get_legend().get_texts()]
    assert all(ax.figure.bbox.contains(*box.max) and ax.figure.bbox.contains(*box.min) for box in boxes)
    assert not any(first.overlaps(second) for first, second in combinations(boxes, 2))


def test_structure_plot_bins_numeric_column_with_missing_values(fitted):
    fitted.obs["age"] = np.r_[np.nan, np.arange(599)]
    labels = [label.get_text() for label in em.pl.states(fitted, "age").get_xticklabels()]
    assert len(labels) == 11 and labels[-1] == "(missing)"


@pytest.mark.parametrize("has_markers", [False, True])
def test_heatmap_shows_markers_of_each_state(fitted, has_markers):
    if has_markers:
        em.tl.markers(fitted)
    ax = em.pl.state_genes(fitted, 5)
    assert (fitted.var["marker_of"][[label.get_text() for label in ax.get_yticklabels()]] >= 0).all()
    assert (ax.images[0].get_array().argmax(1) == np.repeat(range(4), 5)).all()


def test_composition_and_convergence_plots_match_result(fitted):
    bars, _ = get_plotted_weights(em.pl.composition(fitted, "true_state"))
    np.testing.assert_allclose(bars, em.tl.composition(fitted, "true_state"), atol=1e-6)
    assert (np.diff(em.pl.convergence(fitted).lines[0].get_ydata()) <= 0).all()
    with pytest.raises(em.InputError, match="'auto'"):
        em.pl.state_k_curve(fitted)


def test_plots_require_stored_result(cells):
    with pytest.raises(em.InputError, match=r"Run exprmix\.tl\.states"):
        em.pl.states(cells)
