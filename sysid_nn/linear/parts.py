"""Searching on part of a long record, so that only the last steps pay for all of it."""

from collections.abc import Callable, Sequence

import numpy as np

from sysid_nn.arrays import Array
from sysid_nn.data.experiments import Segment
from sysid_nn.engine.error import OutputError
from sysid_nn.optimize.minimize import Solution

PART = 4000
# A part represents the record if its model does about as well on the whole.
REPRESENTATIVE = 1.3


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


def starts_from_part(
    segments: Sequence[Segment],
    pose: Callable[[Sequence[Segment]], OutputError],
    starts: Callable[[Sequence[Segment]], list[Array]],
    solve: Callable[[OutputError, list[Array]], Solution],
) -> list[Array]:
    """Return starting parameters: for a long record, the optimum of a part that represents it."""
    size, found = PART, []
    while (part := liveliest(segments, size)) is not segments:
        problem, whole = pose(part), pose(segments)
        solution = solve(problem, starts(part))
        found = [problem.parameters(solution.x)]
        squares = np.square(whole.errors(whole.unknowns(found[0])))
        # The first samples are left out, since the whole record's state is not fitted yet.
        squares[np.isnan(whole.targets)] = squares[: size // 4] = 0.0
        expected = 2 * solution.cost / max(problem.n_counted, 1)
        if squares.sum() / whole.n_counted < REPRESENTATIVE * expected + 1e-12:
            return found
        if (size := 8 * size) > 8 * PART:
            return found + starts(liveliest(segments, size))
    return found + starts(segments)
