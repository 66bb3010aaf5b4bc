"""Continuous-time systems with dead time, sampled exactly for inputs that are held."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import block_diag, expm

from sysid_nn.base.arrays import Array, Indices, delayed
from sysid_nn.core.structure import Trace
from sysid_nn.linear.realization import Realization


class Rational(NamedTuple):
    """`exp(-delay s) numerator(s) / denominator(s)`, in falling powers of s."""

    numerator: Array
    denominator: Array
    delay: float

    @property
    def gain(self) -> float:
        """The static gain; huge for an integrator."""
        return float(self.numerator[-1] / (self.denominator[-1] or 1e-17))

    def realized(self) -> Realization:
        """Return the part without the delay in observer form, scaled by its own frequency."""
        order = len(self.denominator) - 1
        poles = self.denominator[1:] / self.denominator[0]
        top = np.zeros(order + 1)
        top[order + 1 - len(self.numerator) :] = self.numerator / self.denominator[0]
        powers = np.arange(1, order + 1)
        frequency = np.max(np.abs(poles) ** (1 / powers), initial=0.0) or 1.0
        weights = frequency ** (1.0 - powers)
        a = frequency * np.eye(order, k=1)
        a[:, :1] = -(poles * weights)[:, None]
        b = (top[1:] - top[0] * poles) * weights
        return Realization(a, b[:, None], np.eye(1, order), top[None, :1])

    def held(self, dt: float) -> Delayed:
        """Return the path as sampled, for an input that is held. It sees two samples of that."""
        whole, fraction = divmod(round(self.delay / dt, 12), 1.0)
        plant = self.realized()
        late = sampled(plant, (1 - fraction) * dt)
        a, b, d = late.A, late.B * [1.0, 0.0], plant.D * [1.0, 0.0]
        if fraction:
            early = sampled(plant, fraction * dt)
            a, b[:, 1:], d = late.A @ early.A, late.A @ early.B, d[:, ::-1]
        lags = np.array([int(whole), int(whole) + (fraction > 0)])
        return Delayed(Realization(a, b, plant.C, d), np.zeros(2, np.int64), lags)

    def with_pade(self, order: int) -> Realization:
        """Return the whole path, with its delay replaced by a Padé approximation."""
        from control import pade

        plant = self.realized()
        if not (order and self.delay):
            return plant
        top, bottom = map(np.array, pade(self.delay, order))
        lag = Rational(top, bottom, 0.0).realized()
        a = block_diag(plant.A, lag.A)
        a[: len(plant.A), len(plant.A) :] = plant.B @ lag.C
        b, c = np.vstack([plant.B @ lag.D, lag.B]), np.hstack([plant.C, plant.D @ lag.C])
        return Realization(a, b, c, plant.D @ lag.D)


def sampled(plant: Realization, dt: float) -> Realization:
    """Return the zero-order-hold equivalent of a continuous-time system."""
    nx, nu = plant.B.shape
    generator = np.zeros((nx + nu, nx + nu))
    generator[:nx, :nx], generator[:nx, nx:] = plant.A * dt, plant.B * dt
    step = expm(generator) if np.isfinite(generator).all() else generator
    return Realization(step[:nx, :nx], step[:nx, nx:], plant.C, plant.D)


def side_by_side(parts: Sequence[Realization], outputs: Sequence[int], ny: int) -> Realization:
    """Join systems, each with inputs of its own and one output, which is added to `outputs[k]`."""
    a, b, c, d = (block_diag(*(getattr(part, letter) for part in parts)) for letter in "ABCD")
    adding = np.eye(ny)[:, outputs]
    return Realization(a, b, adding @ c, adding @ d)


def transfer_matrix(parts: Sequence[Realization], ny: int) -> Realization:
    """Join the single-channel systems from each input to the first output, then the second.."""
    nu = len(parts) // ny
    whole = side_by_side(parts, np.repeat(np.arange(ny), nu).tolist(), ny)
    sharing = np.tile(np.eye(nu), (ny, 1))
    return Realization(whole.A, whole.B @ sharing, whole.C, whole.D @ sharing)


class Delayed(NamedTuple):
    """A discrete system whose k-th input is column `sources[k]` of u, delayed by `lags[k]`."""

    core: Realization
    sources: Indices
    lags: Indices

    @classmethod
    def of(cls, paths: Sequence[Rational], ny: int, dt: float) -> Delayed:
        """Sample paths that are ordered as in `transfer_matrix`."""
        parts, nu = [path.held(dt) for path in paths], len(paths) // ny
        core = side_by_side([p.core for p in parts], np.repeat(np.arange(ny), nu).tolist(), ny)
        lags = np.concatenate([part.lags for part in parts])
        return cls(core, np.repeat(np.tile(np.arange(nu), ny), 2), lags)

    @property
    def n_free_states(self) -> int:
        """The number of states, without any for the delays."""
        return len(self.core.A)

    def inputs(self, u: Array, before: Array | None = None) -> Array:
        """Return the core's inputs, given the level (zero if None) of u `before` the record."""
        levels, taps = np.zeros(u.shape[1]) if before is None else before, (self.sources, self.lags)
        return np.column_stack([delayed(u[:, j], k, levels[j]) for j, k in zip(*taps, strict=True)])

    def trace(self, parameters: Array, state: Array, u: Array) -> Trace:
        """Run from the core's `state`, with no input before the record."""
        return self.core.trace(parameters, state, self.inputs(u))

    def step(self, state: Any, u: Any) -> tuple[Any, Any]:
        """Take one step of the system `with_delay_lines`."""
        return self.with_delay_lines().step(state, u)

    def with_delay_lines(self) -> Realization:
        """Return the same system with a state for each sample of delay on each input."""
        core, nx, nu = self.core, len(self.core.A), int(self.sources.max()) + 1
        depths = np.array([self.lags[self.sources == j].max() for j in range(nu)])
        firsts, size = nx + np.cumsum(depths) - depths, nx + int(depths.sum())
        reading = np.zeros((len(self.lags), size + nu))
        taps = np.where(self.lags > 0, firsts[self.sources] + self.lags - 1, size + self.sources)
        reading[np.arange(len(taps)), taps] = 1.0
        step, output = np.eye(size, size + nu, k=-1), core.D @ reading
        step[:nx] = core.B @ reading
        step[:nx, :nx], output[:, :nx] = core.A, core.C
        for j in np.flatnonzero(depths).tolist():
            step[firsts[j]] = np.eye(1, size + nu, size + j)
        return Realization(step[:, :size], step[:, size:], output[:, :size], output[:, size:])
