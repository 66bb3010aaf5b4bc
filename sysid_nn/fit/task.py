"""What is to be trained: a graph with its runs, its rival starts, and the options."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from sysid_nn.base.arrays import Array, Indices, Mask, spread_out
from sysid_nn.core.graph import Graph, Stage
from sysid_nn.core.structure import Run
from sysid_nn.data.experiments import Segment
from sysid_nn.errors import (
    MOST_UNKNOWNS,
    SettingError,
    one_of,
    positive_number,
    whole_number,
    within_limit,
)
from sysid_nn.fit.descent import Prior
from sysid_nn.fit.disturbed import ALLOWANCES, Allowance
from sysid_nn.fit.error import OutputError
from sysid_nn.nets.net import Net, Start
from sysid_nn.optimize.minimize import Method, method_name, minimize

type Penalty = float | Literal["auto", "holdout", "evidence"]


class Trainee(NamedTuple):
    """A graph, and the runs that it is fitted to, each with its initial state."""

    graph: Graph
    runs: Sequence[Run]

    @classmethod
    def on(cls, graph: Graph, segments: Sequence[Segment]) -> Trainee:
        """Return a graph with runs that start from a state of zero."""
        return cls(graph, [graph.run_on(segment) for segment in segments])

    @property
    def problem(self) -> OutputError[Any]:
        """The least-squares problem."""
        return OutputError(self.graph, self.runs)

    @property
    def x(self) -> Array:
        """That problem's unknowns, at their present values."""
        return self.problem.unknowns(self.graph.parameters)

    def at(self, x: Array) -> Trainee:
        """Return the graph and runs with the unknowns set to `x`."""
        problem = self.problem
        return Trainee(self.graph.with_parameters(problem.parameters(x)), problem.started_runs(x))

    def refitted(self, held: Mask) -> Trainee:
        """Fit the initial states, and the parameters that are not `held`, in a few steps."""
        x = self.x
        slack = np.where(np.pad(held, (0, len(x) - len(held))), 0.0, np.inf)
        bounds = x - slack, x + slack
        return self.at(minimize(self.problem, x, bounds=bounds, max_iterations=3, damping=1e-5).x)

    def cut(self, spans: Sequence[Sequence[slice]]) -> Trainee:
        """Return these stretches of each run, each from the state that the graph has there."""
        graph, pieces = self.graph, []
        for run, wanted in zip(self.runs, spans, strict=True):
            table = np.nan_to_num(graph.signals(graph.parameters, run.state, run.u)).clip(-1e3, 1e3)
            pieces += [
                Run(run.u[rows], run.y[rows], graph.states_before(table, graph.depth + rows.start))
                for rows in wanted
            ]
        return Trainee(graph, pieces)


class Contender(NamedTuple):
    """A point from which training may start, and the prior that goes with it.

    One that asks for `shooting` is first trained on short segments. One that `is_linear` in
    all its unknowns needs no search.
    """

    trainee: Trainee
    prior: Prior
    shooting: bool = False
    is_linear: bool = False


def with_net(stage: Stage, net: Net, selected: Indices, start: Start, silent: bool) -> Stage:
    """Return a stage with a net beside its linear term; a `silent` net adds nothing yet."""
    weights = np.where(start.outer & silent, 0.0, start.weights)
    linear_part = stage.channels, stage.lags, stage.linear, stage.offset
    return Stage(*linear_part, net, selected, weights, start.fixed)


def prior_of(graph: Graph, starts: Sequence[Start | None]) -> Prior:
    """Return the prior on each stage's net, given its start; linear terms and offsets are free."""
    stiffness, anchor = [], []
    for stage, start in zip(graph.stages, starts, strict=True):
        stiffness.append(np.zeros(len(stage.parameters)))
        anchor.append(np.zeros(len(stage.parameters)))
        if start is not None:
            stiffness[-1][: len(stage.weights)] = start.stiffness
            anchor[-1][: len(stage.weights)] = start.anchor
    return Prior(np.concatenate(stiffness), np.concatenate(anchor))


def check_net(net: Any, n_inputs: int, n_outputs: int) -> Net:
    """Refuse what is not a net, or is too large to train, before anything is allocated."""
    if not isinstance(net, Net):
        raise SettingError(
            f"{net!r} cannot serve as the net here. Use one such as sn.SigmoidNet(10)."
        )
    if (size := net.size(n_inputs, n_outputs)) <= MOST_UNKNOWNS:
        return net
    smaller, (name, extent) = net, next(iter(net.fields().items()))
    while smaller.size(n_inputs, n_outputs) > MOST_UNKNOWNS and np.max(extent) > 1:
        extent = np.maximum(np.multiply(extent, 0.97).astype(int), 1).tolist()
        smaller = replace(net, **{name: extent})
    raise SettingError(
        f"{net} on {n_inputs} input(s) has {size:,} weights, but Levenberg-Marquardt is limited to "
        f"{MOST_UNKNOWNS:,}, which take 1 GB. {smaller} would fit; or give the net fewer inputs."
    )


@dataclass(frozen=True)
class Settings:
    """The training options that all nets' estimators share; docs/nets.md explains them."""

    penalty: Penalty
    early_stopping: bool
    method: Method
    starts: int
    max_iterations: int
    seed: int
    disturbance: Allowance = "auto"

    def __post_init__(self) -> None:
        if isinstance(self.penalty, str):
            one_of("penalty", self.penalty, ("auto", "holdout", "evidence"))
        else:
            positive_number("penalty", self.penalty, or_zero=True)
        one_of("early_stopping", self.early_stopping, (False, True))
        one_of("disturbance", self.disturbance, ALLOWANCES)
        method_name(self.method)
        within_limit(whole_number("starts", self.starts, 1), 10_000, "starts", "Lower starts")
        whole_number("max_iterations", self.max_iterations)
        whole_number("seed", self.seed)

    def changed(self, usual_iterations: int, **others: object) -> dict[str, object]:
        """Return the options that are not at their defaults, and the `others` that are not None."""
        usual = vars(Settings("auto", False, "lm", 1, usual_iterations, 0))
        own = {name: value for name, value in vars(self).items() if value != usual[name]}
        return own | {name: value for name, value in others.items() if value is not None}

    @property
    def holds_out(self) -> bool:
        """Whether the penalty is left to held-out data."""
        return self.penalty in ("auto", "holdout")


@dataclass(frozen=True)
class Task:
    """`begin` draws rival starts, all for the same runs. The error on `test` is only recorded.

    With a `linear` model, the "auto" penalty is judged against it on held-out data. The first of
    each draw must then be that model with a silent net.
    """

    begin: Callable[[np.random.Generator], Sequence[Contender]]
    focus: Literal["simulation", "prediction", "static"]
    linear: Trainee | None = None
    test: Sequence[Run] = ()


_EARLY_SAMPLES = 12_000


def early_part(trainee: Trainee) -> Trainee:
    """Return a few stretches, evenly spread, of a long record: enough to choose a start on."""
    lengths = [len(run.u) for run in trainee.runs]
    if sum(lengths) <= _EARLY_SAMPLES:
        return trainee
    return trainee.cut(spread_out(lengths, 3, _EARLY_SAMPLES))
