"""The search that every marginal likelihood is given to."""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from sysid_nn.base.arrays import Array

# Gives a score and its gradient, or raises LinAlgError where it cannot.
type Objective = Callable[[Array], tuple[float, Array]]


class Peak(NamedTuple):
    """The best point that a search saw. Its score is -inf if none could be evaluated."""

    x: Array
    score: float
    iterations: int


@np.errstate(all="ignore")
def maximise(
    objective: Objective,
    start: Array,
    bounds: Array,
    tolerance: float = 1e-6,
    max_iterations: int = 200,
) -> Peak:
    """Climb by L-BFGS-B within rows of (low, high), until a step gains less than `tolerance`."""
    from scipy.optimize import minimize

    def attempt(x: Array) -> tuple[float, Array]:
        with suppress(np.linalg.LinAlgError):
            score, gradient = objective(x)
            if np.isfinite(score) and np.isfinite(gradient).all():
                return score, gradient
        return -np.inf, np.zeros(len(x))

    start = np.clip(start, *bounds.T)
    first = attempt(start)
    best = Peak(start, first[0], 0)
    if not len(start) or first[0] == -np.inf or not max_iterations:
        return best
    # The first step is the gradient itself, and must not leap onto a distant plateau.
    unit = max(float(np.linalg.norm(first[1])), 1.0)

    def cost(x: Array) -> tuple[float, Array]:
        nonlocal best
        score, gradient = first if (x == start).all() else attempt(x)
        if score > best.score:
            best = Peak(x.copy(), score, 0)
        # A finite cost above the start's makes the line search step back from a failure.
        return (1.0 if score == -np.inf else (first[0] - score) / unit), -gradient / unit

    options = {"ftol": tolerance / unit, "gtol": tolerance / unit, "maxiter": max_iterations}
    options |= {"maxcor": 30, "maxls": 8}
    found = minimize(cost, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
    return best._replace(iterations=int(found.nit))
