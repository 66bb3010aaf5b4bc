"""What every nonlinear model shares: it runs a `Graph`, has equilibria, and is trained alike."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from sysid_nn.base.arrays import Array, Indices, triangle
from sysid_nn.base.formatting import quoted
from sysid_nn.base.immutable import stored_as
from sysid_nn.core.graph import Graph, Routine
from sysid_nn.core.kalman import Kalman, Stepper
from sysid_nn.core.model import Model
from sysid_nn.core.structure import Run, System
from sysid_nn.data.experiments import Records, Segment, Signature, as_records, unbroken
from sysid_nn.errors import SettingError
from sysid_nn.fit.task import Contender, Settings, Task, Trainee, prior_of, with_net
from sysid_nn.fit.train import train
from sysid_nn.linear.realization import Realization
from sysid_nn.linear.statespace import StateSpaceModel
from sysid_nn.nets.net import Net, Start
from sysid_nn.optimize.minimize import Point, Triangular, minimize

_SAMPLED_STATES = 4000
# A memory is long if the record spans fewer time constants than this.
_SHOOTING_MEMORY = 20


class GraphModel(Model, kw_only=True):
    """A nonlinear model on scaled signals.

    `rest` is its state at the equilibrium for the mean input, and `spread` a factor of the
    second moment about that of the states that it passed through in estimation.
    """

    graph: Graph
    rest: Array
    spread: Array = stored_as("state_factor")

    @property
    def y0(self) -> Array:
        still = np.zeros((1, len(self.inputs)))
        return self.signature.y_scale.undo(self._system(self.dt).run(self.rest, still)[0])

    def _resting_at(self, u: Array) -> GraphModel:
        return replace(self, rest=self._equilibrium(u))

    def _equilibrium(self, u: Array) -> Array:
        state, found = equilibrium(self.graph, self.signature.u_scale.apply(u), self.rest)
        if not found:
            raise SettingError(
                f"The model has no equilibrium near its data at u = {u}; it may integrate. "
                "Choose an input at which the plant comes to rest."
            )
        return state

    def _linearize(self, u: Array) -> StateSpaceModel:
        graph, signature, state = self.graph, self.signature, self._equilibrium(u)
        table, slopes = graph.one_step(graph.parameters, state, signature.u_scale.apply(u))
        a, b = np.hsplit(graph.states_before(slopes, graph.depth + 1), [len(state)])
        c, d = np.hsplit(slopes[-1, graph.observed], [len(state)])
        settled = signature.y_scale.undo(table[-1, graph.observed])
        return StateSpaceModel.from_scaled(
            signature.centred_on(u, settled), Realization(a, b, c, d)
        )

    def _radius(self, dt: float) -> float:
        return self.graph.radius(self.graph.parameters, self.rest)

    def _system(self, dt: float) -> System:
        return System(self.graph, self.graph.parameters, self.rest, self.spread, False, True)

    @property
    def parameters(self) -> Array:
        """Each stage's net, linear term and offsets, as they act on scaled signals."""
        return self.graph.parameters

    def _parameter_names(self) -> list[str]:
        stages = self.graph.stages
        prefixes = [f"{label}: " for label in getattr(self, "labels", ())] or [""] * len(stages)
        return [
            f"{prefix}{part}[{', '.join(map(str, index))}]"
            for prefix, stage in zip(prefixes, stages, strict=True)
            for part in ("weights", "linear", "offset")
            for index in np.ndindex(getattr(stage, part).shape)
        ]

    def _plant(self, dt: float, parameters: Array | None = None) -> Stepper:
        graph = self.graph
        # A model that was fitted to predict takes the measured output as its latest.
        latest = np.equal.outer(graph.state_channels, np.arange(graph.n_computed)[graph.observed])
        gain = latest * (graph.state_lags == 1)[:, None] * float(self.focus == "prediction")
        weights = self.parameters if parameters is None else parameters
        return Stepper(self._routine, weights, self.rest, self.spread, gain)

    @cached_property
    def _routine(self) -> Routine:
        return self.graph.step_routine()

    def __getstate__(self) -> dict[str, Any]:
        return self.fields()

    def _predict(self, dt: float, u: Array, y: Array, horizon: int, warmup: int | None) -> Array:
        if self.disturbance is None:
            return super()._predict(dt, u, y, horizon, warmup)
        start = self._start(self._system(dt), u, y, warmup)
        return Kalman(self._plant(dt), self._disturbance_at(dt), start).predict(u, y, horizon)


def visited_states(trainee: Trainee) -> Array:
    """Return a sample of the states that a graph passes through on its runs."""
    graph, stride = trainee.graph, 1 + sum(len(run.u) for run in trainee.runs) // _SAMPLED_STATES
    tables = (graph.signals(graph.parameters, run.state, run.u) for run in trainee.runs)
    return np.concatenate(
        [graph.states_before(table, np.arange(graph.depth, len(table), stride)) for table in tables]
    )


def states_about_rest(graph: Graph, visited: Array) -> dict[str, Array]:
    """Return a model's `rest` and `spread` from rows of states."""
    visited = visited[np.isfinite(visited).all(axis=1)]
    rest, _ = equilibrium(graph, np.zeros(graph.n_inputs), visited.mean(axis=0))
    deviations = (visited - rest) / np.sqrt(len(visited))
    # No direction is ruled out altogether: another record may be rougher than this one.
    factor = triangle(np.vstack([deviations, 1e-3 * np.eye(len(rest))]))
    return {"rest": rest, "spread": factor.T}


@np.errstate(all="ignore")
def equilibrium(graph: Graph, u: Array, near: Array) -> tuple[Array, bool]:
    """Return the state that constant inputs `u` leave unchanged, and whether there is one.

    Without one, as for an integrator, it returns the slowest state close to `near`.
    """
    n = graph.n_computed
    held = np.equal.outer(graph.state_channels, np.arange(n)).astype(float)
    usual = held.T @ near / np.maximum(held.sum(axis=0), 1)

    def state_at(levels: Array) -> Array:
        return np.concatenate([levels, u])[graph.state_channels]

    def drift(levels: Array, pull: float) -> Point[Triangular]:
        table, slopes = graph.one_step(graph.parameters, state_at(levels), u)
        residual = np.concatenate([table[-1, :n] - levels, pull * tapped * (levels - usual)])
        jacobian = np.vstack(
            [slopes[-1, :n, : len(held)] @ held - np.eye(n), pull * np.diag(tapped)]
        )
        return Point(0.5 * float(residual @ residual), lambda: Triangular(jacobian, residual))

    tapped = held.any(axis=0).astype(float)
    # Letting the model settle first finds a stable equilibrium where there are several.
    settled = graph.signals(graph.parameters, state_at(usual), np.tile(u, (2000, 1)))[-200:, :n]
    for start in (settled.mean(axis=0), usual):
        found = minimize(lambda levels: drift(levels, 0.0), start, damping=1e-9, floor=1e-30)
        if found.cost < 1e-20 and np.abs(tapped * (found.x - usual)).max() < 10 * (
            1 + np.abs(u).max(initial=0)
        ):
            return state_at(found.x), True
    return state_at(minimize(lambda levels: drift(levels, 1e-2), usual).x), False


def train_on_free_runs(
    signature: Signature,
    begin: Callable[[np.random.Generator], Sequence[Contender]],
    linear: Trainee | None,
    tests: Sequence[Run],
    settings: Settings,
) -> tuple[Trainee, dict[str, Any]]:
    """Train on the simulation error, and return the result with the fields of a `GraphModel`.

    A net must beat the `linear` model, which the first start must equal, and be as safe.
    """
    task = Task(begin, "simulation", linear, tests)
    trainee, training, signature, covariance = train(task, settings, signature)
    fields = {
        "signature": signature,
        "training": training,
        "graph": trainee.graph,
        "covariance": covariance,
    }
    return trainee, fields | states_about_rest(trainee.graph, visited_states(trainee))


def beside_linear(
    linears: Sequence[Trainee], net: Net, selected: Indices, start: Start
) -> list[Contender]:
    """Return each one-stage linear model with a silent net beside it.

    If the first has a long memory, it also starts by shooting.
    """
    rivals = []
    for graph, runs in linears:
        graph = replace(
            graph, stages=(with_net(graph.stages[0], net, selected, start, silent=True),)
        )
        rivals.append(Contender(Trainee(graph, runs), prior_of(graph, [start])))
    longest = max(len(run.u) for run in linears[0].runs)
    if linears[0].graph.radius(linears[0].graph.parameters) > np.exp(-_SHOOTING_MEMORY / longest):
        rivals.append(rivals[0]._replace(shooting=True))
    return rivals


def selected_taps(nonlinear: Sequence[str] | None, labels: list[str]) -> Indices:
    """Return the positions of the labels that enter the net: those listed, or all."""
    if nonlinear is None:
        return np.arange(len(labels))
    several = np.iterable(nonlinear) and not isinstance(nonlinear, str)
    wanted = list(nonlinear) if several else [str(nonlinear)]
    if (unknown := [label for label in wanted if label not in labels]) or not wanted:
        fact = f"names {quoted(unknown)}, which the model has not" if wanted else "is empty"
        raise SettingError(f"nonlinear {fact}. Choose among {quoted(labels)}.")
    return np.flatnonzero(np.isin(labels, wanted))


def scaled_segments(signature: Signature, data: Records | None) -> list[Segment]:
    """Return other data, if there is any, as the estimation data was prepared."""
    scaled = [] if data is None else [signature.scaled(record) for record in as_records(data)]
    return [Segment(u[rows], y[rows]) for u, y in scaled for rows in unbroken(u)]
