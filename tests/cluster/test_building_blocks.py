from collections import Counter
from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, stats
from scipy.spatial.distance import cdist
from sklearn.metrics.pairwise import nan_euclidean_distances
from sklearn.preprocessing import minmax_scale

import exprmix as em
from exprmix.cluster import annealing_kernels, kmeans_kernels

ROWS = np.random.default_rng(0).integers(100, size=(40, 7)).astype(float)
ROWS_WITH_NAN = np.where(np.random.default_rng(1).random(ROWS.shape) < 0.15, np.nan, ROWS)


@pytest.mark.parametrize("rows", [ROWS, ROWS_WITH_NAN])
def test_scaling_matches_scipy_and_scikit_learn(rows):
    np.testing.assert_allclose(em.zscore_rows(rows), stats.zscore(rows, axis=1, nan_policy="omit"), atol=1e-12)
    np.testing.assert_allclose(em.minmax_rows(rows), minmax_scale(rows, axis=1), atol=1e-12)


@pytest.mark.parametrize("scale", [em.zscore_rows, em.minmax_rows])
def test_scaling_keeps_labels_and_does_not_modify_its_input(scale):
    frame = pd.DataFrame(ROWS.copy()).rename(index=hex, columns=bin)
    pd.testing.assert_frame_equal(scale(frame), pd.DataFrame(scale(ROWS), frame.index, frame.columns))
    np.testing.assert_array_equal(frame, ROWS)


@pytest.mark.parametrize("scale", [em.zscore_rows, em.minmax_rows])
def test_flat_rows_become_zeros(scale):
    scaled = scale([[0, 0, 0], [5, 5, 5], [0.1, 0.3 - 0.2, 1 - 0.9], [1e-9, 2e-9, 3e-9]])
    assert not scaled[:3].any()
    np.testing.assert_allclose(scaled[3], scale([[1, 2, 3]])[0], atol=1e-12)


def test_distances_match_scipy_and_scikit_learn():
    np.testing.assert_allclose(em.dist_to_centroid(ROWS[0], ROWS), cdist(ROWS, ROWS[:1])[:, 0])
    np.testing.assert_allclose(
        em.dist_to_centroid(ROWS_WITH_NAN[0], ROWS_WITH_NAN), nan_euclidean_distances(ROWS_WITH_NAN)[0]
    )
    assert np.isnan(em.dist_to_centroid([1, np.nan], [[np.nan, 1]])).all()


def test_a_labelled_centroid_is_matched_by_name():
    frame = pd.DataFrame([[0, 4], [3, 0]], ["a", "b"], ["0h", "1h"])
    assert em.dist_to_centroid(pd.Series({"1h": 4, "0h": 0}), frame).to_dict() == {"a": 0, "b": 5}


@given(st.lists(st.integers(0, 3), min_size=1, max_size=40))
def test_energy_follows_its_definition(labels):
    distances, sizes = cdist(ROWS[: len(labels)], ROWS[: len(labels)]), Counter(labels)
    pairs = [(i, j) for i, j in permutations(range(len(labels)), 2) if labels[i] == labels[j]]
    assert em.energy(labels, distances, 5) == pytest.approx(sum(distances[pair] for pair in pairs) / 5)
    by_size = sum(distances[i, j] / sizes[labels[i]] for i, j in pairs)
    assert em.energy(labels, distances, 5, "mean") == pytest.approx(by_size / 5)


def test_proposals_are_uniform_over_genes_and_other_clusters():
    labels, rng = [0, 3, 1], np.random.default_rng(0)
    proposal_counts = Counter(em.propose_move(labels, 4, rng) for _ in range(1800))
    assert set(proposal_counts) == {
        (gene, new) for gene, current in enumerate(labels) for new in range(4) if new != current
    }
    assert stats.chisquare(list(proposal_counts.values())).pvalue > 0.001


def test_proposal_for_a_series_returns_the_gene_label():
    assert em.propose_move(pd.Series({"unassigned": -1, "CLN2": 0}), 2) == ("CLN2", 1)


def test_every_dtype_and_layout_gives_one_result_from_one_compilation():
    read_only = ROWS.copy()
    read_only.flags.writeable = False
    forms = [ROWS.astype(kind) for kind in (np.uint8, np.int32, np.int64, np.float32)]
    forms += [np.asfortranarray(ROWS), np.repeat(ROWS, 2, axis=1)[:, ::2], read_only, ROWS.tolist()]
    forms += [sparse.csc_matrix(ROWS), pd.DataFrame(ROWS), pd.DataFrame(ROWS).astype("Int64")]

    def compute_results(rows):
        textbook = em.anneal(rows, np.int32(3), temp=1, cool=np.float32(0.5), iterations=np.int16(99), seed=0)
        labels = em.kmeans(rows, 3, np.int32(50), 0)[0], em.anneal(rows, 3, seed=0).labels, textbook.labels
        return np.array([*labels, em.dist_to_centroid(ROWS[0].astype(int), rows)])

    for form in forms:
        np.testing.assert_array_equal(compute_results(form), compute_results(ROWS))
    em.anneal(ROWS_WITH_NAN, 3, seed=0)
    em.anneal(ROWS[:, :1], 1)
    em.propose_move(np.array([0, 1], np.int8), 2)
    kernels = [item for item in (vars(annealing_kernels) | vars(kmeans_kernels)).values() if hasattr(item, "py_func")]
    assert max(len(kernel.signatures) for kernel in kernels) == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: em.dist_to_centroid([1, 2], ROWS), "must have 7 values"),
        (lambda: em.zscore_rows([1, 2, 3]), "genes x columns"),
        (lambda: em.zscore_rows(pd.DataFrame({"gene": ["a"], "0h": [1]})), "table of numbers"),
        (lambda: em.minmax_rows(pd.DataFrame({"0h": [-np.inf]}, ["CLN2"])), "-inf for gene CLN2 in column 0h"),
        (lambda: em.energy([0, 2], np.eye(2), 2), "from 0 to K - 1"),
        (lambda: em.energy([0, 1], np.eye(3), 2), "square distance matrix"),
        (lambda: em.energy([0, 1], np.eye(2), 2, "median"), "objective"),
        (lambda: em.propose_move([0, 0], 1), "at least 2"),
        (lambda: em.kmeans([[np.nan]], 1), "Every value is missing"),
        (lambda: em.kmeans(ROWS, 2, seed="one"), "seed"),
    ],
)
def test_invalid_input_raises_input_error(call, message):
    with pytest.raises(em.InputError, match=message):
        call()
