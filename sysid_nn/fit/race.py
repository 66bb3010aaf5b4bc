"""Rival starts, trained side by side until it is clear which to go on with.

Multiple shooting gives one for a record on which a long free run has no useful gradient. The record
is cut into segments, each with a free initial state, so that an error cannot build up for longer
than one segment. The segments then grow until they are the whole record again.
"""

from collections.abc import Callable, Sequence
from copy import copy
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from sysid_nn.base.arrays import Array
from sysid_nn.core.disturbance import Disturbance
from sysid_nn.core.graph import Graph
from sysid_nn.core.structure import Run
from sysid_nn.fit.descent import Descent, Prior
from sysid_nn.fit.disturbed import Disturbed
from sysid_nn.fit.error import OutputError
from sysid_nn.fit.score import STRETCHES
from sysid_nn.fit.task import Contender, Settings, Task, Trainee, early_part
from sysid_nn.metrics import correlation_time

_GROWTH = 4
_MOST_SEGMENTS = 100
_SHOOTING_ITERATIONS = 18
_FIRST_PENALTY = 0.3
_HEAT = 18
# Iterations before a net is judged on held-out targets.
_SETTLE = 48
_PATIENCE = 12


def segment_lengths(runs: Sequence[Run]) -> list[int]:
    """Return lengths, each a multiple of the one before, that stop short of the longest run."""
    length = max(16, 4 * len(runs[0].state), sum(len(run.u) for run in runs) // _MOST_SEGMENTS)
    longest = max(len(run.u) for run in runs)
    return [size for k in range(8) if 2 * (size := length * _GROWTH**k) <= longest]


def shoot(trainee: Trainee, prior: Prior, penalty: float, budget: int) -> Trainee:
    """Train on growing segments for at most `budget` iterations; return it on the whole runs."""
    lengths = segment_lengths(trainee.runs)
    if not lengths or budget < len(lengths):
        return trainee
    spans = [
        [slice(at, at + lengths[0]) for at in range(0, len(run.u), lengths[0])]
        for run in trainee.runs
    ]
    pieces = trainee.cut(spans).refitted(held=np.ones(len(trainee.graph.parameters), dtype=bool))
    firsts = [(k, rows.start) for k, run_spans in enumerate(spans) for rows in run_spans]
    for following in [*lengths[1:], max(len(run.u) for run in trainee.runs)]:
        descent = Descent(pieces.problem, prior, pieces.x, penalty, "evidence", serial=True)
        descent.advance(min(_SHOOTING_ITERATIONS, budget // len(lengths)), 1e-3)
        pieces, penalty = pieces.at(descent.x), descent.penalty
        kept = [
            (k, at, run.state)
            for (k, at), run in zip(firsts, pieces.runs, strict=True)
            if at % following == 0
        ]
        firsts = [(k, at) for k, at, _ in kept]
        runs = [
            Run(trainee.runs[k].u[at:][:following], trainee.runs[k].y[at:][:following], state)
            for k, at, state in kept
        ]
        pieces = Trainee(pieces.graph, runs)
    return pieces


class Rival(NamedTuple):
    """A descent on a candidate's runs, or on a `part` of them."""

    candidate: Contender
    part: Trainee
    descent: Descent

    @property
    def held_out(self) -> float:
        """The mean squared error on the held-out targets."""
        errors = [test for _, test in self.descent.curve]
        return (errors[-1] if self.descent.patience is None else min(errors)) ** 2

    @property
    def trained(self) -> float:
        """That on the targets that it is trained on."""
        return self.descent.curve[-1][0] ** 2

    @property
    def graph(self) -> Graph:
        """The graph that it has reached."""
        return self.part.graph.with_parameters(self.descent.parameters)


class Race:
    """Draws a task's starts and trains them.

    `noise` is the error variance before any net, times its correlation time. Training allows for
    the disturbance that the race is `under`, if any.
    """

    under: Disturbance | None = None

    def __init__(self, task: Task, settings: Settings, on_step: Callable[[], object]) -> None:
        self._on_step = on_step
        self.task, self.settings, self.serial = task, settings, task.focus != "static"
        self._rng = np.random.default_rng(settings.seed)
        self.draws, self.first_iterations = self.draw(), min(_SETTLE, settings.max_iterations // 2)
        self.first = self.draws[0][0].trainee
        first = task.linear or self.first
        errors = first.problem.errors(first.x)
        self.noise = np.nanmean(errors**2) * (correlation_time(errors) if self.serial else 1.0)
        self.first_penalty = float(np.clip(np.nan_to_num(self.noise, nan=1), 1e-12, _FIRST_PENALTY))

    def draw(self) -> list[Sequence[Contender]]:
        """Return a new draw of rivals for each of the starts that were asked for."""
        return [self.task.begin(self._rng) for _ in range(self.settings.starts)]

    def again(self, plain: Rival, under: Disturbance) -> Race:
        """Return this race under a disturbance, which the `plain` leader joins from where it is."""
        race = copy(self)
        race.under = under
        starts = [each for draw in self.draws for each in draw if not each.shooting]
        rivals = [race.enter(each, early_part(each.trainee), 0) for each in starts]
        reached = plain.part.at(plain.descent.x)
        rivals.append(race.enter(plain.candidate._replace(shooting=False), reached, 0))
        race.first_leaders = [leader := race.leader(rivals, self.first_iterations, 3e-4)]
        # What a better net leaves is the better account of the disturbance.
        assert isinstance(leader.descent.problem, Disturbed)
        race.under = leader.descent.problem.disturbance
        return race

    def problem_of(self, trainee: Trainee) -> OutputError[Any]:
        """Return the problem that this race poses a trainee."""
        return Disturbed(*trainee, self.under) if self.under else trainee.problem

    def enter(self, candidate: Contender, part: Trainee, fold: int | None) -> Rival:
        """Return a rival that is ready to train, on all targets or without one `fold` of them."""
        settings = self.settings
        problem, held = self.problem_of(part), None
        if fold is not None:
            problem, held = problem.split(fold, STRETCHES if self.serial else None)
        start = Trainee(part.graph, problem.runs)
        if candidate.shooting:
            start = shoot(start, candidate.prior, self.first_penalty, settings.max_iterations)
        first_penalty = self.first_penalty
        if isinstance(problem, Disturbed):
            first_penalty = min(problem.size**2, first_penalty)
        penalty = 0.0 if settings.early_stopping and settings.holds_out else settings.penalty
        descent = Descent(
            problem,
            candidate.prior,
            start.x,
            penalty=first_penalty if isinstance(penalty, str) else float(penalty),
            follows="evidence" if isinstance(penalty, str) else "nothing",
            serial=self.serial,
            method=settings.method,
            test=self.tester(problem) if held is None else held.rms,
            on_step=self._on_step,
            patience=_PATIENCE if settings.early_stopping else None,
        )
        is_plain = descent.follows == "nothing" and fold is None and settings.method != "gd"
        if candidate.is_linear and is_plain and settings.max_iterations:
            descent.solve()
        return Rival(candidate, part, descent)

    def leader(self, rivals: Sequence[Rival], iterations: int, tolerance: float) -> Rival:
        """Return the best rival after a short heat, trained on for `iterations` in all."""
        for rival in rivals if len(rivals) > 1 else ():
            rival.descent.advance(min(_HEAT, iterations), tolerance)
        best = min(rivals, key=self.objective)
        best.descent.advance(iterations, tolerance)
        return best

    def leaders(self, draws: Sequence[Sequence[Contender]], fold: int) -> list[Rival]:
        """Return the best of each draw, trained without a fold's targets until it can be judged."""
        fields = (
            [self.enter(each, early_part(each.trainee), fold) for each in draw] for draw in draws
        )
        return [self.leader(field, self.first_iterations, 3e-4) for field in fields]

    @cached_property
    def first_leaders(self) -> list[Rival]:
        """The `leaders` of the first draws on the first fold."""
        return self.leaders(self.draws, 0)

    def objective(self, rival: Rival) -> float:
        """Return the penalised cost, on a footing that rivals with their own penalties share."""
        descent = rival.descent
        common = min(self.first_penalty, descent.cost / 100)
        penalty = descent.penalty if descent.follows == "nothing" else common
        return descent.cost + 0.5 * penalty * descent.prior.size(descent.parameters)

    def tester(self, problem: OutputError[Any]) -> Callable[[Array], float] | None:
        """Return the error on the user's test data, as a function of a problem's unknowns."""
        if not self.task.test:
            return None
        test = OutputError(problem.dynamics, self.task.test)
        return lambda x: test.rms(test.unknowns(problem.parameters(x)))
