"""`nlarx`: a net on past inputs and outputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from sysid_nn.arrays import Indices, bridged
from sysid_nn.data.excitation import check_informative
from sysid_nn.data.experiments import Experiments, Records, Segment
from sysid_nn.data.regressors import Lags, Orders, Regressors, Taps
from sysid_nn.engine.graph import Graph, Stage
from sysid_nn.errors import SettingError, one_of
from sysid_nn.estimator import Loss, estimator
from sysid_nn.nets.candidate import Candidate, Wired, check_net
from sysid_nn.nets.gp import GP
from sysid_nn.nets.mlp import Layered
from sysid_nn.nets.net import Net
from sysid_nn.nets.regress import static_start, train_static
from sysid_nn.nets.sigmoid import SigmoidNet
from sysid_nn.nets.task import Penalty, Settings, Task
from sysid_nn.nonlinear.estimation import (
    beside_linear,
    scaled_segments,
    selected_taps,
    train_on_free_runs,
)
from sysid_nn.nonlinear.integrating import increments, summed
from sysid_nn.nonlinear.linear_start import linear_starts, measured_runs
from sysid_nn.nonlinear.measured_lags import SAMPLED_ROWS, measured_states, one_step_rows
from sysid_nn.nonlinear.narx import NarxModel
from sysid_nn.optimize.minimize import Method


@estimator
def nlarx(
    data: Records,
    na: Orders | None = None,
    nb: Orders | None = None,
    nk: Orders = 1,
    *,
    net: Net = SigmoidNet(10),
    focus: Literal["simulation", "prediction"] = "simulation",
    nonlinear: Sequence[str] | None = None,
    integrating: bool = False,
    output_lags: Lags | None = None,
    input_lags: Lags | None = None,
    penalty: Penalty = "auto",
    early_stopping: bool = False,
    method: Method = "lm",
    starts: int = 1,
    max_iterations: int = 300,
    test: Records | None = None,
    loss: Loss = "squared",
    seed: int = 0,
) -> NarxModel:
    """Fit `y(t) = offset + linear @ x + net(x)`, where x holds the `Regressors` of these orders.

    `focus="simulation"` feeds the model's own outputs back and minimises the free-run error;
    `"prediction"` minimises the one-step error. `nonlinear` lists by label the regressors that
    enter the net; the linear term keeps them all. Several outputs share one net. For a plant that
    is `integrating`, such as a position, the model is fitted to the outputs' increments, which `na`
    and `nonlinear` then refer to, and has a pole at exactly 1.

    The weight `penalty` comes from the data ("auto"), from one "holdout" with no committee, or from
    the Bayesian "evidence" alone; or it is a number beside the summed squared error of
    standardised signals. With `early_stopping` a quarter of the data is held out, to stop where
    its error is least. `method` is "lm", "gn" or "gd". `test` data is scored at each iteration,
    for `training.plot()`, and decides nothing.

    >>> from sysid_nn import datasets
    >>> nlarx(datasets.mr_damper()[:500], 1, 2, max_iterations=20).regressors
    ['force(t-1)', 'velocity(t-1)', 'velocity(t-2)']
    """
    one_of("focus", focus, ("simulation", "prediction"))
    settings = Settings(penalty, early_stopping, method, starts, max_iterations, seed)
    if integrating and not isinstance(net, Layered):
        raise SettingError(f"{net} cannot be used with integrating=True. Use SigmoidNet or MLP.")
    experiments = Experiments.of(increments(data) if integrating else data)
    signature = experiments.signature
    regressors = Regressors(na, nb, nk, output_lags=output_lags, input_lags=input_lags)
    taps = regressors.taps(signature.inputs, signature.outputs)
    selected = selected_taps(
        nonlinear, taps.labels(signature.outputs.names + signature.inputs.names)
    )
    check_informative(experiments, taps)
    if isinstance(net, GP):
        from sysid_nn.nonlinear.gp_fit import fit_gp_narx

        net.refuse(settings, 300, test=test)
        return fit_gp_narx(net, experiments, taps, selected, focus, starts, seed)
    check_net(net, len(selected), experiments.n_outputs)
    tests = scaled_segments(signature, increments(test) if integrating and test else test)
    # A time series has no input to simulate from.
    free_run = focus == "simulation" and (taps.channels >= experiments.n_outputs).any()
    fit = _fit_free_run if free_run else _fit_one_step
    model = NarxModel(**fit(experiments, taps, net, selected, tests, settings))
    return _on_levels(model, data) if integrating else model


def _on_levels(steps: NarxModel, data: Records) -> NarxModel:
    levels = Experiments.of(data).signature
    signature = replace(steps.signature, y_scale=levels.y_scale, seen=levels.seen)
    graph, training = summed(steps.graph, steps.net, steps.signature, signature), steps.training
    states = measured_states(graph, scaled_segments(signature, data))
    training = training and replace(
        training, stop=f"{training.stop}; fit and error are of increments"
    )
    return NarxModel(signature=signature, training=training, graph=graph, **states)


def _fit_one_step(
    experiments: Experiments,
    taps: Taps,
    net: Net,
    selected: Indices,
    tests: Sequence[Segment],
    settings: Settings,
) -> dict[str, Any]:
    signature, segments = experiments
    run = one_step_rows(segments, taps)
    task = Task(
        lambda rng: [static_start(run, net, selected, True, rng)[0]],
        "prediction",
        test=[one_step_rows(tests, taps)] if tests else [],
    )
    wired, training = train_static(task, net, settings, signature.y_scale.spread)
    graph = _fed_back(wired.graph.stages[0], taps, experiments.n_inputs)
    fields = {"signature": signature, "training": training, "graph": graph}
    return fields | measured_states(graph, segments)


def _fit_free_run(
    experiments: Experiments,
    taps: Taps,
    net: Net,
    selected: Indices,
    tests: Sequence[Segment],
    settings: Settings,
) -> dict[str, Any]:
    signature, segments = experiments
    linears = linear_starts(segments, taps)
    best = linears[0]
    rows = one_step_rows([Segment(u, bridged(y)) for u, y in segments], taps, SAMPLED_ROWS)

    def begin(rng: np.random.Generator) -> list[Candidate]:
        one_step, start = static_start(rows, net, selected, True, rng)
        rivals = beside_linear(linears, net, selected, start)
        if start.weights[start.outer].any():
            graph = _fed_back(one_step.wired.graph.stages[0], taps, experiments.n_inputs)
            rivals.append(Candidate(Wired(graph, measured_runs(graph, segments)), one_step.prior))
        return rivals

    return train_on_free_runs(signature, begin, best, measured_runs(best.graph, tests), settings)[1]


def _fed_back(stage: Stage, taps: Taps, n_inputs: int) -> Graph:
    """Return the graph in which a static function's inputs are these taps."""
    return Graph(
        (replace(stage, channels=taps.channels, lags=taps.lags),), n_inputs, stage.n_outputs
    )
