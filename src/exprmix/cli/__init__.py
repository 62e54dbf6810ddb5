"""The `exprmix` command. Numerical libraries are imported inside commands, so that `--help` is quick."""

import click

from exprmix import __version__
from exprmix.cli import demo, mapping, patterns, states
from exprmix.cli.console import ConsoleGroup


@click.group(cls=ConsoleGroup, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(__version__, prog_name="exprmix")
def main() -> None:
    """Find cell states and gene patterns in expression data."""


main.add_command(demo.run_demo)
main.add_command(states.run_states)
main.add_command(states.run_project)
main.add_command(mapping.run_annotate)
main.add_command(mapping.run_deconvolve)
main.add_command(patterns.run_patterns)
