from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

import exprmix as em
from exprmix.cli import main
from exprmix.counts import sampling


@pytest.fixture
def cells():
    return em.simulate.mixtures(300, 200, 3, depth=1000)


@pytest.fixture(scope="session")
def _fitted():
    adata = em.simulate.mixtures(600, 300, 4, depth=1500)
    em.tl.states(adata, 4)
    return adata


@pytest.fixture
def fitted(_fitted):
    return _fitted.copy()


@pytest.fixture(scope="session")
def matching():
    """A function that returns, for each true state, the index of the fitted one."""
    return lambda truth, weights: linear_sum_assignment(cdist(truth.T, weights.T, "cityblock"))[1]


@pytest.fixture(scope="session")
def error(matching):
    def compute_weight_error(adata, weights=None):
        truth, weights = adata.obsm["true_weights"], adata.obsm["states"] if weights is None else weights
        return np.abs(weights[:, matching(truth, weights)] - truth).mean()

    return compute_weight_error


@pytest.fixture
def small_training_set(monkeypatch):
    """Limit the training data to 1,000 cells, so that small inputs are refined by passes over all cells."""
    monkeypatch.setattr(sampling, "_SAMPLE_CELLS", (1000, 1000))


@pytest.fixture
def command(tmp_path):
    def run_command(*arguments, output="out", fails=False):
        result = CliRunner().invoke(main, [*map(str, arguments), "-o", str(tmp_path / output)], catch_exceptions=False)
        assert bool(result.exit_code) == fails, result.output
        return SimpleNamespace(
            output_directory=tmp_path / output, output=result.output, stdout=result.stdout, stderr=result.stderr
        )

    return run_command
