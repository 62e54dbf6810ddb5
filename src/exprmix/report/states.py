"""The output files of `exprmix states` and `exprmix project`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from anndata import AnnData
from natsort import index_natsorted

from exprmix import pl, tl
from exprmix._core.identifiers import TECHNICAL_GENES, get_gene_symbols
from exprmix._core.validation import encode_complete_groups, encode_groups
from exprmix.differential.comparison import Comparison
from exprmix.io import write_csv
from exprmix.io.positions import get_coordinates, get_off_tissue_mask
from exprmix.pl._style import RenderedFigure, encode_plot_groups, render_figure
from exprmix.report import comparison as comparison_report
from exprmix.report import methods
from exprmix.report.page import (
    Section,
    add_pdf_names,
    build_enrichment_section,
    get_reader_notes,
    select_figures,
    write_report,
    write_result_h5ad,
)
from exprmix.report.state_explorer import MAX_EMBEDDED_CELLS, build_explorer_data
from exprmix.stats.qvalues import FDR_THRESHOLD, select_significant
from exprmix.storage.states import CELL_COLUMN_SUFFIXES, StoredStates

_TOP_GENES, _MAX_TECHNICAL_GENES, _MAX_GROUPS = 8, 3, 50
_KINDS_TEXT = (
    "A family is a cluster's states: a type and its variants. A programme is spread over several clusters, and a "
    "technical state follows ribosomal or mitochondrial genes, or depth. Stability is how well two halves of the genes "
    "agree on a state's weights, in cells that were held out."
)
_MAP_TEXT = (
    f"Up to {MAX_EMBEDDED_CELLS:,} cells, with extra ones from rare clusters. Like cells lie together, but the gaps "
    "between groups mean little. Drag to zoom, and click a name in the legend to hide its cells."
)
_DOT_PLOT_TEXT = (
    "Pick a state to see its genes and where it occurs. A dot's area is the share of cells with the gene, and its "
    "shade is the gene's level against the highest group. The map has the state's weight in each cell."
)
RESULT_NAMES = add_pdf_names(
    *("weights.csv", "weights_lower.csv", "weights_upper.csv", "cells.csv", "composition.csv"),
    *("states.csv", "profiles.csv", "markers.csv", "enrichment.csv", "model.h5ad", "result.h5ad", "report.html"),
    *("states.png", "state_genes.png", "states_by_batch.png", "composition.png", "convergence.png", "k_curve.png"),
    "maps.png",
    *comparison_report.RESULT_NAMES,
)
_CELL_HEADINGS = {f"state{suffix}": suffix[1:] or "state" for suffix in CELL_COLUMN_SUFFIXES}


@dataclass(frozen=True)
class ViewColumns:
    """The columns of `obs` by which the figures and tables group the cells."""

    groupby: str | None = None
    sample_key: str | None = None


def validate_view_columns(adata: AnnData, groupby: str | None, sample_key: str | None) -> ViewColumns:
    """Return the columns, or raise `InputError` before the fit if one cannot be plotted."""
    if groupby:
        encode_plot_groups(adata, groupby)
    if sample_key:
        encode_complete_groups(adata.obs[~get_off_tissue_mask(adata.obs)], sample_key, "sample")
    return ViewColumns(groupby, sample_key)


def write_results(
    adata: AnnData,
    view: ViewColumns,
    directory: Path,
    title: str,
    command: str,
    seed: int,
    enrichment: pd.DataFrame | None = None,
    comparison: Comparison | None = None,
) -> None:
    """Write all output files of the fit or projection in `adata` to `directory`."""
    stored, cells = StoredStates(adata), adata.obs_names.rename("cell")
    for suffix, table in stored.weight_tables.items():
        write_csv(pd.DataFrame(table, cells, stored.names, copy=False), directory / f"weights{suffix}.csv")
    cell_columns = [view.sample_key] if view.sample_key and view.sample_key not in _CELL_HEADINGS else []
    cell_columns += [name for name in _CELL_HEADINGS if name in adata.obs]
    write_csv(adata.obs[cell_columns].rename(columns=_CELL_HEADINGS).set_axis(cells), directory / "cells.csv")
    if stored.record.summary is not None:
        write_csv(stored.record.summary, directory / "states.csv")
    if view.sample_key:
        write_csv(tl.composition(adata, view.sample_key), directory / "composition.csv")
    if stored.record.markers is not None:  # a fit, and not a projection
        profiles = pd.DataFrame(stored.profiles.T, adata.var_names.rename("gene"), stored.names)
        write_csv(profiles, directory / "profiles.csv")
        write_csv(select_significant(stored.record.markers), directory / "markers.csv", index=False)
        tl.save_model(adata, directory / "model.h5ad")
    if enrichment is not None:
        write_csv(enrichment.rename(columns={"group": "state"}), directory / "enrichment.csv", index=False)
    write_result_h5ad(adata, directory)

    figures = render_figures(adata, view)
    columns = (view.groupby, view.sample_key, stored.batch_key, stored.record.params.get("labels_key"), *_CELL_HEADINGS)
    data = build_explorer_data(adata, [name for name in columns if name and name in adata.obs])
    sections = _build_sections(adata, view, figures, enrichment, has_explorer=data is not None)
    sections.insert(-1, methods.describe_states(stored, comparison))
    if comparison:
        comparison_report.write_tables(comparison, directory)
        figures |= comparison_report.render_figures(comparison)
        sections.insert(3, comparison_report.build_section(comparison, figures, view.groupby))  # after the clusters
    write_report(directory, figures, title, sections, command, seed, data)


def render_figures(adata: AnnData, view: ViewColumns) -> dict[str, RenderedFigure]:
    """Return the figures by file name."""
    stored = StoredStates(adata)
    figures = {
        "states.png": render_figure(pl.states(adata, view.groupby)),
        "state_genes.png": render_figure(pl.state_genes(adata)),
    }
    if stored.batch_key not in ("", view.groupby):
        figures["states_by_batch.png"] = render_figure(pl.states(adata, stored.batch_key))
    if view.sample_key:
        figures["composition.png"] = render_figure(pl.composition(adata, view.sample_key))
    if get_coordinates(adata) is not None:
        figures["maps.png"] = render_figure(pl.spatial(adata, sample_key=view.sample_key or stored.batch_key))
    if stored.record.trace is not None:
        figures["convergence.png"] = render_figure(pl.convergence(adata))
    if stored.record.k_curve is not None:
        figures["k_curve.png"] = render_figure(pl.state_k_curve(adata))
    return figures


def summarize_result(adata: AnnData) -> str:
    stored = StoredStates(adata)
    n_states, n_clusters = len(stored.names), 0 if stored.clusters is None else stored.clusters.nunique()
    clusters_text = f", in {n_clusters} cluster{'s' * (n_clusters > 1)}" * bool(n_clusters)
    off_tissue_count = np.count_nonzero(get_off_tissue_mask(adata.obs))
    excluded = f" (and {off_tissue_count:,} off the tissue, excluded)" * bool(off_tissue_count)
    cell_count = adata.n_obs - off_tissue_count
    return f"{cell_count:,} cells as mixtures of {n_states} state{'s' * (n_states > 1)}{clusters_text}{excluded}."


def _build_sections(
    adata: AnnData,
    view: ViewColumns,
    figures: Mapping[str, RenderedFigure],
    enrichment: pd.DataFrame | None,
    *,
    has_explorer: bool,
) -> list[Section]:
    stored = StoredStates(adata)
    introduction = (
        f"{summarize_result(adata)} A state is a profile of expression: a cell type, or a programme that cells of "
        "several types share. A cell's weight on it is the share of the cell's counts that it explains. Each bar below "
        "is a cell, or the mean of some like cells."
    )
    state_table = _build_state_table(adata, stored, view.groupby)
    gene_table = _build_gene_table(adata, stored).loc[state_table.index]
    sections = [
        Section("States", [introduction], select_figures(figures, "states.png")),
        *[Section("Map of the cells", [_MAP_TEXT], widget="map")] * has_explorer,
        *_build_cluster_section(adata, stored, view.groupby),
        *[Section("Go through the states", [_DOT_PLOT_TEXT], widget="state")] * has_explorer,
        *[Section("Find a gene", widget="gene")] * has_explorer,
        Section("What each state is", [_KINDS_TEXT], tables=[state_table]),
        Section("Markers", [_describe_markers(stored)], tables=[gene_table]),
        Section("Heat map", figures=select_figures(figures, "state_genes.png")),
    ]
    if "maps.png" in figures:
        sections.append(Section("In the tissue", figures=select_figures(figures, "maps.png")))
    if enrichment is not None:
        sections.append(build_enrichment_section(enrichment, "State"))
    if view.sample_key:
        text = "The mean weights of each sample's cells. To test conditions, run with --condition-key."
        table = tl.composition(adata, view.sample_key).round(3).head(_MAX_GROUPS)
        paragraphs = [text, "composition.csv has them all."]
        sections.append(Section("Samples", paragraphs, [figures["composition.png"]], [table]))
    if (stored.named_states.states.model.batch_factors != 1).any():
        text = (
            "Each batch has a factor on each gene, which is taken out before the states are found. A batch may be "
            "biology, such as a treatment, so check the genes that it moves most. Folds are against the other batches."
        )
        tables = [_build_batch_table(stored)]
        sections.append(Section("Batches", [text], select_figures(figures, "states_by_batch.png"), tables))
    findings = [*stored.record.findings]
    notes = [*get_reader_notes(adata), *(note for note in stored.record.notes if note not in findings)]
    return [
        *sections,
        Section("Diagnostics", figures=select_figures(figures, "k_curve.png", "convergence.png"), bullets=findings),
        Section("What was read and set aside", bullets=notes),
    ]


def _build_cluster_section(adata: AnnData, stored: StoredStates, groupby: str | None) -> list[Section]:
    if stored.clusters is None or stored.record.summary is None:
        return []
    clusters, titles = stored.clusters.array, stored.record.summary["title"]
    means = pd.DataFrame(stored.weights, columns=stored.names).groupby(clusters, observed=False).mean()
    is_type = (stored.record.summary["kind"] == "type").to_numpy()
    table = pd.DataFrame({"Cells": clusters.value_counts()}).rename_axis("Cluster")
    table["Main states (mean weight)"] = [
        "; ".join(
            f"{name}: {titles[name]} ({weight:.2f})"
            for name, weight in row.nlargest(3).items()
            if weight >= row.max() / 3
        )
        for _, row in (means.loc[:, is_type] if is_type.any() else means).iterrows()
    ]
    if groupby and groupby != f"{stored.label_column}_cluster" and adata.obs[groupby].nunique() <= _MAX_GROUPS:
        codes, names = encode_groups(adata.obs, groupby)
        shares = pd.crosstab(clusters, codes, normalize="index").drop(columns=-1, errors="ignore")
        table[f"Mostly ({groupby})"] = [_format_top_shares(row, names) for _, row in shares.iterrows()]
    text = "Groups of like cells, to be named as cell types from their main states. cells.csv has each cell's."
    return [Section("Clusters", [text], tables=[table])]


def _format_top_shares(shares: pd.Series, names: list[str]) -> str:
    return ", ".join(f"{names[code]} ({share:.0%})" for code, share in shares.nlargest(2).items() if share >= 0.1)


def _describe_markers(stored: StoredStates) -> str:
    if (params := stored.record.markers_params) is None:
        return "The genes are those that set each profile apart. They were not tested on these cells."
    return (
        f"A marker is over {params['fold_change']:g} times higher in its state than in the others, in the profiles and "
        f"in the cells, at a false discovery rate of {FDR_THRESHOLD:.0%}. In brackets is the share of cells with it, "
        "inside and outside the state. markers.csv lists them all; here a state shows at most "
        f"{_MAX_TECHNICAL_GENES} ribosomal or mitochondrial genes."
    )


def _build_state_table(adata: AnnData, stored: StoredStates, groupby: str | None) -> pd.DataFrame:
    record, weights, dominant = stored.record, stored.weights, stored.dominant
    table = pd.DataFrame(index=pd.Index(stored.names, name="State"))
    if record.summary is not None:
        table = record.summary[["family", "kind", "title"]].rename(columns=str.capitalize).rename_axis("State")
    table["Mean weight"] = weights.mean(0, dtype=float, where=dominant[:, None] >= 0).round(3)
    table["Dominates"] = np.bincount(dominant[dominant >= 0], minlength=len(table))
    if groupby and adata.obs[groupby].nunique() <= _MAX_GROUPS:
        codes, names = encode_groups(adata.obs, groupby)
        shares = pd.DataFrame(weights).groupby(codes).sum().drop(index=-1, errors="ignore") / weights.sum(0)
        table[f"Found in ({groupby})"] = [_format_top_shares(row, names) for _, row in shares.items()]
    if record.summary is None:
        return table
    table["Stability"] = record.summary["stability"].round(2)
    if stored.redundant.any():
        table["Caution"] = np.where(stored.redundant, "redundant", "")
    return table.iloc[index_natsorted(table["Family"])]


def _build_gene_table(adata: AnnData, stored: StoredStates) -> pd.DataFrame:
    record, table = stored.record, pd.DataFrame(index=pd.Index(stored.names, name="State"))
    if record.markers is not None:
        markers = select_significant(record.markers).groupby("state", observed=False)
        table["Markers"] = markers.size().to_numpy()
        table["Top markers"] = [_format_top_markers(genes) or "none" for _, genes in markers]
    else:
        genes_by_state = stored.find_distinctive_genes(_TOP_GENES)
        table["Distinctive genes"] = [", ".join(get_gene_symbols(adata.var)[genes]) for genes in genes_by_state]
    return table


def _format_top_markers(markers: pd.DataFrame) -> str:
    """Return a list of the top `markers`, with ribosomal and mitochondrial genes capped, since they come in dozens."""
    names = markers["symbol" if "symbol" in markers else "gene"]
    is_technical = names.str.match("|".join(TECHNICAL_GENES.values()), case=False).astype(bool)
    top = markers.assign(name=names)[~is_technical | (is_technical.cumsum() <= _MAX_TECHNICAL_GENES)].head(_TOP_GENES)
    return ", ".join(
        f"{row.name}\u00a0({row.share_inside:.0%},\u00a0{row.share_outside:.0%})" for row in top.itertuples()
    )


def _build_batch_table(stored: StoredStates) -> pd.DataFrame:
    states, names = stored.named_states.states, get_gene_symbols(stored.named_states.genes)
    logs = np.log(states.model.batch_factors)
    if len(logs) > 1:
        logs = (logs - logs.mean(0)) * len(logs) / (len(logs) - 1)
    shares = states.model.profiles.mean(0)
    shrunk = logs * shares / (shares + 0.1 / np.count_nonzero(shares))  # a rare gene's factor is mostly noise
    batches = np.sort(np.argsort(-(logs**2 @ shares), kind="stable")[:_MAX_GROUPS])

    def format_extremes(batch: int, sign: int) -> str:
        genes = np.argsort(-sign * shrunk[batch], kind="stable")[:_TOP_GENES]
        folds = zip(names[genes], np.exp(sign * logs[batch, genes]), strict=True)
        return ", ".join(f"{gene} ({fold:.{int(fold < 10)}f})" for gene, fold in folds if fold >= 1.2)

    rows = [
        [stored.named_states.batches[batch], format_extremes(batch, 1), format_extremes(batch, -1)] for batch in batches
    ]
    return pd.DataFrame(rows, columns=["Batch", "Higher (fold)", "Lower (fold)"])
