"""What every nonlinear model shares: it runs a `Graph`, and has equilibria."""

from dataclasses import replace

import numpy as np

from sysid_nn.base.arrays import Array, triangle
from sysid_nn.base.immutable import stored_as
from sysid_nn.core.dynamics import System
from sysid_nn.core.graph import Graph
from sysid_nn.core.model import Model
from sysid_nn.errors import SettingError
from sysid_nn.fit.task import Trainee
from sysid_nn.linear.realization import Realization
from sysid_nn.linear.statespace.model import StateSpaceModel
from sysid_nn.optimize.minimize import minimize
from sysid_nn.optimize.problem import Point, Triangular

_SAMPLED_STATES = 4000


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

    def _resting_at(self, u: Array) -> "GraphModel":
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
