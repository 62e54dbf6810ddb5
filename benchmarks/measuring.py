"""What the benchmarks share: the runner, clocks, scores and tables."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import scipy  # its parts load on first use, and so stay out of the peak memory of other work

if TYPE_CHECKING:
    import anndata

_REPORT_PEAK = """
import atexit, runpy
atexit.register(lambda: print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]))
runpy.run_module("exprmix", run_name="__main__")"""


def timed(job: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = job(*arguments, **options)
    return time.perf_counter() - start, result


def run_command(*arguments: object) -> dict[str, float]:
    """The whole command in a new process, imports included. The peak is Linux's."""
    words = [sys.executable, "-c", _REPORT_PEAK, *map(str, arguments)]
    seconds, done = timed(subprocess.run, words, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr[-2000:])
    return {"seconds": seconds, "peak MB": int(done.stdout.split()[-1]) * 1.024e-3}


def peak_megabytes() -> float:
    """Of this process, on Linux, whose getrusage would count the parent's peak too."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1.024e-3


def in_fresh_process(job: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(job, *arguments).result()


def matching(truth: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """For each true state, the fitted one."""
    step = max(1, len(truth) // 100_000)
    distances = scipy.spatial.distance.cdist(truth[::step].T, weights[::step].T, "cityblock")
    return scipy.optimize.linear_sum_assignment(distances)[1]


def weight_error(truth: np.ndarray, weights: np.ndarray) -> float:
    return float(np.abs(weights[:, matching(truth, weights)] - truth).mean())


def show(rows: list[dict[str, Any]]) -> None:
    print(pd.DataFrame(rows).to_string(index=False, float_format="{:.7g}".format, na_rep=""), end="\n\n", flush=True)


def run_parts(*parts: Callable[[], Iterable[dict[str, Any]] | None], names: Sequence[str] | None = None) -> None:
    """Run the parts that are named, by default on the command line, or else all. Rows that one yields are shown."""
    by_name = {part.__name__.removeprefix("measure_"): part for part in parts}
    chosen = (sys.argv[1:] if names is None else names) or list(by_name)
    if not set(chosen) <= set(by_name):
        sys.exit(f"The parts are: {', '.join(by_name)}.")
    for name in chosen:
        print(f"# {name}", flush=True)
        if (rows := by_name[name]()) is not None:
            show(list(rows))


def data_path(name: str) -> Path:
    return Path(os.environ["EXPRMIX_DATA"]) / "data/counts" / name


def load(name: str) -> anndata.AnnData:
    import anndata

    return anndata.read_h5ad(next(data_path(name).parents[1].glob(f"*/{name}.h5ad")))
