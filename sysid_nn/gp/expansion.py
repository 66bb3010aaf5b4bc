"""A Gaussian process's posterior mean as the net of a `Stage`, on scaled signals."""

from typing import Any

import numpy as np
from numba import uint64

from sysid_nn.base.arrays import Array, Indices
from sysid_nn.base.compiled import inlined
from sysid_nn.base.immutable import Immutable
from sysid_nn.core.graph import Stage
from sysid_nn.core.loops import Routine, lean_row_function
from sysid_nn.errors import SettingError
from sysid_nn.gp.catalogue import Exponential, Matern, SquaredExponential, Stationary
from sysid_nn.gp.function import GPFunction
from sysid_nn.gp.kernel import Kernel, Sum, White, values_of
from sysid_nn.gp.posterior import Posterior
from sysid_nn.gp.rules import OnColumns

_STEP = 1e-4


@inlined
def _bump(squared: float, nu: float) -> tuple[float, float]:
    """Return a unit kernel's value at r², and its slope in -r²/2."""
    if nu == 0:
        level = np.exp(-0.5 * np.minimum(squared, 200.0))
        return level, level
    s = np.minimum(np.sqrt(2 * nu * squared), 100.0)
    decay = np.exp(-s)
    if nu == 0.5:
        return decay, decay / np.maximum(s, 1e-9)
    if nu == 1.5:
        return (1 + s) * decay, 3 * decay
    return (1 + s * (1 + s / 3)) * decay, 5 / 3 * (1 + s) * decay


@lean_row_function
def _bumps(
    x: Array,
    weights: Array,
    fixed: Array,
    work: Array,
    value: Array,
    d_x: Array,
    d_weights: Array,
    derivatives: bool,
) -> None:
    """For each output `fixed` holds the number of bumps, Matérn's nu (0: squared exponential),
    1 / length for each input, the centres in lengths input by input, then the heights."""
    at, n = 0, len(x)
    for i in range(len(value)):
        count, nu, centres = int(fixed[at]), fixed[at + 1], at + 2 + n
        for k in range(count):
            work[k] = 0.0
        for j in range(n):
            position = x[j] * fixed[at + 2 + j]
            for k in range(count):
                gap = position - fixed[uint64(centres + j * count + k)]
                work[k] += gap * gap
        total = 0.0
        for k in range(count):
            height, (level, fall) = fixed[uint64(centres + n * count + k)], _bump(work[k], nu)
            total += height * level
            work[k] = height * fall
        value[i] = total
        for j in range(n if derivatives else 0):
            position, slope = x[j] * fixed[at + 2 + j], 0.0
            for k in range(count):
                slope += work[k] * (fixed[uint64(centres + j * count + k)] - position)
            d_x[i, j] = slope * fixed[at + 2 + j]
        at = centres + (n + 1) * count


class KernelExpansion(Immutable):
    """`k(x, centres) @ weights` for each output: compiled if k is a plain bump."""

    function: GPFunction
    is_compiled: bool

    def formula(self, x: Any, weights: Any, fixed: Array) -> Any:
        """Return the value for one row; `_bumps` is the same, tuned for speed."""
        signature, values = self.function.signature, []
        for p, size in zip(self.function.posteriors, signature.y_scale.spread, strict=True):
            if (shape := _bump_shape(p.kernel, len(x))) is None:
                raise SettingError("Only a squared-exponential or Matérn kernel can be traced.")
            rates, kernel = shape
            squared = np.square((signature.u_scale.undo(x) - p.centres) * rates).sum(axis=1)
            values.append(kernel.profile(squared)[0] @ _heights(kernel, p, size))
        return values

    def routine(self, n_inputs: int, n_outputs: int, n_weights: int, fixed: Array) -> Routine:
        """Return the row function, with scratch space for each centre."""
        size = max(len(posterior.centres) for posterior in self.function.posteriors)
        return Routine(_bumps.pointer if self.is_compiled else self._interpreted, fixed, size)

    def _interpreted(self, x: Array, *arguments: Any) -> None:
        *_, value, d_x, _, derivatives = arguments
        moves = _STEP * np.eye(len(x))[: len(x) * derivatives]
        signature = self.function.signature
        rows = signature.u_scale.undo(np.vstack([x, x + moves, x - moves]))
        for i, posterior in enumerate(self.function.posteriors):
            if not np.isfinite(rows).all():
                value[i] = np.nan
                continue
            values = posterior.expansion(rows) / signature.y_scale.spread[i]
            value[i] = values[0]
            if derivatives:
                d_x[i] = (values[1 : 1 + len(x)] - values[1 + len(x) :]) / (2 * _STEP)


def as_stage(function: GPFunction, channels: Indices, lags: Indices) -> Stage:
    """Return the stage that computes the mean of a function with a linear term from these taps."""
    x_scale, spread = function.signature.u_scale, function.signature.y_scale.spread
    plane = np.array([p.coefficients for p in function.posteriors]) / spread[:, None]
    fixed: list[Any] = [[]]
    for p, size in zip(function.posteriors, spread, strict=True):
        if shape := _bump_shape(p.kernel, len(lags)):
            rates, kernel = shape[0] * x_scale.spread, shape[1]
            nu = getattr(kernel, "nu", 0.5 * isinstance(kernel, Exponential))
            centres = (x_scale.apply(p.centres) * rates).T.ravel()
            fixed += [[len(p.centres), nu], rates, centres, _heights(kernel, p, size)]
    net = KernelExpansion(function, len(fixed) > 1)
    selected = np.arange(len(lags))
    return Stage(
        channels, lags, plane[:, 1:], plane[:, 0], net, selected, fixed=np.concatenate(fixed)
    )


def _bump_shape(kernel: Kernel, n_inputs: int) -> tuple[Array, Stationary] | None:
    """Return 1 / length for each input, and the kernel without noise, if `_bumps` knows it."""
    columns: Any = np.arange(n_inputs)
    while not isinstance(kernel, SquaredExponential | Matern | Exponential):
        if isinstance(kernel, Sum) and isinstance(kernel.second, White):
            kernel = kernel.first
        elif isinstance(kernel, OnColumns) and len(set(kernel.columns)) == len(kernel.columns):
            columns, kernel = columns[list(kernel.columns)], kernel.kernel
        else:
            return None
    rates = np.zeros(n_inputs)
    rates[columns] = 1 / kernel.lengths(len(columns))
    return rates, kernel


def _heights(kernel: Stationary, posterior: Posterior, spread: float) -> Array:
    return values_of(kernel.variance)[0] * posterior.weights / spread
