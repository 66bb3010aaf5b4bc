"""One run of training, in rounds; between them the penalty follows the Bayesian evidence."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Literal

import numpy as np

from sysid_nn.base.arrays import Array
from sysid_nn.fit.disturbed import Disturbed
from sysid_nn.fit.error import OutputError
from sysid_nn.metrics import correlation_time
from sysid_nn.optimize.minimize import (
    EXACT,
    NOT_FINITE,
    OUT_OF_ITERATIONS,
    Method,
    NormalEquations,
    Point,
    minimize,
    penalised,
)

_OVERFITTING = "stopped early: the held-out error no longer falls"
_ROUND = 6
_LARGEST_CHANGE = 3.0
_PENALTY_RANGE = (1e-12, 1e8)


@dataclass(frozen=True)
class Prior:
    """The cost `penalty * sum(stiffness (parameters - anchor)²) / 2`."""

    stiffness: Array
    anchor: Array

    def size(self, parameters: Array) -> float:
        """Return the sum in that cost."""
        return float(self.stiffness @ np.square(parameters - self.anchor))


@dataclass
class Descent:
    """Training that can be paused, compared with a rival, and resumed.

    The penalty `follows` the "evidence", stays in proportion to the "error", or follows "nothing".
    Errors are `serial` if neighbours in time, and so correlated. `test` holds other targets, whose
    error is recorded in `curve`; with `patience`, training ends where that was least.
    """

    problem: OutputError[Any]
    prior: Prior
    x: Array
    penalty: float
    follows: Literal["evidence", "error", "nothing"]
    serial: bool
    method: Method = "lm"
    test: Callable[[Array], float] | None = None
    patience: int | None = None
    on_step: Callable[[], object] = lambda: None
    curve: list[tuple[float, float]] = field(default_factory=list)
    stop: str = OUT_OF_ITERATIONS
    damping: float = 1e-3
    determined: float = 0.0
    _latest: tuple[Array, Point[NormalEquations]] | None = field(default=None, repr=False)
    _best: tuple[int, Array] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not self.curve:
            self._record(self.x)

    @property
    def iterations(self) -> int:
        """The accepted steps so far."""
        return len(self.curve) - 1

    @property
    def parameters(self) -> Array:
        """The parameters reached."""
        return self.problem.parameters(self.x)

    @property
    def cost(self) -> float:
        """Half the summed squared error reached, without the penalty; infinite if it diverged."""
        return float(np.nan_to_num(self._at(self.x).cost, nan=np.inf, posinf=np.inf))

    def branch(self, **changes: Any) -> Descent:
        """Return a descent that goes on from here with these changes, and leaves this one be."""
        fresh: dict[str, Any] = {
            "curve": list(self.curve),
            "damping": 1e-3,
            "_latest": None,
            "_best": None,
        }
        return replace(self, **(fresh | changes))

    def advance(self, up_to: int, tolerance: float) -> None:
        """Train until it converges, or has taken `up_to` iterations in all."""
        self.stop, idle = OUT_OF_ITERATIONS, 0
        padding = (0, len(self.x) - len(self.prior.anchor))
        stiffness, anchor = (
            np.pad(self.prior.stiffness, padding),
            np.pad(self.prior.anchor, padding),
        )
        is_settled = self.follows == "nothing" and not isinstance(self.problem, Disturbed)
        while (left := up_to - self.iterations) > 0:
            before = self.cost
            found = minimize(
                penalised(self._at, self.penalty * stiffness, anchor),
                self.x,
                method=self.method,
                max_iterations=left if is_settled else min(left, _ROUND),
                tolerance=tolerance,
                patience=_ROUND,
                damping=self.damping,
                scale=np.ones(len(self.x)),
                floor=1e-22 * self.problem.n_counted,
                watch=self._record,
            )
            self.x, self.damping = found.x, min(found.steps[-1].damping, 1.0)
            idle = idle + 1 if not found.iterations else 0
            ended = found.stop in (EXACT, NOT_FINITE, _OVERFITTING) or idle > 2
            if ended or (self._adapt(before, found.converged) and found.converged):
                self.stop = found.stop
                break
            if (retuned := self.problem.retuned(self.x)) is not self.problem:
                self.problem, self._latest = retuned, None
        if self.patience is not None and self._best is not None:
            self.x = self._best[1]

    def solve(self) -> None:
        """Go in one step to the minimum of a problem that is linear in its parameters."""
        self.x = self.problem.solved(self.x, self.penalty * self.prior.stiffness, self.prior.anchor)
        self._record(self.x)

    def _record(self, x: Array) -> str | None:
        self.on_step()
        train = np.sqrt(2 * self._at(x).cost / self.problem.n_counted)
        self.curve.append((train, np.nan if self.test is None else self.test(x)))
        if self._best is None or self.curve[-1][1] < self.curve[self._best[0]][1]:
            self._best = self.iterations, x
        waited = self.iterations - self._best[0]
        return _OVERFITTING if self.patience is not None and waited >= self.patience else None

    def _adapt(self, cost_before: float, converged: bool) -> bool:
        """Update the penalty after a round, and return whether it has settled."""
        if self.follows == "nothing":
            return True
        change = (
            self.cost / cost_before if self.follows == "error" else self._evidence() / self.penalty
        )
        change = np.clip(
            np.nan_to_num(change, nan=1.0),
            1 / _LARGEST_CHANGE ** (1 + 2 * converged),
            _LARGEST_CHANGE,
        )
        previous, self.penalty = (
            self.penalty,
            float(np.clip(self.penalty * change, *_PENALTY_RANGE)),
        )
        return bool(abs(np.log(self.penalty / previous)) < 0.2)

    def _at(self, x: Array) -> Point[NormalEquations]:
        """Evaluate the problem; a round ends, and the next begins, at the same point."""
        if self._latest is None or self._latest[0] is not x:
            point = self.problem(x)
            self._latest = x, Point(point.cost, cache(point.quadratic))
        return self._latest[1]

    def _evidence(self) -> float:
        """Return MacKay's penalty, `noise * determined / |weights|²`.

        `determined` counts the weights that the data fixes better than the prior does, and is kept.
        """
        point, stiffness = self._at(self.x), self.prior.stiffness
        hessian = point.quadratic().marginal()
        if not (np.isfinite(hessian).all() and stiffness.any()):
            return self.penalty
        strength = self.penalty * stiffness
        ridge = (
            1e-13 * hessian.diagonal().max() + 1e-30 + 1e-9 * hessian.diagonal() * (stiffness == 0)
        )
        variances = np.linalg.inv(hessian + np.diag(strength + ridge)).diagonal()
        determined = np.clip(1 - (strength + ridge) * variances, 0, 1)[stiffness > 0].sum()
        count, self.determined = self.problem.n_counted, determined
        noise = 2 * point.cost / max(count - determined - np.sum(stiffness == 0), 0.05 * count)
        if self.serial:
            noise *= correlation_time(self.problem.errors(self.x))
        return float(noise * determined / (self.prior.size(self.parameters) + 1e-300))
