"""The part of a long record on which a search is done."""

from collections.abc import Sequence

import numpy as np

from sysid_nn.data.experiments import Segment

PART = 4000


def liveliest(segments: Sequence[Segment], size: int = PART) -> Sequence[Segment]:
    """Return about `size` samples: the stretches in which the signals vary most.

    Data of less than twice that size is returned itself.
    """
    if sum(len(segment.y) for segment in segments) < 2 * size:
        return segments
    pieces = [
        Segment(u[first : first + size], y[first : first + size])
        for u, y in segments
        for first in np.linspace(0, max(len(y) - size, 0), min(-(-len(y) // size), 16), dtype=int)
    ]

    def liveliness(piece: Segment) -> float:
        columns = [column[~np.isnan(column)] for column in (*piece.u.T, *piece.y.T)]
        return min(len(column) * column.var() if len(column) else 0.0 for column in columns)

    pieces.sort(key=liveliness, reverse=True)
    return pieces[: 1 + int(np.searchsorted(np.cumsum([len(y) for _, y in pieces]), size))]
