"""The NARX model whose nonlinearity is a Gaussian process, and its band along a free run.

An error in the function is the same each time the run passes a point, so it adds up coherently;
noise does not. The first is followed as a few factors of its covariance, the second as a variance.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from sysid_nn.base.arrays import Array
from sysid_nn.base.threads import public
from sysid_nn.core.graph import Graph, static_graph
from sysid_nn.data.experiments import Records, as_records, matched, unbroken
from sysid_nn.data.record import Data
from sysid_nn.data.regressors import Taps
from sysid_nn.gp.expansion import KernelExpansion, as_stage
from sysid_nn.gp.function import GPFunction
from sysid_nn.gp.posterior import forward, noise_of
from sysid_nn.gp.settings import GP
from sysid_nn.gp.sparse import pivots
from sysid_nn.nonlinear.narx import NarxModel

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Z95 = 1.96
_ANCHORS, _MOST_FACTORS = 400, 100
_BAND_ROWS = 4096
# Where the linearised run is unstable, its spread stops here, in units of the output's spread.
_WIDEST = 1e6


@dataclass(frozen=True, eq=False)
class Band:
    """A free run (N, ny), and the standard deviation of the measured outputs about it."""

    time: Array
    mean: Array
    std: Array
    measured: Array
    labels: list[str]
    warmup: int
    time_label: str

    @property
    def lower(self) -> Array:
        """The 95% band's lower edge."""
        return self.mean - Z95 * self.std

    @property
    def upper(self) -> Array:
        """The 95% band's upper edge."""
        return self.mean + Z95 * self.std

    @property
    def coverage(self) -> Array:
        """The share of each output's measurements, after the warm-up, that lie in the 95% band."""
        inside = (self.lower <= self.measured) & (self.measured <= self.upper)
        counts = np.sum(~np.isnan(self.measured[self.warmup :]), axis=0)
        return inside[self.warmup :].sum(axis=0) / np.where(counts, counts, np.nan)

    def plot(self) -> "Figure":
        """Plot the run, its 95% band and the measured outputs."""
        from sysid_nn.plots.signals import plot_bands

        dots = None if np.isnan(self.measured).all() else (self.time, self.measured)
        return plot_bands(
            self.time, self.mean, {"the free run": self.std}, dots, self.time_label, self.labels
        )

    def __repr__(self) -> str:
        shares = zip(self.labels, self.coverage, strict=True)
        covered = "".join(f"; covers {share:.1%} of {name}" for name, share in shares if share >= 0)
        return f"95% band of a free run of {len(self.time)} samples{covered}"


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
        measured = matched(data, signature.inputs, signature.outputs, self.dt)[1]
        return Band(
            data.time, mean, std, measured, signature.outputs.labels, warmup or 0, data.time_label
        )

    def _to_stored(self) -> dict[str, Any]:
        """The graph follows from the process and its regressors."""
        stored = {key: entry for key, entry in super()._to_stored().items() if key != "graph"}
        stage = self._stage
        return stored | {"channels": stage.channels, "lags": stage.lags, "gp": self.function}

    @classmethod
    def _from_stored(cls, entries: dict[str, Any]) -> "GPNarxModel":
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
def free_run_spread(graph: Graph, function: GPFunction, table: Array) -> Array:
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
            factors[:, i, ends[i] : ends[i + 1]], variances[:, i] = error.at(block)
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

    def at(self, rows: Array) -> tuple[Array, Array]:
        """Return the scaled factors, and the variance of the rest with the noise."""
        x, basis = self.function.signature.u_scale.undo(rows), self.function.basis
        cross = self.posterior.covariance(x, basis(x), self.anchors, basis(self.anchors))
        factors = forward(self.factor, cross.T).T if cross.size else cross
        rest = self.posterior.variance(x, basis(x), noisy=True) - np.sum(factors**2, axis=1)
        return factors / self.unit, np.maximum(rest, 0.0) / self.unit**2


def _slopes(graph: Graph, rows: Array) -> Array:
    """Return the derivative (N, ny, regressors) of the model's function at each row."""
    static, (n_rows, n_taps) = static_graph(graph.stages[0]), rows.shape
    table = static.signals(static.parameters, np.zeros(0), rows)
    slopes = np.zeros((n_rows, graph.n_outputs + n_taps, n_taps))
    slopes[:, graph.n_outputs :] = np.eye(n_taps)
    static.slopes(static.parameters, table, slopes, False)
    return slopes[:, : graph.n_outputs]
