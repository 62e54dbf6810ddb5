"""The commands `exprmix annotate` and `exprmix deconvolve`."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from exprmix.cli import options
from exprmix.cli.console import format_command_line
from exprmix.cli.inputs import format_input_names, open_cells, rename_conflicting_slots

if TYPE_CHECKING:
    from anndata import AnnData

_shared_options = options.combine_options(
    click.option("--labels", "labels_key", metavar="COLUMN", help="The reference's column of cell types."),
    options.output,
    click.option(
        "--reference-info", type=options.EXISTING_FILE, help="A table of annotation for the reference's cells."
    ),
    click.option("--reference-layer", metavar="NAME", help="The reference's layer of counts. By default it is found."),
    options.cell_info,
    options.layer,
    options.seed,
    options.threads,
    options.add_reading_options,
)


@click.command("annotate")
@click.argument("reference")
@click.argument("inputs", metavar="QUERY...", nargs=-1, required=True)
@click.option("--batch", "batch_key", metavar="COLUMN", help="Batches or conditions, each with a shift of its own.")
@_shared_options
def run_annotate(**settings: Any) -> None:
    """Label the cells of QUERY by a REFERENCE: labelled cells, or a model.h5ad or its directory.

    Several inputs are joined by gene, and each is a batch. The options for reading apply to them.
    """
    from exprmix import tl
    from exprmix.report.mapping import LABEL_FILE_NAMES, write_labels

    _run_mapping("annotate", "predicted", "Labels for", tl.annotate, write_labels, LABEL_FILE_NAMES, **settings)


@click.command("deconvolve")
@click.argument("reference")
@click.argument("inputs", metavar="MIXTURES...", nargs=-1, required=True)
@click.option("--donor-key", metavar="COLUMN", help="The reference's column of donors.")
@click.option(
    "--spots/--bulk", default=None, help="What the mixtures are. By default, spots have coordinates or few counts."
)
@click.option("--batch", "batch_key", metavar="COLUMN", help="The column that holds each spot's slide.")
@_shared_options
def run_deconvolve(**settings: Any) -> None:
    """Find the fractions of cell types in MIXTURES: bulk samples or spots, as counts or TPM.

    REFERENCE is labelled cells, a model.h5ad or its directory, or a genes x types table. Several inputs are joined by
    gene, and each is a slide. The options for reading apply to them.
    """
    from exprmix import tl
    from exprmix.report.mapping import FRACTION_FILE_NAMES, write_fractions

    _run_mapping(
        "deconvolve", "fractions", "Cell types in", tl.deconvolve, write_fractions, FRACTION_FILE_NAMES, **settings
    )


def _run_mapping(
    job: str,
    key: str,
    title: str,
    map_to_reference: Callable[..., Any],
    write_tables: Callable[..., Any],
    file_names: tuple[str, ...],
    *,
    reference: str,
    inputs: tuple[str, ...],
    output: Path,
    reference_info: Path | None,
    cell_info: Path | None,
    seed: int,
    threads: int | None,
    reading: dict[str, Any],
    **settings: Any,
) -> None:
    from exprmix import io
    from exprmix.report.page import write_report
    from exprmix.storage.mapping import StoredMapping

    start_time, model = time.perf_counter(), Path(reference, "model.h5ad")
    reference = str(model) if model.is_file() else reference
    reading |= {"abundances": job == "deconvolve"}
    with (
        io.results_folder(output, job, file_names, [reference, *inputs, reference_info, cell_info]) as directory,
        open_cells(inputs, settings["layer"], cell_info, None, threads, reading) as adata,
    ):
        new_names = rename_conflicting_slots(adata, StoredMapping(job, key).schema)
        batch_key = new_names.get(settings["batch_key"], settings["batch_key"])
        settings["batch_key"] = batch_key = batch_key or ("sample" if 1 < len(inputs) <= adata.n_obs / 10 else None)
        source = _read_annotated_reference(reference, reference_info) if reference_info else reference
        map_to_reference(adata, source, rng=seed, **settings)
        figures, sections, summary = write_tables(adata, directory, batch_key)
        write_report(directory, figures, f"{title} {format_input_names(inputs)}", sections, format_command_line(), seed)
    click.echo(f"{summary} Took {time.perf_counter() - start_time:.1f} s. See {output / 'report.html'}")


def _read_annotated_reference(path: str, table: Path) -> AnnData:
    from exprmix.io import read
    from exprmix.io.annotations import add_cell_info

    add_cell_info(adata := read(path, lazy="auto"), table)
    return adata
