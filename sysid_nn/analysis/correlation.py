"""What correlations say before any fit: excitation, and the impulse response."""

import numpy as np

from sysid_nn.analysis.views import TimeResponse
from sysid_nn.base.arrays import Indices
from sysid_nn.base.process import public
from sysid_nn.data.diagnosis import check_consecutive, check_informative, excitation_order
from sysid_nn.data.experiments import (
    Records,
    Segment,
    aligned,
    as_records,
    unbroken,
    with_inputs,
)
from sysid_nn.data.lagged import autoregression, convolved, end_to_end, lagged_products, moments
from sysid_nn.data.regressors import Regressors
from sysid_nn.errors import MOST_UNKNOWNS, DataError, plain_options, whole_number, within_limit


@plain_options
def pexcit(data: Records, *, most: int = 50) -> Indices:
    """Return each input's order of excitation: how many directions its lags span.

    It is about how many parameters the input can determine. A constant gives 0 and each sine 2.
    No more than `most` is tested, nor more than a fifth of the samples.

    >>> from sysid_nn import Data
    >>> pexcit(Data(u=np.sin(np.arange(500))))
    array([2])
    """
    first, most = as_records(data)[0], whole_number("most", most, 1)
    if not first.inputs:
        raise DataError("pexcit needs an input, but the data has none. Give it a u.")
    within_limit(most, MOST_UNKNOWNS, "lags", "Lower most")
    inputs = end_to_end([u for u, _ in aligned(as_records(data))], 1)
    parts = ([u[rows] for rows in unbroken(u)] for u in inputs.T[..., None])
    return np.array([excitation_order(own, most)[0] for own in parts])


@public
def cra(data: Records, *, lags: int = 20, prewhiten: int = 10) -> TimeResponse:
    """Estimate the impulse response g to `lags` from `R_yu(k) = sum g(m) R_u(k - m)`.

    All signals first pass one filter, of order up to `prewhiten`, that makes the inputs nearly
    white. The data must be free of feedback.

    >>> from sysid_nn import Data, prbs
    >>> u = prbs(255)
    >>> cra(Data(u=u, y=3 * np.roll(u, 2))).response[2].round(6)
    array([[3.]])
    """
    experiments = with_inputs(data, "Correlation analysis")
    signature, ny, nu = experiments.signature, experiments.n_outputs, experiments.n_inputs
    size, order = whole_number("lags", lags) + 1, whole_number("prewhiten", prewhiten)
    within_limit(max(size * nu, order), MOST_UNKNOWNS, "regressors", "Lower lags or prewhiten")
    taps = Regressors(0, size, 0).taps(signature.inputs, signature.outputs)
    check_informative(experiments, taps, "lags")
    inputs = end_to_end([segment.u for segment in experiments.segments], order)
    white, _ = autoregression(np.einsum("kii->k", lagged_products(inputs, order)), len(inputs))
    response, std = np.zeros((2, size, ny, nu))
    for i in range(ny):
        segments = [
            Segment(*(np.apply_along_axis(convolved, 0, part, white) for part in (u, y[:, [i]])))
            for u, y in experiments.segments
        ]
        gram, _, count = moments(segments, [range(1)] + [range(size)] * nu)
        if count <= len(gram):
            check_consecutive(experiments.segments, f"prewhiten={order}", len(white) - 1)
            raise DataError(
                f"Only {count} sample(s) have all their lags, too few for {size * nu} "
                "coefficients. Lower lags or prewhiten, or use a longer record."
            )
        inverse = np.linalg.inv(gram[1:, 1:])
        gains = inverse @ gram[1:, 0]
        noise = max(gram[0, 0] - gains @ gram[1:, 0], 0.0) / (count - len(gram))
        response[:, i] = gains.reshape(nu, size).T
        std[:, i] = np.sqrt(noise * np.abs(np.diag(inverse))).reshape(nu, size).T
    units = np.divide.outer(signature.y_scale.spread, signature.u_scale.spread)
    return TimeResponse(
        name="correlation analysis",
        title="Impulse response",
        inputs=signature.inputs,
        outputs=signature.outputs,
        time_unit=signature.time_unit,
        time=signature.dt * np.arange(size, dtype=float),
        response=response * units,
        std=std * units,
        discrete=True,
    )
