"""The one loss that ranks all candidates: their free-run errors, weighed as this record asks.

Under a drift, the candidate that follows it by luck has the least error; in a closed loop, one that
has learnt the controller does. Past the disturbance's inverse neither gains anything. But that also
hides slow misfit, so where the errors follow the input, the plain ones count as much.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np

from sysid_nn.base.arrays import Array, Mask, bridged, mean_of_known, stretches
from sysid_nn.data.experiments import Scale
from sysid_nn.fit.disturbed import (
    disturbance_of,
    is_lasting,
    is_told_by_inputs,
    whitened,
)
from sysid_nn.fit.score import Score, size_of
from sysid_nn.select.splits import Fold

_NEAR = 1.02


@dataclass(frozen=True, eq=False)
class Loss:
    """Without `laws` it is the plain error. With them it is the innovation under that disturbance.

    If the leader's error `is_misfit`, both stand side by side, brought to one `scale`. The plain
    one is then less each run's level, or each stretch's if the plant `integrates`. Errors of
    what `predicts` from measured outputs are always plain.
    """

    laws: Array | None = None
    scale: Array | float = 1.0
    is_misfit: bool = False
    integrates: bool = False
    predicts: bool = False
    PLAIN: ClassVar[Loss]
    LEVELLED: ClassVar[Loss]

    def __call__(self, errors: Array, hidden: Mask) -> Array:
        """Return the losses of one run."""
        if self.laws is None:
            return self.levelled(errors, hidden) if self.is_misfit else errors
        surprises = self.scale * whitened(errors, self.laws)
        return (
            np.hstack([self.levelled(errors, hidden), surprises]) if self.is_misfit else surprises
        )

    @property
    def is_disturbed(self) -> bool:
        """Whether the errors are a disturbance, and nothing else."""
        return self.laws is not None and not self.is_misfit

    def levelled(self, errors: Array, hidden: Mask) -> Array:
        """Return one run's errors less their level."""
        level = np.tile(mean_of_known(errors[~hidden]), (len(errors), 1))
        for rows in [*stretches(hidden), *stretches(~hidden)] if self.integrates else ():
            level[rows] = mean_of_known(errors[rows])
        return errors - level


Loss.PLAIN, Loss.LEVELLED = Loss(), Loss(is_misfit=True)


class Losses(NamedTuple):
    """Those on the `held` rows, and the size of those on the rows that were `kept` in training."""

    held: Array
    kept: float


@dataclass(eq=False)
class Outcome:
    """A model's scaled errors on each record of a fold."""

    fold: Fold
    errors: list[Array]
    _losses: dict[Loss, Losses] = field(default_factory=dict)

    def under(self, loss: Loss) -> Losses:
        """Return its losses."""
        if loss not in self._losses:
            losses = np.concatenate(list(map(loss, self.errors, self.fold.hidden, strict=True)))
            hidden = np.concatenate(self.fold.hidden)
            self._losses[loss] = Losses(losses[hidden], size_of(losses[~hidden]))
        return self._losses[loss]

    @property
    def levelled(self) -> Array:
        """The errors less each run's level, end to end."""
        return np.concatenate([own - mean_of_known(own) for own in self.errors])

    @cached_property
    def surprises(self) -> Array:
        """What their own past leaves open of those."""
        return Score(self.levelled).whitened().errors

    @property
    def surprise(self) -> float:
        """The size of that."""
        return size_of(self.surprises)

    @property
    def is_lasting(self) -> bool:
        """Whether the errors are neither rounding nor white noise."""
        return is_lasting(Score(*self.errors))

    def follows_the_input(self, laws: Array, spread: Array) -> bool:
        """Return whether the innovations under these laws are misfit."""
        records, runs = self.fold.records, []
        u_scale, y_scale = Scale.of([r.u for r in records]), Scale.of([r.y for r in records])
        for record, errors in zip(records, self.errors, strict=True):
            modelled = bridged(y_scale.apply(record.y + errors * spread))
            runs.append((u_scale.apply(bridged(record.u)), modelled, whitened(errors, laws)))
        return is_told_by_inputs(runs)


def loss_for(outcomes: Sequence[Outcome], spread: Array, in_loop: bool, integrates: bool) -> Loss:
    """Return the loss that suits the first of these to leave about the least surprise."""
    least = min(own.surprise for own in outcomes)
    leader = next(own for own in outcomes if own.surprise <= _NEAR * least)
    if not leader.is_lasting:
        return Loss.PLAIN
    laws = disturbance_of(leader.errors).laws
    if in_loop or not leader.follows_the_input(laws, spread):
        return Loss(laws, leader.surprise)
    levelled = map(
        Loss(integrates=integrates).levelled, leader.errors, leader.fold.hidden, strict=True
    )
    return Loss(laws, np.sqrt(mean_of_known(np.concatenate(list(levelled)) ** 2)), True, integrates)
