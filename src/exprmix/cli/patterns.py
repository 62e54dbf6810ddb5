"""The command `exprmix patterns`."""

from pathlib import Path
from typing import Any

import click

from exprmix.cli import options
from exprmix.cli.console import format_command_line
from exprmix.cli.inputs import format_input_names


@click.command("patterns")
@click.argument("table")
@click.option("-k", type=options.CountOrAuto(), default="auto", help="The number of clusters.")
@options.output
@click.option(
    "--fdr", type=float, help="Genes with a larger q-value are not clustered; 1 clusters all. By default 0.05."
)
@click.option(
    "--method", type=click.Choice(["kmeans", "anneal"]), help="By default kmeans, unless an annealing option is given."
)
@click.option(
    "--scale",
    type=click.Choice(["zscore", "minmax", "none"]),
    help="How each gene is scaled. By default zscore for k-means and minmax for annealing.",
)
@click.option(
    "--objective",
    type=click.Choice(["mean", "sum"]),
    help="Annealing's energy. By default mean, or sum in the textbook loop.",
)
@click.option("--temp", type=float, help="The starting temperature. Selects the textbook loop.")
@click.option("--cool", type=float, help="The cooling factor, in (0, 1]. Selects the textbook loop.")
@click.option("--iterations", type=int, help="The number of proposals. Selects the textbook loop.")
@click.option(
    "--columns",
    multiple=True,
    metavar="NAMES",
    callback=options.convert_empty_to_none,
    help="The columns to use: names, or patterns such as 'alpha_*', separated by commas.",
)
@click.option(
    "--samples", type=options.EXISTING_FILE, help="A sample sheet: each column's name, time and perhaps condition."
)
@click.option("--time-key", metavar="NAME", help="The column of the sample sheet, or of obs, that holds times.")
@click.option(
    "--condition-key",
    multiple=True,
    metavar="NAME",
    callback=lambda _context, _option, names: [name for name in names if name] if names else None,
    help="A column that holds conditions; may be repeated. '' averages over conditions.",
)
@click.option("--block-key", metavar="NAME", help="The column of donors or batches, or of cells' samples. '' is none.")
@click.option("--groupby", metavar="NAME", help="For single cells: the column of obs with times or categories.")
@click.option("--layer", metavar="NAME", help="Use this layer and not X.")
@click.option("--counts/--no-counts", default=None, help="Whether these are raw counts. By default it is detected.")
@click.option("--min-count", type=float, default=10, help="With counts, set aside genes that never reach this many.")
@options.create_gene_list_option(
    "--genes", "Cluster only these genes, after normalising by all: a file, names or a pattern."
)
@options.create_gene_list_option("--exclude-genes", "Do not cluster these genes, such as 'MT-*'. May be repeated.")
@options.create_gene_list_option(
    "--plot-genes", "Plot these genes with their replicates. By default the most changed of each cluster."
)
@options.gene_sets
@options.seed
@options.threads
@options.add_reading_options
def run_patterns(
    table: str,
    output: Path,
    plot_genes: tuple[str, ...] | None,
    gene_sets: Path | None,
    seed: int,
    reading: dict[str, Any],
    **settings: Any,
) -> None:
    """Test the genes of a genes x samples TABLE for change over time, and group those that change by shape."""
    from exprmix import io, tl
    from exprmix._core.messages import capture_messages
    from exprmix._core.progress import show_progress
    from exprmix.genes.gene_sets import load_gene_sets
    from exprmix.genes.selection import find_display_genes
    from exprmix.report.patterns import RESULT_NAMES, summarize_result, write_results
    from exprmix.storage.patterns import PatternResult

    inputs = [table, settings["samples"], gene_sets, *(plot_genes or ())]
    inputs += [*(settings["genes"] or ()), *(settings["exclude_genes"] or ())]
    with io.results_folder(output, "patterns", RESULT_NAMES, inputs) as directory, show_progress():
        adata = io.read(table, lazy="auto", **reading)
        loaded_sets = load_gene_sets(gene_sets, adata.var)
        plotted_genes = find_display_genes(adata.var, plot_genes) if plot_genes else None
        with capture_messages() as rename_notes:
            PatternResult.get_schema().rename_conflicts(adata)
        tl.patterns(adata, rng=seed, **settings)
        result = PatternResult.read(adata)
        if run := result.annealing:
            click.echo(f"E_start = {run.start_energy:.8g}\nE_final = {run.final_energy:.8g}")
        enrichment = tl.enrichment(adata, loaded_sets) if loaded_sets and result.params.k else None
        title = f"Gene patterns in {format_input_names([table])}"
        write_results(adata, directory, title, format_command_line(), seed, enrichment, rename_notes, plotted_genes)
    click.echo(f"{summarize_result(result)} See {output / 'report.html'}")
