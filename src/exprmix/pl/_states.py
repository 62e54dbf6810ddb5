"""Figures of cell states: stacked weights, and distinctive genes."""

from itertools import pairwise

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.patches import StepPatch

from exprmix import tl
from exprmix._core.identifiers import get_gene_symbols
from exprmix._core.messages import InputError
from exprmix._core.validation import check_integer
from exprmix.pl._style import (
    MAX_GROUP_LABELS,
    draw_relative_heatmap,
    encode_plot_groups,
    get_axes,
    get_palette,
    truncate_label,
)
from exprmix.storage.states import StoredStates

_MAX_BARS = 1000
_LEGEND_ROWS = 15


def states(adata: AnnData, groupby: str | None = None, *, key: str = "states", ax: Axes | None = None) -> Axes:
    """Plot each cell's weights as a stacked bar (a structure plot), grouped by a column of `obs` or dominant state.

    Where cells outnumber pixels, similar cells are averaged. Small groups are widened so that they can be seen, and a
    numeric column with many values is cut at its deciles. Cells without counts are omitted.

    Parameters
    ----------
    adata
        Holds the result of `tl.states`.
    groupby
        A column of `obs`.
    key
        The `key_added` of the fit.
    ax
        The axes to draw on; by default those of a new figure.

    Returns
    -------
    The axes.
    """
    stored = StoredStates(adata, key)
    weights, dominant, names = stored.weights, stored.dominant, stored.names
    codes, labels = encode_plot_groups(adata, groupby or stored.label_column)
    codes[dominant < 0] = -1
    by_group = np.argsort(codes, kind="stable")
    starts = np.searchsorted(codes[by_group], np.arange(len(labels) + 1))
    members = {
        label: by_group[start:stop]
        for label, (start, stop) in zip(labels, pairwise(starts), strict=True)
        if stop > start
    }
    if not members:
        raise InputError("No cell has counts in the fitted genes, so there is nothing to draw.")
    sizes = np.array([len(cells) for cells in members.values()])
    widths = np.maximum(sizes / sizes.sum(), min(0.02, 1 / len(sizes)))
    widths /= widths.sum()

    ax = get_axes(ax, (11.5, 4.4))
    bars = [
        _compute_bars(weights[cells], dominant[cells], int(width * _MAX_BARS) + 1)
        for cells, width in zip(members.values(), widths, strict=True)
    ]
    _draw_stacked_bars(ax, bars, widths, list(members), names)
    xlabel = f"{sizes.sum():,} cells, by {truncate_label(groupby, 40) if groupby else 'dominant state'}"
    ax.set(xlabel=xlabel, ylabel="Weight")
    return ax


def composition(adata: AnnData, sample_key: str, *, key: str = "states", ax: Axes | None = None) -> Axes:
    """Plot each sample's mean weights as a stacked bar.

    Parameters
    ----------
    adata
        Holds the result of `tl.states`.
    sample_key
        The column of `obs` that names each cell's sample.
    key
        The `key_added` of the fit.
    ax
        The axes to draw on; by default those of a new figure.

    Returns
    -------
    The axes.
    """
    table = tl.composition(adata, sample_key, key=key).fillna(0)
    ax = get_axes(ax, (float(np.clip(3.5 + 0.4 * len(table), 5, 11.5)), 4.4))
    bars = list(table.to_numpy()[:, None])
    _draw_stacked_bars(ax, bars, np.full(len(table), 1 / len(table)), list(table.index), list(table.columns))
    ax.set(xlabel=truncate_label(sample_key, 40), ylabel="Mean weight")
    return ax


def state_genes(adata: AnnData, n_genes: int | None = None, *, key: str = "states", ax: Axes | None = None) -> Axes:
    """Plot a heat map of each state's `n_genes` distinctive genes, each relative to its highest state.

    They are its top markers once `tl.markers` has run. A bar beside them has the state's colour.

    Parameters
    ----------
    adata
        Holds the result of `tl.states`.
    n_genes
        For each state. By default up to 10, and fewer when states are many.
    key
        The `key_added` of the fit.
    ax
        The axes to draw on; by default those of a new figure.

    Returns
    -------
    The axes.
    """
    stored = StoredStates(adata, key)
    n_states = len(stored.names)
    n_per_state = int(np.clip(60 // n_states, 2, 10)) if n_genes is None else check_integer(n_genes, "n_genes", 1)
    genes_by_state = stored.find_distinctive_genes(n_per_state)
    genes, ends = np.concatenate(genes_by_state), np.cumsum([len(indices) for indices in genes_by_state])
    levels = stored.profiles[:, genes].T

    ax = get_axes(ax, (3.6 + 0.28 * n_states, 1.6 + 0.15 * max(len(genes), 8)))
    draw_relative_heatmap(ax, levels, get_gene_symbols(adata.var)[genes], "state")
    ax.hlines(ends[:-1] - 0.5, -0.5, n_states - 0.5, color="0.6", linewidth=0.5)
    bar_width, sizes = 0.03 * n_states + 0.1, np.diff(ends, prepend=0)
    ax.bar(-0.5 - bar_width, sizes, bar_width, ends - sizes - 0.5, align="edge", color=get_palette(n_states))
    is_long = max(map(len, stored.names)) > 2
    ax.set_xticks(range(n_states), map(truncate_label, stored.names), rotation=90 * is_long, fontsize="small")
    ax.tick_params(top=True, labeltop=True, length=0)
    ax.set(xlabel="State", xlim=(-0.5 - bar_width, n_states - 0.5), ylim=(len(genes) - 0.5, -0.5))
    return ax


def _compute_bars(weights: np.ndarray, dominant: np.ndarray, max_bars: int) -> np.ndarray:
    """Return up to `max_bars` x states mean `weights`, sorted by the dominant state's size and then its weight."""
    state_sizes = np.bincount(dominant)[dominant]
    order = np.lexsort((-weights.max(1), dominant, -state_sizes))
    edges = np.unique(np.linspace(0, len(order), max_bars + 1).astype(int))
    return np.add.reduceat(weights[order], edges[:-1]) / np.diff(edges)[:, None]


def _draw_stacked_bars(
    ax: Axes, bars: list[np.ndarray], widths: np.ndarray, labels: list[str], names: list[str]
) -> None:
    """Draw a group for each of `labels`: `bars[i]` (bars x states) fills the share `widths[i]` of the x axis."""
    borders = np.append(0, np.cumsum(widths))
    spans = zip(bars, pairwise(borders), strict=True)
    lefts = [np.linspace(*span, len(group), endpoint=False) for group, span in spans]
    edges, tops = np.append(np.concatenate(lefts), 1), np.vstack(bars).cumsum(1)
    # Each layer is painted from the axis up, the tallest first, which leaves no seams between them.
    layers = [
        ax.add_artist(StepPatch(top, edges, facecolor=colour, linewidth=0, antialiased=False))
        for top, colour in zip(tops.T[::-1], get_palette(len(names))[::-1], strict=True)
    ]
    if len(labels) <= 3 * MAX_GROUP_LABELS:
        ax.vlines(borders[1:-1], 0, 1, color="white", linewidth=2 if len(labels) <= 30 else 0.5)
    step = -(-len(labels) // MAX_GROUP_LABELS)
    texts = [truncate_label(label, 28) for label in labels[::step]]
    max_lengths = widths[::step] * step * ax.bbox.width / ax.figure.dpi * 10  # in characters
    labels_fit = all(map(np.less_equal, map(len, texts), max_lengths, strict=True))
    rotation = 0 if labels_fit else 45 if max_lengths.min() > 2.4 else 90
    alignment: dict = {"ha": "right", "rotation_mode": "anchor"} if rotation == 45 else {}
    ax.set_xticks((borders[:-1] + widths / 2)[::step], texts, rotation=rotation, fontsize="small", **alignment)
    ax.set(xlim=(0, 1), ylim=(0, 1))
    # matplotlib hides a legend entry that starts with an underscore.
    entries = [truncate_label(name).replace("_", "\u200b_", name.startswith("_")) for name in names[::-1]]
    ax.legend(
        layers,
        entries,
        title="State",
        loc="upper left",
        bbox_to_anchor=(1, 1.03),
        ncols=-(-len(names) // _LEGEND_ROWS),
        frameon=False,
        fontsize="small",
        labelspacing=0.25,
        columnspacing=0.8,
        handlelength=1,
    )
