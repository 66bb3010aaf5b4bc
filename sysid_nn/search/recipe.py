"""A candidate model as a call that has not been made yet."""

from dataclasses import dataclass, field, replace
from typing import Any

import sysid_nn
from sysid_nn.data.experiments import Records
from sysid_nn.model import Model
from sysid_nn.nets.net import Net

LINEAR = ("arx", "armax", "oe", "bj", "n4sid", "ssest", "procest", "impulseest")
NONLINEAR = ("nlarx", "nlhw", "nlwh", "nlss")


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

    def with_options(self, **options: Any) -> "Recipe":
        """Return the recipe with more, or other, options."""
        return replace(self, options=self.options | options)

    def reseeded(self, shift: int) -> "Recipe":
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
