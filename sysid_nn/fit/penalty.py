"""Trains a task as its settings say. By default held-out data decides how far a net is used."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from sysid_nn.base.arrays import Array
from sysid_nn.base.process import progress_bar
from sysid_nn.core.structure import Run
from sysid_nn.core.training import Training
from sysid_nn.data.experiments import Signature
from sysid_nn.errors import DataError
from sysid_nn.fit.descent import Descent
from sysid_nn.fit.disturbed import (
    Disturbed,
    follows_the_input,
    held_out_score,
    is_coloured,
    is_far_better,
    record_of,
)
from sysid_nn.fit.error import OutputError, covariance_of
from sysid_nn.fit.probe import StressTest
from sysid_nn.fit.race import Race, Rival, shoot
from sysid_nn.fit.score import FOLDS, STRETCHES
from sysid_nn.fit.task import Settings, Task, Trainee, early_part
from sysid_nn.metrics import significant
from sysid_nn.optimize.minimize import method_name, minimize

# Iterations on each rung of the ladder of penalties.
_RUNG = 20
_RUNG_FACTOR = 5.0
_MOST_RUNGS, _MOST_REFITS = 8, 3
# Ratios of squared error: a net must beat its linear start; two nets are level; and a held-out
# error this far above the training error shows that the record leaves much undecided.
_BETTER, _LEVEL, _ERRATIC = 0.9, 1.15, 4.0
_COMMITTEE, _QUORUM = 2 * FOLDS, 3
_CONSENSUS_SAMPLES = 6000
# A covariance of more parameters would make a model file of over 10 MB.
_MOST_COVARIED = 600
_STAYED_LINEAR = (
    "kept its linear start: no net was both better on held-out data and safe on new input"
)


class Verdict(NamedTuple):
    """A trained graph on the whole runs, and the descent that ended there."""

    trainee: Trainee
    descent: Descent


class Judge:
    """Chooses the penalty on held-out stretches, and refits the best safe net on everything."""

    def __init__(self, race: Race, linear: Trainee) -> None:
        self._race, self._linear, self._budget = race, linear, race.settings.max_iterations
        self._early_linear = early_part(linear)
        self._is_long = self._early_linear is not linear
        self._stress = StressTest(
            linear.graph, linear.runs, np.random.default_rng(race.settings.seed)
        )

    def decide(self) -> Verdict | None:
        """Return the net to use, or None if the linear model should stay as it is."""
        first, erratic = self._attempt(self._race.first_leaders, 0)
        if not erratic or (first and self._is_long) or self._race.settings.penalty == "holdout":
            return first
        others = (
            self._attempt(self._race.leaders(self._race.draw(), fold), fold)[0]
            for fold in range(1, _COMMITTEE)
        )
        if self._is_long:
            return next(filter(None, islice(others, FOLDS - 1)), None)
        members = [verdict for verdict in (first, *others) if verdict is not None]
        if len(members) < _QUORUM:
            return None
        # A net that stuck nearer to the linear model than to the best net gets no say.
        halfway = np.sqrt(
            min(m.descent.cost for m in members) * self._linear.problem(self._linear.x).cost
        )
        return self._consensus([m for m in members if m.descent.cost <= halfway] or members)

    def _attempt(self, leaders: Sequence[Rival], fold: int) -> tuple[Verdict | None, bool]:
        """Return one fold's verdict, and whether another try might well end far from it."""
        bar = _BETTER * self._held_out_of_linear(fold)
        trained = min(leader.descent.curve[-1][0] for leader in leaders) ** 2
        erratic = all(leader.held_out > _ERRATIC * trained for leader in leaders)
        rungs = [rung for leader in leaders for rung in self._ladder(leader, fold, bar)]
        # What was cautious for a part of a long record is too cautious for all of it, so the
        # evidence, from a low penalty, gets the first try.
        trusting = self._is_long
        for _ in range(_MOST_REFITS):
            if not (rungs := [rung for rung in rungs if rung.held_out < bar]):
                break
            level = _LEVEL * min(rung.held_out for rung in rungs)
            chosen = max((r for r in rungs if r.held_out <= level), key=lambda r: r.descent.penalty)
            verdict = self._refit(chosen, trusting)
            if self._stress.passes(verdict.trainee.graph):
                return verdict, erratic or self._hangs_on_chance(verdict, chosen, bar, leaders)
            rungs, trusting, erratic = [r for r in rungs if r is not chosen], False, True
            if not any(rung.held_out < bar for rung in rungs):
                rungs = [
                    chosen._replace(
                        descent=self._tightened(chosen, _RUNG_FACTOR**2 * chosen.descent.penalty)
                    )
                ]
        # A net that fitted far better than the linear model may only have been unlucky.
        return None, erratic or trained < 0.6 * self._early_linear.problem.rms(
            self._early_linear.x
        ) ** 2

    def _hangs_on_chance(
        self, verdict: Verdict, chosen: Rival, bar: float, leaders: Sequence[Rival]
    ) -> bool:
        """Return whether the win was narrow, or an earlier net differs widely on new inputs."""
        earlier = leaders[0].part.graph.with_parameters(leaders[0].descent.parameters)
        gap = self._stress.response(verdict.trainee.graph) - self._stress.response(earlier)
        return chosen.held_out > 0.75 * bar or not np.mean(gap**2) < _ERRATIC * chosen.held_out

    def _held_out_of_linear(self, fold: int) -> float:
        """Return the error to beat: the geometric mean of fits with and without those targets."""
        (kept, aside), x = self._early_linear.problem.split(fold, STRETCHES), self._early_linear.x
        return aside.rms(x) * aside.rms(minimize(kept, x, max_iterations=3).x)

    def _ladder(self, rung: Rival, fold: int, bar: float) -> Iterator[Rival]:
        """Yield the evidence's net, then nets under ever larger penalties until they get worse.

        The evidence trusts a record too much when the errors are misfit and not noise.
        """
        yield rung
        least = rung.held_out
        for _ in range(_MOST_RUNGS):
            better = rung.held_out < bar
            if (
                rung.held_out > 1.3 * least
                if better
                else rung.descent.penalty > 30 * self._race.noise
            ):
                return
            # A net that has gone wrong is no start for the next.
            fresh = rung.candidate._replace(shooting=False)
            below = rung if better else self._race.enter(fresh, rung.part, fold)
            if below.descent.iterations + _RUNG // 2 > 3 * self._budget // 4:
                return
            rung = rung._replace(
                descent=self._tightened(below, _RUNG_FACTOR * rung.descent.penalty)
            )
            least = min(least, rung.held_out)
            yield rung

    def _tightened(self, rung: Rival, penalty: float) -> Descent:
        descent = rung.descent.branch(penalty=penalty, follows="nothing")
        descent.advance(min(descent.iterations + _RUNG, 3 * self._budget // 4), 3e-4)
        return descent

    def _refit(self, rung: Rival, trusting: bool) -> Verdict:
        trainee, (whole, prior, shooting, _) = rung.part.at(rung.descent.x), rung.candidate
        if self._is_long:
            trainee = Trainee(trainee.graph, whole.runs)
            trainee = (
                shoot(trainee, prior, rung.descent.penalty, self._budget) if shooting else trainee
            )
        problem, by_evidence = trainee.problem, trusting or rung.descent.follows == "evidence"
        descent = rung.descent.branch(
            problem=problem,
            x=trainee.x,
            follows="evidence" if by_evidence else "error",
            penalty=self._race.first_penalty if trusting else rung.descent.penalty,
            test=self._race.tester(problem),
        )
        descent.advance(self._budget, _tolerance(problem))
        return Verdict(trainee.at(descent.x), descent)

    def _consensus(self, members: Sequence[Verdict]) -> Verdict:
        """Teach the most typical net what the committee, as a whole, does on new inputs.

        Nets that fit a short record equally well differ widely beside it, and their median is
        more often right than any one of them.
        """
        responses = np.array([self._stress.response(member.trainee.graph) for member in members])
        agreed = np.median(responses, axis=0)
        typical = members[int(np.argmin(np.abs(responses - agreed).mean(axis=(1, 2))))]
        (graph, runs), lesson = typical.trainee, slice(_CONSENSUS_SAMPLES)
        taught = Trainee(
            graph,
            [*runs, Run(self._stress.u[lesson], agreed[lesson], np.zeros_like(runs[0].state))],
        )
        descent = typical.descent.branch(
            problem=taught.problem, x=taught.x, follows="nothing", test=None, curve=[]
        )
        descent.advance(self._budget // 4, 3e-4)
        graph, runs = taught.at(descent.x)
        if not self._stress.passes(graph):
            return typical
        stop = f"the consensus of {len(members)} nets, since single ones varied on this record"
        return Verdict(Trainee(graph, runs[:-1]), typical.descent.branch(stop=stop))


class Trained(NamedTuple):
    """The graph with its runs' initial states, how it got there, and the signals that it is for."""

    trainee: Trainee
    training: Training
    signature: Signature
    covariance: Array | None


@np.errstate(all="ignore")
def train(task: Task, settings: Settings, signature: Signature) -> Trained:
    """Train a task's graph on signals that are scaled by this signature."""
    with progress_bar("training", " steps") as bar:
        race = Race(task, settings, bar.update)
        verdict = _verdict(race)
    trainee, descent = verdict or (race.draws[0][0].trainee, None)
    problem = descent.problem.with_runs(trainee.runs) if descent else trainee.problem
    record = record_of(
        [(problem, trainee.x)],
        signature,
        offset=True,
        method=method_name(settings.method),
        focus=task.focus,
        stop=descent.stop if descent else _STAYED_LINEAR,
        parameters=len(trainee.graph.parameters),
        iterations=descent.iterations if descent else 0,
        penalty=descent.penalty if descent else None,
        curve=np.array(descent.curve) if descent else None,
    )
    if task.focus == "static" or len(trainee.graph.parameters) > _MOST_COVARIED:
        return Trained(trainee, *record, None)
    prior = descent.prior if descent else race.draws[0][0].prior
    # The weak prior on all holds the directions that only trade one scale for another.
    strength = (descent.penalty if descent else 1e9) * prior.stiffness + 0.1 * problem.rms(
        trainee.x
    ) ** 2
    return Trained(trainee, *record, covariance_of(problem, trainee.x, strength=strength))


def _verdict(race: Race) -> Verdict | None:
    settings, linear = race.settings, race.task.linear
    enough = np.sum(~np.isnan(race.draws[0][0].trainee.problem.targets).all(axis=1)) >= 3 * FOLDS
    if settings.early_stopping and not enough:
        raise DataError("There are too few samples to hold some out. Turn early_stopping off.")
    may_be_disturbed = settings.disturbance and race.task.focus == "simulation" and enough
    if may_be_disturbed and (rival := _disturbed_rival(race)):
        return _finished(race, rival)
    if settings.holds_out and linear is not None and enough and not settings.early_stopping:
        return Judge(race, linear).decide() if race.noise > 1e-20 else None
    fold = 0 if settings.early_stopping else None
    leaders = [
        race.leader(
            [race.enter(each, each.trainee, fold) for each in draw], settings.max_iterations, 1e-5
        )
        for draw in race.draws
    ]
    best = min(leaders, key=lambda rival: race.objective(rival) if fold is None else rival.held_out)
    return Verdict(best.part.at(best.descent.x), best.descent)


def _disturbed_rival(race: Race) -> Rival | None:
    """Return a net that allows for a disturbance, trained without one fold, if one is needed."""
    plain = min(race.first_leaders, key=race.objective)
    problem, x, is_forced = plain.part.problem, plain.descent.x, race.settings.disturbance is True
    if not (is_forced or is_coloured(problem, x)):
        return None
    under = Disturbed.at(plain.descent.problem, x).disturbance
    starts = [each for draw in race.draws for each in draw if not each.shooting]
    rivals = [race.enter(each, early_part(each.trainee), 0, under) for each in starts]
    rivals.append(race.enter(plain.candidate._replace(shooting=False), plain.part.at(x), 0, under))
    other = race.leader(rivals, race.first_iterations, 3e-4)
    if is_forced:
        return other
    own, theirs = (held_out_score(0, each.part.problem, each.descent.x) for each in (other, plain))
    if follows_the_input(other.descent.problem, other.descent.x):
        return other if is_far_better(own, theirs) else None
    return None if significant(theirs.gain_over(own)) else other


def _finished(race: Race, rival: Rival) -> Verdict:
    """Train a net that allows for a disturbance on all targets; the evidence suits white errors."""
    whole, reached = rival.candidate.trainee, rival.part.at(rival.descent.x)
    trainee = reached if early_part(whole) is whole else Trainee(reached.graph, whole.runs)
    if race.settings.early_stopping:
        return Verdict(trainee, rival.descent)
    problem = Disturbed.at(trainee.problem, trainee.x)
    descent = rival.descent.branch(problem=problem, x=trainee.x, test=race.tester(problem))
    descent.advance(race.settings.max_iterations, _tolerance(problem))
    if race.settings.holds_out and (linear := race.task.linear):
        stress = StressTest(linear.graph, linear.runs, np.random.default_rng(race.settings.seed))
        for _ in range(_MOST_RUNGS):
            if stress.is_bounded(trainee.at(descent.x).graph):
                break
            descent = descent.branch(penalty=_RUNG_FACTOR * descent.penalty, follows="nothing")
            descent.advance(descent.iterations + _RUNG, 3e-4)
    return Verdict(trainee.at(descent.x), descent)


def _tolerance(problem: OutputError[Any]) -> float:
    """A step matters while it gains about as much as one sample's squared error."""
    return float(np.clip(0.6 / problem.n_counted, 1e-5, 3e-4))
