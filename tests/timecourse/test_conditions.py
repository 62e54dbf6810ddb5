"""Courses in several conditions: one scale per gene, signed fold changes, and the contents of the report."""

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData

import exprmix as em
from exprmix.report import patterns as pattern_report
from exprmix.timecourse.layout import remove_condition_offsets

TIMES, SHAPES = [0, 2, 6, 12], {"rise": [0, 0.5, 1, 1.5], "fall": [1.5, 1, 0.5, 0]}


@pytest.fixture
def genotypes():
    """Log2 values of 20 rising and 20 falling genes. ko is flat, and at least fourfold higher than wt at all times."""
    wild_type = np.repeat(list(SHAPES.values()), 20, axis=0)
    means = np.hstack([wild_type, np.full_like(wild_type, 3.5)]).repeat(2, axis=1)
    names = [f"{genotype}_{time}h_rep{replicate}" for genotype in ("wt", "ko") for time in TIMES for replicate in "12"]
    values = means + np.random.default_rng(0).normal(0, 0.05, means.shape)
    return pd.DataFrame(values, [f"{shape}{number}" for shape in SHAPES for number in range(20)], names)


@pytest.fixture
def without_figures(monkeypatch):
    monkeypatch.setattr(pattern_report, "render_figures", lambda *_: {})


def assert_knockout_above_wild_type(adata):
    for panel in em.pl.patterns(adata).axes:
        wild_type, knockout = (np.array(lines.get_segments())[..., 1] for lines in panel.collections)
        assert (knockout > wild_type).all()
        np.testing.assert_allclose([line.get_ydata() for line in panel.lines], [wild_type.mean(0), knockout.mean(0)])
    cells = em.pl.pattern_heatmap(adata).images[0].get_array()
    assert (cells[:, 5:] > cells[:, :4]).all()


@pytest.mark.parametrize("options", [{}, {"scale": "none"}, {"method": "anneal"}])
def test_conditions_share_one_scale_in_figures_and_stored_courses(genotypes, options):
    adata = em.tl.patterns(AnnData(genotypes.T), 2, copy=True, **options)
    assert adata.var["pattern"].groupby(adata.var_names.str[:4]).nunique().tolist() == [1, 1]
    assert_knockout_above_wild_type(adata)
    courses = adata.varm["patterns"]
    np.testing.assert_allclose(em.zscore_rows(courses), em.zscore_rows(adata.varm["patterns_levels"]), atol=1e-9)
    expected = pd.DataFrame(courses).groupby(adata.var["pattern"].array).mean()
    np.testing.assert_allclose(adata.uns["patterns"]["centroids"], expected)


def test_legacy_result_with_centred_conditions_is_plotted_on_one_scale(genotypes):
    adata = em.tl.patterns(AnnData(genotypes.T), 2, copy=True)
    adata.varm["patterns"] = em.zscore_rows(
        remove_condition_offsets(adata.varm["patterns"], adata.uns["patterns"]["points"])
    )
    assert_knockout_above_wild_type(adata)


def test_offsets_between_conditions_do_not_change_the_partition(genotypes):
    offsets = np.outer(np.tile([-8, 0], 20), genotypes.columns.str.startswith("ko"))
    clusters = em.tl.patterns(AnnData((genotypes + offsets).T), 2, copy=True).var["pattern"]
    assert clusters.groupby(clusters.index.str[:4]).nunique().tolist() == [1, 1] and clusters.nunique() == 2


def test_shared_baselines_are_matched_by_genotype():
    sheet = pd.DataFrame({"time": [0, 2, 2] * 2, "genotype": np.repeat(["wt", "ko"], 3)}, list("abcdef"))
    sheet["treatment"] = [None, "mock", "LPS"] * 2
    adata = AnnData(np.array([[0, 0, 1, 4, 4, 5.0], [1, 1, 0, 5, 5, 4]]).T, sheet)
    with pytest.warns(em.ExprmixWarning, match="too short to test"):
        em.tl.patterns(adata, 1, scale="none", condition_key=["genotype", "treatment"])
    assert [line.get_ydata()[0] for line in em.pl.patterns(adata).axes[0].lines] == [0.5, 0.5, 4.5, 4.5]


@pytest.mark.usefixtures("without_figures")
def test_exported_centroids_and_peaks_keep_the_offset(command, genotypes):
    output_directory = command(genotypes, "-k", 2).output_directory
    centroids = pd.read_csv(output_directory / "centroids.csv", index_col=0)
    assert centroids.filter(like="ko").min(axis=None) > centroids.filter(like="wt").max(axis=None)
    assert pd.read_csv(output_directory / "summary.csv")["peak"].tolist() == centroids.idxmax(axis=1).tolist()
    genes = pd.read_csv(output_directory / "clusters.csv")
    assert set(genes["peak_condition"]) == {"ko"}
    np.testing.assert_allclose(genes["log2_fold_change"], np.repeat([1.5, -1.5], 20), atol=0.2)
    report = (output_directory / "report.html").read_text()
    for gene in genes.loc[genes["log2_fold_change"].agg(["idxmin", "idxmax"])].itertuples():
        assert f"{gene.gene} ({gene.log2_fold_change:+.1f})" in report


@pytest.mark.usefixtures("without_figures")
def test_the_fold_change_is_the_largest_signed_change_from_the_start_of_a_condition(command):
    cases = {
        "falls": ([5, 4, 1, 5, 5, 5], -4, "wt 9h vs wt 0h"),
        "dips and overshoots": ([0, -3, 2, 0, 0, 0], -3, "wt 3h vs wt 0h"),
        "negative log ratios that rise": ([-6, -5, -4, -6, -2, -3], 4, "ko 3h vs ko 0h"),
        "large offset": ([0, 0, 1, 9, 9, 7], -2, "ko 9h vs ko 0h"),
        "missing start": ([np.nan, 6, 1, 2, 2, 3], -5, "wt 9h vs wt 3h"),
        "missing condition": ([np.nan, np.nan, np.nan, 2, np.nan, 1], -1, "ko 9h vs ko 0h"),
        "offset only": ([1, 1, 1, 3, 3, 3], 0, np.nan),
        "one value per condition": ([1, np.nan, np.nan, np.nan, np.nan, 3], np.nan, np.nan),
        "no values": ([np.nan] * 6, np.nan, np.nan),
    }
    rows, changes, contrasts = zip(*cases.values(), strict=True)
    table = pd.DataFrame(rows, list(cases), [f"{genotype}_{time}h" for genotype in ("wt", "ko") for time in (0, 3, 9)])
    genes = pd.read_csv(command(table.iloc[:, [2, 0, 5, 1, 3, 4]], "-k", 2).output_directory / "clusters.csv")
    np.testing.assert_array_equal(genes["log2_fold_change"], changes)
    assert genes["fold_change_contrast"].equals(pd.Series(contrasts))


@pytest.mark.usefixtures("without_figures")
@pytest.mark.parametrize("source", ["obs", "sample sheet"])
def test_report_omits_values_of_unrequested_columns(command, genotypes, tmp_path, source):
    sheet = pd.DataFrame({"time": np.tile(np.repeat(TIMES, 2), 2), "genotype": np.repeat(["wt", "ko"], 8)})
    sheet = sheet.assign(patient_id=["MRN-771", "MRN-772"] * 8, date_of_birth=["1961-04-12", "1975-09-30"] * 8)
    sheet = sheet.assign(comment=[f"private remark {number}" for number in range(16)]).set_axis(genotypes.columns)
    annotation = pd.DataFrame({"patent": "unpublished target"}, genotypes.index)
    AnnData(genotypes.T.to_numpy(), sheet if source == "obs" else sheet[[]], annotation).write_h5ad(tmp_path / "a.h5ad")
    sheet.to_csv(tmp_path / "sheet.csv", index_label="sample")
    run = command(tmp_path / "a.h5ad", "-k", 2, *([] if source == "obs" else ["--samples", tmp_path / "sheet.csv"]))
    report = (run.output_directory / "report.html").read_text()
    assert "with blocks" in report
    assert not [text for text in ("MRN-77", "1961-04-12", "private remark", "unpublished target") if text in report]
