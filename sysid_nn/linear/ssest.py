"""`ssest`: a state-space model, started by the subspace method and refined on its own error."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np
from numba import uint64
from scipy.linalg import null_space

from sysid_nn.base.arrays import Array, Indices, Mask, bridged, row_blocks
from sysid_nn.base.compiled import INDICES, compiled, reads, writes
from sysid_nn.core.structure import Run, Trace, fit_state
from sysid_nn.data.experiments import Experiments, Records, Scale, Segment, liveliest
from sysid_nn.errors import MOST_UNKNOWNS, DataError, one_of, whole_number, within_limit
from sysid_nn.fit.disturbed import (
    ALLOWANCES,
    Allowance,
    Disturbed,
    allowing,
    badness,
    record_of_fits,
    stable_unless_shown,
    without_levels,
)
from sysid_nn.fit.error import Fit, OutputError
from sysid_nn.fit.estimator import Loss, estimator
from sysid_nn.fit.score import Score
from sysid_nn.fit.starts import (
    best_of,
    fit_by_parts,
    fit_with_short_memory,
    forgetful,
    memory,
    refilled,
    spans,
    within,
)
from sysid_nn.linear.n4sid import Subspace, n_parameters, search, with_constant
from sysid_nn.linear.realization import (
    Realization,
    observer,
    predictor_radius,
    reduced,
    showing_states,
    table_of,
    with_poles_within,
    with_stable_predictor,
)
from sysid_nn.linear.statespace import StateSpaceModel
from sysid_nn.metrics import significant
from sysid_nn.optimize.minimize import minimize

_TOLERANCE = 1e-6
_TRIAL_ITERATIONS = 30
_ORDERS_AHEAD = 4
_CAUTIOUS = 1e-2
# Of the squared error: a start that leaves less than this has a mode that the other lacks.
_AHEAD = 0.5
# The final held-out error over the least on the way.
_OVERFITTED = 1.15


@compiled(reads(2), reads(2), reads(2), reads(2), INDICES, writes(3), writes(2))
def _slopes(
    transition: Array, c: Array, k: Array, signals: Array, wanted: Indices, z: Array, out: Array
) -> None:
    """Write the derivatives of each output in the `wanted` entries of `[A B K; C D 0]`.

    `z[i, :nx, m]` is signal m filtered by `c[i] (q - transition)^-1`. That is the derivative in
    column m of the top rows; those in the bottom rows follow from it.
    """
    ny, nx, width = c.shape[0], c.shape[1], signals.shape[1]
    following, flat = np.zeros((nx, width)), z.reshape(z.size)
    for t in range(len(signals)):
        for i in range(ny):
            for row in range(ny):
                for m in range(width):
                    z[i, nx + row, m] = signals[t, m] if row == i else 0.0
                for j in range(nx):
                    if k[j, row] != 0.0:
                        for m in range(width):
                            z[i, nx + row, m] -= k[j, row] * z[i, j, m]
            for column in range(len(wanted)):
                out[t * ny + i, column] = flat[uint64(i * (nx + ny) * width + wanted[column])]
            for j in range(nx):
                for m in range(width):
                    following[j, m] = c[i, j] * signals[t, m]
                for source in range(nx):
                    gain = transition[source, j]
                    for m in range(width):
                        following[j, m] += gain * z[i, source, m]
            for j in range(nx):
                for m in range(width):
                    value = following[j, m]
                    z[i, j, m] = 0.0 if abs(value) < 1e-100 else value  # Denormals are very slow.


class Innovations:
    """The `free` entries of `[A B K; C D 0]` as parameters; the others stay as in `model`.

    With a K it is a predictor, run on the inputs followed by the measured outputs. The outputs are
    NaN if that predictor is unstable, or if A has a pole beyond `limit`. It is fitted to the
    outputs times their `weights`.
    """

    def __init__(
        self, model: Realization, free: Mask, limit: float = np.inf, weights: Array | None = None
    ) -> None:
        self.weights = np.ones(len(model.C)) if weights is None else weights
        self.table, self.free, self.limit = table_of(self._weighted(model, 1)), free, limit
        self.n_free_states, self.n_inputs = model.B.shape
        self.predicts = model.K is not None

    def pack(self, model: Realization) -> Array:
        """Return a model's parameters."""
        return table_of(self._weighted(model, 1))[self.free]

    def unpack(self, parameters: Array) -> Realization:
        """Undo `pack`."""
        return self._weighted(self.model(parameters), -1)

    def _weighted(self, model: Realization, power: int) -> Realization:
        return model.rescaled(np.ones(model.B.shape[1]), self.weights**power)

    def run_on(self, segment: Segment) -> Run:
        """Return a segment's run; the last input is the constant 1."""
        u, y = with_constant(segment.u), segment.y * self.weights
        return Run(np.hstack([u] + [bridged(y)] * self.predicts), y, np.zeros(self.n_free_states))

    def model(self, parameters: Array) -> Realization:
        """Return the model of the weighted outputs."""
        table, nx = self.table.copy(), self.n_free_states
        table[self.free] = parameters
        a, b, k = np.hsplit(table[:nx], [nx, nx + self.n_inputs])
        c, d, _ = np.hsplit(table[nx:], [nx, nx + self.n_inputs])
        return Realization(a, b, c, d, k if self.predicts else None)

    def radius(self, parameters: Array) -> float:
        """Return the magnitude of A's slowest pole."""
        return self.model(parameters).radius

    def radius_slopes(self, parameters: Array) -> Array:
        """Return the gradient of that magnitude."""
        poles, modes = np.linalg.eig(self.model(parameters).A)
        k, slopes = np.abs(poles).argmax(), np.zeros(self.table.shape)
        of_pole = np.outer(np.linalg.pinv(modes)[k], modes[:, k])
        slopes[: len(poles), : len(poles)] = (of_pole * np.exp(-1j * np.angle(poles[k]))).real
        return slopes[self.free]

    def transition(self, parameters: Array) -> tuple[Array, Callable[[Array], Array]]:
        """Return `A - K C`, and what turns a gradient in that into one in the parameters."""
        m = self.model(parameters)
        assert m.K is not None
        gain = m.K

        def pull_back(slopes: Array) -> Array:
            on_each = Realization(slopes, 0 * m.B, -gain.T @ slopes, 0 * m.D, -slopes @ m.C.T)
            return table_of(on_each)[self.free]

        return m.A - gain @ m.C, pull_back

    def directions(self, parameters: Array) -> Array:
        """Return a basis of the changes in the parameters that are no mere change of states.

        The last input is the constant 1, which lets the states be shifted as well as mixed.
        """
        table, nx = table_of(self.model(parameters)), self.n_free_states
        moves = np.zeros((nx, nx + 1, *table.shape))
        for i, j in np.ndindex(nx, nx):
            moves[i, j, i] += table[j]
            moves[i, j, :, j] -= table[:, i]
        constant = nx + self.n_inputs - 1
        moves[:, nx, :, constant] = (np.eye(len(table), nx) - table[:, :nx]).T
        return null_space(moves.reshape(-1, *table.shape)[:, self.free])

    def trace(self, parameters: Array, state: Array, u: Array) -> Trace:
        """Run from `state`."""
        model, inputs = self.model(parameters), u[:, : self.n_inputs]
        gain = np.zeros(model.C.T.shape) if model.K is None else model.K
        transition, drive = model.A - gain @ model.C, model.B - gain @ model.D
        drive = np.hstack([drive, gain]) if self.predicts else drive
        states = showing_states(transition, drive).run(state, u)
        outputs = states @ model.C.T + inputs @ model.D.T
        signals = [states, inputs] + ([u[:, self.n_inputs :] - outputs] if self.predicts else [])
        if (
            not np.isfinite(parameters).all()
            or (self.predicts and predictor_radius(model) >= 1)
            or (self.limit < np.inf and model.radius > self.limit)
        ):
            outputs = outputs * np.nan
        return Trace(outputs, partial(self._jacobian, transition, model.C, gain, signals))

    def _jacobian(
        self, transition: Array, c: Array, k: Array, signals: list[Array], *_: int
    ) -> Iterator[Array]:
        # One more signal, which is zero, carries the response to the initial state.
        (ny, nx), width = c.shape, self.table.shape[1] + 1
        z = np.zeros((ny, nx + ny, width))
        z[:, :nx, -1] = c
        entries = np.arange(z[0].size).reshape(z[0].shape)
        wanted = np.concatenate([entries[:, :-1][self.free], entries[:nx, -1]])
        matrices = [np.ascontiguousarray(matrix) for matrix in (transition, c, k)]
        for rows in row_blocks(len(signals[0]), ny * len(wanted)):
            count = rows.stop - rows.start
            block = np.hstack([*(signal[rows] for signal in signals), np.zeros((count, 1))])
            out = np.empty((count * ny, len(wanted)))
            _slopes(*matrices, np.ascontiguousarray(block), wanted, z, out)
            yield out


@estimator
def ssest(
    data: Records,
    order: int | None = None,
    *,
    focus: Literal["prediction", "simulation"] | None = None,
    feedthrough: bool | None = None,
    disturbance: Allowance = "auto",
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
    one_of("disturbance", disturbance, ALLOWANCES)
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
        if not (spans(fit) < -1 or (found.feedback() and refiner.is_complete(fit))):
            fit = None
        elif memory(fit.problem, predictor_radius(model_of(fit))) >= 1:
            fit = refiner.predicting()
    fit = fit or refiner.simulating(order or refiner.order_to_simulate(), disturbance)
    if order is None and isinstance(fit.problem, Disturbed):
        fit = refiner.at_lowest_order(fit)
    model, structure, signature = model_of(fit), fit.structure, experiments.signature
    weighted = Scale(signature.y_scale.centre, signature.y_scale.spread / structure.weights)
    training, moved = record_of_fits(
        [fit],
        replace(signature, y_scale=weighted),
        offset,
        "simulation" if model.K is None else "prediction",
        n_parameters(model, found.feedthrough, offset),
    )
    return StateSpaceModel.from_affine(
        signature.centred_on(signature.u_scale.centre, moved.y_scale.centre),
        refiner.with_noise_model(model) if model.K is None else model,
        training=training,
        singular_values=found.candidates[0].subspace.correlations,
    ).with_covariance(fit.covariance(structure.directions(fit.parameters)), structure.unpack)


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

    def simulating(self, order: int, disturbance: Allowance = False) -> Fit[Innovations]:
        """Minimise the simulation error, but stop early if going on would overfit."""
        models, errors = self._plants(order), np.array([s.size for s in self._rehearsal(order)])
        dynamics = self._dynamics(models[0])
        calm = dynamics.pack(with_poles_within(models[0], 0.9))

        def solve(problem: OutputError[Any], starts: list[Array]) -> Fit[Innovations]:
            if errors[-1] <= _OVERFITTED * errors.min() + 1e-6:
                fit = fit_with_short_memory(problem, starts, self.limit, _TOLERANCE, calm=calm)
                return stable_unless_shown(fit, self._descend)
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
        plain = fit_by_parts(dynamics, self.segments, lambda _: starts, solve)

        def others(passed: list[Segment]) -> list[Array]:
            return [dynamics.pack(self._past_levels(passed, order)), calm]

        return allowing(disturbance, plain, self.segments, others, self._descend)

    def at_lowest_order(self, fit: Fit[Innovations]) -> Fit[Innovations]:
        """Return a fit under a disturbance at the order that BIC prefers, up to its own.

        The order was chosen without the disturbance, and so may have states for that.
        """
        part, (nx, n_inputs) = liveliest(self.segments), model_of(fit).B.shape
        toll = np.log(fit.problem.n_counted) * (n_inputs - 1 + len(fit.structure.weights))
        passed, fits = without_levels(part), []
        descend = within(float(np.clip(0.8 * spans(fit), 0.5, 25)), self._descend)
        for order in range(1, nx + 1):
            form = self._dynamics(plant := self._past_levels(passed, order))
            problem = fit.problem.with_runs(OutputError.on(form, part).runs, form)
            fits.append(descend(problem, [form.pack(plant)]))
            best = min(range(order), key=lambda k: badness(fits[k]) + toll * k)
            if order > best + 2:
                break
        form = fits[best].structure
        whole = fit.problem.with_runs(OutputError.on(form, self.segments).runs, form)
        lower = descend(whole, [fits[best].parameters])
        return lower if badness(lower) < badness(fit) + toll * (nx - best - 1) else fit

    def _past_levels(self, passed: list[Segment], order: int) -> Realization:
        horizon = max(candidate.subspace.horizon for candidate in self.found.candidates)
        model = Subspace(passed, horizon, self.offset, self.found.feedthrough).model(order)
        return replace(with_poles_within(model, 0.9999), K=None)

    def _descend(self, problem: OutputError[Any], starts: list[Array]) -> Fit[Innovations]:
        return best_of(problem, starts, min(self.limit, _TRIAL_ITERATIONS), 0.1 / problem.n_counted)

    def order_to_simulate(self) -> int:
        """Return the lowest order that does about as well on held-out samples as any."""
        best, least = 0, None
        for order in sorted({len(candidate.model.A) for candidate in self.found.candidates}):
            if order > best + _ORDERS_AHEAD or (least and least.size < 1e-6):
                break
            score = min(self._rehearsal(order), key=lambda own: own.size)
            if not least or score.size < 0.99 * least.size:
                best, least = order, score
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

    def _rehearsal(self, order: int) -> list[Score]:
        """Fit without the last third of the targets; return the score there at each step."""
        dynamics = self._dynamics(plant := self._plants(order)[0])
        kept, aside = OutputError.on(dynamics, liveliest(self.segments)).split(0, 1, folds=3)
        path = [kept.unknowns(dynamics.pack(plant))]
        cautiously = partial(minimize, tolerance=1e-4, damping=_CAUTIOUS, floor=1e-20)
        cautiously(kept, path[0], max_iterations=_TRIAL_ITERATIONS, watch=path.append)
        return [aside.score(x) for x in path]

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
