"""`nlss`: a state-space model with a net beside its linear part."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sysid_nn.base.arrays import Array, Indices, delayed
from sysid_nn.core.graph import Graph, Stage
from sysid_nn.core.structure import Run
from sysid_nn.data.experiments import Experiments, Records, Segment, Signature
from sysid_nn.data.regressors import Orders, order_matrix
from sysid_nn.errors import MOST_UNKNOWNS, DataError, whole_number, within_limit
from sysid_nn.fit.disturbed import Allowance
from sysid_nn.fit.estimator import Loss, estimator
from sysid_nn.fit.task import Contender, Penalty, Settings, Trainee, check_net, early_part
from sysid_nn.linear.realization import Realization, table_of
from sysid_nn.linear.ssest import Refiner, model_of
from sysid_nn.nets.layered import SigmoidNet
from sysid_nn.nets.net import Net, some_rows
from sysid_nn.nonlinear.model import (
    GraphModel,
    beside_linear,
    scaled_segments,
    selected_taps,
    states_about_rest,
    train_on_free_runs,
    visited_states,
)
from sysid_nn.nonlinear.regress import physical_weights
from sysid_nn.optimize.minimize import Method


class NeuralStateSpaceModel(GraphModel, kw_only=True, stored_type="neural-state-space"):
    """`[x(t+1), y(t)] = offset + linear @ z + net(z[nonlinear])`, with z = [x(t), u(t - nk)]."""

    @property
    def name(self) -> str:
        return f"Neural state space, order {self.order}, {self.net}"

    @property
    def order(self) -> int:
        """The number of states."""
        return self.graph.n_free_states

    @property
    def nk(self) -> list[int]:
        """Each input's delay in samples."""
        return self.graph.stages[0].lags[self.order :].tolist()

    @property
    def net(self) -> Any:
        """The settings of the nonlinearity."""
        return self.graph.stages[0].net

    @property
    def nonlinear(self) -> list[str]:
        """The states and inputs that enter the net."""
        labels = state_labels(self.order, self.signature)
        return [labels[k] for k in self.graph.stages[0].selected]

    @property
    def weights(self) -> dict[str, Any]:
        """`offset`, `linear` and the net's own weights, with u and y in physical units."""
        stage, scale_of = self.graph.stages[0], self.signature.scale_of
        scales = (scale_of(own, self.order) for own in (stage.channels, np.arange(stage.n_outputs)))
        return physical_weights(stage, *scales)

    def _describe(self) -> list[str]:
        return [
            "[x(t+1), y(t)] = offset + linear @ [x(t), u(t - nk)] + net(z)",
            f"z = {', '.join(self.nonlinear)}",
            f"nk = {', '.join(map(str, self.nk))}",
        ]


def state_labels(order: int, signature: Signature) -> list[str]:
    """Return the names of the states, then of the inputs."""
    return [*(f"x{k + 1}" for k in range(order)), *signature.inputs.names]


@estimator
def nlss(
    data: Records,
    order: int,
    *,
    nk: Orders | None = None,
    net: Net = SigmoidNet(10),
    nonlinear: Sequence[str] | None = None,
    disturbance: Allowance = "auto",
    penalty: Penalty = "auto",
    early_stopping: bool = False,
    method: Method = "lm",
    starts: int = 1,
    max_iterations: int = 300,
    test: Records | None = None,
    loss: Loss = "squared",
    seed: int = 0,
) -> NeuralStateSpaceModel:
    """Fit `[x(t+1), y(t)] = offset + linear @ z + net(z)`, where `z = [x(t), u(t - nk)]`.

    `nk` is each input's delay. By default it is 1, so that the model can go in a control loop, or
    0 if the data shows a direct feedthrough.

    It starts from `ssest`'s model, with states that are uncorrelated and of unit size on this
    data, the most visible first. `nonlinear` lists what enters the net, among "x1", "x2".. and
    the inputs' names. The other options are those of `nlarx`.

    >>> from sysid_nn import datasets
    >>> nlss(datasets.mr_damper()[:500], 2, max_iterations=20).name
    'Neural state space, order 2, SigmoidNet(10)'
    """
    settings = Settings(penalty, early_stopping, method, starts, max_iterations, seed, disturbance)
    experiments, order = Experiments.of(data), whole_number("order", order, 1)
    signature, segments = experiments
    if not experiments.n_inputs:
        raise DataError("nlss needs an input. For a plain time series use nlarx.")
    selected = selected_taps(nonlinear, state_labels(order, signature))
    check_net(net, len(selected), order + experiments.n_outputs)
    delays, plant = _delays_and_plant(experiments, order, nk)
    segments = _delayed(segments, delays)
    linears = _linear_starts(plant, segments)
    taps, left = _taps_and_errors(linears[0])

    def begin(rng: np.random.Generator) -> list[Contender]:
        x, y = some_rows(rng, 5000, taps[:, selected], left)
        return beside_linear(linears, net, selected, net.start(x, y, rng))

    tests = Trainee.on(linears[0].graph, _delayed(scaled_segments(signature, test), delays)).runs
    trained, fields = train_on_free_runs(signature, begin, linears[0], tests, settings)
    stage = trained.graph.stages[0]
    graph = replace(
        trained.graph, stages=(replace(stage, lags=np.append(stage.lags[:order], delays)),)
    )
    runs = [
        Run(u, y, np.append(run.state, np.repeat(u[0], delays)))
        for run, (u, y) in zip(trained.runs, experiments.segments, strict=True)
    ]
    states = states_about_rest(graph, visited_states(Trainee(graph, runs)))
    fields.update(states, graph=graph)
    return NeuralStateSpaceModel(**fields)


def _delays_and_plant(
    experiments: Experiments, order: int, nk: Orders | None
) -> tuple[Indices, Realization]:
    """Return each input's delay, and the scaled linear model from the inputs so delayed."""
    delays = order_matrix("nk", 1 if nk is None else nk, 1, experiments.n_inputs)[0]
    if delays.max() >= (longest := max(len(y) for _, y in experiments.segments)):
        raise DataError(f"nk is {delays.max()}, but the record has {longest} samples. Lower it.")
    within_limit(int(delays.sum()), MOST_UNKNOWNS, "states", "Lower nk, or resample the data")
    # A state-space model delays by one sample of itself.
    early = experiments._replace(segments=_delayed(experiments.segments, delays - delays.all()))
    direct = False if nk is not None and delays.all() else None
    linear = model_of(Refiner(early, order, direct).simulating(order))
    a, b, c, d = linear.A, linear.B[:, :-1], linear.C, linear.D[:, :-1]
    delays = 0 * delays if nk is None and d.any() else delays
    return delays, Realization(a, b, c @ a, c @ b) if delays.all() else Realization(a, b, c, d)


def _delayed(segments: Sequence[Segment], delays: Indices) -> list[Segment]:
    """Delay each input, with its first value held before the start."""
    return [
        Segment(np.column_stack([*map(delayed, u.T, delays, u[0], strict=True)]), y)
        for u, y in segments
    ]


def _linear_starts(plant: Realization, segments: Sequence[Segment]) -> list[Trainee]:
    """Return the linear model, then one with its poles drawn well in; see `linear_starts`."""
    plant = _without_idle_memory(plant, segments)
    damped = Realization(plant.A * 0.8 / max(plant.radius, 0.8), plant.B, plant.C, plant.D)
    return [_rebased(_refitted(_trainee(each, segments))) for each in (plant, damped)]


def _without_idle_memory(plant: Realization, segments: Sequence[Segment]) -> Realization:
    """Damp each slow mode that the fit does not need: a net would soon make it unstable."""
    poles, modes = np.linalg.eig(plant.A)
    if np.linalg.cond(modes) > 1e8:
        return plant

    def cost(candidate: Realization) -> float:
        trainee = _refitted(early_part(_trainee(candidate, segments)))
        return trainee.problem(trainee.x).cost

    allowed = 1.05 * cost(plant)
    for pole in poles[(np.abs(poles) > 0.9) & (poles.imag >= 0)]:
        drawn_in = np.where((poles == pole) | (poles == pole.conjugate()), 0.5 * poles, poles)
        candidate = replace(plant, A=(modes * drawn_in @ np.linalg.inv(modes)).real)
        if cost(candidate) < allowed:
            plant, poles = candidate, drawn_in
    return plant


def _trainee(plant: Realization, segments: Sequence[Segment]) -> Trainee:
    (ny, nu), n = plant.D.shape, len(plant.A)
    channels, lags = np.append(np.arange(n), n + ny + np.arange(nu)), np.repeat([1, 0], [n, nu])
    stage = Stage(channels, lags, table_of(plant), np.zeros(n + ny))
    graph = Graph((stage,), nu, ny)
    return Trainee.on(graph, segments)


def _refitted(trainee: Trainee) -> Trainee:
    """Fit the offsets, the initial states and the outputs' gains, which moves no pole."""
    stage, n = trainee.graph.stages[0], trainee.graph.n_free_states
    held = np.arange(stage.parameters.size) < n * stage.linear.shape[1]
    return trainee.refitted(held)


def _rebased(trainee: Trainee) -> Trainee:
    """Change to states that are white on these runs, ordered by how much the outputs show them."""
    graph, visited = trainee.graph, visited_states(trainee)
    stage, n, mean = graph.stages[0], graph.n_free_states, visited.mean(axis=0)
    _, sizes, directions = np.linalg.svd(
        np.vstack([visited - mean, np.zeros((n, n))]), full_matrices=False
    )
    basis = directions.T * np.maximum(sizes, 1e-9 * sizes[0] + 1e-30) / np.sqrt(len(visited))
    seen = np.concatenate(
        list(
            graph.trace(graph.parameters, mean, trainee.runs[0].u[:1].repeat(50 * n, 0)).jacobian(
                n, False
            )
        )
    )
    basis = basis @ np.linalg.svd(seen @ basis, full_matrices=False)[2].T
    linear, offset = stage.linear.copy(), stage.offset + stage.linear[:, :n] @ mean
    linear[:, :n] = linear[:, :n] @ basis
    linear[:n], offset[:n] = (
        np.linalg.solve(basis, linear[:n]),
        np.linalg.solve(basis, offset[:n] - mean),
    )
    graph = Graph(
        (Stage(stage.channels, stage.lags, linear, offset),), graph.n_inputs, graph.n_outputs
    )
    return Trainee(
        graph,
        [run._replace(state=np.linalg.solve(basis, run.state - mean)) for run in trainee.runs],
    )


def _taps_and_errors(trainee: Trainee) -> tuple[Array, Array]:
    """Return the states and inputs at each sample, and what is left to learn for each channel."""
    graph, n = trainee.graph, trainee.graph.n_free_states
    tables = [graph.signals(graph.parameters, run.state, run.u) for run in trainee.runs]
    taps = np.concatenate([np.hstack([t[:-1, :n], t[1:, graph.n_computed :]]) for t in tables])
    left = -np.nan_to_num(trainee.problem.errors(trainee.x))
    return taps, np.hstack([np.roll(left, -1, axis=0) @ graph.stages[0].linear[n:, :n], left])
