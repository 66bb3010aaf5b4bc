"""`identify`: from a record to the best model, and the study that tells how it went."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd

from sysid_nn.analysis.compare import Comparison, compare
from sysid_nn.base.files import FilePath
from sysid_nn.base.formatting import Printable
from sysid_nn.base.process import no_progress_bars, public
from sysid_nn.core.model import Model
from sysid_nn.data.experiments import Experiments, Records, aligned, as_records
from sysid_nn.data.record import Data
from sysid_nn.errors import DataError, SettingError, one_of, whole_number
from sysid_nn.fit.probe import Probe
from sysid_nn.select.candidates import EFFORTS, LINEAR, NONLINEAR, effort_for
from sysid_nn.select.doubts import Evidence, Status
from sysid_nn.select.selection import Selection
from sysid_nn.select.splits import Fold, folds_of, sample_of, set_aside, usual_warmup
from sysid_nn.select.survey import Suspects, prepared, survey
from sysid_nn.select.trial import Board, Scoring
from sysid_nn.select.verdict import candidate_table, findings
from sysid_nn.select.winners import Stage, Winner, winners

FAMILIES = (*NONLINEAR, "ensemble")
# Values in a record whose linear models take less time than starting processes does.
_BRIEF = 6000


@dataclass(frozen=True, eq=False, repr=False)
class Study(Printable):
    """The outcome of a search. Its `status` is "good" unless there are `doubts`.

    `best`, `single` (the best that is no ensemble), `linear` (the best linear model, for controller
    design) and all `models` are fitted on all the data. `comparison` holds the fits to report:
    those of `scored`, fitted to `estimation`, on `validation` data that played no part in the
    choice. `table` lists every candidate with its selection score.
    """

    status: Status
    doubts: tuple[str, ...]
    best: Model
    single: Model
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

    def report(self, path: FilePath, *, tolerance: Any = None) -> None:
        """Write the validation report: one HTML file that works offline.

        `tolerance` is the RMS error that you can accept: a number, a list, or a dict by output.
        """
        from sysid_nn.report.page import SearchSummary, Subject, write_page

        search = SearchSummary(
            self.status, self.doubts, self.verdict, self.models, self.table, self.code
        )
        subject = Subject(self.validation, self.scored, self.estimation, self.horizon, self.warmup)
        write_page(path, subject, tolerance, search)

    def _parts(self) -> list[Any]:
        return [*self.verdict, "", *self.comparison._parts()]


@public
def identify(
    data: Records,
    validation: Records | None = None,
    effort: Literal["quick", "normal", "thorough"] = "normal",
    *,
    horizon: int | None = None,
    closed_loop: bool | None = None,
    families: Collection[str] | None = None,
    feedthrough: bool | None = None,
    warmup: int | None = None,
    workers: int | None = None,
    seed: int = 0,
) -> Study:
    """Try linear and nonlinear models, rank them on held-out stretches, and refit the winner.

    `validation` is only ever scored; without it, a fifth of `data` is set aside for that. A
    `horizon` asks for the best forecaster of so many samples, in place of the best simulator.
    `closed_loop` says whether a controller made the inputs; by default the data is asked.
    `families` lists what is tried beside the linear models, which always are: any of "nlarx",
    "nlhw", "nlwh", "nlss" and "ensemble", by default all. With `feedthrough=False` no input acts
    within its own sample, as a feedback loop may need. `warmup` is the number of samples that set
    each initial state. `workers` is joblib's `n_jobs`, by default every core. Ctrl-C ends the
    search with what it has found.

    >>> from sysid_nn import datasets
    >>> study = identify(datasets.mr_damper()[:600], effort="quick", families=["nlarx"], workers=1)
    >>> study.status, bool(study.comparison.fit.iloc[0, 0] > 85)
    ('good', True)
    """
    one_of("effort", effort, EFFORTS)
    one_of("feedthrough", feedthrough, (None, False))
    one_of("closed_loop", closed_loop, (None, False, True))
    for name, given, least in (("horizon", horizon, 1), ("warmup", warmup, 0), ("seed", seed, 0)):
        whole_number(name, least if given is None and name != "seed" else given, least)
    wanted, n_jobs = [*LINEAR, *_families(families)], _jobs(workers)
    records, notes = prepared(as_records(data))
    aside = set_aside(records) if validation is None else None
    work = aside.work if aside else records
    test = aside.with_lead(records, 0) if aside else as_records(validation)  # type: ignore[arg-type]
    _check_scorable(work, test, warmup, horizon)

    suspects = Suspects(sample_of(work))
    with no_progress_bars():
        has_spikes = suspects.are_spikes()
    sample = suspects.removed() if has_spikes else suspects.records
    plant = survey(sample, feedthrough, closed_loop)
    reach, first = (
        effort_for(effort, sum(map(len, sample)), plant.n_inputs * plant.n_outputs),
        records[0],
    )
    settling = usual_warmup(sample, max(plant.delays, default=0)) if warmup is None else warmup
    probe = Probe.of(sample, seed, plant.in_closed_loop) if first.inputs else None
    spread = Experiments.of(sample).signature.y_scale.spread
    scoring = Scoring(horizon or (None if first.inputs else 1), spread, probe)
    board = Board(folds_of(sample, settling, reach.folds), scoring, n_jobs)
    board.is_brief = effort == "quick" or sum(r.u.size + r.y.size for r in sample) < _BRIEF
    selection = Selection(board, plant, reach, wanted, seed)

    # Spikes are looked for again in the rest of the data, unless the plant is known to make them.
    may_spike = has_spikes or not suspects.count
    stages = [
        _stage(own, settling, may_spike, has_spikes)
        for own in ([work, records] if aside else [work])
    ]
    kept = _run(selection, stages)
    if stages[-1].options:
        notes.append("The outputs have spikes, so the refits use the robust loss.")

    if warmup is None:
        warmup = usual_warmup(test, max(plant.delays, default=0))
        warmup = max(warmup, aside.lead(records)) if aside else warmup
    test = aside.with_lead(records, warmup) if aside else test
    scored = {winner.final.name: winner.scored.model for winner in kept.values()}
    horizon, odd, on_all = board.scoring.horizon, Suspects(test), None
    if may_spike and odd.count and not odd.explained_by(kept["best"].scored.model):
        test, on_all = odd.removed(), compare(test, scored, horizon, warmup)
    comparison = compare(test, scored, horizon, warmup)
    where = "the validation data" if aside is None else "the stretch that was set aside"
    evidence = Evidence(selection, kept["best"], comparison, test, where)
    status, doubts = evidence.judged()
    return Study(
        status=status,
        doubts=doubts,
        best=kept["best"].final,
        single=kept["single"].final,
        linear=kept["linear"].final,
        models={winner.final.name: winner.final for winner in kept.values()},
        scored=scored,
        comparison=comparison,
        table=candidate_table(selection, kept, comparison),
        verdict=(
            f"Status: {status}.",
            *doubts,
            *findings(evidence, kept["linear"], on_all),
            *notes,
        ),
        code=(
            "import sysid_nn as sn\n\n"
            f"# data = sn.read(path, inputs={list(first.inputs)}, outputs={list(first.outputs)})\n"
            f"model = {kept['best'].recipe.code('data')}"
        ),
        estimation=work,
        validation=test,
        horizon=horizon,
        warmup=warmup,
    )


def _families(families: Collection[str] | None) -> list[Any]:
    wanted = FAMILIES if families is None else families
    listed = (
        list(wanted) if hasattr(wanted, "__iter__") and not isinstance(wanted, str) else [wanted]
    )
    for family in listed:
        one_of("A family", family, (*FAMILIES, "linear"))
    return listed


def _jobs(workers: int | None) -> int:
    """Return joblib's `n_jobs`, in which -1 is every core and -2 all but one."""
    if isinstance(workers, int) and workers < 0:
        return workers
    return -1 if workers is None else whole_number("workers, unless negative,", workers, 1)


def _check_scorable(
    work: list[Data], test: list[Data], warmup: int | None, horizon: int | None
) -> None:
    """Refuse, before any fit, what could not be scored afterwards."""
    aligned([work[0], *test])
    if not all(record.outputs for record in test) or all(np.isnan(r.y).all() for r in test):
        raise DataError("The validation data has no output to score. Give it a y.")
    shortest = min(max(map(len, test)), max(map(len, work)) // 4)
    for name, count in (("warm-up", warmup), ("horizon", horizon)):
        if count and count >= shortest:
            raise SettingError(
                f"A {name} of {count} leaves nothing to score. Keep it below {shortest}."
            )


def _stage(records: list[Data], warmup: int, may_spike: bool, has_spikes: bool) -> Stage:
    """Return the refit on these records: with the robust loss, and scored without any spikes."""
    suspects = Suspects(records)
    if not (has_spikes or (may_spike and suspects.are_spikes())):
        return Stage(Fold.whole(records, warmup), {})
    return Stage(Fold.whole(suspects.removed(), warmup)._replace(given=records), {"loss": "robust"})


def _run(selection: Selection, stages: list[Stage]) -> dict[str, Winner]:
    """Search, and refit the winners; if that is interrupted, they stay as on the first fold."""
    with selection.board.progress:
        selection.run()
        try:
            return winners(selection, stages)
        except KeyboardInterrupt:
            selection.interrupted = True
            return winners(selection, [])
