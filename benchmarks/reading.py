"""Times the readers and the CSV writer against scanpy and pandas.

    python benchmarks/reading.py [--cells 100000] [--repeats 3] [--directory DIR] [CASE ...]

Each timing runs in a fresh process, after its imports and one small warm-up read. Inputs are simulated, and are kept
in --directory for the next run. The case of a real table needs EXPRMIX_DATA.
"""

import argparse
import gzip
import os
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
from measuring import in_fresh_process, peak_megabytes, run_parts, timed
from scipy import sparse
from scipy.io import mmwrite

GENES = 20_000
ENTRIES_PER_CELL = 300
WARM_UP_CELLS = 100


def simulate_counts(cells: int) -> sparse.csr_matrix:
    rng = np.random.default_rng(0)
    abundance = rng.lognormal(0, 1.5, GENES)
    genes = rng.choice(GENES, cells * ENTRIES_PER_CELL, p=abundance / abundance.sum())
    counts = rng.geometric(0.6, len(genes)).astype(np.int32)
    matrix = sparse.csr_matrix((counts, genes, np.arange(cells + 1) * ENTRIES_PER_CELL), (cells, GENES))
    matrix.sum_duplicates()
    return matrix


def make_names(prefix: str, count: int) -> list[str]:
    return [f"{prefix}{number}" for number in range(count)]


def make_mtx(path: Path, cells: int) -> None:
    path.mkdir()
    with gzip.open(path / "matrix.mtx.gz", "wb", compresslevel=4) as file:
        mmwrite(file, simulate_counts(cells).T)
    genes = "".join(f"id{gene}\t{gene}\tGene Expression\n" for gene in make_names("gene", GENES))
    (path / "features.tsv.gz").write_bytes(gzip.compress(genes.encode()))
    (path / "barcodes.tsv.gz").write_bytes(gzip.compress("\n".join(make_names("cell", cells)).encode()))


def make_h5(path: Path, cells: int) -> None:
    matrix = simulate_counts(cells)
    with h5py.File(path, "w") as file:
        for name, values in {"data": matrix.data, "indices": matrix.indices.astype(np.int64)}.items():
            chunks = (min(80_000, len(values)),)  # as Cell Ranger writes them
            file.create_dataset(f"matrix/{name}", data=values, chunks=chunks, compression="gzip", shuffle=True)
        file["matrix/indptr"], file["matrix/shape"] = matrix.indptr, matrix.shape[::-1]
        file["matrix/barcodes"] = np.array(make_names("cell", cells), "S")
        for name in ("id", "name"):
            file[f"matrix/features/{name}"] = np.array(make_names(name, GENES), "S")
        for name, value in {"feature_type": "Gene Expression", "genome": "GRCh38"}.items():
            file[f"matrix/features/{name}"] = np.array([value] * GENES, "S")


def make_sparse_csv(path: Path, cells: int) -> None:
    matrix = simulate_counts(max(cells // 50, 5)).T.tocsr()
    with path.open("w") as file:
        print("", *make_names("cell", matrix.shape[1]), sep=",", file=file)
        for gene in range(GENES):
            print(f"gene{gene}", ",".join(map(str, matrix[gene].toarray()[0].tolist())), sep=",", file=file)


def make_dense_tsv(path: Path, cells: int) -> None:
    values = np.random.default_rng(0).normal(size=(cells // 2, 40)).round(4)
    pd.DataFrame(values, make_names("gene", len(values)), make_names("t", 40)).to_csv(path, sep="\t")


def make_xlsx(path: Path, cells: int) -> None:
    values = np.random.default_rng(0).normal(size=(cells // 5, 20)).round(4)
    with path.open("wb") as file:
        pd.DataFrame(values, make_names("gene", len(values)), make_names("t", 20)).to_excel(file, engine="openpyxl")


def make_h5ad(path: Path, cells: int) -> None:
    from anndata import AnnData

    AnnData(simulate_counts(cells).astype(np.float32)).write_h5ad(path)


def make_yeast(path: Path, _: int) -> None:
    path.symlink_to(Path(os.environ["EXPRMIX_DATA"]).resolve() / "data/timecourse/Spellman_Yeast_Cell_Cycle.tsv")


def make_weights(path: Path, cells: int) -> None:
    weights = np.random.default_rng(0).dirichlet(np.ones(60), cells).astype(np.float32)
    with path.open("wb") as file:
        np.save(file, weights)


CASES = {
    "mtx": (make_mtx, "scanpy"),
    "h5": (make_h5, "scanpy"),
    "h5ad": (make_h5ad, "scanpy"),
    "wide": (make_sparse_csv, "pandas"),
    "tall": (make_dense_tsv, "pandas"),
    "xlsx": (make_xlsx, "pandas"),
    "yeast": (make_yeast, "pandas"),
    "weights": (make_weights, "pandas"),
}


def build_job(case: str, tool: str, path: Path) -> Callable[[], object]:
    if case == "weights":
        from exprmix.io import write_csv

        weights = np.load(path)
        frame, target = pd.DataFrame(weights, make_names("cell", len(weights))), path.with_suffix(".csv")
        return lambda: write_csv(frame, target) if tool == "exprmix" else frame.to_csv(target)
    if tool == "exprmix":
        from exprmix import read

        return lambda: read(path)
    if tool == "scanpy":
        import scanpy

        return partial(
            {"mtx": scanpy.io.read_10x_mtx, "h5": scanpy.io.read_10x_h5, "h5ad": scanpy.io.read_h5ad}[case], path
        )
    if case == "xlsx":
        return lambda: pd.read_excel(path, index_col=0, engine="calamine")
    return lambda: pd.read_csv(path, sep="," if case == "wide" else "\t", index_col=0)


def measure_job(case: str, tool: str, small: Path, path: Path) -> tuple[float, float]:
    """Return the time in seconds, and the peak memory of the process in MB."""
    build_job(case, tool, small)()
    return timed(build_job(case, tool, path))[0], peak_megabytes()


def build_part(case: str, directory: Path, cells: int, repeats: int) -> Callable[[], Iterator[dict[str, object]]]:
    def compare_tools() -> Iterator[dict[str, object]]:
        make, peer = CASES[case]
        paths = [directory / f"{case}-{size}" for size in (WARM_UP_CELLS, cells)]
        for size, path in zip((WARM_UP_CELLS, cells), paths, strict=True):
            if not path.exists():
                in_fresh_process(make, path, size)
        runs = [
            [in_fresh_process(measure_job, case, tool, *paths) for tool in ("exprmix", peer)] for _ in range(repeats)
        ]
        if runs:
            (seconds, peak), (peer_seconds, peer_peak) = np.median(runs, axis=0)
            yield {
                "exprmix s": seconds, "exprmix MB": peak, f"{peer} s": peer_seconds, f"{peer} MB": peer_peak,
                "time ratio": seconds / peer_seconds, "memory ratio": peak / peer_peak,
            }  # fmt: skip

    compare_tools.__name__ = case
    return compare_tools


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--cells", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--directory", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        directory = options.directory or Path(scratch)
        directory.mkdir(parents=True, exist_ok=True)
        cases = [case for case in CASES if case != "yeast" or "EXPRMIX_DATA" in os.environ]
        run_parts(*(build_part(case, directory, options.cells, options.repeats) for case in cases), names=options.cases)


if __name__ == "__main__":
    main()
