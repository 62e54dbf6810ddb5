import os
from pathlib import Path

import matplotlib
import pytest
from hypothesis import settings
from matplotlib import pyplot

matplotlib.use("Agg")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


@pytest.fixture(scope="session")
def shared():
    """The directory of public data sets and sample files, which is not part of the repository."""
    if "EXPRMIX_DATA" not in os.environ:
        pytest.skip("EXPRMIX_DATA does not name the directory of public data")
    return Path(os.environ["EXPRMIX_DATA"])
