import anndata
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import least_squares

import exprmix as em
from exprmix.mapping.gene_effects import PLATFORM_VARIANCE, GeneEffectFit
from exprmix.mapping.unexplained import fit_unexplained

CELL_COUNTS = np.random.default_rng(0).multinomial(1000, np.random.default_rng(1).dirichlet([2] * 4, 12))


@pytest.fixture
def four_types(reference):
    return reference[reference.obs["type"] != "T memory"].copy()


def simulate_mixtures(tissue, cell_counts=CELL_COUNTS, shift=1.0):
    return tissue.mixtures(np.pad(cell_counts, [(0, 0), (0, 1)]), shift)


def run_deconvolve(mixtures, reference, **options):
    return em.tl.deconvolve(mixtures, reference, **{"labels_key": "type"} | options, copy=True)


def test_cell_and_rna_fractions_are_recovered(tissue, four_types):
    result, rna = run_deconvolve(simulate_mixtures(tissue), four_types), CELL_COUNTS * tissue.table.sum().to_numpy()[:4]
    assert [*result.obsm["fractions"].columns] == ["B", "Mono", "NK", "T naive"]
    np.testing.assert_allclose(result.obsm["fractions"], CELL_COUNTS / 1000, atol=0.025)
    np.testing.assert_allclose(result.obsm["rna_fractions"], rna / rna.sum(1, keepdims=True), atol=0.025)
    assert result.obs["fractions_unexplained"].max() < 0.05 and result.obs["fractions_platform_spread"].max() < 0.2


def test_intervals_widen_with_gene_effects_and_cover_the_truth(tissue, four_types):
    unshifted, shifted = (
        run_deconvolve(simulate_mixtures(tissue, shift=shift), four_types) for shift in (1, tissue.shift)
    )
    widths = [
        (fit.obsm["fractions_upper"] - fit.obsm["fractions_lower"]).mean(axis=None) for fit in (unshifted, shifted)
    ]
    assert widths[0] < 0.1 < widths[1] < 0.4
    assert np.abs(shifted.obsm["fractions"] - CELL_COUNTS / 1000).mean(axis=None) < 0.035
    assert shifted.obs["fractions_platform_spread"].mean() == pytest.approx(0.6, abs=0.1)
    for fit in (unshifted, shifted):
        is_inside = (fit.obsm["fractions_lower"] <= CELL_COUNTS / 1000) & (
            fit.obsm["fractions_upper"] >= CELL_COUNTS / 1000
        )
        assert is_inside.mean(axis=None) > 0.9


def test_result_is_independent_of_other_samples_and_of_tpm_scaling(tissue, four_types):
    mixtures = simulate_mixtures(tissue, shift=tissue.shift)
    together = run_deconvolve(mixtures, four_types).obsm["fractions"]
    np.testing.assert_allclose(
        run_deconvolve(mixtures[3].copy(), four_types).obsm["fractions"], together.iloc[[3]], atol=1e-4
    )
    counts = mixtures.X.toarray()
    tpm = anndata.AnnData(1e6 * counts / counts.sum(1, keepdims=True), var=mixtures.var[[]])
    for rows in (slice(None), slice(1)):
        np.testing.assert_allclose(
            run_deconvolve(tpm[rows].copy(), four_types).obsm["fractions"], together[rows], atol=0.005
        )


def test_gene_effect_fit_matches_least_squares_on_logs():
    rng = np.random.default_rng(0)
    profiles = rng.lognormal(0, 1.5, (3, 200))
    counts = np.array([[3e4, 1e4, 500]]) @ profiles * rng.lognormal(0, 0.25, 200)
    offset = 1 / PLATFORM_VARIANCE
    expected = least_squares(
        lambda x: np.log((counts[0] + offset) / (x @ profiles + offset)), [1e4] * 3, bounds=(0, np.inf)
    )
    np.testing.assert_allclose(GeneEffectFit.from_counts(counts, profiles).loadings[0], expected.x, atol=30)


def test_a_missing_type_is_unexplained(tissue, four_types):
    rna = CELL_COUNTS * tissue.table.sum().to_numpy()[:4]
    result = run_deconvolve(simulate_mixtures(tissue), four_types[four_types.obs["type"] != "B"])
    assert (result.obs["fractions_unexplained"] / (rna[:, 0] / rna.sum(1))).between(0.55, 1.05).all()
    errors = np.abs(result.obs["fractions_unexplained"] - rna[:, 0] / rna.sum(1))
    assert errors.mean() < 0.03 and errors.max() < 0.09


@pytest.mark.parametrize(
    ("labels", "share", "minimum"),
    [(["CAFs"], 0.08, 0.02), (["CAFs"], 0.25, 0.15), (["CD4 T", "CD8 T"], 0.5, 0.3), (["Mono"], 0.5, 0.3)],
    ids=str,
)
def test_partly_unknown_sample_is_detected_on_one_platform(shared, labels, share, minimum):
    blood, tumour = (anndata.read_h5ad(shared / f"data/tissues/{name}.h5ad") for name in ("pbmc3k", "wu_breast"))
    cells = anndata.concat([blood, tumour[tumour.obs["label"].str.startswith("CAFs")]])
    is_unknown = cells.obs["label"].str.contains("|".join(labels)).to_numpy()
    is_known, is_even = cells.obs_names.isin(blood.obs_names) & ~is_unknown, np.arange(cells.n_obs) % 2 == 0
    sums = np.vstack([np.asarray(cells.X[mask & ~is_even].sum(0), float) for mask in (is_known, is_unknown)])
    counts = np.round(1e6 * np.array([[1, 0], [1 - share, share]]) @ (sums / sums.sum(1, keepdims=True)))
    result = run_deconvolve(
        anndata.AnnData(counts, var=cells.var), cells[is_known & is_even].copy(), labels_key="label"
    )
    assert result.obs["fractions_unexplained"].iloc[0] < 0.01
    assert minimum < result.obs["fractions_unexplained"].iloc[1] < share


@pytest.mark.parametrize("n_genes", [1, 7, 500])
@pytest.mark.parametrize("spread", [0, 2], ids=["identical types", "distinct types"])
def test_empty_and_noise_free_samples_have_no_unexplained_share(n_genes, spread):
    profiles = np.random.default_rng(0).lognormal(0, spread, (3, n_genes))
    profiles /= profiles.sum(1, keepdims=True)
    loadings = np.array([[0, 0, 0], [1e6, 0, 0], [5e5, 3e5, 2e5]])
    with np.errstate(divide="raise", invalid="raise", over="raise"):
        fit = fit_unexplained(loadings @ profiles, profiles, loadings)
    np.testing.assert_allclose(fit.shares[1:], 0, atol=0.01)
    np.testing.assert_allclose(fit.loadings, loadings, atol=1e4)


def test_gene_effects_of_another_technology_are_not_unexplained(shared):
    cells = anndata.read_h5ad(shared / "data/studies/panc8.h5ad")
    cells = cells[cells.obs["label"].isin(["acinar", "alpha", "beta", "delta", "ductal", "gamma"])]
    for technology in cells.obs["batch"].unique():
        is_query = cells.obs["batch"] == technology
        sums = cells[is_query].to_df().groupby(cells.obs["label"][is_query], observed=True).sum()
        samples = anndata.AnnData(np.vstack([sums.sum(), sums.div(sums.sum(axis=1), axis=0).mean() * 1e6]).round())
        samples.var_names = cells.var_names
        result = run_deconvolve(samples, cells[~is_query].copy(), labels_key="label")
        assert result.obs["fractions_unexplained"].max() < 0.05, technology


def test_genes_that_differ_between_donors_get_less_weight(tissue, four_types):
    four_types.obs["donor"], counts = np.arange(four_types.n_obs) % 4, four_types.X.toarray()
    counts[np.ix_(four_types.obs["donor"] == 0, np.arange(30))] *= 10  # most of the B cells' markers, in one donor
    four_types.X = counts
    widths, errors = [], []
    for donor_key in (None, "donor"):
        result = run_deconvolve(simulate_mixtures(tissue), four_types, donor_key=donor_key)
        widths.append((result.obsm["fractions_upper"] - result.obsm["fractions_lower"])["B"].mean())
        exact = run_deconvolve(simulate_mixtures(tissue), tissue.table.iloc[:, :4], labels_key=None)
        errors.append(np.abs(result.obsm["rna_fractions"]["Mono"] - exact.obsm["rna_fractions"]["Mono"]).mean())
    assert widths[1] > widths[0] and errors[1] < errors[0]


def test_table_and_model_references_recover_the_fractions(tissue, four_types):
    em.tl.states(four_types, labels_key="type")
    for reference in (tissue.table.iloc[:, :4], tissue.table.iloc[::-1, :4].T, four_types):
        result = run_deconvolve(simulate_mixtures(tissue), reference, labels_key=None)
        np.testing.assert_allclose(result.obsm["fractions"], CELL_COUNTS / 1000, atol=0.03)
    with pytest.warns(em.ExprmixWarning, match="really those of RNA"):
        run_deconvolve(simulate_mixtures(tissue), tissue.table / tissue.table.sum() * 1e6, labels_key=None)


def test_gene_effects_of_spots_are_estimated_per_slide(tissue, four_types):
    cell_counts = np.random.default_rng(0).multinomial(5, np.random.default_rng(1).dirichlet([0.5] * 4, 200))
    cell_counts[0] = 0
    slides = {
        name: simulate_mixtures(tissue, cell_counts, tissue.shift**power) for name, power in (("a", 1), ("b", -1))
    }
    with pytest.warns(em.ExprmixWarning, match="2 mixtures have no counts"):
        result = run_deconvolve(anndata.concat(slides, label="slide", index_unique="-"), four_types, batch_key="slide")
    assert result.uns["fractions"]["spots"] and result.obsm["fractions"].iloc[0].isna().all()
    assert np.abs(result.obsm["fractions"] - np.tile(cell_counts, (2, 1)) / 5).mean(axis=None) < 0.03


@pytest.mark.parametrize("function", [em.tl.annotate, em.tl.deconvolve])
def test_invalid_input_raises_input_error(tissue, reference, function):
    query = tissue.cells([20] * 5) if function is em.tl.annotate else simulate_mixtures(tissue)
    renamed, logged = anndata.AnnData(query.to_df().add_prefix("other")), anndata.AnnData(np.log1p(query.to_df()))
    for invalid_query, invalid_reference, key, message in [
        (renamed, reference, "type", "too few of its genes"),
        (query[:, :10], reference, "type", "too few of its genes"),
        (query, reference[98:], "type", r"too few: B \(2\)"),
        (query, reference[:100], "type", "1 types"),
        (query, reference, "kind", "no column 'kind'"),
        (query, reference, None, "--labels"),
        (logged, reference, "type", "logged"),
        (query, anndata.AnnData(np.log1p(reference.to_df()), reference.obs), "type", "The reference.*logged"),
        (query, np.log2(1 + tissue.table * 100), None, "look logged"),
        (query, pd.DataFrame({"a": ["x"]}), None, "only numbers"),
    ]:
        with pytest.raises(em.InputError, match=message):
            function(invalid_query.copy(), invalid_reference, labels_key=key)


def test_single_logged_sample_raises_input_error(tissue, reference):
    sample = simulate_mixtures(tissue)[0].to_df()
    with pytest.raises(em.InputError, match="logged"):
        run_deconvolve(anndata.AnnData(np.log2(1 + sample / sample.to_numpy().sum() * 1e6)), reference)
