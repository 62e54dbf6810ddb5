"""Compilation and caching of kernels, with no change to numba's global state."""

import hashlib
import math
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core.caching import CompileResultCacheImpl, FunctionCache, NullCache

from exprmix._core.messages import logger

# Full fastmath would break isnan and isfinite; these flags keep them and still vectorise.
_FASTMATH = {"reassoc", "contract", "arcp", "nsz"}


def jit(function: Callable[..., Any]) -> Any:
    """Compile a serial kernel that releases the GIL, and cache it on disk where that is possible."""
    options: dict[str, Any] = {"nogil": True, "fastmath": _FASTMATH, "error_model": "numpy", "no_cfunc_wrapper": True}
    kernel: Any = numba.njit(**options)(function)
    try:
        kernel._cache = _DiskCache(function)  # the attribute that `cache=True` sets
    except RuntimeError:  # numba's answer when no cache directory is writable
        kernel._cache = _NoCache()
    return kernel


@cache
def _hash_kernel_sources(directory: Path) -> str:
    """Return a digest of all that the kernels in `directory` may call: its modules, `simd.py` and this file."""
    modules = [*sorted(directory.glob("*.py")), Path(__file__).with_name("simd.py"), Path(__file__)]
    return hashlib.sha256(b"\0".join(module.read_bytes() for module in modules)).hexdigest()[:16]


@cache
def _log_compilation_once(advice: str) -> None:
    logger.info("Compiling for this processor, which takes some seconds. %s", advice)


class _SourceKeyedCacheImpl(CompileResultCacheImpl):
    """numba checks only the kernel's own file, but the machine code also contains its callees and their constants."""

    def __init__(self, py_func: Any) -> None:
        self._source_digest = _hash_kernel_sources(Path(py_func.__code__.co_filename).parent)
        super().__init__(py_func)

    def get_filename_base(self, fullname: str, abiflags: str) -> str:
        return super().get_filename_base(f"{fullname}-{self._source_digest}", abiflags)


class _DiskCache(FunctionCache):
    _impl_class = _SourceKeyedCacheImpl

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        if (compiled := super().load_overload(sig, target_context)) is None:
            _log_compilation_once("Later runs reuse the result.")
        return compiled


class _NoCache(NullCache):
    def load_overload(self, sig: Any, target_context: Any) -> None:
        _log_compilation_once("To reuse the result in later runs, set NUMBA_CACHE_DIR to a writable directory.")


def allocate_aligned(*shape: int, dtype: type = np.float64) -> np.ndarray:
    """Return zeros of `shape` that start on a 64-byte boundary, so that no vector load spans two cache lines."""
    size = math.prod(shape)
    buffer: np.ndarray = np.zeros(size + 16, dtype)
    offset = -buffer.__array_interface__["data"][0] % 64 // buffer.itemsize
    return buffer[offset : offset + size].reshape(shape)
