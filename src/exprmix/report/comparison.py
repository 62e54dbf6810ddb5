"""The tables, figures and report section of a comparison of conditions."""

from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from exprmix import pl
from exprmix._core.messages import format_names
from exprmix.differential.comparison import Comparison
from exprmix.io import write_csv
from exprmix.pl._style import RenderedFigure, render_figure
from exprmix.report.page import Section, select_figures
from exprmix.stats.qvalues import FDR_THRESHOLD, select_significant

_TABLES = ("abundance", "activity", "expression", "programmes", "samples")
_MAX_VOLCANO_PLOTS, _TOP_GENES = 6, 6
_VOLCANO_NAMES = [f"volcano{f'_{index + 1}' * bool(index)}.png" for index in range(_MAX_VOLCANO_PLOTS)]
_FIGURE_NAMES = ("abundance.png", "activity.png", *_VOLCANO_NAMES)
RESULT_NAMES = (*(f"{name}.csv" for name in _TABLES), *_FIGURE_NAMES)


def write_tables(result: Comparison, directory: Path) -> None:
    for name in _TABLES:
        write_csv(getattr(result, name), directory / f"{name}.csv", index=name == "programmes")


def render_figures(result: Comparison) -> dict[str, RenderedFigure]:
    figures = {"abundance.png": render_figure(pl.abundance(result))}
    if len(result.activity):
        figures["activity.png"] = render_figure(pl.activity(result, _rank_programmes(result.activity)[0]))
    for name, condition in zip(_VOLCANO_NAMES, result.conditions[1:], strict=False):
        figures[name] = render_figure(pl.volcano(result, condition))
    return figures


def build_section(result: Comparison, figures: Mapping[str, RenderedFigure], groupby: str | None) -> Section:
    noun = groupby or "cluster"
    introduction = (
        f"Each condition is compared with {result.reference}, within each {noun}. Every test is between samples, "
        f"and calls are at a false discovery rate of {FDR_THRESHOLD:.0%}. Brackets hold 95% intervals. Each point "
        "in the first figures is a sample. abundance.csv, activity.csv and expression.csv have every test."
    )
    bullets = []
    for condition in result.conditions[1:]:
        abundance, activity, genes = (
            select_significant(table[table["condition"] == condition])
            for table in (result.abundance, result.activity, result.expression)
        )
        findings = [_describe_abundance(abundance, noun), *_describe_activity(activity, noun)]
        findings.append(_describe_genes(genes, result))
        bullets += [f"{condition} against {result.reference}: {text}" for text in findings]
    bullets += result.notes[1:]
    tables = [_build_gene_table(result, noun)]
    return Section("What changed", [introduction], select_figures(figures, *_FIGURE_NAMES), tables, bullets)


def _describe_abundance(changes: pd.DataFrame, noun: str) -> str:
    clauses = [
        f"{noun} {row['group']} goes from {row['reference_share']:.1%} to {row['share']:.1%} of the cells, and has "
        f"{_format_fold(row['log2_fold_change'])} times as many "
        f"({_format_fold(row['lower'])} to {_format_fold(row['upper'])}) against the others"
        for _, row in changes.iterrows()
    ]
    return f"{'; '.join(clauses) or f'no {noun} has clearly more or fewer cells'}."


def _describe_activity(changes: pd.DataFrame, noun: str) -> list[str]:
    texts = []
    for state in _rank_programmes(changes):
        rows = changes[changes["state"] == state]
        clauses = []
        for verb, sign in (("rises", 1), ("falls", -1)):
            if len(subset := rows[sign * rows["log2_fold_change"] > 0]):
                folds = " to ".join(
                    dict.fromkeys(map(_format_fold, subset["log2_fold_change"].abs().agg(["min", "max"])))
                )
                clauses.append(f"{verb} {folds}-fold in {noun} {format_names(subset['group'], 20)}")
        texts.append(f"programme “{state}” ({rows['title'].iloc[0]}) {' and '.join(clauses)}.")
    return texts or ["no programme changes clearly."]


def _describe_genes(changes: pd.DataFrame, result: Comparison) -> str:
    if changes.empty:
        return "no gene changes clearly."
    n_groups = result.samples["group"].nunique()
    text = f"{changes['gene'].nunique():,} genes change, in {changes['group'].nunique()} of the {n_groups} groups."
    changes = changes.sort_values("pvalue", kind="stable")
    for verb, sign in (("Rising", 1), ("Falling", -1)):
        if len(names := _get_gene_names(changes[sign * changes["log2_fold_change"] > 0])):
            most_frequent = names.value_counts(sort=False).nlargest(_TOP_GENES)
            text += f" {verb} in the most groups: {', '.join(most_frequent.index)}."
    return text


def _build_gene_table(result: Comparison, noun: str) -> pd.DataFrame:
    rows = []
    for (group, condition), tested in result.expression.groupby(["group", "condition"], sort=False):
        significant = select_significant(tested)
        up, down = (_get_gene_names(significant[sign * significant["log2_fold_change"] > 0]) for sign in (1, -1))
        contrast = f"{condition} against {result.reference}"
        top_genes = [", ".join(names[:_TOP_GENES]) for names in (up, down)]
        rows.append([group, contrast, len(tested), len(up), len(down), *top_genes])
    headings = [noun.capitalize(), "Contrast", "Genes tested", "Up", "Down", "Most surely up", "Most surely down"]
    return pd.DataFrame(rows, columns=headings)


def _rank_programmes(activity: pd.DataFrame) -> list[str]:
    """Return the programmes, sorted by their number of significant changes. An increase counts twice."""
    scores = (activity["qvalue"] <= FDR_THRESHOLD) * (1 + (activity["log2_fold_change"] > 0))
    return [*scores.groupby(activity["state"], sort=False).sum().sort_values(ascending=False, kind="stable").index]


def _get_gene_names(genes: pd.DataFrame) -> pd.Series:
    return genes["symbol" if "symbol" in genes else "gene"]


def _format_fold(log2: float) -> str:
    return f"{2**log2:.2g}" if log2 < 6 else f"{2**log2:,.0f}"
