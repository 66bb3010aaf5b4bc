"""The search for one output's continuous-time paths, its initial state and its dead times."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from sysid_nn.base.arrays import Array
from sysid_nn.core.dynamics import Run
from sysid_nn.data.excerpts import PART
from sysid_nn.data.experiments import Segment
from sysid_nn.fit.error import OutputError
from sysid_nn.fit.starts import REPRESENTATIVE, best_of
from sysid_nn.linear.continuous.dynamics import PathDynamics
from sysid_nn.linear.continuous.scan import scan
from sysid_nn.metrics import correlation_time
from sysid_nn.optimize.minimize import Solution

# In units of chi-squared.
_SIGNIFICANT = 6.0
_TRIAL_ITERATIONS = 3


class PathFit(NamedTuple):
    """A finished search for one output."""

    dynamics: PathDynamics
    problem: OutputError
    solution: Solution

    @property
    def parameters(self) -> Array:
        return self.problem.parameters(self.solution.x)

    @property
    def values(self) -> Array:
        return self.dynamics.values(self.parameters)

    @property
    def mean_square(self) -> float:
        return 2 * self.solution.cost / self.problem.n_counted


def search_paths(
    at_rest: PathDynamics, segments: Sequence[Segment], may_be_moving: bool, max_iterations: int
) -> PathFit:
    """Fit one output. A long record starts from the first excerpt's fit that holds on all of it."""
    for stride, excerpt in _excerpts(segments):
        coarse = replace(at_rest, dt=stride * at_rest.dt)
        found = _fit_promptest(coarse, excerpt, may_be_moving, max_iterations)
        whole = replace(found.dynamics, dt=at_rest.dt, skipped=stride * found.dynamics.skipped)
        tried = _fit(whole, [found.values], segments, min(_TRIAL_ITERATIONS, max_iterations))
        variance = np.nanvar(tried.problem.targets)
        if tried.mean_square < min(REPRESENTATIVE * found.mean_square + 1e-12, 0.8 * variance):
            return _fit_output(at_rest, segments, may_be_moving, max_iterations, tried.values)
    return _fit_promptest(at_rest, segments, may_be_moving, max_iterations)


def _excerpts(segments: Sequence[Segment]) -> Iterator[tuple[int, list[Segment]]]:
    """Yield the longest run's beginning, then all of it at a stride, each ever larger."""
    (u, y), size = max(segments, key=lambda segment: len(segment.u)), PART
    while 2 * size <= len(u):
        stride = len(u) // size
        held = u[: size * stride].reshape(size, stride, -1).mean(axis=1)
        # The first row keeps the level before a step that comes within the first stride.
        thinned = np.vstack([u[:1], held]), np.vstack([[np.nan], y[::stride][:size]])
        for step, excerpt in ((1, Segment(u[:size], y[:size])), (stride, Segment(*thinned))):
            if np.ptp(excerpt.u, axis=0).all() and np.sum(~np.isnan(excerpt.y)) > size // 10:
                yield step, [excerpt]
        size *= 8


def _fit_promptest(
    at_rest: PathDynamics, segments: Sequence[Segment], may_be_moving: bool, max_iterations: int
) -> PathFit:
    """Prefer a minimum at a much shorter dead time, which a periodic input makes look alike."""
    fit = _fit_output(at_rest, segments, may_be_moving, max_iterations)
    while may_be_moving:
        upper = at_rest.upper.copy()
        delays = fit.values[:, -1]
        halved = delays / 2 > at_rest.lower[:, -1] + 2 * at_rest.dt
        if not halved.any():
            break
        upper[halved, -1] = delays[halved] / 2
        other = _fit_output(replace(at_rest, upper=upper), segments, True, max_iterations)
        pressed = other.values[halved, -1] >= upper[halved, -1]
        if pressed.any() or _evidence(fit, other) > 3 * _SIGNIFICANT:
            break
        fit = other
    return fit


def _evidence(fit: PathFit, other: PathFit) -> float:
    """Return how much better `fit` is on the samples that both count, in units of chi-squared."""
    ours, theirs = (each.problem.errors(each.solution.x) for each in (fit, other))
    both = ~np.isnan(fit.problem.targets + other.problem.targets)
    squares = [np.nan_to_num(e[both] @ e[both], nan=1e100) + 1e-18 for e in (ours, theirs)]
    return float(both.sum() * np.log(squares[1] / squares[0]) / correlation_time(ours))


def _fit_output(
    at_rest: PathDynamics,
    segments: Sequence[Segment],
    may_be_moving: bool,
    max_iterations: int,
    known: Array | None = None,
) -> PathFit:
    """Fit from rest at the first input, unless another start fits significantly better.

    Values that are `known` to be near the best spare it the scan.
    """
    fit = partial(_fit, segments=segments, max_iterations=max_iterations)
    chosen = fit(at_rest, _starts(at_rest, segments) if known is None else [known])
    if not may_be_moving:
        return chosen
    if known is None:
        moving = fit(at_rest.moving(0), [chosen.values, *_starts(at_rest.moving(0), segments)])
        chosen = min(chosen, fit(at_rest, [moving.values]), key=lambda each: each.solution.cost)
        starts = [moving.values, chosen.values]
    else:
        moving, starts = chosen, [known]
    longest = max(len(u) for u, _ in segments)
    others = [] if at_rest.form.integrates else [fit(replace(at_rest, stepped=True), starts)]
    # Until the dead time has passed, the output follows inputs that were not recorded.
    delay = min(moving, chosen, key=lambda each: each.solution.cost).values[:, -1].max()
    others.append(fit(at_rest.moving(int(min(np.ceil(delay / at_rest.dt), longest / 2))), starts))
    for other in others:
        added = max(len(other.solution.x) - len(chosen.solution.x), 0)
        needed = _SIGNIFICANT * (1 + np.sqrt(added)) + added
        if _evidence(other, chosen) > needed:
            chosen = other
    return chosen


def _starts(dynamics: PathDynamics, segments: Sequence[Segment]) -> list[Array]:
    deviations = [Segment(u - dynamics.level(u), y) for u, y in segments]
    bounds = dynamics.lower, dynamics.upper
    return scan(dynamics.form, deviations, dynamics.dt, *bounds, dynamics.at_rest)


def _fit(
    dynamics: PathDynamics, starts: list[Array], segments: Sequence[Segment], max_iterations: int
) -> PathFit:
    runs = []
    for u, y in segments:
        counted = np.arange(len(y))[:, None] >= dynamics.skipped
        runs.append(Run(u, np.where(counted, y, np.nan), np.zeros(dynamics.n_free_states)))
    problem = OutputError(dynamics, runs)

    def levelled(starts: list[Array]) -> Iterator[Array]:
        means = segments[0].u.mean(axis=0)
        for values in starts:
            # An integrator starts with no drift at the mean inputs.
            drift = -(values[:, 0] @ means) / (values[0, 0] or 1.0) * dynamics.form.integrates
            errors = problem.errors(problem.unknowns(dynamics.pack(values, 0.0, drift)))
            seen = errors[np.isfinite(errors)]
            yield dynamics.pack(values, -seen.mean() if len(seen) else 0.0, drift)

    solution = descend(dynamics, problem, list(levelled(starts)), max_iterations)
    if dynamics.form.n_zeros and dynamics.free[:, -1].any() and np.isfinite(solution.cost):
        mirrored = dynamics.mirrored(dynamics.values(problem.parameters(solution.x)))
        other = descend(dynamics, problem, list(levelled(mirrored)), max_iterations)
        solution = other if other.cost < solution.cost else solution
    return PathFit(dynamics, problem, solution)


def descend(
    dynamics: PathDynamics, problem: OutputError, starts: list[Array], max_iterations: int
) -> Solution:
    """Follow the best of some starting parameters to a minimum within the bounds."""
    size, free = len(problem.unknowns(starts[0])), dynamics.free
    lower, upper = np.full(size, -np.inf), np.full(size, np.inf)
    lower[: free.sum()], upper[: free.sum()] = dynamics.lower[free], dynamics.upper[free]
    # A step matters while it moves the values by a hundredth of their standard errors.
    tolerance = max(1e-4 / problem.n_counted, 1e-8)
    return best_of(problem, starts, max_iterations, tolerance, (lower, upper))
