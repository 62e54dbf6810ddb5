"""Selection and exclusion of genes by name, pattern or file."""

import re
from collections.abc import Iterable
from fnmatch import translate
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from exprmix._core.identifiers import get_gene_identifiers, get_gene_symbols, match_names
from exprmix._core.messages import InputError, format_names, log_note, log_warning, suppress_messages
from exprmix._core.validation import parse_gene_mask
from exprmix.io.annotations import read_gene_list
from exprmix.io.sources import is_url

GeneList = str | PathLike[str] | Iterable[str]
_MAX_DISPLAY_GENES = 48


def select_genes(var: Any, mask_var: Any, genes: GeneList | None, excluded: GeneList | None) -> np.ndarray:
    """Return a mask of the genes of `var` that are in `mask_var` and `genes`, if given, and not in `excluded`."""
    selected = np.ones(var.shape[0], bool) if mask_var is None else parse_gene_mask(var, mask_var)
    for gene_list, keep in ((genes, True), (excluded, False)):
        if gene_list is not None:
            is_listed = _match_gene_list(var, gene_list)
            examples = format_names(get_gene_symbols(var)[is_listed], 5)
            log_note(f"{'Chose' if keep else 'Excluded'} {is_listed.sum():,} genes: {examples}.")
            selected = selected & (is_listed == keep)
    return selected


def find_display_genes(var: Any, genes: GeneList) -> np.ndarray:
    """Return the indices in `var` of `genes`. Raise `InputError` if there are too many for one figure."""
    indices = np.flatnonzero(_match_gene_list(var, genes))
    if len(indices) > _MAX_DISPLAY_GENES:
        raise InputError(f"That is {len(indices):,} genes, and a figure shows up to {_MAX_DISPLAY_GENES}. Name fewer.")
    return indices


def _match_gene_list(var: Any, gene_list: GeneList) -> np.ndarray:
    """Return a mask of the genes of `var` that `gene_list` names or matches. Warn of entries that match none."""
    items = [gene_list] if isinstance(gene_list, str | PathLike) else list(gene_list)
    queries = list(dict.fromkeys(name for item in items for name in _parse_names(item, len(items))))
    table = get_gene_identifiers(var)
    name_columns = [table.index.astype(str), *(names.astype(str) for _, names in table.items())]
    is_listed = np.any([names.isin(queries) for names in name_columns], axis=0)  # includes duplicates
    is_matched = np.isin(queries, np.concatenate(name_columns))
    with suppress_messages():
        indices = match_names(queries, var, "genes")
    is_listed[indices[indices >= 0]], is_matched = True, is_matched | (indices >= 0)
    for index in np.flatnonzero(~is_matched):
        if pattern := _compile_pattern(queries[index]):
            matches = np.any([list(map(bool, map(pattern.match, names))) for names in name_columns], axis=0)
            is_listed, is_matched[index] = is_listed | matches, matches.any()
    missing = format_names(np.array(queries)[~is_matched], 5)
    if not is_listed.any():
        raise InputError(
            f"No gene or file is called {missing or 'anything, as the list is empty'}. The data has "
            f"{format_names(table.index, 3)}. Give names of that kind, a pattern such as 'MT-*', or a file of them."
        )
    if missing:
        log_warning(f"These are not among the genes: {missing}.")
    return is_listed


def _parse_names(item: str | PathLike[str], item_count: int) -> list[str]:
    if isinstance(item, PathLike) or is_url(item) or (item_count < 10 and len(item) < 250 and Path(item).is_file()):
        return read_gene_list(item)
    return [name.strip() for name in ([item] if item.startswith("^") else item.split(",")) if name.strip()]


def _compile_pattern(text: str) -> re.Pattern[str] | None:
    """Return `text` as a case-insensitive regular expression or shell pattern, or None if it is a plain name."""
    try:
        if re.search(r"^\^|\$$|\||\.\*", text):
            return re.compile(text if text.startswith("^") else f".*?(?:{text})", re.IGNORECASE)
    except re.error as error:
        raise InputError(
            f"{text!r} is not a valid regular expression: {error}. Correct it, or write it as 'MT-*'."
        ) from None
    return re.compile(translate(text), re.IGNORECASE) if set(text) & set("*?[") else None
