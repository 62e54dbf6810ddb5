"""Opens a reference in any form, validates it against the query, and restricts it to their shared genes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from os import PathLike

import numpy as np
import pandas as pd
from anndata import AnnData

from exprmix._core.identifiers import get_gene_symbols, match_names
from exprmix._core.messages import (
    InputError,
    add_captured_messages,
    allow_duplicate_names,
    capture_messages,
    format_names,
    format_option,
    log_note,
    log_warning,
    suppress_messages,
)
from exprmix._core.validation import encode_complete_groups, encode_groups
from exprmix.counts.opening import open_counts
from exprmix.counts.validation import name_invalid_counts
from exprmix.io import Counts, find_counts, read
from exprmix.io.errors import prefix_errors
from exprmix.io.features import get_gene_mask
from exprmix.io.values.counts import require_linear_signature
from exprmix.mapping.reference import MAX_TYPES, MIN_TYPE_CELLS, Reference
from exprmix.storage.model_file import is_fitted_file, read_model
from exprmix.storage.states import StoredStates

type AnyReference = AnnData | pd.DataFrame | str | PathLike[str]
_MIN_SHARED_GENES, _MIN_GENES_PER_TYPE, _MIN_OVERLAP = 20, 3, 0.25


@dataclass(frozen=True)
class ReferenceSource:
    """A validated reference whose profiles are not yet computed."""

    names: list[str]
    n_cells: np.ndarray | None  # of each type, for a reference of labelled cells
    columns: np.ndarray  # the query's indices of the shared genes
    symbols: pd.Index  # of those genes
    build_reference: Callable[[int, np.random.Generator], Reference]  # given the total number of states
    is_table: bool = False


def open_reference(
    reference: AnyReference,
    query: Counts,
    labels_key: str | None,
    donor_key: str | None,
    layer: str | None,
) -> ReferenceSource:
    """Return `reference` as labelled cells if `labels_key` is given, else as a fitted model or a table of types."""
    if isinstance(reference, pd.DataFrame):
        reference = _convert_table(reference, query.var)
    elif not isinstance(reference, AnnData):
        is_model = labels_key is None and is_fitted_file(reference)
        reference = read_model(reference, "states") if is_model else read(reference, lazy="auto")
    is_fitted = StoredStates.is_stored(reference, "states")
    has_counts = reference.isbacked or reference.X is not None or len(reference.layers) or reference.raw is not None
    with prefix_errors("The reference"):
        if labels_key and (has_counts or not is_fitted):
            return _open_cells(reference, query, labels_key, donor_key, layer)
        if donor_key or layer:
            raise InputError("donors and layers belong to labelled cells. Name the labels' column, or leave them out.")
        return _open_model(reference, query, labels_key) if is_fitted else _open_table(reference, query)


def _open_cells(
    adata: AnnData, query: Counts, labels_key: str, donor_key: str | None, layer: str | None
) -> ReferenceSource:
    labels, names = encode_groups(adata.obs, labels_key)
    sizes = np.bincount(labels[labels >= 0], minlength=len(names))
    _require_types(names)
    if small_types := [f"{name} ({size})" for name, size in zip(names, sizes, strict=True) if size < MIN_TYPE_CELLS]:
        raise InputError(
            f"a label needs at least {MIN_TYPE_CELLS} cells, and these have too few: "
            f"{format_names(small_types, 30)}. Merge each with a similar label, or leave those cells' labels empty."
        )
    if unlabelled_count := np.count_nonzero(labels < 0):
        log_note(f"{unlabelled_count:,} cells of the reference have no label, and are ignored.")
    donors = encode_complete_groups(adata.obs, donor_key, "donor")[0] if donor_key else None
    with capture_messages() as messages:
        counts = find_counts(adata, layer)
    add_captured_messages(f"The reference: {message}" for message in messages)
    gene_indices, columns = _match_genes(counts.var, query, len(names))

    def build(n_states: int, rng: np.random.Generator) -> Reference:
        with prefix_errors("The reference"), name_invalid_counts(adata.obs_names, counts.var.index):
            return Reference.from_cells(
                open_counts(counts.matrix).select_genes(gene_indices), labels, donors, n_states, rng
            )

    return ReferenceSource(names, sizes, columns, get_gene_symbols(query.var)[columns], build)


def _open_model(adata: AnnData, query: Counts, labels_key: str | None) -> ReferenceSource:
    stored = StoredStates(StoredStates(adata).to_model(labels_key if adata.n_obs else None))
    if stored.record.exemplars is None:
        log_warning("The model stores no cells, so each state is a type, and all types have equal RNA content.")
    (exemplars, names), model = stored.exemplars, stored.named_states.states.model
    _require_types(names)
    expressed = np.flatnonzero(model.profiles.any(0))
    gene_indices, columns = _match_genes(stored.named_states.genes.iloc[expressed], query, len(names))
    build = partial(Reference.from_model, model.select_genes(expressed[gene_indices]), exemplars)
    return ReferenceSource(names, None, columns, get_gene_symbols(query.var)[columns], build)


def _convert_table(table: pd.DataFrame, genes: pd.DataFrame) -> AnnData:
    """Return `table` as types x genes, taking the axis that matches more of `genes` as the genes."""
    if any(dtype.kind not in "iuf" for dtype in table.dtypes):
        raise InputError("A reference table must hold only numbers, with genes and types as its labels.")
    with suppress_messages():
        row_matches, column_matches = ((match_names(names, genes, "genes") >= 0).sum() for names in table.axes)
    with allow_duplicate_names():
        return AnnData(
            (table if column_matches > row_matches else table.T).astype(float).rename(index=str, columns=str)
        )


def _open_table(adata: AnnData, query: Counts) -> ReferenceSource:
    names = [*map(str, adata.obs_names)]
    if len(adata.obs.columns) or adata.n_obs > MAX_TYPES:
        raise InputError(
            f"it seems to hold cells. Name the column of their labels with --labels (labels_key= in Python): "
            f"{format_names(adata.obs.columns, 30) or 'there is none, so add them with --reference-info'}."
        )
    _require_types(names)
    if len(set(names)) < len(names):
        raise InputError("several of its types have the same name. Rename them, or average them.")
    levels = adata.to_df().to_numpy(float)
    if not (np.isfinite(levels) & (levels >= 0)).all():
        raise InputError("its values are missing or negative, as logs may be. Give each type's mean counts or TPM.")
    gene_indices, columns = _match_genes(adata.var, query, len(names))
    require_linear_signature(levels[:, gene_indices], query, columns)
    if np.ptp(totals := levels.sum(1)) < 0.01 * totals.mean():
        log_warning("Every type of the table has the same total, so the fractions of cells are really those of RNA.")
    if len(empty_types := np.array(names)[~levels[:, gene_indices].any(1)]):
        raise InputError(f"these types express none of the shared genes: {format_names(empty_types)}. Leave them out.")
    return ReferenceSource(
        names,
        None,
        columns,
        get_gene_symbols(query.var)[columns],
        lambda *_: Reference.from_table(levels[:, gene_indices]),
        True,
    )


def _require_types(names: list[str]) -> None:
    if not 2 <= len(names) <= MAX_TYPES:
        raise InputError(
            f"it has {len(names):,} types ({format_names(names, 3)}), and must have from 2 to {MAX_TYPES}."
        )


def _match_genes(reference_var: pd.DataFrame, query: Counts, n_types: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the shared genes in `reference_var`, and in `query`."""
    genes = np.flatnonzero(get_gene_mask(query.var))
    positions = match_names(reference_var, query.var.iloc[genes], "genes")
    gene_indices = np.flatnonzero(positions >= 0)
    min_shared = max(
        _MIN_SHARED_GENES, _MIN_GENES_PER_TYPE * n_types, _MIN_OVERLAP * min(len(reference_var), len(genes), 2000)
    )
    if len(gene_indices) < min_shared:
        raise InputError(
            f"too few of its genes are in the data: {len(gene_indices):,} are shared, and {min_shared:,.0f} are "
            f"needed. It has {format_names(reference_var.index, 3)}, and the data has "
            f"{format_names(query.var.index, 3)}. Use the same kind of gene names; for a table, check its orientation "
            f"with {format_option('genes_in', 'rows')}."
        )
    log_note(f"Using the {len(gene_indices):,} genes that both have, of {len(reference_var):,} in the reference.")
    return gene_indices, genes[positions[gene_indices]]
