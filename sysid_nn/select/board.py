"""The scoreboard of a search: runs trials in parallel, and keeps their results."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from joblib import Parallel, delayed

from sysid_nn.base.progress import progress_bar
from sysid_nn.fit.probe import Probe
from sysid_nn.fit.score import Score
from sysid_nn.select.candidates import Recipe
from sysid_nn.select.trial import Fold, Scoring, Trial, run_trial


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
