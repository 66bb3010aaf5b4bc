"""The linear state-space model."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from sysid_nn.base.arrays import Array, Indices
from sysid_nn.base.immutable import stored_as
from sysid_nn.core.structure import Parameters, carried_over
from sysid_nn.data.experiments import Signature
from sysid_nn.errors import SettingError
from sysid_nn.linear.model import LinearModel, at_equilibrium, safe_digits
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
    ) -> StateSpaceModel:
        """Build the model from a realization between scaled signals."""
        plant = scaled.rescaled(1 / signature.u_scale.spread, signature.y_scale.spread)
        return cls(
            signature=signature, A=plant.A, B=plant.B, C=plant.C, D=plant.D, K=plant.K, **fields
        )

    @classmethod
    def from_affine(
        cls, signature: Signature, scaled: Realization, **fields: Any
    ) -> StateSpaceModel:
        """Do the same for a realization whose last input is 1, which sets the operating point."""
        nx = len(scaled.A)
        # The combinations of the equations at rest in which no state is left.
        stateless = np.linalg.svd(np.vstack([scaled.A - np.eye(nx), scaled.C]))[0][:, nx:].T
        drive = stateless @ np.vstack([scaled.B, scaled.D])
        signature = at_equilibrium(signature, stateless[:, nx:], drive[:, :-1], drive[:, -1])
        return cls.from_scaled(signature, _without_constant(scaled), **fields)

    def with_covariance(self, covariance: Array, scaled_at: Callable[[Array], Realization]) -> Self:
        """Return the model with the covariance of a fit's unknowns.

        `scaled_at(unknowns)` is a realization as `from_affine` takes it.
        """

        def arrays_at(unknowns: Array) -> Mapping[str, Array]:
            plant = _without_constant(scaled_at(unknowns))
            return self.from_scaled(self.signature, plant)._parameters.arrays

        positions, physical = carried_over(covariance, arrays_at)
        return replace(self, estimated=positions, covariance=physical)

    @property
    def name(self) -> str:
        return f"State space, order {len(self.A)}"

    @property
    def _parameters(self) -> Parameters:
        matrices = {letter: getattr(self, letter) for letter in "ABCD" + "K" * (self.K is not None)}
        return Parameters(matrices, slice(None) if self.estimated is None else self.estimated)

    def _fields_for(self, parameters: Array) -> dict[str, Any]:
        return super()._fields_for(parameters) | {"singular_values": None}

    def plot_singular_values(self) -> Figure:
        """Plot the subspace method's singular values; those that the model keeps stand out."""
        from sysid_nn.plots.diagnostics import plot_singular_values

        if self.singular_values is None:
            raise SettingError("This model has no singular values. Fit one with n4sid or ssest.")
        return plot_singular_values(self.singular_values, len(self.A))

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
        digits = safe_digits(self.A, np.linalg.eigvals) if self.dt and len(self.A) else 6
        for letter, spread in self._errors.items():
            lines += _rows(letter, getattr(self, letter), spread, digits if letter == "A" else 6)
        return lines + self._describe_operating_point()


def _without_constant(affine: Realization) -> Realization:
    return replace(affine, B=affine.B[:, :-1], D=affine.D[:, :-1])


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
