"""Validation of the options, annotation columns and sparse matrices that users pass in."""

import re
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from natsort import natsorted
from scipy import sparse

from exprmix._core.messages import InputError, format_names, format_option

Seed = int | np.random.Generator | np.random.RandomState | None

_CONTROL_WORD = (
    r"(control|ctrl?|ctl|vehicle|veh|dmso|pbs|saline|mock|sham|placebo|healthy|normal|wt|wild ?type|baseline|naive"
    r"|resting|unstim|(un|non ?)(treated|stimulated|infected|exposed|induced|injured|vaccinated)"
    r"|(pre|before)( ?(treatment|therapy|infection|stimulation|vaccination))?)s?"
)
_CONTROL_LEVEL = re.compile(rf"{_CONTROL_WORD}( {_CONTROL_WORD})*|false|no|0")


def check_integer(value: Any, name: str, minimum: int) -> int:
    """Return `value` as an int of at least `minimum`. Integral floats are accepted, since R passes integers so."""
    if isinstance(value, bool) or not isinstance(value, Real) or not float(value).is_integer() or value < minimum:
        raise InputError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
    return int(float(value))


def create_rng(seed: Seed) -> np.random.Generator:
    """Return a generator for `seed` that supports `spawn`. A generator passed as `seed` is advanced, not shared."""
    if isinstance(seed, np.random.RandomState | np.random.Generator):
        return np.random.default_rng(list(seed.bytes(16)))
    return np.random.default_rng(None if seed is None else check_integer(seed, "The seed", 0))


def get_column(table: Any, name: str, slot: str) -> pd.Series:
    """Return the column `name` of `table`, which may be lazy. `slot` names the table in the error message."""
    if name not in table.columns:
        raise InputError(f"{slot} has no column {name!r}. It has: {format_names(table.columns, 30) or 'none'}.")
    values = table[name]
    return values if isinstance(values, pd.Series) else table[[name]].to_memory()[name]


def _format_level(value: object) -> str:
    """Return the name of the group `value`. An integral float has no decimal point."""
    return f"{value:.12g}" if isinstance(value, float) else str(value)


def encode_groups(obs: Any, name: str) -> tuple[np.ndarray, list[str]]:
    """Return the codes of `obs[name]`, with -1 for missing or blank values, and the names of the groups that occur."""
    values = get_column(obs, name, "obs")
    codes, levels = pd.factorize(values, sort=isinstance(values.dtype, pd.CategoricalDtype))
    texts = [*map(_format_level, levels)]
    names = list(dict.fromkeys(text for text in texts if text.strip()))
    if not isinstance(values.dtype, pd.CategoricalDtype):
        names = natsorted(names)
    return np.append(pd.Index(names, dtype=object).get_indexer(texts), -1)[codes], names


def encode_complete_groups(obs: Any, name: str, noun: str) -> tuple[np.ndarray, list[str]]:
    """Return `encode_groups(obs, name)`. Raise `InputError` if a cell has no group, which `noun` describes."""
    codes, names = encode_groups(obs, name)
    if len(missing := obs.index[codes < 0]):
        raise InputError(
            f"{len(missing):,} cells have no {noun} in obs[{name!r}]: {format_names(missing, 3)}. Label or remove them."
        )
    return codes, names


def _normalize_level(level: str) -> str:
    """Return `level` in lower case, with one space between words. A trailing sign, as in "CD4-", is kept."""
    return re.sub(r"[\s_]+|(?<=[^\W_])-(?=[^\W_])", " ", level.casefold()).strip()


def require_distinct_levels(levels: Iterable[str], description: str) -> None:
    """Raise `InputError` if two of `levels` differ only in case or word separators."""
    spellings: dict[str, str] = {}
    for level in levels:
        key = re.sub(r"(?<=[a-z]) (?=[a-z])", "", _normalize_level(level))
        if (first := spellings.setdefault(key, level)) != level:
            raise InputError(
                f"{description} has both {first!r} and {level!r}, which differ only in letter case or spacing. "
                "If they are the same, use one spelling; otherwise give them clearly different names."
            )


def choose_reference(levels: Sequence[str], description: str, reference: object, *, is_ordered: bool) -> str:
    """Return the level that the others are compared with, which decides the sign of every fold change.

    That is `reference` if given, else the first of ordered `levels`, else the only level that is named as a control.
    Otherwise raise `InputError`. `description` names the source of the levels.
    """
    if reference is not None:
        name = _format_level(reference)
        if name in levels:
            return name
        problem = f"The reference {name!r} is not in {description}"
    else:
        controls = [level for level in levels if _CONTROL_LEVEL.fullmatch(_normalize_level(level))]
        if is_ordered or len(controls) == 1:
            return levels[0] if is_ordered else controls[0]
        problem = f"The sign of a fold change depends on the reference, and there is no single control in {description}"
    raise InputError(
        f"{problem}, which has: {format_names(levels)}. Name the reference with {format_option('reference')}."
    )


def parse_gene_mask(var: Any, mask_var: Any) -> np.ndarray:
    """Return `mask_var`, an array or a column name of `var`, as booleans.

    Concatenating AnnData objects leaves missing values in such a column, which then holds numbers, objects or text.
    """
    flags = np.asarray(get_column(var, mask_var, "var") if isinstance(mask_var, str) else mask_var)
    if flags.shape == (var.shape[0],):
        words = pd.Series(flags).dropna().astype(str).str.lower().str.removesuffix(".0")
        if words.isin(["true", "false", "1", "0"]).all():
            return words.isin(["true", "1"]).reindex(range(len(flags)), fill_value=False).to_numpy()
    source = f"var[{mask_var!r}]" if isinstance(mask_var, str) else "mask_var"
    raise InputError(f"{source} must be True or False for each of the {var.shape[0]:,} genes.")


def check_sparse_structure[Matrix](matrix: Matrix) -> Matrix:
    """Return `matrix`. Raise `InputError` if it is CSR or CSC and its indices exceed its shape.

    SciPy and the kernels do not check indices, and would crash on invalid ones.
    """
    compressed: Any = matrix
    if sparse.issparse(compressed) and compressed.format in ("csr", "csc"):
        indices = compressed.indices
        check_pointers(compressed.indptr, len(indices), len(compressed.data))
        if len(indices) and not 0 <= indices.min() <= indices.max() < compressed.shape[compressed.format == "csr"]:
            raise _build_structure_error(f"an index lies outside its shape, {compressed.shape}")
    return matrix


def check_pointers(pointers: Any, index_count: int, value_count: int) -> None:
    """Raise `InputError` unless `pointers` rise from 0 to the stored counts. SciPy would truncate silently."""
    if pointers[0] != 0 or not pointers[-1] == index_count == value_count or (pointers[1:] < pointers[:-1]).any():
        raise _build_structure_error(f"its index pointers do not rise from 0 to the {value_count:,} stored values")


def _build_structure_error(cause: str) -> InputError:
    return InputError(f"The sparse matrix is damaged: {cause}. Download, export or build it again.")
