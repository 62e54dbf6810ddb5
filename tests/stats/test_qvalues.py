import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import false_discovery_control

from exprmix.stats.qvalues import compute_qvalues


@given(st.lists(st.floats(0, 1) | st.sampled_from([0.01, 1.0]), min_size=1, max_size=30))
def test_qvalues_match_scipy(pvalues):
    table = np.array([pvalues, pvalues[::-1]]).T
    np.testing.assert_allclose(
        compute_qvalues(table), false_discovery_control(table, axis=None).reshape(-1, 2), atol=1e-300
    )
