"""The commands `exprmix states` and `exprmix project`."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from exprmix.cli import options
from exprmix.cli.console import format_command_line
from exprmix.cli.inputs import format_input_names, open_cells, rename_conflicting_slots

if TYPE_CHECKING:
    from anndata import AnnData

    from exprmix.report.states import ViewColumns

_cell_options = options.combine_options(
    click.argument("counts", nargs=-1, required=True),
    options.output,
    click.option("--batch", "batch_key", metavar="COLUMN", help="The column of cell annotation that holds batches."),
    click.option("--sample-key", metavar="COLUMN", help="The column that holds samples, to give their mean weights."),
    click.option(
        "--groupby", metavar="COLUMN", help="Show this column, and group the plot by it. By default, by dominant state."
    ),
    options.cell_info,
    click.option("--intervals", is_flag=True, help="Also give a 95% interval for each weight."),
    options.layer,
    options.seed,
    options.threads,
    click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster, whose workers can open COUNTS."),
    options.add_reading_options,
)


@click.command("states")
@click.option("-k", "n_states", type=options.CountOrAuto(), default="auto", help="The number of states.")
@click.option(
    "--markers", type=options.EXISTING_FILE, help="GMT file of marker lists. Each constrains and names a state."
)
@click.option(
    "--labels", "labels_key", metavar="COLUMN", help="Labels of some cells. Each constrains and names a state."
)
@click.option("--profiles", type=options.EXISTING_FILE, help="A genes x states table of profiles to hold fixed.")
@options.create_gene_list_option("--genes", "Only these genes decide the weights: a file, names or a pattern.")
@options.create_gene_list_option(
    "--exclude-genes", "These genes do not decide the weights, such as 'MT-*' or '^RP[LS]'. May be repeated."
)
@click.option("--force-batches", is_flag=True, help="Take out the batches even if they look like different cell types.")
@click.option(
    "--condition-key", metavar="COLUMN", help="Compare the samples by this column, within each cluster or --groupby."
)
@click.option("--block-key", metavar="COLUMN", help="The column that pairs samples, such as their donor.")
@click.option("--covariate", "covariates", metavar="COLUMN", multiple=True, help="Allow for this. May be repeated.")
@click.option(
    "--reference",
    metavar="CONDITION",
    help="What the others are compared with. Needed unless one is plainly a control.",
)
@options.gene_sets
@_cell_options
def run_states(
    counts: tuple[str, ...],
    output: Path,
    sample_key: str | None,
    groupby: str | None,
    cell_info: Path | None,
    profiles: Path | None,
    gene_sets: Path | None,
    condition_key: str | None,
    block_key: str | None,
    covariates: tuple[str, ...],
    reference: str | None,
    seed: int,
    scheduler: str | None,
    threads: int | None,
    reading: dict[str, Any],
    **settings: Any,
) -> None:
    """Find expression states in raw single-cell COUNTS, and each cell's mixture of them.

    Several inputs are joined by gene, and the column "sample" names each cell's. After a kill, the same command
    resumes.
    """
    from exprmix import io, tl
    from exprmix.genes.gene_sets import load_gene_sets
    from exprmix.report.states import RESULT_NAMES, summarize_result, write_results

    start_time, checkpoint = time.perf_counter(), output / ".checkpoint.npz"
    inputs = [*counts, cell_info, settings["markers"], profiles, gene_sets]
    inputs += [*(settings["genes"] or ()), *(settings["exclude_genes"] or ())]
    with (
        io.results_folder(output, "states", RESULT_NAMES, inputs) as directory,
        open_cells(counts, settings["layer"], cell_info, scheduler, threads, reading) as adata,
    ):
        study: dict[str, Any] = {"condition_key": condition_key, "block_key": block_key, "covariates": covariates}
        sample_key = sample_key or ("sample" if len(counts) > 1 else None)
        view = _resolve_column_conflicts(adata, groupby, sample_key, settings, study)
        study |= {"sample_key": view.sample_key, "reference": reference}
        is_compared = _validate_study(adata, study, view.groupby)
        if is_compared:  # with samples as batches, a cell's cluster does not depend on its condition
            settings["batch_key"] = settings["batch_key"] or view.sample_key
        loaded_sets = load_gene_sets(gene_sets, adata.var)
        fixed_profiles = profiles and io.read(profiles).to_df()
        tl.states(adata, profiles=fixed_profiles, rng=seed, checkpoint=checkpoint, **settings)
        tl.markers(adata)
        enrichment = tl.enrichment(adata, loaded_sets, key="states") if loaded_sets else None
        comparison = tl.compare(adata, groupby=view.groupby, **study) if is_compared else None
        title = f"Cell states in {format_input_names(counts)}"
        write_results(adata, view, directory, title, format_command_line(), seed, enrichment, comparison)
    checkpoint.unlink()
    click.echo(f"{summarize_result(adata)} {_format_closing_message(adata, output, start_time)}")


@click.command("project")
@click.argument("model", type=click.Path(path_type=Path))
@click.option(
    "--new-batch/--no-new-batch",
    default=None,
    help="Take no batch as known to the model, or learn no factors. By default a shift in the genes is taken out.",
)
@_cell_options
def run_project(
    model: Path,
    counts: tuple[str, ...],
    output: Path,
    sample_key: str | None,
    groupby: str | None,
    cell_info: Path | None,
    seed: int,
    scheduler: str | None,
    threads: int | None,
    reading: dict[str, Any],
    **settings: Any,
) -> None:
    """Place the cells of COUNTS on the states of MODEL: a model.h5ad, or the directory that holds it."""
    from exprmix import io, tl
    from exprmix.report.states import RESULT_NAMES, summarize_result, write_results
    from exprmix.storage.model_file import read_model

    start_time, model = time.perf_counter(), model / "model.h5ad" if model.is_dir() else model
    reference = read_model(model, "states")
    with (
        io.results_folder(output, "project", RESULT_NAMES, [model, *counts, cell_info]) as directory,
        open_cells(counts, settings["layer"], cell_info, scheduler, threads, reading) as adata,
    ):
        sample_key = sample_key or ("sample" if len(counts) > 1 else None)
        view = _resolve_column_conflicts(adata, groupby, sample_key, settings)
        tl.project(adata, reference, rng=seed, **settings)
        title = f"{format_input_names(counts)} on the states of {model.name}"
        write_results(adata, view, directory, title, format_command_line(), seed)
    click.echo(f"{summarize_result(adata)} {_format_closing_message(adata, output, start_time)}")


def _resolve_column_conflicts(
    adata: AnnData, groupby: str | None, sample_key: str | None, *settings: dict[str, Any]
) -> ViewColumns:
    """Rename the `obs` columns that the results would overwrite, and update their names in each of `settings`."""
    from exprmix.report.states import validate_view_columns
    from exprmix.storage.states import get_schema

    new_names = rename_conflicting_slots(adata, get_schema("states"))
    for group in settings:
        group |= {key: new_names[name] for key, name in group.items() if key.endswith("_key") and name in new_names}
        if "covariates" in group:
            group["covariates"] = [new_names.get(name, name) for name in group["covariates"]]
    return validate_view_columns(adata, *(name and new_names.get(name, name) for name in (groupby, sample_key)))


def _validate_study(adata: AnnData, study: dict[str, Any], groupby: str | None) -> bool:
    """Return whether `study` requests a comparison. Raise before the fit if its design cannot be tested."""
    from exprmix.design.cells import SampleAssignment

    if not study["condition_key"]:
        if study["block_key"] or study["covariates"] or study["reference"]:
            raise click.UsageError("--block-key, --covariate and --reference need --condition-key.")
        return False
    if not study["sample_key"]:
        raise click.UsageError("Conditions are compared between samples. Name their column with --sample-key.")
    parsed = SampleAssignment.from_obs(adata.obs, **study)
    if groupby:
        parsed.encode_cell_types(adata.obs, groupby)
    return True


def _format_closing_message(adata: AnnData, output: Path, start_time: float) -> str:
    poor_fit_text = f"They explain {adata.obs['state_poor_fit'].sum():,} of the cells badly."
    return f"{poor_fit_text} Took {time.perf_counter() - start_time:.1f} s. See {output / 'report.html'}"
