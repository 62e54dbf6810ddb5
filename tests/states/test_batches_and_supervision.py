"""Batch factors, and states supervised by markers, labels or fixed profiles."""

import anndata
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import normalized_mutual_info_score

import exprmix as em


@pytest.fixture
def batched():
    return em.simulate.mixtures(1200, 300, 4, n_batches=2, batch_effect=0.8, concentration=0.05)


def test_batch_factors_are_centred_and_restore_the_weights(batched, error):
    with_factors = em.tl.states(batched, 4, batch_key="batch", copy=True)
    assert error(with_factors) < 0.02 < 0.1 < error(em.tl.states(batched, 4, copy=True))
    np.testing.assert_allclose(np.log(with_factors.varm["states_batch_factors"]).sum(1), 0, atol=1e-6)


def test_a_batch_specific_state_is_kept(batched, error):
    adata = batched[(batched.obs["batch"] == "0") | (batched.obsm["true_weights"][:, 0] < 0.05)].copy()
    em.tl.states(adata, 4, batch_key="batch")
    assert error(adata) < 0.025
    assert "in one batch only" in " ".join(adata.uns["states"]["notes"])


def test_distinct_states_of_opposite_batches_are_not_merged(batched, error):
    excluded_weight = np.where(batched.obs["batch"] == "0", *batched.obsm["true_weights"].T[:2])
    adata = em.tl.states(batched[excluded_weight < 0.05].copy(), 4, batch_key="batch", copy=True)
    assert error(adata) < 0.03


@pytest.fixture
def unevenly_batched():
    """The second batch changes state 0 more than the other states."""
    adata = em.simulate.mixtures(2000, 400, 5, depth=4000, concentration=0.02, n_batches=2)
    changed = (adata.obs["true_state"] == "0") & (adata.obs["batch"] == "1")
    counts, rng = adata.X.toarray().astype(int), np.random.default_rng(0)
    counts[changed] = rng.binomial(counts[changed], rng.uniform(0.25, 1, 400))
    adata.X = counts
    return adata


@pytest.mark.filterwarnings("ignore:Redundant")
@pytest.mark.parametrize("state_count", ["auto", 6])
def test_fixed_profiles_stay_fixed_when_other_states_are_merged(unevenly_batched, state_count):
    adata = unevenly_batched
    expected = pd.DataFrame(adata.varm["true_profiles"][:, 3:], adata.var_names, ["a", "b"])
    em.tl.states(adata, state_count, batch_key="batch", profiles=expected)
    assert "were joined" in " ".join(adata.uns["states"]["notes"])
    np.testing.assert_allclose(adata.varm["states"][:, -2:], expected, rtol=1e-5)
    np.testing.assert_allclose(np.log(adata.varm["states_batch_factors"]).sum(1), 0, atol=1e-6)
    assert is_recovered(adata, "a", 3) and is_recovered(adata, "b", 4)


@pytest.mark.filterwarnings("ignore:Redundant")
def test_batch_duplicates_are_merged(unevenly_batched):
    adata = unevenly_batched
    em.tl.states(adata, 6, batch_key="batch")
    assert "were joined" in " ".join(adata.uns["states"]["notes"])
    assert normalized_mutual_info_score(adata.obs["batch"], adata.obs["state"]) < 0.01
    np.testing.assert_allclose(np.log(adata.varm["states_batch_factors"]).sum(1), 0, atol=1e-6)


def test_confounded_batches_are_rejected_unless_forced(batched):
    batch_type_weight = np.where(batched.obs["batch"] == "0", *batched.obsm["true_weights"].reshape(-1, 2, 2).sum(2).T)
    with pytest.raises(em.InputError, match="cannot be told apart"):
        em.tl.states(batched[batch_type_weight > 0.98].copy(), 4, batch_key="batch")
    with pytest.warns(em.ExprmixWarning, match="share no state"):
        em.tl.states(batched[batch_type_weight > 0.98].copy(), 4, batch_key="batch", force_batches=True)


def test_tiny_missing_and_per_cell_batches_are_reported(cells, error):
    cells.obs["donor"] = ["alone"] + ["a"] * 150 + ["b"] * 149
    with pytest.warns(em.ExprmixWarning, match="get no factors: alone"):
        em.tl.states(cells, 3, batch_key="donor")
    assert error(cells) < 0.04
    cells.obs.loc["cell7", "donor"] = None
    with pytest.raises(em.InputError, match=r"no batch in obs\['donor'\]: cell7"):
        em.tl.states(cells, 3, batch_key="donor")
    cells.obs["barcode"] = cells.obs_names
    with pytest.raises(em.InputError, match="300 different values"):
        em.tl.states(cells, 3, batch_key="barcode")


def test_states_match_cell_lines_across_two_protocols(shared):
    adata = anndata.read_h5ad(shared / "data/counts/two_protocols.h5ad")
    em.tl.states(adata, 3, batch_key="batch", n_restarts=1)
    assert normalized_mutual_info_score(adata.obs["label"], adata.obs["state"]) >= 0.95


def is_recovered(adata, name, true_state):
    weights = adata.obsm["states"][:, adata.uns["states"]["names"].index(name)]
    return np.abs(weights - adata.obsm["true_weights"][:, true_state]).mean() < 0.05


def test_marker_lists_name_their_states(cells):
    marker_lists = {"B": [*cells.var_names[cells.var["marker_of"] == 2][:4], "CD79A"]}
    with pytest.warns(em.ExprmixWarning, match="left out: CD79A"):
        em.tl.states(cells, 3, markers=marker_lists)
    assert cells.uns["states"]["names"] == ["0", "1", "B"] and is_recovered(cells, "B", 2)
    with pytest.raises(em.InputError, match="None of the markers of 'NK'"):
        em.tl.states(cells, 3, markers={"NK": ["GNLY"]})


def test_labels_name_their_states(cells):
    pure = cells.obsm["true_weights"] > 0.97
    cells.obs["label"] = np.select([pure[:, 0], pure[:, 1]], ["T", "NK"], None)
    em.tl.states(cells, "auto", labels_key="label")
    assert (
        cells.uns["states"]["names"] == ["0", "NK", "T"]
        and is_recovered(cells, "T", 0)
        and is_recovered(cells, "NK", 1)
    )
    with pytest.raises(em.InputError, match="less than the 2 named"):
        em.tl.states(cells, 1, labels_key="label")


@pytest.mark.parametrize("n_fixed", [1, 3])
def test_fixed_profiles_stay_fixed(cells, n_fixed):
    expected = pd.DataFrame(cells.varm["true_profiles"], cells.var_names, ["a", "b", "c"]).iloc[:, :n_fixed]
    em.tl.states(cells, 3, profiles=1e4 * expected[::-1], mask_var=np.arange(200) < 170)
    np.testing.assert_allclose(cells.varm["states"][:, -n_fixed:], expected, rtol=1e-4)
    assert is_recovered(cells, "a", 0)


def test_many_batches_give_weights_and_intervals(error, matching):
    adata = em.simulate.mixtures(1500, 100, 4, depth=2000, n_batches=45)
    em.tl.states(adata, 4, batch_key="batch", intervals=True)
    assert adata.varm["states_batch_factors"].shape == (100, 45)
    assert error(adata) < 0.05
    truth = adata.obsm["true_weights"]
    order = matching(truth, adata.obsm["states"])
    lower, upper = adata.obsm["states_lower"][:, order], adata.obsm["states_upper"][:, order]
    assert ((lower <= truth) & (truth <= upper)).mean() > 0.8
