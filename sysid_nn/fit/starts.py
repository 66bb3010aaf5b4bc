"""Fits from several starts, on part of a long record, and without buying closeness by memory.

When the model is too simple for the plant, the lowest error often comes from a pole on the unit
circle, which the initial state excites so as to trace one record's slow errors. Such a model fails
on the next record. It is kept only if it is significantly better than one that forgets, as it is
for a plant that really integrates.

In a predictor, a spare pole and zero can likewise slide together to the circle and trace one
frequency of the noise; on any other record it then rings for ever. The exact likelihood charges for
that with `-sum log(1 - p_i p_j)` over the predictor's poles. Squared errors leave that term out,
which is harmless until a pole is near the circle.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from sysid_nn.base.arrays import Array
from sysid_nn.core.structure import Structure
from sysid_nn.data.experiments import PART, Segment, liveliest
from sysid_nn.fit.error import Fit, OutputError
from sysid_nn.metrics import correlation_time
from sysid_nn.optimize.minimize import Iteration, NormalEquations, Point, Solution, minimize

# A part represents the record if its model does about as well on the whole.
REPRESENTATIVE = 1.3
_TRIAL_ITERATIONS = 8
_REFILLS = 3
type Solve = Callable[[OutputError[Any], list[Array]], Fit[Any]]
# A memory is long if the record spans fewer time constants than this.
_TIME_CONSTANTS = 10
# In units of chi-squared.
_LONGER_MEMORY = 20.0
_HELD_BACK = "stopped early: a longer memory would not fit significantly better"
# The term counts this many times, since the spare pair could choose among all frequencies.
_WEIGHT = 4.0


def fit_by_parts[Form: Structure](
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


def refilled[Form: Structure](
    fit: Fit[Form], solve: Solve, column: int, first: int = 0
) -> Fit[Form]:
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


def best_of[Form: Structure](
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


def fit_with_short_memory(
    problem: OutputError[Any],
    starts: Sequence[Array],
    max_iterations: int = 100,
    tolerance: float = 1e-8,
    *,
    calm: Array | None = None,
) -> Fit[Any]:
    """Fit from the best of several starting parameters.

    `calm` are parameters with a short memory, if all zeros will not do.
    """

    def memory_at(x: Array) -> float:
        return memory(problem, problem.dynamics.radius(problem.parameters(x)))

    free = (fit := best_of(problem, starts, max_iterations, tolerance)).solution
    if memory_at(free.x) < 0.4 or not 1e-20 < free.cost < np.inf:
        return fit
    # White errors show that the structure is right, and then a stable optimum is to be trusted.
    colour = max(correlation_time(problem.errors(free.x)) - 1.5, 0.0) + (memory_at(free.x) > 1)
    if not colour:
        return fit
    calm = np.zeros(len(starts[0])) if calm is None else calm
    candidates = [free, *_creep(problem, calm, max_iterations, tolerance)]
    charges = [_LONGER_MEMORY * colour * memory_at(c.x) ** 2 for c in candidates]
    misfits = [problem.n_counted * np.log(c.cost + 1e-300) for c in candidates]
    return Fit(problem, candidates[np.argmin(np.add(misfits, charges))])


def memory(problem: OutputError[Any], radius: float) -> float:
    """Return 0 for no memory, rising to 1 for a long one, and 3 for an unstable model."""
    if radius >= 1:
        return 3.0
    length = max(len(run.u) for run in problem.runs)
    return min(1.0, -_TIME_CONSTANTS / (length * np.log(max(radius, 1e-9))))


def _creep(
    problem: OutputError[Any], calm: Array, max_iterations: int, tolerance: float
) -> Iterator[Solution]:
    """Yield each stop on the way from a model with a short memory to the nearest minimum."""
    start, path = problem.unknowns(calm), []  # type: ignore[var-annotated]
    end = minimize(
        problem,
        start,
        max_iterations=max_iterations,
        tolerance=tolerance,
        damping=1.0,
        scale=np.ones(len(start)),
        watch=path.append,
    )
    yield end
    for count, x in enumerate(path[:-1], start=2):
        yield Solution(x, end.steps[count - 1].cost, _HELD_BACK, end.steps[:count])


def forgetful(fit: Fit[Any], starts: list[Array], limit: int) -> Fit[Any]:
    """Return a predictor's fit or, if its memory is long, one that is charged for that.

    Its structure's `transition` gives the predictor's matrix F, and what turns a gradient in F into
    one in the parameters.
    """
    (problem, found), predictor = fit, fit.structure
    poles = np.linalg.eigvals(predictor.transition(fit.parameters)[0])
    if not 1e-20 < found.cost < np.inf or memory(problem, np.abs(poles).max(initial=0.0)) < 1:
        return fit

    def charged(x: Array) -> Point[NormalEquations]:
        point = problem(x)
        if not np.isfinite(point.cost):
            return point
        matrix, pull_back = predictor.transition(problem.parameters(x))
        poles, rate = np.linalg.eigvals(matrix), _WEIGHT / problem.n_counted
        factor = np.exp(-rate * np.log(np.abs(1 - np.outer(poles, poles))).sum())

        def quadratic() -> NormalEquations:
            identity = np.eye(len(matrix))
            terms = [p * np.linalg.inv(identity - p * matrix) for p in poles]
            slopes, normal = pull_back(2 * np.sum(terms, axis=0).real.T), point.quadratic()
            gradient = normal.gradient.copy()
            gradient[: len(slopes)] += rate * point.cost * slopes
            shared = normal.shared + rate * point.cost * np.outer(slopes, slopes) / 2
            parts = shared, normal.cross, normal.own, gradient
            return NormalEquations(*(factor * part for part in parts))

        return Point(factor * point.cost, quadratic)

    points = [found.x, *map(problem.unknowns, starts)]
    fits = [minimize(charged, x, max_iterations=limit, tolerance=1e-6) for x in points]
    best = min(fits, key=lambda fit: np.nan_to_num(fit.cost, nan=np.inf))
    return Fit(problem, replace(best, cost=problem(best.x).cost))


class _Held[Form: Structure](OutputError[Form]):
    """A problem with a steep cost on a pole that dies away by too few time constants in a run."""

    def __init__(self, free: OutputError[Form], time_constants: float) -> None:
        super().__init__(free.dynamics, free.runs)
        length = max(len(run.u) for run in free.runs)
        self._free, self._limit = free, np.exp(-time_constants / length)
        self._leeway = max(1 - self._limit, 0.5 / length)

    def __call__(self, x: Array) -> Point[NormalEquations]:
        point, parameters, radius = self._free(x), self.parameters(x), self.dynamics.radius
        if not (np.isfinite(point.cost) and (now := radius(parameters)) > self._limit):
            return point
        weight = np.sqrt(20 * point.cost) / self._leeway
        excess = weight * (now - self._limit)

        def quadratic() -> NormalEquations:
            slopes, normal = weight * self._radius_slopes(parameters, now), point.quadratic()
            gradient = normal.gradient + excess * np.pad(slopes, (0, len(x) - len(slopes)))
            shared = normal.shared + np.outer(slopes, slopes)
            return replace(normal, shared=shared, gradient=gradient)

        return Point(point.cost + 0.5 * excess**2, quadratic)

    def _radius_slopes(self, parameters: Array, now: float) -> Array:
        """A structure with hundreds of parameters gives its own."""
        if exact := getattr(self.dynamics, "radius_slopes", None):
            return exact(parameters)
        moved = map(self.dynamics.radius, parameters + 1e-7 * np.eye(len(parameters)))
        return (np.fromiter(moved, float) - now) / 1e-7


def within(time_constants: float, solve: Solve) -> Solve:
    """Return a solver whose fits die away by so many time constants over the longest run."""

    def held(problem: OutputError[Any], starts: list[Array]) -> Fit[Any]:
        found = solve(_Held(problem, time_constants), starts).solution
        return Fit(problem, replace(found, cost=problem(found.x).cost))

    return held


def spans(fit: Fit[Any]) -> float:
    """Return how many of a fit's slowest time constants a run spans; below 0 if unstable."""
    radius = fit.structure.radius(fit.parameters)
    return float(-np.log(max(radius, 1e-9)) * max(len(run.u) for run in fit.problem.runs))
