"""Candidates on folds of the data: fitted in parallel, checked on new input, and run."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from joblib import Parallel, delayed

from sysid_nn.base.arrays import Array, mean_of_known
from sysid_nn.base.process import no_progress_bars, progress_bar
from sysid_nn.core.model import Model
from sysid_nn.data.record import Data
from sysid_nn.fit.probe import Probe
from sysid_nn.fit.score import Score, size_of
from sysid_nn.select.candidates import Recipe
from sysid_nn.select.loss import Loss, Outcome
from sysid_nn.select.splits import Fold

# A plant forgets its state if that shrinks by more than this logarithm over the record.
FORGETS = -8.0


@dataclass(frozen=True, eq=False)
class Scoring:
    """How data is run: free (`horizon` None) or k steps ahead; and the new inputs to `probe` with.

    Errors are in units of each output's `spread`.
    """

    horizon: int | None
    spread: Array
    probe: Probe | None

    def __str__(self) -> str:
        return "free-run simulation" if self.horizon is None else f"{self.horizon}-step prediction"

    def errors(self, model: Model, fold: Fold) -> list[Array]:
        """Return each record's model minus measurement: NaN if not scored, inf if it diverged."""
        errors: list[Array] = []
        shown = fold.training if self.horizon is None else fold.records
        for record, y, scored in zip(shown, fold.targets, fold.scored, strict=True):
            # A predictor is shown the hidden outputs, so its initial state must not be.
            warmup = None if self.horizon is None else int(scored.argmax())
            outputs = model.respond(record, self.horizon, warmup).outputs
            left = np.where(np.isfinite(outputs), outputs - record.y, np.nan)
            level = mean_of_known(left)
            if self.horizon is None and (2 * level**2 > mean_of_known(left**2)).any():
                # The state was bent to make up for this run's zero.
                outputs = model.respond(record.replace(y=record.y + level), None, None).outputs
            errors.append((np.where(np.isnan(outputs), np.inf, outputs) - y) / self.spread)
        return errors


class Trial(NamedTuple):
    """A fitted candidate, its `outcome` on the fold, and its scaled `response` to the probe."""

    model: Model
    outcome: Outcome
    response: Array


@np.errstate(all="ignore")
def run_trial(
    recipe: Recipe, fold: Fold, scoring: Scoring
) -> tuple[Model, list[Array], Array] | str:
    """Return a candidate's model, errors and response to the probe; or why it is out."""
    probe = scoring.probe
    response: Array = np.zeros((0, len(scoring.spread)))
    try:
        with no_progress_bars():
            model = recipe.fit(fold.given or fold.training)
        longest = max(fold.records, key=len)
        if probe is not None:
            if recipe.complexity == 1 and scoring.horizon is None and growth(model, longest) > 1:
                return "is unstable"
            if not probe.allows(response := probe.response(model)) and recipe.is_nonlinear:
                return "blew up on new input"
            response = (response - response.mean(axis=0)) / scoring.spread
        errors = scoring.errors(model, fold)
    except Exception as error:  # One candidate's fault must not end the search.
        return f"failed: {error}"
    pooled = np.concatenate(errors)
    if np.isinf(pooled).any():
        return "diverged"
    # A noise model can take up any offset, and the loss would not show that.
    level = mean_of_known(pooled)
    if recipe.estimator in ("armax", "bj") and size_of(level[None]) > size_of(pooled - level):
        return "is off its level"
    return model, errors, response


def growth(linear: Model, *records: Data) -> float:
    """Return the logarithm of what a linear model's slowest mode grows by over some records."""
    return float(sum(map(len, records)) * np.log(linear._radius(records[0].dt) + 1e-9))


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

    @property
    def lingers(self) -> bool:
        """Whether it is a linear model that a whole run does not make forget its start."""
        models = (t for t in self.trials if self.recipe.complexity == 1)
        return any(growth(t.model, max(t.outcome.fold.records, key=len)) > FORGETS for t in models)

    def score(self, loss: Loss, n_folds: int | None = None) -> Score:
        """Return its held-out losses on the first folds."""
        return Score(*(trial.outcome.under(loss).held for trial in self.trials[:n_folds]))

    def fit(self, n_folds: int | None = None) -> float:
        """Return the percent fit of its plain held-out errors."""
        return 100 * (1 - self.score(Loss.PLAIN, n_folds).size)


class Board:
    """Tries candidates on the folds, each only once, and ranks them by its `loss`.

    While it is `brief` it prefers threads: starting processes takes as long as a brief search.
    """

    def __init__(self, folds: Sequence[Fold], scoring: Scoring, workers: int) -> None:
        self.folds, self.scoring, self._workers = list(folds), scoring, workers
        self.entries: dict[str, Entry] = {}
        self.loss, self.is_brief = Loss(predicts=scoring.horizon is not None), True
        self.progress = progress_bar("searching", "fit", total=0)

    def size(self, entry: Entry, n_folds: int | None = None) -> float:
        """Return a candidate's held-out loss."""
        return entry.score(self.loss, n_folds).size

    def ranked(self, n_folds: int, entries: Iterable[Entry] | None = None) -> list[Entry]:
        """Return those that are sound on this many folds, best first."""
        given = self.entries.values() if entries is None else entries
        sound = [entry for entry in given if len(entry.trials) >= n_folds and not entry.failure]
        return sorted(sound, key=lambda entry: self.size(entry, n_folds))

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
            if not self.progress.disable and (leaders := self.ranked(1)):
                best = leaders[0]
                self.progress.set_postfix_str(f"best so far {best.fit(1):.1f}%: {best.recipe.name}")
        return self.ranked(len(folds), entries)

    def fit_each(self, jobs: Sequence[tuple[Recipe, Fold]]) -> Iterator[Trial | str]:
        """Yield the outcomes of recipes on folds, in order, as the workers finish them."""
        self.progress.total += len(jobs)
        parallel = Parallel(
            self._workers,
            return_as="generator",
            prefer="threads" if self.is_brief else None,
            batch_size=1,
            max_nbytes=None,
        )
        calls = [delayed(run_trial)(*job, self.scoring) for job in jobs]
        for found, (_, fold) in zip(parallel(calls) if calls else (), jobs, strict=True):
            self.progress.update()
            yield (
                found
                if isinstance(found, str)
                else Trial(found[0], Outcome(fold, found[1]), found[2])
            )
