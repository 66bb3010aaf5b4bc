"""The prediction-error method for polynomial models, one output at a time."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from scipy.linalg import block_diag

from sysid_nn.base.arrays import Array, bridged
from sysid_nn.core.dynamics import Run
from sysid_nn.core.training import Training
from sysid_nn.data.excitation import check_consecutive
from sysid_nn.data.experiments import Experiments, Segment
from sysid_nn.errors import MOST_UNKNOWNS, DataError, whole_number, within_limit
from sysid_nn.fit.covariance import covariance_at
from sysid_nn.fit.error import OutputError
from sysid_nn.fit.memory import fit_fading, forgetful
from sysid_nn.fit.starts import starts_from_part
from sysid_nn.linear.model import at_equilibrium
from sysid_nn.linear.polynomial.model import PolynomialModel
from sysid_nn.linear.polynomial.predictor import Equation, Predictor
from sysid_nn.optimize.minimize import Solution

Starts = Callable[[Predictor, Sequence[Segment]], list[Array]]
_REFILLS = 3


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

    unknowns = np.concatenate([problem.parameters(solution.x) for problem, solution in fits])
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
        block_diag(*(covariance_at(problem, solution.x) for problem, solution in fits)),
        structure=structure,
        training=training_of(fits, signature.y_scale.spread, focus, count),
    )


def training_of(
    fits: Sequence[tuple[OutputError, Solution]], spread: Array, focus: str, n_parameters: int
) -> Training:
    """Return the record of fits that share out the outputs among them."""
    slowest = max((fit[1] for fit in fits), key=lambda s: (not s.converged, s.iterations))
    return Training.scored(
        np.hstack([problem.targets for problem, _ in fits]),
        np.hstack([problem.errors(solution.x) for problem, solution in fits]),
        spread,
        method="Levenberg-Marquardt",
        focus=focus,
        stop=slowest.stop,
        iterations=slowest.iterations,
        parameters=n_parameters,
    )


def posed(predictor: Predictor, segments: Sequence[Segment]) -> OutputError:
    """Return the least-squares problem of one output's predictor."""
    runs = []
    for u, y in segments:
        target = y[:, [predictor.output]]
        target[: predictor.skipped] = np.nan
        signals = np.hstack([u, bridged(y)]) if predictor.feeds_back else u
        runs.append(Run(signals, target, np.zeros(predictor.n_free_states)))
    return OutputError(predictor, runs)


def _fit_output(
    predictor: Predictor, segments: Sequence[Segment], starts: Starts, max_iterations: int
) -> tuple[OutputError, Solution]:
    def solve(problem: OutputError, guesses: list[Array]) -> Solution:
        found = fit_fading(problem, guesses, predictor.radius, max_iterations)
        return forgetful(problem, predictor, found, guesses, max_iterations)

    within_limit(predictor.size, MOST_UNKNOWNS, "unknowns", "Lower the orders")
    problem = posed(predictor, segments)
    if problem.n_counted <= predictor.n_coefficients:
        raise DataError(
            f"The data gives {problem.n_counted} usable sample(s), too few for "
            f"{predictor.n_coefficients} coefficients. Lower the orders, or use a longer record."
        )
    if predictor.feeds_back:
        own = [Segment(u, y[:, [predictor.output]]) for u, y in segments]
        check_consecutive(own, "A model of the noise")
    pose = partial(posed, predictor)
    solution = solve(problem, starts_from_part(segments, pose, partial(starts, predictor), solve))
    if predictor.feeds_back:
        column, first = len(predictor.nb) + predictor.output, predictor.skipped + predictor.nc
        bridging, solution = solution, refilled(problem, solution, solve, column, first)
        # With the past filled in badly, a predictor does far worse than the output's mean.
        squares = np.nansum(problem.errors(solution.x) ** 2)
        if solution is not bridging and squares > 2 * np.nansum(problem.targets**2):
            raise DataError(
                "The predictor diverges where the output is missing. Lower the orders, or use oe, "
                "which runs through gaps."
            )
    return problem, solution


def refilled(
    problem: OutputError,
    solution: Solution,
    solve: Callable[[OutputError, list[Array]], Solution],
    column: int,
    first: int = 0,
) -> Solution:
    """Fit again, feeding back the model's own predictions of the outputs that are missing.

    The runs' signals hold the outputs from `column` on, and are changed from row `first` on.
    """
    gaps = [np.isnan(run.y) & (np.arange(len(run.y)) >= first)[:, None] for run in problem.runs]
    for _ in range(_REFILLS * any(gap.any() for gap in gaps)):
        for run, gap, trace in zip(problem.runs, gaps, problem.traces(solution.x), strict=True):
            run.u[:, column : column + gap.shape[1]][gap] = trace.outputs[gap]
        solution = solve(problem, [problem.parameters(solution.x)])
    return solution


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
