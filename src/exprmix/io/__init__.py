"""Readers of expression files and annotation, and writers of result files."""

from exprmix.io.annotations import read_gene_sets, read_sample_sheet
from exprmix.io.output_directory import results_folder
from exprmix.io.reader import read, read_samples
from exprmix.io.values.counts import Counts, find_counts
from exprmix.io.writers import write_csv, write_h5ad

__all__ = [
    "Counts",
    "find_counts",
    "read",
    "read_gene_sets",
    "read_sample_sheet",
    "read_samples",
    "results_folder",
    "write_csv",
    "write_h5ad",
]
