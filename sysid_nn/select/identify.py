"""`identify`: from a record to the best model, and the study that tells how it went."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, Literal

import numpy as np
import pandas as pd

from sysid_nn.analysis.compare import Comparison, compare
from sysid_nn.analysis.orders import delayest
from sysid_nn.base.arrays import complete_rows
from sysid_nn.base.files import FilePath
from sysid_nn.base.formatting import Printable, quoted
from sysid_nn.core.model import Model
from sysid_nn.data.diagnosis import controlled_inputs
from sysid_nn.data.experiments import Experiments, Records, aligned, as_records
from sysid_nn.data.faults import copied_columns, copy_sentence
from sysid_nn.data.record import Data
from sysid_nn.errors import DataError, SettingError, one_of, plain_options, whole_number
from sysid_nn.fit.probe import Probe
from sysid_nn.linear.model import LinearModel
from sysid_nn.select.candidates import EFFORTS, LINEAR, NONLINEAR, Plant, effort_for
from sysid_nn.select.selection import Selection, Winner, winners
from sysid_nn.select.trial import Board, Scoring, folds_of, sample_of, set_aside

# Of the output's spread in estimation.
_STILL = 0.2
_EXACT = 99.9
FAMILIES = (*NONLINEAR, "ensemble")
_FEWEST_SAMPLES = 40
# Of an input's variance. The outputs also help to predict a smooth input that is read with noise.
_UNFORESEEN = 0.03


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
        from sysid_nn.report import SearchSummary, write_page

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


@plain_options
def identify(
    data: Records,
    validation: Records | None = None,
    effort: Literal["quick", "normal", "thorough"] = "normal",
    *,
    families: Collection[str] | None = None,
    feedthrough: bool | None = None,
    warmup: int | None = None,
    workers: int | None = None,
    seed: int = 0,
) -> Study:
    """Try linear and nonlinear models, rank them on held-out stretches, and refit the winner.

    `validation` is only ever scored; without it, the last fifth of `data` is set aside for that.
    `families` lists what is tried beside the linear models, which always are: any of "nlarx",
    "nlhw", "nlwh", "nlss" and "ensemble", by default all. With `feedthrough=False` no input acts
    within its own sample, as a feedback loop may need. `warmup` is the number of samples that set
    each initial state: 20, or fewer for a short record. `workers` is joblib's `n_jobs`, by default
    every core. Ctrl-C ends the search with what it has found.

    >>> from sysid_nn import datasets
    >>> study = identify(datasets.mr_damper()[:600], effort="quick", families=["nlarx"], workers=1)
    >>> bool(study.comparison.fit.iloc[0, 0] > 85)
    True
    """
    one_of("effort", effort, EFFORTS)
    one_of("feedthrough", feedthrough, (None, False))
    wanted = _families(families)
    records, notes = prepared(as_records(data))
    work, test = set_aside(records) if validation is None else (records, as_records(validation))
    first, sample = records[0], sample_of(work)
    warmup = _checked_warmup(warmup, sample, test)
    despiked = [record.despike() for record in sample]
    spiky, sample = despiked != sample, despiked
    if spiky:
        notes.append("The outputs have spikes: none is scored, and the refits use the robust loss.")
    reach = effort_for(effort, sum(map(len, sample)))
    folds = folds_of(sample, warmup, reach.folds)
    spread = Experiments.of(sample).signature.y_scale.spread
    scoring = Scoring(None if first.inputs else 1, warmup, spread)
    probe = Probe.of(sample, whole_number("seed", seed)) if first.inputs else None
    board = Board(folds, scoring, probe, _jobs(workers), brief=effort == "quick")
    plant = _plant(work, sample, feedthrough, len(folds) == 1, notes)
    selection = Selection(board, plant, reach, [*LINEAR, *wanted], seed)
    kept = _run(selection, work, records, {"loss": "robust"} if spiky else {}, notes)
    scored = {winner.final.name: winner.scored for winner in kept.values()}
    if spiky:
        test = [record.despike() for record in test]
    comparison = compare(test, scored, board.scoring.horizon, warmup)
    return Study(
        best=kept["best"].final,
        linear=kept["linear"].final,
        models={winner.final.name: winner.final for winner in kept.values()},
        scored=scored,
        comparison=comparison,
        table=candidate_table(kept, comparison, board),
        verdict=(*verdict_of(kept, comparison, board, validation is None), *notes),
        code=(
            "import sysid_nn as sn\n\n"
            f"# data = sn.read(path, inputs={list(first.inputs)}, outputs={list(first.outputs)})\n"
            f"model = {kept['best'].recipe.code('data')}"
        ),
        estimation=work,
        validation=test,
        horizon=board.scoring.horizon,
        warmup=warmup,
    )


def _families(families: Collection[str] | None) -> list[Any]:
    wanted = FAMILIES if families is None else families
    listed = list(wanted) if np.iterable(wanted) and not isinstance(wanted, str) else [wanted]
    for family in listed:
        one_of("A family", family, (*FAMILIES, "linear"))
    return listed


def _checked_warmup(warmup: int | None, sample: list[Data], test: list[Data]) -> int:
    """Return the warm-up, once it is clear that the test records can be scored with it."""
    aligned([sample[0], *test])
    if not all(record.outputs for record in test):
        raise DataError("The validation data has no output to score. Give it a y.")
    shortest = min(max(map(len, test)), max(map(len, sample)) // 4)
    warmup = min(20, shortest // 3) if warmup is None else whole_number("warmup", warmup)
    if warmup >= shortest:
        raise SettingError(
            f"A warm-up of {warmup} leaves nothing to score. Keep it below {shortest}."
        )
    return warmup


def _plant(
    work: list[Data], sample: list[Data], feedthrough: bool | None, is_long: bool, notes: list[str]
) -> Plant:
    """Return what the data says of the plant before any fit; what narrows the search is noted."""
    first, controlled = sample[0], fed_back(sample)
    plant = Plant(
        n_inputs=len(first.inputs),
        n_outputs=len(first.outputs),
        delays=input_delays(sample),
        least_delays=tuple(int(reacts or feedthrough is False) for reacts in controlled),
        in_closed_loop=any(controlled),
        is_long=is_long,
        is_step_test=is_step_test(work),
    )
    if plant.in_closed_loop:
        notes.append(
            f"The outputs act back on {quoted(compress(first.inputs, controlled))}, as in closed "
            "loop. A model that learns the controller can then beat the plant itself, so a direct "
            "term was ruled out there, and the final choice went by the part of each candidate's "
            "errors that their own past does not predict."
        )
    if plant.is_step_test:
        notes.append("The data is a step test, so only process models were tried.")
    return plant


def _run(
    selection: Selection,
    work: list[Data],
    records: list[Data],
    options: dict[str, Any],
    notes: list[str],
) -> dict[str, Winner]:
    """Search, and refit the winners with these options; an interruption of either is noted."""
    with selection.board.progress:
        selection.run()
        if selection.interrupted:
            notes.append("The search was interrupted; this is the best that it had found.")
        try:
            return winners(selection, work, records, options)
        except KeyboardInterrupt:
            notes.append("The refit was interrupted, so each model has seen only one fold's data.")
            return winners(selection, work, records, None)


def _jobs(workers: int | None) -> int:
    """Return joblib's `n_jobs`, in which -1 is every core and -2 all but one."""
    if isinstance(workers, int) and workers < 0:
        return workers
    return -1 if workers is None else whole_number("workers, unless negative,", workers, 1)


def prepared(records: Sequence[Data]) -> tuple[list[Data], list[str]]:
    """Return the records with their channels in one order and no idle input, and notes on that."""
    first, notes = records[0], []
    pairs = aligned(records)
    u = np.concatenate([u for u, _ in pairs])
    if len(u) < _FEWEST_SAMPLES:
        raise DataError(
            f"The data has {len(u)} samples, but a search needs {_FEWEST_SAMPLES}. "
            "Use a longer record, or call an estimator such as arx."
        )
    kept = np.array([len(np.unique(column[~np.isnan(column)])) > 1 for column in u.T], dtype=bool)
    # Unnamed channels match by position, so none of those can be left out.
    if not (kept.any() and first.input_channels.named):
        kept[:] = True
    names = np.array(first.inputs, dtype=object)
    if not kept.all():
        notes.append(f"The input {quoted(names[~kept])} never changes, and was left out.")
    for copy, sources in copied_columns(u).items() if first.input_channels.named else ():
        notes.append(f"The input {copy_sentence(first.inputs, copy, sources)}, and was left out.")
        kept[copy] = False
    channels = {"inputs": names[kept].tolist()} if first.input_channels.named else {}
    channels |= {"outputs": list(first.outputs)} if first.output_channels.named else {}
    alike = [
        r.replace(u=u[:, kept], y=y, **channels) for r, (u, y) in zip(records, pairs, strict=True)
    ]
    Experiments.of(alike)
    return alike, notes


def input_delays(records: Sequence[Data]) -> tuple[int, ...]:
    """Return each input's delay in samples; 1 if the data cannot tell."""
    try:
        return tuple(np.atleast_1d(delayest(records)).tolist()) if records[0].inputs else ()
    except DataError:
        return (1,) * len(records[0].inputs)


def fed_back(records: Sequence[Data]) -> tuple[bool, ...]:
    """Return for each input whether a controller passes the outputs' noise on to it."""
    return tuple(controlled_inputs(Experiments.of(records).segments, _UNFORESEEN).tolist())


def is_step_test(records: Sequence[Data]) -> bool:
    """Return whether the inputs of one or two records switch at most twice, between two levels."""
    for record in records:
        u = record.u[complete_rows(record.u)]
        if not u.size:
            return False
        from_middle = u - (u.min(axis=0) + u.max(axis=0)) / 2
        between = np.abs(from_middle) < 0.3 * np.ptp(u, axis=0)
        switches = np.diff(from_middle > 0, axis=0).sum(axis=0)
        if (between.mean(axis=0) > 0.02).any() or (switches > 2).any():
            return False
    return len(records) <= 2
