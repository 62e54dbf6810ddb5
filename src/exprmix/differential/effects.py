"""Tests of abundance and expression, with false discovery rates that allow for traits of donors.

A trait such as sex or an HLA allele switches genes on in some donors. Where it happens to follow the conditions, those
genes have a large change and a small variance, and no model of one gene can tell them from a real effect.
"""

from math import comb

import numpy as np
import pandas as pd

from exprmix.design.samples import Design
from exprmix.stats.depth import compute_size_factors
from exprmix.stats.moderated_tests import QuasiLikelihoodTest
from exprmix.stats.qvalues import FDR_THRESHOLD, compute_qvalues

NON_GENE_COUNT = 1e12  # the gene count of a feature that is no set of genes, so that no trait can account for it
_TRAIT_GENE_COUNT = 10  # the genes that one trait switches: for sex, XIST and the commonly expressed genes of Y
_MIN_GENE_TOTAL, _MIN_EXPRESSING_SAMPLES = 10, 2
_EFFECT_COLUMNS = ("log2_fold_change", "lower", "upper", "pvalue")
_NULL_COLUMNS = ("decoy_pvalue", "decoy_weight", "split_probability")  # consumed by `add_qvalues`


def estimate_effects(
    design: Design,
    is_present: np.ndarray,
    counts: np.ndarray,
    sizes: np.ndarray,
    features: pd.DataFrame,
    overdispersion: np.ndarray | float = 1.0,
) -> pd.DataFrame:
    """Return `features` with their effects, repeated for each condition that the samples in `is_present` can test.

    `counts` is features x samples. `sizes` are its exposures, per sample or per entry.
    """
    (matrix, conditions), reference = design.build_contrast_matrix(is_present), design.condition_levels[0]
    if not conditions or not len(counts):
        labels = dict.fromkeys(("condition", "reference"), np.empty(0, object))
        return features[:0].assign(**labels, **dict.fromkeys(_EFFECT_COLUMNS + _NULL_COLUMNS, np.empty(0)))
    test = QuasiLikelihoodTest(counts[:, is_present], sizes[..., is_present], matrix, overdispersion)
    term_count, sample_counts = matrix.terms.shape[1], pd.Series(design.conditions)[is_present].value_counts()
    decoy_pvalues, outlier_probabilities = test.compute_decoys()
    effects, tables = test.estimate_effects(range(term_count - len(conditions), term_count)), []
    for condition, effect in zip(conditions, effects, strict=True):
        arm_sizes = int(sample_counts[reference]), int(sample_counts[condition])
        table = features.assign(condition=condition, reference=reference, **vars(effect), decoy_pvalue=decoy_pvalues)
        table["decoy_weight"] = outlier_probabilities * _compute_match_probability(*arm_sizes)
        table["split_probability"] = _compute_split_probability(*arm_sizes)
        tables.append(table)
    return pd.concat(tables)


def add_qvalues(table: pd.DataFrame, feature_key: str, gene_counts: np.ndarray | float) -> pd.DataFrame:
    """Return `table`, from `estimate_effects`, with a `qvalue` column that holds over all its rows together.

    `feature_key` is the column that names what each row tests, and `gene_counts` has the number of genes behind each
    row's feature, or `NON_GENE_COUNT`. Benjamini and Hochberg's rate gains two terms:

    - Outlying rows whose variation did not follow the conditions show how common such rows are. Each is a decoy, which
      counts as false from the p-value that it would have had, with the probability that a trait follows the conditions.
    - A trait that did follow them leaves no decoy. So the rate of a list is at least the share of its genes that one
      trait can account for, times the probability of the observed split of the samples.
    """
    table = table.reset_index(drop=True)
    pvalues, decoys = table["pvalue"].to_numpy(float), table.sort_values("decoy_pvalue")
    decoy_counts = np.append(0, decoys["decoy_weight"].to_numpy(float).cumsum())
    false_counts = decoy_counts[decoys["decoy_pvalue"].searchsorted(pvalues, "right")]
    ranked = table.assign(qvalue=compute_qvalues(pvalues + false_counts / max(len(table), 1)), gene_count=gene_counts)
    ranked = ranked.sort_values("pvalue", kind="stable")
    ranked["gene_count"] = ranked["gene_count"].mask(ranked.duplicated(["condition", feature_key]), 0)
    trait_shares = (_TRAIT_GENE_COUNT / ranked.groupby("condition")["gene_count"].cumsum()).clip(upper=1)
    ranked["qvalue"] = ranked["qvalue"].clip(lower=trait_shares * ranked["split_probability"])
    qvalues = ranked[::-1].groupby(["condition", "split_probability"])["qvalue"].cummin()
    return table.drop(columns=[*_NULL_COLUMNS]).assign(qvalue=qvalues)


def _compute_match_probability(first_size: int, second_size: int) -> float:
    """Return a bound, over all frequencies of a binary trait, on the chance that it is in exactly one whole arm."""
    frequency = first_size / (first_size + second_size)
    return 2 * frequency**first_size * (1 - frequency) ** second_size


def _compute_split_probability(first_size: int, second_size: int) -> float:
    """Return the smallest two-sided p-value of a permutation test between arms of these sizes."""
    return (1 + (first_size == second_size)) / comb(first_size + second_size, first_size)


def compare_abundance(design: Design, cell_counts: np.ndarray, groups: list[str]) -> pd.DataFrame:
    """Return the change in abundance of each of `groups`, from `cell_counts` (groups x samples).

    Shares sum to one, so each group is measured against the stable groups. The most significant group is removed from
    those, repeatedly, while at least half of the groups remain.
    """
    is_stable, features = np.ones(len(groups), bool), pd.DataFrame({"group": groups})
    is_present = (cell_counts.sum(0) > 0) & (len(groups) > 1)
    while True:
        stable_counts = cell_counts[is_stable].sum(0) - cell_counts * is_stable[:, None] + 0.5
        table = estimate_effects(design, is_present, cell_counts, stable_counts, features)
        if len(groups) == 2:  # only their ratio is identifiable, and it is attributed to the smaller
            table.loc[table.index == cell_counts.sum(1).argmax(), [*_EFFECT_COLUMNS]] = 0, 0, 0, 1
        qvalues = add_qvalues(table, "group", NON_GENE_COUNT)["qvalue"].to_numpy()
        changed = table[is_stable[table.index] & (qvalues <= FDR_THRESHOLD)]
        if changed.empty or is_stable.sum() - 1 < max(len(groups) / 2, 2):
            break
        is_stable[changed.index[changed["pvalue"].argmin()]] = False
    shares = pd.DataFrame((cell_counts / np.maximum(cell_counts.sum(0), 1)).T[is_present], columns=groups)
    means = shares.groupby(np.array(design.conditions, object)[is_present]).mean()
    table["reference_share"] = [means.loc[design.condition_levels[0], group] for group in table["group"]]
    table["share"] = [means.loc[pair] for pair in zip(table["condition"], table["group"], strict=True)]
    return add_qvalues(table.sort_index(kind="stable"), "group", NON_GENE_COUNT)


def compute_effective_totals(counts: np.ndarray) -> np.ndarray:
    """Return the size factors of `counts` (samples x genes) on the scale of their totals; 0 for an empty sample."""
    totals = counts.sum(1, dtype=float)
    if (is_present := totals > 0).any():
        factors = compute_size_factors(counts[is_present].T.astype(float), [])
        totals[is_present] = factors * np.exp(np.log(totals[is_present]).mean())
    return totals


def compare_expression(design: Design, counts: np.ndarray, scatter: np.ndarray, genes: pd.DataFrame) -> pd.DataFrame:
    """Return the effects of the `genes` with enough `counts` (samples x genes), a filter that ignores the conditions.

    `scatter` is each gene's sum of squares of cells around their sample's level.
    """
    totals, sizes = counts.sum(0, dtype=float), compute_effective_totals(counts)
    is_tested = totals >= max(_MIN_GENE_TOTAL, np.count_nonzero(sizes) / 2)
    is_tested &= (counts > 0).sum(0) >= _MIN_EXPRESSING_SAMPLES
    features = genes[is_tested].assign(expression=1e4 * totals[is_tested] / max(totals.sum(), 1))
    # Counts from a transcriptional burst in a few cells carry only the information of those cells.
    overdispersion = np.maximum(scatter[is_tested] / totals[is_tested], 1)
    table = estimate_effects(design, sizes > 0, counts[:, is_tested].T.astype(float), sizes, features, overdispersion)
    return table.sort_values("pvalue", kind="stable")
