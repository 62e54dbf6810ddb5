"""The steps of the search, each on a small input with a known expected result."""

from dataclasses import replace
from unittest import mock

import anndata
import numpy as np
import pytest
from scipy import sparse

import exprmix as em
from exprmix.backends.parameters import ModelParameters
from exprmix.counts.in_memory import InMemoryCounts
from exprmix.counts.validation import validate_counts
from exprmix.model import cell_step
from exprmix.model.solver import StoppingRule
from exprmix.states import merging, search
from exprmix.states.initialization import add_residual_states
from exprmix.states.merging import Candidates, SplitHalfTest, find_duplicate_pair, split_genes
from exprmix.states.robustness import clip_outlier_counts, clip_shared_outliers
from exprmix.states.search import SearchConfig, find_states, fit_from_model, rank_fits

GENE_COUNT, DEPTH = 120, 1000
# Each of four types upregulates a different set of 20 genes.
PROFILES = np.where(np.arange(GENE_COUNT) // 20 == np.arange(4)[:, None], 10, 1) / 300


def simulate_counts(sizes, seed=0):
    return np.random.default_rng(seed).poisson(DEPTH * PROFILES[: len(sizes)].repeat(sizes, 0))


def make_cells(counts):
    return InMemoryCounts(validate_counts(sparse.csr_array(counts)))


def make_model(profiles):
    return ModelParameters(profiles, np.full(GENE_COUNT, 0.01), np.ones((1, GENE_COUNT)))


def simulate_split_test(shares, noise=0.1):
    """Return the test of two halves that measure `shares` with independent noise."""
    return SplitHalfTest(shares + np.random.default_rng(0).normal(0, noise, (2, *shares.shape)))


def test_split_genes_divides_the_markers_of_each_state_evenly():
    first, second = split_genes(PROFILES)
    assert sorted([*first, *second]) == list(range(GENE_COUNT))
    assert np.bincount(first // 20)[:4].tolist() == [10] * 4


@pytest.mark.parametrize("excess_count", [0, 1, 3])
def test_states_without_signal_are_unsupported(excess_count):
    shares = np.eye(3, 3 + excess_count).repeat([200, 100, 5], 0)
    assert simulate_split_test(shares).count_unsupported() == excess_count


def test_constrained_states_are_never_counted_as_unsupported():
    split_test = simulate_split_test(np.eye(5)[2:4].repeat(100, 0))
    assert (split_test.count_unsupported(), split_test.count_unsupported(2)) == (3, 1)


def test_every_third_cell_of_each_cluster_is_held_out():
    labels = np.random.default_rng(0).permutation(np.repeat([-1, 0, 1, 2], [10, 900, 30, 6]))
    is_held_out = search._select_held_out_cells(labels, np.random.default_rng(1))
    assert np.bincount(labels[is_held_out] + 1).tolist() == [0, 100, 10, 2]


def test_a_merge_removes_the_mixture_of_other_states_and_conserves_each_cells_depth():
    fitted, held_out = (make_cells(simulate_counts([100, 60, 6], seed)) for seed in (0, 1))
    model = make_model(np.vstack([PROFILES[:2].mean(0), PROFILES[:3]]))
    loadings = cell_step.solve_loadings(fitted, model)
    candidates = Candidates(model, loadings, SplitHalfTest.from_counts(held_out, model, loadings), np.arange(4))
    merged = candidates.remove_states(1, 0, only_unsupported=False)
    assert merged.ids.tolist() == [1, 2, 3]
    np.testing.assert_allclose(merged.loadings.sum(1), loadings.sum(1), rtol=1e-5)
    np.testing.assert_allclose(merged.model.profiles, PROFILES[:3], rtol=0.1)


def test_select_merge_prefers_removing_noise_to_diluting_a_rare_type():
    split_test = simulate_split_test(np.eye(3, 4).repeat([300, 200, 4], 0), noise=0.05)
    mixtures = np.array([[0, 0, 0, 1], [0, 0, 0, 1], [0.6, 0, 0, 0.4], [0.5, 0.5, 0, 0]])
    diluted = merging._select_merge(split_test, mixtures, np.array([2]))[2]
    assert diluted.count_unsupported() == 0  # the rare type's direction passes the test after either merge
    assert merging._select_merge(split_test, mixtures, np.array([2, 3]))[0] == 3


def test_a_minor_recipient_does_not_get_all_markers_of_the_removed_state():
    # The fit has left the large state 1 almost none of the markers of state 0. The rare state 2 has their baseline.
    profiles = np.vstack([PROFILES[0], np.where(np.arange(GENE_COUNT) < 20, 1e-7, 0.01), PROFILES[2]])
    loadings, distances = DEPTH * np.eye(3).repeat([100, 200, 6], 0), np.array([1e-3, 1, 1])
    mixtures = np.array([[0, 0.9, 0.1], [0.5, 0, 0.5], [0.5, 0.5, 0]])
    split_test = simulate_split_test(loadings / DEPTH)
    candidates = Candidates(make_model(profiles), loadings, split_test, np.arange(3), (mixtures, distances))
    with mock.patch.object(merging, "_find_nearest_mixture", return_value=(mixtures[0], distances[0])):
        merged = candidates.remove_states(1, 0, only_unsupported=False)
    assert merged.ids.tolist() == [1, 2]
    assert merged.model.profiles[1, 40:60].sum() > 0.75 * PROFILES[2, 40:60].sum()


def test_unexplained_cells_get_a_new_state():
    cells, model = make_cells(simulate_counts([100, 100, 6])), make_model(PROFILES[:2])
    extended, loadings = add_residual_states(cells, model, cell_step.solve_loadings(cells, model))
    assert loadings.argmax(1).tolist() == [0] * 100 + [1] * 100 + [2] * 6
    assert np.corrcoef(extended.profiles[2], PROFILES[2])[0, 1] > 0.98


def test_only_similar_states_of_opposite_batches_are_paired():
    profiles = np.vstack([PROFILES, 0.9 * PROFILES[1] + 0.1 * PROFILES[2]])
    shared, first_only, second_only = [1, 1], [1, 0], [0, 1]
    by_batch = np.array([shared, first_only, shared, shared, second_only])
    assert find_duplicate_pair(by_batch, profiles, 0.5) == (1, 4)
    assert find_duplicate_pair(by_batch, profiles, 0.5, n_constrained=2) is None
    assert find_duplicate_pair(np.array([first_only, shared, second_only, shared, shared]), profiles, 0.5) is None


@pytest.mark.parametrize(("state_count", "redundant_count"), [(None, 0), (3, 0), (5, 2)])
def test_the_search_finds_the_types_and_flags_the_excess(state_count, redundant_count):
    cells = make_cells(simulate_counts([150, 90, 12]))
    result = find_states(cells, SearchConfig(state_count, robust=True), np.random.default_rng(0))
    assert (len(result.redundant), result.redundant.sum()) == (3 + redundant_count, redundant_count)
    assert np.corrcoef(PROFILES[:3], result.solution.model.profiles)[:3, 3:].max(1).min() > 0.95


@pytest.fixture(scope="module")
def competing_fits():
    """Counts with a rare type and one outlier; a fit that has that type; and a fit that clips its markers."""
    counts = simulate_counts([150, 150])
    counts[:4, -3:], counts[-1, -20] = 200, 400
    cells, config = make_cells(counts), SearchConfig(3, np.full(GENE_COUNT, 0.01), robust=True)
    fits = []
    for third_profile in (counts[:4].sum(0) / counts[:4].sum(), PROFILES[:2].mean(0)):
        model = make_model(np.vstack([PROFILES[:2], third_profile]))
        fits.append(fit_from_model(cells, replace(config, stopping=StoppingRule(max_sweeps=1)), model))
    return cells, config, fits


def test_a_count_is_clipped_for_ranking_only_if_no_fit_explains_it(competing_fits):
    cells, _, (with_type, without_type) = competing_fits
    separate = clip_outlier_counts(cells, without_type.solution.model, without_type.solution.loadings).counts
    shared = clip_shared_outliers(cells, [without_type.solution, with_type.solution]).counts
    assert separate[:4, -3:].max() < 200 == shared[:4, -3:].min()
    assert shared[-1, -20] < 100


def test_restarts_are_ranked_by_their_models_and_not_by_their_traces(competing_fits):
    cells, config, (better, worse) = competing_fits
    worse = replace(worse, solution=replace(worse.solution, trace=better.solution.trace - 1))
    for fits in ([better, worse], [worse, better]):
        assert rank_fits(cells, config, fits)[0] is better


@pytest.mark.filterwarnings("ignore:The fit ran out of sweeps")
def test_the_pipeline_keeps_the_restart_with_the_better_model(competing_fits, monkeypatch):
    cells, _, (better, worse) = competing_fits
    fits = iter([replace(worse, solution=replace(worse.solution, trace=better.solution.trace - 1)), better])
    monkeypatch.setattr("exprmix.states.search.find_states", lambda *_: next(fits))
    adata = em.tl.states(anndata.AnnData(sparse.csr_matrix(cells.counts)), 3, n_restarts=2, copy=True)
    assert (adata.obs["state"] == "2").tolist() == [True] * 4 + [False] * 296
