"""`Tracker` and `Forecast`: a model that follows measurements, and what it expects to come."""

from __future__ import annotations

from collections import deque
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from sysid_nn.base.arrays import Array, held
from sysid_nn.base.formatting import Printable, time_label
from sysid_nn.base.process import public
from sysid_nn.core.kalman import Kalman
from sysid_nn.core.structure import first_wild, independent_directions
from sysid_nn.data.experiments import Segment, short_gaps_bridged, unbroken
from sysid_nn.data.record import Channels, Data, levels_of
from sysid_nn.errors import (
    MOST_VALUES,
    DataError,
    SettingError,
    positive_number,
    whole_number,
    within_limit,
)
from sysid_nn.metrics import deviations, risk_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from sysid_nn.core.model import Model

# Samples over which the parameters' errors are followed before a forecast, and their directions.
_RECENT, _MOST_DIRECTIONS = 300, 24
# Samples of a history that are asked whether the disturbance is still the same.
_TELLING = 2000


@dataclass(frozen=True, eq=False, repr=False)
class Forecast(Printable):
    """The `mean` (H, ny) of the coming measurements, and their standard deviation `std` about it.

    `measured` has any outputs that came with the inputs; the forecast has not seen them.
    """

    time: Array
    mean: Array
    std: Array
    confidence: float
    measured: Array
    labels: list[str]
    time_label: str
    history: tuple[Array, Array] | None = None

    @property
    def low(self) -> Array:
        """The lower edge of the band that holds each measurement with the stated confidence."""
        return self.mean - deviations(self.confidence) * self.std

    @property
    def high(self) -> Array:
        """That band's upper edge."""
        return self.mean + deviations(self.confidence) * self.std

    @property
    def coverage(self) -> Array:
        """The share of each output's `measured` values that lie in the band."""
        inside = (self.low <= self.measured) & (self.measured <= self.high)
        counts = np.sum(~np.isnan(self.measured), axis=0)
        return inside.sum(axis=0) / np.where(counts, counts, np.nan)

    def plot(self) -> Figure:
        """Plot the mean and its band, with the end of the history and any measured outputs."""
        from sysid_nn.plots.signals import plot_bands

        past = self.history or (self.time[:0], self.measured[:0])
        time, y = np.append(past[0], self.time), np.vstack([past[1], self.measured])
        band = {f"{100 * self.confidence:g}% band": self.high - self.mean}
        dots = None if np.isnan(y).all() else (time, y)
        return plot_bands(self.time, self.mean, band, dots, self.time_label, self.labels)

    def _parts(self) -> list[Any]:
        ends = zip(
            self.labels, self.mean[-1], (self.high - self.mean)[-1], self.coverage, strict=True
        )
        return [f"{len(self.time)} samples, with a {100 * self.confidence:g}% band"] + [
            f"{name} ends at {mean:.5g} ± {reach:.2g}"
            + f"; the band covers {share:.1%}" * bool(share >= 0)
            for name, mean, reach, share in ends
        ]


class Follower(Protocol):
    """What a tracker asks of a model's filter, in physical units."""

    @property
    def state(self) -> Array:
        """The plant's state, which is zero at rest."""

    def run(self, u: Array, y: Array) -> Array:
        """Learn from samples in turn, and return the outputs that were expected for each."""

    def ahead(self, past: Segment | None, u: Array) -> tuple[Array, Array]:
        """Return the mean and variance of the outputs for coming inputs.

        Given the recent `past`, the variance counts the doubt about the model too.
        """


class Filter:
    """The `Follower` of a single model."""

    def __init__(self, model: Model, dt: float, u: Array, y: Array) -> None:
        """`u` and `y` are the history that it is about to be run on, if any."""
        self.model, self.dt = model, dt
        self._u_scale, self._y_scale = model.signature.u_scale, model.signature.y_scale
        u, y, plant = self._u_scale.apply(u), self._y_scale.apply(y), model._plant(dt)
        disturbance, system = model._disturbance_at(dt), model._system(dt)
        if model.focus == "simulation":
            # A new log may have another zero, which a free run would never catch up with.
            disturbance = replace(disturbance, zero=np.fmax(disturbance.zero, disturbance.white))
        if len(y):
            recent = u[-_TELLING:], y[-_TELLING:]
            if model.focus == "prediction":
                modelled = model._predict(dt, *recent, 1, None)
            else:
                modelled = system.run(model._start(system, *recent, None), recent[0])
            disturbance = disturbance.revised_by(modelled - recent[1])
        self._at_rest = Kalman(plant, disturbance)
        start = None if system.linear else model._start(system, u, y, _RECENT // 10)
        self.kalman = Kalman(plant, disturbance, start)

    @property
    def state(self) -> Array:
        return self.kalman.state - self.kalman.plant.rest

    def run(self, u: Array, y: Array) -> Array:
        return self._y_scale.undo(
            self.kalman.run(self._u_scale.apply(u), self._y_scale.apply(y))[0]
        )

    def ahead(self, past: Segment | None, u: Array) -> tuple[Array, Array]:
        u, unknown = self._u_scale.apply(u), np.full((len(u), len(self.model.outputs)), np.nan)
        mean, variance = self.kalman.copy().run(u, unknown)
        if past is not None:
            before = self._u_scale.apply(past.u), self._y_scale.apply(past.y)
            variance += self.model._doubt(
                self, np.vstack([before[0], u]), np.vstack([before[1], unknown]), len(u)
            )
        return self._y_scale.undo(mean), variance * self._y_scale.spread**2

    def parameters_doubt(self, u: Array, y: Array, count: int) -> Array:
        """Return the variance that the parameters' errors give the last `count` outputs.

        The recent past is filtered again, since the disturbance has taken up part of those errors.
        """
        model, variance = self.model, np.zeros((count, y.shape[1]))
        if model.covariance is None:
            return variance
        directions = independent_directions(model.covariance, model.parameters)
        if len(directions) > _MOST_DIRECTIONS:
            signs = np.random.default_rng(0).choice([-1, 1], (_MOST_DIRECTIONS, len(directions)))
            directions = signs @ directions / np.sqrt(_MOST_DIRECTIONS)
        sizes = np.abs(model.parameters) + 1e-3 * np.abs(model.parameters).max(initial=0.0) + 1e-300
        for direction in directions:
            step = 1e-6 / np.abs(direction / sizes).max()
            plants = (
                model._plant(self.dt, model.parameters + s * direction) for s in (step, -step)
            )
            up, down = (self._at_rest.copy(plant).run(u, y)[0, -count:] for plant in plants)
            variance += np.square((up - down) / (2 * step))
        return variance


class Tracker:
    """Follows a plant sample by sample, through missing measurements. `model.tracker()` makes one.

    >>> from sysid_nn import Data, idss
    >>> tracker = idss(0.5, 1, 1).tracker()
    >>> tracker.step(u=1, y=4.0), tracker.step(u=1).round(3), tracker.step(u=1).round(3)
    (array([0.]), array([3.]), array([2.5]))
    """

    def __init__(self, model: Model, history: Data | None, dt: float | None) -> None:
        if not isinstance(history, Data | None):
            raise DataError("history must be one Data: the samples that lead up to now.")
        own = model.training and model.training.dt
        self.dt = model.dt or dt or (own if history is None else history.dt) or 0.0
        if not self.dt or (dt is not None and positive_number("dt", dt) != self.dt):
            raise SettingError("Give dt for a continuous-time model, and for no other.")
        self.model, self._signature = model, replace(model.signature, dt=self.dt)
        self._start = 0.0
        u: Array = np.zeros((0, len(model.inputs)))
        y: Array = np.zeros((0, len(model.outputs)))
        if history is not None:
            u, y = self._signature.physical(history)
            # Nothing is known across a long gap in an input; at the very end, it is held.
            first = unbroken(u)[-1].start if unbroken(u) else len(u)
            self._start, u, y = history.start + first * self.dt, u[first:], y[first:]
            u = held(u)
        self._follower = model._follower(self.dt, u, y)
        self._recent = deque(zip(u[-_RECENT:], y[-_RECENT:], strict=True), _RECENT)
        self._last, self._count = u[-1] if len(u) else model.u0, len(u)
        with np.errstate(all="ignore"):
            self._follower.run(u, y)

    @property
    def state(self) -> Array:
        """The plant's state before the next sample, as the exports have it: zero at rest."""
        return self._follower.state

    def step(self, u: Any = None, y: Any = None) -> Array:
        """Return this sample's expected outputs (ny,), and then learn from the measured `y`.

        Each is a number, a list, or a dict by name. A missing input keeps its last value.
        """
        u, y = (
            self._sample("u", u, self._signature.inputs),
            self._sample("y", y, self._signature.outputs),
        )
        self._last = u = np.where(np.isnan(u), self._last, u)
        self._recent.append((u, y))
        self._count += 1
        return self._follower.run(u[None], y[None])[0]

    @staticmethod
    def _sample(name: str, given: Any, channels: Channels) -> Array:
        with suppress(TypeError, ValueError):  # The usual case, without the cost of every check.
            if (
                len(values := np.array(given, float).ravel()) == len(channels)
                and not np.isinf(values).any()
            ):
                return values
        return levels_of(name, given, channels)

    @public
    @np.errstate(all="ignore")
    def forecast(self, future: Data | int, confidence: float = 0.95) -> Forecast:
        """Return what is expected for the `future` inputs, or for so many samples of a time series.

        The tracker stays as it is.
        """
        risk_of(confidence)
        signature, nu = self._signature, len(self.model.inputs)
        if not isinstance(future, Data):
            if nu:
                raise SettingError(
                    "The model has inputs, so give future as a Data that holds them."
                )
            within_limit(whole_number("future", future, 1), MOST_VALUES, "samples", "Ask for fewer")
            future = Data(u=np.zeros((future, 0)), dt=self.dt)
        u, measured = signature.physical(future)
        if not len(u) or np.isnan(u := short_gaps_bridged(np.vstack([self._last, u]))[1:]).any():
            raise DataError("future is empty, or lacks inputs beyond a short gap. Fill them in.")
        past_u, past_y = (
            np.reshape([sample[k] for sample in self._recent], (len(self._recent), width))
            for k, width in enumerate((nu, measured.shape[1]))
        )
        mean, variance = self._follower.ahead(Segment(past_u, past_y), u)
        scaled = signature.y_scale.apply(mean), signature.u_scale.apply(u)
        self.model._warn([future], [at := first_wild(*scaled, signature.y_scale.apply(past_y))])
        mean[len(u) if at is None else at :] = np.nan
        time = self._start + self.dt * (self._count + np.arange(-len(past_y), len(u)))
        shown = slice(max(len(past_y) - max(2 * len(u), 20), 0), len(past_y))
        texts = signature.outputs.labels, time_label(signature.time_unit)
        history = time[shown], past_y[shown]
        return Forecast(
            time[len(past_y) :], mean, np.sqrt(variance), confidence, measured, *texts, history
        )
