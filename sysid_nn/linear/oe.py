"""`oe`: the linear model with the least simulation error."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from sysid_nn import formatting
from sysid_nn.arrays import Array, Indices
from sysid_nn.data.excitation import check_informative
from sysid_nn.data.experiments import Experiments, Records, Segment
from sysid_nn.data.regressors import Orders, Regressors, order_matrix
from sysid_nn.errors import DataError, SettingError
from sysid_nn.estimator import Loss, estimator
from sysid_nn.linear.filtering import with_roots
from sysid_nn.linear.pem import fit_polynomials
from sysid_nn.linear.polynomial import PolynomialModel
from sysid_nn.linear.predictor import Predictor
from sysid_nn.linear.steiglitz import steiglitz_mcbride


@estimator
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
    experiments = Experiments.of(data, centred=offset)
    if not experiments.n_inputs:
        raise DataError("An OE model needs an input. For a plain time series use arx or armax.")
    b, f, k = checked_paths(experiments, nb, nf, nk)
    if not b.any():
        raise SettingError("With nb = 0 no input acts, so there is nothing to fit. Raise nb.")
    predictors = [Predictor(b[i], f[i], k[i], offset, output=i) for i in range(len(b))]
    structure = f"OE {formatting.orders(b, f, k)}"
    return fit_polynomials(experiments, predictors, path_starts, structure, max_iterations)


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
    own = [Segment(u, y[:, [predictor.output]]) for u, y in segments]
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
