"""Puts nets into a row of linear blocks, and trains the whole."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from sysid_nn.base.arrays import Array
from sysid_nn.core.graph import Graph
from sysid_nn.data.experiments import Experiments, Records
from sysid_nn.fit.descent import Prior
from sysid_nn.fit.task import Contender, Settings, Trainee, check_net, prior_of, with_net
from sysid_nn.nets.net import Net, Start, some_rows
from sysid_nn.nonlinear.blocks import BlockModel
from sysid_nn.nonlinear.estimation import scaled_segments, train_on_free_runs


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
