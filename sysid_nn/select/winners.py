"""From the ranked candidates to the models that a study keeps, refitted on all the data."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from sysid_nn.core.model import Model
from sysid_nn.linear.statespace import StateSpaceModel
from sysid_nn.nonlinear.ensemble import Ensemble
from sysid_nn.select.candidates import CONSTANT, Recipe
from sysid_nn.select.choice import beats, distances, mean_of, simplest_level
from sysid_nn.select.selection import Selection
from sysid_nn.select.splits import Fold
from sysid_nn.select.trial import Entry, Trial

_SEEDS_APART = 1000


class Winner(NamedTuple):
    """A candidate as `scored` on unseen data, and as `final`, fitted on everything by `recipe`."""

    entry: Entry
    recipe: Recipe
    scored: Trial
    final: Model


class Stage(NamedTuple):
    """Records to refit on, and the further options that they need."""

    fold: Fold
    options: dict[str, Any]


class _Refit(NamedTuple):
    recipe: Recipe
    trial: Trial


def winners(selection: Selection, stages: Sequence[Stage]) -> dict[str, Winner]:
    """Return the "best" model, the best "single" and "linear" ones, and any "impulse" response.

    Only the first stage has a say in who wins. With none, each stays as on the first fold.
    """
    refits, ranked = _Refits(selection, stages), selection.finalists()
    of_kind = [selection.best_of(kind) for kind in range(5)]
    linear, impulse = refits.first_sound(of_kind[1]), refits.first_sound(of_kind[2])
    single = best = None
    if simplest_level(ranked, selection.board.loss).recipe.is_nonlinear:
        best, single = refits.nets(of_kind[3], next(iter(of_kind[4]), None))
    best = best or refits.first_sound([e for e in ranked if not e.recipe.is_nonlinear])
    best = best or refits.unrefitted(selection.board.entries[CONSTANT.name])
    kept = {"best": best, "single": single or best, "linear": linear or impulse or best}
    return kept | ({"impulse": impulse} if impulse else {})


class _Refits:
    """Fits candidates at each stage, once."""

    def __init__(self, selection: Selection, stages: Sequence[Stage]) -> None:
        self._board, self._committee = selection.board, selection.committee
        self._stages, self._rounds = stages, selection.effort.rounds
        self._done: dict[tuple[str, int], Trial | str] = {}

    @staticmethod
    def unrefitted(entry: Entry) -> Winner:
        """Return a candidate as it was on the first fold."""
        return Winner(entry, entry.recipe, entry.trials[0], entry.trials[0].model)

    def first_sound(self, entries: list[Entry]) -> Winner | None:
        """Return the simplest of the best; one that cannot be refitted gives way to the next."""
        while entries:
            entry = simplest_level(entries, self._board.loss)
            if not self._stages:
                return self.unrefitted(entry)
            if winner := self._winner(entry, self._sound([entry.recipe], 0)):
                return winner
            entries = [other for other in entries if other is not entry]
        return None

    def nets(self, singles: list[Entry], mean: Entry | None) -> tuple[Winner | None, Winner | None]:
        """Return the best net or ensemble, and the best net."""
        committee, single = self._committee, None
        if not (mean and committee and self._stages) or beats(singles[0], mean, committee.loss):
            single = self.first_sound(singles[:1] if mean and self._stages else singles)
        if single or not (mean and committee):
            return single, single
        members: list[_Refit] = []
        pool: list[_Refit] = []
        for turn in range(1 + self._rounds):
            pool += self._sound([r.reseeded(_SEEDS_APART * turn) for r in mean.recipe.orders], 0)
            members = [pool[k] for k in committee.members([fit.trial for fit in pool])]
            if members and committee.agree([fit.trial for fit in members]):
                break
        if not (best := self._winner(mean, members)):
            return None, None
        for k in np.argsort(distances([fit.trial for fit in members]), kind="stable"):
            if single := self._winner(self._entry_of(members[k].recipe, mean), [members[k]]):
                break
        return (single if single and committee.stands_for(single.scored, best.scored) else best), single

    def _entry_of(self, member: Recipe, mean: Entry) -> Entry:
        """Return the candidate that a member was reseeded from, if that has been through a fold."""
        seeds = (r.reseeded(_SEEDS_APART * k) for k in range(1 + self._rounds) for r in mean.recipe.orders)
        origin = mean.recipe.orders[[r.name for r in seeds].index(member.name) % len(mean.recipe.orders)]
        return mean if (entry := self._board.entries[origin.name]).failure else entry

    def _winner(self, entry: Entry, scored: list[_Refit]) -> Winner | None:
        """Return one refit, or the mean of several, with the same again at the last stage."""
        last = len(self._stages) - 1
        final = self._sound([_as_chosen(fit) if last else fit.recipe for fit in scored], last)
        if self._committee and len(final) > 1 and last:
            final = [final[k] for k in self._committee.fitting([fit.trial for fit in final])]
        if not final:
            return None
        calls = tuple(fit.recipe.with_options(**self._stages[last].options) for fit in final)
        model, recipe = mean_of([fit.trial for fit in final]).model, calls[0]
        if isinstance(model, Ensemble):
            recipe = Recipe("ensemble", calls, {"trim": model.trim})
        return Winner(entry, recipe, mean_of([fit.trial for fit in scored]), model)

    def _sound(self, recipes: Sequence[Recipe], stage: int) -> list[_Refit]:
        fold, options = self._stages[stage]
        new = [recipe for recipe in recipes if (recipe.name, stage) not in self._done]
        outcomes = self._board.fit_each([(r.with_options(**options), fold) for r in new])
        self._done.update(zip([(r.name, stage) for r in new], outcomes, strict=True))
        fits = ((recipe, self._done[recipe.name, stage]) for recipe in recipes)
        return [_Refit(r, t) for r, t in fits if isinstance(t, Trial) and not _gave_up(r, t)]


def _as_chosen(scored: _Refit) -> Recipe:
    """Return the recipe with any order that it chose by itself: more data might choose another."""
    recipe, model = scored.recipe, scored.trial.model
    if isinstance(model, StateSpaceModel) and not recipe.orders:
        return replace(recipe, orders=(len(model.A),))
    return recipe


def _gave_up(recipe: Recipe, trial: Trial) -> bool:
    """Return whether a net stayed at its linear start, and so is not what won."""
    training = trial.model.training
    return recipe.is_nonlinear and training is not None and training.penalty is None
