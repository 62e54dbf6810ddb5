"""Opt-in progress reporting: bars on a terminal, and plain lines in a log."""

import sys
import time
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from threading import Lock

from tqdm import tqdm

_SECONDS_BETWEEN_LINES = 30


class _Display:
    def __init__(self) -> None:
        self.lock = Lock()  # held by the outermost tracked loop
        self._stage, self._last_line_time = "", 0.0

    def log_items[Item](self, items: Iterable[Item], stage: str, unit: str, total: int | None) -> Iterator[Item]:
        if stage != self._stage:
            self._stage = stage
            self._write_line("started")
        for completed, item in enumerate(items, 1):
            yield item
            if time.monotonic() - self._last_line_time >= _SECONDS_BETWEEN_LINES:
                self._write_line(f"{completed:,} of {total:,} {unit}" if total else f"{completed:,} {unit}")

    def _write_line(self, text: str) -> None:
        self._last_line_time = time.monotonic()
        tqdm.write(f"{self._stage}: {text}.", file=sys.stderr)


_display: ContextVar[_Display | None] = ContextVar("progress", default=None)


@contextmanager
def show_progress(shown: bool = True) -> Iterator[None]:
    """Within this block, fits show their progress on stderr.

    A terminal or notebook gets bars. A file or pipe gets a line for each stage, and one every half minute.

    Parameters
    ----------
    shown
        False hides the progress again, inside a block that shows it.

    Yields
    ------
    Nothing. Progress shows until the block ends.
    """
    token = _display.set(_Display() if shown else None)
    try:
        yield
    finally:
        _display.reset(token)


def track_progress[Item](
    items: Iterable[Item], description: str, unit: str, total: int | None = None
) -> Iterator[Item]:
    """Yield `items`, and report progress under `description`. Only the outermost tracked loop reports."""
    if (display := _display.get()) is None or not display.lock.acquire(blocking=False):
        yield from items
        return
    total = total or (len(items) if isinstance(items, Sized) else None)
    try:
        if sys.stderr.isatty() or "ipykernel" in sys.modules:
            yield from tqdm(items, description, total, leave=False, unit=f" {unit}", mininterval=0.5)
        else:
            yield from display.log_items(items, description, unit, total)
    finally:
        display.lock.release()
