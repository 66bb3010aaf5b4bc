"""The state-space form in which every linear model is run."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numba import uint64
from scipy.linalg import LinAlgError, solve_discrete_are

from sysid_nn.base.arrays import Array, Indices, triangle
from sysid_nn.base.compiled import INDICES, INT, compiled, reads, writes
from sysid_nn.core.dynamics import System, Trace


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

    def rescaled(self, on_inputs: Array, on_outputs: Array) -> "Realization":
        """Return the system with its inputs first, and its outputs then, multiplied by these."""
        b, c = self.B * on_inputs, on_outputs[:, None] * self.C
        d = on_outputs[:, None] * self.D * on_inputs
        return Realization(self.A, b, c, d, None if self.K is None else self.K / on_outputs)

    def noise_path(self) -> "Realization":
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
            signal = (decay ** np.arange(length))[:, None]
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
    except (LinAlgError, ValueError):  # An unstable mode that no output shows.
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
