import re
import subprocess
import sys

import pandas as pd
import pytest

import exprmix as em

COMMON_FILES = {"clusters.csv", "centroids.csv", "patterns.png", "heatmap.png", "report.html"}
COMMON_FILES |= {"patterns.pdf", "heatmap.pdf", "genes.pdf", "sample_map.pdf"}
COMMON_FILES |= {"courses.csv", "memberships.csv", "summary.csv", "genes.png", "sample_map.png"}


def list_files(run):
    return {path.name for path in run.output_directory.glob("[!.]*")}


def test_rerun_replaces_previous_output_files(command, table):
    run = command(table, "--method", "anneal")
    assert list_files(run) == COMMON_FILES | {"trace.png", "k_curve.png", "trace.pdf", "k_curve.pdf"}
    assert (run.output_directory / "report.html").read_text().count("<img alt=") == 6
    assert list_files(command(table, "-k", 1)) == COMMON_FILES


def test_printed_energies_match_library(command, table):
    run = command(table, "-k", 3, "--temp", 2, "--cool", 0.999, "--iterations", 5000, "--seed", 7)
    result = em.anneal(em.minmax_rows(table), 3, temp=2, cool=0.999, iterations=5000, seed=7)
    printed = [float(number) for number in re.findall(r"E_(?:start|final) = (\S+)", run.output)]
    assert printed == pytest.approx([result.start_energy, result.final_energy], rel=1e-5)
    assert "textbook mode, with the objective 'sum'" in run.output


def test_report_lists_excluded_genes_and_command_line(command, table, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["/bin/exprmix", "patterns", "table.csv", "--seed", "5"])
    table.loc["ACT1"] = 1
    page = (command(table, "--seed", 5).output_directory / "report.html").read_text()
    for text in ("Read table.csv", "flat", "ACT1", "well separated", "exprmix patterns table.csv --seed 5", "seed 5:"):
        assert text in page


def test_gene_sets_option_writes_enrichment(command, table, tmp_path):
    (tmp_path / "sets.gmt").write_text("\t".join(["<i>late", "", *table.filter(regex="^c", axis=0).index]))
    directory = command(table, "-k", 3, "--gene-sets", tmp_path / "sets.gmt").output_directory
    assert pd.read_csv(directory / "enrichment.csv")[["cluster", "gene_set"]].to_numpy().tolist() == [[3, "<i>late"]]
    assert "&lt;i&gt;late" in (directory / "report.html").read_text()


def test_failed_run_creates_no_output_directory(command, table, tmp_path):
    (tmp_path / "sets.gmt").write_text("set\t\tTP53\tMYC")
    run = command(table, "--gene-sets", tmp_path / "sets.gmt")
    assert (run.code, run.output_directory.exists()) == (1, False)
    assert "name none of the genes" in run.output


def test_conflicting_input_column_gets_prefix(command, table):
    genes = pd.read_csv(command(table.assign(status="curated"), "-k", 3).output_directory / "clusters.csv")
    assert (set(genes["status"]), set(genes["input_status"])) == ({"clustered"}, {"curated"})


def test_command_refuses_to_overwrite_input(command, table, tmp_path):
    (tmp_path / "out").mkdir()
    table.to_csv(path := tmp_path / "out/clusters.csv")
    assert "would replace the input" in command(path).output
    assert path.read_text() == table.to_csv()


def test_help_imports_no_numerical_library():
    run = subprocess.run(
        [sys.executable, "-Ximporttime", "-m", "exprmix", "patterns", "-h"], capture_output=True, text=True
    )
    assert "--objective" in run.stdout
    assert not re.search(r"\| +(numpy|pandas|scipy|numba|matplotlib|anndata)$", run.stderr, re.MULTILINE)
