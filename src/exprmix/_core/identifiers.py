"""Matching of gene, cell and sample names between files that spell them differently."""

import re
from collections.abc import Callable, Iterable
from functools import cache
from itertools import product
from string import digits
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from exprmix._core.messages import InputError, format_names, log_note, log_warning
from exprmix._core.validation import get_column

_MISSING_WORDS = "na n/a n.a. nan -nan <na> null none nd n.d. missing . - -- --- ? \u2013 \u2014"
_SPREADSHEET_ERRORS = "#n/a #na #nv #div/0! #value! #num! #ref! #name? #null!"
MISSING = frozenset(["", *_MISSING_WORDS.split(), *_SPREADSHEET_ERRORS.split()])


Axis = Literal["genes", "cells", "samples"]

TECHNICAL_GENES = {"ribosomal": r"RP[LS](?:\d+[ALXY]?\d?|P\d|A)$", "mitochondrial": r"MT[-.:]"}
# Concatenating AnnData objects numbers their columns, as in gene_ids-0.
_ID_COLUMN = re.compile(r"((gene|feature|(ensembl|entrez)(gene)?)?(stable)?ids?|ensembl|entrez|accession)\d*")
_SYMBOL_COLUMN = re.compile(
    r"((gene|hgnc|hugo|mgi)?symbols?|(externalgene|gene|feature|geneshort)names?|genes?|features)\d*"
)
_ACCESSION = r"(?:ENS[A-Z]*[GT]\d{9,}|FBgn\d{7}|WBGene\d{8}|[NX][MR]_\d+)"
_FILE_PARTS = r"^.*[/\\]|([._]?(Aligned|sortedByCoord|sorted|out))*\.(bam|sam|cram|fastq|fq|counts?|txt|tab)(\.gz)?$"


def is_missing(cell: str) -> bool:
    """Return whether the text `cell` is a spelling of a missing value."""
    return cell.strip().lower() in MISSING


class _MatchRule(NamedTuple):
    """The normalizations under which query and target names are compared, and a description of what they ignore."""

    ignores: str
    queries: Callable[[pa.Array], pa.Array]
    targets: Callable[[pa.Array], pa.Array]


def _keep_names(names: pa.Array) -> pa.Array:
    return names


def _normalize_punctuation(names: pa.Array) -> pa.Array:
    """Undo the renamings of R (HLA-DRA to HLA.DRA, 0h to X0h) and Seurat (_ to -), and drop accession versions."""
    names = pc.replace_substring_regex(names, rf"^(?:({_ACCESSION})\.\d+|X(\d))", r"\1\2", max_replacements=1)
    for separator in "-_ :/":  # several times faster than one pattern
        names = pc.replace_substring(names, separator, ".")
    return names


def _normalize_case(names: pa.Array) -> pa.Array:
    return pc.utf8_lower(_normalize_punctuation(names))


def _strip_file_parts(names: pa.Array) -> pa.Array:
    return _normalize_case(pc.replace_substring_regex(names, _FILE_PARTS, ""))


def _strip_last_suffix(names: pa.Array) -> pa.Array:
    """Remove a barcode's last numeric suffix. Cell Ranger appends -1, and concatenation appends further numbers."""
    return _strip_suffix(names, r"[acgt]{6}(\.\d+)+$|\.1$", digits)


def _strip_all_suffixes(names: pa.Array) -> pa.Array:
    return _strip_suffix(names, r"[acgt]{6}(\.\d+)+$", digits + ".")


def _strip_suffix(names: pa.Array, pattern: str, characters: str) -> pa.Array:
    names = _normalize_case(names)
    return pc.if_else(
        pc.match_substring_regex(names, pattern), pc.utf8_rtrim(pc.utf8_rtrim(names, characters), "."), names
    )


_EXACT = _MatchRule("", _keep_names, _keep_names)
_PLAIN = _MatchRule("punctuation and version numbers", _normalize_punctuation, _normalize_punctuation)
_CASELESS = _MatchRule("letter case and punctuation", _normalize_case, _normalize_case)
_RULES: dict[Axis, list[_MatchRule]] = {
    "genes": [_EXACT, _PLAIN, _CASELESS],
    # A suffix goes from one side only: AAAC-1 and AAAC-2 are different cells.
    "cells": [_EXACT, _CASELESS]
    + [
        _MatchRule("the barcodes' suffix", *sides)
        for strip in (_strip_last_suffix, _strip_all_suffixes)
        for sides in ((strip, _normalize_case), (_normalize_case, strip))
    ],
    "samples": [_EXACT, _PLAIN, _CASELESS, _MatchRule("directories and file endings", *[_strip_file_parts] * 2)],
}


def normalize_heading(name: object) -> str:
    """Return `name` without case, spaces or punctuation, so that "Gene.Name" equals "gene name"."""
    return re.sub(r"[\W_]", "", str(name).lower())


def get_gene_identifiers(var: Any) -> pd.DataFrame:
    """Return the columns of `var` that hold ids or symbols, with its index. `var` may be lazy."""
    columns = {}
    for name in var.columns:
        if _matches_heading(name, _ID_COLUMN) or _matches_heading(name, _SYMBOL_COLUMN):
            texts = _convert_to_strings(get_column(var, name, "var"))
            # The fly has genes called nan and na, but only one of each.
            texts = texts.where(~(texts.duplicated(keep=False) & texts.map(is_missing).to_numpy(bool)), "")
            # A column such as "features" may hold a few classes of gene, and "id" the row's number. They name none.
            if 2 * texts.nunique() > np.count_nonzero(texts != "") > 0 and not _is_numbering(texts, (0, 1)):
                columns[name] = texts.to_numpy()
    return pd.DataFrame(columns, index=pd.Index(var.index))


def get_gene_symbols(var: Any) -> pd.Index:
    """Return each gene's display name: its symbol if the index of `var` holds ids, and otherwise its index value."""
    names = get_gene_identifiers(var)
    index = _convert_to_strings(names.index)
    symbols = [texts for name, texts in names.items() if _matches_heading(name, _SYMBOL_COLUMN) and not _are_ids(texts)]
    are_ids = _are_ids(index) or any(
        _matches_heading(name, _ID_COLUMN) and index.equals(_convert_to_strings(names[name])) for name in names
    )
    return pd.Index(np.where(symbols[0] == "", index, symbols[0]), dtype=object) if symbols and are_ids else index


def match_names(queries: Iterable[object] | pd.DataFrame, targets: Any, axis: Axis) -> np.ndarray:
    """Pair two lists of names, one to one.

    Ids come before symbols and exact matches before looser ones, which only pair what is left.

    Parameters
    ----------
    queries, targets
        Lists of names or, for genes, `var` tables, whose columns of ids and symbols count too.
    axis
        Decides which differences of spelling are ignored. A cell or sample that could be one of several is refused.
        Most annotations repeat a few gene symbols, so such a gene is only left unmatched, with a warning.

    Returns
    -------
    For each of `queries`, its index in `targets`, or -1.

    Examples
    --------
    >>> match_names(["HLA.DRA", "CD19", "CD4"], ["CD4", "HLA-DRA"], "genes").tolist()
    [1, -1, 0]
    """
    query_columns, target_columns = _collect_name_columns(queries), _collect_name_columns(targets)
    query_names, target_names = next(iter(query_columns.values())), next(iter(target_columns.values()))
    normalize_column = cache(
        lambda normalize, side, name: normalize(
            pa.array((query_columns, target_columns)[side][name].to_numpy(), pa.string())
        )
    )
    indices, is_ambiguous = np.full(len(query_names), -1), np.zeros(len(query_names), bool)
    is_unmatched = np.ones(len(target_names), bool)
    for rule, query_key, target_key in _list_match_steps(query_columns, target_columns, axis):
        if (indices >= 0).all() or not is_unmatched.any():
            break
        matches, repeated = _match_unique_names(
            normalize_column(rule.queries, 0, query_key), normalize_column(rule.targets, 1, target_key), is_unmatched
        )
        new_matches = np.flatnonzero((matches >= 0) & (indices < 0))
        is_minority = len(new_matches) < np.count_nonzero(indices >= 0)
        if axis == "genes" and rule is _CASELESS and is_minority and _is_case_sensitive(target_columns[target_key]):
            continue
        is_ambiguous |= repeated
        indices[new_matches], is_unmatched[matches[new_matches]] = matches[new_matches], False
        if query_names.equals(target_names) and ((indices < 0) | (indices == np.arange(len(query_names)))).all():
            return np.arange(len(query_names))  # the same list, so its repeats pair in order
        if len(differing := new_matches[query_names[new_matches] != target_names[indices[new_matches]]]):
            methods = [f"through the column {name!r}" for name in dict.fromkeys((query_key, target_key)) if name]
            methods += [f"ignoring {rule.ignores}"] * bool(rule.ignores)
            example = f"{query_names[differing[0]]} with {target_names[indices[differing[0]]]}"
            log_note(f"Matched {len(differing):,} {axis} {' and '.join(methods)}, such as {example}.")
    if len(ambiguous_names := query_names[is_ambiguous & (indices < 0)].unique()):
        problem = f"These names fit more than one of the {axis}, so they are ambiguous"
        if axis != "genes":
            raise InputError(
                f"{problem}: {format_names(ambiguous_names, 3)}. Give each its own name, the same in both places."
            )
        log_warning(f"{problem} and are left out: {format_names(ambiguous_names)}.")
    return indices


def _list_match_steps(
    query_columns: dict[str, pd.Index], target_columns: dict[str, pd.Index], axis: Axis
) -> list[tuple[_MatchRule, str, str]]:
    """Return (rule, query column, target column) triples, with id columns and strict rules first."""
    pairs, id_pairs = list(product(query_columns, target_columns)), []
    if len(pairs) > 1:
        pairs.sort(key=lambda pair: -query_columns[pair[0]].isin(target_columns[pair[1]]).sum())
        ids = [
            [n for n in side if _matches_heading(n, _ID_COLUMN) or _are_ids(side[n])]
            for side in (query_columns, target_columns)
        ]
        id_pairs = [pair for pair in pairs if pair[0] in ids[0] and pair[1] in ids[1]]
    other_pairs = [pair for pair in pairs if pair not in id_pairs]
    return [(rule, *pair) for group in (id_pairs, other_pairs) for rule in _RULES[axis] for pair in group]


def _match_unique_names(names: pa.Array, targets: pa.Array, is_unmatched: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the index in `targets` of each of `names` that occurs once on both sides, or -1; and a mask of duplicates.

    Only targets marked in `is_unmatched` are considered.
    """
    encoded = pa.concat_arrays([pa.array([""]), names, targets]).dictionary_encode()  # a blank gets the code 0
    query_codes, target_codes = np.split(encoded.indices.to_numpy()[1:], [len(names)])
    target_indices = np.full(len(encoded.dictionary), -1)
    target_indices[target_codes[is_unmatched]] = np.flatnonzero(is_unmatched)
    target_indices[0] = -1
    is_single = np.bincount(np.r_[query_codes, target_codes])[query_codes] == 2
    return np.where(is_single, target_indices[query_codes], -1), ~is_single & (target_indices[query_codes] >= 0)


def _is_case_sensitive(names: pd.Index) -> bool:
    """Return whether `names` start in both cases, as in the fly, where dl and Dl are different genes."""
    return all(10 * sum(test(name[:1]) for name in names) > len(names) for test in (str.islower, str.isupper))


def _collect_name_columns(names: Any) -> dict[str, pd.Index]:
    """Return the names in `names` (a list or a `var` table) by column. The index has the key ""."""
    if not hasattr(names, "columns"):
        return {"": _convert_to_strings(names if hasattr(names, "dtype") else list(names))}
    table = get_gene_identifiers(names)
    columns = {name: _convert_to_strings(values) for name, values in table.items()}
    # anndata numbers the genes of a table that has no names in its index.
    return (
        columns
        if columns and _is_numbering(_convert_to_strings(table.index), (0,))
        else {"": _convert_to_strings(table.index)} | columns
    )


def _matches_heading(name: object, pattern: re.Pattern[str]) -> bool:
    return pattern.fullmatch(normalize_heading(name)) is not None


def _are_ids(names: pd.Index | pd.Series) -> bool:
    return 2 * names.str.match(rf"{_ACCESSION}|AT\wG\d{{5}}|\d+$").sum() > len(names)


def _is_numbering(names: pd.Index, starts: tuple[int, ...]) -> bool:
    return any(all(name == str(number) for number, name in enumerate(names, start)) for start in starts)


def _convert_to_strings(names: Any) -> pd.Index:
    """Return `names` as strings. Entrez ids with missing values are floats, and lose their decimal point."""
    values = pd.Series(np.asarray(names, object), dtype=object)
    if pd.api.types.infer_dtype(values, skipna=False) != "string":
        values = values.convert_dtypes().astype("string").fillna("")
    return pd.Index(values.to_numpy(object), dtype=object)
