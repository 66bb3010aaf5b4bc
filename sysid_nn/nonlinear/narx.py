"""The NARX model, and how it runs."""

from functools import cached_property
from typing import Any

import numpy as np

from sysid_nn.base.arrays import Array, complete_rows, stretches
from sysid_nn.core.graph import Graph, Stage, apply_static, static_graph
from sysid_nn.data.experiments import Scale
from sysid_nn.data.regressors import Taps
from sysid_nn.nonlinear.model import GraphModel
from sysid_nn.nonlinear.regress import physical_weights


class NarxModel(GraphModel, kw_only=True, stored_type="narx"):
    """`y(t) = offset + linear @ x + net(x[nonlinear])`, where x holds the regressors."""

    @property
    def name(self) -> str:
        return f"NARX {self._taps.orders(len(self.inputs))} {self.net}"

    @property
    def net(self) -> Any:
        """The settings of the nonlinearity."""
        return self._stage.net

    @property
    def regressors(self) -> list[str]:
        """The labels of x."""
        return self._taps.labels(self.outputs + self.inputs)

    @property
    def nonlinear(self) -> list[str]:
        """The labels of the regressors that enter the net."""
        return [self.regressors[k] for k in self._stage.selected]

    @property
    def weights(self) -> dict[str, Any]:
        """`offset`, `linear` and the net's own weights, in physical units."""
        return physical_weights(self._stage, self._regressor_scale, self.signature.y_scale)

    @property
    def _regressor_scale(self) -> Scale:
        return self.signature.scale_of(self._stage.channels)

    @property
    def _stage(self) -> Stage:
        return self.graph.stages[0]

    @cached_property
    def _taps(self) -> Taps:
        used = np.ones(self._stage.linear.shape, dtype=bool)
        return Taps(self._stage.channels, self._stage.lags, used)

    def _describe(self) -> list[str]:
        subset = len(self.nonlinear) < len(self.regressors)
        predicted = [f"{name}(t)" for name in self.outputs]
        return self.net.equations(
            self.weights, self._regressor_scale, self.regressors, self._stage.selected, predicted
        ) or [
            f"y(t) = offset + linear @ x + net({'z' if subset else 'x'})",
            f"x = {', '.join(self.regressors)}",
            *[f"z = {', '.join(self.nonlinear)}"] * subset,
        ]

    def _guess_state(self, u: Array, y: Array) -> Array | None:
        return held_state(self.graph, u, y) if len(u) else None

    def _predict(self, dt: float, u: Array, y: Array, horizon: int, warmup: int | None) -> Array:
        """Make each horizon's predictions from the shorter ones and the measured outputs."""
        graph, stage, ny = self.graph, self._stage, len(self.outputs)
        depth, early = graph.depth, slice(graph.depth + horizon)
        state = self._start(self._system(dt), u[early], y[early], warmup)
        known = graph.signals(graph.parameters, state, u[:0])
        known = np.vstack([known, np.hstack([y, u])])
        _fill_gaps(graph, known)
        x, function = np.array(self._taps.values(known), order="C"), static_graph(stage)
        fed_back = np.flatnonzero(stage.channels < ny)
        shorter: list[Array] = []
        for _ in range(horizon):
            for tap in fed_back[stage.lags[fed_back] <= len(shorter)]:
                lag = stage.lags[tap]
                x[lag:, tap] = shorter[lag - 1][:-lag, stage.channels[tap]]
            shorter = [apply_static(function, x).copy(), *shorter[:depth]]
        return shorter[0]


def held_state(graph: Graph, u: Array, y: Array) -> Array:
    """Return the state of a NARX graph whose signals had always stood at their first values."""
    first_seen = np.nan_to_num(y[np.argmax(~np.isnan(y), axis=0), np.arange(y.shape[1])])
    return np.append(first_seen, u[0])[graph.state_channels]


def _fill_gaps(graph: Graph, known: Array) -> None:
    """Put the model's own predictions in place of the missing outputs in a table of signals."""
    depth, ny = graph.depth, graph.n_outputs
    missing = np.isnan(known[:, :ny])
    missing[:depth] = False
    for gap in stretches(~complete_rows(np.where(missing, np.nan, 0.0))):
        size = gap.stop - gap.start if missing[gap].all() else 1
        for row in range(gap.start, gap.stop, size):
            rows = slice(row, row + size)
            run = graph.trace(graph.parameters, graph.states_before(known, row), known[rows, ny:])
            np.copyto(known[rows, :ny], run.outputs, where=missing[rows])
