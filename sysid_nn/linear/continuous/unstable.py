"""Continuous-time fits of an unstable plant, whose simulation error is of no use.

The model runs as an observer with the least gain that makes it stable, which mirrors its unstable
poles. For white noise on the output that is the best predictor, in a closed loop too, and for a
stable model it would be the simulation.
"""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from sysid_nn.base.arrays import Array, bridged
from sysid_nn.base.filtering import filtered, with_roots
from sysid_nn.base.statistics import significant
from sysid_nn.core.dynamics import Run, Trace
from sysid_nn.data.excerpts import liveliest
from sysid_nn.data.experiments import Segment
from sysid_nn.data.lagged import affordable_depth, long_arx
from sysid_nn.fit.error import OutputError
from sysid_nn.linear.continuous.dynamics import PathDynamics
from sysid_nn.linear.continuous.forms import Coefficients
from sysid_nn.linear.continuous.search import PathFit, descend, search_paths, values_in
from sysid_nn.linear.realization import observer
from sysid_nn.linear.sampling import Delayed
from sysid_nn.linear.statespace.subspace import Subspace

# The logarithm of a growth over the record beyond which a simulation fit cannot find its way.
_GROWTH = 3.0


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
        for values in _starts(mirror, part, roots, limit)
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
    guesses = [np.roots(long_arx(segments, 0)[0])]
    if not (order and (np.abs(guesses[0]) > bar).any()):
        return []
    if (horizon := affordable_depth(segments, 20 + order, 5, span=2)) > order:
        guesses.append(Subspace(segments, horizon, offset, False).model(order).poles)
    beyond = (roots[np.abs(roots) > bar] for roots in guesses)
    return [roots for roots in beyond if 0 < len(roots) <= order]


def _starts(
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
