"""Edge cases of input tables. The `cluster` fixture runs each through the library and through the command."""

import csv

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics import adjusted_rand_score

import exprmix as em
from exprmix.pl._style import render_figure

parametrize_methods = pytest.mark.parametrize("method", ["kmeans", "anneal"])


def has_true_partition(genes):
    return adjusted_rand_score(genes.index.str[0], genes["cluster"]) == 1


def prepend_rows(table, **rows):
    return pd.concat([pd.DataFrame.from_dict(rows, "index", columns=table.columns), table])


@parametrize_methods
def test_flat_rows_are_excluded_without_affecting_clusters(cluster, table, method):
    result = cluster(prepend_rows(table, zero=[0] * 8, five=[5] * 8, tenth=[0.1, 0.3 - 0.2] * 4), 3, method=method)
    assert result.genes[["cluster", "status"]][:3].to_numpy().tolist() == [["", "flat"]] * 3
    expected = cluster(table, 3, method=method)
    assert result.genes[3:].to_dict() == expected.genes.to_dict()
    np.testing.assert_array_equal(result.centroids, expected.centroids)
    assert result.centroids.notna().all(axis=None)


@parametrize_methods
def test_missing_values_are_ignored_and_excluded_rows_have_a_status(cluster, table, method):
    table += 100
    table.iloc[0, 3] = np.nan
    result = cluster(
        prepend_rows(table, single=[1] + [np.nan] * 7, none=[np.nan] * 8), 3, method=method, scale="zscore"
    )
    assert result.genes[["cluster", "status"]][:2].to_numpy().tolist() == [["", "too few values"], ["", "no values"]]
    assert has_true_partition(result.genes[2:])
    scaled = pd.DataFrame(stats.zscore(table.to_numpy(), axis=1, nan_policy="omit"))
    np.testing.assert_allclose(
        result.centroids, scaled.groupby(result.genes["cluster"][2:].to_numpy()).mean(), atol=1e-4
    )


@pytest.mark.parametrize("copies", [1, 3], ids=["too few genes for counts", "counts"])
def test_integers_and_floats_agree(cluster, table, copies):
    rounded = pd.concat([(table * (20 + copy)).round().add_suffix(f"_{copy}", axis=0) for copy in range(copies)])
    integers, floats = cluster(rounded.astype(int), 3), cluster(rounded, 3)
    assert integers.genes.equals(floats.genes)
    assert integers.centroids.equals(floats.centroids)


@pytest.mark.parametrize(
    "names", [["mt-Co1", "HLA-A", "007", "NA", "1-Mar", "HLA-A"], ["7157", "672", "1956", "348", "7124", "3569"]]
)
def test_gene_names_are_preserved(cluster, table, names):
    assert list(cluster(table[:6].set_axis(names), 2).genes.index) == names


def test_names_are_escaped_in_csv_and_html(command, table):
    output_directory = command(
        table[:6].set_axis(["=1+1", "<b>x</b>", "$a_$", "d", "e", "f"]), "-k", 2
    ).output_directory
    rows = list(csv.reader((output_directory / "clusters.csv").read_text().splitlines()))
    assert [row[0] for row in rows[1:4]] == ["'=1+1", "<b>x</b>", "$a_$"]
    report = (output_directory / "report.html").read_text()
    assert "&lt;b&gt;x&lt;/b&gt;" in report
    assert "<b>" not in report


def test_names_are_escaped_in_figures(table):
    adata = em.simulate.time_courses((3, 3), range(4))
    adata.var_names, adata.obs_names = ["=1+1", "<b>x</b>", "$a_$", "d", "e", "f"], ["$w_$", "$x^$", "y", "z"]
    em.tl.patterns(adata, 2)
    ax = em.pl.pattern_heatmap(adata)
    assert {label.get_text().replace("\\$", "$") for label in ax.child_axes[0].get_yticklabels()} == {*adata.var_names}
    assert render_figure(ax) != render_figure(em.pl.patterns(adata))  # mathtext cannot parse these names


@pytest.mark.parametrize(
    ("headers", "ordered"),
    [
        (["0", "1", "2", "10", "24"], ["0", "1", "2", "10", "24"]),
        (["0h", "30min", "2h", "10h", "1d"], ["0h", "0.5h", "2h", "10h", "24h"]),
    ],
)
def test_shuffled_times_are_sorted(cluster, table, headers, ordered):
    timed = table.iloc[:, :5].set_axis(headers, axis=1)
    expected, shuffled = cluster(timed, 3), cluster(timed.iloc[:, [3, 0, 4, 2, 1]], 3)
    assert list(shuffled.centroids.columns) == ordered
    assert shuffled.genes.equals(expected.genes)


def test_repeated_times_are_replicates(cluster, table):
    result = cluster(table.set_axis(["0", "0", "15", "15", "15", "30", "45", "45"], axis=1), 3, fdr=1)
    means = cluster(table.T.groupby(np.array([0, 0, 15, 15, 15, 30, 45, 45])).mean().T, 3)
    assert result.genes["cluster"].equals(means.genes["cluster"])
    pd.testing.assert_frame_equal(result.centroids, means.centroids, atol=1e-4)


@parametrize_methods
def test_k_equal_to_gene_count_gives_singletons(cluster, table, method):
    assert sorted(cluster(table[:6], 6, method=method).genes["cluster"]) == list("123456")


@parametrize_methods
def test_k_above_distinct_shape_count_is_rejected(cluster, table, method):
    rows = pd.concat([(table[:3] * n + 10 * n).add_suffix(f"_{n}", axis=0) for n in range(1, 5)])
    with pytest.raises(em.InputError, match="Only 3 distinct shapes exist"):
        cluster(rows, 5, method=method)
    assert cluster(rows, "auto", method=method).genes["cluster"].nunique() == 3


@parametrize_methods
def test_result_is_independent_of_thread_count(cluster, method):
    rows = em.simulate.time_courses((1000, 1000, 500), noise=1).to_df().T
    one, two = (cluster(rows, 6, method=method, threads=threads) for threads in (1, 2))
    assert one.genes.equals(two.genes)
    assert one.centroids.equals(two.centroids)


def test_sequencing_depth_is_normalised(cluster):
    rng = np.random.default_rng(0)
    shapes = {"steady": np.ones(6), "up": np.geomspace(0.3, 3, 6), "down": np.geomspace(3, 0.3, 6), "off": [1e-4] * 6}
    kinds = np.repeat(list(shapes), [400, 60, 60, 20])
    means = np.array([shapes[kind] for kind in kinds]) * rng.uniform(500, 5000, (len(kinds), 1)) * [1, 3, 1, 3, 1, 2]
    counts = pd.DataFrame(rng.poisson(means), columns=[f"{hour}h" for hour in range(6)]).add_prefix("g", axis=0)
    result = cluster(counts, 3, fdr=1)
    assert "treated as raw counts" in result.messages
    assert set(result.genes["status"][kinds == "off"]) <= {"barely expressed", "flat"}
    labels = result.genes["cluster"].groupby(kinds).unique()
    assert (list(labels["down"]), len(labels["up"])) == (["1"], 1)
    steady = result.centroids.iloc[result.genes["cluster"][kinds == "steady"].astype(int) - 1].mean()
    assert steady.abs().max() < 0.3  # depth would give z-scores near 1


@pytest.mark.parametrize("decimals", [0, 3])
def test_cpm_is_recognised_and_logged_whether_or_not_it_is_rounded(cluster, decimals):
    rng = np.random.default_rng(0)
    counts = rng.poisson(rng.lognormal(5, 2, (300, 1)) * rng.lognormal(0, 0.5, (300, 6)))
    result = cluster(pd.DataFrame(counts / counts.sum(axis=0) * 1e6).add_prefix("g", axis=0).round(decimals), 3)
    assert "look like abundances" in result.messages
    assert "raw counts" not in result.messages


@pytest.mark.parametrize(
    ("k", "options", "message"),
    [
        (3, {"cool": 1.5}, "cooling factor"),
        (3, {"temp": -1}, "temperature"),
        (46, {}, "more than the 45 genes"),
        (0, {}, "at least 1"),
        (3, {"method": "kmeans", "temp": 1}, "Only annealing takes temp"),
        (3, {"columns": "beta*"}, "No column matches"),
        (3, {"columns": "0h"}, "at least two time points"),
        (3, {"groupby": "day"}, "no column 'day'"),
        (3, {"layer": "raw"}, "no layer 'raw'"),
        (3, {"min_count": -1}, "min_count"),
    ],
)
def test_invalid_options_are_rejected(cluster, table, k, options, message):
    with pytest.raises(em.InputError, match=message):
        cluster(table, k, **options)


def test_table_of_flat_genes_is_rejected(cluster, table):
    with pytest.raises(em.InputError, match="all are set aside as flat"):
        cluster(table * 0, 2)
