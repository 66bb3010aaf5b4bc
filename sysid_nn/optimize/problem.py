"""What the optimiser asks of a problem: the cost at a point and, on demand, its local model."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Generic, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np
from scipy.linalg import lapack

from sysid_nn.base.arrays import Array, triangle


class Quadratic(Protocol):
    """The Gauss-Newton model of a cost: `gradient'd + d'(J'J)d / 2` for a step d."""

    @property
    def gradient(self) -> Array:
        """J'r."""

    @property
    def diagonal(self) -> Array:
        """The diagonal of J'J."""

    def step(self, damping: Array) -> Array:
        """Solve `(J'J + diag(damping)) d = -gradient`; NaN if that is singular."""

    def curvature(self, step: Array) -> float:
        """Return `step'(J'J)step`."""


Local = TypeVar("Local", bound=Quadratic, covariant=True)


class Point(NamedTuple, Generic[Local]):
    """Half the sum of squares at a point. `quadratic` is called only if the point is accepted."""

    cost: float
    quadratic: Callable[[], Local]


Problem: TypeAlias = Callable[[Array], Point[Local]]


@dataclass(frozen=True)
class NormalEquations:
    """J'J for p shared unknowns followed by k unknowns for each of s independent runs.

    Each run's unknowns are eliminated first, so that the work grows linearly with s.
    """

    shared: Array  # (p, p)
    cross: Array  # (s, k, p)
    own: Array  # (s, k, k)
    gradient: Array

    @classmethod
    def dense(cls, hessian: Array, gradient: Array) -> "NormalEquations":
        """Return equations with shared unknowns only."""
        return cls(hessian, np.zeros((0, 0, len(gradient))), np.zeros((0, 0, 0)), gradient)

    @cached_property
    def diagonal(self) -> Array:
        return np.concatenate([self.shared.diagonal(), self.own.diagonal(0, 1, 2).ravel()])

    def plus_diagonal(self, diagonal: Array) -> "NormalEquations":
        """Return the equations with `diagonal` added to J'J."""
        on_shared, on_own = self._split(diagonal)
        shared, own = self.shared.copy(), self.own.copy()
        np.einsum("ii->i", shared)[:] += on_shared
        np.einsum("sii->si", own)[:] += on_own
        return NormalEquations(shared, self.cross, own, self.gradient)

    def marginal(self) -> Array:
        """Return J'J of the shared unknowns when each run's own are free to follow them."""
        followed = np.linalg.pinv(self.own, hermitian=True) @ self.cross
        return self.shared - self._stacked(self.cross).T @ self._stacked(followed)

    def step(self, damping: Array) -> Array:
        damped = self.plus_diagonal(damping)
        pull, own_pull = self._split(-self.gradient)
        if not own_pull.size:
            return _solve_definite(damped.shared, pull)
        try:
            both = np.linalg.solve(damped.own, np.concatenate([self.cross, own_pull[..., None]], 2))
        except np.linalg.LinAlgError:
            return np.full_like(self.gradient, np.nan)
        both = both.reshape(own_pull.size, -1)
        removed = self._stacked(self.cross).T @ both
        shared = _solve_definite(damped.shared - removed[:, :-1], pull - removed[:, -1])
        return np.concatenate([shared, both[:, -1] - both[:, :-1] @ shared])

    def curvature(self, step: Array) -> float:
        shared, own = self._split(step)
        through_own = 2 * (self.cross @ shared) + (self.own @ own[..., None])[..., 0]
        return float(shared @ self.shared @ shared + np.vdot(own, through_own))

    def _split(self, vector: Array) -> tuple[Array, Array]:
        return vector[: len(self.shared)], vector[len(self.shared) :].reshape(self.own.shape[:2])

    def _stacked(self, blocks: Array) -> Array:
        return blocks.reshape(blocks.shape[0] * blocks.shape[1], len(self.shared))


def _solve_definite(matrix: Array, right: Array) -> Array:
    if not right.size:
        return right
    _, solution, failed = lapack.dposv(matrix.T, right, lower=True, overwrite_a=True)
    return np.full_like(right, np.nan) if failed else np.asarray(solution, dtype=float)


class Triangular:
    """The same model from a QR factorisation of J, which does not square its condition number."""

    def __init__(self, jacobian: Array, residual: Array) -> None:
        factor = triangle(np.column_stack([jacobian, residual]))
        self._factor, self._residual = factor[:, :-1], factor[:, -1]
        self.gradient: Array = self._factor.T @ self._residual
        self.diagonal: Array = np.square(self._factor).sum(axis=0)

    def step(self, damping: Array) -> Array:
        norms = np.sqrt(self.diagonal + damping)
        norms[norms == 0] = 1.0
        stacked = np.vstack([self._factor, np.diag(np.sqrt(damping))]) / norms
        right = np.concatenate([-self._residual, np.zeros(len(damping))])
        return np.asarray(np.linalg.lstsq(stacked, right, rcond=1e-15)[0] / norms, dtype=float)

    def curvature(self, step: Array) -> float:
        return float(np.square(self._factor @ step).sum())


def penalised(
    problem: Problem[NormalEquations], strength: Array, anchor: Array
) -> Problem[NormalEquations]:
    """Add `sum(strength (x - anchor)²) / 2` to a problem's cost."""

    def at(x: Array) -> Point[NormalEquations]:
        point, pull = problem(x), strength * (x - anchor)

        def quadratic() -> NormalEquations:
            normal = point.quadratic().plus_diagonal(strength)
            return replace(normal, gradient=normal.gradient + pull)

        return Point(point.cost + 0.5 * float(pull @ (x - anchor)), quadratic)

    return at
