"""Fits a `GP` to the rows of a table: its hyperparameters, and an exact or sparse posterior."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from sysid_nn.base.arrays import Array
from sysid_nn.core.training import Training
from sysid_nn.data.experiments import Signature
from sysid_nn.errors import SettingError, whole_number
from sysid_nn.gp.catalogue import Custom, OnColumns, SquaredExponential, check
from sysid_nn.gp.function import GP, GPFunction
from sysid_nn.gp.kernel import Hyper, Kernel, White, fixed, values_of
from sysid_nn.gp.posterior import (
    Inducing,
    Posterior,
    Rows,
    choose_points,
    exact_likelihood,
    exact_posterior,
    leave_one_out,
)
from sysid_nn.optimize.likelihood import Peak, maximise

MOST_EXACT_ROWS = 3000
MOST_POINTS = 1000
# Rival starts are followed on this many rows, and the best of them on all.
_SCOUTING_ROWS = 300
# The bound is climbed on as many rows as keep rows x points² to this.
_SPARSE_TUNING_WORK = 1.5e9
_SPARSE_TUNING_POINTS = 400
_JUDGING_ROWS = 5000
_SHORTER = (1.0, 0.2, 0.03)
# The matrix of an exact GP on this many rows takes 3.2 GB.
_EXACT_LIMIT = 20_000
_USUAL_STARTS = 3
_METHODS = {"likelihood": "marginal likelihood", "loo": "leave-one-out", None: "given kernel"}


class Space:
    """A kernel's free hyperparameters, as logarithms relative to values that suit the data."""

    def __init__(self, kernel: Kernel, rows: Rows) -> None:
        plane = np.linalg.lstsq(rows.basis, rows.y, rcond=1e-10)[0]
        variance = float(np.mean((rows.y - rows.basis @ plane) ** 2))
        variance = max(variance, 1e-20 * float(np.mean(rows.y**2))) or 1.0
        self.kernel, (self._values, low, high) = kernel, kernel.limits.T
        self.free = low != high
        self._typical = np.array(kernel.typical(rows.x, variance))[self.free]
        roles = [
            "noise" if isinstance(part, White) else name
            for part in kernel.walk()
            for name in part._hypers
            for _ in values_of(getattr(part, name))
        ]
        self.is_length, self.is_noise, self.is_variance = (
            np.array(roles)[self.free] == role for role in ("length", "noise", "variance")
        )
        self.initial = self.point(kernel)
        own = np.log(np.column_stack([low, high])[self.free] / self._typical[:, None])
        wide = np.log(np.where(self.is_length[:, None], [1e-5, 1e6], [1e-10, 1e6]))
        wide[:, 0], wide[:, 1] = (
            np.minimum(wide[:, 0], self.initial),
            np.maximum(wide[:, 1], self.initial),
        )
        self.bounds = np.where(np.isnan(own), wide, own)

    def point(self, kernel: Kernel) -> Array:
        """Return the point of a kernel of this form."""
        return np.log(kernel.limits[self.free, 0] / self._typical)

    def at(self, point: Array) -> Kernel:
        """Return the kernel at a point."""
        values = self._values.copy()
        values[self.free] = self._typical * np.exp(point)
        return self.kernel.with_values(values)

    def climb(
        self,
        score: Callable[[Kernel], tuple[float, Array]],
        start: Array,
        tolerance: float,
        max_iterations: int = 200,
        units: Array | float = 1.0,
    ) -> Peak:
        """Maximise a score that comes with its gradient in all the log hyperparameters."""

        def objective(point: Array) -> tuple[float, Array]:
            value, gradient = score(self.at(point * units))
            return value, gradient[self.free] * units

        peak = maximise(
            objective, start / units, (self.bounds.T / units).T, tolerance, max_iterations
        )
        return peak._replace(x=peak.x * units)

    def units(self, score: Callable[[Kernel], tuple[float, Array]], point: Array) -> Array | float:
        """Return steps of about equal curvature, in which a climb takes fewer iterations."""
        try:
            centre = score(self.at(point))[1][self.free]
            moved = [
                score(self.at(point + step))[1][self.free] for step in 0.1 * np.eye(len(point))
            ]
        except np.linalg.LinAlgError:
            return 1.0
        curvature = np.nan_to_num(np.abs(np.diag(moved - centre)) / 0.1)
        return 1 / np.sqrt(np.clip(curvature, 1.0, 1e4))

    def starts(self, count: int, rng: np.random.Generator) -> list[Array]:
        """Return the given values, typical ones with ever shorter lengths, then random ones."""
        points = [self.initial]
        for point in (np.log(factor) * self.is_length for factor in _SHORTER):
            points += [] if any(np.allclose(point, other) for other in points) else [point]
        points += list(rng.normal(-1.0 * self.is_length, 1.5, (count, len(self.initial))))
        return points[:count]

    def revived(self, point: Array) -> Array:
        """Bring back what few rows have switched off, where no gradient would reach it again."""
        low = np.where(self.is_length, -np.inf, np.minimum(self.initial, 0.0) - 8.0)
        high = np.where(self.is_length, np.maximum(self.initial, 0.0) + 3.0, np.inf)
        return np.clip(point, low, high)


class Tuned(NamedTuple):
    """A kernel, and the iterations that the last stage of its search took."""

    kernel: Kernel
    iterations: int


def tune_exact(
    kernel: Kernel,
    rows: Rows,
    criterion: str,
    starts: int,
    rng: np.random.Generator,
    tolerance: float = 1e-5,
) -> Tuned:
    """Maximise the marginal "likelihood" or the "loo" score."""
    space = Space(kernel, rows)
    score = exact_likelihood if criterion == "likelihood" else leave_one_out
    few = rows.at_most(_SCOUTING_ROWS, rng)
    points = space.starts(starts, rng)
    if few is rows:
        peaks = [space.climb(lambda k: score(k, rows), x, 0.01 * tolerance) for x in points]
        best = max(peaks, key=lambda peak: peak.score)
        return Tuned(space.at(best.x), best.iterations)
    peaks = [space.climb(lambda k: score(k, few), x, 1e-2, 30) for x in points]
    patch = _patch(rows, few.x[0])
    local = (
        space.point(Space(kernel, patch).at(np.zeros(len(space.initial))))
        + np.log(_SHORTER[2]) * space.is_length
    )
    close_up = space.climb(lambda k: score(k, patch), local, 0.1, 10).x
    points = [space.initial, space.revived(close_up)] + [
        space.revived(peak.x)
        for k, peak in enumerate(peaks)
        if all(abs(peak.score - other.score) > 0.5 for other in peaks[:k] if other.score > -np.inf)
    ]
    start = max(points, key=lambda point: _likelihood(space.at(point), rows))
    units = space.units(lambda k: score(k, few), start)
    best = space.climb(lambda k: score(k, rows), start, tolerance, units=units)
    return Tuned(space.at(best.x), best.iterations)


def tune_sparse(
    kernel: Kernel, rows: Rows, criterion: str, starts: int, most: int, rng: np.random.Generator
) -> Tuned:
    """Tune an exact GP on a sample, then climb the bound, choosing the points afresh in turn."""
    by_loo = criterion == "loo"
    sample = rows.at_most(1500 if by_loo else 2 * _SCOUTING_ROWS, rng)
    tuned = tune_exact(kernel, sample, criterion, starts, rng, 1e-2)
    if by_loo or sample is rows:
        return tuned
    space = Space(kernel, rows)
    patch = _patch(rows, sample.x[0])
    rivals = tuned.kernel, tune_exact(kernel, patch, criterion, starts, rng, 1.0).kernel
    judges, iterations = rows.at_most(_JUDGING_ROWS, rng), 0

    def merit(point: Array) -> float:
        z = choose_points(space.at(point), judges.x, min(most, _SPARSE_TUNING_POINTS), rng)
        with suppress(np.linalg.LinAlgError):
            sparse = Inducing(space.at(point), z)
            return float(np.fmax(sparse.condition(sparse.sums(judges)).log_likelihood, -np.inf))
        return -np.inf

    point = max((space.revived(space.point(rival)) for rival in rivals), key=merit)
    for _ in range(3):
        z = choose_points(space.at(point), rows.x, min(most, _SPARSE_TUNING_POINTS), rng)
        sample = rows.at_most(min(int(_SPARSE_TUNING_WORK / len(z) ** 2), 100_000), rng)
        peak = space.climb(partial(_bound, z, sample), point, 0.5, 10)
        shortened = (point - peak.x)[space.is_length].max(initial=0.0)
        point, iterations = peak.x, iterations + peak.iterations
        if shortened < 0.15:
            break
    return Tuned(space.at(point), iterations)


@np.errstate(all="ignore")
def tuned_posterior(
    kernel: Kernel,
    rows: Rows,
    criterion: str | None,
    starts: int,
    inducing: int | str | None,
    rng: np.random.Generator,
) -> tuple[Posterior, int]:
    """Return the posterior for the tuned kernel, and the iterations that tuning took."""
    automatic, tuned = inducing == "auto", Tuned(kernel, 0)
    tunable = criterion is not None and Space(kernel, rows).free.any()
    if inducing is None or len(rows.y) <= (MOST_EXACT_ROWS if automatic else int(inducing)):
        if criterion and tunable:
            tuned = tune_exact(kernel, rows, criterion, starts, rng)
        return _or_refuse(lambda: exact_posterior(tuned.kernel, rows)[0]), tuned.iterations
    most = MOST_POINTS if automatic else int(inducing)
    if criterion and tunable:
        tuned = tune_sparse(kernel, rows, criterion, starts, most, rng)

    def condition() -> Posterior:
        points = choose_points(tuned.kernel, rows.x, most, rng, thrifty=automatic)
        sparse = Inducing(tuned.kernel, points)
        return sparse.condition(sparse.sums(rows))

    return _or_refuse(condition), tuned.iterations


def _patch(rows: Rows, centre: Array) -> Rows:
    """Return the rows nearest a point. They show fine detail that a thin sample takes for noise."""
    distances = np.square((rows.x - centre) / (rows.x.std(axis=0) + 1e-300)).sum(axis=1)
    return rows.take(np.argsort(distances)[:_SCOUTING_ROWS])


def _bound(points: Array, rows: Rows, kernel: Kernel) -> tuple[float, Array]:
    return Inducing(kernel, points).bound(rows)


def _likelihood(kernel: Kernel, rows: Rows) -> float:
    try:
        return float(np.nan_to_num(exact_posterior(kernel, rows)[0].log_likelihood, nan=-np.inf))
    except np.linalg.LinAlgError:
        return -np.inf


def _or_refuse(condition: Callable[[], Posterior]) -> Posterior:
    with suppress(np.linalg.LinAlgError):
        posterior = condition()
        if np.isfinite(posterior.log_likelihood) and np.isfinite(posterior.weights).all():
            return posterior
    raise SettingError(
        "The kernel overflows on this data, or is no covariance. Rescale X or the kernel's "
        "lengths, and test a kernel of your own with sn.kernels.check."
    )


def fit_gp(
    net: GP,
    signature: Signature,
    x: Array,
    y: Array,
    *,
    starts: int,
    seed: int,
    flat: bool = False,
    columns: Sequence[int] | None = None,
) -> GPFunction:
    """Fit each column of `y` where it is not missing. The kernel sees `columns`, or all of `x`."""
    if net.inducing is None and len(x) > _EXACT_LIMIT:
        raise SettingError(
            f"An exact GP takes up to {_EXACT_LIMIT:,} rows, and there are {len(x):,}. Leave out "
            "inducing=None, for a sparse one."
        )
    starts = _USUAL_STARTS - 1 + whole_number("starts", starts, 1)
    rng = np.random.default_rng(whole_number("seed", seed))
    blank = GPFunction(signature, net, (), None, False)
    posteriors, iterations, n_free = [], 0, 0
    for rows in rows_by_output(blank, x, y):
        kernel = _full_kernel(net, rows, columns)
        posterior, steps = tuned_posterior(kernel, rows, net.tune, starts, net.inducing, rng)
        posteriors.append(posterior)
        iterations += steps
        n_free += rows.basis.shape[1] + bool(net.tune) * int(Space(kernel, rows).free.sum())
    function = replace(blank, posteriors=tuple(posteriors))
    training = Training.scored(
        signature.y_scale.apply(y),
        [(function.predict(x) - y) / signature.y_scale.spread],
        signature.y_scale.spread,
        method=_METHODS[net.tune],
        focus="static",
        stop="tuned by L-BFGS-B" if iterations else "solved directly",
        iterations=iterations,
        parameters=n_free,
    )
    return replace(function, training=training, flat=flat)


def rows_by_output(function: GPFunction, x: Array, y: Array) -> list[Rows]:
    """Return each output's measured rows, less the given part of the mean."""
    basis = function.basis(x)
    return [
        Rows(x, basis, column).take(np.flatnonzero(~np.isnan(column)))
        for column in (y - function.level(x)).T
    ]


def _full_kernel(net: GP, rows: Rows, columns: Sequence[int] | None) -> Kernel:
    """Return the kernel with its noise; what the user did not give is sized to the data."""

    def sized(kernel: Kernel) -> Kernel:
        return Space(kernel, rows).at(np.zeros(len(kernel.limits)))

    n_inputs = rows.x.shape[1] if columns is None else len(columns)
    kernel = SquaredExponential([1.0] * n_inputs) if net.kernel is None else net.kernel
    kernel = kernel if columns is None else OnColumns(kernel, columns)
    if net.kernel is None:
        kernel = sized(kernel)
    if any(isinstance(part, Custom) for part in kernel.walk()) and not (
        found := check(kernel, rows.x)
    ):
        raise SettingError(
            f"The kernel is no covariance on this data: its matrix has asymmetry "
            f"{found.asymmetry:.2g} and smallest eigenvalue {found.smallest_eigenvalue:.2g}. Build "
            "it from valid kernels, with sums, products, Warped and Weighted."
        )
    if any(isinstance(part, White) for part in kernel.walk()):
        if net.noise is not None:
            raise SettingError("The kernel already has a White term. Leave out that, or noise.")
        return kernel
    if net.noise is None:
        return kernel + sized(White())
    return kernel + White(net.noise if isinstance(net.noise, Hyper) else fixed(net.noise))
