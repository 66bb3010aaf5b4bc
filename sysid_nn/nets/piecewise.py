"""A piecewise-linear curve of each input."""

from typing import Any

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
