from types import SimpleNamespace

import anndata
import numpy as np
import pandas as pd
import pytest

from exprmix.backends.parameters import simulate_counts

NAMES = ["B", "Mono", "NK", "T naive", "T memory"]


@pytest.fixture(scope="session")
def tissue():
    """Simulators of five types with distinct markers and depths, of which two are close. `shift` is a batch effect."""
    generator, n_genes = np.random.default_rng(0), 800
    levels = np.tile(generator.lognormal(0, 1, n_genes), (5, 1))
    levels[:, :160] = 0.03
    for index in range(4):
        levels[index, 40 * index : 40 * (index + 1)] = generator.lognormal(1, 0.5, 40)
    levels[4] = levels[3] * np.where(np.arange(n_genes) % 40 == 0, 2.5, 1)
    means = levels / levels.sum(1, keepdims=True) * np.array([800, 2400, 800, 1000, 1000])[:, None]
    genes = pd.DataFrame(index=[f"gene{number}" for number in range(n_genes)])

    def simulate_cells(sizes, shift=1.0, seed=1):
        rng, labels = np.random.default_rng(seed), np.repeat(np.arange(5), sizes)
        counts = simulate_counts(
            means[labels] * shift * rng.lognormal(0, 0.2, (len(labels), 1)), np.full(n_genes, 8.0), rng
        )
        return anndata.AnnData(
            counts, pd.DataFrame({"type": np.array(NAMES)[labels]}).rename("cell{}".format), genes.copy()
        )

    def simulate_mixtures(cell_counts, shift=1.0):
        counts = simulate_counts(
            np.array(cell_counts) @ means * shift, np.full(n_genes, 200.0), np.random.default_rng(2)
        )
        return anndata.AnnData(counts, var=genes.copy())

    table = pd.DataFrame(means.T, genes.index, NAMES)
    shift = generator.lognormal(0, 0.6, n_genes)
    return SimpleNamespace(cells=simulate_cells, mixtures=simulate_mixtures, table=table, shift=shift)


@pytest.fixture
def reference(tissue):
    return tissue.cells([100] * 5, seed=0)
