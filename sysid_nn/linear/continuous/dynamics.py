"""One output of a continuous-time model as something to optimise."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from sysid_nn.base.arrays import Array, Mask
from sysid_nn.core.dynamics import Run, Trace
from sysid_nn.data.experiments import Segment
from sysid_nn.linear.continuous.forms import Form
from sysid_nn.linear.sampling import Rational

_STEP = 1e-7


@dataclass(frozen=True, eq=False)
class PathDynamics:
    """A sum of paths, whose values (nu, .) are free wherever `lower < upper`.

    A run starts `at_rest` at its first input, or else from a free state at sample `skipped`. With
    `offset`, the values are followed by a constant on the output. A moving start adds one on the
    first input, which is the only kind that makes an integrator drift. If `stepped`, the rest was
    at other inputs, and the state is how far those lay from the first.
    """

    form: Form
    lower: Array
    upper: Array
    dt: float
    offset: bool
    at_rest: bool = True
    skipped: int = 0
    stepped: bool = False

    def moving(self, skipped: int) -> "PathDynamics":
        """Return the same structure with a free initial state."""
        return replace(self, at_rest=False, skipped=skipped)

    @cached_property
    def free(self) -> Mask:
        """Which values are parameters."""
        return self.lower < self.upper

    @property
    def n_free_states(self) -> int:
        """At rest, only an integrator's level or the earlier inputs are unknown."""
        if self.at_rest:
            return len(self.lower) if self.stepped else int(self.form.integrates)
        return len(self.lower) * (self.form.n_poles + self.form.integrates)

    def pack(self, values: Array, on_output: float = 0.0, on_input: float = 0.0) -> Array:
        """Return the parameters for these values and constants."""
        constants = [on_output, on_input][: self.offset * (2 - self.at_rest)]
        return np.append(values[self.free], constants)

    def values(self, parameters: Array) -> Array:
        """Return all values."""
        values = self.lower.copy()
        values[self.free] = parameters[: self.free.sum()]
        return values

    def mirrored(self, values: Array) -> list[Array]:
        """Return the values with each path's zeros mirrored in turn, and dead time to make up.

        At low frequencies the two look alike, so each is a local minimum beside the other.
        """
        others = [values.copy() for _ in values]
        for j, other in enumerate(others):
            top, bottom, delay = self.form.rational(values[j])
            flipped = top * (-1.0) ** np.arange(len(top))[::-1]
            other[j] = self.form.nearest(
                Rational(flipped, bottom, delay - 2 * top[-2] / (top[-1] or 1))
            )
        return [np.clip(other, self.lower, self.upper) for other in others]

    def level(self, u: Array) -> Array:
        """Return the inputs at which a run's zero state is an equilibrium."""
        return u[0] if self.at_rest else u.mean(axis=0)

    def static(self, parameters: Array, state: Array) -> tuple[Array, float]:
        """Return the gains and the constant in `y = gains @ u + constant` at equilibrium."""
        gains = np.array([self.form.rational(values).gain for values in self.values(parameters)])
        on_output, on_input = self._constants(parameters)
        own_level = state.sum() if self.at_rest and self.offset and self.form.integrates else 0.0
        return gains, on_output + gains[0] * on_input + own_level

    def run_on(self, segment: Segment) -> Run:
        """Return a segment's run, without the targets that are skipped."""
        counted = np.arange(len(segment.y))[:, None] >= self.skipped
        return Run(segment.u, np.where(counted, segment.y, np.nan), np.zeros(self.n_free_states))

    def trace(self, parameters: Array, state: Array, u: Array) -> Trace:
        """Run from `state`."""
        x = np.append(parameters, state)
        constant, rows = self._unpacked(x)
        shares = [self._share(row, column) for row, column in zip(rows, u.T, strict=True)]
        outputs = np.zeros((len(u), 1))
        outputs[self.skipped :, 0] = sum(shares, constant)
        return Trace(outputs, partial(self._jacobian, x, u, shares))

    def _constants(self, parameters: Array) -> Array:
        return np.append(parameters[self.free.sum() :], [0.0, 0.0])[:2]

    def _unpacked(self, x: Array) -> tuple[float, Array]:
        """Return the output's constant, and for each path its values, input constant and state."""
        size, nu = len(x) - self.n_free_states, len(self.lower)
        (constant, on_input), state = self._constants(x[:size]), x[size:]
        if self.at_rest and not self.stepped:
            constant, state = constant + state.sum(), state[:0]
        on_inputs = on_input * np.eye(nu, 1)
        return constant, np.hstack([self.values(x), on_inputs, state.reshape(nu, len(state) // nu)])

    def _share(self, row: Array, u: Array) -> Array:
        """Return what one path, a row of `_unpacked`, adds to the output from `skipped` on."""
        if not np.isfinite(row).all():
            return np.full(len(u[self.skipped :]), np.nan)
        size = self.lower.shape[1]
        path, on_input, state = self.form.rational(row[:size]), row[size], row[size + 1 :]
        system = path._replace(delay=min(path.delay, len(u) * self.dt)).held(self.dt)
        level = self.level(u) if self.at_rest or not self.form.integrates else 0.0
        if self.at_rest:
            level, state = level + state.sum(), np.zeros(system.n_free_states)
        drive = (u - (level - on_input))[:, None]
        inputs = system.inputs(drive, None if self.at_rest else drive[0])[self.skipped :]
        settled = 0.0 if self.form.integrates else path.gain * level
        return system.core.run(state, inputs)[:, 0] + settled

    def _steps(self, x: Array, length: int) -> Array:
        """Return the steps of forward differences. A value near zero gets one to suit its unit."""
        typical = np.ones(len(x))
        powers = np.broadcast_to(np.array(self.form.time_powers, float), self.free.shape)[self.free]
        typical[: len(powers)] = (self.dt * np.where(powers > 0, 1.0, length)) ** powers
        return _STEP * np.maximum(np.abs(x), typical)

    def _jacobian(self, x: Array, u: Array, shares: list[Array], *_: int) -> Iterator[Array]:
        constant, rows = self._unpacked(x)
        slopes = np.zeros((len(x), len(u)))
        for k, step in enumerate(self._steps(x, len(u))):
            moved_constant, moved = self._unpacked(x + step * np.eye(1, len(x), k)[0])
            change: Array | float = moved_constant - constant
            for j in np.flatnonzero((moved != rows).any(axis=1)):
                change = change + self._share(moved[j], u[:, j]) - shares[j]
            slopes[k, self.skipped :] = change / step
        yield slopes.T
