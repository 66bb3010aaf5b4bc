"""The prediction-error method for polynomial models, one output at a time."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from scipy.linalg import block_diag

from sysid_nn.base.arrays import Array
from sysid_nn.data.excitation import check_consecutive
from sysid_nn.data.experiments import Experiments, Segment, of_output
from sysid_nn.errors import MOST_UNKNOWNS, DataError, whole_number, within_limit
from sysid_nn.fit.covariance import covariance_at
from sysid_nn.fit.error import Fit, OutputError, training_of
from sysid_nn.fit.memory import fit_with_short_memory, forgetful
from sysid_nn.fit.starts import fit_by_parts, refilled
from sysid_nn.linear.model import at_equilibrium
from sysid_nn.linear.polynomial.model import PolynomialModel
from sysid_nn.linear.polynomial.predictor import Equation, Predictor

Starts = Callable[[Predictor, Sequence[Segment]], list[Array]]


def fit_polynomials(
    experiments: Experiments,
    predictors: Sequence[Predictor],
    starts: Starts,
    structure: str,
    max_iterations: int,
) -> PolynomialModel:
    """Fit each output's predictor, and join them in a model."""
    whole_number("max_iterations", max_iterations)
    signature = experiments.signature
    fits = [_fit_output(p, experiments.segments, starts, max_iterations) for p in predictors]
    ends = np.cumsum([predictor.size for predictor in predictors])[:-1]

    def equations_at(x: Array) -> list[Equation]:
        return list(map(Predictor.equation, predictors, np.split(x, ends)))

    unknowns = np.concatenate([fit.parameters for fit in fits])
    equations = equations_at(unknowns)
    focus = "prediction" if any(p.feeds_back for p in predictors) else "simulation"
    count = sum(predictor.n_coefficients + predictor.offset for predictor in predictors)
    polynomials = _polynomials(equations)
    leak = polynomials["f"].sum(axis=2)
    leak[leak == 0] = 1e-17
    constants = [
        equation.constant + np.sum([path.constant for path in equation.paths] / row)
        for equation, row in zip(equations, leak, strict=True)
    ]
    on_y, on_u = polynomials["a"].sum(axis=2), polynomials["b"].sum(axis=2) / leak
    return PolynomialModel.from_fit(
        at_equilibrium(signature, on_y, on_u, np.array(constants)),
        lambda x: _polynomials(equations_at(x)),
        unknowns,
        block_diag(*map(covariance_at, fits)),
        structure=structure,
        training=training_of(fits, signature.y_scale.spread, focus, count),
    )


def _fit_output(
    predictor: Predictor, segments: Sequence[Segment], starts: Starts, max_iterations: int
) -> Fit[Predictor]:
    def solve(problem: OutputError[Predictor], guesses: list[Array]) -> Fit[Predictor]:
        fit = fit_with_short_memory(problem, guesses, predictor.radius, max_iterations)
        return forgetful(fit, guesses, max_iterations)

    within_limit(predictor.size, MOST_UNKNOWNS, "unknowns", "Lower the orders")
    own = of_output(segments, predictor.output)
    count = sum(np.sum(~np.isnan(y[predictor.skipped :])) for _, y in own)
    if count <= predictor.n_coefficients:
        raise DataError(
            f"The data gives {count} usable sample(s), too few for {predictor.n_coefficients} "
            "coefficients. Lower the orders, or use a longer record."
        )
    if predictor.feeds_back:
        check_consecutive(own, "A model of the noise")
    fit = bridging = fit_by_parts(predictor, segments, partial(starts, predictor), solve)
    if predictor.feeds_back:
        column, first = len(predictor.nb) + predictor.output, predictor.skipped + predictor.nc
        fit = refilled(bridging, solve, column, first)
    # With the past filled in badly, a predictor does far worse than the output's mean.
    if fit is not bridging and fit.mean_square > 2 * np.nanmean(fit.problem.targets**2):
        raise DataError(
            "The predictor diverges where the output is missing. Lower the orders, or use oe, "
            "which runs through gaps."
        )
    return fit


def _polynomials(equations: Sequence[Equation]) -> dict[str, Array]:
    """Return the arrays of a `PolynomialModel`."""
    ny, nu = len(equations), len(equations[0].paths)
    paths = [path for equation in equations for path in equation.paths]
    a = [
        np.append(float(i == k), equation.a[k] if equation.a else [])
        for i, equation in enumerate(equations)
        for k in range(ny)
    ]
    return {
        "a": padded(a, ny, ny),
        "b": padded([path.numerator for path in paths], ny, nu),
        "c": padded([equation.c for equation in equations], ny),
        "d": padded([equation.d for equation in equations], ny),
        "f": padded([path.denominator for path in paths], ny, nu),
    }


def padded(polynomials: Sequence[Array], *shape: int) -> Array:
    """Return polynomials as one array of this leading shape, filled up with trailing zeros."""
    table = np.zeros((len(polynomials), max(map(len, polynomials), default=1)))
    for row, polynomial in zip(table, polynomials, strict=True):
        row[: len(polynomial)] = polynomial
    return table.reshape(*shape, table.shape[1])
