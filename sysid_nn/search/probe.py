"""Plausible inputs that no candidate has seen, and how far the outputs may stray on them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sysid_nn.arrays import Array, complete_rows
from sysid_nn.data.record import Data
from sysid_nn.model import Model
from sysid_nn.nets.stress import spliced_input

_LONGEST = 12_000
# In units of the outputs' expected range.
_BLOWN_UP = 5.0
# Quantiles of the inputs at which they are held, and for how many samples.
_LEVELS, _HELD = (0.7, 0.9, 0.3, 0.1), 300


class Probe(NamedTuple):
    """New `inputs`, and the range from `low` to `high` in which the outputs are expected."""

    inputs: Data
    low: Array
    high: Array

    @classmethod
    def of(cls, records: Sequence[Data], seed: int) -> "Probe":
        """Splice the records' inputs anew, and expect the range that was measured."""
        u = np.concatenate([record.u[complete_rows(record.u)] for record in records])
        y = np.concatenate([record.y for record in records])
        mean, spread, rng = u.mean(axis=0), u.std(axis=0), np.random.default_rng(seed + 1)
        spliced = spliced_input((u - mean) / spread, min(8 * len(u), _LONGEST), rng)
        inputs = records[0].replace(u=spliced * spread + mean, y=None)
        return cls(inputs, np.nanmin(y, axis=0), np.nanmax(y, axis=0))

    def widened_by(self, linear: Model) -> "Probe":
        """Expect a linear model's range too: an integrator rightly leaves the measured one."""
        reached = np.vstack([self.low, self.high, self.response(linear)])
        return Probe(self.inputs, np.nanmin(reached, axis=0), np.nanmax(reached, axis=0))

    def response(self, model: Model) -> Array:
        """Return a model's outputs from rest."""
        return model.respond(self.inputs, None, 0).outputs

    def runs_away(self, model: Model, other: Model) -> bool:
        """Return whether held inputs part a model from a sound one by the outputs' whole range.

        Many a useful net drifts there, so this only chooses between two that are level.
        """
        u = self.inputs.u
        # Whole rows, so that inputs which move together stay together.
        rows = np.argsort(u, axis=0)[(np.array(_LEVELS) * len(u)).astype(int)].T.ravel()
        held = self._replace(inputs=self.inputs.replace(u=np.repeat(u[rows], _HELD, axis=0)))
        own, sound = held.response(model), held.response(other)
        return self.allows(sound) and not (np.abs(own - sound) < self.high - self.low).all()

    def allows(self, response: Array) -> bool:
        """Return whether outputs stay within reason."""
        strayed = np.abs(response - (self.low + self.high) / 2)
        return bool((strayed < _BLOWN_UP * (self.high - self.low)).all())
