"""Block-oriented models: filters and static curves in a row, and how the row is trained."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from sysid_nn.base.arrays import Array
from sysid_nn.base.immutable import stored_as
from sysid_nn.core.graph import Graph, Stage, static_graph
from sysid_nn.data.experiments import Experiments, Records, Scale, Signature
from sysid_nn.data.record import Channels
from sysid_nn.fit.descent import Prior
from sysid_nn.fit.task import Contender, Settings, Trainee, check_net, prior_of, with_net
from sysid_nn.linear.polynomial import PolynomialModel, in_units
from sysid_nn.nets.net import Net, Start, some_rows
from sysid_nn.nonlinear.model import GraphModel, scaled_segments, train_on_free_runs
from sysid_nn.nonlinear.regress import StaticFunction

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

    def plot_blocks(self) -> Figure:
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


def fit_blocks(
    experiments: Experiments,
    best_row: Graph,
    other_rows: Callable[[np.random.Generator], Sequence[Graph]],
    nets: Mapping[int, Net],
    settings: Settings,
    test: Records | None,
    structure: str,
    labels: Sequence[str],
) -> BlockModel:
    """Train from rows of linear blocks, with `nets` put into the stages at those positions."""
    for net in nets.values():
        check_net(net, 1, 1)

    def trainee(graph: Graph) -> Trainee:
        return _levelled(Trainee.on(graph, experiments.segments))

    linear = trainee(best_row)

    def begin(rng: np.random.Generator) -> list[Contender]:
        rows = [linear, *map(trainee, other_rows(rng))]
        return [_with_nets(row, nets, rng) for row in rows]

    silent = bool(nets) and not any(net.replaces_linear_term for net in nets.values())
    tests = Trainee.on(linear.graph, scaled_segments(experiments.signature, test)).runs
    trained, fields = train_on_free_runs(
        experiments.signature, begin, linear if silent else None, tests, settings
    )
    signals = _signals(trained)
    ranges = np.column_stack([signals.min(axis=0), signals.max(axis=0)])
    return BlockModel(structure=structure, labels=tuple(labels), ranges=ranges, **fields)


def _signals(trainee: Trainee) -> Array:
    graph = trainee.graph
    return np.concatenate(
        [graph.signals(graph.parameters, run.state, run.u)[graph.depth :] for run in trainee.runs]
    )


def _levelled(trainee: Trainee) -> Trainee:
    """Fit the offsets and initial states, which a row of filters does not bring with it."""
    stages = trainee.graph.stages
    # The outputs' go first; an inner offset moves a curve's input, and only an integrator needs it.
    for first in (trainee.graph.observed.start, 0):
        held = [
            (np.arange(len(s.parameters)) < s.linear.size) | (k < first)
            for k, s in enumerate(stages)
        ]
        trainee = trainee.refitted(np.concatenate(held))
    return trainee


def _with_nets(linear: Trainee, nets: Mapping[int, Net], rng: np.random.Generator) -> Contender:
    signals, stages = _signals(linear), list(linear.graph.stages)
    left = -np.nan_to_num(linear.problem.errors(linear.x)).mean(axis=1, keepdims=True)
    starts: list[Start | None] = [None] * len(stages)
    for k, net in nets.items():
        stage, x = stages[k], signals[:, stages[k].channels]
        target = x @ stage.linear.T if net.replaces_linear_term else _aligned(left, x)
        x, target = some_rows(rng, 5000, x, target)
        starts[k] = start = net.start(x, target, rng)
        if net.replaces_linear_term:
            level = stage.offset + start.offset + target.mean()
            stage = replace(stage, linear=np.zeros((1, 0)), offset=level)
        stages[k] = with_net(stage, net, np.arange(1), start, silent=not net.replaces_linear_term)
    graph = replace(linear.graph, stages=tuple(stages))
    return Contender(Trainee(graph, linear.runs), _holding_gains(graph, prior_of(graph, starts)))


def _holding_gains(graph: Graph, prior: Prior) -> Prior:
    """Add a pull on the other blocks' gains, or a net would dodge its penalty through them."""
    stiffness, anchor, at = prior.stiffness.copy(), prior.anchor.copy(), 0
    for own, stage in enumerate(graph.stages):
        if stage.net is None:
            gains = at + np.flatnonzero(stage.channels != own)
            anchor[gains] = graph.parameters[gains]
            stiffness[gains] = 1 / max(float(anchor[gains] @ anchor[gains]), 1e-6)
        at += len(stage.parameters)
    return Prior(stiffness, anchor)


def _aligned(left: Array, x: Array) -> Array:
    """Return what the linear model leaves, moved to the lag where it depends most on x."""
    early = slice(20_000)
    powers = np.hstack([x[early] ** 2, x[early] ** 3])
    powers = (powers - powers.mean(axis=0)) / (powers.std(axis=0) + 1e-12)
    shifts = [np.roll(left, -lag, axis=0) for lag in range(min(20, len(x)))]
    return max(shifts, key=lambda shifted: np.square(powers.T @ shifted[early]).sum())
