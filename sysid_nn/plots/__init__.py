"""The look that all plots share. Users' text passes through here, so that it stays text."""

import re
from collections.abc import Sequence
from textwrap import fill
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib import dates
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sysid_nn.base.arrays import Array

MEASURED = "0.25"
# Okabe and Ito's palette, which colour-blind readers can tell apart.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#7F3C8D")
_MOST_POINTS = 8000


def colour(index: int) -> str:
    """Return the colour of the model at this position."""
    return _COLOURS[index % len(_COLOURS)]


def text(label: str) -> str:
    """Return a label that Matplotlib shows as it is, and does not read as mathematics."""
    return label.replace("$", r"\$")


def panels(
    n_rows: int, n_columns: int = 1, *, height: float = 2.2, share_x: Any = "col"
) -> tuple[Figure, Any]:
    """Return a figure and its 2-D array of axes."""
    size = (max(11.0, 3.2 * n_columns), 0.9 + height * n_rows)
    figure, grid = plt.subplots(
        n_rows, n_columns, figsize=size, sharex=share_x, squeeze=False, layout="constrained"
    )
    for axes in grid.ravel():
        axes.grid(color="0.92")
        axes.set_axisbelow(True)
        axes.spines[["top", "right"]].set_visible(False)
    return figure, grid


def legend(axes: Axes, handles: Sequence[Any], labels: Sequence[str]) -> None:
    """Put a legend beside the axes, where it hides no data."""
    shown = list(map(_wrapped, labels))
    axes.legend(handles, shown, loc="upper left", bbox_to_anchor=(1.0, 1.0), frameon=False)


def _wrapped(label: str) -> str:
    """Break a long label into lines, but not within orders or at an equals sign."""
    unbroken = re.sub(r"\[[\d\[\]; ]*\]| = ", lambda part: part[0].replace(" ", "\0"), label)
    # The zero-width space keeps Matplotlib from dropping a label that starts with an underscore.
    return text(fill("\u200b" * label.startswith("_") + unbroken, 26).replace("\0", " "))


def thinned(time: Array, values: Array) -> tuple[Array, Array]:
    """Keep the lowest and highest point of each stretch of a long signal, which draws the same."""
    if len(values) <= _MOST_POINTS:
        return time, values
    size = -(-2 * len(values) // _MOST_POINTS)
    groups = np.pad(values, (0, -len(values) % size), constant_values=np.nan).reshape(-1, size)
    lowest = np.where(np.isnan(groups), np.inf, groups).argmin(axis=1)
    highest = np.where(np.isnan(groups), -np.inf, groups).argmax(axis=1)
    kept = np.unique(size * np.arange(len(groups)) + np.array([lowest, highest]))
    return time[kept], values[kept]


def show_dates(figure: Figure, origin: np.datetime64) -> Figure:
    """Label a figure's axis of seconds since the `origin` with dates."""
    first, day, axes = dates.date2num(origin), 86_400, figure.axes[-1]
    there_and_back: Any = lambda t: first + t / day, lambda d: (d - first) * day
    dated = axes.secondary_xaxis("bottom", there_and_back)
    dated.xaxis.set_major_locator(locator := dates.AutoDateLocator())
    dated.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))
    axes.set(xticks=[], xlabel="")
    return figure
