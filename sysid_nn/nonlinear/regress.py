"""`regress`: a net as a static function of the columns of a table."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from sysid_nn.base.arrays import Array, Indices, as_columns, check_same_index, complete_rows
from sysid_nn.base.immutable import Immutable, stored_as
from sysid_nn.base.process import public
from sysid_nn.core.graph import Graph, Stage, apply_static
from sysid_nn.core.model import signal_names
from sysid_nn.core.structure import Run
from sysid_nn.core.training import Training
from sysid_nn.data.experiments import Scale, Signature
from sysid_nn.data.record import Channels, own_names
from sysid_nn.errors import MOST_UNKNOWNS, DataError, within_limit
from sysid_nn.fit.task import (
    Contender,
    Penalty,
    Settings,
    Task,
    Trainee,
    check_net,
    prior_of,
    with_net,
)
from sysid_nn.fit.train import Trained, train
from sysid_nn.nets.layered import SigmoidNet
from sysid_nn.nets.net import Net, SelfFitting, Start
from sysid_nn.optimize.minimize import Method

if TYPE_CHECKING:
    import control

    from sysid_nn.gp.function import GP, GPFunction

_NO_STATE = np.zeros(0)


class StaticFunction(Immutable, stored_type="static-function"):
    """`y = offset + linear @ x + net(x)`, as `regress` returns it."""

    signature: Signature = stored_as("signals")
    graph: Graph
    training: Training | None
    flat: bool = stored_as("one_output")

    @property
    def net(self) -> Any:
        """The settings of the nonlinearity."""
        return self.graph.stages[0].net

    @property
    def weights(self) -> dict[str, Any]:
        """`offset`, `linear` and the net's own weights, in the units of the data."""
        return physical_weights(
            self.graph.stages[0], self.signature.u_scale, self.signature.y_scale
        )

    def predict(self, X: Any) -> Array:
        """Return the value for each row: (N,) if `y` was a vector, and otherwise (N, ny)."""
        rows = table_for(self.signature.inputs, X, "X")
        y = self.signature.y_scale.undo(
            apply_static(self.graph, self.signature.u_scale.apply(rows))
        )
        y[~complete_rows(rows)] = np.nan
        return y[:, 0] if self.flat else y

    def to_control(self) -> control.NonlinearIOSystem:
        """Return the function as a python-control system without a state."""
        import control

        return control.nlsys(None, self._output, dt=None, **signal_names(self.signature))

    def _output(self, t: float, x: Array, u: Array, params: object) -> Array:
        return self.predict(np.atleast_2d(u)).ravel()

    def __repr__(self) -> str:
        inputs, outputs = self.signature.inputs.names, self.signature.outputs.names
        lines = (
            []
            if self.net is None
            else self.net.equations(
                self.weights, self.signature.u_scale, inputs, np.arange(len(inputs)), outputs
            )
        )
        lines += self.training.summary(outputs) if self.training else []
        return "\n  ".join(
            [f"{self.net or 'Linear'}: {', '.join(inputs)} -> {', '.join(outputs)}", *lines]
        )


def table_for(channels: Channels, table: Any, name: str) -> Array:
    """Return a table's columns in the order of these channels: by name if both have names."""
    columns = as_columns(table, name)
    given = Channels.of(own_names(table), columns.shape[1], name, {})
    return columns.take(channels.positions_in(given, "column"), axis=1)


def physical_weights(stage: Stage, x: Scale, y: Scale) -> dict[str, Any]:
    """Return a stage's `offset`, `linear` term and net weights for unscaled inputs and outputs."""
    linear = np.zeros((stage.n_outputs, len(x.centre)))
    if stage.linear.size:
        linear = stage.linear * y.spread[:, None] / x.spread
    weights = {"offset": y.undo(stage.offset) - linear @ x.centre, "linear": linear}
    if isinstance(stage.net, Net):
        selected = Scale(x.centre[stage.selected], x.spread[stage.selected])
        own = stage.net.physical(stage.weights, stage.fixed, selected, y.spread)
        weights |= own | {"offset": weights["offset"] + own.get("offset", 0.0)}
    return weights


@overload
def regress(X: Any, y: Any, net: GP, *, starts: int = ..., seed: int = ...) -> GPFunction: ...


@overload
def regress(
    X: Any,
    y: Any,
    net: Net = ...,
    *,
    linear: bool | None = ...,
    penalty: Penalty = ...,
    early_stopping: bool = ...,
    method: Method = ...,
    starts: int = ...,
    max_iterations: int = ...,
    test: tuple[Any, Any] | None = ...,
    seed: int = ...,
) -> StaticFunction: ...


@public
def regress(
    X: Any,
    y: Any,
    net: Net = SigmoidNet(10),
    *,
    linear: bool | None = None,
    penalty: Penalty = "auto",
    early_stopping: bool = False,
    method: Method = "lm",
    starts: int = 1,
    max_iterations: int = 200,
    test: tuple[Any, Any] | None = None,
    seed: int = 0,
) -> StaticFunction | GPFunction:
    """Fit `y = offset + linear @ x + net(x)` to the rows of `X` (N, n) and `y` (N,) or (N, ny).

    Only a `SigmoidNet` has the linear term, unless `linear` says otherwise. A row with a missing
    input is left out. `test=(X, y)` is scored at each iteration, for `training.plot()`, and
    decides nothing. The other options are those of `nlarx`. A `GP` takes only `starts` and `seed`.

    >>> x = np.linspace(-3, 3, 100)
    >>> regress(x, np.sin(x), SigmoidNet(5)).predict([1.0]).round(2)
    array([0.84])
    """
    settings = Settings(penalty, early_stopping, method, starts, max_iterations, seed)
    signature, run = _scaled_rows(X, y)
    for given in ((X, y), test or (None, None)):
        check_same_index(given[0], given[1], "X and y")
    if isinstance(net, SelfFitting):
        options = settings.changed(200, linear=linear, test=test)
        rows, targets = _paired(as_columns(X, "X"), as_columns(y, "y"))
        return net.fit_rows(signature, rows, targets, np.ndim(y) == 1, **options)
    n_inputs = run.u.shape[1]
    check_net(net, n_inputs, run.y.shape[1])
    within_limit(n_inputs * run.y.shape[1], MOST_UNKNOWNS, "linear gains", "Use fewer columns")
    tests = []
    if test is not None:
        rows, targets = _paired(
            table_for(signature.inputs, test[0], "X"), table_for(signature.outputs, test[1], "y")
        )
        tests = [Run(signature.u_scale.apply(rows), signature.y_scale.apply(targets), _NO_STATE)]
    with_linear = net.with_linear_term if linear is None else linear
    task = Task(
        lambda rng: [static_start(run, net, np.arange(n_inputs), with_linear, rng)[0]],
        "static",
        test=tests,
    )
    trained = train_static(task, net, settings, signature)
    return StaticFunction(signature, trained.trainee.graph, trained.training, np.ndim(y) == 1)


def static_start(
    run: Run, net: Net, selected: Indices, linear: bool, rng: np.random.Generator
) -> tuple[Contender, Start]:
    """Start a net on what the best hyperplane, or the best constant, leaves of a run's targets."""
    n_inputs, n_outputs = run.u.shape[1], run.y.shape[1]
    basis = np.column_stack([run.u[:, : n_inputs * linear], np.ones(len(run.u))])
    plane = np.array(
        [np.linalg.lstsq(basis[~np.isnan(y)], y[~np.isnan(y)], rcond=1e-10)[0] for y in run.y.T]
    )
    start = net.start(run.u[:, selected], np.nan_to_num(run.y - basis @ plane.T), rng)
    stage = Stage(
        n_outputs + np.arange(n_inputs),
        np.zeros(n_inputs, int),
        plane[:, :-1],
        plane[:, -1] + start.offset,
    )
    graph = Graph((with_net(stage, net, selected, start, silent=False),), n_inputs, n_outputs)
    is_linear = bool(np.all(start.outer))
    return Contender(Trainee(graph, [run]), prior_of(graph, [start]), is_linear=is_linear), start


def train_static(task: Task, net: Net, settings: Settings, signature: Signature) -> Trained:
    """Train a task without lags; a net that is finished by its start is only scored."""
    if not net.finished_by_start:
        return train(task, settings, signature)
    trained = train(task, replace(settings, max_iterations=0), signature)
    facts: dict[str, Any] = {"method": f"{net}'s own", "stop": "finished", "penalty": None}
    return trained._replace(training=replace(trained.training, **facts))


def _scaled_rows(X: Any, y: Any) -> tuple[Signature, Run]:
    rows, targets = _paired(as_columns(X, "X"), as_columns(y, "y"))
    if not rows.shape[1] or np.isnan(targets).all(axis=0).any():
        raise DataError("X needs a column, and each column of y a value in a complete row of X.")
    inputs = Channels.of(own_names(X), rows.shape[1], "x", {})
    outputs = Channels.of(own_names(y), targets.shape[1], "y", {})
    x_scale, y_scale = Scale.of([rows]), Scale.of([targets])
    return Signature(inputs, outputs, 0.0, x_scale, y_scale), Run(
        x_scale.apply(rows), y_scale.apply(targets), _NO_STATE
    )


def _paired(rows: Array, targets: Array) -> tuple[Array, Array]:
    if len(rows) != len(targets):
        raise DataError(f"X has {len(rows)} rows but y has {len(targets)}. Give a y for each row.")
    kept = complete_rows(rows) & ~np.isnan(targets).all(axis=1)
    return rows[kept], targets[kept]
