"""What a study says of its winner, and its table of candidates."""

from collections.abc import Iterator
from itertools import compress

import numpy as np
import pandas as pd

from sysid_nn.analysis.compare import Comparison
from sysid_nn.base.formatting import quoted
from sysid_nn.fit.score import size_of
from sysid_nn.select.doubts import STILL, Evidence
from sysid_nn.select.selection import Selection
from sysid_nn.select.winners import Winner


def findings(evidence: Evidence, linear: Winner, on_all: Comparison | None) -> Iterator[str]:
    """Yield the sentences that follow the status and the doubts. `on_all` scores spikes too."""
    best, entries = evidence.best, evidence.selection.board.entries.values()
    if best.recipe.complexity:
        yield f"The best model is {best.final.name}."
        yield from _quoted_fit(evidence, on_all)
    if best.recipe.is_nonlinear:
        fit = _fit(evidence.comparison, linear)
        yield f"The best linear model, {linear.final.name}, fits {fit:.1f}%."
    elif best.recipe.complexity and any(entry.recipe.is_nonlinear for entry in entries):
        yield "It is linear: no nonlinear model that was tried did clearly better."
    yield from _ranking(evidence.selection, best.final.inputs)


def _fit(comparison: Comparison, winner: Winner) -> float:
    return float(np.mean(comparison.fit.loc[winner.final.name].to_numpy()))


def _quoted_fit(evidence: Evidence, on_all: Comparison | None) -> Iterator[str]:
    errors, fit = evidence.errors, _fit(evidence.comparison, evidence.best)
    if not np.isfinite(fit):
        return
    whole, parts = size_of(errors), np.array_split(errors[~np.isnan(errors).all(axis=1)], 4)
    sizes = [size_of(part) for part in parts if len(part)]
    low, high, levelled = (
        100 - (100 - fit) * size / (whole or 1)
        for size in (max(sizes), min(sizes), evidence.levelled)
    )
    yield (
        f"It fits {fit:.1f}% in {evidence.selection.board.scoring} on {evidence.where}, and "
        f"{low:.0f} to {high:.0f}% over its quarters; that data played no part in choosing it."
    )
    if on_all is not None:
        yield (
            "That leaves out spikes which no model of the input explains; on all samples it fits "
            f"{_fit(on_all, evidence.best):.1f}%."
        )
    if 2 * evidence.levelled**2 < whole**2:
        yield f"Most of the error is a level, as from drift; without that it fits {levelled:.1f}%."
    if evidence.moves < STILL:
        yield (
            "The output hardly moves there, so a percent fit says little. The RMS error is "
            f"{whole:.1%} of the output's standard deviation in estimation."
        )


def _ranking(selection: Selection, inputs: tuple[str, ...]) -> Iterator[str]:
    board, plant = selection.board, selection.plant
    if plant.in_closed_loop:
        names = quoted(compress(inputs, plant.controlled))
        yield f"The outputs act back on {names}, as in closed loop, so that got no direct term."
    if plant.is_step_test:
        yield "The data is a step test, so only process models were tried."
    if selection.cannot_run_free:
        yield (
            "The plant seems to integrate or to be unstable, so a free run says little. Compare "
            "the fits with that of repeating the last output."
        )
    past = ", past a model of the disturbance" * board.loss.is_disturbed
    yield f"{len(board.entries)} candidates were ranked by {board.scoring} on held-out data{past}."


def candidate_table(
    selection: Selection, kept: dict[str, Winner], comparison: Comparison
) -> pd.DataFrame:
    """Return every candidate: those that went through most folds first, then by held-out loss."""
    board = selection.board
    reported = {w.entry: _fit(comparison, w) for w in reversed(kept.values())}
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
