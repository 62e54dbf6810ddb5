from types import SimpleNamespace

import pandas as pd
import pytest
from click.testing import CliRunner

import exprmix as em
from exprmix.cli import main
from exprmix.report import patterns as pattern_report


@pytest.fixture
def table():
    """Return genes x times, in three simulated clusters. Each name starts with its cluster's letter."""
    adata = em.simulate.time_courses((20, 15, 10), range(8), noise=0.1)
    letters = adata.var["true_pattern"].cat.rename_categories(list("abc"))
    return adata.to_df().T.set_axis([letter + name for name, letter in letters.items()]).round(3)


@pytest.fixture
def command(tmp_path):
    """Return a function that runs `exprmix patterns` on a path or a DataFrame."""

    def run_command(data, *arguments):
        if isinstance(data, pd.DataFrame):
            data.to_csv(data := tmp_path / "table.csv", index_label="gene")
        argv = ["patterns", data, "-o", tmp_path / "out", *arguments]
        result = CliRunner().invoke(main, list(map(str, argv)), catch_exceptions=False)
        return SimpleNamespace(output_directory=tmp_path / "out", code=result.exit_code, output=result.output)

    return run_command


@pytest.fixture(params=["library", "command"])
def cluster(request, command, tmp_path, monkeypatch):
    """Return a function that clusters a genes x times DataFrame through the library or the command."""
    # Only the tables are read here. Figures would take most of the time, and the tests that use `command` draw them.
    monkeypatch.setattr(pattern_report, "render_figures", lambda *_: {})

    def cluster_with_library(frame, k, **options):
        frame.to_csv(tmp_path / "table.csv", index_label="gene")
        adata = em.tl.patterns(em.read(tmp_path / "table.csv"), k, copy=True, **options)
        result, var = adata.uns["patterns"], adata.var
        labels = var["pattern"].astype(object).fillna("")
        genes = pd.DataFrame({"cluster": labels, "score": var["pattern_score"], "status": var["pattern_status"]})
        centroids = pd.DataFrame(result["centroids"], columns=result["points"].index)
        return SimpleNamespace(genes=genes, centroids=centroids, messages="\n".join(result["notes"]))

    def cluster_with_command(frame, k, **options):
        run = command(frame, "-k", k, *(f"--{name.replace('_', '-')}={value}" for name, value in options.items()))
        if run.code:
            raise em.InputError(run.output)
        dtypes = {"gene": str, "cluster": str}
        genes = pd.read_csv(
            run.output_directory / "clusters.csv", dtype=dtypes, keep_default_na=False, na_values={"score": ""}
        )
        centroids = pd.read_csv(run.output_directory / "centroids.csv").drop(columns="cluster")
        genes = genes[["gene", "cluster", "score", "status"]]
        return SimpleNamespace(genes=genes.set_index("gene"), centroids=centroids, messages=run.output)

    return cluster_with_library if request.param == "library" else cluster_with_command
