"""Cuts the estimation data into what a candidate is fitted to and what it is scored on."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sysid_nn.arrays import rows_between, spread_out, stretches
from sysid_nn.data.record import Data

_SET_ASIDE = 0.2
# Candidates are tried on at most this much of a record, and several folds are for shorter ones.
_MOST_SAMPLES = 16_000
LONG = 8000


class Fold(NamedTuple):
    """Records with some outputs hidden, and the hidden stretches as records of their own."""

    training: list[Data]
    held_out: list[Data]


def set_aside(records: Sequence[Data]) -> tuple[list[Data], list[Data]]:
    """Return all but the last fifth of the samples, and that fifth."""
    lengths = list(map(len, records))

    def between(start: int, stop: int) -> list[Data]:
        pieces = map(Data.__getitem__, records, rows_between(lengths, start, stop))
        return [piece for piece in pieces if len(piece)]

    cut = round((1 - _SET_ASIDE) * sum(lengths))
    return between(0, cut), between(cut, sum(lengths))


def sample_of(records: Sequence[Data]) -> list[Data]:
    """Return the records, or four evenly spread stretches of long ones."""
    lengths = list(map(len, records))
    if sum(lengths) <= _MOST_SAMPLES:
        return list(records)
    spans = spread_out(lengths, 4, _MOST_SAMPLES)
    return [record[rows] for record, own in zip(records, spans, strict=True) for rows in own]


def folds_of(records: Sequence[Data], warmup: int, most: int) -> list[Fold]:
    """Return up to `most` folds, each hiding two eighths of the outputs, far apart.

    The inputs all stay, so a slow plant's state is carried through a hidden stretch in training.
    Each held-out record begins `warmup` samples early where it can, so that all of it is scored.
    """
    lengths, folds = list(map(len, records)), []
    total = sum(lengths)
    # Short stretches would flatter a drifting model, so a short record hides whole quarters.
    n_parts = 8 if total >= 16 * warmup else 4
    parts = np.split(np.arange(total) * n_parts // total, np.cumsum(lengths)[:-1])
    for turn in (2, 1, 3, 0)[: 1 if total > LONG else most]:
        training, held_out = [], []
        for record, part in zip(records, parts, strict=True):
            hidden = part % 4 == turn
            if not hidden.all():
                training.append(record.replace(y=np.where(hidden[:, None], np.nan, record.y)))
            held = (record[max(rows.start - warmup, 0) : rows.stop] for rows in stretches(hidden))
            held_out += [piece for piece in held if len(piece) > warmup]
        folds.append(Fold(training, held_out))
    return folds
