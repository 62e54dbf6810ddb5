"""The search for raw counts among the matrices of an AnnData."""

import re
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData

from exprmix._core.messages import InputError, capture_messages, format_names, format_option, log_note, log_warning
from exprmix.io.values.kinds import ValueScale, classify_scale, is_logged_signature
from exprmix.io.values.sampling import find_first_invalid_count, is_valid_count, sample_matrix_rows

COUNTS_NAME = re.compile(r"(raw|umi|rna)?[_. ]?(counts?|umis?)([_. ]?(raw|rna))?|raw", re.IGNORECASE)
_PARTIAL_LAYERS = ("layers/unspliced", "layers/ambiguous", "layers/nascent")


class CountsNotFoundError(InputError):
    """The matrices are valid, but none is unambiguously the counts."""


class Counts(NamedTuple):
    """A count matrix as it is stored, the table of its genes, and its location in the AnnData."""

    matrix: Any
    var: pd.DataFrame  # describes the matrix's columns
    source: str  # "X", "raw" or "layers/NAME"


def find_counts(adata: AnnData, layer: str | None = None) -> Counts:
    """Return the counts in `layer` (which may be "X" or "raw"), or detect them. Only a subset of cells is read.

    Parameters
    ----------
    adata
        Cells x genes, in memory, on disk or on Dask.
    layer
        The matrix to use. Values that are normalised for depth are accepted only when named.

    Returns
    -------
    The matrix as it is stored, the table of its genes, and its location.
    """
    if layer is not None and layer == adata.uns.get("read", {}).get("layer_in_x"):
        layer = "X"  # reading an assay or concatenating samples moved it there
    sources = _list_sources(adata)
    get_counts = cache(lambda source: _get_counts(adata, source))  # a view of a backed AnnData reads X at each access
    sample_rows = cache(lambda source: sample_matrix_rows(get_counts(source).matrix))

    def classify_source(source: str) -> ValueScale:
        scale = classify_scale(sample_rows(source))
        is_logged_by_scanpy = source in ("X", "raw") and "log1p" in adata.uns
        return ValueScale.LOGGED if scale is ValueScale.SMALL and is_logged_by_scanpy else scale

    if layer is None:
        source = _select_source(sources, classify_source)
    else:
        source = next((name for name in (f"layers/{layer}", layer) if name in sources), "")
        if not source:
            raise InputError(f"There is no layer {layer!r}. The matrices are: {_format_sources(sources)}.")
        scale = classify_source(source)
        if scale is ValueScale.NORMALISED:
            log_warning(f"The values in {source} look {scale.value}. As asked, they are fitted as if they were counts.")
        elif not scale.is_counts:
            raise _build_no_counts_error({source: scale})
        else:
            _log_source(scale, source)
    counts = get_counts(source)
    if not is_valid_count(sample_rows(source).data).all():
        cell, gene, value = find_first_invalid_count(counts.matrix)
        raise InputError(
            f"Counts must be finite and not negative, but {source} holds {'NaN' if np.isnan(value) else f'{value:g}'} "
            f"for cell {adata.obs_names[cell]!r} and gene {counts.var.index[gene]!r}. Correct it, or remove either."
        )
    return counts


def find_abundances(adata: AnnData, layer: str | None) -> Counts:
    """Return the counts of `adata` or, without any, values proportional to them, such as TPM. Logs are refused."""
    counts: Counts | None
    try:
        with capture_messages(silent=True) as messages:
            counts = find_counts(adata, layer)
    except CountsNotFoundError:
        counts = _get_counts(adata, "X") if layer is None and "X" in _list_sources(adata) else None
    else:
        if counts.matrix.dtype.kind in "iu":
            log_note(messages[-1])
            return counts
    scale = ValueScale.LOGGED if counts is None else classify_scale(sample_matrix_rows(counts.matrix))
    is_linear = scale.is_counts or scale is ValueScale.NORMALISED
    if counts is None or not is_linear or (scale is ValueScale.SMALL and layer is None):
        raise InputError(
            "The mixtures' values look logged or scaled, and logs do not add up as cells do. Pass counts or TPM, undo "
            f"the log, or name their layer with {format_option('layer')}."
        )
    note = f"Using the values in {counts.source} as abundances, such as TPM."
    log_note(messages[-1] if scale is ValueScale.INTEGER else note)
    return counts


def require_linear_signature(levels: np.ndarray, counts: Counts, columns: np.ndarray) -> None:
    """Raise `InputError` if `levels` (types x genes) look logged beside the genes at `columns` of `counts`."""
    if is_logged_signature(levels, counts.matrix, columns):
        raise InputError(
            "The profiles look logged, or are means of logged values. Give each type's mean counts or TPM, averaged "
            "before any log is taken. If they are such means, multiply the whole table by 1,000."
        )


def _list_sources(adata: AnnData) -> list[str]:
    has_x = "X" in adata.file if adata.isbacked else adata.X is not None
    layers = [f"layers/{name}" for name in adata.layers if name is not None]  # anndata 0.13 lists X as layer None
    return ["X"] * has_x + layers + ["raw"] * (adata.raw is not None)


def _strip_prefix(source: str) -> str:
    return source.removeprefix("layers/")


def _format_sources(sources: list[str]) -> str:
    return format_names(map(_strip_prefix, sources))


def _log_source(scale: ValueScale, source: str) -> None:
    if scale.is_ambiguous:
        log_warning(
            f"Using the fractional counts in {source}. Few of them are whole numbers, so check that they are "
            "estimated or corrected counts, and not FPKM, TPM, scaled or logged values."
        )
    else:
        log_note(f"Using the {scale.value} in {source}.")


def _get_counts(adata: AnnData, source: str) -> Counts:
    owner = adata.raw if source == "raw" else adata
    matrix = adata.layers[_strip_prefix(source)] if source.startswith("layers/") else owner.X
    var = owner.var if isinstance(owner.var, pd.DataFrame) else owner.var.to_memory()  # from anndata's read_lazy
    return Counts(matrix, var, source)


def _select_source(sources: list[str], classify_source: Callable[[str], ValueScale]) -> str:
    """Return the one of `sources` that holds the counts, preferring X, and then layers that are named as counts."""
    scales = {"X": classify_source("X")} if "X" in sources else {}
    x_scale = scales.get("X")
    if x_scale not in (ValueScale.INTEGER, ValueScale.FRACTIONAL):
        scales |= {source: classify_source(source) for source in sources if source != "X"}
    integer = [name for name, scale in scales.items() if scale is ValueScale.INTEGER and name not in _PARTIAL_LAYERS]
    # Smoothed or imputed layers resemble fractional counts, so fractions need a layer that is named as counts.
    named = [name for name, scale in scales.items() if scale.is_counts and COUNTS_NAME.fullmatch(_strip_prefix(name))]
    if x_scale and x_scale.is_counts and not (x_scale.is_ambiguous and set(named) & set(integer)):
        _log_source(x_scale, "X")
        return "X"
    best = [name for name in named if name in integer] or named or integer
    best = ["layers/counts"] if "layers/counts" in best else [name for name in best if name != "raw"] or best
    if not best:
        raise _build_no_counts_error(scales)
    reason = f"The values in X look {'like ' * x_scale.is_counts}{x_scale.value}" if x_scale else "There is no X"
    if len(best) > 1:
        choices = f"{format_option('layer')}: {_format_sources(best)}"
        raise CountsNotFoundError(f"{reason}, and several layers hold counts. Pick one with {choices}.")
    noun = "counts" if scales[best[0]] is ValueScale.INTEGER else "fractional counts"
    log_warning(f"{reason}, so the {noun} in {best[0]} are used.")
    return best[0]


def _build_no_counts_error(scales: dict[str, ValueScale]) -> InputError:
    details = [f"the values in {name} look {scale.value}" for name, scale in scales.items() if not scale.is_counts]
    advice = f"Pass the counts from before scaling or logging, or name their layer with {format_option('layer')}."
    if usable := [name for name, scale in scales.items() if scale.is_counts or scale is ValueScale.NORMALISED]:
        advice += f" These are used only when named: {_format_sources(usable)}."
    return CountsNotFoundError(
        f"The model needs raw counts, but {'; '.join(details) or 'there is no matrix'}. {advice}"
    )
