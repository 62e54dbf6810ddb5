"""The data of the interactive charts in a report of states: the cell map, dot plots and the gene search."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from natsort import index_natsorted

from exprmix._core.identifiers import get_gene_symbols, match_names
from exprmix._core.messages import suppress_messages
from exprmix._core.validation import encode_groups, get_column
from exprmix.cluster.graph import find_nearest_neighbors
from exprmix.counts.opening import open_counts
from exprmix.counts.pooling import average_by_group
from exprmix.counts.sampling import sample_by_group, scan_counts
from exprmix.io import find_counts
from exprmix.io.positions import get_coordinates, get_off_tissue_mask
from exprmix.pl._style import get_palette
from exprmix.report.page import quantize_rows, select_searchable_genes
from exprmix.storage.states import StoredStates

MAX_EMBEDDED_CELLS = 2000  # about a second of t-SNE on one thread; OpenMP threads would stall on a busy machine
_PERPLEXITY, _EXAGGERATION_ITERATIONS, _ITERATIONS = 20, 60, 160
_MIN_TSNE_CELLS = 10
_MAX_SAMPLED_CELLS = 6000
_MIN_CELLS_PER_CLUSTER = 15  # so that rare clusters appear on the map
_MAX_CATEGORIES, _MARKERS_PER_STATE = 100, 8


def build_explorer_data(adata: AnnData, view_columns: list[str]) -> dict[str, Any] | None:
    """Return the page's data, or None if no cell has counts. Of `obs`, it has only the grouping and `view_columns`."""
    stored = StoredStates(adata)
    if not (has_weights := stored.dominant >= 0).any():
        return None
    grouping = "state" if stored.clusters is None else "state_cluster"
    codes, group_names = encode_groups(adata.obs, grouping)
    stratified = sample_by_group(codes, _MIN_CELLS_PER_CLUSTER)[: MAX_EMBEDDED_CELLS // 2]
    cells = pd.unique(np.append(stratified, sample_by_group(has_weights - 1, _MAX_SAMPLED_CELLS)))
    points = adata.obsm["X_states"][cells] if "X_states" in adata.obsm else np.sqrt(stored.weights[cells])
    layouts = {"Expression (t-SNE)": quantize_rows(_compute_tsne(np.asarray(points[:MAX_EMBEDDED_CELLS])).T)}
    if (coordinates := get_coordinates(adata)) is not None:
        layouts["Tissue"] = quantize_rows(coordinates[cells].T * [[1], [-1]])
        if len(off_tissue := sample_by_group(get_off_tissue_mask(adata.obs) - 1, _MAX_SAMPLED_CELLS)):
            layouts["Tissue"]["offTissue"] = quantize_rows(coordinates[off_tissue].T * [[1], [-1]])

    names = list(dict.fromkeys([grouping, *view_columns]))
    columns = [column for name in names if (column := _encode_annotation(adata, name, cells))]
    genes, search_index = select_searchable_genes(adata.var, stored.profiles.max(0), len(stored.names))
    markers = stored.find_distinctive_genes(_MARKERS_PER_STATE)
    marker_genes = pd.unique(np.concatenate(markers))
    marker_rows = [pd.Index(marker_genes).get_indexer(indices).tolist() for indices in markers]
    dot_plot = _compute_dot_plot(adata, stored, marker_genes, cells, codes)
    return {
        "kind": "states",
        "layouts": [{"name": name, **layout} for name, layout in layouts.items()],
        "columns": columns,
        "weights": quantize_rows(stored.weights[cells].T, from_zero=True),
        "states": _describe_states(stored, marker_rows),
        "grouping": "Dominant state" if stored.clusters is None else "Cluster",
        "groups": group_names,
        "occurrence": quantize_rows(
            average_by_group(stored.weights[has_weights], codes[has_weights]).T, from_zero=True
        ),
        "markers": {"symbols": [*get_gene_symbols(adata.var)[marker_genes]], **dot_plot},
        "genes": search_index | {"levels": quantize_rows(1e4 * stored.profiles[:, genes].T, from_zero=True)},
    }


def _compute_tsne(points: np.ndarray) -> np.ndarray:
    """Return cells x 2 coordinates of `points`. Initialisation by PCA needs no seed and keeps the global layout."""
    # These imports take a second, which only a report with a map needs.
    from openTSNE import TSNE
    from openTSNE.affinity import PerplexityBasedNN
    from openTSNE.nearest_neighbors import PrecomputedNeighbors

    points = np.pad(points - points.mean(0), [(0, 0), (0, 1)]).astype(float)
    points += np.random.default_rng(0).normal(0, 1e-3 * points.std() + 1e-9, points.shape)  # separates duplicates
    initial = points @ np.linalg.svd(points, full_matrices=False)[2].T
    initial = np.pad(initial, [(0, 0), (0, 1)])[:, :2]
    if len(points) < _MIN_TSNE_CELLS:
        return initial
    neighbours = find_nearest_neighbors(points, points, min(3 * _PERPLEXITY + 1, len(points)))
    distances = np.linalg.norm(points[neighbours] - points[:, None], axis=2)
    order = np.argsort(distances, axis=1)[:, 1:]
    # openTSNE's neighbour search imports pynndescent if it is installed, which takes far longer than the embedding.
    index = PrecomputedNeighbors(*(np.take_along_axis(table, order, 1) for table in (neighbours, distances)))
    tsne = TSNE(
        early_exaggeration_iter=_EXAGGERATION_ITERATIONS, n_iter=_ITERATIONS, negative_gradient_method="bh", theta=0.8
    )
    affinities = PerplexityBasedNN(knn_index=index, perplexity=order.shape[1] / 3)
    return np.asarray(tsne.fit(affinities=affinities, initialization=1e-4 * initial / initial[:, 0].std()))


def _encode_annotation(adata: AnnData, name: str, cells: np.ndarray) -> dict[str, Any] | None:
    """Return `obs[name]` at `cells`, or None if it has only one category or too many, as barcodes do."""
    values = get_column(adata.obs, name, "obs").iloc[cells]
    title = {"state_cluster": "Cluster", "state": "Dominant state"}.get(name, str(name))
    if values.dtype.kind == "f" or (values.dtype.kind in "iu" and values.nunique() > _MAX_CATEGORIES / 4):
        return {"name": title, "values": quantize_rows(values.to_numpy(float, na_value=np.nan)[None])}
    codes, levels = encode_groups(values.to_frame(name), name)
    if not (name in ("state", "state_cluster") or 1 < len(levels) <= _MAX_CATEGORIES):
        return None
    return {"name": title, "levels": levels, "codes": codes.tolist(), "colours": get_palette(len(levels))}


def _describe_states(stored: StoredStates, markers: list[list[int]]) -> list[dict[str, Any]]:
    """Return a record for each state, sorted by family."""
    table = pd.DataFrame({"name": stored.names, "index": range(len(markers)), "markers": markers})
    if (summary := stored.record.summary) is None:
        return table.assign(title="", family="", kind="").to_dict("records")
    table = table.assign(**{name: summary[name].astype(str).to_numpy() for name in ("title", "family", "kind")})
    return table.iloc[index_natsorted(table["family"])].to_dict("records")


def _compute_dot_plot(
    adata: AnnData, stored: StoredStates, genes: np.ndarray, cells: np.ndarray, codes: np.ndarray
) -> dict[str, Any]:
    """Return two `genes` x groups tables from the counts of `cells`: the share with a count, and the mean level."""
    with suppress_messages():
        counts = find_counts(adata, stored.counts_layer)
        columns = match_names(adata.var, counts.var, "genes")[genes]
    scan = scan_counts(open_counts(counts.matrix).select_genes(columns).label_progress("The report's cells"), cells)
    values, groups = scan.counts.counts.toarray(), codes[scan.sampled_indices]
    depths = stored.get_cell_column("_depth").to_numpy(float)[scan.sampled_indices, None]
    levels = 1e4 * values / np.maximum(depths, 1)
    return {
        "shares": quantize_rows(average_by_group(values > 0, groups).T, from_zero=True),
        "levels": quantize_rows(average_by_group(levels, groups).T, from_zero=True),
    }
