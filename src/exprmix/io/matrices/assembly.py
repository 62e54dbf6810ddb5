"""Assembly of an AnnData from a file's parts: matrices, annotation columns, features and assays."""

import re
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from exprmix._core.identifiers import normalize_heading
from exprmix._core.messages import InputError, format_names, format_option, log_note, log_warning
from exprmix._core.validation import check_pointers, check_sparse_structure
from exprmix.io.errors import build_corruption_error, check_name_count
from exprmix.io.features import classify_declared_types, get_gene_mask
from exprmix.io.options import select_choice
from exprmix.io.tables.layout import GENE_ID_HEADING
from exprmix.io.values.counts import COUNTS_NAME

# Normalised assay names. Those of RNA are in order of preference.
_RNA_ASSAYS = ("rna|gex|geneexpression", "originalexp|spatial|xenium|vizgen|nanostring")
_DERIVED_ASSAY = re.compile(r"sct.*|.*sct|integrated.*|mnnreconstructed|alra|magic.*")


class UnreadableMatrixError(InputError):
    """The matrix is valid, but only R can read its values."""


def downcast_floats(values: np.ndarray) -> np.ndarray:
    """Return `values` as float32 if that is lossless, and otherwise as float64."""
    with np.errstate(over="ignore"):
        single = values.astype(np.float32, copy=False)
    return single if single is values or (single == values).all() else values.astype(np.float64, copy=False)


def compact_matrix(matrix: sparse.csr_matrix) -> sparse.csr_matrix:
    matrix.data = downcast_floats(np.require(matrix.data, requirements="W"))
    matrix.eliminate_zeros()
    return matrix


def build_csr(values: np.ndarray, indices: np.ndarray, pointers: np.ndarray, shape: tuple[int, int]) -> Any:
    """Return a CSR matrix of the arrays that a file stores, after validating them."""
    if indices.dtype.kind not in "iu" or pointers.dtype.kind not in "iu":
        raise build_corruption_error("the indices of a sparse matrix are not all integers")
    check_pointers(pointers, len(indices), len(values))
    return check_sparse_structure(sparse.csr_matrix((downcast_floats(values), indices, pointers), shape))


def make_unique_name(name: str, existing: Container[str]) -> str:
    while name in existing:
        name += "_"
    return name


def convert_factor(codes: np.ndarray, levels: np.ndarray, *, ordered: bool = False) -> pd.Categorical:
    """Return an R factor, whose `codes` are 1-based or NaN. Unlike pandas, R allows NA and repeats among `levels`."""
    if ((codes < 1) | (codes > len(levels))).any():
        raise build_corruption_error("a factor's value is none of its levels")
    indices, categories = pd.factorize(levels)
    return pd.Categorical.from_codes(
        np.r_[-1, indices][np.nan_to_num(codes).astype(int)], pd.Index(categories), ordered
    )


def convert_logical(values: np.ndarray) -> Any:
    return pd.array(values, "boolean") if np.isnan(values).any() else values.astype(bool)


def build_annotation(names: list[str], size: int, columns: Iterable[tuple[str, Any]], noun: str) -> pd.DataFrame:
    """Return the `obs` or `var` of `size` cells or genes. A column whose values are None is omitted, with a note."""
    if not names and size:
        log_warning(f"The {noun} have no names, so they are numbered.")
        names = [str(number) for number in range(1, size + 1)]
    check_name_count(len(names), size, noun)
    data, omitted = dict[str, Any](), []
    for name, values in columns:
        if values is None:
            omitted.append(name)
            continue
        check_name_count(len(values), size, f"{noun} in the column {name!r}")
        if (heading := make_unique_name(name, data)) != name:
            log_note(f"The {noun} have several columns {name!r}, so one is now {heading!r}.")
        data[heading] = values
    if omitted:
        log_note(f"Left out annotation of the {noun} that is not one value each: {format_names(omitted)}.")
    return pd.DataFrame(data, index=pd.Index(names, dtype=str))


def select_gene_expression(adata: AnnData, genome: str | None) -> AnnData:
    """Return the features of `adata` that ``var["feature_types"]`` declares as genes, of `genome` or of all genomes."""
    types = adata.var.filter(["feature_types"]).reset_index(drop=True)
    if len(other_types := classify_declared_types(types)[0]) and all(other_types):
        raise InputError(f"it has no Gene Expression features, only {format_names(dict.fromkeys(other_types))}.")
    mask = get_gene_mask(types)
    genomes = list(filter(None, adata.var["genome"][mask].unique())) if "genome" in adata.var else []
    if genome is not None and not genomes:
        raise InputError("it does not say which genome its genes are from. Leave out --genome (genome=).")
    if genome is not None:
        mask &= (adata.var["genome"] == select_choice(genomes, genome, "genome")).to_numpy()
        log_note(f"Kept the genes of the genome {genome}.")
    elif len(genomes) > 1:
        log_note(f"Kept the genes of every genome ({format_names(genomes)}). To keep one, pass --genome (genome=).")
    return adata if mask.all() else AnnData(adata.X[:, mask], adata.obs, adata.var[mask])


def select_assay(
    names: Sequence[str], requested: str | None, noun: str, derived: Collection[str] = (), default: str | None = None
) -> str:
    """Return `requested`, or else the RNA assay among `names`, or else `default` or the only one.

    SCTransform's corrected counts are integers, so only an assay's name or its class (`derived`) identifies them.
    """
    if not names:
        raise InputError(f"it holds no {noun}.")
    measured = [name for name in names if name not in derived and not _DERIVED_ASSAY.fullmatch(normalize_heading(name))]
    if requested is None and not measured:
        raise InputError(
            f"it holds only corrected or integrated values ({format_names(names)}), and the model needs raw counts. "
            f"Save the object with its RNA assay. To read them anyway, pass {format_option('sample', names[0])}."
        )
    matches = ([name for name in measured if re.fullmatch(rna, normalize_heading(name))] for rna in _RNA_ASSAYS)
    preferred = next(filter(None, matches), [name for name in measured if name == default] or measured)
    selected = preferred[0] if requested is None and len(preferred) == 1 else select_choice(names, requested, "sample")
    log_selection(noun, selected, names)
    if selected not in measured:
        log_warning(f"The {noun} {selected} holds corrected or integrated values, not raw counts.")
    return selected


def log_selection(noun: str, selected: str, names: Iterable[str]) -> None:
    others = format_names(name for name in names if name != selected)
    log_note(f"Using the {noun} {selected}." + f" --sample (sample=) picks another: {others}." * bool(others))


def select_main_layer(names: Collection[str]) -> str:
    """Return the one of `names` that denotes counts, or else the first."""
    if not names:
        raise InputError("its assay holds neither counts nor other expression values. Save it with its counts.")
    return min(names, key=lambda name: (name != "counts", not COUNTS_NAME.fullmatch(name)))


def assemble_assay(loaders: Mapping[str, Callable[[], Any]], obs: pd.DataFrame, var: pd.DataFrame) -> AnnData:
    """Return an AnnData with the main layer as X. Each of `loaders` returns one layer as cells x genes."""
    main, layers = select_main_layer(loaders), {}
    for name, load in loaders.items():
        try:
            layers[name] = load()
        except UnreadableMatrixError as error:
            if name == main:
                raise
            log_note(f"Left out the layer {name}: {error}")
    matrix = layers.pop(main)
    check_name_count(len(obs), matrix.shape[0], "cells")
    check_name_count(len(var), matrix.shape[1], "genes")
    if mismatched := [name for name, layer in layers.items() if layer.shape != matrix.shape]:
        log_note(f"Left out layers that cover other cells or genes than {main}: {format_names(mismatched)}.")
    id_columns = [name for name in var if name == "ID" or GENE_ID_HEADING.fullmatch(normalize_heading(name))]
    if id_columns and "gene_ids" not in var:
        var["gene_ids"] = var[id_columns[0]]
    log_note(f"X is its layer {main}.")
    layers = {name: layer for name, layer in layers.items() if name not in mismatched}
    return AnnData(matrix, obs, var, layers=layers, uns={"read": {"layer_in_x": main}})
