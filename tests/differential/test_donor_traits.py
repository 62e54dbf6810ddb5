"""The error rate of the whole list of genes, when donors differ and the conditions do not."""

import anndata
import numpy as np
import pandas as pd
import pytest

import exprmix as em
from exprmix.stats.moderated_tests import moderate_variances
from exprmix.stats.qvalues import select_significant

GENE_COUNT, TYPE_COUNT = 600, 2


def compare_donors(log_effects, rng):
    """Compare the two halves of the donors. `log_effects` is donors x genes, and applies to every cell type."""
    donor_count, gene_count = log_effects.shape
    obs = pd.MultiIndex.from_product(
        [range(TYPE_COUNT), range(donor_count), range(3)], names=["type", "donor", "cell"]
    ).to_frame(index=False)
    obs["is_case"] = obs["donor"] >= donor_count // 2
    log_means = rng.normal(4, 0.5, (TYPE_COUNT, 1, gene_count)) + log_effects
    log_means += rng.normal(0, 0.15, log_means.shape)
    adata = anndata.AnnData(rng.poisson(np.exp(log_means[obs["type"], obs["donor"]])), obs.rename(str))
    return em.tl.compare(adata, "is_case", sample_key="donor", groupby="type")


def switch_genes_in_cases(donors_per_arm, gene_count):
    log_effects = np.zeros((2 * donors_per_arm, GENE_COUNT))
    log_effects[donors_per_arm:, :gene_count] = -3
    return compare_donors(log_effects, np.random.default_rng(0))


@pytest.mark.parametrize("donors_per_arm", [2, 3])
def test_trait_confounded_with_small_arms_is_noted_and_not_called(donors_per_arm):
    result = switch_genes_in_cases(donors_per_arm, 12)
    assert result.expression["pvalue"].min() < 1e-10
    assert select_significant(result.expression).empty and select_significant(result.activity).empty
    assert result.notes[-1].startswith("No gene is called")


@pytest.mark.parametrize(("donors_per_arm", "gene_count"), [(2, 100), (3, 30), (4, 1)])
def test_changes_that_no_trait_explains_are_called(donors_per_arm, gene_count):
    called = select_significant(switch_genes_in_cases(donors_per_arm, gene_count).expression)["gene"].astype(int)
    assert np.count_nonzero(called < gene_count) == TYPE_COUNT * gene_count


def test_polymorphic_gene_confounded_with_arms_is_not_called():
    rng = np.random.default_rng(0)
    log_effects = np.zeros((8, 6000))
    log_effects[:, :60] = -3 * (rng.random((8, 60)) < 0.5)
    log_effects[:, 0] = -3 * (np.arange(8) >= 4)
    genes = compare_donors(log_effects, rng).expression
    assert genes.query("gene == '0'")["pvalue"].max() < 1e-6 and select_significant(genes).empty


def test_prior_degrees_of_freedom_depend_on_expression_level():
    rng, levels = np.random.default_rng(0), np.arange(6000.0)
    variances = np.where(levels < 4000, 1, 4 / rng.chisquare(4, 6000))
    moderated = moderate_variances(levels, variances * rng.chisquare(6, 6000), np.full(6000, 6.0), 1e-6)
    assert np.median(moderated.prior_freedom[:3500]) > 30
    assert np.median(moderated.prior_freedom[4500:]) == pytest.approx(4, abs=1)


@pytest.mark.parametrize("donors_per_arm", [2, 3, 4])
def test_permuted_real_donors_rarely_give_calls(shared, donors_per_arm):
    adata = anndata.read_h5ad(shared / "data/counts/kang_ifnb.h5ad")
    adata.obs = adata.obs.join(pd.read_csv(shared / "data/counts/kang_ifnb_samples.tsv", sep="\t", index_col=0))
    adata = adata[(adata.obs["condition"] == "CTRL") & adata.obs["label"].str.contains("Mono|CD4")].copy()
    rng, runs_with_calls = np.random.default_rng(0), 0
    for _ in range(10):
        donors = rng.permutation(sorted(set(adata.obs["donor"])))[: 2 * donors_per_arm]
        adata.obs["is_case"] = adata.obs["donor"].isin(donors[:donors_per_arm])
        result = em.tl.compare(adata[adata.obs["donor"].isin(donors)], "is_case", sample_key="donor", groupby="label")
        runs_with_calls += len(select_significant(result.expression)) > 0
    assert runs_with_calls <= 1
