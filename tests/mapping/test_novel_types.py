"""A type that the reference lacks is unassigned in cells, and unexplained in bulk samples."""

import anndata
import numpy as np
import pandas as pd
import pytest

import exprmix as em
from exprmix.backends.parameters import simulate_counts

GENE_COUNT = 600
MARKERS = {
    "B": np.r_[0:40],
    "Mono": np.r_[40:100],
    "CD4 T": np.r_[100:110, 110:125],
    "CD8 T": np.r_[100:110, 125:150],
    "NK": np.r_[125:150, 40:45, 150:155],  # those of CD8 T without the ten of all T cells, and ten others
}
INDUCED_GENES = np.r_[160:190]
SHIFT = np.random.default_rng(1).lognormal(0, 0.5, GENE_COUNT)


def simulate_cells(sizes, factors=1.0, seed=0):
    """Return cells of the types in `sizes`, with each gene's mean multiplied by `factors`."""
    levels, rng = np.random.default_rng(0).lognormal(0, 0.8, GENE_COUNT), np.random.default_rng(seed)
    means = {name: np.where(np.arange(GENE_COUNT) < 200, 0.02, levels) for name in sizes}
    for name, mean in means.items():
        mean[MARKERS[name]] = 3 * levels[MARKERS[name]]
    labels = np.repeat([*sizes], [*sizes.values()])
    counts = simulate_counts(np.array([means[name] for name in labels]) * factors, np.full(GENE_COUNT, 5.0), rng)
    return anndata.AnnData(counts, pd.DataFrame({"label": labels}).rename(index=f"{seed}-{{}}".format))


def get_unassigned_shares(query, reference, **options):
    obs = em.tl.annotate(query, reference, labels_key="label", copy=True, **options).obs
    return obs["predicted_label"].isna().groupby(obs["label"], observed=True).mean()


def exclude_label(adata, label):
    return adata[adata.obs["label"] != label].copy()


@pytest.fixture(scope="module")
def blood():
    return simulate_cells(dict.fromkeys(MARKERS, 80))


@pytest.mark.parametrize("label", MARKERS)
def test_each_left_out_type_is_unassigned_despite_a_shift(blood, label):
    shares = get_unassigned_shares(simulate_cells(dict.fromkeys(MARKERS, 60), SHIFT, 1), exclude_label(blood, label))
    assert shares[label] > 0.9 and shares.drop(label).max() < 0.05


@pytest.mark.parametrize("sizes", [{"CD8 T": 25, "NK": 200, "B": 60}, {"CD8 T": 200, "NK": 12}])
def test_closer_group_keeps_label_regardless_of_size(blood, sizes):
    shares = get_unassigned_shares(simulate_cells(sizes, SHIFT, 1), exclude_label(blood, "NK"))
    assert shares["NK"] > 0.9 and shares.drop("NK").max() < 0.05


def test_treated_cells_are_not_novel(blood):
    induction, sizes = np.ones(GENE_COUNT), dict.fromkeys(MARKERS, 50)
    induction[INDUCED_GENES] = 150
    query = anndata.concat([simulate_cells(sizes, SHIFT, 1), simulate_cells(sizes, SHIFT * induction, 2)])
    shares = get_unassigned_shares(query, exclude_label(blood, "NK"))
    assert shares["NK"] > 0.9 and shares.drop("NK").max() < 0.05


@pytest.mark.filterwarnings("ignore:No shift")
@pytest.mark.parametrize("sizes", [{"CD8 T": 300}, {"NK": 8}, dict.fromkeys(MARKERS, 3)])
def test_small_queries_and_single_types_are_assigned(blood, sizes):
    assert get_unassigned_shares(simulate_cells(sizes, SHIFT, 1), blood).max() == 0


def pool_mixtures(shared_cells, novel_cells, novel_shares):
    """Return bulk samples in which `novel_shares` of the counts are from `novel_cells`."""
    genes = shared_cells.var_names.intersection(novel_cells.var_names)
    first, second = (np.asarray(cells[:, genes].X.sum(0), float).ravel() for cells in (shared_cells, novel_cells))
    shares = np.array(novel_shares)[:, None]
    counts = np.round(1e6 * ((1 - shares) * first / first.sum() + shares * second / second.sum()))
    return anndata.AnnData(counts, var=pd.DataFrame(index=genes))


@pytest.mark.parametrize("label", ["B", "Mono"])
def test_bulk_fractions_exclude_novel_type(blood, label):
    cells, expected = simulate_cells(dict.fromkeys(MARKERS, 200), seed=1), np.array([0, 0.5, 1])
    samples = pool_mixtures(exclude_label(cells, label), cells[cells.obs["label"] == label], expected)
    em.tl.deconvolve(samples, exclude_label(blood, label), labels_key="label")
    np.testing.assert_allclose(samples.obs["fractions_unexplained"], expected, atol=0.06)
    np.testing.assert_allclose(samples.obsm["fractions"], np.outer(1 - expected, [0.25] * 4), atol=0.03)
    np.testing.assert_allclose(samples.obsm["rna_fractions"].sum(axis=1), 1 - samples.obs["fractions_unexplained"])
    assert samples.obsm["fractions_upper"].iloc[2].max() < 0.06


def test_platform_shift_is_not_unexplained(blood):
    cells = simulate_cells(dict.fromkeys(MARKERS, 200), SHIFT, 1)
    samples = pool_mixtures(cells, cells[cells.obs["label"] == "B"], [0, 1])
    em.tl.deconvolve(samples, blood, labels_key="label")
    assert samples.obs["fractions_unexplained"].max() < 0.02


def read_halves(path):
    adata = anndata.read_h5ad(path)
    return adata[::2].copy(), adata[1::2].copy()


def test_nk_cells_of_pbmc3k_are_unassigned(shared):
    reference, query = read_halves(shared / "data/tissues/pbmc3k.h5ad")
    shares = get_unassigned_shares(query, exclude_label(reference, "NK"))
    assert (
        shares["NK"] > 0.8
        and np.average(shares.drop("NK"), weights=query.obs["label"].value_counts()[shares.index].drop("NK")) < 0.05
    )


@pytest.mark.parametrize("seed", range(2))
def test_b_cells_split_between_labels_are_novel_after_stimulation(shared, seed):
    """Resting and activated B cells are nearest to different labels, and must not explain each other's residuals."""
    adata = anndata.read_h5ad(shared / "data/counts/kang_ifnb.h5ad")
    is_control, is_b = adata.obs["batch"].str.lower().str.startswith("c"), adata.obs["label"].isin(["B", "B Activated"])
    reference, query = adata[is_control & ~is_b & (adata.obs["label"] != "Eryth")].copy(), adata[~is_control].copy()
    em.tl.annotate(query, reference, labels_key="label", rng=seed)
    em.tl.project(query, em.tl.states(reference, rng=seed, copy=True), rng=seed)
    is_b = is_b[~is_control]
    is_unassigned, is_flagged = query.obs["predicted_label"].isna(), query.obs["state_poor_fit"]
    assert is_unassigned[is_b].mean() > 0.9 and is_unassigned[~is_b].mean() < 0.05
    assert is_flagged[is_b].mean() > 0.9 and is_flagged[~is_b].mean() < 0.05


def test_left_out_types_of_panc8_are_unassigned_across_technologies(shared):
    adata, novel_rates, shared_rates = anndata.read_h5ad(shared / "data/studies/panc8.h5ad"), [], []
    for technology in ("celseq2", "smartseq2"):
        query, reference = adata[adata.obs["batch"] == technology], adata[adata.obs["batch"] != technology]
        for label in ("acinar", "alpha", "beta", "delta", "ductal"):
            shares = get_unassigned_shares(query, exclude_label(reference, label)).drop("endothelial", errors="ignore")
            novel_rates.append(shares.pop(label))
            shared_rates.append(np.average(shares, weights=query.obs["label"].value_counts()[shares.index]))
    assert np.mean(novel_rates) > 0.8 and np.mean(shared_rates) < 0.05


def test_fibroblasts_are_unexplained_by_blood_and_real_blood_is_not(shared):
    reference, query = read_halves(shared / "data/tissues/pbmc3k.h5ad")
    tumour = anndata.read_h5ad(shared / "data/tissues/wu_breast.h5ad")
    samples = pool_mixtures(query, tumour[tumour.obs["label"].str.startswith("CAFs")], [0, 0.5, 1])
    hoek = anndata.read_h5ad(shared / "data/mixtures/bulk_hoek_tpm.h5ad")
    for mixtures in (samples, hoek):
        em.tl.deconvolve(mixtures, reference, labels_key="label")
    np.testing.assert_allclose(samples.obs["fractions_unexplained"], [0, 0.5, 1], atol=0.07)
    assert samples.obsm["fractions"].iloc[2].max() < 0.05 and hoek.obs["fractions_unexplained"].max() < 0.05
