"""Setting targets aside, to judge training by."""

from collections.abc import Sequence

import numpy as np

from sysid_nn.base.arrays import Array, spread_out
from sysid_nn.core.dynamics import Run
from sysid_nn.fit.error import OutputError
from sysid_nn.fit.task import Trainee

FOLDS = 4
_EARLY_SAMPLES = 12_000


def can_hold_out(runs: Sequence[Run]) -> bool:
    """Return whether there are enough targets to split."""
    return sum(int((~np.isnan(run.y).all(axis=1)).sum()) for run in runs) >= 3 * FOLDS


def split(trainee: Trainee, fold: int, serial: bool) -> tuple[OutputError, OutputError]:
    """Return problems, in the same unknowns, for the training targets and the held-out quarter.

    That is three stretches of a time series, through which the model runs free like any other, or
    every fourth row of a table.
    """
    rank = np.concatenate([~np.isnan(run.y).all(axis=1) for run in trainee.runs]).cumsum() - 1
    held = (rank * 3 * FOLDS // (rank[-1] + 1) if serial else rank) % FOLDS == (fold + 2) % FOLDS
    masks = np.split(held[:, None], np.cumsum([len(run.y) for run in trainee.runs])[:-1])
    pairs = list(zip(trainee.runs, masks, strict=True))
    kept = [run._replace(y=np.where(mask, np.nan, run.y)) for run, mask in pairs]
    aside = [run._replace(y=np.where(mask, run.y, np.nan)) for run, mask in pairs]
    return OutputError(trainee.graph, kept), OutputError(trainee.graph, aside)


def rms(problem: OutputError, x: Array) -> float:
    """Return the root mean square error; a very large number if the model diverges."""
    value = np.sqrt(2 * problem(x).cost / problem.n_counted)
    return float(value) if np.isfinite(value) else 1e150


def early_part(trainee: Trainee) -> Trainee:
    """Return a few stretches, evenly spread, of a long record: enough to choose a start on."""
    lengths = [len(run.u) for run in trainee.runs]
    if sum(lengths) <= _EARLY_SAMPLES:
        return trainee
    return trainee.cut(spread_out(lengths, 3, _EARLY_SAMPLES))
