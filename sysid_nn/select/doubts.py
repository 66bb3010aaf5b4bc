"""Why a search's winner should not be trusted, and what experiment would settle each doubt."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Literal

import numpy as np

from sysid_nn.analysis.compare import Comparison
from sysid_nn.base.arrays import Array, mean_of_known
from sysid_nn.data.record import Data
from sysid_nn.fit.score import size_of
from sysid_nn.select.choice import level_with_best
from sysid_nn.select.loss import Loss
from sysid_nn.select.selection import Selection
from sysid_nn.select.winners import Winner

type Status = Literal["good", "doubtful", "failed"]
# Shares of the output's spread: a movement that is none, an error that matters, one that is poor.
STILL, _MATTERS, _POOR = 0.2, 0.15, 0.3
# The validation error over the held-out one, beyond which something has changed.
_WORSE = 2.0
# Of the validation samples: those that may lie beyond the range that was fitted to.
_OUTSIDE = 0.02
_RIVALS = 4


@dataclass(frozen=True, eq=False)
class Evidence:
    """A search, its winner, and the `comparison` on the `validation` records, called `where`.

    Errors are in units of the outputs' spread in estimation.
    """

    selection: Selection
    best: Winner
    comparison: Comparison
    validation: list[Data]
    where: str

    @cached_property
    def errors(self) -> Array:
        """The winner's validation errors."""
        result, model = self.comparison, self.best.final
        order = model.signature.outputs.positions_in(result.channels, "output")
        errors = (result.responses[model.name] - result.measured)[:, order]
        return np.where(
            result.scored[:, None], errors / self.selection.board.scoring.spread, np.nan
        )

    @cached_property
    def levelled(self) -> float:
        """Their size, less each record's level."""
        runs = np.split(self.errors, np.cumsum(list(map(len, self.validation)))[:-1])
        return size_of(np.concatenate([run - mean_of_known(run) for run in runs]))

    @cached_property
    def held_out(self) -> float:
        """The same on the folds."""
        return self.best.entry.score(Loss.LEVELLED).size

    @cached_property
    def moves(self) -> float:
        """The spread of the validation outputs."""
        measured = self.comparison.measured[self.comparison.scored]
        spread = np.sqrt(mean_of_known((measured - mean_of_known(measured)) ** 2))
        return float(spread.mean() / self.selection.board.scoring.spread.mean())

    def judged(self) -> tuple[Status, tuple[str, ...]]:
        """Return the status and the doubts."""
        failures = list(self._failures())
        doubts = (*self._of_the_loop(), *(failures or self._others()))
        return "failed" if failures else "doubtful" if doubts else "good", doubts

    def _failures(self) -> Iterator[str]:
        if not self.best.recipe.complexity:
            yield (
                "Nothing was found: on held-out data no model did clearly better than the constant "
                "one. Check the columns, and log larger or longer moves of the input."
            )
        elif self.best.final.name in self.comparison.diverged:
            yield (
                f"The model diverged on {self.where}. Log over the whole range in which it is to "
                "be used, or take the linear model."
            )
        elif self.levelled > max(self.moves, _WORSE * self.held_out, _POOR):
            yield (
                f"On {self.where} the model does worse than a constant, though it fitted the "
                "rest. The plant, a sensor or the operating range has changed: log both "
                "conditions, and fit them together or apart."
            )

    def _of_the_loop(self) -> Iterator[str]:
        plant, records = self.selection.plant, self.selection.board.folds[0].records
        controlled = compress(np.vstack([record.u for record in records]).T, plant.controlled)
        remedy = "Log again with steps of several sizes added to the input or the set point"
        if plant.may_be_the_controller:
            yield (
                "The data cannot tell the plant from its controller: the input follows the output "
                "within the sample, so the best fit would be the controller's inverse. "
                f"{remedy}; or, if no controller was acting, pass closed_loop=False."
            )
        elif plant.lacks_a_test_signal:
            yield (
                "The input's only quick moves are the controller's answers to noise, so the data "
                f"says little of how the plant responds to quick inputs. {remedy}."
            )
        elif any(len(np.unique(column[~np.isnan(column)])) < 3 for column in controlled):
            yield (
                "A relay switched the input, so the data says nothing of levels between its two. "
                f"{remedy}."
            )

    def _others(self) -> Iterator[str]:
        if self.selection.interrupted:
            yield "The search was interrupted; this is the best that it had found. Let it finish."
        if self.selection.plant.is_step_test and self.moves < STILL:
            yield "A single step leaves none to validate on. Log another, of another size or sign."
        if (apart := self._disagreement()) > _MATTERS:
            yield (
                f"Models that fit the held-out data equally well differ by {apart:.0%} of their "
                "response to a new input. Log longer, with steps of several sizes and lengths."
            )
        yield from self._of_the_errors()
        yield from self._of_the_range()

    def _disagreement(self) -> float:
        """Return how far the level candidates are from the winner, as a share of its response."""
        response = self.best.response
        level = level_with_best(self.selection.finalists(), self.selection.board.loss)
        rivals = [entry for entry in level if entry.recipe.complexity][:_RIVALS]
        trials = (t for entry in dict.fromkeys([self.best.entry, *rivals]) for t in entry.trials)
        apart = np.median([size_of(trial.response - response) for trial in trials])
        return float(apart / size_of(response)) if response.any() else 0.0

    def _of_the_errors(self) -> Iterator[str]:
        board, is_simulated = self.selection.board, self.selection.board.scoring.horizon is None
        if self.levelled > max(_WORSE * self.held_out, _MATTERS):
            yield (
                f"The error on {self.where} is {self.levelled / self.held_out:.1f} times that on "
                "held-out stretches of the rest. Look at the worst stretch in the report, and log "
                "more of what happens there."
            )
        elif self.held_out > _POOR and self.best.final.inputs and not board.loss.is_disturbed:
            yield (
                f"The error on held-out stretches is {self.held_out:.0%} of the output's spread. "
                "Look for a missing input, or log larger moves, or try more effort."
            )
        elif is_simulated and size_of(self.errors) > (1 - _POOR) * max(self.moves, 2 * STILL):
            cause = (
                "its level is off" if self.levelled < _POOR else "a disturbance rules the output"
            )
            yield (
                f"On {self.where} {cause}, so a free run is far off even if the dynamics are "
                "right. Use forecast or tracker, which follow that; or log larger moves."
            )

    def _of_the_range(self) -> Iterator[str]:
        signature = self.best.final.signature
        if signature.seen is None or not (names := signature.inputs.names):
            return
        u = np.vstack([signature.physical(record)[0] for record in self.validation])
        low, high = signature.seen[:, : len(names)]
        shares = np.mean(np.abs(u - (low + high) / 2) > 0.55 * (high - low), axis=0)
        if shares.max() > _OUTSIDE:
            yield (
                f"In {shares.max():.0%} of {self.where}, '{names[shares.argmax()]}' is beyond the "
                "range that the model was fitted to. Fit to a log that reaches that far."
            )
