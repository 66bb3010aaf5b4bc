"""What the estimators ask of a structure, where its parameters lie, and how it is started.

An initial state is `rest + spread @ z` with `z ~ N(0, c I)`. The evidence (marginal likelihood)
chooses c, so the state moves from rest only as far as the outputs support.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
from scipy.linalg.lapack import dpstrf

from sysid_nn.base.arrays import Array, Indices, triangle
from sysid_nn.data.experiments import Segment
from sysid_nn.optimize.minimize import Point, Triangular, minimize

_RATIOS = 10.0 ** np.arange(-24, 12.1, 0.25)
_SHORTEST_WINDOW = 512
_FORGOTTEN = 1e-5
# In units of the estimation data's spread, or of the record's own values if those are larger.
_DIVERGED = 1e8


class Trace(NamedTuple):
    """The outputs (N, ny) of one run, and on demand their derivatives.

    `jacobian(n_states, with_parameters)` yields consecutive blocks, which the caller may keep or
    overwrite. They have a row for each sample and output, and a column for each parameter (if
    asked for), then for each of the first `n_states` entries of the initial state.
    """

    outputs: Array
    jacobian: Callable[[int, bool], Iterator[Array]]


class Dynamics(Protocol):
    """A model structure that can be run with any parameter values."""

    @property
    def n_free_states(self) -> int:
        """How many leading entries of the initial state are fitted during estimation."""

    def trace(self, parameters: Array, state: Array, u: Array) -> Trace:
        """Run from `state` through the inputs `u`."""


class Runnable(Dynamics, Protocol):
    """A structure with its parameters set, as a finished model holds it."""

    def step(self, state: Any, u: Any) -> tuple[Any, Any]:
        """Return the next state and this sample's outputs, for numbers or for symbols."""


class Run(NamedTuple):
    """An unbroken stretch of inputs, its targets (NaN: not counted), and a guess of its state."""

    u: Array
    y: Array
    state: Array


class Structure(Dynamics, Protocol):
    """Dynamics that can be fitted to data."""

    def run_on(self, segment: Segment) -> Run:
        """Return the signals that drive it on a segment, its targets, and a guess of its state."""

    def radius(self, parameters: Array) -> float:
        """Return the magnitude of its slowest pole."""


class System(NamedTuple):
    """A finished model in scaled units, and the states in which it is usually found."""

    dynamics: Runnable
    parameters: Array
    rest: Array
    spread: Array
    linear: bool
    can_diverge: bool

    def run(self, state: Array, u: Array) -> Array:
        """Return the outputs from `state` through the inputs `u`."""
        return self.dynamics.trace(self.parameters, state, u).outputs


@np.errstate(all="ignore")
def fit_state(
    system: System, u: Array, y: Array, noise: float | None, guess: Array | None = None
) -> Array:
    """Return the initial state that explains `y`, given the variance of its `noise`.

    If that is None it is estimated too, and c may fall to zero. `guess` is a state from which a
    nonlinear search may begin in place of rest.
    """
    if not system.spread.size or np.isnan(y).all():
        return system.rest
    z: Array = np.zeros(system.spread.shape[1])
    starts = [z]
    if guess is not None:
        starts.append(np.linalg.lstsq(system.spread, guess - system.rest, rcond=1e-3)[0])
    # A growing window leads a nonlinear search past the local minima of a long run.
    length = max(_SHORTEST_WINDOW if system.linear else 32, 4 * len(z))
    while True:
        window = _Window(system, u[:length], y[:length])
        z = min(starts, key=window.cost)
        if not np.isfinite(window.cost(z)):
            if len(starts) == 1 and length > 2 and not z.any():
                return fit_state(system, u[: len(window.u) // 2], y[: len(window.u) // 2], noise)
            return system.rest + system.spread @ z
        z, remembers = window.fit(z, noise)
        if length >= len(y) or not (remembers or length < _SHORTEST_WINDOW):
            return system.rest + system.spread @ z
        starts, length = [z, np.zeros(len(z))], 4 * length


class _Window:
    """The first samples of a record, as a problem in z."""

    def __init__(self, system: System, u: Array, y: Array) -> None:
        self.system, self.u = system, u
        self.seen = ~np.isnan(y.ravel())
        self.target = y.ravel()[self.seen]

    def cost(self, z: Array) -> float:
        cost = self._point(z, 0.0).cost
        return cost if cost < 1e200 else np.inf

    def fit(self, z: Array, noise: float | None) -> tuple[Array, bool]:
        """Return the best z, and whether the state still shows at the window's end."""
        for _ in range(1 if self.system.linear else 2):
            error, slopes = self._linearised(z)
            if not np.isfinite(slopes).all():
                return z, False
            if not len(error):
                return z, True
            ratio, linear_z = _shrink(slopes[self.seen], slopes[self.seen] @ z - error, noise)
            if self.system.linear:
                z = linear_z
                break
            z = minimize(
                lambda z, ratio=ratio: self._point(z, ratio),  # type: ignore[misc]
                z,
                max_iterations=20,
                tolerance=1e-6,
                scale=np.ones(len(z)),
                damping=1e-6,
                floor=1e-28,
            ).x
        size = np.abs(slopes)
        return z, bool(size[-len(size) // 4 :].max() > _FORGOTTEN * size.max())

    def _linearised(self, z: Array) -> tuple[Array, Array]:
        system = self.system
        trace = system.dynamics.trace(system.parameters, system.rest + system.spread @ z, self.u)
        blocks = [block @ system.spread for block in trace.jacobian(len(system.rest), False)]
        return trace.outputs.ravel()[self.seen] - self.target, np.concatenate(blocks)

    def _point(self, z: Array, ratio: float) -> Point[Triangular]:
        outputs = self.system.run(self.system.rest + self.system.spread @ z, self.u)
        root = np.sqrt(ratio)
        residual = np.concatenate([outputs.ravel()[self.seen] - self.target, root * z])

        def quadratic() -> Triangular:
            slopes = self._linearised(z)[1][self.seen]
            return Triangular(np.vstack([slopes, root * np.eye(len(z))]), residual)

        return Point(0.5 * float(residual @ residual), quadratic)


def _shrink(slopes: Array, target: Array, noise: float | None) -> tuple[float, Array]:
    """Return noise / c at the best evidence for `target = slopes @ z + noise`, and z's mean."""
    factor = triangle(np.column_stack([slopes, target]))
    left, gains, right = np.linalg.svd(factor[:, :-1], full_matrices=False)
    gains[gains < 1e-13 * gains.max()] = 0.0
    seen = left.T @ factor[:, -1]
    unexplained = np.square(factor[:, -1] - left @ seen).sum()
    # With known noise c is at least 1: a few warm-up samples cannot show that a plant is at rest.
    ratios = _RATIOS if noise is None else max(noise, 1e-24) * 10.0 ** np.arange(0, -12.1, -0.5)
    inflation = 1 + gains**2 / ratios[:, None]
    misfit = unexplained + (seen**2 / inflation).sum(axis=1)
    badness = len(target) * np.log(misfit + 1e-300) if noise is None else misfit / ratios[0]
    ratio = float(ratios[np.argmin(badness + np.log(inflation).sum(axis=1))])
    return ratio, right.T @ (gains * seen / (gains**2 + ratio))


class Parameters(NamedTuple):
    """A model's `arrays` by name, and the parameters' `positions` among their entries, end to end.

    >>> gains = Parameters({"a": np.array([1.0, -0.5]), "b": np.array([0.0, 2.0])}, [1, 3])
    >>> gains.values, gains.placed(np.array([7.0, 8.0]))
    (array([-0.5,  2. ]), {'a': array([1., 7.]), 'b': array([0., 8.])})
    """

    arrays: Mapping[str, Array]
    positions: Indices | slice = slice(None)

    @property
    def values(self) -> Array:
        """The parameters in turn."""
        return np.concatenate([array.ravel() for array in self.arrays.values()])[self.positions]

    def placed(self, values: Array, elsewhere: float | None = None) -> dict[str, Array]:
        """Return the arrays with other values; every other entry stays, or becomes `elsewhere`."""
        entries, arrays = Parameters(self.arrays).values, {}
        if elsewhere is not None:
            entries[:] = elsewhere
        entries[self.positions] = values
        for name, array in self.arrays.items():
            own, entries = entries[: array.size], entries[array.size :]
            arrays[name] = own.reshape(array.shape)
        return arrays


def carried_over(
    covariance: Array, arrays_at: Callable[[Array], Mapping[str, Array]]
) -> tuple[Indices, Array]:
    """Return the positions of the entries that a fit's unknowns move, and their covariance.

    `arrays_at(unknowns)` gives a model's arrays. Each entry is fixed, or a multiple of one unknown.
    """
    ranks = np.arange(1.0, len(covariance) + 1)
    fixed, alike, ranked = (Parameters(arrays_at(x)).values for x in (0 * ranks, ranks**0, ranks))
    positions = np.flatnonzero(alike != fixed)
    factors = alike[positions]
    source = np.rint(ranked[positions] / factors).astype(int) - 1
    return positions, covariance[np.ix_(source, source)] * np.outer(factors, factors)


def independent_directions(covariance: Array, parameters: Array) -> Array:
    """Return rows whose outer products sum to the covariance, which may be singular."""
    spread = np.sqrt(np.maximum(np.diag(covariance), 0.0))
    unknown = ~np.isfinite(spread)
    rows = np.eye(len(spread))[unknown] * 1e8 * (1 + np.abs(parameters))
    if not len(free := np.flatnonzero(~unknown & (spread > 0))):
        return rows
    correlation = covariance[np.ix_(free, free)] / spread[free] / spread[free, None]
    factor, pivots, rank, _ = dpstrf(correlation)
    known, order = np.zeros((rank, len(spread))), free[pivots - 1]
    known[:, order] = np.triu(factor)[:rank] * spread[order]
    return np.vstack([known, rows])


def first_wild(outputs: Array, u: Array, measured: Array) -> int | None:
    """Return the first sample that is not finite, or is absurdly large for this record."""
    if np.abs(outputs).max(initial=0.0) < _DIVERGED:
        return None
    usual = max(1.0, np.abs(u).max(initial=0.0), np.nanmax(np.abs(measured), initial=0.0))
    wild = ~(np.abs(outputs) < _DIVERGED * usual).all(axis=1)
    return int(np.argmax(wild)) if wild.any() else None
