"""Options that several commands share."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

_SEPARATORS = {"tab": "\t", "comma": ",", "semicolon": ";", "space": " "}
_READER_OPTIONS = {
    "genes_in": click.option(
        "--genes-in",
        "reading_genes_in",
        type=click.Choice(["rows", "columns"]),
        help="Where a table has its genes. By default rows, unless the labels show otherwise.",
    ),
    **{
        name: click.option(f"--{name}", f"reading_{name}", metavar="NAME", help=help_text)
        for name, help_text in {
            "sheet": "The sheet to read, in a workbook with several.",
            "genome": "The genome to read, in 10x data with several.",
            "sample": "Which of several: a matrix in a directory, by part of its path; an assay, modality or R object.",
            "column": "The one column of a table to read, such as a strand of STAR's counts.",
            "encoding": "A text file's encoding, such as cp1252. By default it is detected.",
        }.items()
    },
    "header": click.option(
        "--header/--no-header",
        "reading_header",
        default=None,
        help="Whether a table's first row names its columns. By default it is detected.",
    ),
    "separator": click.option(
        "--separator",
        "reading_separator",
        type=click.Choice(list(_SEPARATORS)),
        callback=lambda _context, _option, name: _SEPARATORS.get(name),
        help="What separates a table's fields. By default it is detected.",
    ),
    "decimal": click.option(
        "--decimal",
        "reading_decimal",
        type=click.Choice([".", ","]),
        metavar="MARK",
        help="A table's decimal mark: a point or a comma. By default it is detected.",
    ),
}


class CountOrAuto(click.ParamType):
    name = "K|auto"

    def convert(self, value: object, param: click.Parameter | None, ctx: click.Context | None) -> int | str:
        if value == "auto":
            return "auto"
        if not str(value).isdecimal() or int(str(value)) < 1:
            self.fail(f"give a whole number of at least 1, or 'auto', not {value!r}.", param, ctx)
        return int(str(value))


EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)

output = click.option(
    "-o", "--output", type=click.Path(path_type=Path), required=True, help="Directory for the results."
)
seed = click.option("--seed", type=click.IntRange(min=0), default=0, help="One seed gives one answer.")
threads = click.option("--threads", type=click.IntRange(min=1), show_default="all cores", help="Threads to use.")
gene_sets = click.option(
    "--gene-sets", type=EXISTING_FILE, help="GMT file of gene sets, to annotate the result by enrichment."
)
cell_info = click.option(
    "--cell-info", type=EXISTING_FILE, help="A table of cell annotation, with the cells' names in its first column."
)
layer = click.option(
    "--layer", metavar="NAME", help="The layer with the counts, or X or raw. By default they are found."
)


def combine_options(*decorators: Callable[..., Any]) -> Callable[..., Any]:
    """Return one decorator that is equivalent to stacking `decorators` in order."""
    return lambda command: functools.reduce(lambda inner, decorate: decorate(inner), reversed(decorators), command)


def convert_empty_to_none(_context: click.Context, _option: click.Parameter, values: tuple) -> tuple | None:
    return values or None


def create_gene_list_option(name: str, help_text: str) -> Callable[..., Any]:
    return click.option(name, metavar="FILE_OR_PATTERN", multiple=True, callback=convert_empty_to_none, help=help_text)


def add_reading_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the reader's options to `command`, which receives those that were set as one dict, `reading`."""

    @functools.wraps(command)
    def call_with_reading(*args: Any, **kwargs: Any) -> Any:
        values = {name: kwargs.pop(f"reading_{name}") for name in _READER_OPTIONS}
        return command(*args, reading={name: value for name, value in values.items() if value is not None}, **kwargs)

    return combine_options(*_READER_OPTIONS.values())(call_with_reading)
