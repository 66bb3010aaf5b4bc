"""The multilayer perceptron."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from sysid_nn.arrays import Array
from sysid_nn.data.experiments import Scale
from sysid_nn.errors import SettingError, one_of, whole_number
from sysid_nn.nets.layers import ACTIVATIONS, LANES, feed_forward
from sysid_nn.nets.net import Net, Start


class Layered(Net):
    """What `MLP` and `SigmoidNet` share: hidden layers, each fed by the one before."""

    evaluate = feed_forward

    def _architecture(self) -> tuple[Sequence[int], str]:
        """Return the hidden layers' widths, and the activation."""
        raise NotImplementedError

    def size(self, n_inputs: int, n_outputs: int) -> int:
        widths = [n_inputs, *self._architecture()[0]]
        return (
            sum((below + 1) * width for below, width in pairwise(widths)) + widths[-1] * n_outputs
        )

    def work_size(self, n_inputs: int, fixed: Array) -> int:
        return 2 * (n_inputs + sum(self._architecture()[0]) + LANES)

    def start(self, x: Array, y: Array, rng: np.random.Generator) -> Start:
        """Point each unit in a random direction, with its steep part inside the data."""
        widths, activation = self._architecture()
        # A logistic unit needs twice the weights of a tanh unit for the same curve.
        steepness = 2.0 if activation == "logistic" else 1.0
        layers = []
        for width in widths:
            slopes = rng.normal(size=(x.shape[1], width)) * steepness / np.sqrt(x.shape[1])
            bias = steepness * rng.normal(scale=0.5, size=width) - x.mean(axis=0) @ slopes
            layers.append(np.vstack([slopes, bias]).ravel())
            x = _activated(x @ slopes + bias, activation)
        inner = np.concatenate(layers)
        weights = np.append(inner, np.zeros(y.shape[1] * widths[-1]))
        fixed = np.array([ACTIVATIONS.index(activation), *widths], dtype=float)
        return Start(weights, np.arange(len(weights)) >= len(inner), fixed, stiffness=steepness**-2)

    def composed(self, weights: Array, mixing: Array, shift: Array, gains: Array) -> Array:
        """Return the weights of `gains * net(mixing @ x + shift)`."""
        widths = self._architecture()[0]
        first, middle, outer = np.split(
            weights, [(len(mixing) + 1) * widths[0], -len(gains) * widths[-1]]
        )
        slopes, bias = first[: -widths[0]].reshape(len(mixing), -1), first[-widths[0] :]
        scaled = outer * np.repeat(gains, widths[-1])
        return np.concatenate([(mixing.T @ slopes).ravel(), bias + shift @ slopes, middle, scaled])

    def _physical_layers(self, weights: Array, x: Scale, y_spread: Array) -> dict[str, Any]:
        slopes, biases = [], []
        for below, width in pairwise([len(x.centre), *self._architecture()[0]]):
            layer, weights = np.split(weights, [(below + 1) * width])
            slopes.append(layer[:-width].reshape(below, width).T)
            biases.append(layer[-width:])
        slopes[0] = slopes[0] / x.spread
        biases[0] = biases[0] - slopes[0] @ x.centre
        output = weights.reshape(len(y_spread), -1) * y_spread[:, None]
        return {"hidden": slopes, "bias": biases, "output": output}


def _activated(total: Array, activation: str) -> Array:
    if activation == "relu":
        return np.maximum(total, 0.0)
    return np.tanh(total) if activation == "tanh" else 0.5 + 0.5 * np.tanh(0.5 * total)


class MLP(Layered, stored_type="mlp"):
    """`output @ h`, where h starts as x and each layer makes it `activation(hidden @ h + bias)`.

    `layers` lists the hidden layers' widths; `activation` is "tanh", "logistic" or "relu".

    >>> MLP([8, 6], activation="relu")
    MLP([8, 6], activation='relu')
    """

    layers: int | Sequence[int] = (10,)
    activation: str = "tanh"

    def __post_init__(self) -> None:
        given: Any = self.layers if np.iterable(self.layers) else [self.layers]
        self._set("layers", tuple(whole_number("A layer's width", width, 1) for width in given))
        if not self.layers:
            raise SettingError("An MLP needs a hidden layer. Give their widths, as in MLP([8, 6]).")
        one_of("activation", self.activation, ACTIVATIONS)

    def _architecture(self) -> tuple[Sequence[int], str]:
        return self.layers, self.activation  # type: ignore[return-value]

    def physical(self, weights: Array, fixed: Array, x: Scale, y_spread: Array) -> dict[str, Any]:
        return self._physical_layers(weights, x, y_spread)
