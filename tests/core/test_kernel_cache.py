"""The on-disk cache of machine code, in new processes that import a copy of the `jit` decorator."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from exprmix._core import jit

CALLEE = """
from .jit import jit

@jit
def get_value():
    return {value}
"""
CALLER = """
from .callee import get_value
from .jit import jit

@jit
def double_value():
    return 2 * get_value()
"""
SCRIPT = """
import logging
logging.basicConfig(level="INFO")
from copied_kernels.caller import double_value
print(double_value(), double_value.stats.cache_hits.total())
"""


@pytest.fixture
def package(tmp_path):
    (directory := tmp_path / "copied_kernels").mkdir()
    shutil.copy(jit.__file__, directory)
    (directory / "simd.py").touch()
    (directory / "__init__.py").touch()
    (directory / "caller.py").write_text(CALLER)
    (directory / "callee.py").write_text(CALLEE.format(value=1))
    return directory


def run_kernel(package, **environment):
    """Return the kernel's result, its number of cache hits, and the log."""
    inherited = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    process = subprocess.run(
        [sys.executable, "-c", SCRIPT], cwd=package.parent, env=inherited | environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return *map(int, process.stdout.split()), process.stderr


def test_an_edit_to_a_callee_in_another_module_recompiles_the_caller(package):
    result, hit_count, log = run_kernel(package)
    assert (result, hit_count, log.count("Compiling for this processor")) == (2, 0, 1)
    assert run_kernel(package) == (2, 1, "")
    (package / "callee.py").write_text(CALLEE.format(value=50))
    assert run_kernel(package)[:2] == (100, 0)


@pytest.mark.skipif(sys.platform != "linux", reason="XDG_CACHE_HOME sets the user's cache directory only on Linux")
def test_kernels_run_without_a_writable_cache_directory(package):
    (blocker := package / "__pycache__").touch()  # unlike permissions, a file in the way also stops root
    result, hit_count, log = run_kernel(package, XDG_CACHE_HOME=str(blocker))
    assert (result, hit_count, log.count("set NUMBA_CACHE_DIR")) == (2, 0, 1)


def test_kernels_depend_only_on_the_sources_in_the_cache_key():
    root, kernel_module_count = Path(jit.__file__).parents[1], 0
    for path in root.rglob("*.py"):
        source = path.read_text("utf-8")
        if re.search(r"(?m)^@jit$", source):
            kernel_module_count += 1
            package = ".".join(["exprmix", *path.parent.relative_to(root).parts])
            allowed = (package, "exprmix._core.jit", "exprmix._core.simd", "exprmix._core.threads")
            imports = re.findall(r"(?m)^from (exprmix\S*) import (\w+)?", source)
            assert all(f"{module}.{name}".startswith(allowed) for module, name in imports), path
    assert kernel_module_count
