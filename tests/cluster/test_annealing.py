from itertools import product

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import adjusted_rand_score
from sklearn.metrics.pairwise import nan_euclidean_distances as compute_distances

import exprmix as em
from exprmix.cluster.annealing import descend_to_local_minimum, split_and_merge_clusters
from exprmix.cluster.annealing_state import AnnealingState, MetropolisChain, PackedRows
from exprmix.cluster.kmeans import NormalizedPoints

both_objectives = pytest.mark.parametrize("objective", ["sum", "mean"])


def make_random_rows(n_genes, seed=0, missing=0.0):
    rng = np.random.default_rng(seed)
    rows = rng.random((n_genes, 6))
    rows[:, 1:][rng.random((n_genes, 5)) < missing] = np.nan
    return rows


def compute_energies(assignments, distances, k, objective):
    """Return the energy of each row of `assignments`, computed independently of the package."""
    members = (np.asarray(assignments)[:, None] == np.arange(k)[:, None]).astype(float)
    within = ((members @ distances) * members).sum(axis=2)
    return (within / np.maximum(members.sum(axis=2), 1) if objective == "mean" else within).mean(axis=1)


def simulate_clusters(seed):
    adata = em.simulate.time_courses((600, 200, 100, 50, 30, 20), noise=0.1, rng=seed)
    return em.minmax_rows(adata.X.T), adata.var["true_pattern"].cat.codes.to_numpy().astype(np.int64)


def build_state(rows, labels, k, objective):
    points = NormalizedPoints.from_rows(rows)
    return AnnealingState.from_labels(PackedRows.from_points(points), labels, k, objective == "mean"), points.unit / k


@both_objectives
@pytest.mark.parametrize(("n_genes", "missing"), [(37, 0), (37, 0.2), (1100, 0), (1100, 0.2)])
def test_running_energy_equals_recomputed_energy(objective, n_genes, missing):
    rows, rng = make_random_rows(n_genes, missing=missing), np.random.default_rng(0)
    state, unit = build_state(rows, rng.integers(4, size=n_genes), 4, objective)
    chain, distances = MetropolisChain(state, rng), compute_distances(rows)
    for temp in (100, 0.1, 0.001, 0):
        chain.run_iterations(3000, temp)
        recomputed = compute_energies([state.labels, chain.best_labels], distances, 4, objective)
        np.testing.assert_allclose(np.array([state.energy, chain.best_energy]) * unit, recomputed, rtol=1e-8)


@both_objectives
@pytest.mark.parametrize("schedule", [{}, {"iterations": 100_000}], ids=["automatic", "textbook"])
@pytest.mark.parametrize("seed", range(5))
def test_tiny_cases_reach_the_brute_force_optimum(objective, schedule, seed):
    rows = make_random_rows(9, seed)
    optimum = compute_energies(list(product(range(3), repeat=9)), compute_distances(rows), 3, objective).min()
    assert em.anneal(rows, 3, objective, seed=seed, **schedule).final_energy == pytest.approx(optimum)


@both_objectives
def test_fixed_temperature_samples_the_boltzmann_distribution(objective):
    rows, temp, n_visits = make_random_rows(4), 0.3, 30_000
    state, unit = build_state(rows, np.zeros(4, np.int64), 3, objective)
    chain, visit_counts = MetropolisChain(state, np.random.default_rng(0)), np.zeros((3,) * 4)
    for _ in range(n_visits):
        chain.run_iterations(200, temp / unit)
        visit_counts[tuple(state.labels)] += 1
    weights = np.exp(-compute_energies(list(product(range(3), repeat=4)), compute_distances(rows), 3, objective) / temp)
    expected = n_visits * weights / weights.sum()
    assert weights.max() > 5 * weights.min()
    assert (np.abs(visit_counts.ravel() - expected) < 4 * np.sqrt(expected) + 1).all()


@both_objectives
@given(seed=st.integers(0, 2**31), n_genes=st.integers(6, 60), k=st.integers(1, 6), missing=st.sampled_from([0, 0.2]))
def test_automatic_mode_ends_in_a_local_minimum_no_higher_than_kmeans(objective, seed, n_genes, k, missing):
    rows = make_random_rows(n_genes, seed, missing)
    result, distances = em.anneal(rows, k, objective, seed=seed), compute_distances(rows)
    moved = [
        np.where(np.arange(n_genes) == gene, new, result.labels) for gene, new in product(range(n_genes), range(k))
    ]
    start, final, *neighbours = compute_energies(
        [em.kmeans(rows, k, seed=seed)[0], result.labels, *moved], distances, k, objective
    )
    assert set(result.labels) == set(range(k))
    assert (result.start_energy, result.final_energy) == pytest.approx((start, final), abs=1e-7)
    assert final <= min(start, *neighbours) + 1e-7


@both_objectives
def test_large_table_ends_in_a_local_minimum(objective):
    rows = make_random_rows(2000)
    result, distances = em.anneal(rows, 7, objective, seed=0), compute_distances(rows)
    assert result.final_energy == pytest.approx(compute_energies([result.labels], distances, 7, objective)[0])
    assert build_state(rows, result.labels, 7, objective)[0].compute_energy_deltas().min() > -1e-7


@pytest.mark.parametrize("seed", range(3))
def test_unequal_clusters_are_recovered(seed):
    rows, truth = simulate_clusters(seed)
    assert adjusted_rand_score(truth, em.anneal(rows, 6, seed=seed).labels) >= 0.95


def test_split_and_merge_escapes_a_local_minimum():
    (rows, truth), rng = simulate_clusters(0), np.random.default_rng(0)
    initial_labels = np.where(truth == 5, 4, truth)
    initial_labels[np.flatnonzero(truth == 0)[::2]] = 5
    state = build_state(rows, initial_labels, 6, "mean")[0]
    descend_to_local_minimum(state, rng)
    assert adjusted_rand_score(truth, state.labels) < 0.7
    assert adjusted_rand_score(truth, split_and_merge_clusters(state, rng).labels) == 1


def test_textbook_mode_follows_its_schedule_and_returns_the_lowest_energy():
    rows = make_random_rows(30)
    result = em.anneal(rows, 3, temp=50, cool=0.999, iterations=800, seed=0)
    assert (result.mode, result.objective, result.schedule) == ("textbook", "sum", (50, 0.999, 800))
    np.testing.assert_allclose(result.trace_temperatures, 50 * 0.999 ** np.arange(801))
    assert result.trace[0] == result.start_energy
    assert result.final_energy == pytest.approx(result.trace.min())
    assert result.final_energy == pytest.approx(em.energy(result.labels, compute_distances(rows), 3))
    assert result.final_energy < result.trace[-1]


def test_at_temperature_zero_the_energy_never_rises():
    trace = em.anneal(make_random_rows(50), 3, temp=0, iterations=1000, seed=0).trace
    assert (np.diff(trace) < 1e-9).all()
    assert trace[-1] < trace[0]


def test_zero_iterations_return_the_initial_assignment():
    result = em.anneal(make_random_rows(50), 3, iterations=0, seed=0)
    assert result.final_energy == result.start_energy


@both_objectives
@pytest.mark.parametrize(
    "schedule",
    [
        {"temp": 20},
        {"cool": 0.9999},
        {"cool": 1},
        {"iterations": 50_000},
        {"temp": 20, "cool": 0.9999},
        {"temp": 20, "iterations": 50_000},
        {"cool": 0.9999, "iterations": 50_000},
    ],
    ids=str,
)
def test_missing_schedule_parameters_are_derived(objective, schedule):
    rows = make_random_rows(100)
    result = em.anneal(rows, 4, objective, seed=0, **schedule)
    assert schedule.items() <= result.schedule._asdict().items()
    assert result.final_energy < 1.02 * em.anneal(rows, 4, objective, seed=0).final_energy


def test_row_without_values_is_labelled_minus_one():
    frame = pd.DataFrame(make_random_rows(10), list("abcdefghij"))
    frame.loc["c"] = np.nan
    with pytest.warns(em.ExprmixWarning, match="label -1"):
        labels = em.anneal(frame, 2, seed=0).labels
    assert labels.index.equals(frame.index)
    assert list(labels.index[labels < 0]) == ["c"]


def test_genes_that_share_no_column_give_a_finite_energy():
    rows = make_random_rows(20)
    rows[:10, :3] = rows[10:, 3:] = np.nan
    assert np.isfinite(em.anneal(rows, 3, seed=0).trace).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *[({"cool": cool}, "cooling factor") for cool in (0, 1.01, -1, np.nan)],
        *[({"temp": temp}, "temperature") for temp in (-1, np.inf, "hot")],
        *[({"iterations": iterations}, "iterations") for iterations in (-1, 2.5)],
        *[({"k": k}, "K must be") for k in (0, 2.5, True, None)],
        ({"k": 11}, "more than the 10 genes"),
        ({"cool": 1 - 1e-12}, "would take"),
        ({"objective": "avg"}, "objective"),
    ],
)
def test_invalid_options_raise_input_error(options, message):
    with pytest.raises(em.InputError, match=message):
        em.anneal(make_random_rows(10), **{"k": 2, **options})


@both_objectives
@pytest.mark.parametrize("k", [4, 8, 16])
def test_on_yeast_automatic_mode_matches_a_long_textbook_run(shared, objective, k):
    rows = em.minmax_rows(em.read(shared / "data/timecourse/Spellman_Yeast_Cell_Cycle.tsv").X.T)
    median = np.median([em.anneal(rows, k, objective, seed=seed).final_energy for seed in range(3)])
    assert median <= 1.0002 * em.anneal(rows, k, objective, iterations=5_000_000, seed=0).final_energy
