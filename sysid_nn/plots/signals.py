"""Signals against time or an input: records, their faults, comparisons and bands."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sysid_nn.base.arrays import Array, Mask, stretches
from sysid_nn.plots import MEASURED, colour, legend, panels, text, thinned

_COLOUR_OF = {"spikes": 1, "clipped": 3, "frozen": 2, "missing": 4}
_MOST_POINTS = 4000


class Curve(NamedTuple):
    """One model's outputs (N, ny), and its legend entry for each output."""

    outputs: Array
    labels: Sequence[str]


def plot_channels(
    time: Array, table: Array, labels: Sequence[str], n_outputs: int, time_label: str = "time"
) -> Figure:
    """Plot each column in its own panel; the first `n_outputs` are outputs."""
    figure, grid = panels(len(labels), height=1.7)
    for k, (axes, label) in enumerate(zip(grid[:, 0], labels, strict=True)):
        shade, style = (colour(0), "default") if k < n_outputs else (MEASURED, "steps-post")
        axes.plot(*thinned(time, table[:, k]), color=shade, linewidth=1, drawstyle=style)
        axes.set_ylabel(text(label))
    grid[-1, 0].set_xlabel(text(time_label))
    return figure


def plot_comparison(
    time: Array,
    measured: Array,
    curves: Sequence[Curve],
    labels: Sequence[str],
    title: str,
    with_errors: bool,
    time_label: str,
    scored: Mask,
) -> Figure:
    """Plot each measured output with every model's, and below it their errors if asked.

    The first model is on top. What is not `scored` is shaded.
    """
    per_output = 1 + with_errors
    n_panels = len(labels) * per_output
    figure, grid = panels(n_panels, height=3.2 if n_panels == 1 else 2.2)
    for k, label in enumerate(labels):
        axes = grid[per_output * k, 0]
        lines = axes.plot(*thinned(time, measured[:, k]), color=MEASURED, linewidth=1.6)
        for index, curve in enumerate(curves):
            style = {"color": colour(index), "linewidth": 1, "zorder": 3 - index / len(curves)}
            lines += axes.plot(*thinned(time, curve.outputs[:, k]), **style)
            if with_errors:
                error = measured[:, k] - curve.outputs[:, k]
                grid[2 * k + 1, 0].plot(*thinned(time, error), **style)
        seen = measured[~np.isnan(measured[:, k]), k]
        _limit_view(axes, seen)
        axes.set_ylabel(text(label))
        legend(axes, lines, ["measured", *(curve.labels[k] for curve in curves)])
        if with_errors:
            _limit_view(grid[2 * k + 1, 0], seen - seen.mean() if len(seen) else seen)
            grid[2 * k + 1, 0].set_ylabel("error")
    spans = [(time[at.start], time[at.stop - 1] - time[at.start]) for at in stretches(~scored)]
    for axes in grid[:, 0] if spans else ():
        axes.broken_barh(
            spans,
            (0, 1),
            transform=axes.get_xaxis_transform(),
            color="0.5",
            alpha=0.15,
            linewidth=0,
        )
    grid[0, 0].set_title(text(title), loc="left", fontsize="medium")
    grid[-1, 0].set_xlabel(text(time_label))
    return figure


def _limit_view(axes: Axes, measured: Array) -> None:
    """Keep a model that runs away from flattening the measured signal."""
    if len(measured) and (reach := 0.5 * np.ptp(measured)) > 0:
        low, high = axes.get_ylim()
        axes.set_ylim(max(low, measured.min() - reach), min(high, measured.max() + reach))


def plot_faults(
    figure: Figure, time: Array, table: Array, marks: Sequence[Mapping[str, Mask]]
) -> Figure:
    """Mark each column's faulty samples in its panel, and shade its gaps."""
    for axes, signal, own in zip(figure.axes, table.T, marks, strict=True):
        handles: list[object] = []
        for kind, mask in own.items():
            shade = colour(_COLOUR_OF[kind])
            if kind == "missing":
                spans = [(time[r.start], time[r.stop - 1] - time[r.start]) for r in stretches(mask)]
                full_height = axes.get_xaxis_transform()
                handles.append(
                    axes.broken_barh(spans, (0, 1), transform=full_height, color=shade, alpha=0.4)
                )
            else:
                points = thinned(time, np.where(mask, signal, np.nan))
                handles += axes.plot(*points, "o", color=shade, markersize=3)
        if handles:
            legend(axes, handles, list(own))
    return figure


def plot_bands(
    x: Array,
    mean: Array,
    spreads: Mapping[str, Array],
    measured: tuple[Array, Array] | None,
    x_label: str,
    labels: Sequence[str],
) -> Figure:
    """Plot each column of `mean` with a band of each named half-width, widest first."""
    figure, grid = panels(len(labels), height=3.2 if len(labels) == 1 else 2.2)
    firsts = np.arange(0, len(x), 1 + len(x) // _MOST_POINTS)
    for k, (axes, label) in enumerate(zip(grid[:, 0], labels, strict=True)):
        shown = {"mean": axes.plot(*thinned(x, mean[:, k]), color=colour(0), linewidth=1.2)[0]}
        for depth, (name, spread) in enumerate(spreads.items(), start=1):
            low = np.fmin.reduceat(mean[:, k] - spread[:, k], firsts)
            high = np.fmax.reduceat(mean[:, k] + spread[:, k], firsts)
            shown[name] = axes.fill_between(
                x[firsts], low, high, color=colour(0), alpha=0.1 + 0.12 * depth, linewidth=0
            )
        if measured is not None:
            size = 8 if len(measured[0]) < 100 else 2
            dots = thinned(measured[0], measured[1][:, k])
            shown["measured"] = axes.plot(*dots, ".", color=MEASURED, markersize=size)[0]
        axes.set_ylabel(text(label))
        legend(axes, list(shown.values()), list(shown))
    grid[-1, 0].set_xlabel(text(x_label))
    return figure


def plot_steps(
    time: Array,
    responses: Sequence[Mapping[str, Array]],
    titles: Sequence[str],
    labels: Sequence[str],
    time_label: str,
) -> Figure:
    """Plot named responses (N, ny), with a column for each input and a row for each output."""
    figure, grid = panels(len(labels), len(titles), height=3.2 if len(labels) == 1 else 2.2)
    for column, title, named in zip(grid.T, titles, responses, strict=True):
        for k, axes in enumerate(column):
            for index, outputs in enumerate(named.values()):
                axes.plot(*thinned(time, outputs[:, k]), color=colour(index), linewidth=1.3)
        legend(column[0], column[0].lines, list(named))
        column[0].set_title(text(title), loc="left", fontsize="medium")
        column[-1].set_xlabel(text(time_label))
    for axes, label in zip(grid[:, 0], labels, strict=True):
        axes.set_ylabel(text(label))
    return figure
