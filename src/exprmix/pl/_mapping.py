"""Figures of the results of `tl.annotate` and `tl.deconvolve`."""

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from exprmix.io.positions import get_off_tissue_mask
from exprmix.pl._style import draw_relative_heatmap, get_axes, truncate_label
from exprmix.storage.mapping import StoredMapping

_PROBABILITY_BANDS = {"0.9 or more": (0.9, "#08519c"), "0.5 to 0.9": (0.5, "#6baed6"), "Under 0.5": (0, "#c6dbef")}
_MAX_MIXTURE_LABELS, _MAX_PANELS, _MAX_COLUMNS = 40, 24, 6


def labels(adata: AnnData, *, key: str = "predicted", ax: Axes | None = None) -> Axes:
    """Plot the number of cells with each label, stacked by the label's probability.

    Parameters
    ----------
    adata
        Holds the result of `tl.annotate`.
    key
        Its `key_added`.
    ax
        The axes to draw on; by default those of a new figure.

    Returns
    -------
    The axes.
    """
    stored = StoredMapping("annotate", key)
    predicted, probability = stored.read(adata, "label"), stored.read(adata, "probability")
    order = predicted.value_counts().index
    ax, starts = get_axes(ax, (7.5, 1.5 + 0.25 * (len(order) + 1))), np.zeros(len(order))
    for band, (min_probability, colour) in _PROBABILITY_BANDS.items():
        ends = predicted[probability >= min_probability].value_counts()[order].to_numpy()
        ax.barh(range(len(order)), ends - starts, left=starts, color=colour, label=band)
        starts = ends
    ax.barh(len(order), predicted[~get_off_tissue_mask(adata.obs)].isna().sum(), color="0.6")
    ax.set_yticks(range(len(order) + 1), [*(truncate_label(name, 32) for name in order), "(unassigned)"])
    ax.set(xlabel="Cells", ylim=(len(order) + 0.6, -0.6))
    ax.legend(title="Probability", frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def label_genes(adata: AnnData, *, key: str = "predicted", ax: Axes | None = None) -> Axes:
    """Plot a heat map of the reference's markers in the query's cells, by label. Correct labels give a diagonal.

    Parameters
    ----------
    adata, key, ax
        As in `labels`.

    Returns
    -------
    The axes.
    """
    markers = StoredMapping("annotate", key).read(adata, "about")["markers"]
    levels = pd.DataFrame(markers["levels"], markers["genes"], markers["labels"])
    ax = get_axes(ax, (3.6 + 0.28 * levels.shape[1], 2.4 + 0.15 * max(len(levels), 8)))
    draw_relative_heatmap(ax, levels.to_numpy(), levels.index, "label")
    ax.set_xticks(range(levels.shape[1]), map(truncate_label, levels.columns), rotation=90, fontsize="small")
    return ax


def fractions(adata: AnnData, *, key: str = "fractions") -> Figure:
    """Plot a panel for each of up to 24 types: each mixture's fraction and interval, or a histogram if over 40.

    Parameters
    ----------
    adata
        Holds the result of `tl.deconvolve`.
    key
        Its `key_added`.

    Returns
    -------
    The figure.
    """
    stored = StoredMapping("deconvolve", key)
    cells, lower, upper = (stored.read(adata, part) for part in ("cells", "lower", "upper"))
    types = cells.columns[cells.mean().rank(ascending=False, method="first", na_option="bottom") <= _MAX_PANELS]
    panels: list[tuple[str, pd.Series]] = [(name, cells[name]) for name in types]
    panels.append(("Unexplained RNA", stored.read(adata, "unexplained")))
    has_labels, n_rows = adata.n_obs <= _MAX_MIXTURE_LABELS, -(-len(panels) // _MAX_COLUMNS)
    n_columns, height = -(-len(panels) // n_rows), 0.9 + (0.2 * adata.n_obs if has_labels else 1.2)
    size = (1.2 + 1.8 * n_columns, 0.3 + n_rows * height)
    figure, grid = pyplot.subplots(n_rows, n_columns, sharey=has_labels, squeeze=False, figsize=size)
    figure.set_layout_engine("constrained")
    for index, ax in enumerate(grid.flat):
        if index >= len(panels):
            ax.set_visible(False)
            continue
        (name, values), colour = panels[index], "#08519c" if index < len(types) else "0.45"
        if not has_labels:
            ax.hist(values.dropna(), bins=20, range=(0, 1), color=colour)
        else:
            ax.plot(values, range(adata.n_obs), "o", color=colour, markersize=4, clip_on=False)
            if index < len(types):
                ax.hlines(range(adata.n_obs), lower[name], upper[name], color=colour, linewidth=1)
        ax.set(xlim=(0, 1), xticks=[0, 0.5, 1])
        ax.set_title(truncate_label(name), fontsize="medium")
    if has_labels:
        names = [truncate_label(name, 24) for name in adata.obs_names]
        grid[0, 0].set_yticks(range(adata.n_obs), names, fontsize="small")
        grid[0, 0].set_ylim(adata.n_obs - 0.5, -0.5)
    figure.supxlabel("Fraction of cells" + ", with its 95% interval" * has_labels, fontsize="medium")
    return figure
