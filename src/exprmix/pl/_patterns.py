"""Figures of gene patterns: clusters, the heat map, single genes and samples."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from exprmix._core.messages import InputError
from exprmix._core.validation import check_integer
from exprmix.cluster.scaling import compute_observed_mean
from exprmix.genes.selection import GeneList, find_display_genes
from exprmix.pl._pattern_data import ClusteredCourses, read_labelled_courses, read_stored_courses
from exprmix.pl._style import get_axes, truncate_label
from exprmix.pl._time_axis import TimeAxis, choose_column_count, create_panel_grid
from exprmix.storage.patterns import PatternResult, PatternStatistics

_MAX_LINES = 1000  # per panel: more would saturate it
_MAX_MARKED_POINTS = 12
_MAX_ROW_LABELS = 50  # genes or clusters, in the heat map
_MAX_POINT_LABELS = 40  # in the sample map


def patterns(
    adata: AnnData,
    *,
    key: str = "patterns",
    ncols: int | None = None,
    show_centroid: bool = True,
    ax: Sequence[Axes] | np.ndarray | None = None,
) -> Figure:
    """Plot a panel for each cluster of `tl.patterns`: its genes as faint lines, and their mean, for each condition.

    A gene has one scale across its conditions, so offsets between them are drawn. Of a cluster with over 1,000 genes,
    an evenly spaced 1,000 are drawn. The mean is that of all. Unordered categories are drawn as dots.

    Parameters
    ----------
    adata
        Holds the result of `tl.patterns`.
    key
        The key of the result in `uns`.
    ncols
        Panels in a row. By default it suits the number of clusters.
    show_centroid
        Whether to draw the mean.
    ax
        Existing axes, at least one for each cluster.

    Returns
    -------
    The figure.
    """
    courses = read_stored_courses(PatternResult.read(adata, key))
    ncols = choose_column_count(len(courses.clusters.categories)) if ncols is None else ncols
    return _plot_clusters(courses, ncols, show_centroid, ax)


def plot_cluster_patterns(
    data: AnnData | Mapping[str, Any],
    cluster_col: str,
    K: int | None = None,
    ncols: int = 4,
    show_centroid: bool = True,
) -> Figure:
    """Plot the figure of `pl.patterns` for user-supplied cluster labels.

    Parameters
    ----------
    data
        An AnnData of samples x genes, or a mapping with `expression` (genes x times) and `genes` (a DataFrame).
        Times are read from the samples' names.
    cluster_col
        The column of `var`, or of `genes`, that holds the clusters. A missing label, or -1, is no cluster.
    K
        The number of clusters, if some are empty. They count from 0 if a gene is in cluster 0, and else from 1.
    ncols
        Panels in a row.
    show_centroid
        Whether to draw each cluster's mean.

    Returns
    -------
    The figure.
    """
    return _plot_clusters(read_labelled_courses(data, cluster_col, K), ncols, show_centroid, None)


def pattern_heatmap(adata: AnnData, *, key: str = "patterns", ax: Axes | None = None) -> Axes:
    """Plot a heat map of the scaled genes, sorted by cluster and then by score. Missing values are grey.

    With more genes than rows of pixels, an evenly spaced subset is drawn.

    Parameters
    ----------
    adata
        Holds the result of `tl.patterns`.
    key
        The key of the result in `uns`.
    ax
        The axes to draw on; by default those of a new figure.

    Returns
    -------
    The axes.
    """
    result = PatternResult.read(adata, key)
    courses = read_stored_courses(result)
    codes, axis = courses.clusters.codes, courses.axis
    order = np.lexsort((-result.scores, codes))
    order = order[codes[order] >= 0]
    values = courses.values[order]
    low, high = np.nanpercentile(values, [1, 99])
    if is_signed := courses.scale == "zscore" or low < 0 < high:
        low, high = np.array([-1, 1]) * max(-low, high)
    colours = colormaps["RdBu_r" if is_signed else "viridis"].with_extremes(bad="0.75")

    ax = get_axes(ax, (7.5, float(np.clip(2 + 0.15 * len(order), 4, 7.5))))
    gapped = axis.insert_gaps(values)
    image = ax.pcolorfast(axis.compute_edges(), np.arange(len(order) + 1), gapped, cmap=colours, vmin=low, vmax=high)
    ax.figure.colorbar(image, ax=ax, label=courses.scale_label, shrink=0.6)
    axis.set_ticks(ax, axis.concatenated_times)
    axis.label_conditions(ax)
    ax.set(xlabel=axis.label, ylabel="Cluster", ylim=(len(order), 0))

    present, starts, sizes = np.unique(codes[order], return_index=True, return_counts=True)
    ax.hlines(starts[1:], *ax.get_xlim(), color="black" if is_signed else "white", linewidth=0.7)
    centres, labelled = starts + sizes / 2, [0]
    for cluster, centre in enumerate(centres):  # labels of neighbouring small clusters would overlap
        if centre - centres[labelled[-1]] >= len(order) / _MAX_ROW_LABELS:
            labelled.append(cluster)
    ax.set_yticks(centres[labelled], [*map(truncate_label, courses.clusters.categories[present[labelled]])])
    if len(order) <= _MAX_ROW_LABELS:
        names = [truncate_label(name) for name in result.symbols[order]]
        ax.secondary_yaxis("right").set_yticks(np.arange(len(order)) + 0.5, names, fontsize="small")
    return ax


def gene_courses(adata: AnnData, genes: GeneList | np.ndarray, *, key: str = "patterns") -> Figure:
    """Plot a panel for each gene, clustered or not: samples as points, and a line through each condition's means.

    Parameters
    ----------
    adata
        Holds the result of `tl.patterns`.
    genes
        Up to 48: names, patterns such as "HSP*", a file of them, or an array of indices.
    key
        The key of the result in `uns`.

    Returns
    -------
    The figure.
    """
    result, statistics, axis = _read_statistics(adata, key)
    is_indices = isinstance(genes, np.ndarray) and genes.dtype.kind == "i"
    indices = np.asarray(genes) if is_indices else find_display_genes(adata.var, genes)
    grid = create_panel_grid(len(indices), choose_column_count(len(indices)), axis, gap=0.55)
    point_indices = result.points.index.get_indexer(statistics.samples["point"])
    for ax in grid.flat[len(indices) :]:
        ax.set_visible(False)
    for ax, gene in zip(grid.flat, indices, strict=False):
        for columns, colour in zip(axis.conditions.values(), axis.colours, strict=True):
            mask = np.isin(point_indices, columns)
            style = "-" if axis.is_ordered else "_"
            ax.plot(axis.times[columns], statistics.levels[gene, columns], style, color=colour, lw=1.5, ms=14)
            sample_times = axis.times[point_indices[mask]]
            ax.plot(sample_times, statistics.sample_levels[gene, mask], "o", color=colour, ms=3.5, alpha=0.6)
        cluster, qvalue = result.clusters[gene], statistics.qvalues[gene]
        status = result.status[gene] if pd.isna(cluster) else f"cluster {cluster}"
        significance = f", q = {qvalue:.1g}" if qvalue >= 0 else ""
        ax.set_title(f"{truncate_label(result.symbols[gene], 16)}: {status}{significance}", fontsize="small")
        ax.spines[["top", "right"]].set_visible(False)
        ax.tick_params(labelsize="small")
        ax.set_xlabel(axis.label)
        axis.set_ticks(ax, axis.times)
    for ax in grid[:, 0]:
        ax.set_ylabel("Expression (log)")
    return grid[0, 0].get_figure(root=True)


def pattern_samples(adata: AnnData, *, key: str = "patterns", ax: Axes | None = None) -> Axes:
    """Plot the samples on two principal components, linked to their replicates. Outliers are labelled in red.

    Parameters
    ----------
    adata
        Holds the result of `tl.patterns`.
    key
        The key of the result in `uns`.
    ax
        The axes to draw on; by default those of a new figure.

    Returns
    -------
    The axes.
    """
    result, statistics, axis = _read_statistics(adata, key)
    samples, ax = statistics.samples, get_axes(ax, (7.5, 5))
    positions, point_indices = samples[["pc1", "pc2"]].to_numpy(), result.points.index.get_indexer(samples["point"])
    centres = pd.DataFrame(positions).groupby(point_indices).mean().reindex(range(len(result.points))).to_numpy()
    for (name, columns), colour in zip(axis.conditions.items(), axis.colours, strict=True):
        mask, colour = np.isin(point_indices, columns), colour if axis.legend_rows else "tab:blue"
        breaks = np.full((mask.sum(), 2), np.nan)
        segments = np.stack([positions[mask], centres[point_indices[mask]], breaks], 1).reshape(-1, 2)
        ax.plot(*segments.T, color=colour, lw=0.6)
        if axis.is_ordered:
            ax.plot(*centres[columns].T, ":", color=colour, lw=1)
        ax.plot(*positions[mask].T, "o", color=colour, ms=5, label=f" {truncate_label(name)}")
    for row, centre in zip(axis.points.itertuples(), centres, strict=True) if len(centres) <= _MAX_POINT_LABELS else ():
        label = truncate_label(row.stage or f"{row.time:.4g}{result.unit}")
        ax.annotate(label, centre, (4, 4), textcoords="offset points", size=8)
    for name, position in zip(samples.index, positions, strict=True):
        if any(samples["suspect"][[name]] != ""):
            ax.annotate(truncate_label(name, 40), position, (5, -10), textcoords="offset points", size=8, color="red")
    if axis.legend_rows:
        ax.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    ax.set(xlabel="First principal component", ylabel="Second principal component")
    return ax


def _plot_clusters(
    courses: ClusteredCourses, ncols: int, show_centroid: bool, ax: Sequence[Axes] | np.ndarray | None
) -> Figure:
    names, axis = courses.clusters.categories, courses.axis
    ncols = min(check_integer(ncols, "ncols", 1), len(names))
    grid = create_panel_grid(len(names), ncols, axis) if ax is None else np.atleast_2d(np.array(ax, object))
    if grid.size < len(names):
        raise InputError(f"{len(names)} clusters need as many axes, and {grid.size} were given.")
    sizes = np.bincount(courses.clusters.codes + 1, minlength=grid.size + 1)[1:].reshape(grid.shape)
    for index, ((row, column), panel) in enumerate(np.ndenumerate(grid)):
        if index >= len(names):
            panel.set_visible(False)
            panel.set_axis_off()
            continue
        if index:
            panel.sharey(grid[0, 0])
        size = sizes[row, column]
        title = f"Cluster {truncate_label(names[index])} ({size:,} gene{'s' * int(size != 1)})"
        panel.set_title(title, fontsize="medium", y=1)
        if not size:
            panel.set_axis_off()
            continue
        _draw_cluster(panel, courses, courses.values[courses.clusters.codes == index], show_centroid)
        is_leftmost, is_lowest = not sizes[row, :column].any(), not sizes[row + 1 :, column].any()
        panel.tick_params(labelsize="small", labelleft=is_leftmost)
        panel.set(xlabel=axis.label if is_lowest else "", ylabel=courses.scale_label if is_leftmost else "")
    grid[0, 0].set_ylim(_compute_y_limits(courses))
    return grid[0, 0].get_figure(root=True)


def _draw_cluster(panel: Axes, courses: ClusteredCourses, members: np.ndarray, show_centroid: bool) -> None:
    axis = courses.axis
    line_count = min(len(members), _MAX_LINES // len(axis.conditions))
    subset = members[np.linspace(0, len(members) - 1, line_count, dtype=int)]
    for columns, colour in zip(axis.conditions.values(), axis.colours, strict=True):
        x, gene_colour = axis.times[columns], colour if axis.legend_rows else "black"
        alpha = float(np.clip(2.5 * min(1, 16 / len(x)) / len(subset) ** 0.7, 0.012, 0.5))
        if axis.is_ordered:
            lines = np.stack(np.broadcast_arrays(x, subset[:, columns]), axis=-1)
            panel.add_collection(
                LineCollection(list(lines), colors=gene_colour, linewidths=0.6, alpha=alpha, rasterized=True)
            )
        else:
            jittered = x + np.linspace(-0.25, 0.25, len(subset) + 2)[1:-1, None]
            panel.scatter(jittered, subset[:, columns], 4, color=gene_colour, lw=0, alpha=alpha**0.5, rasterized=True)
        if show_centroid:
            size = 3.5 if len(x) <= _MAX_MARKED_POINTS else 1.2  # 1.2 shows only isolated points
            means = compute_observed_mean(members[:, columns], axis=0)
            if axis.is_ordered:
                panel.plot(x, means, "o-", color=colour, lw=2.2, markersize=size, zorder=3)
            else:
                panel.plot(x, means, "o", color=colour, markeredgecolor="black", markersize=6, zorder=3)
    panel.autoscale_view()
    panel.spines[["top", "right"]].set_visible(False)
    axis.set_ticks(panel, axis.times)


def _compute_y_limits(courses: ClusteredCourses) -> tuple[float, float] | None:
    """Return limits that exclude each cluster's top and bottom 0.1% of values, which would flatten every curve."""
    extremes = []
    for _, members in pd.DataFrame(courses.values).groupby(courses.clusters, observed=True):
        observed = np.sort(members.to_numpy()[members.notna()])
        extremes += list(observed[[len(observed) // 1000, -1 - len(observed) // 1000]]) if len(observed) else []
    low, high = min(extremes, default=0), max(extremes, default=0)
    return (low - 0.05 * (high - low), high + 0.05 * (high - low)) if high > low else None


def _read_statistics(adata: AnnData, key: str) -> tuple[PatternResult, PatternStatistics, TimeAxis]:
    result = PatternResult.read(adata, key)
    if result.statistics is None:
        raise InputError("The result does not hold its samples. Run exprmix.tl.patterns again.")
    return result, result.statistics, TimeAxis(result.points, result.unit, result.params.groupby)
