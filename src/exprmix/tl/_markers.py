"""`tl.markers`: tests each gene as a marker of each stored state."""

import numpy as np
import pandas as pd
from anndata import AnnData

from exprmix._core.identifiers import get_gene_symbols, match_names
from exprmix._core.messages import InputError, format_names, suppress_messages
from exprmix._core.threads import use_threads
from exprmix.backends.parameters import ModelParameters
from exprmix.counts.in_memory import InMemoryCounts
from exprmix.counts.opening import open_counts
from exprmix.counts.validation import name_invalid_counts
from exprmix.io import find_counts
from exprmix.io.features import get_gene_mask
from exprmix.states.markers import DEFAULT_FOLD_CHANGE, MarkerStatistics, compute_marker_pvalues
from exprmix.states.other_genes import fit_remaining_genes, rescale_loadings, sample_cells_by_state
from exprmix.stats.qvalues import FDR_THRESHOLD, compute_qvalues
from exprmix.storage.schema import require_writable
from exprmix.storage.states import StoredStates
from exprmix.tl._inputs import TissueSubset, encode_batches


def markers(
    adata: AnnData,
    *,
    fold_change: float = DEFAULT_FOLD_CHANGE,
    layer: str | None = None,
    key: str = "states",
    threads: int | None = None,
) -> pd.DataFrame:
    """Find the genes that mark each state, in its profile and in its cells alike.

    A marker is over `fold_change` times higher in its state's profile than in the others', and has at least half of
    its highest level there. It is detected in at least a tenth of the cells with the state's highest weights, and
    is significantly over `fold_change` times higher in them. It is deterministic. The table is also stored in
    uns["states"]["markers"].

    Parameters
    ----------
    adata
        Holds the result of `states`, and the counts.
    fold_change
        The minimum fold change, at least 1.
    layer
        By default the counts that were fitted. Their genes are matched to the fit's by name.
    key
        The `key_added` of the fit.
    threads
        By default all cores.

    Returns
    -------
    DataFrame
        A row for each state and gene, with each state's markers first, the strongest on top: `state`, `gene`,
        `log2_fold_change` and its `standard_error`, `pvalue`, `qvalue` (Benjamini-Hochberg, over all expressed genes
        and states), `expression` (in the state, per 10,000 counts), and `share_inside` and `share_outside`: of the
        state's cells and of the others, those that express the gene. Where the genes are named by ids, `symbol`
        follows `gene`.
    """
    if not fold_change >= 1:
        raise InputError(f"fold_change must be at least 1, not {fold_change}.")
    require_writable(adata)
    stored = StoredStates(adata, key)
    stored.schema.require_unedited_entries(adata, "markers", "markers_params")
    with suppress_messages():
        named, counts = stored.named_states, find_counts(adata, layer or stored.counts_layer)
        gene_indices = np.flatnonzero(get_gene_mask(counts.var))
    tissue, genes = TissueSubset(adata), counts.var.iloc[gene_indices]
    batch_codes, batches = encode_batches(tissue.select_obs(named.batch_key), named.batch_key)
    states = named.select_batches(batches)[0].reindex_genes(match_names(genes, named.genes, "genes"))
    if 2 * len(states.fitted_genes) < len(named.states.fitted_genes):
        examples = format_names(counts.var.index, 3)
        raise InputError(f"Most fitted genes are not in {counts.source} ({examples}). Name the fitted layer.")

    with use_threads(threads), name_invalid_counts(tissue.obs_names, counts.var.index):
        source = open_counts(counts.matrix, batch_codes, len(batches) or 1, tissue.rows)
        source = source.select_genes(gene_indices, states.count_ceiling)
        sampling = sample_cells_by_state(source, stored.dominant[tissue.rows], len(named.names))
        cells, weights = sampling.counts, stored.weights[tissue.rows[sampling.sampled_indices]]
        model = _extend_to_all_genes(cells, states.model, weights)
        statistics = MarkerStatistics.from_counts(cells, model.profiles, weights, fold_change)
        pvalues = compute_marker_pvalues(cells, model, states.fitted_genes, weights, fold_change)
    # A redundant state has fitted the noise of its cells, which would pass any test on those cells.
    is_testable = ~stored.redundant[:, None] & (np.count_nonzero(~stored.redundant) > 1)
    pvalues = np.where(statistics.is_concordant & is_testable, pvalues, 1)
    table = _build_marker_table(statistics, pvalues, model.profiles, named.names, genes)
    params = {"fold_change": fold_change, "n_cells": cells.n_cells}
    stored.schema.update_entries(adata, markers=table.copy(deep=False), markers_params=params)
    return table  # the caller may edit it without changing the stored copy


def _extend_to_all_genes(cells: InMemoryCounts, model: ModelParameters, weights: np.ndarray) -> ModelParameters:
    """Return `model` with profiles for the genes of `cells` that it lacks, as those that only `.raw` has."""
    modelled = np.flatnonzero(model.profiles.any(0))
    if not np.isin(cells.expressed_genes, modelled).all():
        loadings = rescale_loadings(cells, weights * cells.select_genes(modelled).totals[:, None])
        model = model.select_genes(modelled).normalize_profiles()
        model = fit_remaining_genes(cells, modelled, model, loadings, None, robust=True)
    return model.normalize_profiles()


def _build_marker_table(
    statistics: MarkerStatistics, pvalues: np.ndarray, profiles: np.ndarray, names: list[str], genes: pd.DataFrame
) -> pd.DataFrame:
    """Return the table of `markers`. `pvalues` and `profiles` are states x genes."""
    qvalues, is_tested = np.ones_like(pvalues), profiles.any(0)
    qvalues[:, is_tested] = compute_qvalues(pvalues[:, is_tested])
    order = np.lexsort((-statistics.ranking_scores, qvalues > FDR_THRESHOLD))
    values = {
        "log2_fold_change": statistics.log_fold_change / np.log(2),
        "standard_error": statistics.standard_error / np.log(2),
        "pvalue": pvalues,
        "qvalue": qvalues,
        "expression": 1e4 * profiles,
        "share_inside": statistics.detection_rates[0],
        "share_outside": statistics.detection_rates[1],
    }
    labels = {
        "state": pd.Categorical.from_codes(np.repeat(np.arange(len(names)), len(genes)), pd.Index(names, dtype=object)),
        "gene": genes.index[order.ravel()],
    }
    if not (symbols := get_gene_symbols(genes)).equals(genes.index.astype(object)):
        labels["symbol"] = symbols[order.ravel()]
    return pd.DataFrame(labels | {name: np.take_along_axis(table, order, 1).ravel() for name, table in values.items()})
