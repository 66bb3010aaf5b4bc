"""Trains a task as its settings say: under a disturbance or not, and with which penalty."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from sysid_nn.base.arrays import Array
from sysid_nn.base.process import progress_bar
from sysid_nn.core.training import Training
from sysid_nn.data.diagnosis import controlled_inputs
from sysid_nn.data.experiments import Segment, Signature
from sysid_nn.errors import DataError
from sysid_nn.fit.disturbed import (
    Disturbed,
    fit_disturbed,
    follows_the_input,
    held_out_score,
    is_coloured,
    is_far_better,
    record_of,
)
from sysid_nn.fit.error import covariance_of
from sysid_nn.fit.penalty import Judge, Verdict, refitted
from sysid_nn.fit.race import Race
from sysid_nn.fit.score import FOLDS
from sysid_nn.fit.starts import best_of
from sysid_nn.fit.task import Settings, Task, Trainee
from sysid_nn.optimize.minimize import method_name

# A covariance of more parameters would make a model file of over 10 MB.
_MOST_COVARIED = 600
_STAYED_LINEAR = (
    "kept its linear start: no net was both better on held-out data and safe on new input"
)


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
        enough = int(np.sum(~np.isnan(race.first.problem.targets).all(axis=1))) >= 3 * FOLDS
        if settings.early_stopping and not enough:
            raise DataError("There are too few samples to hold some out. Turn early_stopping off.")
        if settings.disturbance and task.focus == "simulation" and enough:
            race = _allowing_for_a_disturbance(race)
        trainee, descent = _verdict(race, enough)
    problem = descent.problem.with_runs(trainee.runs) if descent else race.problem_of(trainee)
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
    weak = 0.1 * problem.rms(trainee.x) ** 2
    strength = (descent.penalty if descent else 1e9) * prior.stiffness + weak
    return Trained(trainee, *record, covariance_of(problem, trainee.x, strength=strength))


def _verdict(race: Race, enough: bool) -> Verdict:
    settings, linear = race.settings, race.task.linear
    if settings.holds_out and linear is not None and enough and not settings.early_stopping:
        verdict = Judge(race, linear).decide() if race.noise > 1e-20 else None
        return verdict or Verdict(_linear_under(race, linear), None)
    if race.under is not None:
        (rival,) = race.first_leaders
        return refitted(race, rival, settings.max_iterations * (not settings.early_stopping))
    fold = 0 if settings.early_stopping else None
    leaders = [
        race.leader(
            [race.enter(each, each.trainee, fold) for each in draw], settings.max_iterations, 1e-5
        )
        for draw in race.draws
    ]
    best = min(leaders, key=lambda rival: race.objective(rival) if fold is None else rival.held_out)
    return Verdict(best.part.at(best.descent.x), best.descent)


def _linear_under(race: Race, linear: Trainee) -> Trainee:
    """Return the silent net beside the linear model, which allows for any disturbance too."""
    if race.under is None:
        return race.first
    descend = partial(best_of, max_iterations=30, tolerance=1e-5)
    plain = descend(linear.problem, [linear.graph.parameters])
    fit = fit_disturbed(plain, [0 * plain.parameters], descend)
    found = linear.at(fit.solution.x)
    stages = (
        replace(silent, linear=own.linear, offset=own.offset)
        for silent, own in zip(race.first.graph.stages, found.graph.stages, strict=True)
    )
    return Trainee(replace(race.first.graph, stages=tuple(stages)), found.runs)


def _allowing_for_a_disturbance(race: Race) -> Race:
    """Return a race under the disturbance that a plain net leaves, if one is needed."""
    plain = min(race.first_leaders, key=race.objective)
    problem, x, is_forced = plain.part.problem, plain.descent.x, race.settings.disturbance is True
    # In a loop a plain net learns the disturbance from the inputs, and its errors flatter it.
    in_loop = controlled_inputs([Segment(run.u, run.y) for run in plain.part.runs]).any()
    if not (is_forced or in_loop or is_coloured(problem, x)):
        return race
    under = Disturbed.at(plain.descent.problem, x).disturbance
    if len(problem.runs) > 1:
        # The plain net may carry each run's zero in a slow state, so that its errors show none.
        under = replace(under, zero=np.maximum(under.zero, 1.0))
    disturbed = race.again(plain, under)
    (other,) = disturbed.first_leaders
    if is_forced or in_loop:
        return disturbed
    own, theirs = (held_out_score(0, each.part.problem, each.descent.x) for each in (other, plain))
    if follows_the_input(other.descent.problem, other.descent.x):
        return disturbed if is_far_better(own, theirs) else race
    return disturbed if own.is_level_with(theirs) else race
