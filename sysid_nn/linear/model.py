"""What every linear model shares: simulation, prediction and export from its realization."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, overload

import numpy as np

from sysid_nn.base.arrays import Array, complete_rows
from sysid_nn.base.formatting import terms
from sysid_nn.core.kalman import Stepper
from sysid_nn.core.model import Model, signal_names
from sysid_nn.core.structure import Parameters, System
from sysid_nn.data.experiments import Records, Signature, as_records
from sysid_nn.data.record import Data
from sysid_nn.errors import SettingError, plain_options, positive_number, whole_number, within_limit
from sysid_nn.linear.realization import Realization

if TYPE_CHECKING:
    import control


class LinearModel(Model, kw_only=True):
    """A model that is linear in the deviations from `u0` and `y0`.

    A family provides `_parameters` and `_realize`.
    """

    _guesses = False

    @property
    def parameters(self) -> Array:
        """The estimated coefficients, array by array and row by row, in physical units."""
        return self._parameters.values

    def with_parameters(self, parameters: Array) -> Self:
        """Return the same structure with other `parameters`, and so no training or covariance."""
        values = np.asarray(parameters, dtype=float)
        if values.shape != self.parameters.shape:
            raise SettingError(
                f"The model has {len(self.parameters)} parameters, but the values have shape "
                f"{values.shape}. Give one value for each of model.parameters."
            )
        return replace(self, training=None, covariance=None, **self._fields_for(values))

    @plain_options
    def to_control(self, *, dt: float | None = None, pade: int = 6) -> control.StateSpace:  # type: ignore[override]
        """Return the python-control system from `u - u0` to `y - y0`.

        python-control has no continuous dead time, so that becomes a Padé approximation of order
        `pade` (0 leaves it out). With `dt`, a continuous-time model is sampled instead, which keeps
        any dead time exactly for inputs that are held between samples.
        """
        import control

        within_limit(whole_number("pade", pade), 100, "poles for a dead time", "Lower pade")
        dt = self.dt if dt is None else positive_number("dt", dt)
        if self.dt and dt != self.dt:
            raise SettingError(f"The model is discrete, with dt = {self.dt:g}. Leave dt out.")
        plant = self._realization(dt, False) if dt else self._approximated(pade)
        plant = plant.rescaled(1 / self.signature.u_scale.spread, self.signature.y_scale.spread)
        names = signal_names(self.signature)
        return control.ss(plant.A, plant.B, plant.C, plant.D, float(dt), **names)

    @overload
    def simulate_noisy(self, data: Data, noise: Any = ..., *, seed: int = ...) -> Data: ...
    @overload
    def simulate_noisy(
        self, data: Sequence[Data], noise: Any = ..., *, seed: int = ...
    ) -> list[Data]: ...
    def simulate_noisy(
        self, data: Records, noise: Any = None, *, seed: int = 0
    ) -> Data | list[Data]:
        """Return the record with outputs simulated from rest, plus noise through the noise model.

        `noise` is the standard deviation of the white Gaussian e: a number, or one for each output.
        An estimated model knows its own. For a time series, `data` only sets the length. A list
        of records gives a list, each with noise of its own.

        >>> from sysid_nn import idpoly
        >>> idpoly(B=[0, 1], F=[1, -0.5]).simulate_noisy(Data(u=[1, 1, 1]), 0.0).y.ravel()
        array([0. , 1. , 1.5])
        """
        # An error that was fitted by simulation is not the e of a noise model.
        coloured = noise is not None or (self.training and self.training.focus == "prediction")
        if noise is None and self.training is None:
            raise SettingError("This model was not estimated, so it knows no noise. Give noise.")
        sizes = np.ravel(self.training.rmse if self.training and noise is None else noise)
        if len(sizes) not in (1, len(self.outputs)):
            raise SettingError(f"Give noise as one number, or {len(self.outputs)}: one an output.")
        sizes = np.array([positive_number("noise", size, or_zero=True) for size in sizes.tolist()])
        rng = np.random.default_rng(whole_number("seed", seed))
        noisy = [self._noisy(record, sizes, bool(coloured), rng) for record in as_records(data)]
        return noisy[0] if isinstance(data, Data) else noisy

    def _noisy(self, record: Data, sizes: Array, coloured: bool, rng: np.random.Generator) -> Data:
        spread = self.signature.y_scale.spread
        unknown = np.full((len(record), len(spread)), np.nan)
        outputs = self.simulate(record.replace(y=unknown, outputs=self.outputs))
        errors: Array = rng.normal(size=outputs.shape) * sizes / spread
        if coloured and self.dt and (model := self._realization(self.dt, True)).K is not None:
            errors = model.noise_path().run(np.zeros(len(model.A)), errors)
        channels = self.signature.outputs
        units = record.units | dict(zip(channels.names, channels.units, strict=True))
        names = channels.names if channels.named else None
        return record.replace(y=outputs + errors * spread, outputs=names, units=units)

    def _linearize(self, u: Array) -> LinearModel:
        """Return the same dynamics, in deviations from another equilibrium."""
        if (u == self.u0).all():
            return self
        plant = self._realization(self.dt, False) if self.dt else self._continuous()[0]
        moved = self.signature.u_scale.apply(u)
        at_rest, drive = bool(self.dt) * np.eye(len(plant.A)) - plant.A, plant.B @ moved
        state = np.linalg.lstsq(at_rest, drive)[0]
        if np.linalg.norm(at_rest @ state - drive) > 1e-6 * np.linalg.norm(drive):
            raise SettingError(f"The model integrates, and has no equilibrium at u = {u}. Use u0.")
        settled = self.signature.y_scale.undo(plant.C @ state + plant.D @ moved)
        return replace(self, signature=self.signature.centred_on(u, settled))

    def _realize(self, dt: float, predictor: bool) -> Realization:
        """Return the scaled model for data at `dt`; as a predictor, with its noise model if any."""
        raise NotImplementedError

    def _continuous(self) -> tuple[Realization, Array]:
        """Return a continuous-time model's scaled (A, B, C, D), and its dead times (ny, nu)."""
        raise NotImplementedError

    def _approximated(self, pade: int) -> Realization:
        """Return the continuous-time system, with each dead time as a rational function."""
        return self._continuous()[0]

    @property
    def _parameters(self) -> Parameters:
        """The fields that hold coefficients, and which of those were estimated."""
        raise NotImplementedError

    @property
    def _errors(self) -> dict[str, Array]:
        """Those fields with the standard error in place of each entry; 0 where there is none."""
        known = self.covariance is not None
        return self._parameters.placed(self.standard_errors if known else 0 * self.parameters, 0.0)

    def _fields_for(self, parameters: Array) -> dict[str, Any]:
        """Return the fields that change with the parameters."""
        return self._parameters.placed(parameters)

    def _describe_operating_point(self) -> list[str]:
        if not (self.u0.any() or self.y0.any()):
            return []
        point = zip(self.inputs + self.outputs, [*self.u0, *self.y0], strict=True)
        return ["in deviations from " + ", ".join(f"{name} = {value:.5g}" for name, value in point)]

    def _realization(self, dt: float, predictor: bool) -> Realization:
        key = (self.dt or dt, predictor)
        if key not in self._realizations:
            self._realizations[key] = self._realize(*key)
        return self._realizations[key]

    @cached_property
    def _realizations(self) -> dict[tuple[float, bool], Realization]:
        return {}

    def _radius(self, dt: float) -> float:
        return self._realization(dt, False).radius

    def _system(self, dt: float) -> System:
        return self._realization(dt, False).system

    def _plant(self, dt: float, parameters: Array | None = None) -> Stepper:
        predicts = self.focus == "prediction"
        usual = self._realization(dt, predicts)
        if parameters is not None:
            own = replace(self, **self._fields_for(parameters))._realize(self.dt or dt, predicts)
        own = own if parameters is not None and own.A.shape == usual.A.shape else usual
        gain = np.zeros(own.C.T.shape) if own.K is None else own.K
        return Stepper(*own.as_routine(), usual.system.rest, usual.system.spread, gain)

    def _parameter_names(self) -> list[str]:
        names = [
            self._entry_name(letter, index)
            for letter, array in self._parameters.arrays.items()
            for index in np.ndindex(array.shape)
        ]
        return np.array(names, object)[self._parameters.positions].tolist()

    def _entry_name(self, letter: str, index: tuple[int, ...]) -> str:
        return f"{letter}[{', '.join(map(str, index))}]"

    def _path_name(self, output: int, source: str = "") -> str:
        """Return what tells one path from the others, if there are any."""
        several = len(self.outputs) > 1 or (len(self.inputs) > 1 and source in self.inputs)
        return f"[{', '.join(filter(None, (self.outputs[output], source)))}]" * several

    def _predict(self, dt: float, u: Array, y: Array, horizon: int, warmup: int | None) -> Array:
        """Take from the one-step prediction what the last `horizon - 1` innovations put in."""
        predictor = self._realization(dt, True)
        if predictor.K is None or not predictor.K.any():
            return super()._predict(dt, u, y, horizon, warmup)
        both, before_gap = np.hstack([u, y]), int(np.argmin(np.append(complete_rows(y), False)))
        state = self._start(predictor.system, both[:before_gap], y[:before_gap], warmup)
        predicted = predictor.run(state, both)
        if horizon > 1:
            innovations = np.nan_to_num(y - predicted)
            response = predictor.noise_path().pulse_response(horizon)
            response[0] = 0.0
            for i, j in np.ndindex(response.shape[1:]):
                predicted[:, i] -= np.convolve(innovations[:, j], response[:, i, j])[: len(y)]
        return predicted


def at_equilibrium(signature: Signature, on_y: Array, on_u: Array, constant: Array) -> Signature:
    """Move the centres to the nearest point with `on_y @ y = on_u @ u + constant`, all scaled.

    Solving for y alone would fail for an integrator, whose only equilibria have another input.
    """
    balance = np.hstack([on_y, -on_u])
    norms = np.linalg.norm(balance, axis=1) + 1e-300
    shift = np.linalg.lstsq(balance / norms[:, None], constant / norms, rcond=1e-14)[0]
    y, u = np.split(shift, [len(on_y)])
    return signature.centred_on(signature.u_scale.undo(u), signature.y_scale.undo(y))


def uncertain_terms(
    coefficients: Array, errors: Array, symbols: Sequence[str], digits: int = 6
) -> str:
    """Return a sum in which each estimated coefficient is followed by its standard error.

    >>> uncertain_terms(np.array([1.0, -0.5]), np.array([0.0, 0.0123]), ["", "q^-1"])
    '1 - 0.5 (±0.012) q^-1'
    """
    marked = [
        f"(±{error:.2g}) {symbol}" if error else symbol
        for error, symbol in zip(errors, symbols, strict=True)
    ]
    return terms(coefficients, marked, digits)


def safe_digits(coefficients: Array, roots: Callable[[Array], Any] = np.roots) -> int:
    """Return how many digits to print, so that rounding moves no root across the unit circle.

    >>> safe_digits(np.poly([0.5, 0.3])), safe_digits(np.poly([0.99912, 0.99876, 0.99543]))
    (6, 11)
    """

    def margins(digits: int) -> Array:
        rounded = [float(f"{value:.{digits}g}") for value in coefficients.flat]
        return np.sort(1 - np.abs(roots(np.reshape(rounded, coefficients.shape))))

    if not np.isfinite(coefficients).all():
        return 6
    exact = margins(17)
    return next(d for d in range(6, 18) if np.allclose(margins(d), exact, rtol=0.01, atol=1e-12))


def plant_of(model: LinearModel) -> tuple[Realization, Array]:
    """Return the realization, discrete or continuous as the model is, and dead times (ny, nu)."""
    if model.dt:
        scaled = model._realization(model.dt, False)
        delays: Array = np.zeros(scaled.D.shape)
    else:
        scaled, delays = model._continuous()
    signature = model.signature
    return scaled.rescaled(1 / signature.u_scale.spread, signature.y_scale.spread), delays
