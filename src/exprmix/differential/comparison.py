"""Compares conditions in abundance, programme activity and expression, from counts pooled by group and sample."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from exprmix._core.messages import format_names, get_captured_messages, log_note
from exprmix.design.samples import Design
from exprmix.differential.effects import (
    NON_GENE_COUNT,
    add_qvalues,
    compare_abundance,
    compare_expression,
    compute_effective_totals,
    estimate_effects,
)
from exprmix.stats.qvalues import FDR_THRESHOLD, compute_qvalues, select_significant

_MIN_CELLS = 3  # of a group in a sample, for the test of expression
_MIN_STATE_SHARE = 0.05  # of a group's counts, for the test of a state's activity
_TITLE_GENE_COUNT = 3
_MAX_RESPONSE_AXES, _MIN_RESPONSE_GENES, _MAX_RESPONSE_GENES = 5, 5, 200
_MIN_MEAN_COUNT, _MIN_CORRELATION, _MIN_FOLD_CHANGE = 3, 0.7, 2.0  # of a gene in a response
_SIGN_FLIP_COUNT = 5


@dataclass
class Comparison:
    """What differs between each condition and the reference.

    The three tables of tests have the `log2_fold_change` of `condition` over `reference`, its 95% interval `lower` to
    `upper`, `pvalue`, and `qvalue`: the false discovery rate over the whole table, allowing for traits of donors.

    Attributes
    ----------
    abundance
        By `group`: are there more such cells, against the groups that hold steady? With the mean shares of cells,
        `reference_share` and `share`.
    activity
        By `group` and `state`: does more of these cells' RNA belong to this programme? With its `title`.
    expression
        By `group` and `gene`: which genes change? With their mean `expression`, per 10,000 counts.
    programmes
        By `state`: its `title` and, for a response, its `genes`.
    samples
        By `group` and `sample`: its `condition`, any `block`, its `cells` and their `share`, and each programme's
        share of their counts.
    reference, notes
        The condition that the others are compared with; the messages on defaults and untested groups.
    """

    abundance: pd.DataFrame
    activity: pd.DataFrame
    expression: pd.DataFrame
    programmes: pd.DataFrame
    samples: pd.DataFrame
    notes: list[str]

    @property
    def conditions(self) -> list[str]:
        """The names of the conditions, with the reference first."""
        return [*self.samples["condition"].cat.categories]

    @property
    def reference(self) -> str:
        return self.conditions[0]


@dataclass
class Pseudobulk:
    """The cells of each group, pooled by sample."""

    groups: list[str]
    samples: list[str]
    cell_counts: np.ndarray  # groups x samples
    counts: np.ndarray  # groups x samples x genes
    scatter: np.ndarray  # groups x genes: the sum of squares of cells around their sample's level
    genes: pd.DataFrame  # "gene", and "symbol" where those differ
    state_counts: np.ndarray  # groups x samples x shared states: the counts that each explains
    state_titles: pd.Series


def compare_conditions(design: Design, pools: Pseudobulk) -> Comparison:
    """Return the tests of abundance, activity and expression between the conditions of `design`."""
    totals = pools.counts.sum(2, dtype=float)
    programmes, programme_counts = _build_programmes(design, pools)
    titles = programmes["title"].reset_index()
    activity_tables, expression_tables, untested_groups = [], [], []
    for index, (group, total, explained) in enumerate(zip(pools.groups, totals, programme_counts, strict=True)):
        is_used = explained.sum(0) > np.where(programmes["genes"] == "", _MIN_STATE_SHARE * total.sum(), 0)
        effects = estimate_effects(design, total > 0, explained.T[is_used], total, titles[is_used])
        activity_tables.append(effects.assign(group=group))
        # Counts from one or two cells reflect which cells were captured, and not their sample.
        counts = pools.counts[index] * (pools.cell_counts[index, :, None] >= _MIN_CELLS)
        effects = compare_expression(design, counts, pools.scatter[index], pools.genes)
        expression_tables.append(effects.assign(group=group))
        if len(design.build_contrast_matrix(counts.any(1))[1]) < len(design.condition_levels) - 1:
            untested_groups.append(group)
    if untested_groups:
        log_note(
            "These groups were not tested for genes in every condition, since too few samples have "
            f"{_MIN_CELLS} of their cells: {format_names(untested_groups, 50)}."
        )
    if len(pools.groups) == 2:
        log_note("Two groups show only their ratio, so any change in abundance is put down to the smaller.")
    activity, expression = _combine_activity(activity_tables, programmes), _combine_expression(expression_tables)
    abundance = compare_abundance(design, pools.cell_counts, pools.groups)
    shares = programme_counts / np.where(totals > 0, totals, np.nan)[..., None]
    samples = _tabulate_samples(design, pools, shares, programmes.index)
    return Comparison(abundance, activity, expression, programmes, samples, get_captured_messages())


def _tabulate_samples(design: Design, pools: Pseudobulk, shares: np.ndarray, programmes: pd.Index) -> pd.DataFrame:
    """Return `Comparison.samples`. `shares` is groups x samples x `programmes`."""
    index = pd.MultiIndex.from_product([pools.groups, pd.Index(pools.samples, dtype=object)], names=["group", "sample"])
    table, group_count = pd.DataFrame(index=index), len(pools.groups)
    table["condition"] = pd.Categorical(design.conditions * group_count, design.condition_levels)
    if design.blocks:
        table["block"] = pd.Categorical(design.blocks * group_count, pd.Index(design.block_levels, object))
    table["cells"] = pools.cell_counts.ravel()
    table["share"] = (pools.cell_counts / np.maximum(pools.cell_counts.sum(0), 1)).ravel()
    columns = [f"state {name}" for name in programmes]
    return table.join(pd.DataFrame(shares.reshape(len(index), -1), index, columns)).reset_index()


def _combine_activity(tables: list[pd.DataFrame], programmes: pd.DataFrame) -> pd.DataFrame:
    table = pd.concat(tables)
    gene_counts = programmes["genes"].map(lambda genes: len(genes.split(", ")) if genes else NON_GENE_COUNT)
    table = add_qvalues(table, "state", gene_counts[table["state"]].to_numpy(float))
    return table[["group", *table.columns.drop("group")]]


def _combine_expression(tables: list[pd.DataFrame]) -> pd.DataFrame:
    table = add_qvalues(pd.concat(tables), "gene", 1.0)
    candidates = table[compute_qvalues(table["pvalue"].to_numpy(float)) <= FDR_THRESHOLD].sort_values("pvalue")
    if len(candidates) and select_significant(table).empty:
        names = format_names(candidates.get("symbol", candidates["gene"]).unique())
        log_note(
            f"No gene is called. These have small p-values: {names}. But with these few samples, differences "
            "between donors such as sex or genotype often give such a list."
        )
    return table[["group", *table.columns.drop("group")]]


def _build_programmes(design: Design, pools: Pseudobulk) -> tuple[pd.DataFrame, np.ndarray]:
    """Return a table of the responses and then the shared states, and their counts (groups x samples x programmes)."""
    responses, symbols = _find_responses(design, pools.counts), pools.genes.iloc[:, -1].to_numpy(str)
    names = [*(f"response {number + 1}" for number in range(len(responses))), *pools.state_titles.index]
    titles = [*(", ".join(symbols[genes[:_TITLE_GENE_COUNT]]) for genes in responses), *pools.state_titles]
    members = [", ".join(symbols[genes]) for genes in responses] + [""] * len(pools.state_titles)
    counts = np.dstack([*(pools.counts[:, :, genes].sum(2, dtype=float) for genes in responses), pools.state_counts])
    return pd.DataFrame({"title": titles, "genes": members}, pd.Index(names, dtype=object, name="state")), counts


def _find_responses(design: Design, counts: np.ndarray) -> list[np.ndarray]:
    """Return the gene indices, strongest first, of each set that covaries between samples in most groups of cells.

    `counts` is groups x samples x genes. The conditions are not used, so a response can be tested on the same samples.
    """
    genes = np.flatnonzero(counts.sum((0, 1)) >= _MIN_MEAN_COUNT * counts.shape[1])
    if len(genes) < 2 * _MIN_RESPONSE_GENES:
        return []
    sizes = np.array([*map(compute_effective_totals, counts)])
    changes, variances, gene_weights = _average_log_changes(counts[:, :, genes], sizes)
    changes = design.remove_nuisances(changes)
    norms = np.linalg.norm(changes, axis=0) + 1e-12
    scaled = changes / np.hypot(norms, np.sqrt(variances.sum(0)))
    eigenvalues, scores = (array[..., ::-1] for array in np.linalg.eigh(scaled @ scaled.T))
    axis_count = min(np.count_nonzero(eigenvalues > _estimate_null_eigenvalue(scaled, design)), _MAX_RESPONSE_AXES)
    responses, is_unassigned = [], np.ones(len(genes), bool)
    for score in scores.T[:axis_count]:
        slopes = score @ changes
        is_member = np.abs(slopes) > _MIN_CORRELATION * norms
        is_member &= np.abs(slopes) * np.ptp(score) > np.log(_MIN_FOLD_CHANGE)
        is_member &= np.square(slopes) > 9 * (np.square(score) @ variances)
        strength = np.abs(slopes) * gene_weights
        # The genes that rise along an axis and those that fall are separate responses.
        directions = [np.flatnonzero(is_member & is_unassigned & (sign * slopes > 0)) for sign in (1, -1)]
        for members in sorted(directions, key=lambda members: -strength[members].sum()):
            if len(members) >= _MIN_RESPONSE_GENES:
                responses.append(genes[members[np.argsort(-strength[members], kind="stable")[:_MAX_RESPONSE_GENES]]])
                is_unassigned[members] = False
    return responses


def _average_log_changes(counts: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return log changes averaged over groups and their variances (samples x genes), and each gene's total weight."""
    total, precision = np.zeros((2, *counts.shape[1:]))
    gene_weights = np.zeros(counts.shape[2])
    for group_counts, size in zip(counts, sizes, strict=True):
        expected = np.outer(size, group_counts.sum(0)) / max(size.sum(), 1)
        weights = expected / (1 + 0.2 * expected)  # saturates, so that the deepest group does not dominate
        logs = np.log((group_counts + 0.5) / (expected + 0.5))
        total += weights * (logs - (weights * logs).sum(0) / (weights.sum(0) + 1e-12))
        precision += weights
        gene_weights += weights.mean(0)
    return total / (precision + 0.5), 1 / (precision + 0.5), gene_weights


def _estimate_null_eigenvalue(scaled: np.ndarray, design: Design) -> float:
    """Return the largest eigenvalue of `scaled` (samples x genes) after random sign flips make genes independent."""
    rng, largest = np.random.default_rng(0), 0.0
    for _ in range(_SIGN_FLIP_COUNT):
        flipped = design.remove_nuisances(scaled * rng.choice([-1, 1], scaled.shape))
        flipped *= np.linalg.norm(scaled, axis=0) / (np.linalg.norm(flipped, axis=0) + 1e-12)
        largest = max(largest, float(np.linalg.eigvalsh(flipped @ flipped.T)[-1]))
    return largest
