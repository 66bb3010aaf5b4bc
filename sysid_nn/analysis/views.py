"""What `step`, `impulse`, `bode` and `pzmap` return: arrays, with a table and a plot."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from sysid_nn.base.arrays import Array
from sysid_nn.base.formatting import Printable, quoted
from sysid_nn.data.record import Channels
from sysid_nn.errors import SettingError
from sysid_nn.metrics import deviations, risk_of

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from sysid_nn.plots.responses import Layout


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class View(Printable):
    """One model's or estimate's behaviour from each input to each output."""

    name: str
    title: str
    inputs: Channels
    outputs: Channels
    time_unit: str

    def plot(self, *, confidence: float = 0.95) -> Figure:
        """Plot each input's effect on each output, with its `confidence` region if known."""
        return Overlay({self.name: self}).plot(confidence=confidence)

    def table(self) -> pd.DataFrame:
        """Return the main figures, with a row for each input and output."""
        return Overlay({self.name: self}).table()

    def _facts(self, i: int, j: int) -> dict[str, Any]:
        raise NotImplementedError

    @classmethod
    def _draw(cls, views: Mapping[str, Self], layout: Layout, confidence: float) -> Figure:
        raise NotImplementedError

    def _parts(self) -> list[Any]:
        return [self.title, self.table()]


_MOST_LISTED = 6


class Overlay[V: View](Printable, dict[str, V]):
    """Several models' results by name, which share one table and one plot."""

    def plot(self, *, confidence: float = 0.95) -> Figure:
        """Plot them together, each with its `confidence` region if known."""
        from sysid_nn.plots.responses import Layout

        risk_of(confidence)
        outputs, rows = _merged([view.outputs for view in self.values()])
        inputs, columns = _merged([view.inputs for view in self.values()])
        units = {view.time_unit for view in self.values()} - {""}
        if len(units) > 1:
            raise SettingError(f"These count time in {quoted(sorted(units))}. Plot them apart.")
        title, unit = self._first.title, "".join(units)
        layout = Layout(title, confidence, list(self), outputs, inputs, rows, columns, unit)
        return self._first._draw(self, layout, confidence)

    def table(self) -> pd.DataFrame:
        """Return the main figures, with a row for each model, input and output."""
        import pandas as pd

        rows = [
            {"model": name, "input": source, "output": target} | view._facts(i, j)
            for name, view in self.items()
            for j, source in enumerate(view.inputs.names)
            for i, target in enumerate(view.outputs.names)
        ]
        return pd.DataFrame(rows).set_index(["model", "input", "output"])

    @property
    def _first(self) -> V:
        return next(iter(self.values()))

    def _parts(self) -> list[Any]:
        return [self._first.title, self.table()]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TimeResponse(View):
    """`response` (n, ny, nu) at each `time`, and its standard deviation `std` or None."""

    time: Array
    response: Array
    std: Array | None
    discrete: bool

    def _facts(self, i: int, j: int) -> dict[str, Any]:
        values = self.response[:, i, j]
        peak = int(np.argmax(np.nan_to_num(np.abs(values))))
        facts = {"peak": values[peak], "at time": self.time[peak], "last value": values[-1]}
        return facts | ({} if self.std is None else {"its std": self.std[-1, i, j]})

    @classmethod
    def _draw(cls, views: Mapping[str, Self], layout: Layout, confidence: float) -> Figure:
        from sysid_nn.plots.responses import Line, plot_in_time

        lines = [
            Line(v.time, v.response, _reach(v.std, confidence), "steps" if v.discrete else "line")
            for v in views.values()
        ]
        return plot_in_time(lines, layout)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FrequencyResponse(View):
    """The complex `response` (n, ny, nu) at each `frequency`, in radians per unit of time.

    `phase` is unwrapped and in degrees. The standard deviations are None if they are not known.
    """

    frequency: Array
    response: Any
    phase: Array
    magnitude_std: Array | None
    phase_std: Array | None

    @property
    def magnitude(self) -> Array:
        """The gain, as a ratio and not in decibels."""
        return np.abs(self.response)

    @property
    def _style(self) -> str:
        return "line"

    def _facts(self, i: int, j: int) -> dict[str, Any]:
        gain = np.abs(self.response[:, i, j])
        first, peak = int(np.argmax(np.isfinite(gain))), int(np.argmax(np.nan_to_num(gain)))
        return {
            "lowest frequency": self.frequency[first],
            "gain there": gain[first],
            "peak gain": gain[peak],
            "at frequency": self.frequency[peak],
        }

    @classmethod
    def _draw(cls, views: Mapping[str, Self], layout: Layout, confidence: float) -> Figure:
        from sysid_nn.plots.responses import Line, plot_bode

        gains, phases = [], []
        for v in views.values():
            gains += [Line(v.frequency, v.magnitude, _reach(v.magnitude_std, confidence), v._style)]
            phases += [Line(v.frequency, v.phase, _reach(v.phase_std, confidence), v._style)]
        return plot_bode(gains, phases, layout)


def unwrapped(response: Any, std: Array | None = None) -> Array:
    """Return the phase in degrees along axis 0, past any NaN; a negative gain starts at -180.

    Once a response has sunk into its noise, `std`, it would wind at random, so it turns no more.
    """
    phase = np.full(response.shape, np.nan)
    for i, j in np.ndindex(response.shape[1:]):
        known = np.isfinite(response[:, i, j])
        own = response[known, i, j]
        angles = np.unwrap((np.degrees(np.angle(own)) + 225) % 360 - 225, period=360)
        if std is not None and len(own):
            # Noise alone has a mean square of two such variances.
            power = np.fmin(np.abs(own) ** 2 / (std[known, i, j] ** 2 + 1e-300), 100.0)
            last = np.argmax(np.cumsum(power - 3))
            angles[last:] -= 360 * np.round((angles[last:] - angles[last]) / 360)
        phase[known, i, j] = angles
    return phase


def _reach(std: Array | None, confidence: float) -> Array | None:
    return None if std is None else deviations(confidence) * std


def _merged(groups: list[Channels]) -> tuple[list[str], list[list[int]]]:
    """Return the labels of all channels, and where each group's are; unnamed go by position."""
    labels: dict[str, str] = {}
    for group in groups:
        if group.named:
            labels = labels | dict(zip(group.names, group.labels, strict=True))
    for group in groups:
        if not group.named:
            labels |= {name: name for name in group.names[len(labels) :]}
    places = [
        [list(labels).index(name) for name in group.names] if group.named else [*range(len(group))]
        for group in groups
    ]
    return list(labels.values()), places


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PoleZeroMap(View):
    """`poles[i, j]` and `zeros[i, j]` are those from input j to output i, in z or else in s.

    Their covariances are (n, 2, 2), of the real and imaginary part, or None if not known.
    """

    poles: dict[tuple[int, int], Any]
    zeros: dict[tuple[int, int], Any]
    pole_covariance: dict[tuple[int, int], Array] | None
    zero_covariance: dict[tuple[int, int], Array] | None
    discrete: bool

    def _facts(self, i: int, j: int) -> dict[str, Any]:
        return {"poles": _listed(self.poles[i, j]), "zeros": _listed(self.zeros[i, j])}

    @classmethod
    def _draw(cls, views: Mapping[str, Self], layout: Layout, confidence: float) -> Figure:
        from sysid_nn.plots.responses import Marks, plot_roots

        marks = [
            Marks(v.poles, v.zeros, v.pole_covariance, v.zero_covariance) for v in views.values()
        ]
        discrete = any(view.discrete for view in views.values())
        return plot_roots(marks, layout, -2 * np.log(risk_of(confidence)), discrete)


def _listed(roots: Any) -> str:
    at_origin = int(np.sum(roots == 0))
    shown = [
        f"{root.real:.4g} ± {root.imag:.4g}j" if root.imag else f"{root.real:.4g}"
        for root in roots[(roots.imag >= 0) & (roots != 0)]
    ]
    shown = shown if len(shown) <= _MOST_LISTED else [f"{len(roots) - at_origin} in all"]
    return ", ".join(shown + [f"{at_origin} at 0"] * bool(at_origin)) or "none"
