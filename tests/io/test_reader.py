import gzip
import pickle
import re
import shutil
import subprocess
import sys
import warnings
from contextlib import suppress

import h5py
import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from click.testing import CliRunner

import exprmix as em
from exprmix._core.messages import ExprmixWarning, InputError
from exprmix.cli import main
from exprmix.io import read_samples


def test_format_is_detected_from_content_not_name(assert_counts, tmp_path, tenx_h5, counts):
    (tmp_path / "zipped.csv").write_bytes(gzip.compress(tenx_h5.read_bytes()))
    shutil.copy(tenx_h5, tmp_path / "plain.h5.gz")
    for name in ("zipped.csv", "plain.h5.gz"):
        assert_counts(em.read(tmp_path / name), counts[:, :55])


def test_pickle_is_rejected(tmp_path):
    (tmp_path / "counts.h5ad").write_bytes(pickle.dumps([1]))
    with pytest.raises(InputError, match="pickle"):
        em.read(tmp_path / "counts.h5ad")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_oversized_inputs_are_rejected_under_memory_limit_without_importing_numba(tmp_path, write_mtx, h5ad):
    directory = write_mtx(tmp_path / "mtx", np.ones((2, 3)))
    (directory / "matrix.mtx").write_text("%%MatrixMarket matrix coordinate integer general\n3 2 150000000\n1 1 4\n")
    with h5py.File(h5ad, "r+") as file:
        del file["X"]
        file.create_dataset("X", (30_000, 30_000), "f4", chunks=(10, 10))
    (tmp_path / "line.csv.gz").write_bytes(gzip.compress(b"1," * 500_000) * 2000)
    code = """
import psutil, resource, sys, exprmix.io
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**30,) * 2)
for path in sys.argv[1:]:
    try:
        exprmix.read(path)
    except exprmix.InputError as error:
        print(error)
print({"sklearn", "numba", "matplotlib"} & set(sys.modules))"""
    arguments = [sys.executable, "-c", code, directory, h5ad, tmp_path / "line.csv.gz"]
    errors = subprocess.check_output(arguments, text=True)
    assert re.fullmatch(r".*mtx.*(but has 1|memory).*\n.*h5ad.*memory.*\n.*line.csv.gz.*limit.*\nset\(\)\n", errors)


OPTIONS = {"genes_in": "columns", "header": False, "separator": ";", "decimal": ",", "encoding": "latin-1"}
OPTIONS |= dict.fromkeys(("sheet", "genome", "sample", "column"), "other")


@pytest.mark.filterwarnings("ignore:.*zarr")
@pytest.mark.parametrize("file_format", ["h5ad", "zarr", "loom", "h5", "mtx", "csv", "xlsx"])
def test_no_option_is_ignored(tmp_path, tenx_h5, counts, write_mtx, file_format):
    path, table = tmp_path / f"é.{file_format}", pd.DataFrame(counts.T / 2).add_prefix("é").add_prefix("g", axis=0)
    if file_format in ("h5ad", "zarr"):
        getattr(AnnData(counts), f"write_{file_format}")(path)
    elif file_format == "loom":
        with h5py.File(path, "w") as file:
            file["matrix"], file["row_attrs/Gene"], file["col_attrs/CellID"] = counts.T, range(60), range(120)
    elif file_format in ("csv", "xlsx"):
        (table.to_csv if file_format == "csv" else table.astype(str).to_excel)(path)
    else:
        path = tenx_h5 if file_format == "h5" else write_mtx(path, counts, genes=list(table.columns[:60]))
    default = em.read(path).to_df()
    for name, value in OPTIONS.items():
        with suppress(InputError), warnings.catch_warnings(action="ignore"):
            assert not em.read(path, **{name: value}).to_df().equals(default), name


def test_command_rejects_inapplicable_option(tmp_path, h5ad):
    run = CliRunner().invoke(main, ["states", str(h5ad), "--no-header", "-o", str(tmp_path / "out")])
    assert run.exit_code and "--no-header (header=) does not apply to an h5ad" in run.output


def test_lazy_read_warns_when_format_is_loaded(tenx_h5):
    with pytest.warns(ExprmixWarning, match="loaded into memory"):
        em.read(tenx_h5, lazy=True)


@pytest.mark.filterwarnings("error")
def test_read_samples_ignores_lazy_without_warning(assert_counts, tenx_h5, counts):
    assert_counts(read_samples([tenx_h5], lazy=True), counts[:, :55])
