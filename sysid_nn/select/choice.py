"""Which candidate is really better than another, and which nets belong in a mean.

Nets that fit a short record equally well differ widely beside it. Held-out stretches of such a
record are too few to say which is right, but the mean of those that agree is seldom far off.
"""

from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

import numpy as np

from sysid_nn.base.arrays import complete_rows
from sysid_nn.fit.score import Score, size_of
from sysid_nn.metrics import correlation_time, significant
from sysid_nn.nonlinear.ensemble import ensemble, trimmed_mean
from sysid_nn.select.candidates import CONSTANT
from sysid_nn.select.trial import Board, Entry, Trial

# Ratios of RMS error within which the simpler model wins: of another kind, and of the same kind.
_LEVEL, _LEVEL_IN_KIND = 1.02, 1.01
# The latter for whitened errors, in which a worse model shows less.
_LEVEL_IF_WHITE = 1.003
# And within which a linear model beats a net, unless the difference is significant.
_BY_CHANCE = 1.08
_FAR = 1.25
# A linear model's held-out error, over that which nets leave on their own data.
_OUTFITS = 5.0
# Of the output's spread. A drift seldom follows a step response this closely.
_STEP_LIKE = 0.3
# In units of chi-squared.
_SUGGESTIVE, _CONVINCING = 10.0, 40.0
# With so few independent errors a drift may rule them, and their quick part gets this weight.
_FEW, _QUICK = 15, 0.9
# The increments of the output, over those of the errors.
_SHOWS = 1.05
_KEPT, _FEWEST, _MOST = 0.6, 3, 8
# Ratios of RMS error: to the closest fit, and to the best candidate's held-out error.
_CLOSE, _GOOD = 1.1, 1.25
# A net's distance from the mean on new input, over the error that the members leave.
_TYPICAL = 0.5


def simplest_level(ranked: list[Entry], in_closed_loop: bool) -> Entry:
    """Return the simplest of the candidates that are level with the best."""
    n_folds = min(len(entry.trials) for entry in ranked)
    scores = {entry: entry.score(n_folds) for entry in ranked}
    if in_closed_loop:
        # The input tells of earlier noise, so a wrong model may beat the true plant in free run.
        # Once the errors' own past is allowed for, that gains nothing.
        scores = {entry: score.whitened() for entry, score in scores.items()}
    sizes = {e: s.size for e, s in scores.items()} if in_closed_loop else _past_the_drift(scores)
    sizes = {entry: size + 1e-6 for entry, size in sizes.items()}
    first = min(sizes, key=sizes.__getitem__)

    def is_level(entry: Entry) -> bool:
        ratio = sizes[entry] / sizes[first]
        if first.recipe.is_nonlinear and not entry.recipe.is_nonlinear and ratio < _BY_CHANCE:
            return ratio <= _LEVEL or -scores[entry].gain_over(scores[first]) <= _SUGGESTIVE
        return ratio <= _LEVEL

    level = list(filter(is_level, sizes))
    kind = min(entry.recipe.complexity for entry in level)
    level = [entry for entry in level if entry.recipe.complexity == kind]
    least = min(sizes[entry] for entry in level)
    bar = least * (_LEVEL_IF_WHITE if in_closed_loop else _LEVEL_IN_KIND)
    close = [entry for entry in level if sizes[entry] <= bar]
    return min(close, key=lambda entry: entry.parameters)


def _past_the_drift(scores: dict[Entry, Score]) -> dict[Entry, float]:
    """Return the sizes to choose by: the held-out errors', unless a slow disturbance rules those.

    A candidate that follows the drift by luck then comes first. So those that are not clearly
    worse are judged by their errors' quick part, to which the drift adds little.
    """
    leader, first = next(iter(scores.items()))
    # A net follows a drift more readily than a linear model does.
    few = _FEW * (1 + leader.recipe.is_nonlinear)
    # A slow plant hardly shows in the increments, which then tell nothing.
    constants = (score for entry, score in scores.items() if entry.recipe is CONSTANT)
    is_slow = any(own.increments().size < _SHOWS * first.increments().size for own in constants)
    if np.sum(~np.isnan(first.errors)) > few * first.lasting or is_slow:
        return {entry: score.size for entry, score in scores.items()}
    carried = (first.lasting - 1) / (first.lasting + 1)
    return {
        entry: score.size ** (1 - _QUICK) * score.increments(carried).size ** _QUICK
        for entry, score in scores.items()
        if not significant(first.gain_over(score))
    }


def favourite(ranked: list[Entry], in_closed_loop: bool) -> Entry:
    """Return the simplest of the best, or else an ensemble that far outfits a linear one.

    Where each stretch shows something of its own, no held-out one can reward having learnt it.
    """
    simplest = simplest_level(ranked, in_closed_loop)
    for entry in ranked if not (simplest.recipe.is_nonlinear or in_closed_loop) else ():
        if (
            entry.recipe.estimator == "ensemble"
            and entry.score().size < _FAR * simplest.score().size
        ):
            misfit = np.mean([trial.misfit for trial in entry.trials])
            return entry if _OUTFITS * misfit < simplest.score().size else simplest
    return simplest


def beats(entry: Entry, other: Entry, in_closed_loop: bool) -> bool:
    """Return whether one candidate's error is clearly below another's, and not by chance."""
    own, theirs = entry.score(), other.score()
    if in_closed_loop:
        return own.whitened().gain_over(theirs.whitened()) > _SUGGESTIVE
    return theirs.size > _FAR * own.size and own.gain_over(theirs, theirs.lasting) > _CONVINCING


def shows_past_the_feedback(ranked: list[Entry]) -> bool:
    """Return whether a candidate leaves far less to surprise than the constant does.

    A controller that rejects disturbances keeps the output stiller than the true plant's errors,
    so a free run cannot show that.
    """
    scores = {entry: entry.score().whitened() for entry in ranked}
    best = min(scores.values(), key=lambda score: score.size)
    return any(best.gain_over(scores[e], 1.0) > _CONVINCING for e in ranked if e.recipe is CONSTANT)


@np.errstate(all="ignore")
def uses_the_input(entry: Entry, board: Board, seed: int) -> bool:
    """Return whether a candidate significantly beats the constant, and itself on shifted inputs.

    The first alone proves nothing: the initial state does that on a drifting output.
    """
    training = board.folds[0].training
    if not training[0].inputs:
        return True
    u, y = (np.concatenate(tables) for tables in zip(*((r.u, r.y) for r in training), strict=True))
    u = np.where(np.isnan(u), np.nanmean(u, axis=0), u)

    def errors_when_shifted(shift: int) -> Score:
        errors = []
        for trial, fold in zip(entry.trials, board.folds, strict=False):
            rows = (shift + np.arange(len(record)) for record in fold.held_out)
            wrong = (u.take(own, 0, mode="wrap") for own in rows)
            records = [r.replace(u=own) for r, own in zip(fold.held_out, wrong, strict=True)]
            errors.append(board.scoring.errors(trial.model, records))
        return Score(np.concatenate(errors))

    shifted = list(map(errors_when_shifted, np.random.default_rng(seed).integers(len(u), size=9)))
    own, constant = Score(entry.score().errors), board.entries[CONSTANT.name]
    # Chance agreement lasts only as long as both the output and the error stay correlated.
    output = (y - np.nanmean(y, axis=0)) / board.scoring.spread
    lasting = min(own.lasting, correlation_time(output))
    in_levels = np.median([own.gain_over(other, lasting) for other in shifted])
    if len(constant.trials) >= len(entry.trials):
        mean = Score(constant.score(len(entry.trials)).errors)
        in_levels = min(in_levels, own.gain_over(mean, lasting))
    # Two slow signals often agree by luck, but their increments do not.
    in_increments = np.median([own.increments().gain_over(s.increments(), 1.0) for s in shifted])
    return bool(in_levels > _SUGGESTIVE and in_levels + max(in_increments, 0.0) > _CONVINCING)


def explains_the_step(entry: Entry, board: Board) -> bool:
    """Return whether a candidate fits a step test well, and far better than without the step.

    Held-out stretches cannot show that, since the input stands still in them.
    """
    model, records = entry.trials[0].model, board.folds[0].training
    still = [r.replace(u=np.tile(r.u[complete_rows(r.u)][0], (len(r), 1))) for r in records]
    with_it, without = (size_of(board.scoring.errors(model, each)) for each in (records, still))
    return with_it < _STEP_LIKE * min(1.0, without)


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
