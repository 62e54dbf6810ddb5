"""Reads a genes x samples table and its `Design` from an AnnData: of bulk samples, or by pooling single cells."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from anndata.abc import CSCDataset
from scipy import sparse

from exprmix._core.identifiers import match_names
from exprmix._core.messages import InputError, format_names, format_option, log_note, log_warning
from exprmix._core.validation import check_sparse_structure, get_column
from exprmix.counts.pooling import build_membership_matrix
from exprmix.design.columns import REPLICATE_KINDS, classify_column, classify_heading, is_nominal, read_time_column
from exprmix.design.samples import Design
from exprmix.design.sheets import (
    Names,
    Sheet,
    infer_design,
    is_sample_heading,
    join_sheet,
    list_names,
    load_obs,
    read_conditions,
    require_samples,
    select_columns,
)
from exprmix.design.tokens import TokenKind
from exprmix.io import find_counts
from exprmix.io.values.counts import CountsNotFoundError
from exprmix.io.values.sampling import validate_before_slicing

MAX_POINTS = 2000
_MAX_STAGES = 200
_MAX_UNBINNED_TIMES, _BIN_COUNT_RANGE = 50, (4, 20)
_MIN_POOL_CELLS = 10
_CHUNK_CELLS = 5000


def get_matrix(adata: AnnData, layer: str | None) -> Any:
    """Return `adata.layers[layer]`, or `adata.X` if `layer` is None."""
    if layer is None and adata.X is not None:
        return adata.X
    if layer is None or layer not in adata.layers:
        layers = format_names(name for name in adata.layers if name is not None) or "none"
        raise InputError(f"There is no {'X' if layer is None else f'layer {layer!r}'}. The layers are: {layers}.")
    return adata.layers[layer]


def iterate_cell_chunks(matrix: Any) -> Iterator[tuple[slice, Any]]:
    """Yield the row slice and the validated values of each chunk of `matrix`, which may be on disk or on Dask."""
    matrix = validate_before_slicing(matrix)
    if isinstance(matrix, CSCDataset):  # slicing rows would read all of it each time
        matrix = check_sparse_structure(matrix.to_memory())
    if sparse.issparse(matrix):
        matrix = matrix.tocsr()
    for start in range(0, matrix.shape[0], _CHUNK_CELLS):
        chunk = matrix[rows := slice(start, min(start + _CHUNK_CELLS, matrix.shape[0]))]
        yield rows, check_sparse_structure(chunk.compute() if hasattr(chunk, "compute") else chunk)


def read_samples(
    adata: AnnData,
    layer: str | None,
    columns: Names | None,
    samples: Sheet | None,
    time_key: str | None,
    condition_key: Names | None,
    block_key: str | None,
) -> tuple[pd.DataFrame, Design]:
    """Return the genes x samples table of the rows that `columns` and the sheet `samples` select, and their design."""
    indices = np.flatnonzero(select_columns(adata.obs_names, columns))
    obs = adata.obs.iloc[indices]
    if samples is not None:
        is_listed, obs = join_sheet(obs.index, samples)
        indices = indices[is_listed]
    hint = f"For single cells, name an ordered column of obs to pool them by, with {format_option('groupby')}."
    if len(indices) > MAX_POINTS:
        raise InputError(f"There are {len(indices):,} samples, and the limit is {MAX_POINTS:,}. {hint}")
    design = infer_design(obs, time_key, condition_key, samples is not None, block_key)
    if design.stages and len(set(design.times)) > _MAX_STAGES:
        raise InputError(f"The {len(indices):,} samples have no times. Give them in a sample sheet. {hint}")
    chunks = []
    for rows, chunk in iterate_cell_chunks(get_matrix(adata, layer)):
        selected = chunk[indices[(indices >= rows.start) & (indices < rows.stop)] - rows.start]
        chunks.append(selected.toarray() if sparse.issparse(selected) else selected)
    if samples is None:
        require_samples(obs, design)
    return pd.DataFrame(np.vstack(chunks).T, adata.var_names, obs.index), design


def pool_cells(
    adata: AnnData,
    groupby: str,
    condition_key: Names | None,
    block_key: str | None,
    layer: str | None,
    counts: bool | None,
) -> tuple[pd.DataFrame, Design, bool]:
    """Return a genes x pools table, the pools' design, and whether the table has summed counts (or else means).

    A point has one pool for each sample, since the cells of one sample are not independent replicates.
    """
    column, condition_keys = get_column(adata.obs, groupby, "obs"), list_names(condition_key or [])
    # Diffusion pseudotime is infinite for unreachable cells.
    indices = np.flatnonzero(column.notna() & ~column.isin([np.inf, -np.inf]))
    if not len(indices):
        raise InputError(f"{groupby!r} is missing or infinite for every cell.")
    if len(indices) < adata.n_obs:
        log_warning(f"{adata.n_obs - len(indices):,} cells have no {groupby!r}, or an infinite one, and are left out.")
    design, obs = read_time_column(_bin_times(column.iloc[indices])), adata.obs.iloc[indices]
    cells = pd.DataFrame({"condition": read_conditions(obs, condition_keys), "time": design.times})
    cells["stage"] = design.stages or cells["time"].map("{:g}".format)
    sample_key = block_key
    if block_key is None:
        obs = load_obs(obs)
        sample_key = _find_sample_key(obs.drop(columns=[groupby, *condition_keys]))
    samples = np.array(read_conditions(obs, [sample_key] if sample_key else []))
    # The labels of a column that the user did not name may identify patients, so they are replaced by numbers.
    cells["sample"] = samples if block_key else (np.unique(samples, return_inverse=True)[1] + 1).astype(str)
    cells = _drop_small_pools(cells)
    codes = cells.groupby(["condition", "time", "sample"]).ngroup().to_numpy()
    pools, sizes = cells.groupby(codes).first(), np.bincount(codes)
    if len(pools) > MAX_POINTS:
        raise InputError(f"{groupby!r} forms {len(pools):,} pools of cells, and the limit is {MAX_POINTS:,}. Bin it.")

    matrix, gene_indices, are_counts = _select_matrix(adata, layer, counts)
    pool_indices, pooled = np.full(adata.n_obs, -1), np.zeros((len(pools), matrix.shape[1]))
    pool_indices[indices[cells.index]] = codes
    weights = np.ones(len(pools)) if are_counts else 1 / sizes
    for rows, chunk in iterate_cell_chunks(matrix):
        pooled += sparse.diags_array(weights) @ build_membership_matrix(len(pools), pool_indices[rows]) @ chunk
    point_sizes = cells.groupby(["condition", "time"]).size()
    method = "summing their counts" if are_counts else "averaging their values as they are"
    log_note(
        f"Pooled {len(cells):,} cells into {len(point_sizes)} groups by {groupby!r}, of {point_sizes.min():,} to "
        f"{point_sizes.max():,} cells each, {method}."
    )
    if sample_key:
        log_note(f"The replicates are the {cells['sample'].nunique():,} samples in {sample_key!r}.")
    else:
        option = format_option("block_key")
        log_note(f"Each group is one sample. If a column of obs names samples, pass it with {option}.")
    labels = (pools["condition"] + " " + pools["stage"]).str.strip()
    if len(small := labels[labels.map(pd.Series(sizes).groupby(labels).sum()) < _MIN_POOL_CELLS].unique()):
        log_warning(f"These groups have under {_MIN_POOL_CELLS} cells, so they are noisy: {format_names(small)}.")
    names = labels + " (" + pools["sample"] + ")" if sample_key else labels
    table = pd.DataFrame(pooled.T[gene_indices], adata.var_names, names)
    if are_counts:  # a pool of a few cells may have no counts
        table, pools = table.loc[:, pooled.any(1)], pools[pooled.any(1)]
    are_certain = block_key or (sample_key and classify_column(obs[sample_key]) is not TokenKind.REPLICATE)
    design = design._replace(
        times=pools["time"].to_numpy(),
        conditions=[*pools["condition"]],
        stages=design.stages and [*pools["stage"]],
        blocks=[*pools["sample"]] if sample_key else None,
        blocks_are_certain=bool(are_certain),
    )
    return table, design, are_counts


def _bin_times(column: pd.Series) -> pd.Series:
    """Return `column`, with continuous values replaced by the medians of quantile bins."""
    if column.dtype.kind not in "iuf" or column.nunique() <= _MAX_UNBINNED_TIMES or is_nominal(column):
        return column
    bin_count = int(np.clip(np.sqrt(len(column)) / 3, *_BIN_COUNT_RANGE))  # more cells give more and larger bins
    medians = column.groupby(pd.qcut(column, bin_count, duplicates="drop"), observed=True).transform("median")
    log_note(f"{column.name!r} is continuous, so it is cut into {bin_count} equal bins, each placed at its median.")
    return medians.astype(float).round(6)


def _find_sample_key(obs: pd.DataFrame) -> str | None:
    """Return the column that names each cell's subject, or else its replicate, or else its sample."""
    sizes = {key: obs[key].nunique() for key in obs if obs[key].dtype.kind != "f" or not (obs[key] % 1).any()}
    # The finest column is first. One with almost as many labels as cells names the cells.
    keys = sorted((key for key in sizes if 1 < sizes[key] <= len(obs) / 2), key=lambda key: -sizes[key])
    kinds = {key: classify_column(obs[key]) for key in keys if classify_heading(key)}
    replicate_keys = (key for kind in REPLICATE_KINDS for key in kinds if kinds[key] is kind)
    return next(replicate_keys, None) or next(filter(is_sample_heading, keys), None)


def _drop_small_pools(cells: pd.DataFrame) -> pd.DataFrame:
    """Return `cells` without the pools of under `_MIN_POOL_CELLS` cells at points that also have a larger pool."""
    is_large = cells.groupby(["condition", "time", "sample"]).transform("size") >= _MIN_POOL_CELLS
    is_dropped = ~is_large & is_large.groupby([cells["condition"], cells["time"]]).transform("any")
    if count := is_dropped.sum():
        log_note(f"{count:,} cells are left out, since their sample has under {_MIN_POOL_CELLS} in their group.")
    return cells[~is_dropped]


def _select_matrix(adata: AnnData, layer: str | None, are_counts: bool | None) -> tuple[Any, np.ndarray, bool]:
    """Return the matrix to pool, its column index for each gene of `adata`, and whether it holds counts."""
    genes = np.arange(adata.n_vars)
    if are_counts is False:
        return get_matrix(adata, layer), genes, False
    try:
        counts = find_counts(adata, layer)
    except CountsNotFoundError:
        if are_counts:
            raise
        return get_matrix(adata, layer), genes, False
    if counts.source == "raw" and (genes := match_names(adata.var, counts.var, "genes")).min() < 0:
        raise InputError(
            f"The counts in .raw cannot be matched to the genes {format_names(adata.var_names[genes < 0], 3)}. "
            "Use adata.raw.to_adata()."
        )
    return counts.matrix, genes, True
