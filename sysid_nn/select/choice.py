"""Whether one candidate's held-out errors are really smaller than another's."""

import numpy as np

from sysid_nn.base.arrays import Array, complete_rows
from sysid_nn.data.lagged import whitener
from sysid_nn.metrics import correlation_time
from sysid_nn.select.board import Board, Entry, geometric_mean
from sysid_nn.select.candidates import CONSTANT
from sysid_nn.select.trial import size_of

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
_SIGNIFICANT, _CONVINCING = 10.0, 40.0
# With so few independent errors a drift may rule them, and their quick part gets this weight.
_FEW, _QUICK = 15, 0.9
# The increments of the output, over those of the errors.
_SHOWS = 1.05


def simplest_level(ranked: list[Entry], in_closed_loop: bool) -> Entry:
    """Return the simplest of the candidates that are level with the best."""
    scores = _past_the_feedback(ranked) if in_closed_loop else _past_the_drift(ranked)
    first = min(scores, key=scores.__getitem__)

    def is_level(entry: Entry) -> bool:
        ratio = scores[entry] / scores[first]
        if first.recipe.is_nonlinear and not entry.recipe.is_nonlinear and ratio < _BY_CHANCE:
            lasting = 1.0 if in_closed_loop else correlation_time(entry.errors)
            return ratio <= _LEVEL or _evidence(ratio, entry, lasting) <= _SIGNIFICANT
        return ratio <= _LEVEL

    level = list(filter(is_level, scores))
    kind = min(entry.recipe.complexity for entry in level)
    level = [entry for entry in level if entry.recipe.complexity == kind]
    least = min(scores[entry] for entry in level)
    bar = least * (_LEVEL_IF_WHITE if in_closed_loop else _LEVEL_IN_KIND)
    close = [entry for entry in level if scores[entry] <= bar]
    return min(close, key=lambda entry: entry.parameters)


def _past_the_feedback(ranked: list[Entry]) -> dict[Entry, float]:
    """Return the scores to choose by in closed loop: the errors that their own past leaves open.

    The input tells of earlier noise, so a wrong model may beat the true plant in free run. Once
    the errors' past is allowed for, that gains nothing.
    """
    n_folds = min(len(entry.trials) for entry in ranked)

    def whitened(errors: Array, filters: list[Array]) -> Array:
        # Just after a gap little can be foreseen. The same samples count for every candidate.
        scored = ~np.isnan(errors + np.roll(errors, 1, axis=0))
        scored = np.where(scored.any(axis=0), scored, ~np.isnan(errors))
        columns = map(np.convolve, np.nan_to_num(errors).T, filters)
        return np.where(scored, np.column_stack([c[: len(errors)] for c in columns]), np.nan)

    def surprises(entry: Entry) -> float:
        errors = [trial.errors for trial in entry.trials[:n_folds]]
        filters = [whitener(column[~np.isnan(column)]) for column in np.concatenate(errors).T]
        return geometric_mean([size_of(whitened(own, filters)) for own in errors])

    return {entry: surprises(entry) + 1e-6 for entry in ranked}


def _past_the_drift(ranked: list[Entry]) -> dict[Entry, float]:
    """Return the scores to choose by: the held-out errors, unless a slow disturbance rules those.

    A candidate that follows the drift by luck then comes first. So those that are not clearly
    worse are judged by their errors' quick part, to which the drift adds little.
    """
    n_folds, first = min(len(entry.trials) for entry in ranked), ranked[0]
    scores = {entry: entry.score(n_folds) + 1e-6 for entry in ranked}
    lasting = correlation_time(first.errors)
    # A net follows a drift more readily than a linear model does.
    few = _FEW * (1 + first.recipe.is_nonlinear)
    if np.sum(~np.isnan(first.errors)) > few * lasting or _is_slow(first, ranked):
        return scores
    carried = (lasting - 1) / (lasting + 1)

    def quick_part(entry: Entry) -> float:
        errors = (trial.errors for trial in entry.trials[:n_folds])
        return geometric_mean([size_of(e[1:] - carried * e[:-1]) for e in errors]) + 1e-6

    return {
        entry: score ** (1 - _QUICK) * quick_part(entry) ** _QUICK
        for entry, score in scores.items()
        if _evidence(score / scores[first], first, lasting) <= 2 * _SIGNIFICANT
    }


def _is_slow(first: Entry, ranked: list[Entry]) -> bool:
    """Return whether the plant hardly shows in the increments, which then tell nothing."""
    own = size_of(np.diff(first.errors, axis=0))
    constants = (entry for entry in ranked if entry.recipe is CONSTANT)
    return any(size_of(np.diff(entry.errors, axis=0)) < _SHOWS * own for entry in constants)


def favourite(ranked: list[Entry], in_closed_loop: bool) -> Entry:
    """Return the simplest of the best, or else an ensemble that far outfits a linear one.

    Where each stretch shows something of its own, no held-out one can reward having learnt it.
    """
    simplest = simplest_level(ranked, in_closed_loop)
    for entry in ranked if not (simplest.recipe.is_nonlinear or in_closed_loop) else ():
        if entry.recipe.estimator == "ensemble" and entry.score() < _FAR * simplest.score():
            misfit = np.mean([trial.misfit for trial in entry.trials])
            return entry if _OUTFITS * misfit < simplest.score() else simplest
    return simplest


def beats(entry: Entry, other: Entry, in_closed_loop: bool) -> bool:
    """Return whether one candidate's error is clearly below another's, and not by chance."""
    if in_closed_loop:
        scores = _past_the_feedback([entry, other])
        return _evidence(scores[other] / scores[entry], other, 1.0) > _SIGNIFICANT
    ratio = other.score() / entry.score()
    return ratio > _FAR and _evidence(ratio, other, correlation_time(other.errors)) > _CONVINCING


def shows_past_the_feedback(ranked: list[Entry]) -> bool:
    """Return whether a candidate leaves far less to surprise than the constant does.

    A controller that rejects disturbances keeps the output stiller than the true plant's errors,
    so a free run cannot show that.
    """
    scores = _past_the_feedback(ranked)
    least, constants = min(scores.values()), (e for e in ranked if e.recipe is CONSTANT)
    return any(_evidence(scores[entry] / least, entry, 1.0) > _CONVINCING for entry in constants)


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

    def errors_when_shifted(shift: int) -> Array:
        errors = []
        for trial, fold in zip(entry.trials, board.folds, strict=False):
            rows = (shift + np.arange(len(record)) for record in fold.held_out)
            wrong = (u.take(own, 0, mode="wrap") for own in rows)
            records = [r.replace(u=own) for r, own in zip(fold.held_out, wrong, strict=True)]
            errors.append(board.scoring.errors(trial.model, records))
        return np.concatenate(errors)

    shifted = list(map(errors_when_shifted, np.random.default_rng(seed).integers(len(u), size=9)))
    usual = np.median(list(map(size_of, shifted)))
    if constant := board.entries[CONSTANT.name].trials[: len(entry.trials)]:
        usual = min(usual, size_of(np.concatenate([trial.errors for trial in constant])))
    # Chance agreement lasts only as long as both the output and the error stay correlated.
    output = (y - np.nanmean(y, axis=0)) / board.scoring.spread
    lasting = min(correlation_time(entry.errors), correlation_time(output))
    in_levels = _evidence((usual + 1e-12) / (size_of(entry.errors) + 1e-12), entry, lasting)
    # Two slow signals often agree by luck, but their increments do not.
    own, *others = (size_of(np.diff(e, axis=0)) + 1e-12 for e in (entry.errors, *shifted))
    in_increments = _evidence(float(np.median(others)) / own, entry, 1.0)
    return in_levels > _SIGNIFICANT and in_levels + max(in_increments, 0.0) > _CONVINCING


def explains_the_step(entry: Entry, board: Board) -> bool:
    """Return whether a candidate fits a step test well, and far better than without the step.

    Held-out stretches cannot show that, since the input stands still in them.
    """
    model, records = entry.trials[0].model, board.folds[0].training
    still = [r.replace(u=np.tile(r.u[complete_rows(r.u)][0], (len(r), 1))) for r in records]
    with_it, without = (size_of(board.scoring.errors(model, each)) for each in (records, still))
    return with_it < _STEP_LIKE * min(1.0, without)


def _evidence(ratio: float, entry: Entry, lasting: float) -> float:
    """Return a ratio of RMS errors as chi-squared, on `entry`'s samples, correlated this long."""
    return float(2 * np.sum(~np.isnan(entry.errors)) / lasting * np.log(ratio))
