"""Classification of the features of a matrix as genes or other types, for every format."""

import re
from collections import Counter
from itertools import product
from typing import Any

import numpy as np

from exprmix._core.identifiers import get_gene_symbols, normalize_heading
from exprmix._core.messages import format_names, log_note, log_warning
from exprmix._core.validation import get_column

# Normalised headings and values of the columns that hold feature types.
_TYPE_HEADING = (
    r"(feature|library|assay|data)?((bio)?types?|modality|assay)[\dxy]?|(feature|probe|code)(class|category|type)"
)
_NON_GENE_TYPE = (
    r"antibod(y|ies)|(antibody|antigen|multiplexing|crisprguide)capture|adts?|abseq|htos?|hashtags?|peaks|atac|s?grnas?"
    r"|surfaceproteins?|proteinexpression|spikeins?|ercc|.*codeword|(neg|negative|genomic|system)control.*"
)
_GENE_TYPE = r"gex|geneexpression|endogenous|.*(rna|coding|gene|transcript)s?"
_MISSING_TYPE = r"|na|nan|none|null|unknown"
# Beside lncRNA, "protein" is a kind of gene. It is another assay only beside one of `_RNA_TYPES`.
_AMBIGUOUS_TYPE = r"prot|proteins?|ab|cite(seq)?|peak|crispr|guides?|custom|blank|negative"
_RNA_TYPES = ("rna", "mrna", "gene", "genes", "endogenous")

# ERCC1, ADT2, adt-1, HTOR, blanks, mir-16-1 and KRTAP5-1 are all genes.
_NON_GENE_NAMES = {
    "spike-ins": r"(?i)ERCC[-_.]\d{5}|^SIRV\d+$",
    "antibodies": r"(?i:[-_.|]pAbO$|total.?seq|[-_.]ADT$|^(ADT|CITE|prot)[-_.:]+(?!\d+$))|^AB_[A-Z]|_PROT$"
    r"|(?i:^anti[-_. ](human|mouse|rat)[-_. ]|^CD\d\w*[-_.]protein$| \(Ab\)$)",
    "hashtags": r"(?i)[-_.|]stAbO$|^hashtag|^HTO([-_.:]|\d)|[-_.]HTO\d*$|^CMO3\d\d$",
    "guides": r"(?i)(^|[-_.])sgRNA([-_.\d]|$)|^gRNA[-_.]|^non.?targeting",
    "peaks": r"^[\w.]+:\d+-\d\d+$|^(chr\w+|[A-Z]{2}\d{6}\.\d)[-_.]\d+[-_.]\d{3,}$",
    "control probes": r"(?i)^(NegControl|\w+Codeword|(Blank|NegPrb|Negative|SystemControl|FalseCode)[-_.]?\d+$)",
}


def get_gene_mask(var: Any) -> np.ndarray:
    """Return a mask that distinguishes genes from antibodies, hashtags, guides, peaks, spike-ins and controls.

    `var` has a row for each feature, and may be lazy. A column of feature types has priority over the feature's name.
    If no feature is a gene, the features were selected deliberately, and the mask is all True.
    """
    types, is_declared_gene = classify_declared_types(var)
    name_lists = dict.fromkeys([tuple(map(str, var.index)), tuple(get_gene_symbols(var))])
    for names, (feature_type, pattern) in product(name_lists, _NON_GENE_NAMES.items()):
        matches = np.fromiter(map(bool, map(re.compile(pattern).search, names)), bool)
        # Spike-ins are added to the reference, so they are declared as genes.
        types[matches & (types == "") & (~is_declared_gene | (feature_type == "spike-ins"))] = feature_type
    is_gene = types == ""
    summary = format_names(
        f"{count:,} {feature_type}" for feature_type, count in Counter(types[~is_gene]).most_common()
    )
    if summary and not is_gene.any():
        log_warning(f"None of the features is a gene, so all are used: {summary}.")
        return ~is_gene
    if summary:
        log_note(f"Left out features that are not gene expression: {summary}.")
    return is_gene


def find_type_columns(var: Any) -> list[str]:
    """Return the names of the columns of `var` that hold feature types."""
    return [name for name in var.columns if re.fullmatch(_TYPE_HEADING, normalize_heading(name))]


def classify_declared_types(var: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return, from the type columns of `var`, each non-gene's type (else ""), and a mask of the declared genes."""
    types, is_declared_gene = np.full(var.shape[0], "", object), np.zeros(var.shape[0], bool)
    for heading in find_type_columns(var):
        labels = np.asarray(get_column(var, heading, "var")).astype(str)
        keys = {label: normalize_heading(label) for label in set(labels.tolist())}
        genes = {label for label, key in keys.items() if re.fullmatch(_GENE_TYPE, key)}
        if {"geneexpression", "gex"} & set(keys.values()):  # Cell Ranger lets users name further types
            extra = f"(?!({_GENE_TYPE}|{_MISSING_TYPE})$).*"
        else:
            extra = _AMBIGUOUS_TYPE if set(_RNA_TYPES) & set(keys.values()) else _NON_GENE_TYPE
        pattern = re.compile(f"{_NON_GENE_TYPE}|{extra}")
        is_other = np.isin(labels, [label for label, key in keys.items() if pattern.fullmatch(key)])
        types[is_other] = labels[is_other]
        is_declared_gene |= np.isin(labels, list(genes))
    return types, is_declared_gene
