"""Tries a trained model on inputs that are plausible but new, before it is trusted."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sysid_nn.base.arrays import Array, complete_rows
from sysid_nn.core.graph import Graph
from sysid_nn.core.model import Model
from sysid_nn.core.structure import Run
from sysid_nn.data.record import Data

_LONGEST = 16000
_SPLICES = 200
_LEEWAY = 2.0
_LONGEST_PROBE = 12_000
# In units of the outputs' expected range.
_BLOWN_UP = 5.0
# The mean number of samples between the steps that stand in for an open loop's input.
_HOLD = 6


def spliced_input(u: Array, length: int, rng: np.random.Generator) -> Array:
    """Return stretches of `u` in a new order, joined where they match so as to add no jumps.

    Stretches tend to begin just before a move, so an input that seldom switches does so more often.
    """
    recent = np.hstack([u, np.vstack([u[:1], u[:-1]])])
    moves = np.square(np.diff(u, axis=0, append=u[-1:])).sum(axis=1) + 1e-300
    offers = rng.choice(len(u), size=(_SPLICES, 20), p=0.5 * (moves / moves.sum() + 1 / len(u)))
    sizes = rng.integers(1, max(3, min(len(u) // 6, 2 * length // _SPLICES)), size=_SPLICES)
    pieces, at = [], 0
    for size, offered in zip(sizes, offers, strict=True):
        pieces.append(u[at : at + size])
        mismatch = np.square(recent[offered] - recent[at + len(pieces[-1]) - 1]).sum(axis=1)
        at = (offered[np.argmin(mismatch + 1e-3 * np.arange(20))] + 1) % len(u)
    return np.concatenate(pieces)


class StressTest:
    """Passes a model that strays from its linear start on new inputs about as far as the data did.

    A net that fits the record, but runs away or has a false equilibrium just beside it, fails.
    """

    def __init__(self, linear: Graph, runs: Sequence[Run], rng: np.random.Generator) -> None:
        # End to end: with a free start in each of many short runs, any model would stay close.
        u, targets = np.vstack([run.u for run in runs]), np.vstack([run.y for run in runs])
        gaps = np.abs(linear.trace(linear.parameters, runs[0].state, u).outputs - targets)
        self._typical = _LEEWAY * np.sqrt(np.nanmean(gaps**2, axis=0)) + 1e-6
        self._largest = _LEEWAY * np.nanmax(gaps, axis=0) + 1e-6
        self.u = spliced_input(u, min(16 * len(u), _LONGEST), rng)
        expected = self.response(linear)
        # Where the linear model leaves the measured range, the plant may well saturate.
        clipped = np.clip(expected, np.nanmin(targets, axis=0), np.nanmax(targets, axis=0))
        self._low, self._high = np.minimum(expected, clipped), np.maximum(expected, clipped)

    def passes(self, graph: Graph) -> bool:
        """Return whether a graph stays plausible."""
        response = self.response(graph)
        gaps = np.abs(response - np.clip(response, self._low, self._high))
        typical = np.sqrt(np.mean(gaps**2, axis=0))
        return bool((typical < self._typical).all() and (gaps.max(axis=0) < self._largest).all())

    def is_bounded(self, graph: Graph) -> bool:
        """Return whether a graph at least does not blow up."""
        return within_reason(self.response(graph), self._low.min(axis=0), self._high.max(axis=0))

    def response(self, graph: Graph) -> Array:
        """Return a graph's outputs for the new inputs."""
        return graph.trace(graph.parameters, np.zeros(len(graph.state_lags)), self.u).outputs


class Probe(NamedTuple):
    """New `inputs`, and the range from `low` to `high` in which the outputs are expected."""

    inputs: Data
    low: Array
    high: Array

    @classmethod
    def of(cls, records: Sequence[Data], seed: int, in_loop: bool = False) -> Probe:
        """Splice the records' inputs anew, and expect the range that was measured.

        A controller's inputs are not those of an open loop, so for those it steps between levels.
        """
        u = np.concatenate([record.u[complete_rows(record.u)] for record in records])
        y = np.concatenate([record.y for record in records])
        mean, spread, rng = u.mean(axis=0), u.std(axis=0), np.random.default_rng(seed + 1)
        spliced = spliced_input((u - mean) / spread, min(8 * len(u), _LONGEST_PROBE), rng)
        if in_loop:
            holds = rng.geometric(1 / _HOLD, len(spliced) // _HOLD + 1)
            steps = np.repeat(rng.choice(spliced, len(holds)), holds, axis=0)
            spliced = np.vstack([spliced[: len(spliced) // 5], steps])
        inputs = records[0].replace(u=spliced * spread + mean, y=None)
        return cls(inputs, np.nanmin(y, axis=0), np.nanmax(y, axis=0))

    def widened_by(self, linear: Model) -> Probe:
        """Expect a linear model's range too: an integrator rightly leaves the measured one."""
        reached = np.vstack([self.low, self.high, self.response(linear)])
        return Probe(self.inputs, np.nanmin(reached, axis=0), np.nanmax(reached, axis=0))

    def response(self, model: Model) -> Array:
        """Return a model's outputs from rest."""
        return model.respond(self.inputs, None, 0).outputs

    def allows(self, response: Array) -> bool:
        """Return whether outputs stay within reason."""
        return within_reason(response, self.low, self.high)


def within_reason(response: Array, low: Array, high: Array) -> bool:
    """Return whether outputs stay near a range in which they are expected."""
    return bool((np.abs(response - (low + high) / 2) < _BLOWN_UP * (high - low)).all())
