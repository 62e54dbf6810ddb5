"""`tl.patterns`: genes grouped by the shape of their time course."""

from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData

from exprmix._core.identifiers import get_gene_symbols
from exprmix._core.messages import InputError, capture_messages, format_names, get_captured_messages
from exprmix._core.threads import use_threads
from exprmix._core.validation import Seed, check_integer
from exprmix.cluster.annealing import AnnealResult
from exprmix.cluster.annealing_state import OBJECTIVES
from exprmix.cluster.scaling import SCALINGS, check_choice, check_schedule
from exprmix.design.sheets import Names, Sheet
from exprmix.genes.selection import GeneList, select_genes
from exprmix.stats.qvalues import FDR_THRESHOLD
from exprmix.storage.patterns import (
    AnnealingRecord,
    PatternParams,
    PatternResult,
    PatternStatistics,
    build_cluster_names,
)
from exprmix.storage.schema import copy_anndata
from exprmix.timecourse.cluster_selection import cluster_genes, summarize_clusters
from exprmix.timecourse.course import CLUSTERED, prepare_course, select_changing_genes, summarize_samples
from exprmix.timecourse.pooling import pool_cells, read_samples

_MAX_PRESELECTED_GENES = 500


@capture_messages()
def patterns(
    adata: AnnData,
    k: int | Literal["auto"] = "auto",
    *,
    fdr: float | None = None,
    method: Literal["kmeans", "anneal"] | None = None,
    scale: Literal["zscore", "minmax", "none"] | None = None,
    objective: Literal["mean", "sum"] | None = None,
    temp: float | None = None,
    cool: float | None = None,
    iterations: int | None = None,
    columns: Names | None = None,
    samples: Sheet | None = None,
    time_key: str | None = None,
    condition_key: Names | None = None,
    block_key: str | None = None,
    groupby: str | None = None,
    counts: bool | None = None,
    min_count: float = 10,
    layer: str | None = None,
    mask_var: Any = None,
    genes: GeneList | None = None,
    exclude_genes: GeneList | None = None,
    key_added: str = "patterns",
    rng: Seed = 0,
    threads: int | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Test each gene for change over time, and group those that change by shape, from 1 by time of peak.

    Parameters
    ----------
    adata
        Samples x genes, as `exprmix.read` returns it. NaN is a missing value.
    k
        The number of clusters, or "auto" for the least, up to 24, that explains nearly all that recurs in held-out
        samples.
    fdr
        Genes with a larger q-value are "not changing", and 1 clusters all. By default 0.05. Up to 500 genes without
        replicates are taken as chosen already, and all are clustered, if K or an annealing schedule is given.
    method
        By default k-means, or annealing if one of its four options is given.
    scale
        How each gene is scaled first. By default "zscore" for k-means and "minmax" for annealing.
    objective, temp, cool, iterations
        As in `exprmix.anneal`.
    columns
        The samples to use: names, or patterns such as `alpha_*`.
    samples
        A sample sheet (a path or a DataFrame) with a column of sample names, a time and perhaps a condition.
    time_key, condition_key
        The columns of the sample sheet, or of `obs`, that hold times and conditions. By default they are detected
        by name, or read from the samples' names. Samples that share a time and a condition are replicates, and runs
        of one library are summed. Conditions are clustered together, without their offsets. ``condition_key=[]``
        averages over conditions too.
    block_key
        The column with each sample's donor or batch, or each cell's sample. Detected by default; "" means none.
    groupby
        For single cells: the column of `obs` with their times or categories. Each sample's cells are one replicate.
    counts
        Whether the values are raw counts, to be normalised for depth and logged. By default it is detected.
    min_count
        With counts, genes that never reach this many are set aside. In TPM and the like, a count's worth is estimated.
    layer
        Use this layer and not `X`.
    mask_var
        The genes to cluster: a boolean array, or the name of such a column of `var`.
    genes, exclude_genes
        Only these genes are clustered, or none of these: names, patterns such as `MT-*`, or a file of them. All genes
        still serve to normalise and test.
    key_added
        Another name for the result. It replaces both "patterns" and "pattern" below.
    rng
        A seed or a NumPy generator.
    threads
        By default all cores. The result does not depend on it.
    copy
        Return a changed copy, and leave `adata` alone.

    Returns
    -------
    AnnData or None
        The changed copy, if `copy` is true. It shares any matrix that is on disk.

    Writes
    ------
    var["pattern"]
        The cluster, missing for a gene that was set aside.
    var["pattern_score"]
        How firmly the gene belongs, from -1 to 1: its silhouette.
    var["pattern_status"]
        "clustered", or why not.
    var["pattern_qvalue"], var["pattern_interaction_qvalue"]
        For any change over time, and for a change that differs between conditions. Missing where there is no test.
    varm["patterns"], varm["patterns_membership"]
        The courses, genes x time points, on one scale across conditions; and each gene's chance of each cluster.
    varm["patterns_levels"], varm["patterns_samples"]
        Normalised log values of every gene, at each time point and in each sample.
    uns["patterns"]
        `summary` of the clusters, `points` (their conditions and times), `samples`, `centroids`, `params` and `notes`;
        `annealing` and `k_curve` if used.
    varm["patterns_checksums"]
        Checksums of these results. A slot above that holds anything but an unchanged result of this function is
        rejected before the fit.

    Examples
    --------
    >>> import exprmix as em
    >>> course = em.simulate.time_courses((30, 20, 10))
    >>> em.tl.patterns(course, 3)
    >>> course.var["pattern"].value_counts().to_dict()
    {'1': 30, '2': 20, '3': 10}
    """
    if not isinstance(adata, AnnData):
        raise InputError("Pass an AnnData: exprmix.read(path), or anndata.AnnData(frame.T) for genes x times.")
    PatternResult.get_schema(key_added).require_no_conflicts(adata)
    annealing: dict[str, Any] = {"objective": objective, "temp": temp, "cool": cool, "iterations": iterations}
    chosen_method = _resolve_method(method, annealing)
    scaling = scale or {"kmeans": "zscore", "anneal": "minmax"}[chosen_method]
    check_choice(scaling, "scale", tuple(SCALINGS))
    if k != "auto":
        k = check_integer(k, "K, unless it is 'auto',", 1)
    if not min_count >= 0:
        raise InputError(f"min_count must be at least 0, not {min_count}.")
    if fdr is not None and not 0 < fdr <= 1:
        raise InputError(f"The false discovery rate must be above 0 and at most 1, not {fdr}.")
    selected = select_genes(adata.var, mask_var, genes, exclude_genes)
    target = copy_anndata(adata) if copy else adata

    if groupby is None:
        table, design = read_samples(adata, layer, columns, samples, time_key, condition_key, block_key)
    elif columns is None and samples is None and time_key is None:
        table, design, counts = pool_cells(adata, groupby, condition_key, block_key, layer, counts)
    else:
        raise InputError("groupby gives the times, so it cannot be combined with columns, a sample sheet or time_key.")
    with use_threads(threads):
        course = prepare_course(table, design, counts, min_count, are_pools=groupby is not None)
        if fdr is None:
            is_configured = k != "auto" or any(value is not None for value in (temp, cool, iterations))
            is_preselected = is_configured and not course.is_replicated and selected.sum() <= _MAX_PRESELECTED_GENES
            fdr = 1 if is_preselected else FDR_THRESHOLD
        status = select_changing_genes(course, selected, fdr)
        sample_summary = summarize_samples(course)
        mask, is_weighted = status == CLUSTERED, course.tests is not None and (course.is_replicated or fdr < 1)
        schedule = annealing if chosen_method == "anneal" else None
        clusters = cluster_genes(course, mask, k, scaling, schedule, is_weighted, rng)

    tests, missing, names = course.tests, np.full(adata.n_vars, np.nan), build_cluster_names(len(clusters.centroids))
    qvalues, interaction_qvalues = (tests.qvalues, tests.interaction_qvalues) if tests else (missing, missing)
    threshold, seed = FDR_THRESHOLD if fdr == 1 else fdr, rng if isinstance(rng, int) else None
    summary = summarize_clusters(clusters, names, course.layout, interaction_qvalues[mask], threshold)
    PatternResult(
        symbols=get_gene_symbols(adata.var),
        clusters=pd.Categorical.from_codes(_expand_rows(clusters.labels, mask, -1), names),
        scores=_expand_rows(clusters.silhouettes, mask, np.nan),
        status=pd.Categorical(status),
        courses=_expand_rows(clusters.courses, mask, np.nan),
        centroids=clusters.centroids,
        points=course.layout.points,
        unit=course.layout.unit,
        params=PatternParams(
            len(names), chosen_method, scaling, min_count, groupby, layer, time_key, rng=seed, fdr=fdr, **annealing
        ),
        notes=get_captured_messages(),
        k_curve=clusters.k_curve,
        annealing=_build_annealing_record(clusters.annealing) if clusters.annealing else None,
        statistics=PatternStatistics(
            qvalues,
            interaction_qvalues,
            _expand_rows(clusters.memberships, mask, np.nan),
            course.means,
            course.logs[:, course.input_order],
            sample_summary.iloc[course.input_order],
            summary,
            tests.description if tests else "",
        ),
    ).write(target, key_added)
    return target if copy else None


def _resolve_method(method: str | None, annealing: dict[str, Any]) -> str:
    """Return `method`, which by default follows from the `annealing` options, after validating both."""
    given = [name for name, value in annealing.items() if value is not None]
    method = method or ("anneal" if given else "kmeans")
    check_choice(method, "method", ("kmeans", "anneal"))
    if method == "kmeans" and given:
        raise InputError(f"Only annealing takes {format_names(given)}. Leave that out, or use the method 'anneal'.")
    if "objective" in given:
        check_choice(annealing["objective"], "The objective", OBJECTIVES)
    check_schedule(annealing["temp"], annealing["cool"], annealing["iterations"])
    return method


def _expand_rows(values: np.ndarray, mask: np.ndarray, fill_value: float) -> np.ndarray:
    """Return an array with `values` in the rows of `mask`, and `fill_value` in the others."""
    expanded = np.full((len(mask), *values.shape[1:]), fill_value)
    expanded[mask] = values
    return expanded


def _build_annealing_record(result: AnnealResult) -> AnnealingRecord:
    trace = {"iteration": result.trace_iterations, "temperature": result.trace_temperatures, "energy": result.trace}
    schedule = result.schedule._asdict() if result.schedule else {}
    energies = result.start_energy, result.final_energy
    return AnnealingRecord(result.mode, result.objective, *energies, pd.DataFrame(trace), **schedule)
