"""Reads the `Design` of a time course from a sample sheet or `obs`, and merges the sequencing runs of each library."""

import re
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import chain
from os import PathLike

import numpy as np
import pandas as pd

from exprmix._core.identifiers import match_names, normalize_heading
from exprmix._core.messages import InputError, format_names, format_option, log_note, log_warning, suppress_messages
from exprmix._core.validation import get_column
from exprmix.design.columns import (
    REPLICATE_KINDS,
    classify_column,
    convert_to_text,
    find_condition_columns,
    find_time_columns,
    guess_time_columns,
    infer_blocks,
    list_design_columns,
    read_blocks,
    read_complete_labels,
    read_labels,
    read_time_column,
)
from exprmix.design.sample_names import AmbiguousNamesError, NameInterpretation, parse_sample_names
from exprmix.design.samples import Design
from exprmix.design.tokens import TECHNICAL, TokenKind, separate_shared_suffix, strip_run_tags
from exprmix.io import read_sample_sheet
from exprmix.stats.depth import find_libraries

_MIN_CELLS_PER_GROUP = 20
_SAMPLE_HEADING = re.compile(r"(bio|biological|sra)?(sample|library|lib)(id|name|accession|alias)?|origident")
_RUN_HEADING = re.compile(rf"(seq(uencing)?)?({TECHNICAL})(id|no|number|accession)?")
_SAMPLE_ACCESSION = re.compile(r"[SED]R[SX]\d+|SAM[NED][AG]?\d+|GSM\d+")
_RUN_ACCESSION = re.compile(r"[SED]RR\d+")

Names = str | Sequence[str]
type Sheet = str | PathLike[str] | pd.DataFrame


def list_names(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else [str(name) for name in names]


def load_obs(obs: pd.DataFrame) -> pd.DataFrame:
    """Return `obs` as a DataFrame, also if it is that of a lazy AnnData."""
    return obs if isinstance(obs, pd.DataFrame) else obs.to_memory()


def select_columns(headers: pd.Index, columns: Names | None) -> np.ndarray:
    """Return a mask of the `headers` that `columns` names, or matches with a pattern such as alpha_*."""
    if columns is None:
        return np.ones(len(headers), bool)
    mask = np.zeros(len(headers), bool)
    for name in (part for text in list_names(columns) for part in ([text] if text in headers else text.split(","))):
        matches = headers == name if name in headers else np.array([fnmatchcase(header, name) for header in headers])
        if not matches.any():
            raise InputError(f"No column matches {name!r} (* matches any text). The columns: {format_names(headers)}.")
        mask |= matches
    log_note(f"Using {mask.sum():,} of the {len(headers):,} columns: {format_names(headers[mask])}.")
    return mask


def join_sheet(headers: pd.Index, samples: Sheet) -> tuple[np.ndarray, pd.DataFrame]:
    """Return a mask of the `headers` that the sheet `samples` lists, and its rows for them."""
    sheet = samples if isinstance(samples, pd.DataFrame) else read_sample_sheet(samples)
    if not isinstance(sheet.index, pd.RangeIndex):
        sheet = sheet.reset_index(allow_duplicates=True)
    distinct = headers.unique()  # columns with one header share a row

    def count_matches(key: str) -> tuple[float, int]:
        names = pd.Index(sheet[key].astype(str).unique())
        try:
            with suppress_messages():
                return int((match_names(distinct, names, "samples") >= 0).sum()), names.isin(distinct).sum()
        except InputError:  # if no column does better, the ambiguity is reported
            return max(0.5, names.isin(distinct).sum()), 0

    name_key = max(sheet.columns, key=count_matches)
    indices = match_names(distinct, sheet[name_key].astype(str), "samples")[distinct.get_indexer(headers)]
    if not (is_listed := indices >= 0).any():
        raise InputError(f"No column of the sample sheet names the table's columns, which are {format_names(headers)}.")
    if not is_listed.all():
        log_warning(f"Left out, because the sample sheet does not list them: {format_names(headers[~is_listed])}.")
    # Stages with no standard order follow the order of the sheet, not that of the table.
    rows = sheet.drop(columns=name_key)
    for name in rows.select_dtypes(exclude=["number", "category"]):
        rows[name] = pd.Categorical(rows[name], rows[name].dropna().unique())
    return is_listed, rows.iloc[indices[is_listed]].set_axis(headers[is_listed])


def infer_design(
    obs: pd.DataFrame, time_key: str | None, condition_key: Names | None, from_sheet: bool, block_key: str | None = None
) -> Design:
    """Return the design of the rows of `obs`: from its columns if one holds times, and else from its index.

    A key that is None is inferred. `block_key=""` means no blocks.
    """
    obs = load_obs(obs)
    names, parsed = [str(name) for name in obs.index], None
    with suppress(AmbiguousNamesError):
        parsed = parse_sample_names(names)
    time_key = time_key or _find_time_key(obs, parsed is not None and parsed.has_times, from_sheet)
    if time_key is not None:
        design = read_time_column(get_column(obs, time_key, "The table of samples"), from_sheet=from_sheet)
        log_note(f"{'Times' if design.is_ordered else 'Categories'} come from the column {time_key!r}.")
    else:
        parsed = parsed or parse_sample_names(names)  # raises the error that was suppressed above
        design = parsed.design
        if parsed.has_times:
            log_note("Times come from the column headers.")
        elif design.is_ordered:
            log_note("The headers name stages, which are taken as equal steps.")
        else:
            log_note("The headers name categories with no order. If they have one, give it in a sample sheet.")

    unassigned = obs.drop(columns=[key for key in (time_key, block_key) if key in obs.columns])
    blocks = read_blocks(obs, block_key, design.times) if block_key else None
    given_keys = [key for key in (block_key or "", *list_names(condition_key or [])) if key and key in obs.columns]
    design = design._replace(libraries=_label_libraries(obs, design, [*list_design_columns(unassigned), *given_keys]))
    design, condition_keys = _add_conditions(design, unassigned, obs, condition_key)
    if condition_keys:
        log_note(f"Conditions come from {format_names(map(repr, condition_keys))}.")
    if time_key and condition_key is None and parsed and _is_splitting_replicates(parsed.design.conditions, design):
        labels = format_names(map(repr, dict.fromkeys(parsed.design.conditions)))
        log_warning(f"Samples named {labels} are averaged, since no column separates them. If they differ, add one.")

    if block_key is not None:
        return design._replace(blocks=blocks, blocks_are_certain=bool(blocks))
    unassigned = obs.drop(columns=[key for key in (time_key, *condition_keys) if key in obs.columns])
    if blocked_design := infer_blocks(unassigned, design):
        return blocked_design
    if from_sheet and not time_key and not condition_keys and condition_key is None:
        columns = format_names(map(repr, obs)) or "names"
        raise InputError(
            f"The sample sheet gives no times, conditions or replicates, only {columns}. "
            f"Add a column called time, or name one with {format_option('time_key')}."
        )
    if parsed and np.array_equal(pd.factorize(parsed.design.times)[0], pd.factorize(design.times)[0]):
        return design._replace(blocks=parsed.design.blocks, blocks_are_certain=parsed.design.blocks_are_certain)
    return design


def _find_time_key(obs: pd.DataFrame, names_have_times: bool, from_sheet: bool) -> str | None:
    """Return the column of `obs` that holds the times, or None if they must come from the sample names."""
    option = format_option("time_key")
    keys = find_time_columns(obs, allow_constant=from_sheet)
    if is_guess := not keys and (from_sheet or not names_have_times):
        keys = guess_time_columns(obs)
    if len(keys) > 1:
        raise InputError(f"Several columns could hold times: {format_names(map(repr, keys))}. Choose with {option}.")
    if keys and is_guess:
        log_warning(f"No column is called time, and only {keys[0]!r} could be it. If not, use {option}.")
    if not keys and from_sheet and not names_have_times:
        if "category" in obs:
            return "category"
        columns = format_names(map(repr, obs), 20) or "names"
        raise InputError(f"The sample sheet has no column called time, only {columns}. Choose one with {option}.")
    return keys[0] if keys else None


def _add_conditions(
    design: Design, unassigned: pd.DataFrame, obs: pd.DataFrame, condition_key: Names | None
) -> tuple[Design, list[str]]:
    """Return `design` with conditions, and their columns. `unassigned` has the columns of `obs` with no role yet."""
    if condition_key is not None:
        keys = [key for key in list_names(condition_key) if key]
        design = design._replace(conditions=read_conditions(obs, keys, design.times))
        factors = chain(*_find_library_conditions(unassigned, design)) if keys else ()
        ignored = (key for key in factors if _is_splitting_replicates(list(convert_to_text(obs[key])), design))
        if names := format_names(map(repr, ignored)):
            log_warning(f"Samples that differ in {names} are averaged. To separate them, name that as a condition too.")
        return design, keys
    keys, ambiguous = _find_library_conditions(unassigned, design)
    for key in ambiguous:
        read_labels(obs, key)  # raises for a misspelt label, which is the likelier cause
    conditions = read_conditions(obs, keys, design.times)
    if not keys or _is_splitting_replicates(design.conditions, design._replace(conditions=conditions)):
        conditions = [f"{first} {last}".strip() for first, last in zip(design.conditions, conditions, strict=True)]
    if not ambiguous:
        return design._replace(conditions=conditions), keys
    examples = (f"{key!r} ({format_names(dict.fromkeys(convert_to_text(obs[key])), 3)})" for key in ambiguous)
    keys = [key for key in keys if key not in ambiguous]
    prefix = f"Conditions come from {format_names(map(repr, keys))}, but samples also" if keys else "Samples"
    raise AmbiguousNamesError(
        f"{prefix} differ in {format_names(examples)}, whose role is unclear. Name every column of conditions with "
        f"{format_option('condition_key')}, or '' for none, and a column of batches with {format_option('block_key')}.",
        [str(name) for name in obs.index],
        NameInterpretation(design._replace(conditions=_join_columns(obs, [*keys, *ambiguous])), [""] * len(obs), []),
    )


def read_conditions(obs: pd.DataFrame, keys: list[str], times: np.ndarray | None = None) -> list[str]:
    """Return each row's labels in the columns `keys`, concatenated. Only rows at the first of `times` may be blank."""
    for key in keys:
        if times is not None:
            read_labels(obs, key)
        read_complete_labels(obs if times is None else obs[times > times.min()], key)
    return _join_columns(obs, keys)


def _join_columns(obs: pd.DataFrame, keys: Sequence[str]) -> list[str]:
    columns = [convert_to_text(obs[key]) for key in keys]
    return [" ".join(filter(None, row)) for row in zip(*columns, strict=True)] if keys else [""] * len(obs)


def _is_splitting_replicates(labels: Sequence[str], design: Design) -> bool:
    """Return whether `labels` differ among samples with the same time and condition."""
    points = list(zip(design.times, design.conditions, strict=True))
    return len(set(zip(points, labels, strict=True))) > len(set(points))


def _find_library_conditions(obs: pd.DataFrame, design: Design) -> tuple[list[str], list[str]]:
    """Return `find_condition_columns` of one row per library. Columns that vary within a library are ignored."""
    if design.libraries is None:
        return find_condition_columns(obs, design)
    libraries = pd.DataFrame({"library": design.libraries, "time": design.times, "condition": design.conditions})
    rows = np.flatnonzero(~libraries.duplicated())
    keys = [key for key in obs if len(libraries.assign(label=convert_to_text(obs[key])).drop_duplicates()) == len(rows)]
    return find_condition_columns(obs[keys].iloc[rows], design.select_samples(rows))


def require_samples(obs: pd.DataFrame, design: Design) -> None:
    """Raise `InputError` if the rows of `obs` may be cells: many share a point and have no replicate label."""
    obs = load_obs(obs)
    labels = [convert_to_text(obs[key]) for key in obs if classify_column(obs[key]) in REPLICATE_KINDS]
    with suppress(AmbiguousNamesError):
        labels.append(np.array(parse_sample_names([str(name) for name in obs.index]).replicates))
    rows = pd.Series(design.libraries or range(len(obs)))
    group_size = rows.groupby([design.times, np.array(design.conditions), *labels]).nunique().median()
    if group_size >= _MIN_CELLS_PER_GROUP:
        raise InputError(
            f"About {group_size:,.0f} observations share each time, and no column of donors or replicates separates "
            "them. If they are single cells, they are not replicates: pool them by their column of times, with "
            f"{format_option('groupby')}. If they are samples, list them in a sheet, with "
            f"{format_option('samples', 'sheet.csv')}."
        )


def is_sample_heading(heading: object) -> bool:
    """Return whether a column with `heading` identifies samples or libraries."""
    return bool(_SAMPLE_HEADING.fullmatch(normalize_heading(heading)))


def _label_libraries(obs: pd.DataFrame, design: Design, design_keys: list[str]) -> list[str] | None:
    """Return a label for each row of `obs` that only the runs of one library share, or None if no rows are runs.

    `design_keys` are the columns of conditions, subjects and replicates. Rows that differ in one are never one library.
    """
    names = [str(name) for name in obs.index]
    groups = _encode_rows(design.times, design.conditions, *(convert_to_text(obs[key]) for key in design_keys))
    candidates = []
    for key in obs:
        labels = convert_to_text(obs[key])
        is_identifier = is_sample_heading(key) or all(map(_SAMPLE_ACCESSION.fullmatch, labels))
        if is_identifier and all(labels) and _encode_rows(labels, groups).max() + 1 == len(set(labels)):
            candidates.append(_encode_rows(labels))
    if library_names := strip_run_tags(separate_shared_suffix(names)):
        candidates.append(_encode_rows(library_names, groups))
    # Different samples may share a lane, so a column of lanes identifies libraries only with labels of replicates.
    run_keys = [key for key in obs if _RUN_HEADING.fullmatch(normalize_heading(key)) and obs[key].nunique() > 1]
    has_replicates = any(classify_column(obs[key]) in REPLICATE_KINDS for key in design_keys)
    has_runs = run_keys or all(map(_RUN_ACCESSION.fullmatch, names))
    if (has_runs and has_replicates) or any(normalize_heading(key).startswith("tech") for key in run_keys):
        batches = [convert_to_text(obs[key]) for key in obs if classify_column(obs[key]) is TokenKind.BATCH]
        candidates = candidates or [_encode_rows(groups, *batches)]
    libraries = min(candidates, key=np.max, default=np.arange(len(obs)))
    return [str(library) for library in libraries] if libraries.max() + 1 < len(obs) else None


def merge_runs(table: pd.DataFrame, design: Design, are_counts: bool) -> tuple[pd.DataFrame, Design]:
    """Return `table` (genes x columns) and `design` with one column for each library.

    Runs have equal `design.libraries` or, if `are_counts`, differ only by Poisson noise. Counts are summed, and
    other values are averaged.
    """
    if design.libraries:
        libraries = _encode_rows(design.libraries, design.times, design.conditions)
        reason = "their names or the sample sheet show runs of one library"
        table, design = _merge_columns(table, design, libraries, are_counts, reason)
    if are_counts:
        libraries = find_libraries(table.to_numpy(), _encode_rows(design.times, design.conditions))
        reason = "they differ only by Poisson noise, as runs of one library do and biological replicates do not"
        table, design = _merge_columns(table, design, libraries, are_counts, reason)
    return table, design


def _encode_rows(*columns: np.ndarray | list[str]) -> np.ndarray:
    """Return an integer from 0 for each row of `columns`, equal for equal rows."""
    return pd.MultiIndex.from_arrays(columns).factorize()[0]


def _merge_columns(
    table: pd.DataFrame, design: Design, libraries: np.ndarray, are_counts: bool, reason: str
) -> tuple[pd.DataFrame, Design]:
    """Merge the columns with equal `libraries`. A library takes the design of its alphabetically first column."""
    names = np.array(table.columns, str)
    members = [
        np.array(sorted(np.flatnonzero(libraries == library), key=names.__getitem__))
        for library in pd.unique(libraries)
    ]
    if len(members) == len(names):
        return table, design
    runs = [table.iloc[:, columns] for columns in members]
    merged = np.column_stack([run.sum(axis=1, skipna=False) if are_counts else run.mean(axis=1) for run in runs])
    labels = [names[columns[0]] + f" +{len(columns) - 1}" * (len(columns) > 1) for columns in members]
    example = min(format_names(names[columns], 4) for columns in members if len(columns) > 1)
    log_note(
        f"{'Summed' if are_counts else 'Averaged'} {len(names):,} columns into {len(members):,} samples, because "
        f"{reason}. One sample is: {example}."
    )
    return pd.DataFrame(merged, table.index, labels), design.select_samples(np.array([group[0] for group in members]))
