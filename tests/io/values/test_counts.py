import anndata
import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from scipy import sparse

import exprmix as em
from exprmix._core.messages import ExprmixWarning, InputError
from exprmix.io import find_counts
from exprmix.io.values.kinds import is_logged_signature
from exprmix.io.values.sampling import sample_matrix_rows

pytestmark = pytest.mark.filterwarnings("ignore:Writing zarr")


def normalize_depth(counts, total):
    return counts / np.maximum(counts.sum(axis=1, keepdims=True), 1) * total


def sample_noise(counts):
    return np.random.default_rng(1).uniform(size=counts.shape)


def simulate_bulk(counts):
    rng = np.random.default_rng(2)
    return rng.poisson(np.outer(rng.uniform(1, 3, 12), counts.sum(axis=0) * 20) * rng.gamma(20, 0.05, (12, 60)))


def simulate_droplets():
    rng = np.random.default_rng(4)
    return rng.poisson(np.outer(rng.lognormal(0, 0.5, 60), rng.lognormal(-1, 1.6, 3000)))


def simulate_types(depth, genes, spread=0.5):
    rng = np.random.default_rng(6)
    profiles = normalize_depth(rng.lognormal(0, 1.2, genes) * rng.lognormal(0, 1, (6, genes)), 1)
    means = profiles[np.arange(120) % 6] * depth * rng.lognormal(0, spread, (120, 1))
    return rng.poisson(means * rng.gamma(5, 0.2, means.shape))


def simulate_genome():
    rng = np.random.default_rng(5)
    return rng.poisson(np.outer(rng.uniform(1, 3, 8), rng.lognormal(4, 3, 3000)) * rng.gamma(20, 0.05, (8, 3000)))


def downsample_genome(total):
    return np.random.default_rng(3).multinomial(total, normalize_depth(simulate_genome(), 1))


def standardize_genes(values):
    return (values - values.mean(axis=0)) / (values.std(axis=0) + 1e-9)


TRANSFORMED = {
    "log1p": np.log1p,
    "log2": lambda x: np.log2(x + 1),
    "log2, one decimal": lambda x: np.log2(x + 1).round(1),
    "log-normalised": lambda x: np.log1p(normalize_depth(x, 1e4)),
    "log-normalised, some genes": lambda x: np.log1p(normalize_depth(x, 200))[:, :40],
    "log-normalised, rounded": lambda x: np.log2(normalize_depth(x, 1e4) + 1).round(2)[:, :40],
    "log of corrected counts": lambda x: np.log1p(normalize_depth(x * (0.7 + 0.3 * sample_noise(x)), 1e4))[:, :40],
    "bulk log CPM": lambda x: np.log2(normalize_depth(simulate_bulk(x), 1e6) + 0.5)[:, :40],
    "log-normalised, whole": lambda x: np.log1p(normalize_depth(x, 1e4)).round(),
    "log2 of shallow counts, whole": lambda x: np.log2(simulate_types(800, 2000, 1) + 1).round(),
    "log1p, whole": lambda x: np.log1p(x).round(),
    "log2, whole": lambda x: np.log2(x + 1).round(),
    "log10, whole": lambda x: np.log10(simulate_droplets() + 1).round(),
    "log1p of a panel, whole": lambda x: np.log1p(simulate_types(200, 300)).round(),
    "bulk log CPM, whole": lambda x: np.log2(normalize_depth(simulate_genome(), 1e6) + 1).round(),
    "z-scores": lambda x: standardize_genes(np.log1p(x)),
    "square roots": np.sqrt,
}
NORMALISED = {
    "CPM": lambda x: normalize_depth(x, 1e6),
    "CPM, rounded": lambda x: normalize_depth(x, 1e6).round(),
    "CP10k, rounded": lambda x: normalize_depth(simulate_droplets(), 1e4).round(),
    "CP10k, rounded, some genes": lambda x: normalize_depth(simulate_droplets(), 1e4).round()[:, :500],
    "CP10k of deep cells, rounded": lambda x: normalize_depth(simulate_types(30_000, 12_000, 0.3), 1e4).round(),
    "median depth, rounded": lambda x: normalize_depth(
        simulate_droplets(), np.median(simulate_droplets().sum(axis=1))
    ).round(),
    "bulk TPM, rounded": lambda x: normalize_depth(simulate_genome() / np.linspace(0.5, 7, 3000), 1e6).round(),
    "bulk CPM, rounded, some genes": lambda x: normalize_depth(simulate_genome(), 1e6).round()[:, :2000],
    "median depth, some genes": lambda x: normalize_depth(x, 90)[:, :40],
}
AMBIGUOUS = {
    "FPKM": lambda x: normalize_depth(x, 1e6) / np.linspace(0.5, 7, x.shape[1]),
    "scaled without centring": lambda x: x / x.std(axis=0),
}
COUNTS = {
    "whole": lambda x: x,
    "zeros and ones": lambda x: x > 0,
    "downsampled to one depth": lambda x: np.random.default_rng(3).multinomial(50, normalize_depth(x, 1)),
    "droplets": lambda x: simulate_droplets(),
    "very shallow": lambda x: simulate_types(150, 2000, 0.3),
    "all near 10,000": lambda x: simulate_types(10_000, 12_000, 0.06),
    "synthetic": lambda x: (
        6 * (np.add.outer(range(120), range(200)) % 2) + np.random.default_rng(7).integers(3, size=(120, 200))
    ),
    "planted markers": lambda x: (
        np.random.default_rng(7).poisson(1, x.shape) + 5 * np.eye(4)[np.arange(120) % 4].repeat(15, 1)
    ),
    "a pseudocount": lambda x: np.random.default_rng(7).poisson(3, x.shape) + 1,
    "a genome": lambda x: simulate_genome(),
    "three samples": lambda x: simulate_genome()[:3],
    "downsampled to a million": lambda x: downsample_genome(10**6),
    "downsampled to 10,000": lambda x: downsample_genome(10**4),
    "downsampled and filtered": lambda x: (y := downsample_genome(10**6))[:, (y > 0).sum(axis=0) >= 3],
    "thinned to a million": lambda x: np.random.default_rng(3).binomial(
        simulate_genome(), 1e6 / simulate_genome().sum(axis=1)[:, None]
    ),
    "times ten": lambda x: x * 10,
    "halved": lambda x: x * 0.5,
    "ambient RNA removed": lambda x: x * (0.6 + 0.4 * sample_noise(x)),
    "soup subtracted": lambda x: np.maximum(x - 0.05 * np.outer(x.sum(axis=1), x.sum(axis=0)) / x.sum(), 0),
    "shared reads": lambda x: x + 0.5 * (sample_noise(x) < 0.1),
    "shallow and fractional": lambda x: np.minimum(x, 9) * (0.8 + 0.4 * sample_noise(x)),
    "bulk": simulate_bulk,
    "bulk estimates": lambda x: simulate_bulk(x) * (0.9 + 0.1 * sample_noise(simulate_bulk(x))),
}


@pytest.mark.filterwarnings("ignore:Using the fractional counts")
@pytest.mark.parametrize("name", COUNTS)
def test_counts_are_accepted(counts, name):
    adata = AnnData(COUNTS[name](counts).astype(np.float32))
    assert find_counts(adata, None).source == "X"


@pytest.mark.parametrize("layer", [None, "X"])
@pytest.mark.parametrize("name", TRANSFORMED)
def test_logged_or_scaled_values_are_refused_even_when_named(counts, name, layer):
    with pytest.raises(InputError, match=r"X look (logged|scaled).*--layer"):
        find_counts(AnnData(TRANSFORMED[name](counts).astype(np.float32)), layer)


@pytest.mark.parametrize("name", NORMALISED)
def test_normalised_values_are_used_only_when_named(counts, name):
    adata = AnnData(NORMALISED[name](counts).astype(np.float32))
    with pytest.raises(InputError, match="normalised for depth"):
        find_counts(adata, None)
    with pytest.warns(ExprmixWarning, match="normalised for depth"):
        assert find_counts(adata, "X").source == "X"


@pytest.mark.parametrize("name", AMBIGUOUS)
def test_ambiguous_fractions_warn_and_counts_layer_has_priority(counts, name):
    adata = AnnData(AMBIGUOUS[name](counts).astype(np.float32))
    with pytest.warns(ExprmixWarning, match="not FPKM, TPM, scaled or logged"):
        assert find_counts(adata, None).source == "X"
    adata.layers["counts"] = counts
    with pytest.warns(ExprmixWarning, match="layers/counts are used"):
        assert find_counts(adata, None).source == "layers/counts"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["whole", "zeros and ones", "shared reads", "bulk"])
def test_mostly_integer_counts_raise_no_warning(counts, name):
    assert find_counts(AnnData(COUNTS[name](counts).astype(np.float32)), None).source == "X"


@pytest.mark.filterwarnings("ignore:Using the fractional counts")
def test_real_counts_are_distinguished_from_their_transforms(shared):
    for path in sorted((shared / "data/counts").glob("*.h5ad")):
        adata = em.read(path)
        assert find_counts(adata, None).source == "X"
        values = adata.X[:200].toarray()
        benchmark_mask = adata.var["benchmark"].to_numpy()
        assert find_counts(AnnData(COUNTS["ambient RNA removed"](values[:, benchmark_mask])), None).source == "X"
        for total in (1e4, np.median(values.sum(axis=1))):
            with pytest.raises(InputError, match="logged"):
                find_counts(
                    AnnData(np.log1p(normalize_depth(values, total)[:, benchmark_mask]).astype(np.float32)), None
                )


def test_real_counts_pass_and_their_rounded_cpm_does_not(shared):
    for path in [*(shared / "data/tissues").glob("*.h5ad"), *(shared / "data/timecourse").glob("*_counts.*")]:
        values = em.read(path).X[:100]
        values = values.toarray() if sparse.issparse(values) else values
        assert find_counts(AnnData(values), None).source == "X", path
        with pytest.raises(InputError, match="normalised for depth"):
            find_counts(AnnData(normalize_depth(values, 1e6).round()), None)


@pytest.mark.parametrize(
    "name", ["counts/five_lines", "counts/two_protocols", "tissues/mca_bladder", "tissues/wu_breast"]
)
def test_real_counts_are_distinguished_from_rounded_cp10k_and_logs(shared, name):
    values = sample_matrix_rows(em.read(shared / f"data/{name}.h5ad").X).toarray()
    thinned = np.random.default_rng(0).binomial(values.astype(int), 15 / values.max())
    assert find_counts(AnnData(thinned), None).source == "X"
    for cause, rounded in {
        "normalised": normalize_depth(values, 1e4).round(),
        "logged": np.log2(values + 1).round(),
    }.items():
        with pytest.raises(InputError, match=f"X look {cause}"):
            find_counts(AnnData(rounded), None)


def test_counts_are_found_in_a_layer_or_in_raw(counts):
    adata = AnnData(np.log1p(counts[:, :40]), layers={"smooth": counts[:, :40] + sample_noise(counts)[:, :40]})
    with pytest.raises(InputError, match="only when named: smooth"):
        find_counts(adata, None)
    adata.raw = AnnData(sparse.csr_matrix(counts))
    with pytest.warns(ExprmixWarning, match="logged, so the counts in raw"):
        result = find_counts(adata, None)
    assert (result.source, len(result.var), result.matrix.sum()) == ("raw", 60, counts.sum())
    adata.layers["spliced"], adata.layers["counts"] = counts[:, :40] // 2, counts[:, :40]
    with pytest.warns(ExprmixWarning, match="layers/counts"):
        assert find_counts(adata, None).matrix is adata.layers["counts"]
    assert find_counts(adata, "spliced").source == "layers/spliced"
    with pytest.raises(InputError, match=r"no layer 'count'.*spliced"):
        find_counts(adata, "count")


def test_several_layers_of_counts_are_listed(counts):
    with pytest.raises(InputError, match=r"--layer.*before, after"):
        find_counts(AnnData(np.log1p(counts), layers={"before": counts, "after": counts // 2}), None)


def make_h5ad_store(convert, opener):
    def store_values(values, directory):
        AnnData(convert(values)).write_h5ad(directory / "a.h5ad")
        return opener(directory / "a.h5ad")

    return store_values


def store_in_zarr(values, directory):
    AnnData(sparse.csr_matrix(values)).write_zarr(directory / "a.zarr")
    return em.read(directory / "a.zarr", lazy=True)


def make_dask_store(chunks):
    def store_values(values, _):
        return AnnData(pytest.importorskip("dask.array").from_array(values, chunks).map_blocks(sparse.csr_matrix))

    return store_values


STORES = {
    "Fortran": lambda values, _: AnnData(np.asfortranarray(values)),
    "CSC": lambda values, _: AnnData(sparse.csc_array(values)),
    "view": lambda values, _: AnnData(sparse.csr_matrix(np.vstack([values, values])))[: len(values)],
    "backed": make_h5ad_store(sparse.csr_matrix, lambda path: anndata.read_h5ad(path, backed="r")),
    "lazy CSC": make_h5ad_store(sparse.csc_matrix, lambda path: em.read(path, lazy=True)),
    "lazy dense": make_h5ad_store(np.asarray, lambda path: em.read(path, lazy=True)),
    "zarr": store_in_zarr,
    "Dask": make_dask_store((500, -1)),
    "Dask by genes": make_dask_store((-1, 25)),
}


@pytest.mark.parametrize("store", STORES)
@pytest.mark.parametrize("value", [-1, np.nan, np.inf])
def test_first_invalid_value_is_reported_in_any_store(tmp_path, counts, store, value):
    values = np.tile(counts, (20, 1)).astype(float)
    values[-1, 3] = values[150, 7] = value  # the earlier one lies between the sampled ranges
    with pytest.raises(InputError, match="cell '150' and gene '7'"):
        find_counts(STORES[store](values, tmp_path), None)


@pytest.mark.parametrize("store", STORES)
def test_logs_are_detected_in_any_store(tmp_path, counts, store):
    with pytest.raises(InputError, match="logged"):
        find_counts(STORES[store](np.log1p(normalize_depth(np.tile(counts, (20, 1)), 1e4)), tmp_path), None)


@pytest.mark.parametrize(("chunks", "max_count"), [((20, 60), 40), ((1200, 30), 4), ((2400, 6), 2)])
def test_few_dask_chunks_are_computed_and_none_twice(counts, chunks, max_count):
    computed = []

    def record_chunk(chunk, block_id):
        computed.append(block_id)
        return chunk

    matrix = pytest.importorskip("dask.array").from_array(np.tile(counts, (20, 1)), chunks)
    find_counts(AnnData(matrix.map_blocks(record_chunk, meta=counts[:0, :0])), None)
    assert 0 < len(computed) == len(set(computed)) <= max_count


@pytest.mark.parametrize("store", ["backed", "lazy dense", "zarr", "Dask"])
def test_only_a_subset_of_an_out_of_core_matrix_is_read(tmp_path, counts, store, monkeypatch):
    adata, cells_read = STORES[store](np.tile(counts, (200, 1)).astype(np.float32), tmp_path), []
    matrix_type, get_item = type(adata.X), type(adata.X).__getitem__

    def count_rows(matrix, index):
        chunk = get_item(matrix, index)
        cells_read.append(chunk.shape[0] * (matrix.shape == adata.shape))
        return chunk

    monkeypatch.setattr(matrix_type, "__getitem__", count_rows)
    assert type(find_counts(adata, None).matrix) is matrix_type
    assert 0 < sum(cells_read) < adata.n_obs / 10


def test_input_matrix_is_not_modified():
    parts = np.array([2.0, 0, 1, 3]), np.array([2, 1, 2, 0]), np.array([0, 3, 4])
    matrix = sparse.csr_matrix(tuple(part.copy() for part in parts))
    find_counts(AnnData(matrix), None)
    for after, before in zip((matrix.data, matrix.indices, matrix.indptr), parts, strict=True):
        np.testing.assert_array_equal(after, before)


def average_by_type(values):
    return values.reshape(-1, 6, values.shape[1]).mean(axis=0)


@pytest.mark.parametrize("store", ["CSC", "lazy CSC", "Dask by genes"])
def test_mean_logs_are_distinguished_from_equally_small_mean_counts(tmp_path, store):
    counts = simulate_types(80, 200)
    matrix, columns = STORES[store](counts, tmp_path).X, np.arange(200)[::-1]
    for values in (np.log1p(counts), np.log2(counts + 1), np.log1p(normalize_depth(counts, 1e4))):
        assert is_logged_signature(average_by_type(values)[:, columns], matrix, columns)
    means = average_by_type(counts)[:, columns]
    assert 1 < means.max() < 32
    assert not is_logged_signature(means, matrix, columns)
    assert not is_logged_signature(means[:2], matrix, columns)


@pytest.mark.parametrize("job", [em.tl.annotate, em.tl.deconvolve])
def test_signature_of_mean_logs_is_rejected(job):
    counts = simulate_types(1000, 6000)
    adata = AnnData(counts, var=pd.DataFrame(index=[f"gene{number}" for number in range(6000)]))
    table = pd.DataFrame(average_by_type(np.log1p(counts)).T, adata.var_names, list("ABCDEF"))
    with pytest.raises(InputError, match="means of logged values"):
        job(adata, table)


def test_fixed_profiles_of_mean_logs_are_refused():
    counts = simulate_types(1000, 600)
    adata = AnnData(counts, var=pd.DataFrame(index=[f"gene{number}" for number in range(600)]))
    table = pd.DataFrame(average_by_type(np.log1p(counts)).T, adata.var_names, list("ABCDEF"))
    with pytest.raises(InputError, match="means of logged values"):
        em.tl.states(adata, profiles=table[10:])
