import os
import shutil
import subprocess
import sys
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import exprmix as em

COMMON_FILES = {"weights.csv", "states.csv", "cells.csv", "result.h5ad", "states.png", "state_genes.png", "report.html"}
COMMON_FILES |= {"states.pdf", "state_genes.pdf"}
FIT_FILES = {"convergence.pdf", "profiles.csv", "markers.csv", "model.h5ad", "convergence.png"}


def list_files(run):
    return {path.name for path in run.output_directory.glob("[!.]*")}


def read_table(run, name):
    return pd.read_csv(run.output_directory / name, index_col=0)


@pytest.fixture
def path(cells, tmp_path):
    em.io.write_h5ad(cells, tmp_path / "cells.h5ad")
    return tmp_path / "cells.h5ad"


def test_states_command_matches_library(command, cells, path):
    before = path.read_bytes()
    run = command("states", path, "--seed", 3, "--threads", 1, "--groupby", "true_state")
    em.tl.states(cells, rng=3)
    assert list_files(run) == COMMON_FILES | FIT_FILES | {"k_curve.png", "k_curve.pdf"} and path.read_bytes() == before
    assert read_table(run, "weights.csv").index.equals(cells.obs_names)
    np.testing.assert_allclose(read_table(run, "weights.csv"), cells.obsm["states"], 1e-6)
    np.testing.assert_allclose(read_table(run, "profiles.csv"), cells.varm["states"])
    assert [*read_table(run, "markers.csv")["gene"]] == [*em.tl.markers(cells).query("qvalue <= 0.05")["gene"]]
    assert "Fitting:" in run.stderr and run.stdout.startswith("300 cells as mixtures of 3 states")
    page = (run.output_directory / "report.html").read_text()
    for text in (
        "Found in (true_state)",
        "Chose K = 3",
        "Read cells.h5ad",
        "seed 3",
        read_table(run, "markers.csv").iloc[0, 0],
    ):
        assert text in page


def test_states_command_accepts_annotation_supervision_and_gene_sets(command, cells, tmp_path):
    cells.to_df().T.astype(int).to_csv(tmp_path / "counts.csv")
    pure = cells.obsm["true_weights"][:, 0] > 0.95
    info = pd.DataFrame({"donor": ["a", "b", "c"] * 100, "type": np.where(pure, "T cell", "NA")}, cells.obs_names)
    info[::-1].to_csv(tmp_path / "info.csv")
    (tmp_path / "b.gmt").write_text("\t".join(["B cell", "", *cells.var_names[cells.var["marker_of"] == 1]]))
    pd.Series(cells.varm["true_profiles"][:, 2], cells.var_names, name="NK").to_csv(tmp_path / "fixed.csv")
    run = command(
        *("states", tmp_path / "counts.csv", "-k", 3, "--cell-info", tmp_path / "info.csv", "--intervals"),
        *("--batch", "donor", "--sample-key", "donor", "--labels", "type", "--markers", tmp_path / "b.gmt"),
        *("--profiles", tmp_path / "fixed.csv", "--gene-sets", tmp_path / "b.gmt"),
    )
    weights = read_table(run, "weights.csv")
    assert np.abs(weights[["T cell", "B cell", "NK"]] - cells.obsm["true_weights"]).mean(axis=None) < 0.04
    np.testing.assert_allclose(read_table(run, "composition.csv"), weights.groupby(info["donor"]).mean(), atol=1e-6)
    assert (read_table(run, "weights_lower.csv") <= weights).all(axis=None)
    assert read_table(run, "enrichment.csv")["qvalue"].idxmin() == "B cell"
    assert {"composition.png", "states_by_batch.png", "weights_upper.csv"} < list_files(run)


def test_multiple_inputs_become_samples(command, cells, tmp_path):
    em.io.write_h5ad(cells[:100].copy(), tmp_path / "ill.h5ad")
    em.io.write_h5ad(cells[100:, ::-1].copy(), tmp_path / "well.h5ad")
    run = command("states", tmp_path / "ill.h5ad", tmp_path / "well.h5ad", "-k", 3)
    assert (
        [*read_table(run, "composition.csv").index]
        == ["ill", "well"]
        == [*read_table(run, "cells.csv")["sample"].unique()]
    )
    np.testing.assert_allclose(read_table(run, "weights.csv"), em.tl.states(cells, 3, copy=True).obsm["states"], 1e-6)


def test_project_command_reproduces_weights(command, path):
    fit = command("states", path, "-k", 3)
    run = command("project", fit.output_directory, path, output="projected")
    assert list_files(run) == COMMON_FILES
    np.testing.assert_allclose(read_table(run, "weights.csv"), read_table(fit, "weights.csv"), atol=2e-3)
    assert "would replace the input" in command("project", fit.output_directory, path, fails=True).output


@pytest.mark.filterwarnings("ignore")
def test_outputs_escape_names_and_keep_empty_cells(command, cells, tmp_path):
    marker = cells.X.sum(0).A1.argsort()[-40:]
    cells.var_names = [f"=<b>$a_$ {gene}" if index in marker else gene for index, gene in enumerate(cells.var_names)]
    cells.obs["true_state"] = cells.obs["true_state"].cat.rename_categories(["<i>", "$x^$", "_y"])
    cells.X = cells.X.multiply(np.arange(300)[:, None] > 0).tocsr()
    em.io.write_h5ad(cells, tmp_path / "cells.h5ad")
    run = command("states", tmp_path / "cells.h5ad", "-k", 3, "--sample-key", "true_state")
    page = (run.output_directory / "report.html").read_text()
    assert "&lt;b&gt;$a_$" in page and "<b>" not in page and "<i>" not in page
    assert "\n'=<b>" in (run.output_directory / "profiles.csv").read_text()
    assert read_table(run, "cells.csv")["state"].isna().tolist() == [True] + [False] * 299


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-k", 0], "at least 1"),
        (["-k", 500], "limit of 100"),
        (["--batch", "donor"], "no column 'donor'"),
        (["--groupby", "donor"], "no column 'donor'"),
        (["--sample-key", "donor"], "no column 'donor'"),
        (["--layer", "umi"], "no layer 'umi'"),
        (["--scheduler", "nonsense://"], "No Dask scheduler"),
    ],
)
def test_invalid_options_fail_before_fit(command, path, arguments, message):
    run = command("states", path, *arguments, fails=True)
    assert message in run.output and "Fitting" not in run.output and not run.output_directory.exists()


def test_demo_recovers_simulated_counts_of_states_and_patterns(command):
    run = command("demo")
    assert "States: found 5 where 5" in run.stdout and "Patterns: found 6 where 6" in run.stdout
    assert {"states.png", "patterns.png", "counts.h5ad", "time_course.csv"} < list_files(run)
    assert (run.output_directory / "states/report.html").exists() and (
        run.output_directory / "patterns/report.html"
    ).exists()


def run_python(code, *arguments, **options):
    process = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, **options)
    assert not process.returncode, process.stderr
    return process.stdout


def test_help_imports_no_numerical_library():
    code = """
import sys
from exprmix.cli import main
for command in [[], *([name] for name in main.commands)]:
    main([*command, "--help"], standalone_mode=False)
print({"numpy", "scipy", "numba", "pandas", "matplotlib", "anndata", "sklearn"} & set(sys.modules))"""
    assert run_python(code).endswith("set()\n")


def test_package_runs_without_writable_cache(tmp_path):
    shutil.copytree(Path(em.__file__).parent, tmp_path / "exprmix", ignore=shutil.ignore_patterns("__pycache__"))
    for directory in {path.parent for path in tmp_path.rglob("*.py")}:
        (blocked := directory / "__pycache__").touch()  # unlike permissions, a file also blocks root
    cache_variables = {"HOME": str(blocked), "XDG_CACHE_HOME": str(blocked), "NUMBA_CACHE_DIR": ""}
    code = "import exprmix as em; print(em.__file__, em.find_nb_genes([[0, 9], [1, 1]]))"
    assert (
        run_python(code, cwd=tmp_path, env=os.environ | cache_variables)
        == f"{tmp_path}/exprmix/__init__.py [ True False]\n"
    )


def test_kernels_compile_once_for_all_input_types(cells):
    from exprmix.backends.numba import likelihood, tiles
    from exprmix.cluster import kmeans_kernels as kmeans

    for matrix in (cells.X.astype(np.int64).tocsc(), cells.X.toarray("F").astype(np.uint16), cells.X[:3, :2]):
        em.NBMixture(2).fit(matrix)
    em.tl.states(cells, 3, batch_key="batch", intervals=True)
    kernels = [
        item for module in (kmeans, likelihood, tiles) for item in vars(module).values() if hasattr(item, "py_func")
    ]
    entry_points = [kernel for kernel in kernels if not kernel.__name__.startswith("_")]
    assert {len(kernel.signatures) for kernel in entry_points} <= {0, 1} and likelihood.add_derivatives.signatures


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_command_does_not_densify_sparse_input(tmp_path):
    counts = sparse.random_array((20_000, 20_000), density=0.001, format="csr", rng=0).ceil()
    em.io.write_h5ad(anndata.AnnData(counts), tmp_path / "sparse.h5ad")
    code = """
import sys
from exprmix.cli import main
main(["states", sys.argv[1], "-k", "2", "-o", sys.argv[2]], standalone_mode=False)
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])"""
    assert int(run_python(code, tmp_path / "sparse.h5ad", tmp_path / "out").split()[-1]) < 1e6  # kB; dense is 1.6 GB
