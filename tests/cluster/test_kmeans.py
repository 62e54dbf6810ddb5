from itertools import product

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans
from sklearn.datasets import make_blobs
from sklearn.metrics import adjusted_rand_score
from sklearn.metrics.pairwise import nan_euclidean_distances

import exprmix as em
from exprmix._core.threads import use_threads
from exprmix.cluster.kmeans import find_best_partition

seeds = st.integers(0, 2**31)


def compute_inertia(rows, labels):
    return np.nansum((rows - pd.DataFrame(rows).groupby(np.asarray(labels)).transform("mean").to_numpy()) ** 2)


@given(seeds, st.integers(40, 400), st.integers(1, 40), st.integers(1, 12))
def test_lloyd_gives_scikit_learns_partition_from_the_same_start(seed, n_genes, n_columns, k):
    rows = np.random.default_rng(seed).normal(size=(n_genes, n_columns))
    labels, centroids, _ = em.kmeans(rows, k, init=rows[:k], refine=False)
    reference = KMeans(k, init=rows[:k], n_init=1, tol=0).fit(rows)
    np.testing.assert_array_equal(labels, reference.labels_)
    np.testing.assert_allclose(centroids, reference.cluster_centers_, atol=1e-9)


@pytest.mark.parametrize("maxiter", [1, 2, 5])
def test_maxiter_counts_centroid_updates(maxiter):
    rows = np.random.default_rng(0).normal(size=(500, 5))
    centroids = em.kmeans(rows, 6, maxiter, init=rows[:6], refine=False)[1]
    reference = KMeans(6, init=rows[:6], n_init=1, tol=0, max_iter=maxiter).fit(rows)
    np.testing.assert_allclose(centroids, reference.cluster_centers_, atol=1e-9)


@given(seeds, st.integers(8, 200), st.integers(1, 20), st.integers(1, 8))
def test_centroids_are_means_and_labels_are_the_nearest_centroid(seed, n_genes, n_columns, k):
    rows = np.random.default_rng(seed).normal(size=(n_genes, n_columns))
    labels, centroids, distances = em.kmeans(rows, k, seed=seed)
    np.testing.assert_allclose(centroids, pd.DataFrame(rows).groupby(labels).mean(), atol=1e-12)
    np.testing.assert_allclose(distances, cdist(rows, centroids), atol=1e-12)
    np.testing.assert_array_equal(labels, distances.argmin(axis=1))


@pytest.mark.parametrize("seed", range(3))
def test_no_single_move_lowers_the_inertia(seed):
    rows = np.random.default_rng(seed).normal(size=(40, 4))
    labels = em.kmeans(rows, 4, seed=seed)[0]
    moved = (np.where(np.arange(40) == gene, cluster, labels) for gene, cluster in product(range(40), range(4)))
    assert min(compute_inertia(rows, other) for other in moved) >= compute_inertia(rows, labels) - 1e-10


@pytest.mark.parametrize("k", [5, 30])
def test_the_inertia_is_no_higher_than_scikit_learns(k):
    rows = make_blobs(1500, 8, centers=20, cluster_std=3, random_state=k)[0]
    reference = KMeans(k, n_init=10, random_state=0).fit(rows).inertia_
    assert compute_inertia(rows, em.kmeans(rows, k, seed=0)[0]) <= reference * 1.0001


def test_rare_clusters_are_recovered_despite_subsampled_seeding():
    rows, truth = make_blobs([6000, 6000, 6, 6], 10, cluster_std=0.2, random_state=0)
    assert adjusted_rand_score(truth, em.kmeans(rows, 4, seed=0)[0]) == 1


@pytest.mark.parametrize("refine", [False, True])
def test_an_empty_cluster_is_reseeded(refine):
    rows = np.random.default_rng(0).normal(size=(50, 2))
    assert set(em.kmeans(rows, 3, init=[[0, 0], [100, 100], [200, 200]], refine=refine)[0]) == {0, 1, 2}


def test_missing_values_are_ignored():
    rows, truth = make_blobs(300, 10, centers=4, center_box=(90, 110), random_state=0)
    rows[np.random.default_rng(0).random(rows.shape) < 0.2] = np.nan
    labels, centroids, distances = em.kmeans(rows, 4, seed=0)
    assert adjusted_rand_score(truth, labels) == 1
    np.testing.assert_allclose(centroids, pd.DataFrame(rows).groupby(labels).mean())
    np.testing.assert_allclose(distances, nan_euclidean_distances(rows, centroids), atol=1e-8)


@pytest.mark.parametrize(("factor", "offset"), [(1e-30, 0), (1e30, 0), (1, 1e7)])
def test_partition_is_invariant_to_scale_and_offset(factor, offset):
    rows, truth = make_blobs(200, 5, centers=4, random_state=0)
    assert adjusted_rand_score(truth, em.kmeans(rows * factor + offset, 4, seed=0)[0]) == 1


def test_labels_of_a_data_frame_are_kept():
    frame = pd.DataFrame(np.eye(4), list("abcd"), ["0h", "1h", "2h", "3h"])
    labels, centroids, distances = em.kmeans(frame, 2.0, seed=0.0)
    assert list(labels.index) == list(distances.index) == list("abcd")
    assert centroids.columns.equals(frame.columns)


def test_partition_is_independent_of_thread_count():
    rows = np.random.default_rng(0).normal(size=(4000, 12))
    partitions = []
    for threads in (1, 2):
        with use_threads(threads):
            partitions.append(find_best_partition(rows, 9, np.random.default_rng(1)))
    np.testing.assert_equal(*partitions)


def test_best_partition_accepts_fewer_distinct_points_than_clusters():
    rows = np.repeat(np.eye(3), 5, axis=0)
    labels, centroids = find_best_partition(rows, 6, np.random.default_rng(0))
    np.testing.assert_allclose(centroids[labels], rows, atol=1e-12)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"maxiter": 0}, "maxiter"), ({"n_init": 0}, "n_init"), ({"init": [[0, 0]]}, "init must"), ({"seed": -1}, "seed")],
)
def test_invalid_options_raise_input_error(options, message):
    with pytest.raises(em.InputError, match=message):
        em.kmeans(np.eye(5), 2, **options)
