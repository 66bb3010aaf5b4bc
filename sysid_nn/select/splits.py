"""Which outputs a search hides: a stretch for the fit that it quotes, and folds to rank on."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sysid_nn.base.arrays import Array, Mask, rows_between, spread_out
from sysid_nn.data.experiments import unbroken
from sysid_nn.data.record import Data
from sysid_nn.fit.disturbed import seldom_moved
from sysid_nn.fit.score import held_out

_SET_ASIDE = 0.2
# The least and the most of the inputs' movement that is left for after the cut.
_MOVEMENT = 0.1, 0.35
# Candidates are tried on at most this much of a record.
_MOST_SAMPLES = 16_000
_WARMUP = 20


class Aside(NamedTuple):
    """Records to `work` on, and the `rows` of each whole one that they have no outputs for."""

    work: list[Data]
    rows: list[slice]

    def with_lead(self, records: Sequence[Data], warmup: int) -> list[Data]:
        """Return those stretches, each from `warmup` samples before it if the record has them."""
        own = zip(records, self.rows, strict=True)
        return [r[max(at.start - warmup, 0) : at.stop] for r, at in own if at.stop > at.start]

    def lead(self, records: Sequence[Data]) -> int:
        """Return how long a warm-up fits before a single unbroken stretch, up to its own length."""
        (record, at), *others = (
            (r, at) for r, at in zip(records, self.rows, strict=True) if at.stop > at.start
        )
        around = [
            rows for rows in unbroken(record.u) if rows.start <= at.start and at.stop <= rows.stop
        ]
        return min(at.start - around[0].start, at.stop - at.start) if around and not others else 0


def set_aside(records: Sequence[Data]) -> Aside:
    """Set aside the last fifth; or, if the inputs move far less or more in that, a fair share."""
    lengths = list(map(len, records))
    inputs = [np.diff(r.u, axis=0, prepend=r.u[:1]) for r in records]
    is_measured = np.concatenate([~np.isnan(record.y).all(axis=1) for record in records])
    end = int(np.flatnonzero(is_measured)[-1]) + 1
    moves, size = np.nan_to_num(np.concatenate(inputs))[:end], round(_SET_ASIDE * end)
    start = end - size
    if moves.size and not seldom_moved([moves.cumsum(axis=0)]).all():
        so_far = np.cumsum(np.abs(moves) @ (1 / (np.abs(moves).sum(axis=0) + 1e-300)))
        latest, earliest = np.searchsorted(so_far, so_far[-1] * (1 - np.array(_MOVEMENT)))
        start = int(np.clip(start, earliest, latest))
    rows, work = rows_between(lengths, start, start + size), []
    for record, at in zip(records, rows, strict=True):
        y = record.y.copy()
        y[at] = np.nan
        is_last = at.stop == len(record)
        work.append(record[: at.start] if is_last else record.replace(y=y))
    return Aside([record for record in work if len(record)], rows)


def sample_of(records: Sequence[Data]) -> list[Data]:
    """Return the records, or four evenly spread stretches of long ones."""
    lengths = list(map(len, records))
    if sum(lengths) <= _MOST_SAMPLES:
        return list(records)
    spans = spread_out(lengths, 4, _MOST_SAMPLES)
    return [record[rows] for record, own in zip(records, spans, strict=True) for rows in own]


def usual_warmup(records: Sequence[Data], delay: int = 0) -> int:
    """Return how many samples set a state: enough to see the delay out, if the runs are long."""
    lengths = [rows.stop - rows.start for record in records for rows in unbroken(record.u)]
    typical = np.repeat(lengths, lengths) if lengths else [0]
    return min(max(_WARMUP, delay + _WARMUP // 2), int(np.median(typical)) // 3)


class Fold(NamedTuple):
    """Whole `records`, and for each the rows that are `scored` and that are `hidden` in training.

    Every input stays, so a model runs on through a hidden stretch from all that came before it.
    A robust fit is `given` the records with the spikes that these lack.
    """

    records: list[Data]
    scored: list[Mask]
    hidden: list[Mask]
    given: list[Data] | None = None

    @classmethod
    def whole(cls, records: Sequence[Data], warmup: int) -> Fold:
        """Return the fold that hides nothing. The first outputs of a segment only set its state."""
        scored = [np.zeros(len(record), dtype=bool) for record in records]
        for record, own in zip(records, scored, strict=True):
            for rows in unbroken(record.u):
                own[rows][warmup:] = True
        return cls(list(records), scored, [np.zeros_like(own) for own in scored])

    @property
    def training(self) -> list[Data]:
        """The records without their hidden outputs."""
        pairs = zip(self.records, self.hidden, strict=True)
        return [
            r.replace(y=np.where(at[:, None], np.nan, r.y)) if at.any() else r for r, at in pairs
        ]

    @property
    def targets(self) -> list[Array]:
        """The outputs that are scored."""
        pairs = zip(self.records, self.scored, strict=True)
        return [np.where(at[:, None], record.y, np.nan) for record, at in pairs]


def folds_of(records: Sequence[Data], warmup: int, count: int) -> list[Fold]:
    """Return folds that each hide two eighths of the scored outputs, far apart."""
    whole = Fold.whole(records, warmup)
    masks = (held_out(whole.targets, fold, 2) for fold in range(count))
    return [
        whole._replace(hidden=[at[:, 0] & own for at, own in zip(each, whole.scored, strict=True)])
        for each in masks
    ]
