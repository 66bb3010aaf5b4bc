"""`ssest`: a state-space model, started by the subspace method and refined on its own error."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from sysid_nn.base.arrays import Array, bridged
from sysid_nn.core.dynamics import Run, fit_state
from sysid_nn.data.excerpts import liveliest
from sysid_nn.data.experiments import Experiments, Records, Segment
from sysid_nn.data.feedback import counters_at_once
from sysid_nn.errors import MOST_UNKNOWNS, DataError, one_of, whole_number, within_limit
from sysid_nn.fit.covariance import covariance_at
from sysid_nn.fit.error import OutputError
from sysid_nn.fit.estimator import Loss, estimator
from sysid_nn.fit.memory import fit_fading, forgetful, memory
from sysid_nn.fit.starts import best_of, starts_from_part
from sysid_nn.linear.polynomial.pem import refilled, training_of
from sysid_nn.linear.realization import (
    Realization,
    observer,
    predictor_radius,
    with_poles_within,
    with_stable_predictor,
)
from sysid_nn.linear.reduction import reduced
from sysid_nn.linear.statespace.innovations import Innovations, table_of
from sysid_nn.linear.statespace.model import StateSpaceModel
from sysid_nn.linear.statespace.n4sid import (
    SubspaceModel,
    SubspaceSearch,
    n_parameters,
    search,
    with_constant,
)
from sysid_nn.metrics import correlation_time
from sysid_nn.optimize.minimize import Solution, minimize

_TOLERANCE = 1e-6
# In units of chi-squared.
_SIGNIFICANT = 20.0
_TRIAL_ITERATIONS = 30
_ORDERS_AHEAD = 4
_CAUTIOUS = 1e-2
# Of the squared error: a start that leaves less than this has a mode that the other lacks.
_AHEAD = 0.5
# The final held-out error over the least on the way.
_OVERFITTED = 1.15


class _Fit(NamedTuple):
    """A finished search, in which each output was multiplied by its weight."""

    dynamics: Innovations
    problem: OutputError
    solution: Solution
    weights: Array

    @property
    def model(self) -> Realization:
        return self.model_at(self.problem.parameters(self.solution.x))

    def model_at(self, parameters: Array) -> Realization:
        weighted = self.dynamics.model(parameters)
        return weighted.rescaled(np.ones(weighted.B.shape[1]), 1 / self.weights)

    @property
    def errors(self) -> Array:
        return self.problem.errors(self.solution.x)

    @property
    def misfit(self) -> float:
        return self.problem.n_counted * float(np.log(self.solution.cost + 1e-300))


@estimator
def ssest(
    data: Records,
    order: int | None = None,
    *,
    focus: Literal["prediction", "simulation"] | None = None,
    feedthrough: bool | None = None,
    offset: bool = True,
    max_iterations: int = 100,
    loss: Loss = "squared",
) -> StateSpaceModel:
    """Fit `x(t+1) = A x + B u + K e` and `y = C x + D u + e`, starting from `n4sid`.

    `focus` names the error that is minimised. By default it is the simulation error, and K is
    fitted afterwards. It is the one-step prediction error for a time series, for an unstable
    plant, and under feedback if the model leaves nothing to predict. An `order` or `feedthrough`
    of None is chosen from the data.

    >>> from sysid_nn import datasets
    >>> ssest(datasets.mr_damper(), 2).training.focus
    'simulation'
    """
    one_of("focus", focus, (None, "prediction", "simulation"))
    whole_number("max_iterations", max_iterations)
    experiments = Experiments.of(data, centred=offset)
    if focus == "simulation" and not experiments.n_inputs:
        raise DataError("A time series has no input to simulate from. Use focus='prediction'.")
    # LM moves every entry of the matrices, though some of those moves only mix the states.
    size = whole_number("order", 1 if order is None else order, 1)
    ny, nu = experiments.n_outputs, experiments.n_inputs
    entries = (size + ny) * (size + nu + 1) + size * ny
    within_limit(entries, MOST_UNKNOWNS, "unknowns", "Lower the order, or use n4sid")
    found = search(experiments, order, None, feedthrough, offset)
    refiner = _Refiner(experiments.segments, found, offset, max_iterations)
    best, fit = found.candidates[0], None
    if focus == "prediction" or not experiments.n_inputs:
        fit = refiner.predicting(best)
    elif focus is None:
        feedback = found.feedback or counters_at_once(experiments.segments).any()
        # The plain fit decides: a pole that it sends to the unit circle is a sign of drift.
        fit = refiner.predicting(best, charged=False) if feedback or found.unstable else None
        if fit and not (fit.model.radius > 1 or (feedback and refiner.is_complete(fit))):
            fit = None
        elif fit and memory(fit.problem, predictor_radius(fit.model)) >= 1:
            fit = refiner.predicting(best)
    if fit is None:
        fit = refiner.simulating(len(best.model.A) if order else refiner.order_to_simulate())
    model, parameters = fit.model, fit.problem.parameters(fit.solution.x)
    training = training_of(
        [(fit.problem, fit.solution)],
        experiments.signature.y_scale.spread / fit.weights,
        "simulation" if model.K is None else "prediction",
        n_parameters(model, found.feedthrough, offset),
    )
    covariance = covariance_at(fit.problem, fit.solution.x, fit.dynamics.directions(parameters))
    return StateSpaceModel.from_affine(
        experiments.signature,
        refiner.with_noise_model(model) if model.K is None else model,
        training=training,
        singular_values=best.subspace.correlations,
    ).with_covariance(covariance, fit.model_at)


class _Refiner:
    """Improves subspace models on one set of data."""

    def __init__(
        self, segments: Sequence[Segment], found: SubspaceSearch, offset: bool, max_iterations: int
    ) -> None:
        self.segments, self.found = segments, found
        self.offset, self.max_iterations = offset, max_iterations
        self._starts: dict[int, list[Realization]] = {}

    def predicting(self, start: SubspaceModel, charged: bool = True) -> _Fit:
        """Minimise the one-step error. Instability is kept only if it fits significantly better.

        A predictor is `charged` for a long memory.
        """
        weights = np.sqrt(start.variances.min() / start.variances)

        def fitted(model: Realization, limit: float) -> _Fit:
            model = model.rescaled(np.ones(model.B.shape[1]), weights)
            dynamics = self._dynamics(model, limit)
            plain = partial(best_of, max_iterations=self.max_iterations, tolerance=_TOLERANCE)
            solve = partial(_descend, dynamics, self.max_iterations, _TOLERANCE)
            return self._fit(dynamics, [dynamics.pack(model)], weights, solve if charged else plain)

        free = fitted(start.model, np.inf)
        if free.model.radius <= 1 or free.solution.cost < 1e-20:
            return free
        stable = fitted(with_stable_predictor(with_poles_within(free.model, 0.9999)), 1.0)
        evidence = (stable.misfit - free.misfit) / correlation_time(free.errors)
        return free if self.found.unstable and evidence > _SIGNIFICANT else stable

    def is_complete(self, fit: _Fit) -> bool:
        """Return whether the model predicts as well as a long ARX model, to within chance.

        One with a long memory does not count: its slow pole may only trace this record's drift.
        """
        if memory(fit.problem, fit.model.radius) >= 1:
            return False
        errors = fit.errors / fit.weights
        excess = np.log(np.nanmean(errors**2, axis=0) + 1e-10) - self.found.least_misfit
        return bool(len(errors) * excess.sum() < _SIGNIFICANT)

    def simulating(self, order: int) -> _Fit:
        """Minimise the simulation error, but stop early if going on would overfit."""
        models, errors = self._plants(order), self._rehearsal(order)
        dynamics = self._dynamics(models[0], np.inf)
        calm = dynamics.pack(with_poles_within(models[0], 0.9))

        def solve(problem: OutputError, starts: list[Array]) -> Solution:
            if errors[-1] <= _OVERFITTED * errors.min() + 1e-6:
                limit = self.max_iterations
                return fit_fading(problem, starts, dynamics.radius, limit, _TOLERANCE, calm=calm)
            limit = min(max(int(errors.argmin()), 1), self.max_iterations)
            path: list[Array] = []
            descend = partial(minimize, problem, problem.unknowns(starts[0]), damping=_CAUTIOUS)
            stopped = descend(max_iterations=limit, watch=path.append)
            # A pole that crosses the unit circle here is tracing this record's drift.
            stable = [dynamics.radius(problem.parameters(x)) < 1 for x in path]
            if not all(stable):
                stopped = descend(max_iterations=stable.index(False))
            return replace(stopped, stop="stopped early: held-out samples were fitted worse later")

        starts = [dynamics.pack(model) for model in models]
        return self._fit(dynamics, starts, np.ones(len(models[0].C)), solve)

    def order_to_simulate(self) -> int:
        """Return the lowest order that does about as well on held-out samples as any."""
        best, least = 0, np.inf
        for order in sorted({len(candidate.model.A) for candidate in self.found.candidates}):
            if order > best + _ORDERS_AHEAD or least < 1e-6:
                break
            if (error := self._rehearsal(order).min()) < 0.99 * least:
                best, least = order, error
        return best or 1

    def _plants(self, order: int) -> list[Realization]:
        """Return the starts of a simulation fit, the most promising first.

        The subspace method ranks modes by what they add to a prediction. One that matters in a free
        run may show only at a higher order, so a model reduced from there can take the lead.
        """
        if order not in self._starts:
            own = [c for c in self.found.candidates if len(c.model.A) == order]
            plants = [replace(with_poles_within(c.model, 0.9999), K=None) for c in own]
            subspace, part = own[0].subspace, liveliest(self.segments)
            higher = min(2 * order + 4, len(subspace.correlations))
            large = replace(with_poles_within(subspace.model(higher), 0.9999), K=None)
            small = with_poles_within(
                reduced(large, order, [with_constant(u) for u, _ in part]), 0.9999
            )
            leads = _free_run_cost(small, part) < _AHEAD * _free_run_cost(plants[0], part)
            self._starts[order] = [small] * leads + plants
        return self._starts[order]

    def _rehearsal(self, order: int) -> Array:
        """Fit without the last third of each segment; return the error there at each step."""
        part, plant = liveliest(self.segments), self._plants(order)[0]
        dynamics, weights = self._dynamics(plant, np.inf), np.ones(len(plant.C))
        early = [np.arange(len(y)) < 2 * len(y) / 3 for _, y in part]
        known = [Segment(u[rows], y[rows]) for (u, y), rows in zip(part, early, strict=True)]
        problem, whole = _posed(dynamics, known, weights), _posed(dynamics, part, weights)
        held = ~np.concatenate(early)[:, None] & ~np.isnan(whole.targets)
        errors = []

        def score(x: Array) -> None:
            with np.errstate(all="ignore"):
                squares = np.where(held, whole.errors(x) ** 2, 0.0).sum(axis=0)
            errors.append(np.sqrt(squares / np.maximum(held.sum(axis=0), 1)).mean())

        score(start := problem.unknowns(dynamics.pack(plant)))
        minimize(
            problem,
            start,
            max_iterations=_TRIAL_ITERATIONS,
            tolerance=1e-4,
            damping=_CAUTIOUS,
            floor=1e-20,
            watch=score,
        )
        return np.nan_to_num(errors, nan=np.inf)

    def with_noise_model(self, plant: Realization) -> Realization:
        """Return the plant with the K that predicts best."""
        model = observer(plant)
        free = np.zeros(table_of(model).shape, dtype=bool)
        free[: len(plant.A), -len(plant.C) :] = True
        dynamics = Innovations(model, free)
        problem = _posed(dynamics, liveliest(self.segments), np.ones(len(plant.C)))
        solution = _descend(dynamics, _TRIAL_ITERATIONS, 1e-4, problem, [dynamics.pack(model)])
        return dynamics.model(problem.parameters(solution.x))

    def _dynamics(self, model: Realization, limit: float) -> Innovations:
        free, (nx, n_inputs) = np.ones(table_of(model).shape, dtype=bool), model.B.shape
        constant = nx + n_inputs - 1
        free[nx:, nx:constant], free[nx:, constant:] = self.found.feedthrough, False
        free[:, constant] = self.offset
        return Innovations(model, free, limit)

    def _fit(
        self,
        dynamics: Innovations,
        starts: list[Array],
        weights: Array,
        solve: Callable[[OutputError, list[Array]], Solution],
    ) -> _Fit:
        def pose(segments: Sequence[Segment]) -> OutputError:
            return _posed(dynamics, segments, weights)

        problem = pose(self.segments)
        solution = solve(problem, starts_from_part(self.segments, pose, lambda _: starts, solve))
        if dynamics.predicts:
            solution = refilled(problem, solution, solve, dynamics.n_inputs)
        return _Fit(dynamics, problem, solution, weights)


def _descend(
    predictor: Innovations, limit: int, tolerance: float, problem: OutputError, starts: list[Array]
) -> Solution:
    found = best_of(problem, starts, limit, tolerance)
    return forgetful(problem, predictor, found, starts, limit)


@np.errstate(all="ignore")
def _free_run_cost(plant: Realization, segments: Sequence[Segment]) -> float:
    cost = 0.0
    for u, y in segments:
        inputs = with_constant(u)
        errors = plant.run(fit_state(plant.system, inputs, y, None), inputs) - y
        cost += np.sum(errors[~np.isnan(y)] ** 2)
    return float(cost)


def _posed(dynamics: Innovations, segments: Sequence[Segment], weights: Array) -> OutputError:
    runs = []
    for u, y in segments:
        signals = [with_constant(u)] + [bridged(y) * weights] * dynamics.predicts
        runs.append(Run(np.hstack(signals), y * weights, np.zeros(dynamics.n_free_states)))
    return OutputError(dynamics, runs)
