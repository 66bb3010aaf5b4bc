"""What every dynamic model shares: names, units, scaling, and how it is started and run."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, overload

import numpy as np

from sysid_nn.base.arrays import Array, as_columns
from sysid_nn.base.immutable import Immutable, stored_as
from sysid_nn.base.process import public
from sysid_nn.core.disturbance import Disturbance
from sysid_nn.core.kalman import Stepper
from sysid_nn.core.structure import System, first_wild, fit_state
from sysid_nn.core.tracker import Filter, Follower, Forecast, Tracker
from sysid_nn.core.training import Training
from sysid_nn.data.experiments import Records, Signature, as_records, unbroken
from sysid_nn.data.record import Data, levels_of
from sysid_nn.errors import (
    DataError,
    DivergenceWarning,
    ExtrapolationWarning,
    SettingError,
    SysidError,
    whole_number,
)
from sysid_nn.optimize.least_squares import least_squares

if TYPE_CHECKING:
    import control
    import pandas as pd

    from sysid_nn.linear.model import LinearModel

# Of the width of an input's range.
_BEYOND = 0.05
# Of an output's spread.
_REACHED = 1e-6


class Response(NamedTuple):
    """A model's outputs (N, ny) on one record, and the sample at which it first diverged."""

    outputs: Array
    diverged_at: int | None


class Model(Immutable, kw_only=True):
    """An immutable dynamic model, which takes and gives physical units.

    `covariance` is that of `parameters`, or None if it is not known. A family provides `_system`,
    `_plant`, `_describe` and `_linearize`, and `_predict` if it can make use of measured outputs.
    """

    signature: Signature = stored_as("signals")
    training: Training | None = None
    covariance: Array | None = None
    # Whether its form says nothing about the plant beyond the range that it was fitted to.
    _guesses: ClassVar[bool] = True

    @property
    def inputs(self) -> tuple[str, ...]:
        """The inputs' names."""
        return self.signature.inputs.names

    @property
    def outputs(self) -> tuple[str, ...]:
        """The outputs' names."""
        return self.signature.outputs.names

    @property
    def dt(self) -> float:
        """The sample time; 0 for a continuous-time model."""
        return self.signature.dt

    @property
    def u0(self) -> Array:
        """The inputs at the operating point."""
        return self.signature.u_scale.centre

    @property
    def y0(self) -> Array:
        """The outputs at rest at the operating point."""
        return self.signature.y_scale.centre

    @property
    def fitted_range(self) -> dict[str, tuple[float, float]]:
        """Each channel's lowest and highest value in estimation; empty if made by hand."""
        if (seen := self.signature.seen) is None:
            return {}
        return dict(zip(self.inputs + self.outputs, zip(*seen.tolist(), strict=True), strict=True))

    @property
    def name(self) -> str:
        """A short name, such as "OE [4 2 1]"."""
        raise NotImplementedError

    @property
    def focus(self) -> str:
        """The error that it was fitted to: "simulation", or else "prediction"."""
        simulates = self.training is not None and self.training.focus == "simulation"
        return "simulation" if simulates else "prediction"

    @property
    def parameters(self) -> Array:
        """The estimated values, in the order of `table`."""
        raise NotImplementedError

    @property
    def standard_errors(self) -> Array:
        """The standard deviation of each of `parameters`; NaN if that is not known."""
        if self.covariance is None:
            return np.full(len(self.parameters), np.nan)
        return np.sqrt(np.abs(self.covariance.diagonal()))

    @property
    def table(self) -> pd.DataFrame:
        """Each parameter's `estimate` and `standard error`, by name."""
        import pandas as pd

        columns = {"estimate": self.parameters, "standard error": self.standard_errors}
        return pd.DataFrame(columns, pd.Index(self._parameter_names(), name="parameter"))

    @property
    def disturbance(self) -> Disturbance | None:
        """The model of the errors that it left in estimation; None if it has none."""
        return self.training.disturbance if self.training else None

    @overload
    def simulate(self, data: Data, warmup: int | None = ..., initial: Any = ...) -> Array: ...
    @overload
    def simulate(
        self, data: Sequence[Data], warmup: int | None = ..., initial: Any = ...
    ) -> list[Array]: ...
    def simulate(
        self, data: Records, warmup: int | None = None, initial: Any = None
    ) -> Array | list[Array]:
        """Return the free-run response (N, ny) to the data's inputs; a list for a list.

        The initial state is fitted to the first `warmup` outputs, or to all if that is None. Data
        without outputs starts at rest. `initial` sets the start instead: the outputs just before
        the record, oldest first; or the `Data` that leads up to it, which gives `forecast`'s mean.
        """
        if initial is not None and warmup is not None:
            raise SettingError("Give warmup or initial, not both: each of them sets the start.")
        return self._each(data, lambda record: self.respond(record, None, warmup, initial))

    @overload
    def predict(self, data: Data, horizon: int = ..., warmup: int | None = ...) -> Array: ...
    @overload
    def predict(
        self, data: Sequence[Data], horizon: int = ..., warmup: int | None = ...
    ) -> list[Array]: ...
    def predict(
        self, data: Records, horizon: int = 1, warmup: int | None = None
    ) -> Array | list[Array]:
        """Return each output as predicted from the outputs up to `horizon` samples before it.

        A linear model with no use for measured outputs, such as OE, gives its simulation.
        """
        whole_number("horizon", horizon, 1)
        return self._each(data, lambda record: self.respond(record, horizon, warmup))

    def forecast(self, history: Data, future: Data | int, confidence: float = 0.95) -> Forecast:
        """Return the outputs that are expected after a measured `history`, with their band.

        `future` holds the coming inputs, or is a number of samples for a time series. The band
        counts the disturbance, and the doubt about the state and the parameters.

        >>> from sysid_nn import datasets, ssest
        >>> data = datasets.mr_damper()
        >>> ssest(data[:2000], 2).forecast(data[:2000], data[2000:2010]).high.shape
        (10, 1)
        """
        return self.tracker(history).forecast(future, confidence)

    @public
    def tracker(self, history: Data | None = None, *, dt: float | None = None) -> Tracker:
        """Return a Kalman filter for a live loop, which has seen the `history` or starts at rest.

        A continuous-time model is sampled at `dt`; by default as its history or its data was.
        """
        return Tracker(self, history, dt)

    def to_control(self, *, at: Any = None) -> control.NonlinearIOSystem:
        """Return the python-control system, in absolute units.

        Its state is zero at rest: at the equilibrium for the constant inputs `at`, or for `u0`.
        """
        import control

        model = self if at is None else self._resting_at(self._inputs_at(at))
        # Unlike closures, these can be pickled.
        update, output = partial(_stepped, model, 0), partial(_stepped, model, 1)
        names = signal_names(self.signature)
        return control.nlsys(update, output, states=model._n_states, dt=float(self.dt), **names)

    def linearize(self, u: Any = None, *, y: Any = None) -> LinearModel:
        """Return the linear model at an equilibrium, which its `u0` and `y0` give.

        That is the one for constant inputs `u`, by default `u0`. Given wanted outputs `y`, the
        inputs that `u` leaves open are solved for. Each is a number, a list, or a dict by name.

        >>> from sysid_nn import idpoly
        >>> idpoly(B=[0, 1], F=[1, -0.5]).linearize(y=3.0).u0.round(6)
        array([1.5])
        """
        if y is not None:
            signature = self.signature
            given = levels_of("u", u, signature.inputs)
            wanted = levels_of("y", y, signature.outputs)
            u = inputs_for(wanted, given, signature, lambda at: self._linearize(at).y0)
        return self._linearize(self._inputs_at(u))

    @public
    @np.errstate(all="ignore")
    def respond(
        self, record: Data, horizon: int | None, warmup: int | None, initial: Any = None
    ) -> Response:
        """Simulate (`horizon` None) or predict one record; divergence is reported, not warned."""
        if warmup is not None:
            whole_number("warmup", warmup)
        if horizon is not None and whole_number("horizon", horizon, 1) and not record.outputs:
            raise DataError("Prediction needs measured outputs. Give the data a y, or simulate.")
        u, y = self.signature.scaled(record)
        system = self._system(record.dt)
        outputs, diverged_at = np.full(y.shape, np.nan), None
        for rows in unbroken(u):
            if initial is not None and rows.start == 0:
                part = self._continue(record.dt, initial, u[rows])
            elif horizon is None or horizon >= rows.stop - rows.start:
                part = system.run(self._start(system, u[rows], y[rows], warmup), u[rows])
            else:
                part = self._predict(record.dt, u[rows], y[rows], horizon, warmup)
            if (
                system.can_diverge
                and (at := first_wild(part, u[rows], y[rows][:warmup])) is not None
            ):
                part[at:] = np.nan
                diverged_at = rows.start + at if diverged_at is None else diverged_at
            outputs[rows] = part
        return Response(self.signature.y_scale.undo(outputs), diverged_at)

    def _system(self, dt: float) -> System:
        """Return the free-running model for data with this sample time."""
        raise NotImplementedError

    def _plant(self, dt: float, parameters: Array | None = None) -> Stepper:
        """Return the model as a Kalman filter takes it, perhaps with slightly other parameters."""
        raise NotImplementedError

    def _parameter_names(self) -> list[str]:
        raise NotImplementedError

    def _follower(self, dt: float, u: Array, y: Array) -> Follower:
        """Return the filter that is to be run on this history."""
        return Filter(self, dt, u, y)

    def _doubt(self, own: Filter, u: Array, y: Array, count: int) -> Array:
        """Return the variance that its own errors add to the last outputs of a scaled record."""
        return own.parameters_doubt(u, y, count)

    def _disturbance_at(self, dt: float) -> Disturbance:
        """Return the scaled disturbance; white noise of the error's size if it has none."""
        training, spread = self.training, self.signature.y_scale.spread
        if training and training.disturbance:
            return training.disturbance.scaled(1 / spread).resampled(dt / (training.dt or dt))
        return Disturbance.of(
            np.outer(training.rmse / spread if training else 0 * spread, np.eye(6)[0])
        )

    def _step(self, x: Any, u: Any) -> tuple[Any, Any]:
        """Return the next state and the outputs, in arithmetic that CasADi can trace.

        The signals are in absolute units, and the state is zero at rest.
        """
        system, signature = self._system(self.dt), self.signature
        following, y = system.dynamics.step(system.rest + x, signature.u_scale.apply(u))
        return following - system.rest, signature.y_scale.undo(y)

    @property
    def _n_states(self) -> int:
        return len(self._system(self.dt).rest)

    def _order(self, dt: float) -> int:
        """Return how many initial values a run can have."""
        return len(self._system(dt).rest)

    def _inputs_at(self, u: Any) -> Array:
        """Return constant inputs as a user gave them, with `u0` for any that are left open."""
        given = levels_of("u", u, self.signature.inputs)
        if message := self._guessing(given, given):
            warnings.warn(message, ExtrapolationWarning, stacklevel=3)
        return np.where(np.isnan(given), self.u0, given)

    def _guessing(self, low: Array, high: Array) -> str | None:
        """Return a sentence if inputs from `low` to `high` leave the range that the model knows."""
        if not self._guesses or (seen := self.signature.seen) is None:
            return None
        for name, least, most, *reached in zip(self.inputs, *seen, low, high, strict=False):
            excess = [least - reached[0], reached[1] - most]
            if max(excess) > _BEYOND * (most - least):
                return (
                    f"'{name}' = {reached[np.argmax(excess)]:.4g} is outside the range of the "
                    f"estimation data, {least:.4g} to {most:.4g}, so the model is extrapolating, "
                    "and can only guess. Fit it to data that reaches that far."
                )
        return None

    def _guessing_on(self, records: Sequence[Data]) -> str | None:
        """Return that sentence for the inputs of some records."""
        inputs = self.signature.inputs
        columns = [
            [record.u[:, k] for k in inputs.positions_in(record.input_channels, "input")]
            for record in records
        ]
        low, high = (
            end.reduce([[end.reduce(c, initial=np.nan) for c in own] for own in columns])
            for end in (np.fmin, np.fmax)
        )
        return self._guessing(low, high)

    def _radius(self, dt: float) -> float:
        """Return the largest pole's magnitude at the operating point, for data at `dt`."""
        raise NotImplementedError

    def _linearize(self, u: Array) -> LinearModel:
        """Return the linear model at the equilibrium for these constant inputs."""
        raise NotImplementedError

    def _resting_at(self, u: Array) -> Model:
        """Return a model whose run from rest starts at the equilibrium for these inputs."""
        return self._linearize(u)

    def _describe(self) -> list[str]:
        """Return the lines that show the equation or structure."""
        raise NotImplementedError

    def _predict(self, dt: float, u: Array, y: Array, horizon: int, warmup: int | None) -> Array:
        """Predict one scaled segment."""
        system = self._system(dt)
        return system.run(self._start(system, u, y, warmup), u)

    def _guess_state(self, u: Array, y: Array) -> Array | None:
        """Return a rough initial state for a scaled segment, if rest may be too far away."""
        return None

    def _start(self, system: System, u: Array, y: Array, warmup: int | None) -> Array:
        if warmup is None:
            return fit_state(system, u, y, None, self._guess_state(u, y))
        u, y, noise = u[:warmup], y[:warmup], 0.0
        if self.training is not None:
            noise = float(np.mean((self.training.rmse / self.signature.y_scale.spread) ** 2))
        return fit_state(system, u, y, noise, self._guess_state(u, y))

    def _continue(self, dt: float, initial: Any, u: Array) -> Array:
        """Simulate from the end of a history; plain outputs are exact, with the inputs at `u0`."""
        system, signature, ny = self._system(dt), self.signature, len(self.outputs)
        if isinstance(initial, Data):
            follower = Tracker(self, initial, None if self.dt else dt)._follower
            unknown = np.full((len(u), ny), np.nan)
            return signature.y_scale.apply(follower.run(signature.u_scale.undo(u), unknown))
        past_y = as_columns(
            np.atleast_1d(initial) if ny == 1 else np.atleast_2d(initial), "initial"
        )
        if past_y.shape[1] != ny:
            raise DataError(f"initial must have a column for each of the {ny} output(s).")
        past_u, past_y = np.zeros((len(past_y), len(self.inputs))), signature.y_scale.apply(past_y)
        state = fit_state(system, past_u, past_y, 0.0, self._guess_state(past_u, past_y))
        return system.run(state, np.vstack([past_u, u]))[len(past_u) :]

    def _each(self, data: Records, respond: Callable[[Data], Response]) -> Array | list[Array]:
        responses = [respond(record) for record in as_records(data)]
        self._warn(as_records(data), [response.diverged_at for response in responses])
        outputs = [response.outputs for response in responses]
        return outputs[0] if isinstance(data, Data) else outputs

    def _warn(self, records: Sequence[Data], diverged: Sequence[int | None]) -> None:
        for at in (at for at in diverged if at is not None):
            message = (
                f"{self.name} diverged at sample {at}, and is NaN from there on. If the plant is "
                "unstable, judge the model by k-step prediction."
            )
            warnings.warn(message, DivergenceWarning, stacklevel=4)
        if guessing := self._guessing_on(records):
            warnings.warn(guessing, ExtrapolationWarning, stacklevel=4)

    def __repr__(self) -> str:
        unit = self.signature.time_unit
        clock = f"dt = {self.dt:g}" if self.dt else "continuous time" + " in" * bool(unit)
        inputs = ", ".join(self.signature.inputs.labels) or "no input"
        outputs = ", ".join(self.signature.outputs.labels)
        lines = self._describe() + (self.training.summary(self.outputs) if self.training else [])
        title = f"{self.name}: {inputs} -> {outputs}, {clock} {unit}".rstrip()
        return "\n  ".join([title, *lines])


def _stepped(model: Model, part: int, t: float, x: Array, u: Array, params: object) -> Array:
    return model._step(x, u)[part]


def signal_names(signature: Signature) -> dict[str, list[str]]:
    """Return `inputs` and `outputs` for python-control, which refuses a '.' and merges twins."""
    names: list[str] = []
    for name in signature.inputs.names + signature.outputs.names:
        allowed = name.replace(".", "_")
        while allowed in names:
            allowed += "_"
        names.append(allowed)
    return {"inputs": names[: len(signature.inputs)], "outputs": names[len(signature.inputs) :]}


def inputs_for(
    wanted: Array, given: Array, signature: Signature, settled: Callable[[Array], Array]
) -> Array:
    """Fill in the inputs that are NaN, so that the outputs have `settled` at those `wanted`."""
    free, counted = np.isnan(given), ~np.isnan(wanted)
    if not free.any():
        raise SettingError("u sets every input, so none is left to reach y with. Leave one out.")

    def inputs(scaled: Array) -> Array:
        filled = np.zeros(len(given))
        filled[free] = scaled
        return np.where(free, signature.u_scale.undo(filled), given)

    def miss(scaled: Array) -> Array:
        with suppress(SettingError):  # No equilibrium there, so the step is refused.
            return ((settled(inputs(scaled)) - wanted) / signature.y_scale.spread)[counted]
        return np.full(counted.sum(), np.inf)

    with suppress(SysidError):
        found = least_squares(miss, np.zeros(free.sum()), max_iterations=50)
        if np.abs(miss(found.x)).max(initial=0.0) < _REACHED:
            return inputs(found.x)
    raise SettingError(
        f"No constant input was found that holds the outputs at y = {wanted}. Choose values that "
        "the plant can rest at, or give u."
    )
