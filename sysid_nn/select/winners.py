"""The models that a search keeps, refitted on whole records."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from sysid_nn.core.model import Model
from sysid_nn.data.record import Data
from sysid_nn.linear.statespace.model import StateSpaceModel
from sysid_nn.nonlinear.ensemble import Ensemble
from sysid_nn.select.board import Entry
from sysid_nn.select.candidates import CONSTANT, Recipe
from sysid_nn.select.choice import (
    beats,
    explains_the_step,
    favourite,
    shows_past_the_feedback,
    uses_the_input,
)
from sysid_nn.select.committee import agree, is_typical, mean_of
from sysid_nn.select.selection import Selection
from sysid_nn.select.trial import Fold, Trial

_SEEDS_APART = 1000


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


class _Fit(NamedTuple):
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

    def _refit(self, recipe: Recipe, dataset: int) -> _Fit | None:
        if recipe.estimator != "ensemble" or self._committee is None:
            return next(iter(self._sound([recipe], dataset)), None)
        pool: list[_Fit] = []
        members: list[_Fit] = []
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
        return _Fit(Recipe("ensemble", calls, {"trim": mean.model.trim}), mean)

    def _sound(self, recipes: Sequence[Recipe], dataset: int) -> list[_Fit]:
        recipes = [recipe.with_options(**self._options) for recipe in recipes]
        new = [recipe for recipe in recipes if (recipe.name, dataset) not in self._done]
        outcomes = self._board.fit_each([(r, Fold(self._datasets[dataset], [])) for r in new])
        self._done.update(zip([(r.name, dataset) for r in new], outcomes, strict=True))
        fits = ((recipe, self._done[recipe.name, dataset]) for recipe in recipes)
        return [_Fit(r, t) for r, t in fits if isinstance(t, Trial) and not _gave_up(r, t)]


def _as_chosen(entry: Entry, scored: _Fit) -> Recipe:
    """Return the recipe with any order that it chose by itself: more data might choose another."""
    model = scored.trial.model
    if isinstance(model, StateSpaceModel) and not entry.recipe.orders:
        return replace(entry.recipe, orders=(len(model.A),))
    return entry.recipe


def _gave_up(recipe: Recipe, trial: Trial) -> bool:
    """Return whether a net stayed at its linear start, and so is not what won."""
    training = trial.model.training
    return recipe.is_nonlinear and training is not None and training.penalty is None
