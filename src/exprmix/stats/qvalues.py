"""False discovery rates."""

import numpy as np
import pandas as pd

FDR_THRESHOLD = 0.05


def select_significant(tests: pd.DataFrame) -> pd.DataFrame:
    return tests[tests["qvalue"] <= FDR_THRESHOLD]


def compute_qvalues(pvalues: np.ndarray) -> np.ndarray:
    """Return Benjamini-Hochberg q-values over all of `pvalues`. Importing scipy.stats would slow every command."""
    qvalues, below_one = np.ones(pvalues.size), np.flatnonzero(pvalues < 1)
    order = below_one[np.argsort(pvalues.ravel()[below_one])][::-1]
    qvalues[order] = np.minimum.accumulate(pvalues.ravel()[order] * pvalues.size / np.arange(len(order), 0, -1))
    return np.minimum(qvalues, 1).reshape(pvalues.shape)
