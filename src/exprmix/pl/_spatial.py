"""Figures of per-cell values at their coordinates in the tissue."""

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib import pyplot
from matplotlib.figure import Figure
from scipy.spatial import KDTree

from exprmix._core.messages import InputError
from exprmix._core.validation import encode_groups
from exprmix.io.positions import get_coordinates, get_off_tissue_mask
from exprmix.pl._style import truncate_label
from exprmix.storage.mapping import StoredMapping, get_job_name
from exprmix.storage.states import StoredStates

_MAX_PANELS, _MAX_PIXELS, _FIGURE_WIDTH = 40, 300, 11.5


def spatial(adata: AnnData, key: str = "states", *, sample_key: str | None = None) -> Figure:
    """Plot a map of each state's weight, each type's fraction or each label's cells, for the 40 most frequent.

    Spots whose obs["in_tissue"] is false are grey.

    Parameters
    ----------
    adata
        With coordinates in obsm["spatial"], or in columns of `obs` such as x and y. As in an image, y runs down.
    key
        The `key_added` of `tl.states`, `tl.deconvolve` ("fractions") or `tl.annotate` ("predicted").
    sample_key
        The column of `obs` with the slides, which are laid side by side.

    Returns
    -------
    The figure.
    """
    coordinates, table = get_coordinates(adata), _read_values(adata, key)
    if coordinates is None:
        raise InputError("There are no coordinates. Put them in obsm['spatial'], or in columns x and y of obs.")
    has_position = np.isfinite(coordinates).all(1)
    slides = encode_groups(adata.obs, sample_key)[0] if sample_key else np.zeros(adata.n_obs, np.intp)
    nearest = _find_nearest_cells(_arrange_slides(coordinates[has_position], slides[has_position]))
    is_off_tissue = get_off_tissue_mask(adata.obs)
    table = table.mask(np.broadcast_to(is_off_tissue[:, None], table.shape))
    ranks = table.mean().rank(ascending=False, method="first", na_option="bottom")
    table = table.loc[has_position, ranks <= _MAX_PANELS]
    aspect = float(np.clip(nearest.shape[0] / nearest.shape[1], 0.2, 3))
    columns = min(table.shape[1], int(np.clip(np.ceil(np.sqrt(1.6 * aspect * table.shape[1])), 2, 7)))
    rows, width = -(-table.shape[1] // columns), min(_FIGURE_WIDTH / columns, 3.2)
    size = (columns * width, rows * (width * aspect + 0.45))
    figure, grid = pyplot.subplots(rows, columns, squeeze=False, figsize=size)
    figure.subplots_adjust(0.01, 0.01, 0.99, 1 - 0.45 / figure.get_figheight(), 0.05, 0.45 / (width * aspect))
    for ax in grid.flat:
        ax.set_axis_off()
    for ax, (name, values) in zip(grid.flat, table.items(), strict=False):
        limit = max(values.fillna(0).quantile(0.999), 0.1)  # so that a type that is absent stays dark
        ax.imshow(np.append(values, np.nan)[nearest], vmin=0, vmax=limit, interpolation="nearest")
        legend = f"yellow: {limit:.2g}"
        if is_off_tissue.any():
            background = np.append(np.where(is_off_tissue[has_position], 0.85, np.nan), np.nan)[nearest]
            ax.imshow(background, cmap="gray", vmin=0, vmax=1, interpolation="nearest")
            legend += "; grey: off tissue"
        ax.set_title(f"{truncate_label(name, 26)}\n{legend}", fontsize="small", pad=3)
    return figure


def _read_values(adata: AnnData, key: str) -> pd.DataFrame:
    """Return the cells x panels table of the result under `key`."""
    job = get_job_name(adata, key)
    if job == "annotate":
        return pd.get_dummies(StoredMapping(job, key).read(adata, "label"), dtype=float)
    if job:
        return StoredMapping(job, key).read(adata, "cells")
    stored = StoredStates(adata, key)
    summary = stored.record.summary
    titles = stored.names if summary is None else [f"{name}: {title}" for name, title in summary["title"].items()]
    return pd.DataFrame(np.where(stored.dominant[:, None] < 0, np.nan, stored.weights), columns=titles)


def _arrange_slides(coordinates: np.ndarray, slides: np.ndarray) -> np.ndarray:
    """Return `coordinates` (cells x 2), translated so that the `slides` form a grid."""
    slides = np.unique(slides, return_inverse=True)[1]
    coordinates = coordinates - pd.DataFrame(coordinates).groupby(slides).transform("min").to_numpy()
    rows, columns = np.divmod(slides, np.ceil(np.sqrt(slides.max() + 1)))
    return coordinates + np.column_stack([columns, rows]) * 1.1 * coordinates.max(0)


def _find_nearest_cells(coordinates: np.ndarray) -> np.ndarray:
    """Return an image of the index of each pixel's nearest cell, or `len(coordinates)` outside the tissue."""
    tree, span = KDTree(coordinates), coordinates.max() or 1.0
    distances = tree.query(coordinates[:: 1 + len(coordinates) // 2000], 4)[0][:, -1]
    radius = float(np.clip(np.median(distances), span / _MAX_PIXELS, span / 10))
    axes = (np.arange(-radius, limit + radius, span / _MAX_PIXELS) for limit in coordinates.max(0))
    return tree.query(np.dstack(np.meshgrid(*axes)), distance_upper_bound=radius)[1]
