"""Prediction-error fits whose predictor forgets its start.

A spare pole and zero can slide together to the unit circle. There the fitted initial state excites
them to trace one frequency of this record's noise, and on any other record the predictor rings for
ever. The exact likelihood charges for that with `-sum log(1 - p_i p_j)` over the predictor's poles.
Squared errors leave that term out, which is harmless until a pole is near the circle.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

import numpy as np

from sysid_nn.arrays import Array
from sysid_nn.engine.error import OutputError
from sysid_nn.engine.fading import memory
from sysid_nn.optimize.minimize import Solution, minimize
from sysid_nn.optimize.problem import NormalEquations, Point

# The term counts this many times, since the spare pair could choose among all frequencies.
_WEIGHT = 4.0


class Predicting(Protocol):
    """A structure that feeds measured outputs back."""

    def transition(self, parameters: Array) -> tuple[Array, Callable[[Array], Array]]:
        """Return the predictor's matrix F, and what turns a gradient in F into one in them."""


def forgetful(
    problem: OutputError, predictor: Predicting, found: Solution, starts: list[Array], limit: int
) -> Solution:
    """Return the fit that was `found`, or if its memory is long, one that is charged for that."""

    def radius(x: Array) -> float:
        matrix = predictor.transition(problem.parameters(x))[0]
        return float(np.abs(np.linalg.eigvals(matrix)).max(initial=0.0))

    if not 1e-20 < found.cost < np.inf or memory(problem, radius(found.x)) < 1:
        return found

    def charged(x: Array) -> Point[NormalEquations]:
        point = problem(x)
        if not np.isfinite(point.cost):
            return point
        matrix, pull_back = predictor.transition(problem.parameters(x))
        poles, rate = np.linalg.eigvals(matrix), _WEIGHT / problem.n_counted
        factor = np.exp(-rate * np.log(np.abs(1 - np.outer(poles, poles))).sum())

        def quadratic() -> NormalEquations:
            identity = np.eye(len(matrix))
            terms = [p * np.linalg.inv(identity - p * matrix) for p in poles]
            slopes, normal = pull_back(2 * np.sum(terms, axis=0).real.T), point.quadratic()
            gradient = normal.gradient.copy()
            gradient[: len(slopes)] += rate * point.cost * slopes
            shared = normal.shared + rate * point.cost * np.outer(slopes, slopes) / 2
            parts = shared, normal.cross, normal.own, gradient
            return NormalEquations(*(factor * part for part in parts))

        return Point(factor * point.cost, quadratic)

    points = [found.x, *map(problem.unknowns, starts)]
    fits = [minimize(charged, x, max_iterations=limit, tolerance=1e-6) for x in points]
    best = min(fits, key=lambda fit: np.nan_to_num(fit.cost, nan=np.inf))
    return replace(best, cost=problem(best.x).cost)
