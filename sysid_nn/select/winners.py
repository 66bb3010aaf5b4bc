"""From the ranked candidates to the models that a study keeps, refitted on all the data."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice
from typing import Any, NamedTuple

import numpy as np

from sysid_nn.base.arrays import Array
from sysid_nn.core.model import Model
from sysid_nn.fit.score import size_of
from sysid_nn.linear.statespace import StateSpaceModel
from sysid_nn.nonlinear.ensemble import Ensemble
from sysid_nn.select.candidates import CONSTANT, Recipe
from sysid_nn.select.choice import Committee, beats, distances, mean_of, simplest_level
from sysid_nn.select.loss import Loss
from sysid_nn.select.selection import Selection
from sysid_nn.select.splits import Fold
from sysid_nn.select.trial import Entry, Trial

_SEEDS_APART = 1000
# A distance between responses to a new input, over the held-out error or the folds' own.
_STRAYS = 1.5


class Winner(NamedTuple):
    """A candidate as `scored` on unseen data, and as `final`, fitted on everything by `recipe`.

    `response` is the final model's to the probe.
    """

    entry: Entry
    recipe: Recipe
    scored: Trial
    final: Model
    response: Array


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
    mean, committee = next(iter(of_kind[4]), None), selection.committee
    is_outfitted = mean and committee and committee.loss.is_misfit and committee.outfits(mean)
    if is_outfitted or simplest_level(ranked, selection.board.loss).recipe.is_nonlinear:
        best, single = refits.nets(of_kind[3], mean)
    best = best or refits.first_sound([e for e in ranked if not e.recipe.is_nonlinear])
    nothing = refits.unrefitted(selection.board.entries[CONSTANT.name])
    best = best or nothing
    kept = {"best": best, "single": single or best, "linear": linear or impulse or nothing}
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
        trial = entry.trials[0]
        return Winner(entry, entry.recipe, trial, trial.model, trial.response)

    def first_sound(self, entries: list[Entry]) -> Winner | None:
        """Return the simplest of the best. One whose refit fails or strays gives way."""
        strays: list[tuple[Entry, list[_Refit]]] = []
        while entries:
            entry = simplest_level(entries, self._board.loss)
            if not self._stages:
                return self.unrefitted(entry)
            if (scored := self._sound([entry.recipe], 0)) and _strays(entry, scored[0].trial):
                strays.append((entry, scored))
            elif winner := self._winner(entry, scored):
                return winner
            entries = [other for other in entries if other is not entry]
        return next(filter(None, (self._winner(*stray) for stray in strays)), None)

    def nets(self, singles: list[Entry], mean: Entry | None) -> tuple[Winner | None, Winner | None]:
        """Return the best net or ensemble, and the best net."""
        committee, single = self._committee, None
        if not (mean and committee and self._stages) or _is_clear(singles[0], mean, committee):
            single = self.first_sound(singles[:1] if mean and self._stages else singles)
        if single or not (mean and committee):
            return single, single
        members, origins = self._members(mean.recipe.orders, committee)
        if not (best := self._winner(mean, members)):
            return None, None
        for k in np.argsort(distances([fit.trial for fit in members]), kind="stable"):
            entry = self._board.entries.get(origins[members[k].recipe.name].name, mean)
            if single := self._winner(mean if entry.failure else entry, [members[k]]):
                break
        is_enough = (
            single
            and not committee.loss.is_misfit
            and committee.stands_for(single.scored, best.scored)
        )
        return single if is_enough else best, single

    def _members(
        self, recipes: Sequence[Recipe], committee: Committee
    ) -> tuple[list[_Refit], dict[str, Recipe]]:
        """Return an ensemble's members, and the recipe that each was reseeded from.

        While they disagree, the closest fits are drawn again with fresh seeds. Where misfit is
        left, so that nets differ most, that is done at least once.
        """
        pool, origins, drawn = list[_Refit](), dict[str, Recipe](), list(recipes)
        for turn in range(1 + self._rounds):
            seeded = []
            for recipe in drawn:
                seeded.append(recipe.reseeded(_SEEDS_APART * list(origins.values()).count(recipe)))
                origins[seeded[-1].name] = recipe
            pool += self._sound(seeded, 0)
            trials = [fit.trial for fit in pool]
            members = [pool[k] for k in committee.members(trials)]
            is_agreed = bool(members) and committee.agree([fit.trial for fit in members])
            if is_agreed and (turn or self._rounds < 2 or not committee.loss.is_misfit):
                break
            closest = sorted(committee.fitting(trials), key=lambda k: committee.misfit(trials[k]))
            fitting = {(own := origins[pool[k].recipe.name]).name: own for k in closest}.values()
            drawn = list(
                islice(cycle(fitting or recipes), 4 if is_agreed else max(len(recipes), 3))
            )
        return members, origins

    def _winner(self, entry: Entry, scored: list[_Refit]) -> Winner | None:
        """Return one refit, or the mean of several, with the same again at the last stage."""
        last = len(self._stages) - 1
        final = self._sound([_as_chosen(fit) if last else fit.recipe for fit in scored], last)
        if self._committee and len(final) > 1 and last:
            final = [final[k] for k in self._committee.fitting([fit.trial for fit in final])]
        if not final:
            return None
        calls = tuple(fit.recipe.with_options(**self._stages[last].options) for fit in final)
        (model, _, response), recipe = mean_of([fit.trial for fit in final]), calls[0]
        if isinstance(model, Ensemble):
            recipe = Recipe("ensemble", calls, {"trim": model.trim})
        return Winner(entry, recipe, mean_of([fit.trial for fit in scored]), model, response)

    def _sound(self, recipes: Sequence[Recipe], stage: int) -> list[_Refit]:
        fold, options = self._stages[stage]
        new = [recipe for recipe in recipes if (recipe.name, stage) not in self._done]
        outcomes = self._board.fit_each([(r.with_options(**options), fold) for r in new])
        self._done.update(zip([(r.name, stage) for r in new], outcomes, strict=True))
        fits = ((recipe, self._done[recipe.name, stage]) for recipe in recipes)
        return [_Refit(r, t) for r, t in fits if isinstance(t, Trial) and not _gave_up(r, t)]


def _is_clear(single: Entry, mean: Entry, committee: Committee) -> bool:
    """Return whether a net is the same on every fold, leaves no misfit, and needs no mean."""
    is_steady = committee.agree(single.trials) and not committee.loss.is_misfit
    return is_steady and (len(mean.recipe.orders) < 2 or beats(single, mean, committee.loss))


def _strays(entry: Entry, refit: Trial) -> bool:
    """Return whether a refit is too unlike the folds' models for their losses to speak for it."""
    apart = min(size_of(refit.response - trial.response) for trial in entry.trials)
    usual = max(entry.score(Loss.LEVELLED).size, 2 * np.mean(distances(entry.trials)))
    return bool(apart > _STRAYS * usual + 1e-6)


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
