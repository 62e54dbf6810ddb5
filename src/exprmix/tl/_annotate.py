"""`tl.annotate`: labels query cells from a reference."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from exprmix._core.messages import (
    InputError,
    capture_messages,
    format_names,
    get_captured_messages,
    log_note,
    log_warning,
)
from exprmix._core.threads import use_threads
from exprmix._core.validation import Seed, create_rng
from exprmix.counts.opening import open_counts
from exprmix.counts.sources import MIN_BATCH_CELLS, get_learnable_batch_mask
from exprmix.counts.validation import name_invalid_counts
from exprmix.io import find_counts
from exprmix.mapping.annotation import Annotation, annotate_cells
from exprmix.mapping.reference import MIN_TYPE_CELLS, STATES_PER_TYPE, Reference, select_distinctive_genes
from exprmix.storage.mapping import StoredMapping
from exprmix.storage.schema import copy_anndata
from exprmix.tl._inputs import TissueSubset, encode_batches
from exprmix.tl._reference import AnyReference, ReferenceSource, open_reference

_MIN_RUNNER_UP_RATIO = 0.25  # of the highest probability
_MARKER_COUNT, _UNASSIGNED = 5, "(unassigned)"


@capture_messages()
def annotate(
    query: AnnData,
    reference: AnyReference,
    *,
    labels_key: str | None = None,
    batch_key: str | None = None,
    layer: str | None = None,
    reference_layer: str | None = None,
    key_added: str = "predicted",
    rng: Seed = 0,
    threads: int | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Give each cell one of a reference's labels, or none if its type is not among them.

    The shift between the reference and the query is removed. Genes are matched by id or symbol.

    Parameters
    ----------
    query
        Cells x genes, with raw counts: in memory, backed, lazy or on Dask.
    reference
        Labelled cells with raw counts, or fitted states, or the path of either.
    labels_key
        The column of the reference's `obs` with the labels. Unlabelled cells are ignored. A model stores labels.
    batch_key
        The column of `query.obs` with batches or conditions, each of which gets a separate shift.
    layer, reference_layer
        The layer with the counts, or "X" or "raw". By default it is detected.
    key_added
        Replaces "predicted" below.
    rng, threads, copy
        As in `states`.

    Writes
    ------
    obs["predicted_label"]
        Missing for a cell of a type that the reference lacks, an empty droplet, a cell without informative counts, and
        a spot that obs["in_tissue"] marks as off the tissue.
    obs["predicted_probability"]
        That the label is right, taking all labels as equally common; 0 where there is none.
    obs["predicted_runner_up"]
        The second label, where it is at least a quarter as likely as the first.
    obsm["predicted_probabilities"]
        Cells x labels, in the order of their categories. An unassigned cell's show its nearest labels.
    uns["predicted"]
        `summary`, with each label's cells and genes; `markers`, with their levels by label; and `notes`.
    """
    stored, generator = StoredMapping("annotate", key_added), create_rng(rng)
    stored.schema.require_no_conflicts(query)
    tissue = TissueSubset(query)
    (batch, batches), counts = encode_batches(tissue.select_obs(batch_key), batch_key), find_counts(query, layer)
    source = open_reference(reference, counts, labels_key, None, reference_layer)
    if source.is_table:
        raise InputError("To label cells, the reference must be cells with a column of labels (--labels), or a model.")
    with use_threads(threads), name_invalid_counts(tissue.obs_names, counts.var.index):
        profiles = source.build_reference(STATES_PER_TYPE * len(source.names), generator)
        cells = open_counts(counts.matrix, batch, len(batches) or 1, tissue.rows).select_genes(source.columns)
        annotation = annotate_cells(cells, profiles, generator)
    empty_count = np.count_nonzero(annotation.calls < 0)
    annotation = replace(
        annotation, probabilities=tissue.expand(annotation.probabilities, 0), calls=tissue.expand(annotation.calls, -1)
    )
    tissue.warn_of_excluded("unassigned")

    names, is_labelled = (
        pd.Index(source.names, dtype=object),
        (annotation.calls >= 0) & (annotation.calls < len(source.names)),
    )
    runner_up = np.argpartition(-annotation.probabilities, 1, axis=1)[:, 1]
    top_probability, second_probability = (
        annotation.probabilities.max(1),
        annotation.probabilities[np.arange(query.n_obs), runner_up],
    )
    runner_up = np.where(is_labelled & (second_probability >= _MIN_RUNNER_UP_RATIO * top_probability), runner_up, -1)
    if not (is_large := get_learnable_batch_mask(cells)).all():
        small_batches = format_names(np.array(batches or ["the query"])[~is_large])
        log_warning(
            f"No shift can be learned from fewer than {MIN_BATCH_CELLS} cells, so none was for {small_batches}."
        )
    if empty_count:
        log_warning(
            f"{empty_count:,} barcodes are empty droplets or have no counts in informative genes. "
            "They keep their rows, unassigned."
        )
    log_note(f"{np.count_nonzero(annotation.calls == len(names)):,} cells are of no type in the reference.")

    target = copy_anndata(query) if copy else query
    stored.write(
        target,
        _build_tables(annotation, profiles, source) | {"notes": get_captured_messages()},
        label=pd.Categorical.from_codes(np.where(is_labelled, annotation.calls, -1), names),
        probability=np.minimum(top_probability, 1) * is_labelled,
        runner_up=pd.Categorical.from_codes(runner_up, names),
        probabilities=annotation.probabilities,
    )
    return target if copy else None


def _build_tables(annotation: Annotation, profiles: Reference, source: ReferenceSource) -> dict[str, Any]:
    """Return the `summary` and `markers` tables, which show whether each label's cells express its markers."""
    rows, has_counts = pd.Index([*source.names, _UNASSIGNED], dtype=object, name="label"), annotation.pooled.any(1)
    shares = annotation.pooled / np.maximum(annotation.pooled.sum(1, keepdims=True), 1)
    reference_markers, query_markers = (
        select_distinctive_genes(profiles.types, _MARKER_COUNT),
        np.full(len(rows), "", object),
    )
    if has_counts.sum() > 1:
        enriched = select_distinctive_genes(shares[has_counts], _MARKER_COUNT, annotation.pooled[has_counts].sum(1))
        query_markers[has_counts] = [", ".join(source.symbols[genes]) for genes in enriched]
    summary: dict[str, Any] = {
        "cells": np.bincount(annotation.calls[annotation.calls >= 0], minlength=len(rows)),
        "reference_markers": [*(", ".join(source.symbols[genes]) for genes in reference_markers), ""],
        "query_markers": query_markers,
    }
    if source.n_cells is not None:
        summary["reference_cells"] = np.append(source.n_cells, 0)
    if (has_min_cells := summary["cells"] >= MIN_TYPE_CELLS).any():  # the noise of a lone cell would set a gene's scale
        has_counts &= has_min_cells
    marker_genes = pd.unique(reference_markers[:, :3].ravel())
    # No table has the labels as its columns, since anndata cannot save one with a slash in it.
    levels = {
        "genes": [*source.symbols[marker_genes]],
        "labels": [*rows[has_counts]],
        "levels": 1e4 * shares[has_counts][:, marker_genes].T,
    }
    return {"summary": pd.DataFrame(summary, rows), "markers": levels}
