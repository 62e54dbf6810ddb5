"""Runs and lanes of one library are summed, and are never replicates."""

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData

import exprmix as em
from exprmix.stats.depth import find_libraries


def simulate_runs(run_counts, dispersion=0.04, mean_count=150, gene_count=400):
    """Return genes x runs of counts, with `run_counts[i]` runs of unequal depth for library i. No gene changes."""
    rng = np.random.default_rng(0)
    means = rng.lognormal(np.log(mean_count), 1, (gene_count, 1))
    means = means * rng.gamma(1 / dispersion, dispersion, (gene_count, len(run_counts)))
    return rng.poisson(means.repeat(run_counts, 1) * rng.uniform(0.5, 2, sum(run_counts)))


@pytest.mark.parametrize("run_counts", [[4, 4, 4], [1, 3, 1, 2], [2], [1, 1, 1]])
@pytest.mark.parametrize("dispersion", [0.005, 0.2])
def test_runs_are_grouped_by_library(run_counts, dispersion):
    libraries = find_libraries(simulate_runs(run_counts, dispersion), np.zeros(sum(run_counts)))
    np.testing.assert_array_equal(libraries, np.arange(len(run_counts)).repeat(run_counts))


def test_columns_of_different_groups_are_never_one_library():
    assert list(find_libraries(simulate_runs([4]), np.array([0, 1, 0, 1]))) == [0, 1, 0, 1]


def test_a_copied_column_is_not_a_replicate():
    assert list(find_libraries(simulate_runs([1, 1])[:, [0, 1, 0]], np.zeros(3))) == [0, 1, 0]


@pytest.mark.parametrize(
    "counts",
    [
        simulate_runs([1] * 4, 0.02, mean_count=1),
        simulate_runs([1] * 4, 0.02, gene_count=5),
        simulate_runs([1] * 4, 0.01, gene_count=5000) / 20,
        np.zeros((100, 4)),
    ],
    ids=["low counts", "few genes", "rescaled", "empty"],
)
def test_replicates_are_kept_when_poisson_test_is_uninformative(counts):
    assert list(find_libraries(counts, np.zeros(4))) == [0, 1, 2, 3]


def test_clean_yeast_replicates_are_kept_and_their_halves_are_grouped(shared):
    counts = pd.read_csv(shared / "data/timecourse/fission_counts.csv.gz", index_col=0).to_numpy()[:, :9]
    part = np.random.default_rng(0).binomial(counts, 0.3)
    assert list(find_libraries(np.hstack([part, counts - part]), np.zeros(18))) == [*range(9)] * 2


RUNS = pd.MultiIndex.from_product([["0h", "2h", "6h"], [1, 2], [1, 2, 3]], names=["time", "replicate", "lane"])
RUNS = RUNS.to_frame(index=False).assign(library=np.arange(6).repeat(3), run=range(18))


def format_runs(template):
    return [template.format(**row) for row in RUNS.to_dict("records")]


@pytest.mark.parametrize("is_logged", [False, True], ids=["counts", "logs"])
@pytest.mark.parametrize(
    ("names", "columns"),
    [
        ("{time}_rep{replicate}_L00{lane}", None),
        ("{time}_S1{library}_L00{lane}_R1_001", None),
        ("{time}_rep{replicate}_run{lane}Aligned.out.bam", None),
        ("SRR10{run}", {"BioSample": "SAMN{library}", "title": "tube {library}x", "cycles": "c{lane}x"}),
        ("SRR10{run}", {"Experiment": "SRX{library}"}),
        ("SRR10{run}", {"replicate": "{replicate}"}),
        ("file{run}", {"Library Name": "lib{library}"}),
        ("file{run}", {"sample": "{time}-{replicate}"}),
        ("file{run}", {"donor": "d{replicate}", "lane": "{lane}"}),
    ],
)
def test_runs_identified_by_names_or_sheet_are_merged(names, columns, is_logged):
    counts = simulate_runs([3] * 6).T
    values = np.log1p(counts) if is_logged else counts
    runs, sheet = AnnData(values, pd.DataFrame(index=format_runs(names))), None
    if columns:
        templates = {"id": names, "time": "{time}", **columns}
        sheet = pd.DataFrame({key: format_runs(template) for key, template in templates.items()})
    em.tl.patterns(runs, 2, fdr=1, samples=sheet, block_key="")
    merged = values.reshape(6, 3, -1).mean(1) if is_logged else values.reshape(6, 3, -1).sum(1)
    expected = AnnData(merged, pd.DataFrame(index=format_runs("{time}_rep{replicate}")[::3]))
    em.tl.patterns(expected, 2, fdr=1)
    assert list(runs.uns["patterns"]["points"]["replicates"]) == [2, 2, 2]
    np.testing.assert_allclose(runs.var["pattern_qvalue"], expected.var["pattern_qvalue"], rtol=1e-6)
    assert "show runs of one library" in str(runs.uns["patterns"]["notes"])


@pytest.mark.parametrize(
    "columns",
    [{"lane": "{lane}"}, {"library": "polyA"}, {"experiment": "{lane}"}, {"sample": "{time}", "replicate": "{run}"}],
)
def test_replicates_that_share_a_label_are_not_merged(columns):
    adata = AnnData(simulate_runs([1] * 18).T, pd.DataFrame(index=format_runs("file{run}")))
    templates = {"id": "file{run}", "time": "{time}", **columns}
    em.tl.patterns(adata, 2, fdr=1, samples=pd.DataFrame({key: format_runs(text) for key, text in templates.items()}))
    assert list(adata.uns["patterns"]["points"]["replicates"]) == [6, 6, 6]


def test_runs_labelled_as_replicates_are_merged():
    adata = AnnData(simulate_runs([3] * 6).T, pd.DataFrame(index=format_runs("{time}_rep{run}")))
    em.tl.patterns(adata, 2, fdr=1)
    assert list(adata.uns["patterns"]["points"]["replicates"]) == [2, 2, 2]
    assert (adata.var["pattern_qvalue"] <= 0.05).sum() <= 2


def test_the_command_sums_the_runs_of_a_biosample(shared, command):
    case = shared / "cases/technical_runs"
    run = command(case / "table.csv", "--samples", case / "sheet.csv")
    clustered = pd.read_csv(run.output_directory / "clusters.csv").dropna(subset="cluster")["gene"]
    assert "each the mean of 2 replicates" in run.output
    assert clustered.str.startswith("flat").sum() <= 10 < clustered.str.startswith("up").sum()
