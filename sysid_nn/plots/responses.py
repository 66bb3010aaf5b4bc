"""Responses in time and frequency, and poles and zeros: a colour for each model."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from sysid_nn.base.arrays import Array
from sysid_nn.base.formatting import frequency_label, time_label
from sysid_nn.plots import colour, legend, panels, text

_MOST_POINTS = 4000
_STYLES: dict[str, dict[str, Any]] = {
    "line": {"linewidth": 1.4},
    "steps": {"linewidth": 1.4, "drawstyle": "steps-post"},
    "estimate": {"linewidth": 1.2, "linestyle": "--"},
    "dots": {"linestyle": "", "marker": ".", "markersize": 3, "alpha": 0.6, "zorder": 1.5},
}
_CIRCLE = np.array([f(np.linspace(0, 2 * np.pi, 121)) for f in (np.cos, np.sin)])
# In radii of the unit circle or of the fastest pole. A zero further out hardly acts.
_FURTHEST = 4.0


class Layout(NamedTuple):
    """The panels' labels, and for each model the `rows` and `columns` of its own channels."""

    title: str
    confidence: float
    names: Sequence[str]
    outputs: Sequence[str]
    inputs: Sequence[str]
    rows: Sequence[Sequence[int]]
    columns: Sequence[Sequence[int]]
    time_unit: str

    def paths(self, row: int, column: int) -> Iterator[tuple[int, int, int]]:
        """Yield each model that has this panel, with its own output and input."""
        for k, (rows, columns) in enumerate(zip(self.rows, self.columns, strict=True)):
            if row in rows and column in columns:
                yield k, rows.index(row), columns.index(column)

    def finish(
        self, figure: Figure, grid: Any, x_label: str, banded: bool, styles: Sequence[str] = ()
    ) -> Figure:
        """Add the title, the inputs' names and the legend."""
        for top, bottom, label in zip(grid[0], grid[-1], self.inputs, strict=True):
            top.set_title(text(f"from {label}"), fontsize="medium")
            bottom.set_xlabel(text(x_label))
        regions = f", with {100 * self.confidence:g}% confidence regions" * banded
        figure.suptitle(self.title + regions, x=0.01, ha="left", fontsize="medium")
        styles = styles or ["line"] * len(self.names)
        handles = [Line2D([], [], color=colour(k), **_STYLES[s]) for k, s in enumerate(styles)]
        legend(grid[0, -1], handles, self.names)
        return figure


class Line(NamedTuple):
    """`values` at each `x`, the half-width of their band or None, and how they are drawn."""

    x: Array
    values: Array
    reach: Array | None
    style: str

    def of(self, *index: int, logarithmic: bool = False) -> Line:
        """Return one channel, with no more points than a plot can show."""
        kept = np.argsort(self.x)
        kept = kept[self.x[kept] > 0] if logarithmic else kept
        if len(kept) > _MOST_POINTS:
            spacing = np.geomspace if logarithmic else np.linspace
            kept = kept[np.unique(spacing(1, len(kept), _MOST_POINTS).astype(int) - 1)]
        reach = None if self.reach is None else self.reach[kept, *index]
        return Line(self.x[kept], self.values[kept, *index], reach, self.style)


def plot_in_time(lines: Sequence[Line], layout: Layout) -> Figure:
    """Plot step or impulse responses."""
    n_rows = len(layout.outputs)
    figure, grid = panels(n_rows, len(layout.inputs), height=3.2 if n_rows == 1 else 2.2)
    for (row, column), axes in np.ndenumerate(grid):
        axes.axhline(0, color="0.6", linewidth=0.8)
        draw(axes, {k: lines[k].of(i, j) for k, i, j in layout.paths(row, column)})
        grid[row, 0].set_ylabel(text(layout.outputs[row]))
    label = time_label(layout.time_unit)
    return layout.finish(figure, grid, label, any(line.reach is not None for line in lines))


def plot_bode(gains: Sequence[Line], phases: Sequence[Line], layout: Layout) -> Figure:
    """Plot each output's gain above its phase."""
    n_rows = len(layout.outputs)
    figure, grid = panels(2 * n_rows, len(layout.inputs), height=2.6 if n_rows == 1 else 1.7)
    for row, column in np.ndindex(n_rows, len(layout.inputs)):
        above, below = grid[2 * row : 2 * row + 2, column]
        paths = list(layout.paths(row, column))
        above.set_xscale("log")
        draw(above, {k: gains[k].of(i, j, logarithmic=True) for k, i, j in paths}, logarithmic=True)
        draw(below, _same_turn({k: phases[k].of(i, j, logarithmic=True) for k, i, j in paths}))
        grid[2 * row, 0].set_ylabel(text(f"gain to\n{layout.outputs[row]}"))
        grid[2 * row + 1, 0].set_ylabel("phase [degrees]")
    banded = any(line.reach is not None for line in gains)
    label = frequency_label(layout.time_unit)
    return layout.finish(figure, grid, label, banded, [line.style for line in gains])


def draw(axes: Axes, lines: dict[int, Line], logarithmic: bool = False) -> None:
    """Draw lines by colour, then their bands, which may widen the view only so far."""
    if logarithmic and any((line.values > 0).any() for line in lines.values()):
        axes.set_yscale("log", nonpositive="mask")
    for k, line in lines.items():
        axes.plot(line.x, line.values, color=colour(k), **_STYLES[line.style])
    scale = axes.yaxis.get_transform()
    low, high = scale.transform(np.array(axes.get_ylim()))
    bounds = scale.inverted().transform(
        np.array([low, high]) + np.array([-0.3, 0.3]) * (high - low)
    )
    for k, line in lines.items():
        if line.reach is not None:
            lower, upper = (np.clip(line.values + sign * line.reach, *bounds) for sign in (-1, 1))
            step: Any = "post" if line.style == "steps" else None
            alpha = 0.1 if line.style == "dots" else 0.2
            axes.fill_between(
                line.x, lower, upper, color=colour(k), alpha=alpha, linewidth=0, step=step
            )
    low, high = axes.get_ylim()
    axes.set_ylim(max(low, bounds[0]), min(high, bounds[1]))


def _same_turn(phases: dict[int, Line]) -> dict[int, Line]:
    """Move each point of an estimate by whole turns, to lie nearest to the smoothest curve."""
    guides = sorted(phases.values(), key=lambda line: list(_STYLES).index(line.style))
    for k, line in phases.items():
        if line.style != "line" and (known := np.isfinite(guides[0].values)).any():
            guide = np.interp(line.x, guides[0].x[known], guides[0].values[known])
            turns = np.round((line.values - guide) / 360)
            phases[k] = line._replace(values=line.values - 360 * turns)
    return phases


class Marks(NamedTuple):
    """One model's roots, and their covariances (n, 2, 2), by output and input."""

    poles: Mapping[tuple[int, int], Any]
    zeros: Mapping[tuple[int, int], Any]
    pole_covariance: Mapping[tuple[int, int], Array] | None
    zero_covariance: Mapping[tuple[int, int], Array] | None


def plot_roots(marks: Sequence[Marks], layout: Layout, squared: float, discrete: bool) -> Figure:
    """Plot poles and zeros, in ellipses whose radius in standard deviations is `sqrt(squared)`."""
    n_rows = len(layout.outputs)
    height = 5.0 if n_rows == 1 else 3.0
    figure, grid = panels(n_rows, len(layout.inputs), height=height, share_x=False)
    for (row, column), axes in np.ndenumerate(grid):
        paths = list(layout.paths(row, column))
        poles = np.concatenate([[1.0 * discrete], *(marks[k].poles[i, j] for k, i, j in paths)])
        furthest, hidden = _FURTHEST * np.abs(poles).max() or np.inf, 0
        if discrete:
            axes.plot(*_CIRCLE, color="0.6", linewidth=0.8)
        else:
            axes.axvline(0, color="0.6", linewidth=0.8)
        for k, i, j in paths:
            for marker, roots, spreads in zip("xo", marks[k][:2], marks[k][2:], strict=True):
                shown = np.abs(values := roots[i, j]) <= furthest
                hidden += int(np.sum(~shown))
                style = {"color": colour(k), "fillstyle": "none", "markersize": 7}
                axes.plot(values[shown].real, values[shown].imag, marker, **style)
                if spreads is not None:
                    _regions(axes, values[shown], squared * spreads[i, j][shown], colour(k))
        if hidden:
            axes.annotate(f"{hidden} zero(s) further out", (0.02, 0.02), xycoords="axes fraction")
        axes.set_aspect("equal", adjustable="datalim")
        grid[row, 0].set_ylabel(text(f"to {layout.outputs[row]}\nimaginary part"))
    banded = any(mark.pole_covariance is not None for mark in marks)
    return layout.finish(figure, grid, "real part", banded)


def _regions(axes: Axes, roots: Any, spreads: Array, shade: str) -> None:
    """Draw ellipses that do not widen the view; that of a real root is a bar."""
    from matplotlib.patches import Polygon

    for root, spread in zip(roots, spreads, strict=True):
        if np.isfinite(spread).all() and spread.any():
            squares, turn = np.linalg.eigh(spread)
            radii = np.sqrt(np.clip(squares, 0, (1e3 * (1 + abs(root))) ** 2))
            outline = (turn * radii @ _CIRCLE).T + np.array([root.real, root.imag])
            width = 1 if root.imag else 4
            axes.add_artist(Polygon(outline, color=shade, alpha=0.25, linewidth=width))
