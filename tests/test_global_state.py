"""Importing the package, fitting and plotting leave the process's settings as they were."""

import subprocess
import sys

import numba
from numba.experimental import jitclass

import exprmix as em

SCRIPT = """
import gc, importlib, logging, operator, os, pkgutil, random, signal, sys, warnings

# These libraries change settings when they are imported.
import anndata, matplotlib.pyplot, numba, numpy, pandas, scipy.optimize, scipy.stats, sklearn.base, threadpoolctl
from numba.core import event, registry

matplotlib.pyplot.switch_backend("agg")

def get_global_state():
    (typing_context := registry.cpu_target.typing_context).refresh()
    registry.cpu_target.target_context.refresh()
    typing_context.refresh()
    operators = operator.add, operator.sub, operator.mul, operator.truediv
    return {
        "numba listeners": {kind: list(listeners) for kind, listeners in event._registered.items() if listeners},
        "numba operators": [len(typing_context.resolve_value_type(function).templates) for function in operators],
        "numba config": {name: value for name, value in vars(numba.config).items() if name.isupper()},
        "thread limits": {pool["filepath"]: pool["num_threads"] for pool in threadpoolctl.threadpool_info()},
        "warnings": (list(warnings.filters), warnings.showwarning),
        "matplotlib": (dict(matplotlib.rcParams), list(matplotlib.colormaps)),
        "environment": dict(os.environ),
        "gc": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()),
        "logging": [(log.level, list(log.handlers)) for log in map(logging.getLogger, (None, "exprmix"))],
        "numpy": (numpy.geterr(), numpy.get_printoptions()),
        "random": (random.getstate(), numpy.random.get_state()[1].tolist(), numpy.random.get_state()[2]),
        "libraries": (sklearn.get_config(), repr(anndata.settings)),
        "interpreter": (sys.getrecursionlimit(), sys.excepthook, signal.getsignal(signal.SIGINT)),
    }

expected = get_global_state()
import exprmix as em
for module in pkgutil.walk_packages(em.__path__, "exprmix."):
    importlib.import_module(module.name)
adata = em.tl.states(em.simulate.mixtures(150, 60, 2), 2, copy=True)
em.pl.states(adata)
actual = get_global_state()
changed = {name: (expected[name], actual[name]) for name in expected if expected[name] != actual[name]}
assert not changed, changed
"""


def test_import_fit_and_plot_change_no_global_state():
    process = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def test_another_library_compiles_after_a_fit():
    em.NBMixture(2).fit(em.simulate.mixtures(100, 40, 2).X)
    namespace = {}
    exec("def increment(value): return value + 1", namespace)  # generated code has no module, as jitclass's has none
    assert numba.njit(namespace["increment"])(1) == 2

    @jitclass([("value", numba.int64)])
    class Counter:
        def __init__(self):
            self.value = 3

    assert Counter().value == 3
