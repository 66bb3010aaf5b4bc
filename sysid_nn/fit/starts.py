"""Several starts for one fit, tried on part of a long record."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from sysid_nn.base.arrays import Array
from sysid_nn.data.excerpts import PART, liveliest
from sysid_nn.data.experiments import Segment
from sysid_nn.fit.error import OutputError
from sysid_nn.optimize.minimize import Solution, minimize

# A part represents the record if its model does about as well on the whole.
REPRESENTATIVE = 1.3
_TRIAL_ITERATIONS = 8


def starts_from_part(
    segments: Sequence[Segment],
    pose: Callable[[Sequence[Segment]], OutputError],
    starts: Callable[[Sequence[Segment]], list[Array]],
    solve: Callable[[OutputError, list[Array]], Solution],
) -> list[Array]:
    """Return starting parameters: for a long record, the optimum of a part that represents it."""
    size, found = PART, []
    while (part := liveliest(segments, size)) is not segments:
        problem, whole = pose(part), pose(segments)
        solution = solve(problem, starts(part))
        found = [problem.parameters(solution.x)]
        squares = np.square(whole.errors(whole.unknowns(found[0])))
        # The first samples are left out, since the whole record's state is not fitted yet.
        squares[np.isnan(whole.targets)] = squares[: size // 4] = 0.0
        expected = 2 * solution.cost / max(problem.n_counted, 1)
        if squares.sum() / whole.n_counted < REPRESENTATIVE * expected + 1e-12:
            return found
        if (size := 8 * size) > 8 * PART:
            return found + starts(liveliest(segments, size))
    return found + starts(segments)


def best_of(
    problem: OutputError,
    starts: Sequence[Array],
    max_iterations: int,
    tolerance: float,
    bounds: tuple[Array, Array] | None = None,
) -> Solution:
    """Take a few steps from each start, then follow the best one to its minimum."""
    polish = partial(
        minimize, problem, damping=1e-7, floor=1e-28 * problem.n_counted, bounds=bounds
    )
    if len(starts) == 1:
        return polish(
            problem.unknowns(starts[0]), max_iterations=max_iterations, tolerance=tolerance
        )
    few = min(_TRIAL_ITERATIONS, max_iterations)
    trials = [
        polish(problem.unknowns(start), max_iterations=few, tolerance=1e-5) for start in starts
    ]
    best = min(trials, key=lambda trial: np.nan_to_num(trial.cost, nan=np.inf))
    final = polish(best.x, max_iterations=max_iterations - best.iterations, tolerance=tolerance)
    return Solution(final.x, final.cost, final.stop, best.steps + final.steps[1:])
