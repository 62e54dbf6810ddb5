"""`tl.project` and `tl.save_model`: the reuse of fitted states on other cells."""

from dataclasses import replace
from os import PathLike

import numpy as np
import pandas as pd
from anndata import AnnData

from exprmix._core.identifiers import get_gene_identifiers, match_names
from exprmix._core.messages import (
    InputError,
    capture_messages,
    format_names,
    get_captured_messages,
    log_note,
    log_warning,
    suppress_messages,
)
from exprmix._core.threads import use_threads
from exprmix._core.validation import Seed, create_rng
from exprmix.counts.opening import open_counts
from exprmix.counts.sources import MIN_BATCH_CELLS, get_learnable_batch_mask
from exprmix.counts.validation import name_invalid_counts
from exprmix.io import find_counts
from exprmix.io.features import get_gene_mask
from exprmix.io.sources import Location
from exprmix.mapping.projection import project_cells
from exprmix.states.diagnostics import diagnose_cells
from exprmix.storage.model_file import read_model, write_model
from exprmix.storage.schema import copy_anndata
from exprmix.storage.states import FitRecord, NamedStates, StoredStates, get_schema, write_states
from exprmix.tl._inputs import TissueSubset, encode_batches, require_fit_memory

_DEFAULT_BATCH_NAME = "new batch"
_MIN_OVERLAP, _MIN_OVERLAP_WITHOUT_WARNING = 0.3, 0.8  # shares of the fitted genes


@capture_messages()
def project(
    query: AnnData,
    reference: AnnData | str | PathLike[str],
    *,
    batch_key: str | None = None,
    new_batch: bool | None = None,
    intervals: bool = False,
    layer: str | None = None,
    key: str = "states",
    key_added: str = "states",
    rng: Seed = 0,
    threads: int | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Project new cells onto fitted states, and flag those that the states explain badly.

    Genes are matched by id or symbol. One that the query lacks is left out of the likelihood, and is not taken as zero.
    States and clusters that have been renamed in the reference's `obs` keep those names.

    Parameters
    ----------
    query
        Cells x genes, with raw counts.
    reference
        A fitted AnnData, or the path of a saved model or result.
    batch_key
        The column of `query.obs` with batches; by default the reference's, if the query has it. Batches of the
        reference keep their factors, and new ones have theirs learned.
    new_batch
        By default a query that names no batches is one new batch, which gets factors if its genes have shifted. With
        True, so is any query, whatever the reference's batches are. With False, no factors are learned.
    key
        The `key_added` of the reference. A saved model holds one fit, and needs none.
    intervals, layer, key_added, rng, threads, copy
        As in `states`.

    Writes
    ------
    The slots of `states`, except the clusters and the coordinates. obs["state_poor_fit"] is the flag.
    """
    get_schema(key_added).require_no_conflicts(query)
    model = StoredStates(reference, key).to_model() if isinstance(reference, AnnData) else read_model(reference, key)
    stored = StoredStates(model)
    named = stored.named_states
    if not batch_key and not new_batch and named.batch_key in query.obs.columns:
        batch_key = named.batch_key
    tissue = TissueSubset(query)
    with capture_messages() as findings:
        tissue.warn_of_excluded()
    batch_codes, batches = encode_batches(tissue.select_obs(batch_key), batch_key)
    batches = batches or [_DEFAULT_BATCH_NAME]
    _reject_transposed_query(query, named)
    counts = find_counts(query, layer)
    gene_indices = np.flatnonzero(get_gene_mask(counts.var))
    columns = match_names(named.genes, counts.var.iloc[gene_indices], "genes")
    states, is_new = (replace(named, batches=[]) if new_batch else named).select_batches(batches)
    states = replace(states, fitted_genes=(matched := states.fitted_genes[columns[states.fitted_genes] >= 0]))
    _check_gene_overlap(named, matched, counts.var.index)

    with use_threads(threads), name_invalid_counts(tissue.obs_names, counts.var.index):
        require_fit_memory(query.n_obs, len(named.genes), len(matched), len(named.names), len(batches), intervals)
        source = open_counts(counts.matrix, batch_codes, len(batches), tissue.rows).select_genes(gene_indices)
        is_new &= new_batch is not False
        is_learned = is_new & get_learnable_batch_mask(source)
        exemplars = None if stored.record.exemplars is None else stored.exemplars[0]
        generator = create_rng(rng)
        states, cells = project_cells(source, states, exemplars, columns[matched], is_learned, generator, intervals)
        all_cells = tissue.expand_cells(cells, counts, gene_indices)
    if (is_shifted := is_learned & (states.model.batch_factors != 1).any(1)).any():
        log_note(f"Genes have shifted, so factors were learned for: {format_names(np.array(batches)[is_shifted])}.")
    elif not batch_key:
        batches = []
    if batch_key and (small_batches := format_names(np.array(batches)[is_new & ~is_learned])):
        log_warning(f"New batches of fewer than {MIN_BATCH_CELLS} cells get no factors: {small_batches}.")
    with capture_messages() as cell_findings:
        diagnose_cells(cells)
    findings += cell_findings

    features = get_gene_identifiers(query.var)
    with suppress_messages():
        model_indices = np.where(get_gene_mask(query.var), match_names(features, named.genes, "genes"), -1)
    params = {"n_states": len(named.names), "counts": counts.source}
    record = FitRecord(params, get_captured_messages() + findings, findings, exemplars=stored.record.exemplars)
    if stored.record.summary is not None:
        record.summary = stored.record.summary.assign(share=cells.mean_weights)
    target = copy_anndata(query) if copy else query
    named = NamedStates(states.reindex_genes(model_indices), named.names, features, batches, batch_key or "")
    write_states(target, key_added, named, record, all_cells)
    return target if copy else None


def _reject_transposed_query(query: AnnData, named: NamedStates) -> None:
    fitted_genes = named.genes.index[named.states.fitted_genes]
    if fitted_genes.isin(query.obs_names).sum() > fitted_genes.isin(query.var_names).sum():
        raise InputError(
            "The matrix looks transposed: the model's genes are among its cells. Pass cells x genes (query.T), or "
            "for a table say where its genes are with --genes-in."
        )


def _check_gene_overlap(named: NamedStates, matched: np.ndarray, query_genes: pd.Index) -> None:
    """Log the share of the fitted genes that `matched` indexes, or raise `InputError` if it is too low."""
    fitted = named.states.fitted_genes
    overlap = f"{len(matched):,} of the model's {len(fitted):,} fitted genes are in the new cells"
    missing = format_names(named.genes.index[np.setdiff1d(fitted, matched)], 3)
    if len(matched) < _MIN_OVERLAP * len(fitted) or not named.states.model.profiles[:, matched].any(1).all():
        raise InputError(
            f"The overlap is too poor: only {overlap}. The model has {missing}, and the data has "
            f"{format_names(query_genes, 3)}. Use the same kind of gene names, or fit the model again on the genes "
            "that both have."
        )
    if len(matched) < _MIN_OVERLAP_WITHOUT_WARNING * len(fitted):
        log_warning(f"The overlap is poor, so the weights are less certain: only {overlap}. Missing: {missing}.")
    else:
        log_note(f"{overlap}.")


def save_model(adata: AnnData, path: Location, *, labels_key: str | None = None, key: str = "states") -> None:
    """Save the states as a small h5ad, with no counts and no pickles, for `project`, `annotate` and `deconvolve`.

    Parameters
    ----------
    adata
        Holds the result of `states`.
    path
        Where to write. An earlier model there is replaced, and any other file is refused.
    labels_key
        The column of `obs` with the cell types that `annotate` and `deconvolve` are to give. By default they are the
        clusters or else the states, if they have been renamed in `obs`; or else the fit's labels, its named states or
        its clusters.
    key
        The `key_added` of the fit.

    Writes
    ------
    The file, atomically.
    """
    write_model(StoredStates(adata, key).to_model(labels_key), path)
