"""`tfest` and `procest`: continuous-time paths, fitted one output at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from sysid_nn.base.arrays import Array, as_columns
from sysid_nn.base.formatting import quoted
from sysid_nn.data.diagnosis import check_informative
from sysid_nn.data.experiments import (
    Experiments,
    Records,
    Scale,
    Segment,
    Signature,
    as_records,
    of_output,
)
from sysid_nn.data.record import Data
from sysid_nn.data.regressors import Regressors
from sysid_nn.errors import DataError, SettingError, one_of, whole_number
from sysid_nn.fit.disturbed import ALLOWANCES, Allowance, allowing, record_of_fits
from sysid_nn.fit.estimator import Loss, estimator
from sysid_nn.linear.continuous import (
    Coefficients,
    Form,
    Process,
    ProcessModel,
    TransferFunctionModel,
    unit_factors,
)
from sysid_nn.linear.model import at_equilibrium
from sysid_nn.linear.path_search import (
    ObservedPaths,
    PathFit,
    descend,
    scanned,
    search_paths,
    unstable_fit,
    values_in,
)
from sysid_nn.linear.paths import PathDynamics
from sysid_nn.metrics import significant

type Bounds = Mapping[str, tuple[Any, Any]]
# The least percent fit at which a constant input is believed to have been a step.
_STEP_LIKE = 30.0


@estimator
def tfest(
    data: Records,
    poles: int,
    zeros: int | None = None,
    *,
    delay: Any = 0.0,
    bounds: Bounds | None = None,
    before: Any = None,
    disturbance: Allowance = "auto",
    offset: bool = True,
    max_iterations: int = 100,
    loss: Loss = "squared",
) -> TransferFunctionModel:
    """Fit `exp(-delay s) (.. + b1 s + b0) / (s^poles + .. + a1 s + a0)` by simulation error.

    `zeros` is one less than `poles` by default. `delay` is the known dead time, or None to estimate
    it. `bounds` and `before` are as in `procest`; the names are "b0", "a0".. and "delay". A plant
    that the data shows to be unstable is fitted by its prediction error instead.

    >>> from sysid_nn import Data, idproc
    >>> data = idproc("P1", Kp=2, Tp1=4).simulate_noisy(Data(u=[0] + [1] * 30), 0.0)
    >>> tfest(data, 1).denominator.round(4)
    array([1.  , 0.25])
    """
    form = Coefficients(poles, max(whole_number("poles", poles) - 1, 0) if zeros is None else zeros)
    known = {} if delay is None else {"delay": (delay, delay)}
    fields = fit_paths(
        data, form, known | checked_bounds(bounds), before, disturbance, offset, max_iterations
    )
    return TransferFunctionModel(n_poles=form.n_poles, n_zeros=form.n_zeros, **fields)


@estimator
def procest(
    data: Records,
    structure: str = "P1D",
    *,
    bounds: Bounds | None = None,
    before: Any = None,
    disturbance: Allowance = "auto",
    offset: bool = True,
    max_iterations: int = 100,
    loss: Loss = "squared",
) -> ProcessModel:
    """Fit a process model, such as `Kp exp(-Td s) / (1 + Tp1 s)`, by simulation error.

    `structure` is P, the number of poles (0 to 3), then any of D (dead time, not limited to whole
    samples), I (integrator), U (underdamped) and Z (zero). `bounds` maps names to (lower, upper),
    with None for no limit; equal bounds fix a value.

    The plant is taken to start at rest, unless the data shows otherwise. `before` is the inputs'
    level before the record. By default it is the first sample's, or 0 if the inputs never change.

    >>> from sysid_nn import Data, idproc
    >>> plant = idproc("P1D", Kp=2, Tp1=8, Td=2.5)
    >>> model = procest(plant.simulate_noisy(Data(u=[0] + [1] * 50), 0.0), "P1D")
    >>> model.parameters.round(4)
    array([2. , 8. , 2.5])
    """
    form, limits = Process(structure), checked_bounds(bounds)
    if not form.has_delay:
        if "Td" in limits:
            raise SettingError(f"bounds names 'Td', but {form.kind} has no dead time. Add a D.")
        limits["Td"] = (0.0, 0.0)
    fields = fit_paths(data, form, limits, before, disturbance, offset, max_iterations)
    model = ProcessModel(structure=form.kind, **fields)
    bounded = any(name.startswith("Tp") for name in limits)
    return model if bounded or form.underdamped else _slowest_first(model)


def _slowest_first(model: ProcessModel) -> ProcessModel:
    """Sort each path's time constants, which the fit may leave in any order."""
    lags = slice(1, 1 + model.form.n_poles)
    order = np.broadcast_to(np.arange(model.values.shape[2]), model.values.shape).copy()
    order[..., lags] = 1 + np.argsort(-model.values[..., lags], axis=2)
    numbers = np.cumsum(model.free).reshape(order.shape) - 1
    source = np.take_along_axis(numbers, order, axis=2)[model.free]
    covariance = np.asarray(model.covariance)[np.ix_(source, source)]
    return replace(model, values=np.take_along_axis(model.values, order, 2), covariance=covariance)


def fit_paths(
    data: Records,
    form: Form,
    bounds: Bounds,
    before: Any,
    disturbance: Allowance,
    offset: bool,
    max_iterations: int,
) -> dict[str, Any]:
    """Return the fields of a `ContinuousModel`. `bounds` are in physical units."""
    whole_number("max_iterations", max_iterations)
    one_of("disturbance", disturbance, ALLOWANCES)
    records = as_records(data)
    if not records[0].inputs:
        raise DataError("This model needs an input. For a plain time series use arx or armax.")
    assumed = before is None and all(np.all(r.u == r.u[:1]) and r.u.all() for r in records)
    if assumed or before is not None:
        records = [_led_in(record, 0.0 if assumed else before) for record in records]
    experiments = Experiments.of(records, centred=offset)
    if offset:
        experiments = _about_first_input(experiments)
    signature, segments = experiments.signature, experiments.segments
    units = unit_factors(form, signature)
    lower, upper = _limits(form, bounds, units.shape, signature.dt) / units
    # After a lone early step, a free initial state could stand in for the whole response.
    lively = any(np.ptp(u[_early(len(u)) :], axis=0).any() for u, _ in segments)
    _check(experiments, form, int((lower < upper)[0].sum()) + offset, lively)
    _check_dead_times(experiments, lower[..., -1], len(form.names))
    fits = []
    for i, name in enumerate(signature.outputs.names):
        own = of_output(segments, i)
        at_rest = PathDynamics(form, lower[i], upper[i], signature.dt, offset)
        may_be_moving = before is None and (lively or any(map(_moves_unforced, own)))
        fits.append(_fit_output(at_rest, own, may_be_moving, disturbance, max_iterations, name))
    free = lower < upper
    count = int(free.sum()) + offset * len(fits)
    observed = any(isinstance(fit.structure, ObservedPaths) for fit in fits)
    focus = "prediction" if observed else "simulation"
    training, moved = record_of_fits(fits, signature, offset, focus, count)
    if assumed and training.fit.max() < _STEP_LIKE:
        raise DataError(
            f"The input {quoted(signature.inputs.names)} is constant, and the output shows no "
            "response to a step at the first sample. Use a record in which the input changes."
        )
    covariances = [
        fit.covariance()[: own.sum(), : own.sum()] for fit, own in zip(fits, free, strict=True)
    ]
    note = "The input never changes, so it is taken to step from 0 at the start; see `before`."
    return {
        "signature": replace(_at_operating_point(Experiments(moved, segments), fits), dt=0.0),
        "values": np.array([values_in(fit) for fit in fits]) * units,
        "free": free,
        "covariance": block_diag(*covariances) * np.outer(units[free], units[free]),
        "training": replace(training, dt=signature.dt),
        "notes": (note,) * assumed,
    }


def _fit_output(
    at_rest: PathDynamics,
    segments: list[Segment],
    may_be_moving: bool,
    disturbance: Allowance,
    limit: int,
    name: str,
) -> PathFit:
    stable = search_paths(at_rest, segments, may_be_moving, limit)
    unstable = unstable_fit(stable, segments, limit)
    if unstable and not isinstance(at_rest.form, Coefficients):
        raise DataError(
            f"The data shows that '{name}' is unstable, and a process model cannot be. Use tfest."
        )
    solve = partial(descend, max_iterations=limit)

    def starts(passed: list[Segment]) -> list[Array]:
        return [stable.structure.pack(values) for values in scanned(stable.structure, passed)]

    return unstable or allowing(disturbance, stable, segments, starts, solve)


def _moves_unforced(segment: Segment) -> bool:
    """Return whether the output has a clear trend before any input changes."""
    u, y = segment
    y = y[: np.argmax((u != u[0]).any(axis=1)) + 1, 0]
    if len(seen := np.flatnonzero(~np.isnan(y))) < 6:
        return False
    trend = np.polynomial.Polynomial.fit(seen, y[seen], 2)(seen)
    return significant(np.var(trend) * (len(seen) - 3) / (np.var(y[seen] - trend) + 1e-13), 2)


def checked_bounds(bounds: Bounds | None) -> dict[str, tuple[Any, Any]]:
    """Return a copy of the user's bounds."""
    if bounds is not None and not isinstance(bounds, Mapping):
        raise SettingError("Give bounds as a dict of (lower, upper) by the parameters' names.")
    return dict(bounds or {})


def _led_in(record: Data, before: Any) -> Data:
    """Return the record with one more sample in front, at which the inputs are `before`."""
    level = as_columns(np.atleast_1d(before), "before").ravel()
    if len(level) not in (1, len(record.inputs)) or np.isnan(level).any():
        raise SettingError(f"before is {before!r}. Give a number, or one for each input.")
    y = np.insert(record.y, 0, np.nan, axis=0) if record.outputs else None
    return record.replace(u=np.insert(record.u, 0, level, axis=0), y=y)


def _about_first_input(experiments: Experiments) -> Experiments:
    signature, first = experiments.signature, experiments.segments[0].u[0]
    level = signature.u_scale.undo(first)
    level[np.abs(level) < 1e-12 * signature.u_scale.spread] = 0.0
    signature = replace(signature, u_scale=Scale(level, signature.u_scale.spread))
    return Experiments(signature, [Segment(u - first, y) for u, y in experiments.segments])


def _limits(form: Form, bounds: Bounds, shape: tuple[int, ...], dt: float) -> Array:
    """Return the lower and upper limits, each (ny, nu, .); times and damping cannot be negative."""
    least = {"Tp": 1e-4 * dt, "Tw": 1e-4 * dt, "Ze": 0.0, "Td": 0.0, "de": 0.0}
    limits = np.full((2, *shape), np.inf)
    limits[0] = [least.get(name[:2], -np.inf) for name in form.names]
    for name, pair in bounds.items():
        if name not in form.names:
            raise SettingError(f"bounds names '{name}', but the model has {quoted(form.names)}.")
        own = limits[..., form.names.index(name)]
        try:
            low, high = pair
            own[0] = np.maximum(own[0], -np.inf if low is None else low)
            own[1] = np.inf if high is None else high
        except TypeError, ValueError:
            own[0] = np.nan
        if not np.all(own[0] <= own[1]) or np.isposinf(own[0]).any():
            raise SettingError(
                f"The bounds on {name} are {pair!r}. Give (lower, upper) in rising order, with "
                "None for no limit; a time cannot be negative."
            )
    return limits


def _early(length: int) -> int:
    """Return how many samples count as the start of a run, which is never most of a short one."""
    return max(min(10, (length - 1) // 2), length // 20)


def _check_dead_times(experiments: Experiments, least: Array, n_values: int) -> None:
    """Refuse dead times (ny, nu) that put the response to an input beyond the end of the data."""
    signature = experiments.signature
    for i, j in np.argwhere(least > 0):
        count = 0
        for u, y in experiments.segments:
            moved = np.append(np.flatnonzero(u[:, j] != u[0, j]), len(u))[0]
            reached = np.arange(len(y)) >= moved + least[i, j] / signature.dt
            count += int(np.sum(~np.isnan(y[reached, i])))
        if count < n_values:
            raise DataError(
                f"A dead time of {least[i, j]:g} leaves {count} sample(s) that can respond to a "
                f"change of '{signature.inputs.names[j]}', too few to fit. It is a time, and one "
                f"sample is {signature.dt:g}: lower it, or use a longer record."
            )


def _check(experiments: Experiments, form: Form, n_unknowns: int, lively: bool) -> None:
    signature = experiments.signature
    count = min(sum(np.sum(~np.isnan(y), axis=0) for _, y in experiments.segments))  # type: ignore[arg-type]
    if lively:  # Each run may need an initial state of its own.
        n_unknowns += len(experiments.segments) * experiments.n_inputs * form.n_poles
    if count <= n_unknowns:
        raise DataError(
            f"The data gives {count} usable sample(s), too few for {n_unknowns} parameters. Use a "
            "simpler model or a longer record."
        )
    if lively:
        poles = form.n_poles * np.eye(experiments.n_outputs, dtype=int)
        regressors = Regressors(poles, form.n_zeros + 1, 0)
        taps = regressors.taps(signature.inputs, signature.outputs)
        check_informative(experiments, taps, "the number of poles or zeros")


def _at_operating_point(experiments: Experiments, fits: Sequence[PathFit]) -> Signature:
    """Return the signature about the first sample if that is at rest, else a nearby equilibrium."""
    signature = experiments.signature
    gains, levels = zip(
        *(f.structure.static(f.parameters, f.problem.states(f.solution.x)[0]) for f in fits),
        strict=True,
    )
    if all(fit.structure.at_rest for fit in fits):
        centre = signature.y_scale.undo(np.array(levels))
        return signature.centred_on(signature.u_scale.centre, centre)
    if not fits[0].structure.offset:
        return signature
    mean = np.concatenate([u for u, _ in experiments.segments]).mean(axis=0)
    signature = signature.centred_on(signature.u_scale.undo(mean), signature.y_scale.centre)
    return at_equilibrium(
        signature, np.eye(len(fits)), np.array(gains), levels + np.array(gains) @ mean
    )
