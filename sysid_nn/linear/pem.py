"""`oe`, `armax` and `bj`: the prediction-error method, one output at a time, and its starts."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from scipy.linalg import block_diag

from sysid_nn.base import formatting
from sysid_nn.base.arrays import Array, Indices, bridged
from sysid_nn.base.filtering import reflected_inside, with_roots
from sysid_nn.data.diagnosis import check_consecutive, check_informative
from sysid_nn.data.experiments import Experiments, Records, Segment, of_output
from sysid_nn.data.lagged import gram_of, long_arx
from sysid_nn.data.regressors import Orders, Regressors, order_matrix
from sysid_nn.errors import MOST_UNKNOWNS, DataError, SettingError, whole_number, within_limit
from sysid_nn.fit.disturbed import record_of_fits, stable_unless_shown
from sysid_nn.fit.error import Fit, OutputError
from sysid_nn.fit.estimator import Loss, estimator, separate_orders
from sysid_nn.fit.starts import best_of, fit_by_parts, fit_with_short_memory, forgetful, refilled
from sysid_nn.linear.model import at_equilibrium
from sysid_nn.linear.polynomial import PolynomialModel
from sysid_nn.linear.predictor import Equation, Predictor, steiglitz_mcbride

Starts = Callable[[Predictor, Sequence[Segment]], list[Array]]
_NO_INPUT = np.zeros(0, dtype=np.int64)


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
        return list(map(Predictor.equation, predictors, np.split(x, ends), strict=True))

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
        block_diag(*(fit.covariance() for fit in fits)),
        structure=structure,
        training=record_of_fits(fits, signature, False, focus, count)[0],
    )


def _fit_output(
    predictor: Predictor, segments: Sequence[Segment], starts: Starts, max_iterations: int
) -> Fit[Predictor]:
    def solve(problem: OutputError[Predictor], guesses: list[Array]) -> Fit[Predictor]:
        descend = partial(best_of, max_iterations=max_iterations, tolerance=1e-8)
        fit = fit_with_short_memory(problem, guesses, max_iterations)
        fit = stable_unless_shown(fit, descend)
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


@estimator
@separate_orders
def oe(
    data: Records,
    nb: Orders,
    nf: Orders,
    nk: Orders = 1,
    *,
    offset: bool = True,
    max_iterations: int = 100,
    loss: Loss = "squared",
) -> PolynomialModel:
    """Fit `y = (B(q) / F(q)) u + e` by minimising the simulation error.

    Each experiment's initial state is fitted too. With `offset=False` the model passes through
    zero, as MATLAB's does. The standard errors allow for coloured noise.

    >>> from sysid_nn import datasets
    >>> oe(datasets.mr_damper(), nb=4, nf=2, nk=1).name
    'OE [4 2 1]'
    """
    return fit_oe(Experiments.of(data, centred=offset), nb, nf, nk, offset, max_iterations)


def fit_oe(
    experiments: Experiments,
    nb: Orders,
    nf: Orders,
    nk: Orders,
    offset: bool = True,
    max_iterations: int = 100,
    noise_order: int = 0,
) -> PolynomialModel:
    """Do what `oe` does, for other estimators; with a `noise_order`, what `bj` does."""
    if not experiments.n_inputs:
        raise DataError("An OE model needs an input. For a plain time series use arx or armax.")
    b, f, k = checked_paths(experiments, nb, nf, nk)
    if not b.any():
        raise SettingError("With nb = 0 no input acts, so there is nothing to fit. Raise nb.")
    noise, starts = ((), noise_order, noise_order), _bj_starts if noise_order else path_starts
    predictors = [Predictor(b[i], f[i], k[i], offset, *noise, i) for i in range(len(b))]
    structure = f"OE {formatting.orders(b, f, k)}"
    return fit_polynomials(experiments, predictors, starts, structure, max_iterations)


def checked_paths(experiments: Experiments, nb: Orders, nf: Orders, nk: Orders) -> list[Indices]:
    """Return the orders of B / F as matrices, if the data can tell about such a model."""
    signature, ny, nu = experiments.signature, experiments.n_outputs, experiments.n_inputs
    orders = [order_matrix(*named, ny, nu) for named in (("nb", nb), ("nf", nf), ("nk", nk))]
    if orders[0].any():
        regressors = Regressors(np.diag(orders[1].max(axis=1)), nb, nk)
        taps = regressors.taps(signature.inputs, signature.outputs)
        check_informative(experiments, taps)
    return orders


def path_starts(predictor: Predictor, segments: Sequence[Segment]) -> list[Array]:
    """Return parameters from fits with one denominator; a shorter path keeps its slow poles."""
    nb, order = predictor.nb, int(predictor.nf.max())
    inputs = np.repeat(np.arange(len(nb)), nb)
    lags = np.concatenate([nk + np.arange(n) for n, nk in zip(nb, predictor.nk, strict=True)])
    own = of_output(segments, predictor.output)
    starts = []
    for guess in steiglitz_mcbride(own, order, inputs, lags, predictor.offset):
        parameters: list[float] = []
        for j, nf in enumerate(predictor.nf):
            denominator = guess.denominator
            if nf < order:
                denominator = with_roots(sorted(np.roots(denominator), key=abs, reverse=True)[:nf])
            same_gain = denominator.sum() / guess.denominator.sum()
            constant = [same_gain * guess.constant / len(nb)] * predictor.path_offset
            parameters += [*same_gain * guess.gains[inputs == j], *denominator[1:], *constant]
        parameters += [guess.constant] * (predictor.offset - predictor.path_offset)
        starts.append(np.array(parameters))
    return starts


@estimator
@separate_orders
def armax(
    data: Records,
    na: Orders,
    nb: Orders | None = None,
    nc: Orders | None = None,
    nk: Orders = 1,
    *,
    offset: bool = True,
    max_iterations: int = 100,
    loss: Loss = "squared",
) -> PolynomialModel:
    """Fit `A(q) y = B(q) u + C(q) e` by minimising the one-step prediction error.

    It is unbiased under feedback, and A may be unstable. `nc` is a number, or a list with an entry
    for each output. For a plain time series leave out `nb`: `armax(data, na=2, nc=1)`.

    >>> from sysid_nn import datasets
    >>> armax(datasets.mr_damper(), na=2, nb=2, nc=1).name
    'ARMAX [2 2 1 1]'
    """
    experiments = Experiments.of(data, centred=offset)
    signature, ny, nu = experiments.signature, experiments.n_outputs, experiments.n_inputs
    if nc is None or (nb is None and nu):
        raise SettingError("An order is missing. Call armax(data, na, nb, nc), or name the orders.")
    a, c = order_matrix("na", na, ny, ny), order_matrix("nc", nc, 1, ny)
    b, k = order_matrix("nb", 0 if nb is None else nb, ny, nu), order_matrix("nk", nk, ny, nu)
    if a.any() or b.any() or not c.any():
        taps = Regressors(a, b, k).taps(signature.inputs, signature.outputs)
        check_informative(experiments, taps)
    predictors = [
        Predictor(b[i], 0 * b[i], k[i], offset, a[i], c[0, i], output=i) for i in range(ny)
    ]
    structure = f"ARMA{'X' * (nu > 0)} {formatting.orders(a, b, c, k)}"
    return fit_polynomials(experiments, predictors, _armax_starts, structure, max_iterations)


@estimator
@separate_orders
def bj(
    data: Records,
    nb: Orders,
    nc: Orders,
    nd: Orders,
    nf: Orders,
    nk: Orders = 1,
    *,
    offset: bool = True,
    max_iterations: int = 100,
    loss: Loss = "squared",
) -> PolynomialModel:
    """Fit the Box-Jenkins model `y = (B(q) / F(q)) u + (C(q) / D(q)) e` by prediction error.

    The plant and the noise share no pole. For an unstable plant use `armax`.

    >>> from sysid_nn import datasets
    >>> bj(datasets.mr_damper(), nb=2, nc=1, nd=1, nf=1).name
    'BJ [2 1 1 1 1]'
    """
    experiments = Experiments.of(data, centred=offset)
    ny = experiments.n_outputs
    c, d = order_matrix("nc", nc, 1, ny), order_matrix("nd", nd, 1, ny)
    b, f, k = checked_paths(experiments, nb, nf, nk)
    if not (b.any() or c.any() or d.any()):
        raise SettingError("These orders leave nothing to fit. Raise nb, nc or nd above 0.")
    predictors = [Predictor(b[i], f[i], k[i], offset, (), c[0, i], d[0, i], i) for i in range(ny)]
    structure = f"BJ {formatting.orders(b, c, d, f, k)}"
    return fit_polynomials(experiments, predictors, _bj_starts, structure, max_iterations)


def _armax_starts(predictor: Predictor, segments: Sequence[Segment]) -> list[Array]:
    """Return ARX, Hannan and Rissanen's fit, and the OE fits, which are ARMAX with C = A."""
    innovations = long_arx(segments, predictor.output)[1]
    starts = [_regression(predictor, segments, [0 * e for e in innovations])]
    if not predictor.nc:
        return starts
    starts.append(_regression(predictor, segments, innovations))
    order, nb = predictor.na[predictor.output], predictor.nb
    if order and nb.any():
        plant = Predictor(
            nb, order + 0 * nb, predictor.nk, predictor.offset, output=predictor.output
        )
        for start in path_starts(plant, segments)[1:]:
            paths = plant.equation(start).paths
            poles = paths[int(np.argmax(nb))].denominator
            a = [
                poles[1:] if k == predictor.output else np.zeros(n)
                for k, n in enumerate(predictor.na)
            ]
            c = reflected_inside(
                np.append(poles, np.zeros(predictor.nc))[: predictor.nc + 1], 0.999
            )
            guess = predictor.equation(starts[0])._replace(
                paths=[path._replace(denominator=np.ones(1)) for path in paths],
                a=a,
                c=c,
                constant=sum(path.constant for path in paths),
            )
            starts.append(predictor.pack(guess))
    return starts


def _bj_starts(predictor: Predictor, segments: Sequence[Segment]) -> list[Array]:
    """Return OE fits to the raw and the whitened signals, each with an ARMA fit to its errors."""
    plant = Predictor(
        predictor.nb, predictor.nf, predictor.nk, predictor.offset, output=predictor.output
    )
    guesses: list[Array] = [np.zeros(plant.size)]
    if plant.nb.any():
        whitening = long_arx(segments, predictor.output)[0]
        white = [
            Segment(*(_whitened(bridged(table), whitening) for table in segment))
            for segment in segments
            if len(segment.y) > len(whitening)
        ]
        guesses = path_starts(plant, segments)[-2:]
        for guess in path_starts(plant, white)[-2:] if white else []:
            paths = [path._replace(constant=0.0) for path in plant.equation(guess).paths]
            guesses.append(plant.pack(plant.equation(guess)._replace(paths=paths, constant=0.0)))
    problem = OutputError.on(plant, segments)
    arma = Predictor(_NO_INPUT, _NO_INPUT, _NO_INPUT, False, (predictor.nd,), predictor.nc)
    starts = []
    for guess in guesses:
        equation = plant.equation(guess)
        if predictor.feeds_back:
            traces = problem.traces(problem.unknowns(guess))
            left = [
                Segment(run.u[:, :0], run.y - trace.outputs)
                for run, trace in zip(problem.runs, traces, strict=True)
            ]
            noise = arma.equation(_regression(arma, left, long_arx(left, 0)[1]))
            equation = equation._replace(c=noise.c, d=np.append(1.0, noise.a[0]))
        starts.append(predictor.pack(equation))
    return starts


def _whitened(table: Array, polynomial: Array) -> Array:
    return np.column_stack([np.convolve(column, polynomial, "valid") for column in table.T])


def _regression(
    predictor: Predictor, segments: Sequence[Segment], innovations: Sequence[Array]
) -> Array:
    """Return ARMAX parameters by least squares, taking the past innovations as known."""
    nu, ny = len(predictor.nb), segments[0].y.shape[1]
    tables = [
        np.column_stack([u, -bridged(y), e])
        for (u, y), e in zip(segments, innovations, strict=True)
    ]
    taps = [(j, nk + lag) for j, nk in enumerate(predictor.nk) for lag in range(predictor.nb[j])]
    taps += [(nu + k, 1 + lag) for k, na in enumerate(predictor.na) for lag in range(na)]
    taps += [(nu + ny, 1 + lag) for lag in range(predictor.nc)]
    gram = gram_of(tables, *np.array([(nu + predictor.output, 0), *taps]).T)
    known = slice(1, 1 + predictor.size)
    solution = -np.linalg.lstsq(gram[known, known], gram[known, 0], rcond=1e-13)[0]
    equation = predictor.equation(solution)
    return predictor.pack(equation._replace(c=reflected_inside(equation.c, 0.999)))
