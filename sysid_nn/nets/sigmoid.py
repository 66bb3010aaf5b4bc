"""MATLAB's sigmoid network: one hidden layer beside a linear term."""

from collections.abc import Sequence
from typing import Any

from sysid_nn.arrays import Array
from sysid_nn.data.experiments import Scale
from sysid_nn.errors import one_of, whole_number
from sysid_nn.nets.mlp import Layered


class SigmoidNet(Layered, stored_type="sigmoid-net"):
    """`output @ activation(hidden @ x + bias)`, with "tanh" or "logistic" units.

    >>> SigmoidNet(12, activation="logistic")
    SigmoidNet(12, activation='logistic')
    """

    units: int = 10
    activation: str = "tanh"

    with_linear_term = True

    def __post_init__(self) -> None:
        self._set("units", whole_number("units", self.units, 1))
        one_of("activation", self.activation, ("tanh", "logistic"))

    def _architecture(self) -> tuple[Sequence[int], str]:
        return [self.units], self.activation

    def physical(self, weights: Array, fixed: Array, x: Scale, y_spread: Array) -> dict[str, Any]:
        layers = self._physical_layers(weights, x, y_spread)
        return {
            "hidden": layers["hidden"][0],
            "bias": layers["bias"][0],
            "output": layers["output"],
        }
