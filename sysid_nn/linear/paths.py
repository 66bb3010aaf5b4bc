"""One output of a continuous-time model as something to optimise, and its starting values.

Those come from many sets of poles, each at every whole dead time. Given the poles and the dead
time, the numerator is a linear least-squares fit. One cross-correlation gives that fit for all dead
times at once.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from sysid_nn.base.arrays import Array, Mask, bridged
from sysid_nn.base.filtering import with_roots
from sysid_nn.core.structure import Run, Trace
from sysid_nn.data.experiments import Segment
from sysid_nn.linear.continuous import Form
from sysid_nn.linear.predictor import steiglitz_mcbride
from sysid_nn.linear.sampling import Rational

_STEP = 1e-7
_STARTS = 4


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

    def moving(self, skipped: int) -> PathDynamics:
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

    def radius(self, parameters: Array) -> float:
        """Return the magnitude of the slowest pole as sampled, leaving out an integrator."""
        bottoms = (self.form.rational(row).denominator for row in self.values(parameters))
        poles = np.concatenate(
            [np.roots(own[: len(own) - self.form.integrates]) for own in bottoms]
        )
        return float(np.exp(min(self.dt * poles.real.max(initial=-np.inf), 700)))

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


class _Guess(NamedTuple):
    misfit: float
    values: Array


def scan(
    form: Form, segments: Sequence[Segment], dt: float, lower: Array, upper: Array, at_rest: bool
) -> list[Array]:
    """Return a few values (nu, .) within the bounds, for one output and inputs that were zero.

    Unless the plant was `at_rest`, they were at an unknown level, which makes an integrator drift.
    With several inputs, each is fitted in turn to what the others leave.
    """
    nu, left = len(lower), [bridged(y)[:, 0] for _, y in segments]
    guesses: list[list[_Guess]] = [[] for _ in range(nu)]
    shares: list[list[Array]] = [[np.zeros(len(y)) for y in left] for _ in range(nu)]
    for j in [*range(nu)] * min(nu, 3):
        own = [
            Segment(u[:, j : j + 1], (y + share)[:, None])
            for (u, _), y, share in zip(segments, left, shares[j], strict=True)
        ]
        guesses[j] = _Scan(form, own, dt, np.array([lower[j], upper[j]]), at_rest).ranked()
        shares[j] = [_response(form.rational(guesses[j][0].values), u, dt) for u, _ in own]
        left = [y[:, 0] - share for (_, y), share in zip(own, shares[j], strict=True)]
    count = min(_STARTS, *map(len, guesses))
    return [np.array([ranked[k].values for ranked in guesses]) for k in range(count)]


def _response(path: Rational, u: Array, dt: float) -> Array:
    system = path.held(dt)
    return system.trace(np.zeros(0), np.zeros(system.n_free_states), u).outputs[:, 0]


class _Scan:
    """The search for one path."""

    def __init__(
        self, form: Form, segments: Sequence[Segment], dt: float, bounds: Array, at_rest: bool
    ) -> None:
        self.form, self.segments, self.dt, self.bounds = form, segments, dt, bounds
        (lower, upper), self.at_rest = bounds, at_rest
        self.length = max(len(u) for u, _ in segments)
        first = min(round(lower[-1] / dt), self.length - 1)
        last = round(min(upper[-1] / dt, 0.8 * self.length))
        self.delays = np.arange(first, max(first, last) + 1)

    def ranked(self) -> list[_Guess]:
        """Return guesses from a grid of time scales, and from discrete fits at good dead times."""
        guesses = sorted(map(self._fitted, self._grid()), key=lambda guess: guess.misfit)
        if self.form.n_poles > 1:
            delay, least = round(guesses[0].values[-1] / self.dt), int(self.delays[0])
            for lag in {delay, max(delay - 1, least), (delay + least) // 2, least}:
                guesses += map(self._fitted, self._discrete_poles(lag))
        guesses.sort(key=lambda guess: guess.misfit)
        misfits = np.array([guess.misfit for guess in guesses])
        distinct = np.append(True, misfits[1:] > 1.001 * misfits[:-1])
        return [guess for guess, kept in zip(guesses, distinct, strict=True) if kept]

    def _grid(self) -> Iterator[Array]:
        order = self.form.n_poles
        steps = np.arange(order)
        shapes = [-(1.5**steps)]
        if order > 1:
            shapes += [-(6.0**steps), np.append([-0.3 + 0.95j, -0.3 - 0.95j], -(1.5 ** steps[2:]))]
        for scale in self.dt * 2.0 ** np.arange(-1, np.log2(self.length) + 1 if order else 0):
            yield from (shape / scale for shape in shapes)

    def _discrete_poles(self, delay: int) -> Iterator[Array]:
        order = self.form.n_poles + self.form.integrates
        lags = delay + np.arange(order + 2)
        for guess in steiglitz_mcbride(self.segments, order, 0 * lags, lags, True):
            roots = np.roots(guess.denominator) + 0j
            roots = np.where(roots.imag == 0, np.maximum(np.abs(roots), 1e-3), roots)
            yield np.array(sorted(np.log(roots) / self.dt, key=abs)[self.form.integrates :])

    def _drift(self, denominator: Array, length: int) -> Array:
        """Return the response to a constant input, with zero mean and unit norm."""
        drift = _response(Rational(np.ones(1), denominator, 0.0), np.ones((length, 1)), self.dt)
        drift -= drift.mean()
        return np.nan_to_num(drift / np.linalg.norm(drift))

    @np.errstate(all="ignore")
    def _fitted(self, poles: Array) -> _Guess:
        """Return the best numerator and dead time for these poles, or the nearest allowed."""
        form, size = self.form, self.form.n_zeros + 1
        wanted = Rational(np.ones(size), np.append(with_roots(poles), [0.0] * form.integrates), 0.0)
        values = np.clip(form.nearest(wanted), *self.bounds)
        denominator = form.rational(values).denominator
        gram, pull = np.zeros((len(self.delays), size, size)), np.zeros((len(self.delays), size))
        total = 0.0
        for u, y in self.segments:
            n, y = len(y), y[:, 0] - y.mean()
            drift = np.zeros(n) if self.at_rest else self._drift(denominator, n)
            y -= drift * (drift @ y)
            basis = np.column_stack(
                [_response(Rational(row, denominator, 0.0), u, self.dt) for row in np.eye(size)]
            )
            reached = self.delays < n
            last, padded = n - 1 - self.delays[reached], 1 << (2 * n - 1).bit_length()
            sums = np.cumsum(basis, axis=0)[last]
            gram[reached] += np.cumsum(basis[:, :, None] * basis[:, None], axis=0)[last]
            gram[reached] -= sums[:, :, None] * sums[:, None] / n
            spectrum = np.fft.rfft(basis, padded, axis=0).conj()
            products = (
                np.fft.irfft(spectrum * np.fft.rfft(s, padded)[:, None], padded, axis=0)
                for s in ([y] if self.at_rest else [y, drift])
            )
            pull[reached] += next(products)[self.delays[reached]]
            for shared in (table[self.delays[reached]] for table in products):
                gram[reached] -= shared[:, :, None] * shared[:, None]
            total += float(y @ y)
        ridge = np.diag(1e-10 * np.abs(gram.diagonal(0, 1, 2)).max(axis=0) + 1e-300)
        numerators = np.nan_to_num(np.linalg.solve(gram + ridge, pull[..., None])[..., 0])
        misfits = total - (numerators * pull).sum(axis=1)
        best = int(np.argmin(np.nan_to_num(misfits, nan=np.inf)))
        found = form.nearest(Rational(numerators[best], denominator, self.dt * self.delays[best]))
        # The poles stay exactly those that the numerator was fitted for.
        found = np.where([name[:2] == "Tp" for name in form.names], values, found)
        return _Guess(float(np.nan_to_num(misfits[best], nan=total)), np.clip(found, *self.bounds))
