import subprocess
import sys

import psutil
import pytest

from exprmix._core import memory
from exprmix._core.messages import InputError

MB = 10**6
V2 = {"memory.max": 300 * MB, "memory.current": 250 * MB, "memory.stat": f"anon 1\ninactive_file {50 * MB}\n"}
V1 = {
    "memory.limit_in_bytes": 300 * MB,
    "memory.usage_in_bytes": 250 * MB,
    "memory.stat": f"inactive_file 0\ntotal_inactive_file {20 * MB}\ntotal_active_file {30 * MB}\n",
}


@pytest.mark.parametrize(
    ("membership", "groups"),
    [
        ("0::/", {"": V2}),
        ("0::/slurm/job_1/step_0", {"slurm/job_1": V2, "slurm/job_1/step_0": V2 | {"memory.max": "max"}}),
        ("5:cpu:/\n4:memory:/docker/abc\n0::/", {"memory": V1}),
        ("4:memory:/job/step", {"memory/job": V1, "memory/job/step": V1 | {"memory.limit_in_bytes": 2**63 - 4096}}),
    ],
)
def test_the_tightest_cgroup_limit_applies_and_page_cache_is_reclaimable(tmp_path, monkeypatch, membership, groups):
    (tmp_path / "membership").write_text(membership)
    for group, files in groups.items():
        (tmp_path / group).mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (tmp_path / group / name).write_text(f"{content}".rstrip() + "\n")
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    memory.require_memory(100 * MB)
    with pytest.raises(InputError, match=r"0\.1 GB are free under the container"):
        memory.require_memory(101 * MB)


@pytest.mark.parametrize(("name", "cpus"), [("SLURM_MEM_PER_NODE", 1), ("SLURM_MEM_PER_CPU", 4)])
def test_a_slurm_limit_without_a_cgroup(monkeypatch, name, cpus):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "0")
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "4")
    memory.require_memory(200 * MB)
    monkeypatch.setenv(name, str((psutil.Process().memory_info().rss // 2**20 + 100) // cpus))
    memory.require_memory(50 * MB)
    with pytest.raises(InputError, match="SLURM"):
        memory.require_memory(200 * MB)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_a_limit_on_address_space():
    code = """
import psutil, resource
from exprmix._core.memory import require_memory
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 10**8,) * 2)
require_memory(5e7)
require_memory(2e8)"""
    errors = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "needs 0.2 GB of memory, but 0.1 GB are free under the process's limit" in errors
