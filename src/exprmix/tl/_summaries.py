"""`tl.denoised` and `tl.composition`: tables computed from stored states, without the counts."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from exprmix._core.memory import require_memory
from exprmix._core.messages import InputError, format_names
from exprmix._core.validation import encode_complete_groups
from exprmix.counts.pooling import build_membership_matrix
from exprmix.storage.states import StoredStates
from exprmix.tl._inputs import TissueSubset


def denoised(
    adata: AnnData, genes: Any = None, cells: Any = None, *, depth: float | None = None, key: str = "states"
) -> pd.DataFrame:
    """Return the expected counts, cells x genes, without batch factors.

    Parameters
    ----------
    adata
        Holds the result of `states` or `project`.
    genes, cells
        Names, indices or boolean masks; by default all.
    depth
        One total for all cells, such as 10,000. By default each cell's total count.
    key
        The `key_added` of the fit.

    Returns
    -------
    A table of cells x genes.

    Examples
    --------
    >>> import exprmix as em
    >>> adata = em.tl.states(em.simulate.mixtures(200, 100, 2), 2, copy=True)
    >>> em.tl.denoised(adata, ["gene1", "gene7"], depth=10_000).shape
    (200, 2)
    """
    stored = StoredStates(adata, key)
    profiles, weights = stored.profiles, stored.weights
    rows, columns = _resolve_indices(cells, adata.obs_names, "cells"), _resolve_indices(genes, adata.var_names, "genes")
    try:
        require_memory(4 * len(rows) * len(columns), "Choose some genes or cells.")
    except InputError as error:
        raise InputError(f"A table of {len(rows):,} cells x {len(columns):,} genes is too large: {error}") from None
    depths = stored.get_cell_column("_depth").to_numpy()[rows, None] if depth is None else depth
    means = (weights[rows] * depths).astype(np.float32) @ profiles[:, columns].astype(np.float32)
    return pd.DataFrame(means, adata.obs_names[rows], adata.var_names[columns], copy=False)


def _resolve_indices(selection: Any, names: pd.Index, noun: str) -> np.ndarray:
    """Return the indices into `names` of `selection`. A repeated name selects all of its occurrences."""
    if selection is None or isinstance(selection, slice):
        return np.arange(len(names))[selection or slice(None)]
    if (requested := np.atleast_1d(selection)).dtype.kind in "biu":
        try:
            return np.arange(len(names))[requested]
        except IndexError as error:
            raise InputError(f"`{noun}` is not a valid selection of the {len(names):,} {noun}: {error}.") from None
    indices, missing = names.get_indexer_non_unique(pd.Index(requested, dtype=object))
    if len(missing):
        raise InputError(f"These {noun} are not in the data: {format_names(requested[missing])}.")
    return indices


def composition(adata: AnnData, sample_key: str, *, key: str = "states") -> pd.DataFrame:
    """Return each sample's mean weights, samples x states. Cells without a dominant state are not counted.

    Parameters
    ----------
    adata
        Holds the result of `states` or `project`.
    sample_key
        The column of `obs` that names each cell's sample.
    key
        The `key_added` of the fit.

    Returns
    -------
    A table whose rows sum to 1.
    """
    stored = StoredStates(adata, key)
    tissue = TissueSubset(adata)
    weights, dominant = stored.weights[tissue.rows], stored.dominant[tissue.rows]
    codes, samples = encode_complete_groups(tissue.select_obs(sample_key).obs, sample_key, "sample")
    sums = build_membership_matrix(len(samples), np.where(dominant >= 0, codes, -1)) @ weights
    table = pd.DataFrame(sums, pd.Index(samples, name=sample_key), stored.names)
    return table.div(table.sum(axis=1), axis=0)
