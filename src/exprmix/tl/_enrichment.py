"""`tl.enrichment`: over-representation of gene sets in each pattern, or among each state's markers."""

import numpy as np
import pandas as pd
import scipy  # scipy.stats loads on first use: it is slow to import
from anndata import AnnData

from exprmix._core.identifiers import get_gene_identifiers, get_gene_symbols
from exprmix._core.messages import InputError
from exprmix.genes.gene_sets import GeneSets, match_gene_sets
from exprmix.stats.qvalues import FDR_THRESHOLD, compute_qvalues
from exprmix.storage.patterns import PatternResult


def enrichment(adata: AnnData, gene_sets: GeneSets, *, key: str = "patterns", min_size: int = 2) -> pd.DataFrame:
    """Test each group of genes against each gene set, by the hypergeometric test.

    The background is the genes that were analysed (those clustered, or those tested as markers), not the genome.

    Parameters
    ----------
    adata
        Holds the result of `tl.patterns`, or states with their markers.
    gene_sets
        Lists of genes by name, or the path of a GMT file. Genes are matched to the ids and symbols in `var`, and case
        is ignored if that matches most of them.
    key
        The result in `uns`. A state's group is its markers with q-value <= 0.05 and a positive fold change.
    min_size
        Sets with fewer genes in the background are not tested.

    Returns
    -------
    DataFrame
        One row for each group and set that share a gene, by group and then p-value: `group`, `gene_set`, `overlap`,
        `group_size`, `set_size`, `fold_enrichment`, `pvalue`, `qvalue` and the shared `genes`, by symbol where `var`
        has symbols. The q-values are Benjamini-Hochberg's over all pairs, those that share nothing included.

    Examples
    --------
    >>> import exprmix as em
    >>> course = em.tl.patterns(em.simulate.time_courses((30, 20, 10)), 3, copy=True)
    >>> late = course.var_names[course.var["true_pattern"] == "3"]
    >>> em.tl.enrichment(course, {"late": late})[["group", "gene_set", "overlap"]]
      group gene_set  overlap
    0     3     late       10
    """
    members, background = _read_gene_groups(adata, key)
    var = get_gene_identifiers(adata.var)
    var = var[~var.index.duplicated()]
    var = var.reindex(var.index.union(background, sort=False), fill_value="")  # markers may name removed genes
    sets = match_gene_sets(gene_sets, var)
    sets = sets[sets["gene"].isin(background)]
    sets = sets[sets.groupby("gene_set")["gene"].transform("size") >= min_size]
    overlaps = members.merge(sets, on="gene").groupby(["group", "gene_set"], observed=True, sort=False)["gene"]
    table = overlaps.size().rename("overlap").reset_index()
    table["group_size"] = members["group"].value_counts()[table["group"]].to_numpy()
    table["set_size"] = sets["gene_set"].value_counts()[table["gene_set"]].to_numpy()
    table["fold_enrichment"] = table["overlap"] * len(background) / (table["group_size"] * table["set_size"])
    triples, inverse = np.unique(table[["overlap", "set_size", "group_size"]], axis=0, return_inverse=True)
    unique_pvalues = scipy.stats.hypergeom.sf(triples[:, 0] - 1, len(background), *triples.T[1:])
    table["pvalue"] = unique_pvalues[inverse.ravel()].clip(0, 1)
    pvalues = np.ones(max(1, members["group"].nunique() * sets["gene_set"].nunique()))
    pvalues[: len(table)] = table["pvalue"]
    table["qvalue"] = compute_qvalues(pvalues)[: len(table)]
    symbols = get_gene_symbols(var).to_numpy(object)[var.index.get_indexer(overlaps.obj)]
    names = symbols[np.argsort(overlaps.ngroup().to_numpy(), kind="stable")].tolist()
    ends = table["overlap"].cumsum()
    table["genes"] = [", ".join(names[end - size : end]) for end, size in zip(ends, table["overlap"], strict=True)]
    return table.sort_values(["group", "pvalue", "gene_set"], ignore_index=True)


def _read_gene_groups(adata: AnnData, key: str) -> tuple[pd.DataFrame, pd.Index]:
    """Return the distinct (group, gene) pairs of the result under `key`, and its background genes."""
    result = adata.uns.get(key, {})
    if "markers" in result:
        markers = result["markers"]
        group, genes = markers["state"].astype("category"), markers["gene"]
        is_tested = (markers["expression"] > 0).groupby(genes.to_numpy()).transform("any").to_numpy()
        is_member = (markers["qvalue"] <= FDR_THRESHOLD) & (markers["log2_fold_change"] > 0)
    elif key == "states" or (result and not PatternResult.is_stored(adata, key)):
        raise InputError(f"There are no markers under uns[{key!r}]. Run exprmix.tl.states and tl.markers first.")
    else:
        group, genes = pd.Series(PatternResult.read(adata, key).clusters), adata.var_names
        is_tested = is_member = group.notna().to_numpy()
    pairs = pd.DataFrame({"group": group.array, "gene": np.asarray(genes.astype(str), object)})
    return pairs[np.asarray(is_member)].drop_duplicates(), pd.Index(pairs["gene"][is_tested].unique())
