"""The diagnostics of a fit: its messages, and the tables that describe each state."""

import numpy as np
import pandas as pd

from exprmix._core.identifiers import TECHNICAL_GENES
from exprmix._core.messages import format_names, log_note, log_warning
from exprmix.counts.sources import MIN_BATCH_CELLS
from exprmix.states.pipeline import FitConfig
from exprmix.states.result import CellWeights, ClusterResult, FitResult
from exprmix.states.search import MAX_PROPOSED_STATES

_MIN_PRESENT_SHARE = 0.02  # a state is present in a batch if it dominates this share of the batch's cells
_MAX_LOG_FACTOR_RMS = 0.1  # weighted by expression; a batch with more has large factors
_TITLE_GENE_COUNT = 3


def diagnose_fit(
    result: FitResult, config: FitConfig, batch_codes: np.ndarray, batches: list[str]
) -> tuple[pd.DataFrame | None, pd.DataFrame]:
    """Log the findings on `result`. Return the K of each search round, unless K was given, and the stability table."""
    k_curve = None if config.n_states else _diagnose_search(result)
    diagnose_cells(result.cells)
    stability = _diagnose_stability(result, config.restarts)
    _diagnose_markers(result, config.supervision.markers)
    if batches:
        _diagnose_batches(result, batch_codes, batches)
    return k_curve, stability


def diagnose_cells(cells: CellWeights) -> None:
    """Log the numbers of empty droplets, of cells without usable counts, and of cells with a poor fit."""
    marking = "They keep their rows, with equal weights and no dominant state."
    if cells.is_empty.any():
        log_warning(
            f"{cells.is_empty.sum():,} barcodes, with up to {cells.totals[cells.is_empty].max():,.0f} counts, are "
            f"empty droplets (marked as empty). {marking}"
        )
    if unassigned_count := np.count_nonzero((cells.dominant < 0) & ~cells.is_empty):
        log_warning(f"{unassigned_count:,} of the cells have no counts in the fitted genes. {marking}")
    log_note(f"The states explain {cells.poor_fit.sum():,} of the {len(cells.poor_fit):,} cells badly (poor_fit).")


def _diagnose_search(result: FitResult) -> pd.DataFrame:
    curve, k = pd.DataFrame(result.search_rounds, columns=["k", "supported"]), len(result.names)
    if curve.empty:
        log_note(f"Chose K = {k}: there are too few cells or genes to test more states.")
    else:
        log_note(
            f"Chose K = {k}: of {curve['k'][0]} proposed states, those that held-out cells do not support were merged."
        )
    if k >= MAX_PROPOSED_STATES:
        log_warning(
            "Nearly every proposed state is supported, so there may be more. To look for them, give a larger K."
        )
    return curve


def _diagnose_stability(result: FitResult, n_restarts: int) -> pd.DataFrame:
    names, columns = pd.Index(result.names, name="state"), ["profile_correlation", "weight_correlation"]
    table = pd.DataFrame(result.restart_correlations, names, columns).assign(redundant=result.redundant)
    if not result.converged:
        log_warning("The fit ran out of sweeps before it converged, so the states may be inexact. Try a lower K.")
    if result.merged_count:
        log_note(
            f"In some states, batches differ by more than their factors. A version in each batch would fit better; "
            f"{result.merged_count} such pairs were joined, so that weights can be compared between batches."
        )
    if n_restarts > 1:
        unstable = format_names(names[table["weight_correlation"] < 0.9], 100) or "none"
        log_note(f"States that differ among the {n_restarts} searches (weights correlate below 0.9): {unstable}.")
    if redundant := format_names(names[result.redundant], 100):
        log_warning(f"Redundant states, unsupported by held-out cells: {redundant}. Lower K, or leave it out.")
    return table


def _diagnose_markers(result: FitResult, markers: dict[str, np.ndarray]) -> None:
    for name, gene_indices in markers.items():
        levels = result.states.model.profiles[:, gene_indices]
        if (best := result.names[(levels / (levels.sum(0) + 1e-30)).sum(1).argmax()]) != name:
            log_warning(f"The markers of {name!r} are higher in state {best!r}, so that name may be misplaced.")


def _diagnose_batches(result: FitResult, batch_codes: np.ndarray, batches: list[str]) -> None:
    names, sizes = np.array(batches, object), np.bincount(batch_codes)
    model, dominant = result.states.model, result.cells.dominant
    if not (is_large := sizes >= MIN_BATCH_CELLS).all():
        log_warning(f"Batches of fewer than {MIN_BATCH_CELLS} cells get no factors: {format_names(names[~is_large])}.")
    if is_large.sum() < 2:
        log_note("Batch factors need at least two batches, so none were learned.")
        return
    cell_counts = np.zeros((len(names), len(result.names)))
    np.add.at(cell_counts, (batch_codes[dominant >= 0], dominant[dominant >= 0]), 1)
    names, shares = names[is_large], (cell_counts / sizes[:, None])[is_large]
    # A rare state's threshold is relative to its largest share in any batch.
    is_present = (shares >= np.minimum(_MIN_PRESENT_SHARE, shares.max(0) / 4)) & (shares > 0)
    shared_counts = (is_present & (is_present.sum(0) > 1) & ~result.redundant).sum(1)
    log_factor_rms = np.sqrt(np.log(model.batch_factors[is_large]) ** 2 @ model.profiles.mean(0))
    is_isolated = (shared_counts == 0) | ((shared_counts == 1) & (log_factor_rms > _MAX_LOG_FACTOR_RMS))
    if isolated := format_names(names[is_isolated]):
        log_warning(
            f"These batches share no state with another, or just one by way of large factors: {isolated}. "
            "Their factors cannot be told from their states, so do not compare their weights with other batches'."
        )
    specific = [f"{result.names[k]} (in {names[is_present[:, k]][0]})" for k in np.flatnonzero(is_present.sum(0) == 1)]
    if specific:
        log_note(f"States that dominate cells in one batch only: {format_names(specific, 100)}.")


def summarize_states(result: FitResult, clustering: ClusterResult, symbols: pd.Index) -> pd.DataFrame:
    """Return each state's title, kind, family, share and stability. `symbols` names the genes of the profiles."""
    profiles, state_kinds, shares = result.states.model.profiles, clustering.state_kinds, result.cells.mean_weights
    excess = (profiles - shares @ profiles).clip(0) + 1e-30
    masks = {name: np.asarray(symbols.str.match(pattern, case=False)) for name, pattern in TECHNICAL_GENES.items()}
    is_dominated_by = {name: excess @ mask > excess.sum(1) / 2 for name, mask in masks.items()}
    conditions = [
        is_dominated_by["mitochondrial"],
        is_dominated_by["ribosomal"] & state_kinds.is_shared,  # resting lymphocytes are ribosomal too, but a type
        state_kinds.is_shared & (abs(state_kinds.depth_correlation) > 0.5),
    ]
    causes = np.select(conditions, ["mitochondrial", "ribosomal", "depth"], "")
    kinds = np.select([causes != "", state_kinds.is_shared], ["technical", "programme"], "type")

    is_technical, titles = masks["ribosomal"] | masks["mitochondrial"], []
    for ranked, cause in zip(clustering.ranked_genes, causes, strict=True):
        genes = ranked if cause or is_technical[ranked].all() else ranked[~is_technical[ranked]]
        title = ", ".join(symbols[genes[:_TITLE_GENE_COUNT]]) or "no distinctive genes"
        titles.append(f"{cause}: {title}" if cause else title)
    families = [
        str(cluster) if kind == "type" else f"{kind} {name}"
        for name, kind, cluster in zip(result.names, kinds, state_kinds.main_clusters, strict=True)
    ]
    columns = {"title": titles, "kind": kinds, "family": families, "share": shares, "stability": result.stability}
    return pd.DataFrame(columns, pd.Index(result.names, dtype=object, name="state"))
