import click
from click.testing import CliRunner

from exprmix.cli.options import add_reading_options


def test_reading_options_reach_the_command_as_one_argument():
    @click.command()
    @add_reading_options
    @click.option("--other")
    def command(reading, other):
        return reading, other

    arguments = ["--sheet", "wt", "--no-header", "--genes-in", "columns", "--other", "x", "--separator", "tab"]
    result = CliRunner().invoke(command, arguments, standalone_mode=False)
    assert result.return_value == ({"sheet": "wt", "header": False, "genes_in": "columns", "separator": "\t"}, "x")
