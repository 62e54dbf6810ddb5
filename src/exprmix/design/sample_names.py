"""Reads a `Design` from sample names such as 15, 30min, day3, CT2.1 or WT_2.5_B1.

Each token that may be the time gives one interpretation, in which the other tokens get roles. The names are accepted if
exactly one interpretation has no ambiguity.
"""

import csv
import io
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from exprmix._core.messages import InputError, format_names, format_option
from exprmix._core.validation import require_distinct_levels
from exprmix.design.samples import Design
from exprmix.design.tokens import (
    AGE_LETTERS,
    CLUSTER,
    UNIT_LETTERS,
    Axis,
    Token,
    TokenizerOptions,
    TokenKind,
    build_label_axis,
    build_time_axis,
    format_tokens,
    has_time_token,
    is_consecutive,
    is_numbering,
    is_schedule,
    parse_time,
    separate_shared_suffix,
    sort_standard_stages,
    strip_run_tags,
    tokenize_name,
)

CONTROL = re.compile(r"wt|wild.?type|ko|mut|mutant|ctrl?|control|mock|veh|vehicle|dmso|(un)?treated", re.IGNORECASE)
_REPLICATE_STEMS = {"r", "b", "n", "s"}
_SERIES_LIKE = re.compile(r"I{1,3}|IV|\d[a-dA-D]")
_STATISTIC = re.compile(r"mean|avg|sd|sem?|stdev|p.?val(ue)?|padj|fdr|(log2?)?fc|[fr]pkm|[tc]pm|counts?", re.IGNORECASE)
BLOCK_KINDS = (TokenKind.SUBJECT, TokenKind.BATCH, TokenKind.REPLICATE)  # in order of precedence
_TOKENIZATIONS = (TokenizerOptions(), TokenizerOptions(decimal_underscore=True), TokenizerOptions(unit_is_prefix=True))
_MAX_LIKELY_SAMPLES = 200  # more names may be those of single cells

type _TokenLists = list[list[Token]]  # a list for each name
type _Tags = dict[TokenKind, list[str]]  # by role, a label for each name


class NameInterpretation(NamedTuple):
    """One candidate design for the names. It is acceptable if `ambiguities` is empty."""

    design: Design
    replicates: list[str]
    ambiguities: list[str]
    has_times: bool = True  # False for named stages and categories
    has_default_tokens: bool = True  # False if it needs other `TokenizerOptions` than the default


class _Roles(NamedTuple):
    labels: _TokenLists  # each name's condition, or else its stage
    series: list[str] | None  # each name's donor, batch or replicate
    series_is_certain: bool
    ambiguities: list[str]


class AmbiguousNamesError(InputError):
    """The names give no design, or several. The message ends in a sample sheet to fill in."""

    def __init__(self, cause: str, names: Sequence[str] = (), guess: NameInterpretation | None = None) -> None:
        advice = "check it" if guess else "fill it in"
        fix = (
            f"Save the sample sheet below, {advice}, and pass it with {format_option('samples', 'sheet.csv')}. "
            "Only the times are needed."
        )
        if len(names) > _MAX_LIKELY_SAMPLES:
            fix += f" For single cells, name an ordered column of obs to pool them by, with {format_option('groupby')}."
        # Unpickling passes only the complete message.
        super().__init__(f"{cause} {fix}\n\n{_format_sheet(names, guess)}" if names else cause)


def _format_sheet(names: Sequence[str], guess: NameInterpretation | None) -> str:
    rows = {name: ["", "", ""] for name in names}
    if guess:
        design = guess.design
        times = design.stages or [f"{time:.10g}{design.unit}" for time in design.times]
        rows = {name: row for name, *row in zip(names, times, design.conditions, guess.replicates, strict=True)}
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    heading = "category" if guess and not guess.design.is_ordered else "time"
    writer.writerows([["sample", heading, "condition", "replicate"], *([name, *row] for name, row in rows.items())])
    return text.getvalue().rstrip("\n")


def parse_sample_names(names: Sequence[str]) -> NameInterpretation:
    """Return the only unambiguous interpretation of `names`. Raise `AmbiguousNamesError` for none, or several."""
    cleaned = separate_shared_suffix(_strip_duplicate_suffixes([name.strip() for name in names]))
    indices = np.arange(len(names))
    if libraries := strip_run_tags(cleaned):  # each library is parsed once, so that its id stays unique
        distinct, indices = np.unique(libraries, return_inverse=True)
        cleaned = distinct.tolist()
    try:
        times = [time for name in cleaned if (time := parse_time(name))]
        if len(times) == len(cleaned) and "_" not in "".join(cleaned):
            candidates = list(filter(None, [_interpret_times([[time] for time in times], [0] * len(times))]))
        else:
            candidates = _list_interpretations(cleaned, _TOKENIZATIONS)
    except InputError as error:
        raise AmbiguousNamesError(f"The times in the samples' names are unclear. {error}", names) from None
    if all(candidate.ambiguities for candidate in candidates) and (staged := _interpret_stages(cleaned)):
        candidates.insert(0, staged)
    candidates = [
        item._replace(design=item.design.select_samples(indices), replicates=[item.replicates[i] for i in indices])
        for item in candidates or _interpret_concatenated_names(cleaned)
    ]
    valid = [candidate for candidate in candidates if not candidate.ambiguities]
    # In Col-0_6h and Ler_6h, parsing 0.6h would only make the conditions' times differ.
    min_time_count = min((len(set(item.design.times)) for item in valid), default=0)
    valid = [item for item in valid if item.has_default_tokens or len(set(item.design.times)) == min_time_count]
    if len(valid) == 1:
        return valid[0]
    if valid:
        axes = (format_names((f"{time:g}" for time in np.unique(item.design.times)), 5) for item in valid[:2])
        cause = f"The samples' names can be read in several ways: the times could be ({') or ('.join(axes)})."
        raise AmbiguousNamesError(cause, names)
    is_timed = [has_time_token(name) for name in cleaned]
    if not candidates or (any(is_timed) and not all(is_timed) and not any(item.design.unit for item in candidates)):
        raise AmbiguousNamesError(_describe_missing_times(names), names)
    best, *others = sorted(candidates, key=lambda candidate: len(candidate.ambiguities))
    cause = f"The samples' names do not determine the design. {best.ambiguities[0]}"
    is_tied = any(len(other.ambiguities) == 1 and other.has_times == best.has_times for other in others)
    raise AmbiguousNamesError(cause, names, best if len(best.ambiguities) == 1 and not is_tied else None)


def _strip_duplicate_suffixes(names: Sequence[str]) -> list[str]:
    """Return `names` without the suffixes by which R, pandas and anndata make a repeated 6h into 6h.1 or 6h-1."""
    distinct = set(names)
    copies: defaultdict[str, dict[str, int]] = defaultdict(dict)
    for name in names:
        match = re.fullmatch(r"(.+)([._-])(\d\d?)", name)
        if match and match[1] in distinct and not (match[2] == "." and re.search(r"(?<![.\d])\d+$", match[1])):
            copies[match[1]][name] = int(match[3])
    originals = {
        copy: name for name, numbers in copies.items() if is_consecutive({1, *numbers.values()}) for copy in numbers
    }
    return [originals.get(name, name) for name in names]


def _describe_missing_times(names: Sequence[str]) -> str:
    untimed = [name for name in names if not parse_time(name) and not has_time_token(name)]
    if not untimed:
        return "A pattern needs at least two time points, and the samples' names give one."
    if len(untimed) == len(names):
        return "The samples' names give no times."
    return (
        f"Some samples are named by a time, but not {format_names(map(repr, untimed))}. "
        "To leave samples out, choose the others with --columns (columns= in Python)."
    )


def _list_interpretations(names: list[str], tokenizations: Sequence[TokenizerOptions]) -> list[NameInterpretation]:
    """Return the distinct interpretations in which one token of each name is a time."""
    distinct: dict[tuple[object, ...], NameInterpretation] = {}
    for options in tokenizations:
        tokens = [tokenize_name(name, options) for name in names]
        for item in filter(None, (_interpret_times(tokens, indices) for indices in _iterate_time_indices(tokens))):
            key = (*item.design.times, *item.design.conditions, *item.ambiguities)
            distinct.setdefault(key, item._replace(has_default_tokens=options == TokenizerOptions()))
    return list(distinct.values())


def _interpret_concatenated_names(names: list[str]) -> list[NameInterpretation]:
    """Interpret names such as WT6h and alpha14. This is tried last, or cdc15 and IL6 would always be ambiguous."""
    options = TokenizerOptions(split_concatenated=True)
    if any(tokenize_name(name, options) == tokenize_name(name) for name in names):
        return []
    try:
        candidates = _list_interpretations(names, [options])
    except InputError:
        return []
    # In HCT1166h, most of the number belongs to the word.
    return [item for item in candidates if not item.ambiguities and item.design.times.min() < 100]


def _iterate_time_indices(names: _TokenLists) -> Iterator[list[int]]:
    """Yield every distinct choice of one token index per name at which all names may have their time."""

    def find_indices(*predicates: Callable[[Token], bool]) -> list[list[int]]:
        matches = ([[i for i, token in enumerate(name) if test(token)] for test in predicates] for name in names)
        return [next(filter(None, indices), []) for indices in matches]

    def is_zero(token: Token) -> bool:  # zero needs no unit
        return token.value == 0 and (token.kind is TokenKind.NUMBER or token.stem == "t")

    def match_stems(*stems: str) -> Callable[[Token], bool]:
        return lambda token: token.kind is TokenKind.CODE and token.stem in stems

    families = [
        find_indices(lambda token: token.kind is TokenKind.TIME, match_stems(*UNIT_LETTERS, *AGE_LETTERS), is_zero),
        find_indices(match_stems(*AGE_LETTERS)),
        *(find_indices(match_stems(stem), is_zero) for stem in ("t", *UNIT_LETTERS)),
        find_indices(lambda token: token.kind is TokenKind.NUMBER),
    ]
    choices = (
        tuple(indices[nth] for indices in family)
        for family in families
        for nth in (*range(min(map(len, family))), -1)
        if all(family)
    )
    yield from map(list, dict.fromkeys(choices))


def _interpret_times(names: _TokenLists, time_indices: list[int]) -> NameInterpretation | None:
    """Return the interpretation with each name's time at `time_indices`, or None if those are not plausible times."""
    pairs = list(zip(names, time_indices, strict=True))
    times, dotted_replicates, ambiguities = _split_dotted_replicates([name[index] for name, index in pairs])
    if len({(token.value, token.unit, token.stem, token.has_dash) for token in times}) < 2:
        return None
    roles = _assign_roles([name[:index] for name, index in pairs], [name[index + 1 :] for name, index in pairs])
    roles = roles._replace(series=roles.series or dotted_replicates)
    axis, conditions = build_time_axis(times), _join_tokens(roles.labels)
    if not _is_plausible_time(times, names, roles):
        if axis.times.min() >= 1000:  # too implausible to suggest
            return None
        ambiguities.append(f"{format_tokens(times)} could be times, or could number the samples, donors or replicates.")
    ambiguities += roles.ambiguities
    if len(set(conditions)) > 1 and (single := find_single_time_conditions(conditions, axis.times)):
        ambiguities.append(f"{format_names(map(repr, single), 4)} would be a condition with only one time.")
    if all(index and name[index - 1].kind is TokenKind.NUMBER for name, index in pairs) and set(axis.times) == {0, 5}:
        ambiguities.append("1_0 and 1_5 could be the times 1.0 and 1.5, or replicate 1 at 0 and 5.")
    return _build_interpretation(axis, conditions, roles, ambiguities)


def _split_dotted_replicates(times: list[Token]) -> tuple[list[Token], list[str] | None, list[str]]:
    """Return the times, replicates and ambiguities: CT2.1, CT2.2, CT4.1 and CT4.2 are replicates of 2 and 4."""
    matches = [re.search(r"\d\.(\d+)$", token.text) for token in times]
    decimals: dict[int, set[int]] = {int(token.value): set() for token in times}
    for token, match in zip(times, matches, strict=True):
        if match:
            decimals[int(token.value)].add(0 if match[1][0] == "0" else int(match[1]))
    dotted = {integer: numbers for integer, numbers in decimals.items() if numbers}
    are_small = all(0 < number < 9 for numbers in dotted.values() for number in numbers)
    if len(decimals) < 2 or set(dotted) <= {0} or not are_small or not is_consecutive(set().union(*dotted.values())):
        return times, None, []
    truncated = [token._replace(value=int(token.value)) for token in times]
    replicates = [match[1] if match else "" for match in matches]
    if len(dotted) > max(1, len(decimals) / 2) and sum(map(is_consecutive, dotted.values())) > len(dotted) / 2:
        return truncated, replicates, []
    example = next(token.text for token, match in zip(times, matches, strict=True) if match)
    return truncated, replicates, [f"In {example!r}, the last digit could be a decimal or a replicate."]


def _is_plausible_time(times: list[Token], names: _TokenLists, roles: _Roles) -> bool:
    """Return whether `times` are unlikely to be the numbers of donors, replicates or samples."""
    values, stems = {token.value for token in times}, {token.stem for token in times if token.kind is TokenKind.CODE}
    if any(token.kind is TokenKind.TIME for token in times) or stems == {"t"}:
        return True
    if any(token.kind is TokenKind.TIME for name in names for token in name):
        return False  # 24h_0 and 24h_10 are more likely doses
    if len(stems) > 1:
        return (stems <= AGE_LETTERS or stems <= set(UNIT_LETTERS)) and not is_numbering(values)
    if stems:
        # P3 and D7 may be a patient and a donor, each sampled once in several conditions. H1 and H9 are cell lines.
        is_unreplicated = any(roles.labels) and roles.series is None
        is_uneven = stems != {"h"} and not is_numbering(values) and min(values) < 100 and not is_unreplicated
        return is_uneven or (is_schedule(values) and (0 in values or stems != {"p"}))
    if all(len(name) == 1 for name in names):
        return is_schedule(values) or min(values) < 10_000
    is_replicated = roles.series is not None and not any(roles.labels) and max(values) < 100
    return is_schedule(values) or (is_replicated and not is_numbering(value or 1 for value in values))


def _interpret_stages(names: list[str]) -> NameInterpretation | None:
    """Interpret words such as egg, larva and pupa as equal steps, and others, such as liver, as categories."""
    roles = _assign_roles([[] for _ in names], [tokenize_name(name) for name in names])
    stages = _join_tokens(roles.labels)
    distinct = dict(zip(stages, roles.labels, strict=True))
    tokens = [token for label in distinct.values() for token in label]
    words = [stage for stage in distinct if not re.search(r"\d", stage) and len(stage) > 1]
    words += [stage for stage in distinct if re.match(rf"\d+\W?cell|({CLUSTER})[ _.-]?\d", stage, re.IGNORECASE)]
    if "" in distinct or len(words) < 2 or any(token.kind in (TokenKind.TIME, TokenKind.NUMBER) for token in tokens):
        return None
    codes = [token for token in tokens if token.kind is TokenKind.CODE]
    if len({code.stem for code in codes}) > 1 or any(code.value > 99 or parse_time(code.text) for code in codes):
        return None
    if not roles.series and all(re.search(r"\d{3}", name) for name in names):  # ids such as TCGA-AB-2803
        return None
    ambiguities = []
    if any(CONTROL.fullmatch(token.stem or token.text) for token in tokens):
        ambiguities.append(f"{format_names(map(repr, distinct), 4)} seem to name conditions.")
    if sum(count > 1 for count in Counter(token.text for token in tokens).values()) > 1:
        ambiguities.append("They combine several labels, and nothing says which is the stage.")
    if roles.series and all(label.isdigit() for label in roles.series):
        ambiguities.append("Either the words are stages and the numbers replicates, or they are conditions and times.")
    axis = build_label_axis(stages, sort_standard_stages(stages))
    return _build_interpretation(axis, [""] * len(names), roles, ambiguities)._replace(has_times=False)


def _build_interpretation(
    axis: Axis, conditions: list[str], roles: _Roles, ambiguities: list[str]
) -> NameInterpretation:
    blocks = roles.series if roles.series and is_blocking_factor(roles.series, axis.times) else None
    are_certain = bool(blocks) and roles.series_is_certain
    design = Design(conditions=conditions, blocks=blocks, blocks_are_certain=are_certain, **axis._asdict())
    words = [token.text for label in roles.labels for token in label if token.kind is not TokenKind.LETTER]
    try:
        for levels in (_join_tokens(roles.labels), words, roles.series if roles.series_is_certain else None):
            require_distinct_levels(levels or (), "The list of names")
    except InputError as error:
        ambiguities = [str(error), *ambiguities]
    return NameInterpretation(design, roles.series or [""] * len(conditions), ambiguities)


def _join_tokens(labels: _TokenLists) -> list[str]:
    return ["_".join(token.text for token in label) for label in labels]


def _assign_roles(before: _TokenLists, after: _TokenLists) -> _Roles:
    """Return the roles of the tokens `before` and `after` the time: condition, subject, batch, replicate or id."""
    sides = [_remove_shared_tokens(before), _remove_shared_tokens(after)]
    tags = {kind: texts for kind in (*BLOCK_KINDS, TokenKind.SERIAL) if len(set(texts := _pop_tags(sides, kind))) > 1}
    explicit_tags = list(tags.values())
    _pop_positional_tags(sides[1], tags, is_after_time=True)
    _pop_positional_tags(sides[0], tags, is_after_time=False)
    labels = _remove_shared_tokens([first + last for first, last in zip(*sides, strict=True)])
    _pop_replicate_suffixes(labels, tags)
    kind = next((kind for kind in BLOCK_KINDS if kind in tags), None)
    ambiguities = _list_condition_ambiguities(labels, TokenKind.REPLICATE in tags or TokenKind.SUBJECT in tags)
    for texts in explicit_tags:
        # In exp1 and ctrl1, or in rat1 and mouse1, an apparent tag names a condition.
        species = {word for text in texts for word in re.findall("rat|mouse", text.lower())}
        if ("" in texts and any(labels)) or len(species) > 1:
            quoted = format_names(dict.fromkeys(map(repr, filter(None, texts))), 4)
            ambiguities.append(f"{quoted} could name conditions.")
    return _Roles(labels, tags[kind] if kind else None, kind in (TokenKind.SUBJECT, TokenKind.BATCH), ambiguities)


def _remove_shared_tokens(names: _TokenLists) -> _TokenLists:
    """Return `names` without the tokens that all have. A number may recur in another role, so it must be at an end."""
    names = [list(name) for name in names]
    for end in (0, -1):
        while all(names) and len({name[end].text for name in names}) == 1:
            for name in names:
                del name[end]
    shared = set.intersection(*({token.text for token in name if token.kind is not TokenKind.NUMBER} for name in names))
    return [[token for token in name if token.text not in shared] for name in names]


def _pop_tags(sides: list[_TokenLists], kind: TokenKind) -> list[str]:
    """Remove the tokens of `kind` from `sides`, and return their text for each name."""
    tags = [[token for token in first + last if token.kind is kind] for first, last in zip(*sides, strict=True)]
    for side in sides:
        side[:] = [[token for token in name if token.kind is not kind] for name in side]
    return _join_tokens(tags)


def _pop_positional_tags(names: _TokenLists, tags: _Tags, *, is_after_time: bool) -> None:
    """Move from `names` to `tags` each number, letter or code that all names have and that is not a condition."""
    kinds = (TokenKind.CODE, TokenKind.NUMBER, TokenKind.LETTER)  # R1 is surer to be the replicate than 1 or A
    for signature in [(kind, token.stem) for kind in kinds for token in names[0] if token.kind is kind]:
        matches = [[i for i, token in enumerate(name) if (token.kind, token.stem) == signature] for name in names]
        for end in (-1, 0) if all(matches) else ():
            tokens = [name[indices[end]] for name, indices in zip(names, matches, strict=True)]
            if role := _infer_role(tokens, is_after_time, TokenKind.REPLICATE in tags):
                tags.setdefault(role, [token.text for token in tokens])
                for name, indices in zip(names, matches, strict=True):
                    del name[indices[end]]
                break


def _infer_role(tokens: list[Token], is_after_time: bool, has_replicates: bool) -> TokenKind | None:
    """Return the role of `tokens` (one from each name), or None if they are part of the condition."""
    values, kind, stem = [token.value for token in tokens], tokens[0].kind, tokens[0].stem
    distinct_count = len({token.text for token in tokens})
    if kind is TokenKind.LETTER:
        return TokenKind.REPLICATE if _is_lettering(tokens) and is_after_time and not has_replicates else None
    if distinct_count == 1:
        return TokenKind.SERIAL
    if any(value % 1 or value < 0 for value in values):
        return None
    if distinct_count == len(tokens):
        is_sequential = max(values) - min(values) < 1.5 * distinct_count and min(values) > 0
        if is_sequential or min(values) >= 1000 or stem == "s" or (len(stem) > 1 and distinct_count > 3):
            return TokenKind.SERIAL
    if is_donor_numbering(tokens):
        return TokenKind.SUBJECT
    is_number = kind is TokenKind.NUMBER
    is_counter = is_consecutive(values) if is_number else stem in _REPLICATE_STEMS and is_numbering(values)
    return TokenKind.REPLICATE if is_counter and not has_replicates else None


def _pop_replicate_suffixes(labels: _TokenLists, tags: _Tags) -> None:
    """Move the numbers of WT1, WT2, KO1 and KO2 to `tags`. Without a control's name, they could be Th1 and Th2."""
    if TokenKind.REPLICATE in tags or not all(label and label[-1].kind is TokenKind.CODE for label in labels):
        return
    codes = [label[-1] for label in labels]
    stems, numbers = [code.stem for code in codes], np.array([code.value for code in codes])
    is_repeated = all(len(values) > 1 for values in group_times(stems, numbers).values())
    if is_repeated and any(map(CONTROL.fullmatch, stems)) and is_consecutive(numbers):
        tags[TokenKind.REPLICATE] = [code.text for code in codes]
        for label, code in zip(labels, codes, strict=True):
            label[-1] = Token(TokenKind.WORD, code.text.rstrip("0123456789"))


def _list_condition_ambiguities(labels: _TokenLists, has_replicates: bool) -> list[str]:
    """Return the reasons why `labels` may be something other than conditions."""
    tokens = [token for label in labels for token in label]
    reasons = []
    if times := [token for token in tokens if token.kind is TokenKind.TIME]:
        reasons.append(f"They hold a second time: {format_tokens(times)}.")
    if numbers := _find_unexplained_numbers(labels):
        reasons.append(f"Nothing says what the numbers {format_tokens(numbers)} are.")
    if len({token.text for token in tokens if _SERIES_LIKE.fullmatch(token.text)}) > 1 and not has_replicates:
        reasons.append(f"{format_tokens(tokens)} could be conditions or replicates.")
    if measures := format_tokens(token for token in tokens if _STATISTIC.fullmatch(token.text)):
        reasons.append(f"{measures} seem to name measures. Choose one with --columns (columns= in Python).")
    letters = [token for token in tokens if token.kind is TokenKind.LETTER]
    if len({token.text for token in letters}) > 1 and _is_lettering(letters) and not has_replicates:
        reasons.append(f"{format_tokens(letters)} could be conditions or replicates.")
    for stem in dict.fromkeys(token.stem for token in tokens if token.kind is TokenKind.CODE):
        codes = [token for token in tokens if token.kind is TokenKind.CODE and token.stem == stem]
        values = {code.value for code in codes}
        is_padded = any(re.search(r"\D0\d", code.text) for code in codes)
        is_counter = is_numbering(values) and not has_replicates
        if len(values) > 1 and (len(stem) == 1 or len(values) > 3 or is_padded or is_counter):
            reasons.append(f"{format_tokens(codes)} could be conditions, individuals or replicates.")
    return reasons


def _find_unexplained_numbers(labels: _TokenLists) -> list[Token]:
    """Return the number tokens of `labels`, except those that always follow the same word, as in Col-0."""
    successors = defaultdict(set)
    for label in labels:
        for token, successor in zip(label, [*label[1:], None], strict=False):
            successors[token.text].add(successor)
    return [
        token
        for label in labels
        for previous, token in zip([None, *label], label, strict=False)
        if token.kind is TokenKind.NUMBER
        and (not previous or previous.kind is TokenKind.NUMBER or len(successors[previous.text]) > 1)
    ]


def _is_lettering(letters: Sequence[Token]) -> bool:
    return is_consecutive(ord(token.text.lower()[0]) - ord("a") + 1 for token in letters)


def is_donor_numbering(tokens: Sequence[Token]) -> bool:
    return all(token.stem == "d" for token in tokens) and is_numbering(token.value for token in tokens)


def group_times(labels: Sequence[Hashable], times: np.ndarray) -> dict[Hashable, set[float]]:
    """Return the set of `times` at which each of `labels` occurs."""
    label_times = defaultdict(set)
    for label, time in zip(labels, times, strict=True):
        label_times[label].add(float(time))
    return dict(label_times)


def is_blocking_factor(labels: Sequence[str], times: np.ndarray) -> bool:
    """Return whether most `labels` occur at several `times`, some time has several labels, and none is blank."""
    groups = group_times(labels, times)
    recurring_count = sum(len(groups[label]) > 1 for label in labels)
    return "" not in groups and 2 * recurring_count > len(labels) and sum(map(len, groups.values())) > len(set(times))


def find_single_time_conditions(conditions: Sequence[str], times: np.ndarray) -> list[str]:
    """Return the `conditions` that occur at one time, unless as a shared baseline or as the only time after it."""
    groups = group_times(conditions, times)
    single = [str(label) for label, group in groups.items() if len(group) == 1]
    initial = [label for label, group in groups.items() if times.min() in group]
    if len(set(times)) == 2 and len(initial) == 1 and initial[0] in single:
        return []
    needs_baseline = len(initial) < len(groups) and len(single) < len(groups)
    return [label for label in single if label not in initial or not needs_baseline]
