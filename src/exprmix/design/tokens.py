"""Splits labels into tokens such as WT, 1h30min, D3, rep2 and 15, and converts times and stages to one axis."""

import re
from collections.abc import Iterable, Sequence
from enum import Enum, auto
from itertools import takewhile
from typing import NamedTuple

import numpy as np
from natsort import natsort_key, natsorted

from exprmix._core.messages import InputError, format_names
from exprmix._core.validation import choose_reference

_SECONDS = {"s": 1, "min": 60, "h": 3600, "d": 86_400, "weeks": 604_800, "months": 2_629_800, "years": 31_557_600}
_UNIT_SPELLINGS = {
    "s": "s|secs?|seconds?",
    "min": "m|mins?|minutes?|mp[fi]",
    "h": "h|hrs?|hours?|hp[aift]",
    "d": "d|days?|dp[acift]|div|da[fgp]",
    "weeks": "w|wks?|weeks?|wp[ci]",
    "months": "mo|months?",
    "years": "y|yrs?|years?",
}
SUBJECT = "donor|patient|subject|individual|participant|volunteer|animal|mouse|rat"
BATCH = "batch|block"
REPLICATE = r"(?:bio(?:logical)?[ _.]?)?rep(?:l|licate)?s?|bio|br|exp|experiment"
TECHNICAL = r"tech(?:nical)?(?:[ _.]?rep(?:licate)?s?)?|lane|run|flowcell"
CLUSTER = "cluster|clust|leiden|louvain"
UNIT_LETTERS = {"h": "h", "d": "d", "w": "weeks"}
AGE_LETTERS = {"e", "p", "pnd"}  # days from conception, and from birth
_TIME_LETTERS = {"t", *UNIT_LETTERS, *AGE_LETTERS}
# Each is a sequence of stages, as regular expressions in chronological order.
_STAGE_SEQUENCES = [
    sequence.split()
    for sequence in (
        r"oocyte egg zygote \d+.?cells? morula blastula|blastocyst gastrula neurula embryo(nic)? fetal|fetus "
        r"newborn|neonatal|neonate larva[el]?|nymph|tadpole prepupa pupa[el]? juvenile adult aged|old",
        r"bud bloom|flower|anthesis fruit seed",
        r"seed germination seedling vegetative|rosette bolting flowering senescence",
        r"young middle(.?aged?)?|mature old|aged",
        r"baseline|naive early mid(dle)?|intermediate late",
        r"baseline (pre|before)(.?(treatment|infection))? during (post|after)(.?(treatment|infection))? follow.?up",
        r"naive|resting|un(treat|infect|stimulat)ed (activat|treat|infect|stimulat)ed effector memory|recovery",
    )
]


class TokenKind(Enum):
    TIME = auto()  # can only be a time: 6h, day3, ZT4, 0:30
    CODE = auto()  # letters and a number, whose role depends on the other names: D1, E14, B2, cdc15, GSM123
    NUMBER = auto()
    LETTER = auto()
    WORD = auto()
    SUBJECT = auto()
    BATCH = auto()
    REPLICATE = auto()
    SERIAL = auto()  # only identifies a sample: lane2, Sample_5, a barcode


class Token(NamedTuple):
    kind: TokenKind
    text: str
    value: float = 0.0
    stem: str = ""  # the letters before the number, in lower case; ":" for a clock time
    unit: str = ""
    has_dash: bool = False  # in day-1 the dash may be a sign or a separator


class TokenizerOptions(NamedTuple):
    """The choices on which two tokenizations of one name differ."""

    decimal_underscore: bool = False  # 0_5h
    unit_is_prefix: bool = False  # 1_day_3 as day 3
    split_concatenated: bool = False  # WT6h, alpha14


class Axis(NamedTuple):
    """The fields of a `Design` that describe time, with an entry for each label."""

    times: np.ndarray
    unit: str = ""
    stages: list[str] | None = None
    is_ordered: bool = True


def _compile_pattern(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.IGNORECASE)


_UNIT = "|".join(_UNIT_SPELLINGS.values())
_LEADING_UNIT = "mins?|hrs?|hours?|hp[fi]|days?|dp[cfi]|div|wks?|weeks?|months?|years?"  # sec6 and daf2 are genes
_NUMBER = r"(?:\d+\.\d+(?:e[-+]?\d+)?|0,\d+|\d+,\d\d?(?!\d)|\d+p\d\d?(?=[hdm])|\d+|(?<![^\W_])\.\d+)"
_SIGN = r"(?P<sign>(?<![^ _(=-])-|\+)?"
_MINUS = r"-(?![^\W_]|-)"  # as in CD4- and p53-/-
_TAG_END = r"(?:[ _.#-]?\d+|[ _.#-][a-z]|(?-i:[A-H]))(?![^\W\d_])"
_END = r"(?:(?![^\W_])|(?=(?:rep|r)\d))"
_UNIT_END = r"(?:(?![^\W\d_])|(?=(?:rep|r)\d)|(?-i:(?<=[hrn])(?=[A-Z])))"
_RUN_TAG = _compile_pattern(rf"(?:{TECHNICAL}){_TAG_END}|L00\d{_END}")
_LABEL_PATTERNS = [
    (
        TokenKind.SERIAL,
        _compile_pattern(rf"{_RUN_TAG.pattern}|(?:sample|library|lib){_TAG_END}|(?-i:[ACGT]{{6,}}){_END}"),
    ),
    (TokenKind.WORD, _compile_pattern(rf"(?:{CLUSTER})[ _.-]?\d+{_END}")),
    (TokenKind.SUBJECT, _compile_pattern(rf"(?:{SUBJECT})(?:[ _.#-]?[a-z]?\d+|[ _.#-][a-z]|(?-i:[A-Z])){_END}")),
    (TokenKind.BATCH, _compile_pattern(rf"(?:{BATCH}){_TAG_END}")),
    (
        TokenKind.REPLICATE,
        _compile_pattern(rf"(?:{REPLICATE})(?:[ _.#-]?\d+|[ _.#-][a-h]|(?-i:[A-H])|(?<=rep)[a-d]){_END}"),
    ),
    (
        TokenKind.WORD,
        _compile_pattern(rf"(?:strain|line|clone|dose|group|cond|condition|treatment|genotype)[ _.-]?{_NUMBER}{_END}"),
    ),
    (TokenKind.WORD, _compile_pattern(rf"{_NUMBER}(?:[ _]?(?:[munpµμ][mgl]|gy|cells?|%)|[ _]?°?c(?<=\d\dc)){_END}")),
]
_CLOCK = _compile_pattern(rf"t?{_SIGN}(\d+):([0-5]\d)(?::([0-5]\d))?(?: ?(?P<unit>{_UNIT}))?{_END}")
_COMPOUND = _compile_pattern(
    rf"t?(?:(?P<d>\d+)d(?P<dh>\d+)h|(?P<h>\d+)(?:h|hrs?)(?:[ _]?(?P<hm>[0-5]?\d) ?(?:m|mins?)|(?P<mm>[0-5][05]))"
    rf"|(?P<m>\d+)(?:m|min)(?P<ms>[0-5]?\d)s){_END}"
)
# T47D is a cell line, so a leading T or R's X goes only with a unit in lower case.
_UNIT_AFTER = _compile_pattern(
    rf"(?:time[ _=]?|[tx]=?(?=[-\d.,]+ ?(?-i:[a-z])))?{_SIGN}(?P<number>{_NUMBER})"
    rf"(?:[ ]|[_.-](?=[a-z]{{2}}|(?-i:[hd])))?(?P<unit>{_UNIT})"
    rf"(?:(?<=[ _.-][a-z])(?![^\W_])|(?<![ _.-][a-z]){_UNIT_END})"
)
_NUMBER_BEFORE_UNIT = _compile_pattern(rf"(?P<number>{_NUMBER})(?=[ _.-](?:{_LEADING_UNIT})[ _.-]?\d)")
_WORD_BEFORE = _compile_pattern(
    rf"(?:(?P<unit>{_LEADING_UNIT})|(?P<stem>time[ _.]?point|time|tp|[cz]t|stage))"
    rf"[ _.=]?(?P<dash>-)?(?P<number>{_NUMBER})(?:{_END}|(?=[a-f]{_END}))"
)
_CODE = _compile_pattern(
    rf"(?P<stem>[^\W\d_]+|t[ _=](?=\d))(?P<dash>(?<=(?<![a-z])[td])-)?(?P<number>{_NUMBER}){_END}(?!\+|{_MINUS})"
)
_BARE_NUMBER = _compile_pattern(rf"(?:x(?=\d))?{_SIGN}(?P<number>{_NUMBER}){_END}")
_WORD = _compile_pattern(
    rf"""(?:\d+\.(?=\d))?[^-\s_./:,;|()\[\]=\\'"]+(?:(?<=\+)/[-+]|-/[-+]|{_MINUS})?|(?<=_)-(?=_|$)"""
)
_SCIENTIFIC = _compile_pattern(r"[-+]?(\d+[.,]?\d*|\.\d+)e[-+]?\d+|[-+]?\d+\.|[-+]?\d+,\d{4,}")


def tokenize_name(name: str, options: TokenizerOptions | None = None) -> list[Token]:
    """Return the tokens of `name`, without the separators between them."""
    options = options or TokenizerOptions()
    name = name.replace("\u2212", "-")
    if options.decimal_underscore:
        name = re.sub(r"(?<![\d.])(\d+)_(?=(?:5|25|75)(?![\d.]))|(?<![\d.])(0)_(?=\d+[a-zA-Z])", r"\1\2.", name)
    if options.split_concatenated:
        name = re.sub(r"(?i)(?<=[a-z])(?<!bio)(?<!tech)(?=(?:day|hour|week|rep)\d)", "_", name)
        name = re.sub(r"(?i)(?<![a-z\d])(?!(?:rep|r|b|s)\d)([a-z]+)(?=\d)", r"\1_", name)
    tokens, start = [], 0
    while start < len(name):
        if token := _match_token(name, start, options):
            tokens.append(token)
        start += len(token.text) if token else 1
    return tokens


def _match_token(name: str, start: int, options: TokenizerOptions) -> Token | None:
    """Return the token that begins at `name[start]`, or None at a separator."""
    for kind, pattern in _LABEL_PATTERNS:
        if match := pattern.match(name, start):
            return Token(kind, match[0])
    if match := _CLOCK.match(name, start):
        return _parse_clock_time(match)
    if match := _COMPOUND.match(name, start):
        return _parse_compound_time(match)
    if options.unit_is_prefix and (match := _NUMBER_BEFORE_UNIT.match(name, start)):
        return Token(TokenKind.NUMBER, match[0], _parse_number(match))
    if match := _UNIT_AFTER.match(name, start):
        return Token(TokenKind.TIME, match[0], _parse_number(match), unit=normalize_unit(match["unit"]))
    if match := _WORD_BEFORE.match(name, start):
        stem, unit = (match["stem"] or "").lower(), normalize_unit(match["unit"] or "")
        return Token(TokenKind.TIME, match[0], _parse_number(match), stem, unit, bool(match["dash"]))
    if match := _BARE_NUMBER.match(name, start):
        return Token(TokenKind.NUMBER, match[0], _parse_number(match))
    if match := _CODE.match(name, start):
        stem = match["stem"].lower().rstrip(" _=")
        return Token(TokenKind.CODE, match[0], _parse_number(match), stem, has_dash=bool(match["dash"]))
    if match := _WORD.match(name, start):
        return Token(TokenKind.LETTER if len(match[0]) == 1 and match[0].isalpha() else TokenKind.WORD, match[0])
    return None


def _parse_number(match: re.Match[str]) -> float:
    number = float(re.sub("[,pP]", ".", match["number"]))
    return -number if match.groupdict().get("sign") == "-" else number


def _parse_compound_time(match: re.Match[str]) -> Token:
    if match["d"]:
        return Token(TokenKind.TIME, match[0], 24 * int(match["d"]) + int(match["dh"]), unit="h")
    if match["h"]:
        return Token(TokenKind.TIME, match[0], int(match["h"]) + int(match["hm"] or match["mm"]) / 60, unit="h")
    return Token(TokenKind.TIME, match[0], int(match["m"]) + int(match["ms"]) / 60, unit="min")


def _parse_clock_time(match: re.Match[str]) -> Token:
    sign, first, second, third, unit = match.groups()
    value = int(first) + int(second) / 60 + int(third or 0) / 3600
    # 0:30 may be hours or minutes. The spacing is the same, so it gets no unit.
    unit = normalize_unit(unit or ("h" if third else ""))
    return Token(TokenKind.TIME, match[0], -value if sign == "-" else value, ":", unit)


def normalize_unit(spelling: str) -> str:
    """Return the canonical unit of time for `spelling`, or "". "m" is kept, since it may be minutes or months."""
    if spelling.lower() == "m":
        return "m"
    return next((unit for unit, pattern in _UNIT_SPELLINGS.items() if re.fullmatch(pattern, spelling, re.I)), "")


def parse_time(text: str) -> Token | None:
    """Return the token of `text` if all of `text` is one time or number, and else None."""
    if _SCIENTIFIC.fullmatch(text):
        return Token(TokenKind.NUMBER, text, float(text.replace(",", ".")))
    tokens = tokenize_name(re.sub(r"^(\d+)_(\d+)(?= ?[a-zA-Z]+$)", r"\1.\2", text))
    if len(tokens) != 1 or len(tokens[0].text) != len(text):
        return None
    is_time = tokens[0].kind in (TokenKind.TIME, TokenKind.NUMBER) or tokens[0].stem in _TIME_LETTERS
    return tokens[0] if is_time else None


def has_time_token(text: str) -> bool:
    return any(token.kind is TokenKind.TIME for token in tokenize_name(text))


def strip_run_tags(names: Sequence[str]) -> list[str] | None:
    """Return `names` without their run or lane tags, or None unless that makes different names equal."""

    def remove_tags(name: str) -> str:
        for token in tokenize_name(name):
            if _RUN_TAG.fullmatch(token.text):
                name = re.sub(rf"[\W_]?{re.escape(token.text)}(?!\d)", "", name)
        return name

    libraries = [remove_tags(name) for name in names]
    return libraries if len(set(libraries)) < len(set(names)) else None


def separate_shared_suffix(names: Sequence[str]) -> list[str]:
    """Return `names` with "_" before a suffix that a program appended to all of them, as in 0h_rep1Aligned.out.bam."""
    shared = takewhile(lambda characters: len(set(characters)) == 1, zip(*map(reversed, names), strict=False))
    suffix = "".join(characters[0] for characters in shared)[::-1]
    follows_number = all(name.removesuffix(suffix)[-1:].isdigit() for name in names)
    if follows_number and re.match("[a-z]{4}", suffix) and tokenize_name(f"1{suffix}")[0].kind is TokenKind.WORD:
        length = len(suffix)
    elif word := re.search(r"[A-Z][a-z]{3}.*", suffix):
        length = len(word[0])
    else:
        return list(names)
    return [re.sub(rf"(?<=[^\W_])(?=.{{{length}}}$)", "_", name) for name in names]


def is_consecutive(values: Iterable[float]) -> bool:
    """Return whether the distinct `values` are exactly 1, 2, ..., n."""
    distinct = set(values)
    return distinct == set(range(1, len(distinct) + 1))


def is_numbering(values: Iterable[float]) -> bool:
    """Return whether the distinct `values` are 1, 2, ..., n, with at most a third of them missing."""
    distinct = set(values)
    return all(value % 1 == 0 for value in distinct) and min(distinct) >= 1 and max(distinct) <= 1.5 * len(distinct)


def is_schedule(values: Iterable[float]) -> bool:
    """Return whether unitless `values` look like sampling times, and not like serial numbers."""
    distinct = np.unique(list(values))
    if (distinct % 1 != 0).any() or distinct[0] < 0:
        return True
    if distinct[-1] >= 10_000 or (np.diff(distinct) == 1).all():
        return False
    step = np.gcd.reduce(distinct.astype(int))
    return bool(distinct[0] == 0 or (len(distinct) > 2 and step > 1 and distinct[0] <= 30 * step))


def build_time_axis(tokens: Sequence[Token]) -> Axis:
    """Return the times of `tokens` in one unit. Raise `InputError` if their units or origins are ambiguous."""
    stems = {token.stem for token in tokens}
    if stems & AGE_LETTERS and len(stems) > 1:
        return _build_age_axis(tokens)
    if {"ct", "zt"} <= stems:
        raise InputError("CT and ZT count from different starts.")
    # If day-1, day-3 and day-7 all have a dash, it is a separator.
    dash_is_sign = not all(token.has_dash for token in tokens if token.kind is not TokenKind.NUMBER)
    times = np.array([-token.value if token.has_dash and dash_is_sign else token.value for token in tokens]) + 0.0
    if stems == {":"} and times.max() < 24 and (np.diff(list(dict.fromkeys(times))) < -12).any():
        raise InputError("The times of day seem to pass midnight, so their order is unclear.")
    units = sorted(filter(None, map(_get_unit, tokens)), key=_get_seconds)
    unitless = [token for token in tokens if token.value and not _get_unit(token)]
    if len(set(units)) < 2:
        if units and (coded := [token.text for token in unitless if token.stem]) and not stems <= {"", ":", "ct", "zt"}:
            raise InputError(f"Some times have a unit, but {coded[0]!r} has none.")
        return Axis(np.round(times, 9), "".join(units[:1]))
    if unitless:
        raise InputError(f"The times come in several units, but {format_tokens(unitless, 8)} has none.")
    if "m" in units and not {"s", "min", "h"} & set(units):
        raise InputError("Beside days or longer units, m could be minutes or months. Write min or mo.")
    median_unit = units[len(units) // 2]
    unit = "min" if median_unit == "m" else median_unit
    seconds = times * [_get_seconds(_get_unit(token) or unit) for token in tokens]
    return Axis(np.round(seconds / _SECONDS[unit], 9), unit)


def format_tokens(tokens: Iterable[Token], max_count: int = 4) -> str:
    """Return up to `max_count` distinct texts of `tokens`, quoted for a message."""
    return format_names(dict.fromkeys(repr(token.text) for token in tokens), max_count)


def _get_unit(token: Token) -> str:
    return token.unit or UNIT_LETTERS.get(token.stem, "")


def _get_seconds(unit: str) -> int:
    return _SECONDS["min" if unit == "m" else unit]


def _build_age_axis(tokens: Sequence[Token]) -> Axis:
    """Return ages such as E18 and P0 as equal steps: the days between their origins depend on the species."""
    if invalid := [token.text for token in tokens if token.stem not in AGE_LETTERS and _get_unit(token) in ("", "m")]:
        raise InputError(f"{invalid[0]!r} cannot be placed among ages such as E14 and P4.")
    ages = [(token.stem != "e", token.value * _get_seconds(_get_unit(token) or "d")) for token in tokens]
    labels = dict(zip(ages, (token.text for token in tokens), strict=True))
    ranks = {age: rank for rank, age in enumerate(sorted(labels))}
    return Axis(np.array([ranks[age] for age in ages], float), stages=[labels[age] for age in ages])


def build_label_axis(labels: list[str], order: list[str] | None) -> Axis:
    """Return an axis with `labels` at equal steps in `order`. If `order` is None, they are unordered categories."""
    indices = {label: index for index, label in enumerate(order or sort_labels(labels))}
    return Axis(np.array([indices[label] for label in labels], float), stages=labels, is_ordered=order is not None)


def sort_labels(labels: Iterable[str]) -> list[str]:
    """Return the distinct `labels` in natural order, with controls first. Each word of a label is a sort key."""

    def get_key(label: str) -> tuple[object, ...]:
        return not _is_control(label), [(not _is_control(word), natsort_key(word)) for word in re.split("[ _]", label)]

    return sorted(sorted(set(labels)), key=get_key)


def _is_control(label: str) -> bool:
    try:
        choose_reference([label], "", None, is_ordered=False)
    except InputError:
        return False
    return True


def sort_standard_stages(labels: Iterable[str]) -> list[str] | None:
    """Return the distinct `labels` in chronological order, or None unless one of `_STAGE_SEQUENCES` has them all."""
    distinct = natsorted(set(labels))
    for sequence in _STAGE_SEQUENCES:
        ranks = {
            label: rank
            for rank, pattern in enumerate(sequence)
            for label in distinct
            if re.fullmatch(pattern, label, re.IGNORECASE)
        }
        if len(ranks) == len(distinct):
            return sorted(distinct, key=ranks.__getitem__)
    return None
