"""The time axis of the pattern figures, and grids of panels that share it."""

import numpy as np
import pandas as pd
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from exprmix.pl._style import escape_text, get_palette, truncate_label
from exprmix.timecourse.layout import has_order

_CONDITION_GAP = 0.12  # between conditions, as a share of the longest one
_MAX_UNLABELLED_TICKS = 30
_CHARACTER_WIDTH = 0.085  # inches
_LEGEND_COLUMNS = 4


class TimeAxis:
    """The x positions of `points`: `times` overlays the conditions, and `concatenated_times` sets them in a row."""

    def __init__(self, points: pd.DataFrame, unit: str, label: str | None = None) -> None:
        self.points = points.reset_index(drop=True)
        self.is_ordered = has_order(points)
        label = label or ("Time" if self.is_ordered else "Category")
        self.label = escape_text(f"{label} ({unit})" if unit else label)
        self.conditions = {name: rows.index.to_numpy() for name, rows in self.points.groupby("condition", sort=False)}
        self.colours = get_palette(len(self.conditions)) if len(self.conditions) > 1 else ["red"]
        self.times = times = self.points["time"].to_numpy(float)
        self.gap = _CONDITION_GAP * (max(np.ptp(times[columns]) for columns in self.conditions.values()) or 1)
        self.concatenated_times, start = times.copy(), times[0]
        for columns in self.conditions.values():
            self.concatenated_times[columns] += start - times[columns[0]]
            start = self.concatenated_times[columns[-1]] + self.gap

    @property
    def legend_rows(self) -> int:
        return 0 if len(self.conditions) == 1 else -(-len(self.conditions) // _LEGEND_COLUMNS)

    def add_legend(self, figure: Figure) -> None:
        if self.legend_rows:
            lines = [Line2D([], [], color=colour, lw=2.2) for colour in self.colours]
            names = [f" {truncate_label(name)}" for name in self.conditions]  # a leading _ would hide the entry
            figure.legend(lines, names, loc="upper center", ncols=_LEGEND_COLUMNS, frameon=False, borderaxespad=0)

    def insert_gaps(self, values: np.ndarray) -> np.ndarray:
        """Return `values` (genes x points) with a column of NaN between conditions."""
        return np.insert(values, [columns[0] for columns in self.conditions.values()][1:], np.nan, axis=-1)

    def compute_edges(self) -> np.ndarray:
        """Return the column edges for the result of `insert_gaps`, midway between adjacent points."""
        edges = []
        for columns in self.conditions.values():
            x = self.concatenated_times[columns]
            steps = np.diff(x) if len(x) > 1 else np.array([self.gap])
            before, after = np.minimum(steps[[0, -1]] / 2, 0.35 * self.gap if len(self.conditions) > 1 else np.inf)
            edges += [x[0] - before, *(x[1:] + x[:-1]) / 2, x[-1] + after]
        return np.array(edges)

    def label_conditions(self, ax: Axes) -> None:
        """Write each condition's name above its span. Long or many names alternate between two rows."""
        rows = 1 + (sum(map(len, self.conditions)) > 24)
        for index, (name, columns) in enumerate(self.conditions.items() if self.legend_rows else ()):
            anchor, offset = (self.concatenated_times[columns[[0, -1]]].mean(), 1), (0, 3 + 10 * (index % rows))
            transform = ax.get_xaxis_transform()
            ax.annotate(truncate_label(name), anchor, offset, transform, "offset points", ha="center", size=8)

    def set_ticks(self, ax: Axes, x: np.ndarray) -> None:
        """Set a tick at each position in `x` (one for each point), and label as many as fit without overlap."""
        positions, first = np.unique(x, return_index=True)
        has_stages = bool((self.points["stage"] != "").any())
        texts = [
            truncate_label(stage) if has_stages else f"{time:.4g}"
            for stage, time in self.points.loc[first, ["stage", "time"]].to_numpy()
        ]
        character_width = _CHARACTER_WIDTH * np.ptp(positions) * ax.figure.dpi / ax.bbox.width
        margins = [character_width * (1 if has_stages else (len(text) + 0.7) / 2) for text in texts]
        labelled = [0]
        for point in range(1, len(positions)):
            if positions[point] - positions[labelled[-1]] >= margins[point] + margins[labelled[-1]]:
                labelled.append(point)
        ax.set_xticks(positions[labelled], [texts[point] for point in labelled])
        if len(labelled) < len(positions) <= _MAX_UNLABELLED_TICKS:  # one artist, where a tick each would be slow
            transform = ax.get_xaxis_transform()
            ax.plot(positions, 0 * positions, "k", ls="", marker=3, ms=2, mew=0.6, transform=transform, clip_on=False)
        if has_stages:
            pyplot.setp(ax.get_xticklabels(), rotation=45, ha="right", rotation_mode="anchor")


def choose_column_count(count: int) -> int:
    rows = -(-count // max(4, int(np.sqrt(count))))
    return -(-count // rows)


def create_panel_grid(count: int, ncols: int, axis: TimeAxis, gap: float = 0.25) -> np.ndarray:
    """Return a 2-D array of at least `count` axes. Margins are fixed, in inches: a layout engine is too slow."""
    nrows, scale = -(-count // ncols), 1.3 if count <= 3 else 1
    width, height, legend_height = scale * 2.5, scale * 1.8, 0.25 * axis.legend_rows
    label_height = 0.06 * max(len(truncate_label(stage)) for stage in axis.points["stage"])
    left, above, below = max(0.85, label_height), 0.35, 0.5 + label_height
    size = np.array([left + ncols * (width + gap), 0.05 + legend_height + nrows * (above + height + below)])
    margins = {"left": left / size[0], "right": 1 - gap / size[0], "bottom": (below + 0.05) / size[1]}
    margins |= {"top": 1 - (above + legend_height) / size[1], "wspace": gap / width, "hspace": (above + below) / height}
    figure, grid = pyplot.subplots(nrows, ncols, figsize=size, squeeze=False, gridspec_kw=margins)
    axis.add_legend(figure)
    return grid
