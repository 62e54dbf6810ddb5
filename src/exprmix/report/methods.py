"""The Methods section of each report: a paragraph with the run's settings, to paste into a paper."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from exprmix import __version__
from exprmix.differential.comparison import Comparison
from exprmix.report.page import Section
from exprmix.stats.qvalues import FDR_THRESHOLD
from exprmix.storage.patterns import PatternResult, PatternStatistics
from exprmix.storage.states import StoredStates
from exprmix.timecourse.layout import has_order

_SOFTWARE = f"exprmix {__version__}"
CLUSTERING_NAMES = {"kmeans": "k-means", "anneal": "simulated annealing"}


def describe_states(stored: StoredStates, comparison: Comparison | None) -> Section:
    record, named_states, k = stored.record, stored.named_states, len(stored.names)
    cell_count = np.count_nonzero(stored.dominant >= 0)
    model = (
        f"The counts of {cell_count:,} cells were modelled with {_SOFTWARE} as negative binomial mixtures of {k} "
        f"expression states, on {len(named_states.states.fitted_genes):,} genes."
    )
    batches = "Each batch had a factor on each gene." * bool((named_states.states.model.batch_factors != 1).any())
    if stored.clusters is None:
        return _build_section(model, "The states were those of an earlier fit, and were held fixed.", batches)
    sentences = [
        model,
        "The number of states was that supported by held-out cells." * (record.k_curve is not None),
        batches,
        f"Cells were grouped into {stored.clusters.nunique()} clusters by Louvain's method, on a graph of shared",
        "neighbours in the fitted expression.",
    ]
    if record.markers_params:
        sentences.append(
            f"Markers were at least {record.markers_params['fold_change']:g} times higher in their state than in the "
            f"others, at a false discovery rate of {FDR_THRESHOLD:.0%}."
        )
    if comparison:
        sentences.append(
            f"Conditions were compared with {comparison.reference} between samples, by moderated quasi-likelihood F "
            "tests on each group's numbers of cells and pooled counts."
        )
    return _build_section(*sentences)


def describe_patterns(result: PatternResult, statistics: PatternStatistics) -> Section:
    params, n_tested = result.params, np.count_nonzero(~np.isnan(statistics.qvalues))
    scaling = {"zscore": "z-scored", "minmax": "min-max scaled", "none": "unscaled"}[params.scale]
    selection = f"that changed at a false discovery rate of {params.fdr:g} " * bool(n_tested and params.fdr < 1)
    offsets = ", without constant offsets between conditions" * (result.points["condition"].nunique() > 1)
    clustering = (
        f"The {scaling} courses of the {result.clusters.notna().sum():,} genes {selection}were grouped into {params.k} "
        f"clusters by {CLUSTERING_NAMES[params.method]}{offsets}."
    )
    subject = "Time courses" if has_order(result.points) else "Profiles"
    return _build_section(
        f"{subject} of {len(statistics.samples)} samples were analysed with {_SOFTWARE}.",
        statistics.test,
        clustering if params.k else f"No gene changed at a false discovery rate of {params.fdr:g}.",
        "The number of clusters was chosen from the variance that they explained." * (result.k_curve is not None),
    )


def describe_labels(n_labels: int) -> Section:
    return _build_section(
        f"Cells were given one of a reference's {n_labels} labels with {_SOFTWARE}, by a linear discriminant in the",
        "reference's principal components, after the shift between the data sets had been estimated from pooled",
        "clusters and removed. Clusters that resembled no label, or that differed from their label's nearest",
        "cluster by more than the variation within the label, were left unassigned.",
    )


def describe_fractions(metadata: Mapping[str, Any]) -> Section:
    spots = (
        "Those effects were estimated from each slide's pooled spots, and each spot was then fitted by its negative "
        "binomial likelihood."
    )
    return _build_section(
        f"The fractions of {len(metadata['summary'])} cell types were estimated with {_SOFTWARE}, on",
        f"{len(metadata['genes']):,} marker genes, allowing for a log-normal effect of the platform on each gene.",
        spots
        if metadata["spots"]
        else "RNA of other types was estimated by quantile regression on type-specific genes.",
        "Shares of RNA were converted to fractions of cells by each type's mean total in the reference.",
    )


def _build_section(*sentences: str) -> Section:
    return Section("Methods", [" ".join(filter(None, sentences))])
