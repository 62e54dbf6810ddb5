"""Figures of a comparison of conditions, with a panel for each group of cells."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from exprmix._core.messages import InputError, format_names
from exprmix.differential.comparison import Comparison
from exprmix.pl._style import escape_text, get_palette, truncate_label
from exprmix.stats.qvalues import FDR_THRESHOLD, select_significant

_MAX_COLUMNS, _MAX_PANELS, _MAX_GENE_LABELS = 5, 40, 4


def abundance(result: Comparison, groups: Sequence[str] | None = None) -> Figure:
    """Plot each sample's share of cells, in a panel for each group. Lines connect the samples of one block.

    Parameters
    ----------
    result
        The result of `tl.compare`.
    groups
        By default the 40 largest.

    Returns
    -------
    The figure.
    """
    return _plot_samples(result, "share", result.abundance, groups, "Cells in the sample, %")


def activity(result: Comparison, state: str | None = None, groups: Sequence[str] | None = None) -> Figure:
    """Plot a programme's share of each sample's counts, in a panel for each group. Lines connect a block's samples.

    Parameters
    ----------
    result
        The result of `tl.compare`.
    state
        One of `result.programmes`; by default the first.
    groups
        By default the 40 largest.

    Returns
    -------
    The figure.
    """
    titles = result.programmes["title"]
    if (state := next(iter(titles.index), None) if state is None else str(state)) not in titles:
        raise InputError(f"There is no such programme. The comparison has: {format_names(titles.index, 30) or 'none'}.")
    tests = result.activity[result.activity["state"] == state]
    figure = _plot_samples(result, f"state {state}", tests, groups, "Counts, %")
    figure.suptitle(escape_text(f"{state}: {titles[state]}"))
    return figure


def volcano(result: Comparison, condition: str | None = None, groups: Sequence[str] | None = None) -> Figure:
    """Plot each gene's fold change and p-value, in a panel for each group. Genes with q <= 0.05 are coloured.

    Parameters
    ----------
    result
        The result of `tl.compare`.
    condition
        By default the first after the reference.
    groups
        By default the 40 largest.

    Returns
    -------
    The figure.
    """
    conditions = result.conditions[1:]
    if (condition := conditions[0] if condition is None else str(condition)) not in conditions:
        raise InputError(f"{condition!r} was not compared with the reference. Choose from: {format_names(conditions)}.")
    table, colours = result.expression[result.expression["condition"] == condition], get_palette(2)
    figure, panels = _create_panels(result, groups, 2.6)
    for group, ax in panels.items():
        genes = table[table["group"] == group].set_index("symbol" if "symbol" in table else "gene")
        x, y = genes["log2_fold_change"], -np.log10(genes["pvalue"].clip(1e-300))
        direction = np.sign(x) * (genes["qvalue"] <= FDR_THRESHOLD)
        for sign, colour in ((0, "0.75"), (-1, colours[0]), (1, colours[1])):
            ax.plot(x[direction == sign], y[direction == sign], ".", color=colour, markersize=3, rasterized=True)
        for sign, text_x in ((-1, 0.02), (1, 0.98)):  # labels beside the points would overlap
            names = "\n".join(map(truncate_label, y[direction == sign].nlargest(_MAX_GENE_LABELS).index))
            align = "right" if sign > 0 else "left"
            ax.text(text_x, 0.98, names, transform=ax.transAxes, ha=align, va="top", fontsize="x-small")
        x_limit = 1.6 * x.abs().max() if len(x) else 1
        ax.set(xlim=(-x_limit - 0.1, x_limit + 0.1))
        if not len(x):
            ax.set(xticks=[], yticks=[])
        subtitle = f"{(direction < 0).sum():,} down, {(direction > 0).sum():,} up" if len(x) else "not tested"
        ax.set_title(f"{truncate_label(group)}\n{subtitle}", fontsize="medium")
    contrast = f"{truncate_label(condition)} over {truncate_label(result.reference)}"
    figure.supxlabel(f"log2 fold change, {contrast}", fontsize="medium")
    figure.supylabel("-log10 p", fontsize="medium")
    return figure


def _create_panels(result: Comparison, groups: Sequence[str] | None, width: float) -> tuple[Figure, dict[str, Axes]]:
    """Return a figure and the axes of each group, `width` inches wide."""
    sizes = result.samples.groupby("group", sort=False)["cells"].sum()
    selected = [*sizes.index[sizes.index.isin(sizes.nlargest(_MAX_PANELS).index)]]
    if groups is not None:
        selected = [groups] if isinstance(groups, str) else [*map(str, groups)]
    if not selected or not set(selected) <= set(sizes.index):
        raise InputError(f"Choose among these groups: {format_names(sizes.index, 30)}.")
    n_rows = -(-len(selected) // _MAX_COLUMNS)
    n_columns = -(-len(selected) // n_rows)
    # Fixed margins, in inches: measuring the text of many panels would take longer than the tests.
    total_width, total_height = width * n_columns + 0.9, 2.5 * n_rows + 1
    figure = pyplot.figure(figsize=(total_width, total_height))
    margins = {"left": 0.85 / total_width, "right": 1 - 0.15 / total_width}
    margins |= {"bottom": 0.75 / total_height, "top": 1 - 0.85 / total_height}
    grid = figure.add_gridspec(n_rows, n_columns, wspace=0.3, hspace=0.6, **margins)  # type: ignore[arg-type]
    return figure, {group: figure.add_subplot(grid[index]) for index, group in enumerate(selected)}


def _plot_samples(
    result: Comparison, column: str, tests: pd.DataFrame, groups: Sequence[str] | None, label: str
) -> Figure:
    """Return a figure of `result.samples[column]` by condition, with q-values from `tests` in the titles."""
    conditions = result.conditions
    figure, panels = _create_panels(result, groups, max(2.2, 0.6 * len(conditions)))
    colours = np.array(get_palette(len(conditions)))
    for group, ax in panels.items():
        samples = result.samples[result.samples["group"] == group].dropna(subset=column).sort_values("condition")
        codes = samples["condition"].cat.codes.to_numpy()
        blocks = pd.factorize(samples.get("block", samples["sample"]))[0]
        points = np.column_stack([codes + 0.2 * (blocks * 0.618 % 1 - 0.5), 100 * samples[column]])
        if "block" in samples:
            ax.add_collection(LineCollection([points[blocks == block] for block in set(blocks)], colors="0.75", lw=0.8))
        ax.scatter(points[:, 0], points[:, 1], c=colours[codes], s=18, zorder=2)
        rows = tests[tests["group"] == group]
        subtitle = f"{'least ' * (len(rows) > 1)}q = {rows['qvalue'].min():.2g}" if len(rows) else "not tested"
        weight = "bold" if len(select_significant(rows)) else "normal"
        ax.set_title(f"{truncate_label(group)}\n{subtitle}", fontsize="medium", fontweight=weight)
        ax.set_xticks(range(len(conditions)), [truncate_label(name, 10) for name in conditions], fontsize="small")
        ax.set(xlim=(-0.4, len(conditions) - 0.6), ylim=(0, None))
    figure.supylabel(label, fontsize="medium")
    contrast = f"{format_names(map(truncate_label, conditions[1:]), 4)} against {truncate_label(result.reference)}"
    figure.supxlabel(f"Tests are of {contrast}", fontsize="medium")
    return figure
