"""Continuous-time models with a transfer function and a dead time on each path.

A path's parameters are named in one of two forms. The last is always the dead time.
"""

import re
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from sysid_nn.base.arrays import Array, Mask
from sysid_nn.base.immutable import stored_as
from sysid_nn.core.model import Model
from sysid_nn.core.structure import Parameters, System
from sysid_nn.data.experiments import Signature
from sysid_nn.errors import SettingError, whole_number
from sysid_nn.linear.model import LinearModel, uncertain_terms
from sysid_nn.linear.realization import Realization, observer
from sysid_nn.linear.sampling import Delayed, Rational, transfer_matrix

_MOST_POLES = 20
# Samples of dead time up to which the inputs before a record are fitted along with the state.
_FITTED_DELAY = 200
_MOST_DELAY_STATES = 5000


class Form(Protocol):
    """A family of paths with `n_poles` poles besides any integrator, and `n_zeros` zeros.

    For each parameter, `is_gain` says whether it scales with the signals' units, and `time_powers`
    gives the power of time in its unit.
    """

    names: list[str]
    is_gain: list[bool]
    time_powers: list[int]
    n_poles: int
    n_zeros: int
    integrates: bool

    def rational(self, values: Array) -> Rational:
        """Return the path with these parameters."""

    def nearest(self, path: Rational) -> Array:
        """Return the parameters of a path, or of one like it."""


class Coefficients:
    """`exp(-delay s) (b_m s^m + .. + b0) / (s^n + .. + a1 s + a0)`."""

    integrates = False

    def __init__(self, poles: int, zeros: int) -> None:
        self.n_poles, self.n_zeros = whole_number("poles", poles), whole_number("zeros", zeros)
        if not zeros <= poles <= _MOST_POLES:
            raise SettingError(
                f"There are {poles} poles and {zeros} zeros. Give at most {_MOST_POLES} poles, and "
                "no more zeros than poles."
            )
        top, bottom = range(zeros, -1, -1), range(poles - 1, -1, -1)
        self.names = [*(f"b{k}" for k in top), *(f"a{k}" for k in bottom), "delay"]
        self.is_gain = [name.startswith("b") for name in self.names]
        self.time_powers = [*(k - poles for k in (*top, *bottom)), 1]

    def rational(self, values: Array) -> Rational:
        numerator, poles = values[: self.n_zeros + 1], values[self.n_zeros + 1 : -1]
        return Rational(numerator, np.append(1.0, poles), float(values[-1]))

    def nearest(self, path: Rational) -> Array:
        both = np.concatenate([path.numerator, path.denominator[1:]]) / path.denominator[0]
        return np.append(both, path.delay)


class Process:
    """`Kp (1 + Tz s) exp(-Td s) / ((1 + Tp1 s) (1 + Tp2 s) (1 + Tp3 s))`, as far as `kind` says.

    U replaces the first two poles by `1 + 2 Zeta Tw s + (Tw s)²`, and I divides by s.
    """

    def __init__(self, kind: str) -> None:
        parts = re.fullmatch(r"P([0-3])([DIUZ]*)", kind.upper()) if isinstance(kind, str) else None
        if not parts or len(set(parts[2])) < len(parts[2]):
            raise SettingError(
                f"{kind!r} is no process model. Write P, the number of poles (0 to 3), then any of "
                "D (dead time), I (integrator), U (underdamped) and Z (zero), as in 'P1D'."
            )
        self.kind, self.n_poles, self.n_zeros = parts[0], int(parts[1]), int("Z" in parts[2])
        self.integrates, self.underdamped, self.has_delay = (c in parts[2] for c in "IUD")
        if self.n_poles < 2 * self.underdamped or self.n_poles + self.integrates < self.n_zeros:
            raise SettingError(f"'{kind}' has too few poles: U needs two, and Z one. Add poles.")
        lags = ["Tw", "Zeta", "Tp3"] if self.underdamped else ["Tp1", "Tp2", "Tp3"]
        self.names = ["Kp", *lags[: self.n_poles], *["Tz"] * self.n_zeros, "Td"]
        self.is_gain = [name == "Kp" for name in self.names]
        self.time_powers = [-self.integrates, *(int(name != "Zeta") for name in self.names[1:])]

    def rational(self, values: Array) -> Rational:
        lags, denominator = values[1 : 1 + self.n_poles], np.ones(1)
        if self.underdamped:
            denominator, lags = np.array([lags[0] ** 2, 2 * lags[0] * lags[1], 1.0]), lags[2:]
        for lag in lags[lags != 0]:
            denominator = np.convolve(denominator, [lag, 1.0])
        numerator = values[0] * np.append(values[1 + self.n_poles : -1], 1.0)
        return Rational(numerator, np.append(denominator, [0.0] * self.integrates), values[-1])

    def nearest(self, path: Rational) -> Array:
        denominator = path.denominator[: self.n_poles + 1]
        poles = np.array(sorted(np.roots(denominator), key=lambda pole: (not pole.imag, abs(pole))))
        lags = 1 / np.maximum(np.abs(poles), 1e-300)
        if self.underdamped:
            period = np.sqrt(lags[0] * lags[1])
            lags[:2] = period, period * np.abs(poles[:2].real).sum() / 2
        else:
            # Equal time constants would be a saddle point.
            lags = np.sort(lags)[::-1] * 0.9 ** np.arange(len(lags))
        level = path.numerator[-1] or 1e-12
        return np.array([level / denominator[-1], *lags, *path.numerator[:-1] / level, path.delay])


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

    def _entry_name(self, letter: str, index: tuple[int, ...]) -> str:
        return self.form.names[index[2]] + self._path_name(index[0], self.inputs[index[1]])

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
    def value(model: ProcessModel) -> Any:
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
