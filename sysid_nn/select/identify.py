"""`identify`: from a record to the best model, with no settings."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from itertools import compress
from typing import Any, Literal

import numpy as np

from sysid_nn.analysis.compare import compare
from sysid_nn.analysis.delays import delayest
from sysid_nn.base.arrays import complete_rows
from sysid_nn.data.channels import quoted
from sysid_nn.data.experiments import Experiments, Records, aligned, as_records
from sysid_nn.data.faults import copied_columns, copy_sentence
from sysid_nn.data.feedback import controlled_inputs
from sysid_nn.data.record import Data
from sysid_nn.errors import DataError, SettingError, one_of, plain_options, whole_number
from sysid_nn.fit.probe import Probe
from sysid_nn.select.board import Board
from sysid_nn.select.candidates import EFFORTS, LINEAR, NONLINEAR, Plant, effort_for
from sysid_nn.select.selection import Selection
from sysid_nn.select.study import Study, candidate_table, verdict_of
from sysid_nn.select.trial import Scoring, folds_of, sample_of, set_aside
from sysid_nn.select.winners import Winner, winners

FAMILIES = (*NONLINEAR, "ensemble")
_FEWEST_SAMPLES = 40
# Of an input's variance. The outputs also help to predict a smooth input that is read with noise.
_UNFORESEEN = 0.03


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
