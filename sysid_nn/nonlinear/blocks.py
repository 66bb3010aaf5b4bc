"""Block-oriented models: filters and static curves in a row."""

from typing import TYPE_CHECKING

import numpy as np

from sysid_nn.base.arrays import Array
from sysid_nn.base.immutable import stored_as
from sysid_nn.core.graph import Stage, static_graph
from sysid_nn.data.channels import Channels
from sysid_nn.data.experiments import Scale, Signature
from sysid_nn.linear.polynomial.model import PolynomialModel, in_units
from sysid_nn.nonlinear.function import StaticFunction
from sysid_nn.nonlinear.model import GraphModel

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class BlockModel(GraphModel, kw_only=True, stored_type="block"):
    """A Hammerstein-Wiener or Wiener-Hammerstein model.

    Each stage of its graph writes one channel. `labels` names the stages, and `ranges` holds the
    lowest and highest value of each channel in estimation.
    """

    structure: str = stored_as("title")
    labels: tuple[str, ...]
    ranges: Array

    @property
    def name(self) -> str:
        return self.structure

    @property
    def blocks(self) -> dict[str, PolynomialModel | StaticFunction]:
        """Each block by name, in the order of the signal's flow: a filter or a static function.

        A signal between two blocks has no unit, and is named after the block that gives it.
        """
        return {label: self._block(k) for k, label in enumerate(self.labels)}

    def plot_blocks(self) -> "Figure":
        """Plot each filter's magnitude, and each curve over the range seen in estimation."""
        from sysid_nn.plots.diagnostics import Panel, plot_blocks

        panels = []
        for stage, (label, block) in zip(self.graph.stages, self.blocks.items(), strict=True):
            if isinstance(block, PolynomialModel):
                angle = np.geomspace(1e-3, np.pi, 400)
                top, bottom = (np.polyval(p[::-1], np.exp(-1j * angle)) for p in (block.B, block.F))
                panels.append(
                    Panel(
                        label, "frequency [rad / time]", angle / self.dt, np.abs(top / bottom), True
                    )
                )
            elif stage.net is not None:
                low, high = self.ranges[stage.channels[0]]
                x = block.signature.u_scale.undo(np.linspace(low, high, 300))
                panels.append(
                    Panel(label, block.signature.inputs.labels[0], x, block.predict(x), False)
                )
        return plot_blocks(panels)

    def _block(self, k: int) -> PolynomialModel | StaticFunction:
        stage = self.graph.stages[k]
        sources = np.unique(stage.channels[stage.channels != k]).tolist()
        (inputs, u_scale), (outputs, y_scale) = self._signals(sources), self._signals([k])
        if len(stage.offset):
            signature = Signature(inputs, outputs, 0.0, u_scale, y_scale)
            return StaticFunction(signature, static_graph(stage), None, True)
        b, f = filter_polynomials(stage, k)
        signature = Signature(inputs, outputs, self.dt, u_scale, y_scale, self.signature.time_unit)
        polynomials = in_units(signature, b[None, None], f=f[None, None])
        return PolynomialModel(signature=signature, structure="Filter", **polynomials)

    def _signals(self, channels: list[int]) -> tuple[Channels, Scale]:
        """Return the names and scales of some of the graph's channels."""
        signature, n_inner = self.signature, self.graph.observed.start
        names = self.labels[:n_inner] + self.outputs + self.inputs
        units = ("",) * n_inner + signature.outputs.units + signature.inputs.units
        chosen = (tuple(texts[k] for k in channels) for texts in (names, units))
        return Channels(next(chosen), next(chosen), False), signature.scale_of(channels, n_inner)

    def _describe(self) -> list[str]:
        lines = []
        for label, block in self.blocks.items():
            if isinstance(block, PolynomialModel):
                lines += [
                    f"{label}: B(q) / F(q)",
                    *(f"  {line}" for line in block._describe()[1:3]),
                ]
            else:
                lines.append(f"{label}: {block.net or 'linear'}")
        return lines


def filter_stage(own: int, source: int, numerator: Array, denominator: Array, delay: int) -> Stage:
    """Return the stage that writes `q^-delay numerator / denominator` of a channel to its own."""
    n_poles = len(denominator) - 1
    channels = np.repeat([own, source], [n_poles, len(numerator)])
    lags = np.append(np.arange(1, n_poles + 1), delay + np.arange(len(numerator)))
    return Stage(channels, lags, np.append(-denominator[1:], numerator)[None], np.zeros(0))


def static_stage(sources: list[int], gains: Array | float = 1.0, offset: float = 0.0) -> Stage:
    """Return the stage that writes a weighted sum of channels, plus an offset."""
    count = len(sources)
    return Stage(
        np.array(sources), np.zeros(count, int), np.full((1, count), gains), np.array([offset])
    )


def filter_polynomials(stage: Stage, own: int) -> tuple[Array, Array]:
    """Return B, with its delay, and F of a `filter_stage`."""
    fed_back = stage.channels == own
    b = np.zeros(stage.lags[~fed_back].max() + 1)
    b[stage.lags[~fed_back]] = stage.linear[0, ~fed_back]
    return b, np.append(1.0, -stage.linear[0, fed_back])
