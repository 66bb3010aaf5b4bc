"""A state-space model as something to optimise: its outputs and their exact derivatives."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from numba import uint64
from scipy.linalg import null_space

from sysid_nn.base.arrays import Array, Indices, Mask, bridged, row_blocks
from sysid_nn.base.compiled import INDICES, compiled, reads, writes
from sysid_nn.core.dynamics import Run, Trace
from sysid_nn.data.experiments import Segment
from sysid_nn.linear.realization import Realization, predictor_radius, showing_states, table_of
from sysid_nn.linear.statespace.n4sid import with_constant


@compiled(reads(2), reads(2), reads(2), reads(2), INDICES, writes(3), writes(2))
def _slopes(
    transition: Array, c: Array, k: Array, signals: Array, wanted: Indices, z: Array, out: Array
) -> None:
    """Write the derivatives of each output in the `wanted` entries of `[A B K; C D 0]`.

    `z[i, :nx, m]` is signal m filtered by `c[i] (q - transition)^-1`. That is the derivative in
    column m of the top rows; those in the bottom rows follow from it.
    """
    ny, nx, width = c.shape[0], c.shape[1], signals.shape[1]
    following, flat = np.zeros((nx, width)), z.reshape(z.size)
    for t in range(len(signals)):
        for i in range(ny):
            for row in range(ny):
                for m in range(width):
                    z[i, nx + row, m] = signals[t, m] if row == i else 0.0
                for j in range(nx):
                    if k[j, row] != 0.0:
                        for m in range(width):
                            z[i, nx + row, m] -= k[j, row] * z[i, j, m]
            for column in range(len(wanted)):
                out[t * ny + i, column] = flat[uint64(i * (nx + ny) * width + wanted[column])]
            for j in range(nx):
                for m in range(width):
                    following[j, m] = c[i, j] * signals[t, m]
                for source in range(nx):
                    gain = transition[source, j]
                    for m in range(width):
                        following[j, m] += gain * z[i, source, m]
            for j in range(nx):
                for m in range(width):
                    value = following[j, m]
                    z[i, j, m] = 0.0 if abs(value) < 1e-100 else value  # Denormals are very slow.


class Innovations:
    """The `free` entries of `[A B K; C D 0]` as parameters; the others stay as in `model`.

    With a K it is a predictor, run on the inputs followed by the measured outputs. The outputs are
    NaN if that predictor is unstable, or if A has a pole beyond `limit`. It is fitted to the
    outputs times their `weights`.
    """

    def __init__(
        self, model: Realization, free: Mask, limit: float = np.inf, weights: Array | None = None
    ) -> None:
        self.weights = np.ones(len(model.C)) if weights is None else weights
        self.table, self.free, self.limit = table_of(self._weighted(model, 1)), free, limit
        self.n_free_states, self.n_inputs = model.B.shape
        self.predicts = model.K is not None

    def pack(self, model: Realization) -> Array:
        """Return a model's parameters."""
        return table_of(self._weighted(model, 1))[self.free]

    def unpack(self, parameters: Array) -> Realization:
        """Undo `pack`."""
        return self._weighted(self.model(parameters), -1)

    def _weighted(self, model: Realization, power: int) -> Realization:
        return model.rescaled(np.ones(model.B.shape[1]), self.weights**power)

    def run_on(self, segment: Segment) -> Run:
        """Return a segment's run; the last input is the constant 1."""
        u, y = with_constant(segment.u), segment.y * self.weights
        return Run(np.hstack([u] + [bridged(y)] * self.predicts), y, np.zeros(self.n_free_states))

    def model(self, parameters: Array) -> Realization:
        """Return the model of the weighted outputs."""
        table, nx = self.table.copy(), self.n_free_states
        table[self.free] = parameters
        a, b, k = np.hsplit(table[:nx], [nx, nx + self.n_inputs])
        c, d, _ = np.hsplit(table[nx:], [nx, nx + self.n_inputs])
        return Realization(a, b, c, d, k if self.predicts else None)

    def radius(self, parameters: Array) -> float:
        """Return the magnitude of A's slowest pole."""
        return self.model(parameters).radius

    def transition(self, parameters: Array) -> tuple[Array, Callable[[Array], Array]]:
        """Return `A - K C`, and what turns a gradient in that into one in the parameters."""
        m = self.model(parameters)
        assert m.K is not None
        gain = m.K

        def pull_back(slopes: Array) -> Array:
            on_each = Realization(slopes, 0 * m.B, -gain.T @ slopes, 0 * m.D, -slopes @ m.C.T)
            return table_of(on_each)[self.free]

        return m.A - gain @ m.C, pull_back

    def directions(self, parameters: Array) -> Array:
        """Return a basis of the changes in the parameters that are no mere change of states.

        The last input is the constant 1, which lets the states be shifted as well as mixed.
        """
        table, nx = table_of(self.model(parameters)), self.n_free_states
        moves = np.zeros((nx, nx + 1, *table.shape))
        for i, j in np.ndindex(nx, nx):
            moves[i, j, i] += table[j]
            moves[i, j, :, j] -= table[:, i]
        constant = nx + self.n_inputs - 1
        moves[:, nx, :, constant] = (np.eye(len(table), nx) - table[:, :nx]).T
        return null_space(moves.reshape(-1, *table.shape)[:, self.free])

    def trace(self, parameters: Array, state: Array, u: Array) -> Trace:
        """Run from `state`."""
        model, inputs = self.model(parameters), u[:, : self.n_inputs]
        gain = np.zeros(model.C.T.shape) if model.K is None else model.K
        transition, drive = model.A - gain @ model.C, model.B - gain @ model.D
        drive = np.hstack([drive, gain]) if self.predicts else drive
        states = showing_states(transition, drive).run(state, u)
        outputs = states @ model.C.T + inputs @ model.D.T
        signals = [states, inputs] + ([u[:, self.n_inputs :] - outputs] if self.predicts else [])
        if (
            not np.isfinite(parameters).all()
            or (self.predicts and predictor_radius(model) >= 1)
            or (self.limit < np.inf and model.radius > self.limit)
        ):
            outputs = outputs * np.nan
        return Trace(outputs, partial(self._jacobian, transition, model.C, gain, signals))

    def _jacobian(
        self, transition: Array, c: Array, k: Array, signals: list[Array], *_: int
    ) -> Iterator[Array]:
        # One more signal, which is zero, carries the response to the initial state.
        (ny, nx), width = c.shape, self.table.shape[1] + 1
        z = np.zeros((ny, nx + ny, width))
        z[:, :nx, -1] = c
        entries = np.arange(z[0].size).reshape(z[0].shape)
        wanted = np.concatenate([entries[:, :-1][self.free], entries[:nx, -1]])
        matrices = [np.ascontiguousarray(matrix) for matrix in (transition, c, k)]
        for rows in row_blocks(len(signals[0]), ny * len(wanted)):
            count = rows.stop - rows.start
            block = np.hstack([*(signal[rows] for signal in signals), np.zeros((count, 1))])
            out = np.empty((count * ny, len(wanted)))
            _slopes(*matrices, np.ascontiguousarray(block), wanted, z, out)
            yield out
