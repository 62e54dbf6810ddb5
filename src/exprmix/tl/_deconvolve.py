"""`tl.deconvolve`: the fractions of cell types in bulk samples and spots."""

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
from exprmix.counts.validation import name_invalid_counts
from exprmix.io.positions import get_coordinates
from exprmix.io.values.counts import find_abundances
from exprmix.io.values.sampling import sample_matrix_rows
from exprmix.mapping.deconvolution import deconvolve_bulk, deconvolve_spots
from exprmix.mapping.reference import select_distinctive_genes
from exprmix.storage.mapping import StoredMapping
from exprmix.storage.schema import copy_anndata
from exprmix.tl._inputs import TissueSubset, encode_batches
from exprmix.tl._reference import AnyReference, open_reference

_STATES_FOR_SPOTS = 100
_MIN_SPOTS, _MAX_SPOT_DEPTH = 50, 50_000  # for mixtures without coordinates to count as spots
_SUMMARY_MARKERS = 8


@capture_messages()
def deconvolve(
    mixtures: AnnData,
    reference: AnyReference,
    *,
    labels_key: str | None = None,
    donor_key: str | None = None,
    spots: bool | None = None,
    batch_key: str | None = None,
    layer: str | None = None,
    reference_layer: str | None = None,
    key_added: str = "fractions",
    rng: Seed = 0,
    threads: int | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Estimate the fractions of a reference's cell types in bulk samples or spatial spots.

    Every gene may be measured more or less efficiently than in the reference. A bulk sample's result does not depend
    on the other samples. For spots, those efficiencies are estimated per slide.

    Parameters
    ----------
    mixtures
        Samples or spots x genes, as counts or TPM, but not logged. One is enough.
    reference
        Labelled cells with raw counts; fitted states; a genes x types table of each type's mean cell; or a path to any.
    labels_key
        The column of the reference's `obs` with the labels. Unlabelled cells are ignored. A model needs none.
    donor_key
        The column of the reference's `obs` with its donors. Genes that differ between them get less weight.
    spots
        Whether the mixtures are spots. By default they are if they have coordinates, or if there are 50 or more with a
        median of under 50,000 counts.
    batch_key
        The column of `mixtures.obs` with each spot's slide.
    layer, reference_layer
        The layer with the values, or "X" or "raw". By default it is detected.
    key_added
        Replaces "fractions" below.
    rng, threads, copy
        As in `states`.

    Writes
    ------
    obsm["fractions"], obsm["fractions_lower"], obsm["fractions_upper"]
        Each type's fraction of the cells, and a 95% interval. A bulk sample's fractions sum to 1 minus its unexplained
        share. A spot's are of its cells of known types, and sum to 1. A mixture with no counts has NaN, and so has a
        spot that obs["in_tissue"] marks as off the tissue.
    obsm["rna_fractions"]
        Each type's share of the RNA, with the same sums.
    obs["fractions_unexplained"]
        The share of the RNA that no type explains, beyond what the platform's effects account for.
    obs["fractions_platform_spread"]
        The standard deviation of the genes' log efficiencies: near 0 on the reference's own platform.
    uns["fractions"]
        `summary`, with each type's RNA and markers; the marker `genes` of the fit; `spots`; and `notes`.
    """
    stored = StoredMapping("deconvolve", key_added)
    stored.schema.require_no_conflicts(mixtures)
    tissue, values = TissueSubset(mixtures), find_abundances(mixtures, layer)
    batch, batches = encode_batches(tissue.select_obs(batch_key), batch_key)
    depth = float(np.median(np.asarray(sample_matrix_rows(values.matrix).sum(1))))
    if 0 < depth < 1.01 and values.matrix.dtype.kind == "f":
        raise InputError("The mixtures' values sum to 1, which is one count. Multiply them by a million.")
    if spots is None:
        spots = get_coordinates(mixtures) is not None or (mixtures.n_obs >= _MIN_SPOTS and depth < _MAX_SPOT_DEPTH)
    if batch_key and not spots:
        raise InputError("Bulk samples are solved independently, and need no batches. Leave them out, or pass --spots.")
    source = open_reference(reference, values, labels_key, donor_key, reference_layer)
    with use_threads(threads), name_invalid_counts(tissue.obs_names, values.var.index):
        profiles = source.build_reference(_STATES_FOR_SPOTS if spots else 1, create_rng(rng))
        counts = open_counts(values.matrix, batch, len(batches) or 1, tissue.rows).select_genes(source.columns)
        result = (deconvolve_spots if spots else deconvolve_bulk)(counts, profiles)

    kind = "spots, which share the platform's effects with their slide" if spots else "bulk samples, each independently"
    log_note(f"Solved as {kind}, on {len(result.markers):,} marker genes.")
    tissue.warn_of_excluded("with missing values")
    if len(empty := tissue.obs_names[np.isnan(result.unexplained)]):
        log_warning(
            f"{len(empty):,} mixtures have no counts in the markers, so no fractions: {format_names(empty, 3)}."
        )
    names = pd.Index(source.names, dtype=object)
    summary: dict[str, Any] = {"rna_per_cell": profiles.rna}
    markers = select_distinctive_genes(profiles.types, _SUMMARY_MARKERS)
    summary["markers"] = [", ".join(source.symbols[genes]) for genes in markers]
    if source.n_cells is not None:
        summary["reference_cells"] = source.n_cells
    metadata = {"summary": pd.DataFrame(summary, names.rename("type")), "genes": [*source.symbols[result.markers]]}
    tables = {key: tissue.expand(getattr(result, key), np.nan) for key in ("cells", "lower", "upper", "rna")}
    target = copy_anndata(mixtures) if copy else mixtures
    stored.write(
        target,
        metadata | {"spots": spots, "notes": get_captured_messages()},
        unexplained=tissue.expand(result.unexplained, np.nan),
        platform_spread=tissue.expand(result.effect_spread, np.nan),
        **{key: pd.DataFrame(table, mixtures.obs_names, names) for key, table in tables.items()},
    )
    return target if copy else None
