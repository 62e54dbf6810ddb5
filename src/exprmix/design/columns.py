"""Finds the role of each column of a sample sheet or of `obs` (time, condition, block or metadata), and reads it."""

import re
from statistics import median

import numpy as np
import pandas as pd
from natsort import natsorted, ns

from exprmix._core.identifiers import normalize_heading
from exprmix._core.messages import InputError, format_names, format_option, log_note
from exprmix._core.validation import get_column, require_distinct_levels
from exprmix.design.sample_names import (
    BLOCK_KINDS,
    CONTROL,
    AmbiguousNamesError,
    find_single_time_conditions,
    group_times,
    is_blocking_factor,
    is_donor_numbering,
    parse_sample_names,
)
from exprmix.design.samples import Design
from exprmix.design.tokens import (
    AGE_LETTERS,
    BATCH,
    CLUSTER,
    REPLICATE,
    SUBJECT,
    TECHNICAL,
    Axis,
    Token,
    TokenKind,
    build_label_axis,
    build_time_axis,
    has_time_token,
    is_numbering,
    normalize_unit,
    parse_time,
    sort_standard_stages,
    tokenize_name,
)

REPLICATE_KINDS = (TokenKind.SUBJECT, TokenKind.REPLICATE)  # of columns that identify biological replicates
_METADATA = "sample|library|lib|file|filename|path|fastq|barcode|index|well|date|note|comment|rin|read|size|depth"
# The fields of SRA's and ENA's run tables and of GEO's sample tables, as `normalize_heading` spells them.
_ARCHIVE_FIELD = re.compile(
    r"m?(bases|bytes)|(base|read)count|spots(withmates)?|avg(spotlen|length)|sizemb|insert(size|dev)|readlength"
    r"|nominal(length|sdev)|(release|load|create|collection|submission|lastupdate)date|(ena)?(firstpublic|lastupdate).*"
    r"|instrument(model)?|platform(id)?|model|sequencer|library(layout|selection|source|strategy)|assaytype"
    r"|centername|brokername|consent|datastore.*|(runfile)?version|bioproject|projectid|srastudy|submission|status"
    r"|(run|read)hash|assemblyname|biosamplemodel|(fastq|sra|submitted)(ftp|md5|bytes|aspera|galaxy|format)|contact.*"
    r"|(run|experiment|study|submission)(accession|alias)|strandedness"
)
_CONDITION_WORD = re.compile(
    r"(cond(ition)?|treat(ment|ed)?|trt|group|arm|geno(type)?|strain|(eco|pheno|cell|sub)?type|accession|cultivar"
    r"|variety|species|organism|(cell)?line|mutant|mutation|sex|gender|age|tissue|organ|region|site|drug|compound|agent"
    r"|inhibitor|ligand|dose|concentration|stim(ulus|ulation)?|infection|infected|virus|pathogen|diet|medium|media"
    r"|temp(erature)?|light|stress|exposure|disease|diagnosis|therapy|perturbation|knock(out|down)|s[ihg]rna)s?"
)
_ACCESSION = re.compile(r"[SED]R[APRSX]\d+|SAM[NED][AG]?\d+|GS[EM]\d+|PRJ[A-Z]{2}\d+")
_DATE = re.compile(r"\d{4}([-/.])\d\d?\1\d|\d\d?([-/. ])(\d\d?|[A-Za-z]{3})\2\d{4}")
_HEADING_PATTERNS = {
    kind: re.compile(rf"(?:\w+ )?(?:{words})(?:e?s)?(?: ?(?:id|no|nr|num|number|name|code|label|\d+))?")
    for kind, words in (
        (TokenKind.SERIAL, f"{TECHNICAL}|{_METADATA}"),
        (TokenKind.SUBJECT, SUBJECT),
        (TokenKind.BATCH, BATCH),
        (TokenKind.REPLICATE, REPLICATE),
    )
}
_TIME_WORDS = {"time", "times", "timepoint", "timepoints", "stage", "tp", "zt", "ct", "visit", "pseudotime", "when"}
_STOP_WORDS = {"point", "points", "in", "post", "after", "since"}
_ORDER_WORD = re.compile(r"\w*time\w*|t|age|bin|step|order|rank|passage|generation|cycle|dose|harvest")
_CLUSTER_WORD = re.compile(rf"({CLUSTER}|kmeans|snn|res|\w*type|state|label|class|niche|domain|topic)(e?s|ing)?\d*")
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d(:\d\d)?)?")


def convert_to_text(column: pd.Series) -> np.ndarray:
    """Return the values of `column` as stripped strings, with "" where they are missing."""
    codes, levels = pd.factorize(column)
    return np.array([*(str(level).strip() for level in levels), ""], object)[codes]


def read_labels(obs: pd.DataFrame, key: str) -> np.ndarray:
    """Return the column `key` as text. Raise `InputError` if two labels differ only in letter case or spacing."""
    labels = convert_to_text(get_column(obs, key, "The table of samples"))
    require_distinct_levels(dict.fromkeys(labels), f"The column {key!r}")
    return labels


def read_complete_labels(obs: pd.DataFrame, key: str) -> np.ndarray:
    """Return `read_labels(obs, key)`. Raise `InputError` if a label is missing."""
    if (is_blank := (labels := read_labels(obs, key)) == "").any():
        raise InputError(f"{key!r} is missing for {format_names(obs.index[is_blank])}. Fill it in.")
    return labels


def _get_levels(column: pd.Series) -> set[str]:
    return set(convert_to_text(column)) - {""}


def _split_words(heading: object) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(heading)).lower())


def classify_heading(heading: object) -> TokenKind | None:
    """Return whether `heading` names subjects, batches, replicates or metadata (SERIAL); or else None."""
    if _ARCHIVE_FIELD.fullmatch(normalize_heading(heading)):
        return TokenKind.SERIAL
    words = " ".join(_split_words(heading))
    return next((kind for kind, pattern in _HEADING_PATTERNS.items() if pattern.fullmatch(words)), None)


def classify_column(column: pd.Series) -> TokenKind | None:
    """Return what `classify_heading` does, from both the heading and the values of `column`."""
    heading_kind, levels = classify_heading(column.name), _get_levels(column)
    if levels and all(map(_ACCESSION.fullmatch, levels)):
        return TokenKind.SERIAL
    is_experiment = heading_kind is TokenKind.REPLICATE and _is_factor(column)
    if is_experiment or _is_named_condition(column.name) or any(map(CONTROL.fullmatch, levels)):
        return None
    if heading_kind not in (None, TokenKind.REPLICATE):
        return heading_kind
    if not heading_kind and levels and all(map(_DATE.match, levels)):
        return TokenKind.SERIAL
    tokens = [tokenized[0] for tokenized in map(tokenize_name, levels) if len(tokenized) == 1]
    if not tokens or len(tokens) < len(levels):
        return heading_kind
    if heading_kind and is_donor_numbering(tokens):
        return TokenKind.SUBJECT
    kinds = {TokenKind.REPLICATE if token.stem == "r" else token.kind for token in tokens}
    return kinds.pop() if len(kinds) == 1 and kinds <= set(_HEADING_PATTERNS) else heading_kind


def _is_named_condition(heading: object) -> bool:
    return _split_words(heading) in (["condition"], ["conditions"])


def _is_factor(column: pd.Series) -> bool:
    """Return whether the heading of `column` names an experimental factor, or one of its values is a control."""
    words, levels = _split_words(column.name), _get_levels(column)
    if {"exp", "experiment"} & set(words) and any(re.fullmatch(r"\D{3,}", level) for level in levels):
        return True
    return any(map(_CONDITION_WORD.fullmatch, words)) or any(map(CONTROL.fullmatch, levels))


def _is_measurement(labels: np.ndarray, subjects: list[np.ndarray]) -> bool:
    """Return whether `labels` are numbers that differ in most samples (library size) or in every subject (age)."""
    levels = set(labels) - {""}
    if pd.to_numeric(pd.Series(list(levels), dtype=object), errors="coerce").isna().any():
        return False
    is_per_subject = any(len(set(zip(labels, ids, strict=True))) == len(levels) == len(set(ids)) for ids in subjects)
    return 2 * len(levels) > len(labels) or (is_per_subject and len(levels) > 2)


def list_design_columns(obs: pd.DataFrame) -> list[str]:
    """Return the varying columns of `obs` that name conditions, subjects or replicates."""
    kinds = {key: classify_column(obs[key]) for key in obs if len(set(convert_to_text(obs[key]))) > 1}
    return [key for key in kinds if kinds[key] in REPLICATE_KINDS or (not kinds[key] and _is_factor(obs[key]))]


def find_condition_columns(obs: pd.DataFrame, design: Design) -> tuple[list[str], list[str]]:
    """Return the columns of `obs` that hold conditions, and the unclassified ones that split replicates of `design`."""
    kinds, times = {key: classify_column(obs[key]) for key in obs}, design.times
    subjects = [convert_to_text(obs[key]) for key in obs if kinds[key] is TokenKind.SUBJECT]
    columns = {
        key: list(labels)
        for key in obs
        if kinds[key] is None and len(set(labels := convert_to_text(obs[key]))) > 1
        if _is_named_condition(key) or not _is_measurement(labels, subjects)
    }

    def count_times(key: str) -> list[int]:
        return [len(group) for group in group_times(columns[key], times).values()]

    def count_groups(keys: list[str], *extra_columns: np.ndarray) -> int:
        return len(set(zip(design.conditions, *extra_columns, *(columns[key] for key in keys), strict=True)))

    def is_splitting_replicates(key: str) -> bool:
        return count_groups([*keys, key], times) > count_groups(keys, times)

    def has_courses(key: str) -> bool:
        is_spanning = 2 * median(count_times(key)) > len(set(times)) and count_groups([*keys, key]) > count_groups(keys)
        return not find_single_time_conditions(columns[key], times) and (is_splitting_replicates(key) or is_spanning)

    # Labels such as wt_6h, which each occur at one time, define no course.
    keys = [key for key in columns if _is_named_condition(key) and max(count_times(key)) > 1]
    # Coarse columns come first, so that one which only combines them adds nothing.
    for key in sorted(columns, key=lambda key: len(set(columns[key]))):
        if _is_factor(obs[key]) and has_courses(key):
            keys.append(key)
    for key, ids in columns.items():
        if len(set(ids)) == len(obs):  # unique ids matter only if they contain conditions
            try:
                columns[key] = parse_sample_names(ids).design.conditions
            except AmbiguousNamesError:
                columns[key] = [""] * len(ids)
    # A condition with a single time, beside others that have courses, may be a misspelling.
    incomplete = [key for key in keys if find_single_time_conditions(columns[key], times)]
    ambiguous = [key for key in columns if key in incomplete or is_splitting_replicates(key) or has_courses(key)]
    return [key for key in obs if key in keys], ambiguous


def read_blocks(obs: pd.DataFrame, block_key: str, times: np.ndarray) -> list[str]:
    """Return the labels in `obs[block_key]`. Raise `InputError` unless they are a blocking factor for `times`."""
    if not is_blocking_factor(labels := list(read_complete_labels(obs, block_key)), times):
        raise InputError(
            f"{block_key!r} cannot hold blocks: its labels must recur across times, and some time needs several. "
            f"Leave out {format_option('block_key', block_key)}."
        )
    return labels


def infer_blocks(obs: pd.DataFrame, design: Design) -> Design | None:
    """Return `design` with the subjects, else batches, else replicates of `obs` as blocks; None if none recur."""
    kinds = {key: classify_column(obs[key]) for key in obs}
    for key in (key for kind in BLOCK_KINDS for key in obs if kinds[key] is kind):
        is_certain = kinds[key] is not TokenKind.REPLICATE
        labels = list(read_labels(obs, key) if is_certain else convert_to_text(obs[key]))
        if is_blocking_factor(labels, design.times):
            log_note(f"{key!r} marks {len(set(labels))} series of samples.")  # the labels may identify patients
            return design._replace(blocks=labels, blocks_are_certain=is_certain)
    return None


def find_time_columns(obs: pd.DataFrame, allow_constant: bool) -> list[str]:
    """Return the columns of `obs` whose heading is a time word or unit, with one for each grouping of the samples."""

    def is_time_heading(key: str) -> bool:
        words = [word for word in _split_words(key) if word not in _STOP_WORDS]
        return len("".join(words)) > 1 and all(word in _TIME_WORDS or normalize_unit(word) for word in words)

    keys = [key for key in obs if is_time_heading(key)]
    # Of columns that group the samples alike, such as stage and hpf, numeric times are preferred.
    columns = {key: convert_to_text(obs[key]) for key in keys if obs[key].nunique() > 1}
    groupings: dict[bytes, str] = {}
    for key in sorted(columns, key=lambda key: not all(map(parse_time, set(columns[key])))):
        groupings.setdefault(pd.factorize(columns[key])[0].tobytes(), key)
    exact = [key for key in groupings.values() if _split_words(key) in (["time"], ["timepoint"], ["time", "point"])]
    return exact or [*groupings.values()] or (keys[:1] if allow_constant else [])


def guess_time_columns(obs: pd.DataFrame) -> list[str]:
    """Return the columns of `obs` that have a time word somewhere in their heading, or values such as 2h."""

    def is_candidate(key: str) -> bool:
        levels = _get_levels(obs[key])
        if len(levels) < 2 or classify_heading(key):
            return False
        if _has_time_word(key):
            return True
        times = [time for level in levels if (time := parse_time(level)) and time.kind is not TokenKind.NUMBER]
        if 2 * len(times) < len(levels) or is_nominal(obs[key]):
            return False
        has_unit = any(time.kind is TokenKind.TIME or time.stem == "t" for time in times)
        return has_unit or not is_numbering(time.value for time in times)

    return [key for key in obs if is_candidate(key)]


def _has_time_word(heading: object) -> bool:
    return any(word in _TIME_WORDS or (len(word) > 2 and normalize_unit(word)) for word in _split_words(heading))


def is_nominal(column: pd.Series) -> bool:
    """Return whether the values of `column` only identify groups, as cluster numbers and cell types do."""
    if column.dtype.kind in "mM" or (column.dtype.kind == "f" and (column % 1).any()):
        return False
    levels, words = set(convert_to_text(column)), _split_words(column.name)
    if isinstance(column.iloc[0], pd.Interval | pd.Timestamp | pd.Timedelta) or _has_time_word(column.name):
        return False
    if any(_ORDER_WORD.fullmatch(word) or word in ("hr", "wk") for word in words) or any(map(has_time_token, levels)):
        return False
    if any(map(_CLUSTER_WORD.fullmatch, words)):
        return True
    times = [time for level in levels if (time := parse_time(level))]
    if 2 * len(times) <= len(levels):
        return not all(map(_ISO_DATE.fullmatch, levels))
    numbers = {time.value for time in times if time.kind is TokenKind.NUMBER}
    return numbers in (set(range(len(levels))), set(range(1, len(levels) + 1)))


def read_time_column(column: pd.Series, *, from_sheet: bool = False) -> Design:
    """Return a design with times from numbers, intervals, dates or text such as 2h; or else stages; or categories."""
    heading = str(column.name)
    if (is_blank := convert_to_text(column) == "").any():
        raise InputError(f"{heading!r} is missing for {format_names(column.index[is_blank])}. Fill it in.")
    if (is_infinite := column.isin([np.inf, -np.inf])).any():
        raise InputError(f"{heading!r} is infinite for {format_names(column.index[is_infinite])}. Give a finite time.")
    groups = column.astype("category").cat.remove_unused_categories().cat
    levels, codes, conditions = groups.categories, groups.codes.to_numpy(), [""] * len(column)
    if isinstance(levels, pd.IntervalIndex):
        levels = levels.mid
    is_time, is_ordered = not is_nominal(column), bool(groups.ordered)
    if is_time and levels.dtype.kind in "iuf" and np.isfinite(levels).all():
        times = levels.to_numpy(float)
        return Design(times[codes], conditions, _parse_heading_unit(heading, times))
    names, axis = [f"{level:g}" if isinstance(level, float) else str(level).strip() for level in levels], None
    if is_time:
        axis = _build_elapsed_axis(levels) if levels.dtype.kind in "mM" else _parse_levels(names, heading, is_ordered)
    if axis is None:
        require_distinct_levels(names, f"The column {heading!r}")
        if order := _order_stages(names, is_time, is_ordered, from_sheet):
            log_note(f"{heading!r} holds stages, taken as equal steps in this order: {format_names(order, 20)}.")
        else:
            fix = "give times in a column called time" if from_sheet else "make it an ordered categorical"
            log_note(f"{heading!r} holds categories with no order. If they have one, {fix}.")
        axis = build_label_axis(names, order)
    if axis.stages:
        return Design(axis.times[codes], conditions, "", [axis.stages[code] for code in codes], axis.is_ordered)
    return Design(axis.times[codes], conditions, axis.unit or _parse_heading_unit(heading, axis.times))


def _parse_heading_unit(heading: object, times: np.ndarray) -> str:
    """Return the unit in a `heading` such as hours, dpi or Time (s). One letter is a unit only beside a time word."""
    words = _split_words(heading)
    # "dpt" is both days post treatment and diffusion pseudotime, which runs from 0 to 1.
    if re.search("pseudo|latent", "".join(words)) or ("dpt" in words and times.max() <= 1 and (times % 1).any()):
        return ""
    has_time_word = bool({*_TIME_WORDS, "t", "age"} & set(words))
    return next(filter(None, (normalize_unit(word) for word in words if len(word) > 1 or has_time_word)), "")


def _build_elapsed_axis(levels: pd.Index) -> Axis:
    """Return durations, or the time since the first date, in days if all are whole days and else in hours."""
    durations = levels - levels.min() if levels.dtype.kind == "M" else levels
    hours = np.asarray(durations / pd.Timedelta(hours=1), float)
    return Axis(hours, "h") if (hours % 24).any() else Axis(hours / 24, "d")


def _parse_levels(levels: list[str], heading: str, is_ordered: bool) -> Axis | None:
    """Return the times of `levels`, or None if they are names of stages. Raise `InputError` for a mixture."""
    times = [time for level in levels if (time := parse_time(level))]
    try:
        if len(times) == len(levels):
            return build_time_axis(times)
        if embedded := _extract_embedded_times(levels):
            return build_time_axis(embedded)
        if all(map(_ISO_DATE.fullmatch, levels)):
            return _build_elapsed_axis(pd.to_datetime(levels, format="ISO8601"))
    except ValueError as error:
        raise InputError(f"The times in {heading!r} are unclear. {error} Give them all in one unit.") from None
    if is_ordered:
        return None
    if times:
        # Among ages in increasing order, such as E14 and P0, a stage such as adult keeps its position.
        if all(time.stem in AGE_LETTERS for time in times) and (np.diff(build_time_axis(times).times) > 0).all():
            return None
        untimed = format_names(repr(level) for level in levels if not parse_time(level))
        raise InputError(f"{heading!r} holds times, except for {untimed}. Give that a time too.")
    invalid = [level for level in levels if re.fullmatch(r"[\d\W]*\d[.,/:][\d\W]*", level)]
    if not _has_common_template(levels):
        invalid += filter(has_time_token, levels)
    if invalid:
        raise InputError(f"{heading!r} holds {format_names(map(repr, invalid), 3)}. Write times as 0.5, 30min or 2h.")
    return None


def _extract_embedded_times(levels: list[str]) -> list[Token]:
    """Return the times in `levels` such as "0h", "30 min post" and "2 h post", or [] if the other words vary."""
    tokenized = [tokenize_name(level) for level in levels]
    times = [[token for token in tokens if token.kind is TokenKind.TIME] for tokens in tokenized]
    words = {tuple(token.text for token in tokens if token.kind is not TokenKind.TIME) for tokens in tokenized} - {()}
    return [tokens[0] for tokens in times] if len(words) == 1 and all(len(tokens) == 1 for tokens in times) else []


def _has_common_template(levels: list[str]) -> bool:
    """Return whether `levels` differ only in their numbers, as L1 and L2 do, or 0-2h and 2-4h."""
    return len({re.sub(r"\d+(\.\d+)?", "0", level) for level in levels}) == 1


def _order_stages(names: list[str], is_time: bool, is_ordered: bool, from_sheet: bool) -> list[str] | None:
    """Return the distinct `names` in the order that the user or the names give, or None if they are categories.

    `names` are the categories of the column: in the order of the rows if `from_sheet`, and by default alphabetical.
    """
    distinct = list(dict.fromkeys(names))
    if is_ordered:
        return distinct
    if (order := sort_standard_stages(distinct)) or not is_time:
        return order
    if _has_common_template(distinct):
        return natsorted(distinct, alg=ns.FLOAT | ns.NOEXP)
    return distinct if from_sheet or distinct not in (sorted(distinct), natsorted(distinct)) else None
