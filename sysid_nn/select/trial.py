"""Candidates on folds of the data: fitted in parallel, checked on new input, and scored."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from joblib import Parallel, delayed

from sysid_nn.analysis.compare import compare
from sysid_nn.base.arrays import Array, rows_between, spread_out, stretches
from sysid_nn.base.process import no_progress_bars, progress_bar
from sysid_nn.core.model import Model
from sysid_nn.data.record import Data
from sysid_nn.fit.probe import Probe
from sysid_nn.fit.score import Score, held_out, size_of
from sysid_nn.select.candidates import LONG, Recipe

_SET_ASIDE = 0.2
# Candidates are tried on at most this much of a record.
_MOST_SAMPLES = 16_000


class Fold(NamedTuple):
    """Records with some outputs hidden, and the hidden stretches as records of their own."""

    training: list[Data]
    held_out: list[Data]


def set_aside(records: Sequence[Data]) -> tuple[list[Data], list[Data]]:
    """Return all but the last fifth of the samples, and that fifth."""
    lengths = list(map(len, records))

    def between(start: int, stop: int) -> list[Data]:
        pieces = map(Data.__getitem__, records, rows_between(lengths, start, stop))
        return [piece for piece in pieces if len(piece)]

    cut = round((1 - _SET_ASIDE) * sum(lengths))
    return between(0, cut), between(cut, sum(lengths))


def sample_of(records: Sequence[Data]) -> list[Data]:
    """Return the records, or four evenly spread stretches of long ones."""
    lengths = list(map(len, records))
    if sum(lengths) <= _MOST_SAMPLES:
        return list(records)
    spans = spread_out(lengths, 4, _MOST_SAMPLES)
    return [record[rows] for record, own in zip(records, spans, strict=True) for rows in own]


def folds_of(records: Sequence[Data], warmup: int, most: int) -> list[Fold]:
    """Return up to `most` folds, each hiding two eighths of the outputs, far apart.

    The inputs all stay, so a slow plant's state is carried through a hidden stretch in training.
    Each held-out record begins `warmup` samples early where it can, so that all of it is scored.
    """
    total, folds = sum(map(len, records)), []
    # Short stretches would flatter a drifting model, so a short record hides whole quarters.
    for fold in range(1 if total > LONG else most):
        training, pieces = [], []
        masks = held_out([record.y for record in records], fold, 1 + (total >= 16 * warmup))
        for record, (hidden,) in zip(records, map(np.transpose, masks), strict=True):
            if not hidden.all():
                training.append(record.replace(y=np.where(hidden[:, None], np.nan, record.y)))
            held = (record[max(rows.start - warmup, 0) : rows.stop] for rows in stretches(hidden))
            pieces += [piece for piece in held if len(piece) > warmup]
        folds.append(Fold(training, pieces))
    return folds


@dataclass(frozen=True, eq=False)
class Scoring:
    """How data is run: free (`horizon` None) or k steps ahead, after a warm-up.

    Errors are in units of each output's `spread`.
    """

    horizon: int | None
    warmup: int | None
    spread: Array

    def __str__(self) -> str:
        return "free-run simulation" if self.horizon is None else f"{self.horizon}-step prediction"

    def errors(self, model: Model, records: Sequence[Data]) -> Array:
        """Return model minus measurement: NaN where nothing is scored, inf if it diverged."""
        result = compare(records, model, self.horizon, self.warmup)
        (response,) = result.responses.values()
        errors = np.where(np.isnan(response), np.inf, response) - result.measured
        return np.where(result.scored[:, None], errors / self.spread, np.nan)


class Trial(NamedTuple):
    """A fitted candidate: its held-out `errors`, the size of those that it was fitted to, and its
    scaled `response` to the probe. The last two are taken for a net only.
    """

    model: Model
    errors: Array
    misfit: float
    response: Array


def run_trial(recipe: Recipe, fold: Fold, scoring: Scoring, probe: Probe | None) -> Trial | str:
    """Fit a candidate, and score it on what the fold holds out; or return why it is out."""
    nothing: Array = np.zeros((0, len(scoring.spread)))
    misfit, response = np.nan, nothing
    try:
        with no_progress_bars():
            model = recipe.fit(fold.training)
        if recipe.is_nonlinear:
            misfit = _misfit(recipe, model, fold.training, scoring)
        if recipe.complexity == 1 and probe is not None and growth(model, fold.training) > 1:
            return "is unstable"
        if recipe.is_nonlinear and probe is not None:
            if not probe.allows(response := probe.response(model)):
                return "blew up on new input"
            response = response / scoring.spread
        errors = scoring.errors(model, fold.held_out) if fold.held_out else nothing
    except Exception as error:  # One candidate's fault must not end the search.
        return f"failed: {error}"
    if np.isinf(errors).any() or np.isinf(misfit):
        return "diverged"
    return Trial(model, errors, misfit, response)


def growth(linear: Model, records: Sequence[Data]) -> float:
    """Return the logarithm of what a linear model's slowest mode grows by over a record."""
    radius = linear._radius(records[0].dt)
    return float(max(map(len, records)) * np.log(radius + 1e-9))


def _misfit(recipe: Recipe, model: Model, records: Sequence[Data], scoring: Scoring) -> float:
    """Return a net's free-run error on its own data; all are level where that says nothing."""
    if scoring.horizon is not None or model.training is None:
        return 1.0
    if recipe.options.get("integrating"):  # Its training error is that of the increments.
        return size_of(replace(scoring, warmup=None).errors(model, records))
    return float(np.mean(model.training.rmse / scoring.spread))


@dataclass(eq=False)
class Entry:
    """A candidate, its trials on the first folds, and the `failure` that put it out, if any."""

    recipe: Recipe
    trials: list[Trial] = field(default_factory=list)
    failure: str = ""

    @property
    def parameters(self) -> int:
        """The size of its first fit."""
        models = [m for t in self.trials[:1] for m in getattr(t.model, "members", [t.model])]
        return sum(model.training.parameters for model in models if model.training)

    def score(self, n_folds: int | None = None) -> Score:
        """Return its held-out errors on the first folds."""
        return Score(*(trial.errors for trial in self.trials[:n_folds]))

    def fit(self, n_folds: int | None = None) -> float:
        """Return its score as a percent fit."""
        return 100 * (1 - self.score(n_folds).size)


def ranked(entries: Iterable[Entry], n_folds: int) -> list[Entry]:
    """Return those that are sound on this many folds, best first."""
    sound = [entry for entry in entries if len(entry.trials) >= n_folds and not entry.failure]
    return sorted(sound, key=lambda entry: entry.score(n_folds).size)


class Board:
    """Tries candidates on the folds, each only once. A `brief` search prefers threads."""

    def __init__(
        self,
        folds: Sequence[Fold],
        scoring: Scoring,
        probe: Probe | None,
        workers: int,
        brief: bool,
    ) -> None:
        self.folds, self.scoring, self.probe = list(folds), scoring, probe
        self.entries: dict[str, Entry] = {}
        self.progress = progress_bar("searching", "fit", total=0)
        # Starting processes takes as long as the whole of a brief search.
        self._workers, self._prefer = workers, "threads" if brief else None

    def run(self, recipes: Iterable[Recipe], n_folds: int | None = None) -> list[Entry]:
        """Try these on the first folds, where not done before; return the survivors, best first."""
        entries = {r.name: self.entries.setdefault(r.name, Entry(r)) for r in recipes}.values()
        folds = self.folds[:n_folds]
        jobs = [(e, fold) for e in entries if not e.failure for fold in folds[len(e.trials) :]]
        outcomes = self.fit_each([(entry.recipe, fold) for entry, fold in jobs])
        for (entry, _), outcome in zip(jobs, outcomes, strict=True):
            if isinstance(outcome, str):
                entry.failure = entry.failure or outcome
            elif not entry.failure:
                entry.trials.append(outcome)
            if not self.progress.disable and (leaders := ranked(self.entries.values(), 1)):
                best = leaders[0]
                self.progress.set_postfix_str(f"best so far {best.fit(1):.1f}%: {best.recipe.name}")
        return ranked(entries, len(folds))

    def fit_each(self, jobs: Sequence[tuple[Recipe, Fold]]) -> Iterator[Trial | str]:
        """Yield the outcomes of recipes on folds, in order, as the workers finish them."""
        self.progress.total += len(jobs)
        parallel = Parallel(
            self._workers,
            return_as="generator",
            prefer=self._prefer,
            batch_size=1,
            max_nbytes=None,
        )
        calls = [delayed(run_trial)(*job, self.scoring, self.probe) for job in jobs]
        for outcome in parallel(calls) if calls else ():
            self.progress.update()
            yield outcome
