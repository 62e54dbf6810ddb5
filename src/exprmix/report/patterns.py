"""The output files of `exprmix patterns`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from exprmix import pl
from exprmix.io import write_csv
from exprmix.pl._style import RenderedFigure, get_palette, render_figure
from exprmix.report import methods
from exprmix.report.page import (
    Section,
    add_pdf_names,
    build_enrichment_section,
    get_reader_notes,
    quantize_rows,
    select_figures,
    select_searchable_genes,
    write_report,
)
from exprmix.stats.qvalues import FDR_THRESHOLD
from exprmix.storage.patterns import PatternResult, PatternStatistics
from exprmix.timecourse.cluster_selection import MIN_DISTINCT_SILHOUETTE
from exprmix.timecourse.course import NOT_CHANGING
from exprmix.timecourse.layout import compute_fold_changes, describe_axis, find_peak_indices, has_order

_TOP_GENES, _MAX_PLOTTED_GENES = 7, 24
_MIN_SEPARATED_SILHOUETTE = 0.5
_SCALING_TEXTS = {
    "zscore": "Each gene is scaled to mean 0 and standard deviation 1",
    "minmax": "Each gene is scaled to run from 0 to 1",
    "none": "The genes are not scaled",
}
RESULT_NAMES = add_pdf_names(
    *("clusters.csv", "centroids.csv", "courses.csv", "memberships.csv"),
    *("summary.csv", "enrichment.csv", "report.html"),
    *("patterns.png", "heatmap.png", "genes.png", "sample_map.png", "trace.png", "k_curve.png"),
)


def write_results(
    adata: AnnData,
    directory: Path,
    title: str,
    command: str,
    seed: int,
    enrichment: pd.DataFrame | None = None,
    notes: Sequence[str] = (),
    plotted_genes: np.ndarray | None = None,
) -> None:
    """Write all output files to `directory`. `notes` are added to the report; `plotted_genes` are gene indices."""
    result = PatternResult.read(adata)
    statistics, genes = result.statistics, adata.var_names.rename("gene")
    assert statistics is not None
    annotation = adata.var.drop(columns=PatternResult.list_columns())
    write_csv(_build_gene_table(result, statistics, annotation), directory / "clusters.csv")
    write_csv(pd.DataFrame(statistics.levels.round(4), genes, result.points.index), directory / "courses.csv")
    memberships = pd.DataFrame(statistics.memberships.round(4), genes, statistics.summary.index)
    write_csv(memberships, directory / "memberships.csv")
    write_csv(statistics.summary, directory / "summary.csv")
    numbers = pd.RangeIndex(1, result.params.k + 1, name="cluster")
    write_csv(pd.DataFrame(result.centroids, numbers, result.points.index), directory / "centroids.csv")
    if enrichment is not None:
        write_csv(enrichment.rename(columns={"group": "cluster"}), directory / "enrichment.csv", index=False)
    figures = render_figures(adata, result, plotted_genes)
    sections = _build_sections(result, statistics, figures, enrichment, [*get_reader_notes(adata), *notes])
    write_report(directory, figures, title, sections, command, seed, _build_explorer_data(adata, result, statistics))


def render_figures(
    adata: AnnData, result: PatternResult, plotted_genes: np.ndarray | None
) -> dict[str, RenderedFigure]:
    """Return the figures by file name. `plotted_genes` defaults to the most changed gene of each cluster."""
    figures = {"sample_map.png": render_figure(pl.pattern_samples(adata))}
    if result.params.k:
        figures["patterns.png"] = render_figure(pl.patterns(adata))
        figures["heatmap.png"] = render_figure(pl.pattern_heatmap(adata))
    if plotted_genes is None:
        top_genes = _rank_genes_by_change(result).groupby("cluster", observed=True).head(1)
        plotted_genes = top_genes.sort_values("cluster").index.to_numpy()[:_MAX_PLOTTED_GENES]
    if len(plotted_genes):
        figures["genes.png"] = render_figure(pl.gene_courses(adata, plotted_genes))
    if result.annealing:
        figures["trace.png"] = render_figure(pl.annealing_trace(adata))
    if result.k_curve is not None:
        figures["k_curve.png"] = render_figure(pl.pattern_k_curve(adata))
    return figures


def summarize_result(result: PatternResult) -> str:
    k, n_clustered = result.params.k, result.clusters.notna().sum()
    n_unchanged = np.count_nonzero(result.status == NOT_CHANGING)
    if not k:
        axis = describe_axis(result.points)
        return f"No gene changes {axis}, of {n_unchanged:,} tested at a false discovery rate of {result.params.fdr:g}."
    counts = {NOT_CHANGING: n_unchanged, "set aside": len(result.clusters) - n_clustered - n_unchanged}
    others = " and ".join(f"{count:,} {status}" for status, count in counts.items() if count)
    method = methods.CLUSTERING_NAMES[result.params.method]
    return f"{n_clustered:,} genes in {k} cluster{'s' * int(k > 1)} by {method}{', and ' * bool(others)}{others}."


def _build_sections(
    result: PatternResult,
    statistics: PatternStatistics,
    figures: Mapping[str, RenderedFigure],
    enrichment: pd.DataFrame | None,
    notes: Sequence[str],
) -> list[Section]:
    suspects = statistics.samples["suspect"][statistics.samples["suspect"] != ""]
    is_ordered = has_order(result.points)
    dotted_line = ", and a dotted line follows time" * is_ordered
    samples_text = f"Each sample is joined to the mean of its replicates{dotted_line}."
    search_section = Section("Find a gene", ["Each point is a sample."], widget="gene")
    last_sections = [
        Section(
            "Samples",
            [f"{samples_text} {len(suspects) or 'None'} stand{'s' * (len(suspects) < 2)} out."],
            select_figures(figures, "sample_map.png"),
            bullets=[f"{name} is {reason}." for name, reason in suspects.items()],
        ),
        methods.describe_patterns(result, statistics),
        Section("What was read and set aside", bullets=[*notes, *result.notes]),
    ]
    if not result.params.k:
        introduction = f"{summarize_result(result)} So there are no clusters."
        return [
            Section("Patterns", [introduction], select_figures(figures, "genes.png")),
            search_section,
            *last_sections,
        ]
    offsets = (
        " Its conditions are drawn on one scale, but the clustering ignores constant offsets between them, so the "
        "genes of a cluster can differ in which condition is higher."
    ) * (result.points["condition"].nunique() > 1)
    legend = (
        "Faint lines are genes (up to 1,000 in a panel), and the bold line is their mean. Clusters are numbered by "
        "time of peak."
        if is_ordered
        else "Faint dots are genes (up to 1,000 in a panel), and bold dots their means. The categories have no order."
    )
    introduction = f"{summarize_result(result)} {_SCALING_TEXTS[result.params.scale]}.{offsets} {legend}"
    baseline = "time" if is_ordered else "category"
    table_text = (
        "Recurrence is how well the genes that half of the samples put in a cluster follow it in the other half, from "
        "0 for noise to 1. A gene's score is its silhouette: near 1 it belongs firmly, and near 0 it lies between two "
        "clusters. The number after a gene is its log2 fold change: its largest change from the first observed "
        f"{baseline} of the same condition, negative for a fall. For values that were used as they are, it is a "
        "difference on their scale. clusters.csv lists every gene, with the two points compared."
    )
    heatmap_text = "One row for each gene, by cluster and then by score."
    diagnostics = [*_describe_separation(result, statistics), *_describe_optimisation(result)]
    return [
        Section("Patterns", [introduction], select_figures(figures, "patterns.png")),
        Section("Clusters", [table_text], tables=[_build_cluster_table(result, statistics.summary)]),
        search_section,
        Section(
            "Genes", ["For this figure with other genes, pass --plot-genes."], select_figures(figures, "genes.png")
        ),
        *([] if enrichment is None else [build_enrichment_section(enrichment, "Cluster")]),
        Section("Heat map", [heatmap_text], select_figures(figures, "heatmap.png")),
        Section("Diagnostics", figures=select_figures(figures, "k_curve.png", "trace.png"), bullets=diagnostics),
        *last_sections,
    ]


def _rank_genes_by_change(result: PatternResult) -> pd.DataFrame:
    """Return the clustered genes, by descending absolute log2 fold change."""
    assert result.statistics is not None
    genes = pd.DataFrame({"cluster": result.clusters, "score": result.scores, "name": result.symbols})
    genes["change"] = compute_fold_changes(result.statistics.levels, result.points)["log2_fold_change"]
    return genes.dropna(subset="cluster").sort_values("change", key=np.abs, ascending=False, kind="stable")


def _build_cluster_table(result: PatternResult, summary: pd.DataFrame) -> pd.DataFrame:
    genes = _rank_genes_by_change(result)
    groups = genes.sort_values("score", ascending=False, kind="stable").groupby("cluster", observed=False)
    table = summary[["genes", "peak", "recurrence"]].round(2).rename(columns=str.capitalize)
    if "differs" in summary:
        table["Differs by condition"] = [
            f"{'yes' if row.differs else 'no'} ({row.share_differing:.0%} of its genes)" for row in summary.itertuples()
        ]
    table["Mean score"] = groups["score"].mean().round(2).to_numpy() + 0.0
    labelled = genes["name"] + genes["change"].map(" ({:+.1f})".format)
    largest = labelled.groupby(genes["cluster"], observed=False)
    for title, ranked in {"Largest changes": largest, "Firmest genes": groups["name"]}.items():
        table[title] = ranked.agg(lambda names: ", ".join(names.head(_TOP_GENES))).to_numpy()
    return table.rename_axis("Cluster")


def _describe_separation(result: PatternResult, statistics: PatternStatistics) -> list[str]:
    if len(result.clusters.dropna().unique()) < 2:
        return ["With one cluster there is nothing to separate, and every score is 0."]
    scores = result.scores[result.clusters.notna()]
    if not np.mean(statistics.qvalues[result.clusters.notna()] <= max(FDR_THRESHOLD, result.params.fdr % 1)) > 0.5:
        assessment = "Most of these genes are not shown to change, and noise too falls into clusters"
    elif scores.mean() >= _MIN_SEPARATED_SILHOUETTE:
        assessment = "The clusters are well separated"
    elif scores.mean() >= MIN_DISTINCT_SILHOUETTE:
        assessment = "The clusters differ but overlap, so genes near a border could go either way"
    else:
        assessment = "The shapes form a continuum, so read the clusters as a summary of it and not as natural groups"
    return [
        f"{assessment}: the mean score is {scores.mean():.2f}.",
        f"{(scores >= MIN_DISTINCT_SILHOUETTE).mean():.0%} of the clustered genes score at least "
        f"{MIN_DISTINCT_SILHOUETTE}, and {(scores < 0).mean():.0%} score below 0.",
    ]


def _describe_optimisation(result: PatternResult) -> list[str]:
    sentences = []
    if result.k_curve is not None:
        sentences.append(
            "K was chosen where the line below levels off. A bar is what that cluster gains, over the most that any "
            "further one would. A bar above the dotted line marks a natural number of clusters."
        )
    if run := result.annealing:
        start = "k-means' partition" if run.mode == "automatic" else "a random assignment"
        sentences.append(
            f"Annealing in {run.mode} mode took the {run.objective!r} energy from {run.start_energy:.6g} "
            f"({start}) to {run.final_energy:.6g}."
        )
        if run.objective == "sum":
            sentences.append("That objective favours clusters of equal size. The objective 'mean' does not.")
    return sentences


def _build_gene_table(result: PatternResult, statistics: PatternStatistics, annotation: pd.DataFrame) -> pd.DataFrame:
    """Return each gene's results, followed by the columns of `annotation`, which include any symbols."""
    columns = {"cluster": result.clusters, "score": result.scores.round(4), "status": result.status}
    columns |= {"qvalue": statistics.qvalues, "interaction_qvalue": statistics.interaction_qvalues}
    padded = np.c_[statistics.memberships, result.scores]  # an unclustered gene's code, -1, selects its score
    membership = np.take_along_axis(padded, result.clusters.codes[:, None], 1)[:, 0]
    columns |= {"membership": membership.round(4), **_build_peak_columns(statistics.levels, result.points)}
    for heading, values in annotation.items():
        name = str(heading)
        while name == "gene" or name in columns or (name != heading and name in annotation):
            name = f"input_{name}"
        columns[name] = values.array
    return pd.DataFrame(columns, annotation.index.rename("gene"))


def _build_peak_columns(levels: np.ndarray, points: pd.DataFrame) -> dict[str, Any]:
    """Return the columns for each gene's highest point and its largest signed change."""
    changes, peaks = compute_fold_changes(levels, points), points.iloc[find_peak_indices(levels)]
    has_peak = changes["fold_change_contrast"].notna().to_numpy()
    heading = "peak_time" if has_order(points) else "peak_category"
    columns = {heading: peaks["stage" if any(points["stage"]) else "time"].where(has_peak).array}
    if points["condition"].nunique() > 1:
        columns["peak_condition"] = peaks["condition"].where(has_peak).array
    return columns | {str(name): column.array for name, column in changes.round(4).items()}


def _build_explorer_data(adata: AnnData, result: PatternResult, statistics: PatternStatistics) -> dict[str, Any]:
    """Return the data of the page's gene search: each gene's course, cluster and q-values."""
    points, is_tested = result.points, ~np.isnan(statistics.qvalues)
    # If not all genes fit, the clustered ones come first, and then those that were tested.
    priority = 1 + is_tested + 2 * result.clusters.notna()
    genes, search_index = select_searchable_genes(adata.var, priority, len(statistics.samples) + len(points))
    conditions = points["condition"].unique()
    label = result.params.groupby or ("Time" if has_order(points) else "Category")
    log_qvalues = -np.log10(np.array([statistics.qvalues, statistics.interaction_qvalues]).clip(1e-30)[:, genes].T)
    return {
        "kind": "patterns",
        "timeLabel": label + f" ({result.unit})" * bool(result.unit),
        "isOrdered": has_order(points),
        "axisDescription": describe_axis(points),
        "points": points[["condition", "time", "stage"]].to_dict("records"),
        "samples": [*statistics.samples.index],
        "samplePoints": points.index.get_indexer(statistics.samples["point"]).tolist(),
        "conditions": [*map(list, zip(conditions, get_palette(len(conditions)), strict=True))],
        "statuses": [*result.status.categories],
        "genes": search_index
        | {
            "levels": quantize_rows(np.hstack([statistics.levels[genes], statistics.sample_levels[genes]])),
            "logQvalues": quantize_rows(log_qvalues),
            "cluster": (result.clusters.codes[genes] + 1).tolist(),
            "status": result.status.codes[genes].tolist(),
        },
    }
