"""`tl.states`: validates the options, runs the pipeline and stores its result."""

from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData

from exprmix._core.identifiers import get_gene_identifiers, get_gene_symbols, match_names
from exprmix._core.messages import InputError, capture_messages, format_names, get_captured_messages, log_note
from exprmix._core.threads import use_threads
from exprmix._core.validation import Seed, check_integer, create_rng
from exprmix.counts.opening import open_counts
from exprmix.counts.validation import name_invalid_counts
from exprmix.genes.selection import GeneList, select_genes
from exprmix.io import Counts, find_counts
from exprmix.io.features import get_gene_mask
from exprmix.io.values.counts import require_linear_signature
from exprmix.model.dispersion import parse_dispersion
from exprmix.states.diagnostics import diagnose_fit, summarize_states
from exprmix.states.pipeline import FitConfig, fit_states
from exprmix.states.result import FitResult
from exprmix.states.search import MAX_PROPOSED_STATES
from exprmix.states.supervision import Supervision
from exprmix.states.training_data import MAX_FITTED_GENES
from exprmix.storage.checkpoint import Checkpoint
from exprmix.storage.schema import copy_anndata, drop_none
from exprmix.storage.states import FitRecord, NamedStates, build_exemplar_table, get_schema, write_states
from exprmix.tl._inputs import MarkerLists, TissueSubset, build_supervision, encode_batches, require_fit_memory


@capture_messages()
def states(
    adata: AnnData,
    n_states: int | Literal["auto"] = "auto",
    *,
    batch_key: str | None = None,
    force_batches: bool = False,
    intervals: bool = False,
    markers: MarkerLists | None = None,
    labels_key: str | None = None,
    profiles: pd.DataFrame | None = None,
    inverse_dispersion: Any = None,
    n_restarts: int = 1,
    layer: str | None = None,
    mask_var: Any = None,
    genes: GeneList | None = None,
    exclude_genes: GeneList | None = None,
    key_added: str = "states",
    rng: Seed = 0,
    threads: int | None = None,
    checkpoint: str | PathLike[str] | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Find expression states, and each cell's mixture of them, from raw counts.

    Free states are numbered from 0, by their total weight. Named states follow in natural order.

    Parameters
    ----------
    adata
        Cells x genes: in memory, backed, lazy or on Dask.
    n_states
        K, up to 100, counting named states; or "auto" for as many as held-out cells support.
    batch_key
        The column of `obs` with each cell's batch. Each batch gets a factor on each gene's mean.
    force_batches
        Learn those factors even if the batches look like different cell types, which is otherwise refused.
    intervals
        Also give a 95% interval for each weight.
    markers
        Lists of genes by state name, or a GMT file of them. Each constrains and names one state.
    labels_key
        A column of `obs` that labels some cells and is missing for the others. Each label constrains and names one
        state, of which its cells are taken to be pure on average.
    profiles
        Profiles to hold fixed, as mean counts or shares, labelled by gene and state.
    inverse_dispersion
        One number, or one for each gene; np.inf is Poisson. By default it is learned.
    n_restarts
        The best of this many searches is kept, and the others show how far its states depend on the seed.
    layer
        The layer with the counts, or "X" or "raw". By default it is detected.
    mask_var
        The genes that decide the weights: a boolean array, or the name of such a column of `var`. By default
        "highly_variable" if it is there, or else 2,000 informative ones.
    genes, exclude_genes
        Only these genes decide the weights, or none of these: names, patterns such as `MT-*`, or a file of them.
    key_added
        Another name for the result. It replaces both "states" and "state" below.
    rng
        A seed or a NumPy generator.
    threads
        By default all cores. The result does not depend on it.
    checkpoint
        An .npz file of the completed stages, from which the same call resumes if interrupted. Delete it afterwards.
    copy
        Return a modified copy, and leave `adata` unchanged.

    Writes
    ------
    obsm["states"]
        The weights, cells x states: each state's share of a cell's counts. With `intervals`, also
        obsm["states_lower"] and obsm["states_upper"].
    obsm["X_states"]
        Coordinates for `scanpy.pp.neighbors(use_rep="X_states")`, in place of PCA.
    obs["state_cluster"]
        Cell types, numbered by size.
    obs["state"]
        The dominant state, missing for a cell without counts in the fitted genes.
    obs["state_depth"], obs["state_misfit"], obs["state_poor_fit"]
        Total counts; squared residuals over their expectation; and whether that ratio is an outlier.
    obs["state_empty"]
        Whether the barcode is an empty droplet, or a spot whose obs["in_tissue"] is false. It then takes no part in
        the fit, and has equal weights and no state or cluster.
    varm["states"]
        The profiles, genes x states; columns sum to 1. With batches, also varm["states_batch_factors"].
    var["states_fitted"], var["states_inverse_dispersion"]
        Whether the gene decided the weights, and its inverse dispersion.
    uns["states"]
        `summary`, with each state's title, kind, family, share and stability; `names`,
        `trace`, `params`, `notes` and, of those, the `findings` about the fit; `batches` and
        `k_curve` where they apply.
    """
    get_schema(key_added).require_no_conflicts(adata)
    is_auto = isinstance(n_states, str) and n_states == "auto"
    k = None if is_auto else check_integer(n_states, "K, unless it is 'auto',", 1)
    tissue = TissueSubset(adata)
    tissue_obs = tissue.select_obs(batch_key, labels_key)
    tissue.warn_of_excluded()
    features, gene_indices = get_gene_identifiers(adata.var), np.flatnonzero(get_gene_mask(adata.var))
    dispersion = parse_dispersion(inverse_dispersion, adata.n_vars)
    if mask_var is None and genes is None and "highly_variable" in adata.var.columns:
        log_note("Fitting on the genes marked as highly_variable.")
        mask_var = "highly_variable"
    is_allowed = select_genes(adata.var, mask_var, genes, exclude_genes)
    supervision = build_supervision(tissue_obs, features.iloc[gene_indices], markers, labels_key, profiles)
    config = FitConfig(
        k,
        allowed_genes=is_allowed[gene_indices],
        use_all_allowed_genes=mask_var is not None or genes is not None,
        dispersion=None if dispersion is None else dispersion[gene_indices],
        supervision=supervision,
        restarts=check_integer(n_restarts, "n_restarts", 1),
        force_batches=force_batches,
        intervals=intervals,
    )
    if k and k < len(supervision.names):
        raise InputError(f"K = {k} is less than the {len(supervision.names)} named states. Raise K.")
    batch_codes, batches = encode_batches(tissue_obs, batch_key)
    counts = find_counts(adata, layer)

    with use_threads(threads), name_invalid_counts(tissue.obs_names, counts.var.index):
        n_fitted = is_allowed.sum() if config.use_all_allowed_genes else min(MAX_FITTED_GENES, adata.n_vars)
        require_fit_memory(adata.n_obs, adata.n_vars, n_fitted, k or MAX_PROPOSED_STATES, len(batches), intervals)
        columns = _match_count_columns(features, counts)[gene_indices]
        if supervision.fixed_profiles:
            levels = np.array([*supervision.fixed_profiles.values()])
            require_linear_signature(levels[:, ~np.isnan(levels[0])], counts, columns[~np.isnan(levels[0])])
        source = open_counts(counts.matrix, batch_codes, len(batches) or 1, tissue.rows).select_genes(columns)
        open_checkpoint = None if checkpoint is None else partial(Checkpoint, Path(checkpoint))
        result = fit_states(source, config, create_rng(rng), open_checkpoint)
        cells = tissue.expand_cells(result.cells, counts, columns)

    record = FitRecord(converged=result.converged, epoch_count=result.epoch_count, notes=get_captured_messages())
    with capture_messages() as record.findings:
        record.k_curve, record.stability = diagnose_fit(result, config, batch_codes, batches)
    record.notes += record.findings
    record.trace = pd.DataFrame(result.trace, columns=["objective", "log_likelihood"])
    seed = rng if isinstance(rng, int) else None
    params = {"n_states": len(result.names), "n_restarts": config.restarts, "counts": counts.source, "layer": layer}
    record.params = drop_none(params | {"batch_key": batch_key, "labels_key": labels_key, "rng": seed})
    record.summary = summarize_states(result, result.clustering, get_gene_symbols(features)[gene_indices])
    record.exemplars = _sample_exemplars(result, supervision, result.clustering.clusters)
    model = result.states.reindex_genes(pd.Index(gene_indices).get_indexer(np.arange(adata.n_vars)))
    named = NamedStates(model, result.names, features, batches, batch_key or "")
    target = copy_anndata(adata) if copy else adata
    write_states(target, key_added, named, record, cells, tissue.expand_clustering(result.clustering))
    return target if copy else None


def _match_count_columns(features: pd.DataFrame, counts: Counts) -> np.ndarray:
    """Return the index of each of `features` in `counts`, which has more columns if it is `.raw`."""
    columns = match_names(features, counts.var, "genes")
    if (columns < 0).any():
        missing = format_names(features.index[columns < 0])
        raise InputError(f"These genes cannot be found in {counts.source}: {missing}. Use adata.raw.to_adata().")
    return columns


def _sample_exemplars(result: FitResult, supervision: Supervision, clusters: np.ndarray) -> pd.DataFrame:
    """Return the exemplars of a saved model, labelled by `labels_key`, or else by named state, or else by cluster."""
    cells = result.cells
    if supervision.label_names:
        codes, names = np.where(cells.dominant < 0, -1, supervision.labels), supervision.label_names
    elif supervision.names:
        codes, names = cells.dominant, result.names
    else:
        codes, names = clusters, [*map(str, range(clusters.max() + 1))]
    return build_exemplar_table(codes, names, cells.weights, cells.totals)
