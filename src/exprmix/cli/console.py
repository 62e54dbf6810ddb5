"""Console output of a command: notes, warnings and errors go to stderr, without tracebacks."""

import io
import logging
import os
import shlex
import sys
import warnings
from typing import Any

import click
from tqdm import tqdm

from exprmix._core.messages import InputError, logger


class _TqdmHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(record.getMessage(), file=sys.stderr)


class ConsoleGroup(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        os.environ["MPLBACKEND"] = "agg"  # figures go to files, even if there is a display
        if isinstance(sys.stdout, io.TextIOWrapper):  # as stderr does, for names that the console cannot show
            sys.stdout.reconfigure(errors="backslashreplace")
        handler, level = _TqdmHandler(), logger.level
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: logger.warning("Warning: %s", message)
                return super().invoke(ctx)
        except click.UsageError as error:  # click quotes the argument that it rejects
            from exprmix.io.errors import redact_message

            raise click.UsageError(redact_message(error.format_message()), error.ctx) from None
        except (InputError, OSError) as error:
            raise click.ClickException(str(error)) from error
        except MemoryError as error:
            raise click.ClickException(f"Out of memory. Use fewer genes or a larger machine. {error}") from error
        finally:
            logger.removeHandler(handler)
            logger.setLevel(level)


def format_command_line() -> str:
    """Return the command of this process, without the credentials and queries of its URLs."""
    from exprmix.io.errors import redact_url

    return shlex.join(["exprmix", *map(redact_url, sys.argv[1:])])
