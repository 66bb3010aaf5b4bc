"""The NARX model whose net is the mean of a Gaussian process, and its band along a free run.

An error in the function is the same each time the run passes a point, so it adds up coherently;
noise does not. The first is followed as a few factors of its covariance, the second as a variance.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, overload

import numpy as np
from numba import uint64

from sysid_nn.base.arrays import Array, Indices
from sysid_nn.base.compiled import inlined
from sysid_nn.base.immutable import Immutable
from sysid_nn.base.process import public
from sysid_nn.core.graph import Graph, Routine, Stage, lean_row_function, static_graph
from sysid_nn.core.tracker import Filter, Forecast
from sysid_nn.data.experiments import Records, as_records, unbroken
from sysid_nn.data.record import Data
from sysid_nn.data.regressors import Taps
from sysid_nn.errors import SettingError
from sysid_nn.gp.catalogue import Exponential, Matern, OnColumns, SquaredExponential, Stationary
from sysid_nn.gp.function import GP, GPFunction
from sysid_nn.gp.kernel import Kernel, Sum, White, values_of
from sysid_nn.gp.posterior import Posterior, forward, noise_of, pivots
from sysid_nn.nonlinear.narx import NarxModel

_STEP = 1e-4
_ANCHORS, _MOST_FACTORS = 400, 100
_BAND_ROWS = 4096
# Where the linearised run is unstable, its spread stops here, in units of the output's spread.
_WIDEST = 1e6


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


class Band(Forecast):
    """A free run (N, ny) with its 95% band. `measured` leaves the warm-up out."""

    @property
    def lower(self) -> Array:
        """The band's lower edge."""
        return self.low

    @property
    def upper(self) -> Array:
        """The band's upper edge."""
        return self.high


class GPNarxModel(NarxModel, kw_only=True, stored_type="gp-narx"):
    """`y(t) = offset + linear @ x + k(x, centres) @ heights`: the mean of a Gaussian process.

    `band_scale` is what each output's band was multiplied by, to cover 95% of held-out free runs.
    """

    selected: tuple[int, ...]
    band_scale: Array

    @property
    def function(self) -> GPFunction:
        """The Gaussian process from the regressors to the next outputs, in physical units."""
        expansion = self._stage.net
        assert isinstance(expansion, KernelExpansion)
        return expansion.function

    @property
    def net(self) -> GP:
        return replace(self.function.net, mean=None)

    @property
    def nonlinear(self) -> list[str]:
        return [self.regressors[k] for k in self.selected]

    @property
    def weights(self) -> dict[str, Any]:
        """`offset` and `linear`, and each output's `centres` and `heights`, in physical units."""
        return super().weights | {
            "centres": [posterior.centres for posterior in self.function.posteriors],
            "heights": [posterior.weights for posterior in self.function.posteriors],
        }

    @overload
    def band(self, data: Data, warmup: int | None = ...) -> Band: ...
    @overload
    def band(self, data: Sequence[Data], warmup: int | None = ...) -> list[Band]: ...
    @public
    def band(self, data: Records, warmup: int | None = None) -> Band | list[Band]:
        """Return `simulate(data, warmup)` with the uncertainty of the function and the noise.

        That of the initial state is left out. A list of records gives a list of bands.
        """
        if not isinstance(data, Data):
            return [self.band(record, warmup) for record in as_records(data)]
        signature, graph, system = self.signature, self.graph, self._system(self.dt)
        mean, (u, y) = self.simulate(data, warmup), signature.scaled(data)
        std = np.full(y.shape, np.nan)
        for rows in unbroken(u):
            state = self._start(system, u[rows], y[rows], warmup)
            table = graph.signals(graph.parameters, state, u[rows])
            table[graph.depth :, : y.shape[1]] = signature.y_scale.apply(mean[rows])
            std[rows] = free_run_spread(graph, self.function, table)
        std = np.where(np.isnan(mean), np.nan, std * self.band_scale * signature.y_scale.spread)
        measured = signature.physical(data)[1].copy()
        measured[: warmup or 0] = np.nan
        return Band(data.time, mean, std, 0.95, measured, signature.outputs.labels, data.time_label)

    def _doubt(self, own: Filter, u: Array, y: Array, count: int) -> Array:
        table = self.graph.signals(self.parameters, own.kalman.state, u[-count:])
        return np.nan_to_num(free_run_spread(self.graph, self.function, table, noisy=False)) ** 2

    def _to_stored(self) -> dict[str, Any]:
        """The graph follows from the process and its regressors."""
        stored = {key: entry for key, entry in super()._to_stored().items() if key != "graph"}
        stage = self._stage
        return stored | {"channels": stage.channels, "lags": stage.lags, "gp": self.function}

    @classmethod
    def _from_stored(cls, entries: dict[str, Any]) -> GPNarxModel:
        stage = as_stage(entries.pop("gp"), entries.pop("channels"), entries.pop("lags"))
        graph = Graph((stage,), len(entries["signals"].inputs), stage.n_outputs)
        return super()._from_stored(entries | {"graph": graph})

    def _describe(self) -> list[str]:
        subset = len(self.selected) < len(self.regressors)
        return [
            f"y(t) = offset + linear @ x + GP({'z' if subset else 'x'})",
            f"x = {', '.join(self.regressors)}",
            *[f"z = {', '.join(self.nonlinear)}"] * subset,
            *self.function.describe(),
        ]


@np.errstate(all="ignore")
def free_run_spread(graph: Graph, function: GPFunction, table: Array, noisy: bool = True) -> Array:
    """Return the scaled standard deviation (N, ny) of the outputs about a table of signals."""
    stage, ny = graph.stages[0], graph.n_outputs
    rows = Taps(stage.channels, stage.lags, np.ones(stage.linear.shape, bool)).values(table)
    spread = np.full((len(rows), ny), np.nan)
    rows = rows[: np.argmin(np.append(np.isfinite(rows).all(axis=1), False))]
    if not len(rows):
        return spread
    errors = [_Error(function, output, rows) for output in range(ny)]
    fed_back = stage.channels < ny
    size = ny * int(stage.lags[fed_back].max(initial=1))
    columns = (stage.lags[fed_back] - 1) * ny + stage.channels[fed_back]
    step, own = np.eye(size, k=-ny), np.arange(ny)
    ends = np.cumsum([0, *(len(error.anchors) for error in errors)])
    coherent, random = np.zeros((size, ends[-1])), np.zeros((size, size))
    for first in range(0, len(rows), _BAND_ROWS):
        block = rows[first : first + _BAND_ROWS]
        factors, variances = np.zeros((len(block), ny, ends[-1])), np.zeros((len(block), ny))
        for i, error in enumerate(errors):
            factors[:, i, ends[i] : ends[i + 1]], variances[:, i] = error.at(block, noisy)
        for t, slopes in enumerate(_slopes(graph, block)[:, :, fed_back]):
            step[:ny, columns] = slopes
            coherent, random = step @ coherent, step @ random @ step.T
            coherent[:ny] += factors[t]
            random[own, own] += variances[t]
            spread[first + t] = np.sqrt(np.sum(coherent[:ny] ** 2, axis=1) + random[own, own])
            if (excess := spread[first + t].max() / _WIDEST) > 1:
                coherent, random = coherent / excess, random / excess**2
    return spread


class _Error:
    """One output's one-step error, as factors of its values at anchors and an independent rest."""

    def __init__(self, function: GPFunction, output: int, rows: Array) -> None:
        self.function, self.posterior = function, function.posteriors[output]
        self.unit = function.signature.y_scale.spread[output]
        x = function.signature.u_scale.undo(rows[:: 1 + len(rows) // _ANCHORS])
        joint = self.posterior.covariance(x, function.basis(x), x, function.basis(x))
        # Below this the posterior's covariance is rounding error, or is lost beside the noise.
        enough = 1e-4 * noise_of(self.posterior.kernel, x).mean() + 1e-9 * joint.diagonal().max()
        variances, rng = np.maximum(joint.diagonal(), 0.0), np.random.default_rng(0)
        chosen, factor = pivots(lambda k: joint[k], variances, _MOST_FACTORS, enough, rng)
        self.anchors, self.factor = x[chosen], factor[:, chosen].T

    def at(self, rows: Array, noisy: bool) -> tuple[Array, Array]:
        """Return the scaled factors, and the variance of the rest, with the noise if `noisy`."""
        x, basis = self.function.signature.u_scale.undo(rows), self.function.basis
        cross = self.posterior.covariance(x, basis(x), self.anchors, basis(self.anchors))
        factors = forward(self.factor, cross.T).T if cross.size else cross
        rest = self.posterior.variance(x, basis(x), noisy) - np.sum(factors**2, axis=1)
        return factors / self.unit, np.maximum(rest, 0.0) / self.unit**2


def _slopes(graph: Graph, rows: Array) -> Array:
    """Return the derivative (N, ny, regressors) of the model's function at each row."""
    static, (n_rows, n_taps) = static_graph(graph.stages[0]), rows.shape
    table = static.signals(static.parameters, np.zeros(0), rows)
    slopes = np.zeros((n_rows, graph.n_outputs + n_taps, n_taps))
    slopes[:, graph.n_outputs :] = np.eye(n_taps)
    static.slopes(static.parameters, table, slopes, False)
    return slopes[:, : graph.n_outputs]
