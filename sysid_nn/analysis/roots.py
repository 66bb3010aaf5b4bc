"""The poles and zeros from each input to each output, and their uncertainty."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from scipy.linalg import eig, matrix_balance

from sysid_nn.analysis.transfer import variations
from sysid_nn.analysis.views import View
from sysid_nn.base.arrays import Array, Indices
from sysid_nn.base.statistics import risk_of
from sysid_nn.linear.model import LinearModel, plant_of
from sysid_nn.linear.realization import table_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from sysid_nn.plots.responses import Layout

_MOST_LISTED = 6


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PoleZeroMap(View):
    """`poles[i, j]` and `zeros[i, j]` are those from input j to output i, in z or else in s.

    Their covariances are (n, 2, 2), of the real and imaginary part, or None if not known.
    """

    poles: dict[tuple[int, int], Any]
    zeros: dict[tuple[int, int], Any]
    pole_covariance: dict[tuple[int, int], Array] | None
    zero_covariance: dict[tuple[int, int], Array] | None
    discrete: bool

    def _facts(self, i: int, j: int) -> dict[str, Any]:
        return {"poles": _listed(self.poles[i, j]), "zeros": _listed(self.zeros[i, j])}

    @classmethod
    def _draw(cls, views: Mapping[str, Self], layout: "Layout", confidence: float) -> "Figure":
        from sysid_nn.plots.responses import Marks, plot_roots

        marks = [
            Marks(v.poles, v.zeros, v.pole_covariance, v.zero_covariance) for v in views.values()
        ]
        discrete = any(view.discrete for view in views.values())
        return plot_roots(marks, layout, -2 * np.log(risk_of(confidence)), discrete)


class _Roots(NamedTuple):
    """Eigenvalues of part of [A B; C D]; a change dP moves each by `left' dP right`."""

    values: Any
    left: Any
    right: Any


def poles_and_zeros(model: LinearModel) -> dict[str, Any]:
    """Return the fields of a `PoleZeroMap`."""
    matrix, ny, nu = _system_matrix(model), len(model.outputs), len(model.inputs)
    nx, paths, found = len(matrix) - ny, list(np.ndindex(ny, nu)), []
    for i, j in paths:
        states = _on_path(matrix[:nx, :nx], matrix[:nx, nx + j], matrix[nx + i, :nx])
        rows, columns = np.append(states, nx + i), np.append(states, nx + j)
        n_zeros = len(states) - _relative_degree(matrix[np.ix_(rows, columns)])
        found.append(_roots(matrix, states, states, len(states), len(states)))
        found.append(_roots(matrix, rows, columns, len(states), n_zeros))
    values = [roots.values for roots in found]
    fields: dict[str, Any] = {"pole_covariance": None, "zero_covariance": None}
    if model.covariance is not None:
        spreads = np.split(_covariance(model, matrix, found), np.cumsum([*map(len, values)])[:-1])
        fields["pole_covariance"] = dict(zip(paths, spreads[::2], strict=True))
        fields["zero_covariance"] = dict(zip(paths, spreads[1::2], strict=True))
    fields["poles"] = dict(zip(paths, values[::2], strict=True))
    return fields | {"zeros": dict(zip(paths, values[1::2], strict=True))}


def _system_matrix(model: LinearModel) -> Array:
    return table_of(plant_of(model)[0])


def _on_path(a: Array, b: Array, c: Array) -> Indices:
    """Return the states that are wired to both ends. A chance cancellation stays on show."""

    def reached(links: Any, found: Any) -> Any:
        newest = found
        while newest.any():
            newest = links[:, newest].any(axis=1) & ~found
            found = found | newest
        return found

    return np.flatnonzero(reached(a != 0, b != 0) & reached(a.T != 0, c != 0))


def _relative_degree(matrix: Array) -> int:
    """Return the position of the first of D, CB, CAB.. that is more than rounding."""
    a, state, c = matrix[:-1, :-1], matrix[:-1, -1], matrix[-1, :-1]
    if matrix[-1, -1]:
        return 0
    for degree in range(1, len(a)):
        if abs(c @ state) > 1e-12 * (np.abs(c) @ np.abs(state)):
            return degree
        state = a @ state / (np.abs(state).max() or 1.0)
    return len(a)


def _roots(matrix: Array, rows: Indices, columns: Indices, n_states: int, count: int) -> _Roots:
    """Return the `count` least z at which `part - z E` is singular; E is 1 on the states."""
    left, right = (np.zeros((size, count), complex) for size in matrix.shape)
    if not count:
        return _Roots(np.zeros(0, complex), left, right)
    part = matrix[np.ix_(rows, columns)]
    if len(rows) > n_states:  # The channel's units must not set the rounding of the rest.
        gain = np.abs(part[-1]).max() * np.abs(part[:, -1]).max() / (np.abs(part[-1, -1]) or 1.0)
        weight = 1.0 if part[-1, -1] else max(np.abs(part[:-1, :-1]).max(), 1e-100) ** 2
        part[-1] *= (factor := weight / gain)
    part, (scale, _) = matrix_balance(part, permute=False, separate=True)
    on_states = np.arange(len(rows)) < n_states
    values, w, v = eig(part, None if on_states.all() else np.diag(1.0 * on_states), left=True)
    kept = np.argsort(np.abs(values))[:count][::-1]
    w, v = w[:, kept].conj() / scale[:, None], v[:, kept] * scale[:, None]
    if len(rows) > n_states:
        w[-1] *= factor
    # Roots at the origin are there by structure: they are delays or integrators.
    moves = values[kept] != 0
    left[rows], right[columns] = np.where(moves, w / (w * v)[:n_states].sum(axis=0), 0.0), v
    return _Roots(values[kept], left, right)


def _covariance(model: LinearModel, nominal: Array, found: list[_Roots]) -> Array:
    left, right = np.hstack([r.left for r in found]), np.hstack([r.right for r in found])

    def entries(other: LinearModel) -> Array:
        matrix = _system_matrix(other)
        return (matrix if matrix.shape == nominal.shape else nominal + np.nan).ravel()

    covariance = np.zeros((left.shape[1], 2, 2))
    for change in variations(model, entries):
        change = change.reshape(nominal.shape)
        rows, columns = change.any(axis=1), change.any(axis=0)
        moves = (left[rows] * (change[np.ix_(rows, columns)] @ right[columns])).sum(axis=0)
        parts = np.column_stack([moves.real, moves.imag])
        covariance += parts[:, :, None] * parts[:, None, :]
    return covariance


def _listed(roots: Any) -> str:
    at_origin = int(np.sum(roots == 0))
    shown = [
        f"{root.real:.4g} ± {root.imag:.4g}j" if root.imag else f"{root.real:.4g}"
        for root in roots[(roots.imag >= 0) & (roots != 0)]
    ]
    shown = shown if len(shown) <= _MOST_LISTED else [f"{len(roots) - at_origin} in all"]
    return ", ".join(shown + [f"{at_origin} at 0"] * bool(at_origin)) or "none"
