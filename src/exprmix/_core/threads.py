"""A thread pool for serial kernels that release the GIL, with results in input order."""

import math
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path

from threadpoolctl import ThreadpoolController

from exprmix._core.messages import InputError

_thread_count: ContextVar[int | None] = ContextVar("threads", default=None)
_get_blas_controller = cache(ThreadpoolController)


@cache
def count_usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Return the number of cores that the process's affinity and its cgroup's quota (version 2 or 1) allow."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):  # no such file, or the quota "max"
            quota, period = (int(word) for name in files for word in (cgroup / name).read_text().split())
            if quota > 0:
                return min(cores, math.ceil(quota / period))
    return cores


@cache
def _get_pool(size: int) -> ThreadPoolExecutor:
    # Work that a pool thread starts stays on that thread: waiting on its own pool would deadlock.
    return ThreadPoolExecutor(size, "exprmix", initializer=_thread_count.set, initargs=(1,))


class _SerialBlas:
    """Limits BLAS to one thread. The limit is process-wide, so it is reference-counted across concurrent fits."""

    def __init__(self) -> None:
        self.lock, self.user_count, self.limit = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self.lock:
            if not self.user_count:
                self.limit.enter_context(_get_blas_controller().limit(limits=1, user_api="blas"))
            self.user_count += 1

    def __exit__(self, *exception: object) -> None:
        with self.lock:
            self.user_count -= 1
            if not self.user_count:
                self.limit.close()


_serial_blas = _SerialBlas()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_get_pool.cache_clear)  # a forked child has none of the parent's threads


def get_thread_count() -> int:
    """Return the count set by the enclosing `use_threads`, or else the number of usable cores."""
    return _thread_count.get() or count_usable_cores()


@contextmanager
def use_threads(count: int | None = None) -> Iterator[None]:
    """Use `count` threads within the block, with BLAS limited to one. None keeps the current count."""
    if count is not None and (count < 1 or count != int(count)):
        raise InputError(f"The number of threads must be a whole number of at least 1, not {count}.")
    token = _thread_count.set(int(count) if count else _thread_count.get())
    try:
        with _serial_blas:
            yield
    finally:
        _thread_count.reset(token)


def map_in_threads[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Yield `function(item)` for each of `items`, in order. The look-ahead is bounded, for memory and for Ctrl-C."""
    size = get_thread_count()
    if size == 1:
        yield from map(function, items)
        return
    futures: deque[Future[Result]] = deque()
    try:
        for item in items:
            futures.append(_get_pool(size).submit(function, item))
            if len(futures) > 2 * size:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
    finally:
        for future in futures:
            future.cancel()
