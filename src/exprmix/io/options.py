"""The options of `read`, and their validation against a file."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Literal

from exprmix._core.messages import InputError, format_names, format_option

_ALLOWED_VALUES = {
    "genes_in": (None, "rows", "columns"),
    "header": (None, True, False),
    "separator": (None, "\t", ",", ";", " "),
    "decimal": (None, ".", ","),
    "lazy": (True, False, "auto"),
}


@dataclass(frozen=True)
class ReadOptions:
    """The keyword parameters of `read`, which documents them."""

    genes_in: str | None = None
    sheet: str | None = None
    genome: str | None = None
    sample: str | None = None
    column: str | None = None
    header: bool | None = None
    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    lazy: bool | Literal["auto"] = False

    def __post_init__(self) -> None:
        for name, allowed in _ALLOWED_VALUES.items():
            if (value := getattr(self, name)) not in allowed:
                raise InputError(f"{name} must be one of {format_names(map(repr, allowed))}, not {value!r}.")

    def check_applicable(self, format_name: str, *applicable: str) -> None:
        """Raise `InputError` if an option is set that is not among those `applicable` to the format."""
        for name, value in asdict(self).items():
            if value is not None and name not in (*applicable, "lazy"):
                flag = "no-header" if value is False else name.replace("_", "-")
                raise InputError(f"--{flag} ({name}=) does not apply to {format_name}. Leave it out.")


def select_choice(choices: Sequence[str], requested: str | None, option: str) -> str:
    """Return `requested`, the value of `option`, if it is among `choices`. With None, return the only choice."""
    if requested is None and len(choices) == 1:
        return choices[0]
    if requested is not None and requested in choices:
        return requested
    problem = f"it holds several {option}s" if requested is None else f"it has no {option} {requested!r}"
    raise InputError(f"{problem}. Pick one with {format_option(option)}: {format_names(choices, 40)}.")
