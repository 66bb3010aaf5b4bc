"""Fits a GP-NARX model, and tunes it on free runs of data that it was not conditioned on.

The likelihood judges one-step predictions, whose small errors may add up badly in a free run.
Here each fold of the data is simulated by the GP of the other folds, and Levenberg-Marquardt
minimises those errors. The plane's coefficients have a prior about the best linear simulator, of
a width that is tuned too, so a GP that does not help can shrink back to that model.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sysid_nn.base.arrays import Array, Indices, rows_between, stretches
from sysid_nn.core.disturbance import excerpt
from sysid_nn.core.graph import Graph, Stage
from sysid_nn.core.structure import Run
from sysid_nn.core.training import Training
from sysid_nn.data.experiments import Experiments, Segment, Signature
from sysid_nn.data.record import Channels
from sysid_nn.data.regressors import Taps
from sysid_nn.errors import DataError, SettingError
from sysid_nn.fit.error import OutputError
from sysid_nn.fit.probe import StressTest
from sysid_nn.fit.score import FOLDS, held_out
from sysid_nn.gp.function import GP, GPFunction
from sysid_nn.gp.narx import GPNarxModel, as_stage, free_run_spread
from sysid_nn.gp.posterior import Inducing, Posterior, Rows, Sums, choose_points
from sysid_nn.gp.regress import Space, fit_gp, rows_by_output
from sysid_nn.metrics import correlation_time, deviations
from sysid_nn.nonlinear.nlarx import linear_starts, measured_runs, measured_states, one_step_rows
from sysid_nn.optimize.minimize import Point, Triangular, minimize

_TUNING_ROWS = 4000
_TUNING_POINTS = 150
_DIFFERENCE = 1e-3
# An error beyond this many spreads of the output counts as this, so that a blow-up has a cost.
_WORST = 10.0
_TRIAL_ITERATIONS, _ITERATIONS = 5, 12
# The standard deviation of each log hyperparameter's prior, which restrains a short record.
_PRIOR_WIDTH = 1.3
# Keeps the log of the error positive, as the optimiser's stopping rule expects.
_LOG_FLOOR = 1000.0
_SILENT = 30.0
# The log weight of the linear simulator's prior, in rows: as good as none, firm, overwhelming.
_LOOSE, _FIRM, _TIGHT = -8.0, 7.0, 24.0
# The likelihood only gives the free runs their start, so it need not see more rows than this.
_START_ROWS = 500


class HeldOutFold(NamedTuple):
    """Held-out runs, and the one-step rows that they hold for each output."""

    runs: list[Run]
    rows: list[Rows]


class Tuning(NamedTuple):
    """Where a descent ended, and each output's inducing points."""

    x: Array
    cost: float
    points: list[Array]
    iterations: int


class HeldOutRuns:
    """The errors of held-out free runs, in the hyperparameters.

    Each output's unknowns are its kernel's, then the log weight of the linear simulator's prior.
    """

    def __init__(
        self,
        function: GPFunction,
        linear: Graph,
        segments: Sequence[Segment],
        taps: Taps,
        rows: list[Rows],
        seed: int,
    ) -> None:
        self.function, self.linear, self.taps, self.rows = function, linear, taps, rows
        self.seed = seed
        self.spaces = [Space(k, own) for k, own in zip(function.kernels, rows, strict=True)]
        self.folds = [self._fold(_stretches(segments, k, taps.depth)) for k in range(FOLDS)]
        self._ends = np.cumsum([len(space.initial) + 1 for space in self.spaces])
        self._points: list[Array] = []
        self._cache: dict[tuple[int, bytes], list[Posterior]] = {}

    def tune(self, is_safe: Callable[[Graph], bool]) -> tuple[Array, int]:
        """Return the best unknowns that give a safe model, and the iterations that they took."""
        starts = self._starts()
        errors = self._errors(starts[-1])
        pull = np.sqrt(correlation_time(errors[:, None]) / len(errors)) / _PRIOR_WIDTH
        # Lengths are drawn to the data's own, and the rest to where they began.
        is_length = np.concatenate([[*space.is_length, False] for space in self.spaces])
        anchors = [np.where(is_length, 0.0, start) for start in starts]
        trials = [
            self._descend(x, a, pull, _TRIAL_ITERATIONS)
            for x, a in zip(starts, anchors, strict=True)
        ]
        linear = self._as_it_is(self._point(_SILENT, _TIGHT))
        # Away from the data the model is its plane, so a poor plane must not be held firm.
        if linear.cost > trials[-1].cost + np.log(2):
            del trials[-1], anchors[-1]
        leader, anchor = min(zip(trials, anchors, strict=True), key=lambda pair: pair[0].cost)
        further = self._descend(leader.x, anchor, pull, _ITERATIONS)
        trials.append(further._replace(iterations=leader.iterations + further.iterations))
        untuned = np.concatenate([np.append(space.initial, _LOOSE) for space in self.spaces])
        for trial in sorted([linear, self._as_it_is(untuned), *trials], key=lambda t: t.cost):
            self._points = trial.points
            with suppress(np.linalg.LinAlgError):
                if trial is linear or is_safe(self.graph(self.conditioned(trial.x))):
                    break
        return trial.x, trial.iterations

    def conditioned(self, x: Array) -> GPFunction:
        """Return the GP of all the data, on the inducing points that it was tuned with."""
        posteriors = []
        for i, own in enumerate(self._by_output(x)):
            sparse = Inducing(self.spaces[i].at(own[:-1]), self._points[i])
            sums = sparse.sums(self.rows[i])
            posterior = sparse.condition(self._with_prior(sums, i, own[-1], sparse))
            posteriors.append(
                replace(posterior, log_likelihood=sparse.condition(sums).log_likelihood)
            )
        return replace(self.function, posteriors=tuple(posteriors))

    def band_scale(self, x: Array) -> Array:
        """Return the factor on each output's band with which it covers 95% of the held-out runs."""
        ratios = []
        for function, fold in zip(self._functions(x), self.folds, strict=True):
            graph = self.graph(function)
            for run in fold.runs:
                table = graph.signals(graph.parameters, run.state, run.u)
                errors = table[graph.depth :, graph.observed] - run.y
                ratios.append(np.abs(errors) / free_run_spread(graph, function, table))
        pooled = (column[np.isfinite(column)] for column in np.concatenate(ratios).T)
        return np.array(
            [np.quantile(r, 0.95) / deviations(0.95) if len(r) else 1.0 for r in pooled]
        )

    def graph(self, function: GPFunction) -> Graph:
        """Return the graph that feeds a function's outputs back."""
        return replace(
            self.linear, stages=(as_stage(function, self.taps.channels, self.taps.lags),)
        )

    def _point(self, smaller: float, log_weight: float, reach: float = 2.0) -> Array:
        """Return the likelihood's choice with a smaller signal, and lengths near the data's."""
        parts = []
        for space in self.spaces:
            own = np.where(space.is_length, np.clip(space.initial, -reach, reach), space.initial)
            own = np.where(space.is_variance, np.maximum(own, 0.0), own)
            parts += [*own - smaller * space.is_variance, log_weight]
        return np.concatenate(self._by_output(np.array(parts)))

    def _starts(self) -> list[Array]:
        """Return starts near the likelihood's lengths, at the data's own, and with a firm plane."""
        starts = []
        for reach, weights in ((2.0, [_LOOSE / 2, 0.0]), (0.0, [_LOOSE / 2, 0.0]), (1.0, [_FIRM])):
            offers = [self._point(s, w, reach) for s in (0.0, 2.5, 5.0) for w in weights]
            self._choose_points(offers[0])
            starts.append(min(offers, key=lambda x: float(np.sum(self._errors(x) ** 2))))
        return starts

    def _as_it_is(self, x: Array) -> Tuning:
        self._choose_points(x)
        cost = _LOG_FLOOR + np.log(np.linalg.norm(self._errors(x)) + 1e-300)
        return Tuning(x, float(cost), self._points, 0)

    def _choose_points(self, x: Array) -> None:
        rng, self._cache = np.random.default_rng(self.seed), {}
        most = self.function.net.inducing
        most = most if isinstance(most, int) else _TUNING_POINTS
        self._points = [
            choose_points(space.at(own[:-1]), rows.x, most, rng, thrifty=False)
            for space, own, rows in zip(self.spaces, self._by_output(x), self.rows, strict=True)
        ]

    def _descend(self, start: Array, anchor: Array, strength: float, max_iterations: int) -> Tuning:
        """Choose inducing points that suit the start, and lower the cost from there.

        A free run's mean depends on the noise only through its ratio to the signal, so it stays.
        """
        self._choose_points(start)
        moves = np.eye(len(start))
        moves = moves[np.concatenate([np.append(~space.is_noise, True) for space in self.spaces])]

        away = moves @ (start - anchor)

        def problem(step: Array) -> Point[Triangular]:
            self._cache, x = {}, start + step @ moves
            errors = self._errors(x)
            # The cost is the log of the error, so that the pull needs no units.
            size, pull = np.linalg.norm(errors) + 1e-300, strength * np.eye(len(step))

            def quadratic() -> Triangular:
                slopes = np.array(
                    [self._errors(x + _DIFFERENCE * move) - errors for move in moves]
                ).T
                residual = np.append(errors / size, pull @ (step + away))
                return Triangular(np.vstack([slopes / (_DIFFERENCE * size), pull]), residual)

            return Point(
                _LOG_FLOOR + np.log(size) + 0.5 * np.sum((pull @ (step + away)) ** 2), quadratic
            )

        found = minimize(
            problem,
            np.zeros(len(moves)),
            max_iterations=max_iterations,
            tolerance=2e-3 / _LOG_FLOOR,
            scale=np.ones(len(moves)),
            damping=1e-2,
        )
        return Tuning(start + found.x @ moves, found.cost, self._points, found.iterations)

    def _errors(self, x: Array) -> Array:
        try:
            graphs = [self.graph(function) for function in self._functions(x)]
        except np.linalg.LinAlgError:
            return np.full(sum(np.isfinite(r.y).sum() for f in self.folds for r in f.runs), _WORST)
        errors = [
            (graph.trace(graph.parameters, run.state, run.u).outputs - run.y)[~np.isnan(run.y)]
            for graph, fold in zip(graphs, self.folds, strict=True)
            for run in fold.runs
        ]
        return np.clip(np.nan_to_num(np.concatenate(errors), nan=_WORST), -_WORST, _WORST)

    def _functions(self, x: Array) -> list[GPFunction]:
        """Return the GP of the other folds, for each fold."""
        by_output = []
        for i, own in enumerate(self._by_output(x)):
            if (key := (i, own.tobytes())) not in self._cache:
                sparse = Inducing(self.spaces[i].at(own[:-1]), self._points[i])
                parts = [sparse.sums(fold.rows[i]).products for fold in self.folds]
                others = (Sums(np.sum(parts, axis=0) - part, 0.0) for part in parts)
                self._cache[key] = [
                    sparse.condition(self._with_prior(sums, i, own[-1], sparse)) for sums in others
                ]
            by_output.append(self._cache[key])
        return [replace(self.function, posteriors=own) for own in zip(*by_output, strict=True)]

    def _with_prior(self, sums: Sums, output: int, log_weight: float, sparse: Inducing) -> Sums:
        """Add a row for each coefficient of the plane, which says that it is the linear model's."""
        stage: Stage = self.linear.stages[0]
        plane = np.append(stage.offset[output], stage.linear[output])
        unit = self.function.signature.y_scale.spread[output]
        rows = np.column_stack([np.eye(len(plane)), plane * unit])
        products, m = sums.products.copy(), len(sparse.points)
        per_row = max(products[m, m], 1e-300) / len(self.rows[output].y)
        products[m:, m:] += np.exp(log_weight) * per_row * (rows.T @ rows)
        return Sums(products, sums.constant)

    def _by_output(self, x: Array) -> list[Array]:
        parts = np.split(x, self._ends[:-1])
        return [
            np.clip(own, *np.vstack([space.bounds, [_LOOSE, _TIGHT]]).T)
            for own, space in zip(parts, self.spaces, strict=True)
        ]

    def _fold(self, segments: list[Segment]) -> HeldOutFold:
        signature, ny = self.function.signature, self.linear.n_outputs
        empty = (np.zeros((0, len(self.taps.lags))), np.zeros((0, ny)))
        x, y = map(np.concatenate, zip(empty, *self.taps.rows(segments), strict=True))
        rows = rows_by_output(self.function, signature.u_scale.undo(x), signature.y_scale.undo(y))
        return HeldOutFold(measured_runs(self.linear, segments), rows)


def _stretches(segments: Sequence[Segment], fold: int, depth: int) -> list[Segment]:
    """Return a fold's targets with the lags before them; of a long record, the first ones."""
    masks = held_out([y[depth:] for _, y in segments], fold, 1)
    found = [
        (s, rows) for s, own in zip(segments, masks, strict=True) for rows in stretches(own[:, 0])
    ]
    firsts = rows_between([rows.stop - rows.start for _, rows in found], 0, _TUNING_ROWS // FOLDS)
    return [
        Segment(*(table[rows.start :][: first.stop + depth] for table in segment))
        for (segment, rows), first in zip(found, firsts, strict=True)
        if first.stop
    ]


@np.errstate(all="ignore")
def fit_gp_narx(
    net: GP,
    experiments: Experiments,
    taps: Taps,
    selected: Indices,
    focus: str,
    starts: int,
    seed: int,
) -> GPNarxModel:
    """Train by marginal likelihood; under simulation focus, then tune on held-out free runs."""
    if net.mean not in (None, "linear"):
        raise SettingError("In nlarx a GP's mean is the model's linear term. Leave out mean.")
    signature, segments, ny = experiments.signature, experiments.segments, experiments.n_outputs
    static, run = _static_signature(signature, taps), one_step_rows(segments, taps)
    if np.isnan(run.y).all(axis=0).any():
        raise DataError("An output has no sample with all its lags. Use a record with fewer gaps.")
    x, y = static.u_scale.undo(run.u), static.y_scale.undo(run.y)
    # A time series has no input to simulate from.
    free_runs = focus == "simulation" and net.tune is not None and (taps.channels >= ny).any()
    if free_runs and net.inducing is None:
        raise SettingError(
            "Tuning on free runs needs a sparse GP. Leave out inducing=None, or use "
            "focus='prediction'."
        )
    few = _spread_out(y, seed) if free_runs else slice(None)
    function = fit_gp(
        replace(net, mean="linear", inducing=None if free_runs else net.inducing),
        static,
        x[few],
        y[few],
        starts=starts,
        seed=seed,
        columns=selected.tolist() if len(selected) < len(taps.lags) else None,
    )
    assert function.training is not None
    band_scale: Array = np.ones(ny)
    training = replace(function.training, focus="prediction")
    function = replace(function, net=replace(net, mean="linear"), training=None)
    if free_runs:
        linear = linear_starts(segments, taps)[0]
        rows = rows_by_output(function, x, y)
        runs = HeldOutRuns(function, linear.graph, segments, taps, rows, seed)
        best, iterations = runs.tune(
            StressTest(linear.graph, linear.runs, np.random.default_rng(seed)).passes
        )
        function, band_scale = runs.conditioned(best), runs.band_scale(best)
    graph = Graph((as_stage(function, taps.channels, taps.lags),), experiments.n_inputs, ny)
    if free_runs:
        training = _tuned(training, graph, experiments, iterations)
    else:
        training = replace(training, left=excerpt([function.predict(x) - y]))
    return GPNarxModel(
        signature=signature,
        training=training,
        graph=graph,
        selected=tuple(selected.tolist()),
        band_scale=band_scale,
        **measured_states(graph, segments),
    )


def _tuned(start: Training, graph: Graph, experiments: Experiments, iterations: int) -> Training:
    """Return the record of a training that went on from `start`, on free runs."""
    problem = OutputError(graph, measured_runs(graph, experiments.segments))
    return Training.scored(
        problem.targets,
        problem.run_errors(problem.unknowns(graph.parameters)),
        experiments.signature.y_scale.spread,
        method=f"{start.method}, then held-out free runs",
        focus="simulation",
        stop="tuned by Levenberg-Marquardt",
        iterations=iterations,
        parameters=start.parameters + graph.n_outputs,
    )


def _spread_out(y: Array, seed: int) -> Indices:
    """Return rows from all over the data, with enough of each output among them."""
    order = np.random.default_rng(seed).permutation(len(y))
    return np.unique(np.concatenate([order[~np.isnan(own[order])][:_START_ROWS] for own in y.T]))


def _static_signature(signature: Signature, taps: Taps) -> Signature:
    """Return the signature of the function from the regressors to the next outputs."""
    labels = taps.labels(signature.outputs.names + signature.inputs.names)
    inputs, scale = Channels.of(labels, len(labels), "x", {}), signature.scale_of(taps.channels)
    return Signature(inputs, signature.outputs, 0.0, scale, signature.y_scale)
