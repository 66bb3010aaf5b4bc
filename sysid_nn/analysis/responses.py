"""`step`, `impulse`, `bode` and `pzmap`: how models behave, and how sure that is.

Each takes one model and returns its result, or takes a list or dict and returns an `Overlay` of
results. A nonlinear model is linearised at the constant inputs `at`, by default its `u0`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, overload

import numpy as np

from sysid_nn.analysis import transfer
from sysid_nn.analysis.transfer import poles_and_zeros, standard_deviation, variations
from sysid_nn.analysis.views import FrequencyResponse, Overlay, PoleZeroMap, TimeResponse, unwrapped
from sysid_nn.base.arrays import Array, as_columns
from sysid_nn.base.formatting import by_name
from sysid_nn.base.process import public
from sysid_nn.core.model import Model
from sysid_nn.errors import SettingError, positive_number
from sysid_nn.linear.model import LinearModel, plant_of

type Several = Sequence[Any] | Mapping[str, Any]
_MOST_SAMPLES = 10_000_000


@overload
def step(models: Model, *, duration: float | None = ..., at: Any = ...) -> TimeResponse: ...


@overload
def step(
    models: Several, *, duration: float | None = ..., at: Any = ...
) -> Overlay[TimeResponse]: ...


def step(models: Any, *, duration: float | None = None, at: Any = None) -> Any:
    """Return the change of each output after each input rises by 1 at time 0.

    `duration` is in units of time; by default the slowest model has time to settle.

    >>> from sysid_nn import Data, arx
    >>> model = arx(Data(u=[1, 0, 1, 1, 0, 0], y=[0, 1, 0.5, 1.25, 1.625, 0.8125]), 1, 1)
    >>> step(model, duration=3).response[:, 0, 0].round(6)
    array([0.  , 1.  , 1.5 , 1.75])
    """
    return _in_time(models, duration, at, stepped=True)


@overload
def impulse(models: Model, *, duration: float | None = ..., at: Any = ...) -> TimeResponse: ...


@overload
def impulse(
    models: Several, *, duration: float | None = ..., at: Any = ...
) -> Overlay[TimeResponse]: ...


def impulse(models: Any, *, duration: float | None = None, at: Any = None) -> Any:
    """Return the `g` of `y(t) = sum g(k) u(t - k)`, or of the integral in continuous time.

    A discrete model's coefficients sum to its gain, whatever its `dt`. The impulse that passes
    straight through a continuous model is left out.

    >>> from sysid_nn import Data, arx
    >>> model = arx(Data(u=[1, 0, 1, 1, 0, 0], y=[0, 1, 0.5, 1.25, 1.625, 0.8125]), 1, 1)
    >>> impulse(model, duration=3).response[:, 0, 0].round(6)
    array([0.  , 1.  , 0.5 , 0.25])
    """
    return _in_time(models, duration, at, stepped=False)


@overload
def bode(
    models: Model | FrequencyResponse, *, frequency: Any = ..., at: Any = ...
) -> FrequencyResponse: ...


@overload
def bode(models: Several, *, frequency: Any = ..., at: Any = ...) -> Overlay[FrequencyResponse]: ...


@public
@np.errstate(all="ignore")
def bode(models: Any, *, frequency: Any = None, at: Any = None) -> Any:
    """Return `G(exp(i w dt))`, or `G(i w)`, at each `frequency` w in radians per unit of time.

    Estimates from `spa` and `etfe` may stand among the models; they keep their own frequencies.

    >>> from sysid_nn import Data, arx
    >>> model = arx(Data(u=[1, 0, 1, 1, 0, 0], y=[0, 1, 0.5, 1.25, 1.625, 0.8125]), 1, 1)
    >>> bode(model, frequency=[0, np.pi]).magnitude[:, 0, 0].round(3)
    array([2.   , 0.667])
    """
    named = _linear(models, at, FrequencyResponse)
    ranges = [transfer.frequency_range(m) for m in named.values() if isinstance(m, LinearModel)]
    given = None if frequency is None else checked_frequencies(frequency)
    results = {}
    for name, model in named.items():
        if isinstance(model, FrequencyResponse):
            results[name] = replace(model, name=name, title="Frequency response")
            continue
        highest = np.pi / model.dt if model.dt else np.max(ranges)
        grid = transfer.frequency_grid(model, np.min(ranges), highest)
        results[name] = _frequency_response(name, model, grid if given is None else given, grid)
    return _as_given(models, results)


@overload
def pzmap(models: Model, *, at: Any = ...) -> PoleZeroMap: ...


@overload
def pzmap(models: Several, *, at: Any = ...) -> Overlay[PoleZeroMap]: ...


@public
@np.errstate(all="ignore")
def pzmap(models: Any, *, at: Any = None) -> Any:
    """Return the poles and zeros from each input to each output.

    A pole and a zero whose confidence regions overlap may cancel: try a lower order.

    >>> from sysid_nn import Data, arx
    >>> model = arx(Data(u=[1, 0, 1, 1, 0, 0], y=[0, 1, 0.5, 1.25, 1.625, 0.8125]), 1, 1)
    >>> pzmap(model).poles[0, 0].round(6)
    array([0.5+0.j])
    """
    named = _linear(models, at)
    if len({bool(model.dt) for model in named.values()}) > 1:
        raise SettingError(
            "Discrete and continuous models have their poles in different planes. Map them apart."
        )
    results = {
        name: PoleZeroMap(
            **_heading(name, "Poles (x) and zeros (o)", model),
            **poles_and_zeros(model),
            discrete=bool(model.dt),
        )
        for name, model in named.items()
    }
    return _as_given(models, results)


def checked_frequencies(frequency: Any) -> Array:
    """Return a user's frequencies as a vector."""
    given = as_columns(np.ravel(frequency), "frequency")[:, 0]
    if not (len(given) and (given >= 0).all()):
        raise SettingError("frequency must list numbers from 0 up, in radians per unit of time.")
    return given


@public
@np.errstate(all="ignore")
def _in_time(models: Any, duration: float | None, at: Any, stepped: bool) -> Any:
    named, results = _linear(models, at), {}
    if duration is None:
        duration = max(map(transfer.settling_time, named.values()))
    duration = positive_number("duration", duration)
    for name, model in named.items():
        if model.dt and duration / model.dt > _MOST_SAMPLES:
            raise SettingError(
                f"A duration of {duration:g} is {duration / model.dt:.3g} samples of {name}, but "
                f"the limit is {_MOST_SAMPLES:,}. Give a shorter one."
            )
        time = transfer.time_grid(model.dt, duration)
        response = transfer.in_time(model, time, stepped)
        results[name] = TimeResponse(
            **_heading(name, "Step response" if stepped else "Impulse response", model),
            time=time,
            response=response(model),
            std=standard_deviation(model, response),
            discrete=bool(model.dt),
        )
    return _as_given(models, results)


def _frequency_response(
    name: str, model: LinearModel, frequency: Array, fine: Array
) -> FrequencyResponse:
    """The phase is followed along the `fine` grid, so it is right however sparse `frequency` is."""
    both = np.union1d(frequency, fine)
    try:
        everywhere = transfer.in_frequency(both, model.dt)(model)
    except np.linalg.LinAlgError:
        raise SettingError(
            f"{name} has a pole at one of these frequencies, where its gain is infinite. Leave "
            "that frequency out; for an integrator it is 0."
        ) from None
    lag = np.multiply.outer(both, plant_of(model)[1])
    phase = unwrapped(everywhere * np.exp(1j * lag)) - np.degrees(lag)
    wanted = np.searchsorted(both, frequency)
    response, magnitude_std, phase_std = everywhere[wanted], None, None
    if model.covariance is not None:
        squares, turn = np.zeros((2, *response.shape)), np.exp(-1j * np.angle(response))
        for change in variations(model, transfer.in_frequency(frequency, model.dt)):
            squares += np.square([(change * turn).real, (change * turn).imag])
        magnitude_std, across = np.sqrt(squares)
        phase_std = np.degrees(np.where(across > 0, across / np.abs(response), 0.0))
    return FrequencyResponse(
        **_heading(name, "Frequency response", model),
        frequency=frequency,
        response=response,
        phase=phase[wanted],
        magnitude_std=magnitude_std,
        phase_std=phase_std,
    )


def _linear(models: Any, at: Any, *others: type) -> dict[str, Any]:
    named = by_name(models, (Model, *others), "Give a model, a list of models or a dict of them.")
    linear = {}
    for name, one in named.items():
        if not len(one.inputs):
            raise SettingError(
                f"{name} has no input, so it has no response to one. For the spectrum of a time "
                "series use spa(data).plot()."
            )
        if isinstance(one, Model) and not isinstance(one, LinearModel):
            name += "" if isinstance(models, Mapping) else ", linearised"
            one = one.linearize(at)
        linear[name] = one
    return linear


def _heading(name: str, title: str, model: Model) -> dict[str, Any]:
    signature = model.signature
    channels = {"inputs": signature.inputs, "outputs": signature.outputs}
    return {"name": name, "title": title, "time_unit": signature.time_unit, **channels}


def _as_given(models: Any, results: dict[str, Any]) -> Any:
    return Overlay(results) if isinstance(models, Sequence | Mapping) else results.popitem()[1]
