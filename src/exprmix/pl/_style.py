"""Building blocks of every figure: colours, escaped labels, groups of cells, and rendering to PNG and PDF."""

from collections.abc import Iterable
from io import BytesIO
from typing import NamedTuple, cast

import matplotlib
import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.colors import to_hex, to_rgb
from matplotlib.figure import Figure

from exprmix._core.messages import InputError
from exprmix._core.validation import encode_groups, get_column

SMALL_FIGURE_SIZE = (6.5, 3.4)  # inches
_DPI = 110
_OKABE_ITO = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442")
# Linear RGB as seen with all cones, without green ones and without red ones (Machado et al. 2009).
_COLOUR_VISION_MATRICES = np.array([
    np.eye(3),
    [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
    [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
])  # fmt: skip
MAX_GROUP_LABELS = 70
_MAX_GROUPS = 1000


def get_palette(count: int) -> list[str]:
    """Return `count` colours: Okabe and Ito's, then farthest-point samples under normal and red-green-blind vision."""
    levels = np.linspace(0, 1, 9)
    candidates = np.stack(np.meshgrid(levels, levels, levels), axis=-1).reshape(-1, 3)
    lightness = _convert_to_oklab(candidates)[0, :, 0]
    candidates = candidates[(lightness > 0.3) & (lightness < 0.9)]  # visible on white, and not black
    perceived, colours, min_distances = _convert_to_oklab(candidates), [], np.full(len(candidates), np.inf)
    for index in range(count):
        colour = to_rgb(_OKABE_ITO[index]) if index < len(_OKABE_ITO) else candidates[min_distances.argmax()]
        colours.append(np.array(colour))
        distances = np.linalg.norm(perceived - _convert_to_oklab(colours[-1][None]), axis=2)
        min_distances = np.minimum(min_distances, distances.min(0) + distances[0] / 5)
    return [to_hex(tuple(colour)) for colour in colours]


def _convert_to_oklab(rgb: np.ndarray) -> np.ndarray:
    """Return vision types x colours x 3 Oklab coordinates, in which distance follows perceived difference."""
    cones = np.array([[0.4122, 0.5363, 0.0514], [0.2119, 0.6807, 0.1074], [0.0883, 0.2817, 0.6300]])
    opponents = np.array([[0.2105, 0.7936, -0.0041], [1.9780, -2.4286, 0.4506], [0.0259, 0.7828, -0.8087]])
    return np.cbrt((rgb**2.2 @ _COLOUR_VISION_MATRICES.swapaxes(1, 2)).clip(0) @ cones.T) @ opponents.T


def escape_text(text: object) -> str:
    """Return `text` with dollar signs escaped, so that matplotlib does not parse it as mathtext."""
    return str(text).replace("$", r"\$")


def truncate_label(name: object, max_length: int = 18) -> str:
    text = str(name)
    return escape_text(text if len(text) <= max_length else text[: max_length - 1] + "…")


def get_axes(ax: Axes | None, size: tuple[float, float]) -> Axes:
    return pyplot.subplots(figsize=size, layout="constrained")[1] if ax is None else ax


def draw_relative_heatmap(ax: Axes, levels: np.ndarray, genes: Iterable[object], group_noun: str) -> None:
    """Draw `levels` (genes x groups) as a heat map, with each row divided by its maximum."""
    relative = levels / (levels.max(1, keepdims=True) + 1e-30)
    image = ax.imshow(relative, cmap="Blues", vmin=0, vmax=1, aspect="auto", interpolation="nearest")
    ax.figure.colorbar(image, ax=ax, label=f"Expression, relative to the highest {group_noun}", shrink=0.6, aspect=30)
    ax.set_yticks(range(len(levels)), map(truncate_label, genes), fontsize="small")


def encode_plot_groups(adata: AnnData, column: str) -> tuple[np.ndarray, list[str]]:
    """Return each cell's code and the labels, "(missing)" last. A numeric `column` with many values gives deciles."""
    values = get_column(adata.obs, column, "obs")
    if values.dtype.kind in "iuf" and values.nunique() > MAX_GROUP_LABELS:
        deciles = pd.qcut(values.where(np.isfinite(values)), 10, duplicates="drop").cat
        codes = deciles.codes.to_numpy(np.intp)
        labels = [f"{interval.left:.3g} to {interval.right:.3g}" for interval in deciles.categories]
        labels = labels if len(set(labels)) == len(labels) else [*map(str, deciles.categories)]
    else:
        codes, labels = encode_groups(adata.obs, column)
    if len(labels) > _MAX_GROUPS:
        raise InputError(f"obs[{column!r}] has {len(labels):,} values. Group by a column with up to {_MAX_GROUPS:,}.")
    return np.where(codes < 0, len(labels), codes), [*labels, "(missing)"]


class RenderedFigure(NamedTuple):
    png: bytes
    pdf: bytes


def render_figure(plot: Figure | Axes) -> RenderedFigure:
    """Return the figure of `plot` as PNG and PDF bytes, and close it in pyplot."""
    png, pdf, figure = BytesIO(), BytesIO(), cast(Figure, plot.figure)
    if layout := figure.get_layout_engine():  # inside `savefig`, the layout would cost a second draw
        layout.execute(figure)
        figure.set_layout_engine(None)
    figure.savefig(png, format="png", dpi=_DPI, pil_kwargs={"compress_level": 3})
    with matplotlib.rc_context({"pdf.fonttype": 42}):  # TrueType, so that the text can be edited
        figure.savefig(pdf, format="pdf", dpi=2 * _DPI, metadata={"CreationDate": None})
    pyplot.close(figure)
    return RenderedFigure(png.getvalue(), pdf.getvalue())
