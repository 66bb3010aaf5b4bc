"""`arx` and `constant`: polynomial models by linear least squares."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy.linalg import block_diag

from sysid_nn.base.arrays import Array, triangle
from sysid_nn.core.training import Training
from sysid_nn.data.excitation import check_informative
from sysid_nn.data.experiments import Experiments, Records, Segment, Signature
from sysid_nn.data.regressors import Lags, Orders, Regressors, Taps
from sysid_nn.errors import DataError
from sysid_nn.fit.covariance import inverse
from sysid_nn.fit.estimator import Loss, estimator, separate_orders
from sysid_nn.linear.model import at_equilibrium
from sysid_nn.linear.polynomial.model import PolynomialModel, in_units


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
        errors,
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
    training = Training.scored(targets, -targets, signature.y_scale.spread, **facts)
    polynomials = in_units(signature, np.zeros((ny, len(signature.inputs), 1)))
    return PolynomialModel(
        signature=signature, structure="Constant", training=training, **polynomials
    )
