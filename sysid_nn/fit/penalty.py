"""How far a net is used: one path of penalties, whose far end is the linear model.

The path is trained without one fold of the targets. The largest penalty whose error on that fold is
within one standard error of the least wins. Where the record does not decide the net, the paths of
all folds vote.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from sysid_nn.core.structure import Run
from sysid_nn.fit.descent import Descent
from sysid_nn.fit.disturbed import held_out_score
from sysid_nn.fit.probe import StressTest
from sysid_nn.fit.race import Race, Rival, shoot
from sysid_nn.fit.score import FOLDS, STRETCHES, Score
from sysid_nn.fit.task import Trainee, early_part
from sysid_nn.metrics import significant
from sysid_nn.optimize.minimize import minimize

# Each step of a path multiplies the penalty, and takes so many iterations.
_FACTOR, _ITERATIONS, _MOST_STEPS = 5.0, 20, 8
# Two RMS errors are far apart at this ratio.
_FAR = 2.0
_RISK = 0.01
_LESSON = 6000


class Verdict(NamedTuple):
    """A graph on the whole runs, and the descent that ended there; None if it stayed linear."""

    trainee: Trainee
    descent: Descent | None


class _Line(NamedTuple):
    """The linear model's mean squared error on a fold's kept targets, and its held-out errors."""

    trained: float
    score: Score


class Judge:
    """Chooses among the nets of a race, and the `linear` model that they start from."""

    def __init__(self, race: Race, linear: Trainee) -> None:
        self._race, self._budget = race, race.settings.max_iterations
        self._part = early_part(linear)
        self._is_long = self._part is not linear
        rng = np.random.default_rng(race.settings.seed)
        self._stress = StressTest(linear.graph, linear.runs, rng)

    def decide(self) -> Verdict | None:
        """Return the net to use, or None if the linear model should stay as it is."""
        may_vote = self._race.settings.penalty == "auto"
        first = min(self._race.first_leaders, key=lambda leader: leader.held_out)
        line, scores = self._line(0), list[Score]()
        for step in self._path(first, line):
            scores.append(self._score(step, 0))
            best = min(scores, key=lambda score: score.size)
            if not scores[-1].is_level_with(best):
                break
            chosen = step
        if line.score.is_level_with(best):
            return self._vote(first) if may_vote and _has_learnt(first, line) else None
        is_cheap = may_vote and not self._is_long
        for step in self._path(chosen, line):
            verdict = refitted(self._race, step, self._budget)
            is_safe = self._stress.passes(verdict.trainee.graph)
            if is_safe and (not is_cheap or self._is_decided(first, scores[0], verdict)):
                return verdict
            if is_cheap:
                break
        return self._vote(first) if may_vote else None

    def _is_decided(self, first: Rival, score: Score, verdict: Verdict) -> bool:
        """Return whether other targets, and new inputs, hold no surprise for the first net."""
        gap = self._stress.response(verdict.trainee.graph) - self._stress.response(first.graph)
        free_run = held_out_score(0, first.part.problem, first.descent.x)
        return bool(
            score.size < _FAR * np.sqrt(first.trained)
            and gap.std(axis=0).mean() < _FAR * max(free_run.size, score.size)
        )

    def _line(self, fold: int) -> _Line:
        kept, aside = self._race.problem_of(self._part).split(fold, STRETCHES)
        x = minimize(kept, self._part.x, max_iterations=_ITERATIONS, tolerance=1e-3).x
        return _Line(kept.rms(x) ** 2, aside.score(x))

    def _score(self, step: Rival, fold: int) -> Score:
        return self._race.problem_of(step.part).split(fold, STRETCHES)[1].score(step.descent.x)

    def _path(self, step: Rival, line: _Line) -> Iterator[Rival]:
        """Yield a net, and then ever tighter ones until they are near the line."""
        for _ in range(_MOST_STEPS):
            yield step
            # One that had no iterations left would be as good as the last, whatever its penalty.
            if (limit := 3 * self._budget // 4) <= step.descent.iterations:
                return
            descent = step.descent.branch(penalty=_FACTOR * step.descent.penalty, follows="nothing")
            descent.advance(min(descent.iterations + _ITERATIONS, limit), 3e-4)
            if _is_near(step := step._replace(descent=descent), line):
                return

    def _vote(self, first: Rival) -> Verdict | None:
        """Return the consensus of every fold's path, unless those do worse than the line."""
        race, members, own, theirs = self._race, [], [], []
        for fold in range(FOLDS):
            line = self._line(fold)
            path = list(self._path(race.leaders(race.draw(), fold)[0] if fold else first, line))
            verdicts = (refitted(race, step, _ITERATIONS) for step in path)
            members += [each for each in verdicts if self._stress.is_bounded(each.trainee.graph)]
            own.append(np.median([self._score(step, fold).errors for step in path], axis=0))
            theirs.append(line.score.errors)
        if members and not significant(Score(*theirs).gain_over(Score(*own)), risk=_RISK):
            return self._consensus(members)
        return None

    def _consensus(self, members: Sequence[Verdict]) -> Verdict:
        """Teach the most typical net what all of them, as a whole, do on new inputs.

        Nets that fit a short record equally well differ widely beside it, and their median is
        more often right than any one of them.
        """
        responses = np.array([self._stress.response(member.trainee.graph) for member in members])
        agreed = np.median(responses, axis=0)
        (graph, runs), descent = members[int(np.abs(responses - agreed).mean(axis=(1, 2)).argmin())]
        assert descent is not None
        lesson = Run(self._stress.u[:_LESSON], agreed[:_LESSON], np.zeros_like(runs[0].state))
        taught = Trainee(graph, [*runs, lesson])
        problem = descent.problem.with_runs(taught.runs)
        pupil = descent.branch(problem=problem, x=taught.x, follows="nothing", test=None, curve=[])
        pupil.advance(self._budget // 4, 3e-4)
        if self._stress.is_bounded((learnt := taught.at(pupil.x)).graph):
            graph, runs = learnt.graph, learnt.runs[:-1]
        stop = f"the consensus of {len(members)} nets, since single ones varied on this record"
        return Verdict(Trainee(graph, runs), descent.branch(stop=stop))


def _is_near(step: Rival, line: _Line) -> bool:
    return not _FAR * step.trained < line.trained


def _has_learnt(step: Rival, line: _Line) -> bool:
    """Return whether a net fits its own targets better than chance, and so was perhaps unlucky."""
    descent = step.descent
    independent = descent.problem.n_counted / descent.problem.score(descent.x).lasting
    gain = independent * np.log(line.trained / step.trained)
    return not _is_near(step, line) or significant(gain, 1 + int(descent.determined), _RISK)


def refitted(race: Race, step: Rival, iterations: int) -> Verdict:
    """Go on with all targets, for so many more iterations at most."""
    trainee, (whole, prior, shooting, _) = step.part.at(step.descent.x), step.candidate
    follows, budget = step.descent.follows, race.settings.max_iterations
    if isinstance(race.settings.penalty, str):
        follows = "evidence" if follows == "evidence" else "error"
    if early_part(whole) is not whole:
        # What was cautious for a part of a long record is too cautious for all of it.
        trainee = Trainee(trainee.graph, whole.runs)
        trainee = shoot(trainee, prior, step.descent.penalty, budget) if shooting else trainee
        follows = "evidence" if follows == "error" else follows
    problem = step.descent.problem.with_runs(trainee.runs)
    descent = step.descent.branch(
        problem=problem, x=trainee.x, follows=follows, test=race.tester(problem)
    )
    # A step matters while it gains about as much as one sample's squared error.
    tolerance = float(np.clip(0.6 / problem.n_counted, 1e-5, 3e-4))
    descent.advance(min(descent.iterations + iterations, budget), tolerance)
    return Verdict(trainee.at(descent.x), descent)
