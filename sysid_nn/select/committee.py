"""Which of several nets, fitted to the same data, belong in their mean.

Nets that fit a short record equally well differ widely beside it. Held-out stretches of such a
record are too few to say which is right, but the mean of those that agree is seldom far off.
"""

from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

import numpy as np

from sysid_nn.fit.score import size_of
from sysid_nn.nonlinear.ensemble import ensemble, trimmed_mean
from sysid_nn.select.trial import Trial

_KEPT, _FEWEST, _MOST = 0.6, 3, 8
# Ratios of RMS error: to the closest fit, and to the best candidate's held-out error.
_CLOSE, _GOOD = 1.1, 1.25
# A net's distance from the mean on new input, over the error that the members leave.
_TYPICAL = 0.5


class Committee(NamedTuple):
    """Judges nets by the held-out errors of the best `linear` model and of the `best` net."""

    linear: float
    best: float

    def members(self, trials: Sequence[Trial]) -> list[int]:
        """Return the positions of those that fit the data, less those that stray most on new input.

        A net that stuck nearer to the linear model than to the closest fit gets no say.
        """
        least = min((trial.misfit for trial in trials), default=0.0)
        bar = max(_CLOSE * least, min(np.sqrt(least * self.linear), _GOOD * self.best))
        kept = [k for k, trial in enumerate(trials) if trial.misfit <= bar]
        for _ in range(len(kept) - int(np.clip(ceil(_KEPT * len(kept)), _FEWEST, _MOST))):
            distances = _distances([trials[k] for k in kept])
            # Among equals, as when there is no probe, the lowest ranked goes.
            del kept[-1 - int(np.argmax(distances[::-1]))]
        return kept


def agree(members: Sequence[Trial]) -> bool:
    """Return whether more nets would change their mean by little, beside the error they leave."""
    doubt = np.mean(_distances(members)) / np.sqrt(len(members))
    return len(members) >= _FEWEST and bool(doubt <= _TYPICAL * mean_of(members).misfit)


def is_typical(single: Trial, mean: Trial) -> bool:
    """Return whether one net can stand for the mean."""
    return size_of(single.response - mean.response) <= _TYPICAL * mean.misfit


def mean_of(trials: Sequence[Trial]) -> Trial:
    """Return the trial of these nets' ensemble, which no single one can carry away."""
    if len(trials) == 1:
        return trials[0]
    models, errors, misfits, responses = zip(*trials, strict=True)
    trim = (len(trials) + 1) // 4
    return Trial(
        ensemble(models, trim=trim),
        trimmed_mean(errors, trim),
        float(np.mean(misfits)),
        trimmed_mean(responses, trim),
    )


def _distances(trials: Sequence[Trial]) -> list[float]:
    agreed = np.median([trial.response for trial in trials], axis=0)
    return [size_of(trial.response - agreed) for trial in trials]
