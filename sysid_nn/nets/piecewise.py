"""Piecewise-linear curves of each input: with free knots, a saturation, and a dead zone."""

from typing import Any, ClassVar

import numpy as np

from sysid_nn.base.arrays import Array
from sysid_nn.data.experiments import Scale
from sysid_nn.errors import whole_number
from sysid_nn.nets.net import Net, Start


class PiecewiseLinear(Net, stored_type="piecewise-linear"):
    """`sum(output[j, k] * max(x[j] - knots[j, k], 0))` beside the linear term: a curve an input.

    The knots start at even quantiles of each input, and are trained.

    >>> PiecewiseLinear(6)
    PiecewiseLinear(6)
    """

    knots: int = 10

    with_linear_term = True

    def __post_init__(self) -> None:
        self._set("knots", whole_number("knots", self.knots, 1))

    def formula(self, x: Any, weights: Any, fixed: Array) -> Any:
        """The weights are each input's knots, then for each output the changes of slope there."""
        table = weights.reshape(-1, len(x) * self.knots)
        return table[1:] @ np.maximum(np.repeat(x, self.knots) - table[0], 0.0)

    def size(self, n_inputs: int, n_outputs: int) -> int:
        return self.knots * n_inputs * (1 + n_outputs)

    def start(self, x: Array, y: Array, rng: np.random.Generator) -> Start:
        shares = np.arange(1, self.knots + 1) / (self.knots + 1)
        # Leaning towards an even spacing keeps knots apart, and off the values of a stepped input.
        even = x.min(axis=0) + np.outer(shares, np.ptp(x, axis=0))
        knots = (0.8 * np.quantile(x, shares, axis=0) + 0.2 * even).T.ravel()
        weights = np.append(knots, np.zeros(y.shape[1] * len(knots)))
        outer = np.arange(len(weights)) >= len(knots)
        return Start(weights, outer, np.array([float(self.knots)]), anchor=weights)

    def physical(self, weights: Array, fixed: Array, x: Scale, y_spread: Array) -> dict[str, Any]:
        knots, *bends = weights.reshape(-1, len(x.centre), self.knots)
        output = np.array(bends) * np.divide.outer(y_spread, x.spread)[..., None]
        return {"knots": x.undo(knots.T).T, "output": output}


class _Limits(Net):
    replaces_linear_term = True
    _dead: ClassVar[bool]

    def formula(self, x: Any, weights: Any, fixed: Array) -> Any:
        """The weights are the lower limits, the upper, then each output's gains."""
        table = weights.reshape(-1, len(x))
        return table[2:] @ self._units(x, table[:2])

    def _units(self, x: Any, limits: Any) -> Any:
        return x - np.clip(x, *limits) if self._dead else np.clip(x, *limits)

    def start(self, x: Array, y: Array, rng: np.random.Generator) -> Start:
        # A limit must start inside the data, or nothing would pull on it.
        share = 0.35 if self._dead else 0.1
        limits = 0.97 * np.quantile(x, [share, 1 - share], axis=0) + 0.03 * x.mean(axis=0)
        units = self._units(x, limits)
        gains = np.linalg.lstsq(units - units.mean(axis=0), y, rcond=1e-10)[0]
        weights = np.append(limits, gains.T)
        outer, fixed = np.arange(len(weights)) >= limits.size, np.array([float(self._dead)])
        return Start(weights, outer, fixed, weights, 1e-3, -units.mean(axis=0) @ gains)

    def physical(self, weights: Array, fixed: Array, x: Scale, y_spread: Array) -> dict[str, Any]:
        lower, upper, *gains = weights.reshape(-1, len(x.centre))
        output = np.array(gains) * np.divide.outer(y_spread, x.spread)
        level = np.zeros(len(output)) if self._dead else -output @ x.centre
        return {"lower": x.undo(lower), "upper": x.undo(upper), "output": output, "offset": level}


class Saturation(_Limits, stored_type="saturation"):
    """`output @ clip(x, lower, upper)`, with the limits trained."""

    _dead = False


class DeadZone(_Limits, stored_type="dead-zone"):
    """`output @ (x - clip(x, lower, upper))`, with the limits trained."""

    _dead = True
