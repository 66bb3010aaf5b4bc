"""Multiple shooting: a way in to records on which a long free run has no useful gradient.

The record is cut into segments, each with a free initial state, so that an error cannot build up
for longer than one segment. The segments then grow until they are the whole record again.
"""

from collections.abc import Sequence

import numpy as np

from sysid_nn.core.dynamics import Run
from sysid_nn.fit.descent import Descent, Prior
from sysid_nn.fit.task import Trainee

_GROWTH = 4
_MOST_SEGMENTS = 100
_ITERATIONS = 18


def segment_lengths(runs: Sequence[Run]) -> list[int]:
    """Return lengths, each a multiple of the one before, that stop short of the longest run."""
    length = max(16, 4 * len(runs[0].state), sum(len(run.u) for run in runs) // _MOST_SEGMENTS)
    longest = max(len(run.u) for run in runs)
    return [size for k in range(8) if 2 * (size := length * _GROWTH**k) <= longest]


def shoot(trainee: Trainee, prior: Prior, penalty: float, budget: int) -> Trainee:
    """Train on growing segments for at most `budget` iterations; return it on the whole runs."""
    lengths = segment_lengths(trainee.runs)
    if not lengths or budget < len(lengths):
        return trainee
    spans = [
        [slice(at, at + lengths[0]) for at in range(0, len(run.u), lengths[0])]
        for run in trainee.runs
    ]
    pieces = trainee.cut(spans).refitted(held=np.ones(len(trainee.graph.parameters), dtype=bool))
    firsts = [(k, rows.start) for k, run_spans in enumerate(spans) for rows in run_spans]
    for following in [*lengths[1:], max(len(run.u) for run in trainee.runs)]:
        descent = Descent(pieces.problem, prior, pieces.x, penalty, "evidence", serial=True)
        descent.advance(min(_ITERATIONS, budget // len(lengths)), 1e-3)
        pieces, penalty = pieces.at(descent.x), descent.penalty
        kept = [
            (k, at, run.state)
            for (k, at), run in zip(firsts, pieces.runs, strict=True)
            if at % following == 0
        ]
        firsts = [(k, at) for k, at, _ in kept]
        runs = [
            Run(trainee.runs[k].u[at:][:following], trainee.runs[k].y[at:][:following], state)
            for k, at, state in kept
        ]
        pieces = Trainee(pieces.graph, runs)
    return pieces
