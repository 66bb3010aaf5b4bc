"""Several starts for one fit, tried on part of a long record."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from sysid_nn.base.arrays import Array
from sysid_nn.data.excerpts import PART, liveliest
from sysid_nn.data.experiments import Segment
from sysid_nn.fit.error import Fit, Form, OutputError
from sysid_nn.optimize.minimize import Iteration, minimize

# A part represents the record if its model does about as well on the whole.
REPRESENTATIVE = 1.3
_TRIAL_ITERATIONS = 8
_REFILLS = 3
Solve: TypeAlias = Callable[[OutputError[Any], list[Array]], Fit[Any]]


def fit_by_parts(
    structure: Form,
    segments: Sequence[Segment],
    starts: Callable[[Sequence[Segment]], list[Array]],
    solve: Solve,
) -> Fit[Form]:
    """Fit a structure. A long record starts from the optimum of a part that represents it."""
    size, found, whole = PART, [], OutputError.on(structure, segments)
    while (part := liveliest(segments, size)) is not segments and size <= 8 * PART:
        fit = solve(OutputError.on(structure, part), starts(part))
        found = [fit.parameters]
        squares = np.square(whole.errors(whole.unknowns(fit.parameters)))
        # The first samples are left out, since the whole record's state is not fitted yet.
        squares[np.isnan(whole.targets)] = squares[: size // 4] = 0.0
        if squares.sum() / whole.n_counted < REPRESENTATIVE * fit.mean_square + 1e-12:
            return solve(whole, found)
        size *= 8
    return solve(whole, found + starts(part))


def refilled(fit: Fit[Form], solve: Solve, column: int, first: int = 0) -> Fit[Form]:
    """Fit a predictor again, feeding back its own predictions of the outputs that are missing.

    The runs' signals hold the outputs from `column` on, and are changed from row `first` on.
    """
    runs = fit.problem.runs
    gaps = [np.isnan(run.y) & (np.arange(len(run.y)) >= first)[:, None] for run in runs]
    for _ in range(_REFILLS * any(gap.any() for gap in gaps)):
        for run, gap, trace in zip(runs, gaps, fit.problem.traces(fit.solution.x), strict=True):
            run.u[:, column : column + gap.shape[1]][gap] = trace.outputs[gap]
        fit = solve(fit.problem, [fit.parameters])
    return fit


def best_of(
    problem: OutputError[Form],
    starts: Sequence[Array],
    max_iterations: int,
    tolerance: float,
    bounds: tuple[Array, Array] | None = None,
) -> Fit[Form]:
    """Take a few steps from each start, then follow the best one to its minimum."""
    polish = partial(
        minimize, problem, damping=1e-7, floor=1e-28 * problem.n_counted, bounds=bounds
    )
    points, steps = [problem.unknowns(start) for start in starts], tuple[Iteration, ...]()
    if len(points) > 1:
        few = min(_TRIAL_ITERATIONS, max_iterations)
        trials = [polish(x, max_iterations=few, tolerance=1e-5) for x in points]
        best = min(trials, key=lambda trial: np.nan_to_num(trial.cost, nan=np.inf))
        points, steps = [best.x], best.steps[:-1]
    final = polish(points[0], max_iterations=max_iterations - len(steps), tolerance=tolerance)
    return Fit(problem, replace(final, steps=steps + final.steps))
