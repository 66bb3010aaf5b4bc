"""The state-space form in which every linear model is run, and ways to make it smaller."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numba import uint64
from scipy.linalg import (
    LinAlgError,
    block_diag,
    matrix_balance,
    schur,
    solve_discrete_are,
    solve_discrete_lyapunov,
)
from scipy.sparse.csgraph import connected_components

from sysid_nn.base.arrays import Array, Indices, triangle
from sysid_nn.base.compiled import INDICES, INT, compiled, reads, writes
from sysid_nn.core.graph import Routine, lean_row_function
from sysid_nn.core.structure import System, Trace
from sysid_nn.data.lagged import root

# Rounding scatters a fourfold pole by this share of its size.
_SAME_POLE = 1e-3
# Of the largest gain: what counts as zero, and how far the response may move.
_ROUNDING, _UNCHANGED = 1e-8, 1e-5


@compiled(INDICES, INDICES, reads(1), reads(1), reads(2), INT, writes(2))
def _run(
    ends: Indices, columns: Indices, gains: Array, state: Array, u: Array, n_fed: int, y: Array
) -> None:
    """Step through sparse rows of [C D 0; A B K]; the last `n_fed` inputs are measured outputs.

    Sparse, because a polynomial model or a long FIR is mostly a shift register.
    """
    nx, ny, nu = len(state), y.shape[1], u.shape[1] - n_fed
    now, following = np.zeros(nx + nu + n_fed), np.zeros(ny + nx)
    for k in range(nx):
        now[k] = state[k]
    for t in range(len(u)):
        for k in range(nu):
            now[uint64(nx + k)] = u[t, k]
        entry = uint64(0)
        for row in range(ny + nx):
            total = 0.0
            while entry < uint64(ends[row]):
                total += gains[entry] * now[uint64(columns[entry])]
                entry += uint64(1)
            following[row] = total
            if row < n_fed:
                error = u[t, uint64(nu + row)] - total
                now[uint64(nx + nu + row)] = 0.0 if np.isnan(error) else error
        for k in range(ny):
            y[t, k] = following[k]
        for k in range(nx):
            value = following[uint64(ny + k)]
            now[k] = 0.0 if abs(value) < 1e-200 else value  # Denormal numbers are very slow.


@lean_row_function
def _affine(
    x: Array,
    gains: Array,
    places: Array,
    work: Array,
    value: Array,
    d_x: Array,
    _: Array,
    slopes: bool,
) -> None:
    """Multiply by a sparse matrix; `places` holds each gain's row, then each one's column."""
    value[:] = 0.0
    for k in range(len(gains)):
        row, column = uint64(places[k]), uint64(places[len(gains) + k])
        value[row] += gains[k] * x[column]
        if slopes:
            d_x[row, column] = gains[k]


@dataclass(frozen=True, eq=False)
class Realization:
    """`x+ = A x + B u + K e` and `y = C x + D u + e`.

    With a `K` it is a one-step predictor: it is run on the inputs followed by the measured outputs.
    """

    A: Array
    B: Array
    C: Array
    D: Array
    K: Array | None = None

    @property
    def n_free_states(self) -> int:
        """The number of states."""
        return len(self.A)

    @cached_property
    def poles(self) -> Array:
        """The eigenvalues of A."""
        return np.linalg.eigvals(self.A)  # type: ignore[return-value]

    @property
    def radius(self) -> float:
        """The largest pole's magnitude."""
        return float(np.abs(self.poles).max(initial=0.0))

    def run(self, state: Array, u: Array) -> Array:
        """Return the outputs from `state`."""
        y = np.empty((len(u), len(self.C)))
        state, u = np.ascontiguousarray(state, dtype=float), np.ascontiguousarray(u, dtype=float)
        _run(*self._sparse, state, u, 0 if self.K is None else len(self.C), y)
        return y

    def step(self, state: Any, u: Any) -> tuple[Any, Any]:
        """Return the plant's next state and this sample's outputs, for numbers or for symbols."""
        return self.A @ state + self.B @ u, self.C @ state + self.D @ u

    def as_routine(self) -> tuple[Routine, Array]:
        """Return that step in compiled form, and its weights."""
        table = table_of(self)[:, : len(self.A) + self.B.shape[1]]
        places = np.nonzero(table)
        return Routine(_affine.pointer, np.concatenate(places).astype(float), 0), table[places]

    def trace(self, parameters: Array, state: Array, u: Array) -> Trace:
        """Run from `state`; there are no parameters. Derivatives assume no missing output."""
        return Trace(self.run(state, u), partial(self._state_slopes, len(u)))

    def pulse_response(self, length: int) -> Array:
        """Return the response (length, ny, nu) to a unit pulse on each input."""
        response = np.zeros((length, *self.D.shape))
        plant = self if self.K is None else Realization(self.A, self.B, self.C, self.D)
        for k in range(self.D.shape[1]):
            pulse = np.zeros((length, self.D.shape[1]))
            pulse[:1, k] = 1.0
            response[:, :, k] = plant.run(np.zeros(len(self.A)), pulse)
        return response

    def rescaled(self, on_inputs: Array, on_outputs: Array) -> Realization:
        """Return the system with its inputs first, and its outputs then, multiplied by these."""
        b, c = self.B * on_inputs, on_outputs[:, None] * self.C
        d = on_outputs[:, None] * self.D * on_inputs
        return Realization(self.A, b, c, d, None if self.K is None else self.K / on_outputs)

    def noise_path(self) -> Realization:
        """Return the system from the innovations e to the outputs."""
        gain = np.zeros(self.C.T.shape) if self.K is None else self.K
        return Realization(self.A, gain, self.C, np.eye(len(self.C)))

    @cached_property
    def system(self) -> System:
        """This realization with the states in which it is usually found."""
        unstable = self.radius > 1 + 1e-9 or self.K is not None
        return System(self, np.zeros(0), np.zeros(len(self.A)), self._spread(), True, unstable)

    @cached_property
    def _sparse(self) -> tuple[Indices, Indices, Array]:
        matrix = np.roll(table_of(self), len(self.C), axis=0)
        rows, columns = np.nonzero(matrix)
        ends = np.count_nonzero(matrix, axis=1).cumsum()
        return ends.astype(np.int64), columns.astype(np.int64), matrix[rows, columns]

    def _state_slopes(self, length: int, n_states: int, with_parameters: bool) -> Iterator[Array]:
        """Yield the rows `C A^t`, as the states of the transposed system."""
        transition = self.A if self.K is None else self.A - self.K @ self.C
        adjoint = showing_states(transition.T, np.zeros((len(self.A), 0)))
        rows = np.stack([adjoint.run(row, np.zeros((length, 0))) for row in self.C], axis=1)
        yield rows.reshape(length * len(self.C), len(self.A))[:, :n_states]

    def _spread(self) -> Array:
        """Return a factor of the covariance that fast and slow inputs give the state.

        Disturbances join them, more weakly, so that no mode is held to be impossible.
        """
        nx = len(self.A)
        if not nx:
            return np.zeros((0, 0))
        growth = abs(np.log(max(self.radius, 1e-3)))
        length = 2 * nx + int(5 / max(growth, 5 / 2000)) + (100 if self.radius < 1 else 0)
        disturbances = self.C.T if self.K is None else np.hstack([self.C.T, self.K])
        visited = [np.zeros((1, nx))]
        for drive, decay, size in (
            (self.B, 0.0, 0.7),
            (self.B, 0.98, 0.7),
            (disturbances, 0.0, 0.2),
        ):
            signal: Array = (decay ** np.arange(float(length)))[:, None]
            runs = [showing_states(self.A, b[:, None]).run(np.zeros(nx), signal) for b in drive.T]
            states = np.concatenate([visited[0], *runs])
            if (shown := np.linalg.norm(states @ self.C.T) / np.sqrt(len(self.C))) > 0:
                visited.append(states * (size / shown))
        return triangle(np.concatenate(visited)).T


def showing_states(a: Array, b: Array) -> Realization:
    """Return the system whose outputs are its states."""
    return Realization(a, b, np.eye(len(a)), np.zeros(b.shape))


def table_of(model: Realization) -> Array:
    """Return `[A B K; C D 0]`, without the last columns if there is no K."""
    gain = np.zeros((len(model.A), 0)) if model.K is None else model.K
    bottom = np.hstack([model.C, model.D, np.zeros((len(model.C), gain.shape[1]))])
    return np.vstack([np.hstack([model.A, model.B, gain]), bottom])


def predictor_radius(model: Realization) -> float:
    """Return the magnitude of the one-step predictor's slowest pole."""
    transition = model.A if model.K is None else model.A - model.K @ model.C
    return float(np.abs(np.linalg.eigvals(transition)).max())


def with_stable_predictor(model: Realization) -> Realization:
    """Return the model with the Kalman gain for the same noise spectrum, if its own is unstable."""
    if model.K is None or predictor_radius(model) < 1:
        return model
    a, c, k, unit = model.A, model.C, model.K, np.eye(len(model.C))
    try:
        spread = solve_discrete_are(a.T, c.T, k @ k.T + 1e-8 * np.eye(len(a)), unit, s=k)
    except LinAlgError, ValueError:  # An unstable mode that no output shows.
        return Realization(a, model.B, c, model.D, 0 * k)
    gain = np.linalg.solve(c @ spread @ c.T + unit, (a @ spread @ c.T + k).T).T
    return Realization(a, model.B, c, model.D, gain)


def observer(plant: Realization) -> Realization:
    """Return the plant with the K that suits white noise on its outputs: zero if it is stable."""
    return with_stable_predictor(replace(plant, K=np.zeros(plant.C.T.shape)))


def with_poles_within(model: Realization, radius: float) -> Realization:
    """Return the model with its poles mirrored, or drawn in, to within `radius`."""
    if model.radius <= radius:
        return model
    poles, modes = np.linalg.eig(model.A)
    size = np.maximum(np.abs(poles), 1e-9)
    moves = poles * (np.minimum(np.minimum(size, 1 / size), radius) / size - 1)
    # Only the change passes through the modes, of which a chain of delays has too few.
    return replace(model, A=model.A + ((modes * moves) @ np.linalg.pinv(modes)).real)


def minimal(system: Realization) -> Realization:
    """Return the system without the states that no input moves or no output shows.

    It stays as it is if its poles are too sensitive to rounding for that.
    """
    if not len(system.A):
        return system
    # Beside each pole, and off the axes and the unit circle.
    points = system.poles + (0.03 + 0.1j) * _sizes(system.poles)
    gains = np.abs(_response(system, points)).max(axis=0)
    on_outputs = 1 / np.where(gains.any(axis=1), gains.max(axis=1), 1.0)
    on_inputs = 1 / np.where(gains.any(axis=0), (gains.T * on_outputs).max(axis=1), 1.0)
    even = system.rescaled(on_inputs, on_outputs)
    with suppress(np.linalg.LinAlgError):
        reduced = _reduced(even)
        before, after = _response(even, points), _response(reduced, points)
        allowed = _UNCHANGED * np.abs(before).max(axis=(1, 2), keepdims=True)
        if len(reduced.A) < len(system.A) and (np.abs(after - before) <= allowed).all():
            return reduced.rescaled(1 / on_inputs, 1 / on_outputs)
    return system


def _sizes(poles: Array) -> Array:
    """Return the poles' magnitudes; one at zero borrows from the others."""
    return np.abs(poles) + _SAME_POLE * np.abs(poles).max() if poles.any() else np.ones(len(poles))


def _response(system: Realization, points: Array) -> Array:
    """Return the response (n, ny, nu), without the direct term, at these values of s or z."""
    identity = np.eye(len(system.A))
    return np.array([system.C @ np.linalg.solve(z * identity - system.A, system.B) for z in points])


def _reduced(system: Realization) -> Realization:
    """Reduce each group of equal poles by itself: among all, rounding would hide the copies."""
    a, (scale, _) = matrix_balance(system.A, permute=False, separate=True)
    b, c = system.B / scale[:, None], system.C * scale
    # Each path's gain is shared evenly between its B and C, so that its states compare with others.
    paths = connected_components(a != 0)[1]
    driven, shown = (np.bincount(paths, np.square(m).sum(axis=1))[paths] for m in (b, c.T))
    share = ((shown + 1e-150) / (driven + 1e-150)) ** 0.25
    b, c = b * share[:, None], c / share
    poles = np.linalg.eigvals(a)
    poles = poles.real + 1j * np.abs(poles.imag)
    sizes = _sizes(poles)
    count, groups = connected_components(np.abs(poles - poles[:, None]) <= _SAME_POLE * sizes)
    parts = []
    for group in range(count):

        def is_own(real: float, imaginary: float, group: int = group) -> bool:
            return bool(groups[np.argmin(np.abs(poles - real - 1j * abs(imaginary)))] == group)

        right, left = (schur(m, sort=is_own)[1][:, : np.sum(groups == group)] for m in (a, a.T))
        onto = np.linalg.solve(left.T @ right, left.T)
        size = sizes[groups == group].max()
        own_a, own_b, own_c = _reached(onto @ a @ right, onto @ b, c @ right, size)
        own_a, own_c, own_b = _reached(own_a.T, own_c.T, own_b.T, size)
        parts.append((own_a.T, own_b.T, own_c.T))
    blocks, drives, views = zip(*parts, strict=True)
    return Realization(block_diag(*blocks), np.vstack(drives), np.hstack(views), system.D)


def _reached(a: Array, b: Array, c: Array, size: float) -> tuple[Array, Array, Array]:
    """Return (A, B, C) on the states that the inputs move; `size` is that of the poles."""
    basis, newest = b[:, :0], b / (np.linalg.norm(b) + 1e-300)
    while newest.size and basis.shape[1] < len(a):
        for _ in range(2):
            newest = newest - basis @ (basis.T @ newest)
        directions, strengths, _ = np.linalg.svd(newest, full_matrices=False)
        found = directions[:, strengths > _ROUNDING]
        basis, newest = np.hstack([basis, found]), a @ found / size
    return basis.T @ a @ basis, basis.T @ b, c @ basis


def reduced(plant: Realization, order: int, inputs: Sequence[Array]) -> Realization:
    """Return a stable plant with only the states that these inputs move most and the outputs show.

    It is a balanced truncation. The last input is a constant, which keeps the outputs' means.
    """
    rest, moves = np.zeros(len(plant.A)), showing_states(plant.A, plant.B)
    visited = np.concatenate([moves.run(rest, u - u.mean(axis=0)) for u in inputs])
    moved = root(visited.T @ visited / len(visited))
    shown = root(solve_discrete_lyapunov(plant.A.T, plant.C.T @ plant.C))
    left, sizes, right = np.linalg.svd(shown.T @ moved)
    weights = sizes[:order] ** -0.5
    onto, back = (shown @ left[:, :order] * weights).T, moved @ right[:order].T * weights
    small = Realization(onto @ plant.A @ back, onto @ plant.B, plant.C @ back, plant.D.copy())
    mean = np.concatenate(inputs).mean(axis=0)
    lost = [m.C @ np.linalg.lstsq(np.eye(len(m.A)) - m.A, m.B @ mean)[0] for m in (plant, small)]
    small.D[:, -1] += lost[0] - lost[1]
    return small
