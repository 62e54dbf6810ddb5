"""The stored results of `tl.annotate` and `tl.deconvolve`."""

from collections.abc import Mapping
from typing import Any

from anndata import AnnData

from exprmix.storage.schema import Field, ResultSchema

_FIELDS = {
    "annotate": {
        "label": Field("obs", "{key}_label"),
        "probability": Field("obs", "{key}_probability"),
        "runner_up": Field("obs", "{key}_runner_up"),
        "probabilities": Field("obsm", "{key}_probabilities"),
        "job": Field("uns", "job", is_signature=True, constant="annotate"),
        "summary": Field("uns", "summary", legacy_keys="(reference_)?cells|(reference|query)_markers"),
        "markers": Field("uns", "markers", legacy_keys="genes|labels|levels"),
        "notes": Field("uns", "notes"),
    },
    "deconvolve": {
        "unexplained": Field("obs", "{key}_unexplained"),
        "platform_spread": Field("obs", "{key}_platform_spread"),
        "cells": Field("obsm", "{key}"),
        "lower": Field("obsm", "{key}_lower"),
        "upper": Field("obsm", "{key}_upper"),
        "rna": Field("obsm", "rna_{key}"),
        "job": Field("uns", "job", is_signature=True, constant="deconvolve"),
        "summary": Field("uns", "summary", legacy_keys="rna_per_cell|markers|reference_cells"),
        "genes": Field("uns", "genes"),
        "spots": Field("uns", "spots"),
        "notes": Field("uns", "notes"),
    },
}


def get_job_name(adata: AnnData, key: str) -> str | None:
    """Return "annotate" or "deconvolve", whichever wrote uns[key]; None if neither did."""
    return next((job for job in _FIELDS if StoredMapping(job, key).schema.is_stored(adata)), None)


class StoredMapping:
    """The result under `key` of `job`, which is "annotate" or "deconvolve"."""

    def __init__(self, job: str, key: str) -> None:
        self.schema = ResultSchema(job, _FIELDS[job], key)

    def write(self, adata: AnnData, entries: Mapping[str, Any], **slots: Any) -> None:
        self.schema.write_fields(adata, {**entries, **slots})

    def read(self, adata: AnnData, name: str) -> Any:
        """Return the field `name`; for "about", all of uns[key]."""
        self.schema.require_stored(adata, "results")
        return self.schema.get_entries(adata) if name == "about" else self.schema.read_field(adata, name)
