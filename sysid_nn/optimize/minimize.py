"""The one optimiser: Levenberg-Marquardt, with Gauss-Newton and gradient descent as its limits."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias, get_args

import numpy as np

from sysid_nn.base.arrays import Array
from sysid_nn.errors import SettingError, one_of
from sysid_nn.optimize.problem import Problem, Quadratic

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

Method: TypeAlias = Literal["lm", "gn", "gd"]
DampingRule: TypeAlias = Literal["smooth", "textbook"]

CONVERGED = "converged: the cost no longer falls"
STATIONARY = "converged: no step lowers the cost"
EXACT = "converged: the fit is exact"
OUT_OF_ITERATIONS = "reached the iteration limit"
NOT_FINITE = "stopped: the cost or its derivatives are not finite"

_SPELLED_OUT = {"lm": "Levenberg-Marquardt", "gn": "Gauss-Newton", "gd": "gradient descent"}
_MOST_REJECTIONS = 60
_TINY = np.finfo(float).tiny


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
    def history(self) -> "pd.DataFrame":
        """Cost, damping and gain ratio at the start and after each accepted step."""
        import pandas as pd

        return pd.DataFrame(self.steps).rename_axis("iteration")

    def plot(self) -> "Figure":
        """Plot the history."""
        from sysid_nn.plots.diagnostics import plot_iterations

        return plot_iterations(*np.array(self.steps).T)

    def __repr__(self) -> str:
        return f"Solution(x={self.x}, cost={self.cost:.6g}, {self.iterations} steps, {self.stop})"


def method_name(method: Method) -> str:
    """Return a method's full name, or refuse an unknown one."""
    one_of("method", method, get_args(Method))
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
def minimize(
    problem: Problem[Quadratic],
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
    one_of("rule", rule, get_args(DampingRule))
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
