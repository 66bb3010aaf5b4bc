"""The search for one output's continuous-time paths, its initial state and its dead times."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from sysid_nn.base.arrays import Array
from sysid_nn.base.statistics import significant
from sysid_nn.data.excerpts import PART
from sysid_nn.data.experiments import Segment
from sysid_nn.fit.error import Fit, OutputError
from sysid_nn.fit.starts import REPRESENTATIVE, best_of
from sysid_nn.linear.continuous.dynamics import PathDynamics
from sysid_nn.linear.continuous.scan import scan

_TRIAL_ITERATIONS = 3

PathFit: TypeAlias = Fit[PathDynamics]


def values_in(fit: PathFit) -> Array:
    """Return the values (nu, .) of a fit's paths."""
    return fit.structure.values(fit.parameters)


def search_paths(
    at_rest: PathDynamics, segments: Sequence[Segment], may_be_moving: bool, max_iterations: int
) -> PathFit:
    """Fit one output. A long record starts from the first excerpt's fit that holds on all of it."""
    for stride, excerpt in _excerpts(segments):
        coarse = replace(at_rest, dt=stride * at_rest.dt)
        found = _fit_promptest(coarse, excerpt, may_be_moving, max_iterations)
        whole = replace(found.structure, dt=at_rest.dt, skipped=stride * found.structure.skipped)
        tried = _fit(whole, [values_in(found)], segments, min(_TRIAL_ITERATIONS, max_iterations))
        variance = np.nanvar(tried.problem.targets)
        if tried.mean_square < min(REPRESENTATIVE * found.mean_square + 1e-12, 0.8 * variance):
            return _fit_output(at_rest, segments, may_be_moving, max_iterations, values_in(tried))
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
        delays = values_in(fit)[:, -1]
        halved = delays / 2 > at_rest.lower[:, -1] + 2 * at_rest.dt
        if not halved.any():
            break
        upper[halved, -1] = delays[halved] / 2
        other = _fit_output(replace(at_rest, upper=upper), segments, True, max_iterations)
        pressed = values_in(other)[halved, -1] >= upper[halved, -1]
        if pressed.any() or significant(fit.score.gain_over(other.score)):
            break
        fit = other
    return fit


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
        moving = fit(at_rest.moving(0), [values_in(chosen), *_starts(at_rest.moving(0), segments)])
        chosen = min(chosen, fit(at_rest, [values_in(moving)]), key=lambda each: each.solution.cost)
        starts = [values_in(moving), values_in(chosen)]
    else:
        moving, starts = chosen, [known]
    longest = max(len(u) for u, _ in segments)
    others = [] if at_rest.form.integrates else [fit(replace(at_rest, stepped=True), starts)]
    # Until the dead time has passed, the output follows inputs that were not recorded.
    delay = values_in(min(moving, chosen, key=lambda each: each.solution.cost))[:, -1].max()
    others.append(fit(at_rest.moving(int(min(np.ceil(delay / at_rest.dt), longest / 2))), starts))
    for other in others:
        added = len(other.solution.x) - len(chosen.solution.x)
        # A needless state costs little, and a missing one biases the fit.
        if significant(other.score.gain_over(chosen.score), added, risk=3e-4):
            chosen = other
    return chosen


def _starts(dynamics: PathDynamics, segments: Sequence[Segment]) -> list[Array]:
    deviations = [Segment(u - dynamics.level(u), y) for u, y in segments]
    bounds = dynamics.lower, dynamics.upper
    return scan(dynamics.form, deviations, dynamics.dt, *bounds, dynamics.at_rest)


def _fit(
    dynamics: PathDynamics, starts: list[Array], segments: Sequence[Segment], max_iterations: int
) -> PathFit:
    problem = OutputError.on(dynamics, segments)

    def levelled(starts: list[Array]) -> Iterator[Array]:
        means = segments[0].u.mean(axis=0)
        for values in starts:
            # An integrator starts with no drift at the mean inputs.
            drift = -(values[:, 0] @ means) / (values[0, 0] or 1.0) * dynamics.form.integrates
            errors = problem.errors(problem.unknowns(dynamics.pack(values, 0.0, drift)))
            seen = errors[np.isfinite(errors)]
            yield dynamics.pack(values, -seen.mean() if len(seen) else 0.0, drift)

    fit = descend(problem, list(levelled(starts)), max_iterations)
    if dynamics.form.n_zeros and dynamics.free[:, -1].any() and np.isfinite(fit.solution.cost):
        other = descend(problem, list(levelled(dynamics.mirrored(values_in(fit)))), max_iterations)
        return other if other.solution.cost < fit.solution.cost else fit
    return fit


def descend(problem: OutputError[Any], starts: list[Array], max_iterations: int) -> PathFit:
    """Follow the best of some starting parameters to a minimum within the bounds."""
    paths = problem.dynamics
    others = (0, len(problem.unknowns(starts[0])) - paths.free.sum())
    lower = np.pad(paths.lower[paths.free], others, constant_values=-np.inf)
    upper = np.pad(paths.upper[paths.free], others, constant_values=np.inf)
    # A step matters while it moves the values by a hundredth of their standard errors.
    tolerance = max(1e-4 / problem.n_counted, 1e-8)
    return best_of(problem, starts, max_iterations, tolerance, (lower, upper))
