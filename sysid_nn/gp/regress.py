"""Fits a `GP` to the rows of a table."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sysid_nn.base.arrays import Array
from sysid_nn.core.training import Training
from sysid_nn.data.experiments import Signature
from sysid_nn.errors import SettingError, whole_number
from sysid_nn.gp import tuning
from sysid_nn.gp.catalogue import SquaredExponential
from sysid_nn.gp.function import GPFunction
from sysid_nn.gp.kernel import Hyper, Kernel, White, fixed
from sysid_nn.gp.posterior import Rows
from sysid_nn.gp.rules import Custom, OnColumns, check
from sysid_nn.gp.settings import GP

# The matrix of an exact GP on this many rows takes 3.2 GB.
_EXACT_LIMIT = 20_000
_USUAL_STARTS = 3
_METHODS = {"likelihood": "marginal likelihood", "loo": "leave-one-out", None: "given kernel"}


def fit_gp(
    net: GP,
    signature: Signature,
    x: Array,
    y: Array,
    *,
    starts: int,
    seed: int,
    flat: bool = False,
    columns: Sequence[int] | None = None,
) -> GPFunction:
    """Fit each column of `y` where it is not missing. The kernel sees `columns`, or all of `x`."""
    if net.inducing is None and len(x) > _EXACT_LIMIT:
        raise SettingError(
            f"An exact GP takes up to {_EXACT_LIMIT:,} rows, and there are {len(x):,}. Leave out "
            "inducing=None, for a sparse one."
        )
    starts = _USUAL_STARTS - 1 + whole_number("starts", starts, 1)
    rng = np.random.default_rng(whole_number("seed", seed))
    blank = GPFunction(signature, net, (), None, False)
    posteriors, iterations, n_free = [], 0, 0
    for rows in rows_by_output(blank, x, y):
        kernel = _full_kernel(net, rows, columns)
        posterior, steps = tuning.fit(kernel, rows, net.tune, starts, net.inducing, rng)
        posteriors.append(posterior)
        iterations += steps
        n_free += rows.basis.shape[1] + bool(net.tune) * int(tuning.Space(kernel, rows).free.sum())
    function = replace(blank, posteriors=tuple(posteriors))
    training = Training.scored(
        signature.y_scale.apply(y),
        (function.predict(x) - y) / signature.y_scale.spread,
        signature.y_scale.spread,
        method=_METHODS[net.tune],
        focus="static",
        stop="tuned by L-BFGS-B" if iterations else "solved directly",
        iterations=iterations,
        parameters=n_free,
    )
    return replace(function, training=training, flat=flat)


def rows_by_output(function: GPFunction, x: Array, y: Array) -> list[Rows]:
    """Return each output's measured rows, less the given part of the mean."""
    basis = function.basis(x)
    return [
        Rows(x, basis, column).take(np.flatnonzero(~np.isnan(column)))
        for column in (y - function.level(x)).T
    ]


def _full_kernel(net: GP, rows: Rows, columns: Sequence[int] | None) -> Kernel:
    """Return the kernel with its noise; what the user did not give is sized to the data."""

    def sized(kernel: Kernel) -> Kernel:
        return tuning.Space(kernel, rows).at(np.zeros(len(kernel.limits)))

    n_inputs = rows.x.shape[1] if columns is None else len(columns)
    kernel = SquaredExponential([1.0] * n_inputs) if net.kernel is None else net.kernel
    kernel = kernel if columns is None else OnColumns(kernel, columns)
    if net.kernel is None:
        kernel = sized(kernel)
    if any(isinstance(part, Custom) for part in kernel.walk()) and not (
        found := check(kernel, rows.x)
    ):
        raise SettingError(
            f"The kernel is no covariance on this data: its matrix has asymmetry "
            f"{found.asymmetry:.2g} and smallest eigenvalue {found.smallest_eigenvalue:.2g}. Build "
            "it from valid kernels, with sums, products, Warped and Weighted."
        )
    if any(isinstance(part, White) for part in kernel.walk()):
        if net.noise is not None:
            raise SettingError("The kernel already has a White term. Leave out that, or noise.")
        return kernel
    if net.noise is None:
        return kernel + sized(White())
    return kernel + White(net.noise if isinstance(net.noise, Hyper) else fixed(net.noise))
