"""Saturation and dead zone: the two parts of a signal, inside and outside a pair of limits."""

from typing import Any, ClassVar

import numpy as np
from numba import uint64

from sysid_nn.base.arrays import Array
from sysid_nn.core.loops import lean_row_function
from sysid_nn.data.experiments import Scale
from sysid_nn.nets.net import Net, Start


@lean_row_function
def _limited(
    x: Array,
    weights: Array,
    fixed: Array,
    work: Array,
    value: Array,
    d_x: Array,
    d_weights: Array,
    derivatives: bool,
) -> None:
    """The weights are the lower limits, the upper, then the gains; `fixed` is 1 for a dead zone."""
    n, dead = len(x), fixed[0]
    for i in range(len(value)):
        total = 0.0
        for j in range(n):
            lower, upper, gain = (
                weights[j],
                weights[uint64(n + j)],
                weights[uint64((2 + i) * n + j)],
            )
            above = x[j] > upper or lower > upper
            below = x[j] < lower and not above
            clipped = upper if above else lower if below else x[j]
            unit = x[j] - clipped if dead else clipped
            total += gain * unit
            if derivatives:
                on_clipped = gain * (1.0 - 2.0 * dead)
                d_weights[i, j], d_weights[i, uint64(n + j)] = (
                    on_clipped * below,
                    on_clipped * above,
                )
                d_weights[i, uint64((2 + i) * n + j)] = unit
                d_x[i, j] = gain * dead + on_clipped * (not (above or below))
        value[i] = total


class _Limits(Net):
    evaluate = _limited
    replaces_linear_term = True
    _dead: ClassVar[bool]

    def start(self, x: Array, y: Array, rng: np.random.Generator) -> Start:
        # A limit must start inside the data, or nothing would pull on it.
        share = 0.35 if self._dead else 0.1
        limits = 0.97 * np.quantile(x, [share, 1 - share], axis=0) + 0.03 * x.mean(axis=0)
        units = x - x.clip(*limits) if self._dead else x.clip(*limits)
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
