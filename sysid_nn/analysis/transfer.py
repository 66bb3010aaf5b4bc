"""A linear model's responses, poles and zeros, and their uncertainty by the delta method."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import eig, expm, matrix_balance

from sysid_nn.base.arrays import Array, Indices
from sysid_nn.base.filtering import filtered
from sysid_nn.core.structure import independent_directions
from sysid_nn.linear.fir import FIRModel
from sysid_nn.linear.model import LinearModel, plant_of
from sysid_nn.linear.polynomial import PolynomialModel
from sysid_nn.linear.realization import Realization, table_of

_LONGEST_DEFAULT = 100_000
_STILL = 1e-7
_FIRST_STEP = 1e-4
_LINEAR_CHANGE = 1e-3


def pulse_response(model: LinearModel, length: int) -> Array:
    """Return a discrete model's response (length, ny, nu) to a pulse of height 1."""
    if not isinstance(model, FIRModel) and not (
        isinstance(model, PolynomialModel) and model.a.shape[2] == 1
    ):
        return plant_of(model)[0].pulse_response(length)
    # A long FIR is spared its realization, whose size is the square of its length.
    response = np.zeros((length, *model.b.shape[:2]))
    response[: model.b.shape[2]] = np.moveaxis(model.b, 2, 0)[:length]
    if isinstance(model, PolynomialModel) and model.f.shape[2] > 1:
        for i, j in np.ndindex(model.b.shape[:2]):
            response[:, i, j] = filtered(response[:, i, j], model.f[i, j])
    return response


def in_time(nominal: LinearModel, time: Array, stepped: bool) -> Callable[[LinearModel], Array]:
    """Return the function that gives the step or impulse response of models like `nominal`."""
    if nominal.dt:
        finish: Any = (lambda pulses: pulses.cumsum(axis=0)) if stepped else np.asarray
        return lambda model: finish(pulse_response(model, len(time)))
    # Held fixed, so that a nudge to the dead time cannot move a jump across a sample.
    firsts = np.searchsorted(time, plant_of(nominal)[1] - 1e-9 * time[1])

    def continuous(model: LinearModel) -> Array:
        plant, delays = plant_of(model)
        ny, nu = plant.D.shape
        rates = np.vstack([np.hstack([plant.A, plant.B]), np.zeros((nu, len(plant.A) + nu))])
        shown, advance = np.hstack([plant.C, plant.D]), expm(rates * time[1])
        free = Realization(advance, np.zeros((len(rates), 0)), shown, np.zeros((ny, 0)))
        starts = (np.eye(len(rates)) if stepped else rates)[:, len(plant.A) :]
        response = np.zeros((len(time), ny, nu))
        for (i, j), first in np.ndenumerate(firsts):
            if first < len(time):
                state = expm(rates * (time[first] - delays[i, j])) @ starts[:, j]
                response[first:, i, j] = free.run(state, np.zeros((len(time) - first, 0)))[:, i]
        return response

    return continuous


def in_frequency(frequency: Array, dt: float) -> Callable[[LinearModel], Any]:
    """Return the function that gives the complex response (n, ny, nu) of a model with this dt."""
    points = np.exp(1j * frequency * dt) if dt else 1j * frequency

    @cache
    def powers(count: int) -> Any:
        return np.exp(-1j * dt * np.outer(np.arange(count), frequency))

    def at(polynomials: Array) -> Any:
        return np.moveaxis(np.tensordot(polynomials, powers(polynomials.shape[2]), 1), 2, 0)

    def response(model: LinearModel) -> Any:
        if isinstance(model, FIRModel):
            return at(model.b)
        if isinstance(model, PolynomialModel):
            paths = at(model.b) / at(model.f)
            return paths if model.a.shape[2] == 1 else np.linalg.solve(at(model.a), paths)
        plant, delays = plant_of(model)
        identity = np.eye(len(plant.A))
        blocks = np.array_split(points, 1 + len(points) * identity.size // 1_000_000)
        states = [np.linalg.solve(z[:, None, None] * identity - plant.A, plant.B) for z in blocks]
        lag = np.exp(-1j * np.multiply.outer(frequency, delays))
        return (plant.C @ np.concatenate(states) + plant.D) * lag

    return response


def modes(model: LinearModel) -> Any:
    """Return the poles in continuous time, but for integrators and pure delays."""
    poles = plant_of(model)[0].poles.astype(complex)
    if model.dt:
        exponents = np.log(poles[np.abs(poles) > 1e-6])
        return exponents[np.abs(exponents) > _STILL] / model.dt
    return poles[np.abs(poles) > _STILL * np.abs(poles).max(initial=0.0)]


def time_grid(dt: float, duration: float) -> Array:
    """Return the times at which a response is given."""
    return dt * np.arange(int(duration / dt + 1e-9) + 1.0) if dt else np.linspace(0, duration, 1001)


def settling_time(model: LinearModel) -> float:
    """Return a duration in which the step response settles, or shows that it does not."""
    (plant, delays), poles = plant_of(model), modes(model)
    dead = max(delays.max(initial=0.0), len(plant.A) * model.dt)
    if (growth := poles.real.max(initial=0.0)) > 0.01 * np.abs(poles).min(initial=np.inf):
        fading = 3 / growth
    else:
        fading = 8 / np.maximum(-poles.real, 0.01 * np.abs(poles)).min(initial=np.inf)
    longest = dead + max(fading or 3 * delays.max(initial=0.0), 10 * model.dt) or 10.0
    time = time_grid(model.dt, min(longest, _LONGEST_DEFAULT * model.dt or np.inf))
    response = in_time(model, time, True)(model)
    moving = np.abs(response - response[-1]) > 0.005 * np.abs(response).max(axis=0)
    last = time[np.flatnonzero(moving.any(axis=(1, 2))).max(initial=0)]
    return float(min(max(1.3 * last, 10 * model.dt) or time[-1], time[-1]))


def frequency_range(model: LinearModel) -> tuple[float, float]:
    """Return the frequencies between which the response does something."""
    delays = plant_of(model)[1]
    corners = np.concatenate([np.abs(modes(model)), 1 / delays[delays > 0]])
    if model.dt:
        nyquist = np.pi / model.dt
        slowest = min(corners.min(initial=np.inf), 3 / settling_time(model))
        return float(np.clip(slowest / 20, 1e-6 * nyquist, 1e-2 * nyquist)), nyquist
    corners = corners if len(corners) else np.ones(1)
    # Further up, the phase of a dead time dwarfs everything else.
    highest = min(30 * corners.max(), 10 / delays.max() if delays.any() else np.inf)
    return float(corners.min() / 30), float(max(highest, 3 * np.abs(modes(model)).min(initial=0)))


def frequency_grid(model: LinearModel, lowest: float, highest: float) -> Array:
    """Return frequencies that miss no resonance, and between which the phase moves little."""
    poles, n_states = modes(model), len(plant_of(model)[0].A)
    sharp = poles[poles.imag > 5 * np.abs(poles.real)]
    widths = np.maximum(np.abs(sharp.real), 1e-6 * sharp.imag)
    peaks = sharp.imag + np.outer([-4, -2, -1, -0.5, -0.01, 0.5, 1, 2, 4], widths)
    even = np.linspace(0, np.pi / model.dt, 3 * n_states) if model.dt else np.zeros(0)
    extra = np.concatenate([peaks.ravel(), even])
    inside = extra[(extra > lowest) & (extra < highest)]
    return np.union1d(np.geomspace(lowest, highest, 300), inside)


def variations(model: LinearModel, quantity: Callable[[LinearModel], Any]) -> Iterator[Any]:
    """Yield the first-order change of `quantity` for one standard deviation of each direction.

    The directions are independent, so the changes' squares sum to the variance. Differences along
    them, unlike those along single parameters, do not have to cancel each other afterwards.
    """
    nominal, parameters = quantity(model), model.parameters
    size = np.abs(nominal).max(axis=0, initial=0.0)
    size = np.where(size > 0, size, np.inf)
    for direction in independent_directions(np.asarray(model.covariance), parameters):
        step = _FIRST_STEP
        for _ in range(12):
            change = quantity(model.with_parameters(parameters + step * direction)) - nominal
            excess = np.max(np.abs(change) / size, initial=0.0) / _LINEAR_CHANGE
            if excess <= 1:
                break
            step /= 10 * excess if excess < 1e3 else 1e4
        yield change / step


def standard_deviation(model: LinearModel, quantity: Callable[[LinearModel], Array]) -> Any:
    """Return that of a real `quantity`, or None if the model has no covariance."""
    if model.covariance is None:
        return None
    start = np.zeros(quantity(model).shape)
    return np.sqrt(sum(map(np.square, variations(model, quantity)), start))


class _Roots(NamedTuple):
    """Eigenvalues of part of [A B; C D]; a change dP moves each by `left' dP right`."""

    values: Any
    left: Any
    right: Any


def poles_and_zeros(model: LinearModel) -> dict[str, Any]:
    """Return the fields of a `PoleZeroMap`."""
    matrix, ny, nu = _system_matrix(model), len(model.outputs), len(model.inputs)
    nx, paths, found = len(matrix) - ny, list(np.ndindex(ny, nu)), []
    for i, j in paths:
        states = _on_path(matrix[:nx, :nx], matrix[:nx, nx + j], matrix[nx + i, :nx])
        rows, columns = np.append(states, nx + i), np.append(states, nx + j)
        n_zeros = len(states) - _relative_degree(matrix[np.ix_(rows, columns)])
        found.append(_roots(matrix, states, states, len(states), len(states)))
        found.append(_roots(matrix, rows, columns, len(states), n_zeros))
    values = [roots.values for roots in found]
    fields: dict[str, Any] = {"pole_covariance": None, "zero_covariance": None}
    if model.covariance is not None:
        spreads = np.split(_covariance(model, matrix, found), np.cumsum([*map(len, values)])[:-1])
        fields["pole_covariance"] = dict(zip(paths, spreads[::2], strict=True))
        fields["zero_covariance"] = dict(zip(paths, spreads[1::2], strict=True))
    fields["poles"] = dict(zip(paths, values[::2], strict=True))
    return fields | {"zeros": dict(zip(paths, values[1::2], strict=True))}


def _system_matrix(model: LinearModel) -> Array:
    return table_of(plant_of(model)[0])


def _on_path(a: Array, b: Array, c: Array) -> Indices:
    """Return the states that are wired to both ends. A chance cancellation stays on show."""

    def reached(links: Any, found: Any) -> Any:
        newest = found
        while newest.any():
            newest = links[:, newest].any(axis=1) & ~found
            found = found | newest
        return found

    return np.flatnonzero(reached(a != 0, b != 0) & reached(a.T != 0, c != 0))


def _relative_degree(matrix: Array) -> int:
    """Return the position of the first of D, CB, CAB.. that is more than rounding."""
    a, state, c = matrix[:-1, :-1], matrix[:-1, -1], matrix[-1, :-1]
    if matrix[-1, -1]:
        return 0
    for degree in range(1, len(a)):
        if abs(c @ state) > 1e-12 * (np.abs(c) @ np.abs(state)):
            return degree
        state = a @ state / (np.abs(state).max() or 1.0)
    return len(a)


def _roots(matrix: Array, rows: Indices, columns: Indices, n_states: int, count: int) -> _Roots:
    """Return the `count` least z at which `part - z E` is singular; E is 1 on the states."""
    left, right = (np.zeros((size, count), complex) for size in matrix.shape)
    if not count:
        return _Roots(np.zeros(0, complex), left, right)
    part = matrix[np.ix_(rows, columns)]
    if len(rows) > n_states:  # The channel's units must not set the rounding of the rest.
        gain = np.abs(part[-1]).max() * np.abs(part[:, -1]).max() / (np.abs(part[-1, -1]) or 1.0)
        weight = 1.0 if part[-1, -1] else max(np.abs(part[:-1, :-1]).max(), 1e-100) ** 2
        part[-1] *= (factor := weight / gain)
    part, (scale, _) = matrix_balance(part, permute=False, separate=True)
    on_states = np.arange(len(rows)) < n_states
    values, w, v = eig(part, None if on_states.all() else np.diag(1.0 * on_states), left=True)
    kept = np.argsort(np.abs(values))[:count][::-1]
    w, v = w[:, kept].conj() / scale[:, None], v[:, kept] * scale[:, None]
    if len(rows) > n_states:
        w[-1] *= factor
    # Roots at the origin are there by structure: they are delays or integrators.
    moves = values[kept] != 0
    left[rows], right[columns] = np.where(moves, w / (w * v)[:n_states].sum(axis=0), 0.0), v
    return _Roots(values[kept], left, right)


def _covariance(model: LinearModel, nominal: Array, found: list[_Roots]) -> Array:
    left, right = np.hstack([r.left for r in found]), np.hstack([r.right for r in found])

    def entries(other: LinearModel) -> Array:
        matrix = _system_matrix(other)
        return (matrix if matrix.shape == nominal.shape else nominal + np.nan).ravel()

    covariance = np.zeros((left.shape[1], 2, 2))
    for change in variations(model, entries):
        change = change.reshape(nominal.shape)
        rows, columns = change.any(axis=1), change.any(axis=0)
        moves = (left[rows] * (change[np.ix_(rows, columns)] @ right[columns])).sum(axis=0)
        parts = np.column_stack([moves.real, moves.imag])
        covariance += parts[:, :, None] * parts[:, None, :]
    return covariance
