"""Noise spectra, order searches and residual correlations."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from sysid_nn.arrays import Array
from sysid_nn.plots.labels import frequency_label
from sysid_nn.plots.responses import Line, draw
from sysid_nn.plots.style import MEASURED, colour, legend, panels, text


def plot_noise(
    noise: Line, coherence: Line | None, labels: Sequence[str], time_unit: str
) -> Figure:
    """Plot a column for each output: its noise spectrum, and below that any coherence."""
    figure, grid = panels(1 if coherence is None else 2, len(labels), height=2.6)
    for k, label in enumerate(labels):
        grid[0, k].set(xscale="log", title=text(label))
        draw(grid[0, k], {0: noise.of(k, logarithmic=True)}, logarithmic=True)
        if coherence is not None:
            draw(grid[1, k], {0: coherence.of(k, logarithmic=True)})
            grid[1, k].set(ylim=(0, 1.05), ylabel="coherence")
        grid[-1, k].set_xlabel(text(frequency_label(time_unit)))
    grid[0, 0].set_ylabel("spectrum" if coherence is None else "noise spectrum")
    return figure


def plot_orders(sizes: Array, losses: Array, chosen: Mapping[str, int]) -> Figure:
    """Plot each structure's loss, the least for each size, and the `chosen` ones."""
    figure, grid = panels(1, height=3.4)
    axes, each = grid[0, 0], np.unique(sizes)
    axes.semilogy(sizes, losses, ".", color="0.75")
    lines = axes.plot(each, [losses[sizes == size].min() for size in each], color=MEASURED)
    for k, row in enumerate(chosen.values()):
        style = {"color": colour(k), "fillstyle": "none", "markersize": 8 + 5 * k}
        lines += axes.plot(sizes[row], losses[row], "o", markeredgewidth=1.6, **style)
    axes.set(xlabel="parameters", ylabel="loss")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    legend(axes, lines, ["best of its size", *chosen])
    return figure


def plot_correlations(
    lags: Array,
    values: Array,
    bands: Array,
    inputs: Sequence[str],
    outputs: Sequence[str],
    title: str,
) -> Figure:
    """Plot `values` (lags, ny, 1 + nu): the autocorrelation, then each cross-correlation."""
    figure, grid = panels(len(outputs), 1 + len(inputs), height=3 if len(outputs) == 1 else 2)
    headings = ["autocorrelation", *(f"correlation with {name}(t - lag)" for name in inputs)]
    for (i, j), axes in np.ndenumerate(grid):
        shown = lags > 0 if j == 0 else np.isfinite(lags)
        x, y = lags[shown], values[shown, i, j]
        shades = np.where(np.abs(y) > bands[i, j], colour(1), colour(0))
        axes.axhspan(-bands[i, j], bands[i, j], color=colour(0), alpha=0.15, linewidth=0)
        axes.vlines(x, 0, y, colors=shades, linewidth=1)
        axes.scatter(x, y, s=10, c=shades)
        axes.use_sticky_edges = False
        grid[0, j].set_title(text(headings[j]), fontsize="medium")
        grid[-1, j].set_xlabel("lag")
        grid[i, 0].set_ylabel(text(f"errors of {outputs[i]}"))
    figure.suptitle(text(title), x=0.01, ha="left", fontsize="medium")
    return figure
