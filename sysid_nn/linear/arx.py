"""`arx`, `iv` and `constant`: polynomial models by linear algebra alone."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from sysid_nn.base.arrays import Array, triangle
from sysid_nn.core.training import Training
from sysid_nn.data.diagnosis import check_informative
from sysid_nn.data.experiments import Experiments, Records, Segment, Signature
from sysid_nn.data.lagged import convolved, gram_of, whitener
from sysid_nn.data.regressors import Lags, Orders, Regressors, Taps
from sysid_nn.errors import DataError, SettingError
from sysid_nn.fit.error import inverse
from sysid_nn.fit.estimator import Loss, estimator, separate_orders
from sysid_nn.linear.model import at_equilibrium
from sysid_nn.linear.pem import padded
from sysid_nn.linear.polynomial import PolynomialModel, in_units, realization_of
from sysid_nn.linear.realization import with_poles_within

_ROUNDS = 5


@estimator
@separate_orders
def arx(
    data: Records,
    na: Orders | None = None,
    nb: Orders | None = None,
    nk: Orders = 1,
    *,
    offset: bool = True,
    output_lags: Lags | None = None,
    input_lags: Lags | None = None,
    loss: Loss = "squared",
) -> PolynomialModel:
    """Fit `A(q) y = B(q) u + e` by least squares on the one-step error.

    Noise on the output biases this fit; `oe` does not suffer from that. The orders are those of
    `Regressors`. With `offset=False` the model passes through zero, as MATLAB's does.

    >>> from sysid_nn import Data
    >>> data = Data(u=[1, 0, 1, 1, 0, 0], y=[0, 1, 0.5, 1.25, 1.625, 0.8125])
    >>> arx(data, 1, 1).A.round(6)
    array([ 1. , -0.5])
    """
    experiments = Experiments.of(data, centred=offset)
    signature, segments, ny = experiments.signature, experiments.segments, experiments.n_outputs
    regressors = Regressors(na, nb, nk, output_lags=output_lags, input_lags=input_lags)
    taps = regressors.taps(signature.inputs, signature.outputs)
    check_informative(experiments, taps)
    gains, constant, covariance = _least_squares(segments, taps, offset)
    blocks = [(y, x @ gains.T + constant - y) for x, y in taps.rows(segments)]
    targets, errors = map(np.concatenate, zip(*blocks, strict=True))
    training = Training.scored(
        targets,
        [errors],
        signature.y_scale.spread,
        method="least squares",
        focus="prediction",
        stop="solved directly",
        parameters=int(taps.used.sum()) + offset * ny,
    )
    return equation_model("ARX", signature, taps, (gains, constant, covariance), training)


def equation_model(
    kind: str,
    signature: Signature,
    taps: Taps,
    fit: tuple[Array, Array, Array],
    training: Training,
    **noise: Array,
) -> PolynomialModel:
    """Return the model of scaled gains, constants, and the used gains' covariance."""
    (gains, constant, covariance), nu = fit, len(signature.inputs)

    def polynomials_at(used: Array) -> dict[str, Array]:
        spread_out = np.zeros(gains.shape)
        spread_out[taps.used] = used
        return dict(zip("ab", polynomials_of(taps, spread_out, nu), strict=True)) | noise

    a, b = polynomials_of(taps, gains, nu)
    signature = at_equilibrium(signature, a.sum(axis=2), b.sum(axis=2), constant)
    fields = {"structure": f"{kind} {taps.orders(nu)}", "training": training}
    return PolynomialModel.from_fit(
        signature, polynomials_at, gains[taps.used], covariance, **fields
    )


def one_step_fit(segments: Sequence[Segment], taps: Taps, offset: bool) -> tuple[Array, Array]:
    """Return the gains (ny, regressors) and constants that best predict each output."""
    return _least_squares(segments, taps, offset)[:2]


def _least_squares(
    segments: Sequence[Segment], taps: Taps, offset: bool
) -> tuple[Array, Array, Array]:
    """Return the gains, the constants, and the covariance of the gains that are used."""
    covariances = []
    gains, constant = np.zeros(taps.used.shape), np.zeros(len(taps.used))
    for output, used in enumerate(taps.used):
        size = int(used.sum())
        factor: Array = np.zeros((0, size + offset + 1))
        n_rows = 0
        for x, y in taps.of_output(output).rows(segments):
            block = np.column_stack([x, np.ones((len(x), int(offset))), y[:, output]])
            block = block[~np.isnan(y[:, output])]
            factor, n_rows = triangle(np.vstack([factor, block])), n_rows + len(block)
        if n_rows < max(size + offset, 1):
            raise DataError(
                f"Only {n_rows} sample(s) have all their lags, too few for {size} regressors. "
                "Lower the orders, or use a record with fewer gaps."
            )
        solution = np.linalg.lstsq(factor[:, :-1], factor[:, -1], rcond=1e-12)[0]
        gains[output, used], constant[output] = solution[:size], solution[size:].sum()
        misfit = np.square(factor[:, :-1] @ solution - factor[:, -1]).sum()
        unscaled = inverse(factor[:, :-1].T @ factor[:, :-1])[:size, :size]
        covariances.append(unscaled * misfit / max(n_rows - len(solution), 1))
    return gains, constant, block_diag(*covariances)


def polynomials_of(taps: Taps, gains: Array, n_inputs: int) -> tuple[Array, Array]:
    """Return A and B for the equation `y = gains @ regressors`."""
    ny = len(gains)
    both = np.zeros((ny, ny + n_inputs, taps.depth + 1))
    both[:, taps.channels, taps.lags] = gains
    fed_back = taps.channels < ny
    a = 0.0 - both[:, :ny, : taps.lags[fed_back].max(initial=0) + 1]
    a[:, :, 0] = np.eye(ny)
    return a, both[:, ny:, : taps.lags[~fed_back].max(initial=0) + 1]


def constant(data: Records) -> PolynomialModel:
    """Return the model that gives each output's mean, whatever the inputs.

    >>> from sysid_nn import Data
    >>> constant(Data(u=[0, 1, 0], y=[1, 2, 6])).y0
    array([3.])
    """
    signature, segments = Experiments.of(data)
    targets, ny = np.concatenate([y for _, y in segments]), len(signature.outputs)
    facts = {
        "method": "the mean",
        "focus": "simulation",
        "stop": "solved directly",
        "parameters": ny,
    }
    training = Training.scored(
        targets, [-y for _, y in segments], signature.y_scale.spread, **facts
    )
    polynomials = in_units(signature, np.zeros((ny, len(signature.inputs), 1)))
    return PolynomialModel(
        signature=signature, structure="Constant", training=training, **polynomials
    )


@estimator
@separate_orders
def iv(
    data: Records,
    na: Orders,
    nb: Orders,
    nk: Orders = 1,
    *,
    offset: bool = True,
    loss: Loss = "squared",
) -> PolynomialModel:
    """Fit `A(q) y = B(q) u + e / D(q)` by refined instrumental variables.

    The instruments are the regressors of the previous model's noise-free response. D is an
    autoregression of the equation's error, of its own degree, and prefilters the next round. The
    input must not depend on the noise: under feedback use `armax`.

    >>> from sysid_nn import datasets
    >>> iv(datasets.mr_damper(), na=2, nb=2).name
    'IV [2 2 1]'
    """
    experiments = Experiments.of(data, centred=offset)
    signature, segments, nu = experiments.signature, experiments.segments, experiments.n_inputs
    if not nu:
        raise DataError("Instruments are made from an input. For a time series use arx or armax.")
    taps = Regressors(na, nb, nk).taps(signature.inputs, signature.outputs)
    if (taps.channels < experiments.n_outputs).all():
        raise SettingError("With nb = 0 no input gives instruments. Raise nb, or use arx or armax.")
    check_informative(experiments, taps)
    gains, constant, colours, covariance = _refined(segments, taps, offset)
    errors = _equation_errors(segments, taps, gains, constant)
    errors = np.column_stack(
        [np.convolve(e, d)[: len(e)] for e, d in zip(errors.T, colours, strict=True)]
    )
    training = Training.scored(
        np.where(np.isnan(errors), np.nan, np.concatenate([y for _, y in segments])),
        [-errors],
        signature.y_scale.spread,
        method="instrumental variables",
        focus="prediction",
        stop="solved directly",
        parameters=int(taps.used.sum()) + sum(len(d) - 1 + offset for d in colours),
    )
    fit = gains, constant, covariance
    return equation_model("IV", signature, taps, fit, training, d=padded(colours, len(colours)))


class _Round(NamedTuple):
    gains: Array
    constant: Array
    colours: list[Array]
    covariance: Array


def _refined(segments: Sequence[Segment], taps: Taps, offset: bool) -> _Round:
    """Return the last round that does not blow up over a record on which ARX does not."""
    gains, constant = one_step_fit(segments, taps, offset)
    colours: list[Array] = [np.ones(1)] * len(gains)
    nu, length = segments[0].u.shape[1], max(len(y) for _, y in segments)

    def is_bounded(gains: Array) -> bool:
        return realization_of(*polynomials_of(taps, gains, nu)).radius < 1 + 2 / length

    must_be_bounded, kept = is_bounded(gains), None
    for _ in range(_ROUNDS):
        clean, covariances = _noise_free(segments, taps, gains), []
        gains, constant = gains.copy(), constant.copy()
        for i, used in enumerate(taps.used):
            solution, covariance = _instrumented(
                segments, clean, taps.of_output(i), i, colours[i], offset
            )
            size = int(used.sum())
            gains[i, used], constant[i] = solution[:size], solution[size:].sum()
            covariances.append(covariance[:size, :size])
        errors = _equation_errors(segments, taps, gains, constant)
        colours = [whitener(np.nan_to_num(column)) for column in errors.T]
        if is_bounded(gains) or not must_be_bounded:
            kept = _Round(gains, constant, colours, block_diag(*covariances))
    if kept is None:
        raise DataError(
            "The instruments are too weak for these orders: every round gave an unstable model of "
            "a record that looks stable. Lower the orders, or use oe or armax."
        )
    return kept


def _equation_errors(
    segments: Sequence[Segment], taps: Taps, gains: Array, constant: Array
) -> Array:
    """Return `A y - B u` for all segments, end to end; NaN where a regressor is unknown."""
    parts = []
    for u, y in segments:
        parts.append(np.full(y.shape, np.nan))
        parts[-1][taps.depth :] = y[taps.depth :] - taps.values(np.hstack([y, u])) @ gains.T
    return np.concatenate(parts) - constant


def _noise_free(segments: Sequence[Segment], taps: Taps, gains: Array) -> list[Array]:
    """Return the model's responses; its poles are mirrored if need be, to keep them bounded."""
    plant = with_poles_within(
        realization_of(*polynomials_of(taps, gains, segments[0].u.shape[1])), 1
    )
    return [plant.run(np.zeros(len(plant.A)), u) for u, _ in segments]


def _instrumented(
    segments: Sequence[Segment],
    clean: Sequence[Array],
    taps: Taps,
    output: int,
    colour: Array,
    offset: bool,
) -> tuple[Array, Array]:
    """Return one output's gains and constant, and their covariance."""
    size, width = len(taps.lags) + offset, segments[0].u.shape[1] + segments[0].y.shape[1]
    # The channels are the measured ones, then the responses; each passes the noise's filter.
    tables = [
        np.column_stack([convolved(signal, colour) for signal in (*y.T, *u.T, *response.T)])
        for (u, y), response in zip(segments, clean, strict=True)
    ]
    instruments = np.where(taps.channels < len(clean[0].T), taps.channels + width, taps.channels)
    channels = np.concatenate([instruments, taps.channels, [output]])
    gram = gram_of(tables, channels, np.concatenate([taps.lags, taps.lags, [0]]))
    count, own, level = gram[-1, -1], np.arange(len(taps.lags)), [-1] * offset
    gram[-1] *= colour.sum()
    gram[:, -1] *= colour.sum()
    order = [*own, *level, *(len(own) + own), *level, -2]
    products = gram[np.ix_(order, order)]
    if count <= size:
        raise DataError(
            f"Only {count:.0f} sample(s) have all their lags, too few for {size} instruments. "
            "Use oe, which runs through gaps, or a longer record."
        )
    # Two-stage least squares: regress on what the instruments explain of the regressors.
    explained = products[size:, :size] @ inverse(products[:size, :size]) @ products[:size, size:]
    solution = np.linalg.lstsq(products[:size, size:-1], products[:size, -1], rcond=1e-13)[0]
    weights = np.append(solution, -1.0)
    variance = abs(weights @ products[size:, size:] @ weights) / (count - size)
    return solution, variance * inverse(explained[:-1, :-1])
