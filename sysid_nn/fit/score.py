"""Judging fits: targets that are held out, the errors on them, and one test between two models."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from sysid_nn.base.arrays import Array, Mask
from sysid_nn.data.lagged import whitener
from sysid_nn.metrics import correlation_time

FOLDS = 4
# In each fold of a fit to a time series.
STRETCHES = 3


def held_out(
    targets: Sequence[Array], fold: int, stretches: int | None, folds: int = FOLDS
) -> list[Mask]:
    """Return which rows (N, 1) of each table a fold hides: its share of those that have a target.

    They lie in so many `stretches`, through which a model runs on like any other. With None, they
    are single rows.

    >>> held_out([np.ones((8, 1))], 0, 2)[0].ravel().astype(int)
    array([0, 0, 1, 0, 0, 0, 1, 0])
    """
    rank = np.concatenate([~np.isnan(y).all(axis=1) for y in targets]).cumsum() - 1
    part = rank if stretches is None else np.maximum(rank, 0) * stretches * folds // (rank[-1] + 1)
    # The middle goes first, since the ends of a record are the least like the rest.
    hidden = part % folds == (2, 1, 3, 0)[fold % FOLDS]
    return np.split(hidden[:, None], np.cumsum([len(y) for y in targets])[:-1])


def size_of(errors: Array) -> float:
    """Return the mean over outputs of the RMS error."""
    counts = np.maximum(np.sum(~np.isnan(errors), axis=0), 1)
    return float(np.mean(np.sqrt(np.nansum(errors**2, axis=0) / counts)))


class Score:
    """A model's errors (N, ny), block by block: NaN where none is scored, inf if it diverged."""

    def __init__(self, *blocks: Array) -> None:
        self.blocks = blocks

    @cached_property
    def errors(self) -> Array:
        """All the blocks, end to end."""
        return np.concatenate(self.blocks)

    @cached_property
    def size(self) -> float:
        """The geometric mean of the blocks' RMS errors, above the rounding of a scaled signal.

        Pooled squares would let one block decide: the one that hides what the rest never shows.
        """
        return float(np.exp(np.mean(np.log([size_of(block) + 1e-9 for block in self.blocks]))))

    @cached_property
    def lasting(self) -> float:
        """How many consecutive errors count as one."""
        return correlation_time(self.errors)

    @np.errstate(all="ignore")
    def is_level_with(self, best: Score) -> bool:
        """Return whether the squared errors exceed a `best` one's by one standard error at most."""
        excess = self.errors**2 - best.errors**2
        count = max(np.sum(~np.isnan(excess)), 1)
        error = np.nanstd(excess) / np.nanmean(best.errors**2) * np.sqrt(best.lasting / count)
        return bool(
            self.size**2 <= best.size**2 * (1 + min(error, np.sqrt(2 * best.lasting / count)))
        )

    def whitened(self) -> Score:
        """Return the score of what the errors' own past leaves open."""
        filters = [whitener(column[~np.isnan(column)]) for column in self.errors.T]

        def surprises(errors: Array) -> Array:
            # Just after a gap little can be foreseen. The same samples count for every model.
            scored = ~np.isnan(errors + np.roll(errors, 1, axis=0))
            scored = np.where(scored.any(axis=0), scored, ~np.isnan(errors))
            columns = map(np.convolve, np.nan_to_num(errors).T, filters, strict=True)
            return np.where(scored, np.column_stack([c[: len(errors)] for c in columns]), np.nan)

        return Score(*map(surprises, self.blocks))

    @np.errstate(all="ignore")
    def gain_over(self, other: Score, lasting: float | None = None) -> float:
        """Return how much smaller these errors are, as a chi-squared, on the samples both have.

        The test allows for errors that are `lasting`, by default for as long as these are.
        """
        pairs = list(zip(self.blocks, other.blocks, strict=False))
        own = Score(*(np.where(np.isnan(b), np.nan, a) for a, b in pairs))
        theirs = Score(*(np.where(np.isnan(a), np.nan, b) for a, b in pairs))
        independent = np.sum(~np.isnan(own.errors)) / (lasting or self.lasting)
        return float(2 * independent * np.log(theirs.size / own.size))
