"""What the estimators of nonlinear models share."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sysid_nn.base.arrays import Indices
from sysid_nn.core.dynamics import Run
from sysid_nn.data.channels import quoted
from sysid_nn.data.experiments import Records, Segment, Signature, as_records, unbroken
from sysid_nn.errors import SettingError
from sysid_nn.fit.penalty import train
from sysid_nn.fit.task import Contender, Settings, Task, Trainee, prior_of, with_net
from sysid_nn.nets.net import Net, Start
from sysid_nn.nonlinear.model import states_about_rest, visited_states

# A memory is long if the record spans fewer time constants than this.
_SHOOTING_MEMORY = 20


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
    trainee, training = train(task, settings, signature.y_scale.spread)
    fields = {"signature": signature, "training": training, "graph": trainee.graph}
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
