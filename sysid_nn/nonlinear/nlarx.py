"""`nlarx`: a net on past inputs and outputs or their increments, from a good linear start."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from sysid_nn.base.arrays import Array, Indices, bridged
from sysid_nn.core.graph import Graph, Stage
from sysid_nn.core.structure import Run
from sysid_nn.data.diagnosis import check_informative
from sysid_nn.data.experiments import (
    Experiments,
    Records,
    Segment,
    Signature,
    as_records,
    of_output,
)
from sysid_nn.data.record import Data
from sysid_nn.data.regressors import Lags, Orders, Regressors, Taps
from sysid_nn.errors import DataError, SettingError, one_of
from sysid_nn.fit.disturbed import Allowance
from sysid_nn.fit.error import OutputError
from sysid_nn.fit.estimator import Loss, estimator, separate_orders
from sysid_nn.fit.starts import fit_with_short_memory
from sysid_nn.fit.task import Contender, Penalty, Settings, Task, Trainee, check_net
from sysid_nn.linear.arx import one_step_fit
from sysid_nn.linear.predictor import steiglitz_mcbride
from sysid_nn.nets.layered import Layered, SigmoidNet
from sysid_nn.nets.net import Net, SelfFitting
from sysid_nn.nonlinear.model import (
    beside_linear,
    scaled_segments,
    selected_taps,
    states_about_rest,
    train_on_free_runs,
)
from sysid_nn.nonlinear.narx import NarxModel, held_state
from sysid_nn.nonlinear.regress import static_start, train_static
from sysid_nn.optimize.minimize import Method, minimize, penalised

# Enough to show where the data lies.
SAMPLED_ROWS = 20_000


@estimator
@separate_orders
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
    disturbance: Allowance = "auto",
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
    settings = Settings(penalty, early_stopping, method, starts, max_iterations, seed, disturbance)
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
    if isinstance(net, SelfFitting):
        return net.fit_narx(experiments, taps, selected, focus, **settings.changed(300, test=test))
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
        training, stop=f"{training.stop}; fit and error are of increments", left=None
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
    trainee, training, _, covariance = train_static(task, net, settings, signature)
    graph = _fed_back(trainee.graph.stages[0], taps, experiments.n_inputs)
    fields = {
        "signature": signature,
        "training": training,
        "graph": graph,
        "covariance": covariance,
    }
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

    def begin(rng: np.random.Generator) -> list[Contender]:
        one_step, start = static_start(rows, net, selected, True, rng)
        rivals = beside_linear(linears, net, selected, start)
        if start.weights[start.outer].any():
            graph = _fed_back(one_step.trainee.graph.stages[0], taps, experiments.n_inputs)
            rivals.append(Contender(Trainee(graph, measured_runs(graph, segments)), one_step.prior))
        return rivals

    return train_on_free_runs(signature, begin, best, measured_runs(best.graph, tests), settings)[1]


def _fed_back(stage: Stage, taps: Taps, n_inputs: int) -> Graph:
    """Return the graph in which a static function's inputs are these taps."""
    return Graph(
        (replace(stage, channels=taps.channels, lags=taps.lags),), n_inputs, stage.n_outputs
    )


def increments(data: Records) -> list[Data]:
    """Return each record with `y(t) - y(t-1)` as its outputs."""
    return [r.replace(y=np.diff(r.y, axis=0, prepend=np.nan)) for r in as_records(data)]


def summed(graph: Graph, net: Layered, steps: Signature, levels: Signature) -> Graph:
    """Return the NARX graph of the levels, given that of their steps; the input scales agree.

    A free pole near 1 drifts, and a net cannot see a velocity in two nearly equal positions. The
    net of the steps is linear in its inputs, so it can be rewritten as one on the levels.
    """
    stage, ny = graph.stages[0], graph.n_outputs
    given = list(zip(stage.channels.tolist(), stage.lags.tolist(), strict=True))
    older = {(channel, lag + 1) for channel, lag in given if channel < ny}
    taps = sorted({*given, *older, *((channel, 1) for channel in range(ny))})
    step_size = steps.y_scale.spread / levels.y_scale.spread
    mean_step = steps.y_scale.centre / steps.y_scale.spread
    # The regressors of the steps are `mixing @ taps + shift`.
    mixing, shift = np.zeros((len(given), len(taps))), np.zeros(len(given))
    for row, (channel, lag) in enumerate(given):
        mixing[row, taps.index((channel, lag))] = 1.0
        if channel < ny:
            mixing[row, taps.index((channel, lag + 1))] = -1.0
            mixing[row], shift[row] = mixing[row] / step_size[channel], -mean_step[channel]
    linear = step_size[:, None] * (stage.linear @ mixing)
    linear[range(ny), [taps.index((channel, 1)) for channel in range(ny)]] += 1.0
    offset = step_size * (stage.offset + stage.linear @ shift + mean_step)
    selected = np.flatnonzero(mixing[stage.selected].any(axis=0))
    weights = net.composed(
        stage.weights, mixing[np.ix_(stage.selected, selected)], shift[stage.selected], step_size
    )
    channels, lags = np.array(taps).T
    return replace(
        graph, stages=(Stage(channels, lags, linear, offset, net, selected, weights, stage.fixed),)
    )


def measured_states(graph: Graph, segments: Sequence[Segment]) -> dict[str, Array]:
    """Return a model's `rest` and `spread` from the lags that were measured."""
    history = Taps(
        graph.state_channels, graph.state_lags, np.ones((1, len(graph.state_lags)), bool)
    )
    return states_about_rest(graph, one_step_rows(segments, history, SAMPLED_ROWS).u)


def one_step_rows(segments: Sequence[Segment], taps: Taps, most: int | None = None) -> Run:
    """Return the measured regressors and their targets, thinned to about `most` rows if given."""
    stride = 1 if most is None else 1 + sum(len(y) for _, y in segments) // most
    blocks = [(x[::stride].copy(), y[::stride]) for x, y in taps.rows(segments)]
    if not any((~np.isnan(y)).any() for _, y in blocks):
        raise DataError(
            "No sample has an output and all its lags. Lower the orders, or use a record with "
            "fewer gaps."
        )
    x, y = map(np.concatenate, zip(*blocks, strict=True))
    return Run(x, y, np.zeros(0))


def linear_starts(segments: Sequence[Segment], taps: Taps) -> list[Trainee]:
    """Return the best linear simulator on these taps, then a well-damped one.

    A resonant plant needs the first. But the best linear model of a strongly nonlinear plant often
    has slow poles that the plant has not, and traps the net; the second is for those.
    """
    nu, ny = segments[0].u.shape[1], len(taps.used)
    graphs = [
        _stabilised(Graph((Stage(taps.channels, taps.lags, *guess),), nu, ny))
        for guess in _guesses(segments, taps)
    ]
    graph, starts = graphs[0], [each.parameters for each in graphs]
    problem = OutputError(graph, measured_runs(graph, segments))
    best = fit_with_short_memory(problem, starts, 40, 1e-5).solution
    return [
        Trainee(graph, problem.runs).at(x)
        for x in (best.x, well_damped(problem, len(graph.parameters)))
    ]


def well_damped(problem: OutputError[Any], n_parameters: int) -> Array:
    """Return the unknowns of a linear fit whose coefficients a ridge penalty keeps small."""
    nothing = problem.unknowns(np.zeros(n_parameters))
    ridge = np.where(np.arange(len(nothing)) < n_parameters, 0.01 * problem.n_counted, 0.0)
    return minimize(
        penalised(problem, ridge, nothing), nothing, max_iterations=10, scale=np.ones(len(nothing))
    ).x


def measured_runs(graph: Graph, segments: Sequence[Segment]) -> list[Run]:
    """Return each segment from where its lags are known, with those lags as its state."""
    depth, runs = graph.depth, []
    for u, y in segments:
        if not np.isnan(y[depth:]).all():
            past = np.hstack([y[:depth], u[:depth]])
            state = graph.states_before(past, depth)
            runs.append(
                Run(u[depth:], y[depth:], np.where(np.isnan(state), held_state(graph, u, y), state))
            )
    return runs


def _guesses(segments: Sequence[Segment], taps: Taps) -> Iterator[tuple[Array, Array]]:
    """Yield gains and constants: the ARX fit, then fits of each output from its own past alone."""
    ny = len(taps.used)
    try:
        yield one_step_fit(segments, taps._replace(used=np.ones_like(taps.used)), True)
    except DataError:  # So many outputs are missing that no row is complete; a free run needs none.
        yield np.zeros(taps.used.shape), np.zeros(ny)
    driving = taps.channels >= ny
    by_output = [
        steiglitz_mcbride(
            of_output(segments, i),
            int(taps.lags[taps.channels == i].max(initial=0)),
            taps.channels[driving] - ny,
            taps.lags[driving],
            True,
        )
        for i in range(ny)
    ]
    for guesses in zip(*by_output, strict=False):
        gains = np.zeros(taps.used.shape)
        for i, guess in enumerate(guesses):
            own = taps.channels == i
            gains[i, own], gains[i, driving] = -guess.denominator[taps.lags[own]], guess.gains
        yield gains, np.array([guess.constant for guess in guesses])


def _stabilised(graph: Graph) -> Graph:
    """Draw all poles in by one factor until they are inside the unit circle."""
    stage, factor = graph.stages[0], min(1.0, 0.9999 / max(graph.radius(graph.parameters), 1e-9))
    gains = stage.linear * np.where(stage.channels < stage.n_outputs, factor**stage.lags, 1.0)
    return graph.with_parameters(np.append(gains, stage.offset))
