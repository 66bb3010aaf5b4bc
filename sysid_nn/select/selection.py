"""The search itself: rounds of candidates with the weak ones dropped early, then the refits."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from sysid_nn.core.model import Model
from sysid_nn.data.record import Data
from sysid_nn.errors import DataError
from sysid_nn.linear.arx import arx
from sysid_nn.linear.statespace import StateSpaceModel
from sysid_nn.nonlinear.ensemble import Ensemble
from sysid_nn.select.candidates import (
    CONSTANT,
    Effort,
    Plant,
    Recipe,
    affordable,
    linear_candidates,
    neighbours,
    nonlinear_candidates,
)
from sysid_nn.select.choice import (
    Committee,
    agree,
    beats,
    explains_the_step,
    favourite,
    is_typical,
    mean_of,
    shows_past_the_feedback,
    simplest_level,
    uses_the_input,
)
from sysid_nn.select.trial import Board, Entry, Fold, Trial, growth, ranked

_HORIZON = 10
# A plant forgets its state if that shrinks by more than this logarithm over the record.
_FORGETS = -8.0
# A first look at a net: one short descent under the evidence's penalty.
_GLANCE = {"penalty": "evidence", "max_iterations": 40}
# The ratio of held-out errors beyond which a net is of no use to the ensemble.
_HOPELESS = 2.0
_KIN = 1.06
_SEEDS_APART = 1000


class Selection:
    """Fills a board with trials. It can be stopped at any point, and still name a winner."""

    def __init__(
        self,
        board: Board,
        plant: Plant,
        effort: Effort,
        families: Collection[str],
        seed: int,
    ) -> None:
        self.board, self.plant, self.effort = board, plant, effort
        self._families, self.seed = families, seed
        self.committee: Committee | None = None
        self.interrupted = False

    def run(self) -> None:
        """Try the linear models, then the nonlinear ones, then an ensemble; or until Ctrl-C."""
        try:
            self._run_rounds()
        except KeyboardInterrupt:
            self.interrupted = True
            if not any(entry.recipe.complexity for entry in self.finalists()):
                raise

    def finalists(self) -> list[Entry]:
        """Return the candidates that went through every fold, or as far as the leader got."""
        entries, most = self.board.entries.values(), len(self.board.folds)
        if self.interrupted and (leaders := ranked(entries, 1)):
            most = len(leaders[0].trials)
        for n_folds in range(most, 0, -1):
            if any(entry.recipe.complexity for entry in ranked(entries, n_folds)):
                break
        return ranked(entries, n_folds)

    def _run_rounds(self) -> None:
        board = self.board
        linear = self._run_linear()
        if self.plant.is_step_test:
            return
        grows = self._growth() if board.scoring.horizon is None else -np.inf
        integrating = grows > _FORGETS
        if grows > -_FORGETS or (integrating and linear[0].fit() <= 50):
            board.scoring, board.probe = replace(board.scoring, horizon=_HORIZON), None
            board.entries.clear()
            linear = self._run_linear()
        elif integrating and board.probe:
            board.probe = board.probe.widened_by(linear[0].trials[0].model)
        # Nothing can improve on an exact fit.
        if linear[0].fit() > 99.999:
            return
        nets, unlucky = self._run_nonlinear(linear, integrating)
        # Ample data leaves nets little to differ in, unless an integrator adds it up.
        may_differ = not self.plant.is_long or integrating or self.effort.level > 1
        if "ensemble" in self._families and nets and may_differ:
            self._add_ensemble(nets, unlucky, linear[0], integrating)

    def _allowed(self, recipes: Iterable[Recipe]) -> list[Recipe]:
        chosen = affordable([r for r in recipes if r.estimator in self._families], self.plant)
        return [r.reseeded(self.seed) for r in chosen]

    def _run_linear(self) -> list[Entry]:
        """Return the sound linear models, best first; the constant if there are none."""
        recipes = self._allowed(linear_candidates(self.plant, self.effort))
        entries = self.board.run([CONSTANT, *recipes])
        if not entries:
            reason = self.board.entries[CONSTANT.name].failure.removeprefix("failed: ")
            raise DataError(f"No model could be scored on held-out data. {reason}")
        return [entry for entry in entries if entry.recipe is not CONSTANT] or entries

    def _growth(self) -> float:
        """Return an ARX model's `growth`."""
        training = self.board.folds[0].training
        try:
            return growth(arx(training, 4, 4, self.plant.nk(1)), training)
        except DataError:
            return -np.inf

    def _run_nonlinear(
        self, linear: list[Entry], integrating: bool
    ) -> tuple[list[Entry], list[Recipe]]:
        """Return the sound nets, best first, and the general ones that blew up at a glance."""
        board, plant, effort = self.board, self.plant, self.effort
        free_run = board.scoring.horizon is None
        recipes = nonlinear_candidates(
            plant, _order_of(linear, plant.in_closed_loop), effort, integrating, free_run
        )
        glances = [recipe.with_options(**_GLANCE) for recipe in self._allowed(recipes)]
        first = board.run(glances, 1)
        if first and first[0].score(1).size < linear[0].score(1).size:
            near = [
                r
                for entry in _promising(first, effort.refinements)
                for r in neighbours(entry.recipe)
            ]
            first = board.run(glances + affordable(near, plant), 1)
        finalists = [entry.recipe for entry in _promising(first, effort.finalists)]
        # One fold of a short record is unreliable, so the two general families always go through.
        families = () if plant.is_long else ("nlarx", "nlss")
        general = [r for name in families for r in [g for g in glances if g.estimator == name][:1]]
        glanced = board.run(finalists + general)
        trained = [entry.recipe for entry in _promising(glanced, effort.trained)] or glances[
            : effort.trained > 0
        ]
        if glanced and glanced[0].score().size > linear[0].score().size:
            trained = trained[:1]
        # Full training, with its safeguards, may well succeed where a glance blew up.
        blown = [r for r in general if effort.trained and board.entries[r.name].failure]
        nets = board.run([*finalists, *general, *map(self._in_full, trained + blown)])
        return nets, [*blown, *map(self._in_full, blown)]

    def _in_full(self, glance: Recipe) -> Recipe:
        """Return the recipe for full training. On a short record the search is its committee."""
        options = {k: v for k, v in glance.options.items() if k not in _GLANCE}
        short = {} if self.plant.is_long else {"penalty": "holdout", "max_iterations": 150}
        return replace(glance, options=options | short)

    def _add_ensemble(
        self, nets: list[Entry], unlucky: list[Recipe], linear: Entry, integrating: bool
    ) -> None:
        """Score the mean of the best nets; each fold's committee picks its own members.

        The `unlucky` get another try when it is refitted, since blowing up hangs on the seed.
        """
        best = nets[0].score().size
        pool = _promising(
            [n for n in nets if n.score().size <= _HOPELESS * best], self.effort.members
        )
        if len(pool) + len(unlucky) < 2:
            return
        # An integrator's error grows with the run, so short held-out stretches set no bar for it.
        bars = (1.0, np.inf) if integrating else (linear.score().size, best)
        self.committee = committee = Committee(*bars)
        by_fold = zip(*(net.trials for net in pool), strict=True)
        trials = [mean_of([own[k] for k in committee.members(own)]) for own in by_fold]
        members = {r.name: r for r in [*(net.recipe for net in pool), *unlucky]}
        recipe = Recipe("ensemble", tuple(members.values()))
        self.board.entries[recipe.name] = Entry(recipe, trials)


def _promising(nets: list[Entry], count: int) -> list[Entry]:
    """Return the best nets by a blend of held-out and training error, as in Efron's .632 rule.

    What one stretch alone shows counts against a flexible net, until that is refitted on it all.
    Nets of one family share their faults, so each is handicapped by those of its own ahead of it.
    """
    n_folds = min((len(net.trials) for net in nets), default=0)

    def blend(net: Entry) -> float:
        misfit = np.mean([trial.misfit for trial in net.trials[:n_folds]])
        return float(net.score(n_folds).size ** 0.632 * misfit**0.368)

    nets = sorted(nets, key=blend)
    families = [net.recipe.estimator for net in nets]
    handicapped = [
        blend(net) * _KIN ** families[:k].count(families[k]) for k, net in enumerate(nets)
    ]
    return [nets[k] for k in np.argsort(handicapped, kind="stable")[:count]]


def _order_of(linear: list[Entry], in_closed_loop: bool) -> int:
    with_order = [entry for entry in linear if entry.recipe.orders]
    if not with_order:
        return 2
    best = simplest_level(with_order, in_closed_loop).recipe
    return int(best.orders[{"oe": 1, "bj": 3}.get(best.estimator, 0)])


class Winner(NamedTuple):
    """A candidate as `scored` on unseen data, and as `final`, fitted on everything by `recipe`."""

    entry: Entry
    recipe: Recipe
    scored: Model
    final: Model


def winners(
    selection: Selection, work: list[Data], everything: list[Data], options: dict[str, Any] | None
) -> dict[str, Winner]:
    """Return the "best" model, the best "linear" one and the "impulse" response, if any.

    Each is refitted with these further `options`; with None, it stays as on the first fold.
    """
    board, ranked = selection.board, selection.finalists()
    datasets = [work] if work is everything else [work, everything]
    refits = _Refits(selection, datasets, options or {})
    choose = refits.unrefitted if options is None else refits.first_sound
    found = bool(ranked) and (
        uses_the_input(ranked[0], board, selection.seed)
        or (selection.plant.in_closed_loop and shows_past_the_feedback(ranked))
        or (selection.plant.is_step_test and explains_the_step(ranked[0], board))
    )
    best = choose(ranked if found else [])
    linear, impulse = (
        choose([entry for entry in ranked if entry.recipe.complexity == kind]) for kind in (1, 2)
    )
    constant = board.entries.get(CONSTANT.name, Entry(CONSTANT))
    nothing = Winner(constant, CONSTANT, CONSTANT.fit(work), CONSTANT.fit(everything))
    kept = {"best": best or nothing, "linear": linear or impulse or nothing}
    return kept | ({"impulse": impulse} if impulse else {})


class _Refit(NamedTuple):
    recipe: Recipe
    trial: Trial


class _Refits:
    """Fits candidates on each data set, once. Only the first set has a say in who wins."""

    def __init__(
        self, selection: Selection, datasets: Sequence[list[Data]], options: dict[str, Any]
    ) -> None:
        self._board, self._committee = selection.board, selection.committee
        self._datasets, self._options, self._rounds = datasets, options, selection.effort.rounds
        self._in_closed_loop = selection.plant.in_closed_loop
        self._done: dict[tuple[str, int], Trial | str] = {}

    def unrefitted(self, ranked: list[Entry]) -> Winner | None:
        """Return the simplest of the best as it was on the first fold."""
        if not ranked:
            return None
        entry = favourite(ranked, self._in_closed_loop)
        return Winner(entry, entry.recipe, entry.trials[0].model, entry.trials[0].model)

    def first_sound(self, ranked: list[Entry]) -> Winner | None:
        """Return the simplest of the best; one that cannot be refitted gives way to the next."""
        while ranked:
            entry = self._safer(favourite(ranked, self._in_closed_loop), ranked)
            scored = self._refit(entry.recipe, 0)
            last = len(self._datasets) - 1
            if scored and (
                final := self._refit(_as_chosen(entry, scored) if last else entry.recipe, last)
            ):
                return Winner(entry, final.recipe, scored.trial.model, final.trial.model)
            ranked = [other for other in ranked if other is not entry]
        return None

    def _safer(self, entry: Entry, ranked: list[Entry]) -> Entry:
        """Return the ensemble in place of a net whose refit fails, or strays from it."""
        mean = next((other for other in ranked if other.recipe.estimator == "ensemble"), entry)
        if mean is entry or not entry.recipe.is_nonlinear:
            return entry
        if beats(entry, mean, self._in_closed_loop) and self._refit(entry.recipe, 0):
            return entry
        together, alone = self._refit(mean.recipe, 0), self._refit(entry.recipe, 0)
        if not (together and alone):
            return mean if together else entry
        probe, models = self._board.probe, (alone.trial.model, together.trial.model)
        strays = not is_typical(alone.trial, together.trial) or (probe and probe.runs_away(*models))
        return mean if strays else entry

    def _refit(self, recipe: Recipe, dataset: int) -> _Refit | None:
        if recipe.estimator != "ensemble" or self._committee is None:
            return next(iter(self._sound([recipe], dataset)), None)
        pool: list[_Refit] = []
        members: list[_Refit] = []
        for turn in range(1 + self._rounds):
            pool += self._sound([r.reseeded(_SEEDS_APART * turn) for r in recipe.orders], dataset)
            members = [pool[k] for k in self._committee.members([fit.trial for fit in pool])]
            if members and agree([fit.trial for fit in members]):
                break
        if len(members) < 2:
            return next(iter(members), None)
        mean = mean_of([fit.trial for fit in members])
        assert isinstance(mean.model, Ensemble)
        calls = tuple(fit.recipe for fit in members)
        return _Refit(Recipe("ensemble", calls, {"trim": mean.model.trim}), mean)

    def _sound(self, recipes: Sequence[Recipe], dataset: int) -> list[_Refit]:
        recipes = [recipe.with_options(**self._options) for recipe in recipes]
        new = [recipe for recipe in recipes if (recipe.name, dataset) not in self._done]
        outcomes = self._board.fit_each([(r, Fold(self._datasets[dataset], [])) for r in new])
        self._done.update(zip([(r.name, dataset) for r in new], outcomes, strict=True))
        fits = ((recipe, self._done[recipe.name, dataset]) for recipe in recipes)
        return [_Refit(r, t) for r, t in fits if isinstance(t, Trial) and not _gave_up(r, t)]


def _as_chosen(entry: Entry, scored: _Refit) -> Recipe:
    """Return the recipe with any order that it chose by itself: more data might choose another."""
    model = scored.trial.model
    if isinstance(model, StateSpaceModel) and not entry.recipe.orders:
        return replace(entry.recipe, orders=(len(model.A),))
    return entry.recipe


def _gave_up(recipe: Recipe, trial: Trial) -> bool:
    """Return whether a net stayed at its linear start, and so is not what won."""
    training = trial.model.training
    return recipe.is_nonlinear and training is not None and training.penalty is None
