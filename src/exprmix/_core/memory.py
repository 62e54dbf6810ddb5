"""Checks, before an allocation, that it fits within every memory limit of the process."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

from exprmix._core.messages import InputError

_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")
# By controller, which version 2 leaves empty: the files of the limit and the usage, and the statistics' prefix.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def require_memory(size: float, advice: str = "If that size is right, use a larger machine.") -> None:
    """Raise InputError unless `size` more bytes fit in the machine, the container, the job and the process's limit."""
    available, limit_description = min(
        (psutil.virtual_memory().available, ""), *_read_cgroup_headroom(), *_read_process_headroom()
    )
    if size > available:
        free = f"{max(available, 0) / 1e9:,.1f} GB are free{limit_description}"
        raise InputError(f"it needs {size / 1e9:,.1f} GB of memory, but {free}. {advice}")


def _read_cgroup_headroom() -> Iterator[tuple[int, str]]:
    """Yield the available bytes and a description for our cgroup and each ancestor, since any may have a limit."""
    for line in _MEMBERSHIP.read_text().splitlines() if os.access(_MEMBERSHIP, os.R_OK) else ():
        _, controllers, path = line.split(":", 2)
        group = PurePosixPath(path.lstrip("/"))
        for controller in _CGROUP_FILES.keys() & controllers.split(","):
            limit, usage, prefix = _CGROUP_FILES[controller]
            for directory in (_CGROUPS / controllers / level for level in (group, *group.parents)):
                with suppress(OSError, ValueError):  # no such group here, or its limit is "max"
                    available = int((directory / limit).read_text()) - int((directory / usage).read_text())
                    yield available + _read_cached_bytes(directory, prefix), " under the container's or job's limit"


def _read_cached_bytes(directory: Path, prefix: str) -> int:
    """Return the size of the page cache of the cgroup `directory`, which counts as usage but is reclaimable."""
    with suppress(OSError):
        statistics = dict(line.split() for line in (directory / "memory.stat").read_text().splitlines())
        return sum(int(statistics.get(f"{prefix}{name}_file", 0)) for name in ("active", "inactive"))
    return 0


def _read_process_headroom() -> Iterator[tuple[int, str]]:
    """Yield the available bytes and a description for the SLURM limit and the address-space limit.

    SLURM may enforce its limit by polling, with no cgroup. Its unit is MiB, and 0 means the whole node.
    """
    process = psutil.Process()
    usage = process.memory_info()
    names = ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    node, per_cpu, cpus = (int(n) if (n := os.getenv(f"SLURM_{name}", "")).isdecimal() else 0 for name in names)
    if limit_mib := node or per_cpu * cpus:
        yield limit_mib * 2**20 - usage.rss, " under the SLURM job's limit (--mem)"
    if hasattr(process, "rlimit") and (limit := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
        yield limit - usage.vms, " under the process's limit (ulimit -v)"
