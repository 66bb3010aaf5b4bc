"""Starting values for simulation-error fits, by the Steiglitz-McBride iteration.

It repeats a least-squares ARX fit on signals that are filtered by the previous denominator, which
removes most of the bias that output noise gives a plain ARX fit.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from sysid_nn.base.arrays import Array, Indices, Mask, bridged
from sysid_nn.base.filtering import delayed_columns, filtered, pulse, reflected_inside
from sysid_nn.data.experiments import Segment
from sysid_nn.fit.error import normal_equations

# The first filter's repeated pole, and the number of fits. The first of these is plain ARX.
_SCHEDULES = ((0.0, 1), (0.5, 6), (0.9, 6))


class Guess(NamedTuple):
    """`denominator y = gains @ input regressors + constant`, with a stable denominator."""

    denominator: Array
    gains: Array
    constant: float


def steiglitz_mcbride(
    segments: Sequence[Segment], order: int, inputs: Indices, lags: Indices, offset: bool
) -> Iterator[Guess]:
    """Yield a guess from each of several first filters, for segments with one output.

    The input regressors are column `inputs[k]` of u at `lags[k]`.
    """
    filled = [Segment(u, bridged(y)[:, 0]) for u, y in segments if not np.isnan(y).all()]
    for pole, iterations in _SCHEDULES if order else _SCHEDULES[:1]:
        denominator = np.atleast_1d(np.poly([pole] * order))
        for _ in range(iterations):
            previous, solution = denominator, _refit(filled, denominator, inputs, lags, offset)
            denominator = reflected_inside(np.append(1.0, -solution[:order]))
            if np.abs(denominator - previous).max() < 1e-4:
                break
        gains = solution[order:]
        yield Guess(denominator, gains[: len(lags)], float(gains[len(lags) :].sum()))


@np.errstate(all="ignore")
def _refit(
    segments: Sequence[Segment], denominator: Array, inputs: Indices, lags: Indices, offset: bool
) -> Array:
    """Return the ARX coefficients of the filtered signals; each segment has a free transient."""
    order = len(denominator) - 1
    skipped = max(int(lags.max(initial=0)) - order, 0)

    def rows(u: Array, y: Array) -> tuple[Iterator[Array], Array, Mask]:
        output, transient = filtered(y, denominator), filtered(pulse(len(y)), denominator)
        driving = {j: filtered(u[:, j], denominator) for j in set(inputs)}
        columns = [(output, lag) for lag in range(1, order + 1)]
        columns += [(driving[j], lag) for j, lag in zip(inputs, lags, strict=True)]
        columns += [(np.cumsum(transient), 0)] * offset
        columns += [(transient, skipped + lag) for lag in range(order)]
        return delayed_columns(columns, len(y)), -output, np.arange(len(y)) < skipped

    n_shared = order + len(lags) + offset
    normal = normal_equations((rows(*segment) for segment in segments), n_shared, order)
    for ridge in (1e-13, 1e-9, 1e-3):
        solution = normal.step(ridge * normal.diagonal + 1e-30)
        if np.isfinite(solution).all():
            break
    return np.nan_to_num(solution[:n_shared])
