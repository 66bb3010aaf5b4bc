"""`ssest`: a state-space model, started by the subspace method and refined on its own error."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np

from sysid_nn.base.arrays import Array
from sysid_nn.base.statistics import significant
from sysid_nn.core.dynamics import fit_state
from sysid_nn.data.excerpts import liveliest
from sysid_nn.data.experiments import Experiments, Records, Segment
from sysid_nn.errors import MOST_UNKNOWNS, DataError, one_of, whole_number, within_limit
from sysid_nn.fit.covariance import covariance_at
from sysid_nn.fit.error import Fit, OutputError, training_of
from sysid_nn.fit.estimator import Loss, estimator
from sysid_nn.fit.memory import fit_with_short_memory, forgetful, memory
from sysid_nn.fit.starts import best_of, fit_by_parts, refilled
from sysid_nn.linear.realization import (
    Realization,
    observer,
    predictor_radius,
    table_of,
    with_poles_within,
    with_stable_predictor,
)
from sysid_nn.linear.reduction import reduced
from sysid_nn.linear.statespace.innovations import Innovations
from sysid_nn.linear.statespace.model import StateSpaceModel
from sysid_nn.linear.statespace.n4sid import (
    n_parameters,
    search,
    with_constant,
)
from sysid_nn.optimize.minimize import minimize

_TOLERANCE = 1e-6
_TRIAL_ITERATIONS = 30
_ORDERS_AHEAD = 4
_CAUTIOUS = 1e-2
# Of the squared error: a start that leaves less than this has a mode that the other lacks.
_AHEAD = 0.5
# The final held-out error over the least on the way.
_OVERFITTED = 1.15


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
    refiner = Refiner(experiments, order, feedthrough, offset, max_iterations)
    found, fit = refiner.found, None
    if focus == "prediction" or not experiments.n_inputs:
        fit = refiner.predicting()
    elif focus is None and (found.unstable or found.feedback()):
        # The plain fit decides: a pole that it sends to the unit circle is a sign of drift.
        fit = refiner.predicting(charged=False)
        if not (model_of(fit).radius > 1 or (found.feedback() and refiner.is_complete(fit))):
            fit = None
        elif memory(fit.problem, predictor_radius(model_of(fit))) >= 1:
            fit = refiner.predicting()
    fit = fit or refiner.simulating(order or refiner.order_to_simulate())
    model, structure = model_of(fit), fit.structure
    training = training_of(
        [fit],
        experiments.signature.y_scale.spread / structure.weights,
        "simulation" if model.K is None else "prediction",
        n_parameters(model, found.feedthrough, offset),
    )
    return StateSpaceModel.from_affine(
        experiments.signature,
        refiner.with_noise_model(model) if model.K is None else model,
        training=training,
        singular_values=found.candidates[0].subspace.correlations,
    ).with_covariance(covariance_at(fit, structure.directions(fit.parameters)), structure.unpack)


def model_of(fit: Fit[Innovations]) -> Realization:
    """Return a fit's model; its last input is the constant 1."""
    return fit.structure.unpack(fit.parameters)


class Refiner:
    """Finds subspace models of one set of data, and improves them."""

    def __init__(
        self,
        experiments: Experiments,
        order: int | None,
        feedthrough: bool | None,
        offset: bool = True,
        max_iterations: int = 100,
    ) -> None:
        # LM moves every entry of the matrices, though some of those moves only mix the states.
        size = whole_number("order", 1 if order is None else order, 1)
        entries = (size + experiments.n_outputs) * (2 * size + experiments.n_inputs + 1) - size**2
        within_limit(entries, MOST_UNKNOWNS, "unknowns", "Lower the order, or use n4sid")
        self.found = search(experiments, order, None, feedthrough, offset)
        self.segments, self.offset, self.limit = experiments.segments, offset, max_iterations
        self._starts: dict[int, list[Realization]] = {}

    def predicting(self, charged: bool = True) -> Fit[Innovations]:
        """Minimise the one-step error. Instability is kept only if it fits significantly better.

        A predictor is `charged` for a long memory.
        """
        start = self.found.candidates[0]

        def solve(problem: OutputError[Innovations], starts: list[Array]) -> Fit[Innovations]:
            fit = best_of(problem, starts, self.limit, _TOLERANCE)
            return forgetful(fit, starts, self.limit) if charged else fit

        def fitted(model: Realization, radius: float) -> Fit[Innovations]:
            form = self._dynamics(model, radius, np.sqrt(start.variances.min() / start.variances))
            fit = fit_by_parts(form, self.segments, lambda _: [form.pack(model)], solve)
            return refilled(fit, solve, form.n_inputs)

        free = fitted(start.model, np.inf)
        if model_of(free).radius <= 1 or free.solution.cost < 1e-20:
            return free
        stable = fitted(with_stable_predictor(with_poles_within(model_of(free), 0.9999)), 1.0)
        shown = self.found.unstable and significant(free.score.gain_over(stable.score))
        return free if shown else stable

    def is_complete(self, fit: Fit[Innovations]) -> bool:
        """Return whether the model predicts as well as a long ARX model, to within chance.

        One with a long memory does not count: its slow pole may only trace this record's drift.
        """
        if memory(fit.problem, model_of(fit).radius) >= 1:
            return False
        errors = fit.score.errors / fit.structure.weights
        excess = np.log(np.nanmean(errors**2, axis=0) + 1e-10) - self.found.least_misfit
        return not significant(len(errors) * excess.sum())

    def simulating(self, order: int) -> Fit[Innovations]:
        """Minimise the simulation error, but stop early if going on would overfit."""
        models, errors = self._plants(order), self._rehearsal(order)
        dynamics = self._dynamics(models[0])
        calm = dynamics.pack(with_poles_within(models[0], 0.9))

        def solve(problem: OutputError[Any], starts: list[Array]) -> Fit[Innovations]:
            if errors[-1] <= _OVERFITTED * errors.min() + 1e-6:
                return fit_with_short_memory(
                    problem, starts, dynamics.radius, self.limit, _TOLERANCE, calm=calm
                )
            limit = min(max(int(errors.argmin()), 1), self.limit)
            path: list[Array] = []
            descend = partial(minimize, problem, problem.unknowns(starts[0]), damping=_CAUTIOUS)
            stopped = descend(max_iterations=limit, watch=path.append)
            # A pole that crosses the unit circle here is tracing this record's drift.
            stable = [dynamics.radius(problem.parameters(x)) < 1 for x in path]
            if not all(stable):
                stopped = descend(max_iterations=stable.index(False))
            stop = "stopped early: held-out samples were fitted worse later"
            return Fit(problem, replace(stopped, stop=stop))

        starts = [dynamics.pack(model) for model in models]
        return fit_by_parts(dynamics, self.segments, lambda _: starts, solve)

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
        """Fit without the last quarter of the targets; return the error there at each step."""
        dynamics = self._dynamics(plant := self._plants(order)[0])
        kept, aside = OutputError.on(dynamics, liveliest(self.segments)).split(2, 1)
        path = [kept.unknowns(dynamics.pack(plant))]
        cautiously = partial(minimize, tolerance=1e-4, damping=_CAUTIOUS, floor=1e-20)
        cautiously(kept, path[0], max_iterations=_TRIAL_ITERATIONS, watch=path.append)
        return np.array([aside.rms(x) for x in path])

    def with_noise_model(self, plant: Realization) -> Realization:
        """Return the plant with the K that predicts best."""
        model = observer(plant)
        free = np.zeros(table_of(model).shape, dtype=bool)
        free[: len(plant.A), -len(plant.C) :] = True
        dynamics = Innovations(model, free)
        problem, starts = OutputError.on(dynamics, liveliest(self.segments)), [dynamics.pack(model)]
        fit = best_of(problem, starts, _TRIAL_ITERATIONS, 1e-4)
        return model_of(forgetful(fit, starts, _TRIAL_ITERATIONS))

    def _dynamics(
        self, model: Realization, limit: float = np.inf, weights: Array | None = None
    ) -> Innovations:
        free, (nx, n_inputs) = np.ones(table_of(model).shape, dtype=bool), model.B.shape
        constant = nx + n_inputs - 1
        free[nx:, nx:constant], free[nx:, constant:] = self.found.feedthrough, False
        free[:, constant] = self.offset
        return Innovations(model, free, limit, weights)


@np.errstate(all="ignore")
def _free_run_cost(plant: Realization, segments: Sequence[Segment]) -> float:
    cost = 0.0
    for u, y in segments:
        inputs = with_constant(u)
        errors = plant.run(fit_state(plant.system, inputs, y, None), inputs) - y
        cost += np.sum(errors[~np.isnan(y)] ** 2)
    return float(cost)
