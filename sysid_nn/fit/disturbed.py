"""Fits that allow for a disturbance, and whether a record needs one."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np

from sysid_nn.base.arrays import Array, Mask, bridged, mean_of_known, stretches
from sysid_nn.core.disturbance import Disturbance, Whitener
from sysid_nn.core.structure import Run, Structure, Trace
from sysid_nn.core.training import Training
from sysid_nn.data.experiments import Segment, Signature, liveliest, of_output
from sysid_nn.data.lagged import moments, unexplained_by
from sysid_nn.fit.error import Fit, OutputError
from sysid_nn.fit.score import STRETCHES, Score
from sysid_nn.fit.starts import Solve, spans, within
from sysid_nn.metrics import significant
from sysid_nn.optimize.minimize import NormalEquations, Point, penalised

type Allowance = bool | Literal["auto"]
ALLOWANCES = ("auto", True, False)
_ROUNDS = 8
# A memory is short if the record spans this many of its time constants.
_TIME_CONSTANTS = 25
# The law of a level that starts anywhere, and is followed within some ten samples.
ANY_LEVEL = np.array([1.0, 0.1, 100.0, 0.0, 0.0, 0.0])
# Errors that last for fewer samples than this are as good as white.
_WHITE = 1.5

# Of the innovations' variance. Any real plant shows less than this, given enough samples.
_NOTABLE = 0.02
# Of equal size; smaller ones count for less.
_FEWEST_MOVES = 6
# Of the held-out error of a plain fit.
_FAR_BETTER = 0.8


class Disturbed[Form: Structure](OutputError[Form]):
    """A problem whose errors, and their derivatives, pass through a disturbance's inverse.

    Its least squares are the maximum of the likelihood under that disturbance.
    """

    def __init__(self, dynamics: Form, runs: Sequence[Run], disturbance: Disturbance) -> None:
        super().__init__(dynamics, runs)
        self.disturbance = disturbance
        # Scaled so, the innovations keep their own size, and their squares rank likelihoods.
        pairs = ((law, y) for run in runs for law, y in zip(disturbance.laws, run.y.T, strict=True))
        logs = sum(Whitener(law, 0)(y, np.zeros((len(y), 0))) for law, y in pairs)
        self.size = float(np.exp(logs / max(self.n_counted, 1)))
        self._laws = disturbance.scaled(np.full(len(disturbance.laws), 1 / self.size)).laws

    @classmethod
    def at(cls, problem: OutputError[Form], x: Array) -> Disturbed[Form]:
        """Return a problem under the disturbance that suits its errors at `x`."""
        return cls(problem.dynamics, problem.started_runs(x), disturbance_of(problem.run_errors(x)))

    def with_runs(self, runs: Sequence[Run], structure: Form | None = None) -> Disturbed[Form]:
        return Disturbed(structure or self.dynamics, runs, self.disturbance)

    def retuned(self, x: Array) -> Disturbed[Form]:
        return Disturbed(
            self.dynamics, self.runs, disturbance_of(self.run_errors(x), self.disturbance)
        )

    def __call__(self, x: Array) -> Point[NormalEquations]:
        """A scaled state is of about unit size, and is held there unless the targets say more."""
        is_state = np.arange(len(x)) >= len(self.parameters(x))
        return penalised(super().__call__, np.where(is_state, self.size**2, 0.0), np.zeros(len(x)))(
            x
        )

    def badness(self, x: Array) -> float:
        """Return -2 log likelihood, up to a constant, with the initial states integrated out.

        So a state that a slow pole carries through a run pays for what it explains, like a level.
        """
        point = self(x)
        if not np.isfinite(point.cost):
            return np.inf
        freedom = np.linalg.slogdet(point.quadratic().own / self.size**2)[1].sum()
        return float(np.nan_to_num(self.n_counted * np.log(point.cost) + freedom, nan=np.inf))

    def traces(self, x: Array) -> list[Trace]:
        traces = []
        for plain, run in zip(super().traces(x), self.runs, strict=True):
            (errors,) = self._whitened([(plain.outputs - run.y).reshape(-1, 1)], run.y)
            slopes = partial(self._jacobian, plain, run.y)
            traces.append(Trace(run.y + errors.reshape(run.y.shape), slopes))
        return traces

    def _jacobian(self, plain: Trace, y: Array, n_states: int, wanted: bool) -> Iterator[Array]:
        return self._whitened(plain.jacobian(n_states, wanted), y)

    def _whitened(self, blocks: Iterable[Array], y: Array) -> Iterator[Array]:
        done, whiteners = 0, list[Whitener]()
        for block in blocks:
            whiteners = whiteners or [Whitener(law, block.shape[1]) for law in self._laws]
            table = block.reshape(-1, y.shape[1], block.shape[1]).transpose(1, 0, 2)
            table = np.ascontiguousarray(table)
            for whiten, marks, own in zip(whiteners, y[done:].T, table, strict=True):
                whiten(marks[: len(own)], own)
            done += table.shape[1]
            yield table.transpose(1, 0, 2).reshape(block.shape)


def disturbance_of(errors: Sequence[Array], like: Disturbance | None = None) -> Disturbance:
    """Return a disturbance to filter by; an exact fit gets a trace of white noise."""
    found = Disturbance.fitted_to(errors, like)
    return replace(found, white=np.maximum(found.white, 1e-10))


def whitened(errors: Array, laws: Array) -> Array:
    """Return the innovations of one run's errors (N, ny), in units of their own size."""
    columns = np.array(errors.T[..., None], order="C")
    for law, marks, column in zip(laws, errors.T, columns, strict=True):
        Whitener(law, 1)(marks, column)
    return np.where(np.isnan(errors), np.nan, columns[..., 0].T)


def without_levels(segments: Sequence[Segment]) -> list[Segment]:
    """Return the segments through one high-pass filter, which a linear plant passes unchanged."""
    tables = [bridged(np.hstack(segment)) for segment in segments]
    for table in tables:
        Whitener(ANY_LEVEL, table.shape[1])(np.zeros(len(table)), table)
    return [Segment(*np.hsplit(table, [segments[0].u.shape[1]])) for table in tables]


def fit_disturbed[Form: Structure](
    plain: Fit[Form], starts: list[Array], solve: Solve
) -> Fit[Form]:
    """Fit the plant and the disturbance in turn, from a plain fit and from other starts."""
    laws = np.tile(ANY_LEVEL * np.sqrt(plain.mean_square) / 10, (plain.problem.targets.shape[1], 1))
    level = Disturbed(plain.structure, plain.problem.runs, Disturbance.of(laws))
    # A slow pole, excited by the initial state, could stand in for the level on this one record.
    brief = within(_TIME_CONSTANTS, solve)
    short = _in_turn(brief(level, [*starts, plain.parameters]), brief)
    if min(spans(plain), spans(short)) > 1.2 * _TIME_CONSTANTS:
        return short
    # A level hides how a plant ends up, so it is no ground for a far longer memory than without.
    lasting = within(min(spans(plain) / 2, 2 * spans(plain), _TIME_CONSTANTS), solve)
    long = min((_in_turn(plain, lasting), _in_turn(short, lasting)), key=badness)
    n_states = len(long.solution.x) - len(long.parameters)
    return long if significant(badness(short) - badness(long), 1 + n_states) else short


def _in_turn[Form: Structure](fit: Fit[Form], solve: Solve) -> Fit[Form]:
    for _ in range(_ROUNDS):
        problem = Disturbed.at(fit.problem, fit.solution.x)
        before, fit = problem(fit.solution.x).cost, solve(problem, [fit.parameters])
        if not problem.n_counted * np.log(before / fit.solution.cost) > 1:
            break
    return fit


def stable_unless_shown[Form: Structure](fit: Fit[Form], solve: Solve) -> Fit[Form]:
    """Return a fit with an unstable pole only if the data shows that past the disturbance.

    An initial state can be tuned to hide such a pole on one record. From rest it blows up.
    """
    if not (spans(fit) < 0 and 1e-20 < fit.solution.cost < np.inf):
        return fit
    started = fit.problem.with_runs(fit.problem.started_runs(fit.solution.x))
    stable = within(0.5, solve)(started, [fit.parameters])
    if not np.isfinite(stable.solution.cost):
        return fit
    own, other = (
        Disturbed.at(f.problem, f.solution.x).badness(f.solution.x) for f in (fit, stable)
    )
    return fit if significant(other - own) else stable


def badness(fit: Fit[Any]) -> float:
    """Return that of a fit under a disturbance."""
    assert isinstance(fit.problem, Disturbed)
    return fit.problem.badness(fit.solution.x)


def is_coloured(problem: OutputError[Any], x: Array) -> bool:
    """Return whether a plain fit leaves errors that a disturbance could explain.

    It is run from zero too, since a slow pole may have carried an initial state as its level.
    """
    from_zero = problem.run_errors(x * (np.arange(len(x)) < len(problem.parameters(x))))
    scores = (Score(*problem.run_errors(x)), Score(*(e[len(e) // 2 :] for e in from_zero)))
    return any(map(is_lasting, scores))


def is_lasting(errors: Score) -> bool:
    """Return whether errors are neither rounding nor white noise."""
    return not (errors.size < 1e-6 or errors.lasting < _WHITE)


def seldom_moved(inputs: Sequence[Array]) -> Mask:
    """Return which inputs make so few moves, as in a step test, that misfit cannot repeat."""
    squares = np.concatenate([np.diff(u, axis=0) ** 2 for u in inputs])
    return squares.sum(axis=0) ** 2 < _FEWEST_MOVES * np.sum(squares**2, axis=0)


def follows_the_input(problem: OutputError[Any], x: Array) -> bool:
    """Return whether a fit under a disturbance has innovations that are `is_told_by_inputs`."""
    runs = zip(problem.runs, problem.run_errors(x), problem.traces(x), strict=True)
    return is_told_by_inputs([(u, bridged(y + e), own.outputs - y) for (u, y, _), e, own in runs])


def is_told_by_inputs(runs: Sequence[tuple[Array, Array, Array]]) -> bool:
    """Return whether past inputs and modelled outputs tell each run's innovations, or their size.

    They do for misfit, which repeats when the input does. They cannot for a disturbance, not even
    in a closed loop. An input that is `seldom_moved` cannot rule misfit out.
    """
    if seldom_moved([u for u, _, _ in runs]).any():
        return True
    values, sizes = [], []
    for u, modelled, surprises in runs:
        moves = np.abs(np.diff(known := np.hstack([u, modelled]), axis=0, prepend=known[:1]))
        values.append(Segment(known, surprises))
        sizes.append(Segment(np.hstack([moves, modelled, modelled**2]), np.abs(surprises)))

    def is_told(segments: list[Segment], depth: int) -> bool:
        spans, shares = [range(1)] + [range(1, 1 + depth)] * segments[0].u.shape[1], []
        for output in range(segments[0].y.shape[1]):
            gram, _, count = moments(of_output(segments, output), spans)
            if count < 2 * len(gram) or not np.isfinite(gram).all():
                return False
            left = unexplained_by(gram + 1e-9 * np.diag(gram.diagonal()), np.arange(1, len(gram)))
            shares.append(np.log(gram[0, 0] / max(left[0, 0], 1e-300)))
        evidence, freedom = (count - len(gram) / 2) * np.sum(shares), len(shares) * (len(gram) - 1)
        return np.mean(shares) > _NOTABLE + len(gram) / count and significant(
            evidence, freedom, 1e-3
        )

    return is_told(values, 10) or is_told(sizes, 4)


def is_far_better(disturbed: Score, plain: Score) -> bool:
    """Return whether a disturbance matters so much that it pays to allow for it, despite misfit."""
    return disturbed.size < _FAR_BETTER * plain.size and significant(disturbed.gain_over(plain))


def held_out_score(fold: int, problem: OutputError[Any], x: Array) -> Score:
    """Return the free-run errors on a fold's stretches, each less its own mean.

    A slow pole that traces a drift through the targets around a stretch then gains nothing.
    """
    masks = problem.hidden(fold, STRETCHES)
    parts: list[Array] = []
    for errors, run, mask in zip(problem.run_errors(x), problem.runs, masks, strict=True):
        errors = np.where(
            np.isnan(run.y), np.nan, np.nan_to_num(errors, nan=1e50).clip(-1e50, 1e50)
        )
        parts += [errors[rows] - mean_of_known(errors[rows]) for rows in stretches(mask[:, 0])]
    # A stretch that a gap or the end of a run has cut short counts no more than its samples do.
    pooled = np.concatenate([np.nan * problem.runs[0].y[:1], *parts])
    return Score(*np.array_split(pooled, STRETCHES))


def allowing[Form: Structure](
    disturbance: Allowance,
    plain: Fit[Form],
    segments: Sequence[Segment],
    starts: Callable[[list[Segment]], list[Array]],
    solve: Solve,
) -> Fit[Form]:
    """Return a `plain` fit to these segments, or one that allows for a disturbance if it should."""
    is_needless = disturbance == "auto" and (
        seldom_moved([u for u, _ in segments]).all()
        or not is_coloured(plain.problem, plain.solution.x)
    )
    if not disturbance or is_needless:
        return plain
    structure, part = plain.structure, liveliest(segments)
    near = plain if part is segments else solve(OutputError.on(structure, part), [plain.parameters])
    other = fit_disturbed(near, starts(without_levels(part)), solve)

    def held_out_of(fit: Fit[Form]) -> Score:
        refit = solve(fit.problem.split(0, STRETCHES)[0], [fit.parameters])
        return held_out_score(0, fit.problem, refit.solution.x)

    is_misfit = disturbance == "auto" and follows_the_input(other.problem, other.solution.x)
    if is_misfit and not is_far_better(held_out_of(other), held_out_of(near)):
        return plain
    if part is not segments:
        other = solve(other.problem.with_runs(plain.problem.runs), [other.parameters])
    return other


def record_of(
    ends: Sequence[tuple[OutputError[Any], Array]], signature: Signature, offset: bool, **facts: Any
) -> tuple[Training, Signature]:
    """Return a model's `training` and `signature`, from problems that share out its outputs.

    A disturbance leaves the `offset` open, so the model is moved to the middle of the record.
    """
    errors = [np.hstack(run) for run in zip(*(p.run_errors(x) for p, x in ends), strict=True)]
    widths = [problem.runs[0].y.shape[1] for problem, _ in ends]
    disturbed = np.repeat([isinstance(problem, Disturbed) for problem, _ in ends], widths)
    level = np.where(disturbed & offset, mean_of_known(np.concatenate(errors)), 0.0)
    facts["method"] += " with a disturbance" * bool(disturbed.any())
    targets = np.hstack([problem.targets for problem, _ in ends])
    training = Training.scored(
        targets, [e - level for e in errors], signature.y_scale.spread, **facts
    )
    return training, signature.centred_on(signature.u_scale.centre, signature.y_scale.undo(-level))


def record_of_fits(
    fits: Sequence[Fit[Any]], signature: Signature, offset: bool, focus: str, n_parameters: int
) -> tuple[Training, Signature]:
    """Do the same for finished fits."""
    last = max((fit.solution for fit in fits), key=lambda s: (not s.converged, s.iterations))
    facts = {"stop": last.stop, "iterations": last.iterations, "parameters": n_parameters}
    ends = [(fit.problem, fit.solution.x) for fit in fits]
    return record_of(ends, signature, offset, method="Levenberg-Marquardt", focus=focus, **facts)
