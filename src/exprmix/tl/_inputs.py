"""Validation of an AnnData's names and columns, and their conversion to the indices and codes of the model."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from os import PathLike

import numpy as np
import pandas as pd
from anndata import AnnData

from exprmix._core.identifiers import match_names
from exprmix._core.memory import require_memory
from exprmix._core.messages import (
    InputError,
    allow_duplicate_names,
    format_names,
    log_note,
    log_warning,
    suppress_messages,
)
from exprmix._core.threads import get_thread_count
from exprmix._core.validation import encode_complete_groups, encode_groups, get_column
from exprmix.backends import get_backend
from exprmix.counts.opening import open_counts
from exprmix.counts.sampling import scan_counts
from exprmix.counts.validation import name_invalid_counts
from exprmix.io import Counts, read_gene_sets
from exprmix.io.positions import get_off_tissue_mask
from exprmix.states.result import CellWeights, ClusterResult
from exprmix.states.search import MAX_STATES
from exprmix.states.supervision import Supervision

MarkerLists = Mapping[str, Iterable[str]] | str | PathLike[str]
_MAX_BATCHES = 1000


def encode_batches(adata: AnnData, batch_key: str | None) -> tuple[np.ndarray, list[str]]:
    """Return each cell's batch code and the batch names; zeros and no names without `batch_key`."""
    if not batch_key:
        return np.zeros(adata.n_obs, np.intp), []
    codes, names = encode_complete_groups(adata.obs, batch_key, "batch")
    if len(names) > min(_MAX_BATCHES, max(adata.n_obs // 2, 2)):
        raise InputError(
            f"obs[{batch_key!r}] has {len(names):,} different values among {adata.n_obs:,} cells. Name a column of "
            f"batches, such as donors, with at most {_MAX_BATCHES:,}."
        )
    return codes, names


def require_fit_memory(
    n_cells: int, n_genes: int, n_fitted_genes: int, n_states: int, n_batches: int, intervals: bool
) -> None:
    """Raise `InputError` if the results and working arrays would exceed the free memory. The counts are streamed."""
    cell_bytes = 4 * n_states * (9 if intervals else 5) + 100
    pending_chunk_count = 2 * get_thread_count() + 4
    fitted_gene_bytes = pending_chunk_count * (get_backend().estimate_bytes_per_gene(n_states) + 80 * n_batches)
    size = n_cells * cell_bytes + n_fitted_genes * fitted_gene_bytes + n_genes * 8 * (10 * n_states + 3 * n_batches)
    try:
        require_memory(size, "Lower K, leave out intervals, use fewer threads, or fit some cells and project the rest.")
    except InputError as error:
        raise InputError(f"This fit of {n_cells:,} cells with K = {n_states} cannot start: {error}") from None


def build_supervision(
    adata: AnnData,
    genes: pd.DataFrame,
    markers: MarkerLists | None,
    labels_key: str | None,
    profiles: pd.DataFrame | None,
) -> Supervision:
    """Return the named states of `markers`, `labels_key` and `profiles`, with genes as indices into `genes`."""
    labels, label_names = encode_groups(adata.obs, labels_key) if labels_key else (np.empty(0, np.intp), [])
    if labels_key and not label_names:
        raise InputError(f"No cell has a label in obs[{labels_key!r}]. Label some, and leave the others missing.")
    fixed = {} if profiles is None else _align_profiles(profiles, genes)
    supervision = Supervision(fixed, label_names, labels, {} if markers is None else _match_markers(markers, genes))
    if len(names := pd.Index(supervision.names)) > MAX_STATES:
        raise InputError(f"{len(names):,} states are named, and the limit is {MAX_STATES}. Name fewer.")
    if names.has_duplicates:
        duplicates = format_names(names[names.duplicated()])
        raise InputError(f"These states are described twice: {duplicates}. Describe each once.")
    return supervision


def _match_markers(markers: MarkerLists, genes: pd.DataFrame) -> dict[str, np.ndarray]:
    """Return the sorted indices in `genes` of each state's markers."""
    gene_sets = markers if isinstance(markers, Mapping) else read_gene_sets(markers)
    lists = {state: [names] if isinstance(names, str) else [*map(str, names)] for state, names in gene_sets.items()}
    all_names = list(dict.fromkeys(name for names in lists.values() for name in names))
    gene_indices, marker_indices = dict(zip(all_names, match_names(all_names, genes, "genes"), strict=True)), {}
    for state, names in lists.items():
        if not (matched := {gene_indices[name] for name in names} - {-1}):
            raise InputError(
                f"None of the markers of {state!r} is in the data: it lists {format_names(names, 4) or 'none'}, and "
                f"the data has {format_names(genes.index, 3)}. Use the same kind of names, or leave that list out."
            )
        if missing := [name for name in names if gene_indices[name] < 0]:
            log_warning(f"These markers of {state!r} are not in the data, and are left out: {format_names(missing)}.")
        marker_indices[str(state)] = np.array(sorted(matched))
    return marker_indices


def _align_profiles(profiles: pd.DataFrame, genes: pd.DataFrame) -> dict[str, np.ndarray]:
    """Return each state's level of each of `genes`, with NaN where `profiles` lacks the gene. It may be transposed."""
    if not isinstance(profiles, pd.DataFrame) or any(dtype.kind not in "iuf" for dtype in profiles.dtypes):
        raise InputError("profiles must be a DataFrame of numbers, with genes and states as its labels.")
    with suppress_messages():
        row_matches, column_matches = ((match_names(names, genes, "genes") >= 0).sum() for names in profiles.axes)
    profiles = profiles.T if column_matches > row_matches else profiles
    if not (np.isfinite(profiles) & (profiles >= 0)).all(axis=None):
        raise InputError("Fixed profiles must be finite and not negative: mean counts or shares, and not logs.")
    if profiles.columns.has_duplicates:
        raise InputError("Several fixed profiles have the same name. Give each its own.")
    is_matched = (indices := match_names(profiles.index, genes, "genes")) >= 0
    if 2 * is_matched.sum() < min(len(indices), len(genes)) or not len(indices):
        raise InputError(
            f"Only {is_matched.sum():,} genes of the fixed profiles are in the data. They have "
            f"{format_names(profiles.index, 3)}, and the data has {format_names(genes.index, 3)}. "
            "Use the same kind of names."
        )
    levels = np.full((profiles.shape[1], len(genes)), np.nan)
    levels[:, indices[is_matched]] = profiles.to_numpy(np.float64)[is_matched].T
    if n_missing := len(genes) - is_matched.sum():
        log_note(f"The fixed profiles lack {n_missing:,} of the genes, which therefore take no part in the weights.")
    return dict(zip(map(str, profiles.columns), levels, strict=True))


class TissueSubset:
    """The rows of `adata` that obs["in_tissue"] does not mark as off the tissue; all rows if it has no such column."""

    def __init__(self, adata: AnnData) -> None:
        self._adata, is_off_tissue = adata, get_off_tissue_mask(adata.obs)
        self.rows, self._excluded_rows = np.flatnonzero(~is_off_tissue), np.flatnonzero(is_off_tissue)
        if len(self._excluded_rows) and not len(self.rows):
            raise InputError("obs['in_tissue'] marks every spot as off the tissue. Correct or delete that column.")
        self.obs_names = adata.obs_names[self.rows]

    def select_obs(self, *names: str | None) -> AnnData:
        """Return an AnnData without genes that has these columns of `obs`, for `rows`. Empty `names` are skipped."""
        columns = {name: get_column(self._adata.obs, name, "obs").array[self.rows] for name in names if name}
        with allow_duplicate_names():
            return AnnData(obs=pd.DataFrame(columns, self.obs_names.rename(None)))

    def warn_of_excluded(self, marking: str = "marked as empty, with equal weights and no state or cluster") -> None:
        if count := len(self._excluded_rows):
            log_warning(
                f"{count:,} of the {self._adata.n_obs:,} spots are off the tissue by obs['in_tissue'], and are "
                f"excluded. They keep their rows, {marking}."
            )

    def expand_cells(self, cells: CellWeights, counts: Counts, gene_indices: np.ndarray) -> CellWeights:
        """Return `cells` with the excluded rows added as empty, with their total counts of `gene_indices`."""
        if not len(self._excluded_rows):
            return cells
        with name_invalid_counts(self._adata.obs_names[self._excluded_rows], counts.var.index):
            excluded = open_counts(counts.matrix, rows=self._excluded_rows).select_genes(gene_indices)
            totals = scan_counts(excluded, np.zeros(1, np.intp)).totals
        return CellWeights(
            weights=self.expand(cells.weights, 1 / cells.weights.shape[1]),
            expected_totals=self.expand(cells.expected_totals, 0),
            totals=self.expand(cells.totals, totals),
            dominant=self.expand(cells.dominant, -1),
            deviance=self.expand(cells.deviance, np.nan),
            poor_fit=self.expand(cells.poor_fit, False),
            is_empty=self.expand(cells.is_empty, True),
            intervals=cells.intervals and (self.expand(cells.intervals[0], 0), self.expand(cells.intervals[1], 1)),
        )

    def expand_clustering(self, result: ClusterResult) -> ClusterResult:
        """Return `result` with the excluded rows added at the origin, in no cluster."""
        return replace(result, embedding=self.expand(result.embedding, 0), clusters=self.expand(result.clusters, -1))

    def expand(self, values: np.ndarray, fill_value: object) -> np.ndarray:
        """Return `values`, which has a row for each of `rows`, with `fill_value` in the excluded rows."""
        if not len(self._excluded_rows):
            return values
        expanded = np.empty((self._adata.n_obs, *values.shape[1:]), values.dtype)
        expanded[self.rows], expanded[self._excluded_rows] = values, fill_value
        return expanded
