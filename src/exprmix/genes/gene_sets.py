"""Matching of gene sets to the genes of a data set, by id or symbol."""

from collections.abc import Iterable, Mapping
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd

from exprmix._core.identifiers import get_gene_identifiers, match_names
from exprmix._core.messages import InputError, format_names, suppress_messages
from exprmix.io import read_gene_sets

GeneSets = Mapping[str, Iterable[str]] | str | PathLike[str]


def load_gene_sets(path: PathLike[str] | None, var: Any) -> dict[str, list[str]] | None:
    """Return the gene sets in `path`. Raise `InputError`, before any fit, if they match no gene of `var`."""
    if path is None:
        return None
    sets = read_gene_sets(path)
    with suppress_messages():
        match_gene_sets(sets, var)
    return sets


def match_gene_sets(gene_sets: GeneSets, var: Any) -> pd.DataFrame:
    """Return the distinct (gene_set, gene) pairs, with genes named as in `var.index`. Raise `InputError` if none."""
    sets = gene_sets if isinstance(gene_sets, Mapping) else read_gene_sets(gene_sets)
    if string_sets := [name for name, names in sets.items() if isinstance(names, str)]:
        raise InputError(
            f"Each gene set must be a list of genes, but {format_names(string_sets)} is one piece of text."
        )
    pairs = [(str(name), str(gene)) for name, names in sets.items() for gene in names]
    pairs_table = pd.DataFrame(pairs, columns=["gene_set", "gene"], dtype=object)
    codes, names = pd.factorize(pairs_table["gene"])
    identifiers = get_gene_identifiers(var)
    identifiers = identifiers[~identifiers.index.duplicated()]  # rows of one name, such as probes, are one gene
    indices = match_names(names, identifiers, "genes")
    # A match is one to one, but one set may give a gene's id and another its symbol.
    needs_retry = (indices < 0) & names.isin(np.append(identifiers.to_numpy(object), identifiers.index))
    with suppress_messages():
        indices[needs_retry] = match_names(names[needs_retry], identifiers, "genes")
    if not (is_matched := indices[codes] >= 0).any():
        raise InputError(
            f"The gene sets name none of the genes. They have {format_names(names, 3) or 'no genes'}, and the data "
            f"has {format_names(identifiers.index, 3)}. Use sets with the same kind of identifier."
        )
    return (
        pairs_table[is_matched]
        .assign(gene=identifiers.index.to_numpy(object)[indices[codes[is_matched]]])
        .drop_duplicates()
    )
