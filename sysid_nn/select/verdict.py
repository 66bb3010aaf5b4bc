"""What a search says of its winner: whether it can be trusted, why not, and what would settle it."""

from collections.abc import Iterator, Mapping
from itertools import compress
from typing import Literal, TypeAlias

import numpy as np
import pandas as pd

from sysid_nn.analysis.compare import Comparison
from sysid_nn.base.arrays import Array, mean_of_known
from sysid_nn.base.formatting import quoted
from sysid_nn.data.experiments import matched
from sysid_nn.data.record import Data
from sysid_nn.fit.score import size_of
from sysid_nn.select.choice import level_with_best
from sysid_nn.select.loss import Loss
from sysid_nn.select.selection import Selection
from sysid_nn.select.winners import Winner

Status: TypeAlias = Literal["good", "doubtful", "failed"]
# Errors as shares of the output's spread: one that is still, one that matters, one that is poor.
_STILL, _MATTERS, _POOR = 0.2, 0.15, 0.3
# The validation error over the held-out one, beyond which something has changed.
_WORSE = 2.0
# Of the validation samples: those that may lie beyond the range that was fitted to.
_OUTSIDE = 0.02
_STRETCHES, _RIVALS = 4, 4


class Verdict:
    """The `status`, `doubts` and opening `sentences` of a study.

    `comparison` holds the fits to the `validation` records, which were `set_aside` from the data
    or else given.
    """

    def __init__(
        self,
        selection: Selection,
        kept: Mapping[str, Winner],
        comparison: Comparison,
        validation: list[Data],
        where: str,
    ) -> None:
        self._selection, self._board, self._plant = selection, selection.board, selection.plant
        self._best, self._linear = kept["best"], kept["linear"]
        self._comparison, self._validation, self._where = comparison, validation, where
        self._name, self._spread = self._best.final.name, self._board.scoring.spread
        self._fit = float(comparison.fit.loc[self._name].mean())
        failures = list(self._failures())
        self.doubts = (*self._loop_doubts(), *(failures or self._doubts()))
        self.status: Status = "failed" if failures else "doubtful" if self.doubts else "good"

    def _errors(self) -> tuple[Array, Array]:
        """Return the scaled validation errors, as they are and less each record's level."""
        result, signature = self._comparison, self._best.final.signature
        order = signature.outputs.positions_in(result.channels, "output")
        errors = (result.responses[self._name] - result.measured)[:, order] / self._spread
        errors[~result.scored] = np.nan
        runs = np.split(errors, np.cumsum([len(record) for record in self._validation])[:-1])
        return errors, np.concatenate([run - mean_of_known(run) for run in runs])

    @property
    def _moves(self) -> float:
        """The spread of the validation outputs, over that in estimation."""
        measured = self._comparison.measured[self._comparison.scored]
        return float(np.mean(np.nanstd(measured, axis=0)) / np.mean(self._spread))

    @property
    def _held_out(self) -> float:
        """The winner's held-out error, less each run's level."""
        return self._best.entry.score(Loss.LEVELLED).size

    def _failures(self) -> Iterator[str]:
        if not self._best.recipe.complexity:
            yield (
                "Nothing was found: on held-out data no model explained the output by the input, "
                "so the best is the constant one. Check the columns, and log larger or longer "
                "moves of the input."
            )
        elif self._name in self._comparison.diverged:
            yield (
                f"The model diverged on {self._where}. Log over the whole range in which it is to "
                "be used, or take the linear model."
            )
        elif size_of(self._errors()[1]) > max(self._moves, _WORSE * self._held_out, _POOR):
            yield (
                f"On {self._where} the model does worse than a constant, though it fitted the "
                "rest. The plant, a sensor or the operating range has changed: log both "
                "conditions, and fit them together or apart."
            )

    def _loop_doubts(self) -> Iterator[str]:
        plant, records = self._plant, self._board.folds[0].records
        remedy = "Log again with steps of several sizes added to the input or the set point"
        if plant.may_be_the_controller:
            yield (
                "The data cannot tell the plant from its controller: the input follows the output "
                "within the sample, so the best fit would be the controller's inverse. "
                f"{remedy}; or, if no controller was acting, pass closed_loop=False."
            )
        elif any(
            len(np.unique(column[~np.isnan(column)])) < 3
            for column in compress(np.vstack([r.u for r in records]).T, plant.controlled)
        ):
            yield (
                "A relay switched the input, so the data says nothing of levels between its two. "
                f"{remedy}."
            )

    def _doubts(self) -> Iterator[str]:
        if self._selection.interrupted:
            yield "The search was interrupted; this is the best that it had found. Let it finish."
        if self._plant.is_step_test and self._moves < _STILL:
            yield (
                "A single step leaves no other to validate on. Log a second one, of another size "
                "or sign."
            )
        if (apart := self._disagreement()) > _MATTERS:
            yield (
                f"Models that fit the held-out data equally well differ by {apart:.0%} of their "
                "response to a new input. Log longer, with steps of several sizes and lengths."
            )
        yield from self._validation_doubts()
        yield from self._range_doubts()

    def _disagreement(self) -> float:
        """Return how far the level candidates are from the winner, as a share of its response."""
        response, selection = self._best.scored.response, self._selection
        level = level_with_best(selection.finalists(), self._board.loss)
        rivals = [entry for entry in level if entry.recipe.complexity][:_RIVALS]
        trials = [trial for entry in {self._best.entry: 0, **dict.fromkeys(rivals)} for trial in entry.trials]
        apart = [size_of(trial.response - response) for trial in trials]
        return float(np.median(apart) / size_of(response)) if response.any() else 0.0

    def _validation_doubts(self) -> Iterator[str]:
        plain, levelled = map(size_of, self._errors())
        loss, is_free = self._board.loss, self._board.scoring.horizon is None
        if levelled > max(_WORSE * self._held_out, _MATTERS):
            yield (
                f"The error on {self._where} is {levelled / self._held_out:.1f} times that on "
                "held-out stretches of the rest. Look at the worst stretch in the report, and log "
                "more of what happens there."
            )
        elif self._plant.n_inputs and self._held_out > _POOR and (loss.is_misfit or loss.laws is None):
            yield (
                f"The error on held-out stretches is {self._held_out:.0%} of the output's spread. "
                "Look for a missing input, or log larger moves, or try more effort."
            )
        elif is_free and plain > (1 - _POOR) * max(self._moves, 2 * _STILL):
            cause = "its level is off" if levelled < _POOR else "a disturbance rules the output"
            yield (
                f"On {self._where} {cause}, so a free run is far off even if the dynamics are "
                "right. Use forecast or tracker, which follow that; or log larger moves."
            )

    def _range_doubts(self) -> Iterator[str]:
        model = self._best.final
        signature = model.signature
        if signature.seen is None or not model.inputs:
            return
        u = np.vstack([matched(r, signature.inputs, signature.outputs, 0)[0] for r in self._validation])
        low, high = signature.seen[:, : len(model.inputs)]
        shares = np.mean(np.abs(u - (low + high) / 2) > 0.55 * (high - low), axis=0)
        if shares.max() > _OUTSIDE:
            yield (
                f"In {shares.max():.0%} of {self._where}, '{model.inputs[shares.argmax()]}' is "
                "beyond the range that the model was fitted to. Fit to a log that reaches that far."
            )

    def sentences(self, on_all: Comparison | None) -> Iterator[str]:
        """Yield the status and the doubts, then the rest. `on_all` also scores the spikes."""
        board, best = self._board, self._best
        yield f"Status: {self.status}."
        yield from self.doubts
        if best.recipe.complexity:
            yield f"The best model is {self._name}."
            yield from self._quoted(on_all)
        if best.recipe.is_nonlinear:
            name = self._linear.final.name
            yield f"The best linear model, {name}, fits {self._comparison.fit.loc[name].mean():.1f}%."
        elif best.recipe.complexity and any(e.recipe.is_nonlinear for e in board.entries.values()):
            yield "It is linear: no nonlinear model that was tried did clearly better."
        yield from self._ranking()

    def _quoted(self, on_all: Comparison | None) -> Iterator[str]:
        if not np.isfinite(self._fit):
            return
        errors = self._errors()[0]
        parts = np.array_split(errors[~np.isnan(errors).all(axis=1)], _STRETCHES)
        sizes = np.array([size_of(part) for part in parts if len(part)])
        low, high = 100 - (100 - self._fit) * sizes[[sizes.argmax(), sizes.argmin()]] / size_of(errors + 1e-300)
        yield (
            f"It fits {self._fit:.1f}% in {self._board.scoring} on {self._where}, and {low:.0f} to "
            f"{high:.0f}% over its quarters; that data played no part in choosing it."
        )
        if on_all is not None:
            fit = on_all.fit.loc[self._name].mean()
            yield f"That leaves out spikes which no model of the input explains; on all samples it fits {fit:.1f}%."
        if 2 * (levelled := size_of(self._errors()[1])) ** 2 < size_of(errors) ** 2:
            fit = 100 - (100 - self._fit) * levelled / size_of(errors)
            yield f"Most of that error is a level, as from a drift; without it the fit is {fit:.1f}%."
        if self._moves < _STILL:
            yield (
                "The output hardly moves there, so a percent fit says little. The RMS error is "
                f"{size_of(errors):.1%} of the output's standard deviation in estimation."
            )

    def _ranking(self) -> Iterator[str]:
        board, plant = self._board, self._plant
        if plant.in_closed_loop:
            names = quoted(compress(self._best.final.inputs, plant.controlled))
            yield f"The outputs act back on {names}, as in closed loop, so a direct term was ruled out there."
        if plant.is_step_test:
            yield "The data is a step test, so only process models were tried."
        if self._selection.cannot_run_free:
            yield (
                "The plant seems to integrate or to be unstable, so a free run says little. Compare "
                "the fits with that of repeating the last output."
            )
        folds = f"{len(board.folds)} held-out quarter{'s' * (len(board.folds) > 1)}"
        past = ", past a model of the disturbance" * (board.loss.laws is not None and not board.loss.is_misfit)
        yield f"{len(board.entries)} candidates were ranked by {board.scoring} on {folds} of the estimation data{past}."


def candidate_table(
    selection: Selection, kept: Mapping[str, Winner], comparison: Comparison
) -> pd.DataFrame:
    """Return every candidate: those that went through most folds first, then by held-out loss."""
    board = selection.board
    reported = {w.entry: comparison.fit.loc[w.final.name].mean() for w in reversed(kept.values())}
    roles = {winner.entry: role for role, winner in reversed(kept.items())}
    rows = {
        name: {
            "loss": np.nan if entry.failure else 100 * board.size(entry),
            "selection fit": np.nan if entry.failure else entry.fit(),
            "folds": len(entry.trials),
            "parameters": entry.parameters,
            "validation fit": reported.get(entry, np.nan),
            "outcome": entry.failure or roles.get(entry, ""),
        }
        for name, entry in board.entries.items()
        if entry.trials or entry.failure
    }
    table = pd.DataFrame.from_dict(rows, orient="index").rename_axis("candidate")
    sound = table["folds"].where(table["loss"].notna(), 0)
    return table.iloc[np.lexsort((table["loss"], -sound))]
