"""Where a NARX fit starts: the measured lags, and a linear model that simulates well."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from sysid_nn.base.arrays import Array
from sysid_nn.core.dynamics import Run
from sysid_nn.core.graph import Graph, Stage
from sysid_nn.data.experiments import Segment, of_output
from sysid_nn.data.regressors import Taps
from sysid_nn.errors import DataError
from sysid_nn.fit.error import OutputError
from sysid_nn.fit.memory import fit_with_short_memory
from sysid_nn.fit.task import Trainee
from sysid_nn.linear.polynomial.arx import one_step_fit
from sysid_nn.linear.polynomial.steiglitz import steiglitz_mcbride
from sysid_nn.nonlinear.model import states_about_rest
from sysid_nn.nonlinear.narx import held_state
from sysid_nn.optimize.minimize import minimize
from sysid_nn.optimize.problem import penalised

# Enough to show where the data lies.
SAMPLED_ROWS = 20_000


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
    best = fit_with_short_memory(problem, starts, graph.radius, 40, 1e-5).solution
    return [
        Trainee(graph, problem.runs).at(x)
        for x in (best.x, well_damped(problem, len(graph.parameters)))
    ]


def well_damped(problem: OutputError[Any], n_parameters: int) -> Array:
    """Return the unknowns of a linear fit whose coefficients a ridge penalty keeps small."""
    nothing = problem.unknowns(np.zeros(n_parameters))
    ridge = 0.01 * problem.n_counted * (np.arange(len(nothing)) < n_parameters)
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
