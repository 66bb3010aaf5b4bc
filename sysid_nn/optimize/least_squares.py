"""`least_squares`: the optimiser, for a residual function of your own."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from sysid_nn.base.arrays import Array
from sysid_nn.errors import DataError, SettingError, plain_options, positive_number, whole_number
from sysid_nn.optimize.minimize import (
    DampingRule,
    Method,
    NormalEquations,
    Point,
    Problem,
    Quadratic,
    Solution,
    Triangular,
    minimize,
)

# Rows times columns squared, up to which QR is worth its tenfold cost.
_SMALL = 3e6


@plain_options
def least_squares(
    residual: Callable[[Array], Any],
    x0: Any,
    jacobian: Callable[[Array], Any] | None = None,
    method: Method = "lm",
    *,
    bounds: tuple[Any, Any] | None = None,
    rule: DampingRule = "smooth",
    max_iterations: int = 2000,
    tolerance: float = 1e-13,
) -> Solution:
    """Minimise `cost = sum(residual(x)²) / 2` from `x0`, within `bounds=(lower, upper)`.

    `method` is Levenberg-Marquardt ("lm"), Gauss-Newton ("gn") or gradient descent ("gd"); the
    last two halve a step until it lowers the cost. With `rule="textbook"`, LM halves its damping
    when the gain ratio is above 0.75 and doubles it below 0.25. Without a `jacobian`, which has a
    row for each residual, central differences are used. It stops when a step lowers the cost by
    less than `tolerance` of itself.

    >>> found = least_squares(lambda x: [10 * (x[1] - x[0] ** 2), 1 - x[0]], [-1.2, 1.0])
    >>> found.x.round(6)
    array([1., 1.])
    """
    start = np.array(x0, dtype=float, ndmin=1)
    if start.ndim != 1 or not start.size or not np.isfinite(start).all():
        raise SettingError("x0 must be a vector of finite numbers.")
    lower, upper = _limits(bounds, len(start))

    def errors(x: Array) -> Array:
        return np.array(residual(x.copy()), dtype=float).ravel()

    def slopes(x: Array, n_rows: int) -> Array:
        if jacobian is None:
            return _differences(errors, x, lower, upper)
        matrix = np.asarray(jacobian(x.copy()), dtype=float)
        if matrix.shape != (n_rows, len(x)) and (matrix.ndim > 1 or matrix.size != n_rows * len(x)):
            raise DataError(
                f"The Jacobian has shape {matrix.shape}. Give {(n_rows, len(x))}: a row for each "
                "residual and a column for each unknown."
            )
        return matrix.reshape(n_rows, len(x))

    def problem(x: Array) -> Point[Quadratic]:
        r = errors(x)

        def quadratic() -> Quadratic:
            matrix = slopes(x, len(r))
            if matrix.size * len(x) <= _SMALL:
                return Triangular(matrix, r)
            return NormalEquations.dense(matrix.T @ matrix, r @ matrix)

        return Point(0.5 * float(r @ r), quadratic)

    search = partial(
        minimize,
        problem,
        start,
        method=method,
        rule=rule,
        max_iterations=whole_number("max_iterations", max_iterations),
        tolerance=positive_number("tolerance", tolerance, or_zero=True),
        damping=1.0,
        bounds=None if bounds is None else (lower, upper),
    )
    found = search()
    if not np.isfinite(found.cost):
        raise DataError("The residual is not finite at x0. Start where it can be evaluated.")
    if method == "lm" and found.cost > 0 and _is_doubtful(found, problem):
        # Marquardt's scaling lets an unknown that has little effect run off onto a plateau, or
        # creep along a valley. Steps in proportion to the unknowns themselves fail elsewhere.
        relative = search(scale=np.where(start == 0, 1.0, np.abs(start)))
        return relative if relative.cost < found.cost else found
    return found


def _is_doubtful(found: Solution, problem: Problem[Any]) -> bool:
    """Return whether a small problem ran out of iterations, or ended where an unknown is idle."""
    with np.errstate(all="ignore"):
        local = problem(found.x).quadratic()
    effects = local.diagonal * found.x**2
    idle = effects.min() < 1e-12 * min(effects.max(), found.cost)
    return isinstance(local, Triangular) and (idle or not found.converged)


def _limits(bounds: tuple[Any, Any] | None, size: int) -> tuple[Array, Array]:
    try:
        lower, upper = (
            np.broadcast_to(np.array(b, dtype=float), size) for b in bounds or (None, None)
        )
    except TypeError, ValueError:
        raise SettingError(f"bounds must be (lower, upper), each 1 or {size} numbers.") from None
    return np.where(np.isnan(lower), -np.inf, lower), np.where(np.isnan(upper), np.inf, upper)


def _differences(errors: Callable[[Array], Array], x: Array, lower: Array, upper: Array) -> Array:
    """Return the Jacobian by central differences that stay within the bounds."""
    columns = []
    for k in range(len(x)):
        # A step in proportion to an unknown that is nearly zero would be lost in rounding.
        for size in (abs(x[k]), max(abs(x[k]), 1e-3), max(abs(x[k]), 1.0)):
            below, above = x.copy(), x.copy()
            below[k], above[k] = (
                max(x[k] - 6e-6 * size, lower[k]),
                min(x[k] + 6e-6 * size, upper[k]),
            )
            low, high = errors(below), errors(above)
            if size >= 1 or np.abs(high - low).max() > 1e-10 * np.abs(high).max():
                break
        columns.append((high - low) / (above[k] - below[k] or 1.0))
    return np.column_stack(columns)
