"""`tl.compare`: tests of what differs between conditions."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData

from exprmix._core.identifiers import get_gene_symbols
from exprmix._core.memory import require_memory
from exprmix._core.messages import InputError, capture_messages, format_names, log_note, log_warning, suppress_messages
from exprmix._core.threads import use_threads
from exprmix._core.validation import encode_groups, get_column
from exprmix.counts.opening import open_counts
from exprmix.counts.pooling import build_membership_matrix, pool_counts
from exprmix.counts.validation import name_invalid_counts
from exprmix.design.cells import SampleAssignment
from exprmix.differential.comparison import Comparison, Pseudobulk, compare_conditions
from exprmix.io import Counts, find_counts
from exprmix.io.features import get_gene_mask
from exprmix.io.positions import get_off_tissue_mask
from exprmix.storage.states import StoredStates

_MIN_SHARE_RATIO = 0.1  # of a cluster's smallest to its largest share of a condition's cells


@capture_messages()
def compare(
    adata: AnnData,
    condition_key: str,
    *,
    sample_key: str,
    block_key: str | None = None,
    reference: object = None,
    covariates: str | Sequence[str] = (),
    groupby: str | None = None,
    layer: str | None = None,
    key: str = "states",
    threads: int | None = None,
) -> Comparison:
    """Test what differs between conditions: the numbers of cells, their programmes, and their genes.

    The sample is the unit of every test, and `adata` is not changed. Fit the states with the samples as `batch_key`,
    so that a cell keeps its cluster whatever its condition.

    Parameters
    ----------
    adata
        Cells x genes, with the counts: in memory, backed, lazy or on Dask.
    condition_key, sample_key
        The columns of `obs` with each cell's condition and sample. A condition needs two samples or more.
    block_key
        The column that pairs samples, such as their donor.
    reference
        The condition that the others are compared with. By default the first category of an ordered column,
        or else the only condition that is named as a control. With neither, it is required.
    covariates
        Columns to allow for, each with one value in a sample. Numbers count as such, and anything else as categories.
    groupby
        The column of cell types. By default the clusters of `states`. Cells that have none are excluded.
    layer
        The layer with the counts, or "X" or "raw". By default it is detected.
    key
        The `key_added` of the fit.
    threads
        By default all cores.

    Returns
    -------
    A `Comparison`, with the tables `abundance`, `activity` and `expression`.
    """
    covariates = [covariates] if isinstance(covariates, str) else [*covariates]
    samples = SampleAssignment.from_obs(adata.obs, condition_key, sample_key, block_key, covariates, reference)
    levels = samples.design.condition_levels
    log_note(f"Comparing {', '.join(levels[1:])} with {levels[0]}, in {len(samples.sample_names)} samples.")
    stored = StoredStates(adata, key) if groupby is None or StoredStates.is_stored(adata, key) else None
    with suppress_messages():
        counts = find_counts(adata, layer or (stored.counts_layer if stored else None))
    with use_threads(threads), name_invalid_counts(adata.obs_names, counts.var.index):
        codes, names = samples.encode_cell_types(adata.obs, groupby) if groupby else _get_clusters(adata, key, samples)
        codes = np.where(get_off_tissue_mask(adata.obs), -1, codes)
        if ungrouped_count := np.count_nonzero(codes < 0):
            log_note(f"{ungrouped_count:,} cells are in no group, and take no part in the comparison.")
        return compare_conditions(samples.design, _build_pseudobulk(counts, stored, samples, codes, names))


def _get_clusters(adata: AnnData, key: str, samples: SampleAssignment) -> tuple[np.ndarray, list[str]]:
    """Return the codes and names of the fit's clusters, and warn of those that the conditions may have split."""
    stored = StoredStates(adata, key)
    if stored.clusters is None:
        raise InputError("Projected cells have no clusters. Name a column of cell types with groupby.")
    codes, names = encode_groups(adata.obs, str(stored.clusters.name))
    conditions = samples.design.encode_conditions()[samples.sample_indices]
    if stored.batch_key in adata.obs.columns:
        batches = pd.factorize(get_column(adata.obs, stored.batch_key, "obs"))[0]
        if pd.Series(conditions).groupby(batches).nunique().max() == 1:
            return codes, names
    shares = pd.crosstab(codes[codes >= 0], conditions[codes >= 0], normalize="columns")
    if len(specific := shares.index[shares.min(axis=1) < _MIN_SHARE_RATIO * shares.max(axis=1)]):
        log_warning(
            f"The clusters {format_names(np.array(names)[specific])} are nearly absent from some condition. The fit "
            "did not have the samples as batches, so a change in expression can look like a change in abundance. To "
            "keep a cell type in one cluster, fit with the samples as --batch (batch_key in Python)."
        )
    return codes, names


def _build_pseudobulk(
    counts: Counts, stored: StoredStates | None, samples: SampleAssignment, codes: np.ndarray, names: list[str]
) -> Pseudobulk:
    """Pool `counts` by sample and by group. `codes` are each cell's index in `names`, or -1."""
    with suppress_messages():
        mask, shape = get_gene_mask(counts.var), (len(names), len(samples.sample_names))
    pool_count, pool_indices = shape[0] * shape[1], np.where(codes < 0, -1, codes * shape[1] + samples.sample_indices)
    try:
        require_memory(12 * pool_count * len(counts.var), "Use fewer groups or genes.")
    except InputError as error:
        raise InputError(f"{shape[0]} groups in {shape[1]} samples cannot be compared: {error}") from None
    source = open_counts(counts.matrix).label_progress("Pooling samples")
    sums, scatter = pool_counts(source, np.flatnonzero(mask), pool_indices, shape)

    titles, explained = pd.Series(dtype=object), np.zeros((pool_count, 0))
    if stored and (summary := stored.record.summary) is not None:
        is_shared, depths = (summary["kind"] != "type").to_numpy(), stored.get_cell_column("_depth").to_numpy()
        titles = summary["title"][is_shared]
        explained = build_membership_matrix(pool_count, pool_indices) @ (stored.weights[:, is_shared] * depths[:, None])
    genes = pd.DataFrame({"gene": counts.var.index[mask], "symbol": get_gene_symbols(counts.var)[mask]}, dtype=object)
    genes = genes[["gene"]] if genes["gene"].equals(genes["symbol"]) else genes
    cell_counts = np.bincount(pool_indices[pool_indices >= 0], minlength=pool_count).reshape(shape)
    state_counts = explained.reshape(*shape, len(titles))
    return Pseudobulk(names, samples.sample_names, cell_counts, sums, scatter, genes, state_counts, titles)
