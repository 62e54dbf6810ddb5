"""Errors, warnings and log messages, and their capture for stored results."""

import contextlib
import logging
import os
import sysconfig
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

logger = logging.getLogger("exprmix")

# Frames between the caller and a warning: ours, contextlib's, and the wrappers that scikit-learn puts on estimators.
_INTERNAL_FILE_PREFIXES = (
    f"{Path(__file__).parents[1]}{os.sep}",
    contextlib.__file__.removesuffix(".py"),  # CPython does not match a prefix that is the whole path
    f"{Path(sysconfig.get_path('platlib'), 'sklearn')}{os.sep}",
)


class InputError(ValueError):
    """The data or the options cannot be used. The message names the cause and the fix."""


class ExprmixWarning(UserWarning):
    """The run continued, but its result may differ from what the user expects."""


def emit_warning(message: str, category: type[Warning] = ExprmixWarning) -> None:
    """Issue `message` as a warning that is attributed to the line that called into the package."""
    warnings.warn(message, category, skip_file_prefixes=_INTERNAL_FILE_PREFIXES)


@dataclass
class _Capture:
    is_silent: bool
    messages: list[str] = field(default_factory=list)


# A context variable, unlike a handler, separates concurrent runs and needs no change to the logger's level.
_capture: ContextVar[_Capture | None] = ContextVar("message_capture", default=None)


@contextlib.contextmanager
def capture_messages(*, silent: bool = False) -> Iterator[list[str]]:
    """Yield a list that receives the block's notes and warnings, to be stored with its result. Also a decorator.

    Only the innermost capture receives a message. With `silent`, messages are captured but not emitted.
    """
    token = _capture.set(capture := _Capture(silent))
    try:
        yield capture.messages
    finally:
        _capture.reset(token)


def suppress_messages() -> contextlib.AbstractContextManager[list[str]]:
    """Return a context that discards notes and warnings, for a step that would repeat earlier ones."""
    return capture_messages(silent=True)


def get_captured_messages() -> list[str]:
    """Return a copy of the messages in the innermost capture."""
    return [*capture.messages] if (capture := _capture.get()) else []


def add_captured_messages(messages: Iterable[str]) -> None:
    """Append `messages`, which an inner capture has already emitted, to the innermost capture."""
    if capture := _capture.get():
        capture.messages += messages


def log_note(message: str) -> None:
    """Log what a run did with the data, at level INFO."""
    _dispatch_message(message, logger.info)


def log_warning(message: str) -> None:
    """Issue `message` as an `ExprmixWarning`, and capture it like a note."""
    _dispatch_message(message, emit_warning)


def _dispatch_message(message: str, emit: Callable[[str], None]) -> None:
    add_captured_messages([message])
    if not ((capture := _capture.get()) and capture.is_silent):
        emit(message)


@contextlib.contextmanager
def allow_duplicate_names() -> Iterator[None]:
    """Suppress anndata's warning about duplicate names, which are preserved deliberately."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(Observation|Variable) names are not unique")
        yield


def format_option(option: str, value: str = "NAME") -> str:
    """Return `option` with `value` as it is written on the command line and in Python."""
    return f"--{option.replace('_', '-')} {value} ({option}={value!r} in Python)"


def format_names(names: Iterable[object], most: int = 8) -> str:
    """Return the first `most` of `names`, separated by commas, and the number omitted."""
    texts = [str(name) for name in names]
    suffix = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + suffix
