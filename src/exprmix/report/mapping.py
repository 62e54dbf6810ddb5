"""The output files of `exprmix annotate` and `exprmix deconvolve`."""

from pathlib import Path

import numpy as np
import pandas as pd
from anndata import AnnData

from exprmix import pl
from exprmix.io import write_csv
from exprmix.io.positions import get_coordinates, get_off_tissue_mask
from exprmix.pl._style import RenderedFigure, render_figure
from exprmix.report import methods
from exprmix.report.page import Section, add_pdf_names, get_reader_notes, write_result_h5ad
from exprmix.storage.mapping import StoredMapping

_SHARED_NAMES = ("result.h5ad", "report.html", "maps.png")
_FRACTION_FILES = {
    "cells": "fractions.csv",
    "lower": "fractions_lower.csv",
    "upper": "fractions_upper.csv",
    "rna": "rna_fractions.csv",
}
LABEL_FILE_NAMES = add_pdf_names("labels.csv", "probabilities.csv", "labels.png", "label_genes.png", *_SHARED_NAMES)
FRACTION_FILE_NAMES = add_pdf_names(*_FRACTION_FILES.values(), "mixtures.csv", "fractions.png", *_SHARED_NAMES)
_MAX_ROWS, _MAX_PAIRS = 100, 10

ReportContent = tuple[dict[str, RenderedFigure], list[Section], str]  # figures by file name, sections, summary line


def write_labels(adata: AnnData, directory: Path, sample_key: str | None) -> ReportContent:
    """Write the tables and result.h5ad of `tl.annotate` to `directory`, and return the content of its report."""
    stored, cells = StoredMapping("annotate", "predicted"), adata.obs_names.rename("cell")
    label, probability, runner_up = (stored.read(adata, part) for part in ("label", "probability", "runner_up"))
    labels = pd.DataFrame({column.name: column.array for column in (label, probability, runner_up)}, cells)
    write_csv(labels, directory / "labels.csv")
    probabilities = pd.DataFrame(stored.read(adata, "probabilities"), cells, label.cat.categories)
    write_csv(probabilities, directory / "probabilities.csv")
    write_result_h5ad(adata, directory)

    figures = {"labels.png": render_figure(pl.labels(adata))}
    if label.notna().any():
        figures["label_genes.png"] = render_figure(pl.label_genes(adata))
    cell_count = np.count_nonzero(~get_off_tissue_mask(adata.obs))
    summary = (
        f"{label.notna().sum():,} of {cell_count:,} cells got a label, {(probability >= 0.9).sum():,} of them with a "
        f"probability of 0.9 or more. {cell_count - label.notna().sum():,} are unassigned."
    )
    introduction = (
        "A cell stays unassigned when its cluster resembles no label, when an unlike cluster matches its label better, "
        "or when it has no counts to go on. A type that the reference lacks may still get the label of a close "
        "relative, above all if the query lacks that relative, so check the genes below."
    )
    genes_text = (
        "Each label's markers in the reference, and the genes that set its cells apart in the query. The two should "
        "agree. Those of the unassigned cells suggest what they are."
    )
    metadata = stored.read(adata, "about")
    pairs = pd.DataFrame({"Label": label.array, "Runner-up": runner_up.array}).value_counts().rename("Cells")
    runner_up_text = (
        f"{runner_up.notna().sum():,} cells have a runner-up: a second label at least a quarter as likely as the first."
    )
    pair_tables = [pairs[pairs > 0].head(_MAX_PAIRS).to_frame()] if pairs.any() else []
    sections = [
        Section("Labels", [summary, introduction], [figures["labels.png"]]),
        Section("Genes", [genes_text], [*figures.values()][1:], [_format_headings(metadata["summary"])]),
        Section("Close calls", [runner_up_text], tables=pair_tables),
        *_add_spatial_maps(adata, "predicted", sample_key, figures),
        methods.describe_labels(len(label.cat.categories)),
        _build_notes_section(adata, metadata["notes"]),
    ]
    return figures, sections, summary


def write_fractions(adata: AnnData, directory: Path, sample_key: str | None) -> ReportContent:
    """Write the tables and result.h5ad of `tl.deconvolve` to `directory`, and return the content of its report."""
    stored, names = StoredMapping("deconvolve", "fractions"), adata.obs_names.rename("mixture")
    for part, name in _FRACTION_FILES.items():
        write_csv(stored.read(adata, part).set_axis(names), directory / name)
    columns = {part: stored.read(adata, part).array for part in ("unexplained", "platform_spread")}
    diagnostics = pd.DataFrame(columns, names)
    write_csv(diagnostics, directory / "mixtures.csv")
    write_result_h5ad(adata, directory)

    metadata, cells = stored.read(adata, "about"), stored.read(adata, "cells")
    figures = {"fractions.png": render_figure(pl.fractions(adata))}
    mixture_count = int(np.count_nonzero(~get_off_tissue_mask(adata.obs)))
    noun = ("spot" if metadata["spots"] else "sample") + "s" * (mixture_count > 1)
    summary = (
        f"{mixture_count:,} {noun} as mixtures of {cells.shape[1]} types, which leave a median of "
        f"{diagnostics['unexplained'].median():.0%} of the RNA unexplained."
    )
    bulk_scope = "all cells, and sum to 1 minus the unexplained share"
    scope = "the cells of the reference's types" if metadata["spots"] else bulk_scope
    introduction = (
        f"Fractions are of {scope}. They assume that each type holds as much RNA, beside the "
        "others, as it does in the reference. Much of an interval's width is doubt about that and about the platform, "
        "which all mixtures share, so differences between mixtures are surer than their intervals suggest."
    )
    fit_text = (
        "Unexplained RNA points to a type that the reference lacks. The platform's spread is the standard deviation of "
        "the genes' log efficiencies: near 0 on the reference's own platform. Near 1, it can hide an unknown type that "
        "makes up half of a sample."
    )
    types = metadata["summary"].assign(
        mean_fraction=cells.mean().round(3), mean_share_of_RNA=stored.read(adata, "rna").mean().round(3)
    )
    lists_mixtures = adata.n_obs <= _MAX_ROWS
    tables = [cells.set_axis(names).round(3)] if lists_mixtures else []
    diagnostics = diagnostics if lists_mixtures else diagnostics.describe()[1:].rename_axis(noun)
    sections = [
        Section("Fractions", [summary, introduction], [figures["fractions.png"]], tables),
        *_add_spatial_maps(adata, "fractions", sample_key, figures),
        Section("Fit", [fit_text], tables=[_format_headings(diagnostics.round(2))]),
        Section("The reference's types", tables=[_format_headings(types)]),
        methods.describe_fractions(metadata),
        _build_notes_section(adata, metadata["notes"]),
    ]
    return figures, sections, summary


def _add_spatial_maps(
    adata: AnnData, key: str, sample_key: str | None, figures: dict[str, RenderedFigure]
) -> list[Section]:
    """If `adata` has coordinates, add maps.png to `figures` and return its section."""
    if get_coordinates(adata) is None:
        return []
    figures["maps.png"] = render_figure(pl.spatial(adata, key, sample_key=sample_key))
    return [Section("Maps", figures=[figures["maps.png"]])]


def _build_notes_section(adata: AnnData, notes: list[str]) -> Section:
    return Section("What was read and set aside", bullets=[*get_reader_notes(adata), *notes])


def _format_headings(table: pd.DataFrame) -> pd.DataFrame:
    def format_heading(name: str) -> str:
        return name.replace("_", " ").capitalize().replace("rna", "RNA").replace("Rna", "RNA")

    return table.rename(columns=format_heading).rename_axis(format_heading(table.index.name))
