"""The search for one output's continuous-time paths, its initial state and its dead times.

An unstable plant's simulation error is of no use, so it gets a fit of another kind. The model runs
as an observer with the least gain that makes it stable, which mirrors its unstable poles. For white
noise on the output that is the best predictor, in a closed loop too, and for a stable model it
would be the simulation.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from sysid_nn.base.arrays import Array, bridged
from sysid_nn.base.filtering import filtered, with_roots
from sysid_nn.core.structure import Run, Trace
from sysid_nn.data.experiments import PART, Segment, liveliest
from sysid_nn.data.lagged import affordable_depth, long_arx
from sysid_nn.fit.error import Fit, OutputError
from sysid_nn.fit.starts import REPRESENTATIVE, best_of
from sysid_nn.linear.continuous import Coefficients
from sysid_nn.linear.n4sid import Subspace
from sysid_nn.linear.paths import PathDynamics, scan
from sysid_nn.linear.realization import observer
from sysid_nn.linear.sampling import Delayed
from sysid_nn.metrics import significant

_TRIAL_ITERATIONS = 3
type PathFit = Fit[PathDynamics]
# The logarithm of a growth over the record beyond which a simulation fit cannot find its way.
_GROWTH = 3.0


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
    chosen = fit(at_rest, scanned(at_rest, segments) if known is None else [known])
    if not may_be_moving:
        return chosen
    if known is None:
        moving = fit(at_rest.moving(0), [values_in(chosen), *scanned(at_rest.moving(0), segments)])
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


def scanned(dynamics: PathDynamics, segments: Sequence[Segment]) -> list[Array]:
    """Return starting values for these paths."""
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
            drift = -float(values[:, 0] @ means) / (values[0, 0] or 1.0) * dynamics.form.integrates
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


class ObservedPaths(PathDynamics):
    """Paths from a free state, which are run on the inputs followed by the measured output."""

    def run_on(self, segment: Segment) -> Run:
        return super().run_on(segment)._replace(u=np.hstack(segment))

    def trace(self, parameters: Array, state: Array, u: Array) -> Trace:
        x = np.append(parameters, state)
        outputs = self._predicted(x, u)
        return Trace(outputs[:, None], partial(self._differences, x, u, outputs))

    def _predicted(self, x: Array, signals: Array) -> Array:
        (constant, rows), size = self._unpacked(x), self.lower.shape[1]
        paths = [self.form.rational(row[:size]) for row in rows]
        paths = [path._replace(delay=min(path.delay, len(signals) * self.dt)) for path in paths]
        system = Delayed.of(paths, 1, self.dt) if np.isfinite(x).all() else None
        if system is None or not np.isfinite(system.core.A).all():
            return np.full(len(signals), np.nan)
        drive = signals[:, :-1] + rows[:, size]
        both = np.hstack([system.inputs(drive, drive[0]), signals[:, -1:] - constant])
        return observer(system.core).run(rows[:, size + 1 :].ravel(), both)[:, 0] + constant

    def _differences(self, x: Array, u: Array, outputs: Array, *_: int) -> Iterator[Array]:
        moves = np.diag(steps := self._steps(x, len(u)))
        yield np.column_stack([self._predicted(x + move, u) - outputs for move in moves]) / steps


def unstable_fit(stable: PathFit, segments: Sequence[Segment], limit: int) -> PathFit | None:
    """Return an unstable transfer function of the same order, if the data clearly prefers one."""
    given, part = stable.structure, liveliest(segments)
    form = Coefficients(given.form.n_poles + given.form.integrates, given.form.n_zeros)
    bar = np.exp(_GROWTH / max(len(y) for _, y in segments))
    if not (guesses := _unstable_roots(part, form.n_poles, bar, given.offset)):
        return None
    lower, upper = np.full((2, len(given.lower), len(form.names)), [[[-np.inf]], [[np.inf]]])
    lower[:, -1], upper[:, -1] = given.lower[:, -1], given.upper[:, -1]
    mirror = PathDynamics(form, lower, upper, given.dt, given.offset)
    if isinstance(given.form, Coefficients):
        lower, upper = given.lower, given.upper
    dynamics = ObservedPaths(form, lower, upper, given.dt, given.offset, at_rest=False)
    starts = [
        dynamics.pack(values.clip(lower, upper))
        for roots in guesses
        for values in _mirrored_starts(mirror, part, roots, limit)
    ]
    found = descend(OutputError.on(dynamics, segments), starts, limit)
    poles = np.concatenate([np.roots(form.rational(row).denominator) for row in values_in(found)])
    if not (poles.real.max() > 0 and found.mean_square < stable.mean_square):
        return None
    # An observer also follows drift, so only what the errors' own past leaves open counts.
    return found if significant(found.score.whitened().gain_over(stable.score.whitened())) else None


def _unstable_roots(
    segments: Sequence[Segment], order: int, bar: float, offset: bool
) -> list[Array]:
    """Return guesses at the discrete poles beyond `bar`; none if a long ARX model has none.

    Under feedback that model may have more than the plant, so the subspace method guesses too.
    """
    guesses: list[Any] = [np.roots(long_arx(segments, 0)[0])]
    if not (order and (np.abs(guesses[0]) > bar).any()):
        return []
    if (horizon := affordable_depth(segments, 20 + order, 5, span=2)) > order:
        guesses.append(Subspace(segments, horizon, offset, False).model(order).poles)
    beyond = (roots[np.abs(roots) > bar] for roots in guesses)
    return [roots for roots in beyond if 0 < len(roots) <= order]


def _mirrored_starts(
    stable: PathDynamics, segments: Sequence[Segment], roots: Array, limit: int
) -> list[Array]:
    """Fit the stable plant that an all-pass filter makes of this one, and mirror its poles back.

    The unstable poles may be in every input's path, or in one alone.
    """
    top, bottom = with_roots(roots) / np.abs(roots).prod(), with_roots(1 / roots)
    passed = [
        Segment(u, np.where(np.isnan(y), np.nan, filtered(bridged(y)[:, 0], bottom, top)[:, None]))
        for u, y in segments
    ]
    mirrored = values_in(search_paths(stable, passed, True, limit))
    values = mirrored.copy()
    for row in values:
        path = stable.form.rational(row)
        poles = np.roots(path.denominator) + 0j
        for pole in np.log(roots + 0j) / stable.dt:
            nearest = np.argmin(np.abs(poles + pole) + 1e100 * (poles.real > 0))
            poles[nearest] = complex(abs(poles[nearest].real), poles[nearest].imag)
        row[:] = stable.form.nearest(path._replace(denominator=with_roots(poles)))
    alone = np.eye(len(values), dtype=bool)[: len(values) * (len(values) > 1), :, None]
    return [values, *np.where(alone, values, mirrored)]
