"""What guides a choice: spectra, orders, residuals, blocks and the course of training."""

from collections.abc import Mapping, Sequence
from math import ceil
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy import isnan

from sysid_nn.base.arrays import Array
from sysid_nn.base.formatting import frequency_label
from sysid_nn.plots import MEASURED, colour, legend, panels, text
from sysid_nn.plots.responses import Line, draw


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


def plot_singular_values(values: Array, order: int) -> Figure:
    """Plot the leading singular values, with the first `order` marked as kept."""
    figure, grid = panels(1, height=3.2)
    axes, shown = grid[0, 0], np.maximum(values[: max(20, 2 * order)], 1e-16)
    states = np.arange(1, len(shown) + 1)
    kept = axes.bar(states[:order], shown[:order], color=colour(0), log=True)
    dropped = axes.bar(states[order:], shown[order:], color="0.7", log=True)
    axes.set(xlabel="state", ylabel="singular value")
    axes.set_xlim(0.3, len(shown) + 0.7)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    legend(axes, [kept, dropped], [f"kept: order {order}", "left out"])
    return figure


def plot_iterations(cost: Array, damping: Array, gain_ratio: Array) -> Figure:
    """Plot the optimiser's history, a panel a quantity."""
    figure, grid = panels(3, height=1.7)
    series = {"cost": cost, "damping": damping, "gain ratio": gain_ratio}
    for axes, (label, values) in zip(grid[:, 0], series.items(), strict=True):
        axes.plot(values, ".-", color=colour(0), linewidth=1)
        axes.set(ylabel=label, yscale="linear" if label == "gain ratio" else "log")
    grid[-1, 0].set_xlabel("iteration")
    grid[-1, 0].xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure


def plot_errors(train: Array, test: Array) -> Figure:
    """Plot the training error, and the test error if there is one."""
    figure, grid = panels(1, height=3.2)
    axes = grid[0, 0]
    series = {"training": train} if isnan(test).all() else {"training": train, "test": test}
    lines = [axes.semilogy(v, color=colour(k))[0] for k, v in enumerate(series.values())]
    axes.set(xlabel="iteration", ylabel="RMS error / spread of the output")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    legend(axes, lines, list(series))
    return figure


class Panel(NamedTuple):
    """A static curve, or the magnitude of a filter."""

    title: str
    x_label: str
    x: Array
    y: Array
    is_filter: bool


def plot_blocks(blocks: Sequence[Panel]) -> Figure:
    """Plot each block in its own panel, in even rows of up to four."""
    n_rows = ceil(len(blocks) / 4)
    figure, grid = panels(n_rows, ceil(len(blocks) / n_rows), height=2.6, share_x=False)
    for axes, block in zip(grid.ravel(), blocks, strict=False):
        draw = axes.loglog if block.is_filter else axes.plot
        draw(block.x, block.y, color=colour(int(not block.is_filter)))
        axes.set(title=text(block.title), xlabel=text(block.x_label))
        axes.set_ylabel("magnitude" if block.is_filter else "output")
    for axes in grid.ravel()[len(blocks) :]:
        axes.remove()
    return figure
