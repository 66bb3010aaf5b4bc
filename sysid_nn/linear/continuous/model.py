"""Continuous-time models with a transfer function and a dead time on each path."""

from functools import cached_property
from typing import Any

import numpy as np

from sysid_nn.base.arrays import Array, Mask
from sysid_nn.base.immutable import stored_as
from sysid_nn.core.dynamics import System
from sysid_nn.core.model import Model
from sysid_nn.core.parameters import Parameters
from sysid_nn.data.experiments import Signature
from sysid_nn.errors import SettingError
from sysid_nn.linear.continuous.forms import Coefficients, Form, Process
from sysid_nn.linear.model import LinearModel, uncertain_terms
from sysid_nn.linear.realization import Realization, observer
from sysid_nn.linear.sampling import Delayed, Rational, transfer_matrix

# Samples of dead time up to which the inputs before a record are fitted along with the state.
_FITTED_DELAY = 200
_MOST_DELAY_STATES = 5000


class ContinuousModel(LinearModel, kw_only=True):
    """`y = sum exp(-delay s) G(s) u + e`, in deviations from `u0` and `y0`, at any sample time.

    `values` (ny, nu, .) holds each path's parameters in physical units, in the order of
    `form.names`. Those that are `free` are the model's `parameters`.
    """

    values: Array
    free: Mask
    notes: tuple[str, ...] = ()

    @property
    def form(self) -> Form:
        """What the values mean."""
        raise NotImplementedError

    @property
    def _parameters(self) -> Parameters:
        return Parameters({"values": self.values}, np.flatnonzero(self.free))

    def _fields_for(self, parameters: Array) -> dict[str, Any]:
        """A negative dead time becomes zero."""
        values = super()._fields_for(parameters)["values"]
        values[..., -1] = np.maximum(values[..., -1], 0.0)
        return {"values": values, "notes": ()}

    def _plain(self, table: Array) -> Any:
        return table[0, 0] if table.shape[:2] == (1, 1) else table

    @cached_property
    def _paths(self) -> list[Rational]:
        scaled = self.values / unit_factors(self.form, self.signature)
        return [self.form.rational(values) for values in scaled.reshape(-1, scaled.shape[2])]

    def _continuous(self) -> tuple[Realization, Array]:
        plant = transfer_matrix([path.realized() for path in self._paths], len(self.outputs))
        return plant, self.values[..., -1]

    def _approximated(self, pade: int) -> Realization:
        return transfer_matrix([path.with_pade(pade) for path in self._paths], len(self.outputs))

    def _realize(self, dt: float, predictor: bool) -> Realization:
        delayed = Delayed.of(self._paths, len(self.outputs), dt)
        if delayed.lags.max() > _MOST_DELAY_STATES:
            raise SettingError(
                f"At dt = {dt:g} the dead time needs {delayed.lags.max()} states, over the limit "
                f"of {_MOST_DELAY_STATES}. Use a longer sample time."
            )
        plant = delayed.with_delay_lines()
        return observer(plant) if predictor and self._is_observer else plant

    def _radius(self, dt: float) -> float:
        return float(np.exp(min(dt * self._continuous()[0].poles.real.max(initial=-np.inf), 700)))

    def _system(self, dt: float) -> System:
        if self.values[..., -1].max() <= _FITTED_DELAY * dt:
            return super()._system(dt)
        delayed = Delayed.of(self._paths, len(self.outputs), dt)
        return delayed.core.system._replace(dynamics=delayed)

    def _predict(self, dt: float, u: Array, y: Array, horizon: int, warmup: int | None) -> Array:
        predict = LinearModel._predict if self._is_observer else Model._predict
        return predict(self, dt, u, y, horizon, warmup)

    @property
    def _is_observer(self) -> bool:
        """Whether it was fitted to an unstable plant, and so predicts from measured outputs."""
        return self.training is not None and self.training.focus == "prediction"

    def _describe_path(self, values: Array, errors: Array) -> list[str]:
        raise NotImplementedError

    def _describe(self) -> list[str]:
        errors, lines = self._errors["values"], []
        for i, j in np.ndindex(self.values.shape[:2]):
            where = f"[{self.outputs[i]}, {self.inputs[j]}]" * (self.values[..., 0].size > 1)
            first, *rest = self._describe_path(self.values[i, j], errors[i, j])
            lines += [f"G{where}(s) = {first}", *(f"  {line}" for line in rest)]
        return [*lines, *self._describe_operating_point(), *self.notes]


class TransferFunctionModel(ContinuousModel, kw_only=True, stored_type="transfer-function"):
    """`exp(-delay s) numerator(s) / denominator(s)`, with coefficients in falling powers of s.

    These three are plain for one input and one output; otherwise their first axes are (ny, nu).
    """

    n_poles: int = stored_as("poles")
    n_zeros: int = stored_as("zeros")

    @cached_property
    def form(self) -> Form:
        return Coefficients(self.n_poles, self.n_zeros)

    @property
    def name(self) -> str:
        return f"Transfer function, {self.n_poles} pole(s) and {self.n_zeros} zero(s)"

    @property
    def numerator(self) -> Array:
        """The numerator's coefficients."""
        return self._plain(self.values[..., : self.n_zeros + 1])

    @property
    def denominator(self) -> Array:
        """The denominator's coefficients, of which the first is 1."""
        return self._plain(np.insert(self.values[..., self.n_zeros + 1 : -1], 0, 1.0, axis=2))

    @property
    def delay(self) -> Any:
        """The dead time."""
        return self._plain(self.values[..., -1])

    def _describe_path(self, values: Array, errors: Array) -> list[str]:
        powers = [*(f"s^{k}" for k in range(self.n_poles, 1, -1)), "s", ""]
        path, spread = self.form.rational(values), self.form.rational(errors)
        spread.denominator[0] = 0.0
        top, bottom = (
            uncertain_terms(path[k], spread[k], powers[-len(path[k]) :])  # type: ignore[arg-type]
            for k in (0, 1)
        )
        delay = f" exp(-{uncertain_terms(values[-1:], errors[-1:], ['s'])})" * bool(values[-1])
        return [f"({top}) / ({bottom}){delay}"]


def _named(name: str, meaning: str) -> Any:
    def value(model: "ProcessModel") -> Any:
        if name not in model.form.names:
            raise AttributeError(
                f"{model.structure} has no {name}, only {', '.join(model.form.names)}."
            )
        return model._plain(model.values[..., model.form.names.index(name)])

    return property(value, doc=meaning)


class ProcessModel(ContinuousModel, kw_only=True, stored_type="process"):
    """A gain, time constants and a dead time, such as `Kp exp(-Td s) / (1 + Tp1 s)` for "P1D".

    Each is a number for one input and one output, and otherwise an array (ny, nu).
    """

    structure: str = stored_as("title")

    Kp = _named("Kp", "The static gain; with an integrator, the slope per unit of input.")
    Tp1 = _named("Tp1", "The first time constant.")
    Tp2 = _named("Tp2", "The second time constant.")
    Tp3 = _named("Tp3", "The third time constant.")
    Tw = _named("Tw", "One over the natural frequency of the underdamped pair.")
    Zeta = _named("Zeta", "The damping ratio of the underdamped pair.")
    Tz = _named("Tz", "The zero's time constant.")
    Td = _named("Td", "The dead time.")

    @cached_property
    def form(self) -> Process:
        return Process(self.structure)

    @property
    def name(self) -> str:
        return f"Process {self.structure}"

    def _describe_path(self, values: Array, errors: Array) -> list[str]:
        form = self.form
        below = ["s"] * form.integrates + ["(1 + 2 Zeta Tw s + (Tw s)^2)"] * form.underdamped
        below += [f"(1 + {name} s)" for name in form.names if name.startswith("Tp")]
        above = "Kp" + " (1 + Tz s)" * form.n_zeros + " exp(-Td s)" * form.has_delay
        divisor = f" / ({' '.join(below)})" if len(below) > 1 else "".join(f" / {b}" for b in below)
        return [above + divisor] + [
            f"{name} = {value:.6g}" + (f" (±{error:.2g})" if error else "")
            for name, value, error in zip(form.names, values, errors, strict=True)
            if name != "Td" or form.has_delay
        ]


def unit_factors(form: Form, signature: Signature) -> Array:
    """Return what turns the values (ny, nu, .) between scaled signals into physical ones."""
    gains = np.divide.outer(signature.y_scale.spread, signature.u_scale.spread)
    return np.where(form.is_gain, gains[..., None], 1.0)
