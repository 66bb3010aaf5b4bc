"""Which models a search tries, each as a call that has not been made yet."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

import sysid_nn
from sysid_nn.core.model import Model
from sysid_nn.data.experiments import Records
from sysid_nn.nets.layered import MLP, SigmoidNet
from sysid_nn.nets.net import Net
from sysid_nn.nets.polynomial import Polynomial

LINEAR = ("arx", "armax", "oe", "bj", "n4sid", "ssest", "procest", "impulseest")
NONLINEAR = ("nlarx", "nlhw", "nlwh", "nlss")
# Beyond this many regressors a net has more weights than a record of usual length can fix.
_MOST_REGRESSORS = 40
# Beyond this many samples one fold tells the candidates apart.
LONG = 8000
# Beyond this many samples times paths, a glance at a net takes many seconds.
_WIDE = 20_000
# A state-space model has no delay of its own, and no states to spare for a longer one than this.
_MOST_STATES_OF_DELAY = 12
_ORDERS = ((1, 2, 4), (1, 2, 3, 4, 6), (1, 2, 3, 4, 5, 6, 8, 10))
# A first look at a net: one short descent under the evidence's penalty.
GLANCE = {"penalty": "evidence", "max_iterations": 40}


@dataclass(frozen=True)
class Recipe:
    """`estimator(data, *orders, **options)`; for "ensemble" the orders are other recipes."""

    estimator: str
    orders: tuple[Any, ...] = ()
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        """The call without its data, as it stands in a study's table."""
        if self.estimator == "ensemble":
            return f"ensemble from {len(self.orders)} nets"
        return f"{self.estimator}({', '.join(self._arguments(''))})"

    @property
    def complexity(self) -> int:
        """0 for the constant, 1 if linear, 2 for a FIR model, 3 if nonlinear, 4 for an ensemble."""
        ranks = {"constant": 0, "impulseest": 2, "ensemble": 4}
        return ranks.get(self.estimator, 1 if self.estimator in LINEAR else 3)

    @property
    def is_nonlinear(self) -> bool:
        """Whether it is a net, or an ensemble of them."""
        return self.complexity > 2

    def code(self, data: str) -> str:
        """Return the Python that fits it to the variable named `data`."""
        if self.estimator == "ensemble":
            members = "".join(f"    {member.code(data)},\n" for member in self.orders)
            trim = f", trim={trim}" if (trim := self.options.get("trim")) else ""
            return f"sn.ensemble([\n{members}]{trim})"
        return f"sn.{self.estimator}({', '.join([data, *self._arguments('sn.')])})"

    def fit(self, data: Records) -> Model:
        """Make the call; an ensemble is put together from its members' trials instead."""
        return getattr(sysid_nn, self.estimator)(data, *self.orders, **self.options)

    def with_options(self, **options: Any) -> Recipe:
        """Return the recipe with more, or other, options."""
        return replace(self, options=self.options | options)

    def twin(self) -> Recipe:
        """Return the recipe that allows for a disturbance if this does not, and the reverse."""
        if "disturbance" not in self.options:
            return self
        return self.with_options(disturbance=not self.options["disturbance"])

    def in_full(self, is_long: bool) -> Recipe:
        """Return a glance's recipe for full training. On a short record the search is its vote."""
        options = {k: v for k, v in self.options.items() if k not in GLANCE}
        short = {} if is_long else {"penalty": "holdout", "max_iterations": 150}
        return replace(self, options=options | short)

    def reseeded(self, shift: int) -> Recipe:
        """Return a net's recipe with its seed moved on; any other as it is."""
        moves = shift and self.estimator in NONLINEAR
        return self.with_options(seed=self.options.get("seed", 0) + shift) if moves else self

    def _arguments(self, prefix: str) -> list[str]:
        named = (f"{k}={prefix * isinstance(v, Net)}{v!r}" for k, v in self.options.items())
        return [*map(repr, self.orders), *named]


def recipe(estimator: str, *orders: Any, **options: Any) -> Recipe:
    """Return a recipe, written as the call itself would be."""
    return Recipe(estimator, orders, options)


CONSTANT = recipe("constant")


class Effort(NamedTuple):
    """How far a search goes.

    The best few nets at a glance get `refinements`, and are `trained` in full. `finalists` go
    through every fold, and the ensemble picks among at most `members`. While those disagree, it
    adds `rounds` of them with fresh seeds. A record that `is_wide` gets one net of each family.
    """

    level: int
    folds: int
    refinements: int
    trained: int
    finalists: int
    members: int
    rounds: int
    is_wide: bool = False

    @property
    def is_long(self) -> bool:
        """Whether the record is so long that one fold tells the candidates apart."""
        return self.folds == 1


EFFORTS = {
    "quick": Effort(level=0, folds=2, refinements=0, trained=0, finalists=3, members=3, rounds=1),
    "normal": Effort(level=1, folds=3, refinements=1, trained=1, finalists=5, members=6, rounds=3),
    "thorough": Effort(
        level=2, folds=4, refinements=4, trained=6, finalists=16, members=24, rounds=3
    ),
}


def effort_for(name: str, n_samples: int, n_paths: int) -> Effort:
    """Return an effort. Ample data tells candidates apart sooner, and costs more for each."""
    effort = EFFORTS[name]
    if n_paths > 1 and n_samples * n_paths > _WIDE and effort.level < 2:
        return effort._replace(folds=1, refinements=0, trained=0, is_wide=True)
    if n_samples <= LONG:
        return effort
    return effort._replace(folds=1, trained=(1, 2, 8)[effort.level], members=6, rounds=0)


class Plant(NamedTuple):
    """What is known beforehand: channels, delays, which inputs are `controlled`, and the record.

    A loop `lacks_a_test_signal` if its set point is smooth or constant. The best fit then
    `may_be_the_controller`'s inverse, if that explains the log better than a plant does.
    """

    n_inputs: int
    n_outputs: int
    n_runs: int
    delays: tuple[int, ...]
    least_delays: tuple[int, ...]
    controlled: tuple[bool, ...]
    lacks_a_test_signal: bool
    may_be_the_controller: bool
    is_step_test: bool

    @property
    def in_closed_loop(self) -> bool:
        """Whether the outputs act back on any input."""
        return any(self.controlled)

    @property
    def fits_in_states(self) -> bool:
        """Whether a state-space model could make up its shortest delay."""
        return min(self.delays) <= _MOST_STATES_OF_DELAY

    @property
    def feedthrough(self) -> dict[str, bool]:
        """The option that rules out such a model's direct term, if need be."""
        return {"feedthrough": False} if any(self.least_delays) else {}

    def nk(self, earlier: int = 0) -> Any:
        """Return the delays as an order, moved `earlier` by some samples."""
        return self._as_order([delay - earlier for delay in self.delays])

    @property
    def cautious_nk(self) -> Any:
        """The delays, early enough for states to make up the rest, with no new feedthrough."""
        return self._as_order([max(delay - 3, min(delay, 1)) for delay in self.delays])

    def _as_order(self, delays: list[int]) -> Any:
        delays = list(map(max, delays, self.least_delays, strict=True))
        return delays if len(set(delays)) > 1 else delays[0]


def quick_linear_candidates(plant: Plant, effort: Effort) -> Iterator[Recipe]:
    """Yield the linear models that are quick to fit."""
    orders = _ORDERS[effort.level]
    if not plant.n_inputs:
        yield from (recipe("arx", n) for n in (*orders, 12))
        yield from (recipe("armax", n, 0, n) for n in orders[:3])
    elif plant.is_step_test:
        yield from (recipe("procest", kind) for kind in ("P1D", "P2D", "P2DU", "P2DZ", "P1DI"))
    else:
        yield from (recipe(name, n, n, plant.nk()) for n in orders for name in ("oe", "arx"))
        if effort.level:
            yield from (recipe("oe", n + 2, n, plant.nk(earlier=2)) for n in orders)
            yield recipe("armax", 2, 2, 2, plant.nk())
        if plant.fits_in_states:
            yield recipe("n4sid", **plant.feedthrough)


def noise_models(plant: Plant, effort: Effort) -> Iterator[Recipe]:
    """Yield the Box-Jenkins models, whose noise part keeps a disturbance out of the plant's."""
    yield from (recipe("bj", n, 1, 1, n, plant.nk()) for n in _ORDERS[effort.level][:4])
    yield recipe("bj", 3, 2, 2, 2, plant.nk(earlier=1))


def other_linear_candidates(
    plant: Plant, orders: Sequence[int], effort: Effort
) -> Iterator[Recipe]:
    """Yield a FIR model and state-space ones, given the orders that quicker models found."""
    soonest = max(min(plant.delays) - _MOST_STATES_OF_DELAY, *plant.least_delays)
    yield recipe("impulseest", **({"nk": soonest} if soonest else {}), disturbance=False)
    given: list[tuple[int, ...]] = [(orders[0],)]
    if effort.level and plant.n_inputs * plant.n_outputs > 1:
        # Several paths share the states. Left to choose, ssest would try dozens of them.
        given = [(n,) for n in sorted({*_ORDERS[effort.level][1:], *(min(n, 12) for n in orders)})]
    if effort.level > (plant.n_inputs * plant.n_outputs > 1):
        given.append(())
    for own in given if plant.fits_in_states else ():
        yield recipe("ssest", *own, **plant.feedthrough, disturbance=False)


def without_the_slow_pole(plant: Plant, order: int) -> Iterator[Recipe]:
    """Yield models of a lower order, in which a disturbance does what a slow pole may have done."""
    for lower in range(max(order - 2, 1), order * plant.fits_in_states):
        yield recipe("ssest", lower, **plant.feedthrough, disturbance=True)


def nonlinear_candidates(
    plant: Plant, order: int, effort: Effort, integrating: bool, horizon: int | None
) -> Iterator[Recipe]:
    """Yield the first nonlinear models to try, given the order of the best linear one."""
    if not plant.n_inputs:
        yield from (recipe("nlarx", n) for n in sorted({2, order, order + 2}))
        return
    nk, early, n = plant.nk(), plant.nk(earlier=1), int(np.clip(order, 2, 4))
    if integrating:
        yield from (
            recipe("nlarx", k, nb, early, integrating=True) for k, nb in ((1, 1), (1, 2), (2, 3))
        )
    if horizon:
        yield recipe("nlarx", n, n, nk, focus="prediction")
    soonest = plant.nk(earlier=3)
    yield recipe("nlarx", 2, 3, early)
    yield recipe("nlss", max(n, effort.is_wide * (plant.n_outputs + 1)), nk=plant.cautious_nk)
    # Each of many paths has poles of its own, so it needs few.
    poles = max(order, 2) if plant.n_inputs * plant.n_outputs <= 4 else 2
    yield recipe("nlhw", min(poles, 4) + 1, min(poles, 4), early)
    if effort.is_wide:
        return
    yield recipe("nlarx", n + 1, n + 4, soonest)
    yield recipe("nlss", 2, nk=plant.cautious_nk)
    if not effort.level:
        return
    yield recipe("nlarx", 1, 2, early)
    yield recipe("nlarx", 4, 10, soonest)
    yield from (recipe("nlarx", 2, 3, early, net=Polynomial(degree)) for degree in (2, 3))
    # A strong nonlinearity hides the weaker modes from a linear fit, so go beyond its order.
    yield from (
        recipe("nlss", k, nk=plant.cautious_nk)
        for k in (3, min(max(order, 4) + 2 * effort.is_long, 8))
    )
    yield recipe("nlhw", poles + 1, poles, early, output_net=None)
    yield recipe("nlhw", poles + 1, poles, early, input_net=None)
    if plant.n_inputs * plant.n_outputs == 1:
        yield from (recipe("nlwh", k, k, soonest) for k in (1, 2, 3))
    if effort.level > 1:
        yield from (recipe("nlarx", na, na + 2, early, net=MLP([8, 6])) for na in (2, 4))
        yield from (recipe("nlss", k, nk=plant.cautious_nk, net=Polynomial(3)) for k in (2, 3))


def neighbours(best: Recipe, has_room: bool) -> Iterator[Recipe]:
    """Yield a good candidate with more memory, and with a larger net or else a smaller one."""
    first, *rest = best.orders
    if best.estimator == "nlss":
        yield Recipe("nlss", (first + 1,), best.options)
    elif rest:
        grown = (first + 1, rest[0] + (2 if best.estimator == "nlarx" else 1), *rest[1:])
        yield Recipe(best.estimator, grown, best.options)
    if best.estimator in ("nlarx", "nlss") and "net" not in best.options:
        yield best.with_options(net=SigmoidNet(18 if has_room else 5))


def affordable(recipes: Sequence[Recipe], plant: Plant) -> list[Recipe]:
    """Return the recipes without those that would be far too large for these many channels."""

    def fits(candidate: Recipe) -> bool:
        if candidate.estimator != "nlarx":
            return True
        na, nb = (*candidate.orders, 0)[:2]
        count, net = na * plant.n_outputs + nb * plant.n_inputs, candidate.options.get("net")
        return count <= _MOST_REGRESSORS and (net is None or net.size(count, plant.n_outputs) < 400)

    return [candidate for candidate in recipes if fits(candidate)]
