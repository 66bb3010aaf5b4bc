"""Trains a task as its settings say, and records how that went."""

from typing import NamedTuple

import numpy as np

from sysid_nn.arrays import Array
from sysid_nn.errors import DataError
from sysid_nn.nets.candidate import Wired
from sysid_nn.nets.holdout import can_hold_out
from sysid_nn.nets.judge import Judge, Verdict
from sysid_nn.nets.race import Race
from sysid_nn.nets.task import Settings, Task
from sysid_nn.optimize.minimize import method_name
from sysid_nn.progress import progress_bar
from sysid_nn.training import Training

_STAYED_LINEAR = (
    "kept its linear start: no net was both better on held-out data and safe on new input"
)


class Trained(NamedTuple):
    """The graph with its runs' initial states, and how it got there."""

    wired: Wired
    training: Training


@np.errstate(all="ignore")
def train(task: Task, settings: Settings, y_spread: Array) -> Trained:
    """Train a task's graph; `y_spread` turns its errors into physical units."""
    with progress_bar("training", " steps") as bar:
        race = Race(task, settings, bar.update)
        verdict = _verdict(race)
    wired, descent = verdict or (race.draws[0][0].wired, None)
    problem = wired.problem
    training = Training.scored(
        problem.targets,
        problem.errors(wired.x),
        y_spread,
        method=method_name(settings.method),
        focus=task.focus,
        stop=descent.stop if descent else _STAYED_LINEAR,
        parameters=len(wired.graph.parameters),
        iterations=descent.iterations if descent else 0,
        penalty=descent.penalty if descent else None,
        curve=np.array(descent.curve) if descent else None,
    )
    return Trained(wired, training)


def _verdict(race: Race) -> Verdict | None:
    settings, linear = race.settings, race.task.linear
    enough = can_hold_out(race.draws[0][0].wired.runs)
    if settings.early_stopping and not enough:
        raise DataError("There are too few samples to hold some out. Turn early_stopping off.")
    if settings.holds_out and linear is not None and enough and not settings.early_stopping:
        return Judge(race, linear).decide() if race.noise > 1e-20 else None
    fold = 0 if settings.early_stopping else None
    leaders = [
        race.leader(
            [race.enter(each, each.wired, fold) for each in draw], settings.max_iterations, 1e-5
        )
        for draw in race.draws
    ]
    best = min(leaders, key=lambda rival: race.objective(rival) if fold is None else rival.held_out)
    return Verdict(best.part.at(best.descent.x), best.descent)
