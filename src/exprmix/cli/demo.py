"""The command `exprmix demo`."""

import shutil
from pathlib import Path

import click

from exprmix.cli import options
from exprmix.cli.console import format_command_line


@click.command("demo")
@click.option(
    "-o", "--output", type=click.Path(path_type=Path), default="exprmix-demo", help="Directory for the results."
)
@options.seed
def run_demo(output: Path, seed: int) -> None:
    """Run both jobs on simulated data, and say how well the truth was recovered."""
    from exprmix import io
    from exprmix.report.patterns import RESULT_NAMES as PATTERN_FILE_NAMES
    from exprmix.report.states import RESULT_NAMES as STATE_FILE_NAMES

    names = ["counts.h5ad", "states.png", *(f"states/{name}" for name in STATE_FILE_NAMES)]
    names += ["time_course.csv", "patterns.png", *(f"patterns/{name}" for name in PATTERN_FILE_NAMES)]
    with io.results_folder(output, "demo", names, []) as directory:
        _run_states_demo(directory, seed)
        _run_patterns_demo(directory, seed)
        for job in ("states", "patterns"):
            shutil.copy(directory / job / f"{job}.png", directory)
    click.echo(f"See {output / 'states' / 'report.html'} and {output / 'patterns' / 'report.html'}")


def _run_states_demo(directory: Path, seed: int) -> None:
    import numpy as np
    from anndata import AnnData
    from scipy.optimize import linear_sum_assignment
    from scipy.spatial.distance import cdist

    from exprmix import io, simulate, tl
    from exprmix.report.states import ViewColumns, write_results

    cells = simulate.mixtures(rng=seed)
    io.write_h5ad(AnnData(cells.X, cells.obs, cells.var[[]]), directory / "counts.h5ad")
    tl.states(cells, rng=seed)
    tl.markers(cells)
    (directory / "states").mkdir()
    title = "Cell states in a simulation"
    write_results(cells, ViewColumns("true_state"), directory / "states", title, format_command_line(), seed)

    truth, fitted = cells.obsm["true_weights"], cells.obsm["states"]
    true_states, states = linear_sum_assignment(cdist(truth.T, fitted.T, "cityblock"))
    expected, actual = truth[:, true_states].ravel(), fitted[:, states].ravel()
    click.echo(
        f"States: found {fitted.shape[1]} where {truth.shape[1]} were planted, in {cells.n_obs:,} cells. The weights "
        f"have a mean absolute error of {np.abs(expected - actual).mean():.3f}, and a correlation of "
        f"{np.corrcoef(expected, actual)[0, 1]:.3f} with the truth."
    )


def _run_patterns_demo(directory: Path, seed: int) -> None:
    from sklearn.metrics import adjusted_rand_score

    from exprmix import io, simulate, tl
    from exprmix.report.patterns import write_results

    course = simulate.time_courses(rng=seed)
    io.write_csv(course.to_df().T.rename_axis("gene").round(3), directory / "time_course.csv")
    tl.patterns(course, "auto", rng=seed)
    (directory / "patterns").mkdir()
    write_results(course, directory / "patterns", "Gene patterns in a simulation", format_command_line(), seed)
    truth, fitted = course.var["true_pattern"], course.var["pattern"]
    click.echo(
        f"Patterns: found {fitted.nunique()} where {truth.nunique()} were planted, in {course.n_vars:,} genes. The "
        f"adjusted Rand index with the truth is {adjusted_rand_score(truth, fitted):.3f}."
    )
