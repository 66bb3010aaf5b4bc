"""`SigmoidNet` and `MLP`: hidden layers, each fed by the one before.

`fixed` is the activation's code, then the width of each hidden layer. For each hidden layer the
weights are a row for each of its inputs, then a row of biases; last comes a row for each output.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numba import uint64

from sysid_nn.base.arrays import Array
from sysid_nn.base.compiled import inlined
from sysid_nn.core.graph import lean_row_function
from sysid_nn.data.experiments import Scale
from sysid_nn.errors import SettingError, one_of, whole_number
from sysid_nn.nets.net import Net, Start

ACTIVATIONS = ("tanh", "logistic", "relu")
_TANH, _LOGISTIC, _RELU = range(3)
# Activations are taken in whole groups, so that none falls to a scalar remainder loop.
LANES = 8


@inlined
def _tanh(x: float) -> float:
    """Return tanh(x) within a few units of rounding, in arithmetic that vectorises.

    Lambert's continued fraction gives tanh(x / 8), and the double-angle formula does the rest.
    """
    a = 0.125 * (20.0 if x > 20.0 else -20.0 if x < -20.0 else x)
    s = a * a
    top = a * ((135135.0 + 17325.0 * s) + s * s * (378.0 + s))
    bottom = (135135.0 + 62370.0 * s) + s * s * (3150.0 + 28.0 * s)
    top, bottom = 2.0 * top * bottom, top * top + bottom * bottom
    top, bottom = 2.0 * top * bottom, top * top + bottom * bottom
    return 2.0 * top * bottom / (top * top + bottom * bottom)


@inlined
def _activate(work: Array, first: int, width: int, activation: int) -> None:
    if activation == _RELU:
        for k in range(width):
            work[uint64(first + k)] *= work[uint64(first + k)] > 0.0
        return
    gain, level = (1.0, 0.0) if activation == _TANH else (0.5, 0.5)
    for k in range((width + LANES - 1) // LANES * LANES):
        work[uint64(first + k)] = level + gain * _tanh(gain * work[uint64(first + k)])


@inlined
def _slope(unit: float, activation: int) -> float:
    if activation == _TANH:
        return 1.0 - unit * unit
    return unit * (1.0 - unit) if activation == _LOGISTIC else 1.0 * (unit > 0.0)


@lean_row_function
def feed_forward(
    x: Array,
    weights: Array,
    fixed: Array,
    work: Array,
    value: Array,
    d_x: Array,
    d_weights: Array,
    derivatives: bool,
) -> None:
    """`Layered.formula` and its derivatives, tuned for speed.

    `work` holds x and each layer's units; its second half, the output's slopes in them.
    """
    activation = int(fixed[0])
    for j in range(len(x)):
        work[j] = x[j]
    below, n_below, at = 0, len(x), 0
    for layer in range(1, len(fixed)):
        width, units = int(fixed[layer]), below + n_below
        for k in range(width):
            total = weights[uint64(at + n_below * width + k)]
            for j in range(n_below):
                total += weights[uint64(at + j * width + k)] * work[uint64(below + j)]
            work[uint64(units + k)] = total
        _activate(work, units, width, activation)
        below, n_below, at = units, width, at + (n_below + 1) * width
    for i in range(len(value)):
        total = 0.0
        for k in range(n_below):
            total += weights[uint64(at + i * n_below + k)] * work[uint64(below + k)]
        value[i] = total
    if not derivatives:
        return
    back = len(work) // 2
    for i in range(len(value)):
        units, width, end = below, n_below, at
        for k in range(width):
            d_weights[i, uint64(at + i * width + k)] = work[uint64(units + k)]
            work[uint64(back + units + k)] = weights[uint64(at + i * width + k)]
        for layer in range(len(fixed) - 1, 0, -1):
            n_inputs = int(fixed[layer - 1]) if layer > 1 else len(x)
            inputs, end = units - n_inputs, end - (n_inputs + 1) * width
            for k in range(width):
                slope = work[uint64(back + units + k)] * _slope(work[uint64(units + k)], activation)
                work[uint64(back + units + k)] = slope
                d_weights[i, uint64(end + n_inputs * width + k)] = slope
            for j in range(n_inputs):
                total, given = 0.0, work[uint64(inputs + j)]
                for k in range(width):
                    slope = work[uint64(back + units + k)]
                    d_weights[i, uint64(end + j * width + k)] = slope * given
                    total += slope * weights[uint64(end + j * width + k)]
                work[uint64(back + inputs + j)] = total
            units, width = inputs, n_inputs
        for j in range(len(x)):
            d_x[i, j] = work[uint64(back + j)]


class Layered(Net):
    """What `MLP` and `SigmoidNet` share: hidden layers, each fed by the one before."""

    evaluate = feed_forward

    def _architecture(self) -> tuple[Sequence[int], str]:
        """Return the hidden layers' widths, and the activation."""
        raise NotImplementedError

    def formula(self, x: Any, weights: Any, fixed: Array) -> Any:
        *layers, outer = self._layers(weights, len(x))
        for layer in layers:
            x = _activated(x @ layer[:-1] + layer[-1], self._architecture()[1])
        return outer @ x

    def _layers(self, weights: Array, n_inputs: int) -> list[Array]:
        """Return each hidden layer's rows of slopes above its biases, then the outputs' rows."""
        widths = self._architecture()[0]
        sizes = [(below + 1) * width for below, width in pairwise([n_inputs, *widths])]
        parts = zip(np.split(weights, np.cumsum(sizes)), [*widths, widths[-1]], strict=True)
        return [part.reshape(-1, width) for part, width in parts]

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
        first, *middle, outer = self._layers(weights, len(mixing))
        parts = mixing.T @ first[:-1], first[-1] + shift @ first[:-1], *middle
        return np.concatenate([*parts, outer * gains[:, None]], axis=None)

    def physical(self, weights: Array, fixed: Array, x: Scale, y_spread: Array) -> dict[str, Any]:
        unscaled = self.composed(weights, np.diag(1 / x.spread), -x.centre / x.spread, y_spread)
        *layers, outer = self._layers(unscaled, len(x.centre))
        slopes, biases = [layer[:-1].T for layer in layers], [layer[-1] for layer in layers]
        return {"hidden": slopes, "bias": biases, "output": outer}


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
        layers = super().physical(weights, fixed, x, y_spread)
        return layers | {"hidden": layers["hidden"][0], "bias": layers["bias"][0]}
