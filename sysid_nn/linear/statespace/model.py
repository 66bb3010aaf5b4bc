"""The linear state-space model."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from sysid_nn.base.arrays import Array, Indices, Mask
from sysid_nn.base.immutable import stored_as
from sysid_nn.data.experiments import Signature
from sysid_nn.errors import SettingError
from sysid_nn.linear.model import LinearModel, at_equilibrium, flattened, safe_digits, shaped_like
from sysid_nn.linear.realization import Realization
from sysid_nn.linear.sampling import sampled

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class StateSpaceModel(LinearModel, kw_only=True, stored_type="state-space"):
    """`x(t+1) = A x + B u + K e` and `y = C x + D u + e`, in deviations from `u0` and `y0`.

    If `dt` is 0, the left side is dx/dt and there is no K. `estimated` says where `parameters` lie
    among the entries of A, B, C, D and K, end to end; None means all. `singular_values` are the
    canonical correlations between past and future that the subspace method found.
    """

    A: Array
    B: Array
    C: Array
    D: Array
    K: Array | None = None
    estimated: Indices | None = stored_as("parameter_positions", default=None)
    singular_values: Array | None = None

    @classmethod
    def from_scaled(
        cls, signature: Signature, scaled: Realization, **fields: Any
    ) -> "StateSpaceModel":
        """Build the model from a realization between scaled signals."""
        plant = scaled.rescaled(1 / signature.u_scale.spread, signature.y_scale.spread)
        return cls(
            signature=signature, A=plant.A, B=plant.B, C=plant.C, D=plant.D, K=plant.K, **fields
        )

    @classmethod
    def from_affine(
        cls, signature: Signature, scaled: Realization, **fields: Any
    ) -> "StateSpaceModel":
        """Do the same for a realization whose last input is 1, which sets the operating point."""
        nx = len(scaled.A)
        # The combinations of the equations at rest in which no state is left.
        stateless = np.linalg.svd(np.vstack([scaled.A - np.eye(nx), scaled.C]))[0][:, nx:].T
        drive = stateless @ np.vstack([scaled.B, scaled.D])
        signature = at_equilibrium(signature, stateless[:, nx:], drive[:, :-1], drive[:, -1])
        plant = replace(scaled, B=scaled.B[:, :-1], D=scaled.D[:, :-1])
        return cls.from_scaled(signature, plant, **fields)

    def with_scaled_covariance(self, covariance: Array, free: Mask, weights: Array) -> Self:
        """Return the model with the covariance of the `free` entries of `[A B 1 K; C D 1 0]`.

        Those act between scaled inputs, and scaled outputs that are multiplied by `weights`.
        """
        (nx, nu), ny = self.B.shape, len(self.C)
        numbers = np.full((nx + ny, nx + nu + 1 + ny), -1)
        numbers[:, : free.shape[1]][free] = np.arange(free.sum())
        on_outputs = self.signature.y_scale.spread / weights
        on_columns = np.concatenate([np.ones(nx), self.signature.u_scale.spread, [1], on_outputs])
        units = np.divide.outer(np.append(np.ones(nx), on_outputs), on_columns)
        top, bottom, states, inputs = slice(nx), slice(nx, None), slice(nx), slice(nx, nx + nu)
        blocks = [(top, states), (top, inputs), (bottom, states), (bottom, inputs)]
        blocks += [(top, slice(nx + nu + 1, None))]
        where = np.flatnonzero(flattened(numbers[block] for block in blocks) >= 0)
        source, factors = (flattened(t[block] for block in blocks)[where] for t in (numbers, units))
        physical = covariance[np.ix_(source, source)] * np.outer(factors, factors)  # type: ignore[arg-type]
        return replace(self, estimated=where, covariance=physical)

    @property
    def name(self) -> str:
        return f"State space, order {len(self.A)}"

    @property
    def parameters(self) -> Array:
        """The estimated entries of A, B, C, D and K in turn, row by row."""
        return flattened(self._matrices.values())[self._where]

    def _fields_for(self, parameters: Array) -> dict[str, Any]:
        values = flattened(self._matrices.values())
        values[self._where] = parameters
        return {**self._shaped(values), "singular_values": None}

    def plot_singular_values(self) -> "Figure":
        """Plot the subspace method's singular values; those that the model keeps stand out."""
        from sysid_nn.plots.diagnostics import plot_singular_values

        if self.singular_values is None:
            raise SettingError("This model has no singular values. Fit one with n4sid or ssest.")
        return plot_singular_values(self.singular_values, len(self.A))

    @property
    def _matrices(self) -> dict[str, Array]:
        return {letter: getattr(self, letter) for letter in "ABCD" + "K" * (self.K is not None)}

    @property
    def _where(self) -> Indices | slice:
        return slice(None) if self.estimated is None else self.estimated

    def _shaped(self, values: Array) -> dict[str, Array]:
        parts = shaped_like(list(self._matrices.values()), values)
        return dict(zip(self._matrices, parts, strict=True))

    def _scaled(self, gain: Array | None) -> Realization:
        plant = Realization(self.A, self.B, self.C, self.D, gain)
        return plant.rescaled(self.signature.u_scale.spread, 1 / self.signature.y_scale.spread)

    def _continuous(self) -> tuple[Realization, Array]:
        return self._scaled(None), np.zeros(self.D.shape)

    def _realize(self, dt: float, predictor: bool) -> Realization:
        plant = self._scaled(self.K if predictor else None)
        return plant if self.dt else sampled(plant, dt)

    def _describe(self) -> list[str]:
        left, noise = "x(t+1)" if self.dt else "dx/dt", "" if self.K is None else " + K e"
        lines = [f"{left} = A x + B u{noise},  y = C x + D u + e"]
        errors = np.zeros(len(flattened(self._matrices.values())))
        errors[self._where] = 0.0 if self.covariance is None else self.standard_errors
        digits = safe_digits(self.A, np.linalg.eigvals) if self.dt and len(self.A) else 6
        for letter, spread in self._shaped(errors).items():
            lines += _rows(letter, self._matrices[letter], spread, digits if letter == "A" else 6)
        return lines + self._describe_operating_point()


def _rows(letter: str, matrix: Array, errors: Array, digits: int) -> list[str]:
    if not matrix.size:
        return []
    cells = [
        [f"{v:.{digits}g}" + (f" (±{e:.2g})" if e else "") for v, e in zip(*row, strict=True)]
        for row in zip(matrix + 0.0, errors, strict=True)
    ]
    width = max(len(cell) for row in cells for cell in row)
    return [
        f"{'   ' if k else letter + ' ='} [{'  '.join(cell.rjust(width) for cell in row)}]"
        for k, row in enumerate(cells)
    ]
