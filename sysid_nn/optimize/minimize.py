"""The one optimiser, Levenberg-Marquardt, and what it asks of a problem.

Gauss-Newton and gradient descent are its limits. A problem gives the cost at a point and, on
demand, its local model.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import (
    TYPE_CHECKING,
    Literal,
    NamedTuple,
    Protocol,
    get_args,
)

import numpy as np
from scipy.linalg import lapack

from sysid_nn.base.arrays import Array, triangle
from sysid_nn.errors import SettingError, one_of

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

type Method = Literal["lm", "gn", "gd"]
type DampingRule = Literal["smooth", "textbook"]
CONVERGED = "converged: the cost no longer falls"
STATIONARY = "converged: no step lowers the cost"
EXACT = "converged: the fit is exact"
OUT_OF_ITERATIONS = "reached the iteration limit"
NOT_FINITE = "stopped: the cost or its derivatives are not finite"
_SPELLED_OUT = {"lm": "Levenberg-Marquardt", "gn": "Gauss-Newton", "gd": "gradient descent"}
_MOST_REJECTIONS = 60
_TINY = np.finfo(float).tiny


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


class Point[Local: Quadratic](NamedTuple):
    """Half the sum of squares at a point. `quadratic` is called only if the point is accepted."""

    cost: float
    quadratic: Callable[[], Local]


type Problem[Local: Quadratic] = Callable[[Array], Point[Local]]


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
    def dense(cls, hessian: Array, gradient: Array) -> NormalEquations:
        """Return equations with shared unknowns only."""
        return cls(hessian, np.zeros((0, 0, len(gradient))), np.zeros((0, 0, 0)), gradient)

    @cached_property
    def diagonal(self) -> Array:
        return np.concatenate([self.shared.diagonal(), self.own.diagonal(0, 1, 2).ravel()])

    def plus_diagonal(self, diagonal: Array) -> NormalEquations:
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


class Iteration(NamedTuple):
    """One accepted step. The gain ratio is the actual over the predicted fall in cost."""

    cost: float
    damping: float
    gain_ratio: float


@dataclass(frozen=True, eq=False)
class Solution:
    """Where the optimiser ended (`x`), half the sum of squares there (`cost`), and why (`stop`)."""

    x: Array
    cost: float
    stop: str
    steps: tuple[Iteration, ...]

    @property
    def iterations(self) -> int:
        """The number of accepted steps."""
        return len(self.steps) - 1

    @property
    def converged(self) -> bool:
        """Whether it ended at a minimum."""
        return self.stop in (CONVERGED, STATIONARY, EXACT)

    @property
    def history(self) -> pd.DataFrame:
        """Cost, damping and gain ratio at the start and after each accepted step."""
        import pandas as pd

        return pd.DataFrame(self.steps).rename_axis("iteration")

    def plot(self) -> Figure:
        """Plot the history."""
        from sysid_nn.plots.diagnostics import plot_iterations

        return plot_iterations(*np.array(self.steps).T)

    def __repr__(self) -> str:
        return f"Solution(x={self.x}, cost={self.cost:.6g}, {self.iterations} steps, {self.stop})"


def method_name(method: Method) -> str:
    """Return a method's full name, or refuse an unknown one."""
    one_of("method", method, get_args(Method.__value__))
    return _SPELLED_OUT[method]


class _Damping:
    """The damping factor, and how the gain ratio moves it.

    "smooth" is Nielsen's rule. Gauss-Newton and gradient descent read the factor as one over
    the step length.
    """

    def __init__(self, method: Method, rule: DampingRule, value: float) -> None:
        self.value = value if method == "lm" else 1.0
        self._least = 1e-30 if method == "lm" else 1.0
        self._textbook = rule == "textbook" or method != "lm"
        self._growth = 2.0

    def rejected(self) -> None:
        self.value *= self._growth
        self._growth *= 1.0 if self._textbook else 2.0

    def accepted(self, gain_ratio: float) -> None:
        if self._textbook:
            self.value *= 0.5 if gain_ratio > 0.75 else 2.0 if gain_ratio < 0.25 else 1.0
        else:
            self.value *= max(1 / 3, 1 - (2 * min(gain_ratio, 1.0) - 1) ** 3)
        self.value, self._growth = max(self.value, self._least), 2.0


def _step(method: Method, local: Quadratic, damping: float, metric: Array, held: Array) -> Array:
    """Return a trial step; `held` is 1 for the unknowns that press against a bound."""
    if method == "gd":
        downhill = local.gradient * (held - 1)
        return downhill * (downhill @ downhill) / (damping * local.curvature(downhill))
    pinned = 1e30 * held * (local.diagonal + metric)
    if method == "gn":
        return local.step(1e-14 * (local.diagonal + 1e-6 * metric) + pinned) / damping
    return local.step(damping * metric + pinned)


@np.errstate(all="ignore")
def minimize[Local: Quadratic](
    problem: Problem[Local],
    x0: Array,
    *,
    method: Method = "lm",
    rule: DampingRule = "smooth",
    max_iterations: int = 100,
    tolerance: float = 1e-9,
    patience: int = 1,
    damping: float = 1e-3,
    scale: Array | None = None,
    bounds: tuple[Array, Array] | None = None,
    floor: float = 0.0,
    watch: Callable[[Array], str | None] | None = None,
) -> Solution:
    """Lower a problem's cost from `x0`. A step that raises it, or is not finite, is rejected.

    Converged means that the last `patience` steps lowered the cost by under `tolerance` of itself
    each, on average, or that the cost is down to `floor`. Damping acts on `(step / scale)²`;
    without a `scale`, on each unknown by the largest effect that it has had (Marquardt's
    scaling). `watch` sees each accepted point, and ends the search by returning a reason.
    """
    method_name(method)
    one_of("rule", rule, get_args(DampingRule.__value__))
    if bounds is not None and np.any(bounds[0] > bounds[1]):
        raise SettingError("A lower bound is above its upper bound. Give bounds as (lower, upper).")
    x = x0 if bounds is None else np.clip(x0, *bounds)
    point = problem(x)
    factor = _Damping(method, rule, damping)
    steps = [Iteration(point.cost, factor.value, np.nan)]
    largest, held = np.zeros(len(x)), np.zeros(len(x))

    def ended(reason: str) -> Solution:
        return Solution(x, point.cost, reason, tuple(steps))

    if not np.isfinite(point.cost):
        return ended(NOT_FINITE)
    while point.cost > floor:
        if len(steps) > max_iterations:
            return ended(OUT_OF_ITERATIONS)
        local = point.quadratic()
        if not np.isfinite(local.diagonal.sum() + local.gradient.sum()):
            return ended(NOT_FINITE)
        if scale is None:
            largest = np.maximum(largest, local.diagonal)
            metric = np.where(largest > 0, largest, 1.0)
        else:
            if len(steps) == 1:
                largest[:] = np.max(local.diagonal * scale**2, initial=_TINY)
            metric = largest / scale**2
        if bounds is not None:
            held = 1.0 * np.where(local.gradient > 0, x <= bounds[0], x >= bounds[1])
        for _ in range(_MOST_REJECTIONS):
            step = _step(method, local, factor.value, metric, held)
            trial = x + step if bounds is None else np.clip(x + step, *bounds)
            predicted = -local.gradient @ (trial - x) - 0.5 * local.curvature(trial - x)
            if 0 <= predicted <= 1e-16 * point.cost:
                return ended(STATIONARY)
            if predicted > 0 and (candidate := problem(trial)).cost < point.cost:
                break
            factor.rejected()
        else:
            return ended(STATIONARY)
        gain_ratio = float((point.cost - candidate.cost) / predicted)
        x, point = trial, candidate
        steps.append(Iteration(point.cost, factor.value, gain_ratio))
        factor.accepted(gain_ratio)
        if watch is not None and (reason := watch(x)):
            return ended(reason)
        fall = steps[-1 - patience].cost - point.cost if len(steps) > patience else np.inf
        # A gain ratio near 1 with a small fall only means that the damping is still too high.
        if fall < patience * tolerance * point.cost and not _held_back(local, steps, metric, step):
            return ended(CONVERGED)
    return ended(EXACT)


def _held_back(local: Quadratic, steps: list[Iteration], metric: Array, step: Array) -> bool:
    """Return whether damping, not the cost's own curvature, kept a well-predicted step short."""
    last = steps[-1]
    damped = last.damping * float(metric @ step**2)
    return last.gain_ratio > 0.9 and damped > local.curvature(step)
