"""Runs the back-end tests on AVX2 machine code, which a processor with AVX-512 would otherwise never execute."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest
from llvmlite import binding

SCRIPT = """
import sys, pytest
from exprmix._core import simd

code = pytest.main(["-q", "-p", "no:cacheprovider", sys.argv[1]])
print("width", simd.WIDTH)
sys.exit(code)
"""


def has_avx2():
    return platform.machine().lower() in ("x86_64", "amd64") and binding.get_host_cpu_features().get("avx2")


@pytest.mark.skipif(not has_avx2(), reason="needs an x86 processor with AVX2")
def test_kernels_pass_with_eight_lanes(tmp_path):
    haswell = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma", "NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", SCRIPT, Path(__file__).parent / "backends"]
    run = subprocess.run(command, env=os.environ | haswell, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert run.stdout.endswith("width 8\n")
    assert list(tmp_path.rglob("*.nbc")), "nothing was compiled for this width"
