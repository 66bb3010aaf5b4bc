"""Starting values for continuous-time fits: many sets of poles, each at every whole dead time.

Given the poles and the dead time, the numerator is a linear least-squares fit. One
cross-correlation gives that fit for all dead times at once.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from sysid_nn.base.arrays import Array, bridged
from sysid_nn.base.filtering import with_roots
from sysid_nn.data.experiments import Segment
from sysid_nn.linear.continuous.forms import Form
from sysid_nn.linear.polynomial.steiglitz import steiglitz_mcbride
from sysid_nn.linear.sampling import Rational

_STARTS = 4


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
            total += y @ y
        ridge = np.diag(1e-10 * np.abs(gram.diagonal(0, 1, 2)).max(axis=0) + 1e-300)
        numerators = np.nan_to_num(np.linalg.solve(gram + ridge, pull[..., None])[..., 0])
        misfits = total - (numerators * pull).sum(axis=1)
        best = int(np.argmin(np.nan_to_num(misfits, nan=np.inf)))
        found = form.nearest(Rational(numerators[best], denominator, self.dt * self.delays[best]))
        # The poles stay exactly those that the numerator was fitted for.
        found = np.where([name[:2] == "Tp" for name in form.names], values, found)
        return _Guess(float(np.nan_to_num(misfits[best], nan=total)), np.clip(found, *self.bounds))
