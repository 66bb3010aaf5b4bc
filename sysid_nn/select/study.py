"""What `identify` returns, with its outcome in plain words and as a table."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from sysid_nn.analysis.compare import Comparison
from sysid_nn.base.files import FilePath
from sysid_nn.base.formatting import Printable
from sysid_nn.core.model import Model
from sysid_nn.data.record import Data
from sysid_nn.linear.model import LinearModel
from sysid_nn.select.board import Board
from sysid_nn.select.winners import Winner

# Of the output's spread in estimation.
_STILL = 0.2
_EXACT = 99.9


@dataclass(frozen=True, eq=False, repr=False)
class Study(Printable):
    """The outcome of a search.

    `best`, `linear` (the best linear model, for controller design) and all `models` are fitted on
    all the data. `comparison` holds the fits to report: those of `scored`, fitted to
    `estimation`, on `validation` data that played no part in the choice. `table` lists every
    candidate with its selection score.
    """

    best: Model
    linear: Model
    models: dict[str, Model]
    scored: dict[str, Model]
    comparison: Comparison
    table: pd.DataFrame
    verdict: tuple[str, ...]
    code: str
    estimation: list[Data]
    validation: list[Data]
    horizon: int | None
    warmup: int

    def report(self, path: FilePath) -> None:
        """Write the validation report: one HTML file that works offline."""
        from sysid_nn.report.page import SearchSummary, write_page

        search = SearchSummary(self.verdict, self.models, self.table, self.code)
        write_page(
            path, self.validation, self.scored, self.estimation, self.horizon, self.warmup, search
        )

    def _parts(self) -> list[Any]:
        return [*self.verdict, "", *self.comparison._parts()]


def verdict_of(
    kept: Mapping[str, Winner], comparison: Comparison, board: Board, set_aside: bool
) -> Iterator[str]:
    """Yield the sentences that open a study."""
    best, linear = kept["best"], kept["linear"]
    fits = comparison.fit.mean(axis=1)
    where = "the validation data"
    if set_aside:
        where = "the last fifth of the data, scored before the final refit on all of it"
    if best.recipe.complexity == 0:
        yield (
            "Nothing was found: on held-out data no model explained the output by the input. The "
            "best model is the constant one."
        )
    else:
        yield f"The best model is {best.final.name}."
        fit = fits[best.final.name]
        scored = (
            f"It fits {fit:.1f}% in {board.scoring}" if np.isfinite(fit) else "It has no finite fit"
        )
        yield f"{scored} on {where}; that data played no part in choosing it."
        spread = board.scoring.spread
        if np.mean(np.nanstd(comparison.measured, axis=0) / spread) < _STILL:
            share = np.mean(comparison.rmse.loc[best.final.name] / spread)
            yield (
                "The output hardly moves there, so a percent fit says little. The RMS error is "
                f"{share:.1%} of the output's standard deviation in estimation."
            )
        if not best.recipe.is_nonlinear:
            yield from _why_linear(best, board)
            if best.entry.fit() > _EXACT and _acts_at_once(best.final):
                yield (
                    "The fit is exact, with a direct term. If a controller made the input from the "
                    "output, this is its inverse and not the plant: log again with a test signal."
                )
        else:
            fit = fits[linear.final.name]
            yield f"The best linear model, {linear.final.name}, fits {fit:.1f}%."
    if board.scoring.horizon is not None and best.final.inputs:
        yield (
            "The plant seems to integrate or to be unstable, so a free run says little. Models "
            f"were ranked by {board.scoring}: compare their fits with repeating the last output."
        )
    folds = f"{len(board.folds)} held-out quarter{'s' * (len(board.folds) > 1)}"
    ranked = f"{len(board.entries)} candidates were ranked by {board.scoring}"
    yield f"{ranked} on {folds} of the estimation data."


def _acts_at_once(model: Model) -> bool:
    assert isinstance(model, LinearModel)
    return bool(model.dt and model._realization(model.dt, False).D.any())


def _why_linear(best: Winner, board: Board) -> Iterator[str]:
    nets = [entry for entry in board.entries.values() if entry.recipe.is_nonlinear]
    far_better = [e for e in nets if e.trials and e.score(1).size < 0.5 * best.entry.score(1).size]
    if far_better:
        yield (
            f"It is linear, but the plant may not be: {far_better[0].recipe.name} did far better "
            "on one stretch, and did not hold up elsewhere. Try more effort, or a longer record."
        )
    elif nets:
        yield "It is linear: no nonlinear model that was tried did clearly better."


def candidate_table(
    kept: Mapping[str, Winner], comparison: Comparison, board: Board
) -> pd.DataFrame:
    """Return every candidate: those that went through most folds first, then by selection score."""
    reported = {w.entry: comparison.fit.loc[w.final.name].mean() for w in kept.values()}
    roles = {winner.entry: role for role, winner in reversed(list(kept.items()))}
    rows = {
        name: {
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
    sound = table["folds"].where(table["selection fit"].notna(), 0)
    return table.iloc[np.lexsort((-table["selection fit"], -sound))]
