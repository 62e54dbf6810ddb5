"""Diagnostic figures of a fit: optimiser traces, and the evidence for the choice of K."""

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, MaxNLocator, NullLocator

from exprmix._core.messages import InputError
from exprmix.pl._style import SMALL_FIGURE_SIZE, get_axes
from exprmix.storage.patterns import PatternResult
from exprmix.storage.states import StoredStates
from exprmix.timecourse.cluster_selection import MIN_SHARPNESS


def annealing_trace(adata: AnnData, *, key: str = "patterns", ax: Axes | None = None) -> Axes:
    """Plot the energy at each iteration of annealing. In automatic mode each peak is one reheating.

    Parameters
    ----------
    adata
        Holds the result of `tl.patterns`, by annealing.
    key
        The key of the result in `uns`.
    ax
        The axes to draw on; by default those of a new figure.

    Returns
    -------
    The axes.
    """
    if (run := PatternResult.read(adata, key).annealing) is None:
        raise InputError("The result has no 'annealing'. Run exprmix.tl.patterns with method='anneal'.")
    ax = get_axes(ax, SMALL_FIGURE_SIZE)
    ax.plot(run.trace["iteration"], run.trace["energy"], color="0.25", linewidth=1)
    ax.axhline(run.start_energy, color="tab:blue", linestyle=":", label=f"E_start = {run.start_energy:.6g}")
    ax.axhline(run.final_energy, color="red", linestyle="--", lw=1, label=f"E_final = {run.final_energy:.6g}")
    ax.set(xlabel="Iteration", ylabel=f"Energy ({run.objective})", title=f"Annealing in {run.mode} mode")
    ax.xaxis.set_major_formatter(EngFormatter())
    ax.ticklabel_format(axis="y", useOffset=False)
    ax.legend(loc="upper right")
    return ax


def pattern_k_curve(adata: AnnData, *, key: str = "patterns", ax: Axes | None = None) -> Axes:
    """Plot the held-out variance that each K explains, and the sharpness of its elbow. The chosen K is red.

    Parameters
    ----------
    adata
        Holds the result of `tl.patterns`, with K "auto".
    key
        The key of the result in `uns`.
    ax
        The axes to draw on; by default those of a new figure.

    Returns
    -------
    The axes.
    """
    result = PatternResult.read(adata, key)
    if (curve := result.k_curve) is None:
        raise InputError("The result has no 'k_curve'. Run exprmix.tl.patterns with k='auto'.")
    ax = get_axes(ax, SMALL_FIGURE_SIZE)
    column = "held_out" if "held_out" in curve else "unexplained"
    measure = "Held-out variance explained" if column == "held_out" else "Variance left"
    bars = _draw_k_curve(ax, curve["k"], result.params.k, curve[column], curve["sharpness"])
    bars.axhline(MIN_SHARPNESS, color="0.6", linestyle=":", linewidth=1)
    bars.set_ylabel("Sharpness of the elbow (bars)")
    ax.set(xlabel="Number of clusters, K", ylabel=f"{measure} (line)", ylim=(0, 1.05))
    return ax


def convergence(adata: AnnData, *, key: str = "states", ax: Axes | None = None) -> Axes:
    """Plot the objective at each step of the solver, minus its final value, on a log scale.

    Parameters
    ----------
    adata
        Holds the result of `tl.states`.
    key
        The `key_added` of the fit.
    ax
        The axes to draw on; by default those of a new figure.

    Returns
    -------
    The axes.
    """
    record = StoredStates(adata, key).record
    if (trace := record.trace) is None:
        raise InputError("The result has no trace. Run exprmix.tl.states: a projection has none.")
    gaps = (trace["objective"] - trace["objective"].iloc[-1]).to_numpy()
    ax = get_axes(ax, SMALL_FIGURE_SIZE)
    ax.plot(np.flatnonzero(gaps > 0) + 1, gaps[gaps > 0], "o-", color="0.2", markersize=3, linewidth=1)
    status = "Converged" if record.converged else "Not converged"
    title = f"{status} in {len(trace)} steps; log-likelihood {trace['log_likelihood'].iloc[-1]:,.1f} per cell"
    ax.set(xlabel="Step (one or two sweeps)", ylabel="Objective per cell, above its end")
    ax.set_yscale("log" if gaps.any() else "linear")
    ax.set_title(title, fontsize="medium")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.yaxis.set_major_formatter("{x:g}")  # powers of ten would load matplotlib's slow mathtext parser
    ax.yaxis.set_minor_locator(NullLocator())
    return ax


def state_k_curve(adata: AnnData, *, key: str = "states", ax: Axes | None = None) -> Axes:
    """Plot the number of candidate states in each round of the search, and how many held-out cells supported.

    Parameters
    ----------
    adata
        Holds the result of `tl.states`.
    key
        The `key_added` of the fit.
    ax
        The axes to draw on; by default those of a new figure.

    Returns
    -------
    The axes.
    """
    stored = StoredStates(adata, key)
    if (curve := stored.record.k_curve) is None:
        raise InputError("The result has no curve for K. Run exprmix.tl.states with 'auto'.")
    ax = get_axes(ax, SMALL_FIGURE_SIZE)
    if "supported" in curve:
        rounds = np.arange(1, len(curve) + 1)
        ax.bar(rounds, curve["k"], color="0.85", label="On trial")
        ax.bar(rounds, curve["supported"], color="salmon", label="Supported")
        ax.set(xlabel="Round", ylabel="States", title=f"Chosen: K = {len(stored.names)}", xticks=rounds)
        ax.legend(frameon=False)
        return ax
    # A result of 0.1.0 has a curve over K.
    gains = curve["held_out"] - curve["held_out"].iloc[0]
    bars = _draw_k_curve(ax, curve["k"], len(stored.names), gains, curve["reproducibility"].clip(0))
    bars.set(ylabel="Reproducibility (bars)", ylim=(0, 1.05))
    ax.set(xlabel="Number of states, K", ylabel="Held-out log-likelihood per cell,\nover K = 1 (line)")
    return ax


def _draw_k_curve(ax: Axes, k_values: pd.Series, selected_k: int, line: pd.Series, heights: pd.Series) -> Axes:
    """Draw `line` over bars of `heights`, with `selected_k` in red. Return the twin axes of the bars."""
    bars = ax.twinx()
    bars.bar(k_values, heights, color=np.where(k_values == selected_k, "salmon", "0.85"))
    ax.plot(k_values, line, "o-", color="0.2", markersize=4)
    ax.set(title=f"Chosen: K = {selected_k}", zorder=bars.get_zorder() + 1, frame_on=False)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5]))
    return bars
