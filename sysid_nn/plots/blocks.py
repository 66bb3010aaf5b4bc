"""The blocks of a block-oriented model, side by side."""

from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

from matplotlib.figure import Figure

from sysid_nn.arrays import Array
from sysid_nn.plots.style import colour, panels, text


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
