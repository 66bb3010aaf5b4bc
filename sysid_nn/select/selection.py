"""The search itself: every candidate gets one fold, and those that can still win get the rest."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from sysid_nn.errors import DataError
from sysid_nn.linear.arx import arx
from sysid_nn.linear.statespace import StateSpaceModel
from sysid_nn.select.candidates import (
    CONSTANT,
    GLANCE,
    Effort,
    Plant,
    Recipe,
    affordable,
    neighbours,
    noise_models,
    nonlinear_candidates,
    other_linear_candidates,
    quick_linear_candidates,
    without_the_slow_pole,
)
from sysid_nn.select.choice import Committee, beats, mean_of, promising, simplest_level
from sysid_nn.select.loss import Loss, loss_for
from sysid_nn.select.trial import FORGETS, Board, Entry, growth

_HORIZON = 10
# Ratios of held-out loss beyond which a net, or its family, is of no use; and near the noise.
_HOPELESS, _NEAR = 2.0, 1.15
# Of a linear model's loss on its own data: what a net reaches by chance.
_LEARNT = 0.93
_SHORT = 50
_BLOCKS = ("nlhw", "nlwh")


class Selection:
    """Fills a board with trials. It can be stopped at any point, and still name a winner."""

    def __init__(
        self, board: Board, plant: Plant, effort: Effort, families: Collection[str], seed: int
    ) -> None:
        self.board, self.plant, self.effort = board, plant, effort
        self._families, self._seed = families, seed
        self.committee: Committee | None = None
        self._depth = 1
        self.interrupted = self.integrates = self.cannot_run_free = False

    def run(self) -> None:
        """Try the linear models, then the nonlinear ones, then an ensemble; or until Ctrl-C."""
        try:
            self._run_rounds()
        except KeyboardInterrupt:
            self.interrupted = True
            if not any(entry.recipe.complexity for entry in self.finalists()):
                raise

    def finalists(self) -> list[Entry]:
        """Return the candidates that went through as many folds as it took to choose a kind."""
        return self.board.ranked(self._depth)

    def best_of(self, kind: int) -> list[Entry]:
        """Return the candidates of one complexity that went through most folds, best first."""
        own = [entry for entry in self.board.ranked(1) if entry.recipe.complexity == kind]
        return self.board.ranked(max((len(entry.trials) for entry in own), default=1), own)

    def _run_rounds(self) -> None:
        board = self.board
        grows = self._growth()
        if grows > -FORGETS:
            self._rank_by_prediction()
        linear = self._glance_at_quick_linear()
        model, probe = linear.trials[0].model, board.scoring.probe
        # A drift gives ARX fits a slow pole, and a nonlinear plant the best simulator: ask both.
        if probe and min(grows, growth(model, *board.folds[0].records)) > FORGETS:
            self.integrates = True
            board.scoring = replace(board.scoring, probe=probe.widened_by(model))
            if linear.score(Loss(is_misfit=True, integrates=True), 1).size > 0.5:
                self._rank_by_prediction()
                linear = self._glance_at_quick_linear()
        # Nothing can improve on an exact fit.
        glances = [] if self.plant.is_step_test or linear.fit(1) > 99.999 else self._glances()
        pilots = self._fly_pilots(glances)
        is_decided = bool(pilots) and _HOPELESS * board.size(pilots[0], 1) < board.size(linear, 1)
        self._glance_at_other_linear(is_decided)
        linear = next(entry for entry in board.ranked(1) if not entry.recipe.is_nonlinear)
        if glances and (not pilots or board.loss.is_misfit or self._promise_more(pilots, linear)):
            board.is_brief = not self.effort.level
            glances = self._glance_at_nets(glances, pilots)
        self._run_other_folds(glances, linear)

    def _allowed(self, recipes: Iterable[Recipe]) -> list[Recipe]:
        chosen = affordable([r for r in recipes if r.estimator in self._families], self.plant)
        return [r.reseeded(self._seed) for r in chosen]

    def _growth(self) -> float:
        """Return the lesser `growth` of two ARX fits, since a spare pole can lie anywhere."""
        training, plant = self.board.folds[0].training, self.plant
        with suppress(DataError):
            if plant.n_inputs and not plant.may_be_the_controller:
                models = [arx(training, order, order + 1, plant.nk(1)) for order in (2, 4)]
                return min(growth(model, *training) for model in models)
        return -np.inf

    def _rank_by_prediction(self) -> None:
        board, self.cannot_run_free = self.board, True
        horizon = board.scoring.horizon or _HORIZON
        board.scoring = replace(board.scoring, horizon=horizon, probe=None)
        board.loss = Loss(predicts=True)
        board.entries.clear()

    def _may_be_disturbed(self, tried: Sequence[Entry]) -> bool:
        """Return whether the best of some plain models leaves room for a disturbance."""
        is_lasting = not tried or tried[0].trials[0].outcome.is_lasting
        if may := self.plant.in_closed_loop or is_lasting:
            self.board.is_brief = not self.effort.level
        return may

    def _choose_loss(self) -> None:
        board = self.board
        if board.scoring.horizon is None:
            simplest_first = sorted(board.ranked(1), key=lambda e: (e.lingers, e.parameters))
            outcomes = [entry.trials[0].outcome for entry in simplest_first]
            facts = board.scoring.spread, self.plant.in_closed_loop, self.integrates
            board.loss = loss_for(outcomes, *facts)

    def _glance_at_quick_linear(self) -> Entry:
        """Return the simplest of the best quick linear models on the first fold."""
        board, plant = self.board, self.plant
        tried = board.run([CONSTANT, *quick_linear_candidates(plant, self.effort)], 1)
        if not tried:
            reason = board.entries[CONSTANT.name].failure.removeprefix("failed: ")
            raise DataError(f"No model could be scored on held-out data. {reason}")
        # Very short runs cannot tell a noise model from their initial states.
        has_runs = max(map(len, board.folds[0].records)) > _SHORT
        if plant.n_inputs and not plant.is_step_test and has_runs and self._may_be_disturbed(tried):
            board.run(noise_models(plant, self.effort), 1)
        self._choose_loss()
        return simplest_level(self.best_of(1) or tried, board.loss)

    def _order(self) -> int:
        """Return that of the simplest of the best polynomial models."""
        ordered = [entry for entry in self.best_of(1) if len(entry.recipe.orders) > 1]
        best = simplest_level(ordered, self.board.loss).recipe if ordered else None
        return int(best.orders[{"oe": 1, "bj": 3}.get(best.estimator, 0)]) if best else 2

    def _fly_pilots(self, glances: Sequence[Recipe]) -> list[Entry]:
        """Try the first net of each family, and again with a disturbance if there may be one."""
        board, first = self.board, {r.estimator: r for r in reversed(glances)}
        pilots = [first[name] for name in ("nlarx", "nlss", "nlhw") if name in first] or glances[:1]
        tried = board.run(pilots, 1)
        self._choose_loss()
        # A net can carry each run's zero in a slow state, so that its errors show none.
        has_zeros = self.plant.n_runs > 1
        if pilots and (self._may_be_disturbed(board.ranked(1, tried)) or has_zeros):
            is_doubtful = tried and board.loss.is_misfit and not has_zeros
            twins = [board.ranked(1, tried)[0].recipe] if is_doubtful else pilots
            tried += board.run([recipe.twin() for recipe in twins], 1)
            self._choose_loss()
        return board.ranked(1, dict.fromkeys(tried))

    def _glance_at_other_linear(self, is_decided: bool) -> None:
        """Try those that take longer; with misfit, both ways unless a net `is_decided` to win."""
        board, plant = self.board, self.plant
        if plant.n_inputs and not plant.is_step_test:
            effort = self.effort._replace(level=0) if is_decided else self.effort
            models = (entry.trials[0].model for entry in self.best_of(1))
            found = [len(model.A) for model in models if isinstance(model, StateSpaceModel)]
            recipes = list(other_linear_candidates(plant, [self._order(), *found], effort))
            if board.loss.is_disturbed:
                recipes = [recipe.twin() for recipe in recipes]
                recipes[0] = recipes[0].with_options(length=self._memory())
            if any(entry.lingers for entry in self.best_of(1)[:1]):
                recipes += without_the_slow_pole(plant, self._order())
            tried = board.run(recipes, 1)
            if board.loss.is_misfit and not is_decided:
                board.run([e.recipe.twin() for e in tried if e.recipe.estimator == "ssest"][:2], 1)
            self._choose_loss()

    def _memory(self) -> int:
        """Return a length for the FIR model, which takes long to find one under a disturbance."""
        records, best = self.board.folds[0].records, self.best_of(1)
        rate = (
            -growth(simplest_level(best, self.board.loss).trials[0].model, records[0][:1])
            if best
            else 1.0
        )
        lags = np.clip(6 / max(rate, 1e-9), 30, 300) + np.ptp(self.plant.delays) + 12
        return int(min(lags, max(map(len, records)) // 3))

    def _glances(self) -> list[Recipe]:
        """Return the nets to try; the first of each family is its pilot."""
        horizon, order = self.board.scoring.horizon, self._order()
        recipes = nonlinear_candidates(self.plant, order, self.effort, self.integrates, horizon)
        glances = []
        for recipe in self._allowed(recipes):
            runs_free = self.plant.n_inputs and recipe.options.keys().isdisjoint({"focus"})
            if not (runs_free and self.cannot_run_free) or "integrating" in recipe.options:
                plain = {"disturbance": False} if runs_free else {}
                glances.append(recipe.with_options(**GLANCE, **plain))
        return list({glance.name: glance for glance in glances}.values())

    def _promise_more(self, nets: Sequence[Entry], linear: Entry) -> bool:
        """Return whether any net has learnt something that the linear model has not."""
        if not nets:
            return False
        loss = self.board.loss
        own, theirs = (
            min(e.trials[0].outcome.under(loss).kept for e in g) for g in (nets, [linear])
        )
        is_ahead = simplest_level([*nets, linear], loss) is not linear
        return is_ahead or own < _LEARNT * theirs or self.effort.level > 1

    def _glance_at_nets(self, glances: list[Recipe], pilots: list[Entry]) -> list[Recipe]:
        """Try the families that can still win, and return those; then the best's neighbours."""
        board, effort = self.board, self.effort
        plain = [pilot for pilot in pilots if not pilot.recipe.options.get("disturbance")]
        is_clear = bool(pilots) and all(self._is_far_ahead(pilots[0], other) for other in plain)
        if is_disturbed := is_clear or self.plant.in_closed_loop:
            glances = [recipe.twin() for recipe in glances]
        blocks = [board.size(pilot, 1) for pilot in pilots if pilot.recipe.estimator in _BLOCKS]
        if blocks and min(blocks) > _HOPELESS * board.size(pilots[0], 1):
            glances = [recipe for recipe in glances if recipe.estimator not in _BLOCKS]
        board.run(glances, 1)
        near = []
        for net in self._best_nets(effort.refinements):
            near += affordable(list(neighbours(net.recipe, self._has_room(net))), self.plant)
        # On a long record a disturbance that the pilots hardly felt is not worth the time.
        if board.loss.is_disturbed and not (is_disturbed or effort.is_long):
            near += [net.recipe.twin() for net in self._best_nets(2 + effort.refinements)]
        if effort.is_long:
            board.run(near, 1)
        # A net that already fits its own data far better than the rest gains nothing by training.
        best = [
            net for net in self._best_nets(effort.trained) if effort.is_long or self._has_room(net)
        ]
        board.run([*(net.recipe.in_full(effort.is_long) for net in best), *near], 1)
        self._choose_loss()
        return glances

    def _run_other_folds(self, glances: Sequence[Recipe], linear: Entry) -> None:
        """Take the best of each kind on; the nets only if one fold has left them a rival."""
        board, effort, nets = self.board, self.effort, self._best_nets(self.effort.members)
        nets = nets if self._promise_more(nets, linear) else []
        is_decided = bool(nets) and _HOPELESS * board.size(nets[0], 1) < board.size(linear, 1)
        own = self.best_of(1)[: 2 if is_decided else effort.finalists - effort.level]
        own = [entry for entry in own if not beats(own[0], entry, board.loss)]
        own += [simplest_level(self.best_of(1), board.loss)] if own else []
        own += [e for e in self.best_of(2)[:1] if not own or not beats(own[0], e, board.loss)]
        depth = 1 if is_decided else len(board.folds)
        # One fold of a short record is unreliable, so the state-space nets always get a say.
        general = [r for r in glances if r.estimator == "nlss" and nets and not effort.is_long]
        chosen = [net.recipe for net in nets[: None if is_decided else effort.finalists]]
        board.run([CONSTANT, *(e.recipe for e in own), *(chosen + general[:1]) * (depth > 1)])
        self._depth, finalists = depth, board.run(chosen + general[:1], depth)
        # Ample data leaves nets little to differ in, unless an integrator adds it up.
        may_differ = not effort.is_long or self.integrates or effort.level > 1
        if "ensemble" in self._families and finalists and may_differ:
            self._add_ensemble(finalists, general, linear)

    def _is_far_ahead(self, entry: Entry, other: Entry) -> bool:
        board = self.board
        return _NEAR * board.size(entry, 1) < board.size(other, 1) and beats(
            entry, other, board.loss
        )

    def _has_room(self, net: Entry) -> bool:
        """Return whether a net's held-out loss is about that on its own data."""
        loss = self.board.loss
        return net.trials[0].outcome.under(loss).kept > _LEARNT * self.board.size(net, 1)

    def _best_nets(self, count: int) -> list[Entry]:
        nets = [entry for entry in self.board.ranked(1) if entry.recipe.is_nonlinear]
        if self.plant.in_closed_loop:  # A plain net is biased there, however well it scores.
            nets = [net for net in nets if net.recipe.options.get("disturbance", True)] or nets
        return promising(nets, count, self.board.loss)

    def _add_ensemble(self, nets: list[Entry], general: list[Recipe], linear: Entry) -> None:
        """Score the mean of the useful nets; each fold's committee picks its own members.

        The `general` ones join at the refit: blowing up, or losing one fold, hangs on the seed.
        """
        board, best, is_misfit = self.board, self.board.size(nets[0]), self.board.loss.is_misfit

        def is_overfitted(net: Entry) -> bool:
            """Where only noise is left, a little more loss is a lot more error."""
            is_behind = not is_misfit and bool(net.trials) and self._is_far_ahead(nets[0], net)
            return is_behind and beats(nets[0], net, Loss.LEVELLED)

        pool = [n for n in nets if board.size(n) <= _HOPELESS * best and not is_overfitted(n)]
        recipes = [net.recipe for net in pool]
        others = (board.entries.get(r.name, Entry(r)) for r in general if r not in recipes)
        recipes += [entry.recipe for entry in others if not is_overfitted(entry)]
        bars = board.size(linear, self._depth), 0.0 if is_misfit else best
        self.committee = committee = Committee(board.loss, *bars)
        by_fold = zip(*(net.trials[: self._depth] for net in pool), strict=True)
        trials = [mean_of([own[k] for k in committee.members(own)]) for own in by_fold]
        recipe = Recipe("ensemble", tuple(recipes))
        board.entries[recipe.name] = Entry(recipe, trials)
