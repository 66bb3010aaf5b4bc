"""Which candidate is really better than another, and which nets belong in a mean.

Nets that fit a short record equally well differ widely beside it. Held-out stretches of such a
record are too few to say which is right, but the mean of those that agree is seldom far off.
"""

from collections.abc import Callable, Sequence
from math import ceil
from typing import NamedTuple

import numpy as np

from sysid_nn.base.arrays import Array
from sysid_nn.fit.score import Score, size_of
from sysid_nn.metrics import significant
from sysid_nn.nonlinear.ensemble import ensemble, trimmed_mean
from sysid_nn.select.loss import Loss, Outcome
from sysid_nn.select.trial import Entry, Trial

# Ratios of loss: within which the simpler kind wins, and within which size alone decides.
_LEVEL, _TIE = 1.02, 1.005
_KEPT, _FEWEST, _MOST = 0.6, 3, 8
# Ratios of loss on a net's own data: one that is close to another, and one that is far below.
_CLOSE, _FAR = 1.1, 2.5
# A distance between responses to a new input that matters, over the loss that the members leave.
_NOTABLE = 0.5
# The handicap of a net for each of its family that is ahead of it.
_KIN = 1.06


def beats(entry: Entry, other: Entry, loss: Loss) -> bool:
    """Return whether one candidate's held-out losses are significantly below another's."""
    n_folds = min(len(entry.trials), len(other.trials))
    return significant(entry.score(loss, n_folds).gain_over(other.score(loss, n_folds)))


def _refutes(entry: Entry, constant: Entry, n_folds: int) -> bool:
    """Return whether a candidate shows that the output is more than a disturbance.

    One of many candidates follows a slow output by luck. So it must tell more than the output's own
    past does, or its increments, or else gain enough over as few samples as are independent.
    """

    def gain(part: Callable[[Outcome], Array], lasting: float) -> float:
        outcomes = ([trial.outcome for trial in e.trials[:n_folds]] for e in (entry, constant))
        own, theirs = (
            Score(*(part(o)[np.concatenate(o.fold.hidden)] for o in each)) for each in outcomes
        )
        return own.gain_over(theirs, lasting)

    lasting = Score(*constant.trials[0].outcome.errors).lasting
    gains = (
        gain(lambda outcome: outcome.surprises, 1.0),
        gain(lambda outcome: np.diff(outcome.levelled, axis=0, prepend=np.nan), 1.0),
        gain(lambda outcome: outcome.levelled, lasting),
    )
    return any(map(significant, gains))


def level_with_best(entries: Sequence[Entry], loss: Loss) -> list[Entry]:
    """Return those within one standard error of the best, and the constant unless refuted."""
    n_folds = min(len(entry.trials) for entry in entries)
    scores = {entry: entry.score(loss, n_folds) for entry in entries}
    first, *others = sorted(entries, key=lambda entry: scores[entry].size)

    def is_level(entry: Entry) -> bool:
        if not entry.recipe.complexity:
            if loss.predicts:
                return not beats(first, entry, loss)
            return not _refutes(first, entry, n_folds)
        own, best = scores[entry], scores[first]
        return own.size <= _LEVEL * best.size + 1e-6 or own.is_level_with(best)

    return [first, *filter(is_level, others)]


def simplest_level(entries: Sequence[Entry], loss: Loss) -> Entry:
    """Return the best of the simplest kind that is level with the best; of ties, the smallest.

    A slow pole can stand in for a level, so a model that lingers must beat all that do not.
    """
    entries = [e for e in entries if not e.lingers or _beats_the_forgetful(e, entries, loss)]
    level = level_with_best(entries, loss)
    kind, n_folds = min(e.recipe.complexity for e in level), min(len(e.trials) for e in entries)
    sizes = {e: e.score(loss, n_folds).size for e in level if e.recipe.complexity == kind}
    ties = [entry for entry, size in sizes.items() if size <= _TIE * min(sizes.values()) + 1e-6]
    return min(ties, key=lambda entry: entry.parameters)


def _beats_the_forgetful(entry: Entry, entries: Sequence[Entry], loss: Loss) -> bool:
    others = [other for other in entries if other.recipe.complexity == 1 and not other.lingers]
    return all(beats(entry, other, loss) for other in others)


def promising(nets: Sequence[Entry], count: int, loss: Loss) -> list[Entry]:
    """Return the best nets by a blend of held-out and training loss, as in Efron's .632 rule.

    What one stretch alone shows counts against a flexible net, until that is refitted on it all.
    Nets of one family share their faults, so each is handicapped by those of its own ahead of it.
    """
    n_folds = min((len(net.trials) for net in nets), default=0)

    def blend(net: Entry) -> float:
        kept = np.mean([trial.outcome.under(loss).kept for trial in net.trials[:n_folds]])
        return float(net.score(loss, n_folds).size ** 0.632 * kept**0.368)

    nets = sorted(nets, key=blend)
    families = [net.recipe.estimator for net in nets]
    handicapped = [
        blend(net) * _KIN ** families[:k].count(families[k]) for k, net in enumerate(nets)
    ]
    return [nets[k] for k in np.argsort(handicapped, kind="stable")[:count]]


class Committee(NamedTuple):
    """Judges nets by their `loss`, beside that of the best `linear` model on held-out data.

    To fit closer than the `noise` is no merit.
    """

    loss: Loss
    linear: float
    noise: float = 0.0

    def misfit(self, trial: Trial) -> float:
        """Return a net's loss on its own data."""
        return trial.outcome.under(self.loss).kept

    def fitting(self, trials: Sequence[Trial]) -> list[int]:
        """Return the positions of the closest fits; none that stuck nearer to the linear model."""
        misfits = sorted(map(self.misfit, trials)) or [0.0]
        enough = min(misfits[:_FEWEST][-1], np.sqrt(misfits[0] * self.linear))
        bar = max(_CLOSE * misfits[0], enough, self.noise)
        return [k for k, trial in enumerate(trials) if self.misfit(trial) <= bar]

    def members(self, trials: Sequence[Trial]) -> list[int]:
        """Return the positions of the `fitting`, less those that stray most on new input."""
        kept = self.fitting(trials)
        for _ in range(len(kept) - int(np.clip(ceil(_KEPT * len(kept)), _FEWEST, _MOST))):
            apart = distances([trials[k] for k in kept])
            # Among equals, as when there is no probe, the lowest ranked goes.
            del kept[-1 - int(np.argmax(apart[::-1]))]
        return kept

    def agree(self, members: Sequence[Trial]) -> bool:
        """Return whether more nets would change their mean by little, beside their loss."""
        doubt = np.mean(distances(members)) / np.sqrt(len(members))
        left = np.mean(list(map(self.misfit, members)))
        return len(members) >= _FEWEST and bool(doubt <= _NOTABLE * left)

    def outfits(self, mean: Entry) -> bool:
        """Return whether an ensemble fits far closer than the linear model, and is no worse else.

        Where each stretch shows something of its own, no held-out one can reward having learnt it.
        """
        own = np.mean(list(map(self.misfit, mean.trials)))
        return bool(
            _FAR * own < self.linear and mean.score(self.loss).size < _CLOSE**2 * self.linear
        )

    def stands_for(self, single: Trial, mean: Trial) -> bool:
        """Return whether one net is as good as the mean, on their data and on new input."""
        apart, left = size_of(single.response - mean.response), self.misfit(mean)
        return 2 * apart <= _NOTABLE * left and self.misfit(single) <= _CLOSE * left


def mean_of(trials: Sequence[Trial]) -> Trial:
    """Return the trial of these nets' ensemble, which no single one can carry away."""
    if len(trials) == 1:
        return trials[0]
    models, outcomes, responses = zip(*trials, strict=True)
    trim, by_record = (len(trials) + 1) // 4, zip(*(own.errors for own in outcomes), strict=True)
    outcome = Outcome(outcomes[0].fold, [trimmed_mean(errors, trim) for errors in by_record])
    return Trial(ensemble(models, trim=trim), outcome, trimmed_mean(responses, trim))


def distances(trials: Sequence[Trial]) -> list[float]:
    """Return how far each one's response to the new input is from their median."""
    agreed = np.median([trial.response for trial in trials], axis=0)
    return [size_of(trial.response - agreed) for trial in trials]
