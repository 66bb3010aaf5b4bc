"""The (extended) Kalman filter of a plant and its disturbance, in scaled units.

The state is the plant's, then four entries for each output: the level, the colour, the colour's
last value, and the white noise. The disturbance adds to the output. In a model that was fitted to
predict, it is the innovation, and so drives the plant's state too.
"""

from collections.abc import Callable
from copy import copy
from types import MethodType
from typing import Any, NamedTuple

import numpy as np
from numba import types
from scipy.linalg import block_diag

from sysid_nn.base.arrays import Array
from sysid_nn.base.compiled import INT, Compiled, compiled, inlined, reads, writes
from sysid_nn.core.disturbance import Disturbance
from sysid_nn.core.graph import ROW, Routine

# Noise-free data would leave the covariance nothing but rounding.
_LEAST_NOISE = 1e-6
# Of the plant's state. Below this it counts as known, which spares a long state most of the work.
_KNOWN = 1e-16


class Stepper(NamedTuple):
    """A `routine` from `[state, u]` to `[next state, y]`, and the states in which it is found.

    The disturbance enters the next state through the `gain`.
    """

    routine: Routine
    weights: Array
    rest: Array
    spread: Array
    gain: Array

    def call(self, loop: Compiled, *arguments: Any) -> None:
        """Run one of this file's loops; uncompiled, if the routine is a Python method."""
        run = loop.function if isinstance(self.routine.function, MethodType) else loop
        run(*self.routine, self.weights, *arguments)


@inlined
def _multiply(f: Array, p: Array, product: Array, first: int) -> None:
    """Write `(f @ p).T` from row and column `first` on; most of f is zero."""
    for i in range(first, len(f)):
        product[i, first:] = 0.0
    for i in range(first, len(f)):
        for j in range(first, len(f)):
            for k in range(first, len(f) if f[i, j] else 0):
                product[k, i] += f[i, j] * p[j, k]


_PLANT = types.FunctionType(ROW), reads(1), INT, reads(1)


@compiled(
    *_PLANT, writes(2), reads(2), writes(1), writes(2), reads(2), reads(2), writes(3), writes(2)
)
def _filter(
    step: Callable[..., None],
    fixed: Array,
    work_size: int,
    weights: Array,
    f: Array,
    noise: Array,
    z: Array,
    p: Array,
    u: Array,
    y: Array,
    expected: Array,
    states: Array,
) -> None:
    """Take the state z, of covariance p, through the samples; write each y's mean and variance.

    `f` is the transition, whose plant's part is filled in here. `states` get z before each sample.
    """
    size, ny, n = len(z), y.shape[1], len(z) - 4 * y.shape[1]
    x, value, work = np.zeros(n + u.shape[1]), np.zeros(n + ny), np.zeros(work_size)
    slopes, unused = np.zeros((n + ny, len(x))), np.zeros((n + ny, len(weights)))
    h, pulls, moved, spare = (
        np.zeros((ny, size)),
        np.zeros(size),
        np.zeros(size),
        np.empty((size, size)),
    )
    is_fed = np.any(f[:n, n:])
    for t in range(len(u)):
        x[:n], x[n:], moved[:n], moved[n:] = z[:n], u[t], 0.0, z[n:]
        states[min(t, len(states) - 1)] = z
        first = 0 if is_fed or np.trace(p[:n, :n]) > _KNOWN else n
        step(x, weights, fixed, work, value, slopes, unused, first < n)
        f[first:n, :n], h[:, :n] = slopes[first:n, :n], slopes[n:, :n]
        for i in range(ny):
            h[i, n + 4 * i], h[i, n + 4 * i + 1], h[i, n + 4 * i + 3] = 1.0, 1.0, 1.0
        # Every output is foretold before any is learnt from.
        for turn in range(2 * ny):
            i, mean, variance = turn % ny, value[n + turn % ny], 0.0
            for j in range(first, size):
                pulls[j] = 0.0
                for k in range(first, size):
                    pulls[j] += p[j, k] * h[i, k]
                mean, variance = mean + h[i, j] * moved[j], variance + h[i, j] * pulls[j]
            variance = max(variance, noise[4 * i + 3, 4 * i + 3])
            if turn < ny:
                expected[0, t, i], expected[1, t, i] = mean, variance
            for j in range(first, size if turn >= ny and not np.isnan(y[t, i]) else 0):
                moved[j] += pulls[j] * (y[t, i] - mean) / variance
                for k in range(first, size):
                    p[j, k] -= pulls[j] * pulls[k] / variance
        z[:n], z[n:] = value[:n], 0.0
        for j in range(first, size):
            for k in range(first, size):
                z[j] += f[j, k] * moved[k]
        _multiply(f, p, spare, first)
        _multiply(f, spare, p, first)
        p[n:, n:] += noise


@compiled(*_PLANT, reads(2), writes(2))
def _step_each(
    step: Callable[..., None],
    fixed: Array,
    work_size: int,
    weights: Array,
    rows: Array,
    values: Array,
) -> None:
    work, unused = np.zeros(work_size), np.zeros((values.shape[1], 0))
    for t in range(len(rows)):
        step(rows[t], weights, fixed, work, values[t], unused, unused, False)


class Kalman:
    """A filter in motion. It starts from rest, or from a `state`, with the plant's usual doubt."""

    def __init__(
        self, plant: Stepper, disturbance: Disturbance, state: Array | None = None
    ) -> None:
        self.plant, n, ny = plant, len(plant.rest), len(disturbance.laws)
        steps, drives, starts = zip(*map(_as_states, disturbance.laws), strict=True)
        self._adding = np.kron(np.eye(ny), [1.0, 1.0, 0.0, 1.0])
        self._f, self._noise = block_diag(np.zeros((n, n)), *steps), block_diag(*drives)
        self._f[:n, n:] = plant.gain @ self._adding
        self._p = block_diag(plant.spread @ plant.spread.T, *starts)
        self._z = np.append(plant.rest if state is None else state, np.zeros(4 * ny))

    @property
    def state(self) -> Array:
        """The plant's state."""
        return self._z[: len(self.plant.rest)].copy()

    def copy(self, plant: Stepper | None = None) -> Kalman:
        """Return a filter that goes on from here by itself, perhaps with a slightly other plant."""
        other = copy(self)
        other.plant, other._z, other._p = plant or self.plant, self._z.copy(), self._p.copy()
        other._f = self._f.copy()
        other._f[: len(other.state), len(other.state) :] = other.plant.gain @ self._adding
        return other

    def run(self, u: Array, y: Array, states: Array | None = None) -> Array:
        """Return the mean and the variance (2, N, ny) of each output, given those before it."""
        expected = np.empty((2, *y.shape))
        states = np.empty((1, len(self._z))) if states is None else states
        self.plant.call(_filter, self._f, self._noise, self._z, self._p, u, y, expected, states)
        return expected

    def predict(self, u: Array, y: Array, horizon: int) -> Array:
        """Return each output as foretold `horizon` samples before it, by a plant without gain."""
        n, states = len(self.plant.rest), np.empty((len(u), len(self._z)))
        predicted = self.run(u, y, states)[0]
        for ahead in range(horizon * (horizon > 1)):
            rows = np.hstack([states[: len(u) - ahead, :n], u[ahead:]])
            values, noise = np.empty((len(rows), n + y.shape[1])), states[: len(rows), n:]
            self.plant.call(_step_each, rows, values)
            predicted[ahead:] = values[:, n:] + noise @ self._adding.T
            states = np.hstack([values[:, :n], noise @ self._f[n:, n:].T])
        return predicted


def _as_states(law: Array) -> tuple[Array, Array, Array]:
    """Return the transition of one output's four states, their noise, and their first doubt."""
    white, wander, zero, colour, first, second = law
    white, step = max(white, _LEAST_NOISE), np.diag([1.0, first * (1 - second), 0.0, 0.0])
    step[1, 2], step[2, 1] = second, 1.0
    start = np.diag([zero, colour, colour, white]) ** 2
    start[1, 2] = start[2, 1] = first * colour**2
    drive = colour**2 * (1 - first**2) * (1 - second**2)
    return step, np.diag([wander**2, drive, 0.0, white**2]), start
