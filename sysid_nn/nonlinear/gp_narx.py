"""The NARX model whose nonlinearity is a Gaussian process, and its band."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from sysid_nn.arrays import Array
from sysid_nn.data.experiments import Records, as_records, matched, unbroken
from sysid_nn.data.record import Data
from sysid_nn.engine.graph import Graph
from sysid_nn.errors import plain_options
from sysid_nn.nets.gp import GP
from sysid_nn.nets.gp_expansion import KernelExpansion, as_stage
from sysid_nn.nets.gp_function import GPFunction
from sysid_nn.nonlinear.gp_band import Z95, free_run_spread
from sysid_nn.nonlinear.narx import NarxModel
from sysid_nn.threads import single_threaded_blas

if TYPE_CHECKING:
    from matplotlib.figure import Figure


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
        from sysid_nn.plots.gp import plot_bands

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
    @single_threaded_blas()
    @plain_options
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
